"""The plan of a run that trains both Wan 2.2 experts."""

import pytest
import torch

import vidtune
from harness import ready_job
from vidtune.config.validate import with_overrides
from vidtune.memory import idle_experts
from vidtune.planning.plan import GIB, machine_for
from vidtune.planning.planner import Planner
from vidtune.planning.search import StrategySearch

OFFLOAD = "memory.offload_idle_expert=true"


def held_bytes(tensors):
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


@pytest.mark.parametrize("overrides", [(), (OFFLOAD,)], ids=str)
@pytest.mark.exhaustive
def test_the_plan_counts_what_the_device_and_the_host_really_hold(jobs, monkeypatch, overrides):
    buffers = []

    def recording(shape, dtype, device):
        buffers.append(torch.empty(shape, dtype=dtype))
        return buffers[-1]

    monkeypatch.setattr(idle_experts, "pinned", recording)
    settings = ("model.options.expert=both", "select=lora", "ema.decay=0.9", "validation.enabled=false")
    config = jobs.config("wan_t2v_two_experts", *settings, *overrides)
    job = ready_job(config)
    model = job.load_denoiser()
    trainer = job.build_trainer(model)  # Its trial steps exchange the experts twice.
    planner = Planner.open(config, machine_for(config))
    layout = planner.layout(config)

    # The plan counts buffers among the frozen weights. They are tiny in a real model, but not in a miniature.
    one_experts_buffers = held_bytes(model["transformer"].buffers())
    on_device = one_experts_buffers * (1 if overrides else 2) + held_bytes(model.parameters())
    assert layout.device.weights == on_device
    assert layout.device.ema == held_bytes(trainer.ema.shards.values())
    assert planner._checkpoint_bytes(config) == pytest.approx(sum(trainer.checkpointer.state.sizes()), rel=0.01)
    if overrides:
        one_expert = held_bytes(one for one in model.parameters() if not one.requires_grad)
        planned = layout.idle_experts - one_experts_buffers
        assert one_expert <= held_bytes(buffers) <= planned < 2 * one_expert
    else:
        assert layout.idle_experts == len(buffers) == 0


@pytest.mark.exhaustive
def test_auto_fits_both_experts_on_24_gib_by_offloading_a_quantized_one():
    config = vidtune.compose(
        *("model=wan22_a14b", "model.options.expert=both", "select=lora", "precision=fp8", "train.batch_size=1"),
        *("data.size=[480,832]", "data.frames=17", "strategy=auto", "hardware.gpu_gib=24", "hardware.host_gib=32"),
        "memory.checkpointing=all",
    )
    planner = Planner.open(config, machine_for(config))
    found = StrategySearch(planner, config, keep=True).fastest()
    assert OFFLOAD in found.overrides
    assert not planner.plan(with_overrides(found.config, ["memory.offload_idle_expert=false"])).fits
    sampling = {item.name: item for item in planner.sampling(found.config) if item.phase == "sampling"}
    idle = sampling["the idle expert, offloaded"]
    assert idle.where == "host" and idle.size / GIB == pytest.approx(14, abs=0.5)
    assert not any("other expert" in name for name in sampling)
