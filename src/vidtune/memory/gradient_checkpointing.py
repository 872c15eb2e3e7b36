"""Recomputes a block in the backward pass, except for the results that are dear to compute and cheap to keep."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from vidtune.memory.offload import ActivationOffload

# The operators behind SDPA's kernels, xformers and FlashAttention all have one of these in their names.
_ATTENTION = ("attention", "flash_attn", "flash_fwd")
_PRODUCTS = ("aten::mm", "aten::addmm", "aten::convolution", "vidtune::adapted_linear")


def is_attention(operator: Any) -> bool:
    return any(word in operator._name for word in _ATTENTION)


def keeps(degree: str, operator: Any, args: Any) -> bool:
    if degree == "matmuls":
        return is_attention(operator) or operator._name in _PRODUCTS
    # Attention to a caption costs no more than a linear layer, so it is recomputed like one.
    return is_attention(operator) and args[0].shape == args[1].shape


def checkpointed(
    forward: Callable[..., Any], degree: str, offload: ActivationOffload | None, *args: Any, **kwargs: Any
) -> Any:
    """Calls `forward` so that the backward pass calls it again."""
    if degree == "none" or not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    options: dict[str, Any] = {}
    if degree != "all" and torch.compiler.is_compiling():
        options["context_fn"] = _compiled_matmuls if degree == "matmuls" else _compiled_attention
    elif degree != "all":
        options["context_fn"] = functools.partial(_contexts, degree, offload)
    # Tensors given by keyword would be held out of the offload's reach.
    flat = functools.partial(_by_keyword, forward, tuple(kwargs))
    # The reentrant kind would drop the gradients of a block whose inputs all come from frozen layers.
    return checkpoint(flat, *args, *kwargs.values(), use_reentrant=False, **options)


def checkpoint_block(block: nn.Module, degree: str, offload: ActivationOffload | None) -> None:
    """Diffusers' own switch skips some blocks. Wrapping `forward`, not the module, keeps parameter names."""
    block.forward = functools.partial(checkpointed, block.forward, degree, offload)


def _by_keyword(forward: Callable[..., Any], names: tuple[str, ...], *values: Any) -> Any:
    count = len(values) - len(names)
    return forward(*values[:count], **dict(zip(names, values[count:], strict=True)))


def _policy(degree: str, context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if keeps(degree, operator, args) else CheckpointPolicy.MUST_RECOMPUTE


def _compiled_attention() -> Any:
    return create_selective_checkpoint_contexts(functools.partial(_policy, "attention"))


def _compiled_matmuls() -> Any:
    return create_selective_checkpoint_contexts(functools.partial(_policy, "matmuls"))


# The compiler takes only plain functions here, and caches their graphs only if they say what they are.
_compiled_attention.cache_hash = f"attention {_ATTENTION}"  # type: ignore[attr-defined]
_compiled_matmuls.cache_hash = f"matmuls {_ATTENTION} {_PRODUCTS}"  # type: ignore[attr-defined]


def _contexts(degree: str, offload: ActivationOffload | None) -> tuple[TorchDispatchMode, TorchDispatchMode]:
    """PyTorch's own pair holds its results where they cannot be offloaded, and fails if one is changed in place."""
    kept: dict[int, Any] = {}
    return _Record(degree, offload, kept), _Replay(degree, offload, kept)


class _Selective(TorchDispatchMode):
    def __init__(self, degree: str, offload: ActivationOffload | None, kept: dict[int, Any]) -> None:
        super().__init__()
        self.degree, self.offload, self.kept = degree, offload, kept
        self.count = 0
        self.made_by: dict[int, int] = {}


class _Record(_Selective):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func._schema.is_mutable and args and isinstance(args[0], torch.Tensor):
            self.kept.pop(self.made_by.get(args[0].untyped_storage()._cdata, 0), None)
        output = func(*args, **(kwargs or {}))
        if keeps(self.degree, func, args):
            self.count += 1
            leaves, structure = tree_flatten(output)
            tensors = {place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)}
            for place, tensor in tensors.items():
                self.made_by[tensor.untyped_storage()._cdata] = self.count
                leaves[place] = self.offload.pack(tensor) if self.offload else tensor.detach()
            self.kept[self.count] = (leaves, structure, tuple(tensors))
        return output


class _Replay(_Selective):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if keeps(self.degree, func, args):
            self.count += 1
            if self.count in self.kept:
                leaves, structure, places = self.kept.pop(self.count)
                for place in places if self.offload else ():
                    leaves[place] = self.offload and self.offload.unpack(leaves[place])
                return tree_unflatten(leaves, structure)
        return func(*args, **(kwargs or {}))
