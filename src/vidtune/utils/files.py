"""File helpers: atomic writes and deletions, reading JSON, free disk space and the user's cache folder.

An atomic write first makes a temporary, which is a hidden sibling of the final path, and then renames it.
"""

import errno
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vidtune.errors import UserError

# The length of the random tag in a temporary's name.
_TAG_DIGITS = 12


@contextmanager
def atomic(path: Path, durable: bool = False) -> Iterator[Path]:
    """Yield a path at which to make a file or a folder, which becomes `path` if the block succeeds.

    A killed process therefore never leaves `path` half written. With `durable`, neither does a power cut, at the price
    of waiting for the disk.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = _temporary_path(path)
    try:
        yield temporary
        if durable:
            for written in (*temporary.rglob("*"), temporary):
                _fsync(written)
        temporary.replace(path)
        if durable:
            _fsync(path.parent)
    finally:
        _delete(temporary)


def write_text(path: Path, text: str, durable: bool = False) -> None:
    """Write a UTF-8 file through `atomic`. Characters that cannot be encoded are escaped."""
    with atomic(path, durable) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")


@contextmanager
def scratch(path: Path) -> Iterator[Path]:
    """Yield a hidden sibling of `path` that does not exist yet, and delete whatever is made there afterwards."""
    temporary = _temporary_path(path)
    try:
        yield temporary
    finally:
        _delete(temporary)


def remove(path: Path) -> None:
    """Delete a file or a folder. It is renamed first, so that a folder is never seen half deleted."""
    _delete(path.rename(_temporary_path(path)))


def remove_temporaries(path: Path) -> None:
    """Delete the temporaries of `path` that killed processes left behind. Its last component may be a glob."""
    any_tag = "[0-9a-f]" * _TAG_DIGITS
    for temporary in path.parent.glob(f".{any_tag}.{path.name}"):
        _delete(temporary)


def set_aside(path: Path, name: str) -> Path:
    """Rename `path` to `name` in the same folder, or to `name-2`, `name-3`... if that is taken. Return the new path."""
    target = path.with_name(name)
    number = 1
    while target.exists():
        number += 1
        target = path.with_name(f"{name}-{number}")
    return path.rename(target)


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object. A file that is missing, damaged or holds anything else raises a `UserError`."""
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise UserError(f"{path} should hold a JSON object.")
    return value


def free_space(folder: Path) -> int:
    """Return the free bytes on the disk that holds `folder`, which need not exist yet."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    return shutil.disk_usage(existing).free


def require_space(folder: Path, size: int, what: str, remedy: str) -> None:
    """Raise a `UserError` unless `size` bytes fit in `folder`. Its message starts with `what` and ends in `remedy`."""
    free = free_space(folder)
    if size > free:
        raise UserError(f"{what} needs {size / 2**30:.1f} GiB in {folder}, which has {free / 2**30:.1f} free. {remedy}")


def absolute_path(path: str) -> Path:
    """Expand `~` and make the path absolute, without resolving symbolic links."""
    return Path(path).expanduser().absolute()


def user_cache_dir() -> Path:
    """Return `$VIDTUNE_CACHE`, or else the folder `vidtune` in `$XDG_CACHE_HOME` or in `~/.cache`."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "vidtune")
    return absolute_path(os.environ.get("VIDTUNE_CACHE") or str(default))


def _temporary_path(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex[:_TAG_DIGITS]}.{path.name}")


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
