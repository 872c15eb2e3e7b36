"""Shortcuts in whole runs: which steps take them, resuming, several ranks, and what is refused."""

from statistics import fmean
from types import SimpleNamespace

import pytest
import torch

import ranks
import vidtune
from harness import (
    assert_identical,
    largest_difference,
    steps_of,
    trained_weights,
)
from miniatures import V3
from vidtune.data.order import SampleSpec
from vidtune.denoiser.token_routing import require_routing
from vidtune.errors import UserError
from vidtune.models.factory import open_adapter
from vidtune.models.wan import Wan
from vidtune.objectives import FlowMatching, TimestepSampler
from vidtune.training.shortcuts import Routing, RoutingSchedule
from vidtune.types import Bucket

ROUTED = ("speed.token_routing=0.5", "speed.token_routing_levels=[0.8,1]", "data.size=[64,64]")
BUCKET = Bucket(9, 64, 64)


def schedule_of(routing):
    config = vidtune.compose("train.steps=1000")
    return RoutingSchedule(config, routing, TimestepSampler(FlowMatching(1000, (0.0, 1.0)), config.objective), BUCKET)


def levels_of(schedule, step):
    item = SimpleNamespace(bucket=BUCKET)
    return [schedule.draw(SampleSpec(item, 0, 0, "", key=(0, step, position)))[0] for position in range(4)]


def test_a_steps_levels_suit_its_routing_and_keep_their_distribution():
    schedule, drawn = schedule_of(Routing(0.5, 0.5, 0.9)), []
    for step in range(1, 901):
        drawn += (levels := levels_of(schedule, step))
        assert {0.5 <= level <= 0.9 for level in levels} == {schedule.ratio_at(step) == 0.5}
    for quantile in (0.1, 0.3, 0.5, 0.7, 0.9):
        assert fmean(level < schedule.timesteps.at(quantile) for level in drawn) == pytest.approx(quantile, abs=0.04)


def test_the_last_steps_are_not_routed_and_routing_at_all_levels_changes_no_level():
    schedule = schedule_of(Routing(0.25))
    assert [schedule.ratio_at(step) for step in range(1, 1001)] == [0.25] * 900 + [0] * 100
    assert levels_of(schedule, 7) == levels_of(schedule_of(Routing()), 7)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["speed.token_routing=1"], "at least 0 and below 1"),
        (["speed.token_routing_levels=[0.5,1]"], "no effect without speed.token_routing"),
        (["speed.token_routing=0.5", "speed.token_routing_levels=[1,0.5]"], "two rising numbers"),
        (["speed.token_routing_until=0.5"], "no effect without speed.token_routing"),
        (["speed.shortcuts=auto", "speed.token_routing_levels=[0.9,1]"], "chooses speed.token_routing_levels itself"),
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
@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("strategy.context_parallel=2", "gives each rank a fixed share"),
        (f"model.adapter={__name__}.WithLayers", "layers that WithLayers adds"),
        ("loss.name=own_code.SameLoss", "may read the predictions"),
    ],
)
def test_whatever_needs_the_dropped_tokens_is_refused(jobs, setting, reason):
    config = jobs.config("wan_t2v", "speed.shortcuts=auto", setting)
    with pytest.raises(UserError, match=f"speed.shortcuts=auto cannot route tokens, since .*{reason}"):
        require_routing(config, open_adapter(config.model))


class WithLayers(Wan):
    def add_layers(self, model):
        return torch.nn.Linear(1, 1)


@pytest.mark.slow
def test_a_run_resumes_exactly_and_is_validated_without_shortcuts(jobs):
    common = (
        "wan_t2v",
        "train.batch_size=1",
        "train.steps=6",
        "ema.decay=0.9",
        jobs.held_out(),
        "validation.samples=0",
    )
    whole = jobs.witnessed(jobs.config(*common, *ROUTED))
    config = jobs.config(*common, *ROUTED)
    jobs.witnessed(config, stop=3)
    assert_identical(jobs.witnessed(config), whole)
    assert {share for (share,) in steps_of(whole, "token_routing")} == {0, 0.5}
    plain = jobs.train(*common, ROUTED[-1], "train.steps=1")
    assert whole.metrics[0]["val_loss"] == plain.metrics[0]["val_loss"]


@pytest.mark.slow
def test_regularization_clips_start_with_no_loss_under_routing(jobs):
    mix = f"data.mix=[{{path:{jobs.clips}}},{{path:{jobs.controlled() / 'control'},prior:true,trigger:a}}]"
    overrides = ("select=lora", "data.path=null", mix, "speed.token_routing=0.5", "train.batch_size=8", "train.steps=1")
    (line,) = steps_of(jobs.train("wan_t2v", *overrides))
    assert line["prior_clips"] > 0 and line["loss/prior"] < 1e-10 < line["loss"]


@pytest.mark.exhaustive
def test_each_strategy_on_two_ranks_equals_one_process(jobs, tmp_path):
    common = ("wan_t2v", *ROUTED, "train.steps=4", "train.batch_size=3", "optim.eps=1e-4")
    expected = trained_weights(jobs.train(*common, "train.micro_batch=3"))
    configs = [jobs.config(*common, f"strategy={name}") for name in ("ddp", "fsdp", "zero2", "zero3")]
    for run in ranks.train_all(configs, tmp_path, 2):
        assert largest_difference(trained_weights(run), expected) < 1e-5


@pytest.mark.exhaustive
@pytest.mark.parametrize("setting", ["loss.name=huber", "data.cache=false"])
def test_a_routed_step_trains(jobs, setting):
    run = jobs.train("wan_t2v", "speed.token_routing=0.5", setting)
    assert all(ratio == 0.5 and norm > 0 for ratio, norm in steps_of(run, "token_routing", "grad_norm"))


@pytest.mark.slow
def test_routing_is_rehearsed_and_that_changes_no_weight(jobs):
    plain = jobs.train("wan_t2v", "speed.token_routing=0.5")
    rehearsed = jobs.train("wan_t2v", "speed.token_routing=0.5", "run.rehearse=true")
    assert largest_difference(trained_weights(rehearsed), trained_weights(plain)) == 0
    broken = ("model.adapter=routed_models.BrokenByRouting", "speed.token_routing=0.5", "run.rehearse=true")
    with pytest.raises(RuntimeError, match="while rehearsing token routing, before any training"):
        jobs.train("wan_t2v", *broken)
