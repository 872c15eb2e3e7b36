"""Measures activation memory and FLOPs by running the real forward and backward pass on fake tensors.

Fake tensors have shapes and dtypes but no memory, so a full-size model can be traced on any machine. They are placed
on the CPU, because tensors on the meta device get no autocast, and get the attention whose memory is quadratic.

Tracing is slow, so a run of identical blocks is first cut down to four (see `shortening`), and what the missing
blocks would have added is extrapolated.
"""

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.flop_counter import flop_registry

from vidtune.config.schema import Config
from vidtune.config.validate_data import prior_flags
from vidtune.denoiser.attention import SMALL_SHAPE, math_attention
from vidtune.denoiser.batch import MicroBatch, padding_sample
from vidtune.denoiser.build import MetaDenoiser
from vidtune.denoiser.loss_forward import loss_and_terms
from vidtune.distributed.context import DistContext
from vidtune.distributed.context_parallel import ContextParallel
from vidtune.distributed.parallelize import parallelize
from vidtune.memory.gradient_checkpointing import is_attention
from vidtune.memory.offload import ActivationOffload
from vidtune.types import IS_PRIOR, Bucket
from vidtune.utils.malloc import MMAP_THRESHOLD
from vidtune.utils.modules import CPU, assign
from vidtune.utils.torch_compat import (
    Operator,
    TorchDispatchMode,
    convolution_unfolds,
    fake_tensor_mode,
    operator_name,
    operator_packet,
    storage_id,
    tensor_leaves,
)


class SegmentPeak(NamedTuple):
    """The memory of one segment of a trace, in bytes. A segment is one block's forward pass, or its backward pass.

    Attributes:
        activations: The most that is alive on the device at any time during the segment.
        gradients: The size of all the parameters' gradients that have been computed by the end of the segment.
        small_activations: Like `activations`, but only of the tensors that a job on a CPU keeps in the heap.
        small_gradients: Likewise for `gradients`.
    """

    activations: int
    gradients: int
    small_activations: int
    small_gradients: int


@dataclass(frozen=True)
class StepTrace:
    """The memory and the work of one micro-batch's forward and backward pass through the full model.

    Attributes:
        segments: The peak of each segment of the trace, in order.
        offloaded_bytes: The bytes of activations that CPU offload holds on the host.
        attention_flops: The FLOPs of attention as it runs, including any that gradient checkpointing recomputes.
        other_flops: The FLOPs of matmuls and convolutions, likewise.
        traffic: The bytes that all other operators read and write.
        attention_shape: The queries' shape in the most expensive self-attention, as [B, heads, tokens, head width].
    """

    segments: list[SegmentPeak]
    offloaded_bytes: int
    attention_flops: int
    other_flops: int
    traffic: int
    attention_shape: tuple[int, ...]


def trace_step(
    meta: MetaDenoiser,
    config: Config,
    bucket: Bucket,
    samples: int,
    gpu: bool,
    policies: Mapping[str, str],
    repeats: Mapping[str, int],
) -> StepTrace:
    """Trace the forward and backward pass of one micro-batch.

    Args:
        meta: The denoiser. It is wrapped and filled with fake tensors, so it cannot be used again.
        config: The job's config.
        bucket: The size of each clip.
        samples: The number of clips in the micro-batch.
        gpu: Whether to count the workspace of CUDA kernels.
        policies: Each block's gradient checkpointing policy.
        repeats: For each block of `meta`, the number of the full model's blocks that it stands for.

    Returns:
        The figures for the full model.
    """
    offload = _wrap_for_tracing(meta, config, policies)
    tracer = _SegmentTracer(gpu, offload, repeats)
    with _fake_loss(meta, bucket, samples, gpu, with_prior=any(prior_flags(config.data))) as compute_loss:
        tracer.attach(meta)
        with tracer:
            compute_loss().backward()
        return tracer.finish()


def trace_inference(meta: MetaDenoiser, config: Config, bucket: Bucket, gpu: bool) -> int:
    """Return the peak bytes of a forward pass on one sample without gradients, as in validation.

    `meta` is wrapped and filled with fake tensors, so it cannot be used again.
    """
    _wrap_for_tracing(meta, config, dict.fromkeys(meta.blocks, "none"))
    with _fake_loss(meta, bucket, samples=1, gpu=gpu) as compute_loss, torch.no_grad(), Tracer(gpu) as tracer:
        compute_loss()
    return tracer.peak


def trace_attention_shape(meta: MetaDenoiser, config: Config, bucket: Bucket) -> tuple[int, ...]:
    """Return the queries' shape in one rank's most expensive self-attention on one sample. This uses up `meta`."""
    _wrap_for_tracing(meta, config, dict.fromkeys(meta.blocks, "none"))
    with _fake_loss(meta, bucket, samples=1, gpu=True) as compute_loss, torch.no_grad(), Tracer(gpu=True) as tracer:
        compute_loss()
    return tracer.attention_shape


def fill_with_fakes(model: nn.Module) -> None:
    """Replace each of the model's parameters with a fake tensor. Call this inside `fake_tensor_mode`."""
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        assign(model, name, torch.empty(parameter.shape, dtype=parameter.dtype))


def _wrap_for_tracing(meta: MetaDenoiser, config: Config, policies: Mapping[str, str]) -> ActivationOffload | None:
    """Wrap the model as one rank of the job would, but without torch.compile.

    Compiled blocks save the same tensors for the backward pass, and differ only in their temporary ones.
    """
    eager = dataclasses.replace(config, speed=dataclasses.replace(config.speed, compile=False))
    kernel = math_attention if config.speed.attention == "math" else scaled_dot_product_attention
    cp_size = config.strategy.context_parallel
    context = ContextParallel(meta.adapter, DistContext(CPU, cp_size=cp_size)) if cp_size > 1 else None
    return parallelize(meta, eager, CPU, kernel, context, policies)


@contextmanager
def _fake_loss(
    meta: MetaDenoiser, bucket: Bucket, samples: int, gpu: bool, with_prior: bool = False
) -> Iterator[Callable[[], torch.Tensor]]:
    """Enter fake tensor mode, and yield a function that makes a micro-batch and returns its loss."""
    example = padding_sample(meta.adapter, meta.adapter.objective(), bucket)
    if with_prior:
        example[IS_PRIOR] = torch.tensor([True])  # The user's loss may read it, as it can in every step of such a run.

    def compute_loss() -> torch.Tensor:
        tensors = {name: torch.empty(samples, *like.shape[1:], dtype=like.dtype) for name, like in example.items()}
        if meta.loss is not None and torch.is_grad_enabled():  # Validation uses the family's own loss.
            return loss_and_terms(meta.model, MicroBatch([], tensors), step=0)["loss"]
        return MicroBatch([], tensors).loss(meta.model, meta.adapter, CPU, meta.precision.compute)

    with fake_tensor_mode(gpu):
        fill_with_fakes(meta.model.train())
        yield compute_loss


class Tracer(TorchDispatchMode):
    """A context manager that counts the memory and the work of every operator that runs inside it.

    Tensors that were made before it was entered are not counted. To trace on fake tensors, enter it inside
    `fake_tensor_mode`. `gpu` says whether to count the workspace of CUDA kernels.

    Attributes:
        live: The bytes of the counted tensors that are still alive.
        peak: The most bytes that have been on the device at once, with the kernels' workspace.
        small_peak: The most bytes at once in tensors that are small enough for the heap of a job on a CPU.
        attention_flops: The FLOPs of attention.
        other_flops: The FLOPs of matmuls and convolutions.
        traffic: The bytes that all other operators have read and written.
        attention_shape: The queries' shape in the most expensive self-attention, as [B, heads, tokens, head width].
    """

    def __init__(self, gpu: bool) -> None:
        super().__init__()
        self.live = 0
        self.peak = 0
        self.small_peak = 0
        self.attention_flops = 0
        self.other_flops = 0
        self.traffic = 0
        self.attention_shape = SMALL_SHAPE
        self._gpu = gpu
        self._small_live = 0
        self._live_storages: set[int] = set()
        self._most_attention_flops = 0

    def __torch_dispatch__(self, func: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        if func.namespace == "prim" or func.is_view:
            return output
        inputs = tensor_leaves((args, kwargs))
        outputs = tensor_leaves(output)
        self._count_allocations(inputs, outputs)
        self.peak = max(self.peak, self.live - self._offloaded_bytes() + self._workspace(func, args, inputs, outputs))
        self.small_peak = max(self.small_peak, self._small_live)
        self._count_work(func, args, kwargs, output, inputs + outputs)
        return output

    def _count_allocations(self, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
        """Add each output that has a new storage to `live`, and arrange to subtract it when it is freed."""
        input_storages = {storage_id(tensor.untyped_storage()) for tensor in inputs}
        for tensor in outputs:
            storage = tensor.untyped_storage()
            key = storage_id(storage)
            if key not in input_storages and key not in self._live_storages:
                self._live_storages.add(key)
                self.live += storage.nbytes()
                self._small_live += _if_small(storage.nbytes())
                weakref.finalize(storage, self._on_free, key, storage.nbytes())

    def _on_free(self, key: int, size: int) -> None:
        self._live_storages.discard(key)
        self.live -= size
        self._small_live -= _if_small(size)

    def _offloaded_bytes(self) -> int:
        """Return how many of the live bytes are on the host and not on the device."""
        return 0

    def _workspace(self, func: Operator, args: Any, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> int:
        """Return the bytes that a kernel is known to allocate internally, where the dispatcher cannot see them."""
        name = operator_name(func)
        if "convolution" in name:
            # It copies its input and its output into another memory format.
            copies = inputs[0].nbytes + (outputs[0].nbytes if outputs else 0)
            return copies if self._gpu else max(copies, _unfolded_bytes(func, args, outputs))
        if self._gpu and is_attention(func) and "backward" in name:
            return 4 * inputs[0].numel()  # The queries' gradient is summed in fp32.
        return 0

    def _count_work(self, func: Operator, args: Any, kwargs: Any, output: Any, tensors: list[torch.Tensor]) -> None:
        name, packet = operator_name(func), operator_packet(func)
        if is_attention(func):
            self._count_attention(args, backward="backward" in name)
        elif func.namespace == "vidtune":
            # This is the fused LoRA layer, for which PyTorch has no formula.
            rows, weight, _, down, up = args
            self.other_flops += 2 * len(rows) * sum(math.prod(matrix.shape) for matrix in (weight, down, up))
        elif packet in flop_registry:
            self.other_flops += flop_registry[packet](*args, **kwargs, out_val=output)
        elif "empty" not in name and "view" not in name:
            self.traffic += sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)

    def _count_attention(self, args: Any, backward: bool) -> None:
        # The backward operators take the output's gradient first.
        query, key = args[1:3] if backward else args[:2]
        # This is the usual count of matmuls, whatever the kernel recomputes.
        matmuls = 4 if backward else 2
        flops = 2 * matmuls * query.numel() * key.shape[-2]
        self.attention_flops += flops
        if not backward and query.shape == key.shape and flops > self._most_attention_flops:
            self.attention_shape = tuple(query.shape)
            self._most_attention_flops = flops


def _unfolded_bytes(func: Operator, args: Any, outputs: list[torch.Tensor]) -> int:
    """Return the size of a convolution's input with a copy for each place in the kernel, if the CPU makes those."""
    if func is torch.ops.aten.convolution.default:
        output, (input, weight, _, *settings) = outputs[0], args
    elif func is torch.ops.aten.convolution_backward.default:
        output, input, weight, _, *settings, _ = args
    else:
        return 0
    if not convolution_unfolds(input, weight, *settings):
        return 0
    return output.nbytes // output.shape[1] * math.prod(weight.shape[1:])


def _if_small(size: int) -> int:
    return size if size < MMAP_THRESHOLD else 0


class _Counters(NamedTuple):
    """The running totals of a trace. All but the FLOPs are bytes."""

    on_device: int = 0
    gradients: int = 0
    small: int = 0
    small_gradients: int = 0
    offloaded: int = 0
    attention_flops: int = 0
    other_flops: int = 0
    traffic: int = 0


class _Segment(NamedTuple):
    block: str
    backward: bool


class _SegmentTracer(Tracer):
    """A tracer that starts a new segment whenever a block begins its forward or its backward pass.

    A block may stand for several. Whatever its segment adds to the counters is then added again for each of the others.
    """

    def __init__(self, gpu: bool, offload: ActivationOffload | None, repeats: Mapping[str, int]) -> None:
        super().__init__(gpu)
        self._offload = offload
        self._repeats = repeats
        self._gradient_bytes = 0
        self._small_gradient_bytes = 0
        self._peaks: list[SegmentPeak] = []
        # None until the first block begins.
        self._segment: _Segment | None = None
        self._at_segment_start = _Counters()
        # What the blocks that were removed would have added so far.
        self._extrapolated = _Counters()

    def attach(self, meta: MetaDenoiser) -> None:
        """Put the tracer's hooks on the model, whose parameters must already be fake."""
        for name, block in meta.blocks.items():
            block.register_forward_pre_hook(functools.partial(self._before_forward, name))
            block.register_forward_hook(functools.partial(self._after_forward, name))
        for parameter in meta.model.parameters():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(self._take_gradient)

    def finish(self) -> StepTrace:
        """End the last segment, and return the figures for the full model."""
        self._start_segment(None)
        traced, extrapolated = self._counters(), self._extrapolated
        return StepTrace(
            segments=self._peaks,
            offloaded_bytes=traced.offloaded + extrapolated.offloaded,
            attention_flops=traced.attention_flops + extrapolated.attention_flops,
            other_flops=traced.other_flops + extrapolated.other_flops,
            traffic=traced.traffic + extrapolated.traffic,
            attention_shape=self.attention_shape,
        )

    def _before_forward(self, name: str, block: nn.Module, arguments: Any) -> None:
        self._start_segment(_Segment(name, backward=False))

    def _after_forward(self, name: str, block: nn.Module, arguments: Any, output: Any) -> None:
        # The block's backward pass begins when the first of its outputs receives a gradient.
        for tensor in tensor_leaves(output):
            if tensor.requires_grad:
                tensor.register_hook(lambda _: self._start_segment(_Segment(name, backward=True)))

    def _take_gradient(self, parameter: torch.Tensor) -> None:
        """Count a gradient and free it. How much of it stays on the device is for the backend's layout to say."""
        self._gradient_bytes += parameter.nbytes
        self._small_gradient_bytes += _if_small(parameter.nbytes)
        parameter.grad = None

    def _start_segment(self, segment: _Segment | None) -> None:
        """Record the current segment and start another, unless that one has already started."""
        if segment == self._segment:
            return
        now, extrapolated = self._counters(), self._extrapolated
        self._peaks.append(
            SegmentPeak(
                activations=self.peak + extrapolated.on_device,
                gradients=now.gradients + extrapolated.gradients,
                small_activations=self.small_peak + extrapolated.small,
                small_gradients=now.small_gradients + extrapolated.small_gradients,
            )
        )

        removed_blocks = self._repeats[self._segment.block] - 1 if self._segment else 0
        totals = []
        for so_far, start, end in zip(extrapolated, self._at_segment_start, now, strict=True):
            totals.append(so_far + removed_blocks * (end - start))
        self._extrapolated = _Counters(*totals)

        self._segment = segment
        self._at_segment_start = now
        self.peak = now.on_device
        self.small_peak = now.small

    def _offloaded_bytes(self) -> int:
        return self._offload.host_bytes if self._offload else 0

    def _counters(self) -> _Counters:
        offloaded = self._offloaded_bytes()
        return _Counters(
            on_device=self.live - offloaded,
            gradients=self._gradient_bytes,
            small=self._small_live,
            small_gradients=self._small_gradient_bytes,
            offloaded=offloaded,
            attention_flops=self.attention_flops,
            other_flops=self.other_flops,
            traffic=self.traffic,
        )
