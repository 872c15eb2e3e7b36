"""Seeds, caveats, tables, figures and strips, on run folders whose right answers are known."""

import csv
import io
import json
import re
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
import pytest
from matplotlib.figure import Figure

import vidtune
from harness import ROOT, forked_command, write_clip
from vidtune.data import video
from vidtune.launch.stored_run import choose_checkpoint
from vidtune.reporting.gallery import build_gallery
from vidtune.reporting.page import report_html
from vidtune.reporting.ranking import print_ranking, rank_runs
from vidtune.reporting.reading import read_runs
from vidtune.reporting.tables import latex_text
from vidtune.runs import records
from vidtune.runs.collapse import Collapse
from vidtune.runs.records import SweepJob
from vidtune.runs.scores import ModelScores, ScoredSample, Scores
from vidtune.utils.generated import write_generated
from written_runs import CLIPS, write_run

RAISED_BY = (0.0, 0.1, 0.3)


def drifting(seed=0):
    """Nine frames of a pattern that moves to the right, whose red channel tells each frame's number."""
    waves = 128 + 100 * np.sin((np.arange(48) - np.arange(9)[:, None] + 9 * seed) / 6)
    frames = np.broadcast_to(waves[:, None, :, None], (9, 32, 48, 3)).astype(np.uint8)
    frames[..., 0] = 40 + 20 * np.arange(9)[:, None, None]
    return frames


def add_samples(run, last, prompt="a kite", real=None):
    listed = [records.SampleVideo("00.mp4", prompt, None, 0, 8)]
    for step, frames in ((0, drifting()), (20, last)):
        (folder := records.sample_folder(run, step)).mkdir(parents=True)
        video.write(folder / "00.mp4", frames, 8)
        records.SampleIndex(folder, step, listed).write()
    if real is not None:
        video.write(records.list_companions(run, records.REAL_CLIPS, listed) / "00.mp4", real, 8)
    return run


def add_metrics(run, each_step=lambda step: {}, validations=()):
    lines = [line | each_step(line["step"]) for line in vidtune.Run(run).metrics]
    (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in [*lines, *validations]))


def said(capsys):
    return " ".join("".join(capsys.readouterr()).split())


@pytest.fixture(scope="module")
def seeds(tmp_path_factory):
    """Two settings with three seeds each, which log a term of their loss, their epoch and a metric of their own."""
    folder = tmp_path_factory.mktemp("seeds")
    for lr in (1, 2):
        for seed, raised in enumerate(RAISED_BY):
            run = write_run(folder / f"{lr}-{seed}", [loss + lr * raised for loss in CLIPS], lr=lr, seed=seed)
            add_metrics(
                run,
                lambda step, seed=seed: {"loss/edges": step + seed, "epoch": 1 + (step - 1) // 8},
                [{"step": 0, "samples/sharp_%": 0}, {"step": 20, "samples/sharp_%": 10 * lr + seed}],
            )
    return folder


@pytest.fixture(scope="module")
def black_winner(tmp_path_factory):
    folder = tmp_path_factory.mktemp("black")
    add_samples(write_run(folder / "a", lr=1), np.zeros_like(drifting()), real=drifting(2))
    add_samples(write_run(folder / "b", [loss + 0.1 for loss in CLIPS], lr=2), drifting(1), real=drifting(2))
    return folder


def test_the_table_has_the_mean_and_the_spread_over_seeds(seeds):
    report = vidtune.Report(seeds)
    row = report.table().loc["optim.lr=2"]
    assert (row["rank"], row.seeds, row.clips, row.collapsed, row["optim.lr"]) == (2, 3, 4, "not checked", 2)
    assert (row.val_loss, row.val_loss_std) == pytest.approx((fmean(CLIPS) + 0.8 / 3, 2 * stdev(RAISED_BY)))
    assert (row["samples/sharp_%"], row["samples/sharp_%_std"], row.gap, row.base_val_loss) == pytest.approx(
        (21, 1, 0.4 / 3, 1.5)
    )

    rows = [[cell.strip() for cell in line.split("&")] for line in re.findall(r"(.*) \\\\\n", report.latex())]
    assert rows == [
        ["Setting", "Seeds", r"Held-out loss $\downarrow$", "Minus the best", r"samples/sharp\_\%"],
        ["Base model", "--", "$1.5000$", "--", "--"],
        ["optim.lr=1", "3", r"$0.8833 \pm 0.1528$", "--", r"$11.00 \pm 1.00$"],
        ["optim.lr=2", "3", r"$1.0167 \pm 0.3055$", r"$+0.13 \pm 0.38$", r"$21.00 \pm 1.00$"],
    ]


def test_a_curve_is_the_mean_with_a_band_of_one_standard_deviation(seeds):
    report = vidtune.Report(seeds)
    (axes,) = report.plot().axes
    assert axes.lines[0].get_xydata() == pytest.approx(np.array([[0, 1.5], [20, fmean(CLIPS) + 0.4 / 3]]))
    edge = [y for x, y in axes.collections[0].get_paths()[0].vertices if x == 20]
    assert max(edge) - min(edge) == pytest.approx(2 * stdev(RAISED_BY))

    mine = Figure().subplots()
    assert report.plot("loss/edges", x="epoch", ax=mine) is mine.figure
    # Twenty steps are smoothed in pairs, and the seeds add 1 on average.
    assert mine.lines[0].get_xydata()[-1] == pytest.approx([2.5, 20.5]) and mine.get_xlabel() == "Epoch"
    with pytest.raises(vidtune.UserError, match=r"metric 'edges'.*loss/edges, epoch, samples/sharp_%"):
        report.plot("edges")

    page = report_html([seeds])
    assert page.count('<g data-runs="0 1 2"') == page.count("<polygon") / 2 == page.count("<figure>") == 7
    assert "mean ± 1 standard deviation" in page and "loss/edges" in page and "0.8833 ± 0.1528" in page


@pytest.mark.parametrize(
    ("pattern", "label"),
    [("huber/seed-{}", "huber"), ("rank1-{}", "rank1"), ("lora_s{}_v1", "lora_v1"), ("seed{}/1", "1"), ("{}", "all")],
)
def test_seeds_are_labeled_by_what_their_folders_share(pattern, label, tmp_path):
    for seed in (1, 11):
        (write_run(tmp_path / pattern.format(seed), seed=seed) / "job.json").unlink()
    (other := tmp_path / "other").mkdir()
    SweepJob([], "launch").write(other)
    assert [row.name for row in rank_runs(read_runs([tmp_path])).tables[0]] == [f"{label} (2 seeds)"]


def test_a_black_winner_is_never_named_without_saying_so(black_winner, capsys):
    warning = "optim.lr=1 has the lowest held-out loss, but its samples are black."
    report = vidtune.Report(black_winner)
    assert report.caveats[0] == f"{warning} The best that is not known to have collapsed is optim.lr=2."
    assert report.table().collapsed.tolist() == ["black", "no"]
    assert vidtune.load_runs(black_winner).collapsed.tolist() == ["black", "no"]
    assert warning in (page := report_html([black_winner])) and "</b> has the lowest" not in page
    latex = report.latex()
    assert r"optim.lr=1$^\dagger$" in latex and "collapsed: optim.lr=1, black" in latex and "boldmath" not in latex
    assert report.plot().legends[0].get_texts()[0].get_text() == "optim.lr=1 (collapsed: black)"
    print_ranking(rank_runs(read_runs([black_winner])))
    assert warning in (text := said(capsys)) and "not checked" not in text


@pytest.mark.exhaustive
def test_a_real_sweep_that_learns_to_draw_black_videos_says_so(tmp_path):
    (clips := tmp_path / "clips").mkdir()
    video.write(clips / "black.mp4", np.zeros((9, 64, 64, 3), np.uint8), 8)
    (clips / "black.txt").write_text("a red square moves right")
    for number in range(2):
        write_clip(tmp_path / "held-out" / f"{number}.mp4", "a red square moves right", size=(64, 64), seed=number)
    data = ["data=folder", f"data.path={clips}", f"data.holdout_path={tmp_path / 'held-out'}"]
    brief = ["train.steps=40", "train.batch_size=1", "validation.samples=2", "validation.levels=2", "run.export=false"]
    brief += ["run.rehearse=false", "memory.plan=false"]
    done = forked_command("-m", "optim.lr=1e-3,2e-3", *data, *brief, "--json", cwd=tmp_path)
    answer = json.loads(done.stdout)
    assert "has the lowest held-out loss, but its samples are black" in answer["caveats"][0]
    assert answer["caveats"][0] in " ".join(done.stderr.split())
    assert answer["caveats"][0] in report_html([Path(answer["dir"])])


def test_a_ranking_says_what_it_lacks(tmp_path):
    write_run(tmp_path / "few" / "0", CLIPS[:1])
    write_run(tmp_path / "few" / "1", [None], seed=1)
    unchecked, few, lost = vidtune.Report(tmp_path / "few").caveats
    assert unchecked.startswith("Collapse was not checked, for lack of samples")
    assert "rests on 1 clip, which is too few" in few and "leave out 1 run" in lost

    add_samples(write_run(tmp_path / "enough" / "a", CLIPS * 2, lr=1), drifting(1))
    assert vidtune.Report(tmp_path / "enough").caveats == []
    write_run(tmp_path / "enough" / "b", CLIPS * 2, lr=2)
    (unchecked,) = vidtune.Report(tmp_path / "enough").caveats
    assert unchecked.startswith("Collapse was not checked for optim.lr=2,")
    write_run(tmp_path / "enough" / "c", CLIPS * 2, lr=2, seed=1)
    assert "differ in their seeds" in vidtune.Report(tmp_path / "enough").caveats[-1]


def test_the_scores_of_evaluate_are_averaged_and_count_as_a_check_for_collapse(tmp_path):
    for seed, drift in enumerate((0.1, 0.3)):
        sample = ScoredSample("00.mp4", "unrelated", "a kite", None, 0, drift=drift)
        trained = ModelScores(20, "raw", "", samples=[sample], collapse=Collapse({"black": seed}, None))
        scores = Scores("key", "embedder", None, [], {}, [ModelScores(0, "base", ""), trained])
        scores.write(write_run(tmp_path / str(seed), seed=seed) / "scores.json")
    report = vidtune.Report(tmp_path)
    row = report.table().iloc[0]
    assert (row["scores/drift"], row.collapsed) == (pytest.approx(0.2), "black in 1 of 2 seeds")
    assert r"$0.2000 \pm 0.1414$" in report.latex("scores/drift") and "drift" not in report.latex()
    assert vidtune.Report(tmp_path / "0").table().collapsed.tolist() == ["no"]


def test_a_winner_that_is_worse_than_the_base_model_is_said_to_be(tmp_path):
    for lr in (1, 2):
        write_run(tmp_path / str(lr), [2 * loss + lr**12 for loss in CLIPS], lr=lr)
    report = vidtune.Report(tmp_path)
    assert "$1.500$" in report.latex() and "boldmath" not in report.latex()
    caveat = report.caveats[1]
    assert caveat.startswith("Even the best, optim.lr=1, ended with a higher held-out loss than the base model had (+1")


def test_a_lower_training_loss_of_another_kind_wins_nothing(tmp_path):
    write_run(tmp_path / "a", lr=1)
    other = write_run(tmp_path / "b", [loss + 0.1 for loss in CLIPS], lr=2)
    add_metrics(other, lambda step: {"loss": 1e-3})
    assert "lower is not better" not in report_html([tmp_path])
    config = other / "config.yaml"
    config.write_text(re.sub(r"weighting: .*", "weighting: another", config.read_text()))
    assert "lower is not better" in report_html([tmp_path])
    assert vidtune.Report(tmp_path).table().index.tolist() == ["optim.lr=1", "optim.lr=2"]
    assert r"{\boldmath$0.7500$}" in vidtune.Report(tmp_path).latex()


def test_the_real_clip_is_shown_once_beside_the_samples(black_winner):
    (grid,), _ = build_gallery(read_runs([black_winner]))
    assert [row.real for row in grid.rows] == [black_winner / "a" / "samples" / "real" / "00.mp4", None]
    assert report_html([black_winner]).count("<video") == 5


def test_a_strip_has_evenly_spaced_frames_of_each_video(black_winner):
    report = vidtune.Report(black_winner)
    figure = report.strip(frames=3)
    texts = [" ".join(text.get_text().split()) for text in figure.texts]
    rows = ["Real clip", "Base model", "optim.lr=1 (collapsed: black)", "optim.lr=2"]
    assert texts == ["0.00 s", "0.50 s", "1.00 s", *rows, "a kite · seed 0"]
    frames = np.array([axes.images[0].get_array() for axes in figure.axes]).reshape(4, 3, 32, 48, 3)
    for shown, source in zip(frames, (drifting(2), drifting(), 0 * drifting(), drifting(1)), strict=True):
        assert np.abs(shown - source[::4].astype(int)).mean() < 5
    with pytest.raises(vidtune.UserError, match="no sample 1"):
        report.strip(1)


def test_latex_prints_text_as_it_is():
    assert latex_text(r"[*] a_b 5% \input{x} $^~ <---> #&" + "\n") == (
        r"{[}{*}] a\_b 5\% \textbackslash{}input\{x\} \$\textasciicircum{}\textasciitilde{} "
        r"\textless{}-{}-{}-\textgreater{} \#\&\textbackslash{}n"
    )


@pytest.mark.exhaustive
def test_the_files_keep_text_as_text_and_are_the_same_each_time(tmp_path, capsys):
    names = ['=HYPERLINK("a,b")', r"@loss=$\nonsense{$ 猫", "_@\r-1"]
    for number, name in enumerate(names):
        run = write_run(tmp_path / "runs" / str(number), [loss + number for loss in CLIPS], lr=number + 1)
        SweepJob([name], "launch").write(add_samples(run, drifting(1), prompt=names[1]))
        add_metrics(run, validations=[{"step": 20, "-../$\\x$": -1.5}])
    (records.sample_folder(run, 20) / "00.mp4").rename(tmp_path / "moved.mp4")
    page, folder = vidtune.Report(tmp_path / "runs").write()
    assert (page, folder) == (tmp_path / "runs" / "report.html", tmp_path / "runs" / "report-paper")
    files = {path.name: path.read_bytes() for path in folder.glob("[!.]*")}
    figures = ("val_loss", "val_loss_by_level", "loss", "lr", "seconds", "x", "strip-00")
    assert files.keys() == {"table.csv", "table.tex", *(f"{name}.{end}" for name in figures for end in ("pdf", "svg"))}
    assert b"/FontFile2" in files["val_loss.pdf"] and b"/Type3" not in files["val_loss.pdf"] + files["strip-00.pdf"]
    rows = list(csv.DictReader(io.StringIO(files["table.csv"].decode())))
    assert [row["run"] for row in rows] == [f"'{names[0]}", f"'{names[1]}", r"_@\r-1"]
    assert rows[0]["'-../$\\x$"] == "-1.5" and "drawn as boxes" in said(capsys)

    vidtune.Report(tmp_path / "runs").write(tmp_path / "again.html")
    assert files == {path.name: path.read_bytes() for path in (tmp_path / "again-paper").glob("[!.]*")}


def test_only_unedited_files_are_replaced_or_deleted(tmp_path, capsys):
    (tmp_path / "mine").write_text("mine")
    write_generated(tmp_path, dict.fromkeys(("edited", "plain", "stale", "stale-edited"), b"old"), "--out")
    for name in ("edited", "stale-edited"):
        (tmp_path / name).write_text("mine")
    for _ in range(2):
        write_generated(tmp_path, dict.fromkeys(("edited", "plain", "mine"), b"new"), "--out")
        found = {path.name: path.read_text() for path in tmp_path.glob("[!.]*")}
        assert found == {"edited": "mine", "stale-edited": "mine", "mine": "mine", "plain": "new"}
        assert said(capsys).count("is kept") == 2


def test_a_record_of_another_format_lets_no_file_be_replaced(tmp_path):
    write_generated(tmp_path, {"table": b"old"}, "--out")
    record = tmp_path / ".vidtune-files.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 2}))
    write_generated(tmp_path, {"table": b"new"}, "--out")
    assert (tmp_path / "table").read_bytes() == b"old"


@pytest.mark.parametrize("evidence", ["videos", "scores"])
def test_best_warns_of_a_collapse_that_training_did_not_record(evidence, tmp_path, capsys):
    run = vidtune.Run(write_run(tmp_path))
    run.config_file.write_bytes((ROOT / "tests/stored_run/run/config.yaml").read_bytes())
    add_metrics(tmp_path, validations=[{"step": 10, "val_loss": 0.1}, {"step": 20, "val_loss": 0.2}])
    for step in (10, 20):
        (run.checkpoint_dir / f"step-{step:08d}").mkdir(parents=True)
    if evidence == "videos":
        add_samples(tmp_path, drifting() * 0)
        records.sample_folder(tmp_path, 20).rename(folder := records.sample_folder(tmp_path, 10))
        records.SampleIndex(folder, 10, records.sample_records(tmp_path)[0].videos).write()
    else:
        black = ModelScores(10, "raw", "", collapse=Collapse({"black": 1}, None))
        models = [ModelScores(0, "base", ""), black, ModelScores(20, "raw", "")]
        Scores("key", "embedder", None, [], {}, models).write(tmp_path / "scores.json")
    choose_checkpoint("sample", tmp_path, True, [], [], [])
    assert "step 10 has the lowest held-out loss, but its samples are black" in said(capsys)
