"""Checks that the sections of the config share."""

import math
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any, NamedTuple

from vidtune.errors import UserError


class Range(NamedTuple):
    wanted: str
    holds: Callable[[Any], bool]


ABOVE_ZERO = Range("above 0", lambda value: 0 < value < math.inf)
NOT_NEGATIVE = Range("0 or more", lambda value: 0 <= value < math.inf)
SHARE = Range("at least 0 and below 1", lambda value: 0 <= value < 1)


def check_ranges(section: object, ranges: Mapping[str, Range], prefix: str = "") -> None:
    """A key that is null passes."""
    for key, (wanted, holds) in ranges.items():
        if (value := attrgetter(key)(section)) is not None and not holds(value):
            raise UserError(f"{prefix}{key}={value} must be {wanted}.")
