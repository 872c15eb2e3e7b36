"""One micro-batch's gradients, through the production path, under any memory optimizations."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from vidtune.denoiser.attention import SMALL_SHAPE, choose_kernel
from vidtune.denoiser.batch import MicroBatch, noised_sample
from vidtune.denoiser.build import MetaDenoiser, trainable_parameters
from vidtune.denoiser.precision import resolve_precision
from vidtune.denoiser.selection import resolve_selection
from vidtune.distributed.backends import create_backend
from vidtune.distributed.context import DistContext
from vidtune.distributed.parallelize import build_denoiser
from vidtune.models.factory import open_adapter
from vidtune.planning.measurements import largest_configured_bucket
from vidtune.utils import randomness

FAMILIES = ["wan_i2v", "cogvideox_t2v", "easyanimate_inpaint", "svd_i2v"]


class Step:
    def __init__(self, config, device="cpu"):
        self.config, self.device, self.adapter = config, torch.device(device), open_adapter(config.model)
        self.dtypes = resolve_precision(config.precision, config.model.native.dtype, self.device)
        selection = resolve_selection(config.select, self.adapter, self.adapter.parts.empty(self.adapter.denoiser))
        self.meta = MetaDenoiser.create(self.adapter, selection, self.dtypes)
        self.backend = create_backend(config, DistContext(self.device), self.dtypes)
        kernel = choose_kernel(config.speed.attention, SMALL_SHAPE, self.dtypes.compute, self.device).kernel
        self.model = build_denoiser(self.meta, self.backend, None, kernel)
        for name, value in trainable_parameters(self.model).items():
            if "lora_B" in name:  # At zero it would leave half of the gradients at zero.
                value.data.copy_(0.05 * torch.randn(value.shape, generator=randomness.generator(name)))

    def batch(self, bucket=None):
        adapter, generator = self.adapter, randomness.generator("sample")
        shapes = adapter.shapes(bucket or largest_configured_bucket(self.config, adapter))
        sample = {name: torch.randn(1, *shape, generator=generator) for name, shape in shapes.items()}
        return MicroBatch([], noised_sample(adapter, adapter.objective(), sample, 0.5, 1.0, generator))

    def loss(self, bucket=None):
        return self.batch(bucket).loss(self.model, self.adapter, self.device, self.dtypes.compute)

    def gradients(self, bucket=None):
        self.model.zero_grad()
        self.loss(bucket).backward()
        return {name: value.grad for name, value in trainable_parameters(self.model).items()}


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
