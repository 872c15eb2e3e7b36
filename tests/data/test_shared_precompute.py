"""Ranks divide the hashing, the probing and the encoding, whether their nodes share a cache or not."""

import json
import shutil
from pathlib import Path

import pytest

from forking import Fork
from harness import ROOT, Jobs, write_clip
from layouts import dataset

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("shared_precompute")]

CLIPS = 12
# The node of each rank, and the overrides that differ, in which NODE stands for a rank's node.
CASES = {
    "shared cache": ([0, 1, 2], ["data.cache_dir=shared"]),
    "own caches": ([0, 0, 1], ["data.cache_dir=unevenNODE"]),
    "own caches and copies": ([0, 1, 2], ["data.cache_dir=ownNODE", "data.path=copyNODE/clips"]),
    "no cache": ([0, 0, 1], ["data.cache=false"]),
    "validation": ([0, 0, 1], ["data.cache_dir=validatedNODE"]),
    "short copy": ([0, 0, 3], ["data.path=copyNODE/clips"]),
}


@pytest.fixture(scope="module")
def done(tmp_path_factory, folder_of):
    """What each rank did in each case, and what one process finds by itself."""
    folder = tmp_path_factory.mktemp("ranks")
    clips = folder / "clips"
    for number in range(CLIPS):
        write_clip(clips / f"{number}.mp4", f"clip {number}", seed=number)
    (clips / "page.mp4").write_text("<html>")
    for node in range(4):
        shutil.copytree(clips, folder / f"copy{node}" / "clips")
    (folder / "copy3" / "clips" / "0.mp4").unlink()
    jobs = Jobs(folder, folder_of, clips)
    common = ("train.steps=20", "data.holdout=0.3", "data.variants=1")
    cases = {
        name: {"nodes": nodes, "overrides": jobs.overrides("wan_i2v", *common, *own), "validate": name == "validation"}
        for name, (nodes, own) in CASES.items()
    }
    (folder / "cases.json").write_text(json.dumps(cases))
    script = Path(__file__).with_name("precompute_on_ranks.py")
    with Fork([ROOT / "tests" / "support" / "start_ranks.py", 3, script, "cases.json"], folder) as fork:
        ended = fork.finish()
    assert ended.returncode == 0, ended.stdout[-2000:] + ended.stderr[-6000:]
    results = {name: [json.loads((folder / f"{name}-{rank}.json").read_text()) for rank in range(3)] for name in CASES}
    return results, dataset(jobs, *common, miniature="wan_i2v")


def over_ranks(ranks, kind):
    return [one for rank in ranks for one in rank[kind]]


@pytest.mark.parametrize("case", [name for name in CASES if name != "short copy"])
def test_each_file_is_read_by_one_rank_and_all_agree_with_one_process(done, case):
    results, alone = done
    ranks = results[case]
    for kind in ("hashed", "probed"):
        files = over_ranks(ranks, kind)
        assert len(files) == len(set(files)) and sum(name.endswith(".mp4") for name in files) == CLIPS + 1
        assert all(len(rank[kind]) >= CLIPS // 3 for rank in ranks)
    order = [spec.item.entry.path.name for step in alone.order.steps(20) for spec in step]
    held_out = [item.entry.path.name for item in alone.sources.held_out(4)]
    for rank in ranks:
        assert [Path(path).name for path in rank["order"]] == order and rank["skipped"] == ["page.mp4"]
        assert rank["held_out"] == held_out != []


@pytest.mark.parametrize("case", ["shared cache", "own caches", "own caches and copies"])
def test_each_entry_is_encoded_once_and_reaches_every_node(done, case):
    ranks = done[0][case]
    encoded = over_ranks(ranks, "encoded")
    assert len(encoded) == len(set(encoded)) and all(rank["encoded"] for rank in ranks)
    assert over_ranks(ranks, "missing") == []


def test_a_node_reads_its_own_copy_of_the_dataset(done):
    for node, rank in enumerate(done[0]["own caches and copies"]):
        assert all(f"/copy{node}/" in path for path in rank["order"])


def test_nodes_whose_copies_differ_are_refused(done):
    for rank in done[0]["short copy"]:
        assert "Rank 0 finds 13 clips" in rank["error"] and "rank 2 finds 12" in rank["error"]
