"""The verdicts that follow from stored measurements, and how they are shown."""

import json

import pytest

from vidtune.errors import UserError
from vidtune.reporting.reading import RunSummary
from vidtune.reporting.scores import print_scores, scored_runs
from vidtune.runs.scores import ClipRise, Match, ModelScores, Nearness, ScoredSample, Scores


def model(step, loss=1.0, nearest=(0.5, 0.5), drift=0.1, rises=(1.0,) * 5):
    samples = [
        ScoredSample(
            f"{step}/training-00.mp4", "training", "a", None, 0, Match("a.mp4", "clip.mp4", Nearness(*nearest))
        ),
        ScoredSample(f"{step}/unrelated-00.mp4", "unrelated", "b", None, 1, drift=drift if step else None),
    ]
    clips = [ClipRise(f"{number}.mp4", "a\ncaption", True, rise, None) for number, rise in enumerate(rises)]
    return ModelScores(step, "raw", "", {"clip": loss}, clips, samples)


def scores_of(*models):
    return Scores("key", "an image model", Nearness(0.8, 0.7), [], {}, list(models))


@pytest.mark.parametrize(
    ("changed", "faults"),
    [
        ({}, []),
        ({"loss": 1.1}, ["learned"]),
        ({"loss": None}, ["learned"]),
        ({"drift": 0.7}, ["forgot"]),
        ({"nearest": (0.85, 0.9)}, []),
        ({"nearest": (0.97, 0.3)}, ["copied"]),
        ({"nearest": (0.6, 0.99)}, ["copied"]),
        ({"rises": (0.01,) * 5}, ["listens"]),
    ],
)
def test_each_figure_has_its_own_fault(changed, faults):
    scores = scores_of(model(0), model(5, **{"loss": 0.5} | changed))
    assert list(scores.faults(scores.models[1])) == faults and not scores.faults(scores.base)


def test_a_sample_is_no_copy_if_its_first_frame_brings_the_base_model_as_near():
    scores = scores_of(model(0, nearest=(0.97, 0.99)), model(5, loss=0.5, nearest=(0.97, 0.99)))
    assert not scores.faults(scores.models[1])


def test_wrong_captions_are_named_only_by_a_base_model_that_listens(capsys):
    scores = scores_of(model(0, rises=(1, 0.05, 0.3, 1, -0.2, 1, 1)), model(5, drift=0.7))
    assert [clip.name for clip in scores.wrong_captions()] == ["4.mp4", "1.mp4"]
    print_scores(scores)
    printed = capsys.readouterr().out
    assert '  4.mp4: "a\\ncaption"' in printed and "0.70 !" in printed
    assert scores_of(model(0, rises=(0.01, -0.01, 0.02, -0.02))).wrong_captions() is None


def test_the_file_reads_back_and_a_newer_or_garbled_one_is_refused(tmp_path):
    path = tmp_path / "scores.json"
    scores = scores_of(model(0), model(5, loss=None))
    scores.write(path)
    assert Scores.read(path) == scores
    stored = json.loads(path.read_text())
    for changed, message in (
        ({"format_version": 99}, "Upgrade vidtune"),
        ({"expected": {"similarity": "high", "correlation": 1}}, "Move it away"),
        ({"models": []}, "Move it away"),
    ):
        path.write_text(json.dumps(stored | changed))
        with pytest.raises(UserError, match=message):
            Scores.read(path)


def test_the_report_embeds_only_files_of_the_run_and_the_newest_that_fit(tmp_path):
    run = tmp_path / "run"
    scores = scores_of(model(0), model(5), model(9))
    scores.write(run / "scores.json")
    for step in (5, 9):
        (run / str(step)).mkdir()
        (run / str(step) / "training-00.mp4").write_bytes(bytes(10))
    (tmp_path / "elsewhere.mp4").touch()
    (run / "clip.mp4").symlink_to(tmp_path / "elsewhere.mp4")
    [scored] = scored_runs([RunSummary(run)], budget=15)
    assert list(scored.comparisons) == [9]
    assert (scored.comparisons[9][0].video, scored.comparisons[9][0].nearest) == (run / "9" / "training-00.mp4", None)
