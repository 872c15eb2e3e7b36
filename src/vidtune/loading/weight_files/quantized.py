"""Turns the fp8 and int8 weights of ComfyUI's files back into ordinary tensors, and refuses other packings.

A plain fp8 weight is only cast. A scaled weight is multiplied by the scale that is stored beside it. Other packings
need more than that product, so reading them this way would give a wrong model and no error.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import torch

from vidtune.errors import UserError
from vidtune.loading.weight_files.base import LazyTensor, WeightFile, damaged

_FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
# The last component of a tensor's name, in ComfyUI's older and newer spelling.
_WEIGHT_SCALES = ("scale_weight", "weight_scale")
_INPUT_SCALES = ("scale_input", "input_scale")
_MARKERS = ("scaled_fp8", "comfy_quant")
# The values of `format`, in a layer's description, for which a weight is the product with its scale.
_SCALED_FORMATS = ("float8_e4m3fn", "float8_e5m2", "int8_tensorwise")
# Patterns for the end of a tensor's name, and the packing that each belongs to.
_OTHER_PACKINGS = {
    r"weight_scale_2": "nvfp4",
    r"pre_quant_scale": "scales for each input channel",
    r"weight_scale_inv": "fp8 with scales for each block",
    r"weight\.absmax|weight\.quant_state\.\w+|SCB": "bitsandbytes",
    r"qweight|weight_packed": "packed integers",
    r"weight_zero_point|zero_point": "integers with a zero point",
    r"weight\._data": "quanto",
    r"_weight_qdata": "torchao",
}


def dequantized(stored: WeightFile) -> WeightFile:
    """Return a view of `stored` with its weights dequantized, and without its scales and markers."""
    tensors = stored.lazy_tensors()
    _refuse_other_packings(stored)
    kinds = {stored.quantization} if stored.quantization else set()
    notes = list(stored.notes)

    for name in _named(tensors, _WEIGHT_SCALES):
        weight_name = name.removesuffix(_last_component(name)) + "weight"
        # A scale without a weight stays in the list, so that it is reported as a tensor that the model has no use for.
        if weight_name in tensors:
            weight, scale = tensors[weight_name], tensors.pop(name)
            _require_simple_scale(stored.path, weight_name, weight, scale)
            tensors[weight_name] = LazyTensor(weight.shape, torch.float32, partial(_multiply, weight, scale))
            if weight.dtype.itemsize == 1:
                kinds.add("scaled fp8" if weight.dtype in _FP8_DTYPES else "scaled int8")

    plain_fp8 = False
    input_scales = _named(tensors, _INPUT_SCALES)
    for name in input_scales + _named(tensors, _MARKERS):
        del tensors[name]
    for name, tensor in tensors.items():
        if tensor.dtype in _FP8_DTYPES:
            # bf16 holds every fp8 value exactly.
            tensors[name] = LazyTensor(tensor.shape, torch.bfloat16, partial(_cast, tensor, torch.bfloat16))
            plain_fp8 = True
        elif _last_component(name) == "weight" and not (tensor.dtype.is_floating_point or tensor.dtype.is_complex):
            raise unsupported_packing(stored.path, f"{name} is in {tensor.dtype} and has no scale")
    if input_scales:
        notes.append(f"The {len(input_scales)} input scales in {stored.path} are for activations, and are not used.")

    quantization = " and ".join(sorted(kinds)) or ("fp8" if plain_fp8 else None)
    fields = {"metadata": stored.metadata, "partial": stored.partial, "quantization": quantization, "notes": notes}
    return WeightFile.of(stored.path, tensors, stored.files, **fields)


def unsupported_packing(path: Path, evidence: str) -> UserError:
    """Return the error for a file whose weights cannot be dequantized. `evidence` is a clause that says why."""
    return UserError(
        f"{path} is quantized in a way that vidtune cannot undo: {evidence}. "
        "Use the model's fp32, bf16, fp16, fp8, scaled fp8 or GGUF file."
    )


def _refuse_other_packings(stored: WeightFile) -> None:
    for layer, description in _layer_descriptions(stored):
        if description.get("convrot"):
            raise unsupported_packing(stored.path, f"{layer} is rotated (convrot)")
        if "format" in description and description["format"] not in _SCALED_FORMATS:
            raise unsupported_packing(stored.path, f"{layer} is in {description['format']}")
    for pattern, packing in _OTHER_PACKINGS.items():
        ending = re.compile(rf"\.({pattern})$")
        for name in filter(ending.search, stored):
            raise unsupported_packing(stored.path, f"it uses {packing}, as {name} shows")


def _layer_descriptions(stored: WeightFile) -> Iterator[tuple[str, dict[str, object]]]:
    """Yield each quantized layer's name and its JSON description, from the header and from `comfy_quant` tensors."""
    try:
        layers = list(json.loads(stored.metadata.get("_quantization_metadata", "{}")).get("layers", {}).items())
        for name in _named(stored, ("comfy_quant",)):
            layers.append((name.removesuffix(".comfy_quant"), json.loads(stored[name].numpy().tobytes())))
    except (ValueError, TypeError, AttributeError) as error:
        raise damaged(stored.path, f"the description of its quantization cannot be read: {error}") from error
    for layer, description in layers:
        yield layer, description if isinstance(description, dict) else {"format": description}


def _require_simple_scale(path: Path, name: str, weight: LazyTensor, scale: LazyTensor) -> None:
    if not (weight.dtype.is_floating_point or weight.dtype == torch.int8):
        raise unsupported_packing(path, f"{name} is packed into {weight.dtype}")
    if not scale.dtype.is_floating_point:
        raise unsupported_packing(path, f"the scale of {name} is in {scale.dtype}")
    count = math.prod(scale.shape)
    if count != 1 and not scale.shape[:1] == weight.shape[:1] == (count,):
        raise unsupported_packing(
            path, f"{name} has scales of the shape {list(scale.shape)}, and not one scale or one for each row"
        )


def _multiply(weight: LazyTensor, scale: LazyTensor) -> torch.Tensor:
    values = weight.read().float()
    factors = scale.read().float()
    return values.mul_(factors.reshape([] if factors.numel() == 1 else [-1] + [1] * (values.ndim - 1)))


def _cast(tensor: LazyTensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.read().to(dtype)


def _named(tensors: Mapping[str, object], last_components: tuple[str, ...]) -> list[str]:
    return [name for name in tensors if _last_component(name) in last_components]


def _last_component(name: str) -> str:
    return name.rpartition(".")[2]
