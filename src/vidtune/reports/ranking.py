"""Ranks runs by their last held-out loss, wherever those losses measure the same thing."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from vidtune.reports.intervals import Difference, Losses, paired
from vidtune.reports.reading import Record

_SEED = "train.seed"
# These change the latents, the target or the conditioning, and so the scale of the loss.
_MEASURE = re.compile(r"model\.(?!native\.)|data\.(size|frames|fps|buckets)$")


@dataclass(eq=False)
class Entry:
    """Runs that differ only in their seed."""

    runs: list[Record] = field(default_factory=list)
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
    tables: list[list[Entry]]
    # With the reason for each.
    unranked: list[tuple[Record, str]]

    @property
    def runs(self) -> list[Record]:
        ranked = [run for table in self.tables for entry in table for run in entry.runs]
        return ranked + [run for run, _ in self.unranked]


def rank(found: Sequence[Record]) -> Ranking:
    tables: dict[str, list[Entry]] = {}
    unranked = []
    for run in found:
        if reason := _unrankable(run):
            unranked.append((run, reason))
            continue
        table = tables.setdefault(_measure(run), [])
        if not (entry := next((entry for entry in table if _is_another_seed(run, entry)), None)):
            table.append(entry := Entry())
        entry.runs.append(run)
    for table in tables.values():
        table.sort(key=lambda entry: entry.val_loss)
        for place, entry in enumerate(table, 1):
            entry.rank = place
            entry.against_best = paired(entry.losses(), table[0].losses()) if place > 1 else None
    return Ranking(list(tables.values()), unranked)


def _unrankable(run: Record) -> str | None:
    if run.status != "completed":
        reached = f" at step {run.steps[-1]['step']}" if run.steps else ""
        return f"{run.status}{reached}" + (f": {run.error}" if run.error else "")
    if not run.held_out:
        return "completed, with no held-out loss"
    if (step := run.held_out[-1].step) != run.result.get("step"):
        return f"completed, but its last held-out loss is from step {step}"
    return "completed, with a held-out loss that is not finite" if run.val_loss is None else None


def _measure(run: Record) -> str:
    last = run.held_out[-1]
    settings = {key: value for key, value in run.settings.items() if _MEASURE.match(key)}
    return json.dumps([settings, last.levels, sorted(last.by_clip())], sort_keys=True, default=str)


def _is_another_seed(run: Record, entry: Entry) -> bool:
    same = run.settings | {_SEED: None} == entry.runs[0].settings | {_SEED: None}
    return same and all(other.settings[_SEED] != run.settings[_SEED] for other in entry.runs)
