"""Wan 2.2's other expert is read once if the host has room for it, and the plan counts it then."""

import pytest
import torch

from vidtune.distributed.context import DistContext
from vidtune.evaluation.frozen_experts import FrozenExperts
from vidtune.models.factory import open_adapter
from vidtune.planning.plan import GIB, machine_for
from vidtune.planning.planner import Planner
from vidtune.utils.modules import CPU
from vidtune.utils.tensor_files import StoredTensors

EXPERTS = "wan_t2v_two_experts"


@pytest.mark.parametrize("compute", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_an_expert_is_read_once_if_there_is_room_and_predicts_the_same_if_not(jobs, monkeypatch, capsys, compute):
    reads, read = [], StoredTensors.__getitem__
    monkeypatch.setattr(StoredTensors, "__getitem__", lambda self, name: reads.append(name) or read(self, name))

    def three_calls(*overrides):
        config = jobs.config(EXPERTS, *overrides)
        adapter, generator = open_adapter(config.model), torch.Generator().manual_seed(0)
        shapes = adapter.shapes(adapter.geometry().smallest())
        sample = {name: torch.randn(1, *shape, generator=generator) for name, shape in shapes.items()}
        inputs = adapter.denoiser_inputs(sample["mean"], torch.tensor([300.0]), sample, compute)
        experts = FrozenExperts(config, adapter, DistContext(CPU), compute, videos=1)
        reads.clear()
        predictions = torch.stack([experts["transformer_2"](**inputs)[0] for _ in range(3)])
        return predictions, max(map(reads.count, reads)), capsys.readouterr().out.count("no room for transformer_2")

    kept, *with_room = three_calls()
    from_disk, *without_room = three_calls("hardware.host_gib=0.01")
    assert (with_room, without_room) == ([1, 0], [3, 1])
    assert torch.equal(kept, from_disk)


@pytest.mark.slow
def test_the_plan_counts_a_copy_for_each_rank_that_samples_if_they_fit(jobs):
    def planned(*overrides):
        config = jobs.config(EXPERTS, "hardware.gpu=h100", "hardware.gpus=4", "validation.samples=3", *overrides)
        planner = Planner.open(config, machine_for(config))
        items = [item for item in planner.sampling(config) if (item.phase, item.where) == ("sampling", "host")]
        copies = sum(item.size for item in items if "expert" in item.name) / (
            2 * planner.adapter.parts.size("transformer_2")
        )
        return copies, sum(item.size for item in items)

    copies, total = planned()
    assert copies == 3
    assert planned(f"hardware.host_gib={(total - 1) / GIB}")[0] == 0
