"""The plan knows which datasets need the encoders during training, and what each keeps in host memory."""

import pytest

from layouts import write_tar
from vidtune.config.schema import DataConfig
from vidtune.jobs import cache
from vidtune.planning.datasets import measure_data
from vidtune.planning.plan import machine_for
from vidtune.planning.planner import Planner

CLIP_BYTES = 10_000


def write_shards(folder, shards, clips):
    folder.mkdir()
    members = {f"{number:04d}.mp4": bytes(CLIP_BYTES) for number in range(clips)}
    for shard in range(shards):
        write_tar(folder / f"{shard:05d}.tar", members)
    return folder


def measure(source, path, ranks=1, **keys):
    return measure_data(DataConfig(source=source, path=str(path), **keys), 4, ranks)


def planned(config):
    plan = Planner.open(config, machine_for(config)).plan(config)
    return {(item.phase, item.name) for item in plan.items}


@pytest.mark.parametrize("source", ["webvid", "webdataset"])
def test_shards_of_videos_need_the_encoders_and_a_shuffle_buffer(tmp_path, source):
    data = (source, write_shards(tmp_path / "shards", 4, 20))
    whole = measure(*data, shuffle_buffer=32)
    assert whole.encodes_while_training
    assert whole.shuffle_buffer == 32 * CLIP_BYTES
    assert measure(*data, shuffle_buffer=32, ranks=2).shuffle_buffer == 16 * CLIP_BYTES
    # A block never reaches into the next tar shard.
    assert measure(*data, shuffle_buffer=4096).shuffle_buffer == pytest.approx(80 * CLIP_BYTES, rel=0.3)


@pytest.mark.parametrize("path", ["absent", "https://example.invalid/0.tar"])
def test_shards_that_are_not_here_are_planned_as_videos(path):
    data = measure("webdataset", path)
    assert data.encodes_while_training
    assert data.shuffle_buffer > 0


def test_the_index_of_a_csv_file_grows_with_its_rows(tmp_path):
    sizes = []
    for rows in (20_000, 60_000):
        lines = [f"{number:07d},a caption that is as long as the others,000001_000050\n" for number in range(rows)]
        (tmp_path / "results_train.csv").write_text("".join(["videoid,name,page_dir\n", *lines]))
        data = measure("webvid", tmp_path)
        assert not data.encodes_while_training
        sizes.append(data.index_file + data.rows)
    assert sizes[1] == pytest.approx(3 * sizes[0], rel=0.01)
    assert sizes[0] > 8 * 20_000


@pytest.mark.slow
def test_a_plan_has_the_encoders_only_where_the_job_does(jobs, tmp_path):
    shards = write_shards(tmp_path / "shards", 1, 4)
    of_videos = planned(jobs.config("wan_t2v", "data=webvid", f"data.path={shards}"))
    assert {("training", "vae"), ("training", "text_encoder"), ("training", "shuffle buffer")} <= of_videos

    cache.run(jobs.config("wan_t2v", f"data.shards_out={tmp_path / 'encoded'}"))
    encoded = planned(jobs.config("wan_t2v", "data=webdataset", f"data.path={tmp_path / 'encoded'}"))
    assert ("training", "shuffle buffer") in encoded
    assert not {name for _, name in encoded} & {"vae", "text_encoder"}
