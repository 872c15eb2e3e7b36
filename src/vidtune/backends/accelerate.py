"""One device, or DDP over several, through Accelerate."""

import contextlib
from collections.abc import Callable

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from vidtune.backends.base import Metrics
from vidtune.backends.native import NativeBackend
from vidtune.denoiser import Draft
from vidtune.hosting.weights import WeightStream


class AccelerateBackend(NativeBackend):
    def load(self, draft: Draft) -> nn.Module:
        stream = WeightStream(draft.blocks, self.world.device) if self.config.memory.stream_frozen else None
        return draft.fill(self.world.device, stream.place if stream else None)

    def prepare(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        super().prepare(model, optimizer)
        # Every rank has read the same frozen tensors, so broadcasting them would only cost time and memory.
        fixed = [name for name, value in (*model.named_parameters(), *model.named_buffers()) if not value.requires_grad]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, fixed)
        ddp = DistributedDataParallelKwargs(gradient_as_bucket_view=True)
        # Autocast and loss scaling are ours, because on a CPU Accelerate accepts fp16 and then does neither.
        self._accelerator = Accelerator(
            cpu=self.world.device.type == "cpu", mixed_precision="no", kwargs_handlers=[ddp]
        )
        self._model = self._accelerator.prepare_model(model, device_placement=False)

    @property
    def engine(self) -> str:
        return type(self._model).__name__ if isinstance(self._model, DistributedDataParallel) else "single device"

    def accumulate(self, loss_of: Callable[[nn.Module], torch.Tensor], last: bool) -> torch.Tensor:
        with contextlib.nullcontext() if last else self._accelerator.no_sync(self._model):
            return super().accumulate(loss_of, last)

    def step(self, rate_factor: float) -> Metrics:
        # Dropped, DDP's gradients would be made again beside its buckets for as long as a step accumulates.
        views = [(value, value.grad) for value in self._parameters.values()] if self.world.ranks > 1 else []
        values = super().step(rate_factor)
        for parameter, gradient in views:
            parameter.grad = None if gradient is None else gradient.zero_()
        return values
