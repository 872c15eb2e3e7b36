"""Decides how the ranks of `vidtune sample` divide the videos and the weights, where the user has not said."""

import dataclasses
import math
from typing import NamedTuple

import torch

from vidtune.config.ranges import MAX_CONTEXT_PARALLEL
from vidtune.config.schema import Config, StrategyConfig
from vidtune.denoiser.experts import trained_adapters
from vidtune.denoiser.precision import Precision
from vidtune.distributed.context import DistContext
from vidtune.errors import UserError
from vidtune.evaluation import frozen_experts
from vidtune.models.adapter import Adapter

# The weights may take this share of a GPU's free memory. The rest is left for the activations.
_MAX_WEIGHTS_SHARE = 0.7


class Parallelism(NamedTuple):
    """How the ranks sample.

    Attributes:
        strategy: The strategy, with its backend and its `context_parallel` settled.
        fits: Whether the denoiser's weights, or a rank's shard of them, fit where the strategy puts them.
        explanation: The lines that tell the user what was chosen, and why. A single process needs none.
        experts_fit: Whether all the experts that a run trained fit there at once.
    """

    strategy: StrategyConfig
    fits: bool
    explanation: list[str]
    experts_fit: bool


def room_for_weights(dist: DistContext) -> float:
    """Return the bytes that weights may take on the fullest GPU. This is a collective call. A CPU sets no limit."""
    if dist.device.type != "cuda":
        return math.inf
    return _MAX_WEIGHTS_SHARE * min(dist.all_gather(torch.cuda.mem_get_info(dist.device)[0]))


def choose_parallelism(
    config: Config,
    adapter: Adapter,
    dist: DistContext,
    precision: Precision,
    tokens: list[int],
    context_parallel: int | None,
    room: float,
) -> Parallelism:
    """Share each video and the weights among as many ranks as the model allows, unless the user has chosen otherwise.

    Args:
        config: Its strategy says where the weights go, unless that is `strategy=auto`.
        adapter: The model family.
        dist: The job's ranks.
        precision: The dtypes, which give the size of the weights.
        tokens: The number of tokens in each video.
        context_parallel: The number of ranks that are to share each video, or None to choose it.
        room: The bytes that weights may take on each device, from `room_for_weights`.
    """
    ranks = dist.world_size
    if context_parallel is None:
        context_parallel, reason = _largest_group(adapter, ranks, min(tokens))
    else:
        _require_usable_group(context_parallel, ranks, min(tokens))
        reason = f"strategy.context_parallel={context_parallel} asks for that."
    strategy = dataclasses.replace(config.strategy, context_parallel=context_parallel)

    bytes_per_weight = precision.bytes_per_frozen_weight
    size = adapter.parts.size(adapter.denoiser) * bytes_per_weight
    trained_size = sum(adapter.parts.size(own.denoiser) for own in trained_adapters(adapter)) * bytes_per_weight
    shards = strategy.shards or dist.local_world_size
    shard_size = (trained_size + frozen_experts.host_bytes(adapter, precision.frozen)) / shards
    why = "the strategy asks for that"
    if strategy.backend == "auto":
        shard, why = _should_shard(config, precision, shards, context_parallel, fits=size <= room)
        offload = shard and shard_size > room
        strategy = dataclasses.replace(strategy, backend="fsdp" if shard else "accelerate", offload=offload)

    if strategy.backend == "fsdp":
        where = " in host memory" if strategy.offload else ""
        weights = f"sharded over {shards} ranks, with {shard_size / 2**30:.1f} GiB{where} for each"
    else:
        weights = "a whole copy for each rank that samples"
    explanation = [
        f"Videos: {_describe_groups(ranks, context_parallel, len(tokens))}, because {reason}",
        f"Weights: {weights}, because {why}.",
    ]
    is_sharded = strategy.backend == "fsdp"
    fits, experts_fit = (is_sharded or needed <= room for needed in (size, trained_size))
    return Parallelism(strategy, fits, explanation if ranks > 1 else [], experts_fit)


def _largest_group(adapter: Adapter, ranks: int, tokens: int) -> tuple[int, str]:
    """Return the largest number of ranks that can share a video, and the end of a sentence that gives the reason."""
    plan = adapter.token_plan()
    if plan is None:
        return 1, f"{type(adapter).__name__} has no context parallelism."
    limit, cause = min(
        (plan.heads, f"the model has {plan.heads} attention heads"),
        (tokens, f"a video has only {tokens} tokens"),
        (MAX_CONTEXT_PARALLEL, f"at most {MAX_CONTEXT_PARALLEL} ranks can share a video"),
    )
    if ranks <= limit:
        return ranks, "the model allows it. strategy.context_parallel=1 gives each rank its own videos."
    size = max(size for size in range(1, limit + 1) if ranks % size == 0)
    return size, f"{cause}, and the groups must be of equal size."


def _require_usable_group(size: int, ranks: int, tokens: int) -> None:
    """Refuse a group size that the job rules out. `ContextParallel` refuses one that the model does."""
    if ranks % size:
        raise UserError(f"strategy.context_parallel={size} must divide --processes, which is {ranks}.")
    if tokens < size:
        raise UserError(f"strategy.context_parallel={size} is more than a video's {tokens} tokens. Lower it.")


def _should_shard(
    config: Config, precision: Precision, shards: int, context_parallel: int, fits: bool
) -> tuple[bool, str]:
    """Return whether to shard the weights over the `shards` ranks of a node, and the reason."""
    if shards == 1:
        return False, "each node has only one rank"
    if precision.quantized:
        return False, f"{precision.quantized} weights cannot be sharded"
    if config.memory.stream_frozen:
        return False, "block swap (memory.stream_frozen=true) keeps them on the host"
    if not fits:
        return True, "a whole copy does not fit one GPU"
    if context_parallel > 1:
        return True, "that leaves the most memory for the video"
    return False, "it fits, and the ranks then need not wait for each other"


def _describe_groups(ranks: int, size: int, videos: int) -> str:
    groups = ranks // size
    if groups == 1:
        return f"all {ranks} ranks share each one by context parallelism"
    text = f"dealt to {ranks} ranks" if size == 1 else f"dealt to {groups} context-parallel groups of {size} ranks"
    if videos < groups:
        text += f" (which leaves {groups - videos} without a video)"
    return text
