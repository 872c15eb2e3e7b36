"""A user's own mask takes the place of an inpainting model's random one, in training and in samples."""

import dataclasses
import json

import pytest
import torch

import vidtune
from footage import sliding_bar, write_bar_masks
from harness import exhaustive, largest_difference, trained_weights, write_clip
from miniatures import V3
from vidtune.distributed.context import DistContext
from vidtune.evaluation.adapter_check import sample_clip
from vidtune.models.factory import open_adapter
from vidtune.training.dataset import TrainingDataset

INPAINTING = {"easyanimate_inpaint": "easyanimate7b_inp", V3: "easyanimate_v3_512"}


def masked_clip(adapter):
    clip = sample_clip(adapter.geometry().smallest())
    bar = torch.from_numpy(sliding_bar(*clip.bucket[:2]))
    # Neither gray is pure, as in a mask that was saved as a lossy video.
    return dataclasses.replace(clip, inputs={"mask": bar.clamp(100, 150)}), bar.bool()


def manifest(folder, masks):
    """A manifest with one clip for each of `masks`, which are file names or None."""
    rows = []
    for number, mask in enumerate(masks):
        write_clip(folder / f"{number}.mp4", None, seed=number)
        rows.append(json.dumps({"video": f"{number}.mp4", "caption": "a kite", "mask": mask}))
    write_bar_masks(folder)
    (folder / "clips.jsonl").write_text("\n".join(rows))
    return "data=manifest", f"data.path={folder / 'clips.jsonl'}"


@pytest.mark.parametrize("preset", INPAINTING.values())
def test_a_sample_inpaints_the_whole_video_under_its_own_mask(preset):
    adapter = open_adapter(vidtune.compose(f"model={preset}", "model.weights=miniature").model)
    clip, bar = masked_clip(adapter)
    inputs = adapter.sampling_inputs(clip, "a kite", "blurred", 2.5)
    assert torch.equal(inputs["mask_video"][0, 0].bool(), bar)
    torch.testing.assert_close(inputs["video"][0].permute(1, 2, 3, 0), clip.pixels / 255)
    assert (inputs["negative_prompt"], inputs["guidance_scale"]) == ("blurred", 2.5)
    assert "noise_aug_strength" not in inputs


def test_an_outside_adapter_still_gets_the_documented_defaults():
    adapter = open_adapter(vidtune.compose("model=easyanimate7b_inp", "model.weights=miniature").model)
    clip, bar = masked_clip(adapter)
    own = vidtune.Adapter.sampling_inputs(adapter, clip, "", "", None)
    assert torch.equal(own["mask_video"][0, 0].bool(), bar) and "noise_aug_strength" not in own
    plain = vidtune.Adapter.sampling_inputs(adapter, dataclasses.replace(clip, inputs={}), "", "", None)
    assert plain["mask_video"].flatten(3).mean(3).flatten().tolist() == [0, 255, 255, 255, 255]

    svd = open_adapter(vidtune.compose("model=svd", "model.weights=miniature").model)
    assert vidtune.Adapter.sampling_inputs(svd, clip, "", "", 2.5)["max_guidance_scale"] == 2.5


@pytest.mark.parametrize(
    ("masks", "option", "said"),
    [
        (["still.png", "moving.mp4"], ["model.options.masks={box:1}"], "masks has no effect on the 2 clips"),
        (["still.png", None], ["model.options.masks={box:1}"], "without their own mask, which are 1 of the 2"),
        ([None, None], ["model.options.masks={box:1}"], None),
        (["still.png", "moving.mp4"], [], None),
    ],
)
def test_a_mix_of_masks_that_is_not_used_is_said_to_be(jobs, capsys, masks, option, said):
    config = jobs.config("easyanimate_inpaint", *manifest(jobs.folder, masks), *option)
    TrainingDataset.open(config, open_adapter(config.model), DistContext.initialize()).describe()
    printed = " ".join("".join(capsys.readouterr()).split())
    assert said in printed if said else "model.options.masks" not in printed


@pytest.mark.parametrize("miniature", exhaustive(*INPAINTING))
def test_training_follows_the_masks_and_not_the_mix(jobs, miniature):
    def train(masks, mix):
        data = manifest(jobs.folder / "data", masks)
        return trained_weights(jobs.train(miniature, *data, f"model.options.masks={{{mix}:1}}", "run.export=false"))

    own = train(["still.png", "moving.mp4"], "box")
    assert largest_difference(own, train(["still.png", "moving.mp4"], "all")) == 0
    assert largest_difference(own, train(["still.png", "still.png"], "box")) > 0
    assert largest_difference(own, train([None, None], "box")) > 0
