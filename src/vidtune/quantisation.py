"""Frozen linear layers in 8 or 4 bits."""

from collections.abc import Callable

import torch
from torch import nn

from vidtune.errors import import_extra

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
