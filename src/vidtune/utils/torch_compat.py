"""Every private PyTorch API that vidtune uses, each behind one name.

PyTorch may change these in any release. No other module touches them, so a new version of torch needs only this file
and its tests to be checked. Importing this module imports torch, so the command line must not import it.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed import distributed_c10d
from torch.distributed.tensor import DTensor
from torch.nn.attention import SDPBackend
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _python_dispatch, _pytree

# Nested containers of tensors ("pytrees")

# `tree_flatten(tree)` returns the leaves and a description of the structure, which `tree_unflatten` puts together.
tree_flatten = _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten


def tensor_leaves(tree: object) -> list[torch.Tensor]:
    """Return the tensors inside nested tuples, lists and dicts, in order."""
    return [leaf for leaf in _pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], tree: object) -> Any:
    """Return a copy of nested tuples, lists and dicts, with `function` applied to each tensor."""
    return _pytree.tree_map_only(torch.Tensor, function, tree)


def inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return the tensors inside a wrapper subclass, such as torchao's values and scales, or else the tensor itself."""
    if not _python_dispatch.is_traceable_wrapper_subclass(tensor):
        return [tensor]
    names, _ = tensor.__tensor_flatten__()
    return [inner for name in names for inner in inner_tensors(getattr(tensor, name))]


# Operators and the dispatcher

# The base class of context managers that see every operator call, below autograd and autocast.
TorchDispatchMode = _python_dispatch.TorchDispatchMode
# One overload of an operator, such as `torch.ops.aten.mm.default`. `__torch_dispatch__` receives these.
Operator = torch._ops.OpOverload


def operator_name(operator: Operator) -> str:
    """Return the qualified name, such as `aten::mm`. An overload other than the default adds a suffix: `.Tensor`."""
    return operator._name


def operator_packet(operator: Operator) -> object:
    """Return the operator without its overload, such as `torch.ops.aten.mm`, which keys torch's FLOP formulas."""
    return operator._overloadpacket


def mutates_arguments(operator: Operator) -> bool:
    """Return whether the operator writes to one of its arguments, as `add_` does."""
    return operator._schema.is_mutable


def storage_id(storage: torch.UntypedStorage) -> int:
    """Return a number that identifies a storage, and so is the same for a tensor and all its views.

    Unlike `data_ptr`, it works for fake tensors. It keeps nothing alive, and may be reused once the storage is freed.
    """
    return storage._cdata


def saved_storage_offset(tensor: torch.Tensor) -> int | None:
    """Return the position in its file of the storage of a tensor from `torch.load(map_location="meta")`.

    It is None if the tensor was on the meta device when it was saved. torch calculates the position from the way that
    `torch.save` lays a file out, so it is wrong if another program has zipped the file again.
    """
    return tensor.untyped_storage()._checkpoint_offset


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return the tensor of which this one is a view, such as `weight` for `weight.t()`, or None if it is no view."""
    return tensor._base


def is_fake(tensor: torch.Tensor) -> bool:
    """Return whether the tensor was made under `fake_tensor_mode`, and so has no values."""
    return isinstance(tensor, FakeTensor)


def is_for_cpu(tensor: torch.Tensor) -> bool:
    """Return whether the tensor is on a CPU, and is not a fake one that stands for a tensor on a GPU."""
    return tensor.is_cpu and not (isinstance(tensor, FakeTensor) and isinstance(tensor.fake_mode, _FakeGpuMode))


def fake_tensor_mode(gpu: bool = False) -> FakeTensorMode:
    """Return a context manager in which new tensors have a shape, a dtype and a device, but no memory.

    Real tensors may be mixed with the fake ones. `gpu` says that the fake ones stand for a GPU's: see `is_for_cpu`.
    """
    return (_FakeGpuMode if gpu else FakeTensorMode)(allow_non_fake_inputs=True)


class _FakeGpuMode(FakeTensorMode):
    """Differs from its base class only in that `is_for_cpu` can tell its tensors apart."""


def fused_attention(backend: SDPBackend, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """Call one of SDPA's CUDA kernels directly: flash, cuDNN or else the memory-efficient one.

    The tensors are [B, heads, tokens, head_dim] and share one dtype. There is no mask, no dropout and no fallback.
    """
    if backend == SDPBackend.FLASH_ATTENTION:
        return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value)[0]
    # The last two arguments give no bias, and ask for the log-sum-exp that the backward pass needs.
    if backend == SDPBackend.CUDNN_ATTENTION:
        return torch.ops.aten._scaled_dot_product_cudnn_attention(query, key, value, None, True)[0]
    return torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, None, True)[0]


# Modules and distributed training


def convolution_unfolds(input: torch.Tensor, weight: torch.Tensor, *settings: Any) -> bool:
    """Return whether this CPU would convolve by unfolding the input (im2col), in place of calling oneDNN.

    `settings` are those of `aten.convolution` from the stride to the number of groups. The tensors may be fake.
    """
    backend = torch._C._select_conv_backend(input, weight, None, *settings)
    return backend.name in ("Slow2d", "Slow3d")


def remove_child(parent: nn.Module, name: str) -> None:
    """Remove a direct submodule. Unlike `del parent[index]`, this does not renumber the rest of a `ModuleList`."""
    del parent._modules[name]


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's shard of a DTensor, sharing its memory. Any other tensor is returned as it is.

    Unlike `DTensor.to_local`, this does not go through autograd.
    """
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def set_default_group_timeout(timeout: timedelta) -> None:
    """Set the timeout of each process group that is later made without one, as DeepSpeed's and FSDP's are."""
    distributed_c10d.default_pg_timeout = timeout
    distributed_c10d.default_pg_nccl_timeout = timeout


def exclude_from_ddp(model: nn.Module, names: Iterable[str]) -> None:
    """Keep DDP from broadcasting or reducing the named parameters and buffers. Call it before `model` is wrapped."""
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, list(names))


def set_gather_dtype(unit: Any, parameters: Iterable[torch.Tensor], dtype: torch.dtype) -> None:
    """Make an FSDP unit gather some of its sharded `parameters` in `dtype`. Call this before its first forward pass.

    `MixedPrecisionPolicy` has one `param_dtype` for all of a unit's parameters, but FSDP applies it to each of them.
    """
    chosen = {id(parameter) for parameter in parameters}
    for managed in unit._get_fsdp_state()._fsdp_param_group.fsdp_params:
        if id(managed.sharded_param) in chosen:
            managed.init_dtype_attrs = functools.partial(_init_with_param_dtype, weakref.proxy(managed), dtype)


def _init_with_param_dtype(managed: Any, dtype: torch.dtype, policy: Any) -> None:
    managed.__class__.init_dtype_attrs(managed, dataclasses.replace(policy, param_dtype=dtype))


# Optimizers and loss scaling


def foreach_lerp_(tensors: list[torch.Tensor], ends: list[torch.Tensor], weight: float) -> None:
    """Apply `tensor.lerp_(end, weight)` to each pair, in a few kernel launches. A pair must share dtype and device."""
    torch._foreach_lerp_(tensors, ends, weight)


def skip_fused_step_if(optimizer: torch.optim.Optimizer, skip: torch.Tensor) -> None:
    """Make the steps of a `fused=True` optimizer do nothing while the boolean scalar `skip` is true.

    The kernel reads the flag on the device, so the CPU does not wait for it. It holds until it is set again.
    """
    optimizer.found_inf = skip.float()  # type: ignore[attr-defined]


def grad_scaler_state(scaler: torch.amp.GradScaler) -> tuple[float, int] | None:
    """Return the loss scale and the number of steps since it last changed, or None if the scaler is disabled."""
    state = scaler.state_dict()
    return (state["scale"], state["_growth_tracker"]) if state else None


def set_grad_scaler_state(scaler: torch.amp.GradScaler, scale: float, good_steps: int) -> None:
    """Restore the two values that `grad_scaler_state` returns. A disabled scaler ignores them."""
    scaler.load_state_dict(scaler.state_dict() | {"scale": scale, "_growth_tracker": good_steps})


# torch.compile. Dynamo and Inductor are slow to import, so each function imports what it needs.


def configure_dynamo(recompile_limit: int, optimize_ddp: bool) -> None:
    """Set how many graphs one function may have, and whether graphs are split at DDP's bucket boundaries.

    This also lets checkpointed code change Python objects, as context parallelism does. The recomputation then does not
    repeat those changes.
    """
    from torch._dynamo import config

    config.recompile_limit = recompile_limit
    config.accumulated_recompile_limit = recompile_limit
    config.optimize_ddp = optimize_ddp
    config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    # Blocks share their graphs, so a hook inside only some of them would otherwise be skipped without a word.
    config.skip_nnmodule_hook_guards = False


def limit_compile_workers(count: int) -> None:
    """Let Inductor compile at most this many kernels at once."""
    from torch._inductor import config

    config.compile_threads = min(count, config.compile_threads or count)


def default_inductor_cache_dir() -> str:
    """Return the folder in which Inductor caches compiled code unless `TORCHINDUCTOR_CACHE_DIR` names another."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    return default_cache_dir()


def compile_error_type() -> type[Exception]:
    """Return the base class of the errors that `torch.compile` raises when it cannot compile a function."""
    from torch._dynamo.exc import TorchDynamoException

    return TorchDynamoException


def set_compile_cache_key(context_fn: Callable[..., Any], key: str) -> None:
    """Let the compiler cache graphs that pass `context_fn` to `checkpoint`. `key` must change when its policy does."""
    context_fn.cache_hash = key  # type: ignore[attr-defined]


# Modules


def has_forward_hooks(module: torch.nn.Module) -> bool:
    """Return whether the module itself has a forward hook or a forward pre-hook."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def buffer_versions(module: torch.nn.Module) -> dict[str, tuple[int, int]]:
    """Return a value for each buffer that changes when it is replaced or written to, without waiting for the GPU."""
    return {name: (id(buffer), buffer._version) for name, buffer in module.named_buffers()}


# TensorBoard


def add_tensorboard_summary(writer: Any, summary: object, step: int) -> None:
    """Write a ready-made `Summary` message through a `torch.utils.tensorboard.SummaryWriter`."""
    writer._get_file_writer().add_summary(summary, step)
