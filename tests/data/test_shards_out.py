"""`vidtune cache data.shards_out=DIR` replaces only its own shards of the same dataset, and mends damaged ones."""

import os
import shutil
import signal
import subprocess
import sys
import tarfile

import pytest

from harness import write_clip
from layouts import write_tar
from released_support import RELEASED
from vidtune.data.sources.tar_shards import shards_in
from vidtune.data.streams import shard_writer
from vidtune.data.streams.existing_shard import ExistingShard
from vidtune.errors import UserError
from vidtune.jobs import cache
from vidtune.runs.versions import current_version

SHARD = "00000-of-00001.tar"
KILLED_WRITER = """
import signal, sys
from pathlib import Path
from vidtune.utils.outputs import Output

with Output(Path(sys.argv[1]), "data.shards_out").writing_file() as draft:
    draft.write_text("half a shard")
    signal.raise_signal(signal.SIGKILL)
"""


@pytest.fixture
def out(tmp_path):
    return tmp_path / "encoded"


@pytest.fixture
def encode(jobs, out):
    def run(source, *overrides):
        kind = "webdataset" if any(source.rglob("*.tar")) else "folder"
        data = (f"data={kind}", f"data.path={source}", f"data.shards_out={out}", "data.variants=1")
        return cache.run(jobs.config("wan_t2v", *data, *overrides))["encoded"]

    return run


def make_dataset(folder, seeds, as_tar=False):
    clips = [write_clip(folder / f"{number}.mp4", "a clip", seed=seed) for number, seed in enumerate(seeds)]
    if as_tar:
        members = [path for clip in clips for path in (clip, clip.with_suffix(".txt"))]
        write_tar(folder / SHARD, {path.name: path.read_bytes() for path in members})
    return folder


def contents_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("name", [SHARD, f"train-{SHARD}", "0.tar", "0.tar.gz"])
def test_raw_shards_in_the_folder_are_kept(encode, out, tmp_path, name):
    raw = make_dataset(tmp_path / "raw", [0], as_tar=True)
    out.mkdir()
    shutil.copy(raw / SHARD, out / name)
    with pytest.raises(UserError, match=rf"{name} (is not an encoded shard|belongs to another).*data\.shards_out"):
        encode(raw)
    if name.endswith(".tar"):
        with pytest.raises(UserError, match=r"is within data\.path"):
            encode(out)
    assert contents_of(out) == {name: (raw / SHARD).read_bytes()}


def test_encoded_shards_do_not_hide_the_raw_ones_in_subfolders(encode, out):
    make_dataset(out / "part", [0], as_tar=True)
    with pytest.raises(UserError, match=r"is within data\.path"):
        encode(out)
    assert [path.name for path in out.iterdir()] == ["part"]


@pytest.mark.slow
@pytest.mark.parametrize("as_tar", [False, True])
def test_another_datasets_shard_is_kept_and_an_edited_or_moved_ones_is_updated(encode, out, tmp_path, as_tar):
    cats = make_dataset(tmp_path / "cats", [0, 1, 2], as_tar)
    encode(cats)
    before = contents_of(out)
    with pytest.raises(UserError, match=r"belongs to another dataset, with clips such as .*cats"):
        encode(make_dataset(tmp_path / "dogs", [0, 3, 4], as_tar))  # The two have one clip in common.
    assert contents_of(out) == before

    assert encode(make_dataset(cats, [5, 6, 7], as_tar)) == 3
    assert encode(make_dataset(cats.rename(tmp_path / "moved"), [5, 6, 7, 8], as_tar)) == 4


@pytest.mark.slow
def test_another_machines_share_of_another_dataset_is_noticed(encode, out, tmp_path, monkeypatch):
    monkeypatch.setattr(shard_writer, "_CLIPS_PER_SHARD", 1)
    encode(make_dataset(tmp_path / "cats", [0, 1]), "data.machines=2", "data.machine=0")
    with pytest.raises(UserError, match="belongs to another dataset"):
        encode(make_dataset(tmp_path / "dogs", [2, 3]), "data.machines=2", "data.machine=1")
    assert list(contents_of(out)) == ["00000-of-00002.tar"]


def test_a_foreign_file_is_refused_before_any_shard_is_written(encode, out, tmp_path, monkeypatch):
    monkeypatch.setattr(shard_writer, "_CLIPS_PER_SHARD", 1)
    out.mkdir()
    (out / "00001-of-00002.tar").write_text("mine")
    with pytest.raises(UserError, match="is not an encoded shard"):
        encode(make_dataset(tmp_path / "cats", [0, 1]))
    assert contents_of(out) == {"00001-of-00002.tar": b"mine"}


@pytest.mark.slow
def test_a_shard_that_is_cut_short_is_written_again(encode, out, tmp_path):
    cats = make_dataset(tmp_path / "cats", [0, 1])
    assert [encode(cats), encode(cats)] == [2, 0]
    whole = contents_of(out)
    with tarfile.open(out / SHARD) as archive:
        last_clip = archive.getmember("000001.vidtune.json").offset
    for size in (last_clip, 2048, 0):
        os.truncate(out / SHARD, size)
        assert encode(cats) == 2 and contents_of(out) == whole


def test_a_killed_jobs_draft_is_removed_and_never_read_as_a_shard(encode, out, tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER, out / SHARD]).returncode == -signal.SIGKILL
    assert list(out.iterdir()) and shards_in(out) == []
    encode(make_dataset(tmp_path / "cats", [0]))
    assert list(contents_of(out)) == [SHARD]


@pytest.mark.slow
def test_a_shard_outlives_a_source_that_has_become_unreadable(encode, out, tmp_path):
    raw = make_dataset(tmp_path / "raw", [0], as_tar=True)
    encode(raw)
    before = contents_of(out)
    (raw / SHARD).write_text("<html>")
    with pytest.raises(UserError, match="so that shard is kept"):
        encode(raw, "data.max_skipped=1")
    assert contents_of(out) == before


def test_a_released_shard_is_recognized_whole_and_wherever_it_is_cut(tmp_path):
    released = RELEASED / "shard" / SHARD
    shard = ExistingShard.read(released)
    assert shard.header["version"] == current_version("encoded shard")  # It is migrated as it is read.
    assert shard.is_whole and "/data/release/clips/0.mp4" in shard.clips

    with tarfile.open(released) as archive:
        members = archive.getmembers()
        places = [offset for member in members[1:] for offset in (member.offset, member.offset_data + 1)]
        places += [members[0].offset_data + 1, archive.offset]
    content, copy = released.read_bytes(), tmp_path / SHARD
    for place in places:
        copy.write_bytes(content[:place])
        assert not ExistingShard.read(copy).is_whole, place
    # A download that reserved the whole size ends in zeros.
    copy.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    assert not ExistingShard.read(copy).is_whole
