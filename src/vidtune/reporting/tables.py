"""The table of a paper, with a row for each setting and its seeds averaged, as CSV and as LaTeX.

Labels come from users' overrides and folder names, so each format escapes them in its own way.
"""

import csv
import io
import math
from collections.abc import Sequence
from typing import Any

from vidtune.reporting.ranking import CONFIDENCE, RankedRun, Ranking
from vidtune.reporting.reading import RunSummary, differing_keys
from vidtune.reporting.seeds import SEED_KEY, SPREAD, Mean, SeedGroup, decimals
from vidtune.runs.collapse import CHECK_METRICS
from vidtune.utils.console import printable

# The figures of `RunSummary.figures` that the table has.
_COSTS = ("trainable_parameters", "seconds_per_step", "gpu_peak_gib")
# A spreadsheet takes a cell that starts with one of these for a formula.
_FORMULA_STARTS = ("=", "+", "-", "@")
_LATEX_ESCAPES = str.maketrans(
    {
        **{character: "\\" + character for character in "#$%&_{}"},
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        # LaTeX's default font has other characters in the places of these.
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\texttt{\char34}",
        "`": r"\textasciigrave{}",
        # At the start of a row, these would be read as options of the command that ends the row before it.
        "[": "{[}",
        "*": "{*}",
        "±": r"$\pm$",
    }
)


def last_value(run: RunSummary, metric: str) -> float | None:
    """Return a metric of the run's last step, or None if that step has none."""
    if metric == "val_loss":
        return run.val_loss if run.held_out and run.held_out[-1].step == run.result.get("step") else None
    return dict(run.curve(metric)).get(run.result.get("step", -1))


def final_metrics(runs: Sequence[RunSummary]) -> list[str]:
    """Return the names of the metrics that users' own code logged at validations, and of the scores."""
    logged = {name for run in runs for line in run.validations for name in line}
    names = dict.fromkeys(name for run in runs for name in run.metric_names if name in logged)
    return [name for name in names if name.partition("/")[0] not in ("val_loss", "epoch") and name not in CHECK_METRICS]


def table_rows(ranking: Ranking) -> list[dict[str, Any]]:
    """Return a row for each group of seeds, best first. docs/sweeps.md describes the columns."""
    metrics = final_metrics(ranking.runs)
    keys = [key for key in differing_keys(ranking.runs) if key != SEED_KEY]
    numbers = {row: number for number, table in enumerate(ranking.tables) for row in table}
    rows = []
    for group in ranking.groups:
        first = group.runs[0]
        ranked = group if isinstance(group, RankedRun) else None
        gap = ranked.against_best if ranked else None
        row: dict[str, Any] = {
            "run": group.label,
            "status": first.status,
            "group": numbers[ranked] if ranked else None,
            "rank": ranked.rank if ranked else None,
            "seeds": len(group.runs),
            "clips": len(first.held_out[-1].clips) if ranked else None,
            "collapsed": group.collapse_status,
        }
        for metric in ("val_loss", *metrics):
            row[metric], row[f"{metric}_std"] = _last_mean(group, metric) or (None, None)
        row["base_val_loss"] = _value(group.mean(_base_loss))
        row["gap"] = gap.mean if gap else 0.0 if ranked else None
        row["gap_low"], row["gap_high"] = (gap and gap.interval) or (None, None)
        row["gap_over"] = gap.over if gap else None
        row |= {key: _cost(group, key) for key in _COSTS}
        rows.append(row | {key: first.settings.get(key) for key in keys})
    return rows


def as_csv(rows: Sequence[dict[str, Any]]) -> str:
    """Return the rows as CSV. Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for cells in (list(rows[0]), *(list(row.values()) for row in rows)):
        writer.writerow([cell if isinstance(cell, int | float | None) else _inert(cell) for cell in cells])
    return text.getvalue()


def as_latex(ranking: Ranking, metrics: Sequence[str]) -> str:
    """Return a booktabs table for each set of comparable runs, with a column for each of `metrics`."""
    tables = [_latex_table(table, ranking.caveats(table), metrics) for table in ranking.tables]
    comments = [f"% Not ranked: {printable(run.name)} ({printable(run.status)})\n" for run, _ in ranking.unranked]
    return "% This needs \\usepackage{booktabs}.\n" + "".join(comments) + "\n".join(tables)


def latex_text(text: str) -> str:
    """Return LaTeX that prints `text` as it is, on one line."""
    # Two hyphens would be joined into a dash. The second pass splits the pairs that the first one makes.
    return printable(text).translate(_LATEX_ESCAPES).replace("--", "-{}-").replace("--", "-{}-")


def _latex_table(table: Sequence[RankedRun], caveats: Sequence[str], metrics: Sequence[str]) -> str:
    base = _shared_base_loss(table)
    losses = _latex_means([row.val_loss_over_seeds for row in table] + ([Mean(base, None)] if base else []))
    if _has_clear_winner(table):
        losses[0] = rf"{{\boldmath{losses[0]}}}"
    columns = {
        "Setting": [latex_text(row.label) + r"$^\dagger$" * bool(row.collapse) for row in table],
        "Seeds": [str(len(row.runs)) for row in table],
        r"Held-out loss $\downarrow$": losses[: len(table)],
    }
    if len(table) > 1:
        columns["Minus the best"] = [_math(str(row.against_best)) if row.against_best else "--" for row in table]
    for metric in metrics:
        columns[f"{latex_text(metric)} "] = _latex_means([_last_mean(row, metric) for row in table])
    if len(set(counts := [_cost(row, "trainable_parameters") for row in table])) > 1:
        columns["Trainable"] = ["--" if count is None else f"{count:,.0f}" for count in counts]

    grid = [list(columns), *map(list, zip(*columns.values(), strict=True))]
    if base:
        grid.insert(1, ["Base model", "--", losses[-1], *["--"] * (len(columns) - 3)])
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    header, *body = ("    " + " & ".join(map(str.ljust, cells, widths)) + r" \\" for cells in grid)
    lines = [
        *(f"% {printable(caveat)}" for caveat in caveats),
        r"\begin{table}[t]",
        r"  \centering",
        rf"  \caption{{{_latex_caption(table)}}}",
        r"  \smallskip",
        rf"  \begin{{tabular}}{{l{'c' * (len(columns) - 1)}}}",
        r"    \toprule",
        header,
        r"    \midrule",
        *body,
        r"    \bottomrule",
        r"  \end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _has_clear_winner(table: Sequence[RankedRun]) -> bool:
    """Return whether the best row has earned bold type, which a reader takes for a result."""
    gaps = [row.against_best for row in table if row.against_best]
    change = table[0].against_start
    harmed = table[0].collapse or (change and change.mean > 0)
    return bool(gaps) and all(gap.clear for gap in gaps) and not harmed


def _latex_caption(table: Sequence[RankedRun]) -> str:
    """Say what the figures are and what they rest on. The advice on settings stays in the comments above the table."""
    clips = len(table[0].runs[0].held_out[-1].clips)
    caption = f"Loss on {clips} held-out clip{'s' * (clips > 1)} at the end of training"
    caption += f", as the {SPREAD} over seeds." if any(len(row.runs) > 1 for row in table) else "."
    if units := sorted({row.against_best.unit for row in table if row.against_best and row.against_best.margin}):
        caption += f" Differences are paired, with {CONFIDENCE:.0%} confidence intervals over {' or '.join(units)}."
    if _has_clear_winner(table):
        caption += " Bold marks the lowest loss, from which every other differs significantly."
    if any(not (row.collapse or row.collapse_checked) for row in table):
        caption += " Not every run's samples were checked for collapse."
    caption = latex_text(caption)
    if collapsed := [f"{row.label}, {row.collapse}" for row in table if row.collapse]:
        caption += r" $^\dagger$" + latex_text(f"The samples have collapsed: {'; '.join(collapsed)}.")
    return caption


def _latex_means(means: Sequence[Mean | None]) -> list[str]:
    """Format a column with the same number of decimals throughout."""
    places = decimals([mean for mean in means if mean])
    cells = []
    for mean in means:
        numbers = [f"{number:.{places}f}" for number in mean or () if number is not None]
        cells.append(_math(" ± ".join(numbers)) if numbers else "--")
    return cells


def _math(figure: str) -> str:
    mantissa, _, exponent = figure.replace("±", r"\pm").partition("e")
    return rf"${mantissa} \times 10^{{{int(exponent)}}}$" if exponent else f"${mantissa}$"


def _inert(value: object) -> str:
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def _last_mean(group: SeedGroup, metric: str) -> Mean | None:
    return group.mean(lambda run: last_value(run, metric))


def _cost(group: SeedGroup, key: str) -> float | None:
    value = _value(group.mean(lambda run: run.figures[key]))
    return round(value) if value is not None and key == "trainable_parameters" else value


def _value(mean: Mean | None) -> float | None:
    return mean.value if mean else None


def _base_loss(run: RunSummary) -> float | None:
    return run.held_out[0].mean if run.held_out and run.held_out[0].step == 0 else None


def _shared_base_loss(table: Sequence[RankedRun]) -> float | None:
    """Return the held-out loss before training, if all the runs agree on it to the digits that a table shows."""
    losses = [_base_loss(run) if row.against_start else None for row in table for run in row.runs]
    first = losses[0]
    return first if first and all(loss and math.isclose(loss, first, rel_tol=1e-4) for loss in losses) else None
