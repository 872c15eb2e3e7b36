"""What EasyAnimate V3 is given, in training and by its pipeline."""

import numpy as np
import pytest
import torch

import vidtune
from harness import write_clip
from miniatures import V3
from vidtune.data.buckets import Buckets
from vidtune.denoiser.batch import noised_sample
from vidtune.denoiser.selection import resolve_selection
from vidtune.evaluation.adapter_check import sample_clip
from vidtune.models.easyanimate_v3.masks import V3MaskMix
from vidtune.models.encoders import ModelEncoder
from vidtune.runs import records
from vidtune.utils.modules import CPU

SMALL = {"num_frames": 8, "height": 32, "width": 32, "num_inference_steps": 4}


@pytest.fixture(scope="module")
def pipe(folder_of):
    pipe = vidtune.EasyAnimateV3Pipeline.from_pretrained(folder_of(V3))
    pipe.set_progress_bar_config(disable=True)
    return pipe


def masks(weights, frames, count):
    pixels = torch.zeros(frames, 32, 32, 3, dtype=torch.uint8)
    return [V3MaskMix(weights).draw(vidtune.Clip(pixels, 8, key=str(key)))[0, 0] for key in range(count)]


def kind_of(mask):
    hidden, touched = mask.flatten(1).all(1), mask.flatten(1).any(1)
    if not torch.equal(hidden, touched):
        return "box" if touched.all() else "span"
    return "all" if hidden.all() else "start" if hidden[-1] else "ends"


def denoiser_calls(pipe, **arguments):
    calls = []
    with pipe.transformer.register_forward_pre_hook(lambda _, __, inputs: calls.append(inputs), with_kwargs=True):
        pipe("a kite", **SMALL, **arguments, output_type="latent")
    return calls


def test_clips_have_one_frame_or_a_multiple_of_eight(jobs):
    config = jobs.config(V3, "data.frames=150")
    buckets = Buckets(config.data, jobs.adapter(V3).geometry())
    assert {bucket.frames for bucket in buckets.all} == {144, 104, 72, 32, 16}
    assert {bucket.frames for bucket in buckets.stills} == {1}
    assert "takes 8n frames" in buckets.notices[0]


def test_each_kind_of_mask_has_a_fifth():
    kinds = [kind_of(mask) for mask in masks(None, 16, 600)]
    for kind in ("all", "start", "ends", "box", "span"):
        assert kinds.count(kind) / 600 == pytest.approx(0.2, abs=0.05)


def test_a_still_always_has_something_to_generate():
    assert {kind_of(mask) for mask in masks(None, 1, 40)} == {"all", "box"}
    assert {kind_of(mask) for mask in masks({"start": 1}, 1, 5)} == {"all"}


def test_the_mask_is_encoded_as_zeros_and_ones_and_hidden_pixels_are_black(jobs):
    config = jobs.config(V3, "model.options.masks={box:1}")
    encoder = ModelEncoder.create(jobs.adapter(V3, "model.options.masks={box:1}"), config, CPU)
    clip = sample_clip(vidtune.Bucket(8, 32, 32))
    mask = encoder.adapter.masks.draw(clip).float()
    videos = (mask.repeat(1, 3, 1, 1, 1), clip.video() * (1 - mask) - mask)
    expected = torch.cat([encoder.loaded["vae"].encode(video).latent_dist.mean for video in videos], dim=1) * 0.18215
    torch.testing.assert_close(encoder.encode_clip("condition", clip)["inpaint"], expected, atol=1e-4, rtol=0)


def test_half_of_the_steps_hide_the_image(jobs):
    adapter = jobs.adapter(V3)
    sample = {name: torch.ones(1, *shape) for name, shape in adapter.shapes(vidtune.Bucket(1, 16, 16)).items()}
    objective, generator = adapter.objective(), torch.Generator().manual_seed(0)
    shown = [noised_sample(adapter, objective, sample, 0.5, 1, generator)["image_mask"].mean() for _ in range(400)]
    assert float(sum(shown)) / 400 == pytest.approx(0.5, abs=0.08)


def test_select_temporal_trains_the_motion_modules(jobs):
    adapter = jobs.adapter(V3)
    model = adapter.parts.empty("transformer")
    trained = resolve_selection(jobs.config(V3, "select=temporal").select, adapter, model).parameters
    motion = {id(weight) for block in model.transformer_blocks for weight in block.attn_temporal.parameters()}
    assert {id(model.get_parameter(name)) for name in trained} == motion


def test_the_pipeline_shows_the_image_in_its_second_half_and_only_to_the_conditional_branch(pipe):
    calls = denoiser_calls(pipe, image=sample_clip(vidtune.Bucket(1, 40, 56)).first_frame())
    shown = [call["clip_attention_mask"].any(1).tolist() for call in calls]
    assert shown == [[False, False], [False, False], [False, True], [False, True]]
    assert [float(call["timestep"][0]) for call in calls] == [999, 666, 333, 0]


def test_text_to_video_encodes_a_mask_that_hides_everything(pipe):
    last = denoiser_calls(pipe, guidance_scale=1)[-1]
    ones = torch.ones(1, 3, 8, 32, 32)
    expected = torch.cat([pipe.vae.encode(video).latent_dist.mean for video in (ones, -ones)], dim=1) * 0.18215
    torch.testing.assert_close(last["inpaint_latents"], expected, atol=1e-4, rtol=0)
    assert not last["clip_attention_mask"].any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_frames": 12}, "multiple of 8"),
        ({"height": 40}, "multiples of 16"),
        ({"video": torch.zeros(1, 3, 8, 32, 32)}, "mask_video must be .* missing"),
        ({"video": torch.zeros(8, 3, 32, 32), "mask_video": torch.ones(1, 1, 8, 32, 32)}, r"it is \[8, 3, 32, 32\]"),
    ],
)
def test_the_pipeline_refuses_what_it_cannot_make(pipe, arguments, message):
    with pytest.raises(vidtune.UserError, match=message):
        pipe("a kite", **SMALL | arguments)


@pytest.mark.exhaustive
def test_the_pipeline_runs_in_half_precision(folder_of):
    half = vidtune.EasyAnimateV3Pipeline.from_pretrained(folder_of(V3), dtype=torch.bfloat16)
    arguments = SMALL | {"num_frames": 16, "image": sample_clip(vidtune.Bucket(1, 32, 32)).first_frame()}
    frames = half("a kite", **arguments, output_type="np").frames[0]
    assert half.transformer.dtype == torch.bfloat16
    assert frames.shape == (16, 32, 32, 3) and np.isfinite(frames).all()


@pytest.mark.slow
def test_a_run_with_a_still_validates_and_samples_from_a_prompt_alone(jobs):
    folder = jobs.folder / "mixed"
    write_clip(folder / "clip.mp4", "a clip")
    sample_clip(vidtune.Bucket(1, 32, 32)).first_frame().save(folder / "still.png")
    (folder / "still.txt").write_text("a still")
    asked = ("validation.prompts=[a kite]", "validation.inference_steps=2", "validation.levels=2", jobs.held_out())
    run = jobs.train(V3, f"data.path={folder}", "train.steps=1", "run.export=false", *asked)
    assert run.result["status"] == "completed"
    assert records.held_out_records(run.dir)
    assert (records.sample_folder(run.dir, 1) / "00.mp4").is_file()
