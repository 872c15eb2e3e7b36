"""What may change between the jobs of one run."""

import dataclasses
import json
import re
from fnmatch import fnmatchcase
from operator import attrgetter
from typing import Any, NamedTuple

from vidtune.config.schema import Config
from vidtune.config.values import known_keys

_URL = re.compile(r"""(\w+://)(?:[^/\s'"]*@)?([^\s?'"]*)(?:\?[^\s'"]*)?""")


def without_secrets(text: str) -> str:
    return _URL.sub(r"\1\2", text)


def storable(config: Config) -> Config:
    """Jobs get their own copy of the whole config, so a run folder has no need of the rest."""

    def cleaned(dataset: dict[str, Any]) -> dict[str, Any]:
        keys = (key for key in ("path", "holdout_path") if isinstance(dataset.get(key), str))
        return dataset | {key: without_secrets(dataset[key]) for key in keys}

    data = cleaned(dataclasses.asdict(config.data))
    data["mix"] = config.data.mix and [*map(cleaned, config.data.mix)]
    return dataclasses.replace(config, data=dataclasses.replace(config.data, **data))


# Why a run cannot go on when one of these has changed. Paths are not here: the job compares what they lead to.
_FIXED = {
    "that is another model": (
        "model.adapter",
        "model.weights",
        "model.architecture",
        "model.miniature",
        "model.options",
    ),
    "that trains other weights": ("select.*",),
    "that is other data": ("data.source",),
    "clips would be repeated or missed": ("train.seed", "train.batch_size", "data.shuffle_buffer"),
    "clips would cross between training and validation": ("data.holdout*",),
}
# These say how a run is carried out and watched. They leave its result as it is.
_INCIDENTAL = (
    *("strategy.*", "memory.*", "speed.*", "hardware.*", "train.micro_batch"),
    *("logger.*", "validation.*", "checkpoint.*", "guards.*", "run.*"),
    *("data.cache", "data.cache_dir", "data.retries", "data.sheet", "data.inspect_limit"),
)


class Change(NamedTuple):
    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.key}: {as_text(self.old)} → {as_text(self.new)}"

    @property
    def objection(self) -> str | None:
        """Why it cannot be applied to a run that has begun."""
        return next((reason for reason, keys in _FIXED.items() if _among(self.key, keys)), None)

    @property
    def incidental(self) -> bool:
        return _among(self.key, _INCIDENTAL)


def changes(old: Config, new: Config) -> list[Change]:
    old, new = storable(old), storable(new)
    # A run folder may be moved.
    old = dataclasses.replace(old, run=dataclasses.replace(old.run, dir=new.run.dir))
    pairs = (Change(key, attrgetter(key)(old), attrgetter(key)(new)) for key, _ in known_keys())
    return [change for change in pairs if change.old != change.new]


def _among(key: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
