"""Chooses and decodes the frames of a strip, which shows one sample of each setting under the real clip."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from vidtune.errors import UserError
from vidtune.reporting.gallery import input_videos_by_caption, is_new_clip, real_clips_by_caption, videos_by_caption
from vidtune.reporting.reading import RunSummary
from vidtune.reporting.seeds import SEED_KEY, SeedGroup

if TYPE_CHECKING:
    from PIL.Image import Image

# A frame is about an inch wide in a paper, so this is more than print can show.
_MAX_FRAME_WIDTH = 640
# These keys decide what a run draws before it has trained.
_BASE_SAMPLE_KEYS = ("model.", "data.size", "data.frames", "validation.guidance", "validation.inference_steps")


class StripRow(NamedTuple):
    """Evenly spaced frames of one video, from its first to its last, with the time of each in seconds."""

    label: str
    frames: list["Image"]
    times: list[float]


class Strip(NamedTuple):
    """The videos that were sampled from one prompt or first frame."""

    caption: str
    rows: list[StripRow]

    @property
    def times(self) -> list[float] | None:
        """The time of each column, or None for stills and for videos whose times differ."""
        times = self.rows[0].times
        return times if len(times) > 1 and all(row.times == times for row in self.rows) else None


def sample_captions(groups: Sequence[SeedGroup]) -> list[str]:
    """Return the caption of each sample that a strip can be made of."""
    return list(dict.fromkeys(caption for group in groups for caption in videos_by_caption(_shown_run(group))))


def read_strip(groups: Sequence[SeedGroup], caption: str, frames: int) -> Strip:
    """Decode up to `frames` frames of the inputs, the real clip, the base model's sample and each group's latest."""
    inputs: list[Path] = []
    real: list[Path] = []
    bases: dict[str, tuple[str, Path]] = {}
    trained = []
    for group in groups:
        run = _shown_run(group)
        videos = videos_by_caption(run).get(caption, {})
        if (clip := input_videos_by_caption(run).get(caption)) and is_new_clip(clip, inputs):
            inputs.append(clip)
        if (clip := real_clips_by_caption(run).get(caption)) and is_new_clip(clip, real):
            real.append(clip)
        if 0 in videos:
            base = repr([value for key, value in run.settings.items() if key.startswith(_BASE_SAMPLE_KEYS)])
            bases.setdefault(base, (f"{group.label}, before training", videos[0]))
        if step := max(videos, default=0):
            label = group.label if step == run.result.get("step") else f"{group.label}, step {step}"
            trained.append((group.marked(label), videos[step]))
    before = [("Base model" if len(bases) == 1 else label, path) for label, path in bases.values()]
    shown = [*(("Inputs", path) for path in inputs), *(("Real clip", path) for path in real), *before, *trained]
    return Strip(caption, [_read_row(label, path, frames) for label, path in shown])


def _shown_run(group: SeedGroup) -> RunSummary:
    """Return the run with the lowest seed. The seed with the best loss would flatter its setting."""
    return min(group.runs, key=lambda run: run.settings.get(SEED_KEY, 0))


def _read_row(label: str, path: Path, count: int) -> StripRow:
    # The command line imports this module, and help and config errors should not wait for PyAV to load.
    import av

    try:
        with av.open(f"file:{path}", format="mp4") as container:
            stream = container.streams.video[0]
            count = min(count, stream.frames)
            # A constant stride keeps steady motion looking steady.
            stride = (stream.frames - 1) // max(1, count - 1)
            wanted = [number * stride for number in range(count)]
            chosen = [frame for number, frame in enumerate(container.decode(stream)) if number in wanted]
            images = [frame.to_image() for frame in chosen]
    except (av.FFmpegError, IndexError) as error:
        raise UserError(f"{path} cannot be decoded. Delete it to leave it out.") from error
    if not images:
        raise UserError(f"{path} has no frames. Delete it to leave it out.")
    for image in images:
        image.thumbnail((_MAX_FRAME_WIDTH, image.height))
    return StripRow(label, images, [round(frame.time, 2) for frame in chosen])
