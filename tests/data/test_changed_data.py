"""The command of a finished run says when the dataset is no longer the one that the run trained on."""

import json
import shutil
import socket

import pytest

import vidtune
from harness import ROOT, forked_command, write_clip
from layouts import dataset, write_tar
from vidtune.data.fingerprint import summarize_contents
from vidtune.jobs import compare_data

CHANGES = {
    "added": (lambda clips: write_clip(clips / "new.mp4", "a kite"), "it had 3 clips or shards, and has 4"),
    "removed": (lambda clips: (clips / "0.mp4").unlink(), "it had 3 clips or shards, and has 2"),
    "replaced": (lambda clips: write_clip(clips / "0.mp4", None, seed=5), "some files or captions differ"),
    "recaptioned": (lambda clips: (clips / "2.txt").write_text("a kite"), "some files or captions differ"),
    "emptied": (lambda clips: [path.unlink() for path in clips.glob("*.mp4")], "could not be checked: data.path="),
    "gone": (shutil.rmtree, "could not be checked"),
}


@pytest.fixture
def released(tmp_path):
    """The config of a run that an earlier version stored, beside a copy of its clips."""
    folder = shutil.copytree(ROOT / "tests" / "stored_run", tmp_path / "stored")
    return vidtune.compose("data=folder", f"data.path={folder / 'clips'}", f"run.dir={folder / 'run'}")


def said_of(config, capsys):
    capsys.readouterr()
    compare_data.run(config)
    return capsys.readouterr().out


def record_dataset(jobs, config, *overrides):
    result_file = jobs.folder / config.run.dir / "result.json"
    summary = summarize_contents(dataset(jobs, *overrides).sources.listed)
    result_file.write_text(json.dumps(json.loads(result_file.read_text()) | {"dataset": summary}))


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_each_kind_of_change_is_told(jobs, released, change, capsys):
    clips = jobs.folder / released.data.path
    # It is recorded from a copy, since neither a file's place nor its date may count as a change.
    copy = shutil.copytree(clips, jobs.folder / "copy", copy_function=shutil.copyfile)
    record_dataset(jobs, released, f"data.path={copy}")
    assert said_of(released, capsys) == ""
    make, expected = CHANGES[change]
    make(clips)
    assert expected in said_of(released, capsys)


def test_a_released_run_is_compared_through_its_checkpoint(jobs, released, capsys):
    assert said_of(released, capsys) == ""
    write_clip(jobs.folder / released.data.path / "new.mp4", "a kite")
    assert "files have been added, removed or renamed" in said_of(released, capsys)


def test_local_shards_are_compared_and_remote_ones_are_not_fetched(jobs, released, capsys):
    shard = write_tar(jobs.folder / "0.tar", {"0.txt": "a kite"})
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/1.tar"
        overrides = ("data=webdataset", "data.path=null", f"data.mix=[{{path:{shard}}},{{path:'{url}'}}]")
        config = vidtune.compose(*overrides, f"run.dir={released.run.dir}")
        record_dataset(jobs, config, *overrides)
        assert said_of(config, capsys) == ""
        write_tar(shard, {"0.txt": "a bird"})
        assert "some files or captions differ" in said_of(config, capsys)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.slow
def test_the_training_command_says_so_and_leaves_the_run_alone(jobs, tmp_path):
    clips = shutil.copytree(jobs.clips, tmp_path / "mine")
    settings = (f"data.path={clips}", f"run.dir={tmp_path / 'run'}", "train.steps=1", "run.export=false")
    before = jobs.train("wan_t2v", *settings).result
    (clips / "0.txt").write_text("a new caption")
    said = forked_command(*jobs.overrides("wan_t2v", *settings), cwd=tmp_path).stdout
    assert "is left as it is" in said and "some files or captions differ" in said and "a new run.dir" in said
    assert vidtune.Run(tmp_path / "run").result == before
