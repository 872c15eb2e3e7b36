"""The command line finds and reads a sweep of the released version, and plans as that version did.

Never edit this file or released/ to make a test pass: users have sweeps like this one, and scripts that read plans.
"""

import base64
import json
import os
import subprocess
import sys

import pytest

import vidtune
from released_support import RELEASED, copy_released

# The stored files say that they were made in this folder.
STORED_ROOT = "/data/release"


def pinned(name):
    return json.loads((RELEASED / f"{name}.json").read_text(encoding="utf-8"))


def answer_of(arguments, folder):
    """What a command prints with --json. It gets one thread, because a plan counts the threads that load weights."""
    command, environment = (
        [sys.executable, "-m", "vidtune", *arguments, "--json"],
        os.environ | {"OMP_NUM_THREADS": "1"},
    )
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def released_part(found, expected):
    """`found` without the keys that have been added since `expected` was stored."""
    return {key: found[key] for key in expected if key in found}


@pytest.fixture
def sweep(tmp_path):
    """The stored sweep, as if it had been run in `tmp_path`."""
    copy_released(tmp_path, "clips", "held-out", "multirun")
    for path in (tmp_path / "multirun").rglob("*.yaml"):
        path.write_text(path.read_text(encoding="utf-8").replace(STORED_ROOT, str(tmp_path)), encoding="utf-8")
    (folder,) = (tmp_path / "multirun").iterdir()
    return folder


@pytest.mark.slow
def test_the_same_command_finds_the_finished_jobs_and_leaves_them_alone(sweep, tmp_path):
    def files():
        """Each command notes itself in job.json, and takes a lock in a hidden file."""
        paths = (path for path in sweep.glob("*/**/[!.]*") if path.is_file() and path.name != "job.json")
        return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in paths}

    case, before = pinned("sweep"), files()
    answer = answer_of(case["arguments"], tmp_path)
    assert answer["dir"] == str(sweep)
    found = {job["dir"]: (job["status"], job["val_loss"]) for job in answer["jobs"]}
    assert found == {str(sweep / row["dir"]): ("completed", row["val_loss"]) for row in case["rows"].values()}
    assert files() == before


def test_load_runs_gives_the_released_table(sweep):
    expected, table = pinned("sweep")["rows"], vidtune.load_runs(sweep)
    rows = json.loads(table.astype({"dir": str}).to_json(orient="index", double_precision=15))
    assert list(rows) == list(expected)
    for name, row in expected.items():
        numbers = {key: pytest.approx(value, rel=1e-9) for key, value in row.items() if isinstance(value, float)}
        assert released_part(rows[name], row) == row | numbers | {"dir": str(sweep / row["dir"])}


@pytest.mark.slow
def test_the_report_shows_the_held_out_losses_and_the_samples(sweep, tmp_path):
    assert answer_of(["report", str(sweep)], tmp_path)["out"] == str(sweep / "report.html")
    page = (sweep / "report.html").read_text(encoding="utf-8")
    for row in pinned("sweep")["rows"].values():
        assert f"{row['val_loss']:#.4g}" in page
        *_, last = sorted((sweep / row["dir"]).rglob("*.mp4"))
        assert base64.b64encode(last.read_bytes()).decode() in page


# The released plan left out the held-out clips and the export. And Wan's blocks now make other temporary tensors.
ADDED_PHASES = ("rehearsing the export", "exporting")
HELD_OUT_GIB = 0.31
CORRECTED_GIB = {("training", "activations"): 2.213, ("sampling", "activations"): 0.353}


@pytest.mark.slow
def test_a_plan_for_described_hardware_is_the_released_one(tmp_path):
    case = pinned("plan")
    expected, found = case["answer"], answer_of(case["arguments"], tmp_path)
    items = [item for item in found.pop("items") if item["phase"] not in ADDED_PHASES]
    held_out = [item for item in items if item["name"] == "held-out clips"]
    assert [item["gib"] for item in held_out] == [HELD_OUT_GIB] * 4
    expected["host_peak_gib"] += HELD_OUT_GIB
    # Sizes are printed to a thousandth of a GiB, so rounding may move them by one.
    for item, wanted in zip([item for item in items if item not in held_out], expected.pop("items"), strict=True):
        wanted["gib"] = CORRECTED_GIB.get((wanted["phase"], wanted["name"]), wanted["gib"])
        assert released_part(item, wanted) == pytest.approx(wanted, abs=0.0015)
    assert found.pop("overrides") == expected.pop("overrides")
    assert released_part(found, expected) == pytest.approx(expected, abs=0.0015)
