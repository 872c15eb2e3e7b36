"""`train.epochs`, and the epoch in the metrics."""

from collections import Counter

import pytest

import vidtune
from harness import clips_seen, largest_difference, steps_of, trained_weights, write_clip
from vidtune.config.stored import override_stored
from vidtune.errors import UserError
from vidtune.jobs import plan
from vidtune.runs.claim import is_finished, start_run
from vidtune.training.epochs import resolve_epochs


def folder_of_clips(folder, count):
    for number in range(count):
        write_clip(folder / f"{number}.mp4", f"clip {number}", seed=number)
    return folder


def test_epochs_replace_the_steps_of_a_preset_and_an_override_of_steps_replaces_them():
    config = vidtune.compose("model=toy", "train.epochs=1.1", "train.epoch_size=1000", "train.batch_size=10")
    assert (config.train.steps, config.optim.warmup_steps) == (110, 11)
    assert override_stored(config, ["train.epochs=2"]).train.steps == 200
    by_steps = override_stored(config, ["train.steps=7"]).train
    assert (by_steps.steps, by_steps.epochs, by_steps.epoch_size) == (7, None, None)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.epochs=2", "train.steps=5"], "Keep one"),
        (["train.epoch_size=5"], "only with train.epochs"),
        (["train.epochs=1e6", "train.epoch_size=100000"], "over the limit"),
    ],
)
def test_a_length_that_makes_no_sense_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        vidtune.compose(*overrides)


def by_epochs(jobs, *overrides):
    usual = jobs.overrides("wan_t2v", "validation.enabled=false", "run.export=false", *overrides)
    return vidtune.compose(*(text for text in usual if text != "train.steps=2"))


@pytest.mark.slow
def test_a_run_takes_its_epochs_keeps_their_size_and_goes_on_with_more(jobs, tmp_path, capsys):
    clips = folder_of_clips(tmp_path / "five", 5)
    (clips / "broken.mp4").write_bytes(b"not a video")
    settings = (f"data.path={clips}", "data.max_skipped=0.5", f"run.dir={tmp_path / 'run'}")
    run = jobs.witnessed(by_epochs(jobs, *settings, "train.epochs=2"))
    assert (run.config.train.steps, run.config.train.epoch_size, run.config.optim.warmup_steps) == (5, 5, 0)
    assert steps_of(run, "epoch") == [(1,), (1,), (1,), (2,), (2,)]
    assert Counter(name for _, _, name, _ in clips_seen(run)) == {f"{number}.mp4": 2 for number in range(5)}
    assert "epoch 2/2" in capsys.readouterr().out

    same = by_epochs(jobs, *settings, "train.epochs=2")
    with start_run(same):
        assert is_finished(run, same)
    with pytest.raises(UserError, match=r"train.epochs=1 makes 3 steps, but .* is at step 5"):
        jobs.witnessed(by_epochs(jobs, *settings, "train.epochs=1"))

    jobs.witnessed(by_epochs(jobs, *settings, "train.epochs=3"))
    by_steps = jobs.witnessed(by_epochs(jobs, *settings[:2], "train.steps=8"))
    assert largest_difference(trained_weights(run), trained_weights(by_steps)) == 0
    assert steps_of(run, "step", "epoch") == steps_of(by_steps, "step", "epoch")

    # A run that was begun by steps has no stored size, so its job counts one.
    with pytest.raises(UserError, match="is at step 8"):
        jobs.witnessed(by_epochs(jobs, *settings[:2], f"run.dir={by_steps.dir}", "train.epochs=1"))
    assert by_steps.config.train.steps == 8


@pytest.mark.exhaustive
def test_the_epochs_of_a_mix_are_those_of_its_first_dataset(jobs, tmp_path):
    first, second = folder_of_clips(tmp_path / "first", 3), folder_of_clips(tmp_path / "second", 5)
    mix = f"data.mix=[{{path:{first},weight:1}},{{path:{second},weight:3}}]"
    config = by_epochs(jobs, "data.path=null", mix, "train.epochs=2")
    names = [item["name"] for item in plan.run(config)["items"]]
    assert (config.train.epoch_size, config.train.steps) == (12, 12)
    assert "cache, for 24 clips" in names


def test_a_stream_needs_to_be_told_its_size(jobs, tmp_path):
    (tmp_path / "0.tar").write_bytes(bytes(10240))
    stream = ("data=webdataset", f"data.path={tmp_path / '0.tar'}", "train.epochs=2")
    with pytest.raises(UserError, match=r"Give it as train.epoch_size"):
        resolve_epochs(by_epochs(jobs, *stream))
    assert by_epochs(jobs, *stream, "train.epoch_size=7").train.steps == 7
