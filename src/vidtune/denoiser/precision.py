"""Mixed precision (`precision`): choosing the dtypes, applying autocast, and quantizing frozen layers to fp8 or NF4."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from vidtune.config.schema import QUANTIZED, PrecisionConfig
from vidtune.errors import UserError, import_extra
from vidtune.utils import console
from vidtune.utils.modules import replace_forward, stays_fp32

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
# The bytes that one quantized weight takes, with its share of the scales. NF4 has an 8-bit scale for every 64 weights,
# and an fp32 scale for every 256 of those.
PACKED_BYTES = {"fp8": 1.001, "nf4": 0.516}

_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


@dataclass(frozen=True)
class Precision:
    """The dtypes of a job, with every `auto` resolved.

    Attributes:
        frozen: The dtype of the weights that do not train.
        trainable: The dtype of the weights that train. Updates to bf16 weights are rounded stochastically.
        compute: The dtype of autocast, which is off for fp32.
        quantized: `fp8` or `nf4` if the frozen linear layers of the blocks are stored in that format, not in `frozen`.
    """

    frozen: torch.dtype = torch.float32
    trainable: torch.dtype = torch.float32
    compute: torch.dtype = torch.float32
    quantized: str | None = None

    @property
    def scales_loss(self) -> bool:
        """Whether the loss must be scaled, to keep fp16 gradients from underflowing."""
        return self.compute == torch.float16

    @property
    def bytes_per_frozen_weight(self) -> float:
        """The size of one frozen weight, after any quantization."""
        return PACKED_BYTES.get(str(self.quantized), self.frozen.itemsize)

    def __str__(self) -> str:
        frozen = DTYPE_NAMES[self.frozen]
        if self.quantized:
            frozen = f"{self.quantized} and {frozen}"
        trainable = DTYPE_NAMES[self.trainable]
        if self.trainable == torch.bfloat16:
            trainable += " with stochastic rounding"
        compute = DTYPE_NAMES[self.compute]
        if self.scales_loss:
            compute += " with loss scaling"
        return f"frozen {frozen}, trainable {trainable}, compute {compute}"


def resolve_precision(config: PrecisionConfig, native: str, device: torch.device) -> Precision:
    """Return the dtypes for a job on `device`, and warn if fp16 may overflow.

    `native` is the name of the dtype that the model was trained in, such as `bf16`.
    """
    has_bf16 = device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
    precision = choose_precision(config, native, device.type, has_bf16)
    if precision.compute == torch.float16 and native == "bf16":
        console.warn("this model was trained in bf16 and may overflow in fp16. Use precision=bf16 if the GPU has it.")
    return precision


def choose_precision(config: PrecisionConfig, native: str, device_type: str, has_bf16: bool) -> Precision:
    """Return the dtypes for a device that is only described, so that a job can be planned for another machine."""
    compute = config.compute
    if compute == "auto":
        compute = automatic_precision(config, native, device_type, has_bf16)
    if compute == "bf16" and not has_bf16:
        raise UserError("This GPU has no bf16. Use precision=fp16 or precision=fp32.")
    frozen = config.frozen if config.frozen in DTYPES else compute
    quantized = config.frozen if config.frozen in QUANTIZED else None
    return Precision(DTYPES[frozen], DTYPES[config.trainable], DTYPES[compute], quantized)


def automatic_precision(config: PrecisionConfig, native: str, device_type: str, has_bf16: bool) -> str:
    """Return the name of the dtype that `precision.compute=auto` stands for.

    If the config asks for half-precision weights, it is their dtype. Otherwise it is fp32 on a CPU and the model's
    native dtype on a GPU, with fp16 in place of a bf16 that the GPU lacks.
    """
    for weights in (config.trainable, config.frozen):
        if weights in ("bf16", "fp16"):
            return weights
    if device_type != "cuda":
        return "fp32"
    if native == "bf16" and not has_bf16:
        return "fp16"
    return native


# Autocast


def apply_autocast(model: nn.Module, compute: torch.dtype, device: torch.device) -> None:
    """Make the model run under autocast to `compute`, unless that is fp32.

    Autocast is entered inside the model's own `forward`, where no backend's wrapper can switch it off. The modules
    that diffusers keeps in fp32 compute in fp32, and the other norms in the dtype of their input.
    """
    if compute == torch.float32:
        return
    model.forward = functools.partial(_autocast_forward, device.type, compute, model.forward)
    for name, module in model.named_modules():
        own_name = name.rpartition(".")[2]
        if stays_fp32(model, own_name) and any(isinstance(layer, nn.Linear) for layer in module.modules()):
            # fp32 weights are not enough for these modules, because autocast would still run their matmuls in half.
            module.forward = functools.partial(_fp32_forward, module.forward)
        elif type(module) in _NORMS and not stays_fp32(model, name):
            replace_forward(module, _norm_in_input_dtype)


def _autocast_forward(
    device_type: str, dtype: torch.dtype, forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    # Autocast's cache would hold a half copy of every trainable weight for the whole pass, and each is used only once.
    with torch.autocast(device_type, dtype, cache_enabled=False):
        return forward(*args, **kwargs)


def _fp32_forward(forward: Callable[..., Any], first: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(first.device.type, enabled=False):
        return forward(first.float(), *args, **kwargs)


def _norm_in_input_dtype(norm: Any, x: torch.Tensor) -> torch.Tensor:
    """Run a norm as the stock pipelines do.

    CUDA's autocast would copy the input to fp32, which is needless because the kernels accumulate in fp32 anyway.
    """
    weight = None if norm.weight is None else norm.weight.to(x.dtype)
    bias = getattr(norm, "bias", None)
    if bias is not None:
        bias = bias.to(x.dtype)
    with torch.autocast(x.device.type, enabled=False):
        if isinstance(norm, nn.GroupNorm):
            return nn.functional.group_norm(x, norm.num_groups, weight, bias, norm.eps)
        if isinstance(norm, nn.RMSNorm):
            return nn.functional.rms_norm(x, list(norm.normalized_shape), weight, norm.eps)
        return nn.functional.layer_norm(x, norm.normalized_shape, weight, bias, norm.eps)


# Quantization

Quantizer = Callable[[nn.Linear], nn.Linear]


def quantizer(kind: str) -> Quantizer:
    """Return the function that converts a loaded linear layer to `fp8` or `nf4`, on the device where it is.

    The library is imported now, so that a missing one is reported before any weight is loaded.
    """
    factories = {"fp8": _fp8_quantizer, "nf4": _nf4_quantizer}
    return factories[kind]()


def _fp8_quantizer() -> Quantizer:
    # torchao keeps a scale for each row. A plain cast has none, and most weights are too small for 8-bit floats.
    torchao = import_extra("torchao.quantization", "fp8")

    def quantize(layer: nn.Linear) -> nn.Linear:
        torchao.quantize_(layer, torchao.Float8WeightOnlyConfig(set_inductor_config=False))
        replace_forward(layer, _fp8_forward)
        return layer

    return quantize


def _fp8_forward(layer: Any, x: torch.Tensor) -> torch.Tensor:
    weight = layer.weight
    output = _Fp8Matmul.apply(x.to(weight.dtype), weight.qdata, weight.scale)
    return output if layer.bias is None else output + layer.bias


class _Fp8Matmul(torch.autograd.Function):
    """Multiplies by the transpose of an fp8 weight, and dequantizes that again in the backward pass.

    torchao's own layer gives the same results, but saves the dequantized weight for the backward pass. Every block that
    is not checkpointed would then hold its weights unquantized, and out of the reach of block swap.
    """

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, values: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(values, scale)
        # Transposing first also keeps torch.compile from reusing this copy in the backward pass.
        return x @ _dequantize(values.T, scale.T, x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        values, scale = ctx.saved_tensors
        return gradient @ _dequantize(values, scale, gradient.dtype), None, None


def _dequantize(values: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    # Every dtype holds fp8 values exactly, and the product is in fp32, as the scale is.
    return (values.to(dtype) * scale).to(dtype)


def _nf4_quantizer() -> Quantizer:
    bnb = import_extra("bitsandbytes.nn", "nf4")

    def quantize(layer: nn.Linear) -> nn.Linear:
        weight = layer.weight
        with torch.device("meta"):
            quantized = bnb.Linear4bit(
                layer.in_features, layer.out_features, bias=False, compute_dtype=weight.dtype, quant_type="nf4"
            )
        quantized.weight = bnb.Params4bit(weight.data, requires_grad=False, quant_type="nf4", module=quantized)
        quantized.bias = layer.bias
        # Otherwise validation on some CPUs would repack the weight for good, into a format that has no backward pass.
        quantized.support_avx512bf16_for_cpu = False
        # Params4bit quantizes when it is moved.
        return quantized.to(weight.device)

    return quantize
