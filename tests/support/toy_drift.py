"""Measures how far the toy drifts on other prompts while a LoRA teaches it a new subject."""

import contextlib
import random
from typing import NamedTuple

import diffusers
import torch

import harness
import vidtune
from vidtune.data import video
from vidtune.data.sources import demo
from vidtune.models.sources import TOY
from vidtune.runs.claim import start_run
from vidtune.training.callbacks import Callback
from vidtune.utils import console, randomness

MOST_STEPS = 300
WHITE = torch.tensor([1.0, 1.0, 1.0])


class Outcome(NamedTuple):
    steps: int
    loss_ratio: float
    drift: float  # The RMS difference from the base model's videos, with pixels in [0, 1].


class _Learned(Exception):
    pass


class _StopOnceLearned(Callback):
    def __init__(self, learned):
        self.learned = learned
        self.losses = {}

    def on_validation_end(self, result):
        self.losses[result.step] = result.metrics["val_loss"]
        if result.metrics["val_loss"] <= self.learned * self.losses[0]:
            raise _Learned


def compare(seed, folder, learned):
    """Train on the subject alone, mixed with other clips, and with those as a regularization set.

    Each run stops once the subject's held-out loss is the share `learned` of the base model's. All three see two clips
    of the subject in a step, on average.
    """
    folder = folder / f"seed{seed}"
    others = random.Random(seed).sample(demo.SUBJECTS, 22)
    # The drift is measured on prompts that no run trains on.
    regularizing, prompts = others[:16], [subject.caption for subject in others[16:]]
    balls = [demo.Subject("red", "ball", direction) for direction in demo.DIRECTIONS]
    _write(folder / "subject", 2 * balls, seed, is_new=True)
    _write(folder / "held-out", balls, seed, is_new=True)
    _write(folder / "others", regularizing, seed, is_new=False)

    pipeline = diffusers.WanPipeline.from_pretrained(TOY)
    pipeline.set_progress_bar_config(disable=True)
    before = _sample(pipeline, prompts, seed)
    subject, others = f"path:{folder / 'subject'}", f"path:{folder / 'others'}"
    methods = {
        "subject alone": (f"data.mix=[{{{subject}}}]", "train.batch_size=2"),
        "plain mix": (f"data.mix=[{{{subject}}},{{{others}}}]", "train.batch_size=4"),
        "prior preservation": (f"data.mix=[{{{subject}}},{{{others},prior:true}}]", "train.batch_size=4"),
    }
    outcomes = {}
    for method, overrides in methods.items():
        with console.muted():
            pipeline.transformer, losses = _train(folder, method, seed, learned, overrides)
        drift = float((_sample(pipeline, prompts, seed) - before).square().mean().sqrt())
        outcomes[method] = Outcome(max(losses), losses[max(losses)] / losses[0], drift)
    return outcomes


def _write(folder, subjects, seed, is_new):
    folder.mkdir(parents=True, exist_ok=True)
    scenes = demo.at_night(subjects, randomness.generator(seed, folder.name))
    if is_new:
        scenes = demo.by_day(scenes)._replace(colour=WHITE.expand_as(scenes.colour))
    for number, (subject, pixels) in enumerate(zip(subjects, demo.draw_clip(scenes, 9, 64, 64), strict=True)):
        video.write(folder / f"{number}.mp4", pixels.mul(255).round().byte().numpy(), 8)
        caption = subject._replace(colour="sks").caption if is_new else subject.caption
        (folder / f"{number}.txt").write_text(caption)


def _train(folder, method, seed, learned, overrides):
    """Return the model as it is when it has learned the subject, and its held-out loss at each measured step."""
    config = vidtune.compose(
        *("select=lora", "select.rank=8", "optim.lr=2e-3", "optim.schedule=constant", f"train.steps={MOST_STEPS}"),
        *("data=folder", f"data.holdout_path={folder / 'held-out'}", "data.variants=1", f"train.seed={seed}"),
        *("validation.every_steps=5", "validation.levels=3", "validation.samples=0"),
        *("run.rehearse=false", "memory.plan=false", f"run.dir={folder / method.replace(' ', '-')}", *overrides),
    )
    stop = _StopOnceLearned(learned)
    with contextlib.suppress(_Learned), start_run(config):
        job = harness.ready_job(config)
        model = job.load_denoiser()
        job.train(model, stop)
    return model.eval(), stop.losses


def _sample(pipeline, prompts, seed):
    size = {"height": 64, "width": 64, "num_frames": 9}
    generator = torch.Generator().manual_seed(seed)
    return pipeline(
        prompts, **size, num_inference_steps=8, guidance_scale=2, generator=generator, output_type="pt"
    ).frames
