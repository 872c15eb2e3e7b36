"""Keeps local paths out of an export, which is made to be shared. A path gives away a user's name and folders."""

import json
import re
from pathlib import Path
from typing import Any

_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
# A model in the hub's cache, whose folder is named after a commit.
_HUB_SNAPSHOT = re.compile(r"/models--([^/]+?)--([^/]+)/snapshots/[^/]+/?$")


def is_local(origin: str) -> bool:
    """Return whether a model's `origin` is a path. Composing a config has made every local one absolute."""
    return Path(origin).is_absolute()


def public_name_of(origin: str) -> str:
    """Return what an export calls a model or a file: its hub id, or else the last part of its path."""
    if not is_local(origin):
        return origin
    snapshot = _HUB_SNAPSHOT.search(origin)
    name = "/".join(snapshot.groups()) if snapshot else Path(origin).name
    return name.encode(errors="backslashreplace").decode()  # A file's name need not be valid UTF-8.


def remove_from_configs(folder: Path) -> None:
    """Remove the paths that `save_pretrained` leaves in a pipeline's configs, which no loader reads."""
    for path in (*folder.glob("model_index.json"), *folder.glob("*/*config.json")):
        stored = json.loads(path.read_bytes())
        if (cleaned := _without_paths(stored)) != stored:
            path.write_text(json.dumps(cleaned, indent=2) + "\n")


def _without_paths(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {key: _without_paths(value) for key, value in config.items() if not _holds_path(key, value)}


def _holds_path(key: str, value: object) -> bool:
    # Tokenizers record the files that they were read from, under keys such as `special_tokens_map_file`.
    names_a_place = key.endswith(("name_or_path", "_file", "cache_dir"))
    return names_a_place and isinstance(value, str) and bool(value) and not _HUB_ID.fullmatch(value)
