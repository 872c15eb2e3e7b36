"""Helpers for torch modules: filling one that was built on the meta device, and replacing its `forward`."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import diffusers
import torch
from torch import nn

from vidtune.utils.prefetch import prefetch

CPU = torch.device("cpu")


def assign(model: nn.Module, name: str, tensor: torch.Tensor, trainable: bool | None = None) -> None:
    """Replace the parameter or buffer `name` with `tensor`, without copying it.

    A parameter becomes a new object, which keeps the old one's `requires_grad` unless `trainable` is given.
    """
    module_name, _, attribute = name.rpartition(".")
    module = model.get_submodule(module_name)
    old = getattr(module, attribute)
    if isinstance(old, nn.Parameter):
        tensor = nn.Parameter(tensor, requires_grad=old.requires_grad if trainable is None else trainable)
    setattr(module, attribute, tensor)


def prefetch_tensors(read: Callable[[str], torch.Tensor], names: Iterable[str]) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each name with `read(name)`, in order. This is `prefetch` with the number of threads that suits weights.

    Threads help because reading and casting a tensor take longer than sending it to the device.
    """

    def read_named(name: str) -> tuple[str, torch.Tensor]:
        return name, read(name)

    threads = reader_thread_count()
    if threads == 1:
        yield from map(read_named, names)
    else:
        yield from prefetch(read_named, names, ahead=2 * threads, threads=threads)


def reader_thread_count() -> int:
    """Return how many threads read a model's weights: half of PyTorch's own, from 1 to 8."""
    return min(8, max(1, torch.get_num_threads() // 2))


def placeholder(shape: torch.Size, device: torch.device = CPU) -> torch.Tensor:
    """Return fp32 zeros that take the memory of one element. Unlike a meta tensor, they can be computed with."""
    return torch.zeros((), device=device).expand(shape)


def storage_dtype(model: nn.Module, name: str, tensor: torch.Tensor, wanted: torch.dtype) -> torch.dtype:
    """Return the dtype in which to hold a model's tensor: `wanted`, unless it is not a float or must stay in fp32."""
    if not tensor.is_floating_point():
        return tensor.dtype
    return torch.float32 if stays_fp32(model, name) else wanted


def stays_fp32(model: nn.Module, name: str) -> bool:
    """Return whether a diffusers model lists this tensor or module, or a module around it, as needing fp32."""
    if not isinstance(model, diffusers.ModelMixin):
        return False
    listed = getattr(model, "_keep_in_fp32_modules", None) or ()
    return not set(listed).isdisjoint(name.split("."))


def replace_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    """Make `forward(module, ...)` the module's forward method, by giving the module a subclass of the same name.

    Modules of one class share that subclass. A function set on each module instead would make torch.compile treat
    every block as different.
    """
    module.__class__ = _subclass_with_forward(type(module), forward)  # type: ignore[arg-type]


@functools.cache
def _subclass_with_forward(base: type, forward: Callable[..., Any]) -> type:
    return type(base.__name__, (base,), {"forward": forward})


def relative_error(value: torch.Tensor, reference: torch.Tensor, floor: float = 1e-12) -> float:
    """Return ‖value − reference‖ / max(‖reference‖, floor), in fp64. NaN becomes infinity, which never passes."""
    value, reference = value.cpu().double(), reference.cpu().double()
    error = float((value - reference).norm() / reference.norm().clamp_min(floor))
    return math.inf if math.isnan(error) else error
