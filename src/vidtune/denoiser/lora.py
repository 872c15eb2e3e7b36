"""LoRA: its settings, adding it to a model, the names of its tensors, and a fused forward pass.

The layers are peft's. A parameter has two names. Its live name, in the model, shows peft's wrappers, as in
`to_q.base_layer.weight` and `to_q.lora_A.default.weight`. Its stored name, in checkpoints and exports, does not:
`to_q.weight` and `to_q.lora_A.weight`.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import peft
import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn

from vidtune.utils import randomness
from vidtune.utils.modules import replace_forward

# The name that diffusers gives a LoRA file.
FILE_NAME = "pytorch_lora_weights.safetensors"

# The end of a LoRA tensor's live name, and the end of its stored name.
_SUFFIXES = {
    ".lora_A.default.weight": ".lora_A.weight",
    ".lora_B.default.weight": ".lora_B.weight",
    ".lora_magnitude_vector.default.weight": ".lora_magnitude_vector",
}


@dataclass(frozen=True)
class Lora:
    """The settings of a LoRA, which adds `scale`·B·A to the weight of each target. Checkpoints store these fields.

    Attributes:
        targets: The full names of the adapted linear layers.
        rank: A is [rank, in_features], and B is [out_features, rank].
        alpha: The numerator of `scale`.
        dropout: The probability of dropout on the input of A.
        dora: Whether each target also trains a magnitude vector, [out_features], as in DoRA.
        rslora: Whether `scale` divides by the square root of the rank, as in rank-stabilised LoRA.
        ranks: The rank of each target whose rank is not `rank`. Only a LoRA that was read from a file has any.
        alphas: The alpha of each target whose alpha is not `alpha`.
    """

    targets: list[str]
    rank: int
    alpha: float
    dropout: float = 0.0
    dora: bool = False
    rslora: bool = False
    ranks: dict[str, int] = field(default_factory=dict)
    alphas: dict[str, float] = field(default_factory=dict)

    def rank_of(self, target: str) -> int:
        """Return the rank of one target."""
        return self.ranks.get(target, self.rank)

    def scale(self, target: str) -> float:
        """Return the factor by which one target's B·A is multiplied."""
        rank = self.rank_of(target)
        return self.alphas.get(target, self.alpha) / (math.sqrt(rank) if self.rslora else rank)

    def describe(self) -> str:
        """Return a phrase such as "rank 32 and alpha 16 (scale 0.5)", with a range for what differs between layers."""

        def span(values: list[float]) -> str:
            return " to ".join(f"{value:g}" for value in sorted({min(values), max(values)}))

        ranks = span([self.rank_of(name) for name in self.targets])
        alphas = span([self.alphas.get(name, self.alpha) for name in self.targets])
        scales = span([self.scale(name) for name in self.targets])
        return f"rank {ranks} and alpha {alphas} ({'rank-stabilised, ' if self.rslora else ''}scale {scales})"

    def peft_settings(self) -> dict[str, Any]:
        """Return the settings as keyword arguments of `peft.LoraConfig`."""
        settings: dict[str, Any] = {
            "target_modules": self.targets,
            "r": self.rank,
            "lora_alpha": self.alpha,
            "lora_dropout": self.dropout,
            "use_dora": self.dora,
            "use_rslora": self.rslora,
        }
        for key, values in (("rank_pattern", self.ranks), ("alpha_pattern", self.alphas)):
            if values:
                # Without the anchor, peft would apply a value to every layer whose name ends in this one.
                settings[key] = {f"^{re.escape(name)}": values[name] for name in self.targets if name in values}
        return settings


def inject(model: nn.Module, lora: Lora) -> None:
    """Wrap each target in a peft LoRA layer. The new parameters are on the meta device, for the caller to fill."""
    # peft matches a regular expression against whole names, but a list against their ends, such as every `proj_out`.
    settings = lora.peft_settings() | {"target_modules": "|".join(map(re.escape, lora.targets))}
    peft.inject_adapter_in_model(peft.LoraConfig(**settings), model, low_cpu_mem_usage=True)


def initial_value(name: str, rank: int, layer: nn.Linear, pretrained: Mapping[str, Tensor], seed: int) -> Tensor:
    """Return the fp32 starting value of the LoRA tensor with the stored name `name`, which adapts `layer`.

    As in peft, A is uniform, B is zero and DoRA's magnitudes are the row norms of the pretrained weight, so the
    layer's output is unchanged. A is seeded by its name, so that it is the same on all ranks and devices.
    """
    if name.endswith(".lora_A.weight"):
        bound = 1 / math.sqrt(layer.in_features)
        return torch.empty(rank, layer.in_features).uniform_(-bound, bound, generator=randomness.generator(seed, name))
    if name.endswith(".lora_B.weight"):
        return torch.zeros(layer.out_features, rank)
    return pretrained[f"{target_of(name)}.weight"].float().norm(dim=1)


# The names of the tensors


def stored_name(live_name: str) -> str:
    """Return the name that any parameter of the model has in checkpoints and exports."""
    for live_suffix, stored_suffix in _SUFFIXES.items():
        if live_name.endswith(live_suffix):
            return live_name.removesuffix(live_suffix) + stored_suffix
    return live_name.replace(".base_layer.", ".")


def target_of(name: str) -> str | None:
    """Return the adapted layer that a stored name belongs to, or None if the tensor is not part of a LoRA."""
    for suffix in _SUFFIXES.values():
        if name.endswith(suffix):
            return name.removesuffix(suffix)
    return None


def adapter_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the model's LoRA parameters, by live name."""
    return {name: parameter for name, parameter in model.named_parameters() if name.endswith(tuple(_SUFFIXES))}


# The fused forward and backward pass


def fuse_lora(model: nn.Module, direct: bool) -> None:
    """Make each plain LoRA layer run as the one operator `adapted_linear`. The weights are not merged.

    peft casts the input to fp32 and back, and makes three more tensors of the output's size. The operator adds the
    low-rank product in place, forward and backward, and gives gradient checkpointing a single result to keep.

    `direct` says whether a layer's weights can be read without calling it, which is not so if they are quantized or
    are gathered by a hook. If it is false, only peft's cast is turned off.
    """
    layers: list[Any] = list(model.modules())
    for layer in layers:
        if hasattr(layer, "cast_input_dtype_enabled"):
            # Autocast would undo the cast at once.
            layer.cast_input_dtype_enabled = False
        if direct and type(layer) is LoraLinear and _can_fuse(layer):
            replace_forward(layer, _fused_forward)


def _can_fuse(layer: LoraLinear) -> bool:
    """Return whether the layer has a frozen base, no variant such as DoRA, and no dropout."""
    frozen = not any(parameter.requires_grad for parameter in layer.base_layer.parameters())
    return frozen and not layer.lora_variant and isinstance(layer.lora_dropout["default"], nn.Identity)


def _fused_forward(layer: LoraLinear, x: Tensor) -> Tensor:
    base = layer.base_layer
    # Autocast does not know the operator, so its inputs are cast here.
    device_type = x.device.type
    dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else base.weight.dtype
    down = layer.lora_A["default"].weight
    up = layer.lora_B["default"].weight * layer.scaling["default"]
    bias = None if base.bias is None else base.bias.to(dtype)
    rows = x.reshape(-1, x.shape[-1]).to(dtype)
    output, _ = adapted_linear(rows, base.weight.to(dtype), bias, down.to(dtype), up.to(dtype))
    return output.unflatten(0, x.shape[:-1])


@torch.library.custom_op("vidtune::adapted_linear", mutates_args=())
def adapted_linear(x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """Return x·Wᵀ + b + x·Aᵀ·Bᵀ, [rows, out], and the x·Aᵀ that the backward pass needs, [rows, rank].

    `x` is [rows, in] and `weight` is [out, in]. `down` is A, [rank, in], and `up` is B, [out, rank], already scaled.
    All have one dtype. `weight` and `bias` get no gradient, and a gradient of the second result is ignored.
    """
    low_rank = x @ down.T
    return nn.functional.linear(x, weight, bias).addmm_(low_rank, up.T), low_rank


@adapted_linear.register_fake
def _output_shapes(x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape[0], weight.shape[0]), x.new_empty(x.shape[0], down.shape[0])


def _save_for_backward(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
    x, weight, _, down, up = inputs
    _, low_rank = output
    ctx.save_for_backward(x, weight, down, up, low_rank)


def _backward(ctx: Any, grad_output: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
    x, weight, down, up, low_rank = ctx.saved_tensors
    if ctx.needs_input_grad[0]:
        # The input's gradient, g·W + g·B·A, is the same operator on the transposed weights.
        grad_x, grad_low_rank = adapted_linear(grad_output, weight.T, None, up.T, down.T)
    else:
        grad_x = None
        grad_low_rank = grad_output @ up
    grad_down = grad_low_rank.T @ x
    grad_up = grad_output.T @ low_rank
    return grad_x, None, None, grad_down, grad_up


adapted_linear.register_autograd(_backward, setup_context=_save_for_backward)
