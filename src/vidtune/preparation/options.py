"""The flags of `vidtune prepare`. The command line imports this module, so it imports no numpy."""

import math
from dataclasses import dataclass
from pathlib import Path

from vidtune.config.redaction import without_secrets
from vidtune.config.validate_data import is_url
from vidtune.errors import UserError

# This fills the longest bucket of every preset. CogVideoX's is the longest, with 49 frames at 8 a second.
DEFAULT_CLIP_SECONDS = 6.25
DEFAULT_SIZE = [480, 832]
DEFAULT_CAPTIONER = "Qwen/Qwen3-VL-4B-Instruct"
DEFAULT_CAPTION_FRAMES = 8
_MAX_CAPTION_FRAMES = 64


@dataclass(frozen=True)
class Options:
    """The verb's arguments, which its help describes. Values that cannot work raise `UserError`."""

    folder: Path
    out: Path
    clip_seconds: float | None = None
    size: list[int] | None = None
    encoding: str | None = None
    captioner: str | None = None
    captioner_model: str | None = None
    caption_prompt: str | None = None
    caption_frames: int = DEFAULT_CAPTION_FRAMES
    recaption: bool = False

    def __post_init__(self) -> None:
        if not self.folder.is_dir():
            raise UserError(f"{self.folder} is not a folder. Give the folder that holds your videos.")
        if self.clip_seconds is not None and not 1 <= self.clip_seconds < math.inf:
            raise UserError(f"--clip-seconds {self.clip_seconds:g} must be a number that is at least 1.")
        if self.size is not None and min(self.size) < 16:
            raise UserError("--size must be a height and a width of at least 16 pixels, such as 480 832.")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError as error:
            raise UserError(f"--encoding {self.encoding} is not known. Give a code page, such as cp1252.") from error
        self._check_captioning()

    def _check_captioning(self) -> None:
        if not 1 <= self.caption_frames <= _MAX_CAPTION_FRAMES:
            raise UserError(f"--caption-frames {self.caption_frames} must be from 1 to {_MAX_CAPTION_FRAMES}.")
        is_server = is_url(self.captioner or "")
        if is_server and not str(self.captioner).lower().startswith(("http://", "https://")):
            raise UserError(f"--captioner {without_secrets(str(self.captioner))} must begin with http:// or https://.")
        if self.captioner_model and not is_server:
            raise UserError("--captioner-model chooses a model on a server, so --captioner must be that server's URL.")
        given = {
            "--caption-prompt": self.caption_prompt is not None,
            "--caption-frames": self.caption_frames != DEFAULT_CAPTION_FRAMES,
            "--recaption": self.recaption,
        }
        for flag, is_given in given.items():
            if is_given and not self.captioner:
                raise UserError(f"{flag} has no effect without a captioner. Add --captioner.")
