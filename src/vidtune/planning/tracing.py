"""Traces the real forward and backward pass of one micro-batch."""

import copy
import dataclasses
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from vidtune.config.schema import Config
from vidtune.denoiser.attention import SMALL_SHAPE, quadratic
from vidtune.denoiser.batch import MicroBatch, padding_sample
from vidtune.denoiser.build import MetaDenoiser
from vidtune.denoiser.precision import Precision
from vidtune.denoiser.selection import Selection
from vidtune.distributed.context import DistContext
from vidtune.distributed.context_parallel import ContextParallel
from vidtune.distributed.parallelize import parallelize
from vidtune.memory.gradient_checkpointing import is_attention
from vidtune.memory.offload import ActivationOffload
from vidtune.models.adapter import Adapter
from vidtune.types import Bucket
from vidtune.utils.modules import CPU, assign


def fake_mode() -> FakeTensorMode:
    """Its tensors must be on the CPU. Meta tensors get no autocast, and the attention whose memory is quadratic."""
    return FakeTensorMode(allow_non_fake_inputs=True)


class Tracer(TorchDispatchMode):
    """Enter it inside `fake_mode`. Tensors that were made before it was entered are not counted."""

    def __init__(self, gpu: bool) -> None:
        super().__init__()
        self._gpu, self._counted = gpu, set[int]()
        self.live = self.peak = 0
        self.attention_flops = self.other_flops = self.traffic = 0
        # The queries of the dearest self-attention, as [B, heads, tokens, width].
        self.attention_shape, self._dearest = SMALL_SHAPE, 0

    def elsewhere(self) -> int:
        """How many of the live bytes are not on the device."""
        return 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if func.namespace == "prim" or func.is_view:
            return output
        inputs, outputs = _tensors((args, kwargs)), _tensors(output)
        given = {tensor.untyped_storage()._cdata for tensor in inputs}
        for storage in (tensor.untyped_storage() for tensor in outputs):
            if storage._cdata not in given and storage._cdata not in self._counted:
                self._counted.add(storage._cdata)
                self.live += storage.nbytes()
                weakref.finalize(storage, self._freed, storage._cdata, storage.nbytes())
        self.peak = max(self.peak, self.live - self.elsewhere() + self._workspace(func, inputs, outputs))
        self._count_work(func, args, kwargs or {}, output, inputs + outputs)
        return output

    def _freed(self, key: int, size: int) -> None:
        self._counted.discard(key)
        self.live -= size

    def _workspace(self, func: Any, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> int:
        """What kernels are known to allocate out of the dispatcher's sight."""
        if "convolution" in func._name:
            return inputs[0].nbytes + sum(tensor.nbytes for tensor in outputs[:1])  # Copies in another layout.
        if self._gpu and is_attention(func) and "backward" in func._name:
            return 4 * inputs[0].numel()  # The queries' gradient is summed in fp32.
        return 0

    def _count_work(self, func: Any, args: Any, kwargs: Any, output: Any, tensors: list[torch.Tensor]) -> None:
        if is_attention(func):
            backward = "backward" in func._name
            query, key = args[backward], args[backward + 1]
            # The usual count: two products forward and four backward, whatever the kernel recomputes.
            flops = (8 if backward else 4) * query.numel() * key.shape[-2]
            self.attention_flops += flops
            if query.shape == key.shape and not backward and flops > self._dearest:
                self.attention_shape, self._dearest = tuple(query.shape), flops
        elif func.namespace == "vidtune":
            rows, weight, _, down, up = args
            self.other_flops += 2 * len(rows) * sum(math.prod(matrix.shape) for matrix in (weight, down, up))
        elif func._overloadpacket in flop_registry:
            self.other_flops += flop_registry[func._overloadpacket](*args, **kwargs, out_val=output)
        elif "empty" not in func._name and "view" not in func._name:
            self.traffic += sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


# The first two and the last differ from the rest in what comes before or after them, prefetching included.
_KEPT = 4


def spans(empty: nn.Module, degree_of: Mapping[str, str], selection: Selection) -> dict[str, int]:
    """For each block, how many it stands for: 0 if it is cut."""
    chosen = {*selection.parameters, *(f"{name}.weight" for name in (selection.lora.targets if selection.lora else ()))}

    def likeness(name: str) -> object:
        tensors = empty.get_submodule(name).named_parameters()
        holder = empty.get_submodule(name.rpartition(".")[0])
        layout = [(leaf, value.shape, f"{name}.{leaf}" in chosen) for leaf, value in tensors]
        return holder if isinstance(holder, nn.ModuleList) else name, degree_of[name], layout

    counts = dict.fromkeys(degree_of, 1)
    for _, group in itertools.groupby(degree_of, likeness):
        if len(run := list(group)) > _KEPT:
            counts |= dict.fromkeys(run[_KEPT - 1 : -1], 0) | {run[_KEPT - 2]: len(run) - _KEPT + 1}
    return counts


def shortened(
    adapter: Adapter, empty: nn.Module, selection: Selection, precision: Precision, counts: Mapping[str, int]
) -> MetaDenoiser:
    cut = [name for name, count in counts.items() if not count]
    # The copy skips the blocks that are cut, and shares the buffers, which can be large.
    memo: dict[int, Any] = {id(empty.get_submodule(name)): None for name in cut}
    model = copy.deepcopy(empty, memo | {id(buffer): buffer for buffer in empty.buffers()})
    for name in cut:
        holder, _, number = name.rpartition(".")
        del model.get_submodule(holder)._modules[number]  # `del holder[n]` would renumber the others.
    gone = tuple(f"{name}." for name in cut)
    lora = selection.lora and dataclasses.replace(
        selection.lora, targets=[name for name in selection.lora.targets if not name.startswith(gone)]
    )
    kept = [name for name in selection.parameters if not name.startswith(gone)]
    return MetaDenoiser(adapter, dataclasses.replace(selection, parameters=kept, lora=lora), precision, model=model)


def fill_with_fakes(model: nn.Module) -> None:
    """Call it inside `fake_mode`."""
    for name, value in list(model.named_parameters(remove_duplicate=False)):
        assign(model, name, torch.empty(value.shape, dtype=value.dtype))


class Moment(NamedTuple):
    """The worst of one block's turn, in bytes."""

    activations: int
    # Of all the parameters that the backward pass has reached by the end of that turn.
    gradients: int


@dataclass(frozen=True)
class StepTrace:
    moments: list[Moment]
    # On the host, by the offload.
    parked: int
    # As run, recomputation included, and the bytes that all other operators read and write.
    attention_flops: int
    other_flops: int
    traffic: int
    attention_shape: tuple[int, ...]


class _Totals(NamedTuple):
    device: int = 0
    gradients: int = 0
    parked: int = 0
    attention_flops: int = 0
    other_flops: int = 0
    traffic: int = 0


class _Turns(Tracer):
    """Splits the trace at each block. What a block leaves behind is repeated for the blocks that it stands for."""

    def __init__(self, gpu: bool, offload: ActivationOffload | None, counts: Mapping[str, int]) -> None:
        super().__init__(gpu)
        self._offload, self._counts, self._gradients = offload, counts, 0
        self._turn: tuple[str, bool] | None = None
        self._start = self._skipped = _Totals()
        self.moments: list[Moment] = []

    def watch(self, meta: MetaDenoiser) -> None:
        for name, block in meta.blocks.items():
            block.register_forward_pre_hook(lambda *_, name=name: self.turn((name, False)))
            block.register_forward_hook(functools.partial(self._hook_outputs, name))
        for parameter in meta.model.parameters():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(self._take_gradient)

    def _hook_outputs(self, name: str, block: nn.Module, arguments: Any, output: Any) -> None:
        for tensor in tree_leaves(output):
            if isinstance(tensor, torch.Tensor) and tensor.requires_grad:
                tensor.register_hook(lambda _: self.turn((name, True)))

    def _take_gradient(self, parameter: torch.Tensor) -> None:
        """Where gradients are kept is the strategy's business."""
        self._gradients += parameter.nbytes
        parameter.grad = None

    def elsewhere(self) -> int:
        return self._offload.host_bytes if self._offload else 0

    def _now(self) -> _Totals:
        work = (self.attention_flops, self.other_flops, self.traffic)
        return _Totals(self.live - self.elsewhere(), self._gradients, self.elsewhere(), *work)

    def turn(self, turn: tuple[str, bool] | None) -> None:
        if turn == self._turn:
            return
        now, skipped = self._now(), self._skipped
        self.moments.append(Moment(self.peak + skipped.device, now.gradients + skipped.gradients))
        more = self._counts[self._turn[0]] - 1 if self._turn else 0
        self._skipped = _Totals(*(s + more * (n - b) for s, n, b in zip(skipped, now, self._start, strict=True)))
        self._turn, self._start, self.peak = turn, now, now.device

    def totals(self) -> _Totals:
        return _Totals(*map(sum, zip(self._now(), self._skipped, strict=True)))


def trace_step(
    meta: MetaDenoiser,
    config: Config,
    bucket: Bucket,
    rows: int,
    gpu: bool,
    degree_of: Mapping[str, str],
    counts: Mapping[str, int],
) -> StepTrace:
    """`meta` is used up. `counts` says how many blocks each of its blocks stands for."""
    turns = _Turns(gpu, _equip(meta, config, degree_of), counts)
    with _faked(meta, bucket, rows) as loss:
        turns.watch(meta)
        with turns:
            loss().backward()
        turns.turn(None)
    totals = turns.totals()
    work = (totals.attention_flops, totals.other_flops, totals.traffic)
    return StepTrace(turns.moments, totals.parked, *work, turns.attention_shape)


def trace_inference(meta: MetaDenoiser, config: Config, bucket: Bucket, gpu: bool) -> int:
    """The peak of a forward pass on one sample without gradients, as in validation."""
    _equip(meta, config, dict.fromkeys(meta.blocks, "none"))
    with _faked(meta, bucket, 1) as loss, torch.no_grad(), Tracer(gpu) as tracer:
        loss()
    return tracer.peak


def _equip(meta: MetaDenoiser, config: Config, degree_of: Mapping[str, str]) -> ActivationOffload | None:
    """Compiled blocks keep the same results and fuse the rest, so the eager trace is an upper bound for them."""
    eager = dataclasses.replace(config, speed=dataclasses.replace(config.speed, compile=False))
    kernel = quadratic if config.speed.attention == "math" else scaled_dot_product_attention
    team = config.strategy.context_parallel
    context = ContextParallel(meta.adapter, DistContext(CPU, cp_size=team)) if team > 1 else None
    return parallelize(meta, eager, CPU, kernel, context, degree_of)


@contextmanager
def _faked(meta: MetaDenoiser, bucket: Bucket, rows: int) -> Iterator[Callable[[], torch.Tensor]]:
    layout = padding_sample(meta.adapter, meta.adapter.objective(), bucket)

    def loss() -> torch.Tensor:
        tensors = {name: torch.empty(rows, *like.shape[1:], dtype=like.dtype) for name, like in layout.items()}
        return MicroBatch([], tensors).loss(meta.model, meta.adapter, CPU, meta.precision.compute)

    with fake_mode():
        fill_with_fakes(meta.model.train())
        yield loss
