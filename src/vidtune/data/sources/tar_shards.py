"""The WebDataset layout: finds the tar shards that a folder, a glob, a brace pattern or a URL names.

Nothing is opened here. `vidtune.data.streams` reads the tar shards as training goes.
"""

import glob
import math
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import braceexpand

from vidtune.config.validate_data import is_url
from vidtune.errors import UserError

MAX_SHARDS = 1_000_000
_SUFFIXES = (".tar", ".tar.gz", ".tgz")
# An escaped character, a range such as {00..99} or {a..z..2}, or a brace or a comma by itself.
_BRACE_TOKEN = re.compile(
    r"\\.|\{(?P<first>-?\d+|[A-Za-z])\.\.(?P<last>-?\d+|[A-Za-z])(?:\.\.-?(?P<step>\d+))?\}|[{,}]"
)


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
    is_a_name = not is_url(pattern) and Path(pattern).exists()  # Any braces are then part of its name.
    expanded = [pattern] if is_a_name else _expand_braces(pattern)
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


def _expand_braces(pattern: str) -> list[str]:
    try:
        # The names are counted first, because braceexpand builds every range in full before it yields one.
        if _count_expansions(pattern) > MAX_SHARDS:
            raise UserError(
                f"data.path={redact_url(pattern)} names more than the limit of {MAX_SHARDS} tar shards. Narrow it."
            )
        return list(braceexpand.braceexpand(pattern))
    except ValueError as error:
        raise UserError(
            f"data.path={redact_url(pattern)} has an unmatched brace. Write {{00000..00099}}.tar."
        ) from error


def _count_expansions(pattern: str) -> int:
    """Return the number of names that a brace pattern stands for, without making them."""
    # Each open brace has a list of its comma-separated alternatives, and each of those the counts that multiply in it.
    open_braces: list[list[list[int]]] = [[[]]]
    for token in _BRACE_TOKEN.finditer(pattern):
        alternatives = open_braces[-1]
        if token["first"]:
            first, last = (ord(end) if end.isalpha() else int(end) for end in token.group("first", "last"))
            alternatives[-1].append(abs(last - first) // (int(token["step"] or 1) or 1) + 1)
        elif token[0] == "{":
            open_braces.append([[]])
        elif token[0] == "," and len(open_braces) > 1:
            alternatives.append([])
        elif token[0] == "}" and len(open_braces) > 1:
            open_braces.pop()
            open_braces[-1][-1].append(sum(map(math.prod, alternatives)))
    return math.prod(open_braces[0][0])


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
