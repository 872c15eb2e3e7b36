"""Attention kernels (`speed.attention`): choosing one, and making the denoiser call it.

Diffusers' attention processors call `scaled_dot_product_attention` (SDPA). Those calls are intercepted, so no
processor has to be replaced. vidtune's own processors are handed the kernel instead.
"""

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
from vidtune.models.processors import Kernel, Processor
from vidtune.utils import console, torch_compat

# A shape of queries on which to try the kernels when the job's own is not known.
SMALL_SHAPE: tuple[int, ...] = (1, 1, 64, 64)


class KernelChoice(NamedTuple):
    """A kernel with its value of `speed.attention`, and a note for the user, such as the timings that decided."""

    kernel: Kernel
    name: str
    note: str = ""

    def __str__(self) -> str:
        return f"{self.name} ({self.note})" if self.note else self.name


class _Library(NamedTuple):
    """A library with an attention function for [B, tokens, heads, head_dim]. The first installed module is used."""

    modules: tuple[str, ...]
    function: str


_SDPA_BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "math": SDPBackend.MATH,
}
_LIBRARIES = {
    "xformers": _Library(("xformers.ops",), "memory_efficient_attention"),
    # `flash_attn_interface` is FlashAttention 3, for Hopper GPUs.
    "flash_attn": _Library(("flash_attn_interface", "flash_attn"), "flash_attn_func"),
}
# CUDA launches at most this many thread blocks along the axis that the kernels use for the batch.
_MAX_BATCH = 65535


# Choosing a kernel


def choose_kernel(
    setting: str,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    all_gather: Callable[[Any], list[Any]] = lambda value: [value],
    previous: str | None = None,
    masked: bool = False,
) -> KernelChoice:
    """Return the kernel for a value of `speed.attention`, after trying it forward and backward on every rank.

    Args:
        setting: `auto` times every available kernel and takes the fastest, and `sdpa` leaves the choice to PyTorch,
            with no trial.
        shape: That of the queries in the job's largest self-attention, [B, heads, tokens, head_dim].
        dtype: The compute dtype.
        device: This rank's device.
        all_gather: Collects a value from every rank. Kernels round differently, so all ranks must use the same one.
        previous: The kernel that `auto` chose earlier in the run. It is kept if it still runs.
        masked: Whether self-attention is given a mask. A kernel that takes none would then never be called.
    """
    if setting == "sdpa":
        return KernelChoice(scaled_dot_product_attention, "sdpa", "PyTorch chooses for each call")

    def trial(name: str) -> float | str:
        """Return the slowest rank's seconds, or the reason why the kernel cannot run on one of the ranks."""
        results = all_gather(_time_kernel(name, shape, dtype, device, masked))
        reasons = [result for result in results if isinstance(result, str)]
        return reasons[0] if reasons else max(results)

    if setting != "auto":
        result = trial(setting)
        if isinstance(result, str):
            raise UserError(f"speed.attention={setting} cannot run here: {result}\nUse speed.attention=auto.")
        return _make_choice(setting)

    # `math` was only ever the last resort, and this machine may have something better.
    if previous in (*_SDPA_BACKENDS, *_LIBRARIES) and previous != "math":
        result = trial(previous)
        if not isinstance(result, str):
            return _make_choice(previous, "as earlier in this run")
        console.warn(f"this run's attention kernel, {previous}, cannot run here, so another is chosen: {result}")

    candidates = ["flash"]
    if device.type == "cuda":
        installed = all_gather([name for name in _LIBRARIES if library_is_installed(name) and not masked])
        candidates += ["cudnn", "efficient", *(name for name in _LIBRARIES if any(name in own for own in installed))]
    return _fastest_kernel({name: trial(name) for name in candidates})


def _fastest_kernel(results: dict[str, float | str]) -> KernelChoice:
    seconds: dict[str, float] = {}
    for name, result in results.items():
        if not isinstance(result, str):
            seconds[name] = result
        elif name in _LIBRARIES:
            console.warn(f"{name} is installed but cannot run, and is left out: {result}")
    note = ""
    if len(seconds) > 1:
        note = ", ".join(f"{name} {1000 * duration:.1f} ms" for name, duration in seconds.items())
    return _make_choice(min(seconds, key=seconds.__getitem__, default="math"), note)


def _time_kernel(
    name: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, masked: bool
) -> float | str:
    """Return the seconds that a forward and a backward pass take, or the reason why the kernel cannot run."""
    batch, heads, tokens, head_dim = shape
    on_gpu = device.type == "cuda"
    if masked and (name in _LIBRARIES or (name == "flash" and on_gpu)):
        return "it takes no mask, and this model's self-attention always has one."
    if not on_gpu or name == "math":
        # There is nothing to compare this kernel with, so it only has to run.
        batch = 1
        tokens = min(tokens, 64)
    try:
        kernel = _kernel_without_fallback(name)
        generator = torch.Generator(device).manual_seed(0)
        # Transposed, the queries have the strides that they have in a model.
        query = torch.randn(batch, tokens, heads, head_dim, dtype=dtype, device=device, generator=generator)
        query = query.transpose(1, 2).requires_grad_()
        if masked:
            mask = torch.ones(batch, 1, 1, tokens, dtype=torch.bool, device=device)
            kernel = functools.partial(kernel, attn_mask=mask)
        seconds = []
        with warnings.catch_warnings(action="ignore"):
            for _ in range(3):
                started = time.perf_counter()
                torch.autograd.grad(kernel(query, query, query), query, query)
                if on_gpu:
                    torch.cuda.synchronize()
                seconds.append(time.perf_counter() - started)
                # The first pass warms up, and one more is enough to measure a slow kernel.
                if len(seconds) > 1 and seconds[-1] > 0.2:
                    break
        return min(seconds)
    except Exception as error:  # A broken installation can raise anything.
        # All lines are kept, since a library's later ones often say how to mend it.
        reason = str(error).strip() or type(error).__name__
        if library_is_installed(name) is False:
            reason += f"\nTo install it: {_install_command(name)}"
        return reason


def _install_command(name: str) -> str:
    """Return the command that installs a library. Both must match torch's build, so neither can be an extra."""
    if name == "flash_attn":
        return "pip install flash-attn --no-build-isolation"
    # The kernels of xformers are in mslk, which on PyPI is an empty placeholder.
    if torch.version.hip:
        build = "rocm" + ".".join(torch.version.hip.split(".")[:2])
    else:
        build = "cu" + (torch.version.cuda or "13.0").replace(".", "")
    return f"pip install xformers && pip install -U mslk --index-url https://download.pytorch.org/whl/{build}"


def _make_choice(name: str, note: str = "") -> KernelChoice:
    if name == "math":
        console.warn("attention runs on no fused kernel, so its memory is quadratic in the number of tokens.")
    if name == "math" or name in _LIBRARIES:
        return KernelChoice(_kernel_without_fallback(name), name, note)
    # SDPA's other backends take only the calls that the chosen one cannot, such as those with a single key.
    chosen = _SDPA_BACKENDS[name]
    fallbacks = [backend for backend in _SDPA_BACKENDS.values() if backend != chosen]
    return KernelChoice(functools.partial(_sdpa_attention, [chosen, *fallbacks]), name, note)


def _kernel_without_fallback(name: str) -> Kernel:
    """Return a kernel that raises if the named backend or library cannot run, as a trial needs."""
    if name in _SDPA_BACKENDS:
        return functools.partial(_sdpa_attention, [_SDPA_BACKENDS[name]])
    library = _LIBRARIES[name]
    # If no module is installed, importing the first gives the error to show.
    module_names = _installed_modules(library) or library.modules
    module = importlib.import_module(module_names[0])
    return functools.partial(_library_attention, getattr(module, library.function))


def library_is_installed(name: str) -> bool | None:
    """Return whether the library of a value of `speed.attention` is installed, or None if the kernel is PyTorch's."""
    return bool(_installed_modules(_LIBRARIES[name])) if name in _LIBRARIES else None


def _installed_modules(library: _Library) -> list[str]:
    return [module for module in library.modules if importlib.util.find_spec(module.partition(".")[0])]


# The kernels


def _sdpa_attention(backends: list[SDPBackend], *args: Any, **kwargs: Any) -> torch.Tensor:
    """Run SDPA on the first of `backends` that can take the call."""
    compiling_for_gpu = torch.compiler.is_compiling() and args[0].is_cuda
    if compiling_for_gpu and backends[0] != SDPBackend.MATH and _every_backend_accepts(args, kwargs):
        # Calling the backend's own operator makes the choice part of the graph, and so of the graph's cache key.
        query, key, value = (tensor.to(args[2].dtype) for tensor in args)
        return torch_compat.fused_attention(backends[0], query, key, value)
    with sdpa_kernel(backends, set_priority=True):
        return scaled_dot_product_attention(*args, **kwargs)


# SDPA's unfused math backend, whose memory is quadratic in the number of tokens.
math_attention = functools.partial(_sdpa_attention, [SDPBackend.MATH])


def _library_attention(function: Callable[..., Any], *args: Any, **kwargs: Any) -> torch.Tensor:
    """Run the function of xformers or FlashAttention. A call with a mask or any other option goes to SDPA instead."""
    if not _is_plain_call(args, kwargs):
        return scaled_dot_product_attention(*args, **kwargs)
    # Autocast does not know these kernels, and a norm may have left the queries and keys in fp32.
    query, key, value = (tensor.to(args[2].dtype).transpose(1, 2) for tensor in args)
    output = function(query, key, value)
    if isinstance(output, tuple):
        output = output[0]
    return output.transpose(1, 2)


def _is_plain_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether an SDPA call has only queries, keys and values, with a batch that one CUDA launch can hold."""
    for option in kwargs.values():
        if isinstance(option, torch.Tensor) or option:
            return False
    return len(args) == 3 and args[0].shape[0] <= _MAX_BATCH


def _every_backend_accepts(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether a call is safe for `fused_attention`, which makes none of SDPA's checks and has no fallback."""
    if not _is_plain_call(args, kwargs):
        return False
    query, key, _ = args
    return query.shape[-1] % 8 == 0 and key.shape[-2] > 1


# Sending the model's SDPA calls to a kernel


def route_attention(model: nn.Module, kernel_for: Callable[[str], Kernel | None]) -> None:
    """Send the SDPA calls of each attention module to `kernel_for(name)`, or leave them alone if that is None.

    An attention module is one that has a diffusers `processor`. The routing is part of the module's `forward`, so it
    also holds when gradient checkpointing runs the module again.
    """
    for name, module in model.named_modules():
        if not hasattr(module, "processor"):
            continue
        kernel = kernel_for(name)
        if kernel is not None:
            module.forward = functools.partial(_forward_with_kernel, kernel, module, module.forward)


def _forward_with_kernel(kernel: Kernel, module: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if isinstance(module.processor, Processor):
        # Intercepting SDPA slows every other call to torch too, which is a large part of a small model's time.
        return forward(*args, kernel=kernel, **kwargs)
    with _RedirectSdpa(kernel):
        return forward(*args, **kwargs)


class _RedirectSdpa(TorchFunctionMode):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.kernel = kernel

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is scaled_dot_product_attention:
            func = with_positional_qkv(self.kernel)
        return func(*args, **(kwargs or {}))


@contextmanager
def patch_sdpa(kernel: Kernel) -> Iterator[None]:
    """Replace `torch.nn.functional.scaled_dot_product_attention` with `kernel` for the length of the context.

    Compiled blocks need this in place of `route_attention`, because the compiler switches a `TorchFunctionMode` off
    inside a checkpoint.
    """
    nn.functional.scaled_dot_product_attention = kernel
    try:
        yield
    finally:
        nn.functional.scaled_dot_product_attention = scaled_dot_product_attention


def with_positional_qkv(kernel: Kernel) -> Kernel:
    """Wrap a kernel so that it gets the query, key and value by position, even if the caller names them."""

    def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return kernel(query, key, value, *args, **kwargs)

    return attend
