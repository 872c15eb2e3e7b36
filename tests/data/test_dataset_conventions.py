"""What a dataset says about itself reaches the order, and a run from before `data.conventions` keeps its own."""

import itertools
import json
from collections import Counter

import numpy as np
import pytest
import yaml

from layouts import dataset, write_still
from vidtune.data import video
from vidtune.data.map_dataset import EpochPosition
from vidtune.data.trigger import with_trigger
from vidtune.errors import UserError
from vidtune.jobs import data
from vidtune.planning.measurements import largest_configured_bucket
from vidtune.types import Bucket


def listed(jobs, folder, *rows):
    path = folder / "metadata.jsonl"
    rows = [{"video": f"{jobs.clips}/{number}.mp4", "caption": "a clip", **row} for number, row in enumerate(rows)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "data=manifest", f"data.path={path}"


def drawn_in(source, epochs):
    draws = itertools.takewhile(lambda draw: draw[0].epoch < epochs, source.epochs((0,), EpochPosition()))
    return Counter(item.entry.path.stem for _, item in draws)


def test_an_epoch_has_each_clip_as_often_as_it_repeats(jobs, tmp_path):
    rows = ({"repeats": 3}, {"repeats": 1}, {"repeats": 0.5}, {"repeats": 5, "split": "val"})
    source = dataset(jobs, *listed(jobs, tmp_path, *({"split": "train"} | row for row in rows))).sources.all[0]
    assert drawn_in(source, 2) == {"0": 6, "1": 2, "2": 1}
    assert drawn_in(source, 20) == {"0": 60, "1": 20, "2": 10}
    assert [item.entry.path.stem for item in source.examples(held_out=True)] == ["3"]


@pytest.mark.parametrize("repeats", [(3, 1), (0.3, 0.1)])
def test_an_order_with_repeats_goes_on_from_any_step(jobs, tmp_path, repeats):
    order = dataset(jobs, *listed(jobs, tmp_path, *({"repeats": count} for count in repeats))).order
    unbroken = list(order.steps(30))
    for step in (7, 8, 17, 25):
        assert list(order.steps(30, after=step)) == unbroken[step:]


def test_a_backslash_may_be_part_of_a_name(jobs, tmp_path):
    write_still(tmp_path / "a\\b.png")
    (item,) = dataset(jobs, *listed(jobs, tmp_path, {"video": "a\\b.png"})).sources.all[0].usable_items()
    assert item.entry.path == tmp_path / "a\\b.png"


def test_a_share_to_hold_out_gives_way_to_a_validation_split_with_a_notice(jobs, tmp_path, capsys):
    files = listed(jobs, tmp_path, *[{"split": "train"}] * 4, {"split": "val"})
    assert drawn_in(dataset(jobs, *files, "data.holdout=0.9").sources.all[0], 1).keys() == set("0123")
    assert "takes the place of data.holdout" in " ".join("".join(capsys.readouterr()).split())


def test_a_validation_split_gives_way_to_a_separate_set_with_a_notice(jobs, tmp_path, capsys):
    files = listed(jobs, tmp_path, {"split": "train"}, {"split": "val"})
    separate = tmp_path / "other.csv"
    separate.write_text(f"video,caption\n{jobs.clips}/2.mp4,a clip\n")
    sources = dataset(jobs, *files, f"data.holdout_path={separate}").sources
    assert [item.entry.path.stem for item in sources.held_out(4)] == ["2"]
    assert drawn_in(sources.all[0], 1).keys() == {"0"}
    assert "neither trained nor validated on" in " ".join("".join(capsys.readouterr()).split())


def test_a_notice_says_why_nothing_is_held_out_of_one_large_group(jobs, tmp_path, capsys):
    files = listed(jobs, tmp_path, *[{"group": "animals"}] * 4)
    assert dataset(jobs, *files, "data.holdout=0.5").sources.held_out(4) == []
    assert "video or group stay together" in " ".join("".join(capsys.readouterr()).split())


def test_a_dataset_with_only_a_validation_split_is_refused(jobs, tmp_path):
    with pytest.raises(UserError, match=r"held out|training"):
        list(dataset(jobs, *listed(jobs, tmp_path, {"split": "val"})).order.steps(1))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("in the style of [trigger] or [NAME]", r"in the style of z\1 or z\1"),
        (r"a z\1 runs", r"a z\1 runs"),
        (r"a z\1x runs", r"z\1 a z\1x runs"),
        ("", r"z\1"),
    ],
)
def test_the_trigger_word_goes_into_a_prompt_once(text, expected):
    assert with_trigger(text, r"z\1") == expected


@pytest.mark.slow
def test_a_placeholder_is_filled_or_refused(jobs, tmp_path):
    files = listed(jobs, tmp_path, {"caption": "like [trigger]"}, {"caption": "plain"})

    def captions(*overrides):
        return [item.entry.captions[0] for item in dataset(jobs, *files, *overrides).sources.all[0].usable_items()]

    assert captions("data.trigger=zq7") == ["like zq7", "zq7 plain"]
    assert captions("data.trigger=zq7", "data.conventions=false") == ["zq7 like [trigger]", "zq7 plain"]
    with pytest.raises(UserError, match=r"placeholder \[trigger\].*\n.*data\.trigger"):
        captions()


def test_an_image_to_video_model_skips_stills(jobs, tmp_path):
    write_still(tmp_path / "poster.png")

    def reason(*overrides):
        (result,) = dataset(jobs, f"data.path={tmp_path}", *overrides, miniature="wan_i2v").sources.all[0].probe_all()
        return result.reason

    assert "it is a still" in reason()
    assert reason("data.conventions=false") is None


def stills_beside_videos(jobs, folder):
    write_still(folder / "poster.png")
    (folder / "poster.txt").write_text("a poster")
    return "data.path=null", f"data.mix=[{{path:{jobs.clips}}},{{path:{folder},size:[64,64],frames:1}}]"


def test_an_entry_of_a_mix_has_its_own_size_and_the_plan_counts_it(jobs, tmp_path):
    mix = (*stills_beside_videos(jobs, tmp_path), "train.steps=8")
    opened = dataset(jobs, *mix)
    drawn = {(spec.dataset, spec.item.bucket) for specs in opened.order.steps(8) for spec in specs}
    assert {bucket for index, bucket in drawn if index == 1} == {Bucket(1, 64, 64)}
    assert max(bucket.height * bucket.width for index, bucket in drawn if index == 0) == 32 * 32
    # The still has fewer pixels than the video, and more tokens.
    assert opened.largest_drawn_bucket() == Bucket(1, 64, 64)
    assert largest_configured_bucket(opened.config, jobs.adapter("wan_t2v")) == Bucket(1, 64, 64)


@pytest.mark.parametrize("keys", ["size:48", "size:[0,4]", "size:[99999,4]", "frames:2.5", "frames:0"])
def test_a_bad_size_in_a_mix_is_refused(jobs, keys):
    with pytest.raises(UserError, match=r"data\.mix: .* (must be|is past the limit)"):
        jobs.config("wan_t2v", "data.path=null", f"data.mix=[{{path:{jobs.clips},{keys}}}]")


@pytest.mark.slow
def test_a_mix_of_sizes_trains(jobs, tmp_path):
    run = jobs.train("wan_t2v", *stills_beside_videos(jobs, tmp_path / "stills"), "train.steps=4", "run.export=true")
    assert (run.result["status"], run.result["skipped"]) == ("completed", {})
    card = (run.export_dir / "README.md").read_text()
    assert "at about 32×32 and 8 frames a second, and of one frame at about 64×64." in card


@pytest.mark.slow
def test_a_run_from_before_the_conventions_resumes_in_its_own_order(jobs, tmp_path):
    files = listed(jobs, tmp_path, {"repeats": 9, "split": "train"}, {"split": "test"}, {"split": "val"})
    settings = (*files, "train.steps=4", "validation.enabled=false")

    def losses(run):
        return [line["loss"] for line in run.metrics if "loss" in line]

    unbroken = jobs.train("wan_t2v", *settings, "data.conventions=false")
    stopped = jobs.witnessed(jobs.config("wan_t2v", *settings, "data.conventions=false"), stop=1)
    for path in stopped.dir.rglob("config.yaml"):
        stored = yaml.safe_load(path.read_text())
        del stored["data"]["conventions"]
        path.write_text(yaml.safe_dump(stored, sort_keys=False))
    assert stopped.config.data.conventions is False
    assert losses(jobs.train("wan_t2v", *settings, f"run.dir={stopped.dir}")) == losses(unbroken)
    assert losses(jobs.train("wan_t2v", *settings)) != losses(unbroken)


def raw_footage(folder):
    """A small video of ten shots, with an empty caption."""
    shots = np.random.default_rng(0).integers(0, 256, (10, 4, 4, 3), np.uint8)
    folder.mkdir()
    video.write(folder / "raw.mp4", shots.repeat(7, 0).repeat(4, 1).repeat(4, 2), 8)
    (folder / "raw.txt").write_text("\n")
    return f"data.path={folder}", "data.frames=13", "data.variants=2", "data.trigger=zq7"


@pytest.mark.parametrize("verb", ["data", pytest.param("train", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_raw_footage_gets_four_warnings_and_clean_clips_none(jobs, tmp_path, capsys, verb):
    def warnings(*overrides):
        if verb == "data":
            data.run(jobs.config("wan_t2v", *overrides, f"data.sheet={tmp_path}/sheet.png"))
        else:
            jobs.train("wan_t2v", *overrides, f"data.cache_dir={tmp_path}/cache")
        return " ".join("".join(capsys.readouterr()).split())

    said = warnings(*raw_footage(tmp_path / "raw"))
    for words in (
        "seem to cross a cut",
        "only 37% of the footage",
        "(2.0 times)",
        "1 of 1 clips have an empty caption",
    ):
        assert said.count(words) == 1
    assert "vidtune prepare" not in warnings()
