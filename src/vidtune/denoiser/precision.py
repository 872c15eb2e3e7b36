"""Frozen linear layers in 8 or 4 bits."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from vidtune.config.schema import PrecisionConfig
from vidtune.config.validate import QUANTISED
from vidtune.errors import UserError, import_extra
from vidtune.utils import console
from vidtune.utils.modules import replace_forward, stays_fp32

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


@dataclass(frozen=True)
class Precision:
    frozen: torch.dtype = torch.float32
    trainable: torch.dtype = torch.float32
    compute: torch.dtype = torch.float32
    # How the frozen linear layers of the blocks are stored, if not in `frozen`.
    quantised: str | None = None

    @property
    def scales_loss(self) -> bool:
        return self.compute == torch.float16

    def __str__(self) -> str:
        frozen = f"{self.quantised} and {DTYPE_NAMES[self.frozen]}" if self.quantised else DTYPE_NAMES[self.frozen]
        scaling = " with loss scaling" if self.scales_loss else ""
        rounding = " with stochastic rounding" if self.trainable == torch.bfloat16 else ""
        trainable, compute = DTYPE_NAMES[self.trainable], DTYPE_NAMES[self.compute]
        return f"frozen {frozen}, trainable {trainable}{rounding}, compute {compute}{scaling}"


def resolve_precision(config: PrecisionConfig, native: str, device: torch.device) -> Precision:
    has_bf16 = device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
    settled = choose_precision(config, native, device.type, has_bf16)
    if settled.compute == torch.float16 and native == "bf16":
        console.warn("this model was trained in bf16 and may overflow in fp16. Use precision=bf16 if the GPU has it.")
    return settled


def choose_precision(config: PrecisionConfig, native: str, device_type: str, has_bf16: bool) -> Precision:
    compute = config.compute if config.compute != "auto" else automatic_precision(config, native, device_type, has_bf16)
    if compute == "bf16" and not has_bf16:
        raise UserError("This GPU has no bf16. Use precision=fp16 or precision=fp32.")
    frozen = config.frozen if config.frozen in DTYPES else compute
    quantised = config.frozen if config.frozen in QUANTISED else None
    return Precision(DTYPES[frozen], DTYPES[config.trainable], DTYPES[compute], quantised)


def automatic_precision(config: PrecisionConfig, native: str, device_type: str, has_bf16: bool) -> str:
    """The compute dtype: the one that half weights imply, else the model's own on a GPU, else fp32."""
    for chosen in (config.trainable, config.frozen):
        if chosen in ("bf16", "fp16"):
            return chosen
    if device_type != "cuda":
        return "fp32"
    return "fp16" if native == "bf16" and not has_bf16 else native


def apply_autocast(model: nn.Module, compute: torch.dtype, device: torch.device) -> None:
    """Inside the model's own forward, where no backend's wrapper can switch it off."""
    if compute == torch.float32:
        return
    model.forward = functools.partial(_in_half, device.type, compute, model.forward)
    for name, module in model.named_modules():
        # fp32 weights are not enough for these modules: autocast would still multiply by them in half.
        if stays_fp32(model, name.rpartition(".")[2]) and any(isinstance(m, nn.Linear) for m in module.modules()):
            module.forward = functools.partial(_in_fp32, module.forward)
        elif type(module) in _NORMS and not stays_fp32(model, name):
            replace_forward(module, _in_own_dtype)


def _in_half(device: str, dtype: torch.dtype, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # A cached half copy of every trainable weight would last the whole forward pass, and each is used once.
    with torch.autocast(device, dtype, cache_enabled=False):
        return forward(*args, **kwargs)


def _in_fp32(forward: Callable[..., Any], first: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(first.device.type, enabled=False):
        return forward(first.float(), *args, **kwargs)


def _in_own_dtype(norm: Any, x: torch.Tensor) -> torch.Tensor:
    """As in the stock pipelines. CUDA's autocast would copy the input to fp32, though the kernels sum in fp32."""
    weight, bias = (
        None if value is None else value.to(x.dtype) for value in (norm.weight, getattr(norm, "bias", None))
    )
    with torch.autocast(x.device.type, enabled=False):
        if isinstance(norm, nn.GroupNorm):
            return nn.functional.group_norm(x, norm.num_groups, weight, bias, norm.eps)
        if isinstance(norm, nn.RMSNorm):
            return nn.functional.rms_norm(x, list(norm.normalized_shape), weight, norm.eps)
        return nn.functional.layer_norm(x, norm.normalized_shape, weight, bias, norm.eps)


Quantiser = Callable[[nn.Linear], nn.Module]
# For each weight, with its share of the scales.
PACKED_BYTES = {"fp8": 1.001, "nf4": 0.5625}


def quantiser(kind: str) -> Quantiser:
    """Converts one filled layer, on its device. A missing library is reported now, before any weight loads."""
    return {"fp8": _fp8, "nf4": _nf4}[kind]()


def _fp8() -> Quantiser:
    # A scale for each row, which a plain cast lacks: most weights are too small for 8-bit floats as they are.
    torchao = import_extra("torchao.quantization", "fp8")

    def convert(layer: nn.Linear) -> nn.Module:
        torchao.quantize_(layer, torchao.Float8WeightOnlyConfig(set_inductor_config=False))
        return layer

    return convert


def _nf4() -> Quantiser:
    bnb = import_extra("bitsandbytes.nn", "nf4")

    def convert(layer: nn.Linear) -> nn.Module:
        weight = layer.weight
        with torch.device("meta"):
            packed = bnb.Linear4bit(layer.in_features, layer.out_features, False, weight.dtype, quant_type="nf4")
        # Params4bit quantises when it is moved.
        packed.weight = bnb.Params4bit(weight.data, requires_grad=False, quant_type="nf4", module=packed)
        packed.bias = layer.bias
        return packed.to(weight.device)

    return convert
