"""One route for every family's attention.

All of diffusers' processors end in `scaled_dot_product_attention`, but only some heed its backend setting, and
replacing a processor breaks the families that have their own. So the call itself is intercepted.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

Kernel = Callable[..., torch.Tensor]


class Redirect(TorchFunctionMode):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.kernel = kernel

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not scaled_dot_product_attention:
            return func(*args, **(kwargs or {}))
        # Kernels get the three tensors by position, however the caller gave them.
        options = dict(kwargs or {})
        named = [options.pop(name) for name in ("query", "key", "value") if name in options]
        return self.kernel(*args, *named, **options)


def route_attention(model: nn.Module, kernel_for: Callable[[str], Kernel | None]) -> None:
    """Sends each attention module's calls, recomputed ones too, to the kernel for its name, with SDPA's signature."""
    for name, module in model.named_modules():
        if hasattr(module, "processor") and (kernel := kernel_for(name)):
            module.forward = functools.partial(_call_with, kernel, module.forward)


def _call_with(kernel: Kernel, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with Redirect(kernel):
        return forward(*args, **kwargs)
