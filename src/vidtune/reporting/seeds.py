"""Groups the runs that differ only in their training seed, and averages their figures and curves."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import NamedTuple, Self, TypeVar

from vidtune.reporting.collapse import check_run
from vidtune.reporting.reading import RunSummary
from vidtune.runs.folder import Run

SEED_KEY = "train.seed"
# What the spread over seeds is, in the words that every table and figure uses.
SPREAD = "mean ± 1 standard deviation"
# What a run's name may have before the number of its seed, as in "train.seed=2", "huber/seed-2" and "huber_s2".
_BEFORE_A_SEED = r"[-_/. ]*(?:(?:train\.)?seed[-_=]?|(?<![a-z])s)?"

# The (x, y) values of one curve.
Points = Sequence[tuple[float, float]]


class Mean(NamedTuple):
    """The mean of a figure over seeds, and its sample standard deviation, which is None for a single seed."""

    value: float
    std: float | None

    @classmethod
    def of(cls, values: Sequence[float]) -> Self:
        """Average one value from each seed."""
        return cls(fmean(values), stdev(values) if len(values) > 1 else None)

    @property
    def low(self) -> float:
        """The lower edge of the band."""
        return self.value - (self.std or 0)

    @property
    def high(self) -> float:
        """The upper edge of the band."""
        return self.value + (self.std or 0)

    def __str__(self) -> str:
        if self.std is None:
            return f"{self.value:#.4g}"
        places = decimals([self])
        return f"{self.value:.{places}f} ± {self.std:.{places}f}"


def decimals(means: Sequence[Mean]) -> int:
    """Return the number of decimals for showing these together, which gives the smallest four significant digits."""
    sizes = [abs(mean.value) for mean in means if mean.value] or [1]
    # A mean that is zero but for rounding does not get all the decimals that it would need.
    places = max(0, 3 - math.floor(math.log10(max(min(sizes), max(sizes) / 1e5))))
    # A spread that rounds to zero would claim that the seeds agree exactly, so it may take up to two more.
    if spreads := [mean.std for mean in means if mean.std]:
        places = max(places, min(places + 2, -math.floor(math.log10(min(spreads)))))
    return places


@dataclass(eq=False)
class SeedGroup:
    """One run, or several that differ only in their training seed."""

    runs: list[RunSummary] = field(default_factory=list)

    @property
    def label(self) -> str:
        """The run's name, or what the names of several have in common."""
        first = self.runs[0]
        if len(self.runs) == 1:
            return first.name
        if shared := [part for part in first.name_parts if all(part in run.name_parts for run in self.runs)]:
            return " ".join(shared)
        common = set.intersection(*map(_names_without_seed, self.runs))
        return min(sorted(common), key=len, default=first.name) or "all"

    @property
    def name(self) -> str:
        """The label, followed by the number of seeds if there are several."""
        return self.label if len(self.runs) == 1 else f"{self.label} ({len(self.runs)} seeds)"

    @property
    def collapse(self) -> str | None:
        """How the last samples have collapsed, such as "black" or "frozen in 1 of 3 seeds". None if no run's have."""
        faults = [fault for fault, _ in self._checks if fault]
        if not faults:
            return None
        kinds = " or ".join(dict.fromkeys(faults))
        return kinds if len(faults) == len(self.runs) else f"{kinds} in {len(faults)} of {len(self.runs)} seeds"

    @property
    def collapse_checked(self) -> bool:
        """Whether every run has samples from its last step, and those could be checked for collapse."""
        return all(checked for _, checked in self._checks)

    @functools.cached_property
    def _checks(self) -> list[tuple[str | None, bool]]:
        return [_check_for_collapse(run) for run in self.runs]

    @property
    def collapse_status(self) -> str:
        """How the samples have collapsed, or else "no" or "not checked", for a column of a table."""
        return self.collapse or ("no" if self.collapse_checked else "not checked")

    def marked(self, name: str) -> str:
        """Return `name`, followed by how the samples have collapsed if they have."""
        return f"{name} (collapsed: {self.collapse})" if self.collapse else name

    def has_settings_of(self, run: RunSummary) -> bool:
        """Return whether `run` has this group's settings, apart from the seed."""
        return run.settings | {SEED_KEY: None} == self.runs[0].settings | {SEED_KEY: None}

    def mean(self, figure: Callable[[RunSummary], float | None]) -> Mean | None:
        """Average a figure over the seeds. Return None if any lacks it, since the rest would flatter the group."""
        values = [value for run in self.runs if (value := figure(run)) is not None]
        return Mean.of(values) if len(values) == len(self.runs) else None

    def mean_curve(self, curve: Callable[[RunSummary], Points]) -> list[tuple[float, Mean]]:
        """Average a curve over the seeds, at each x at which all of them have a value."""
        curves = [dict(curve(run)) for run in self.runs]
        shared = [x for x in curves[0] if all(x in other for other in curves)]
        return [(x, Mean.of([values[x] for values in curves])) for x in shared]


Group = TypeVar("Group", bound=SeedGroup)


def group_seeds(runs: Iterable[RunSummary], kind: type[Group]) -> list[Group]:
    """Put each run in the first group of which it is another seed, or else in a new one.

    A run that has not finished stays alone, because it would cut its group's curves short.
    """
    groups: list[Group] = []
    for run in runs:
        for group in groups:
            finished = run.status == group.runs[0].status == "completed"
            is_new_seed = all(other.settings.get(SEED_KEY) != run.settings.get(SEED_KEY) for other in group.runs)
            if finished and is_new_seed and group.has_settings_of(run):
                group.runs.append(run)
                break
        else:
            groups.append(kind([run]))
    return groups


def _check_for_collapse(run: RunSummary) -> tuple[str | None, bool]:
    """Return what is wrong with a run's latest samples, if anything, and whether its last step was checked."""
    checked = check_run(Run(run.dir))  # For a run that recorded no checks, this decodes its videos.
    if checked is None:
        return None, False
    step, result = checked
    return result.fault, step == run.result.get("step")


def _names_without_seed(run: RunSummary) -> set[str]:
    """Return the run's name with one mention of its seed cut out, such as "huber" for "huber/seed-2", in every way."""
    mentions = re.finditer(rf"{_BEFORE_A_SEED}(?<!\d){run.settings[SEED_KEY]}(?!\d)", run.name)
    return {(run.name[: found.start()] + run.name[found.end() :]).strip("-_/. ") for found in mentions}
