"""Ranking, intervals and the page, on run folders whose right answers are known."""

import html.parser
import io
import json
import math
import os
import re
import shutil
import subprocess
from statistics import fmean, stdev

import numpy as np
import pytest
from rich.console import Console

import vidtune
from harness import command
from vidtune.reporting import charts, preview
from vidtune.reporting.curves import Curves
from vidtune.reporting.gallery import build_gallery
from vidtune.reporting.page import report_html, write_report
from vidtune.reporting.ranking import paired_difference, rank_runs, t_quantile
from vidtune.reporting.reading import RunSummary, read_runs
from vidtune.reporting.seeds import Mean, SeedGroup
from vidtune.runs import records
from vidtune.runs.records import SweepJob
from written_runs import CLIPS, HOSTILE, write_run


def test_a_swept_option_names_its_job_without_hydra_s_prefix(tmp_path):
    for value in (1, 2):
        SweepJob([f"++optim.options.d_coef={value}"], "launch").write(write_run(tmp_path / str(value)))
    assert sorted(run.name for run in read_runs([tmp_path])) == ["optim.options.d_coef=1", "optim.options.d_coef=2"]


def test_folders_of_one_name_give_the_page_the_name_of_the_folder_above(tmp_path):
    folders = [write_run(tmp_path / "study" / method / "seed-0") for method in ("old", "new")]
    assert "<h1>study</h1>" in report_html(folders)


def test_a_report_replaces_only_a_report(tmp_path):
    run, page = write_run(tmp_path / "run"), tmp_path / "page.html"
    page.write_text("<p>My notes on a vidtune report</p>")
    with pytest.raises(vidtune.UserError, match=r"page\.html is not a report that vidtune wrote, and is kept.*--out"):
        write_report([run], page)
    assert page.read_text() == "<p>My notes on a vidtune report</p>"
    with pytest.raises(vidtune.UserError, match=r"cannot be written: Not a directory.*--out"):
        write_report([run], page / "sub.html")

    page.write_text("")
    write_report([run], page)
    (link := tmp_path / "link.html").symlink_to(page)
    write_report([write_run(tmp_path / "second")], link)
    assert link.is_symlink() and "<h1>second</h1>" in page.read_text()


def shifted(*by):
    return [loss + amount for loss, amount in zip(CLIPS, by, strict=True)]


@pytest.mark.parametrize(
    ("freedom", "table"), [(1, 12.706), (2, 4.303), (3, 3.182), (10, 2.228), (31, 2.040), (999, 1.962)]
)
def test_the_t_quantile_matches_the_tables(freedom, table):
    assert t_quantile(freedom) == pytest.approx(table, abs=1e-3)


def test_the_interval_covers_the_truth_as_often_as_it_says():
    random, covered = np.random.default_rng(0), 0
    for _ in range(1000):
        clips = dict(zip("abcde", random.uniform(0, 10, 5).tolist(), strict=True))
        low, high = paired_difference(
            {0: {k: v + random.normal(0.3, 0.1) for k, v in clips.items()}}, {0: clips}
        ).interval
        covered += low < 0.3 < high
    assert 930 <= covered <= 970


def test_pairing_sees_a_gap_far_smaller_than_the_spread_of_clips(tmp_path):
    gaps = (0.010, 0.012, 0.009, 0.013)
    write_run(tmp_path / "a", shifted(*gaps), lr=1)
    write_run(tmp_path / "b", lr=2)
    write_run(tmp_path / "c", shifted(0.3, -0.2, 0.1, -0.1), lr=3)
    (table,) = rank_runs(read_runs([tmp_path])).tables
    assert [entry.name for entry in table] == ["optim.lr=2", "optim.lr=1", "optim.lr=3"]
    steady, erratic = table[1].against_best, table[2].against_best
    assert (steady.mean, steady.margin) == pytest.approx((fmean(gaps), 3.182 * stdev(gaps) / 2), rel=1e-3)
    assert (steady.clear, erratic.clear, steady.over) == (True, False, "4 clips")
    assert table[0].against_start.mean == pytest.approx(-fmean(CLIPS))


def test_seeds_of_one_setting_share_a_row_and_an_interval(tmp_path):
    gaps = (0.05, -0.01, 0.02)
    for seed, gap in enumerate(gaps):
        write_run(tmp_path / f"a{seed}", shifted(*[seed / 10] * 4), lr=1, seed=seed)
        write_run(tmp_path / f"b{seed}", shifted(*[seed / 10 + gap] * 4), lr=2, seed=seed)
    ((best, other),) = rank_runs(read_runs([tmp_path])).tables
    assert (best.name, other.against_best.over, other.against_best.clear) == ("optim.lr=1 (3 seeds)", "3 seeds", False)
    assert other.against_best.margin == pytest.approx(4.303 * stdev(gaps) / math.sqrt(3), rel=1e-3)


def test_losses_that_measure_different_things_are_never_ranked_together(tmp_path):
    write_run(tmp_path / "a", lr=1)
    write_run(tmp_path / "b", lr=2, size=(32, 32))
    write_run(tmp_path / "c", CLIPS[:3], lr=3)
    assert [len(table) for table in rank_runs(read_runs([tmp_path])).tables] == [1, 1, 1]
    assert "ranked apart" in report_html([tmp_path])


def test_a_run_that_went_on_without_validation_is_not_ranked(tmp_path):
    (write_run(tmp_path) / "result.json").write_text('{"format_version": 1, "status": "completed", "step": 40}')
    ranked = rank_runs(read_runs([tmp_path]))
    assert not ranked.tables and "from step 20" in ranked.unranked[0][1]


@pytest.fixture
def mixed(tmp_path):
    sweep = tmp_path / "sweep <b>"
    write_run(sweep / "best", lr=1, prompt=HOSTILE)
    write_run(sweep / "worse", shifted(0.1, 0.11, 0.1, 0.12), lr=2, prompt=HOSTILE)
    write_run(sweep / "stopped", shifted(-0.1, -0.1, -0.1, -0.1), lr=3, status="interrupted")
    write_run(sweep / "diverged", [None, 0.0, 0.0, 0.0], lr=4)
    (write_run(sweep / "damaged", lr=5) / "metrics.jsonl").write_text("{cut\n")
    SweepJob([f"select.patterns={HOSTILE}"], "launch", error=HOSTILE).write(sweep / "refused")
    return sweep


def test_load_runs_ranks_only_what_finished(mixed):
    table = vidtune.load_runs(mixed).set_index("dir").rename(index=os.path.basename)
    assert table["rank"].dropna().to_dict() == {"best": 1, "worse": 2}
    assert table.status[["stopped", "damaged", "refused"]].tolist() == ["interrupted", "unreadable", "failed"]
    worse = table.loc["worse"]
    assert 0 < worse.gap_low < worse.gap == pytest.approx(0.1075) and worse.gap < worse.gap_high
    assert (worse["optim.lr"], worse.trainable_parameters, worse.train_seconds) == (2, 1234, 10)
    assert "run.dir" not in table and "train.steps" not in table


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text.append(data)


def test_the_page_is_whole_and_keeps_text_as_text(mixed):
    page = Page(report_html([mixed]))
    names = [tag for tag, _ in page.tags]
    assert (names.count("script"), names.count("img"), names.count("video")) == (1, 0, 4)
    assert all(found[key].startswith("data:") for _, found in page.tags for key in ("src", "href") if key in found)
    # As a prompt, as a setting, as a job's name and in its error.
    assert sum(HOSTILE in text for text in page.text) >= 4
    assert {"sweep <b>", "1,234", "0.75", "4 clips", "optim.lr"} <= set(page.text)


def test_a_full_page_keeps_the_first_and_last_videos(tmp_path):
    run = write_run(tmp_path / "run", prompt="a ball", steps=range(0, 50, 10))
    largest = max(path.stat().st_size for path in run.glob("samples/*/00.mp4"))
    (grid,), left_out = build_gallery(read_runs([run]), budget=3 * largest)
    assert (grid.steps, left_out) == ([0, 20, 40], 2)


def test_a_linked_file_is_not_embedded(tmp_path):
    run = write_run(tmp_path / "run", prompt="a ball")
    (tmp_path / "private").write_text("private")
    (first := records.sample_folder(run, 0) / "00.mp4").unlink()
    first.symlink_to(tmp_path / "private")
    assert build_gallery(read_runs([run])).grids[0].steps == [20]


def test_a_colour_terminal_shows_before_and_after(tmp_path):
    (run,) = read_runs([write_run(tmp_path, prompt="a [red] ball", steps=(0, 100))])

    def shown(colours):
        preview.show(run, Console(file=(file := io.StringIO()), color_system=colours, width=80, no_color=False))
        return file.getvalue()

    before, after = shown("truecolor").split("Step 100: a [red] ball")
    for part, grey in ((before, 40), (after, 140)):
        values = re.findall(r"38;2;(\d+)", part)
        assert len(values) == 3 * 25 * 8 and all(abs(int(value) - grey) < 4 for value in values)
    assert shown(None) == ""


@pytest.mark.parametrize("spread", [0, 0.1, 2])
@pytest.mark.parametrize("values", [[0.0, 0.0], [1e-9, 1e9], [-3, 0.2], [0.3, 0.3001], [5], [1, math.nan, math.inf]])
def test_any_curve_stays_inside_its_chart(values, spread, tmp_path):
    lines = [{"step": step, "loss": value} for step, value in enumerate(values)]
    run = RunSummary(tmp_path, steps=lines)
    means = [(step, Mean(value, spread * abs(value))) for step, value in run.curve("loss")]
    drawn = charts.chart(Curves("loss", "step", {SeedGroup([run, run]): means}))
    ((_, points, band),) = drawn.lines
    assert all(charts.LEFT <= x <= charts.RIGHT and charts.TOP <= y <= charts.BOTTOM for x, y, *_ in points + band)
    assert 2 <= len({text for _, text in drawn.y_ticks}) == len(drawn.y_ticks) <= 10


# Runs beside the page, whose own policy allows no other script, and copies what the browser made of it.
PROBE = """<iframe src="report.html" width="1200" height="2000" onload="look(this.contentDocument)"></iframe><script>
async function look(page) {
  const videos = [...page.querySelectorAll("video")];
  const opened = one => one.readyState || new Promise(done => one.onloadedmetadata = one.onerror = done);
  await Promise.all(videos.map(opened));
  page.querySelector("#pause").click();
  page.querySelector("#ranking tbody th").dispatchEvent(new Event("pointerover", {bubbles: true}));
  const lit = [...page.querySelectorAll("figure g:not(.faded)")].map(line => line.dataset.runs);
  console.log("SEEN " + JSON.stringify({
    title: page.title, widths: videos.map(one => one.videoWidth), button: page.querySelector("#pause").textContent,
    lit: [...new Set(lit)], overflow: page.documentElement.scrollWidth > 1200,
  }));
  window.close();
}</script>"""


@pytest.mark.slow
def test_the_page_works_in_a_browser(mixed, tmp_path):
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    answer = json.loads(command("report", mixed, "--json", cwd=tmp_path).stdout)
    assert (answer["out"], answer["paper"]) == (str(mixed / "report.html"), str(mixed / "report-paper"))
    assert "4 clips" in answer["caveats"][0] and (mixed / "report-paper" / "val_loss.pdf").is_file()
    shutil.copy(mixed / "report.html", tmp_path)
    (tmp_path / "probe.html").write_text(PROBE)
    quiet = ("gpu", "quic", "background-networking", "component-update", "sync")
    flags = ["--headless", "--no-first-run", "--enable-logging=stderr", *(f"--disable-{name}" for name in quiet)]
    flags += ["--allow-file-access-from-files", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    said = subprocess.run([browser, *flags, (tmp_path / "probe.html").as_uri()], capture_output=True, timeout=120)
    (message,) = re.findall(r'CONSOLE.*?\] "(.*)", source', said.stderr.decode())
    seen = json.loads(message.removeprefix("SEEN "))
    assert seen == {
        "title": "sweep <b> · vidtune",
        "widths": [48] * 4,
        "button": "Play",
        "lit": ["0"],
        "overflow": False,
    }
