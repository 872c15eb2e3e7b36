"""Lays out sample videos over steps, and picks those that a page of bounded size can hold."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from vidtune.reports.reading import Record

BUDGET_BYTES = 64 * 2**20
_MOST_STEPS = 8


class Row(NamedTuple):
    title: str
    # The run's number, where the rows are runs.
    run: int | None
    videos: dict[int, Path]


@dataclass
class Grid:
    title: str
    rows: list[Row] = field(default_factory=list)

    @property
    def steps(self) -> list[int]:
        return sorted({step for row in self.rows for step in row.videos})


class Gallery(NamedTuple):
    grids: list[Grid]
    left_out: int


def gallery(runs: Sequence[Record], budget: int = BUDGET_BYTES) -> Gallery:
    """One run has a row for each prompt. Several have a grid for each prompt, with a row for each run."""
    grids: dict[str, Grid] = {}
    for number, run in enumerate(runs):
        for prompt, videos in _by_prompt(run).items():
            title, row = ("", Row(prompt, None, videos)) if len(runs) == 1 else (prompt, Row(run.name, number, videos))
            grids.setdefault(title, Grid(title)).rows.append(row)
    wanted = [(turn, row, step) for grid in grids.values() for row in grid.rows for turn, step in _turns(row)]
    left_out = 0
    for turn, row, step in sorted(wanted, key=lambda item: item[0]):
        if turn < _MOST_STEPS and (size := row.videos[step].stat().st_size) <= budget:
            budget -= size
        else:
            del row.videos[step]
            left_out += 1
    return Gallery([grid for grid in grids.values() if grid.steps], left_out)


def embedded(video: Path) -> str:
    return "data:video/mp4;base64," + base64.b64encode(video.read_bytes()).decode()


def _by_prompt(run: Record) -> dict[str, dict[int, Path]]:
    rows: dict[str, dict[int, Path]] = {}
    for samples in run.samples:
        for video in samples.videos:
            path = samples.folder / video.file
            # A link could lead to any file of the reader's, which would then be in a page that gets shared.
            if path.is_file() and path.resolve().is_relative_to(run.dir.resolve()):
                given = [video.prompt, video.image and f"from {Path(video.image).name}", f"seed {video.seed}"]
                rows.setdefault(" · ".join(filter(None, given)), {})[samples.step] = path
    return rows


def _turns(row: Row) -> list[tuple[int, int]]:
    """Its steps by how much they are wanted: the last, the first, and then always the farthest from those taken."""
    left = sorted(row.videos)
    taken = [left.pop()]
    while left:
        farthest = max(left, key=lambda step: min(abs(step - other) for other in taken[:_MOST_STEPS]))
        left.remove(farthest)
        taken.append(farthest)
    return list(enumerate(taken))
