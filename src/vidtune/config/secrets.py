"""Keeps the passwords and signatures of URLs out of what is stored or shown."""

import dataclasses
import re
from typing import Any

from vidtune.config.schema import Config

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
