"""Ranks runs by held-out loss, with a confidence interval for each run's difference from the best.

Comparable runs have seen the same clips with the same noise, so their losses are compared in pairs. That reveals gaps
which are far smaller than the spread between clips. docs/sweeps.md explains how to read the results.
"""

import functools
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from vidtune.reporting.reading import RunSummary
from vidtune.reporting.seeds import SEED_KEY, Mean, SeedGroup, group_seeds
from vidtune.runs.records import FEW_CLIPS
from vidtune.utils import console
from vidtune.utils.console import printable

CONFIDENCE = 0.95
RANKED_APART_NOTE = (
    "These runs differ in model, clip size, noise levels or held-out clips, so each kind is ranked apart."
)

# Held-out losses by training seed, and then by clip id.
LossesBySeed = Mapping[int, Mapping[str, float]]

# These keys change the latents, the target or the conditioning, and so the scale of the loss.
_LOSS_SCALE_KEYS = re.compile(r"model\.(?!native\.)|data\.(size|frames|fps|buckets)$")


@dataclass(frozen=True)
class Difference:
    """The mean of paired differences in held-out loss, with its Student's t interval."""

    mean: float
    # Half the width of the interval, or None if there is only one pair.
    margin: float | None
    # The number of pairs, and whether they are "clips" or "seeds".
    count: int
    unit: str

    @property
    def interval(self) -> tuple[float, float] | None:
        """The lower and upper end of the confidence interval, or None if there is only one pair."""
        return None if self.margin is None else (self.mean - self.margin, self.mean + self.margin)

    @property
    def clear(self) -> bool:
        """Whether the difference is significant, which means that its interval excludes zero."""
        return self.margin is not None and abs(self.mean) > self.margin

    @property
    def over(self) -> str:
        """What the interval covers, such as "4 clips" or "3 seeds"."""
        unit = self.unit if self.count > 1 else self.unit.removesuffix("s")
        return f"{self.count} {unit}"

    def __str__(self) -> str:
        if not self.margin:
            return f"{self.mean:+.3g}"
        # Both numbers are rounded to the margin's second significant digit.
        places = min(8, max(0, 1 - math.floor(math.log10(self.margin))))
        return f"{self.mean:+.{places}f} ± {self.margin:.{places}f}"


@dataclass(eq=False)
class RankedRun(SeedGroup):
    """One row of a ranking. It holds one run, or several that differ only in their training seed."""

    # The best row has rank 1.
    rank: int = 0
    # This row's loss minus the best row's. It is None for the best row itself.
    against_best: Difference | None = None

    @property
    def val_loss(self) -> float:
        """The last held-out loss, averaged over the clips and then over the seeds."""
        return self.val_loss_over_seeds.value

    @property
    def val_loss_over_seeds(self) -> Mean:
        """The last held-out loss, with its spread over the seeds."""
        return Mean.of([fmean(clips.values()) for clips in self.losses().values()])

    @property
    def against_start(self) -> Difference | None:
        """The last held-out loss minus the base model's, or None unless step 0 measured the same clips and levels."""
        for run in self.runs:
            first, last = run.held_out[0], run.held_out[-1]
            if first.step != 0 or first.levels != last.levels or first.by_clip().keys() != last.by_clip().keys():
                return None
        return paired_difference(self.losses(), self.losses(0))

    def losses(self, index: int = -1) -> LossesBySeed:
        """Return each clip's loss under each seed. `index` picks one of the validations, by default the last."""
        return {run.settings[SEED_KEY]: run.held_out[index].by_clip() for run in self.runs}


@dataclass(frozen=True)
class Ranking:
    """A set of runs, sorted by held-out loss wherever their losses can be compared."""

    # Each table is sorted best first. There are several if the runs differ in model, clip size or held-out clips.
    tables: list[list[RankedRun]]
    # The runs that have no final held-out loss, each with the reason.
    unranked: list[tuple[RunSummary, str]]

    @property
    def runs(self) -> list[RunSummary]:
        """All the runs: those of each table, best first, and then the unranked ones."""
        runs = []
        for table in self.tables:
            for row in table:
                runs += row.runs
        return runs + [run for run, _ in self.unranked]

    @functools.cached_property
    def groups(self) -> list[SeedGroup]:
        """The rows of each table, best first, and then the unranked runs with their seeds grouped likewise."""
        ranked = [row for table in self.tables for row in table]
        return [*ranked, *group_seeds((run for run, _ in self.unranked), SeedGroup)]

    @property
    def all_caveats(self) -> list[str]:
        """The caveats of all the tables, each once."""
        return list(dict.fromkeys(caveat for table in self.tables for caveat in self.caveats(table)))

    def caveats(self, table: Sequence[RankedRun]) -> list[str]:
        """Return what a reader must know before trusting one of the tables. Whatever shows a table shows these too."""
        caveats = _collapse_caveats(table)
        change = table[0].against_start
        if change and change.mean > 0:
            whose = table[0].label if len(table) == 1 else f"Even the best, {table[0].label},"
            caveats.append(f"{whose} ended with a higher held-out loss than the base model had ({change}).")
        clips = len(table[0].runs[0].held_out[-1].clips)
        if clips < FEW_CLIPS:
            caveats.append(
                f"The held-out loss rests on {clips} clip{'s' * (clips > 1)}, which is too few to rely on. Hold out at "
                f"least {FEW_CLIPS} with data.holdout or data.holdout_path, and let validation.clips allow them."
            )
        if len({frozenset(row.losses()) for row in table}) > 1 and any(len(row.runs) > 1 for row in table):
            caveats.append("The settings differ in their seeds, and a difference uses only the shared ones, if any.")
        for row in table:
            # Seeds that diverge and drop out would otherwise make an unstable setting look good.
            if lost := sum(row.has_settings_of(run) for run, _ in self.unranked):
                caveats.append(f"The figures of {row.label} leave out {lost} run{'s' * (lost > 1)} with no final loss.")
        return caveats


def rank_runs(runs: Sequence[RunSummary]) -> Ranking:
    """Group the finished runs into tables of comparable losses, and sort each table by its last held-out loss.

    The training loss plays no part, since runs may minimize different ones.
    """
    comparable: dict[str, list[RunSummary]] = {}
    unranked = []
    for run in runs:
        reason = _why_unranked(run)
        if reason:
            unranked.append((run, reason))
        else:
            comparable.setdefault(_comparison_key(run), []).append(run)

    tables = [group_seeds(members, RankedRun) for members in comparable.values()]
    for table in tables:
        table.sort(key=lambda row: row.val_loss)
        best = table[0]
        for rank, row in enumerate(table, 1):
            row.rank = rank
            if row is not best:
                row.against_best = paired_difference(row.losses(), best.losses())
    return Ranking(tables, unranked)


def print_ranking(ranking: Ranking) -> None:
    """Print the tables that end a sweep, followed by a line for each run that is not ranked."""
    console.say()
    if len(ranking.tables) > 1:
        console.say(RANKED_APART_NOTE)
    for table in ranking.tables:
        console.table(("#", "run", "held-out", "minus the best", "s/step", "GiB"), [_cells(row) for row in table])
        over = sorted({row.against_best.over for row in table if row.against_best})
        if over:
            console.say(f"± is a {CONFIDENCE:.0%} interval of the paired difference over {' or '.join(over)}.")
        for caveat in ranking.caveats(table):
            console.warn(printable(caveat))
    for run, reason in ranking.unranked:
        console.say(f"Not ranked: {printable(run.name)}: {reason.splitlines()[0]}")


def paired_difference(losses: LossesBySeed, reference: LossesBySeed) -> Difference:
    """Return `losses` minus `reference`, which must cover the same clips.

    If the two share several training seeds, each seed gives one pair. Otherwise each clip does, with its loss under the
    one shared seed, or with its mean over each side's own seeds if they share none.
    """
    shared_seeds = sorted(losses.keys() & reference.keys())
    if len(shared_seeds) > 1:
        by_seed = [fmean(losses[seed].values()) - fmean(reference[seed].values()) for seed in shared_seeds]
        return _mean_with_interval(by_seed, "seeds")

    def clip_loss(side: LossesBySeed, clip: str) -> float:
        seeds = shared_seeds or list(side)
        return fmean(side[seed][clip] for seed in seeds)

    clips = next(iter(losses.values()))
    by_clip = [clip_loss(losses, clip) - clip_loss(reference, clip) for clip in clips]
    return _mean_with_interval(by_clip, "clips")


def t_quantile(degrees_of_freedom: int) -> float:
    """Return the t for which the share `CONFIDENCE` of Student's t distribution lies between -t and t.

    It is computed here so that the command line does not need SciPy. The search is a bisection on the angle
    atan(t / √degrees_of_freedom), which unlike t has a finite range.
    """
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        angle = (low + high) / 2
        if _t_probability_within(angle, degrees_of_freedom) < CONFIDENCE:
            low = angle
        else:
            high = angle
    return math.sqrt(degrees_of_freedom) * math.tan(low)


def _t_probability_within(angle: float, degrees_of_freedom: int) -> float:
    """Return P(|T| < t) for t = √degrees_of_freedom · tan(angle).

    For whole degrees of freedom this is a finite series in cos(angle): of its odd powers if they are odd, and of its
    even powers otherwise.
    """
    first_power = degrees_of_freedom % 2
    term = math.cos(angle) ** first_power
    series = 0.0
    for power in range(first_power, degrees_of_freedom - 1, 2):
        series += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    if first_power == 1:
        return (angle + math.sin(angle) * series) * 2 / math.pi
    return math.sin(angle) * series


def _mean_with_interval(differences: Sequence[float], unit: str) -> Difference:
    count = len(differences)
    margin = t_quantile(count - 1) * stdev(differences) / math.sqrt(count) if count > 1 else None
    return Difference(fmean(differences), margin, count, unit)


def _why_unranked(run: RunSummary) -> str | None:
    """Return why a run cannot be ranked, or None if it can."""
    if run.status != "completed":
        reason = run.status
        if run.steps:
            reason += f" at step {run.steps[-1]['step']}"
        if run.error:
            reason += f": {run.error}"
        return reason
    if not run.held_out:
        return "completed, with no held-out loss"
    validated_step = run.held_out[-1].step
    if validated_step != run.result.get("step"):
        return f"completed, but its last held-out loss is from step {validated_step}"
    if run.val_loss is None:
        return "completed, with a held-out loss that is not finite"
    return None


def _comparison_key(run: RunSummary) -> str:
    """Return a string that is equal for two runs if their held-out losses measure the same thing."""
    last = run.held_out[-1]
    settings = {key: value for key, value in run.settings.items() if _LOSS_SCALE_KEYS.match(key)}
    return json.dumps([settings, last.levels, sorted(last.by_clip())], sort_keys=True, default=str)


def _collapse_caveats(table: Sequence[RankedRun]) -> list[str]:
    caveats = []
    best = table[0]
    if best.collapse and len(table) == 1:
        caveats.append(f"The samples of {best.label} have collapsed: they are {best.collapse}.")
    elif best.collapse:
        caveats.append(f"{best.label} has the lowest held-out loss, but its samples are {best.collapse}.")
        if next_best := next((row for row in table if not row.collapse), None):
            caveats[0] += f" The best that is not known to have collapsed is {next_best.label}."
        else:
            caveats[0] += " Every other run has collapsed too."
    if unchecked := [row.label for row in table if not row.collapse and not row.collapse_checked]:
        whose = "" if len(unchecked) == len(table) else f" for {'; '.join(unchecked)}"
        caveats.append(
            f"Collapse was not checked{whose}, for lack of samples from the last step, and a model that draws black "
            "videos can have a low loss. Set validation.samples to check."
        )
    return caveats


def _cells(row: RankedRun) -> tuple[object, ...]:
    """Return the cells of one row of the printed table."""
    seconds_per_step = fmean(run.figures["seconds_per_step"] or 0 for run in row.runs)
    peak_gib = max(run.figures["gpu_peak_gib"] or run.figures["host_peak_gib"] or 0 for run in row.runs)
    gap = ""
    if row.against_best:
        gap = str(row.against_best)
        if not row.against_best.clear:
            gap += " (unclear)"
    return row.rank, row.marked(row.name), f"{row.val_loss:.4g}", gap, f"{seconds_per_step:.3g}", f"{peak_gib:.1f}"
