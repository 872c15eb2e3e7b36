"""Writes that appear whole or not at all, and reads that explain a damaged file."""

import errno
import itertools
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vidtune.errors import UserError


@contextmanager
def atomic(path: Path, durable: bool = False) -> Iterator[Path]:
    """Yields a hidden sibling to make a file or folder at. It becomes `path` if the block succeeds.

    That is proof against a killed process. `durable` makes it proof against a power cut too, and waits for the disk.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _hidden(path)
    try:
        yield draft
        for written in (*draft.rglob("*"), draft) if durable else ():
            _sync(written)
        draft.replace(path)
        if durable:
            _sync(path.parent)
    finally:
        _delete(draft)


@contextmanager
def scratch(path: Path) -> Iterator[Path]:
    """Yields a hidden sibling of `path`, not yet made, which is deleted afterwards."""
    try:
        yield (draft := _hidden(path))
    finally:
        _delete(draft)


def remove(path: Path) -> None:
    """A folder is never seen half deleted."""
    _delete(path.rename(_hidden(path)))


def remove_drafts(path: Path) -> None:
    """Deletes what killed processes left of `path`, whose name may be a glob."""
    for draft in path.parent.glob(f".{'[0-9a-f]' * 12}.{path.name}"):
        _delete(draft)


def set_aside(path: Path, name: str) -> Path:
    """Renames `path`, with a number after `name` if that is taken."""
    targets = (path.with_name(name + f"-{number}" * (number > 1)) for number in itertools.count(1))
    return path.rename(next(target for target in targets if not target.exists()))


def _hidden(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex[:12]}.{path.name}")


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str, durable: bool = False) -> None:
    with atomic(path, durable) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")


def read_json(path: Path) -> dict[str, Any]:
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
    return shutil.disk_usage(next(parent for parent in (folder, *folder.parents) if parent.exists())).free


def require_space(folder: Path, size: int, what: str, remedy: str) -> None:
    if size > (free := free_space(folder)):
        raise UserError(f"{what} needs {size / 2**30:.1f} GiB in {folder}, which has {free / 2**30:.1f} free. {remedy}")


def absolute_path(path: str) -> Path:
    return Path(path).expanduser().absolute()


def user_cache_dir() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "vidtune")
    return absolute_path(os.environ.get("VIDTUNE_CACHE") or str(default))
