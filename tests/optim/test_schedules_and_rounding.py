"""Learning rate schedules, and stochastic rounding in the optimizer."""

import functools

import pytest
import torch

from vidtune.config.schema import OptimConfig
from vidtune.optim.adamw import TensorwiseAdamW
from vidtune.optim.schedules import Schedule


@pytest.mark.parametrize(
    ("schedule", "after"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.854, 0.5, 0.146])],
)
def test_schedules_warm_up(schedule, after):
    factors = [Schedule(OptimConfig(schedule=schedule, warmup_steps=2), 6)(step) for step in range(1, 7)]
    assert factors == pytest.approx([0.5, 1, *after], abs=1e-3)


def test_stochastic_rounding_keeps_what_plain_bf16_loses():
    def after_small_steps(kind, dtype):
        weight = torch.nn.Parameter(torch.ones(4096, dtype=dtype))
        optimizer = kind([weight], lr=1e-5, weight_decay=0, fused=True)
        for step in range(300):
            # The second moment has to grow and then decay, by 0.1% a step.
            weight.grad = torch.full_like(weight, 1.0 if step < 100 else 0.01)
            optimizer.step()
        return float(1 - weight.detach().float().mean()), float(optimizer.state[weight]["exp_avg_sq"].float().mean())

    torch.manual_seed(0)
    exact = after_small_steps(torch.optim.AdamW, torch.float32)
    assert after_small_steps(functools.partial(TensorwiseAdamW, kind="adamw"), torch.bfloat16) == pytest.approx(
        exact, rel=0.1
    )
    assert after_small_steps(torch.optim.AdamW, torch.bfloat16)[0] == 0
