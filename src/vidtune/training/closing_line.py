"""The line that ends a run, which says whether the loss went down."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev

from vidtune.runs.records import FEW_CLIPS, HeldOutRecord

# A step's loss depends far more on the noise levels that it drew than on the weights, so shorter means say nothing.
_MIN_STEPS_AVERAGED = 50


def closing_line(held_out: Sequence[HeldOutRecord], losses: Mapping[str | None, Sequence[float]]) -> str | None:
    """Describe the held-out loss over the run, or the training `losses` if `held_out` is empty.

    `losses` are by expert, and a run without experts has the key None. Each expert gets a line of its own, because
    their losses differ in size, and a mixture would show false trends.
    """
    if held_out:
        return _describe_held_out(held_out)
    return "\n".join(_describe_training(losses[expert], expert) for expert in sorted(losses, key=str)) or None


def _describe_held_out(held_out: Sequence[HeldOutRecord]) -> str:
    first, last = held_out[0], held_out[-1]
    shown = [first, last] if first is not last else [last]
    clips = len(last.clips)
    line = f"Held-out loss: {', '.join(map(_loss_at_step, shown))}, on {clips} clip{'s' * (clips > 1)}."
    lowest = min(held_out, key=lambda record: math.inf if record.mean is None else record.mean)
    if lowest not in shown:
        line += f" The lowest was {_loss_at_step(lowest)}."
    if clips < FEW_CLIPS:
        line += " That is too few clips to rely on."
    return line


def _loss_at_step(record: HeldOutRecord) -> str:
    loss = "not finite" if record.mean is None else f"{record.mean:.4f}"
    return f"{loss} at step {record.step}"


def _describe_training(losses: Sequence[float], expert: str | None) -> str:
    whose = f" of the {expert} expert" if expert else ""
    window = max(_MIN_STEPS_AVERAGED, len(losses) // 10)
    if len(losses) < 2 * window:
        return (
            f"Training loss{whose}: {fmean(losses):.4f} on average. Without a held-out loss, it takes at least "
            f"{2 * window} steps to tell a trend from noise."
        )
    start, end = (
        f"{fmean(part):.4f} ± {stdev(part) / math.sqrt(window):.4f}" for part in (losses[:window], losses[-window:])
    )
    return f"Training loss{whose}: {start} over the first {window} steps, {end} over the last (mean ± standard error)."
