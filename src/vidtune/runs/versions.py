"""The version of each stored format, and the migrations that bring an older file up to date.

To change a format, append a function to its list in `MIGRATIONS`. That raises the version that is written.
A file is migrated in memory each time it is read, and reading never changes it on disk.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from vidtune.errors import UserError

Migration = Callable[[dict[str, Any]], dict[str, Any]]

# The first function of a list turns version 1 into version 2, the second turns version 2 into version 3, and so on.
MIGRATIONS: dict[str, list[Migration]] = {
    # The version of a run folder is stored in its result.json, and that is the file that these migrations receive.
    "run": [],
    # Version 2 may hold any optimizer's state, added layers and the state of the user's code, which version 1 lacks.
    "checkpoint": [dict],
    "data position": [],
    "held-out losses": [],
    "samples": [],
    "scores": [],
    "sweep job": [],
    "prepared dataset": [],
    "prepared clips": [],
    # Version 2 may give a clip a span, a split and a group. A vidtune that ignored them would train on held-out clips.
    # Version 3 may give it named inputs. A vidtune that ignored them would train without its loss mask.
    "encoded shard": [dict, dict],
}


def current_version(kind: str) -> int:
    """Return the version in which this vidtune writes a format, where `kind` is a key of `MIGRATIONS`."""
    return len(MIGRATIONS[kind]) + 1


def read_versioned(kind: str, stored: Mapping[str, Any], source: object, key: str = "format_version") -> dict[str, Any]:
    """Return the contents of a stored file in the current version of its format.

    Args:
        kind: The format, which is a key of `MIGRATIONS`.
        stored: The contents as they were read. They are not modified.
        source: What to call the file in an error message.
        key: The entry of `stored` that holds its version.

    Returns:
        A new dictionary, in which `key` holds the current version.

    Raises:
        UserError: If a newer vidtune wrote the file, or if it has no valid version.
    """
    version = stored.get(key)
    current = current_version(kind)
    # `isinstance` would accept True.
    if type(version) is not int or version < 1:
        raise UserError(f"{source} has no valid format version ({key} is {version!r}). Restore it from a copy.")
    if version > current:
        raise UserError(
            f"{source} has format version {version}, but this vidtune reads up to {current}. Upgrade vidtune."
        )
    contents = dict(stored)
    for migrate in MIGRATIONS[kind][version - 1 :]:
        # A migration may edit its argument in place, at any depth.
        contents = migrate(copy.deepcopy(contents))
    return contents | {key: current}
