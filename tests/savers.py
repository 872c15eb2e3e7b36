"""One micro-batch's gradients, through the production path, under any savers."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from vidtune import denoiser, precision, randomness
from vidtune.backends.world import World
from vidtune.jobs import assembly
from vidtune.models.opening import open_adapter
from vidtune.planning.planner import largest_bucket
from vidtune.selection.resolve import resolve
from vidtune.speed import attention
from vidtune.training.batches import MicroBatch, noised

FAMILIES = ["wan_i2v", "cogvideox_t2v", "easyanimate_inpaint", "svd_i2v"]


class Step:
    def __init__(self, config, device="cpu"):
        self.config, self.device, self.adapter = config, torch.device(device), open_adapter(config.model)
        self.dtypes = precision.resolve(config.precision, config.model.native.dtype, self.device)
        selection = resolve(config.select, self.adapter, self.adapter.parts.empty(self.adapter.denoiser))
        self.draft = denoiser.Draft(self.adapter, selection, self.dtypes)
        self.backend = assembly.open_backend(config, World(self.device), self.dtypes)
        kernel = attention.choose(config.speed.attention, attention.SMALL, self.dtypes.compute, self.device).kernel
        self.model = assembly.build(self.draft, self.backend, None, kernel)
        for name, value in denoiser.trainable(self.model).items():
            if "lora_B" in name:  # At zero it would leave half of the gradients at zero.
                value.data.copy_(0.05 * torch.randn(value.shape, generator=randomness.generator(name)))

    def batch(self, bucket=None):
        adapter, generator = self.adapter, randomness.generator("sample")
        shapes = adapter.shapes(bucket or largest_bucket(self.config, adapter))
        sample = {name: torch.randn(1, *shape, generator=generator) for name, shape in shapes.items()}
        return MicroBatch([], noised(adapter, adapter.objective(), sample, 0.5, 1.0, generator))

    def loss(self, bucket=None):
        return self.batch(bucket).loss(self.model, self.adapter, self.device, self.dtypes.compute)

    def gradients(self, bucket=None):
        self.model.zero_grad()
        self.loss(bucket).backward()
        return {name: value.grad for name, value in denoiser.trainable(self.model).items()}


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func._name)
        return func(*args, **(kwargs or {}))

    def count(self, word):
        return sum(word in name and "backward" not in name for name in self.names)


def relative_difference(first, second):
    assert first.keys() == second.keys()
    one, other = (torch.cat([tensors[name].flatten().float() for name in first]) for tensors in (first, second))
    return float((one - other).norm() / other.norm())
