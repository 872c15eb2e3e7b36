"""Each backend class describes its strategy, and estimates its memory, without being started."""

import pytest
import torch

import vidtune
from vidtune import UserError
from vidtune.denoiser.precision import Precision
from vidtune.distributed.backends import backend_class
from vidtune.distributed.context import DistContext
from vidtune.distributed.memory_layout import ModelSizes, ParameterBytes, PlannedJob, StateBytes

BF16 = Precision(torch.bfloat16, torch.float32, torch.bfloat16, None)
SIZES = ModelSizes(
    all=ParameterBytes(frozen=8000, trainable=4000),
    root=ParameterBytes(frozen=800, trainable=400),
    block=ParameterBytes(frozen=720, trainable=360),
    optimizer=8000,
    largest=100,
    largest_trainable=100,
    dequantized_block=0,
)


def layout_of(*overrides, world_size=4, local_world_size=4):
    config = vidtune.compose("model=wan1_3b", "select=lora", "ema.decay=0.99", *overrides)
    job = PlannedJob(config, BF16, SIZES, world_size, local_world_size, gpu=True, accumulates=True)
    return backend_class(config).memory_layout(job)


@pytest.mark.parametrize(
    ("strategy", "shards_state", "shards_parameters", "gathers_each_layer"),
    [
        ("ddp", False, False, False),
        ("zero2", True, False, False),
        ("zero3", True, True, True),
        ("fsdp", True, True, False),
    ],
)
def test_a_backend_says_what_it_shards(strategy, shards_state, shards_parameters, gathers_each_layer):
    config = vidtune.compose("model=wan1_3b", f"strategy={strategy}")
    backend = backend_class(config)
    assert backend.shards_state == shards_state
    assert backend.shards_parameters(config) == shards_parameters
    assert backend.gathers_each_layer(config) == gathers_each_layer


@pytest.mark.parametrize(
    ("strategy", "device", "host"),
    [
        ("ddp", StateBytes(weights=12000, optimizer=8000, ema=4000), StateBytes()),
        ("fsdp", StateBytes(3000, 1000, 2000, 1000), StateBytes()),
        ("fsdp_offload", StateBytes(), StateBytes(3000, 1000, 2000, 1000)),
        # ZeRO's optimizer also holds a copy of its share of the trainable weights.
        ("zero1", StateBytes(12000, 4000, 3000, 1000), StateBytes()),
        # Offloaded, it has a second copy for staging the weights, and a buffer for the largest gradient.
        ("zero2_offload", StateBytes(weights=12000), StateBytes(0, 2100, 4000, 1000)),
        ("zero3", StateBytes(3000, 1000, 3000, 1000), StateBytes()),
        ("zero3_offload", StateBytes(), StateBytes(3000, 2000, 3000, 1000)),
    ],
)
def test_a_strategy_divides_the_state_among_four_ranks(strategy, device, host):
    layout = layout_of(f"strategy={strategy}")
    assert (layout.device, layout.host) == (device, host)


def test_fsdp_shards_within_a_node_by_default():
    assert layout_of("strategy=fsdp", world_size=8, local_world_size=2).device.weights == 6000


def test_block_swap_keeps_two_blocks_of_frozen_weights_on_the_device():
    layout = layout_of("memory.stream_frozen=true")
    assert (layout.device.weights, layout.host.weights) == (4000 + 800 + 2 * 720, 7200)


def test_stepping_in_the_backward_pass_is_not_planned_for_several_ranks():
    with pytest.raises(UserError, match="no time to average gradients"):
        layout_of("memory.step_in_backward=true", "train.batch_size=1", "optim.max_grad_norm=0")


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "zero3"])
def test_constructing_a_backend_starts_no_process_group(strategy, monkeypatch):
    started = []
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda *args, **kwargs: started.append(args))
    config = vidtune.compose("model=wan1_3b", f"strategy={strategy}")
    backend_class(config)(config, DistContext(torch.device("cpu")), BF16)
    assert not started
