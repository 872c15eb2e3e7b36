"""Captions the rows that have no caption, from the range and the crop that train."""

import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from PIL import Image

from vidtune.data.video import UnusableVideo
from vidtune.errors import UserError
from vidtune.preparation.manifest import Manifest, Row, clip_name, file_name, has_caption
from vidtune.preparation.state import State
from vidtune.utils import console
from vidtune.utils.prefetch import prefetch

# CogVideoX reads the shortest captions, of 226 tokens.
MAX_CAPTION_TOKENS = 200
_FRAME_AREA = 448 * 448
_DEFAULT_PROMPT = (
    "Write a caption for this {kind}, as one paragraph of at most 100 words. Describe the subject, {action}the "
    "setting, the lighting and the {camera}. State only what can be seen. Begin with the subject, and do not mention "
    "the {kind} itself{frames}."
)
_PROMPT_FOR_STILLS = _DEFAULT_PROMPT.format(kind="image", action="", camera="framing", frames="")
_PROMPT_FOR_VIDEOS = _DEFAULT_PROMPT.format(
    kind="video", action="how it moves, ", camera="camera's framing and movement", frames=", its frames or their times"
)
_MAX_FAILURES_IN_A_ROW = 5

# What a model is asked: pieces of text and pictures, in order.
Message = Sequence[str | Image.Image]


class Reply(NamedTuple):
    """What a model wrote, and whether it was stopped at `MAX_CAPTION_TOKENS`."""

    text: str
    is_cut_off: bool


class NoCaption(Exception):
    """Raised when a captioner fails on one clip, and may still work on others. The message follows the clip's name."""


class Captioner(Protocol):
    """A vision-language model.

    Attributes:
        name: The model's name, which is recorded in the manifest.
        threads: How many threads may call `reply` at once.
    """

    name: str
    threads: int

    def reply(self, message: Message) -> Reply:
        """Answer a message. Raises `NoCaption` if the fault lies with this message, and otherwise `UserError`."""


@dataclass(frozen=True)
class Captioning:
    """How to caption.

    Attributes:
        captioner: The model.
        prompt: The instruction, or None for the default one.
        frames: The number of frames of each clip that the model is shown.
        replace: Whether to replace the captions that a model wrote earlier, unless the user has edited them.
    """

    captioner: Captioner
    prompt: str | None
    frames: int
    replace: bool


def caption_rows(manifest: Manifest, state: State, options: Captioning) -> None:
    """Caption the rows that need it. The captions that were finished reach the manifest even if this is interrupted."""
    rows = {_key(row, state, options): row for row in manifest.read() if _needs_caption(row, state, options)}
    try:
        _write_captions({key: row for key, row in rows.items() if key not in state.captions}, manifest, state, options)
    finally:
        # The file is read again, because the user may have edited it in the meantime.
        current = manifest.read()
        for row in current:
            if _needs_caption(row, state, options) and (caption := state.captions.get(_key(row, state, options))):
                row |= {"caption": caption, "captioner": options.captioner.name}
        manifest.write(current)


def _needs_caption(row: Row, state: State, options: Captioning) -> bool:
    if not has_caption(row):
        return True
    return options.replace and "captioner" in row and state.is_model_caption(row["caption"])


def _key(row: Row, state: State, options: Captioning) -> str:
    """Return a hash of everything that decides a row's caption."""
    listed = state.listed.get(file_name(row))
    clip = [listed.signature if listed else row["video"], row.get("start"), row.get("end"), row.get("crop")]
    parts = [*clip, options.captioner.name, options.prompt, options.frames]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def _write_captions(rows: dict[str, Row], manifest: Manifest, state: State, options: Captioning) -> None:
    def caption(key: str) -> Exception | None:
        try:
            state.add_caption(key, _tidy(options.captioner.reply(_message(rows[key], manifest, options))))
        except (UnusableVideo, NoCaption) as error:
            return error
        return None

    threads = options.captioner.threads
    failures = 0
    with console.Progress("Captioning", len(rows)) as progress, closing(prefetch(caption, rows, threads)) as results:
        for row, error in zip(rows.values(), results, strict=True):
            progress.advance()
            if error:
                console.warn(console.printable(f"{clip_name(row)} got no caption: {error}."))
            failures = failures + 1 if isinstance(error, NoCaption) else 0
            if failures == _MAX_FAILURES_IN_A_ROW:
                raise UserError(
                    f"{options.captioner.name} failed on {failures} clips in a row, as the warnings say. Check that it "
                    "reads images, or lower --caption-frames. The captions so far are kept."
                )


def _message(row: Row, manifest: Manifest, options: Captioning) -> Message:
    """Return a row's frames, each after its time, and then the instruction."""
    frames, seconds = manifest.frames_of(row, options.frames, _FRAME_AREA)
    pictures = [Image.fromarray(frame) for frame in frames]
    if len(pictures) == 1:
        return [*pictures, options.prompt or _PROMPT_FOR_STILLS]
    labels = [f"At {second:.1f} s:" for second in seconds] or [f"Frame {n + 1}:" for n in range(len(pictures))]
    labeled = [part for pair in zip(labels, pictures, strict=True) for part in pair]
    return ["These are frames of one video, in order.\n", *labeled, f"\n{options.prompt or _PROMPT_FOR_VIDEOS}"]


def _tidy(reply: Reply) -> str:
    """Return a reply as one line, without a reasoning model's thoughts or a sentence that was cut off."""
    answer = reply.text.rpartition("</think>")[2].partition("<think>")[0]
    text = " ".join(answer.split())
    if reply.is_cut_off and (sentences := re.match(r".*([.!?](?= |$)|。)", text)):
        text = sentences[0]
    if not text:
        raise NoCaption("the model's answer is empty")
    return text
