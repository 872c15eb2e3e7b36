"""Block swap and activation offload are right even if every copy finishes as late as it may.

On a CPU, `CopyStream` copies at once, so no other test there can notice a missing `wait`.
"""

import gc
import sys
import weakref
from collections import deque
from typing import NamedTuple

import pytest
import torch
from torch import nn

from gradients import Step, relative_difference
from harness import exhaustive
from vidtune.memory import block_swap, offload
from vidtune.memory.gradient_checkpointing import checkpoint_block
from vidtune.utils.modules import CPU, assign

# Every function that calls `CopyStream.wait`.
WAITS = [
    "BlockSwap._swap_in",
    "BlockSwap._free",
    "BlockSwap.__del__",
    "ActivationOffload.unpack",
    "_OffloadedStorage.free_device_memory",
    "_OffloadedStorage.__del__",
]


class Region(NamedTuple):
    """Where a tensor lies. Like a queued CUDA copy, this does not keep the memory from being freed."""

    storage: weakref.ref
    dtype: torch.dtype
    layout: tuple

    @classmethod
    def of(cls, tensor):
        layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
        return cls(weakref.ref(tensor.untyped_storage()), tensor.dtype, layout)

    def tensor(self):
        storage = self.storage()
        if storage is None or not storage.nbytes():
            return None
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.layout)


class LateStream:
    """A `CopyStream` that makes a copy only when it is waited for, and until then leaves NaN in the target."""

    def __init__(self, rig, device):
        self.rig, self.device = rig, device
        self.queue, self.last_ticket = deque(), 0
        rig.streams.append(self)

    @torch.no_grad()
    def copy(self, pairs):
        self.last_ticket += 1
        for target, source in pairs:
            in_use = [region.storage() for _, *regions in self.queue for region in regions]
            if target.is_floating_point() and not any(storage is target.untyped_storage() for storage in in_use):
                target.fill_(torch.nan)
            self.queue.append((self.last_ticket, Region.of(target), Region.of(source)))
        return self.last_ticket

    def wait(self, ticket):
        caller = sys._getframe(1).f_code.co_qualname
        self.rig.callers.add(caller)
        if ticket is not None and caller != self.rig.removed_wait:
            self.run_until(ticket)

    @torch.no_grad()
    def run_until(self, ticket):
        while self.queue and self.queue[0][0] <= ticket:
            _, *regions = self.queue.popleft()
            target, source = (region.tensor() for region in regions)
            if target is None or source is None:
                self.rig.faults.append("memory was freed before its copy ended")  # A `__del__` could not raise this.
            else:
                target.copy_(source)


class Rig:
    """Replaces the copy streams with late ones, which ignore the `wait` in the function named `removed_wait`."""

    def __init__(self, monkeypatch, removed_wait=None):
        self.removed_wait = removed_wait
        self.streams, self.faults, self.callers = [], [], set()
        for module in (block_swap, offload):
            monkeypatch.setattr(module, "CopyStream", lambda device: LateStream(self, device))

    def finish(self):
        """Run the copies that nothing has waited for, once the model is gone, and return all faults."""
        gc.collect()
        for stream in self.streams:
            stream.run_until(stream.last_ticket)
        return self.faults


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.trained = nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 8)

    def forward(self, x):
        return x + self.trained(self.frozen(x).tanh())


def gradients_of_five_blocks(offloading):
    """Return the gradients of four steps, one of which is dropped before its backward pass, and then evaluate once."""
    torch.manual_seed(0)
    model = nn.Sequential(*(Block() for _ in range(5)))
    if offloading:
        blocks = dict(model.named_children())
        swap, activations = block_swap.BlockSwap.attach(blocks, CPU), offload.ActivationOffload(CPU)
        for name, parameter in list(model.named_parameters()):
            assign(model, name, swap.place(name, parameter.data))
        for block, policy in zip(model, ["matmuls", "all", "matmuls", "all", "all"], strict=True):
            checkpoint_block(block, policy, activations)
            activations.attach(block)

    gradients = []
    for step in range(4):
        loss = model(torch.randn(16, 8)).square().mean()
        if step != 2:
            trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
            gradients += [gradient.flatten() for gradient in torch.autograd.grad(loss, trained)]
        del loss
    with torch.no_grad():
        model(torch.randn(16, 8))
    return torch.cat(gradients)


def faults_of(rig):
    same = torch.equal(gradients_of_five_blocks(offloading=True), gradients_of_five_blocks(offloading=False))
    return rig.finish() + ([] if same else ["the gradients are wrong"])


def test_late_copies_change_nothing(monkeypatch):
    rig = Rig(monkeypatch)
    assert faults_of(rig) == []
    assert rig.callers == set(WAITS)


@pytest.mark.parametrize("wait", WAITS)
def test_the_rig_notices_each_wait_being_removed(monkeypatch, wait):
    assert faults_of(Rig(monkeypatch, removed_wait=wait))


@pytest.mark.slow
@pytest.mark.parametrize("miniature", ["wan_i2v", *exhaustive("svd_i2v")])
def test_late_copies_change_nothing_in_a_real_model(jobs, monkeypatch, miniature):
    expected = Step(jobs.config(miniature, "select=lora", "memory.checkpointing=none")).gradients()
    rig = Rig(monkeypatch)
    step = Step(jobs.config(miniature, "select=lora", "memory.stream_frozen=true", "memory.offload_activations=true"))
    for _ in range(2):
        assert relative_difference(step.gradients(), expected) < 1e-5
    del step
    assert rig.finish() == [] and len(rig.streams) == 2
