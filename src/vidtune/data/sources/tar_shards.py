"""From a folder, glob, brace pattern or URL to the addresses of tar shards."""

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
    layout: str
    addresses: list[str]


def shown(address: str) -> str:
    """Without a URL's password or signature, which do not belong in logs."""
    if not is_url(address):
        return address
    url = urlsplit(address)
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"


def shards_in(folder: Path, depth: int = 3) -> list[str]:
    """The shards at the shallowest level that has any."""
    for level in range(depth):
        files = (path for path in folder.glob("*/" * level + "*") if path.name.lower().endswith(_SUFFIXES))
        if found := sorted(str(path) for path in files if not path.name.startswith(".")):
            return found
    return []


def find_shards(pattern: str) -> TarShards:
    try:
        literal = not is_url(pattern) and Path(pattern).exists()
        expanded = [pattern] if literal else list(itertools.islice(braceexpand.braceexpand(pattern), MAX_SHARDS + 1))
    except ValueError as error:
        raise UserError(f"data.path={shown(pattern)} has an unmatched brace. Write {{00000..00099}}.tar.") from error
    if len(expanded) > MAX_SHARDS:
        raise UserError(f"data.path={shown(pattern)} names more than the limit of {MAX_SHARDS} shards. Narrow it.")
    return TarShards(
        shown(pattern), [address for one in expanded for address in ([one] if is_url(one) else _local(one))]
    )


def _local(pattern: str) -> list[str]:
    path = Path(pattern)
    if path.is_file():
        return [pattern]
    matches = sorted(name for name in glob.glob(pattern, recursive=True) if name.lower().endswith(_SUFFIXES))  # noqa: PTH207
    if found := shards_in(path) if path.is_dir() else matches:
        return found
    raise UserError(
        f"data.path: there are no .tar shards at {pattern}.\n"
        "Give their folder, a glob, a URL or a pattern such as \"data.path='shards/{00000..00099}.tar'\"."
    )
