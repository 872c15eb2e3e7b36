"""Places that the user names: what is refused, what is kept, and what becomes of a killed job's draft."""

import errno
import fcntl
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from vidtune.errors import UserError
from vidtune.utils import files
from vidtune.utils.outputs import Output

WRITER = """
import sys
from pathlib import Path
from vidtune.utils.outputs import Output

with Output(Path(sys.argv[1]), "--out").writing_folder() as folder:
    (folder / "weights").write_text("the other job's")
    print(flush=True)
    sys.stdin.read()
"""


@contextmanager
def job_writing(out):
    """Another process, which is in the middle of writing the folder until its input is closed."""
    with subprocess.Popen([sys.executable, "-c", WRITER, out], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        assert job.stdout.readline()
        yield job


def write_folder(out):
    with Output(out, "--out").writing_folder() as folder:
        (folder / "weights").write_text("ours")


def everything_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))


@pytest.mark.parametrize("exists", [False, True])
def test_a_killed_jobs_draft_is_removed(tmp_path, exists):
    out = tmp_path / "out[1]"
    if exists:
        out.mkdir()
    with job_writing(out) as job:
        job.kill()
    assert len(list(tmp_path.rglob("weights"))) == 1 and not (out / "weights").exists()
    write_folder(out)
    assert everything_in(tmp_path) == ["out[1]", "out[1]/weights"]


@pytest.mark.parametrize("exists", [False, True])
def test_a_live_jobs_draft_is_kept(tmp_path, exists):
    out = tmp_path / "export"
    if exists:
        out.mkdir()
    with job_writing(out) as job:
        with pytest.raises(UserError, match="Another job is writing"):
            write_folder(out)
        files.remove_temporaries(out)  # As a job that resumes the run does.
    assert job.returncode == 0 and (out / "weights").read_text() == "the other job's"


def test_a_hidden_folder_that_only_looks_like_a_draft_is_kept(tmp_path):
    (theirs := tmp_path / ".0123456789ab.out").mkdir()
    (theirs / "notes").write_text("mine")
    write_folder(tmp_path / "out")
    assert (theirs / "notes").read_text() == "mine"


def test_without_file_locks_no_draft_is_taken_for_abandoned(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    with files.draft(tmp_path / "out") as first:
        first.write_text("unfinished")
        write_folder(tmp_path / "out")
        assert first.read_text() == "unfinished"
    assert everything_in(tmp_path) == ["out", "out/weights"]


def test_an_empty_folder_is_filled_and_not_replaced(tmp_path, monkeypatch):
    (tmp_path / "lost+found").mkdir()
    monkeypatch.chdir(tmp_path)
    write_folder(Path.cwd())
    assert everything_in(Path()) == ["lost+found", "weights"]


def test_a_link_to_an_empty_folder_is_written_through(tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "out").symlink_to("disk")
    write_folder(tmp_path / "out")
    assert (tmp_path / "out").is_symlink() and everything_in(tmp_path / "disk") == ["weights"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("file", "already exists, and is kept"),
        (".", "already exists, and is kept"),
        ("file/sub", "cannot be written: Not a directory"),
        ("dangling", "is a link to unmounted, which does not exist"),
        ("dangling/sub", "is a link to unmounted, which does not exist"),
        ("loop", "is a link to loop"),
        ("x" * 250, "cannot be written: File name too long"),
    ],
)
def test_a_bad_folder_is_refused_and_nothing_changes(tmp_path, name, message):
    (tmp_path / "file").write_text("mine")
    (tmp_path / "dangling").symlink_to("unmounted")
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(UserError, match=f"{message}.* --out"), Output(tmp_path / name, "--out").writing_folder():
        pytest.fail("The work began.")
    assert everything_in(tmp_path) == ["dangling", "file", "loop"] and (tmp_path / "file").read_text() == "mine"


def test_files_that_appear_during_the_work_are_kept(tmp_path):
    with pytest.raises(UserError, match="Files appeared"), Output(tmp_path, "--out").writing_folder() as folder:
        (folder / "weights").write_text("ours")
        (tmp_path / "weights").write_text("mine")
    assert everything_in(tmp_path) == ["weights"] and (tmp_path / "weights").read_text() == "mine"


def test_an_error_in_reading_is_not_blamed_on_the_output(tmp_path):
    with pytest.raises(FileNotFoundError), Output(tmp_path / "out", "--out").writing_folder():
        (tmp_path / "input").read_text()
    assert everything_in(tmp_path) == []


def test_setting_aside_does_not_replace_a_dangling_link(tmp_path):
    (tmp_path / "export").touch()
    (tmp_path / "old").symlink_to("unmounted")
    assert files.set_aside(tmp_path / "export", "old") == tmp_path / "old-2" and (tmp_path / "old").is_symlink()


def test_sizes_are_given_in_a_fitting_unit(tmp_path, monkeypatch):
    assert list(map(files.format_size, (0, 1536, 2**20, 2**40))) == ["0 bytes", "1.5 KiB", "1.0 MiB", "1024.0 GiB"]
    monkeypatch.setattr(files, "free_space", lambda _: 4096)
    with pytest.raises(UserError, match=r"Saving needs 3\.0 MiB in .*, which has 4\.0 KiB free"):
        files.require_space(tmp_path, 3 * 2**20, "Saving", "")
