"""A folder of files that vidtune writes again on each command, and that their reader may have edited in between.

A hidden record holds the hash of each file as it was written. Only a file that still has that hash is replaced or
deleted.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from vidtune.utils import console
from vidtune.utils.outputs import Output

RECORD = ".vidtune-files.json"


def write_generated(folder: Path, files: Mapping[str, bytes], setting: str) -> None:
    """Write `files` by name, and delete those of an earlier call that are not among them.

    Any other file is kept, with a warning if it is in the way. `setting` is what chooses the folder, for errors.
    """
    Output(folder / RECORD, setting).require_writable()
    recorded = recorded_files(folder)
    hashes = {}
    for name, contents in files.items():
        path = folder / name
        if path.is_symlink() or (path.exists() and _hash_of(path) not in (recorded.get(name), _hash(contents))):
            console.warn(f"{path} is not as vidtune wrote it, and is kept. Delete it to get a new one.")
        else:
            _write(path, contents, setting)
        hashes[name] = _hash(contents)
    for path in folder.iterdir():
        if path.name in recorded and path.name not in files and _hash_of(path) == recorded[path.name]:
            path.unlink()
    _write(folder / RECORD, json.dumps(hashes, indent=1).encode(), setting)


def recorded_files(folder: Path) -> dict[str, str]:
    """Return the hash of each file that the last call wrote in `folder`, by name. A damaged record counts as empty."""
    try:
        return {name: str(digest) for name, digest in json.loads((folder / RECORD).read_bytes()).items()}
    except (OSError, ValueError, AttributeError):
        return {}


def _write(path: Path, contents: bytes, setting: str) -> None:
    with Output(path, setting).writing_file() as draft:
        draft.write_bytes(contents)


def _hash(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()


def _hash_of(path: Path) -> str:
    """Return the hash of a regular file, and for anything else a string that matches none."""
    return _hash(path.read_bytes()) if path.is_file() and not path.is_symlink() else "not a file"
