"""AdamW, the default optimizer, with its paged, 8-bit and bf16 forms.

It is PyTorch's fused one, unless bf16 weights, 8-bit or paged state, or stepping in the backward pass call for
`TensorwiseAdamW`. A checkpoint's state can be converted between the plain and the 8-bit form, so that a run can be
resumed with another `memory.optimizer`.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from vidtune.config.schema import MemoryConfig, OptimConfig
from vidtune.errors import UserError, import_extra
from vidtune.memory.offload import pinned
from vidtune.types import Tensors

# The keys of Adam's two moments in a parameter's state. In 8 bits, each becomes `{key}_codes`, uint8 and of the
# parameter's shape, and `{key}_scales`, fp32 with one value for each block of the flattened parameter.
_MOMENTS = ("exp_avg", "exp_avg_sq")
# As in bitsandbytes, a block has 256 values, and a parameter of under 4096 is not worth quantizing.
_BLOCK_SIZE = 256
_MIN_8BIT_NUMEL = 4096


def make_adamw(groups: list[dict[str, Any]], config: OptimConfig, memory: MemoryConfig) -> torch.optim.AdamW:
    """Return the implementation of AdamW that suits the parameters' dtype and the `memory` settings."""
    defaults: dict[str, Any] = {"betas": (config.betas[0], config.betas[1]), "eps": config.eps, "fused": True}
    has_bf16_weights = any(parameter.dtype == torch.bfloat16 for group in groups for parameter in group["params"])
    if has_bf16_weights or memory.optimizer != "adamw" or memory.step_in_backward:
        return TensorwiseAdamW(groups, memory.optimizer, **defaults)
    return torch.optim.AdamW(groups, **defaults)


class TensorwiseAdamW(torch.optim.AdamW):
    """AdamW that updates one parameter at a time, in fp32, whatever its weights and moments are stored in.

    Results that are stored in bf16 are rounded stochastically. Rounding to nearest loses any change under 0.4%, which
    is most updates, and all of the second moment's decay at β2 = 0.999. torchao and bitsandbytes are not used for this,
    because they round the moments to nearest.

    `kind` is a value of `memory.optimizer`. With `8bit` in it, the moments are quantized as in bitsandbytes. With
    `paged`, they stay in pinned host memory and are copied to the device for each update. bitsandbytes leaves paging
    to the driver; here it is explicit, so that memory can be planned.
    """

    def __init__(self, groups: ParamsT, kind: str, **settings: Any) -> None:
        super().__init__(groups, **settings)
        self._kind = kind
        self._bnb = import_extra("bitsandbytes.functional", "8bit") if "8bit" in kind else None
        self._code_maps: dict[torch.device, list[torch.Tensor]] = {}

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update every parameter that has a gradient. Closures are not supported."""
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self.update(parameter, parameter.grad, group)
        if "paged" in self._kind and torch.cuda.is_initialized():
            # The copies back to the host must end before a checkpoint reads the state there.
            torch.cuda.synchronize()

    @torch.no_grad()
    def update(self, parameter: torch.Tensor, gradient: torch.Tensor, group: dict[str, Any]) -> None:
        """Update one parameter with the settings of its `group`. This may be called during the backward pass.

        Paged state is copied back asynchronously, and only `step` waits for that.
        """
        if not self.state[parameter]:
            self.state[parameter] = self._new_state(parameter)
        state = self.state[parameter]

        # A tensor that is already on the device, or already in fp32, is the same object in the next mapping.
        stored = {key: tensor for key, tensor in state.items() if key != "step"}
        stored["weight"] = parameter
        on_device = {key: tensor.to(parameter.device, non_blocking=True) for key, tensor in stored.items()}
        working = {key: tensor.float() if tensor.is_floating_point() else tensor for key, tensor in on_device.items()}

        update = self._update_8bit if _is_8bit(self._kind, parameter.numel()) else self._update_plain
        update(working, gradient.float().contiguous(), state["step"], group)

        for key, tensor in working.items():
            if stored[key].dtype == torch.bfloat16:
                _round_stochastically_to_bf16(tensor)
                on_device[key].copy_(tensor)
            if on_device[key] is not stored[key]:
                stored[key].copy_(on_device[key], non_blocking=True)

    def _new_state(self, parameter: torch.Tensor) -> Tensors:
        def zeros(shape: Iterable[int], dtype: torch.dtype) -> torch.Tensor:
            if "paged" in self._kind:
                return pinned(shape, dtype, parameter.device).zero_()
            return parameter.new_zeros(tuple(shape), dtype=dtype)

        if _is_8bit(self._kind, parameter.numel()):
            blocks = _block_count(parameter.numel())
            codes = {f"{moment}_codes": zeros(parameter.shape, torch.uint8) for moment in _MOMENTS}
            scales = {f"{moment}_scales": zeros((blocks,), torch.float32) for moment in _MOMENTS}
            # bitsandbytes takes the step as a Python number, so it stays on the host.
            return codes | scales | {"step": torch.zeros(())}
        moments = {moment: zeros(parameter.shape, parameter.dtype) for moment in _MOMENTS}
        return moments | {"step": torch.zeros((), device=parameter.device)}

    def _update_plain(self, working: Tensors, grad: torch.Tensor, step: torch.Tensor, group: dict[str, Any]) -> None:
        beta1, beta2 = group["betas"]
        settings = {key: group[key] for key in ("lr", "weight_decay", "eps", "amsgrad", "maximize", "fused")}
        adamw(
            params=[working["weight"]],
            grads=[grad],
            exp_avgs=[working["exp_avg"]],
            exp_avg_sqs=[working["exp_avg_sq"]],
            max_exp_avg_sqs=[],
            state_steps=[step],
            beta1=beta1,
            beta2=beta2,
            **settings,
        )

    def _update_8bit(self, working: Tensors, grad: torch.Tensor, step: torch.Tensor, group: dict[str, Any]) -> None:
        assert self._bnb
        if grad.device not in self._code_maps:
            self._code_maps[grad.device] = [_code_map(moment).to(grad.device) for moment in _MOMENTS]
        exp_avg_map, exp_avg_sq_map = self._code_maps[grad.device]
        beta1, beta2 = group["betas"]
        step.add_(1)
        self._bnb.optimizer_update_8bit_blockwise(
            "adam",
            grad,
            working["weight"],
            working["exp_avg_codes"],
            working["exp_avg_sq_codes"],
            beta1,
            beta2,
            0.0,  # beta3, which Adam does not use
            0.0,  # alpha, which Adam does not use
            group["eps"],
            int(step),
            group["lr"],
            exp_avg_map,
            exp_avg_sq_map,
            working["exp_avg_scales"],
            working["exp_avg_sq_scales"],
            weight_decay=group["weight_decay"],
        )


def _round_stochastically_to_bf16(tensor: torch.Tensor) -> None:
    """Round an fp32 tensor, in place, to values that bf16 holds exactly. It draws from the global generator."""
    # A bf16 is the upper half of an fp32. Random lower bits carry into that half with just the right probability.
    bits = tensor.view(torch.int32)
    bits.add_(torch.randint_like(bits, 1 << 16)).bitwise_and_(-(1 << 16))


# The size of the state, and its 8-bit form


def state_bytes(kind: str, count: int, dtype: torch.dtype) -> int:
    """Return the size of both moments of a parameter with `count` elements, under `memory.optimizer=kind`."""
    if _is_8bit(kind, count):
        return 2 * (count + torch.float32.itemsize * _block_count(count))
    return 2 * count * dtype.itemsize


def convert_optimizer_state(name: str, stored: Tensors, live: Tensors) -> Tensors:
    """Return a parameter's state from a checkpoint, quantized or dequantized to suit this job's optimizer.

    Args:
        name: The parameter's name, for the error if the state cannot be converted.
        stored: The checkpoint's state, as whole tensors. The result is whole too.
        live: The local shards of this job's state. Only the keys are read.
    """
    state = dict(stored)
    for moment in _MOMENTS:
        codes = f"{moment}_codes"
        scales = f"{moment}_scales"
        if codes in state and moment in live:
            state[moment] = _dequantize(moment, state.pop(codes), state.pop(scales))
        elif moment in state and codes in live:
            state[codes], state[scales] = _quantize(moment, state.pop(moment))
    if state.keys() != live.keys():
        raise UserError(
            f"The checkpoint's optimizer keeps {', '.join(sorted(stored))} for {name}, which this job's optimizer "
            "cannot take. Resume with the memory.optimizer in the run's config.yaml."
        )
    return state


def _is_8bit(kind: str, count: int) -> bool:
    return "8bit" in kind and count >= _MIN_8BIT_NUMEL


def _block_count(count: int) -> int:
    return (count + _BLOCK_SIZE - 1) // _BLOCK_SIZE


def _code_map(moment: str) -> torch.Tensor:
    """Return the value that each of the 256 codes stands for, as a fraction of its block's scale, in rising order."""
    return import_extra("bitsandbytes.functional", "8bit").create_dynamic_map(signed=moment == "exp_avg")


def _dequantize(moment: str, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return _code_map(moment).to(codes.device)[codes.int()] * _expand_scales(scales, codes)


def _quantize(moment: str, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the codes and the scales of a moment. Each value gets the nearest code."""
    code_map = _code_map(moment).to(values.device)
    values = values.float()
    padded = nn.functional.pad(values.flatten(), (0, -values.numel() % _BLOCK_SIZE))
    scales = padded.view(-1, _BLOCK_SIZE).abs().amax(1)
    fractions = values / _expand_scales(scales, values).clamp_min(torch.finfo().tiny)
    # Adam divides by the second moment, so a positive value must not be rounded to 0.
    smallest_positive = code_map[code_map > 0].min()
    fractions = torch.where(fractions > 0, fractions.clamp_min(smallest_positive), fractions)
    midpoints = (code_map[1:] + code_map[:-1]) / 2
    return torch.bucketize(fractions, midpoints, out_int32=True).byte(), scales


def _expand_scales(scales: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Repeat each block's scale for every element of the block, in the shape of `like`."""
    return scales.repeat_interleave(_BLOCK_SIZE)[: like.numel()].view(like.shape)
