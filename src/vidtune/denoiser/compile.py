"""Compiles a block together with its checkpointing. Blocks of one shape share the result."""

import functools
import os
import shutil
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from vidtune.denoiser.attention import Kernel, by_position, substituted
from vidtune.errors import UserError
from vidtune.utils.files import user_cache_dir

# A UNet has some twenty shapes of block. Each is compiled for the first bucket, and once more for all others.
_GRAPHS = 256


def has_compiler() -> bool:
    """Inductor builds C++ for a CPU, and Triton builds its launchers with a C compiler."""
    return any(shutil.which(name) for name in (os.environ.get("CXX", "g++"), "clang++"))


def prepare_compiler() -> None:
    if not has_compiler():
        raise UserError("speed.compile=true needs a C++ compiler. Install g++, or remove it.")
    from torch._dynamo import config
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # Compiled code is run when it is loaded, so it stays in the user's own cache, not in a shared data.cache_dir.
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(user_cache_dir() / "compiled")
    config.recompile_limit = config.accumulated_recompile_limit = _GRAPHS
    # That splits a graph at DDP's buckets, which checkpointing forbids, and a block is small enough as it is.
    config.optimize_ddp = False


def compile_block(block: nn.Module, kernel: Kernel, streams: Container[str]) -> None:
    """`streams` names the arguments that one block hands to the next."""
    code = type(block).forward.__code__
    carried = {key for place, name in enumerate(code.co_varnames[1:]) if name in streams for key in (place, name)}
    trains = any(value.requires_grad for value in block.parameters())
    block.forward = functools.partial(_run, block.forward, by_position(kernel), carried if trains else set())


def _call(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


@functools.cache
def _compiled() -> Callable[..., Any]:
    # A graph break inside a checkpoint would quietly leave the whole block uncompiled.
    return torch.compile(_call, fullgraph=True)


def _run(forward: Callable[..., Any], kernel: Kernel, carried: Container[int | str], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        with substituted(kernel):
            return forward(*args, **kwargs)  # Validation is too rare to repay graphs of its own.

    def alike(key: int | str, value: Any) -> Any:
        """The first block would otherwise be compiled apart, for inputs with other strides and no gradient."""
        if key not in carried:
            # A rotary table is a view of a grid, and the compiler would tell apart each shape of that grid.
            return tree_map_only(torch.Tensor, lambda part: part if part.requires_grad else part.detach(), value)
        value = value.reshape(-1).view(value.shape)
        return value if value.requires_grad else value.detach().requires_grad_()

    args, kwargs = tuple(map(alike, range(len(args)), args)), {key: alike(key, kwargs[key]) for key in kwargs}
    try:
        with substituted(kernel):
            return _compiled()(forward, *args, **kwargs)
    except torch._dynamo.exc.TorchDynamoException as error:
        raise UserError(f"A block does not compile: {str(error).splitlines()[0]}\nSet speed.compile=false.") from error
