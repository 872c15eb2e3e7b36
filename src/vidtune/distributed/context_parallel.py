"""Ulysses context parallelism (Jacobs et al. 2023): a team of ranks shares the tokens of each sample.

Between the first block and the last, a rank holds some of the tokens. For attention it trades them for all the tokens
of some of the heads. Neither count has to divide evenly.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import distributed, nn

from vidtune.denoiser.attention import Kernel
from vidtune.distributed.context import COLLECTIVE_TIMEOUT, DistContext
from vidtune.errors import UserError
from vidtune.models.adapter import Adapter


class ContextParallel:
    def __init__(self, adapter: Adapter, dist: DistContext) -> None:
        plan, setting = adapter.token_plan(), f"strategy.context_parallel={dist.cp_size}"
        if plan is None:
            raise UserError(
                f"{setting}: {type(adapter).__name__} has no single sequence of tokens to share. Remove it."
            )
        if dist.cp_size > plan.heads:
            raise UserError(f"{setting} is more than the model's {plan.heads} attention heads. Lower it.")
        self.plan, self._size, self._rank = plan, dist.cp_size, dist.rank % dist.cp_size
        # A process that is alone with a team's work is tracing it, and has nobody to send to.
        self._group = (
            distributed.new_subgroups(dist.cp_size, timeout=COLLECTIVE_TIMEOUT)[0] if dist.world_size > 1 else None
        )
        self._heads = _shares(plan.heads, dist.cp_size)
        # Each rank's tokens in the present micro-batch, over all streams. Backward runs before the next one starts.
        self._tokens: list[int] = []
        self._video_tokens: list[int] = []

    def spread(self, blocks: Sequence[nn.Module]) -> None:
        for block in blocks:
            signature = inspect.signature(type(block).forward)
            place = (block is blocks[0], block is blocks[-1])
            block.forward = functools.partial(self._run_block, block.forward, signature, *place)

    def _run_block(
        self,
        forward: Callable[..., Any],
        signature: inspect.Signature,
        first: bool,
        last: bool,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        _, *named = signature.bind(None, *args, **kwargs).arguments.items()
        arguments = dict(named)
        if first:
            # Attention does not care in which order its tokens come, so text and video are each split on their own.
            shares = [_shares(arguments[name].shape[1], self._size) for name in self.plan.streams]
            self._video_tokens, self._tokens = shares[0], [sum(counts) for counts in zip(*shares, strict=True)]
            if not all(self._video_tokens):
                raise UserError(f"A clip has fewer tokens than strategy.context_parallel={self._size}. Lower it.")
        for name, axis in {**dict.fromkeys(self.plan.streams if first else (), 1), **self.plan.tables}.items():
            arguments[name] = self._own(arguments.get(name), axis)
        output = forward(**arguments)
        if not last:
            return output
        return (self._gather(output[0]), *output[1:]) if isinstance(output, tuple) else self._gather(output)

    def _own(self, value: Any, axis: int) -> Any:
        if isinstance(value, tuple):
            return tuple(self._own(item, axis) for item in value)
        return None if value is None else value.tensor_split(self._size, axis)[self._rank].contiguous()

    def _gather(self, tokens: torch.Tensor) -> torch.Tensor:
        """Backward sums the team's equal gradients, which offsets the later averaging over its ranks."""
        batch, _, width = tokens.shape
        shapes = [(batch, count, width) for count in self._video_tokens]
        return torch.cat(self._trade([tokens] * self._size, shapes), dim=1)

    def attention(self, kernel: Kernel) -> Kernel:
        def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any) -> torch.Tensor:
            batch, _, own_tokens, width = value.shape
            stacked = torch.stack([query.to(value.dtype), key.to(value.dtype), value])
            by_rank = [(3, batch, self._heads[self._rank], count, width) for count in self._tokens]
            whole = torch.cat(self._trade(stacked.split(self._heads, dim=2), by_rank), dim=3)
            pieces = kernel(*whole, **options).split(self._tokens, dim=2)
            return torch.cat(self._trade(pieces, [(batch, count, own_tokens, width) for count in self._heads]), dim=1)

        return attend

    def _trade(self, pieces: Sequence[torch.Tensor], shapes: Sequence[tuple[int, ...]]) -> list[torch.Tensor]:
        """Sends a piece to each rank of the team, and receives one of the given shape from each."""
        sizes = [torch.Size(shape).numel() for shape in shapes]
        sent = torch.cat([piece.flatten() for piece in pieces])
        received = _AllToAll.apply(sent, [piece.numel() for piece in pieces], sizes, self._group)
        return [flat.view(shape) for flat, shape in zip(received.split(sizes), shapes, strict=True)]


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sent: torch.Tensor, sent_sizes: list[int], sizes: list[int], group: Any) -> torch.Tensor:
        ctx.reverse = (sizes, sent_sizes, group)
        received = sent.new_empty(sum(sizes))
        if group is not None:
            distributed.all_to_all_single(received, sent.contiguous(), sizes, sent_sizes, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return _AllToAll.apply(gradient, *ctx.reverse), None, None, None


def _shares(total: int, ranks: int) -> list[int]:
    """As `tensor_split` deals them."""
    return [total // ranks + (rank < total % ranks) for rank in range(ranks)]
