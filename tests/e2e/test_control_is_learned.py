"""Control is learned, and not only fed: a miniature trains by the command line on clips that share one caption and
differ only in their control video, and the stock pipeline then draws the clip that each control asks for."""

import json
from collections.abc import Callable
from itertools import permutations
from typing import NamedTuple

import pytest
import torch
from PIL import Image

import miniatures
from harness import FAULTS, forked_command, write_clip
from vidtune.data import video

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]

CAPTION = "drifting colors"
CLIPS, FRAMES, SIDE = 3, 9, 32
# As a share of the latent's own size. A model that ignored its control would draw one clip for all of them.
RECOVERED = 0.2
RECIPE = (
    *("train.steps=600", "train.batch_size=6", "train.micro_batch=6", "train.condition_dropout=0"),
    *("optim.lr=3e-3", "optim.schedule=cosine", "memory.checkpointing=none", "validation.enabled=false"),
)


class Model(NamedTuple):
    # Takes the control's frames as PIL images, and returns the stock pipeline's arguments for them.
    control_arguments: Callable[[list[Image.Image]], dict]
    overrides: tuple[str, ...] = ()
    # How far a sample must be from the other clips. It depends on how far apart the miniature's VAE puts the clips.
    apart: float = 3 * RECOVERED


SHORTER = ("train.steps=300",)
MODELS = {
    # Only the branch trains, and it has to work around a frozen base model of random weights.
    "wan_vace": Model(
        lambda frames: {"video": frames, "num_frames": FRAMES},
        ("optim.betas=[0.9,0.95]", "optim.lr=6e-3"),
        apart=2 * RECOVERED,
    ),
    "cogvideox_control": Model(lambda frames: {"control_video": frames}, SHORTER),
    "easyanimate_control": Model(
        lambda frames: {"control_video": miniatures.as_tensor(frames), "num_frames": FRAMES}, SHORTER
    ),
}


class Decoding(Exception):
    pass


def write_manifest(folder):
    """The controls are unrelated to their clips, so the model cannot pass by copying its input."""
    rows = [{"video": f"clip{n}.mp4", "control": f"guides/{n}.mp4", "caption": CAPTION} for n in range(CLIPS)]
    for number, row in enumerate(rows):
        write_clip(folder / row["video"], None, FRAMES, (SIDE, SIDE), seed=number)
        write_clip(folder / row["control"], None, FRAMES, (SIDE, SIDE), seed=CLIPS + number)
    (folder / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def read(path):
    return video.read(path, [frame / 8 for frame in range(FRAMES)], (SIDE, SIDE))


@torch.no_grad()
def encoded(pipe, path):
    pixels = torch.from_numpy(read(path)).permute(3, 0, 1, 2)[None] / 127.5 - 1
    return pipe.vae.encode(pixels).latent_dist.mode()


def sampled(pipe, arguments):
    """What the pipeline hands its VAE, after undoing its own normalization. The noise is always the same."""

    def decode(latents, **_):
        raise Decoding(latents)

    pipe.vae.decode = decode
    settings = {"height": SIDE, "width": SIDE, "num_inference_steps": 20, "guidance_scale": 1.0}
    with pytest.raises(Decoding) as reached:
        pipe(prompt=CAPTION, **settings, **arguments, generator=torch.Generator().manual_seed(0))
    return reached.value.args[0]


def errors_after_training(jobs, miniature, *overrides):
    """The relative error [control, clip] between what each control draws and each clip."""
    model, folder = MODELS[miniature], jobs.folder / "data"
    rows = write_manifest(folder)
    settings = ("data=manifest", f"data.path={folder / 'metadata.jsonl'}", f"run.dir={jobs.folder / 'run'}")
    arguments = jobs.overrides(miniature, *settings, *RECIPE, *model.overrides, *overrides, wide=True)
    forked_command("--config-dir", FAULTS, *arguments, cwd=jobs.folder)

    pipe = miniatures.stock_pipeline(miniature, jobs.folder / "run" / "export")
    pipe.set_progress_bar_config(disable=True)
    clips = [encoded(pipe, folder / row["video"]) for row in rows]
    controls = [list(map(Image.fromarray, read(folder / row["control"]))) for row in rows]
    samples = [sampled(pipe, model.control_arguments(frames)) for frames in controls]
    errors = torch.tensor([[(sample - clip).norm() / clip.norm() for clip in clips] for sample in samples])
    closest = min((one - other).norm() / other.norm() for one, other in permutations(clips, 2))
    print(f"{miniature} {' '.join(overrides)}: the closest two clips differ by {closest:.2f}\n{errors}")
    return errors


@pytest.mark.parametrize("miniature", MODELS)
def test_the_stock_pipeline_draws_the_clip_that_each_control_asks_for(jobs, miniature):
    errors = errors_after_training(jobs, miniature)
    assert errors.diagonal().max() < RECOVERED
    assert errors[~torch.eye(CLIPS, dtype=torch.bool)].min() > MODELS[miniature].apart


def test_a_model_that_trains_without_its_control_fails_that_test(jobs):
    errors = errors_after_training(jobs, "wan_vace", "model.adapter=planted.IgnoredInputs_wan_vace", "train.steps=300")
    assert errors.diagonal().max() > MODELS["wan_vace"].apart
