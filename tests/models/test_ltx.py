"""What is particular to LTX-Video: its frame rate, its shift, its first frame, and its original files."""

import math
import statistics

import diffusers
import pytest
import torch
from diffusers.loaders import single_file_utils
from safetensors.torch import load_file, save_file

import original_names
import vidtune
from harness import dataloader, ready_job, write_clip
from vidtune.evaluation import pipeline
from vidtune.evaluation.adapter_check import compare_with_pipeline
from vidtune.export.exporter import predict_fixed_input
from vidtune.loading.layouts import ltx
from vidtune.loading.layouts.matching import match
from vidtune.loading.parts import bundled
from vidtune.loading.random_weights import DescribedParts
from vidtune.models.encoders import ModelEncoder
from vidtune.models.factory import open_adapter
from vidtune.objectives import TimestepSampler
from vidtune.runs.claim import start_run
from vidtune.utils.modules import CPU

LORA = ("select=lora", "select.rank=4", "select.alpha=2", "optim.lr=3e-2")
# 1,024, 4,096 and 7,168 tokens.
SMALL, LARGE, LARGER = (vidtune.Bucket(frames, 512, 512) for frames in (25, 121, 217))


def timesteps(*overrides):
    config = vidtune.compose("model=ltx2b", "model.weights=random", *overrides)
    return TimestepSampler(open_adapter(config.model).objective(), config.objective)


def median_logit(sampler, bucket):
    level = sampler.for_size(bucket).at(0.5)
    return math.log(level / (1 - level))


@pytest.mark.slow
def test_the_shift_follows_the_number_of_tokens():
    sampler = timesteps()
    assert [median_logit(sampler, bucket) for bucket in (SMALL, LARGE, LARGER)] == pytest.approx([0.95, 2.05, 3.15])
    assert "shift 2.59 to 7.77 by clip size" in sampler.describe([SMALL, LARGE])
    assert median_logit(timesteps("objective.shift=3"), SMALL) == pytest.approx(0.95 + math.log(3))
    assert median_logit(timesteps("model.options.dynamic_shift=false"), LARGER) == pytest.approx(0)


def test_each_size_draws_its_own_levels_with_a_mean_weight_of_one():
    sampler = timesteps("objective.weighting=bell")
    for bucket, logit in ((SMALL, 0.95), (LARGER, 3.15)):
        levels, weights = zip(*(sampler.draw((key,), 1, bucket) for key in range(2000)), strict=True)
        assert statistics.fmean(math.log(level / (1 - level)) for level in levels) == pytest.approx(logit, abs=0.1)
        assert statistics.fmean(weights) == pytest.approx(1, abs=0.1)


def test_clips_of_two_frame_rates_share_a_batch():
    adapter = open_adapter(vidtune.compose("model=ltx2b", "model.weights=miniature").model)
    model = adapter.parts.load("transformer")
    shapes = adapter.shapes(vidtune.Bucket(17, 32, 32))
    one = {name: torch.randn(1, *shape, generator=torch.Generator().manual_seed(0)) for name, shape in shapes.items()}
    batch = {name: torch.cat([value, value]) for name, value in one.items()}
    batch["frame_interval"] = torch.tensor([[8 / 25], [8 / 10]])
    inputs = adapter.denoiser_inputs(batch["mean"], torch.tensor([500.0, 500.0]), batch, torch.float32)
    together = model(**inputs).sample
    assert not torch.allclose(together[0], together[1], atol=1e-3)
    for row, fps in enumerate((25, 10)):
        alone = model(**inputs | {"rope_interpolation_scale": (8 / fps, 16, 16)}).sample
        torch.testing.assert_close(together[row], alone[row], atol=1e-3, rtol=1e-3)


@pytest.mark.exhaustive
def test_a_clip_that_keeps_its_own_frame_rate_is_trained_at_it(jobs):
    def interval(fps):
        clip = write_clip(jobs.folder / str(fps) / "clip.mp4", "a kite", fps=fps)
        config = jobs.config("ltx_t2v", f"data.path={clip.parent}", "data.fps=null")
        with start_run(config):
            job = ready_job(config)
        return next(iter(dataloader(job.dataset)))[0].tensors["frame_interval"].item()

    assert [interval(10), interval(16)] == pytest.approx([0.8, 0.5])


@pytest.mark.exhaustive
@pytest.mark.parametrize(("miniature", "task"), [("ltx_t2v_13b", "i2v"), ("ltx_i2v", "t2v")])
def test_every_folder_does_both_tasks(jobs, miniature, task):
    config = jobs.config(miniature, f"model.options.task={task}")
    adapter = open_adapter(config.model)
    assert adapter.given_frames == (task == "i2v")
    assert {finding.passed for finding in compare_with_pipeline(ModelEncoder.create(adapter, config, CPU))} == {True}


def test_a_pipeline_may_draw_noise_for_another_device_from_the_samples_generator():
    generator, reference = (torch.Generator().manual_seed(0) for _ in range(2))
    with pipeline._noise_from_any_generator():
        assert torch.randn(3, generator=generator, device="meta").is_meta
    torch.randn(3, generator=reference)
    assert torch.equal(generator.get_state(), reference.get_state())


def single_file(transformer, vae):
    """The tensors of Lightricks' one file. The test below holds these names against diffusers' converters."""
    tensors = {"vae.per_channel_statistics.channel": torch.arange(2)}
    for prefix, layout, model in (("model.diffusion_model.", ltx.DENOISER, transformer), ("vae.", ltx.VAE, vae)):
        tensors |= {prefix + layout.source(model, name).key: value for name, value in model.state_dict().items()}
    return tensors


@pytest.mark.exhaustive
@pytest.mark.parametrize("version", ["0.9.0", "0.9.5"])
def test_diffusers_converters_undo_the_original_names(version):
    parts = DescribedParts("ltx2b", bundled("architecture", "ltx2b"))
    with torch.device("meta"):
        transformer = parts.empty("transformer")
        vae = diffusers.AutoencoderKLLTXVideo() if version == "0.9.0" else parts.empty("vae")
    converters = {
        transformer: single_file_utils.convert_ltx_transformer_checkpoint_to_diffusers,
        vae: single_file_utils.convert_ltx_vae_checkpoint_to_diffusers,
    }
    stored = single_file(transformer, vae)
    assert not [name for name in stored if any(word in name for word in ("resnets", "mid_block", "samplers", "norm_q"))]
    original_of = {id(tensor): name for name, tensor in stored.items()}
    for model, convert in converters.items():
        found = match(original_names.in_memory(stored), model)
        assert found.fits
        assert found.used == {name: original_of[id(tensor)] for name, tensor in convert(dict(stored)).items()}


@pytest.mark.exhaustive
def test_the_single_file_trains_as_the_folder_does(jobs, folder_of):
    folder, file = folder_of("ltx_t2v"), jobs.folder / "ltx-video.safetensors"
    pipe = diffusers.LTXPipeline.from_pretrained(folder)
    save_file(single_file(pipe.transformer, pipe.vae), file)
    text = [f"model.components.{name}={folder / name}" for name in ("text_encoder", "tokenizer")]
    runs = [jobs.train("ltx_t2v", *LORA, *source) for source in ([], [f"model.path={file}", *text])]
    assert [line["loss"] for line in runs[0].metrics] == [line["loss"] for line in runs[1].metrics]


@pytest.mark.exhaustive
def test_diffusers_loads_the_lora_in_its_own_format_and_in_comfyuis(jobs, folder_of):
    job, model, _ = jobs.live("ltx_t2v", *LORA, "run.rehearse=true", "data.fps=7.5")
    assert "7.5 frames a second" in (job.run.export_dir / "README.md").read_text()
    live = predict_fixed_input(model, job.adapter, CPU)
    comfyui = jobs.export(job.run, "comfyui") / "comfyui_lora.safetensors"
    assert "diffusion_model.transformer_blocks.1.attn2.to_out.0.lora_B.weight" in load_file(comfyui)
    for file in (job.run.export_dir / "pytorch_lora_weights.safetensors", comfyui):
        pipe = diffusers.LTXPipeline.from_pretrained(folder_of("ltx_t2v"))
        assert not torch.allclose(predict_fixed_input(pipe.transformer, job.adapter, CPU), live, atol=1e-2)
        pipe.load_lora_weights(file.parent, weight_name=file.name)
        torch.testing.assert_close(predict_fixed_input(pipe.transformer, job.adapter, CPU), live)


@pytest.mark.exhaustive
def test_comfyui_gets_a_whole_model_but_no_lora_that_cannot_be_checked(jobs):
    config = jobs.config("ltx_t2v", *LORA, "select.patterns=[proj_in]", "checkpoint.keep_lora=comfyui")
    with pytest.raises(vidtune.UserError, match=r"cannot hold proj_in.*--format merged"), start_run(config):
        ready_job(config)
    names = load_file(jobs.export(jobs.train("ltx_t2v"), "comfyui") / "comfyui_model.safetensors").keys()
    assert {"patchify_proj.weight", "adaln_single.linear.bias", "transformer_blocks.0.attn1.q_norm.weight"} < names
