"""Named inputs in tar shards and in encoded shards give what the same files give in a manifest."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

import vidtune
from harness import largest_difference, trained_weights, write_clip
from layouts import write_tar
from vidtune.config.schema import DataConfig
from vidtune.data.inputs import with_loss_mask
from vidtune.data.order import SampleSpec
from vidtune.data.streams.members import sort_members
from vidtune.distributed.context import DistContext
from vidtune.jobs import cache
from vidtune.models.factory import open_adapter
from vidtune.training.dataset import TrainingDataset
from vidtune.types import Input

TAKES = with_loss_mask({"control": Input("video", ""), "reference": Input("images", "", count=2)})
USUAL = ("model.options.references=1", "data.variants=2", "run.export=false")
MEMBERS = {"video": "mp4", "control": "control.mp4", "reference": "reference.png", "loss_mask": "loss_mask.png"}


@pytest.mark.parametrize(
    ("members", "settings", "clips", "unused"),
    [
        ("control.mp4 mp4 jpg txt", {}, {"mp4": {"control": "control.mp4"}}, ""),
        ("png control_video.png", {}, {"png": {"control": "control_video.png"}}, ""),
        ("mp4 ref.10.png ref.2.jpg", {}, {"mp4": {"reference": "ref.2.jpg ref.10.png"}}, ""),
        (
            "v1.mp4 v2.mp4 v2.control.mp4 control.mp4",
            {},
            {"v1.mp4": {"control": "control.mp4"}, "v2.mp4": {"control": "v2.control.mp4"}},
            "",
        ),
        ("mp4 depth.mp4 mask.png", {}, {"mp4": {}}, "depth mask"),
        ("mp4 xyz.mp4 control.mp4", {"inputs": {"control": "xyz"}}, {"mp4": {"control": "xyz.mp4"}}, ""),
        ("mp4 control.mp4", {"inputs": {"control": None}}, {"mp4": {}}, ""),
        ("mp4 control.mp4", {"conventions": False}, {"mp4": {}, "control.mp4": {}}, ""),
        ("depth.mp4 txt", {}, {"depth.mp4": {}}, ""),
        ("control.mp4 txt", {}, {}, ""),
    ],
)
def test_the_members_of_a_sample_are_sorted_into_clips_and_inputs(members, settings, clips, unused):
    def dotted(names):
        return [f".{name}" for name in names.split()]

    found = sort_members(dotted(members), DataConfig(**settings), TAKES)
    assert found.clips == {f".{clip}": {k: dotted(v) for k, v in inputs.items()} for clip, inputs in clips.items()}
    assert found.unused == set(unused.split())


def write_dataset(folder, count=3):
    """Write clips with every input as a manifest and as a tar shard, and return the overrides for each."""
    for index in range(count):
        write_clip(folder / f"{index}.mp4", f"clip {index}", frames=12, seed=index)
        write_clip(folder / f"{index}.control.mp4", None, frames=12, size=(64, 64), seed=10 + index)
        Image.new("RGB", (24, 40), (80 * index, 0, 200)).save(folder / f"{index}.reference.png")
        write_mask(folder / f"{index}.loss_mask.png", 8 + 8 * index)
    rows = [{"caption": f"clip {n}"} | {name: f"{n}.{end}" for name, end in MEMBERS.items()} for n in range(count)]
    (folder / "list.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return ("data=manifest", f"data.path={folder / 'list.jsonl'}"), pack(folder)


def write_mask(path, columns):
    Image.fromarray(np.tile(np.arange(32) < columns, (32, 1))).save(path)


def pack(folder):
    members = {path.name: path.read_bytes() for path in sorted(folder.glob("[0-9].*"))}
    return "data=webdataset", f"data.path={write_tar(folder / 'shard.tar', members)}"


def dataset(jobs, *overrides, miniature="wan_vace"):
    config = jobs.config(miniature, *overrides)
    return TrainingDataset.open(config, open_adapter(config.model), DistContext.initialize())


def tensors_of(data):
    """Every tensor of each clip's last window, which does not begin at its first frame."""
    specs = [SampleSpec(one.item, 1, 3, one.entry.captions[0]) for one in data.sources.all[0].probe_all()]
    return [data.store.finish(data.store.fetch(spec)) for spec in specs]


@pytest.mark.slow
def test_a_tar_shard_and_an_encoded_shard_give_the_tensors_of_the_files(jobs, tmp_path):
    files, tar = write_dataset(tmp_path / "data", count=2)
    encode = (*files, *USUAL, f"data.shards_out={tmp_path / 'encoded'}")
    assert cache.run(jobs.config("wan_vace", *encode))["encoded"] == 2
    shards = ("data=webdataset", f"data.path={tmp_path / 'encoded'}", *USUAL)

    wanted, encoded = tensors_of(dataset(jobs, *files, *USUAL)), dataset(jobs, *shards)
    assert {"control_latents", "loss_mask"} <= wanted[0].keys()
    for data in (dataset(jobs, *tar, *USUAL), encoded):
        torch.testing.assert_close(tensors_of(data), wanted, rtol=0, atol=0)
    assert not encoded.encoder.loaded

    # A run from before named inputs resumes with both of these settings.
    assert "loss_mask" not in tensors_of(dataset(jobs, *shards, "data.inputs={mask:null,loss_mask:null}"))[0]
    with pytest.raises(vidtune.UserError, match="control=null has no effect"):
        dataset(jobs, *shards, "data.inputs.control=null").describe()
    with pytest.raises(vidtune.UserError, match=r"hold no inputs.*validation\.inputs\.reference"):
        jobs.train("wan_vace", *shards, "validation.samples=1")


@pytest.mark.exhaustive
def test_a_shard_is_encoded_again_when_only_a_loss_mask_or_the_controls_have_changed(jobs, tmp_path):
    files, _ = write_dataset(tmp_path / "data", count=1)

    def encode():
        return cache.run(jobs.config("wan_vace", *files, *USUAL, f"data.shards_out={tmp_path / 'encoded'}"))["encoded"]

    assert [encode(), encode()] == [1, 0]
    write_mask(tmp_path / "data" / "0.loss_mask.png", 24)
    assert encode() == 1
    write_clip(tmp_path / "data" / "0.control.mp4", None, frames=12, seed=30)
    assert encode() == 1


@pytest.mark.exhaustive
def test_training_on_encoded_shards_equals_training_on_their_tar_and_a_tar_lends_its_inputs_to_samples(jobs, tmp_path):
    _, tar = write_dataset(tmp_path / "data")
    cache.run(jobs.config("wan_vace", *tar, *USUAL, f"data.shards_out={tmp_path / 'encoded'}"))
    streamed = jobs.train("wan_vace", *tar, *USUAL, "validation.samples=1", "validation.inference_steps=1")
    shards = ("data=webdataset", f"data.path={tmp_path / 'encoded'}", *USUAL)
    assert largest_difference(trained_weights(jobs.train("wan_vace", *shards)), trained_weights(streamed)) == 0
    unmasked = jobs.train("wan_vace", *shards, "data.inputs.loss_mask=null")
    assert largest_difference(trained_weights(unmasked), trained_weights(streamed)) > 0
    assert (streamed.dir / "samples" / "inputs" / "00-inputs.mp4").is_file()


@pytest.mark.slow
def test_a_misaligned_or_missing_member_skips_its_clip_and_an_unused_one_is_named(jobs, tmp_path, capsys):
    folder = tmp_path / "data"
    write_dataset(folder)
    write_clip(folder / "0.control.mp4", None, frames=11)
    (folder / "1.reference.png").unlink()
    reasons = [one.reason for one in dataset(jobs, *pack(folder), *USUAL).sources.all[0].probe_all()]
    assert "11 frames" in reasons[0] and "has no reference" in reasons[1] and reasons[2] is None

    text_to_video = dataset(jobs, *pack(folder), miniature="wan_t2v")
    text_to_video.describe()
    assert len(list(text_to_video.sources.all[0].probe_all())) == 3
    said = " ".join(capsys.readouterr().out.split())
    assert "KEY.control.* are not used" in said and "loss_mask for 3 of the 3 clips" in said
    with pytest.raises(vidtune.UserError, match=r"Expected 0001\.pose\.mp4 beside"):
        dataset(jobs, *pack(folder), "data.inputs.control=pose", miniature="cogvideox_control").describe()
