"""The WebDataset layout: finds the tar shards that a folder, a glob, a brace pattern or a URL names.

Nothing is opened here. `vidtune.data.streams` reads the tar shards as training goes.
"""

import glob
import itertools
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import braceexpand

from vidtune.config.validate_data import is_url
from vidtune.errors import UserError

MAX_SHARDS = 1_000_000
_SUFFIXES = (".tar", ".tar.gz", ".tgz")


@dataclass(frozen=True)
class TarShards:
    """The tar shards of a dataset.

    Attributes:
        layout: A few words for messages, on where the dataset is.
        addresses: The path or URL of each tar shard. A URL may hold a secret, so print it through `redact_url`.
    """

    layout: str
    addresses: list[str]


def find_shards(pattern: str) -> TarShards:
    """Return the tar shards that `data.path` names. Local ones must exist, and URLs are not checked."""
    try:
        if not is_url(pattern) and Path(pattern).exists():  # Any braces are then part of its name.
            expanded = [pattern]
        else:
            expanded = list(itertools.islice(braceexpand.braceexpand(pattern), MAX_SHARDS + 1))
    except ValueError as error:
        raise UserError(
            f"data.path={redact_url(pattern)} has an unmatched brace. Write {{00000..00099}}.tar."
        ) from error
    if len(expanded) > MAX_SHARDS:
        raise UserError(
            f"data.path={redact_url(pattern)} names more than the limit of {MAX_SHARDS} tar shards. Narrow it."
        )
    addresses = []
    for address in expanded:
        if is_url(address):
            addresses.append(address)
        else:
            addresses.extend(_local_shards(address))
    return TarShards(redact_url(pattern), addresses)


def shards_in(folder: Path, depth: int = 3) -> list[str]:
    """Return the sorted paths of the tar shards at the shallowest of a folder's first `depth` levels that has any."""
    for level in range(depth):
        files = (path for path in folder.glob("*/" * level + "*") if path.name.lower().endswith(_SUFFIXES))
        if found := sorted(str(path) for path in files if not path.name.startswith(".")):
            return found
    return []


def redact_url(address: str) -> str:
    """Return an address without a URL's user, password or query, since passwords and signatures must not be logged."""
    if not is_url(address):
        return address
    url = urlsplit(address)
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"


def _local_shards(pattern: str) -> list[str]:
    """Return the tar shards that a file, a folder or a glob names."""
    path = Path(pattern)
    if path.is_file():
        return [pattern]
    if path.is_dir():
        found = shards_in(path)
    else:
        matches = glob.glob(pattern, recursive=True)  # noqa: PTH207 (pathlib takes no absolute pattern)
        found = sorted(name for name in matches if name.lower().endswith(_SUFFIXES))
    if not found:
        raise UserError(
            f"data.path: there are no .tar shards at {pattern}.\n"
            "Give their folder, a glob, a URL or a pattern such as \"data.path='shards/{00000..00099}.tar'\"."
        )
    return found
