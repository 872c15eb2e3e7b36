"""Wan VACE and the last frame: what the denoiser is given for each combination of inputs."""

import dataclasses

import pytest
import torch

import vidtune
from miniatures import family
from vidtune import Bucket
from vidtune.denoiser.batch import noised_sample
from vidtune.evaluation import adapter_check
from vidtune.evaluation.adapter_check import compare_with_pipeline, sample_clip
from vidtune.models.encoders import ModelEncoder
from vidtune.models.factory import open_adapter
from vidtune.types import LOSS_MASK
from vidtune.utils.modules import CPU

BUCKET = Bucket(9, 32, 48)
TWO_REFERENCES, LAST_FRAME = "model.options.references=2", "model.options.last_frame=true"
CONTROL = "input control_hidden_states"


def encoder_of(jobs, miniature, *overrides):
    return ModelEncoder.create(jobs.adapter(miniature, *overrides), jobs.config(miniature, *overrides), CPU)


def failures(encoder):
    return {finding.subject for finding in compare_with_pipeline(encoder) if not finding.passed}


def clip_with(encoder, *names, bucket=BUCKET):
    return sample_clip(bucket, inputs={name: encoder.adapter.inputs[name] for name in names})


@pytest.mark.exhaustive
@pytest.mark.parametrize(("miniature", "option"), [("wan_vace", TWO_REFERENCES), ("wan_i2v_two_experts", LAST_FRAME)])
def test_check_passes_with_the_inputs_that_an_option_adds(jobs, miniature, option):
    encoder = encoder_of(jobs, miniature, option)
    assert encoder.adapter.inputs.keys() - jobs.adapter(miniature).inputs.keys() == set(
        jobs.adapter(miniature).input_hints
    )
    assert failures(encoder) == set()


@pytest.mark.slow
def test_vace_matches_its_pipeline_with_one_input_a_soft_mask_and_a_still(jobs, monkeypatch):
    encoder = encoder_of(jobs, "wan_vace", "model.options.references=1")
    masked = clip_with(encoder, "mask", "reference")
    soft = dataclasses.replace(masked, inputs={**masked.inputs, "mask": masked.pixels[..., 0].contiguous()})
    assert {127, 128} < set(soft.inputs["mask"].unique().tolist())
    still = clip_with(encoder, "control", "reference", bucket=Bucket(1, 48, 32))
    monkeypatch.setattr(adapter_check, "_test_clips", lambda _: [soft, still])
    assert failures(encoder) == set()


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("fault", "miniature", "options", "subject"),
    [
        ("LateControl", "wan_vace", [], CONTROL),
        ("IgnoredInputs", "wan_vace", [], CONTROL),
        ("ZerosForGray", "wan_vace", [], CONTROL),
        ("GroupedMask", "wan_vace", [], CONTROL),
        ("ReferencesInOrder", "wan_vace", [TWO_REFERENCES], CONTROL),
        ("IgnoredInputs", "wan_flf", [], "input hidden_states"),
        ("WholeLastMask", "wan_flf", [], "input hidden_states"),
        ("SwappedEnds", "wan_flf", [], "input encoder_hidden_states_image"),
    ],
)
def test_check_finds_a_fault_in_an_input(jobs, fault, miniature, options, subject):
    adapter = f"model.adapter=planted.{fault}_{family(miniature)}"
    assert subject in failures(encoder_of(jobs, miniature, adapter, *options))


@pytest.mark.slow
def test_inpainting_shows_the_branch_nothing_of_what_is_under_the_mask(jobs):
    encoder = encoder_of(jobs, "wan_vace")
    clip = clip_with(encoder, "mask", bucket=Bucket(5, 32, 32))

    def condition(inverted):
        pixels = torch.where(inverted[..., None], 255 - clip.pixels, clip.pixels)
        return encoder.encode_clip("condition", dataclasses.replace(clip, pixels=pixels))["control_latents"]

    hidden = clip.inputs["mask"] == 255
    own = condition(torch.zeros_like(hidden))
    assert torch.equal(condition(hidden), own)
    assert not torch.allclose(condition(~hidden), own, atol=0.1)


def test_a_loss_mask_stays_on_its_own_frames_behind_the_references(jobs):
    adapter = jobs.adapter("wan_vace", TWO_REFERENCES)
    mask = torch.zeros(1, 1, *BUCKET)
    mask[:, :, 1:5] = 1  # These are the frames of the clip's second latent frame.
    sample = {name: torch.ones(1, *shape) for name, shape in adapter.shapes(BUCKET).items()}
    sample[LOSS_MASK] = adapter.latent_mask(mask)
    batch = noised_sample(adapter, adapter.objective(), sample, 0.5, 1.0, torch.Generator())
    prediction = torch.zeros_like(batch["target"], requires_grad=True)
    adapter.loss(prediction, batch).backward()
    assert prediction.grad.any(dim=(0, 1, 3, 4)).tolist() == [True, True, False, True, False]


def test_each_clip_of_a_batch_keeps_its_own_first_and_last_frame(jobs):
    adapter = jobs.adapter("wan_flf")
    model, generator = adapter.parts.load("transformer"), torch.Generator().manual_seed(0)
    batch = {name: torch.randn(2, *shape, generator=generator) for name, shape in adapter.shapes(BUCKET).items()}

    def predict(rows):
        sample = {name: tensor[rows] for name, tensor in batch.items()}
        inputs = adapter.denoiser_inputs(sample["mean"], torch.full([len(rows)], 500.0), sample, torch.float32)
        return adapter.predict(model, inputs, sample["mean"].shape)

    torch.testing.assert_close(predict([0, 1]), torch.cat([predict([0]), predict([1])]))


@pytest.mark.slow
def test_the_last_frame_is_the_clips_own_unless_another_is_given(jobs):
    encoder = encoder_of(jobs, "wan_flf")
    clip = sample_clip(Bucket(5, 32, 32))
    own, same, other = (
        encoder.encode_clip("condition", dataclasses.replace(clip, inputs=inputs))
        for inputs in ({}, {"last_frame": clip.pixels[-1]}, {"last_frame": clip.pixels[-2]})
    )
    assert all(torch.equal(own[name], same[name]) and not torch.equal(own[name], other[name]) for name in own)


@pytest.mark.slow
def test_a_cache_without_last_frames_is_not_used_for_a_run_with_them(jobs):
    without, with_them = (encoder_of(jobs, "wan_i2v_two_experts", *option) for option in ([], [LAST_FRAME]))
    assert without.identity("condition", str) != with_them.identity("condition", str)


@pytest.mark.parametrize(
    ("preset", "option", "message"),
    [
        ("wan1_3b", "last_frame=true", "cannot take a last frame"),
        ("wan14b_i2v", "last_frame=true", "cannot take a last frame"),
        ("wan22_5b", "last_frame=true", "cannot take a last frame"),
        ("wan14b_flf", "last_frame=false", "needs a last frame"),
        ("wan1_3b_vace", "references=-1", "0 or more"),
    ],
)
def test_an_option_that_the_model_cannot_follow_is_refused(preset, option, message):
    config = vidtune.compose(f"model={preset}", "model.weights=miniature", f"model.options.{option}")
    with pytest.raises(vidtune.UserError, match=message):
        open_adapter(config.model)
