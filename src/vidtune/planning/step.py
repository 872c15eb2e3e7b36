"""Traces the real forward and backward pass of one micro-batch."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._pytree import tree_leaves

from vidtune.backends.context_parallel import ContextParallel
from vidtune.backends.equipping import equip
from vidtune.backends.world import World
from vidtune.config.schema import Config
from vidtune.denoiser import Draft
from vidtune.hosting.activations import ActivationOffload
from vidtune.models.filling import CPU
from vidtune.planning.stand_in import fill_with_fakes
from vidtune.planning.tracer import Tracer, fake_mode
from vidtune.samples import Bucket
from vidtune.speed.attention import quadratic
from vidtune.training.batches import MicroBatch, padding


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

    def watch(self, draft: Draft) -> None:
        for name, block in draft.blocks.items():
            block.register_forward_pre_hook(lambda *_, name=name: self.turn((name, False)))
            block.register_forward_hook(functools.partial(self._hook_outputs, name))
        for parameter in draft.model.parameters():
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
    draft: Draft,
    config: Config,
    bucket: Bucket,
    rows: int,
    gpu: bool,
    degree_of: Mapping[str, str],
    counts: Mapping[str, int],
) -> StepTrace:
    """`draft` is used up. `counts` says how many blocks each of its blocks stands for."""
    turns = _Turns(gpu, _equip(draft, config, degree_of), counts)
    with _faked(draft, bucket, rows) as loss:
        turns.watch(draft)
        with turns:
            loss().backward()
        turns.turn(None)
    totals = turns.totals()
    work = (totals.attention_flops, totals.other_flops, totals.traffic)
    return StepTrace(turns.moments, totals.parked, *work, turns.attention_shape)


def trace_inference(draft: Draft, config: Config, bucket: Bucket, gpu: bool) -> int:
    """The peak of a forward pass on one sample without gradients, as in validation."""
    _equip(draft, config, dict.fromkeys(draft.blocks, "none"))
    with _faked(draft, bucket, 1) as loss, torch.no_grad(), Tracer(gpu) as tracer:
        loss()
    return tracer.peak


def _equip(draft: Draft, config: Config, degree_of: Mapping[str, str]) -> ActivationOffload | None:
    """Compiled blocks keep the same results and fuse the rest, so the eager trace is an upper bound for them."""
    eager = dataclasses.replace(config, speed=dataclasses.replace(config.speed, compile=False))
    kernel = quadratic if config.speed.attention == "math" else scaled_dot_product_attention
    team = config.strategy.context_parallel
    context = ContextParallel(draft.adapter, World(CPU, team=team)) if team > 1 else None
    return equip(draft, eager, CPU, kernel, context, degree_of)


@contextmanager
def _faked(draft: Draft, bucket: Bucket, rows: int) -> Iterator[Callable[[], torch.Tensor]]:
    layout = padding(draft.adapter, draft.adapter.objective(), bucket)

    def loss() -> torch.Tensor:
        tensors = {name: torch.empty(rows, *like.shape[1:], dtype=like.dtype) for name, like in layout.items()}
        return MicroBatch([], tensors).loss(draft.model, draft.adapter, CPU, draft.precision.compute)

    with fake_mode():
        fill_with_fakes(draft.model.train())
        yield loss
