"""Compares two short runs of the same miniature, in a way that shows a wrong gradient.

Weights alone would not show it, because clipping and Adam both cancel a gradient's scale. So the comparison takes:

- each step's loss, and its gradient norm from before clipping, which has the scale;
- Adam's first moment of each parameter, which is an average of its clipped gradients, and so has the direction;
- the change in the weights, which shows that the optimizer's step reached all of them.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple, Self

import torch

from vidtune.checkpoint.format import OPTIMIZER, WEIGHTS, Checkpoint
from vidtune.doctor.findings import FAILED, PASSED, Finding
from vidtune.runs.folder import Run
from vidtune.types import Tensors
from vidtune.utils.modules import relative_error

# The relative error that rounding may cause in each format. docs/doctor.md sets these beside the measured errors.
ROUNDING = {"fp32": 1e-4, "fp16": 2e-2, "bf16": 0.1, "fp8": 0.3, "nf4": 0.8}
# Errors average out in a loss or a norm, so these keep a limit that shows a wrong scale even with quantized weights.
_LIMIT_OF_SCALARS = 0.2
# Stochastic rounding adds noise to each update, which averages out only over many steps.
_STOCHASTIC_ROUNDING = 0.5


class Outcome(NamedTuple):
    """What a run computed: a number for each step, and a tensor for each trainable parameter."""

    losses: torch.Tensor
    gradient_norms: torch.Tensor
    moments: Tensors
    weights: Tensors

    @classmethod
    def read(cls, run: Run) -> Self:
        """Read the run's metrics and its last checkpoint. A step that was skipped has a gradient norm of NaN."""
        steps = [line for line in run.metrics if "loss" in line]
        losses, norms = (
            torch.tensor([math.nan if line[key] is None else line[key] for line in steps], dtype=torch.float64)
            for key in ("loss", "grad_norm")
        )
        checkpoint = Checkpoint.open(run.checkpoints[-1])
        checkpoint.verify()
        weights, state = dict(checkpoint.tensors(WEIGHTS)), checkpoint.tensors(OPTIMIZER)
        return cls(losses, norms, {name: state[f"{name}/exp_avg"] for name in weights}, weights)


def check_reference(outcome: Outcome, initial: Tensors) -> Finding:
    """Check that a run which others are compared with has finite gradients, and has moved all of its weights."""
    if not (outcome.losses.isfinite().all() and outcome.gradient_norms.isfinite().all()):
        return Finding(FAILED, f"a loss or a gradient is not finite in fp32: the losses are {outcome.losses.tolist()}")
    if unmoved := [name for name, weight in outcome.weights.items() if torch.equal(weight, initial[name])]:
        return Finding(FAILED, f"{len(unmoved)} parameters did not change, such as {unmoved[0]}")
    losses = outcome.losses.tolist()
    detail = f"{len(losses)} steps in fp32 on one device, with losses of {', '.join(f'{loss:.4f}' for loss in losses)}"
    return Finding(PASSED, detail, values={"losses": losses})


def compare(outcome: Outcome, reference: Outcome, initial: Tensors, rounding: str, description: str) -> Finding:
    """Compare a run with its reference.

    Args:
        outcome: The run to check.
        reference: A run from the same weights, on the same samples.
        initial: The trainable weights from which both started.
        rounding: The key in `ROUNDING` of the coarsest format that can make the two differ.
        description: Begins the finding's detail, and names the reference.
    """

    def update(weights: Tensors) -> torch.Tensor:
        return torch.cat([(weights[name].double() - initial[name].to(weights[name])).flatten() for name in initial])

    gradient_error, worst_parameter = _worst_parameter(outcome.moments, reference.moments)
    errors = {
        "loss": max(map(relative_error, outcome.losses, reference.losses)),
        "gradient_norm": max(map(relative_error, outcome.gradient_norms, reference.gradient_norms)),
        "gradient": gradient_error,
        "update": relative_error(update(outcome.weights), update(reference.weights)),
    }
    limits = dict.fromkeys(errors, ROUNDING[rounding])
    limits["loss"] = limits["gradient_norm"] = min(ROUNDING[rounding], _LIMIT_OF_SCALARS)
    if any(weight.dtype == torch.bfloat16 for weight in outcome.weights.values()):
        limits["update"] = _STOCHASTIC_ROUNDING
    # JSON has no infinity.
    values = {"errors": {key: error if error < math.inf else None for key, error in errors.items()}, "limits": limits}

    exceeded = []
    for key, error in errors.items():
        subject = f"gradient of {worst_parameter}" if key == "gradient" else key.replace("_", " ")
        if error == math.inf:
            exceeded.append(f"the {subject} is not finite")
        elif error > limits[key]:
            exceeded.append(f"the {subject} is off by {error:.1e} (limit {limits[key]:.0e})")
    if exceeded:
        return Finding(FAILED, f"{description}: " + ";\n".join(exceeded), values=values)
    detail = f"{description}: gradients within {gradient_error:.0e} (limit {limits['gradient']:.0e})"
    return Finding(PASSED, detail, values=values)


def _worst_parameter(moments: Mapping[str, torch.Tensor], expected: Mapping[str, torch.Tensor]) -> tuple[float, str]:
    """Return the largest relative error of any one parameter's moment, and that parameter's name."""
    # A gradient that is nearly zero, as that of a key's bias is, consists of rounding. So errors are relative to no
    # less than the median parameter's norm.
    floor = float(torch.stack([moment.double().norm() for moment in expected.values()]).median())
    return max((relative_error(moments[name], moment, floor), name) for name, moment in expected.items())
