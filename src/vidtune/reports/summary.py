"""The ranked table that ends a sweep."""

from statistics import fmean

from vidtune import console
from vidtune.reports.intervals import CONFIDENCE
from vidtune.reports.ranking import Entry, Ranking

APART = "These runs differ in model, clip size, noise levels or held-out clips, so each kind is ranked apart."


def show(ranking: Ranking) -> None:
    console.say()
    if len(ranking.tables) > 1:
        console.say(APART)
    for table in ranking.tables:
        console.table(("#", "run", "held-out", "minus the best", "s/step", "GiB"), map(_row, table))
        if over := sorted({entry.against_best.over for entry in table if entry.against_best}):
            console.say(f"± is a {CONFIDENCE:.0%} interval of the paired difference over {' or '.join(over)}.")
    for run, reason in ranking.unranked:
        console.say(f"Not ranked: {run.name}: {reason.splitlines()[0]}")


def _row(entry: Entry) -> tuple[object, ...]:
    figures = [run.figures for run in entry.runs]
    seconds = [one["seconds_per_step"] or 0 for one in figures]
    peak = max(one["gpu_peak_gib"] or one["host_peak_gib"] or 0 for one in figures)
    difference = entry.against_best
    gap = f"{difference}{'' if difference.clear else ' (unclear)'}" if difference else ""
    return entry.rank, entry.name, f"{entry.val_loss:.4g}", gap, f"{fmean(seconds):.3g}", f"{peak:.1f}"
