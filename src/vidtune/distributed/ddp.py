"""The backends for `strategy=ddp`, under which every rank holds the whole model.

`DDPBackend` trains on one device, or on several with DistributedDataParallel. `StepInBackwardBackend` is its variant
for `memory.step_in_backward=true`.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from vidtune.denoiser.build import MetaDenoiser
from vidtune.denoiser.precision import Precision
from vidtune.distributed.base import Metrics
from vidtune.distributed.memory_layout import MemoryLayout, PlannedJob, StateBytes
from vidtune.distributed.torch_backend import TorchBackend
from vidtune.errors import UserError
from vidtune.memory.block_swap import BlockSwap
from vidtune.optim.adamw import TensorwiseAdamW
from vidtune.optim.factory import step_one
from vidtune.utils import console
from vidtune.utils.torch_compat import exclude_from_ddp


class DDPBackend(TorchBackend):
    """Replicates the model on every rank. Accelerate wraps it in DistributedDataParallel if there are several."""

    def load(self, meta: MetaDenoiser) -> nn.Module:
        """Load the whole model onto the device. With block swap, the blocks' frozen weights stay on the host."""
        swap = BlockSwap.attach(meta.blocks, self.dist.device) if self.config.memory.stream_frozen else None
        return meta.materialize(self.dist.device, swap)

    def prepare(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        """Have Accelerate wrap the model. The optimizer is used as it is."""
        super().prepare(model, optimizer)
        # Every rank has read the same frozen tensors, so broadcasting them would only cost time and memory.
        tensors = [*model.named_parameters(), *model.named_buffers()]
        exclude_from_ddp(model, [name for name, tensor in tensors if not tensor.requires_grad])
        # vidtune does its own autocast and loss scaling, because on a CPU Accelerate accepts fp16 and does neither.
        self._accelerator = Accelerator(
            cpu=self.dist.device.type == "cpu",
            mixed_precision="no",
            kwargs_handlers=[DistributedDataParallelKwargs(gradient_as_bucket_view=True)],
        )
        self._model = self._accelerator.prepare_model(model, device_placement=False)

    @property
    def engine(self) -> str:
        """The wrapper's class name, or "single device" if Accelerate did not wrap the model."""
        if isinstance(self._model, DistributedDataParallel):
            return type(self._model).__name__
        return "single device"

    @contextlib.contextmanager
    def accumulate(self, sync: bool) -> Iterator[nn.Module]:
        """Yield the model, with the all-reduce of its gradients turned off unless `sync` is true."""
        if sync:
            yield self._model
        else:
            with self._accelerator.no_sync(self._model):
                yield self._model

    def optimizer_step(self) -> Metrics:
        """Take the step. With several ranks, the gradients are then zeroed in place and not freed."""
        if self.dist.world_size == 1:
            return super().optimizer_step()
        # The gradients are views of DDP's buckets. If they were dropped, the next step would allocate new ones beside
        # the buckets for as long as it accumulates.
        bucket_views = [(parameter, parameter.grad) for parameter in self._parameters.values()]
        metrics = super().optimizer_step()
        for parameter, gradient in bucket_views:
            parameter.grad = None if gradient is None else gradient.zero_()
        return metrics

    @classmethod
    def memory_layout(cls, job: PlannedJob) -> MemoryLayout:
        """Count a whole copy of the training state for each rank, less what is paged or swapped to the host."""
        memory, sizes = job.config.memory, job.sizes
        trainable = sizes.all.trainable
        device = StateBytes(weights=sizes.all.total, optimizer=sizes.optimizer, ema=job.ema_bytes(trainable))
        layout = MemoryLayout(device, pass_workspace=sizes.dequantized_block)

        if memory.optimizer != "adamw" or job.precision.trainable.itemsize == 2 or memory.step_in_backward:
            # These update one tensor at a time in fp32: weight, gradient, both moments, and random bits for rounding.
            layout.update_workspace = 5 * sizes.largest_trainable

        if memory.step_in_backward:
            layout.pass_workspace += layout.update_workspace
        elif job.world_size > 1:
            # The gradients are views of DDP's buckets. After the first step, DDP moves them to new buckets.
            layout.gradient_buckets = trainable
            layout.update_workspace = max(layout.update_workspace, trainable)
        elif job.accumulates:
            device.gradients = trainable
        else:
            layout.gradient_share = 1

        if "paged" in memory.optimizer:
            layout.host.optimizer = device.optimizer
            device.optimizer = 0
        if memory.stream_frozen:
            # Block swap keeps two blocks on the device: the one that is running and the next.
            layout.host.weights = sizes.all.frozen - sizes.root.frozen
            device.weights += 2 * sizes.block.frozen - layout.host.weights
        return layout


class StepInBackwardBackend(DDPBackend):
    """Updates each weight as soon as it has its gradient, so that the gradients never exist all at once.

    It runs on one device only, and needs an optimizer that treats each tensor on its own. A step whose loss is not
    finite is skipped. A step in which only some gradients are not finite cannot be, since the later layers have been
    updated by then. Those gradients count as zero, and the step is reported as taken, with `dropped_gradients`.
    """

    def setup(self) -> None:
        """Refuse several ranks, and fp16."""
        self._require_supported(self.dist.world_size, self.precision)

    @classmethod
    def memory_layout(cls, job: PlannedJob) -> MemoryLayout:
        """Refuse what `setup` would refuse, and otherwise count as `DDPBackend` does."""
        cls._require_supported(job.world_size, job.precision)
        return super().memory_layout(job)

    @staticmethod
    def _require_supported(world_size: int, precision: Precision) -> None:
        if world_size > 1:
            raise UserError(
                "memory.step_in_backward=true leaves no time to average gradients. Set strategy.processes=1."
            )
        if precision.scales_loss:
            raise UserError(
                "memory.step_in_backward=true cannot undo a step that overflows in fp16. Use precision=bf16."
            )

    def prepare(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        """Give each trainable parameter a hook that updates it."""
        super().prepare(model, optimizer)
        self._gradient_norms: list[torch.Tensor] = []
        self._bad_steps_in_a_row = 0
        self._hooks = []
        for group in optimizer.param_groups:
            update = functools.partial(self._update_parameter, group)
            for parameter in group["params"]:
                self._hooks.append(parameter.register_post_accumulate_grad_hook(update))

    @property
    def engine(self) -> str:
        """The description of a single device, with a note of this variant."""
        return f"{super().engine}, stepping in the backward pass"

    def backward(self, loss: torch.Tensor) -> None:
        """Run the backward pass, and with it the update, if the loss is finite. That check waits for the GPU."""
        if loss.isfinite():
            loss.backward()

    def _update_parameter(self, group: dict[str, Any], parameter: torch.Tensor) -> None:
        gradient = parameter.grad
        assert gradient is not None
        parameter.grad = None
        norm = torch.linalg.vector_norm(gradient, dtype=torch.float32)
        self._gradient_norms.append(norm)
        # The whole tensor is dropped. Its finite values may be so large that their squares would make Adam's second
        # moment infinite, and the norm overflows whenever one of them would.
        gradient.masked_fill_(~norm.isfinite(), 0)
        if isinstance(self._optimizer, TensorwiseAdamW):
            self._optimizer.update(parameter, gradient, group)
        else:
            step_one(self._optimizer, group, parameter, gradient)

    def optimizer_step(self) -> Metrics:
        """Return the norm of the gradients that the backward pass has applied, or NaN if it was skipped.

        Raises UserError once `guards.max_skipped_steps` steps in a row have dropped a gradient.
        """
        recorded = self._gradient_norms
        self._gradient_norms = []
        if isinstance(self._optimizer, TensorwiseAdamW):
            self._optimizer.step()  # No gradient is left, so this only waits for the copies of paged state.
        if not recorded:
            return {"grad_norm": math.nan}
        norms = torch.stack(recorded).tolist()
        applied = [norm for norm in norms if math.isfinite(norm)]
        metrics: Metrics = {"grad_norm": math.hypot(*applied)}
        if dropped := len(norms) - len(applied):
            metrics["dropped_gradients"] = dropped
            self._report_dropped(dropped, len(norms))
        else:
            self._bad_steps_in_a_row = 0
        return metrics

    def _report_dropped(self, dropped: int, total: int) -> None:
        self._bad_steps_in_a_row += 1
        if self._bad_steps_in_a_row >= self.config.guards.max_skipped_steps:
            raise UserError(
                f"{self._bad_steps_in_a_row} steps in a row had gradients that are not finite, and applied the rest.\n"
                "Lower optim.lr, or set memory.step_in_backward=false to skip such steps and name their clips. "
                "guards.max_skipped_steps sets how many are allowed."
            )
        console.warn(
            f"the gradients of {dropped} of {total} tensors are not finite, and count as zero. "
            "The others were applied, since memory.step_in_backward=true cannot skip the whole step."
        )

    def close(self) -> None:
        """Remove the parameters' hooks, which refer to this backend."""
        for hook in self._hooks:
            hook.remove()
        super().close()
