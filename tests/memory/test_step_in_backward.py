"""A step that is fused into the backward pass cannot be undone, so its bad gradients are dropped and reported."""

import math
from pathlib import Path

import pytest
import torch

from harness import ready_job, saved_steps, steps_of, trained_weights
from vidtune import UserError
from vidtune.runs.claim import start_run
from vidtune.runs.folder import Run
from vidtune.training.callbacks import Callback

pytestmark = pytest.mark.slow

FUSED = ("memory.step_in_backward=true", "train.batch_size=1", "optim.max_grad_norm=0", "run.export=false")


class SpoilGradient(Callback):
    """Makes one weight's gradient start with the given value in the given steps."""

    def __init__(self, parameter, value, steps):
        self.value, self.steps, self.step = value, steps, 0
        parameter.register_hook(self.spoil)

    def on_train_start(self, step):
        self.step = step + 1

    def on_step_end(self, output):
        self.step = output.step + 1

    def spoil(self, gradient):
        return gradient.index_fill(0, torch.tensor(0), self.value) if self.step in self.steps else gradient


def train(config, value, steps):
    with start_run(config) as run:
        job = ready_job(config)
        model = job.load_denoiser()
        job.train(model, SpoilGradient(model.proj_out.weight, value, steps))
    return run


# The square of the last is too large for fp32, and would stay in Adam's second moment for ever.
@pytest.mark.parametrize("value", [math.nan, math.inf, 1e30])
def test_a_bad_gradient_is_dropped_and_its_step_is_not_called_skipped(jobs, capsys, value):
    run = train(jobs.config("wan_t2v", *FUSED, "train.steps=4", "guards.max_skipped_steps=2"), value, steps={1, 3})
    assert steps_of(run, "dropped_gradients", "skipped") == [(1, None), (None, None)] * 2
    assert all(norm > 0 for (norm,) in steps_of(run, "grad_norm"))
    said = capsys.readouterr().out
    assert said.count("The others were applied") == 2 and "was skipped" not in said
    for stem in ("weights", "optimizer"):
        assert all(tensor.isfinite().all() for tensor in trained_weights(run, stem).values())


def test_bad_gradients_that_go_on_stop_the_run(jobs):
    config = jobs.config("wan_t2v", *FUSED, "train.steps=9", "guards.max_skipped_steps=2", "checkpoint.every_steps=2")
    with pytest.raises(UserError, match="2 steps in a row had gradients that are not finite, and applied the rest"):
        train(config, math.nan, steps=range(3, 10))
    assert saved_steps(Run(Path(config.run.dir))) == [2]
