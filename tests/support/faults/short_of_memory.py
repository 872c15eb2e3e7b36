"""Adapters that fail in a real step under some settings, which the planner's trace cannot foresee."""

import os
import signal

import torch
from torch._subclasses import FakeTensor

from vidtune.denoiser import compile
from vidtune.models.wan import Wan
from vidtune.utils.console import activity


def policy_of(model):
    """The gradient checkpointing of the model's last block."""
    block = getattr(model, "module", model).blocks[-1]
    return next(value for value in block.forward.args if isinstance(value, str))


class Greedy(Wan):
    """On the last rank, the memory runs out unless the blocks recompute their linear layers."""

    failing_policies = ("none", "matmuls")

    def fail(self):
        torch.empty(2**60, dtype=torch.uint8)

    def predict(self, model, inputs, shape):
        is_last = int(os.environ.get("RANK", "0")) == int(os.environ.get("WORLD_SIZE", "1")) - 1
        is_training = torch.is_grad_enabled() and not isinstance(inputs["hidden_states"], FakeTensor)
        if is_last and is_training and policy_of(model) in self.failing_policies:
            self.fail()
        return super().predict(model, inputs, shape)


class GreedyOnce(Greedy):
    failing_policies = ("none",)

    def fail(self):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has 1.00 GiB free.")


class GreedyLater(GreedyOnce):
    """It passes the rehearsal, and runs out of memory in the fourth micro-batch of real clips."""

    micro_batches = 0

    def fail(self):
        self.micro_batches += activity.text.startswith("training on")
        if self.micro_batches == 4:
            super().fail()


class GreedyOnTheGpu(GreedyOnce):
    def fail(self):
        torch.empty(2**40, dtype=torch.uint8, device="cuda")


class Killed(GreedyOnce):
    def fail(self):
        os.kill(os.getpid(), signal.SIGKILL)


class Insatiable(Greedy):
    failing_policies = ("none", "matmuls", "attention", "all")


class Uncompilable(Wan):
    """Its blocks cannot be compiled as one graph, and compiling them always looks worthwhile."""

    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        from vidtune.planning import timing

        timing._COMPILE_SECONDS = 0

    def adjust(self, model):
        super().adjust(model)
        for block in model.blocks:
            block.ffn.register_forward_pre_hook(lambda *_: torch._dynamo.graph_break())


class GreedyIfCompiled(Uncompilable):
    """Compiling always looks worthwhile, and the memory runs out before a compiled block is reached."""

    def predict(self, model, inputs, shape):
        if model.blocks[0].forward.func is compile._forward:
            GreedyOnce.fail(self)
        return super().predict(model, inputs, shape)
