"""The attention kernels, and the choice among them. All take SDPA's arguments, [B, heads, tokens, width]."""

import functools
import importlib
import importlib.util
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from vidtune.errors import UserError
from vidtune.utils import console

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


_BUILT_IN = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "math": SDPBackend.MATH,
}
# Both take [B, tokens, heads, width]. Of FlashAttention's two modules, the first is version 3, for Hopper.
_OUTSIDE = {
    "xformers": (("xformers.ops",), "memory_efficient_attention"),
    "flash_attn": (("flash_attn_interface", "flash_attn"), "flash_attn_func"),
}
SMALL_SHAPE: tuple[int, ...] = (1, 1, 64, 64)


class KernelChoice(NamedTuple):
    kernel: Kernel
    name: str
    note: str = ""

    def __str__(self) -> str:
        return f"{self.name} ({self.note})" if self.note else self.name


def choose_kernel(setting: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> KernelChoice:
    """Tries kernels, forward and backward, on `shape`: the queries of the job's largest self-attention."""
    if setting == "sdpa":
        return KernelChoice(scaled_dot_product_attention, "sdpa", "PyTorch chooses for each call")
    if setting != "auto":
        if isinstance(failure := _time(setting, shape, dtype, device), str):
            raise UserError(f"speed.attention={setting} cannot run here: {failure}\nUse speed.attention=auto.")
        return _choice(setting)
    names = ["flash", "cudnn", "efficient", *filter(_installed, _OUTSIDE)] if device.type == "cuda" else ["flash"]
    results = {name: _time(name, shape, dtype, device) for name in names}
    for name in _OUTSIDE.keys() & results:
        if isinstance(results[name], str):
            console.warn(f"{name} is installed but cannot run, and is left out: {results[name]}")
    times = {name: result for name, result in results.items() if isinstance(result, float)}
    note = ", ".join(f"{name} {1000 * seconds:.1f} ms" for name, seconds in times.items()) * (len(times) > 1)
    return _choice(min(times, key=times.__getitem__, default="math"), note)


def _choice(name: str, note: str = "") -> KernelChoice:
    if name == "math":
        console.warn("attention runs on no fused kernel, so its memory is quadratic in the number of tokens.")
    if name in (*_OUTSIDE, "math"):
        return KernelChoice(_kernel(name), name, note)
    # The others take only what the chosen one cannot, such as a single key.
    return KernelChoice(
        functools.partial(_built_in, list(dict.fromkeys([_BUILT_IN[name], *_BUILT_IN.values()]))), name, note
    )


def _installed(name: str) -> list[str]:
    return [module for module in _OUTSIDE[name][0] if importlib.util.find_spec(module.partition(".")[0])]


def _kernel(name: str) -> Kernel:
    """With nothing to fall back on."""
    if name in _BUILT_IN:
        return functools.partial(_built_in, [_BUILT_IN[name]])
    module = importlib.import_module((_installed(name) or _OUTSIDE[name][0])[0])
    return functools.partial(_outside, getattr(module, _OUTSIDE[name][1]))


def _built_in(order: list[SDPBackend], *tensors: Any, **options: Any) -> torch.Tensor:
    # Named outright, so that the choice is part of the graph and of its key in the cache.
    named = torch.compiler.is_compiling() and tensors[0].is_cuda and order[0] != SDPBackend.MATH
    if named and _any_kernel_takes(tensors, options):
        query, key, value = (tensor.to(tensors[2].dtype) for tensor in tensors)
        if order[0] == SDPBackend.FLASH_ATTENTION:
            return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value)[0]
        if order[0] == SDPBackend.CUDNN_ATTENTION:
            return torch.ops.aten._scaled_dot_product_cudnn_attention(query, key, value, None, True)[0]
        return torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, None, True)[0]
    with sdpa_kernel(order, set_priority=True):
        return scaled_dot_product_attention(*tensors, **options)


quadratic = functools.partial(_built_in, [SDPBackend.MATH])


def _outside(function: Kernel, *tensors: Any, **options: Any) -> torch.Tensor:
    if not _is_plain(tensors, options):
        return scaled_dot_product_attention(*tensors, **options)
    # Autocast does not know these kernels, and a norm may have left queries and keys in fp32.
    output = function(*(tensor.to(tensors[2].dtype).transpose(1, 2) for tensor in tensors))
    return (output[0] if isinstance(output, tuple) else output).transpose(1, 2)


def _is_plain(tensors: tuple[torch.Tensor, ...], options: dict[str, Any]) -> bool:
    unset = all(value is None or (not isinstance(value, torch.Tensor) and not value) for value in options.values())
    # CUDA launches at most 65,535 blocks along the axis that the kernels give the batch.
    return unset and len(tensors) == 3 and tensors[0].shape[0] <= 65535


def _any_kernel_takes(tensors: tuple[torch.Tensor, ...], options: dict[str, Any]) -> bool:
    return _is_plain(tensors, options) and tensors[0].shape[-1] % 8 == 0 and tensors[1].shape[-2] > 1


def _time(name: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> float | str:
    """Seconds for a forward and a backward pass, or why there was none."""
    batch, heads, tokens, width = shape
    cuda = device.type == "cuda"
    if not cuda or name == "math":
        batch, tokens = 1, min(tokens, 64)  # There is nothing to compare with, so this only has to run.
    try:
        kernel, generator = _kernel(name), torch.Generator(device).manual_seed(0)
        made = torch.randn(batch, tokens, heads, width, dtype=dtype, device=device, generator=generator)
        query = made.transpose(1, 2).requires_grad_()
        seconds = []
        with warnings.catch_warnings(action="ignore"):
            for _ in range(3):
                started = time.perf_counter()
                torch.autograd.grad(kernel(query, query, query), query, query)
                if cuda:
                    torch.cuda.synchronize()
                seconds.append(time.perf_counter() - started)
                if len(seconds) > 1 and seconds[-1] > 0.2:
                    break
        return min(seconds)
    except Exception as error:  # A broken installation can raise anything.
        return (str(error).strip().splitlines() or [type(error).__name__])[0]
