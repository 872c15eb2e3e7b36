"""A loss and a noise sampler that the config names, and the layers that a loss or an adapter adds."""

import math
import random
from statistics import fmean

import pytest
import torch
from safetensors.torch import load_file

import vidtune
from harness import FAULTS, ROOT, exhaustive, largest_difference, steps_of, trained_weights
from vidtune.config.schema import LossConfig, ObjectiveConfig
from vidtune.denoiser.batch import noised_sample
from vidtune.denoiser.loss import Huber, LossBatch, build_loss
from vidtune.objectives import TimestepSampler
from vidtune.planning.plan import machine_for
from vidtune.planning.planner import Planner
from vidtune.utils.tensor_files import read_shards

ALIGNED = "loss.name=my_method.AlignedLoss"
BUCKET = vidtune.Bucket(9, 32, 32)


@pytest.fixture(autouse=True)
def _own_modules(monkeypatch):
    monkeypatch.syspath_prepend(FAULTS)
    monkeypatch.syspath_prepend(ROOT / "examples" / "method")


def loss_batch(adapter, levels):
    """A micro-batch of random latents at these noise levels, with a random prediction and the clean latents."""
    generator = torch.Generator().manual_seed(0)
    clean, prediction = torch.randn(2, len(levels), 4, 3, 2, 2, generator=generator)
    rows = [
        noised_sample(adapter, adapter.objective(), {"mean": one[None]}, level, 0.25, generator)
        for one, level in zip(clean, levels, strict=True)
    ]
    tensors = {name: torch.cat([row[name] for row in rows]) for name in rows[0]}
    return LossBatch(adapter, 1, tensors, levels, {}, prediction), prediction, clean


@pytest.mark.parametrize("miniature", ["wan_t2v", *exhaustive("cogvideox_t2v", "svd_i2v")])
def test_the_target_converts_to_the_clean_latents(jobs, miniature):
    batch, _, clean = loss_batch(jobs.adapter(miniature), [0.0, 0.3, 1.0])
    torch.testing.assert_close(batch.to_clean(batch.tensors["target"]), clean)


def test_huber_is_the_squared_error_until_delta_and_leaves_out_given_frames(jobs):
    adapter = jobs.adapter("wan_t2v")
    adapter.given_frames = 1
    batch, prediction, _ = loss_batch(adapter, [0.2, 0.7])
    target = batch.tensors["target"]
    torch.testing.assert_close(Huber(adapter, delta=100)(prediction, target, batch), batch.default_loss())
    errors = torch.zeros_like(target)
    errors[:, :, 0], errors[0, :, 1:], errors[1, :, 1:] = 50, 0.5, -3
    assert Huber(adapter)(target + errors, target, batch).tolist() == pytest.approx([0.25, 5])


@pytest.mark.slow
def test_a_loss_is_weighted_and_accumulated_as_the_default_is(jobs):
    common = ("train.batch_size=3", "validation.enabled=false", "run.export=false", "optim.eps=1e-4")
    common += ("objective.weighting=bell",)
    default = jobs.train("wan_t2v", *common)
    own = jobs.train("wan_t2v", *common, "loss.name=own_code.SameLoss", "train.micro_batch=2", "run.rehearse=true")
    assert largest_difference(trained_weights(own), trained_weights(default)) < 1e-6
    for line, expected in zip(steps_of(own), steps_of(default), strict=True):
        assert [line["loss"], line["loss/own"]] == pytest.approx([expected["loss"]] * 2, rel=1e-5)
        assert line["loss/step"] == pytest.approx(line["step"] * line["loss/one"])


@pytest.mark.exhaustive
def test_the_held_out_loss_stays_the_family_s_own(jobs):
    default, huber = (
        jobs.train("wan_t2v", jobs.held_out(), "run.export=false", *settings)
        for settings in ((), ("loss.name=huber", "loss.options.delta=0.1"))
    )
    assert huber.metrics[0]["val_loss"] == default.metrics[0]["val_loss"]
    assert steps_of(huber)[0]["loss"] < steps_of(default)[0]["loss"] / 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("loss.name=hubert", "Did you mean huber"),
        ("loss.options.delta=1", "no effect with loss.name=default"),
        ("loss.name=huber loss.options.detla=1", "Did you mean delta"),
        ("loss.name=huber loss.options.delta=0", "must be above 0"),
        ("loss.name=own_code.SameLos", "Did you mean SameLoss"),
        ("loss.name=own_code.Beta", "not a subclass of vidtune.Loss"),
        ("loss.name=own_code.FaultyLoss", "Set loss.options.fault"),
        ("loss.name=own_code.FaultyLoss loss.options.fault=block", "numbered from 0 to 1"),
        ("loss.name=own_code.FaultyLoss loss.options.fault=scalar_parameter", r"Give it shape \[1\]"),
        ("objective.distribution=absent.Beta", "cannot be imported"),
        ("objective.options.alpha=2", "only if objective.distribution is a class path"),
        ("objective.distribution=own_code.Beta objective.mean=1", "need objective.distribution=logit_normal"),
    ],
)
@pytest.mark.slow
def test_a_wrong_setting_is_refused_before_anything_is_loaded(jobs, monkeypatch, settings, message):
    monkeypatch.delattr("vidtune.jobs.train.TrainingJob.precompute")
    with pytest.raises(vidtune.UserError, match=message):
        jobs.train("wan_t2v", *settings.split())


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ("mean", vidtune.UserError, r"one value for each clip, \[1\], and not as \[\]"),
        ("terms", vidtune.UserError, "the same ones in every call"),
        ("buffer", vidtune.UserError, "changes its buffer calls"),
        ("raises", ArithmeticError, "a slip"),
    ],
)
def test_a_faulty_loss_stops_the_job(jobs, fault, error, message):
    with pytest.raises(error, match=message):
        jobs.train("wan_t2v", "loss.name=own_code.FaultyLoss", f"loss.options.fault={fault}")


def own_sampler(bounds=(0.0, 1.0), options=None, **settings):
    config = ObjectiveConfig(distribution="own_code.Beta", options=options or {}, **{"shift": 1.0} | settings)
    return TimestepSampler(vidtune.FlowMatching(bounds=bounds), config)


def test_a_noise_sampler_is_keyed_and_sets_the_distribution():
    sampler = own_sampler(options={"alpha": 3})
    levels = [sampler.draw((0, 1, place), 1, BUCKET)[0] for place in range(2000)]
    random.random()
    assert sampler.draw((0, 1, 7), 1, BUCKET) == (levels[7], 1.0)
    assert fmean(levels) == pytest.approx(3 / 4, abs=0.02)
    assert sampler.draw((0, 1, 7), 2, BUCKET)[0] == pytest.approx(levels[7] / 2)
    with pytest.raises(vidtune.UserError, match="must return a float from 0 to 1"):
        own_sampler(options={"scale": math.nan}).draw((0, 1, 0), 1, BUCKET)


def test_a_noise_sampler_with_randomness_of_its_own_is_refused():
    sampler = TimestepSampler(vidtune.FlowMatching(), ObjectiveConfig(distribution="own_code.Unseeded", shift=1.0))
    with pytest.raises(vidtune.UserError, match="two levels from the same seed"):
        sampler.draw((0, 1, 0), 1, BUCKET)


def test_a_loss_that_skips_its_base_constructor_is_refused():
    with pytest.raises(vidtune.UserError, match="must begin with super"):
        build_loss(LossConfig("own_code.WithoutSuper"), adapter=None)


def test_the_shift_the_bounds_and_the_weighting_apply_to_a_noise_sampler():
    level, _ = own_sampler().draw((0, 1, 0), 1, BUCKET)
    assert own_sampler(shift=3.0).draw((0, 1, 0), 1, BUCKET)[0] == pytest.approx(3 * level / (1 + 2 * level))
    assert own_sampler((0.8, 1.0)).draw((0, 1, 0), 1, BUCKET)[0] == pytest.approx(0.8 + 0.2 * level)
    weighted = own_sampler(weighting="bell")
    weights = [weighted.draw((0, 4, place), 4, BUCKET)[1] for place in range(2000)]
    assert fmean(weights) == pytest.approx(1, abs=0.04) and min(weights) < 0.5


@pytest.mark.exhaustive
def test_a_block_s_output_carries_the_same_gradients_under_every_memory_optimization(jobs):
    common = (ALIGNED, "select=lora", "validation.enabled=false", "run.export=false", "optim.eps=1e-4")
    plain = trained_weights(jobs.train("wan_t2v", *common, "memory.checkpointing=none"))
    unaligned = trained_weights(jobs.train("wan_t2v", *common, "loss.options.weight=0"))
    name = "blocks.0.attn1.to_v.lora_B.weight"
    assert (plain[name] - unaligned[name]).abs().max() > 1e-4
    for settings in (
        ("memory.checkpointing=all", "memory.offload_activations=true", "memory.chunks=2"),
        ("memory.stream_frozen=true",),
        ("speed.compile=true",),
    ):
        assert largest_difference(trained_weights(jobs.train("wan_t2v", *common, *settings)), plain) < 1e-5, settings


@pytest.mark.parametrize("select", [pytest.param("lora", marks=pytest.mark.slow), *exhaustive("full")])
def test_added_layers_train_and_are_exported_with_the_ema(jobs, select):
    settings = (ALIGNED, "model.adapter=own_code.Bottlenecks", f"select={select}", "ema.decay=0.5", "optim.lr=0.05")
    run = jobs.train("wan_t2v", *settings, "run.rehearse=true", "validation.enabled=false")
    averages, weights = trained_weights(run, "ema"), trained_weights(run)
    for owner, count in (("adapter", 6), ("loss", 4)):
        exported = load_file(run.export_dir / "layers" / f"{owner}.safetensors")
        assert len(exported) == count
        for name, tensor in exported.items():
            assert torch.equal(tensor, averages[f"added_layers.{owner}.{name}"])
            assert not torch.equal(tensor, weights[f"added_layers.{owner}.{name}"])
    assert run.result["trainable_parameters"] == sum(tensor.numel() for tensor in weights.values())
    assert "layers/adapter.safetensors" in (run.export_dir / "README.md").read_text()


@pytest.mark.exhaustive
def test_the_plan_counts_added_layers_and_their_activations():
    def planned(*settings):
        config = vidtune.compose("model=wan1_3b", "select=lora", "data.frames=9", "hardware.gpu=h100", *settings)
        planner = Planner.open(config, machine_for(config))
        activations = max(segment.activations for segment in planner.trace(config).segments)
        return planner.sizes(config).all.trainable // 4, activations

    width, blocks = 1536, 30
    plain, plain_activations = planned()
    added, activations = planned(ALIGNED, "loss.options.student=10", "model.adapter=own_code.Bottlenecks")
    assert added - plain == 2 * (width + 1) * width + blocks * (2 * 4 * width + 4)
    assert activations > plain_activations


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "settings",
    [
        "wan_t2v precision=bf16_pure",
        "wan_t2v precision=fp16 select=lora",
        "wan_t2v precision=nf4 select=lora",
        "cogvideox_t2v memory.step_in_backward=true train.batch_size=1 optim.max_grad_norm=0",
    ],
)
def test_a_loss_s_layers_train_in_every_precision(jobs, settings):
    config = jobs.config(*settings.split(), ALIGNED, "validation.enabled=false", "checkpoint.every_steps=1")
    run = jobs.witnessed(config)
    first, last = (read_shards(folder, "weights")["added_layers.loss.projector.2.weight"] for folder in run.checkpoints)
    assert not torch.equal(first, last)


@pytest.mark.exhaustive
@pytest.mark.parametrize("miniature", ["easyanimate_v3_inpaint", "wan_ti2v_image", "svd_i2v"])
def test_the_default_loss_of_each_clip_adds_up_to_the_family_s_own(jobs, miniature):
    common = ("train.steps=1", "train.micro_batch=2", "validation.enabled=false", "run.export=false")
    default, own = (jobs.train(miniature, *common, f"loss.name={name}") for name in ("default", "own_code.DefaultLoss"))
    assert steps_of(own, "loss", "grad_norm")[0] == pytest.approx(steps_of(default, "loss", "grad_norm")[0], rel=1e-4)


@pytest.mark.exhaustive
def test_a_resume_that_would_drop_a_loss_s_layers_is_refused_at_once(jobs, monkeypatch):
    run = jobs.train("wan_t2v", ALIGNED, "validation.enabled=false", "run.export=false")
    monkeypatch.delattr("vidtune.jobs.train.TrainingJob.precompute")
    with pytest.raises(vidtune.UserError, match=r"added_layers\.loss\.projector\.0\.bias differs"):
        jobs.train("wan_t2v", f"run.dir={run.dir}", "train.steps=3")
