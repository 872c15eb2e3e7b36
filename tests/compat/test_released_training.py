"""Training gives the figures of the released version, and goes on from what that version stored.

Never edit this file or released/ to make a test pass: users have caches, shards and runs like these.
"""

import json
from pathlib import Path

import pytest
from safetensors.torch import load_file

import vidtune
from released_support import RELEASED, cache, cache_placeholders, copy_released, train

# Another instruction set moves a figure by about a millionth of itself, and another seed by a hundredth or more.
RELATIVE = 1e-4
# A step moves a weight by up to 1e-2.
WEIGHT_MARGIN = 2e-5
# The stored files say that they were made in this folder.
STORED_ROOT = "/data/release"


def pinned(name):
    return json.loads((RELEASED / f"{name}.json").read_text(encoding="utf-8"))


@pytest.fixture(autouse=True)
def _beside_the_clips(tmp_path, monkeypatch):
    """The pinned overrides name their folders relative to the working directory."""
    copy_released(tmp_path, "clips", "held-out")
    monkeypatch.chdir(tmp_path)


def entries(folder):
    """When each entry of a cache was written."""
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob("*.safetensors")}


def assert_figures(run, expected):
    for name, by_step in expected.items():
        found = {str(line["step"]): line[name] for line in run.metrics if name in line}
        assert found == pytest.approx(by_step, rel=RELATIVE), name


def resume(folder, name):
    """Resumes a stored run as if it had been started in `folder`, and compares it with the run that never stopped."""
    copy_released(folder, name)
    run, expected = vidtune.Run(folder / name / "run"), pinned("resumes")[name]
    stored = run.dir / "config.yaml"
    stored.write_text(stored.read_text(encoding="utf-8").replace(STORED_ROOT, str(folder)), encoding="utf-8")
    train(run.config)
    assert (run.result["status"], run.result["resumed_from"]) == ("completed", expected["stopped_at"])
    assert_figures(run, expected["figures"])
    for stem in ("weights", "ema"):
        found = load_file(run.checkpoints[-1] / f"{stem}.safetensors")
        unbroken = load_file(folder / name / f"unbroken-{stem}.safetensors")
        assert found.keys() == unbroken.keys()
        assert max(float((found[key] - unbroken[key]).abs().max()) for key in found) < WEIGHT_MARGIN, stem


@pytest.mark.slow
@pytest.mark.parametrize("name", pinned("curves"))
def test_training_on_stored_latents_gives_the_released_figures(name, tmp_path):
    copy_released(tmp_path, "cache")
    case, before = pinned("curves")[name], entries("cache")
    run = train(vidtune.compose(*case["overrides"], "run.dir=run"))
    assert entries("cache") == before
    assert_figures(run, case["figures"])


@pytest.mark.parametrize("name", pinned("keys"))
def test_each_stage_is_cached_under_its_released_keys(name):
    case = pinned("keys")[name]
    cache_placeholders(vidtune.compose(*case["overrides"]))
    assert sorted(path.relative_to("cache").as_posix() for path in entries("cache")) == case["entries"]


@pytest.mark.parametrize("name", pinned("cached"))
def test_the_released_cache_needs_no_new_entries(name, tmp_path):
    copy_released(tmp_path, "cache")
    before = entries("cache")
    assert cache(vidtune.compose(*pinned("cached")[name])) == {"encoded": 0, "skipped": {}}
    assert entries("cache") == before


def test_the_released_shard_is_not_encoded_again(tmp_path):
    copy_released(tmp_path, "shard")
    assert cache(vidtune.compose(*pinned("shard")["encoded_with"])) == {"encoded": 0, "shards": 0, "skipped": {}}


@pytest.mark.slow
def test_training_on_the_released_shard_gives_the_released_figures(tmp_path):
    copy_released(tmp_path, "shard")
    case = pinned("shard")
    run = train(vidtune.compose(*case["overrides"], "run.dir=run"))
    assert run.result["skipped"] == {}
    assert_figures(run, case["figures"])


@pytest.mark.slow
def test_a_streamed_run_resumes_to_the_weights_of_the_unbroken_run(tmp_path):
    resume(tmp_path, "streamed")


@pytest.mark.slow
def test_a_listed_run_resumes_to_the_weights_of_the_unbroken_run_without_encoding(tmp_path):
    copy_released(tmp_path, "cache")
    before = entries("cache")
    resume(tmp_path, "listed")
    assert entries("cache") == before
