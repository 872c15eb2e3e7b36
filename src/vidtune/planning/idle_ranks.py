"""Warns of a batch size that does not divide among the ranks, so that some of them train on padding."""

import math

from vidtune.config.schema import Config
from vidtune.config.validate import with_overrides
from vidtune.errors import UserError
from vidtune.models.adapter import Adapter
from vidtune.utils import console


def warn_of_idle_ranks(config: Config, adapter: Adapter, world_size: int) -> None:
    """Say how much of the devices' time goes to padding, if any, and name the settings under which none would."""
    batch_size = config.train.batch_size
    dp_size = world_size // config.strategy.context_parallel
    if batch_size % dp_size == 0:
        return
    # Every rank runs as many clips as the busiest one.
    padded_size = math.ceil(batch_size / dp_size) * dp_size
    remedy = f"train.batch_size={padded_size}, which takes no longer for a step"
    if cp_size := _context_parallel_that_divides(config, adapter, world_size):
        remedy += f", or strategy.context_parallel={cp_size}, which keeps the batch size"
    console.warn(
        f"train.batch_size={batch_size} does not divide among {dp_size} data-parallel ranks, "
        f"so the devices are idle for {1 - batch_size / padded_size:.0%} of their time. Use {remedy}."
    )


def _context_parallel_that_divides(config: Config, adapter: Adapter, world_size: int) -> int | None:
    """Return the smallest `strategy.context_parallel` that this job allows and that leaves no rank idle, if any."""
    token_plan = adapter.token_plan()
    if token_plan is None:
        return None
    for cp_size in range(2, min(world_size, token_plan.heads) + 1):
        if world_size % cp_size == 0 and config.train.batch_size % (world_size // cp_size) == 0:
            try:
                with_overrides(config, [f"strategy.context_parallel={cp_size}"])
            except UserError:
                return None
            return cp_size
    return None
