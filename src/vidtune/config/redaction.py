"""Removes passwords and signatures from data URLs, before a config is stored, printed or sent to a tracker."""

import dataclasses
import re
from typing import Any

from vidtune.config.schema import Config

# The groups are the scheme, and the host with the path. They leave out `user:password@` and the query.
_URL = re.compile(r"""(\w+://)(?:[^/\s'"]*@)?([^\s?'"]*)(?:\?[^\s'"]*)?""")


def without_secrets(text: str) -> str:
    """Return the text with the user name, the password and the query removed from every URL in it."""
    return _URL.sub(r"\1\2", text)


def storable(config: Config) -> Config:
    """Return the config without the secrets in its data URLs.

    A run folder does not need them, because each job is given its own copy of the whole config. The result shares all
    sections except `data` with `config`.
    """
    data = _redact_paths(dataclasses.asdict(config.data))
    if config.data.mix:
        data["mix"] = [_redact_paths(entry) for entry in config.data.mix]
    return dataclasses.replace(config, data=dataclasses.replace(config.data, **data))


def _redact_paths(dataset: dict[str, Any]) -> dict[str, Any]:
    redacted = dict(dataset)
    for key in ("path", "holdout_path"):
        if isinstance(dataset.get(key), str):
            redacted[key] = without_secrets(dataset[key])
    return redacted
