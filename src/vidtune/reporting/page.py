"""`vidtune report`: one page that needs no other file and no network."""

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
from vidtune.reporting.ranking import APART, CONFIDENCE, Ranking, rank_runs
from vidtune.reporting.reading import RunSummary, differing, read_runs
from vidtune.utils.files import write_text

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


def build_gallery(runs: Sequence[RunSummary], budget: int = BUDGET_BYTES) -> Gallery:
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


def _by_prompt(run: RunSummary) -> dict[str, dict[int, Path]]:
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


_TEMPLATES = Path(__file__).parent / "templates"
# Okabe and Ito's colours, which stay apart under colour blindness, and three more.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#8a6bd1", "#a39b1c", "#8c8c8c")
_DASHES = ("none", "6 3", "2 3")
_LOSS_WINDOW = 10


def write_report(folders: Sequence[Path], out: Path) -> None:
    if out.suffix not in (".html", ".htm"):
        raise UserError(f"--out {out} must name an .html file.")
    page = report(folders)
    try:
        write_text(out, page)
    except OSError as error:
        raise UserError(f"{out} cannot be written: {error.strerror}. Choose another place with --out.") from error


def report(folders: Sequence[Path]) -> str:
    ranked = rank_runs(read_runs(folders))
    runs, script = ranked.runs, (_TEMPLATES / "report.js").read_text(encoding="utf-8")
    return render(
        "report.html",
        title=", ".join(folder.name for folder in folders),
        ranking=ranked,
        runs=runs,
        strokes=_strokes(ranked),
        charts=[chart for chart in _charts(runs) if chart],
        gallery=build_gallery(runs),
        differing=differing(runs),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"embedded": embedded, "setting": as_text}
    environment.globals |= {"frame": charts, "confidence": f"{CONFIDENCE:.0%}", "apart": APART}
    return environment.get_template(template).render(values)


def held_out_chart(runs: Sequence[RunSummary]) -> charts.Chart | None:
    curves = [[(one.step, loss) for one in run.held_out if (loss := one.mean) is not None] for run in runs]
    return charts.chart("Held-out loss", "step", dict(enumerate(curves)))


def _charts(runs: Sequence[RunSummary]) -> list[charts.Chart | None]:
    def over_steps(title: str, key: str, window: int) -> charts.Chart | None:
        # A short run is drawn whole.
        curves = [charts.averaged(run.curve(key), min(window, len(run.steps) // 10)) for run in runs]
        return charts.chart(title, "step", dict(enumerate(curves)), linear=key == "lr")

    return [
        held_out_chart(runs),
        charts.chart("Last held-out loss by noise level", "level", dict(enumerate(map(_by_level, runs)))),
        over_steps("Training loss, smoothed", "loss", _LOSS_WINDOW),
        over_steps("Gradient norm, smoothed", "grad_norm", _LOSS_WINDOW),
        over_steps("Learning rate", "lr", 1),
        over_steps("Seconds a step", "seconds", _LOSS_WINDOW),
    ]


def _by_level(run: RunSummary) -> charts.Points:
    line = run.held_out[-1].line() if run.held_out else {}
    return [(float(key.partition("/")[2]), loss) for key, loss in line.items() if "/" in key and loss is not None]


def _strokes(ranked: Ranking) -> list[tuple[str, str]]:
    """The colour and dashes of each run. Seeds of one setting share theirs."""
    groups = [len(entry.runs) for table in ranked.tables for entry in table] + [1] * len(ranked.unranked)
    numbers = [number for number, size in enumerate(groups) for _ in range(size)]
    return [(COLOURS[n % len(COLOURS)], _DASHES[n // len(COLOURS) % len(_DASHES)]) for n in numbers]
