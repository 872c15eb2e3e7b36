"""Older files go through the table of migrations, and only newer or invalid versions are refused."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pytest

from vidtune import Run, UserError
from vidtune.config.schema import Config
from vidtune.reporting.reading import read_runs
from vidtune.runs import records
from vidtune.runs.claim import start_run
from vidtune.runs.folder import update_result
from vidtune.runs.versions import MIGRATIONS, current_version, read_versioned


def config_for(folder):
    config = Config()
    config.run.dir = str(folder)
    return config


def write_run(folder):
    with start_run(config_for(folder)) as run:
        return run.result_file


def write_held_out(folder):
    records.HeldOutRecord(0, [0.5], [records.ClipLoss("id", "0.mp4", [0.25])]).write(folder)
    return folder / "validation" / "step-00000000.json"


def write_samples(folder):
    records.SampleIndex(
        records.sample_folder(folder, 0), 0, [records.SampleVideo("00.mp4", "a kite", None, 0, 8)]
    ).write()
    return folder / "samples" / "step-00000000" / "index.json"


def write_sweep_job(folder):
    records.SweepJob(["optim.lr=1"], "launch").write(folder)
    return folder / "job.json"


class StoredFormat(NamedTuple):
    # Writes a file in a run folder and returns its path.
    write: Callable[[Path], Path]
    # Reads `field` back from the run folder, through the format's own reader.
    read: Callable[[Path], object]
    field: str


FORMATS = {
    "run": StoredFormat(write_run, lambda folder: Run(folder).result["step"], "step"),
    "held-out losses": StoredFormat(write_held_out, lambda folder: records.held_out_records(folder)[0].step, "step"),
    "samples": StoredFormat(write_samples, lambda folder: records.sample_records(folder)[0].step, "step"),
    "sweep job": StoredFormat(write_sweep_job, lambda folder: records.SweepJob.read(folder).launch, "launch"),
}


def stored(path):
    return json.loads(path.read_text())


def edit(path, **fields):
    path.write_text(json.dumps(stored(path) | fields))


@pytest.fixture
def three_versions(monkeypatch):
    """A format whose two migrations each note that they ran, by editing a nested list in place."""

    def noting(name):
        def migrate(contents):
            contents["applied"].append(name)
            return contents

        return migrate

    monkeypatch.setitem(MIGRATIONS, "example", [noting("1 to 2"), noting("2 to 3")])


@pytest.mark.parametrize(("version", "applied"), [(1, ["1 to 2", "2 to 3"]), (2, ["2 to 3"]), (3, [])])
def test_the_missing_migrations_run_in_order_on_a_copy(three_versions, version, applied):
    original = {"format_version": version, "applied": []}
    assert current_version("example") == 3
    assert read_versioned("example", original, "file") == {"format_version": 3, "applied": applied}
    assert original == {"format_version": version, "applied": []}


def test_the_version_may_be_under_another_key(three_versions):
    found = read_versioned("example", {"version": 2, "applied": []}, "file", key="version")
    assert found == {"version": 3, "applied": ["2 to 3"]}


def test_a_newer_version_is_refused(three_versions):
    with pytest.raises(UserError, match=r"^a\.json has format version 4, .* up to 3\. Upgrade vidtune"):
        read_versioned("example", {"format_version": 4}, "a.json")


@pytest.mark.parametrize("version", [None, 0, -1, "1", 1.0, True, [1]])
def test_a_malformed_version_is_refused_without_advice_to_upgrade(version):
    with pytest.raises(UserError, match=r"^a\.json has no valid format version") as caught:
        read_versioned("run", {"format_version": version}, "a.json")
    assert repr(version) in str(caught.value) and "Upgrade" not in str(caught.value)


@pytest.mark.parametrize("kind", FORMATS)
def test_each_reader_migrates_an_older_file_and_each_writer_uses_the_new_version(kind, tmp_path, monkeypatch):
    write, read, field = FORMATS[kind]
    old_version = current_version(kind)
    old_file = write(tmp_path / "old")
    monkeypatch.setitem(MIGRATIONS, kind, [*MIGRATIONS[kind], lambda contents: contents | {field: 7}])
    assert read(tmp_path / "old") == 7
    assert stored(old_file)["format_version"] == old_version

    assert stored(write(tmp_path / "new"))["format_version"] == old_version + 1
    assert read(tmp_path / "new") != 7


@pytest.mark.parametrize("kind", FORMATS)
def test_each_reader_names_a_file_whose_version_is_newer_or_missing(kind, tmp_path):
    write, read, _ = FORMATS[kind]
    path = write(tmp_path)
    edit(path, format_version=current_version(kind) + 1)
    with pytest.raises(UserError, match="Upgrade vidtune") as newer:
        read(tmp_path)

    contents = stored(path)
    del contents["format_version"]
    path.write_text(json.dumps(contents))
    with pytest.raises(UserError, match="no valid format version") as missing:
        read(tmp_path)
    assert str(path) in str(newer.value) and str(path) in str(missing.value)


def test_updating_an_older_run_migrates_it_only_once(tmp_path, monkeypatch):
    write_run(tmp_path)

    def count(result):
        return result | {"migrated": result.get("migrated", 0) + 1}

    monkeypatch.setitem(MIGRATIONS, "run", [*MIGRATIONS["run"], count])
    run = Run(tmp_path)
    update_result(run, status="failed")
    assert stored(run.result_file) == run.result
    assert (run.result["migrated"], run.result["format_version"]) == (1, current_version("run"))


def test_a_newer_run_is_neither_opened_nor_overwritten(tmp_path):
    path = write_run(tmp_path)
    edit(path, format_version=current_version("run") + 1)
    before = path.read_bytes()
    with pytest.raises(UserError, match="Upgrade vidtune"):
        _ = Run(tmp_path).config
    with pytest.raises(UserError, match="Upgrade vidtune"):
        write_run(tmp_path)
    (summary,) = read_runs([tmp_path])
    assert summary.status == "unreadable" and "Upgrade vidtune" in summary.error
    assert path.read_bytes() == before


def test_another_programs_result_is_not_taken_for_a_damaged_run(tmp_path):
    (tmp_path / "result.json").write_text('{"status": "done"}')
    with pytest.raises(UserError, match=r"result\.json that is not from a run"):
        write_run(tmp_path)
