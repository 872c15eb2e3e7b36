"""Masked loss: the mask's way to the latents, what it keeps out of the gradients, and losses that would ignore it."""

import json
import math

import pytest
import torch
from PIL import Image

import miniatures
import vidtune
from gradients import Step
from harness import FAULTS, dataloader, exhaustive, largest_difference, ready_job, slow, steps_of, trained_weights
from layouts import dataset
from vidtune.denoiser.batch import MicroBatch, collate, noised_sample
from vidtune.denoiser.build import trainable_parameters
from vidtune.evaluation.scoring.losses import _with_swaps
from vidtune.types import LOSS_MASK
from vidtune.utils import randomness
from vidtune.utils.modules import CPU

BRIEF = ("validation.enabled=false", "run.export=false", "optim.eps=1e-4")


@pytest.fixture(autouse=True)
def _own_modules(monkeypatch):
    monkeypatch.syspath_prepend(FAULTS)


def every(*usual):
    return [*usual, *exhaustive(*(name for name in miniatures.ALL if name not in usual))]


def row(adapter, bucket, mask=None, seed=0):
    """A noised sample of random latents, with a mask of pixels."""
    generator = randomness.generator(seed)
    sample = {name: torch.rand(1, *shape, generator=generator) for name, shape in adapter.shapes(bucket).items()}
    if mask is not None:
        sample[LOSS_MASK] = adapter.latent_mask(mask)
    return noised_sample(adapter, adapter.objective(), sample, 0.5, 1.0, generator)


def gradient(step, tensors):
    step.model.zero_grad()
    MicroBatch([], tensors).loss(step.model, step.adapter, CPU, torch.float32).backward()
    return torch.cat([value.grad.flatten() for value in trainable_parameters(step.model).values()])


def masked(jobs, *masks):
    """The overrides for a manifest of the square clips, each with a mask that is white in this share of its width."""
    rows = []
    for number, share in enumerate(masks):
        rows.append({"video": str(jobs.clips / f"{number}.mp4"), "caption": f"clip {number}"})
        if share is not None:
            side = 48 if number == 2 else 64
            mask = Image.new("L", (side, side))
            mask.paste(255, (0, 0, round(side * share), side))
            mask.save(path := jobs.folder / f"mask{number}-{share}.png")
            rows[-1][LOSS_MASK] = str(path)
    manifest = jobs.folder / f"{'-'.join(map(str, masks))}.jsonl"
    manifest.write_text("\n".join(map(json.dumps, rows)))
    return "data=manifest", f"data.path={manifest}"


@pytest.mark.parametrize(
    ("miniature", "groups"),
    [
        ("wan_t2v", [[0], [1, 2, 3, 4], [5, 6, 7, 8]]),
        ("wan_t2v", [[0]]),
        ("cogvideox_t2v_1_5", [[0], [0], [1, 2, 3, 4], [5, 6, 7, 8]]),
        ("svd_i2v", [[0], [1], [2], [3]]),
        (miniatures.V3, [[0, 1, 2, 3], [4, 5, 6, 7]]),
        (miniatures.V3, [[0]]),
        ("ltx_t2v", [[0], list(range(1, 9)), list(range(9, 17))]),
    ],
)
def test_a_moving_mask_follows_the_frames_of_the_latents(jobs, miniature, groups):
    adapter = jobs.adapter(miniature, "model.weights=miniature", "model.path=null", f"model.miniature={miniature}")
    frames = groups[-1][-1] + 1
    for frame in range(frames):
        mask = torch.zeros(1, 1, frames, 64, 128)
        mask[:, :, frame, :32, 96:] = 1
        latent = adapter.latent_mask(mask)[0, 0]
        height, width = latent.shape[1:]
        expected = torch.zeros(len(groups), height, width)
        for index, group in enumerate(groups):
            expected[index, : height // 2, 3 * width // 4 :] = (frame in group) / len(group)
        torch.testing.assert_close(latent, expected)


@pytest.mark.parametrize("miniature", every("wan_t2v", miniatures.V3))
def test_only_the_target_inside_the_mask_reaches_the_gradients(jobs, miniature):
    step = Step(jobs.config(miniature, "memory.checkpointing=none"))
    adapter = step.adapter
    bucket = adapter.geometry().smallest()
    mask = torch.zeros(1, 1, *bucket)
    mask[:, :, :2, :, : bucket.width // 2] = 1
    mask[:, :, -1, : bucket.height // 2] = 0.5
    sample = row(adapter, bucket, mask)
    inside = sample[LOSS_MASK] > 0
    assert inside.any() and not inside.all()

    usual = gradient(step, sample)
    assert torch.equal(gradient(step, sample | {"target": sample["target"] + 3 * ~inside}), usual)
    assert not torch.allclose(gradient(step, sample | {"target": sample["target"] + 3 * inside}), usual)
    white = row(adapter, bucket, torch.ones_like(mask))
    assert torch.equal(gradient(step, white), gradient(step, row(adapter, bucket)))


def test_each_clip_is_normalized_by_its_own_mask_without_the_given_frames(jobs):
    adapter, bucket = jobs.adapter("wan_t2v"), vidtune.Bucket(9, 32, 32)
    adapter.given_frames = 1
    small, first_frame = torch.zeros(2, 1, 1, *bucket)
    small[:, :, :5, :16, :16] = 1
    first_frame[:, :, 0] = 1
    batch = collate([row(adapter, bucket, mask) for mask in (small, None, first_frame, small * 0)], CPU)
    errors = torch.where(batch[LOSS_MASK] > 0, 2.0, 100.0).expand_as(batch["target"]).clone()
    errors[:, :, 0] = 50
    assert adapter.mean_error(errors.requires_grad_(), batch).tolist() == pytest.approx([2, 2, 0, 0])
    adapter.mean_error(errors, batch).sum().backward()
    assert errors.grad.isfinite().all() and not errors.grad[2:].any()
    with pytest.raises(vidtune.UserError, match="for each latent position"):
        adapter.mean_error(errors.diff(dim=2), batch)


def test_reference_frames_count_in_full(jobs):
    adapter, bucket = jobs.adapter("wan_vace", "model.options.references=2"), vidtune.Bucket(5, 32, 32)
    mask = row(adapter, bucket, torch.zeros(1, 1, *bucket))[LOSS_MASK]
    assert mask.mean((0, 1, 3, 4)).tolist() == [1, 1, 0, 0]


def test_the_floor_is_the_weight_of_black_even_when_the_condition_is_dropped(jobs):
    data = dataset(jobs, *masked(jobs, 0.5), "loss.mask_floor=0.25", "train.condition_dropout=0.999")
    data.encoder.adapter.unconditional = lambda sample: {name: value * 0 for name, value in sample.items()}
    for batch in next(iter(dataloader(data))):
        assert batch.specs[0].dropped
        left, right = batch.tensors[LOSS_MASK].chunk(2, dim=-1)
        assert left.mean() > 0.98 and float(right.min()) == 0.25 and right.mean() < 0.27
    with pytest.raises(vidtune.UserError, match=r"mask_floor=0\.1 has no effect"):
        dataset(jobs, "loss.mask_floor=0.1").describe()


@pytest.mark.parametrize("loss", [*slow("default"), *exhaustive("huber", "own_code.SameLoss")])
def test_masked_and_unmasked_clips_train_alike_in_any_micro_batches(jobs, loss, capsys):
    settings = (*BRIEF, "train.batch_size=3", f"loss.name={loss}")
    apart = jobs.train("wan_t2v", *masked(jobs, 0.25, None, 0), *settings)
    together = jobs.train("wan_t2v", *masked(jobs, 0.25, None, 0), *settings, "train.micro_batch=3")
    assert "1 clips taught nothing" in capsys.readouterr().out
    assert all(math.isfinite(norm) for (norm,) in steps_of(together, "grad_norm"))
    assert largest_difference(trained_weights(apart), trained_weights(together)) < 1e-6
    whole = jobs.train("wan_t2v", *masked(jobs, None, None, 0), *settings)
    assert largest_difference(trained_weights(apart), trained_weights(whole)) > 1e-5


@pytest.mark.exhaustive
def test_the_held_out_loss_is_masked_without_the_floor(jobs, capsys):
    def losses(masks, *overrides):
        held_out = masked(jobs, *masks)[1].replace("data.path", "data.holdout_path")
        settings = (*masked(jobs, 0.75), held_out, "validation.samples=0", "train.steps=1", "run.export=false")
        run = jobs.train("wan_t2v", *settings, *overrides)
        clips = json.loads(min(run.validation_dir.glob("step-*.json")).read_text())["clips"]
        return {clip["name"].rpartition("/")[2]: clip["losses"] for clip in clips}

    plain, with_masks = losses((None, None, None)), losses((0.25, 1, 0), "loss.mask_floor=1")
    assert with_masks.keys() == {"0.mp4", "1.mp4"} and "its loss mask is black" in capsys.readouterr().out
    assert with_masks["0.mp4"] != plain["0.mp4"] and with_masks["1.mp4"] == plain["1.mp4"]


def test_evaluation_does_not_take_a_mask_for_a_first_frame(jobs):
    first, second = dataset(jobs, *masked(jobs, 0.5, None)).sources.all[0].usable_items()
    sample = {"mean": torch.zeros(1), "text": torch.zeros(1)}
    clips = [(first, sample | {LOSS_MASK: torch.ones(1)}), (second, sample)]
    assert _with_swaps(*clips[0], clips, {"text"}).other_images == []


@pytest.mark.parametrize(
    ("setting", "name"),
    [
        ("loss.name=mask_blind.PlainLoss", "PlainLoss"),
        ("model.adapter=mask_blind.PlainWan", "PlainWan.loss"),
        pytest.param(
            "model.adapter=mask_blind.PlainWan loss.name=own_code.DefaultLoss",
            "PlainWan.loss",
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_a_loss_that_ignores_the_mask_is_refused_before_the_data_is_encoded(jobs, setting, name):
    cache = jobs.folder / "cache"
    settings = (*masked(jobs, 0.5), *BRIEF, "run.rehearse=true", f"data.cache_dir={cache}", *setting.split())
    with pytest.raises(vidtune.UserError, match=f"{name} ignores the clips' loss_mask"):
        ready_job(jobs.config("wan_t2v", *settings))
    assert not list(cache.rglob("*.safetensors"))
