"""Opens one safetensors file."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from vidtune.loading.weight_files.base import LazyTensor, WeightFile, damaged
from vidtune.loading.weight_files.quantized import unsupported_packing
from vidtune.utils.tensor_files import open_safetensors_file, read_tensor

# The format's other dtypes, such as F4 and F8_E8M0, are found only in packed weights.
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


def open_safetensors(path: Path) -> WeightFile:
    """List the tensors as they are stored, which may be quantized."""
    tensors = {}
    with _opened(path) as file:
        for name in file.offset_keys():
            entry = file.get_slice(name)
            if entry.get_dtype() not in _DTYPES:
                raise unsupported_packing(path, f"{name} has the dtype {entry.get_dtype()}")
            tensors[name] = LazyTensor(tuple(entry.get_shape()), _DTYPES[entry.get_dtype()], partial(_read, path, name))
        return WeightFile.of(path, tensors, [path], metadata=file.metadata() or {})


def _read(path: Path, name: str) -> torch.Tensor:
    with _opened(path) as file:
        return read_tensor(file, name)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with open_safetensors_file(path) as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise damaged(path, error) from error
