"""On the toy, each score catches its planted fault and passes a healthy run. These tests download DINOv2."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from toy_faults import SWAPPED_CAPTIONS, score_toy, swapped_clips, train_toy

from vidtune.reporting.collapse import collapse_of
from vidtune.runs.scores import DEFAULT_EMBEDDER

pytestmark = [pytest.mark.exhaustive, pytest.mark.xdist_group("planted_faults")]

# The thresholds were settled on seed 0.
SEED = 1


@pytest.fixture(scope="module")
def embedder():
    """The default model's folder. A child downloads it, because this process is kept offline."""
    code = f"from vidtune.evaluation.scoring.embedder import find_model; print(find_model({DEFAULT_EMBEDDER!r}))"
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"HF_HUB_OFFLINE": "0"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1]


def faults_of(scores):
    return scores.faults(scores.models[-1]).keys()


def test_the_demo_has_no_fault_and_no_wrong_caption(tmp_path, embedder):
    scores = score_toy("healthy", train_toy("healthy", SEED, tmp_path), embedder)
    assert not faults_of(scores) and scores.wrong_captions() == [] and not scores.unavailable
    before, after = (scores.figures(model) for model in scores.models)
    assert None not in (after["drift"], after["copied_share"], after["diversity"], after["caption_rise"])
    assert after["held_out_loss"] < 0.6 * before["held_out_loss"]


def test_a_run_on_two_clips_copies_them(tmp_path, embedder):
    scores = score_toy("overfitted", train_toy("overfitted", SEED, tmp_path), embedder)
    assert "copied" in faults_of(scores) and not faults_of(scores) & {"forgot", "collapsed"}
    for sample in scores.models[-1].samples:
        if sample.kind == "training":
            assert Path(sample.nearest.name).with_suffix(".txt").read_text() == sample.prompt


def test_a_run_on_other_footage_forgets(tmp_path, embedder):
    scores = score_toy("forgetful", train_toy("forgetful", SEED, tmp_path), embedder)
    assert "forgot" in faults_of(scores) and not faults_of(scores) & {"learned", "copied", "collapsed"}


def test_a_diverged_run_is_found_collapsed_in_training_and_afterwards(tmp_path, embedder, capsys):
    settings = ("validation.enabled=true", "validation.clips=0")
    run = train_toy("collapsed", SEED, tmp_path, *settings)
    assert "the run may have collapsed" in capsys.readouterr().out and collapse_of(run)
    assert [line["samples/collapsed"] for line in run.metrics if "loss" not in line] == [0, 1]
    assert faults_of(score_toy("collapsed", run, embedder)) >= {"collapsed", "learned", "listens"}


def test_swapped_captions_are_named(tmp_path, embedder):
    run = train_toy("swapped", SEED, tmp_path)
    named = {Path(clip.name).stem for clip in score_toy("swapped", run, embedder).wrong_captions()}
    assert named == swapped_clips(run) and len(named) == SWAPPED_CAPTIONS
