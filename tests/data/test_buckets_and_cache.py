import itertools
import math
import random
import shutil
from collections import Counter

import pytest
import torch

import vidtune
from harness import CARDS, largest_difference, trained_weights, write_clip
from layouts import dataset
from vidtune import Bucket, Geometry
from vidtune.config.schema import DataConfig
from vidtune.data import video
from vidtune.data.buckets import Buckets
from vidtune.training.dataloader import split_batch

WAN = Geometry(frame_step=4, size_multiple=16)


@pytest.fixture
def own(jobs, tmp_path):
    """Overrides for a private copy of the clips, and a private cache."""
    shutil.copytree(jobs.clips, tmp_path / "clips")
    return f"data.path={tmp_path / 'clips'}", f"data.cache_dir={tmp_path / 'cache'}", "data.variants=1", "train.steps=5"


def entries(tmp_path):
    return Counter(path.parents[1].name for path in (tmp_path / "cache").rglob("*.safetensors"))


def test_generated_buckets_are_legal_and_no_larger_than_asked():
    chance = random.Random(0)
    for _ in range(100):
        geometry = Geometry(chance.choice([1, 4, 8]), chance.choice([16, 32, 64]))
        size, frames = [chance.randint(20, 1400), chance.randint(20, 1400)], chance.randint(1, 150)
        buckets = Buckets(DataConfig(size=size, frames=frames), geometry).all
        for bucket in buckets:
            assert (bucket.frames - 1) % geometry.frame_step == 0 and bucket.frames <= frames
            assert bucket.height % geometry.size_multiple == bucket.width % geometry.size_multiple == 0
            assert 0 < math.prod(bucket) <= math.prod(buckets[0])


@pytest.mark.parametrize(
    ("video", "bucket"),
    [
        ((300, 1080, 1920), (81, 480, 832)),
        ((81, 1920, 1080), (81, 832, 480)),
        ((80, 500, 500), (61, 624, 624)),
        ((8, 480, 832), None),
    ],
)
def test_a_video_gets_the_nearest_shape_at_the_longest_length(video, bucket):
    assert Buckets(DataConfig(size=[480, 832], frames=81), WAN).choose(*video) == bucket


def test_illegal_sizes_are_snapped_with_a_notice():
    buckets = Buckets(DataConfig(size=[480, 832], frames=81, buckets=[[144, 480, 842]]), WAN)
    assert buckets.all == [Bucket(141, 480, 848)]
    assert "144×480×842 becomes 141×480×848" in buckets.notices[0]


@pytest.mark.parametrize("batch_size", [1, 2, 3, 7])
@pytest.mark.slow
def test_every_clip_is_drawn_once_an_epoch_in_an_order_of_the_seed(jobs, batch_size):
    def names(*overrides):
        draws = itertools.chain.from_iterable(dataset(jobs, *overrides).order.steps(20))
        return [draw.item.entry.path.name for draw in itertools.islice(draws, 20)]

    drawn = names(f"train.batch_size={batch_size}")
    assert all(len(set(drawn[start : start + 5])) == 5 for start in range(0, 20, 5))
    assert drawn == names("train.batch_size=4") != names("train.seed=1")


@pytest.mark.slow
def test_a_step_holds_clips_of_like_length(jobs, tmp_path):
    for number in range(32):
        write_clip(tmp_path / "mixed" / f"{number}.mp4", "a clip", frames=(5, 17)[number % 2], seed=number)

    def steps(batch_size, count):
        settings = (f"data.path={tmp_path / 'mixed'}", "data.frames=17", f"train.batch_size={batch_size}")
        return list(dataset(jobs, *settings, "data.holdout=0").order.steps(count))

    lengths = [{draw.item.bucket.frames for draw in step} for step in steps(4, 16)]
    assert all(len(some) == 1 for some in lengths) and lengths[:8] != sorted(lengths[:8], key=min)
    for batch_size in (3, 4, 5, 7):
        names = [draw.item.entry.path.name for step in steps(batch_size, 32) for draw in step]
        assert all(len(set(names[start : start + 32])) == 32 for start in (0, 32, 64))
        assert steps(batch_size, 3) == steps(batch_size, 9)[:3]


@pytest.mark.slow
def test_a_step_splits_into_equal_numbers_of_same_shape_calls(jobs):
    steps = [next(dataset(jobs, f"train.batch_size={size}").order.steps(1)) for size in (1, 5, 8)]
    for draws, micro_batch, ranks in itertools.product(steps, [1, 2, 8], [1, 2, 3]):
        shares = split_batch(draws, micro_batch, ranks)
        groups = [group for share in shares for group in share]
        assert len(shares) == ranks and len(set(map(len, shares))) == 1
        assert sorted(draw.key for group in groups for draw in group) == [draw.key for draw in draws]
        assert all(len(group) <= micro_batch and len({draw.item.bucket for draw in group}) <= 1 for group in groups)


def test_windows_are_resampled_by_time(jobs, tmp_path):
    (tmp_path / "cards").mkdir()
    shutil.copy(CARDS / "plain.mp4", tmp_path / "cards")
    data = dataset(jobs, f"data.path={tmp_path / 'cards'}", "data.size=[96,192]", "data.cache=false", "data.variants=2")
    store, shown = data.store, set()
    for draw in itertools.chain.from_iterable(data.order.steps(5)):
        # The middle row of a card spells its number in binary, and there are 24 cards to a second.
        bits = store.fetch(draw).clip.pixels[:, 48, 12::24, 0] > 127
        shown.add(tuple(int("".join(str(int(bit)) for bit in row), 2) for row in bits))
    assert shown == {tuple(range(0, 25, 3)), tuple(range(21, 46, 3))}


@pytest.mark.slow
def test_only_what_the_run_draws_is_cached(jobs, own, tmp_path):
    jobs.train("wan_t2v", *own, "train.steps=1", "train.condition_dropout=0")
    assert entries(tmp_path) == {"text": 2, "video": 2}


@pytest.mark.slow
def test_a_change_encodes_only_what_changed(jobs, own, tmp_path, folder_of):
    def encode(*overrides):
        before = entries(tmp_path)
        dataset(jobs, *own, "train.condition_dropout=0", *overrides).precompute()
        return entries(tmp_path) - before

    clips = tmp_path / "clips"
    assert encode() == {"text": 5, "video": 5}
    assert encode("train.seed=3", "select=lora", "precision=bf16") == {}
    (clips / "sub").mkdir()
    for suffix in (".mp4", ".txt"):
        (clips / f"0{suffix}").rename(clips / "sub" / f"1{suffix}")
    assert encode() == {}
    (clips / "1.txt").write_text("another caption")
    assert encode() == {"text": 1}
    write_clip(clips / "2.mp4", None, seed=99)
    assert encode() == {"video": 1}
    for seed, name in enumerate("ab", start=50):
        write_clip(clips / name / "1.mp4", "another caption", seed=seed)
    assert encode() == {"video": 2}
    other = shutil.copytree(folder_of("wan_t2v"), tmp_path / "other")
    assert encode(f"model.path={other}") == {}
    weights = other / "vae" / "diffusion_pytorch_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"\1\0\0\0")
    assert encode(f"model.path={other}") == {"video": 7}


@pytest.mark.slow
def test_a_warm_cache_loads_no_encoder(jobs, own):
    dataset(jobs, *own, miniature="wan_i2v").precompute()
    warm, loaded = dataset(jobs, *own, miniature="wan_i2v"), []
    warm.encoder.adapter.parts.load = loaded.append
    store = warm.store
    assert warm.precompute() == 0
    assert all(store.finish(store.fetch(draw)) for step in warm.order.steps(5) for draw in step)
    assert loaded == []


@pytest.mark.slow
def test_damaged_entries_are_encoded_again(jobs, own, tmp_path):
    first = jobs.train("wan_t2v", *own)
    flipped, cut, *_ = sorted((tmp_path / "cache").glob("*/video/*/*.safetensors"))
    whole = flipped.read_bytes()
    flipped.write_bytes(whole[:-50] + bytes([whole[-50] ^ 1]) + whole[-49:])
    cut.write_bytes(cut.read_bytes()[:100])
    assert largest_difference(trained_weights(first), trained_weights(jobs.train("wan_t2v", *own))) == 0
    assert flipped.read_bytes() == whole


@pytest.mark.slow
def test_unusable_videos_are_skipped_named_and_counted(jobs, own, tmp_path, capsys):
    clips = tmp_path / "clips"
    (clips / "page.mp4").write_text("<html>")
    (clips / "._0.mp4").write_text("a resource fork")
    write_clip(clips / "short [red].MP4", "two frames", frames=2)
    write_clip(clips / "silent.mp4", None)
    run, said = jobs.train("wan_t2v", *own), capsys.readouterr().out
    assert set(run.result["skipped"]) == {str(clips / "page.mp4"), str(clips / "short [red].MP4")}
    assert "short [red].MP4: it has 2 frames" in said and "8 videos, 2 skipped" in said
    assert "without a caption" in said and "silent.mp4" in said


@pytest.mark.slow
def test_a_folder_with_nothing_to_train_on_is_explained(jobs, tmp_path):
    (folder := tmp_path / "mine").mkdir()
    with pytest.raises(vidtune.UserError, match="holds no videos"):
        jobs.train("wan_t2v", f"data.path={folder}")
    write_clip(folder / "a.mp4", None, frames=2)
    with pytest.raises(vidtune.UserError, match="None of the 1 videos is usable"):
        jobs.train("wan_t2v", f"data.path={folder}")
    write_clip(folder / "a.mp4", None)
    with pytest.raises(vidtune.UserError, match="No video has a caption"):
        jobs.train("wan_t2v", f"data.path={folder}")
    assert jobs.train("svd_i2v", f"data.path={folder}").result["status"] == "completed"


@pytest.mark.slow
def test_overlapping_windows_are_decoded_once_and_cached_as_if_alone(jobs, tmp_path, monkeypatch):
    write_clip(tmp_path / "long" / "0.mp4", "a clip", frames=24)
    settings = (f"data.path={tmp_path / 'long'}", "train.steps=12", f"data.cache_dir={tmp_path / 'cache'}")
    data, alone = dataset(jobs, *settings), dataset(jobs, *settings, "data.cache=false")
    read, lengths = video.read, []
    monkeypatch.setattr(video, "read", lambda path, times, *how: lengths.append(len(times)) or read(path, times, *how))
    data.precompute()
    assert sorted(lengths) == [14, 14]
    draws = {draw.start: draw for step in data.order.steps(12) for draw in step}
    assert sorted(draws) == [0, 5, 10, 15]
    for draw in draws.values():
        assert torch.equal(data.store.fetch(draw).tensors["mean"], alone.store.finish(alone.store.fetch(draw))["mean"])


@pytest.mark.slow
def test_a_rehearsal_is_told_the_largest_bucket_and_whether_encoders_will_run(jobs, tmp_path):
    settings = ("data.frames=17", f"data.cache_dir={tmp_path / 'cache'}")
    brief, long = (dataset(jobs, *settings, f"train.steps={steps}") for steps in (3, 99_999_999))
    assert brief.largest_drawn_bucket() == long.largest_drawn_bucket() == (9, 32, 32)
    assert brief.needs_encoding() and long.needs_encoding()
    assert brief.precompute() and not brief.needs_encoding()
