"""Folder names that follow from overrides alone, so that running a sweep again finds its earlier jobs."""

import hashlib
import json
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from vidtune.config.compose import parse_override
from vidtune.config.secrets import without_secrets

_READABLE = 80


def sweep_folder(overrides: Sequence[str], swept: Collection[str]) -> Path:
    """The swept values do not count, so a sweep that is widened or narrowed keeps its folder."""
    fixed = [text for text in overrides if key_of(text) not in swept and not key_of(text).startswith("hydra")]
    return Path("multirun", _name(swept, [*_canonical(fixed), *sorted(swept)]))


def job_folder(sweep: Path, overrides: Sequence[str], swept: Collection[str]) -> Path:
    name = _name([text for text in overrides if key_of(text) in swept], _canonical(overrides))
    # The same job may have been part of a sweep over other keys.
    return next(sweep.glob(f"*{name[-8:]}"), sweep / name)


def key_of(text: str) -> str:
    return parse_override(text).key_or_group


def _canonical(overrides: Iterable[str]) -> list[str]:
    """Neither their order nor the spelling of a number matters."""
    parsed = {override.key_or_group: override for override in map(parse_override, overrides)}
    return [f"{'~' * one.is_delete()}{key}={one.get_value_element_as_str()}" for key, one in sorted(parsed.items())]


def _name(words: Iterable[str], identity: list[str]) -> str:
    # A URL that has been signed anew is still the same data.
    words, identity = map(without_secrets, words), list(map(without_secrets, identity))
    # No = or comma: a name has to pass as a value in an override, such as model.path=FOLDER/export.
    readable = "_".join(re.sub(r"[^A-Za-z0-9._]+", "-", word).strip("-.") for word in words)[:_READABLE]
    return f"{readable}_{hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:8]}".lstrip("_")
