"""`vidtune report`: one page that needs no other file and no network."""

import base64
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from vidtune.config.changes import as_text
from vidtune.errors import UserError
from vidtune.files import write_text
from vidtune.reports import charts, gallery, intervals, ranking, summary
from vidtune.reports.reading import Record, differing, read_runs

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
    ranked = ranking.rank(read_runs(folders))
    runs, script = ranked.runs, (_TEMPLATES / "report.js").read_text(encoding="utf-8")
    return render(
        "report.html",
        title=", ".join(folder.name for folder in folders),
        ranking=ranked,
        runs=runs,
        strokes=_strokes(ranked),
        charts=[chart for chart in _charts(runs) if chart],
        gallery=gallery.gallery(runs),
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
    environment.filters |= {"embedded": gallery.embedded, "setting": as_text}
    environment.globals |= {"frame": charts, "confidence": f"{intervals.CONFIDENCE:.0%}", "apart": summary.APART}
    return environment.get_template(template).render(values)


def held_out_chart(runs: Sequence[Record]) -> charts.Chart | None:
    curves = [[(one.step, loss) for one in run.held_out if (loss := one.mean) is not None] for run in runs]
    return charts.chart("Held-out loss", "step", dict(enumerate(curves)))


def _charts(runs: Sequence[Record]) -> list[charts.Chart | None]:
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


def _by_level(run: Record) -> charts.Points:
    line = run.held_out[-1].line() if run.held_out else {}
    return [(float(key.partition("/")[2]), loss) for key, loss in line.items() if "/" in key and loss is not None]


def _strokes(ranked: ranking.Ranking) -> list[tuple[str, str]]:
    """The colour and dashes of each run. Seeds of one setting share theirs."""
    groups = [len(entry.runs) for table in ranked.tables for entry in table] + [1] * len(ranked.unranked)
    numbers = [number for number, size in enumerate(groups) for _ in range(size)]
    return [(COLOURS[n % len(COLOURS)], _DASHES[n // len(COLOURS) % len(_DASHES)]) for n in numbers]
