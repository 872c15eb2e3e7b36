"""The guards skip a bad step, stop a ruined run, and warn of a learning rate that cannot work."""

import pytest
import torch

import vidtune
from harness import (
    clips_seen,
    hidden_files,
    ready_job,
    saved_steps,
    steps_of,
    trained_weights,
)
from vidtune.checkpoint.format import Checkpoint
from vidtune.runs.claim import start_run
from vidtune.training.callbacks import Callback, StepMetrics
from vidtune.training.guards import DivergenceGuard, Guards

SAVING = ("train.steps=4", "checkpoint.every_steps=1", "run.export=false")
POISON = "model.adapter=planted.PoisonedClip_wan"


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16_pure"])
def test_a_nan_skips_its_step_and_changes_nothing(jobs, capsys, precision):
    config = jobs.config("wan_t2v", POISON, *SAVING, "train.batch_size=1", "train.steps=6", f"precision={precision}")
    config.checkpoint.keep_last, config.train.condition_dropout = 9, 0
    run = jobs.witnessed(config)
    bad = [step for step, _, name, _ in clips_seen(run) if name == "3.mp4"]
    assert [step for step, skipped in steps_of(run, "step", "skipped") if skipped] == bad != []
    assert (
        f"step {bad[0]} was skipped: its loss is not finite on {jobs.clips / '3.mp4'} (noise level"
        in capsys.readouterr().out
    )
    counts = {float(value) for name, value in trained_weights(run, "optimizer").items() if name.endswith("/step")}
    assert counts == {6 - len(bad)} and run.result["skipped_steps"] == len(bad)
    assert saved_steps(run) == [step for step in range(1, 7) if step not in bad or step == 6]


@pytest.mark.slow
def test_several_bad_steps_stop_the_run_and_keep_the_last_good_checkpoint(jobs):
    config = jobs.config("wan_t2v", *SAVING, "train.steps=9")
    config.guards.max_skipped_steps, config.checkpoint.keep_last = 3, 1
    with start_run(config) as run:
        job = ready_job(config)

        class PoisonAfterTwoSteps(Callback):
            def on_step_end(self, output):
                if output.step == 2:
                    model.proj_out.register_forward_hook(lambda _, __, output: output * torch.nan)

        with pytest.raises(vidtune.UserError, match="3 steps in a row, up to step 5"):
            job.train(model := job.load_denoiser(), PoisonAfterTwoSteps())
    assert saved_steps(run) == [2] and len(steps_of(run)) == 5
    Checkpoint.open(run.checkpoints[0]).verify()


@pytest.mark.slow
def test_weights_that_are_not_finite_are_never_saved(jobs):
    config = jobs.config("wan_t2v", *SAVING, "train.steps=2")
    with start_run(config) as run:
        job = ready_job(config)
        model = job.load_denoiser()

        class Ruin(Callback):
            def on_step_end(self, output):
                if output.step == 2:
                    model.proj_out.bias.data[0] = torch.inf

        with pytest.raises(vidtune.UserError, match=r"proj_out\.bias is not finite after step 2"):
            job.train(model, Ruin())
    assert saved_steps(run) == [1] and hidden_files(run) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rate", "warnings"), [(1e-3, []), (1e-13, ["stopped changing"]), (3.0, ["the loss is diverging"])]
)
def test_a_ruinous_rate_is_warned_of(jobs, capsys, rate, warnings):
    short = ("train.steps=21", "train.batch_size=1", "guards.update_every_steps=5", "run.export=false")
    jobs.train("wan_t2v", *short, f"optim.lr={rate}")
    said = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Warning")]
    assert len(said) == len(warnings) and all(text in line for text, line in zip(warnings, said, strict=True)), said


@pytest.mark.parametrize(("prior_clips", "warnings"), [(0, 1), (1, 0)])
def test_a_step_without_a_loss_is_not_a_stall(capsys, prior_clips, warnings):
    """Black masks give such steps, and so do regularization clips before the LoRA has moved."""
    config = vidtune.compose()
    guards = Guards(config, backend=None)
    for step, size in enumerate([0.0, 1.0, 0.0], 1):
        metrics = {"loss": size, "grad_norm": size, "update_ratio": size, "lr": config.optim.lr}
        guards.check(StepMetrics(step, [], [], metrics | {"prior_clips": prior_clips}))
    said = capsys.readouterr().out
    assert "stopped changing" not in said and said.count("taught nothing") == warnings


def test_a_noisy_loss_is_not_divergence_and_a_rising_one_is():
    noise = torch.randn(3000, generator=torch.Generator().manual_seed(0)).mul(0.6).exp().tolist()
    guard = DivergenceGuard(3.0)
    warned = [step for step, loss in enumerate(noise) if guard.check(step, loss * (10 if step >= 2000 else 1))]
    assert len(warned) == 1 and 2000 < warned[0] < 2020
