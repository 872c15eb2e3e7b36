"""Samples are the stock pipeline's, though its encoders are a tape and its denoiser is the live model."""

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

import footage
import miniatures
from vidtune.data import video
from vidtune.denoiser.build import MetaDenoiser
from vidtune.denoiser.precision import Precision, apply_autocast
from vidtune.denoiser.selection import Selection
from vidtune.distributed.context import DistContext
from vidtune.evaluation.requests import plan_requests
from vidtune.evaluation.sampler import Sampler
from vidtune.evaluation.synced_forward import SyncedForward
from vidtune.jobs import cache
from vidtune.loading.parts import Parts
from vidtune.models.factory import open_adapter
from vidtune.runs import records

pytestmark = pytest.mark.slow

PROMPT, NEGATIVE = "a kite &amp; a café", "blurred"
USUAL = [*miniatures.FAMILIES, "wan_i2v", "wan_t2v_two_experts", "cogvideox_i2v_1_5", "easyanimate_inpaint"]


def asking(jobs, miniature):
    text = [f"validation.prompts=['{PROMPT}']", f"validation.negative_prompt={NEGATIVE}"] * ("svd" not in miniature)
    if "hunyuan" in miniature:
        text.pop()  # It is guidance-distilled, and takes no negative prompt.
    from_image = any(word in miniature for word in ("_i2v", "inpaint", "_image", "_flf"))
    image = [f"validation.images=[{jobs.clips / '0.mp4'}]"] * from_image
    if miniature in miniatures.NEED_CONTROL:
        image = [f"validation.inputs.control={jobs.clips / '0.mp4'}"]
    if miniature == "wan_flf":
        Image.fromarray(video.read(jobs.clips / "1.mp4", [0], (32, 32))[0]).save(jobs.folder / "last.png")
        image.append(f"validation.inputs.last_frame={jobs.folder / 'last.png'}")
    return *text, *image, "validation.inference_steps=3", "validation.guidance=2.5", "validation.seed=7"


def stock_video(pipe, clip, frames, side):
    """Nothing here comes from vidtune but the reading of the clip."""
    kind, first = type(pipe).__name__, Image.fromarray(video.read(clip, [0], (side, side))[0])
    arguments = {"num_frames": frames, "height": side, "width": side, "num_inference_steps": 3}
    if kind == "StableVideoDiffusionPipeline":
        arguments |= {"image": first, "fps": 8, "max_guidance_scale": 2.5}
    else:
        arguments |= {"prompt": PROMPT, "negative_prompt": NEGATIVE, "guidance_scale": 2.5}
    if "LTX" in kind:
        arguments["frame_rate"] = 8
    if "ImageToVideo" in kind or "V3" in kind:
        arguments["image"] = first
    if kind == "WanImageToVideoPipeline" and pipe.transformer.config.pos_embed_seq_len:
        arguments["last_image"] = Image.fromarray(video.read(clip.with_stem("1"), [0], (side, side))[0])
    if "Inpaint" in kind:
        helper = diffusers.pipelines.easyanimate.pipeline_easyanimate_inpaint.get_image_to_video_latent
        arguments["video"], arguments["mask_video"] = helper([first], None, frames, first.size)
    if "Control" in kind:
        arguments = miniatures.with_control(pipe, arguments, video.read(clip, np.arange(frames) / 8, (side, side)))
    pipe.set_progress_bar_config(disable=True)
    return pipe(**arguments, output_type="np", generator=torch.Generator().manual_seed(7)).frames[0] * 255


@torch.no_grad()
def sampled(config, dtypes=Precision()):  # noqa: B008
    adapter, dist = open_adapter(config.model), DistContext.initialize()
    sampler = Sampler(config, adapter, dist, plan_requests(config, adapter, 1, examples=None))
    sampler.prepare(None)
    model = MetaDenoiser.create(adapter, Selection([]), dtypes).materialize(dist.device)
    apply_autocast(model, dtypes.compute, dist.device)
    videos = dict(sampler.decode(sampler.denoise(SyncedForward(model, adapter, dist, dtypes.compute)).items()))
    assert sampler.failures() == []
    return videos[0]


@pytest.mark.parametrize(
    "miniature",
    [name if name in USUAL else pytest.param(name, marks=pytest.mark.exhaustive) for name in miniatures.ALL],
)
def test_a_sample_is_what_the_stock_pipeline_makes(jobs, miniature):
    config = jobs.config(miniature, *asking(jobs, miniature))
    pipe = miniatures.stock_pipeline(miniature, config.model.path)
    wanted = stock_video(pipe, jobs.clips / "0.mp4", config.data.frames, config.data.size[0])
    assert wanted.std() > 2
    assert np.abs(sampled(config) - wanted).max() < 0.6


@pytest.mark.exhaustive
@pytest.mark.parametrize(("miniature", "mask"), [("easyanimate_inpaint", "moving.mp4"), (miniatures.V3, "still.png")])
def test_a_sample_with_a_mask_is_what_the_stock_pipeline_inpaints(jobs, miniature, mask):
    frames = miniatures.frames(miniature)
    footage.write_bar_masks(jobs.folder)
    config = jobs.config(miniature, *asking(jobs, miniature), f"validation.inputs.mask={jobs.folder / mask}")

    pixels = video.read(jobs.clips / "0.mp4", np.arange(frames) / 8, (32, 32))
    bar = footage.sliding_bar(frames) if mask == "moving.mp4" else footage.sliding_bar(1).repeat(frames, axis=0)
    arguments = {"video": miniatures.as_tensor(pixels), "mask_video": torch.from_numpy(bar)[None, None].float()}
    arguments |= {"image": Image.fromarray(pixels[0])} if miniature == miniatures.V3 else {}
    arguments |= {"num_frames": frames, "height": 32, "width": 32, "num_inference_steps": 3, "guidance_scale": 2.5}
    arguments |= {"prompt": PROMPT, "negative_prompt": NEGATIVE, "generator": torch.Generator().manual_seed(7)}
    wanted = miniatures.stock_pipeline(miniature, config.model.path)(**arguments, output_type="np").frames[0] * 255
    assert np.abs(sampled(config) - wanted).max() < 0.6


def test_a_video_too_large_to_decode_whole_is_decoded_in_tiles(jobs, monkeypatch):
    config = jobs.config("wan_t2v", *asking(jobs, "wan_t2v"), "validation.size=[32,320]", "validation.frames=5")
    whole, decode = sampled(config).astype(float), diffusers.AutoencoderKLWan.decode

    def cramped(vae, *args, **kwargs):
        if not vae.use_tiling:
            raise torch.OutOfMemoryError
        return decode(vae, *args, **kwargs)

    monkeypatch.setattr(diffusers.AutoencoderKLWan, "decode", cramped)
    assert 0 < np.abs(sampled(config) - whole).mean() < 0.2 * whole.std()


def test_after_caching_a_run_encodes_nothing_to_validate(jobs, monkeypatch):
    brief = ("run.export=false", "train.steps=1", "data.holdout=0.5", "validation.levels=1")
    settings = (*asking(jobs, "wan_i2v"), *brief, f"data.cache_dir={jobs.folder / 'cache'}")
    cache.run(jobs.config("wan_i2v", *settings))
    load, loaded = Parts.load, set()
    monkeypatch.setattr(Parts, "load", lambda parts, name, *rest: loaded.add(name) or load(parts, name, *rest))
    warm = jobs.train("wan_i2v", *settings)
    assert loaded == {"scheduler", "vae"} and records.held_out_records(warm.dir)
    cold, other = (
        jobs.train("wan_i2v", *settings, one) for one in ("data.cache=false", "validation.negative_prompt=x")
    )
    videos = [(records.sample_folder(run.dir, 1) / "00.mp4").read_bytes() for run in (cold, warm, other)]
    assert videos[0] == videos[1] != videos[2]


@pytest.mark.exhaustive
@pytest.mark.parametrize("miniature", USUAL)
def test_half_precision_gives_nearly_the_same_sample(jobs, miniature):
    config = jobs.config(miniature, *asking(jobs, miniature))
    full = sampled(config).astype(float)
    half = sampled(config, Precision(torch.bfloat16, torch.float32, torch.bfloat16))
    assert 0 < np.abs(half - full).mean() < 0.15 * full.std()
