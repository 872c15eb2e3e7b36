"""Arranges the sample videos of runs, each beside its inputs and its real clip, within a budget of bytes."""

import filecmp
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from vidtune.reporting.reading import RunSummary
from vidtune.runs.records import SampleIndex, SampleVideo

_VIDEO_BUDGET_BYTES = 64 * 2**20
_MAX_VIDEOS_PER_ROW = 8


@dataclass
class VideoRow:
    """The videos that one run sampled from one prompt, over the course of training."""

    title: str
    # The run's index if the grid has a row for each run, and None if it has a row for each prompt.
    run: int | None
    # The video file of each step.
    videos: dict[int, Path]
    # The dataset's clip that the videos imitate. It is None if there is none, or if a row above shows the same.
    real: Path | None = None
    # The video of the named inputs that they were sampled from, under the same rule.
    inputs: Path | None = None


@dataclass
class VideoGrid:
    """A table of videos, with a column for each step."""

    title: str
    rows: list[VideoRow] = field(default_factory=list)

    @property
    def steps(self) -> list[int]:
        """The steps at which any row has a video, in ascending order."""
        return sorted({step for row in self.rows for step in row.videos})


class Gallery(NamedTuple):
    """The videos that a page shows, and the number of those that it has no room for."""

    grids: list[VideoGrid]
    left_out: int


def build_gallery(runs: Sequence[RunSummary], budget: int = _VIDEO_BUDGET_BYTES) -> Gallery:
    """Arrange the runs' sample videos in grids, keeping no more than `budget` bytes of them.

    A single run gets one grid, with a row for each prompt. Several runs get a grid for each prompt, with a row for each
    run.
    """
    grids: dict[str, VideoGrid] = {}
    for index, run in enumerate(runs):
        real_clips, input_videos = real_clips_by_caption(run), input_videos_by_caption(run)
        for caption, videos in videos_by_caption(run).items():
            if len(runs) == 1:
                title = ""
                row = VideoRow(caption, None, videos)
            else:
                title = caption
                row = VideoRow(run.name, index, videos)
            grid = grids.setdefault(title, VideoGrid(title))
            real = real_clips.get(caption)
            if real and (len(runs) == 1 or is_new_clip(real, [above.real for above in grid.rows if above.real])):
                row.real = real
            inputs = input_videos.get(caption)
            if inputs and (
                len(runs) == 1 or is_new_clip(inputs, [above.inputs for above in grid.rows if above.inputs])
            ):
                row.inputs = inputs
            grid.rows.append(row)
    rows = [row for grid in grids.values() for row in grid.rows]
    left_out = _trim_to_budget(rows, budget)
    return Gallery([grid for grid in grids.values() if grid.steps], left_out)


def videos_by_caption(run: RunSummary) -> dict[str, dict[int, Path]]:
    """Return the files of a run's sample videos, by caption and then by step."""
    videos: dict[str, dict[int, Path]] = {}
    for samples in run.samples:
        for caption, path in _files_by_caption(run, samples).items():
            videos.setdefault(caption, {})[samples.step] = path
    return videos


def real_clips_by_caption(run: RunSummary) -> dict[str, Path]:
    """Return the file of each real clip that a run saved, by the caption of the sample that imitates it."""
    return _files_by_caption(run, run.real_clips) if run.real_clips else {}


def input_videos_by_caption(run: RunSummary) -> dict[str, Path]:
    """Return each video of named inputs that a run saved, by the caption of the sample that was given them."""
    return _files_by_caption(run, run.input_videos) if run.input_videos else {}


def is_new_clip(clip: Path, shown: Sequence[Path]) -> bool:
    """Return whether a clip differs from all those `shown`. Runs on the same data save the same bytes."""
    return not any(filecmp.cmp(clip, other, shallow=False) for other in shown)


def _files_by_caption(run: RunSummary, index: SampleIndex) -> dict[str, Path]:
    files = {}
    captions = []
    for video in index.videos:
        path = index.folder / video.file
        caption = _caption(video)
        # Two samples may differ only in their size or guidance.
        captions.append(caption)
        if captions.count(caption) > 1:
            caption += f" · variant {captions.count(caption)}"
        # A link could lead to any of the reader's files, which would then be embedded in a page that gets shared.
        if path.is_file() and path.resolve().is_relative_to(run.dir.resolve()):
            files[caption] = path
    return files


def _caption(video: SampleVideo) -> str:
    parts = []
    if video.prompt:
        parts.append(video.prompt)
    if video.image:
        parts.append(f"from {Path(video.image).name}")
    for name, files in video.inputs.items():
        names = [Path(str(file)).name for file in (files if isinstance(files, list) else [files])]
        parts.append(f"{name} {', '.join(names)}")
    parts.append(f"seed {video.seed}")
    return " · ".join(parts)


def _trim_to_budget(rows: Sequence[VideoRow], budget: int) -> int:
    """Delete videos from the rows until the rest fit in `budget` bytes, and return how many were deleted.

    Every row gets its most important video before any row gets its second. Inputs and real clips get what room is left
    after the last and the first step.
    """
    # A video is known by its step, or else by the name of the row's attribute that holds it.
    candidates: list[tuple[float, VideoRow, int | str, Path]] = []
    for row in rows:
        candidates += [(rank, row, step, row.videos[step]) for rank, step in enumerate(_steps_by_priority(row))]
        if row.inputs:
            candidates.append((1.25, row, "inputs", row.inputs))
        if row.real:
            candidates.append((1.5, row, "real", row.real))
    candidates.sort(key=lambda candidate: candidate[0])

    left_out = 0
    for priority, row, step, path in candidates:
        size = path.stat().st_size
        if priority < _MAX_VIDEOS_PER_ROW and size <= budget:
            budget -= size
            continue
        left_out += 1
        if isinstance(step, str):
            setattr(row, step, None)
        else:
            del row.videos[step]
    return left_out


def _steps_by_priority(row: VideoRow) -> list[int]:
    """Return a row's steps, most important first: the last, the first, then always the farthest from those chosen."""
    remaining = sorted(row.videos)
    chosen = [remaining.pop()]
    while remaining and len(chosen) < _MAX_VIDEOS_PER_ROW:
        farthest = max(remaining, key=lambda step: min(abs(step - other) for other in chosen))
        remaining.remove(farthest)
        chosen.append(farthest)
    # The rest are never shown, so their order does not matter.
    return chosen + remaining
