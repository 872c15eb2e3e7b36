"""Compares the configs of two jobs of one run, and says which differences a resumed run can accept."""

import dataclasses
import json
from fnmatch import fnmatchcase
from operator import attrgetter
from typing import Any, NamedTuple

from vidtune.config.redaction import storable
from vidtune.config.schema import KEYS, Config

_SPLIT_CHANGES = "clips would cross between training and validation"
# The keys that cannot change once a run has begun, by the reason. Paths are not among them, because the job compares
# what they lead to.
_FIXED = {
    "that is another model": (
        "model.adapter",
        "model.weights",
        "model.architecture",
        "model.miniature",
        "model.options",
    ),
    "that trains other weights": ("select.*",),
    "the optimizer's saved state would not fit": ("optim.name", "optim.options"),
    "that is other data": ("data.source", "data.conventions", "data.range_unit"),
    "clips would be repeated or missed": ("train.seed", "train.batch_size", "data.shuffle_buffer"),
    _SPLIT_CHANGES: ("data.holdout", "data.holdout_group"),
}
# The keys that say how a run is carried out and monitored, and not what it learns.
_INCIDENTAL = (
    "strategy.*",
    "memory.*",
    "speed.attention",
    "speed.compile",
    "speed.profile_step",
    "hardware.*",
    "train.micro_batch",
    "logger.*",
    "validation.*",
    "checkpoint.*",
    "guards.*",
    "run.*",
    "data.cache",
    "data.cache_dir",
    "data.retries",
    "data.sheet",
    "data.inspect_limit",
)


class Change(NamedTuple):
    """A key whose value differs between two configs."""

    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.key}: {as_text(self.old)} → {as_text(self.new)}"

    @property
    def objection(self) -> str | None:
        """The reason why a run that has begun cannot accept this change, or None if it can."""
        # A validation set may move, but gaining or losing one changes which clips train.
        if self.key == "data.holdout_path" and None in (self.old, self.new):
            return _SPLIT_CHANGES
        if self.key == "data.mix" and _regularization_sets(self.old) != _regularization_sets(self.new):
            return "other entries would have prior:true, which decides their targets and what is held out"
        for reason, patterns in _FIXED.items():
            if _matches(self.key, patterns):
                return reason
        return None

    @property
    def incidental(self) -> bool:
        """Whether the change affects only how the run is carried out and monitored, and not what it learns."""
        return _matches(self.key, _INCIDENTAL)


def changes(old: Config, new: Config) -> list[Change]:
    """Return the keys that differ between two configs, in the schema's order.

    The secrets in URLs do not count. Nor does `run.dir`, because a run folder may be moved.
    """
    old, new = storable(old), storable(new)
    old = dataclasses.replace(old, run=dataclasses.replace(old.run, dir=new.run.dir))
    pairs = (Change(key, attrgetter(key)(old), attrgetter(key)(new)) for key in KEYS)
    return [change for change in pairs if change.old != change.new]


def as_text(value: Any) -> str:
    """Format a config value for display: a string as it is, and anything else as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _regularization_sets(mix: list[dict[str, Any]] | None) -> list[int]:
    return [index for index, entry in enumerate(mix or ()) if entry.get("prior")]


def _matches(key: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)
