"""torch.compile for the denoiser's blocks (`speed.compile`).

Each block is compiled together with its gradient checkpointing. All blocks go through one compiled function, so those
with the same structure share their graphs.
"""

import functools
import os
import shutil
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import nn

from vidtune.denoiser.attention import Kernel, patch_sdpa, with_positional_qkv
from vidtune.errors import UserError
from vidtune.utils import torch_compat
from vidtune.utils.files import user_cache_dir

# A UNet has some twenty kinds of block. Each is compiled for the first bucket, and once more for all other buckets.
_MAX_GRAPHS = 256
# Each rank would otherwise start up to 32 processes to compile its kernels, and each of them takes host memory.
_MAX_WORKERS = 8


def compile_block(block: nn.Module, kernel: Kernel, streams: Container[str]) -> None:
    """Make `block` run compiled whenever gradients are enabled. The compiling itself happens at the first call.

    Args:
        block: The block, whose `forward` has already been wrapped for gradient checkpointing.
        kernel: The kernel for all attention inside the block.
        streams: The names of the arguments that one block hands to the next, such as `hidden_states`.
    """
    # A caller may pass a stream by position or by keyword, so both are noted.
    stream_keys: set[int | str] = set()
    if any(parameter.requires_grad for parameter in block.parameters()):
        names_after_self = type(block).forward.__code__.co_varnames[1:]
        for position, name in enumerate(names_after_self):
            if name in streams:
                stream_keys.update((position, name))
    block.forward = functools.partial(_forward, block.forward, with_positional_qkv(kernel), stream_keys)


def prepare_compiler(fp8: bool = False) -> None:
    """Check that compiling can work here, and configure it for this process. Call it before any compiled block runs.

    `fp8` says whether the blocks have weights in fp8.
    """
    if not has_compiler():
        raise UserError("speed.compile=true needs a C++ compiler. Install g++, or remove it.")
    if fp8 and not compiles_fp8():
        raise UserError(
            f"torch {torch.__version__} cannot compile fp8 weights for this GPU. Install torch 2.13 or later, use "
            "precision=nf4, or set speed.compile=false."
        )
    if "TORCHINDUCTOR_COMPILE_THREADS" not in os.environ:
        torch_compat.limit_compile_workers(_MAX_WORKERS)
    # Splitting graphs at DDP's buckets is incompatible with checkpointing, and a block is small enough as it is.
    torch_compat.configure_dynamo(recompile_limit=_MAX_GRAPHS, optimize_ddp=False)
    # Compiled code is run when it is loaded, so it stays in the user's own cache, not in a shared data.cache_dir.
    # Importing the compiler may set the variable to its default, which then does not count as the user's choice.
    default_dir = torch_compat.default_inductor_cache_dir()
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_dir):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(user_cache_dir() / "compiled")


def has_compiler() -> bool:
    """Return whether a C++ compiler is installed. Inductor needs one for a CPU, and Triton for its launchers."""
    return any(shutil.which(name) for name in (os.environ.get("CXX", "g++"), "clang++"))


def compiles_fp8() -> bool:
    """Return whether fp8 weights compile here. Triton has no fp8 before Ada, which only torch 2.13 works around."""
    return not torch.cuda.is_available() or torch.cuda.get_device_capability() >= (8, 9) or torch.__version__ >= "2.13"


def _forward(
    forward: Callable[..., Any], kernel: Kernel, stream_keys: Container[int | str], *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        # Validation is too rare to repay graphs of its own.
        with patch_sdpa(kernel):
            return forward(*args, **kwargs)

    args = tuple(_normalize_argument(value, position in stream_keys) for position, value in enumerate(args))
    kwargs = {name: _normalize_argument(value, name in stream_keys) for name, value in kwargs.items()}
    try:
        with patch_sdpa(kernel):
            return _compiled()(forward, *args, **kwargs)
    except torch_compat.compile_error_type() as error:
        raise UserError(f"A block does not compile: {str(error).splitlines()[0]}\nSet speed.compile=false.") from error


def _normalize_argument(value: Any, is_stream: bool) -> Any:
    """Remove the differences between calls that would make the compiler build another graph."""
    if is_stream:
        # The first block's input has other strides than the later blocks' inputs, and needs no gradient.
        value = value.reshape(-1).view(value.shape)
        if value.storage_offset():
            value = value.clone()  # Under context parallelism it is a slice of all the tokens.
        return value if value.requires_grad else value.detach().requires_grad_()
    # A rotary table is a view of a grid, and unless it is detached the compiler tells apart each shape of that grid.
    return torch_compat.map_tensors(lambda tensor: tensor if tensor.requires_grad else tensor.detach(), value)


@functools.cache
def _compiled() -> Callable[..., Any]:
    # Without `fullgraph`, a graph break inside a checkpoint would quietly leave the whole block uncompiled.
    return torch.compile(_call, fullgraph=True)


def _call(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)
