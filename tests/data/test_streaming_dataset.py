"""Tar shards: order, ranks, resuming, the network, damage, and pre-encoding."""

import itertools
import json
import os
import random
import tarfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

import vidtune
from harness import CARDS, dataloader, forked_command, largest_difference, trained_weights
from layouts import dataset, write_tar
from vidtune.data.streams.dataset import StreamOrder
from vidtune.data.streams.tar import MAX_SAMPLE_BYTES, read_samples
from vidtune.distributed.context import DistContext
from vidtune.jobs import cache


def write_shards(jobs, folder, counts):
    numbers = itertools.count()
    for shard, count in enumerate(counts):
        members = {}
        for number in itertools.islice(numbers, count):
            members |= {f"{number}.mp4": (jobs.clips / f"{number % 5}.mp4").read_bytes(), f"{number}.txt": str(number)}
        write_tar(folder / f"{shard:02d}.tar", members)
    return "data=webdataset", f"data.path={folder}"


@pytest.fixture
def shards(jobs, tmp_path):
    return write_shards(jobs, tmp_path / "shards", [4, 2, 3])


def streamed(data, steps):
    order = StreamOrder(data.sources.streams, data.choices)
    return order.steps(range(1, steps + 1), range(data.choices.batch_size), {})


def captions(data, steps):
    return [draw.item.entry.captions[0] for batch, _ in streamed(data, steps) for draw in batch]


def resumed(data, position):
    loader = dataloader(data)
    loader.load_state_dict(position)
    return loader


def on_threads(work, count, cp_size):
    """Call `work` with each rank's context. The ranks are threads, with the one collective that a data loader needs."""
    meeting, offered = threading.Barrier(count, timeout=120), [()] * count
    turn = threading.Lock()  # transformers cannot load two models at once.

    class OnThreads(DistContext):
        def all_reduce_max(self, *numbers):
            turn.release()
            offered[self.rank] = numbers
            meeting.wait()
            largest = [max(values) for values in zip(*offered, strict=True)]
            meeting.wait()
            turn.acquire()
            return largest

    def run(rank):
        with turn:
            return work(OnThreads(torch.device("cpu"), rank, count, cp_size))

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def contents(step):
    return {
        draw.key: row.sum().item()
        for batch in step
        for draw, row in zip(batch.specs, batch.tensors["noisy"], strict=False)
    }


@pytest.fixture
def server(tmp_path):
    """Serves the shards. Each fault in `faults` spoils one answer."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            served.requests.append(self.path)
            path, fault = tmp_path / "shards" / self.path[1:], served.faults.pop(0) if served.faults else None
            if fault == "busy" or not path.exists():
                return self.send_error(503 if fault else 404)
            start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if served.ranges else 0
            body = path.read_bytes()[start:]
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:3000] if fault == "drop" else body)

        def log_message(self, *arguments):
            pass

    served = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    served.requests, served.faults, served.ranges = [], [], True
    served.path = f"data.path='http://127.0.0.1:{served.server_port}/{{00..02}}.tar'"
    threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
    yield served
    served.shutdown()
    served.server_close()


@pytest.mark.parametrize("seed", range(6))
def test_each_clip_is_in_each_epoch_once_for_any_shards_and_batch(jobs, tmp_path, seed):
    chance = random.Random(seed)
    counts, substreams = [chance.randint(1, 4) for _ in range(chance.randint(1, 5))], chance.randint(1, 7)
    overrides = (f"train.batch_size={substreams}", f"data.shuffle_buffer={chance.randint(1, 20)}", f"train.seed={seed}")
    data = dataset(jobs, *write_shards(jobs, tmp_path / "shards", counts), *overrides)
    units, epochs = len(counts) * -(-substreams // len(counts)), {0: [], 1: []}
    for batch, places in streamed(data, 1000):
        reached = [
            (places[f"0:{substream}"].units * substreams + substream) // units for substream in range(substreams)
        ]
        for epoch, draw in zip(reached, batch, strict=True):
            epochs.get(epoch, []).append(int(draw.item.entry.captions[0]))
        if min(reached) > 1:
            break
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(sum(counts)))


@pytest.mark.slow
def test_every_way_to_name_shards_gives_the_order_of_the_seed(jobs, shards, server, tmp_path):
    expected = captions(dataset(jobs, *shards), 6)
    for path in (f"data.path='{tmp_path}/shards/{{00..02}}.tar'", f"data.path='{tmp_path}/sh*/*.tar'", server.path):
        assert captions(dataset(jobs, *shards, path), 6) == expected
    assert captions(dataset(jobs, *shards, "train.seed=1"), 6) != expected


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.slow
def test_a_failing_network_changes_nothing(jobs, shards, server, ranges):
    server.faults, server.ranges = ["drop", "busy", "drop"], ranges
    data = dataset(jobs, *shards, server.path)
    assert captions(data, 6) == captions(dataset(jobs, *shards), 6)
    assert server.faults == [] and data.report_skipped() == {}


@pytest.mark.slow
def test_a_server_that_stays_down_or_lacks_the_shard_stops_the_run(jobs, shards, server, tmp_path):
    server.faults = ["busy"] * 2
    with pytest.raises(vidtune.UserError, match=r"00\.tar failed 2 times in a row \(HTTP 503\)"):
        dataset(jobs, *shards, server.path, "data.retries=1").describe()
    (tmp_path / "shards" / "00.tar").unlink()
    with pytest.raises(vidtune.UserError, match="HTTP 404"):
        dataset(jobs, *shards, server.path).describe()


@pytest.mark.slow
def test_training_from_a_url_opens_only_the_shards_it_needs(jobs, server, tmp_path):
    shards = write_shards(jobs, tmp_path / "shards", [2] * 30)
    run = jobs.train("wan_t2v", *shards, server.path.replace("02", "29"), "run.export=false", "data.holdout=0")
    assert len(run.metrics) == 2 and len(set(server.requests)) <= 3


@pytest.mark.slow
def test_a_urls_password_stays_out_of_the_run_folder_and_may_change(jobs, shards, server):
    def train(password, steps):
        path = server.path.replace("://", f"://me:{password}@")
        return jobs.train("wan_t2v", "data=webdataset", path, f"train.steps={steps}", f"run.dir={jobs.folder / 'run'}")

    train("first-secret", 1)
    run = train("second-secret", 2)
    assert "data.path" not in run.result["resumes"][0]["changed"]
    assert not any(b"-secret" in file.read_bytes() for file in run.dir.rglob("*") if file.is_file())


@pytest.mark.slow
def test_ranks_share_each_step_and_make_equal_numbers_of_calls(jobs, tmp_path):
    overrides = (*write_shards(jobs, tmp_path / "shards", [2]), "train.batch_size=3", "train.micro_batch=1")
    alone = list(dataloader(dataset(jobs, *overrides)))
    for ranks, cp_size in ((2, 1), (4, 1), (4, 2)):
        shares = on_threads(lambda dist: list(dataloader(dataset(jobs, *overrides, dist=dist))), ranks, cp_size)
        for whole, *parts in zip(alone, *shares, strict=True):
            assert len(set(map(len, parts))) == 1
            assert sorted(pair for part in parts for pair in contents(part).items()) == sorted(
                [*contents(whole).items()] * cp_size
            )


@pytest.mark.parametrize("kind", ["shards", "folder"])
@pytest.mark.slow
def test_a_position_resumes_exactly(jobs, shards, kind):
    overrides = ("train.steps=7", *((*shards, "data.shuffle_buffer=4") if kind == "shards" else ()))
    loader = dataloader(dataset(jobs, *overrides))
    steps = [(contents(step), json.dumps(loader.state_dict())) for step in loader]
    for stop in (1, 3, 4):
        rest = resumed(dataset(jobs, *overrides), json.loads(steps[stop][1]))
        assert list(map(contents, rest)) == [step for step, _ in steps[stop + 1 :]]
    if kind == "shards":
        with pytest.raises(vidtune.UserError, match="cannot go on"):
            resumed(dataset(jobs, *overrides, "train.batch_size=3"), json.loads(steps[0][1]))


def test_odd_members_are_used_or_named(jobs, tmp_path):
    clip, still = (jobs.clips / "0.mp4").read_bytes(), (CARDS / "exif_6.jpg").read_bytes()
    members = {"./c.v1.mp4": clip, "./c.v1.txt": "one", "./c.v2.MP4": clip, "./c.v2.txt": "two", "./._d.mp4": "fork"}
    members |= {"d.mp4": still, "d.json": '{"caption": "still"}', "e.pkl": b"\x80\x04N.", "f.mp4": "<html>"}
    data = dataset(jobs, "data=webdataset", f"data.path={write_tar(tmp_path / 'a.tar.gz', members)}")
    assert set(captions(data, 6)) == {"one", "two", "still"}
    assert {name.rpartition("/")[2] for name in data.report_skipped()} == {"e", "f.mp4"}


@pytest.mark.parametrize("extra", [0, 700])
def test_a_cut_shard_gives_what_it_has_and_is_named(jobs, shards, tmp_path, extra):
    with tarfile.open(path := tmp_path / "shards" / "00.tar") as archive:
        os.truncate(path, archive.getmember("3.mp4").offset + extra)
    data = dataset(jobs, *shards)
    assert set(captions(data, 12)) == set("0145678")
    assert "cut off" in data.report_skipped()[str(path)] and f"{path}/2" in data.report_skipped()


def test_an_oversized_member_is_refused_unread(tmp_path):
    header = tarfile.TarInfo("a.mp4")
    header.size = MAX_SAMPLE_BYTES + 1
    (tmp_path / "a.tar").write_bytes(header.tobuf())
    assert "over the limit of 2 GiB" in next(read_samples(str(tmp_path / "a.tar"), 0)).problem


def test_shards_with_nothing_usable_stop_the_run(jobs, tmp_path):
    path = write_tar(tmp_path / "a.tar", {"a.mp4": "<html>"})
    with pytest.raises(vidtune.UserError, match=r"None of the clips.*a\.mp4: it is not a video"):
        captions(dataset(jobs, "data=webdataset", f"data.path={path}", "data.max_skipped=1"), 1)


@pytest.mark.slow
def test_pre_encoded_shards_train_to_the_same_weights_with_no_encoder(jobs, shards, tmp_path):
    usual, out = ("data.variants=2", "train.condition_dropout=0.4", "run.export=false"), tmp_path / "encoded"

    def encode(*overrides):
        return cache.run(jobs.config("wan_i2v", *shards, *usual, f"data.shards_out={out}", *overrides))["encoded"]

    assert [encode("data.machines=2", "data.machine=1"), encode("data.machines=2"), encode()] == [2, 7, 0]
    usual += ("data=webdataset", "train.steps=4")
    job, _, _ = jobs.live("wan_i2v", *usual, f"data.path={out}")
    assert largest_difference(trained_weights(job.run), trained_weights(jobs.train("wan_i2v", *shards, *usual))) == 0
    data = dataset(jobs, *usual, f"data.path={out}", miniature="wan_i2v")
    assert len(list(dataloader(data))) == 4 and not data.encoder.loaded
    with pytest.raises(vidtune.UserError, match=r"another data.variants \(2 there, 3 here\)"):
        dataset(jobs, *usual, f"data.path={out}", "data.variants=3", miniature="wan_i2v").describe()
    with pytest.raises(vidtune.UserError, match=r"another \w+ encoder"):
        dataset(jobs, *usual, f"data.path={out}", miniature="cogvideox_t2v").describe()


@pytest.mark.slow
def test_a_folder_is_packed_into_shards_and_a_damaged_sample_skipped(jobs, tmp_path):
    usual, out = ("data.variants=1", "train.condition_dropout=0"), tmp_path / "encoded"
    assert cache.run(jobs.config("wan_t2v", *usual, f"data.shards_out={out}"))["encoded"] == 5
    with tarfile.open(path := next(out.iterdir())) as archive, path.open("r+b") as file:
        member = next(member for member in archive if member.name.startswith("000003") and "safe" in member.name)
        file.seek(member.offset_data + member.size // 2)
        file.write(b"damage")
    data = dataset(jobs, *usual, "data=webdataset", f"data.path={out}", "train.steps=6")
    used = Counter(draw.caption for step in dataloader(data) for batch in step for draw in batch.specs)
    assert len(used) == 4 and list(data.report_skipped()) == [str(jobs.clips / "3.mp4")]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "zero3"])
@pytest.mark.exhaustive
def test_two_processes_on_one_damaged_shard_equal_one(jobs, strategy, tmp_path):
    members = {f"{n}{path.suffix}": path.read_bytes() for n in range(5) for path in sorted(jobs.clips.glob(f"{n}.*"))}
    path = write_tar(tmp_path / "a.tar", members | {"x.mp4": "<html>"})
    settings = ("data=webdataset", f"data.path={path}", "train.steps=4", "train.batch_size=5", "train.micro_batch=2")
    settings += ("optim.eps=1e-4", "run.export=false")
    forked_command(*jobs.overrides("wan_t2v", *settings, f"strategy={strategy}", "strategy.processes=2"), cwd=tmp_path)
    two = vidtune.Run(jobs.folder / "run0")
    assert largest_difference(trained_weights(jobs.train("wan_t2v", *settings)), trained_weights(two)) < 5e-6
    assert list(two.result["skipped"]) == [f"{path}/x.mp4"]


@pytest.mark.exhaustive
def test_the_trial_of_token_routing_takes_its_clips_from_the_shards(jobs, shards):
    auto = ("select=lora", "speed.shortcuts=auto", "speed.token_routing=0.5", "model.adapter=routed_models.Flat")
    run = jobs.train("wan_t2v", *shards, *auto, "data.buckets=[[64,64]]")
    assert run.result["shortcuts"] == ["speed.token_routing=0.5"]
    assert [line["token_routing"] for line in run.metrics if "loss" in line] == [0.5, 0.5]
