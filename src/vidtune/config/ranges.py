"""The ranges and the limits that the schema gives to its keys, beyond their types.

A range says which values mean something. A limit lies far above any real use, and is there so that a slip of a few
zeros is refused at once, instead of hanging the job or filling memory.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

# The names of checkpoints have eight digits.
MAX_STEPS = 99_999_999
# Wan's table of rotary positions ends a little above this.
MAX_FRAMES = 4000
MAX_SIDE = 16_384
MAX_FPS = 1000
MAX_SOURCE_FPS = 1_000_000
MAX_SAMPLES = 10_000
MAX_CONTEXT_PARALLEL = 8
# For keys on which a vast value costs nothing, and may have been chosen to mean "never" or "all".
VAST = 10**15
# For a key on which any value that fp32 can hold is a fair experiment.
FP32_RANGE = 10**38


class Range(NamedTuple):
    """The values that a key accepts. `description` completes the sentence "It must be ..."."""

    description: str
    contains: Callable[[Any], bool]


def between(lowest: int, highest: int) -> Range:
    """Return the range from `lowest` to `highest`, both included."""
    return Range(f"from {lowest} to {highest}", lambda value: lowest <= value <= highest)


def within_limit(value: Any, limit: int) -> bool:
    """Return whether a number, or every number in a list or a table, is no further from 0 than `limit`."""
    if isinstance(value, list | dict):
        return all(within_limit(item, limit) for item in (value.values() if isinstance(value, dict) else value))
    return not isinstance(value, int | float) or abs(value) <= limit


def describe_limit(limit: int) -> str:
    """Format a limit for messages and the manual."""
    return {VAST: "10**15", FP32_RANGE: "10**38", 2**64: "2**64"}.get(limit, f"{limit:,}")


def bucket_rows(table: Any) -> list[Any]:
    """Return the rows of `data.buckets`, which is a list of rows or another trainer's table of them by aspect ratio."""
    if isinstance(table, dict):
        return list(table.values())
    if isinstance(table, list):
        return table
    return []


def _is_shape(value: Any, lengths: tuple[int, ...]) -> bool:
    if not isinstance(value, list) or len(value) not in lengths:
        return False
    return all(type(side) in (int, float) and side >= 1 for side in value)


def _is_bucket_table(table: Any) -> bool:
    rows = bucket_rows(table)
    return bool(rows) and all(_is_shape(row, lengths=(2, 3)) for row in rows)


def _is_betas(pair: list[Any]) -> bool:
    return len(pair) == 2 and all(isinstance(beta, float) and SHARE.contains(beta) for beta in pair)


def _is_level_range(pair: list[Any]) -> bool:
    return len(pair) == 2 and all(isinstance(level, float) for level in pair) and 0 <= pair[0] < pair[1] <= 1


ABOVE_ZERO = Range("above 0", lambda value: 0 < value < math.inf)
NOT_NEGATIVE = Range("0 or more", lambda value: 0 <= value < math.inf)
FINITE = Range("finite", math.isfinite)
SHARE = Range("at least 0 and below 1", lambda value: 0 <= value < 1)
SIZE = Range("[height,width], both above 0", lambda value: _is_shape(value, lengths=(2,)))
BUCKETS = Range("a list or table of [height,width] or [frames,height,width]", _is_bucket_table)
BETAS = Range("two numbers, each at least 0 and below 1", _is_betas)
LEVELS = Range("[lowest,highest], two rising numbers from 0 to 1", _is_level_range)
IMAGE_FILE = Range("a .png or .jpg file", lambda value: Path(value).suffix.lower() in (".png", ".jpg", ".jpeg"))
