"""Carries Adam's moments between their plain and 8-bit forms, so that a run can be resumed with another optimizer."""

import math
from collections.abc import Callable, Container, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim.adamw import adamw

from vidtune.config.schema import MemoryConfig, OptimConfig
from vidtune.errors import UserError, import_extra
from vidtune.memory.offload import pinned
from vidtune.types import Tensors

MOMENTS = ("exp_avg", "exp_avg_sq")
# As in bitsandbytes: a scale for every 256 values, and small tensors are not worth packing.
SCALED_TOGETHER, _SMALLEST_PACKED = 256, 4096


def state_bytes(kind: str, count: int, dtype: torch.dtype) -> int:
    """Of both moments of a parameter with `count` elements."""
    return 2 * (count + 4 * -(-count // SCALED_TOGETHER)) if _packs(kind, count) else 2 * count * dtype.itemsize


def _packs(kind: str, count: int) -> bool:
    return "8bit" in kind and count >= _SMALLEST_PACKED


class TensorwiseAdamW(torch.optim.AdamW):
    """`kind` is a value of `memory.optimizer`.

    Results in bf16 are rounded stochastically. Rounding to nearest loses any change under 0.4%, which is most updates,
    and all of the second moment's decay at β2 = 0.999. torchao and bitsandbytes round the moments to nearest.
    Paging is explicit, where bitsandbytes leaves it to the driver, so that memory can be planned.
    """

    def __init__(self, groups: Any, kind: str, **settings: Any) -> None:
        super().__init__(groups, **settings)
        self._kind = kind
        self._bnb = import_extra("bitsandbytes.functional", "8bit") if "8bit" in kind else None
        self._maps: dict[torch.device, list[torch.Tensor]] = {}

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self.update(parameter, parameter.grad, group)
        if "paged" in self._kind and torch.cuda.is_initialized():
            torch.cuda.synchronize()  # A checkpoint reads the host's copy.

    @torch.no_grad()
    def update(self, parameter: torch.Tensor, gradient: torch.Tensor, group: dict[str, Any]) -> None:
        state = self.state[parameter] = self.state[parameter] or self._new_state(parameter)
        stored = {key: value for key, value in state.items() if key != "step"} | {"weight": parameter}
        near = {key: value.to(parameter.device, non_blocking=True) for key, value in stored.items()}
        exact = {key: value.float() if value.is_floating_point() else value for key, value in near.items()}
        update = self._packed_update if _packs(self._kind, parameter.numel()) else self._plain_update
        update(exact, gradient.float().contiguous(), state["step"], group)
        for key, value in exact.items():
            if stored[key].dtype == torch.bfloat16:
                # bf16 is the upper half of an fp32: random lower bits carry into it with just the right probability.
                bits = value.view(torch.int32)
                bits.add_(torch.randint_like(bits, 1 << 16)).bitwise_and_(-(1 << 16))
                near[key].copy_(value)
            if near[key] is not stored[key]:
                stored[key].copy_(near[key], non_blocking=True)

    def _new_state(self, parameter: torch.Tensor) -> Tensors:
        def zeros(shape: Any, dtype: torch.dtype) -> torch.Tensor:
            if "paged" in self._kind:
                return pinned(shape, dtype, parameter.device).zero_()
            return parameter.new_zeros(shape, dtype=dtype)

        if not _packs(self._kind, parameter.numel()):
            moments = {name: zeros(parameter.shape, parameter.dtype) for name in MOMENTS}
            return moments | {"step": torch.zeros((), device=parameter.device)}
        codes = {f"{name}_codes": zeros(parameter.shape, torch.uint8) for name in MOMENTS}
        scales = {
            f"{name}_scales": zeros((-(-parameter.numel() // SCALED_TOGETHER),), torch.float32) for name in MOMENTS
        }
        return codes | scales | {"step": torch.zeros(())}

    def _plain_update(self, exact: Tensors, gradient: torch.Tensor, step: torch.Tensor, group: dict[str, Any]) -> None:
        settings = {key: group[key] for key in ("lr", "weight_decay", "eps", "amsgrad", "maximize", "fused")}
        first, second = ([exact[name]] for name in MOMENTS)
        beta1, beta2 = group["betas"]
        adamw([exact["weight"]], [gradient], first, second, [], [step], beta1=beta1, beta2=beta2, **settings)

    def _packed_update(self, exact: Tensors, gradient: torch.Tensor, step: torch.Tensor, group: dict[str, Any]) -> None:
        assert self._bnb
        if gradient.device not in self._maps:
            self._maps[gradient.device] = [code_map(name).to(gradient.device) for name in MOMENTS]
        self._bnb.optimizer_update_8bit_blockwise(
            *("adam", gradient, exact["weight"], *(exact[f"{name}_codes"] for name in MOMENTS)),
            *(*group["betas"], 0.0, 0.0, group["eps"], int(step.add_(1)), group["lr"]),
            *(*self._maps[gradient.device], *(exact[f"{name}_scales"] for name in MOMENTS)),
            weight_decay=group["weight_decay"],
        )


def code_map(moment: str) -> torch.Tensor:
    """The value that each of the 256 codes stands for, as a share of its block's scale."""
    return import_extra("bitsandbytes.functional", "8bit").create_dynamic_map(signed=moment == "exp_avg")


def lr_multiplier(config: OptimConfig, step: int, steps: int) -> float:
    """What step 1, 2, … multiplies each learning rate by. It is never 0, so no step is wasted."""
    warmup = config.warmup_steps or 0
    if step <= warmup:
        return step / warmup
    done = (step - 1 - warmup) / (steps - warmup)
    return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[config.schedule]


def make_optimizer(
    parameters: Mapping[str, nn.Parameter],
    matrices: Container[str],
    rate: Callable[[str], float | None],
    config: OptimConfig,
    memory: MemoryConfig,
) -> torch.optim.Optimizer:
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in parameters.items():
        # Decay would pull gains, biases and mixing factors towards 0, which is not their neutral value.
        decay = config.weight_decay if name in matrices else 0.0
        groups.setdefault((rate(name) or config.lr, decay), []).append(parameter)
    settings = [{"params": members, "lr": lr, "base_lr": lr, "weight_decay": d} for (lr, d), members in groups.items()]
    shared: dict[str, Any] = {"betas": (config.betas[0], config.betas[1]), "eps": config.eps, "fused": True}
    half = any(parameter.dtype == torch.bfloat16 for parameter in parameters.values())
    if half or memory.optimizer != "adamw" or memory.step_in_backward:
        return TensorwiseAdamW(settings, memory.optimizer, **shared)
    return torch.optim.AdamW(settings, **shared)


def convert_optimizer_state(name: str, stored: Tensors, live: Tensors) -> Tensors:
    """A parameter's stored optimizer state, whole, under the keys of this job's optimizer. `live` holds its pieces."""
    state = dict(stored)
    for moment in MOMENTS:
        codes, scales = f"{moment}_codes", f"{moment}_scales"
        if codes in state and moment in live:
            state[moment] = _unpack(moment, state.pop(codes), state.pop(scales))
        elif moment in state and codes in live:
            state[codes], state[scales] = _pack(moment, state.pop(moment))
    if state.keys() != live.keys():
        raise UserError(
            f"The checkpoint's optimizer keeps {', '.join(sorted(stored))} for {name}, which this job's optimizer "
            "cannot take. Resume with the memory.optimizer in the run's config.yaml."
        )
    return state


def _unpack(moment: str, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return code_map(moment).to(codes.device)[codes.int()] * _spread(scales, codes)


def _pack(moment: str, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    levels, values = code_map(moment).to(values.device), values.float()
    blocks = torch.nn.functional.pad(values.flatten(), (0, -values.numel() % SCALED_TOGETHER)).view(-1, SCALED_TOGETHER)
    scales = blocks.abs().amax(1)
    shares = values / _spread(scales, values).clamp_min(torch.finfo().tiny)
    # Adam divides by the second moment, so what is above 0 must not be rounded to it.
    shares = torch.where(shares > 0, shares.clamp_min(levels[levels > 0].min()), shares)
    return torch.bucketize(shares, (levels[1:] + levels[:-1]) / 2, out_int32=True).byte(), scales


def _spread(scales: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return scales.repeat_interleave(SCALED_TOGETHER)[: like.numel()].view(like.shape)
