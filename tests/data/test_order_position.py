"""A job finds its place in the data, and what to cache, without going through the run's steps."""

import itertools
import json
import shutil

import pytest

from harness import dataloader, write_clip
from layouts import dataset
from vidtune.data.items import Prober
from vidtune.data.order import Choices


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """Eleven clips of two lengths, which are therefore regrouped, and a file that is skipped."""
    folder = tmp_path_factory.mktemp("uneven")
    for number in range(11):
        write_clip(folder / f"{number}.mp4", f"clip {number}", frames=(5, 12)[number % 2], seed=number)
    (folder / "page.mp4").write_text("<html>")
    return folder


@pytest.fixture(params=["one dataset", "mix"])
def settings(request, jobs, uneven):
    mix = ("data.path=null", f"data.mix=[{{path:{uneven},weight:3}},{{path:{jobs.clips}}}]")
    return (*(mix if request.param == "mix" else [f"data.path={uneven}"]), "data.holdout=0.2", "train.batch_size=3")


def count_calls(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(None) or method(*arguments))
    return calls


def cached(folder):
    return {path.name for path in folder.rglob("*.safetensors")}


@pytest.mark.slow
def test_the_order_goes_on_from_any_step_as_if_replayed(jobs, settings):
    counting, stored = dataset(jobs, *settings).order, dataset(jobs, *settings).order
    unbroken = list(counting.steps_with_positions(60, after=0))
    for step in range(1, 60):
        assert list(counting.steps_with_positions(60, after=step)) == unbroken[step:]
        stored.resumed_at = unbroken[step - 1][1]
        assert list(stored.steps_with_positions(60, after=step)) == unbroken[step:]


@pytest.mark.slow
def test_a_late_resume_replays_no_more_than_eight_steps(jobs, settings, monkeypatch):
    def loader():
        return dataloader(dataset(jobs, *settings, "train.steps=3000", "data.cache=false"))

    first, resumed = loader(), loader()
    # A position without `epochs` is what earlier versions stored.
    first.load_state_dict({"version": 1, "step": 2997, "order": None, "lanes": {}})
    steps = iter(first)
    next(steps)
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
    expected = [[batch.specs for batch in step] for step in steps]
    picks = count_calls(monkeypatch, Choices, "dataset")
    assert [[batch.specs for batch in step] for step in resumed] == expected and len(expected) == 2
    assert len(picks) <= 8 * 3 and resumed.state_dict() == first.state_dict()


@pytest.mark.slow
def test_a_resume_does_not_probe_the_clips_that_are_behind_it(jobs, tmp_path, monkeypatch):
    (tmp_path / "many").mkdir()
    for number in range(400):
        shutil.copy(jobs.clips / "0.mp4", tmp_path / "many" / f"{number}.mp4")
    settings = (f"data.path={tmp_path / 'many'}", "data.holdout=0", "data.trigger=ohwx")
    *_, (_, position), (expected, _) = dataset(jobs, *settings).order.steps_with_positions(151, after=0)
    order = dataset(jobs, *settings).order
    order.resumed_at = position
    probes = count_calls(monkeypatch, Prober, "_as_video")
    assert list(order.steps(151, after=150)) == [expected] and len(probes) == 64


@pytest.mark.slow
@pytest.mark.parametrize("after", [0, 50_000_001])
def test_a_long_run_is_cached_without_going_through_its_steps(jobs, settings, after, monkeypatch):
    data = dataset(jobs, *settings, "train.steps=99999999", "data.variants=2")
    picks = count_calls(monkeypatch, Choices, "dataset")
    data.needs_encoding(after)
    data.precompute(after)
    assert picks == [] and not data.needs_encoding(after)


@pytest.mark.parametrize("miniature", ["wan_t2v", pytest.param("easyanimate_inpaint", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_long_run_caches_exactly_what_its_steps_draw(jobs, tmp_path, miniature):
    rows = [{"video": str(jobs.clips / f"{number}.mp4"), "caption": list("abcd"[:number])} for number in range(5)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows[1:])))
    settings = ("data=manifest", f"data.path={tmp_path / 'rows.jsonl'}", "data.variants=3", "train.steps=200")
    listed = dataset(jobs, *settings, f"data.cache_dir={tmp_path / 'listed'}", miniature=miniature)
    drawn = dataset(jobs, *settings, f"data.cache_dir={tmp_path / 'drawn'}", miniature=miniature)
    listed.precompute()
    drawn.store.fill(itertools.chain.from_iterable(drawn.order.steps(200)))
    assert cached(tmp_path / "listed") == cached(tmp_path / "drawn") != set()
