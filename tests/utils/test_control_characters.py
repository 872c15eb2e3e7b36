"""A name cannot clear the screen, or pass for a message of vidtune's."""

import re
import shutil

import pytest

import vidtune
from harness import write_clip
from vidtune.jobs import data
from vidtune.launch import cluster
from vidtune.utils import console

NAME = "a\x1b[2J\x9b\r\u202e\nError: forged"
SHOWN = r"a\x1b[2J\x9b\r\u202e\nError: forged"


def assert_harmless(text):
    assert SHOWN in text and not re.search("[\x1b\x9b\r\u202e]|^Error: forged", text, re.MULTILINE), text


def test_every_way_of_printing_escapes_control_characters(capsys):
    console.table(["name"], [[NAME]])
    assert_harmless(capsys.readouterr().out)
    console.say("one\x1b[2J\ntwo \udcff 日本語")
    cluster.print_error("one\x07\ntwo")
    assert capsys.readouterr() == ("one\\x1b[2J\ntwo \\udcff 日本語\n", "Error: one\\x07\ntwo\n")


@pytest.mark.parametrize("verb", ["data", "train"])
def test_the_names_of_clips_that_are_listed_skipped_or_without_a_caption(jobs, tmp_path, capsys, verb):
    clips = shutil.copytree(jobs.clips, tmp_path / "clips")
    write_clip(clips / f"{NAME}.mp4", None, seed=7)
    (clips / f"{NAME} broken.mp4").write_text("not a video")
    (clips / f"{NAME}.heic").touch()
    overrides = (f"data.path={clips}", "data.max_skipped=0.5", "train.steps=3", "run.export=false")
    if verb == "data":
        data.run(jobs.config("wan_t2v", *overrides, f"data.sheet={tmp_path / 'sheet.png'}"))
    else:
        jobs.train("wan_t2v", *overrides)
    assert_harmless(capsys.readouterr().out)


@pytest.mark.parametrize("broken", [True, False])
def test_the_name_of_a_clip_in_an_error(jobs, tmp_path, broken):
    clip = write_clip(tmp_path / "clips" / f"{NAME}.mp4", None)
    if broken:
        clip.write_text("not a video")
    with pytest.raises(vidtune.UserError) as refusal:
        jobs.train("wan_t2v", f"data.path={clip.parent}")
    assert_harmless(str(refusal.value))
