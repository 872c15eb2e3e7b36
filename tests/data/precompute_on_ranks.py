"""One rank of `test_shared_precompute.py`. It prepares each case's data, and writes down what this rank had to do."""

import dataclasses
import json
import sys
from pathlib import Path

import torch

import vidtune
from vidtune.data import cache, video
from vidtune.distributed.context import DistContext
from vidtune.evaluation.held_out import prepare_held_out_loss
from vidtune.models.encoders import ModelEncoder
from vidtune.models.factory import open_adapter
from vidtune.training.dataset import TrainingDataset

calls = {"hashed": [], "probed": [], "encoded": []}


def watch(owner, name, kind, describe):
    function = getattr(owner, name)
    setattr(owner, name, lambda *arguments: calls[kind].append(describe(*arguments)) or function(*arguments))


def prepare(case, world):
    node = case["nodes"][world.rank]
    local_rank = case["nodes"][: world.rank].count(node)
    dist = dataclasses.replace(world, local_rank=local_rank, local_world_size=case["nodes"].count(node))
    config = vidtune.compose(*(text.replace("NODE", str(node)) for text in case["overrides"]))
    adapter = open_adapter(config.model)
    try:
        data = TrainingDataset.open(config, adapter, dist)
    except vidtune.UserError as error:
        return {"error": str(error)}
    data.describe()
    held_out = [item.entry.path.name for item in data.sources.held_out(4)]
    if case["validate"]:
        prepare_held_out_loss(config, adapter, dist, data.sources, data.store, data.memo)
    data.needs_encoding()
    data.precompute()
    specs = [spec for step in data.order.steps(config.train.steps) for spec in step]
    return {
        **calls,
        "held_out": held_out,
        "order": [str(spec.item.entry.path) for spec in specs],
        "missing": [stage for spec in specs if data.store.cache for stage in data.store.fetch(spec).missing],
        "skipped": sorted({Path(name).name for name in data.report_skipped()}),
    }


if __name__ == "__main__":
    watch(cache, "_hash_file", "hashed", lambda path: "/".join(path.parts[-2:]))
    watch(video, "probe", "probed", lambda path: path.name)
    watch(ModelEncoder, "encode_text", "encoded", lambda _, caption: caption)
    watch(ModelEncoder, "encode_clip", "encoded", lambda _, stage, clip: f"{stage} {clip.key}")
    world = DistContext.initialize()
    for name, case in json.loads(Path(sys.argv[1]).read_text()).items():
        for seen in calls.values():
            seen.clear()
        Path(f"{name}-{world.rank}.json").write_text(json.dumps(prepare(case, world)))
    torch.distributed.destroy_process_group()
