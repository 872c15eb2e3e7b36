"""Puts tensors and methods into a model that has been built empty."""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import diffusers
import torch
from torch import nn

# Gives the tensor to put in a model, for a name and the value that has just been read.
Place = Callable[[str, torch.Tensor], torch.Tensor]
CPU = torch.device("cpu")


def read_ahead(read: Callable[[str], torch.Tensor], names: Iterable[str]) -> Iterator[tuple[str, torch.Tensor]]:
    """In order, on several threads: reading and casting take longer than the transfer."""
    readers = readers_at_once()
    if readers == 1:
        yield from ((name, read(name)) for name in names)
        return
    with ThreadPoolExecutor(readers) as pool:
        started: deque[tuple[str, Future[torch.Tensor]]] = deque()
        for name in names:
            started.append((name, pool.submit(read, name)))
            if len(started) > 2 * readers:
                yield started[0][0], started.popleft()[1].result()
        while started:
            yield started[0][0], started.popleft()[1].result()


def readers_at_once() -> int:
    return min(8, max(1, torch.get_num_threads() // 2))


def assign(model: nn.Module, name: str, tensor: torch.Tensor, trainable: bool | None = None) -> None:
    """Puts `tensor` in the place of a parameter or a buffer."""
    path, _, leaf = name.rpartition(".")
    module = model.get_submodule(path)
    if isinstance(old := getattr(module, leaf), nn.Parameter):
        tensor = nn.Parameter(tensor, requires_grad=old.requires_grad if trainable is None else trainable)
    setattr(module, leaf, tensor)


def replace_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    """Through a subclass: set on the module itself, it would make the compiler tell one block from the next."""
    module.__class__ = _subclass(type(module), forward)  # type: ignore[arg-type]


@functools.cache
def _subclass(kind: type, forward: Callable[..., Any]) -> type:
    return type(kind.__name__, (kind,), {"forward": forward})


def placeholder(shape: torch.Size, device: torch.device = CPU) -> torch.Tensor:
    """Zeros with no memory behind them, which unlike a meta tensor can be computed with."""
    return torch.zeros((), device=device).expand(shape)


def stays_fp32(model: nn.Module, name: str) -> bool:
    """Whether a diffusers class lists this tensor or module, or a module around it, as needing fp32."""
    listed = getattr(model, "_keep_in_fp32_modules", None) if isinstance(model, diffusers.ModelMixin) else None
    return not set(listed or ()).isdisjoint(name.split("."))


def storage_dtype(model: nn.Module, name: str, tensor: torch.Tensor, wanted: torch.dtype) -> torch.dtype:
    if not tensor.is_floating_point():
        return tensor.dtype
    return torch.float32 if stays_fp32(model, name) else wanted


def relative_error(value: torch.Tensor, reference: torch.Tensor) -> float:
    return float((value.double() - reference.double()).norm() / reference.double().norm().clamp_min(1e-12))
