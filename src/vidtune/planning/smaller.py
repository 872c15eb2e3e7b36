"""Finds the largest size and length of clip at which a job fits, for a job that does not fit as it is."""

import copy
import json
import math
from typing import Any, NamedTuple

from vidtune.config.schema import Config
from vidtune.planning.measurements import largest_configured_bucket
from vidtune.planning.plan import MemoryPlan
from vidtune.planning.planner import Planner
from vidtune.planning.spare import Overrides
from vidtune.types import Bucket, Geometry

# The share of each limit that the smaller job is aimed at, so that it is not a tight fit.
_AIM = 0.94
_MAX_TRIES = 4
# A caption's tokens stay as they are when a clip shrinks. This many stand for them, and for whatever else does.
_FIXED_TOKENS = 4096


class SmallerJob(NamedTuple):
    """The overrides of the clips' size and length under which a job fits, and the largest bucket that they give."""

    overrides: Overrides
    bucket: Bucket


def largest_that_fits(planner: Planner, config: Config) -> SmallerJob | None:
    """Shrink the clips until the job fits with its other settings as they are. Return None if it never does.

    The height, the width and the length shrink by about the same factor. Activations are taken to grow in proportion
    to the tokens, and a guess is checked with a trace of its own unless it fits beyond doubt.
    """
    geometry = planner.adapter.geometry()
    if geometry.only:
        return None
    plan, bucket = planner.plan(config), planner.bucket
    for _ in range(_MAX_TRIES):
        share = share_that_fits(plan)
        if share <= 0 or (limit := _shrink(geometry, bucket, share)) == bucket:
            return None
        smaller, overrides = _within(config, geometry, limit)
        if not overrides:
            return None
        bucket = largest_configured_bucket(smaller, planner.adapter)
        if _upper_bound(planner, config, bucket).fits:
            return SmallerJob(overrides, bucket)
        resized = Planner.open(smaller, planner.machine)
        others = MemoryPlan(plan.machine, [item for item in plan.items if item.phase != "training"])
        if others.fits:
            # The other phases can only have shrunk, so they need no new traces.
            training = [item for item in resized.training(smaller) if item.phase == "training"]
            plan = MemoryPlan(plan.machine, [*others.items, *training])
        else:
            plan = resized.plan(smaller)
        if plan.fits:
            return SmallerJob(overrides, bucket)
    return None


def share_that_fits(plan: MemoryPlan) -> float:
    """Estimate the share of its tokens at which a job would fit. It is 0 or less if no size would."""
    shares = [1.0]
    for where, limit in (("gpu", plan.machine.gpu_bytes), ("host", plan.machine.host_bytes)):
        for phase, total in plan.phases(where).items():
            items = [item for item in plan.items if (item.phase, item.where) == (phase, where)]
            shrinking = sum(item.size for item in items if "activations" in item.name or "clips" in item.name)
            fixed = total - shrinking
            if total > limit:
                # Where the weights leave little room, there is none for the usual margin.
                aim = max(_AIM * limit, fixed + 0.75 * (limit - fixed)) if fixed < limit else limit
                shares.append((aim - fixed) / max(1, shrinking))
    return min(shares)


def _upper_bound(planner: Planner, config: Config, bucket: Bucket) -> MemoryPlan:
    """Return a plan for a smaller bucket that needs no trace, and errs on the high side.

    Only the activations of a training step shrink, and of those only the part that is sure to grow with the tokens.
    """
    adapter, plan = planner.adapter, planner.plan(config)
    old, new = (adapter.tokens(adapter.shapes(one)["mean"][1:]) + _FIXED_TOKENS for one in (planner.bucket, bucket))
    casts = planner.sizes(config).all.trainable  # The activations include the trainable weights' casts.
    items = []
    for item in plan.items:
        shrinks = item.phase == "training" and item.name.startswith("activations") and item.size > casts
        items.append(item._replace(size=casts + (item.size - casts) * new / old) if shrinks else item)
    return MemoryPlan(plan.machine, items)


def _tokens(geometry: Geometry, bucket: Bucket) -> int:
    """Return a number in proportion to the bucket's tokens."""
    return math.ceil(bucket.frames / geometry.frame_step) * bucket.height * bucket.width


def _shrink(geometry: Geometry, bucket: Bucket, share: float) -> Bucket:
    """Return the largest accepted size with about the bucket's proportions and at most `share` of its tokens."""
    budget = share * _tokens(geometry, bucket)
    frames = geometry.frames_within(round(bucket.frames * share ** (1 / 3)))
    height, width = _size_within(geometry, bucket._replace(frames=frames), budget)
    # Rounding the sides down may have left room for more frames.
    while (longer := frames + geometry.frame_step) <= bucket.frames:
        if _tokens(geometry, Bucket(longer, height, width)) > budget:
            break
        frames = longer
    return Bucket(frames, height, width)


def _size_within(geometry: Geometry, bucket: Bucket, budget: float) -> list[int]:
    """Return the bucket's height and width, scaled down to accepted ones if it has more tokens than `budget`."""
    scale = math.sqrt(budget / _tokens(geometry, bucket))
    if scale >= 1:
        return [bucket.height, bucket.width]
    unit = geometry.size_multiple
    area = scale**2 * bucket.height * bucket.width
    height = geometry.nearest_side(scale * bucket.height)
    return [height, max(1, min(bucket.width // unit, int(area / height / unit + 1e-9))) * unit]


def _within(config: Config, geometry: Geometry, limit: Bucket) -> tuple[Config, Overrides]:
    """Return a config in which no clip is longer than `limit` or has more tokens, and the overrides that give it."""
    config = copy.deepcopy(config)
    data, validation, budget = config.data, config.validation, _tokens(geometry, limit)
    overrides = []

    def lower(key: str, old: Any, new: Any) -> Any:
        if new != old:
            overrides.append(f"{key}={json.dumps(new, separators=(',', ':'))}")
        return new

    def size_at(frames: int, size: list[int]) -> list[int]:
        return _size_within(geometry, Bucket(geometry.frames_within(frames), *size), budget)

    def row_within(row: list[int], frames: int) -> list[int]:
        if len(row) == 2:
            return size_at(frames, row)
        own_frames = min(row[0], limit.frames)
        return [own_frames, *size_at(own_frames, row[1:])]

    entries = data.mix or [{}]
    sharing = [entry for entry in entries if "size" not in entry]
    rows_have_frames = data.buckets is not None and all(len(row) == 3 for row in data.buckets)
    if any("frames" not in entry and ("size" in entry or not rows_have_frames) for entry in entries):
        data.frames = lower("data.frames", data.frames, min(data.frames, limit.frames))
    for index, entry in enumerate(entries):
        if "frames" in entry:
            entry["frames"] = lower(f"data.mix.{index}.frames", entry["frames"], min(entry["frames"], limit.frames))
        if "size" in entry:
            size = size_at(entry.get("frames", data.frames), entry["size"])
            entry["size"] = lower(f"data.mix.{index}.size", entry["size"], size)
    if sharing:
        # The datasets without a size of their own share `data.size` or `data.buckets`, which must suit the longest.
        longest = max(entry.get("frames", data.frames) for entry in sharing)
        if data.buckets is None:
            data.size = lower("data.size", data.size, size_at(longest, data.size))
        else:
            data.buckets = lower("data.buckets", data.buckets, [row_within(row, longest) for row in data.buckets])

    if validation.frames:
        validation.frames = lower("validation.frames", validation.frames, min(validation.frames, limit.frames))
    if validation.size:
        size = size_at(validation.frames or limit.frames, validation.size)
        validation.size = lower("validation.size", validation.size, size)
    return config, tuple(overrides)
