"""Each clip is listed with its own control, mask and references, wherever datasets keep them. No file is opened."""

import json
import shlex

import pytest

import vidtune
from vidtune.config.schema import DataConfig
from vidtune.config.validate_data import datasets
from vidtune.data.inputs import with_loss_mask
from vidtune.data.sources import Decoder, open_source
from vidtune.errors import UserError
from vidtune.types import Input

CONTROL = {"control": Input("video", "a control video", required=True)}
EVERY = {
    "control": Input("video", "a control video"),
    "mask": Input("mask", "what to generate"),
    "reference": Input("images", "the subject", count=2),
    "last_frame": Input("frame", "the last frame"),
}


class Data:
    def __init__(self, root):
        self.root = root

    def write(self, *names, **texts):
        for name, text in (dict.fromkeys(names, "x") | texts).items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(text)

    def rows(self, *rows):
        self.write(**{"metadata.jsonl": "".join(json.dumps({"caption": "a kite"} | row) + "\n" for row in rows)})

    def list(self, takes, path=".", source="folder", **keys):
        config = DataConfig(source, str(self.root / path), **keys)
        self.listing = open_source(config, Decoder(None), with_loss_mask(takes))
        self.notices = "\n".join([*self.listing.notices, *self.listing.unused_columns_notice(())])
        return {self._short(entry.path): entry.problem or self._inputs(entry) for entry in self.listing.entries}

    def _inputs(self, entry):
        return {name: " ".join(map(self._short, files)) for name, files in entry.inputs.items()}

    def _short(self, path):
        return str(path.relative_to(self.root))


@pytest.fixture
def data(tmp_path):
    return Data(tmp_path / "set")


@pytest.mark.parametrize(
    ("path", "clip", "control"),
    [
        (".", "videos/@.mp4", "control/@.mp4"),
        ("videos", "videos/@.mp4", "control/@.mp4"),
        ("kites", "kites/@.mp4", "control/@.mp4"),
        (".", "kites/@.mp4", "control/@.mp4"),
        (".", "@.mp4", "control/@.mp4"),
        (".", "target/@.mp4", "Control_Videos/@.MKV"),
        (".", "videos/red/@.mp4", "controls/red/@.mp4"),
        (".", "red/videos/@.mp4", "red/control/@.mp4"),
        (".", "videos/@.mp4", "control/@/"),
        (".", "frames/@/", "control/@/"),
        (".", "videos/@.mp4", "control/@_depth.mp4"),
        (".", "videos/video_@.mp4", "control/control_@.mp4"),
        (".", "@.mp4", "@_control.mp4"),
        (".", "@_rgb.mp4", "@-control.mp4"),
        (".", "@/video.mp4", "@/src_video.mp4"),
        (".", "@/video.mp4", "@/control/"),
    ],
)
def test_a_control_is_found_by_its_clips_name_and_is_no_clip_itself(data, path, clip, control):
    expected = {}
    for name in ("1", "10"):
        pair = [pattern.replace("@", name) for pattern in (clip, control)]
        data.write(*(one + frame for one in pair for frame in (("0.png", "1.png") if one[-1] == "/" else ("",))))
        expected[pair[0].rstrip("/")] = {"control": pair[1].rstrip("/")}
    assert data.list(CONTROL, path) == expected
    assert "control in" in data.listing.layout
    assert "left out" not in data.notices
    assert "not used" not in data.notices


def test_a_controls_folder_is_never_listed_even_with_captions_and_strays(data):
    data.write("videos/a.mp4", "control/a.mp4", "control/stray.mp4", **{"control/a.txt": "a depth map"})
    assert data.list(EVERY) == {"videos/a.mp4": {"control": "control/a.mp4"}}


@pytest.mark.parametrize("sidecar", ["txt", "mp4.txt", "caption", "json"])
def test_a_clip_that_is_only_named_like_an_input_stays_a_clip(data, sidecar):
    for name in ("face", "face_mask", "mask"):
        data.write(f"{name}.mp4", **{f"{name}.{sidecar}": json.dumps({"caption": f"a {name}"})})
    assert data.list(EVERY) == {"face.mp4": {}, "face_mask.mp4": {}, "mask.mp4": {}}


def test_a_folder_of_clips_that_show_masks_is_no_input(data):
    data.write("hats/1.mp4", "masks/1.mp4", **{"hats/1.txt": "a hat", "masks/1.txt": "a carnival mask"})
    assert data.list(EVERY) == {"hats/1.mp4": {}, "masks/1.mp4": {}}
    assert data.list(EVERY, "hats") == {"hats/1.mp4": {}}
    assert data.list(EVERY, inputs={"mask": "masks"}) == {"hats/1.mp4": {"mask": "masks/1.mp4"}}
    data.write(**{"masks/1.txt": "a hat"})  # A tool that makes masks may copy the captions along.
    assert data.list(EVERY) == {"hats/1.mp4": {"mask": "masks/1.mp4"}}


def test_clips_that_a_manifest_lists_are_no_inputs(data):
    data.write("hats/1.mp4", "masks/1.mp4", "pose/1.mp4")
    data.rows(*({"video": f"{subject}/1.mp4"} for subject in ("hats", "masks", "pose")))
    assert not any(data.list(EVERY).values())
    assert data.notices == ""


def test_a_folder_for_each_sample_as_vace_writes_it(data):
    data.write("1/video.mp4", "1/src_video.mp4", "1/src_mask.mp4")
    assert data.list(EVERY) == {"1/video.mp4": {"control": "1/src_video.mp4", "mask": "1/src_mask.mp4"}}


def test_first_and_last_frames_are_images_or_a_range(data):
    data.write("a.mp4", "first.png", "last.png")
    for first, last in (("first_frame", "last_frame"), ("start_frame", "end_frame")):
        data.rows({"video": "a.mp4", first: "first.png", last: "last.png"})
        assert data.list(EVERY) == {"a.mp4": {"last_frame": "last.png"}}
    data.rows({"video": "a.mp4", "start_frame": 3, "end_frame": 40})
    assert data.list(EVERY) == {"a.mp4": {}}
    assert data.listing.entries[0].span


def test_two_clips_of_one_name_do_not_share_a_control(data):
    data.write("cats/1.mp4", "dogs/1.mp4", "dogs/2.mp4", "control/1.mp4", "control/2.mp4")
    found = data.list(CONTROL)
    assert found["dogs/2.mp4"] == {"control": "control/2.mp4"}
    assert "has no control" in found["cats/1.mp4"]
    assert "has no control" in found["dogs/1.mp4"]


def test_a_dataset_does_not_take_the_masks_of_its_neighbor(data):
    data.write("videos/1.mp4", "loss_mask/1.png", "others/1.mp4")
    assert data.list({}, "videos") == {"videos/1.mp4": {"loss_mask": "loss_mask/1.png"}}
    assert data.list({}, "others") == {"others/1.mp4": {}}


def test_a_file_missing_from_a_folder_skips_its_clip_and_an_empty_cell_does_not(data):
    data.write("a.mp4", "b.mp4", "c.mp4", "masks/a.png")
    assert "it has no mask of its own name in" in data.list(EVERY)["b.mp4"]
    assert data.list(EVERY, inputs={"mask": None})["b.mp4"] == {}
    data.rows({"video": "a.mp4", "mask": "masks/a.png"}, {"video": "b.mp4"}, {"video": "c.mp4", "mask": "masks/c.png"})
    found = data.list(EVERY)
    assert (found["a.mp4"], found["b.mp4"]) == ({"mask": "masks/a.png"}, {})
    assert "masks/c.png is unusable: it does not exist" in found["c.mp4"]


@pytest.mark.parametrize(
    ("column", "name"),
    [
        *((column, "control") for column in ("control", "control_video", "controlPath", "vace_video", "src_video")),
        *((column, "mask") for column in ("mask", "mask_path", "vace_video_mask", "mask_file_name")),
        *((column, "reference") for column in ("reference_image", "vace_reference_image", "ref_images")),
        *((column, "last_frame") for column in ("last_frame", "end_image", "last_frame_path")),
        ("loss_mask", "loss_mask"),
    ],
)
def test_the_usual_names_of_columns(data, column, name):
    data.write("a.mp4", "side/b.mp4")
    data.rows({"video": "a.mp4", column: "side\\b.mp4"})
    assert data.list(EVERY) == {"a.mp4": {name: "side/b.mp4"}}
    assert data.notices == ""


@pytest.mark.parametrize(
    "cells",
    [
        {"reference": ["r/1.png", "r/2.png"]},
        {"reference": "['r/1.png', 'r/2.png']"},
        {"reference": "r/1.png, r/2.png"},
        {"reference": "r"},
        {"reference_1": "r/1.png", "reference_2": "r/2.png"},
    ],
)
def test_several_references_in_a_row(data, cells):
    data.write("a.mp4", "r/1.png", "r/2.png")
    data.rows({"video": "a.mp4"} | cells)
    assert data.list(EVERY) == {"a.mp4": {"reference": "r/1.png r/2.png"}}


def test_several_references_in_a_folder(data):
    data.write("a.mp4", "a_2.mp4", "b.mp4", "refs/a_0.png", "refs/a_1.png", "refs/a_2.png", "refs/b/x.jpg")
    found = {clip: inputs["reference"] for clip, inputs in data.list(EVERY).items()}
    assert found == {"a.mp4": "refs/a_0.png refs/a_1.png", "a_2.mp4": "refs/a_2.png", "b.mp4": "refs/b/x.jpg"}


def test_a_column_that_holds_no_files_is_no_input(data):
    data.write("a.mp4")
    data.rows({"video": "a.mp4", "reference": "https://example.org/a", "mask": 1, "condition": "sunny"})
    assert data.list(EVERY) == {"a.mp4": {}}
    assert "the columns reference, mask, condition are not used" in data.notices


def test_two_columns_for_one_input_need_a_choice(data):
    data.write("a.mp4", "b.mp4", "c.mp4")
    data.rows({"video": "a.mp4", "control_video": "b.mp4", "vace_video": "c.mp4"})
    with pytest.raises(UserError, match=r"control_video or vace_video. Choose one"):
        data.list(CONTROL)
    assert data.list(CONTROL, inputs={"control": "vace_video"}) == {"a.mp4": {"control": "c.mp4"}}


@pytest.mark.parametrize(
    ("file", "column", "label"),
    [("masks/a.png", None, "masks"), ("a-masklabel.png", None, "masklabel"), ("masks/a.png", "mask_path", "mask_path")],
)
def test_a_mask_that_the_model_does_not_take_is_named_with_the_way_to_use_it(data, file, column, label):
    data.write("a.mp4", file)
    if column:
        data.rows({"video": "a.mp4", column: file})
    assert data.list({}) == {"a.mp4": {}}
    assert data.notices.count("data.inputs.loss_mask=") == 1
    assert f"set data.inputs.loss_mask={label}." in data.notices
    for takes in ({}, EVERY):  # A mask for the loss does not become an inpainting mask as well.
        assert data.list(takes, inputs={"loss_mask": label}) == {"a.mp4": {"loss_mask": file}}
        assert "not used" not in data.notices


def test_a_control_that_is_not_used_is_named(data):
    data.write("videos/a.mp4", "depth/a.mp4", "pose/a.mp4")
    assert data.list({}, "videos") == {"videos/a.mp4": {}}
    assert "the folder depth is not used. This model takes no control." in data.notices
    with pytest.raises(UserError, match=r"needs each clip's control(.|\n)*data.inputs.control=depth"):
        data.list(CONTROL)
    for place in ("pose", "../pose", str(data.root / "pose")):
        assert data.list(CONTROL, "videos", inputs={"control": place}) == {"videos/a.mp4": {"control": "pose/a.mp4"}}
        assert "data.inputs.control=depth" in data.notices
    with pytest.raises(UserError, match=r"data.inputs.control=canny: .* has no column, folder"):
        data.list(EVERY, inputs={"control": "canny"})


def test_without_conventions_only_what_is_asked_for_is_an_input(data):
    data.write("a.mp4", "masks/a.mp4")
    assert data.list(EVERY, conventions=False) == {"a.mp4": {}, "masks/a.mp4": {}}
    assert data.list(EVERY, conventions=False, inputs={"mask": "masks"}) == {"a.mp4": {"mask": "masks/a.mp4"}}


def test_each_split_and_the_validation_set_have_their_own_inputs(data):
    data.write(*(f"{split}/{name}" for split in ("train", "val") for name in ("a.mp4", "depth/a.mp4")))
    expected = {f"{split}/a.mp4": {"control": f"{split}/depth/a.mp4"} for split in ("train", "val")}
    assert data.list(CONTROL, inputs={"control": "depth"}) == expected
    keys = {"holdout_path": str(data.root / "val"), "inputs": {"control": str(data.root / "train" / "depth")}}
    assert data.list(CONTROL, "val", **keys) == {"val/a.mp4": expected["val/a.mp4"]}
    data.write("train/poses/a.mp4")
    with pytest.raises(UserError, match=r"Put theirs in .*val/poses"):
        data.list(CONTROL, "val", **keys | {"inputs": {"control": str(data.root / "train" / "poses")}})


def test_musubi_tuners_control_directory(data):
    toml = '[[datasets]]\nvideo_directory = "v"\ncontrol_directory = "guide"\n'
    data.write("v/a.mp4", "v/b.mp4", "guide/a.mp4", **{"set.toml": toml})
    found = data.list(CONTROL, "set.toml", "manifest")
    assert found["v/a.mp4"] == {"control": "guide/a.mp4"}
    assert "has no control" in found["v/b.mp4"]
    assert data.notices == ""
    assert data.list({}, "set.toml", "manifest") == {"v/a.mp4": {}, "v/b.mp4": {}}
    assert "names controls, and this model takes none" in data.notices


@pytest.mark.parametrize("default", [None, "all.png"])
def test_diffusion_pipes_masks_weight_the_loss_and_may_be_missing(data, default):
    toml = '[[directory]]\npath = "videos"\nmask_path = "masks"\nskip_empty_caption = false\n'
    toml += f'default_mask_file = "{default}"' if default else ""
    data.write("videos/a.mp4", "videos/b.mp4", "masks/a.png", "all.png", **{"set.toml": toml})
    assert data.list(EVERY, "set.toml", "manifest") == {
        "videos/a.mp4": {"loss_mask": "masks/a.png"},
        "videos/b.mp4": {"loss_mask": default} if default else {},
    }
    assert data.notices == ""


def test_the_command_for_an_ai_toolkit_config_names_each_folders_inputs(data):
    tables = [{"folder_path": "cats", "mask_path": "outlines"}, {"folder_path": "dogs"}]
    data.write("cats/a.mp4", "dogs/a.mp4", "outlines/a.png")
    data.write(**{"job.json": json.dumps({"config": {"process": [{"datasets": tables}]}})})
    with pytest.raises(UserError) as refusal:
        data.list({}, "job.json", "manifest")
    config = vidtune.compose(*shlex.split(str(refusal.value).splitlines()[-1]), "data.inputs.mask=null")
    assert [one.inputs for one, _ in datasets(config.data)] == [
        {"mask": None, "loss_mask": str(data.root / "outlines")},
        {"mask": None},
    ]
