"""What `vidtune data` makes of manifests in other trainers' conventions.

In the cases, reel.mp4 is 2 s of red, 2 s of green and 2 s of blue.
"""

import shutil
from pathlib import Path

import pytest

import vidtune
from vidtune.jobs import data as data_job

pytestmark = pytest.mark.slow
CASES = Path(__file__).parent / "cases"
RED, GREEN, BLUE = (f"a square crosses a {color} field" for color in ("red", "green", "blue"))


@pytest.fixture
def report(tmp_path, monkeypatch):
    def run(manifest, *overrides, model="wan1_3b"):
        monkeypatch.chdir(CASES / manifest.partition("/")[0] if isinstance(manifest, str) else tmp_path)
        sizes = () if model == "svd" else ("data.size=[32,32]", "data.frames=17")
        data = ("data=manifest", f"data.path={CASES / manifest}", f"data.sheet={tmp_path / 'sheet.png'}")
        return data_job.run(vidtune.compose(f"model={model}", *sizes, *data, *overrides))["clips"]

    return run


@pytest.mark.parametrize(
    ("manifest", "expected"),
    [
        ("time-ranges/metadata.csv", [("reel.mp4", 0, 2, RED), ("reel.mp4", 2, 4, GREEN), ("reel.mp4", 4, 6, BLUE)]),
        ("frame-ranges/metadata.csv", [("reel.mp4", 0, 2, RED), ("reel.mp4", 4, 6, BLUE)]),
        ("frame-ranges/bare.csv", [("reel.mp4", 2, 4, GREEN)]),
        ("range-lists/clips.csv", [("reel.mp4", 0, 2, RED), ("reel.mp4", 4, 6, BLUE)]),
        ("already-cut/clips.csv", [("reel_7.mp4", None, None, GREEN)]),
        ("video-id/metadata.csv", [("reel-2.mp4", None, None, GREEN)]),
        ("no-extension/metadata.csv", [("red.mp4", None, None, RED), ("take.2.mov", None, None, BLUE)]),
        ("project-root/datasets/squares/metadata.json", [("red.mp4", None, None, RED)]),
        ("media-path/dataset.json", [("red.mp4", None, None, RED)]),
        ("padded-quotes/metadata.csv", [("red.mp4", None, None, f"{RED}, slowly")]),
        (
            "caption-list/metadata.csv",
            [
                ("red.mp4", None, None, RED, "a dark square slides, left to right"),
                ("blue.mp4", None, None, f"[wide shot] {BLUE}"),
            ],
        ),
        (
            "triple-quotes/metadata.csv",
            [
                ("red.mp4", None, None, f"{RED}, slowly"),
                ("green.mp4", None, None, GREEN),
                ("blue.mp4", None, None, '"GO" is painted beside "STOP"'),
            ],
        ),
    ],
)
def test_each_row_gives_the_right_clip(report, manifest, expected):
    clips = report(manifest)
    assert [clip["skipped"] for clip in clips] == [None] * len(expected)
    assert [(Path(clip["path"]).name, clip["start"], clip["end"], *clip["captions"]) for clip in clips] == expected


def test_only_the_training_split_trains(report, capsys):
    red, green, blue = report("split-column/metadata.csv", "data.max_skipped=0")
    assert (red["split"], green["split"], red["skipped"], green["skipped"]) == ("train", "held_out", None, None)
    assert blue["bucket"] is None and "test split" in blue["skipped"]
    assert "would stop" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("manifest", "message", "answer", "expected"),
    [
        (
            "video-id/several.csv",
            r"index or video_id.*\n.*data.path_column.*data.caption_column",
            ["data.path_column=index", "data.caption_column=short_caption"],
            [("reel-2.mp4", "a green field")],
        ),
        (
            "instruction-column/metadata.jsonl",
            "prompt or sampled_frame_caption.*data.caption_column",
            ["data.caption_column=sampled_frame_caption"],
            [("red.mp4", RED), ("blue.mp4", BLUE)],
        ),
    ],
)
def test_a_doubtful_manifest_is_refused_until_its_columns_are_named(report, manifest, message, answer, expected):
    with pytest.raises(vidtune.UserError, match=message):
        report(manifest)
    clips = report(manifest, *answer)
    assert [(Path(clip["path"]).name, clip["caption"]) for clip in clips if clip["bucket"]] == expected


def test_files_that_are_already_cut_train_whole(report, tmp_path):
    shutil.copy(CASES / "already-cut" / "reel_7.mp4", tmp_path / "000017.mp4")
    (tmp_path / "miradata.csv").write_text(
        ",,index,video_id,start_frame,end_frame,short_caption,fps,start_timestep,end_timestep\n"
        "0,0,000017,reel,1680,1728,a,24,0:01:10,0:01:12\n"
    )
    (tmp_path / "openvid.csv").write_text("video,caption,frame,fps,seconds\n000017.mp4,a,48,24.0,2.0\n")
    clips = report(tmp_path / "miradata.csv", "data.path_column=index") + report(tmp_path / "openvid.csv")
    assert [(clip["skipped"], clip["start"], clip["end"]) for clip in clips] == [(None, None, None)] * 2


def test_taichis_frames_and_box_follow_a_download_of_another_rate_and_size(report, tmp_path):
    shutil.copy(CASES / "frame-ranges" / "reel.mp4", tmp_path)
    (tmp_path / "whole.csv").write_text("video\nreel.mp4\n")
    [whole] = report(tmp_path / "whole.csv", model="svd")
    width, height = whole["width"], whole["height"]
    (tmp_path / "taichi.csv").write_text(
        "video_id,start,end,bbox,fps,width,height,partition\n"
        f"reel,60,120,{width}-0-{2 * width}-{2 * height},30,{2 * width},{2 * height},train\n"
    )
    [clip] = report(tmp_path / "taichi.csv", model="svd")
    assert (clip["start"], clip["end"]) == (2, 4)
    assert clip["crop"] == {"x": width // 2, "y": 0, "width": width // 2, "height": height}


@pytest.mark.parametrize(
    ("model", "unused"), [("wan1_3b", "columns Score, motion_bucket_id are"), ("svd", "column Score is")]
)
def test_one_notice_names_the_columns_that_the_model_does_not_read_either(report, tmp_path, capsys, model, unused):
    shutil.copy(CASES / "media-path" / "red.mp4", tmp_path)
    (tmp_path / "a.csv").write_text("video,caption,Score,motion_bucket_id\nred.mp4,a,5,100\n")
    report(tmp_path / "a.csv", model=model)
    said = " ".join(capsys.readouterr().out.split())
    assert said.count("not used") == 1 and f"the {unused} not used" in said
