"""Ulysses context parallelism (Jacobs et al. 2023), in which a group of ranks shares the tokens of each sample.

From the first block to the last, each rank holds some of the tokens. For self-attention, an all-to-all exchanges those
for all the tokens of some of the heads, and a second all-to-all exchanges them back. Neither the tokens nor the heads
have to divide evenly among the ranks. A GroupNorm over the tokens exchanges only its statistics.
"""

import functools
import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import distributed, nn

from vidtune.denoiser.attention import Kernel
from vidtune.distributed.context import COLLECTIVE_TIMEOUT, DistContext
from vidtune.errors import UserError
from vidtune.models.adapter import TOKEN_AXIS, Adapter
from vidtune.utils.modules import replace_forward


class ContextParallel:
    """Splits a denoiser's tokens among the `dist.cp_size` ranks of this process's context-parallel group.

    A model needs `wrap_blocks`, and either `wrap_attention` or, if it is compiled, `wrap_block_attention`. The
    constructor raises UserError if the adapter has no token plan, or the model has fewer attention heads than the group
    has ranks.

    Attributes:
        plan: The adapter's description of which arguments of a block hold tokens.
    """

    def __init__(self, adapter: Adapter, dist: DistContext) -> None:
        plan = adapter.token_plan()
        setting = f"strategy.context_parallel={dist.cp_size}"
        if plan is None:
            raise UserError(
                f"{setting}: {type(adapter).__name__} has no single sequence of tokens to share. Remove it."
            )
        if dist.cp_size > plan.heads:
            raise UserError(f"{setting} is more than the model's {plan.heads} attention heads. Lower it.")
        self.plan = plan
        self._branch = adapter.branch
        self._branch_streams = adapter.branch_streams
        self._world_size = dist.world_size
        self._cp_size = dist.cp_size
        self._cp_rank = dist.rank % dist.cp_size
        self._group: distributed.ProcessGroup | None = None
        # The token counts of the current micro-batch, over all streams and for the video alone. Its backward pass runs
        # before the next micro-batch replaces them.
        self._tokens_by_rank = self._video_tokens_by_rank = self._tokens_by_stream = _Counts([])

    def wrap_blocks(self, blocks: Mapping[str, nn.Module]) -> None:
        """Make the first block split the tokens among the ranks, and the last one gather the video's tokens again.

        `blocks` are by name, in the order in which they run. The first block of a control branch splits the tokens too,
        and the branch's outputs stay split. Every rank must call this, because the first call creates the process
        groups.
        """
        # The planner traces one rank's work in a single process, which needs no group because it sends nothing.
        if self._group is None and self._world_size > 1:
            self._group, _ = distributed.new_subgroups(self._cp_size, timeout=COLLECTIVE_TIMEOUT)
        branch = [name for name in blocks if name.rpartition(".")[0] == self._branch]
        main = [name for name in blocks if name not in branch]
        to_split = {main[0]: self.plan.streams}
        if branch:
            to_split[branch[0]] = (*self.plan.streams, *self._branch_streams)
        for block_name, block in blocks.items():
            signature = inspect.signature(type(block).forward)
            streams, is_last = to_split.get(block_name, ()), block_name == main[-1]
            block.forward = functools.partial(self._run_block, block.forward, signature, streams, is_last)
            for name, module in block.named_modules(prefix=block_name):
                if isinstance(module, nn.GroupNorm) and re.search(self.plan.attention, name):
                    module.context_parallel = self  # type: ignore[assignment]
                    replace_forward(module, _group_norm_over_ranks)

    def wrap_attention(self, kernel: Kernel) -> Kernel:
        """Return an attention kernel that attends over the tokens of the whole group.

        Its queries, keys, values and output are all [B, heads, this rank's tokens, head width]. The mask of a
        joint attention must be [B, 1, 1, all ranks' tokens], with one stream after the other in the plan's order.
        """

        def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any) -> torch.Tensor:
            batch, heads, local_tokens, width = value.shape
            heads_by_rank = _split_sizes(heads, self._cp_size)
            local_heads = heads_by_rank[self._cp_rank]
            # If the blocks get each frame as a sample of its own, one attention may still span several frames.
            frames = local_tokens // self._tokens_by_rank.values()[self._cp_rank]
            tokens_by_rank = [frames * tokens for tokens in self._tokens_by_rank.values()]

            # Exchange all heads of this rank's tokens for this rank's heads of all tokens.
            qkv = torch.stack([query.to(value.dtype), key.to(value.dtype), value])
            shapes = [(3, batch, local_heads, tokens, width) for tokens in tokens_by_rank]
            qkv_of_all_tokens = torch.cat(self._all_to_all(qkv.split(heads_by_rank, dim=2), shapes), dim=3)

            if len(self.plan.streams) > 1 and options.get("attn_mask") is not None:
                options["attn_mask"] = self._in_rank_order(options["attn_mask"])
            output = kernel(*qkv_of_all_tokens, **options)

            # Exchange them back.
            output_shapes = [(batch, count, local_tokens, width) for count in heads_by_rank]
            return torch.cat(self._all_to_all(output.split(tokens_by_rank, dim=2), output_shapes), dim=1)

        return attend

    def wrap_block_attention(self, block_name: str, block: nn.Module, kernel: Kernel) -> Kernel:
        """Return one kernel for all the attention in a block, as a compiled block needs.

        It is `wrap_attention(kernel)` inside the modules that the token plan names, and `kernel` everywhere else.
        """
        over_ranks, flag = self.wrap_attention(kernel), _Flag()
        for name, module in block.named_modules(prefix=block_name):
            if hasattr(module, "processor") and re.search(self.plan.attention, name):
                module.attends_over_ranks = flag
                replace_forward(module, _with_flag_set(type(module).forward))

        def attend(*args: Any, **kwargs: Any) -> torch.Tensor:
            return (over_ranks if flag.is_set else kernel)(*args, **kwargs)

        return attend

    def _in_rank_order(self, mask: torch.Tensor) -> torch.Tensor:
        """Reorder a mask's keys as the all-to-all does, with each rank's share of every stream together."""
        streams = mask.split(self._tokens_by_stream.values(), -1)
        shares = [stream.tensor_split(self._cp_size, -1) for stream in streams]
        return torch.cat([share for of_rank in zip(*shares, strict=True) for share in of_rank], -1)

    def group_norm(self, norm: nn.GroupNorm, x: torch.Tensor) -> torch.Tensor:
        """Normalize `x`, [B, channels, this rank's video tokens], by the mean and variance of all ranks' tokens."""
        groups = x.float().unflatten(1, (norm.num_groups, -1))
        own = torch.stack(torch.var_mean(groups, dim=(2, 3), correction=0, keepdim=True))
        of_each_rank = self._all_to_all([own] * self._cp_size, [own.shape] * self._cp_size)

        # The variance of the whole is the mean of the ranks' variances plus the variance of their means.
        counts = self._video_tokens_by_rank.values()
        parts = [(count / sum(counts), *part) for count, part in zip(counts, of_each_rank, strict=True)]
        mean = sum(share * part_mean for share, _, part_mean in parts)
        variance = sum(share * (part_variance + (part_mean - mean) ** 2) for share, part_variance, part_mean in parts)

        normalized = ((groups - mean) * (variance + norm.eps) ** -0.5).flatten(1, 2)
        if norm.affine:
            normalized = normalized * norm.weight[:, None] + norm.bias[:, None]
        return normalized.to(x.dtype)

    def _run_block(
        self,
        forward: Callable[..., Any],
        signature: inspect.Signature,
        streams: tuple[str, ...],
        is_last: bool,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Call a block on this rank's tokens. `streams` names the arguments that it is given whole."""
        # The signature is the unbound method's, so None stands in for `self` and is then dropped.
        bound = signature.bind(None, *args, **kwargs)
        arguments = bound.arguments

        # Later blocks get their streams from the block before, already split. Every block gets the tables whole.
        if streams:
            self._count_tokens(arguments)
        axes = {**dict.fromkeys(streams, TOKEN_AXIS), **self.plan.tables}
        for name, axis in axes.items():
            if name in arguments:  # Another kind of block may call the same table by another name.
                arguments[name] = self._local_slice(arguments[name], axis)

        output = forward(*bound.args[1:], **bound.kwargs)
        if not is_last:
            return output
        if isinstance(output, tuple):
            return (self.gather_video(output[0]), *output[1:])
        return self.gather_video(output)

    def _count_tokens(self, arguments: dict[str, Any]) -> None:
        """Note how many tokens each rank gets, given the first block's arguments."""
        # Attention does not care in which order its tokens come, so text and video are each split on their own.
        self._tokens_by_stream = _Counts([arguments[name].shape[TOKEN_AXIS] for name in self.plan.streams])
        by_stream = [_split_sizes(tokens, self._cp_size) for tokens in self._tokens_by_stream.values()]
        self._video_tokens_by_rank = _Counts(by_stream[0])
        self._tokens_by_rank = _Counts([sum(counts) for counts in zip(*by_stream, strict=True)])
        if 0 in by_stream[0]:
            raise UserError(f"A clip has too few tokens for strategy.context_parallel={self._cp_size}. Lower it.")

    def _local_slice(self, value: Any, axis: int) -> Any:
        """Return this rank's tokens of a tensor, or of each tensor in a tuple."""
        if value is None:
            return None
        if isinstance(value, tuple):
            return tuple(self._local_slice(item, axis) for item in value)
        return value.tensor_split(self._cp_size, axis)[self._cp_rank].contiguous()

    def gather_video(self, tokens: torch.Tensor) -> torch.Tensor:
        """Gather the video's tokens, [B, tokens, width], on every rank of the group.

        Each rank then computes the same loss. The backward pass sums their equal gradients, which offsets the
        backend's later averaging over those ranks.
        """
        batch, _, width = tokens.shape
        shapes = [(batch, count, width) for count in self._video_tokens_by_rank.values()]
        return torch.cat(self._all_to_all([tokens] * self._cp_size, shapes), dim=TOKEN_AXIS)

    def _all_to_all(self, tensors: Sequence[torch.Tensor], shapes: Sequence[tuple[int, ...]]) -> list[torch.Tensor]:
        """Send `tensors[i]` to rank `i` of the group, and receive a tensor of `shapes[i]` from it."""
        send_sizes = [tensor.numel() for tensor in tensors]
        receive_sizes = [math.prod(shape) for shape in shapes]
        sent = torch.cat([tensor.flatten() for tensor in tensors])
        received = _AllToAll.apply(sent, send_sizes, receive_sizes, self._group)
        return [flat.view(shape) for flat, shape in zip(received.split(receive_sizes), shapes, strict=True)]


class _Counts:
    """Token counts, held as the shape of an empty tensor.

    torch.compile builds a graph for each value of a plain number that it finds here, but lets a tensor's shape vary.
    """

    def __init__(self, counts: Sequence[int]) -> None:
        self._tensor = torch.empty(*counts, 0)

    def values(self) -> list[int]:
        return list(self._tensor.shape[:-1])


class _Flag:
    """Tells a block's kernel whether the module that is calling it attends over the tokens of all ranks."""

    def __init__(self) -> None:
        self.is_set = False


@functools.cache
def _with_flag_set(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the `forward` of an attention class. Modules share the result, so that their blocks can share a graph."""

    def flagged_forward(module: Any, *args: Any, **kwargs: Any) -> Any:
        module.attends_over_ranks.is_set = True
        try:
            return forward(module, *args, **kwargs)
        finally:
            module.attends_over_ranks.is_set = False

    return flagged_forward


def _group_norm_over_ranks(norm: Any, x: torch.Tensor) -> torch.Tensor:
    return norm.context_parallel.group_norm(norm, x)


class _AllToAll(torch.autograd.Function):
    """A differentiable all-to-all on a flat tensor. Without a group it only allocates its output, for tracing."""

    @staticmethod
    def forward(
        ctx: Any,
        sent: torch.Tensor,
        send_sizes: list[int],
        receive_sizes: list[int],
        group: distributed.ProcessGroup | None,
    ) -> torch.Tensor:
        ctx.reverse = (receive_sizes, send_sizes, group)
        return _exchange(sent, send_sizes, receive_sizes, group)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return _exchange(gradient, *ctx.reverse), None, None, None


def _exchange(
    sent: torch.Tensor, send_sizes: list[int], receive_sizes: list[int], group: distributed.ProcessGroup | None
) -> torch.Tensor:
    received = sent.new_empty(sum(receive_sizes))
    if group is not None:
        distributed.all_to_all_single(received, sent.contiguous(), receive_sizes, send_sizes, group=group)
    return received


def _split_sizes(total: int, parts: int) -> list[int]:
    """Return the sizes into which `tensor_split` divides `total` elements. The first parts take the remainder."""
    size, remainder = divmod(total, parts)
    return [size + 1 if index < remainder else size for index in range(parts)]
