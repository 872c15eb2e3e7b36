"""Nothing that vidtune wrote is listed as a clip, wherever it lies."""

import json
import shutil

import pytest
from PIL import Image

import vidtune
from harness import assert_identical, write_clip
from layouts import dataset, write_still, write_tar
from vidtune.config.schema import DataConfig
from vidtune.data.sources import Decoder, open_source
from vidtune.data.sources.demo import demo_folder
from vidtune.jobs import data as data_job
from vidtune.jobs import sample
from vidtune.runs.claim import start_run
from vidtune.runs.records import SampleIndex, SampleVideo

NAMES = [f"{number}.mp4" for number in range(5)]


@pytest.fixture
def mine(jobs, tmp_path):
    return shutil.copytree(jobs.clips, tmp_path / "mine")


def listing(path, source="folder", **keys):
    return open_source(DataConfig(source, str(path), cache=False, **keys), Decoder(None))


def names(path, source="folder"):
    return [str(entry.path.relative_to(path)) for entry in listing(path, source).entries]


def write_samples(folder):
    for name in ("00.mp4", "00-base.mp4", "00-pair.mp4"):
        write_clip(folder / name, None)
    SampleIndex(folder, 2, [SampleVideo("00.mp4", "a kite", None, 0, 8)]).write()


def make_run(jobs, folder):
    with start_run(jobs.config("wan_t2v", f"run.dir={folder}")):
        pass


@pytest.mark.slow
def test_a_run_inside_its_own_dataset_resumes_on_the_same_clips(jobs, mine, tmp_path, capsys):
    shutil.copytree(mine, tmp_path / "other")
    settings = ("train.steps=4", "validation.enabled=true", "validation.samples=1", "validation.inference_steps=1")
    settings += ("ema.decay=0.9", "run.export=false")
    unbroken = jobs.witnessed(jobs.config("wan_t2v", *settings, f"data.path={tmp_path / 'other'}"))
    config = jobs.config("wan_t2v", *settings, f"data.path={mine}", f"run.dir={mine}")
    run = jobs.witnessed(config, stop=2)
    sample.run(config, str(run.dir), out=str(mine / "tried"))
    sample.run(config, str(run.dir))
    assert len(list(mine.rglob("*.mp4"))) == 5 + 1 + 1 + 3 + 3  # The clips, a sample, its real clip and two samplings.
    capsys.readouterr()
    assert_identical(jobs.witnessed(config), unbroken)
    said = capsys.readouterr().out
    assert "5 videos" in said and "is not trained on" in said and "has changed" not in said


def test_the_users_files_beside_a_run_and_its_samples_still_count(jobs, mine):
    make_run(jobs, mine)
    write_clip(mine / "samples" / "step-00000002" / "00.mp4", None)  # Its job was killed before it wrote the index.
    write_clip(mine / "wandb" / "run-1" / "files" / "media" / "videos" / "samples" / "00_2_ab.mp4", None)
    write_samples(mine / "tried")
    for name in ("samples/kite.mp4", "tried/kite.mp4", "theirs/samples/step-00000002/00.mp4", "theirs/00.mp4"):
        write_clip(mine / name, "a kite")
    (mine / "theirs" / "result.json").write_text('{"status": "done"}')
    (mine / "theirs" / "index.json").write_text(json.dumps({"videos": [{"file": "00.mp4"}]}))
    theirs = ["theirs/00.mp4", "theirs/samples/step-00000002/00.mp4"]
    assert names(mine) == [*NAMES, "samples/kite.mp4", *theirs, "tried/kite.mp4"]


def test_a_folder_of_nothing_but_samples_is_explained(tmp_path):
    write_samples(tmp_path)
    with pytest.raises(vidtune.UserError, match=r"never trains on its own output\. To do so, copy the videos"):
        listing(tmp_path)


def test_a_manifest_is_found_and_followed_beside_a_run(jobs, mine):
    (mine / "list.csv").write_text("video,caption\n0.mp4,a kite\n00.mp4,a sample has this name\n")
    make_run(jobs, mine)
    write_samples(mine / "tried")
    first, second = listing(mine, "manifest").entries
    assert first.problem is None and "does not exist" in second.problem


def test_a_validation_set_leaves_out_samples_too(jobs, tmp_path):
    held_out = jobs.held_out()
    write_samples(tmp_path / "held-out" / "tried")
    assert [item.entry.path.name for item in dataset(jobs, held_out).sources.held_out(9)] == ["clip.mp4"]


def test_the_demos_clips_in_a_cache_are_left_out(mine):
    demo = demo_folder(DataConfig(size=[16, 16], frames=2, fps=7.5, cache_dir=str(mine / "cache")))
    assert names(mine) == NAMES and len(names(demo)) == 48


@pytest.mark.slow
def test_contact_sheets_of_any_name_are_left_out(jobs, mine):
    for name in ("look.png", "sheets/1.jpg", "sheets/2.jpg"):
        data_job.run(jobs.config("wan_t2v", f"data.sheet={mine / name}"))
    Image.new("RGB", Image.open(mine / "look.png").size, "white").save(mine / "same size.png")
    write_still(mine / "still.png", 1)
    assert names(mine) == [*NAMES, "same size.png", "still.png"]


@pytest.mark.parametrize(
    ("raw", "out", "refused"), [("a/0.tar", "enc", True), ("a/b/0.tar", "enc", True), ("0.tar", "enc", False)]
)
def test_encoded_shards_are_not_written_where_their_source_is_looked_for(tmp_path, raw, out, refused):
    write_tar(tmp_path / raw, {"0.txt": "a kite"})
    if refused:
        with pytest.raises(vidtune.UserError, match="would be read as part of the dataset"):
            listing(tmp_path, "webdataset", shards_out=str(tmp_path / out))
    else:
        write_tar(tmp_path / out / "00000-of-00001.tar", {"0.txt": "encoded"})
        assert listing(tmp_path, "webdataset", shards_out=str(tmp_path / out)).addresses == [str(tmp_path / raw)]
