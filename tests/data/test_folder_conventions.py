"""What the names in a folder say: splits, repeats, side files and folders of captions. No video is opened."""

import pytest
from PIL import Image

import vidtune
from harness import write_clip
from vidtune.config.schema import DataConfig
from vidtune.data.sources import Decoder, open_source
from vidtune.jobs import data as data_job


def make(root, files):
    """Write each file. `a.mp4=a kite` also writes a.txt, and `a.txt=a kite` or `a.csv=...` only that file."""
    for item in files:
        name, has_text, text = item.partition("=")
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        if has_text:
            (path if path.suffix in (".txt", ".csv") else path.with_suffix(".txt")).write_text(text)


def listing_of(root, files, source="folder", **keys):
    make(root, files)
    listing = open_source(DataConfig(source, str(root), cache=False, **keys), Decoder(None))
    entries = list(listing.entries)
    assert list(listing.held_out) == [index for index, entry in enumerate(entries) if entry.split == "held_out"]
    assert list(listing.repeats or [1] * len(entries)) == [entry.repeats for entry in entries]
    return {entry.path.relative_to(root).as_posix(): entry for entry in entries}, " ".join(listing.notices)


@pytest.mark.parametrize(
    ("train", "validation", "test"),
    [
        ("train", "val", "test"),
        ("Training", "Validation", "Testing/cats"),
        ("videos/train", "videos/dev", "videos/test"),
        ("train_kites", "valid_kites", "test_kites"),
        ("test_tube", "val_videos", "test-01"),
        ("crash test", "eval", "test_set"),
    ],
)
def test_a_test_folder_never_trains_and_a_validation_folder_is_held_out(tmp_path, train, validation, test):
    found, notices = listing_of(tmp_path, [f"{name}/a.mp4=a kite" for name in (train, validation, test)])
    assert {name: entry.split for name, entry in found.items()} == {
        f"{train}/a.mp4": None,
        f"{validation}/a.mp4": "held_out",
    }
    assert "are left out, since that is a test split" in notices and "held out for validation" in notices


def test_a_test_folder_trains_only_if_it_is_the_one_that_is_named(tmp_path):
    with pytest.raises(vidtune.UserError, match=r"Every clip in .* is in a test split"):
        listing_of(tmp_path, ["test/a.mp4=a kite"])
    assert list(listing_of(tmp_path / "test", [])[0]) == ["a.mp4"]


@pytest.mark.parametrize("source", ["folder", "manifest"])
@pytest.mark.parametrize(("prefix", "shared"), [("", False), ("data/", False), ("", True)])
def test_split_folders_are_followed_with_one_manifest_or_with_one_each(tmp_path, source, prefix, shared):
    splits = ("test", "train", "validation")
    files = [f"{prefix}{split}/a.mp4" for split in splits]
    if shared:
        files.append("metadata.csv=file_name,text\n" + "\n".join(f"{split}/a.mp4,of {split}" for split in splits))
    else:
        files += [f"{prefix}{split}/metadata.csv=file_name,text\na.mp4,of {split}" for split in splits]
    found, notices = listing_of(tmp_path, files, source)
    assert {name: (entry.captions, entry.split) for name, entry in found.items()} == {
        f"{prefix}train/a.mp4": (("of train",), None),
        f"{prefix}validation/a.mp4": (("of validation",), "held_out"),
    }
    assert "a test split" in notices and "are not in" not in notices


def test_a_metadata_file_follows_the_split_folders_and_a_list_of_test_clips_does_not(tmp_path):
    rows = "video,caption\ntrain/a.mp4,a kite\ntest/a.mp4,a gull"
    make(tmp_path, ["train/a.mp4", "test/a.mp4", f"metadata.csv={rows}", f"chosen.csv={rows}"])
    for name, count in (("metadata.csv", 1), ("chosen.csv", 2)):
        assert (
            len(open_source(DataConfig("manifest", str(tmp_path / name), cache=False), Decoder(None)).entries) == count
        )


def test_videos_outside_the_split_folders_are_named_unless_a_split_lists_them(tmp_path):
    files = ["videos/a.mp4", "videos/b.mp4", "train/metadata.csv=video,caption\n../videos/a.mp4,a kite"]
    found, notices = listing_of(tmp_path, files)
    assert len(found) == 1 and "1 videos are not in any split" in notices and "b.mp4" in notices


@pytest.mark.parametrize(
    ("wanted", "notice"),
    [
        ({"10_red": 10, "2024_06_01": 1, "2_blue": 2}, "10_red 10 times, 2_blue 2 times"),
        ({"img/5_ohwx man/indoors": 5, "2023_summer": 1, "3_2": 1}, "5_ohwx man 5 times"),
        ({"01_intro": 1, "10_beach": 1}, None),
        ({"1_intro": 1, "2_beach": 1, "3_city": 1}, "count up by one"),
        ({"1_intro": 1, "2_beach": 1, "3_city": 1, "5_farm": 1}, "count up by one"),
        ({"1_cat": 1, "2_dog": 2, "4_fox": 4}, "2_dog 2 times"),
        ({"0_old": 1, "10_kite": 1}, "from 0"),
        ({"24_fps": 1, "720_p": 1, "12_June_2024": 1}, None),
    ],
)
def test_a_number_before_a_folders_name_gives_its_repeats(tmp_path, wanted, notice):
    found, notices = listing_of(tmp_path, [f"{name}/a.mp4=a kite" for name in wanted])
    assert {name.removesuffix("/a.mp4"): entry.repeats for name, entry in found.items()} == wanted
    assert notice in notices if notice else not notices


@pytest.mark.parametrize(
    ("clips", "side_files"),
    [
        (
            ["red.mp4=a square", "poster.png=a field"],
            ["red.jpg", "red_reference.mp4", "masks/red.png", "_controls/red.depth.jpg"],
        ),
        (["a.png", "b.mp4"], ["a-masklabel.png", "gone-condlabel.png", "b.mp4.jpg", "B_Mask_01.mp4", "depth_b.mp4"]),
        (
            ["videos/1.mp4=a kite", "videos/2.mp4=a gull"],
            ["control_videos/1.mp4=a kite", "images/1.png", "images/2.png"],
        ),
        (["train/1.mp4", "train/2.mp4"], ["masks/1.png", "masks/2.png", "depth/train/1/0.png", "depth/train/1/1.png"]),
        (["kite/video.mp4", "gull_rgb.mp4", "cat.mp4"], ["kite/mask.mp4", "gull_pose.mp4"]),
        (["a.mp4=a kite", "normal/a.mp4"], ["a_normal.mp4", "a_lineart.mp4", "a_masked.mp4", "a_cover.jpg"]),
        # None of these belongs to a clip.
        (["walks/1.mp4=zq7", "yoga_poses/1.mp4=zq7", "lava flow/1.mp4=zq7"], []),
        (["masks/venice.png", "yoga_pose.mp4", "images/1.png", "videos/1.mp4", "cats/2.mp4=a cat", "dogs/2.mp4"], []),
        (["a.mp4=a kite", "a.mov", "_controls/b.png=a field"], []),
    ],
)
def test_side_files_do_not_train(tmp_path, clips, side_files):
    found, notices = listing_of(tmp_path, [*clips, *side_files])
    assert set(found) == {name.partition("=")[0] for name in clips}
    assert ("side files" in notices) == bool(side_files) and "numbered images" not in notices


def test_an_uncaptioned_image_is_a_thumbnail_only_if_it_is_one_opaque_picture(tmp_path):
    Image.new("RGBA", (8, 8), (9, 9, 9, 255)).save(tmp_path / "a.png")
    Image.new("RGBA", (8, 8), (9, 9, 9, 100)).save(tmp_path / "b.png")
    Image.new("RGB", (8, 8)).save(tmp_path / "c.webp", save_all=True, append_images=[Image.new("RGB", (8, 8), "red")])
    found, _ = listing_of(tmp_path, ["a.mp4", "b.mp4", "c.mp4"])
    assert set(found) == {"a.mp4", "b.mp4", "b.png", "c.mp4", "c.webp"}


def test_a_file_with_a_caption_of_its_own_trains_whatever_its_name(tmp_path):
    files = ["yoga.mp4=a mat", "yoga_pose.mp4=a pose", "yoga.jpg", "yoga.jpg.txt=a photo"]
    found, notices = listing_of(tmp_path, files)
    assert [entry.captions[0] for entry in found.values()] == ["a photo", "a mat", "a pose"]
    assert "1 files are named like the masks" in notices and "yoga_pose.mp4" in notices


@pytest.mark.parametrize(
    ("clip", "caption"),
    [
        ("videos/1.mp4", "labels/1.txt"),
        ("a/clips/cats/1.mp4", "a/Captions/cats/1.txt"),
        ("1.mp4", "prompts/1.mp4.txt"),
    ],
)
def test_a_caption_is_found_in_a_folder_of_captions(tmp_path, clip, caption):
    found, _ = listing_of(tmp_path, [clip, f"{caption}=a kite", "dogs/1.mp4"])
    assert (found[clip].captions, found["dogs/1.mp4"].captions) == (("a kite",), ())


def test_boxes_in_a_folder_of_labels_are_not_a_caption(tmp_path):
    found, _ = listing_of(tmp_path, ["videos/1.mp4", "labels/1.txt=0 0.5 0.5 0.2 0.2\n"])
    assert found["videos/1.mp4"].captions == ()


def test_a_metadata_file_follows_the_split_folders_within_a_folder_of_videos(tmp_path):
    names = [f"videos/{split}/a.mp4" for split in ("train", "val", "test")]
    found, _ = listing_of(tmp_path, [*names, "metadata.csv=video\n" + "\n".join(names)])
    assert {name: entry.split for name, entry in found.items()} == {names[0]: None, names[1]: "held_out"}


def test_clips_that_a_splits_manifest_lists_elsewhere_are_read_once(tmp_path):
    found, _ = listing_of(tmp_path, ["videos/train/a.mp4", "train/metadata.csv=video,text\n../videos/train/a.mp4,kite"])
    assert [entry.captions for entry in found.values()] == [("kite",)]


def test_without_conventions_every_file_trains_once(tmp_path):
    files = ["10_red/a.mp4", "masks/a.png", "test/b.mp4", "val/c.mp4", "videos/1.mp4"]
    found, notices = listing_of(tmp_path, [*files, "labels/1.txt=a kite"], conventions=False)
    assert list(found) == files and not notices
    assert {(entry.captions, entry.repeats, entry.split) for entry in found.values()} == {((), 1, None)}


@pytest.mark.slow
def test_vidtune_data_reports_the_repeats_and_the_splits(jobs):
    root = jobs.folder / "set"
    for seed, name in enumerate(("train/3_red/a", "train/3_red/a_mask", "val/b", "test/c")):
        write_clip(root / f"{name}.mp4", None if "mask" in name else f"clip {seed}", seed=seed)
    config = jobs.config("wan_t2v", f"data.path={root}", f"data.sheet={jobs.folder / 'sheet.png'}")
    assert [(clip["repeats"], clip["split"]) for clip in data_job.run(config)["clips"]] == [
        (3, "train"),
        (1, "held_out"),
    ]
