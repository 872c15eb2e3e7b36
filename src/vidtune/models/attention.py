"""One route for every family's attention.

All of diffusers' processors end in `scaled_dot_product_attention`, but only some heed its backend setting, and
replacing a processor breaks the families that have their own. So the call itself is intercepted.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

Kernel = Callable[..., torch.Tensor]


class _Redirect(TorchFunctionMode):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.kernel = kernel

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        attend = by_position(self.kernel) if func is scaled_dot_product_attention else func
        return attend(*args, **(kwargs or {}))


def by_position(kernel: Kernel) -> Kernel:
    """Kernels get the three tensors by position, however the caller gave them."""

    def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *rest: Any, **options: Any) -> torch.Tensor:
        return kernel(query, key, value, *rest, **options)

    return attend


@contextmanager
def substituted(attend: Kernel) -> Iterator[None]:
    """For compiled code. The compiler switches a function mode off inside a checkpoint, so the name is rebound."""
    nn.functional.scaled_dot_product_attention = attend
    try:
        yield
    finally:
        nn.functional.scaled_dot_product_attention = scaled_dot_product_attention


def route_attention(model: nn.Module, kernel_for: Callable[[str], Kernel | None]) -> None:
    """Sends each attention module's calls, recomputed ones too, to the kernel for its name, with SDPA's signature."""
    for name, module in model.named_modules():
        if hasattr(module, "processor") and (kernel := kernel_for(name)):
            module.forward = functools.partial(_call_with, kernel, module.forward)


def _call_with(kernel: Kernel, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _Redirect(kernel):
        return forward(*args, **kwargs)
