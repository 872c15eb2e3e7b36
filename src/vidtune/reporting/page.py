"""The HTML report of `vidtune report`, with its ranking, curves and gallery of sample videos.

The report is one file that needs no other file and no network: its charts are inline SVG, and its videos are embedded.
The markup is in `templates/`.
"""

import base64
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from vidtune.config.changes import as_text
from vidtune.errors import UserError
from vidtune.reporting import charts
from vidtune.reporting.curves import report_curves
from vidtune.reporting.gallery import build_gallery
from vidtune.reporting.ranking import CONFIDENCE, RANKED_APART_NOTE, Ranking, rank_runs
from vidtune.reporting.reading import RunSummary, differing_keys, read_runs
from vidtune.reporting.scores import scored_runs
from vidtune.reporting.seeds import SPREAD
from vidtune.utils.outputs import Output

_TEMPLATES = Path(__file__).parent / "templates"
# Every version's report has had this line of templates/report.html, by which it is told from other pages.
_MARK = '<p class="quiet">vidtune report · '.encode()
_MARK_WITHIN_BYTES = 2**20


def write_report(folders: Sequence[Path], out: Path) -> None:
    """Write the report on all runs in `folders` to the HTML file `out`, which may replace only an earlier report."""
    write_page(rank_runs(read_runs(folders)), folders, out)


def write_page(ranking: Ranking, folders: Sequence[Path], out: Path) -> None:
    """Do as `write_report` does, for runs that have already been read from `folders`."""
    if out.suffix not in (".html", ".htm"):
        raise UserError(f"--out {out} must name an .html file.")
    output = Output(out, "`vidtune report --out`")
    output.require_replaceable("a report", _is_report)
    page = _page_html(ranking, folders)
    with output.writing_file() as draft:
        draft.write_text(page, encoding="utf-8", errors="backslashreplace")


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return _MARK in file.read(_MARK_WITHIN_BYTES)


def report_html(folders: Sequence[Path]) -> str:
    """Return the HTML of the report on all runs in `folders`."""
    return _page_html(rank_runs(read_runs(folders)), folders)


def _page_html(ranking: Ranking, folders: Sequence[Path]) -> str:
    runs = ranking.runs
    script = (_TEMPLATES / "report.js").read_text(encoding="utf-8")
    return render(
        "report.html",
        title=_title(folders),
        ranking=ranking,
        **page_values(ranking),
        charts=[charts.chart(curves) for curves in report_curves(ranking.groups)],
        gallery=build_gallery(runs),
        scored=scored_runs(runs),
        differing_keys=differing_keys(runs),
        script=script,
        # The page's content security policy lets only the script with this hash run.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _title(folders: Sequence[Path]) -> str:
    """Return the folders' names, or that of the folder above them all if some are alike, as seeds' folders are."""
    names = [folder.name for folder in folders]
    if len(set(names)) < len(names):
        return Path(os.path.commonpath([folder.absolute() for folder in folders])).name or "Runs"
    return ", ".join(names)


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
    environment.globals["spread"] = SPREAD
    return environment.get_template(template).render(values)


def page_values(ranking: Ranking) -> dict[str, Any]:
    """Return what the macros of templates/parts.html need. They refer to a run by its index in `runs`."""
    runs = ranking.runs
    by_run: dict[RunSummary, tuple[str, str]] = {}
    for number, group in enumerate(ranking.groups):
        color, dashes = charts.stroke(number)
        # These are values of SVG's stroke and stroke-dasharray. The seeds of one setting share theirs.
        by_run |= dict.fromkeys(group.runs, (color, " ".join(map(str, dashes)) or "none"))
    return {"runs": runs, "strokes": [by_run[run] for run in runs]}


def _data_url(video: Path) -> str:
    return "data:video/mp4;base64," + base64.b64encode(video.read_bytes()).decode()
