"""ZeRO stages 1 to 3. DeepSpeed is called directly: on a CPU, Accelerate silently drops its plugin."""

import json
import math
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from vidtune import denoiser
from vidtune.backends.base import SCALE_WINDOW, Backend, LossScale, Metrics, set_rates
from vidtune.backends.deepspeed_config import generate
from vidtune.backends.world import World, require_process_group
from vidtune.backends.zero_state import SplitGroups, SplitParameters
from vidtune.config.schema import Config
from vidtune.errors import UserError, import_extra
from vidtune.models.filling import assign
from vidtune.precision import Precision
from vidtune.samples import Tensors


class DeepSpeedBackend(Backend):
    def __init__(self, config: Config, world: World, precision: Precision) -> None:
        super().__init__(config, world, precision)
        self._json = generate(config, precision, cuda=world.device.type == "cuda")
        self._deepspeed = deepspeed = import_extra("deepspeed", "deepspeed")
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated")  # DeepSpeed's to mend.
        # On a CPU this saves a minute of compiling, for a shared-memory shortcut that changes no result.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        if config.strategy.nvme_path and not deepspeed.ops.op_builder.AsyncIOBuilder().is_compatible():
            raise UserError("strategy.nvme_path needs libaio's headers and a C++ compiler. Install libaio-dev and g++.")
        os.environ.setdefault("LOCAL_RANK", "0")  # DeepSpeed reads it even when it is alone.
        require_process_group(world.device)
        deepspeed.init_distributed(verbose=False)
        self._check_overrides()

    def _check_overrides(self) -> None:
        try:
            self._deepspeed.DeepSpeedConfig(self._json)
        except (ValueError, AssertionError, TypeError) as error:
            reason = " ".join(line.strip() for line in str(error).splitlines()[:3])
            raise UserError(f"DeepSpeed refuses strategy.deepspeed: {reason}") from error

    def load(self, draft: denoiser.Draft) -> nn.Module:
        model, device = draft.model, self.world.device
        if self.config.strategy.stage != 3:
            return draft.fill(device)
        # Not entered as a context: that would also cast every parameter to one dtype.
        partitioner = self._deepspeed.zero.Init(config_dict_or_path=self._json, dtype=torch.float32)
        parameters = {name for name, _ in model.named_parameters()}
        for name, tensor in draft.values():
            assign(model, name, tensor.to(device))
            if name in parameters:
                partitioner._convert_to_zero_parameters([model.get_parameter(name)])
        denoiser.move_buffers(model, device)
        # Blocks are not made "leaf modules": those reduce too early when a block's inputs need no gradient.
        return model

    def prepare(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._parameters, self._optimizer = denoiser.trainable(model), optimizer
        self._engine: Any = self._deepspeed.initialize(model=model, optimizer=optimizer, config=self._json)[0]
        self._model, zero = self._engine, self._engine.optimizer
        self._state = (
            SplitParameters(zero, self._parameters, self.world.device)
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

    def accumulate(self, loss_of: Callable[[nn.Module], torch.Tensor], last: bool) -> torch.Tensor:
        self._engine.set_gradient_accumulation_boundary(last)
        loss = loss_of(self._engine)
        # Gradients are averaged over the ranks.
        self._engine.backward(loss * self.world.replicas)
        return loss.detach()

    def step(self, rate_factor: float) -> Metrics:
        set_rates(self._optimizer, rate_factor)
        zero = self._engine.optimizer
        values: Metrics = {"loss_scale": zero.loss_scale} if self.precision.scales_loss else {}
        self._engine.step()
        return {"grad_norm": math.inf if zero.overflow else self._engine.get_global_grad_norm(), **values}

    def _reshard(self) -> None:
        if self.config.strategy.stage == 3:
            self._engine.optimizer._partition_all_parameters()

    def pieces(self, writing: bool = False) -> Iterator[Tensors]:
        return self._state.pieces(writing)

    def optimizer_state(self, name: str) -> Tensors:
        return self._state.optimizer_state(name)

    def gather(self, name: str, piece: torch.Tensor) -> torch.Tensor:
        return self._state.gather(name, piece) if piece.ndim else piece

    def fill(self, name: str, piece: torch.Tensor, whole: torch.Tensor) -> None:
        if piece.ndim:
            self._state.fill(name, piece, whole)
        else:
            piece.copy_(whole)

    def size(self, name: str) -> int:
        return getattr(self._parameters[name], "ds_numel", super().size(name))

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
