"""A clip is a span of a file: its range and its crop reach the pixels, the cache, the split and encoded shards."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import ranks
from harness import clips_seen, steps_of, write_clip
from layouts import dataset
from vidtune.data import video
from vidtune.data.holdout import group_of_each_file
from vidtune.data.order import SampleSpec, window_start
from vidtune.data.sources.entry import DatasetEntry, Span
from vidtune.data.spans import locate
from vidtune.errors import UserError
from vidtune.evaluation.requests import plan_requests
from vidtune.jobs import cache, data

SIX_SECONDS = np.arange(145) / 24
RED, GREEN, BLUE = range(3)


def write_reel(path, fps=24, seed=0):
    """Two seconds each of red, green and blue."""
    frames = np.zeros((3, round(2 * fps), 32, 32, 3), np.uint8)
    for channel in range(3):
        frames[channel, ..., channel] = 250 - seed
    video.write(path, frames.reshape(-1, 32, 32, 3), fps)
    return len(frames[0]) / fps


def manifest(folder, rows):
    path = folder / "metadata.jsonl"
    path.write_text("".join(json.dumps({"caption": "a field", **row}) + "\n" for row in rows))
    return "data=manifest", f"data.path={path}"


def thirds(name, seconds=2.0, **columns):
    return [
        {"video": name, "start_time": round(n * seconds, 3), "end_time": round((n + 1) * seconds, 3), **columns}
        for n in range(3)
    ]


def colors_seen(opened, item):
    """The strongest channel of every frame of every window, as the encoder gets them."""
    specs = [SampleSpec(item, variant, window_start(item, variant, 4), "") for variant in range(4)]
    pixels = [opened.store.fetch(spec).clip.pixels for spec in specs]
    return {int(frame.float().mean((0, 1)).argmax()) for window in pixels for frame in window}


@pytest.mark.parametrize(
    ("span", "frames"),
    [
        (Span(2, 4), (48, 96)),
        (Span(1.999, 4.001), (48, 96)),
        (Span(4, None), (96, 144)),
        (Span(4, 6.6), (96, 144)),
        (Span(0.08, 6.0001), (2, 144)),
        (Span(48, 96, "frames"), (48, 96)),
        (Span(48, 96, None), (48, 96)),
        (Span(2, 4, None), (48, 96)),
        (Span(0, 6), None),
        (Span(70, 76.2), None),
        (Span(1000, 1144, "frames"), None),
    ],
)
def test_a_range_becomes_whole_frames_or_the_whole_file(span, frames):
    found = locate(span, SIX_SECONDS)
    assert (found and (round(found.start * 24), round(found.end * 24))) == frames


@pytest.mark.parametrize(
    ("span", "reason"),
    [
        (Span(4, 2), "is empty"),
        (Span(-1, 2), "before 0"),
        (Span(4, 20), "lies beyond its 6.00 s"),
        (Span(7, None), "lies beyond"),
        (Span(1, 1.001), "shorter than one frame"),
    ],
)
def test_a_range_that_does_not_fit_is_a_reason_to_skip(span, reason):
    with pytest.raises(video.UnusableVideo, match=reason):
        locate(span, SIX_SECONDS)


def test_a_range_that_fits_in_both_units_asks_which():
    with pytest.raises(video.UnusableVideo, match=r"seconds or in frames\. Set data\.range_unit"):
        locate(Span(48, 96, None), np.arange(24 * 100 + 1) / 24)


def test_frame_numbers_follow_the_timestamps_of_a_variable_rate():
    boundaries = np.append(np.arange(24) / 24, 1 + np.arange(7) / 6)
    assert locate(Span(24, 27, "frames"), boundaries) == pytest.approx((1, 1 + 2 / 6, 1.5, 3))


@pytest.mark.parametrize(("source_fps", "fps"), [(24, 8), (30000 / 1001, 16), (24, 120)])
def test_no_window_leaves_its_span(jobs, tmp_path, source_fps, fps):
    seconds = write_reel(tmp_path / "reel.mp4", source_fps)
    opened = dataset(jobs, *manifest(tmp_path, thirds("reel.mp4", seconds)), f"data.fps={fps}", "data.cache=false")
    items = opened.sources.all[0].usable_items()
    assert [colors_seen(opened, item) for item in items] == [{RED}, {GREEN}, {BLUE}]
    assert len({item.digest for item in items}) == 3


@pytest.mark.slow
def test_a_span_of_a_folder_of_frames_counts_at_the_source_rate(jobs, tmp_path):
    (tmp_path / "reel").mkdir()
    for number in range(48):
        color = tuple(250 * (channel == number // 16) for channel in range(3))
        Image.new("RGB", (32, 32), color).save(tmp_path / "reel" / f"{number}.png")
    settings = (*manifest(tmp_path, thirds("reel")), "data.source_fps=8", "data.fps=4", "data.cache=false")
    opened = dataset(jobs, *settings)
    assert [colors_seen(opened, item) for item in opened.sources.all[0].usable_items()] == [{RED}, {GREEN}, {BLUE}]
    clips = data.run(jobs.config("wan_t2v", *settings, f"data.sheet={tmp_path}/sheet.png"))["clips"]
    assert [(clip["start"], clip["end"]) for clip in clips] == [(0, 2), (2, 4), (4, 6)]


def test_a_crop_chooses_the_bucket_and_leaves_no_bar(jobs, tmp_path):
    frames = np.zeros((9, 128, 128, 3), np.uint8)
    frames[:, 32:96] = 200
    video.write(tmp_path / "bars.mp4", frames, 8)
    crops = [{"x": 0, "y": 32, "width": 128, "height": height} for height in (64, 100)]
    rows = [{"video": "bars.mp4", "crop": crop} for crop in crops]
    opened = dataset(jobs, *manifest(tmp_path, rows), "data.buckets=[[32,32],[32,64]]", "data.cache=false")
    inside, outside = opened.sources.all[0].probe_all()
    assert inside.item.bucket[1:] == (32, 64)
    assert opened.store.fetch(SampleSpec(inside.item, 0, 0, "")).clip.pixels.min() > 190
    assert "is not within its 128x128 picture" in outside.reason


@pytest.fixture(scope="module")
def reels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reels")
    for number in range(8):
        write_reel(folder / f"{number}.mp4", fps=4, seed=8 * number)
    return folder


def sides(source):
    found = {}
    for result in source.probe_all():
        found.setdefault(str(result.entry.path)[-5], set()).add(source.holds_out(result.item))
    return found


@pytest.mark.slow
def test_the_spans_of_a_video_and_its_near_duplicates_stay_on_one_side(jobs, tmp_path, reels):
    rows = [row for number in range(8) for row in thirds(f"{reels}/{number}.mp4")]
    rows[0]["group"] = rows[3]["group"] = "a"
    rows[5]["group"] = rows[6]["group"] = "b"
    seen = set()
    for share in (0.2, 0.35, 0.5, 0.65, 0.8, 0.999):
        found = sides(dataset(jobs, *manifest(tmp_path, rows), f"data.holdout={share}").sources.all[0])
        assert all(len(side) == 1 for side in found.values())
        assert found["0"] == found["1"] == found["2"]
        seen |= {frozenset(found["0"])}
    assert len(seen) == 2


def test_groups_that_share_a_file_become_one():
    entries = [DatasetEntry(path, group=group) for path, group in ["xc", "yb", "yc", "za", "zb", "wd"]]
    assert group_of_each_file(entries) == {"x": "a", "y": "a", "z": "a", "w": "d"}


def test_many_spans_of_too_few_videos_hold_nothing_out(jobs, tmp_path, reels):
    rows = thirds(f"{reels}/0.mp4")
    assert sides(dataset(jobs, *manifest(tmp_path, rows), "data.holdout=0.99").sources.all[0]) == {"0": {False}}


@pytest.mark.slow
@pytest.mark.parametrize("own_split", [False, True])
def test_encoded_shards_keep_each_span_and_its_side(jobs, tmp_path, reels, own_split):
    rows = [row for number in range(4) for row in thirds(f"{reels}/{number}.mp4")]
    if own_split:
        rows = [row | {"split": "val" if index == 10 else "train"} for index, row in enumerate(rows)]
    shared = ("data.variants=1", f"data.holdout={0 if own_split else 0.5}")
    files = (*manifest(tmp_path, rows), *shared)
    cache.run(jobs.config("wan_t2v", *files, f"data.shards_out={tmp_path}/out"))
    listed = dataset(jobs, *files)
    streamed = dataset(jobs, "data=webdataset", f"data.path={tmp_path}/out", *shared)

    def described(opened):
        source = opened.sources.all[0]
        items = [result.item for result in source.probe_all()]
        latents = [opened.store.finish(opened.store.fetch(SampleSpec(item, 0, 0, "")))["mean"] for item in items]
        return [(i.entry.name, source.holds_out(i), float(x.sum())) for i, x in zip(items, latents, strict=True)]

    expected = described(listed)
    assert described(streamed) == expected
    assert len({total for *_, total in expected[:3]}) == 3
    held_out = {name for name, is_held_out, _ in expected if is_held_out}
    assert 0 < len(held_out) < 12
    assert {item.entry.name for item in streamed.sources.held_out(12)} == held_out


@pytest.mark.slow
def test_a_validation_split_is_found_in_the_last_of_many_shards(jobs, tmp_path, reels, monkeypatch):
    monkeypatch.setattr("vidtune.data.streams.shard_writer._CLIPS_PER_SHARD", 2)
    monkeypatch.setattr("vidtune.data.streams.dataset._SAMPLES_SEARCHED", 2)
    rows = [*thirds(f"{reels}/0.mp4"), *thirds(f"{reels}/1.mp4")]
    files = manifest(tmp_path, [row | {"split": "val" if row is rows[-1] else "train"} for row in rows])
    cache.run(jobs.config("wan_t2v", *files, "data.variants=1", f"data.shards_out={tmp_path}/out"))
    streamed = dataset(jobs, "data=webdataset", f"data.path={tmp_path}/out", "data.variants=1")
    assert [item.entry.name for item in streamed.sources.held_out(4)] == [f"{reels}/1.mp4 [4-6 s]"]


def test_repeats_are_refused_for_encoded_shards(jobs, tmp_path):
    write_clip(tmp_path / "a.mp4", None)
    shutil.copy(tmp_path / "a.mp4", tmp_path / "b.mp4")
    files = manifest(tmp_path, [{"video": "a.mp4", "repeats": 3}, {"video": "b.mp4", "repeats": 1}])
    with pytest.raises(UserError, match=r"a shard holds each clip once.*\n.*data\.mix"):
        cache.run(jobs.config("wan_t2v", *files, f"data.shards_out={tmp_path}/out"))


@pytest.mark.slow
def test_a_sample_starts_from_the_first_frame_of_a_validation_sets_span(jobs, tmp_path, reels):
    listed = manifest(tmp_path, thirds(f"{reels}/0.mp4")[2:])[1].removeprefix("data.path=")
    (tmp_path / "train").mkdir()
    files = manifest(tmp_path / "train", thirds(f"{reels}/1.mp4"))
    opened = dataset(jobs, *files, f"data.holdout_path={listed}", miniature="wan_i2v")
    (request,) = plan_requests(opened.config, opened.encoder.adapter, 1, opened.sources.examples)
    assert request.clip.pixels[0].float().mean((0, 1)).argmax() == BLUE


@pytest.mark.exhaustive
def test_a_run_on_spans_with_repeats_resumes_on_two_ranks_as_on_one(jobs, tmp_path, reels):
    rows = [*thirds(f"{reels}/0.mp4", repeats=1.5), *thirds(f"{reels}/1.mp4"), *thirds(f"{reels}/2.mp4", split="val")]
    settings = (*manifest(tmp_path, rows), "train.steps=10", "validation.samples=0")
    unbroken = jobs.witnessed(jobs.config("wan_t2v", *settings))
    stopped = jobs.witnessed(jobs.config("wan_t2v", *settings), stop=3)
    (resumed,) = ranks.train_all(
        [jobs.config("wan_t2v", *settings, "strategy=ddp", f"run.dir={stopped.dir}")], tmp_path, 2
    )
    assert clips_seen(resumed) == clips_seen(unbroken)
    assert {clip for _, _, clip, _ in clips_seen(resumed)} == {"0.mp4", "1.mp4"}
    assert np.allclose(steps_of(resumed, "loss"), steps_of(unbroken, "loss"), rtol=1e-3)
    assert resumed.result["val_loss"] == pytest.approx(unbroken.result["val_loss"], rel=1e-3)
