"""AdamW one tensor at a time, for state that is in bf16, in 8 bits or on the host. The update itself is in fp32."""

from typing import Any

import torch
from torch.optim.adamw import adamw

from vidtune.errors import import_extra
from vidtune.hosting.link import pinned
from vidtune.samples import Tensors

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
