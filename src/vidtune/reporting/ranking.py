"""The ranked table that ends a sweep."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev

from vidtune.reporting.reading import RunSummary
from vidtune.utils import console

CONFIDENCE = 0.95
# Each clip's held-out loss, for each training seed.
Losses = Mapping[int, Mapping[str, float]]


@dataclass(frozen=True)
class Difference:
    mean: float
    # None if there is only one pair.
    margin: float | None
    count: int
    # What the interval covers: "clips" or "seeds".
    unit: str

    @property
    def interval(self) -> tuple[float, float] | None:
        return None if self.margin is None else (self.mean - self.margin, self.mean + self.margin)

    @property
    def clear(self) -> bool:
        """Whether the interval leaves out zero."""
        return self.margin is not None and abs(self.mean) > self.margin

    @property
    def over(self) -> str:
        return f"{self.count} {self.unit if self.count > 1 else self.unit[:-1]}"

    def __str__(self) -> str:
        if not self.margin:
            return f"{self.mean:+.3g}"
        # Both to the margin's second figure.
        places = min(8, max(0, 1 - math.floor(math.log10(self.margin))))
        return f"{self.mean:+.{places}f} ± {self.margin:.{places}f}"


def paired(losses: Losses, reference: Losses) -> Difference:
    """`losses` minus `reference`, on the same clips: seed by seed if they share several, and otherwise clip by clip."""
    if len(seeds := sorted(losses.keys() & reference.keys())) > 1:
        return _summed_up([fmean(losses[seed].values()) - fmean(reference[seed].values()) for seed in seeds], "seeds")

    def at(side: Losses, clip: str) -> float:
        return fmean(side[seed][clip] for seed in seeds or side)

    return _summed_up([at(losses, clip) - at(reference, clip) for clip in next(iter(losses.values()))], "clips")


def _summed_up(differences: Sequence[float], unit: str) -> Difference:
    count = len(differences)
    margin = t_quantile(count - 1) * stdev(differences) / math.sqrt(count) if count > 1 else None
    return Difference(fmean(differences), margin, count, unit)


def t_quantile(freedom: int) -> float:
    """The t within which CONFIDENCE of the distribution lies, by bisection on the angle atan(t / √freedom)."""
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        angle = (low + high) / 2
        low, high = (angle, high) if _share_within(angle, freedom) < CONFIDENCE else (low, angle)
    return math.sqrt(freedom) * math.tan(low)


def _share_within(angle: float, freedom: int) -> float:
    """The t distribution's closed form for whole degrees of freedom, which spares the command line SciPy."""
    odd = freedom % 2
    term, total = math.cos(angle) ** odd, 0.0
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    return (angle + math.sin(angle) * total) * 2 / math.pi if odd else math.sin(angle) * total


_SEED = "train.seed"
# These change the latents, the target or the conditioning, and so the scale of the loss.
_MEASURE = re.compile(r"model\.(?!native\.)|data\.(size|frames|fps|buckets)$")


@dataclass(eq=False)
class RankedRun:
    """Runs that differ only in their seed."""

    runs: list[RunSummary] = field(default_factory=list)
    rank: int = 0
    # None for the best itself.
    against_best: Difference | None = None

    @property
    def name(self) -> str:
        if len(self.runs) == 1:
            return self.runs[0].name
        shared = [word for word in self.runs[0].words if all(word in run.words for run in self.runs)]
        return f"{' '.join(shared) or self.runs[0].name.partition(f'{_SEED}=')[0] or 'all'} ({len(self.runs)} seeds)"

    @property
    def val_loss(self) -> float:
        return fmean(fmean(clips.values()) for clips in self.losses().values())

    @property
    def against_start(self) -> Difference | None:
        """What training changed, from step 0."""
        ends = [(run.held_out[0], run.held_out[-1]) for run in self.runs]
        if any(
            first.step or first.levels != last.levels or first.by_clip().keys() != last.by_clip().keys()
            for first, last in ends
        ):
            return None
        return paired(self.losses(), self.losses(0))

    def losses(self, index: int = -1) -> Losses:
        return {run.settings[_SEED]: run.held_out[index].by_clip() for run in self.runs}


@dataclass(frozen=True)
class Ranking:
    # Each is ranked apart, best first. There are several if the runs differ in model, clip size or held-out clips.
    tables: list[list[RankedRun]]
    # With the reason for each.
    unranked: list[tuple[RunSummary, str]]

    @property
    def runs(self) -> list[RunSummary]:
        ranked = [run for table in self.tables for entry in table for run in entry.runs]
        return ranked + [run for run, _ in self.unranked]


def rank_runs(found: Sequence[RunSummary]) -> Ranking:
    tables: dict[str, list[RankedRun]] = {}
    unranked = []
    for run in found:
        if reason := _unrankable(run):
            unranked.append((run, reason))
            continue
        table = tables.setdefault(_measure(run), [])
        if not (entry := next((entry for entry in table if _is_another_seed(run, entry)), None)):
            table.append(entry := RankedRun())
        entry.runs.append(run)
    for table in tables.values():
        table.sort(key=lambda entry: entry.val_loss)
        for place, entry in enumerate(table, 1):
            entry.rank = place
            entry.against_best = paired(entry.losses(), table[0].losses()) if place > 1 else None
    return Ranking(list(tables.values()), unranked)


def _unrankable(run: RunSummary) -> str | None:
    if run.status != "completed":
        reached = f" at step {run.steps[-1]['step']}" if run.steps else ""
        return f"{run.status}{reached}" + (f": {run.error}" if run.error else "")
    if not run.held_out:
        return "completed, with no held-out loss"
    if (step := run.held_out[-1].step) != run.result.get("step"):
        return f"completed, but its last held-out loss is from step {step}"
    return "completed, with a held-out loss that is not finite" if run.val_loss is None else None


def _measure(run: RunSummary) -> str:
    last = run.held_out[-1]
    settings = {key: value for key, value in run.settings.items() if _MEASURE.match(key)}
    return json.dumps([settings, last.levels, sorted(last.by_clip())], sort_keys=True, default=str)


def _is_another_seed(run: RunSummary, entry: RankedRun) -> bool:
    same = run.settings | {_SEED: None} == entry.runs[0].settings | {_SEED: None}
    return same and all(other.settings[_SEED] != run.settings[_SEED] for other in entry.runs)


APART = "These runs differ in model, clip size, noise levels or held-out clips, so each kind is ranked apart."


def print_ranking(ranking: Ranking) -> None:
    console.say()
    if len(ranking.tables) > 1:
        console.say(APART)
    for table in ranking.tables:
        console.table(("#", "run", "held-out", "minus the best", "s/step", "GiB"), map(_row, table))
        if over := sorted({entry.against_best.over for entry in table if entry.against_best}):
            console.say(f"± is a {CONFIDENCE:.0%} interval of the paired difference over {' or '.join(over)}.")
    for run, reason in ranking.unranked:
        console.say(f"Not ranked: {run.name}: {reason.splitlines()[0]}")


def _row(entry: RankedRun) -> tuple[object, ...]:
    figures = [run.figures for run in entry.runs]
    seconds = [one["seconds_per_step"] or 0 for one in figures]
    peak = max(one["gpu_peak_gib"] or one["host_peak_gib"] or 0 for one in figures)
    difference = entry.against_best
    gap = f"{difference}{'' if difference.clear else ' (unclear)'}" if difference else ""
    return entry.rank, entry.name, f"{entry.val_loss:.4g}", gap, f"{fmean(seconds):.3g}", f"{peak:.1f}"
