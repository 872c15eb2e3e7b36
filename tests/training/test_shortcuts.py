"""Shortcuts in whole runs: which steps take them, resuming, several ranks, and what is refused."""

import dataclasses
from statistics import fmean

import pytest
import torch

import ranks
import vidtune
from harness import (
    assert_identical,
    dataloader,
    exhaustive,
    largest_difference,
    ready_job,
    steps_of,
    trained_weights,
)
from miniatures import V3
from vidtune.data.order import SampleSpec
from vidtune.errors import UserError
from vidtune.objectives import FlowMatching, TimestepSampler
from vidtune.training.shortcuts import Shortcut, ShortcutSchedule, ShortcutSettings
from vidtune.types import Bucket

BOTH = (
    "speed.token_routing=0.5",
    "speed.half_size_until=0.4",
    "speed.token_routing_levels=[0.3,1]",
    "data.size=[64,64]",
)
BUCKET = Bucket(9, 64, 64)


def schedule_of(*overrides):
    config = vidtune.compose("train.steps=1000", *overrides)
    timesteps = TimestepSampler(FlowMatching(1000, (0.0, 1.0)), config.objective)
    return ShortcutSchedule(config, ShortcutSettings.of(vars(config.speed)), timesteps, BUCKET)


def levels_of(schedule, step):
    item = dataclasses.make_dataclass("Item", ["bucket"])(BUCKET)
    specs = (SampleSpec(item, 0, 0, "", key=(0, step, position)) for position in range(4))
    return [schedule.draw(spec, schedule.at(step))[0] for spec in specs]


def test_a_steps_levels_suit_its_shortcut_and_keep_their_distribution():
    schedule = schedule_of(
        "speed.half_size_until=0.89",
        "speed.half_size_levels=[0.9,1]",
        "speed.token_routing=0.5",
        "speed.token_routing_levels=[0.5,1]",
    )
    ranges = {Shortcut(half_size=True): (0.9, 1), Shortcut(routing=0.5): (0.5, 0.9), Shortcut(): (0, 0.5)}
    drawn = []
    for step in range(1, 891):
        low, high = ranges[schedule.at(step)]
        drawn += (levels := levels_of(schedule, step))
        assert all(low <= level < high for level in levels)
    for quantile in (0.1, 0.3, 0.5, 0.7, 0.9):
        assert fmean(level < schedule.timesteps.at(quantile) for level in drawn) == pytest.approx(quantile, abs=0.04)


def test_early_steps_are_at_half_size_and_the_last_take_no_shortcut():
    schedule = schedule_of("speed.half_size_until=0.3", "speed.token_routing=0.25")
    expected = [Shortcut(half_size=True)] * 300 + [Shortcut(routing=0.25)] * 600 + [Shortcut()] * 100
    assert [schedule.at(step) for step in range(1, 1001)] == expected
    assert levels_of(schedule, 7) == levels_of(schedule_of(), 7)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["speed.token_routing=1"], "at least 0 and below 1"),
        (["speed.token_routing_levels=[0.5,1]"], "no effect without speed.token_routing"),
        (["speed.half_size_levels=[0.5,1]"], "no effect without speed.half_size_until"),
        (["speed.token_routing=0.5", "speed.token_routing_levels=[1,0.5]"], "two rising numbers"),
        (["speed.token_routing_until=0.5"], "no effect without speed.token_routing"),
        (["speed.token_routing=0.5", "speed.half_size_until=0.95"], "leaves no steps for token routing"),
        (["speed.shortcuts=auto", "speed.half_size_levels=[0.9,1]"], "chooses speed.half_size_levels itself"),
        (["speed.shortcuts=auto", "strategy=zero2"], "which ZeRO does not allow"),
    ],
)
def test_settings_that_conflict_are_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        vidtune.compose(*overrides)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("miniature", "reason"), [("svd_i2v", "need all of a clip's tokens"), (V3, "need all"), ("wan_vace", "branch")]
)
def test_a_model_that_cannot_route_is_refused(jobs, miniature, reason):
    with pytest.raises(UserError, match=f"speed.token_routing cannot work, since .*{reason}"):
        jobs.train(miniature, "speed.token_routing=0.5")


@pytest.mark.slow
def test_a_half_size_step_has_the_latents_of_smaller_pixels_from_the_cache(jobs):
    def first_batch(*overrides):
        dataset = ready_job(jobs.config("wan_t2v", "train.batch_size=1", *overrides)).dataset
        dataset.encoder.encode_clip = None  # Everything must be in the cache by now.
        return next(iter(dataloader(dataset)))[0]

    def clean(batch):
        return batch.tensors["noisy"] - batch.levels[0] * batch.tensors["target"]

    half = first_batch("data.buckets=[[64,64]]", "speed.half_size_until=0.5")
    full, small = first_batch("data.buckets=[[64,64]]"), first_batch("data.buckets=[[32,32]]")
    torch.testing.assert_close(clean(half), clean(small))
    noise, full_noise = (batch.tensors["target"] + clean(batch) for batch in (half, full))
    torch.testing.assert_close(noise, 2 * torch.nn.functional.avg_pool3d(full_noise, (1, 2, 2)))


@pytest.mark.slow
def test_a_run_resumes_exactly_and_is_validated_without_shortcuts(jobs):
    common = ("wan_t2v", "train.steps=6", "ema.decay=0.9", jobs.held_out(), "validation.samples=0")
    whole = jobs.witnessed(jobs.config(*common, *BOTH))
    config = jobs.config(*common, *BOTH)
    jobs.witnessed(config, stop=3)
    assert_identical(jobs.witnessed(config), whole)
    assert {share for (share,) in steps_of(whole, "token_share")} >= {0.25, 0.5}
    plain = jobs.train(*common, BOTH[-1], "train.steps=1")
    assert whole.metrics[0]["val_loss"] == plain.metrics[0]["val_loss"]


@pytest.mark.slow
def test_regularization_clips_start_with_no_loss_under_routing(jobs):
    mix = f"data.mix=[{{path:{jobs.clips}}},{{path:{jobs.controlled() / 'control'},prior:true,trigger:a}}]"
    overrides = ("select=lora", "data.path=null", mix, "speed.token_routing=0.5", "train.batch_size=8", "train.steps=1")
    (line,) = steps_of(jobs.train("wan_t2v", *overrides))
    assert line["prior_clips"] > 0 and line["loss/prior"] < 1e-10 < line["loss"]


@pytest.mark.exhaustive
def test_each_strategy_on_two_ranks_equals_one_process(jobs, tmp_path):
    common = ("wan_t2v", *BOTH, "train.steps=4", "train.batch_size=3", "optim.eps=1e-4")
    expected = trained_weights(jobs.train(*common, "train.micro_batch=3"))
    configs = [jobs.config(*common, f"strategy={name}") for name in ("ddp", "fsdp", "zero2", "zero3")]
    for run in ranks.train_all(configs, tmp_path, 2):
        assert largest_difference(trained_weights(run), expected) < 1e-5


@pytest.mark.exhaustive
def test_half_size_works_with_context_parallelism(jobs, tmp_path):
    common = ("wan_t2v", "speed.half_size_until=0.5", "data.size=[64,64]", "optim.eps=1e-4")
    (run,) = ranks.train_all([jobs.config(*common, "strategy.context_parallel=2")], tmp_path, 2)
    assert largest_difference(trained_weights(run), trained_weights(jobs.train(*common))) < 1e-5


@pytest.mark.parametrize(
    "miniature", exhaustive("svd_i2v", V3, "wan_vace", "cogvideox_t2v", "ltx_i2v", "easyanimate_inpaint", "hunyuan_t2v")
)
def test_every_family_trains_at_half_size(jobs, miniature):
    run = jobs.train(miniature, "speed.half_size_until=0.5", "data.size=[128,128]")
    assert steps_of(run, "token_share") == [(0.25,), (1.0,)]
    assert all(norm > 0 for (norm,) in steps_of(run, "grad_norm"))
