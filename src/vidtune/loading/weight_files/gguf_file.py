"""Opens a GGUF file through the `gguf` package, which is an optional extra."""

import math
import struct
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vidtune.errors import UserError, import_extra
from vidtune.loading.weight_files.base import LazyTensor, Shape, WeightFile, damaged, read_bytes
from vidtune.loading.weight_files.quantized import unsupported_packing

_UNQUANTIZED = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
}
# ComfyUI-GGUF reshapes tensors to fit the quantizer's blocks, and keeps each real shape under this key and its name.
_ORIGINAL_SHAPE = "comfy.gguf.orig_shape."
# The library holds its result twice, so a tensor is dequantized in pieces of about this many values.
_VALUES_AT_ONCE = 2**20
# A longer array in the header is a tokenizer's, which vidtune does not need.
_LONGEST_ARRAY = 1024


def open_gguf(path: Path) -> WeightFile:
    """List the tensors. Quantized ones are read as fp32, and the others in their own dtype."""
    gguf = import_extra("gguf", "gguf")
    try:
        reader = _read_header(gguf, path)
        shapes = {entry.name: _shape(reader, entry) for entry in reader.tensors}
        texts = {
            key: text.contents() for key, text in reader.fields.items() if text.types == [gguf.GGUFValueType.STRING]
        }
    except (ValueError, TypeError, LookupError, OverflowError, struct.error, OSError) as error:
        raise damaged(path, error) from error
    if reader.endianess != gguf.GGUFEndian.LITTLE:
        raise UserError(f"{path} is a big-endian GGUF file. Use the model's usual GGUF file, which is little-endian.")

    tensors = {}
    bytes_by_type: dict[str, int] = {}
    for entry in reader.tensors:
        kind, shape = entry.tensor_type, shapes[entry.name]
        place = (path, entry.data_offset, entry.n_bytes)
        if kind.name in _UNQUANTIZED:
            dtype = _UNQUANTIZED[kind.name]
            tensors[entry.name] = LazyTensor(shape, dtype, partial(_read_plain, *place, dtype, shape))
        else:
            tensors[entry.name] = LazyTensor(shape, torch.float32, partial(_read_quantized, *place, gguf, kind, shape))
            if kind.name not in bytes_by_type:
                _require_dequantizer(path, gguf, entry)
            bytes_by_type[kind.name] = bytes_by_type.get(kind.name, 0) + entry.n_bytes
    # A file mixes several types, and is known by the one that takes most of it.
    quantization = f"GGUF {max(bytes_by_type, key=bytes_by_type.__getitem__)}" if bytes_by_type else None
    return WeightFile.of(path, tensors, [path], metadata=texts, quantization=quantization)


def _read_header(gguf: Any, path: Path) -> Any:
    """Return the library's reader, made to step over long arrays.

    It otherwise makes objects for every token in a text encoder's file, which for UMT5 takes over ten seconds.
    """
    types = gguf.GGUFValueType

    class Reader(gguf.GGUFReader):
        def _get_field_parts(self, start: int, kind: int) -> Any:
            """Return a value's length in bytes, its parts, the indices of its data among those, and its types."""
            is_array = kind == types.ARRAY and self.endianess == gguf.GGUFEndian.LITTLE
            item_kind, count = struct.unpack_from("<IQ", self.data, start) if is_array else (None, 0)
            if count <= _LONGEST_ARRAY or item_kind == types.ARRAY:
                return super()._get_field_parts(start, kind)
            end = start + struct.calcsize("<IQ")
            if item_kind == types.STRING:
                for _ in range(count):  # Each string starts with its length.
                    end += 8 + struct.unpack_from("<Q", self.data, end)[0]
            else:
                end += count * np.dtype(self.gguf_scalar_to_np[item_kind]).itemsize
            return end - start, [], [], []

    return Reader(path)


def _shape(reader: Any, entry: Any) -> Shape:
    original = reader.get_field(_ORIGINAL_SHAPE + entry.name)
    # GGUF lists the dimensions from the innermost to the outermost.
    shape = tuple(original.contents() if original else reversed(entry.shape.tolist()))
    if math.prod(shape) != entry.n_elements:
        raise ValueError(f"{entry.name} has {entry.n_elements} values, but the shape {list(shape)}")
    return shape


def _require_dequantizer(path: Path, gguf: Any, entry: Any) -> None:
    """Dequantize one block of zeros, so that a type which the library lacks is refused before anything is loaded."""
    _, block_bytes = gguf.GGML_QUANT_SIZES[entry.tensor_type]
    try:
        gguf.quants.dequantize(np.zeros((1, block_bytes), np.uint8), entry.tensor_type)
    except NotImplementedError as error:
        raise unsupported_packing(path, f"{entry.name} has the type {entry.tensor_type.name}") from error


def _read_plain(path: Path, offset: int, length: int, dtype: torch.dtype, shape: Shape) -> torch.Tensor:
    return read_bytes(path, offset, length).view(dtype).reshape(shape)


def _read_quantized(path: Path, offset: int, length: int, gguf: Any, kind: Any, shape: Shape) -> torch.Tensor:
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = read_bytes(path, offset, length).view(-1, block_bytes)
    values = torch.empty(len(blocks), block_values, dtype=torch.float32)
    step = _VALUES_AT_ONCE // block_values
    for packed, target in zip(blocks.split(step), values.split(step), strict=True):
        # The piece goes in as one row, because the library loops over rows in Python.
        target.view(-1).copy_(torch.from_numpy(gguf.quants.dequantize(packed.reshape(-1).numpy(), kind)))
    return values.reshape(shape)
