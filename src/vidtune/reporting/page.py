"""The HTML report of `vidtune report`, with its ranking, curves and gallery of sample videos.

The report is one file that needs no other file and no network: its charts are inline SVG, and its videos are embedded.
The markup is in `templates/`. The notebook view and the terminal preview reuse the gallery.
"""

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from vidtune.config.changes import as_text
from vidtune.errors import UserError
from vidtune.reporting import charts
from vidtune.reporting.ranking import CONFIDENCE, RANKED_APART_NOTE, Ranking, rank_runs
from vidtune.reporting.reading import RunSummary, differing_keys, read_runs
from vidtune.runs.records import SampleVideo
from vidtune.utils.outputs import Output

_TEMPLATES = Path(__file__).parent / "templates"
# Okabe and Ito's colours, which stay distinct under colour blindness, and three more.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#8a6bd1", "#a39b1c", "#8c8c8c")
# Values of SVG's stroke-dasharray, which tell lines apart once the colours have run out.
_DASHES = ("none", "6 3", "2 3")
_SMOOTHING_STEPS = 10
_VIDEO_BUDGET_BYTES = 64 * 2**20
_MAX_VIDEOS_PER_ROW = 8
# Every version's report has had this line of templates/report.html, by which it is told from other pages.
_MARK = '<p class="quiet">vidtune report · '.encode()
_MARK_WITHIN_BYTES = 2**20


def write_report(folders: Sequence[Path], out: Path) -> None:
    """Write the report on all runs in `folders` to the HTML file `out`, which may replace only an earlier report."""
    if out.suffix not in (".html", ".htm"):
        raise UserError(f"--out {out} must name an .html file.")
    output = Output(out, "`vidtune report --out`")
    output.require_replaceable("a report", _is_report)
    page = report_html(folders)
    with output.writing_file() as draft:
        draft.write_text(page, encoding="utf-8", errors="backslashreplace")


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return _MARK in file.read(_MARK_WITHIN_BYTES)


def report_html(folders: Sequence[Path]) -> str:
    """Return the HTML of the report on all runs in `folders`."""
    ranking = rank_runs(read_runs(folders))
    # Charts, strokes and the gallery all refer to a run by its index in this list.
    runs = ranking.runs
    script = (_TEMPLATES / "report.js").read_text(encoding="utf-8")
    return render(
        "report.html",
        title=", ".join(folder.name for folder in folders),
        ranking=ranking,
        runs=runs,
        strokes=_strokes(ranking),
        charts=_report_charts(runs),
        gallery=build_gallery(runs),
        differing_keys=differing_keys(runs),
        script=script,
        # The page's content security policy lets only the script with this hash run.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def render(template: str, **values: Any) -> str:
    """Fill in one of the templates. All values are escaped, since prompts and errors may hold any text."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"embedded": _data_url, "setting": as_text}
    environment.globals |= {"frame": charts, "confidence": f"{CONFIDENCE:.0%}", "apart": RANKED_APART_NOTE}
    return environment.get_template(template).render(values)


def held_out_chart(runs: Sequence[RunSummary]) -> charts.Chart | None:
    """Return the chart of each run's held-out loss over its steps, or None if no run has one."""
    curves = {}
    for index, run in enumerate(runs):
        curves[index] = [(record.step, record.mean) for record in run.held_out if record.mean is not None]
    return charts.chart("Held-out loss", "step", curves)


def _report_charts(runs: Sequence[RunSummary]) -> list[charts.Chart]:
    candidates = [
        held_out_chart(runs),
        _noise_level_chart(runs),
        _metric_chart(runs, "Training loss, smoothed", "loss"),
        _metric_chart(runs, "Gradient norm, smoothed", "grad_norm"),
        _metric_chart(runs, "Learning rate", "lr", window=1, linear=True),
        _metric_chart(runs, "Seconds a step", "seconds"),
    ]
    return [chart for chart in candidates if chart is not None]


def _noise_level_chart(runs: Sequence[RunSummary]) -> charts.Chart | None:
    curves = {}
    for index, run in enumerate(runs):
        line = run.held_out[-1].metrics_line() if run.held_out else {}
        points = []
        for key, loss in line.items():
            if key.startswith("val_loss/") and loss is not None:
                points.append((float(key.removeprefix("val_loss/")), loss))
        curves[index] = points
    return charts.chart("Last held-out loss by noise level", "level", curves)


def _metric_chart(
    runs: Sequence[RunSummary], title: str, key: str, window: int = _SMOOTHING_STEPS, linear: bool = False
) -> charts.Chart | None:
    """Return the chart of one training metric, averaged over `window` steps."""
    curves = {}
    for index, run in enumerate(runs):
        # A short run gets a smaller window, so that its curve keeps at least ten points.
        curves[index] = charts.averaged(run.curve(key), min(window, len(run.steps) // 10))
    return charts.chart(title, "step", curves, linear=linear)


def _strokes(ranking: Ranking) -> list[tuple[str, str]]:
    """Return the colour and the dashes of each run in `ranking.runs`. The seeds of one setting share theirs."""
    group_sizes = [len(row.runs) for table in ranking.tables for row in table]
    group_sizes += [1] * len(ranking.unranked)
    strokes = []
    for group, size in enumerate(group_sizes):
        colour = COLOURS[group % len(COLOURS)]
        dashes = _DASHES[group // len(COLOURS) % len(_DASHES)]
        strokes += [(colour, dashes)] * size
    return strokes


class VideoRow(NamedTuple):
    """The videos that one run sampled from one prompt, over the course of training."""

    title: str
    # The run's index if the grid has a row for each run, and None if it has a row for each prompt.
    run: int | None
    # The video file of each step.
    videos: dict[int, Path]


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
        for caption, videos in _videos_by_caption(run).items():
            if len(runs) == 1:
                title = ""
                row = VideoRow(caption, None, videos)
            else:
                title = caption
                row = VideoRow(run.name, index, videos)
            grids.setdefault(title, VideoGrid(title)).rows.append(row)
    rows = [row for grid in grids.values() for row in grid.rows]
    left_out = _trim_to_budget(rows, budget)
    return Gallery([grid for grid in grids.values() if grid.steps], left_out)


def _videos_by_caption(run: RunSummary) -> dict[str, dict[int, Path]]:
    """Return the files of a run's sample videos, by caption and then by step."""
    videos: dict[str, dict[int, Path]] = {}
    for samples in run.samples:
        for video in samples.videos:
            path = samples.folder / video.file
            # A link could lead to any of the reader's files, which would then be embedded in a page that gets shared.
            if path.is_file() and path.resolve().is_relative_to(run.dir.resolve()):
                videos.setdefault(_caption(video), {})[samples.step] = path
    return videos


def _caption(video: SampleVideo) -> str:
    parts = []
    if video.prompt:
        parts.append(video.prompt)
    if video.image:
        parts.append(f"from {Path(video.image).name}")
    parts.append(f"seed {video.seed}")
    return " · ".join(parts)


def _trim_to_budget(rows: Sequence[VideoRow], budget: int) -> int:
    """Delete videos from the rows until the rest fit in `budget` bytes, and return how many were deleted.

    Every row gets its most important video before any row gets its second.
    """
    candidates = []
    for row in rows:
        for priority, step in enumerate(_steps_by_priority(row)):
            candidates.append((priority, row, step))
    candidates.sort(key=lambda candidate: candidate[0])

    left_out = 0
    for priority, row, step in candidates:
        size = row.videos[step].stat().st_size
        if priority < _MAX_VIDEOS_PER_ROW and size <= budget:
            budget -= size
        else:
            del row.videos[step]
            left_out += 1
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


def _data_url(video: Path) -> str:
    return "data:video/mp4;base64," + base64.b64encode(video.read_bytes()).decode()
