"""One device, with each weight updated as soon as it has its gradient, so that the gradients never exist together."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from vidtune.config.schema import Config
from vidtune.denoiser.build import MetaDenoiser
from vidtune.denoiser.precision import Precision
from vidtune.distributed.base import Metrics
from vidtune.distributed.context import DistContext
from vidtune.distributed.torch_backend import TorchBackend
from vidtune.errors import UserError
from vidtune.memory.block_swap import BlockSwap


class AccelerateBackend(TorchBackend):
    def load(self, meta: MetaDenoiser) -> nn.Module:
        stream = BlockSwap(meta.blocks, self.dist.device) if self.config.memory.stream_frozen else None
        return meta.materialize(self.dist.device, stream.place if stream else None)

    def prepare(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        super().prepare(model, optimizer)
        # Every rank has read the same frozen tensors, so broadcasting them would only cost time and memory.
        fixed = [name for name, value in (*model.named_parameters(), *model.named_buffers()) if not value.requires_grad]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, fixed)
        ddp = DistributedDataParallelKwargs(gradient_as_bucket_view=True)
        # Autocast and loss scaling are ours, because on a CPU Accelerate accepts fp16 and then does neither.
        self._accelerator = Accelerator(cpu=self.dist.device.type == "cpu", mixed_precision="no", kwargs_handlers=[ddp])
        self._model = self._accelerator.prepare_model(model, device_placement=False)

    @property
    def engine(self) -> str:
        return type(self._model).__name__ if isinstance(self._model, DistributedDataParallel) else "single device"

    @contextlib.contextmanager
    def accumulate(self, sync: bool) -> Iterator[nn.Module]:
        with contextlib.nullcontext() if sync else self._accelerator.no_sync(self._model):
            yield self._model

    def optimizer_step(self) -> Metrics:
        # Dropped, DDP's gradients would be made again beside its buckets for as long as a step accumulates.
        views = [(value, value.grad) for value in self._parameters.values()] if self.dist.world_size > 1 else []
        values = super().optimizer_step()
        for parameter, gradient in views:
            parameter.grad = None if gradient is None else gradient.zero_()
        return values


class StepInBackward(AccelerateBackend):
    """A step whose loss is not finite is skipped. A gradient that is not finite counts as zero, since by then the
    later layers have been updated."""

    _optimizer: Any

    def __init__(self, config: Config, dist: DistContext, precision: Precision) -> None:
        super().__init__(config, dist, precision)
        require_single_process(dist.world_size, precision)
        self._norms: list[torch.Tensor] = []

    def prepare(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        super().prepare(model, optimizer)
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(functools.partial(self._update_now, group))
            for group in optimizer.param_groups
            for parameter in group["params"]
        ]

    @property
    def engine(self) -> str:
        return f"{super().engine}, stepping in the backward pass"

    def backward(self, loss: torch.Tensor) -> None:
        if loss.isfinite():
            loss.backward()

    def _update_now(self, group: dict[str, Any], parameter: torch.Tensor) -> None:
        gradient, parameter.grad = parameter.grad, None
        assert gradient is not None
        self._norms.append(torch.linalg.vector_norm(gradient, dtype=torch.float32))
        self._optimizer.update(parameter, gradient.nan_to_num_(0, 0, 0), group)

    def optimizer_step(self) -> Metrics:
        norms, self._norms = self._norms, []
        self._optimizer.step()  # No gradient is left: this only waits for paged state.
        return {"grad_norm": torch.stack(norms).norm() if norms else math.nan}

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        super().close()


def require_single_process(ranks: int, precision: Precision) -> None:
    if ranks > 1:
        raise UserError("memory.step_in_backward=true leaves no time to average gradients. Set strategy.processes=1.")
    if precision.scales_loss:
        raise UserError("memory.step_in_backward=true cannot undo a step that overflows in fp16. Use precision=bf16.")
