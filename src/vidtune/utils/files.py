"""File helpers: atomic writes and deletions, copies, reading JSON, free disk space and the user's cache folder.

An atomic write first makes a temporary, which is a hidden sibling of the final path, and then renames it. A draft is a
temporary that its process keeps locked, for a place outside the run folder, where no other lock says who is writing.
"""

import errno
import fcntl
import glob
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from vidtune.errors import UserError

# The length of the random tag in a temporary's name.
_TAG_DIGITS = 12
# The file in a draft's folder that marks it as vidtune's, and that its process keeps locked.
_DRAFT_LOCK = ".vidtune-draft"
# The draft itself is hidden too, so that no search for shards or clips finds it.
_DRAFT_CONTENT = ".content"
# Linux's request for a reflink. Python names it `fcntl.FICLONE` only from 3.12 on.
_FICLONE = 0x40049409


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
                fsync(written)
        temporary.replace(path)
        if durable:
            fsync(path.parent)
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


@contextmanager
def draft(path: Path) -> Iterator[Path]:
    """Yield a hidden path at which to prepare a file or a folder for `path`, and then delete whatever is left there.

    The draft is on the same disk as `path`, so the caller can rename it. If this process is killed, the next draft of
    the same path deletes this one.
    """
    remove_abandoned_drafts(path)
    folder = _temporary_path(path)
    folder.mkdir(parents=True)
    try:
        with (folder / _DRAFT_LOCK).open("wb", buffering=0) as lock:
            with suppress(OSError):  # Some cluster file systems have no locks. The draft is then never marked.
                fcntl.flock(lock, fcntl.LOCK_EX)
                # The mark comes after the lock, so a draft that is marked and not locked has lost its process.
                lock.write(b"vidtune deletes this folder once no process has this file locked.\n")
            yield folder / _DRAFT_CONTENT
    finally:
        _delete_draft(folder)


def is_draft(path: Path) -> bool:
    """Return whether `path` is the hidden folder of a draft, whether or not its process is alive."""
    return bool(re.match(rf"\.[0-9a-f]{{{_TAG_DIGITS}}}\.", path.name)) and (path / _DRAFT_LOCK).is_file()


def live_drafts(path: Path) -> list[Path]:
    """Return the hidden folders in which running processes are preparing `path`."""
    return [folder for folder in _temporaries(path.parent, glob.escape(path.name)) if _draft_state(folder) == "live"]


def remove_abandoned_drafts(path: Path) -> None:
    """Delete the drafts of `path` whose processes were killed. Anything that cannot be shown to be one is kept."""
    for folder in _temporaries(path.parent, glob.escape(path.name)):
        if _draft_state(folder) == "abandoned":
            _delete_draft(folder)


def remove_temporaries(path: Path) -> None:
    """Delete the temporaries of `path` that killed processes left behind. Its last component may be a glob.

    The caller must hold a lock that keeps every other user of `atomic` away from `path`. Live drafts are kept.
    """
    for temporary in _temporaries(path.parent, path.name):
        if _draft_state(temporary) != "live":
            _delete(temporary)


def set_aside(path: Path, name: str) -> Path:
    """Rename `path` to `name` in the same folder, or to `name-2`, `name-3`... if that is taken. Return the new path."""
    target = path.with_name(name)
    number = 1
    while os.path.lexists(target):
        number += 1
        target = path.with_name(f"{name}-{number}")
    return path.rename(target)


def copy_file(source: Path, target: Path) -> None:
    """Copy a file's content, so that a later write to either leaves the other as it is.

    Within a file system such as XFS or Btrfs, the copy is a reflink, which takes no space until one is written.
    """
    try:
        with source.open("rb") as original, target.open("wb") as copy:
            fcntl.ioctl(copy, _FICLONE, original.fileno())
    except OSError:
        shutil.copyfile(source, target)


def fsync(path: Path) -> None:
    """Wait until a file's content, or a folder's list of entries, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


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
        raise UserError(f"{what} needs {format_size(size)} in {folder}, which has {format_size(free)} free. {remedy}")


def format_size(size: float) -> str:
    """Return a number of bytes in the largest unit, up to GiB, of which there is at least one."""
    for unit, factor in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= factor:
            return f"{size / factor:.1f} {unit}"
    return f"{size:.0f} bytes"


def absolute_path(path: str) -> Path:
    """Expand `~` and make the path absolute, without resolving symbolic links."""
    return Path(path).expanduser().absolute()


def user_cache_dir() -> Path:
    """Return `$VIDTUNE_CACHE`, or else the folder `vidtune` in `$XDG_CACHE_HOME` or in `~/.cache`."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "vidtune")
    return absolute_path(os.environ.get("VIDTUNE_CACHE") or str(default))


def _temporary_path(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex[:_TAG_DIGITS]}.{path.name}")


def _temporaries(folder: Path, pattern: str) -> list[Path]:
    return list(folder.glob(f".{'[0-9a-f]' * _TAG_DIGITS}.{pattern}"))


def _draft_state(folder: Path) -> Literal["live", "abandoned", "unknown"]:
    """Ask a draft's lock about its process. The answer is "unknown" for anything else, and where there are no locks."""
    try:
        with (folder / _DRAFT_LOCK).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return "abandoned" if lock.read(1) else "unknown"
    except BlockingIOError:
        return "live"
    except OSError:
        return "unknown"


def _delete_draft(folder: Path) -> None:
    # Another job may be deleting it too, and another user's draft may be out of reach.
    with suppress(OSError):
        _delete(folder / _DRAFT_CONTENT)  # The mark goes last, so that a draft is still known after a kill in between.
        _delete(folder)


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
