"""Which curves a set of runs has, each as a mean over seeds. The report and the figures for a paper both draw these."""

import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from vidtune.errors import UserError
from vidtune.reporting.reading import RunSummary, differing_keys
from vidtune.reporting.seeds import Mean, Points, SeedGroup
from vidtune.runs.collapse import CHECK_METRICS
from vidtune.utils.console import printable

# The name of the one curve whose x is the noise level and not the step.
BY_NOISE_LEVEL = "val_loss_by_level"

_TITLES = {
    "val_loss": "Held-out loss",
    BY_NOISE_LEVEL: "Last held-out loss",
    "loss": "Training loss",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
    "seconds": "Seconds a step",
}
# These can be plotted by name, but say too little about a method to be drawn unasked.
_BOOKKEEPING = (
    "data_wait",
    "dropped_gradients",
    "epoch",
    "loss_scale",
    "samples/collapsed",
    "tokens_per_second",
    "update_ratio",
    "utilisation",
)
_SMOOTHING_STEPS = 10
_MAX_POINTS = 120
# The y axis is logarithmic if the largest value is more than this many times the smallest.
_LOG_SCALE_RATIO = 8
# These keys change what a step's loss measures. The held-out loss ignores them.
_TRAINING_LOSS_KEYS = re.compile(r"objective\.|loss\.|model\.|data\.(path|mix|size|frames|fps|buckets)$")


@dataclass(frozen=True)
class Curves:
    """One metric of several groups of runs."""

    metric: str
    x_label: str
    # Each group's mean at each x. A group that lacks the metric is left out.
    lines: dict[SeedGroup, list[tuple[float, Mean]]]
    # Whether each point is a mean of several steps.
    smoothed: bool = False
    # Why the heights of the lines must not be compared, if there is a reason.
    caveat: str | None = None

    @property
    def title(self) -> str:
        """What the y axis shows."""
        return _TITLES.get(self.metric, self.metric) + (", smoothed" if self.smoothed else "")

    @property
    def logarithmic(self) -> bool:
        """Whether the values and their bands are positive and span a range that calls for a logarithmic axis."""
        means = [mean for line in self.lines.values() for _, mean in line]
        lowest = min(mean.low for mean in means)
        values = [mean.value for mean in means]
        return not _is_schedule(self.metric) and lowest > 0 and max(values) / min(values) > _LOG_SCALE_RATIO


def metric_names(runs: Sequence[RunSummary]) -> list[str]:
    """Return every metric that can be plotted for these runs, the built-in ones first."""
    return list(dict.fromkeys([*_TITLES, *(name for run in runs for name in run.metric_names)]))


def report_curves(groups: Sequence[SeedGroup]) -> list[Curves]:
    """Return the curves that a report shows: the built-in ones, the terms of the loss and the user's own metrics."""
    names = metric_names([run for group in groups for run in group.runs])
    shown = [name for name in names if name not in _BOOKKEEPING and not name.startswith("val_loss/")]
    found = [curves for name in shown if (curves := curves_of(groups, name))]
    # A check for collapse that found nothing is a flat line at zero.
    return [
        curves
        for curves in found
        if curves.metric not in CHECK_METRICS or any(mean.value for line in curves.lines.values() for _, mean in line)
    ]


def curves_of(groups: Sequence[SeedGroup], metric: str) -> Curves | None:
    """Return one metric of each group over its steps, or None if no group has it."""
    lines = {}
    smoothed = False
    for group in groups:
        points = _points(metric)
        window = 1
        if any(metric in line for line in group.runs[0].steps):
            count = len(points(group.runs[0]))
            # A short run gets a smaller window, so that its curve keeps at least ten points.
            window = 1 if _is_schedule(metric) else min(_SMOOTHING_STEPS, count // 10)
            window = max(1, window, math.ceil(count / _MAX_POINTS))
        if line := group.mean_curve(_thinned(points, window, mean=not _is_schedule(metric))):
            lines[group] = line
            smoothed |= window > 1 and not _is_schedule(metric)
    if not lines:
        return None
    x_label = "noise level" if metric == BY_NOISE_LEVEL else "step"
    return Curves(metric, x_label, lines, smoothed, _caveat(metric, [group.runs[0] for group in lines]))


def over_epochs(curves: Curves) -> Curves:
    """Return the same curves with each step replaced by the epochs that had been trained by then."""
    if curves.metric == BY_NOISE_LEVEL:
        raise UserError(f"{BY_NOISE_LEVEL} is drawn over the noise level, and not over epochs. Leave out x.")
    lines = {}
    for group, line in curves.lines.items():
        # A step logs the whole number of its epoch, counted from 1, so the last change gives an epoch's length.
        pairs = itertools.pairwise(group.runs[0].curve("epoch"))
        lengths = [step / (later - 1) for (step, earlier), (_, later) in pairs if later > earlier >= 1]
        if not lengths:
            raise UserError(printable(f"{group.label} has logged no second epoch. Plot it over steps."))
        lines[group] = [(step / lengths[-1], mean) for step, mean in line]
    return dataclasses.replace(curves, x_label="epoch", lines=lines)


def _is_schedule(metric: str) -> bool:
    """Return whether a metric follows from the step alone, and so has no noise to smooth away."""
    return metric.partition("/")[0] in ("lr", "epoch")


def _points(metric: str) -> Callable[[RunSummary], Points]:
    if metric == "val_loss":
        return lambda run: [(record.step, record.mean) for record in run.held_out if record.mean is not None]
    if metric == BY_NOISE_LEVEL:
        return _last_loss_by_level
    return lambda run: run.curve(metric)


def _last_loss_by_level(run: RunSummary) -> Points:
    line = run.held_out[-1].metrics_line() if run.held_out else {}
    by_level = {key.removeprefix("val_loss/"): loss for key, loss in line.items() if key.startswith("val_loss/")}
    return [(float(level), loss) for level, loss in by_level.items() if loss is not None]


def _thinned(points: Callable[[RunSummary], Points], window: int, mean: bool) -> Callable[[RunSummary], Points]:
    """Keep one point for each `window` steps that a run logged, with their mean or else the last of their values."""

    def thinned(run: RunSummary) -> Points:
        values = points(run)
        if window == 1 or not values:
            return values
        # Windows are cut by step and not by position, so that seeds still line up after one has skipped a step.
        last = values[-1][0]
        width = window * min((later[0] - earlier[0] for earlier, later in itertools.pairwise(values)), default=1)
        windows: dict[float, list[float]] = {}
        for step, value in values:
            windows.setdefault(min(last, width * math.ceil(step / width)), []).append(value)
        return [(step, fmean(within) if mean else within[-1]) for step, within in windows.items()]

    return thinned


def _caveat(metric: str, runs: Sequence[RunSummary]) -> str | None:
    if metric == "loss" and any(_TRAINING_LOSS_KEYS.match(key) for key in differing_keys(runs)):
        return "The runs differ in what this loss measures, so lower is not better."
    return None
