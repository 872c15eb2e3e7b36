"""The end-to-end proof: overfit one clip by the command line, sample the export with the stock pipeline, and get the
clip's latent back. Nothing on the sampling side comes from vidtune, but for EasyAnimate V3's pipeline."""

import pytest
import torch
from diffusers.pipelines.easyanimate.pipeline_easyanimate_inpaint import get_image_to_video_latent
from PIL import Image

import miniatures
import vidtune
from harness import FAULTS, exhaustive, forked_command, write_clip
from miniatures import FAMILIES, NEED_CONTROL, V3
from vidtune.data import video

pytestmark = pytest.mark.slow

CAPTION = "drifting colours"
# As a share of the latent's own size. Unrelated latents differ by 1.4, and a scale of 0.6 by 0.4.
RECOVERED = 0.2
RECIPE = (
    *("train.steps=600", "train.batch_size=4", "train.micro_batch=4", "train.condition_dropout=0"),
    *("optim.lr=3e-3", "optim.schedule=cosine", "memory.checkpointing=none", "validation.enabled=false"),
)
# A random UNet learns more slowly, and least at the middle noise levels that decide the sample.
UNET_RECIPE = (
    *("train.steps=1000", "train.batch_size=2", "train.micro_batch=2"),
    *("optim.lr=2e-3", "optim.betas=[0.9,0.95]", "objective.mean=0"),
)
# Sampling multiplies an error in the predicted noise by up to 157, so V3 has to fit more closely, and at all levels.
# The last thing that it learns is noise with unusually large values, which only some seeds draw.
V3_RECIPE = (
    *("train.steps=1600", "train.batch_size=16", "train.micro_batch=16"),
    *("optim.betas=[0.9,0.95]", "optim.weight_decay=0", "objective.std=1.5"),
)
V3_SEEDS = range(16)
REFERENCE = Image.new("RGB", (16, 24), "teal")


class Decoding(Exception):
    pass


def recovery_error(jobs, miniature, *overrides):
    svd, side = miniature.startswith("svd"), 64 if "ti2v" in miniature else 32
    frames = miniatures.frames(miniature)
    clip = write_clip(jobs.folder / "one" / "clip.mp4", CAPTION, frames, (side, side))
    control_file = clip.parent / "control" / clip.name
    if miniature in NEED_CONTROL:
        write_clip(control_file, None, frames, (side, side), seed=1)
        overrides = ("train.steps=400", *overrides)
    settings = [f"data.path={clip.parent}", f"run.dir={jobs.folder / 'run'}", *RECIPE, *(UNET_RECIPE if svd else ())]
    if miniature == "wan_vace":
        # With a reference image the model has one more latent frame to learn. test_control_is_learned.py has controls.
        (clip.parent / "reference").mkdir()
        REFERENCE.save(clip.parent / "reference" / "clip.png")
        settings.append("model.options.references=1")
    settings += V3_RECIPE if miniature == V3 else ()
    forked_command(
        "--config-dir", FAULTS, *jobs.overrides(miniature, *settings, *overrides, wide=True), cwd=jobs.folder
    )

    pipe = miniatures.stock_pipeline(miniature, jobs.folder / "run" / "export")
    times = [frame / 8 for frame in range(frames)]
    pixels = video.read(clip, times, (side, side))
    control = video.read(control_file, times, (side, side)) if miniature in NEED_CONTROL else None
    tensor = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 127.5 - 1
    with torch.no_grad():
        wanted = pipe.vae.encode(tensor if svd else tensor.transpose(0, 1)[None]).latent_dist.mode()
    seeds = V3_SEEDS if miniature == V3 else [0]
    samples = [sample_latents(pipe, pixels, seed, control) for seed in seeds]
    return max(float((sampled - wanted).norm() / wanted.norm()) for sampled in samples)


def sample_latents(pipe, pixels, seed, control):
    """What the pipeline hands its VAE, after undoing its own normalization."""
    image, frames = Image.fromarray(pixels[0]), len(pixels)
    arguments = {"num_frames": frames, "height": image.height, "width": image.width, "num_inference_steps": 20}
    kind = type(pipe).__name__
    if kind == "StableVideoDiffusionPipeline":
        arguments |= {"image": image, "fps": 8, "max_guidance_scale": 1.0}
    else:
        arguments |= {"prompt": CAPTION, "guidance_scale": 1.0}
    if "LTX" in kind:
        arguments["frame_rate"] = 8
    if "ImageToVideo" in kind or "V3" in kind:
        arguments["image"] = image
    if kind == "WanImageToVideoPipeline" and pipe.transformer.config.pos_embed_seq_len:
        arguments["last_image"] = Image.fromarray(pixels[-1])
    if kind == "WanVACEPipeline":
        arguments["reference_images"] = [REFERENCE]
    if "Inpaint" in kind:
        arguments["video"], arguments["mask_video"] = get_image_to_video_latent([image], None, frames, image.size)
    if control is not None:
        arguments = miniatures.with_control(pipe, arguments, control)

    def decode(latents, *_, **__):
        raise Decoding(latents)

    pipe.vae.decode = decode
    with pytest.raises(Decoding) as reached:
        pipe(**arguments, generator=torch.Generator().manual_seed(seed))
    return reached.value.args[0]


@pytest.mark.parametrize(
    "miniature",
    [
        "wan_t2v",
        *exhaustive("cogvideox_t2v", "easyanimate_t2v", "svd_i2v", "ltx_t2v", "ltx_i2v", "hunyuan_t2v"),
        *exhaustive("wan_i2v", "wan_ti2v_image", "cogvideox_i2v", "cogvideox_i2v_1_5", "easyanimate_inpaint", V3),
        *exhaustive("wan_vace", "wan_flf", *NEED_CONTROL),
    ],
)
def test_the_stock_pipeline_samples_the_clip(jobs, miniature):
    masks = ["model.options.masks={start:1}", "data.variants=16"] if "inpaint" in miniature else []
    error = recovery_error(jobs, miniature, *masks)
    print(f"{miniature}: error {error:.3f}")
    assert error < RECOVERED


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "lossy",
    [
        ("memory.optimizer=8bit",),
        ("precision=bf16_pure", "memory.optimizer=paged_8bit"),
        *(
            (f"precision={kind}", "precision.compute=fp32", "select=regex", "select.patterns=['^(?!.*ffn)']")
            for kind in ("fp8", "nf4")
        ),
    ],
    ids=" ".join,
)
def test_a_lossy_optimization_still_learns_the_clip(jobs, lossy):
    error = recovery_error(jobs, "wan_t2v", *lossy)
    print(f"{lossy}: error {error:.3f}")
    assert error < RECOVERED


@pytest.mark.exhaustive
@pytest.mark.parametrize("fault", ["LatentScale", "TargetSign"])
@pytest.mark.parametrize("miniature", FAMILIES)
def test_a_planted_fault_trains_but_fails_that_test(jobs, miniature, fault):
    error = recovery_error(jobs, miniature, f"model.adapter=planted.{fault}_{miniature.partition('_')[0]}")
    losses = [line["loss"] for line in vidtune.Run(jobs.folder / "run").metrics]
    print(f"{miniature} with {fault}: error {error:.3f}")
    assert sum(losses[-50:]) < 0.3 * sum(losses[:50])
    assert error > 1.5 * RECOVERED
