"""ZeRO stages 1 to 3. DeepSpeed is called directly: on a CPU, Accelerate silently drops its plugin."""

import contextlib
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
from vidtune.distributed.context import DistContext, require_process_group
from vidtune.distributed.deepspeed_state import SplitGroups, SplitParameters
from vidtune.errors import UserError, import_extra, require_choice
from vidtune.types import Tensors
from vidtune.utils.modules import assign

# Settings that another key of ours decides, with that key.
_OURS = {
    "train_batch_size": "train.batch_size",
    "train_micro_batch_size_per_gpu": "train.micro_batch",
    "gradient_accumulation_steps": "train.batch_size",
    "managed_gradient_accumulation": "train.batch_size",
    "gradient_clipping": "optim.max_grad_norm",
    "optimizer": "optim",
    "scheduler": "optim.schedule",
    "activation_checkpointing": "memory.checkpointing",
    **dict.fromkeys(("fp16", "bf16", "amp", "torch_autocast.enabled", "torch_autocast.dtype"), "precision"),
    **dict.fromkeys(("zero_optimization.stage", "zero_force_ds_cpu_optimizer"), "strategy"),
    "zero_optimization.offload_optimizer.device": "strategy",
    "zero_optimization.offload_param.device": "strategy",
}
# The top-level keys that are left to the user. DeepSpeed would ignore one that it does not know.
_THEIRS = (
    *("zero_optimization", "torch_autocast", "aio", "data_types", "communication_data_type", "comms_logger"),
    *("prescale_gradients", "gradient_predivide_factor", "flops_profiler", "steps_per_print", "dump_state"),
    *("wall_clock_breakdown", "memory_breakdown"),
)


def deepspeed_config(config: Config, precision: Precision, cuda: bool) -> dict[str, Any]:
    strategy = config.strategy
    zero: dict[str, Any] = {"stage": strategy.stage, "overlap_comm": cuda, "reduce_bucket_size": 50_000_000}
    if strategy.offload:
        where = {"device": "nvme", "nvme_path": strategy.nvme_path} if strategy.nvme_path else {"device": "cpu"}
        zero["offload_optimizer"] = where | {"pin_memory": cuda}
        if strategy.stage == 3:
            zero["offload_param"] = where | {"pin_memory": cuda}
    generated: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": config.train.micro_batch,
        # The number of micro-batches varies with the buckets, so the loop marks the end of each step itself.
        "gradient_accumulation_steps": 1,
        "gradient_clipping": config.optim.max_grad_norm,
        "zero_optimization": zero,
        # PyTorch's fused AdamW runs on the host too, and needs no compiler.
        "zero_force_ds_cpu_optimizer": False,
    }
    if precision.compute != torch.float32:
        # The bf16 and fp16 sections would cast every parameter, the trainable and keep-in-fp32 ones included.
        dtype = str(precision.compute).removeprefix("torch.")
        generated["torch_autocast"] = {"enabled": True, "dtype": dtype, "lower_precision_safe_modules": []}
    return _overlay(generated, strategy.deepspeed, "")


def _overlay(generated: dict[str, Any], overrides: dict[str, Any], prefix: str) -> dict[str, Any]:
    merged = dict(generated)
    for key, value in overrides.items():
        path = prefix + key
        if path in _OURS:
            raise UserError(f"strategy.deepspeed.{path} conflicts with {_OURS[path]}, which sets it. Use that instead.")
        if not prefix:
            require_choice("strategy.deepspeed", key, _THEIRS)
        if any(name.startswith(f"{path}.") for name in _OURS) and not (key in generated and isinstance(value, dict)):
            raise UserError(f"strategy.deepspeed.{path}={value} does not apply to this strategy and precision.")
        merged[key] = _overlay(generated.get(key, {}), value, f"{path}.") if isinstance(value, dict) else value
    return merged


class DeepSpeedBackend(Backend):
    libraries = ("deepspeed",)

    def __init__(self, config: Config, dist: DistContext, precision: Precision) -> None:
        super().__init__(config, dist, precision)
        self._json = deepspeed_config(config, precision, cuda=dist.device.type == "cuda")
        self._deepspeed = deepspeed = import_extra("deepspeed", "deepspeed")
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated")  # DeepSpeed's to mend.
        # On a CPU this saves a minute of compiling, for a shared-memory shortcut that changes no result.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        if config.strategy.nvme_path and not deepspeed.ops.op_builder.AsyncIOBuilder().is_compatible():
            raise UserError("strategy.nvme_path needs libaio's headers and a C++ compiler. Install libaio-dev and g++.")
        os.environ.setdefault("LOCAL_RANK", "0")  # DeepSpeed reads it even when it is alone.
        require_process_group(dist.device)
        deepspeed.init_distributed(verbose=False)
        self._check_overrides()

    def _check_overrides(self) -> None:
        try:
            self._deepspeed.DeepSpeedConfig(self._json)
        except (ValueError, AssertionError, TypeError) as error:
            reason = " ".join(line.strip() for line in str(error).splitlines()[:3])
            raise UserError(f"DeepSpeed refuses strategy.deepspeed: {reason}") from error

    @classmethod
    def shards_parameters(cls, config: Config) -> bool:
        return config.strategy.stage == 3

    def load(self, meta: MetaDenoiser) -> nn.Module:
        model, device = meta.model, self.dist.device
        if self.config.strategy.stage != 3:
            return meta.materialize(device)
        # Not entered as a context: that would also cast every parameter to one dtype.
        partitioner = self._deepspeed.zero.Init(config_dict_or_path=self._json, dtype=torch.float32)
        parameters = {name for name, _ in model.named_parameters()}
        for name, tensor in meta.values():
            assign(model, name, tensor.to(device))
            if name in parameters:
                partitioner._convert_to_zero_parameters([model.get_parameter(name)])
        move_buffers(model, device)
        # Blocks are not made "leaf modules": those reduce too early when a block's inputs need no gradient.
        return model

    def prepare(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._parameters, self._optimizer = trainable_parameters(model), optimizer
        self._engine: Any = self._deepspeed.initialize(model=model, optimizer=optimizer, config=self._json)[0]
        self._model, zero = self._engine, self._engine.optimizer
        self._state = (
            SplitParameters(zero, self._parameters, self.dist.device)
            if self.config.strategy.stage == 3
            else SplitGroups(zero, self._parameters)
        )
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
        engine = self._engine
        offloads = {"optimizer": engine.zero_offload_optimizer(), "parameters": engine.zero_offload_param()}
        notes = [
            f"{what} on {getattr(where.device, 'value', where.device)}" for what, where in offloads.items() if where
        ]
        return ", ".join([f"{type(engine).__name__} ZeRO-{int(engine.zero_optimization_stage())}", *notes])

    def files(self) -> dict[str, str]:
        return {"deepspeed.json": json.dumps(self._json, indent=2) + "\n"}

    @contextlib.contextmanager
    def accumulate(self, sync: bool) -> Iterator[nn.Module]:
        self._engine.set_gradient_accumulation_boundary(sync)
        yield self._engine

    def backward(self, loss: torch.Tensor) -> None:
        # DeepSpeed averages the gradients over the ranks, and this makes that a sum.
        self._engine.backward(loss * self.dist.dp_size)

    def optimizer_step(self) -> Metrics:
        zero = self._engine.optimizer
        values: Metrics = {"loss_scale": zero.loss_scale} if self.precision.scales_loss else {}
        self._engine.step()
        return {"grad_norm": math.inf if zero.overflow else self._engine.get_global_grad_norm(), **values}

    def _reshard(self) -> None:
        if self.config.strategy.stage == 3:
            self._engine.optimizer._partition_all_parameters()

    def local_shards(self, writing: bool = False) -> Iterator[Tensors]:
        return self._state.local_shards(writing)

    def optimizer_state(self, name: str) -> Tensors:
        return self._state.optimizer_state(name)

    def full_tensor(self, name: str, piece: torch.Tensor) -> torch.Tensor:
        return self._state.full_tensor(name, piece) if piece.ndim else piece

    def load_full_tensor(self, name: str, piece: torch.Tensor, whole: torch.Tensor) -> None:
        if piece.ndim:
            self._state.load_full_tensor(name, piece, whole)
        else:
            piece.copy_(whole)

    def numel(self, name: str) -> int:
        return getattr(self._parameters[name], "ds_numel", super().numel(name))

    def loss_scale(self) -> LossScale | None:
        if not self.precision.scales_loss:
            return None
        scaler = self._engine.optimizer.loss_scaler
        # DeepSpeed counts on through each doubling.
        good = scaler.cur_iter - scaler.last_overflow_iter - 1
        return LossScale(scaler.cur_scale, good and (good - 1) % SCALE_WINDOW + 1)

    def set_loss_scale(self, state: LossScale) -> None:
        if self.precision.scales_loss:
            scaler = self._engine.optimizer.loss_scaler
            scaler.cur_scale, scaler.cur_iter, scaler.last_overflow_iter = state.scale, state.good_steps, -1

    def close(self) -> None:
        self._engine.destroy()
        # Recomputation that stops inside a layer leaves it on this stack, which would keep the model alive. It has to
        # stop early: run to its end, it releases a block's last layer just before that layer's backward.
        self._deepspeed.runtime.zero.parameter_offload.FWD_MODULE_STACK.clear()
