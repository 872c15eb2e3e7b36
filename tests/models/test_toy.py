"""The shipped toy, and the shortcuts with which it is pretrained."""

import diffusers
import numpy as np
import pytest
import torch

import vidtune
from mosaic import Mosaic, join, split
from vidtune.data.sources.demo import COLOURS, DIRECTIONS, SUBJECTS
from vidtune.loading.parts import bundled
from vidtune.models.encoders import ModelEncoder
from vidtune.models.factory import open_adapter
from vidtune.models.sources import TOY
from vidtune.utils.modules import CPU


def test_it_is_small_and_is_what_its_description_says():
    assert sum(path.stat().st_size for path in TOY.rglob("*") if path.is_file()) < 10_000_000
    parts = open_adapter(vidtune.compose().model).parts
    for name in ("transformer", "vae", "text_encoder", "scheduler"):
        described = bundled("architecture", "toy")["parts"][name]["config"]
        assert all(parts.stored_config(name)[key] == described[key] for key in described if "latents" not in key)


@pytest.mark.slow
def test_it_draws_the_colour_and_the_motion_that_a_caption_names():
    pipe, subjects, settings = diffusers.WanPipeline.from_pretrained(TOY), SUBJECTS[::5], vidtune.compose().validation
    options = {"num_inference_steps": settings.inference_steps, "guidance_scale": settings.guidance}
    options |= {"height": 64, "width": 64, "num_frames": 9, "generator": torch.Generator().manual_seed(0)}
    for subject, clip in zip(subjects, pipe([one.caption for one in subjects], **options).frames, strict=True):
        lit = clip.max(-1) > 0.5
        colour = clip[lit].mean(0)
        assert 0.04 < lit.mean() < 0.25, "one shape on a dark sky"
        assert min(COLOURS, key=lambda name: np.linalg.norm(colour - COLOURS[name])) == subject.colour
        moved = np.argwhere(lit[-1]).mean(0) - np.argwhere(lit[0]).mean(0)
        assert moved @ DIRECTIONS[subject.direction] > 15, subject


def test_pretraining_takes_shortcuts_that_change_nothing():
    config = vidtune.compose("model.weights=random")
    plain = open_adapter(config.model)
    short, model = Mosaic(plain.parts), plain.parts.load("transformer")
    text = ModelEncoder.create(plain, config, CPU).encode_text("a b")["text"]
    tiles, level = torch.randn(4, 8, 3, 8, 8, generator=torch.Generator().manual_seed(0)), torch.tensor([500.0])

    def predict(adapter, noisy):
        inputs = adapter.denoiser_inputs(noisy, level, {"text": text}, torch.float32)
        return adapter.predict(model, inputs, noisy.shape)

    one_by_one = torch.cat([predict(plain, tile[None]) for tile in tiles])
    torch.testing.assert_close(split(predict(short, join(tiles, 2, 2)), 8), one_by_one, atol=1e-4, rtol=1e-4)
