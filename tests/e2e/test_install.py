"""The demo, from installations outside the checkout. Dependencies come from this environment, so nothing is fetched."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import av
import pytest

from harness import ROOT, command
from vidtune.runs import records

pytestmark = pytest.mark.slow


def run(*arguments, cwd=None):
    subprocess.run([str(argument) for argument in arguments], cwd=cwd, check=True, capture_output=True)


@pytest.fixture
def repository(tmp_path):
    """The project as git would take it, ignore rules included."""
    copy = tmp_path / "repository"
    for name in ("src", "conf"):
        shutil.copytree(ROOT / name, copy / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "All", cwd=copy)
    return copy


def install(requirement, tmp_path):
    site = tmp_path / "site"
    options = ("--no-deps", "--no-index", "--no-build-isolation", "--target", site)
    run(sys.executable, "-m", "pip", "install", *options, requirement)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    installed = {"cwd": elsewhere, "env": {"PYTHONPATH": str(site)}}
    assert str(site / "vidtune" / "conf") in command("--info", "searchpath", **installed).stdout
    assert (site / "bin" / "vidtune").is_file()
    return installed


def brightness(samples):
    for video in samples.videos:
        with av.open(samples.folder / video.file) as container:
            yield next(container.decode(video=0)).to_ndarray(format="rgb24").mean()


def test_the_demo_runs_from_a_wheel(repository, tmp_path):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", repository)
    said = command(**install(next((tmp_path / "dist").glob("*.whl")), tmp_path)).stdout

    folder = Path(re.search("^Run: (.*)", said, re.MULTILINE)[1])
    first, *_, last = records.held_out_records(folder)
    assert last.mean < 0.8 * first.mean and (folder / "report.html").as_uri() in said
    before, *_, after = records.sample_records(folder)
    assert max(brightness(before)) < 70 and min(brightness(after)) > 130, "night turns to day"
    exec(
        "\n".join(line.strip() for line in said.partition("Load it with:")[2].split("\n\n")[1].splitlines()),
        names := {},
    )
    frames = names["pipe"]("a red ball moves left", height=64, width=64, num_frames=9, num_inference_steps=2).frames
    assert frames.shape == (1, 9, 64, 64, 3)


@pytest.mark.exhaustive
def test_the_demo_runs_from_a_git_url(repository, tmp_path):
    brief = ("train.steps=2", "validation.enabled=false")
    assert "Load it with" in command(*brief, **install(f"git+file://{repository}", tmp_path)).stdout
