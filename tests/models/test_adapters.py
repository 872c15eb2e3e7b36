"""One contract for every miniature variant, and for every preset at full size."""

import inspect
import re

import pytest
import torch

import vidtune
from harness import exhaustive
from miniatures import ALL, V3
from vidtune.config.ranges import MAX_CONTEXT_PARALLEL
from vidtune.config.search import group_options
from vidtune.data.buckets import Buckets
from vidtune.denoiser.attention import route_attention
from vidtune.denoiser.build import MetaDenoiser
from vidtune.denoiser.precision import Precision
from vidtune.denoiser.selection import Selection, resolve_selection
from vidtune.evaluation.adapter_check import sample_clip
from vidtune.models.easyanimate_v3.adapter import EasyAnimateV3
from vidtune.models.encoders import ModelEncoder
from vidtune.models.factory import open_adapter
from vidtune.models.masks import KINDS, MaskMix
from vidtune.planning.plan import machine_for
from vidtune.planning.planner import Planner
from vidtune.utils.modules import CPU

PARAMETERS = {
    "wan1_3b": 1_418_996_800,
    "wan14b": 14_288_491_584,
    "wan14b_i2v": 16_394_878_784,
    "wan14b_i2v_720p": 16_394_878_784,
    "wan14b_flf": 16_395_536_704,
    "wan1_3b_vace": 2_153_972_032,
    "wan14b_vace": 17_337_592_896,
    "wan22_a14b": 14_288_491_584,
    "wan22_a14b_i2v": 14_288_901_184,
    "wan22_5b": 4_999_787_712,
    "cogvideox2b": 1_693_783_872,
    "cogvideox5b": 5_570_283_072,
    "cogvideox5b_i2v": 5_570_479_680,
    "cogvideox5b_fun_control": 5_570_479_680,
    "cogvideox15_5b": 5_570_676_352,
    "cogvideox15_5b_i2v": 5_571_594_880,
    "easyanimate7b": 6_814_462_016,
    "easyanimate7b_inp": 6_814_670_912,
    "easyanimate12b": 11_799_056_960,
    "easyanimate12b_inp": 11_799_265_856,
    "easyanimate12b_control": 11_799_450_176,
    "easyanimate_v3_512": 1_538_364_704,
    "easyanimate_v3_768": 1_538_364_704,
    "easyanimate_v3_960": 1_538_364_704,
    "ltx2b": 1_923_385_472,
    "ltx13b": 13_042_569_344,
    "hunyuan_video": 12_821_012_544,
    "svd": 1_524_623_082,
    "svd_xt": 1_524_623_082,
}


def test_every_preset_is_counted_here():
    assert set(group_options()["model"]) == {*PARAMETERS, "toy"}


# V3 takes seconds to compute its position tables, and its presets share one architecture.
SAME_AS_V3_960 = ("easyanimate_v3_512", "easyanimate_v3_768")


@pytest.mark.parametrize(
    "preset", [*(name for name in PARAMETERS if name not in SAME_AS_V3_960), *exhaustive(*SAME_AS_V3_960)]
)
@pytest.mark.slow
def test_a_preset_builds_at_full_size_without_allocating(preset):
    config = vidtune.compose(f"model={preset}", "model.weights=random", "select=lora")
    adapter = open_adapter(config.model)
    model = adapter.parts.empty(adapter.denoiser)
    assert all(parameter.is_meta for parameter in model.parameters())
    assert sum(parameter.numel() for parameter in model.parameters()) == PARAMETERS[preset]
    assert resolve_selection(config.select, adapter, model).lora.targets
    buckets = Buckets(config.data, adapter.geometry())
    assert buckets.notices == []
    assert buckets.all[0] == (config.model.native.frames, *config.model.native.size)
    assert open_adapter(vidtune.compose(f"model={preset}", "model.weights=miniature").model).parts.pipeline == (
        adapter.parts.pipeline
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("preset", [name for name in PARAMETERS if re.search("vace|flf|control|ltx|hunyuan", name)])
def test_a_preset_plans_at_full_size_and_fits_one_h100_below_720p(preset):
    config = vidtune.compose(f"model={preset}", "select=lora", "hardware.gpu=h100")
    planner = Planner.open(config, machine_for(config))
    training = {item.name: item.size for item in planner.training(config) if item.where == "gpu"}
    # The frozen weights are in bf16, and a LoRA adds little to them.
    assert training["weights"] == pytest.approx(2 * PARAMETERS[preset], rel=0.05)
    assert training["activations"] > 0
    assert planner.plan(config).fits == (config.model.native.size[0] < 720)


def backward_once(adapter, model):
    generator = torch.Generator().manual_seed(0)
    shapes = adapter.shapes(adapter.geometry().smallest())
    sample = {name: torch.randn(1, *shape, generator=generator) for name, shape in shapes.items()}
    noisy = adapter.clean_latents(sample, generator)
    inputs = adapter.denoiser_inputs(noisy, torch.tensor([0.7]), sample, torch.float32)
    prediction = adapter.predict(model, inputs, noisy.shape)
    # A model with a learned variance returns that after its prediction.
    outputs = 2 if isinstance(adapter, EasyAnimateV3) else 1
    assert prediction.shape == torch.cat([noisy] * outputs, dim=1).shape
    prediction.square().sum().backward()


@pytest.mark.parametrize("miniature", ALL)
@pytest.mark.slow
def test_exactly_the_parameters_that_get_no_gradient_are_frozen(jobs, miniature):
    adapter = jobs.adapter(miniature)
    model = MetaDenoiser.create(adapter, Selection([]), Precision()).materialize(CPU).requires_grad_(True)
    backward_once(adapter, model)
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    largest = max(float(gradient.abs().max()) for gradient in gradients.values())
    # A softmax over one token leaves only rounding in the gradient of its logit.
    alive = {name for name, gradient in gradients.items() if gradient.abs().max() > 2e-8 * largest}
    if miniature == V3:
        # A key's bias shifts all logits alike, so its gradient is only rounding. Upstream trains it all the same.
        alive |= {name for name in gradients if name.endswith("to_k.bias")}
    everything = jobs.config(miniature, "model.native.group=null").select
    assert set(resolve_selection(everything, adapter, model).parameters) == alive


@pytest.mark.slow
@pytest.mark.parametrize(
    "miniature", ["wan_i2v", "cogvideox_t2v", "easyanimate_t2v", "svd_i2v", V3, *exhaustive("ltx_i2v", "hunyuan_t2v")]
)
def test_every_attention_goes_through_the_hook(jobs, miniature):
    adapter, calls = jobs.adapter(miniature), []
    model = MetaDenoiser.create(adapter, Selection([]), Precision()).materialize(CPU).requires_grad_(True)

    def kernel(*args, **kwargs):
        calls.append(args)
        return torch.nn.functional.scaled_dot_product_attention(*args, **kwargs)

    route_attention(model, lambda name: kernel)
    with torch.profiler.profile() as profile:
        backward_once(adapter, model)
    ran = {event.key: event.count for event in profile.key_averages()}
    assert len(calls) == ran["aten::scaled_dot_product_attention"]
    assert len(calls) == ran["aten::_scaled_dot_product_flash_attention_for_cpu"]


@pytest.mark.parametrize("miniature", [V3, *exhaustive(*(name for name in ALL if name != V3 and "svd" not in name))])
def test_a_padding_sample_has_a_token_for_every_rank_of_the_largest_context_parallel_group(jobs, miniature):
    adapter, given = jobs.adapter(miniature), []
    meta = MetaDenoiser.create(adapter, Selection([]), Precision())
    model = meta.materialize(CPU).requires_grad_(True)
    block = next(iter(meta.blocks.values()))
    block.register_forward_pre_hook(
        lambda _, args, kwargs: given.append(inspect.signature(block.forward).bind(*args, **kwargs)), with_kwargs=True
    )
    backward_once(adapter, model)
    video_tokens = given[0].arguments[adapter.token_plan().streams[0]]
    assert video_tokens.shape[1] >= MAX_CONTEXT_PARALLEL


def test_svd_takes_fps_and_motion_from_the_clip(jobs):
    config = jobs.config("svd_i2v", "model.options.motion_bucket_id=90", "train.condition_noise=0.25")
    encoder, pixels = (
        ModelEncoder.create(open_adapter(config.model), config, CPU),
        sample_clip(vidtune.Bucket(3, 32, 32)).pixels,
    )

    def time_ids(**clip):
        return encoder.encode_clip("condition", vidtune.Clip(pixels, **clip))["time_ids"].tolist()

    assert time_ids(fps=7) == [[6, 90, 0.25]]
    assert time_ids(fps=29.97, metadata={"motion_bucket_id": "40"}) == [[29, 40, 0.25]]
    with pytest.raises(vidtune.UserError, match="whole number"):
        time_ids(fps=7, metadata={"motion_bucket_id": "fast"})


def test_the_mask_mix_has_its_shares():
    pixels = torch.zeros(17, 16, 16, 3, dtype=torch.uint8)
    masks = [MaskMix(None).draw(vidtune.Clip(pixels, 8, key=str(key)))[0, 0] for key in range(600)]
    whole_frames = [mask[:, 0, 0] for mask in masks if (mask == mask[:, :1, :1]).all()]
    assert sum(bool(hidden.all()) for hidden in whole_frames) / 600 == pytest.approx(0.2, abs=0.05)
    assert sum(bool(not hidden[0] and hidden[4:].all()) for hidden in whole_frames) / 600 == pytest.approx(
        0.2, abs=0.05
    )
    assert 1 - len(whole_frames) / 600 == pytest.approx(0.3, abs=0.05)
    for kind in KINDS.keys() - {"all"}:
        mask = MaskMix({kind: 1}).draw(vidtune.Clip(pixels, 8))
        assert mask.any() and not mask.all()
