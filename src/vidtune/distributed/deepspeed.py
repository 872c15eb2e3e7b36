"""The backend for DeepSpeed's ZeRO stages 1 to 3, and the DeepSpeed config that it generates.

DeepSpeed is called directly and not through Accelerate, which silently drops its DeepSpeed plugin on a CPU.
"""

import contextlib
import functools
import json
import math
import os
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from vidtune.config.schema import Config
from vidtune.denoiser.build import MetaDenoiser, move_buffers, trainable_parameters
from vidtune.denoiser.precision import Precision
from vidtune.distributed.base import SCALE_WINDOW, Backend, LossScale, Metrics
from vidtune.distributed.context import require_process_group
from vidtune.distributed.deepspeed_memory import pin_without_rounding, release_saved_weights
from vidtune.distributed.deepspeed_state import Stage1And2State, Stage3State, ZeroState
from vidtune.distributed.memory_layout import MemoryLayout, PlannedJob, StateBytes
from vidtune.errors import UserError, import_extra, require_choice
from vidtune.optim.state import InitialState
from vidtune.types import Tensors
from vidtune.utils.modules import assign


class DeepSpeedBackend(Backend):
    """Trains with a DeepSpeed engine, which does the gradient reduction, loss scaling, clipping and optimizer step.

    Stage 1 shards the optimizer state, stage 2 also the gradients, and stage 3 also the weights. It gathers those that
    autocast would round anyway in the compute dtype. Gradients are reduced in fp32.
    """

    libraries = ("deepspeed",)
    shards_state = True

    @classmethod
    def shards_parameters(cls, config: Config) -> bool:
        """Return True for stage 3."""
        return config.strategy.stage == 3

    @classmethod
    def gathers_each_layer(cls, config: Config) -> bool:
        """Return True for stage 3, which puts its hooks on every module."""
        return config.strategy.stage == 3

    @classmethod
    def process_group_count(cls, config: Config, world_size: int, local_world_size: int) -> int:
        """Return 2, since DeepSpeed works in a copy of the default group."""
        return 2

    def setup(self) -> None:
        """Import DeepSpeed, connect it to the process group, and have it check the generated config."""
        self._ds_config = deepspeed_config(self.config, self.precision, cuda=self.dist.device.type == "cuda")
        self._deepspeed = deepspeed = import_extra("deepspeed", "deepspeed")
        # These warnings are about DeepSpeed's own calls, so the user can do nothing about them.
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated")
        # On a CPU this saves a minute of compiling, for a shared-memory shortcut that changes no result.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.get_accelerator().pin_memory = functools.partial(pin_without_rounding, self.dist.device)
        if self.config.strategy.nvme_path and not deepspeed.ops.op_builder.AsyncIOBuilder().is_compatible():
            raise UserError("strategy.nvme_path needs libaio's headers and a C++ compiler. Install libaio-dev and g++.")

        os.environ.setdefault("LOCAL_RANK", "0")  # DeepSpeed reads it even in a single process.
        require_process_group(self.dist.device)
        deepspeed.init_distributed(verbose=False)
        try:
            deepspeed.DeepSpeedConfig(self._ds_config)
        except (ValueError, AssertionError, TypeError) as error:
            reason = " ".join(line.strip() for line in str(error).splitlines()[:3])
            raise UserError(f"DeepSpeed refuses strategy.deepspeed: {reason}") from error

    def load(self, meta: MetaDenoiser) -> nn.Module:
        """Load the whole model onto the device. Stage 3 partitions each parameter as soon as it has been read."""
        model, device = meta.model, self.dist.device
        if not self.shards_parameters(self.config):
            return meta.materialize(device)
        # `zero.Init` is not entered as a context manager, because that would also cast every parameter to one dtype.
        partitioner = self._deepspeed.zero.Init(config_dict_or_path=self._ds_config, dtype=torch.float32)
        parameters = {name for name, _ in model.named_parameters()}
        for name, tensor in meta.values():
            assign(model, name, tensor.to(device))
            if name in parameters:
                partitioner._convert_to_zero_parameters([model.get_parameter(name)])
        move_buffers(model, device)
        self._gathered_in_half = meta.autocast_weights()
        # Blocks are not made "leaf modules": those reduce too early when a block's inputs need no gradient.
        return model

    def prepare(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        """Build the DeepSpeed engine around the model and the optimizer."""
        self._parameters = trainable_parameters(model)
        self._optimizer = optimizer
        self.initial_state = InitialState(optimizer, self._parameters)
        self._engine: Any = self._deepspeed.initialize(model=model, optimizer=optimizer, config=self._ds_config)[0]
        self._model = self._engine
        zero = self._engine.optimizer

        self._state: ZeroState
        if self.shards_parameters(self.config):
            self._state = Stage3State(zero, self._parameters, self.dist.device)
            # DeepSpeed's own switch for this goes by a layer's class, and so cannot spare the modules that need fp32.
            for name in self._gathered_in_half:
                model.get_parameter(name).comm_dtype = self.precision.compute  # type: ignore[attr-defined]
            if self._gathered_in_half:
                # Otherwise a weight's gradient would be reduced in the dtype in which the weight is gathered.
                zero.get_param_comm_dtype = lambda parameter: torch.float32
        else:
            self._state = Stage1And2State(zero, self._parameters)

        if self.precision.scales_loss:
            # With its autocast scaler DeepSpeed clips gradients that are still scaled, which shrinks them by the
            # scale. Its own scaler is undone before clipping, and is set here to behave as PyTorch's does.
            zero.torch_autocast_gradscaler = None
            zero.loss_scaler = self._deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler(
                LossScale().scale,
                SCALE_WINDOW,
                min_scale=1,
                delayed_shift=1,
                consecutive_hysteresis=False,
                raise_error_at_min_scale=False,
            )

    @property
    def engine(self) -> str:
        """The engine's class and ZeRO stage, and where it offloads the optimizer state and the parameters."""
        engine = self._engine
        description = f"{type(engine).__name__} ZeRO-{int(engine.zero_optimization_stage())}"
        offloads = {"optimizer": engine.zero_offload_optimizer(), "parameters": engine.zero_offload_param()}
        for what, offload in offloads.items():
            if offload:
                device = getattr(offload.device, "value", offload.device)  # It is an enum or a string.
                description += f", {what} on {device}"
        return description

    def files(self) -> dict[str, str]:
        """Return the config that DeepSpeed was given, as deepspeed.json."""
        return {"deepspeed.json": json.dumps(self._ds_config, indent=2) + "\n"}

    def close(self) -> None:
        """Destroy the engine, and clear DeepSpeed's global references to the model."""
        self._engine.destroy()
        # Recomputation that stops inside a layer leaves it on this stack, which would keep the model alive. It has to
        # stop early: run to its end, it releases a block's last layer just before that layer's backward.
        self._deepspeed.runtime.zero.parameter_offload.FWD_MODULE_STACK.clear()

    @contextlib.contextmanager
    def accumulate(self, sync: bool) -> Iterator[nn.Module]:
        """Tell the engine whether this micro-batch ends the step, and yield the engine."""
        self._engine.set_gradient_accumulation_boundary(sync)
        with release_saved_weights() if self.shards_parameters(self.config) else contextlib.nullcontext():
            yield self._engine

    def backward(self, loss: torch.Tensor) -> None:
        """Run the backward pass through the engine, which scales the loss."""
        # DeepSpeed averages the gradients over the ranks, and this factor makes that a sum.
        self._engine.backward(loss * self.dist.dp_size)

    def optimizer_step(self) -> Metrics:
        """Step the engine. `grad_norm` is infinite if the engine skipped the step for an overflow."""
        zero = self._engine.optimizer
        scale_used: Metrics = {}
        if self.precision.scales_loss:
            scale_used["loss_scale"] = zero.loss_scale  # The step may change it.
        self._engine.step()
        norm = math.inf if zero.overflow else self._engine.get_global_grad_norm()
        return {"grad_norm": norm, **scale_used}

    def _reshard(self) -> None:
        if self.shards_parameters(self.config):
            self._engine.optimizer._partition_all_parameters()

    def numel(self, name: str) -> int:
        """Return the size of the whole parameter, which stage 3 keeps in `ds_numel` once it has partitioned it."""
        return getattr(self._parameters[name], "ds_numel", super().numel(name))

    def local_shards(self, writing: bool = False) -> Iterator[Tensors]:
        """Yield flat views of ZeRO's fp32 master weights, one group for each of its flat buffers."""
        return self._state.local_shards(writing)

    def reset_optimizer(self) -> None:
        """Also drop DeepSpeed's views of the trial step's state, which would keep it in memory."""
        super().reset_optimizer()
        if self.config.optim.name != "adamw":
            self._state.drop_state_views()

    def _optimized_tensor(self, name: str) -> torch.Tensor:
        return self._state.buffer_of(name)

    def optimizer_state(self, name: str) -> Tensors:
        """Return flat views of the parameter's optimizer state. The parameters of a group share one `step`."""
        return self._state.optimizer_state(name)

    def full_tensor(self, name: str, shard: torch.Tensor) -> torch.Tensor:
        """Gather the ranks' flat shards, and give the result the parameter's shape."""
        if shard.ndim == 0:
            return shard
        return self._state.full_tensor(name, shard)

    def load_full_tensor(self, name: str, shard: torch.Tensor, full: torch.Tensor) -> None:
        """Copy this rank's elements of `full` into its flat shard."""
        if shard.ndim == 0:
            shard.copy_(full)
        else:
            self._state.load_full_tensor(name, shard, full)

    def loss_scale(self) -> LossScale | None:
        """Return the state of DeepSpeed's loss scaler, or None if the job does not scale its loss."""
        if not self.precision.scales_loss:
            return None
        scaler = self._engine.optimizer.loss_scaler
        good_steps = scaler.cur_iter - scaler.last_overflow_iter - 1
        if good_steps:
            # DeepSpeed does not restart its count when the scale doubles, so it is wrapped into 1..SCALE_WINDOW.
            good_steps = (good_steps - 1) % SCALE_WINDOW + 1
        return LossScale(scaler.cur_scale, good_steps)

    def set_loss_scale(self, state: LossScale) -> None:
        """Load `state` into DeepSpeed's loss scaler, if the job scales its loss."""
        if self.precision.scales_loss:
            scaler = self._engine.optimizer.loss_scaler
            scaler.cur_scale = state.scale
            scaler.cur_iter = state.good_steps
            scaler.last_overflow_iter = -1

    @classmethod
    def memory_layout(cls, job: PlannedJob) -> MemoryLayout:
        """Count what the stage shards and what it replicates, with the buckets that the DeepSpeed config asks for."""
        stage, model = job.config.strategy.stage, job.sizes.all
        zero = deepspeed_config(job.config, job.precision, job.gpu)["zero_optimization"]
        local_trainable = model.trainable // job.world_size
        # Even in fp32 the optimizer updates a copy of its share of the weights, from a flat copy of their gradients.
        device = StateBytes(
            weights=model.total,
            gradients=local_trainable,
            optimizer=local_trainable + job.sizes.optimizer // job.world_size,
            ema=job.ema_bytes(local_trainable),
        )
        layout = MemoryLayout(device, update_workspace=local_trainable)

        bucket = 4 * int(zero["reduce_bucket_size"])
        if zero["overlap_comm"] and stage != 3:
            bucket *= 2
        # Gradients wait beside their bucket until it is full. On a CPU, the part of the bucket that is never written
        # takes no memory.
        waiting = min(bucket, model.trainable)
        layout.pass_workspace = bucket if job.gpu else waiting

        if stage == 1:
            # This stage keeps every gradient whole, so those that are waiting take nothing extra.
            if job.accumulates:
                device.gradients = model.trainable
            else:
                device.gradients = 0
                layout.gradient_share = 1
        elif stage == 2:
            layout.pass_workspace += waiting
            if job.accumulates:
                device.gradients += local_trainable
        else:
            device.weights //= job.world_size
            layout.pass_workspace += _stage3_pass_bytes(job, zero, waiting)
            layout.update_workspace = min(local_trainable, 4 * int(zero.get("sub_group_size", 1e9)))

        if job.config.strategy.offload:
            # A second copy holds the sum over micro-batches. Stage 3 always has one.
            gradient_copies = 2 if stage == 3 or job.accumulates else 1
            layout.host = StateBytes(
                gradients=gradient_copies * local_trainable, optimizer=device.optimizer, ema=device.ema
            )
            layout.device = StateBytes()
            if stage == 3:
                layout.host.weights = device.weights
            else:
                layout.device.weights = device.weights
                # The updated weights go to the device through one more copy on the host. Gradients come the other way
                # through a buffer on each side, of the size of the largest.
                layout.host.optimizer += local_trainable
                layout.host.gradients += job.sizes.largest_trainable
                layout.gradient_buckets = job.sizes.largest_trainable
            layout.update_workspace = 0
        return layout


def _stage3_pass_bytes(job: PlannedJob, zero: dict[str, Any], gradients: int) -> int:
    """Estimate the most bytes of gathered weights and of their buffers that stage 3 holds in either pass.

    `zero` is the `zero_optimization` section, and `gradients` the size of a full bucket of gradients.
    """
    model = job.sizes.all
    itemsize = 4 if model.trainable > model.frozen else job.precision.frozen.itemsize
    live = zero.get("stage3_max_live_parameters", 1e9)
    prefetched = int(zero.get("stage3_prefetch_bucket_size", 5e7) * itemsize)
    # Each collective call has a flat buffer, and gloo makes a copy of that.
    buffers = 1 if job.gpu else 2
    # Every layer that runs prefetches one more bucket, until the limit on live weights is reached. The weights of a
    # bucket are copied out of its buffer when the first of them is needed.
    forward = buffers * min(model.total, int(live * itemsize)) + min(model.total, prefetched) if prefetched else 0
    # A layer that the backward pass will need again within this many elements is not released.
    reused = min(zero.get("stage3_max_reuse_distance", 1e9) / 2, live)
    backward = min(model.total, int(reused * itemsize) + prefetched + job.sizes.block.total) + buffers * gradients
    return max(forward, backward)


# DeepSpeed settings that a vidtune key decides, each with that key. `strategy.deepspeed` may not set them.
_MANAGED_SETTINGS = {
    "train_batch_size": "train.batch_size",
    "train_micro_batch_size_per_gpu": "train.micro_batch",
    "gradient_accumulation_steps": "train.batch_size",
    "managed_gradient_accumulation": "train.batch_size",
    "gradient_clipping": "optim.max_grad_norm",
    "optimizer": "optim",
    "scheduler": "optim.schedule",
    "activation_checkpointing": "memory.checkpointing",
    "fp16": "precision",
    "bf16": "precision",
    "amp": "precision",
    "torch_autocast.enabled": "precision",
    "torch_autocast.dtype": "precision",
    "zero_force_ds_cpu_optimizer": "strategy",
    "zero_optimization.stage": "strategy",
    "zero_optimization.offload_optimizer.device": "strategy",
    "zero_optimization.offload_param.device": "strategy",
}
# The top-level keys that `strategy.deepspeed` may set. Others are refused, as DeepSpeed would ignore a misspelt one.
_USER_SETTINGS = (
    "zero_optimization",
    "torch_autocast",
    "aio",
    "data_types",
    "communication_data_type",
    "comms_logger",
    "prescale_gradients",
    "gradient_predivide_factor",
    "flops_profiler",
    "steps_per_print",
    "dump_state",
    "wall_clock_breakdown",
    "memory_breakdown",
)


def deepspeed_config(config: Config, precision: Precision, cuda: bool) -> dict[str, Any]:
    """Return the job's DeepSpeed config: the generated settings, with `strategy.deepspeed` merged over them.

    Raises UserError if `strategy.deepspeed` sets something that is unknown, that a vidtune key decides, or that does
    not apply to this job. DeepSpeed need not be installed.
    """
    strategy = config.strategy
    zero: dict[str, Any] = {"stage": strategy.stage, "overlap_comm": cuda, "reduce_bucket_size": 50_000_000}
    if strategy.offload:
        target = {"device": "nvme", "nvme_path": strategy.nvme_path} if strategy.nvme_path else {"device": "cpu"}
        zero["offload_optimizer"] = target | {"pin_memory": cuda}
        if strategy.stage == 3:
            zero["offload_param"] = target | {"pin_memory": cuda}
    generated: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": config.train.micro_batch,
        # The number of micro-batches varies with the buckets, so the loop marks the end of each step itself.
        "gradient_accumulation_steps": 1,
        "gradient_clipping": config.optim.max_grad_norm,
        "zero_optimization": zero,
        # PyTorch's fused AdamW runs on the host too, and needs no compiler.
        "zero_force_ds_cpu_optimizer": False,
    }
    if config.optim.name != "adamw":
        generated["zero_allow_untested_optimizer"] = True  # `optim/probe.py` tests it on flat shards instead.
    if precision.compute != torch.float32:
        # The bf16 and fp16 sections would cast every parameter, the trainable and keep-in-fp32 ones included.
        dtype = str(precision.compute).removeprefix("torch.")
        generated["torch_autocast"] = {"enabled": True, "dtype": dtype, "lower_precision_safe_modules": []}
    return _merge_overrides(generated, strategy.deepspeed, prefix="")


def _merge_overrides(generated: dict[str, Any], overrides: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Merge the user's settings into one section of the config, recursively. `prefix` is the section's dotted path."""
    merged = dict(generated)
    for key, value in overrides.items():
        path = prefix + key
        if path in _MANAGED_SETTINGS:
            owner = _MANAGED_SETTINGS[path]
            raise UserError(f"strategy.deepspeed.{path} conflicts with {owner}, which sets it. Use that instead.")
        if not prefix:
            require_choice("strategy.deepspeed", key, _USER_SETTINGS)
        # A section that holds a managed setting may be extended, but not created or replaced.
        holds_managed = any(name.startswith(f"{path}.") for name in _MANAGED_SETTINGS)
        if holds_managed and not (key in generated and isinstance(value, dict)):
            raise UserError(f"strategy.deepspeed.{path}={value} does not apply to this strategy and precision.")
        if isinstance(value, dict):
            merged[key] = _merge_overrides(generated.get(key, {}), value, f"{path}.")
        else:
            merged[key] = value
    return merged
