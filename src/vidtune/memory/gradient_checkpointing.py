"""Gradient checkpointing (`memory.checkpointing`): saves memory by recomputing each block in the backward pass.

A block always keeps its inputs. The policy says which expensive results it keeps too:

- `all` keeps nothing more, and recomputes the whole block.
- `attention` keeps the output of self-attention.
- `matmuls` keeps the outputs of all attention, linear layers and convolutions.
- `none` turns checkpointing off.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from vidtune.memory.offload import ActivationOffload
from vidtune.utils.torch_compat import (
    Operator,
    TorchDispatchMode,
    mutates_arguments,
    operator_name,
    set_compile_cache_key,
    storage_id,
    tree_flatten,
    tree_unflatten,
)

# The operators behind SDPA's kernels, xformers and FlashAttention all have one of these in their names.
_ATTENTION_WORDS = ("attention", "flash_attn", "flash_fwd")
_MATMUL_OPERATORS = (
    "aten::mm",
    "aten::addmm",
    "aten::convolution",
    "bitsandbytes::gemm_4bit",
    "vidtune::adapted_linear",
    "vidtune::chunked_feed_forward",
)


def checkpoint_block(block: nn.Module, policy: str, offload: ActivationOffload | None) -> None:
    """Checkpoint `block` under `policy`. The results that it keeps go to `offload`, if given.

    This wraps `forward` rather than the module, so that the parameters keep their names. Diffusers' own
    `enable_gradient_checkpointing` is not used, because it skips some blocks.
    """
    block.forward = functools.partial(checkpointed, block.forward, policy, offload)


def checkpointed(
    forward: Callable[..., Any], policy: str, offload: ActivationOffload | None, *args: Any, **kwargs: Any
) -> Any:
    """Return `forward(*args, **kwargs)`, arranging for the backward pass to recompute what the policy does not keep."""
    if policy == "none" or not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    options: dict[str, Any] = {}
    if policy != "all":
        if torch.compiler.is_compiling():
            options["context_fn"] = _compiled_matmuls if policy == "matmuls" else _compiled_attention
        else:
            options["context_fn"] = functools.partial(_eager_contexts, policy, offload)
    # Everything is passed by position, because `checkpoint` holds keyword arguments out of the offload's reach.
    positional_forward = functools.partial(_call_with_keywords, forward, tuple(kwargs))
    # Reentrant checkpointing would drop the gradients of a block whose inputs all come from frozen layers.
    return checkpoint(positional_forward, *args, *kwargs.values(), use_reentrant=False, **options)


def _call_with_keywords(forward: Callable[..., Any], keywords: tuple[str, ...], *values: Any) -> Any:
    """Call `forward`, passing the last of `values` under the names in `keywords`."""
    positional = len(values) - len(keywords)
    return forward(*values[:positional], **dict(zip(keywords, values[positional:], strict=True)))


def is_attention(operator: Operator) -> bool:
    """Return whether the operator is a fused attention kernel, forward or backward."""
    name = operator_name(operator)
    return any(word in name for word in _ATTENTION_WORDS)


def _keeps_output(policy: str, operator: Operator, args: Sequence[Any]) -> bool:
    """Return whether the policy `attention` or `matmuls` keeps the output of this call."""
    if policy == "matmuls":
        return is_attention(operator) or operator_name(operator) in _MATMUL_OPERATORS
    # Self-attention has queries and keys of one shape. Cross-attention to a caption costs no more than a linear
    # layer, so it is recomputed like one.
    return is_attention(operator) and args[0].shape == args[1].shape


# Selective checkpointing under torch.compile, which needs PyTorch's own contexts.


def _compiled_policy(policy: str, context: object, operator: Operator, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if _keeps_output(policy, operator, args) else CheckpointPolicy.MUST_RECOMPUTE


def _compiled_attention() -> tuple[TorchDispatchMode, TorchDispatchMode]:
    return create_selective_checkpoint_contexts(functools.partial(_compiled_policy, "attention"))


def _compiled_matmuls() -> tuple[TorchDispatchMode, TorchDispatchMode]:
    return create_selective_checkpoint_contexts(functools.partial(_compiled_policy, "matmuls"))


# The compiler takes only a plain function as `context_fn`, and caches the graph only if that function has a key.
set_compile_cache_key(_compiled_attention, f"attention {_ATTENTION_WORDS}")
set_compile_cache_key(_compiled_matmuls, f"matmuls {_ATTENTION_WORDS} {_MATMUL_OPERATORS}")


# Selective checkpointing in eager mode. PyTorch's own contexts hold their results where these cannot be offloaded,
# and fail if one is changed in place.


class _KeptOutput(NamedTuple):
    """An operator's output, flattened. The leaves at `tensor_indices` are tensors, or handles from the offload."""

    leaves: list[Any]
    structure: Any
    tensor_indices: list[int]


def _eager_contexts(policy: str, offload: ActivationOffload | None) -> tuple[TorchDispatchMode, TorchDispatchMode]:
    """Return the contexts for one forward pass of a block and for its recomputation."""
    kept: dict[int, _KeptOutput] = {}
    return _KeepOutputs(policy, offload, kept), _ReuseOutputs(policy, offload, kept)


class _SelectiveMode(TorchDispatchMode):
    """The state of either pass. Both number the calls that the policy keeps from 1, and that number keys `kept`."""

    def __init__(self, policy: str, offload: ActivationOffload | None, kept: dict[int, _KeptOutput]) -> None:
        super().__init__()
        self.policy = policy
        self.offload = offload
        self.kept = kept
        self.call_number = 0


class _KeepOutputs(_SelectiveMode):
    """Stores the outputs that the policy keeps, during the forward pass."""

    def __init__(self, policy: str, offload: ActivationOffload | None, kept: dict[int, _KeptOutput]) -> None:
        super().__init__(policy, offload, kept)
        self.call_by_storage: dict[int, int] = {}

    def __torch_dispatch__(self, func: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if mutates_arguments(func) and args and isinstance(args[0], torch.Tensor):
            # An output that is changed in place is forgotten, and so will be recomputed.
            producer = self.call_by_storage.get(storage_id(args[0].untyped_storage()))
            if producer is not None:
                self.kept.pop(producer, None)
        output = func(*args, **(kwargs or {}))
        if _keeps_output(self.policy, func, args):
            self.call_number += 1
            leaves, structure = tree_flatten(output)
            tensor_indices = [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
            for index in tensor_indices:
                tensor = leaves[index]
                self.call_by_storage[storage_id(tensor.untyped_storage())] = self.call_number
                leaves[index] = self.offload.pack(tensor) if self.offload else tensor.detach()
            self.kept[self.call_number] = _KeptOutput(leaves, structure, tensor_indices)
        return output


class _ReuseOutputs(_SelectiveMode):
    """Returns the stored outputs in place of running their operators again, during the recomputation."""

    def __torch_dispatch__(self, func: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _keeps_output(self.policy, func, args):
            self.call_number += 1
            if self.call_number in self.kept:
                leaves, structure, tensor_indices = self.kept.pop(self.call_number)
                if self.offload:
                    for index in tensor_indices:
                        leaves[index] = self.offload.unpack(leaves[index])
                return tree_unflatten(leaves, structure)
        return func(*args, **(kwargs or {}))
