"""`vidtune check` passes every miniature, and finds each planted fault."""

import pytest
import torch

import vidtune
from harness import exhaustive, slow
from miniatures import ALL, FAMILIES, NEED_CONTROL, V3, family
from vidtune.evaluation.adapter_check import compare_with_pipeline
from vidtune.jobs import check
from vidtune.models.encoders import ModelEncoder
from vidtune.models.factory import open_adapter
from vidtune.utils.modules import CPU

LATENTS = ("input hidden_states", "input sample")
LTX_VARIANTS = ["ltx_i2v", "ltx_t2v_13b"]
# Each fault, the miniatures that can have it, and the findings of which one must fail.
FAULTS = {
    "LatentScale": (ALL, ("sampler reaches the clip",)),
    "TargetSign": (ALL, ("sampler reaches the clip",)),
    "TimestepScale": (ALL, ("input timestep",)),
    "TimestepStretch": (["wan_t2v", "cogvideox_t2v", "easyanimate_t2v", "svd_i2v"], (*LATENTS, "input timestep")),
    "TextPadding": ([name for name in ALL if "svd" not in name], ("input encoder_hidden_states",)),
    "MaskPolarity": ([n for n in ALL if "inpaint" in n or "wan_i2v" in n], (*LATENTS, "input inpaint_latents")),
    "MissingRotary": ([n for n in ALL if "cogvideox" in n and "sincos" not in n], ("input image_rotary_emb",)),
    "SwappedTimeIds": (["svd_i2v"], ("input added_time_ids",)),
    "ScaledImage": ([name for name in ALL if "_i2v" in name or name == "wan_ti2v_image"], LATENTS),
    "LateControl": (NEED_CONTROL, (*LATENTS, "input control_latents")),
    "UnscaledControl": (NEED_CONTROL, (*LATENTS, "input control_latents")),
    "IgnoredReference": (["easyanimate_control"], ("input control_latents",)),
    "IgnoredInputs": ([name for name in ALL if "inpaint" in name], ("input inpaint_latents",)),
    "WrongUnconditional": (["wan_t2v", "cogvideox_t2v", "svd_i2v"], ("input encoder_hidden_states",)),
    "ImageInEveryStep": ([V3], ("input clip_attention_mask",)),
    "FixedFrameRate": (["ltx_t2v"], ("input rope_interpolation_scale",)),
    "NoisyFirstFrameTimestep": (["ltx_i2v"], ("input timestep",)),
    "UnscaledGuidance": (["hunyuan_t2v"], ("input guidance",)),
    "OtherExpert": (["wan_t2v_two_experts"], ("noise range",)),
}


def failures(jobs, miniature, *overrides):
    config = jobs.config(miniature, "train.condition_noise=0", *overrides)
    findings = compare_with_pipeline(ModelEncoder.create(open_adapter(config.model), config, CPU))
    assert len(findings) >= 7
    return {finding.subject for finding in findings if not finding.passed}


@pytest.mark.parametrize(
    "miniature", [*FAMILIES, *slow(*sorted(set(ALL) - {*FAMILIES, *LTX_VARIANTS})), *exhaustive(*LTX_VARIANTS)]
)
def test_check_passes(jobs, miniature):
    assert failures(jobs, miniature) == set()


@pytest.mark.parametrize(
    ("miniature", "option"), [("wan_i2v_two_experts", "expert=low_noise"), ("wan_ti2v_text", "task=i2v")]
)
@pytest.mark.slow
def test_check_passes_with_options(jobs, miniature, option):
    assert failures(jobs, miniature, f"model.options.{option}") == set()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "miniature"),
    [
        pytest.param(
            fault,
            name,
            marks=[pytest.mark.exhaustive] * (place > 0 or name in NEED_CONTROL or "ltx" in name or "hunyuan" in name),
        )
        for fault in FAULTS
        for place, name in enumerate(FAULTS[fault][0])
    ],
)
def test_check_finds_a_planted_fault(jobs, fault, miniature):
    adapter = f"model.adapter=planted.{fault}_{family(miniature)}"
    assert failures(jobs, miniature, adapter) & set(FAULTS[fault][1])


@pytest.mark.parametrize("miniature", ["wan_i2v", "cogvideox_i2v", "easyanimate_inpaint"])
@pytest.mark.slow
def test_check_passes_with_a_text_encoder_in_bf16_as_real_ones_are(jobs, miniature):
    config = jobs.config(miniature, "train.condition_noise=0")
    encoder = ModelEncoder.create(open_adapter(config.model), config, CPU)
    encoder.loaded["text_encoder"] = encoder.adapter.parts.load_model("text_encoder", torch.bfloat16)
    assert {finding.passed for finding in compare_with_pipeline(encoder)} == {True}


@pytest.mark.slow
def test_the_check_verb_names_what_failed(jobs):
    with pytest.raises(vidtune.UserError, match="Failed: input added_time_ids"):
        check.run(jobs.config("svd_i2v", "model.adapter=planted.SwappedTimeIds_svd"))


def test_the_check_verb_uses_a_miniature_rather_than_download(capsys):
    check.run(vidtune.compose("model=wan22_a14b_i2v"))
    said = capsys.readouterr().out
    assert "its miniature stands in" in said and "Passed" in said
