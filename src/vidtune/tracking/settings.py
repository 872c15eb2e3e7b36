"""The config as a tracker may see it."""

import dataclasses
from typing import Any

from vidtune.config.schema import Config
from vidtune.data.sources.shards import shown


def shareable(config: Config) -> dict[str, Any]:
    """Without the passwords and signatures of any URLs that data is read from."""
    values = dataclasses.asdict(config)
    for dataset in (values["data"], *(values["data"]["mix"] or ())):
        dataset |= {key: shown(dataset[key]) for key in ("path", "holdout_path") if dataset.get(key)}
    return values
