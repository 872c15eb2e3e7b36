"""A second run of `vidtune prepare` does only what is new, and loses nothing of the user's."""

import json
import re
import shlex
import shutil

import pytest

from footage import Workspace, frame_ranges, shot, shots
from vidtune.config.compose import compose
from vidtune.config.schema import DataConfig
from vidtune.data.sources import Decoder, open_source
from vidtune.data.sources.entry import walk
from vidtune.errors import UserError
from vidtune.preparation import review
from vidtune.preparation.state import locked

pytestmark = pytest.mark.slow


@pytest.fixture
def work(tmp_path):
    work = Workspace(tmp_path)
    work.add("reel.mp4", shots(8, 8, 8, seed=50), fps=8)
    return work


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_edits_are_kept_and_only_new_files_are_analyzed(work, encoding):
    first, _, third = work.prepare()
    edited = [third | {"caption": "凧\u2028が上がる", "mine": [1]}, first | {"start": 0.25}]
    work.write_rows(edited, encoding)
    (work.raw / "reel.mp4").touch()
    work.add("another.mp4", shot(51, 8), fps=8)
    rows = work.prepare()
    assert rows[:2] == edited and [row["video"] for row in rows[2:]] == ["../raw/another.mp4"]
    assert work.summary["analyzed"] == 1
    assert work.prepare() == rows and work.summary["analyzed"] == 0

    (work.out / "metadata.jsonl").unlink()
    assert len(work.prepare()) == 4 and work.summary["analyzed"] == 0


def test_a_replaced_file_gets_new_rows_beside_those_that_were_edited(work):
    rows = work.prepare()
    work.write_rows([rows[0] | {"caption": "mine"}, *rows[1:]])
    work.add("reel.mp4", shots(8, 20, seed=52), fps=8)
    rows = work.prepare()
    assert frame_ranges(rows, 8) == [(0, 8), (8, 28)]
    assert [(row["caption"], list(row["flags"])) for row in rows] == [("mine", ["changed"]), ("", [])]


def test_rows_follow_a_renamed_file_and_only_edited_ones_outlive_it(work):
    work.add("stays.mp4", shot(53, 8), fps=8)
    rows = work.prepare()
    work.write_rows([rows[0] | {"caption": "mine"}, *rows[2:]])
    (work.raw / "reel.mp4").rename(work.raw / "film.mp4")
    assert [row["video"] for row in work.prepare()] == ["../raw/film.mp4"] * 2 + ["../raw/stays.mp4"]
    assert work.summary["analyzed"] == 0

    (work.raw / "film.mp4").unlink()
    assert [(row["caption"], list(row["flags"])) for row in work.prepare()] == [("mine", ["missing"]), ("", [])]


@pytest.mark.exhaustive
def test_a_file_that_was_away_gets_back_its_rows_and_not_the_deleted_ones(work, tmp_path):
    work.add("stays.mp4", shot(53, 8), fps=8)
    first, _, third, other = work.prepare()
    work.write_rows([first | {"caption": "mine"}, third, other])
    (work.raw / "reel.mp4").rename(tmp_path / "reel.mp4")
    assert len(work.prepare()) == len(work.prepare()) == 2
    (tmp_path / "reel.mp4").rename(work.raw / "reel.mp4")
    assert work.prepare() == work.prepare() == [first | {"caption": "mine"}, other, third]


@pytest.mark.exhaustive
def test_a_row_with_a_column_or_a_group_of_the_user_s_outlives_its_file(work):
    first, second, third = work.prepare()
    work.write_rows([first | {"note": "good"}, second | {"group": "kites"}, third])
    work.add("reel.mp4", shot(52, 16), fps=8)
    assert [(row.get("note"), row.get("group")) for row in work.prepare()] == [("good", None), (None, "kites")]


@pytest.mark.exhaustive
def test_exact_copies_each_keep_their_rows_when_the_footage_moves(work):
    shutil.copy(work.raw / "reel.mp4", work.raw / "copy.mp4")
    rows = work.prepare()
    work.write_rows([rows[0] | {"caption": "of the copy"}, rows[3] | {"caption": "of the reel"}])
    work.raw = work.raw.rename(work.raw.with_name("moved"))
    found = [(row["video"], row["caption"]) for row in work.prepare()]
    assert found == [("../moved/copy.mp4", "of the copy"), ("../moved/reel.mp4", "of the reel")]


@pytest.mark.exhaustive
def test_a_moved_file_takes_the_repeats_and_the_split_of_its_new_folder(work):
    work.add("train/a.mp4", shot(55, 8), fps=8)
    for name in ("train/3_kites", "val"):
        (work.raw / name).mkdir()
    reel = (work.raw / "reel.mp4").rename(work.raw / "train/3_kites/reel.mp4")
    first, second, *_ = work.prepare()
    work.write_rows([first | {"repeats": 7}, second])
    reel.rename(work.raw / "val/reel.mp4")
    assert [(row.get("repeats"), row["split"]) for row in work.prepare()] == [(7, "validation"), (None, "validation")]


def test_an_out_that_would_be_read_as_a_split_of_the_footage_is_refused(work):
    work.out = work.raw / "train"
    with pytest.raises(UserError, match="one split of"):
        work.prepare()


@pytest.mark.exhaustive
def test_the_printed_command_takes_any_folder_s_name(work, capsys):
    work.out = work.out.with_name("""clips (v2), é's "猫" ${a}""")
    work.prepare()
    _, *overrides = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert compose(*overrides).data.path == work.summary["manifest"]


def test_a_kill_between_the_manifest_and_the_state_loses_and_doubles_nothing(work):
    work.prepare()
    state = (work.out / ".prepare" / "state.json").read_bytes()
    work.add("another.mp4", shots(8, 8, seed=54), fps=8)
    rows = work.prepare()
    (work.out / ".prepare" / "state.json").write_bytes(state)
    assert work.prepare() == rows


def test_a_caption_file_is_followed_until_the_row_is_edited(work, capsys):
    (work.raw / "reel.txt").write_text("a reel")
    rows = work.prepare()
    assert [row["caption"] for row in rows] == ["a reel"] * 3 and "several clips" in capsys.readouterr().out
    work.write_rows([rows[0] | {"caption": "mine"}, *rows[1:]])
    (work.raw / "reel.txt").write_bytes("un café".encode("cp1252"))
    with pytest.raises(UserError, match=r"reel\.mp4 is not UTF-8.*--encoding"):
        work.prepare()
    assert [row["caption"] for row in work.prepare("--encoding", "cp1252")] == ["mine", "un café", "un café"]


def test_a_manifest_in_the_folder_gives_its_captions_and_is_never_replaced(work):
    theirs = '{"file_name": "reel.mp4", "text": ["a reel", "a film"]}\n'
    (work.raw / "metadata.jsonl").write_text(theirs)
    assert [row["caption"] for row in work.prepare()] == [["a reel", "a film"]] * 3
    work.out = work.raw
    with pytest.raises(UserError, match="not a manifest that vidtune wrote"):
        work.prepare()
    assert (work.raw / "metadata.jsonl").read_text() == theirs and not (work.raw / ".prepare").exists()
    (work.raw / "metadata.jsonl").rename(work.raw / "metadata.json")
    with pytest.raises(UserError, match="has a manifest of its own"):
        work.prepare()


def test_repeats_and_the_held_out_split_reach_the_rows(work):
    work.add("train/3_kites/a.mp4", shot(55, 8), fps=8)
    work.add("train/1_boats/a.mp4", shot(58, 8), fps=8)
    (work.raw / "val").mkdir()
    (work.raw / "reel.mp4").rename(work.raw / "val" / "reel.mp4")
    work.prepare()
    entries = open_source(DataConfig(source="manifest", path=str(work.out)), Decoder(None)).entries
    assert [(entry.repeats, entry.split) for entry in entries] == [(1, None), (3, None), *[(1, "held_out")] * 3]


def test_the_footage_s_own_folder_can_take_the_dataset_and_gains_no_media(work):
    work.out = work.raw
    assert work.prepare() == work.prepare() and work.rows()[0]["video"] == "reel.mp4"
    assert [names for _, names in walk(work.raw)] == [["metadata.jsonl", "reel.mp4", "review.html"]]
    assert not list(work.raw.rglob("*.jpg"))


def test_a_dataset_and_its_footage_can_move_together(work, tmp_path):
    rows = work.prepare()[1:]
    work.write_rows(rows)
    work.raw, work.out = (shutil.copytree(path, tmp_path / "copy" / path.name) for path in (work.raw, work.out))
    assert work.prepare() == rows and work.summary["analyzed"] == 0


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ('{"video": "a.mp4", "caption": "a "big" kite"}', "not valid JSON"),
        ('{"caption": "a kite"}', 'path of a file in "video"'),
        ('{"video": "a.mp4", "end": "soon"}', '"end" must be a number'),
        ('{"video": "a.mp4", "crop": {"x": 1}}', '"crop" must be'),
    ],
)
def test_a_line_that_was_edited_wrongly_is_named_and_kept(work, line, reason):
    work.prepare()
    manifest = work.out / "metadata.jsonl"
    manifest.write_text(text := manifest.read_text() + line)
    with pytest.raises(UserError, match=f"line 4: .*{reason}"):
        work.prepare()
    assert manifest.read_text() == text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--clip-seconds nan", "at least 1"),
        ("--size 0 832", "at least 16"),
        ("--encoding klingon", "not known"),
        ("--recaption", "Add --captioner"),
        ("--captioner --captioner-model seer", "must be that server's URL"),
        ("--captioner --caption-frames 0", "from 1 to"),
    ],
)
def test_a_flag_that_cannot_work_is_refused_before_anything_is_written(work, flags, message):
    with pytest.raises(UserError, match=message):
        work.prepare(*flags.split())
    assert not work.out.exists()


def test_other_settings_another_job_a_newer_format_and_a_stranger_s_page_are_refused(work):
    work.prepare("--clip-seconds", "2")
    with pytest.raises(UserError, match="was prepared with --clip-seconds 2 "):
        work.prepare("--clip-seconds", "3")
    (work.out / "metadata.jsonl").unlink()
    assert work.prepare("--clip-seconds", "3") and work.summary["analyzed"] == 1
    with locked(work.out), pytest.raises(UserError, match="Another job"):
        work.prepare()
    state = work.out / ".prepare" / "state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format_version": 2}))
    with pytest.raises(UserError, match="Upgrade vidtune"):
        work.prepare()
    (work.out / "review.html").write_text("<p>My notes")
    with pytest.raises(UserError, match="not a review page that vidtune wrote"):
        work.prepare()


def test_the_page_shows_the_worst_first_and_keeps_text_as_text(work, monkeypatch):
    work.add("z #1 <b>.mp4", shot(56, 8) * 0, fps=8)
    work.add("y.mp4", shot(57, 8, speed=0), fps=8)
    rows = work.prepare()
    work.write_rows([rows[0] | {"caption": "<script>alert(1)</script>", "end": 0.5}, *rows[1:]])
    work.prepare()
    page = (work.out / "review.html").read_text()
    assert re.findall(r'<article data-flags="(\w*)"', page) == ["black", "frozen", "", "", ""]
    assert "&lt;script&gt;alert(1)" in page and page.count("<script") == 1
    assert 'href="../raw/z%20%231%20%3Cb%3E.mp4#t=0.0,1.0"' in page
    assert page.count('src="data:image/jpeg') == page.count("src=") == 5

    monkeypatch.setattr(review, "_MAX_CLIPS_WITH_PICTURES", 2)
    work.prepare()
    assert (work.out / "review.html").read_text().count("src=") == 2
