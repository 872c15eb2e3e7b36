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
_FORMAT_VERSION = 1


def write_generated(folder: Path, files: Mapping[str, bytes], setting: str) -> None:
    """Write `files` by name, and delete those of an earlier call that are not among them.

    Any other file is kept, with a warning if it is in the way. `setting` is what chooses the folder, for errors.
    """
    Output(folder / RECORD, setting).require_writable()
    recorded = _recorded_files(folder)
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
    record = {"format_version": _FORMAT_VERSION, "files": hashes}
    _write(folder / RECORD, json.dumps(record, indent=1).encode(), setting)


def _recorded_files(folder: Path) -> dict[str, str]:
    """Return the hash of each file that the last call wrote in `folder`, by name.

    A record that is damaged or has another format counts as empty, so that no file is replaced on its word.
    """
    try:
        record = json.loads((folder / RECORD).read_bytes())
        return dict(record["files"]) if record["format_version"] == _FORMAT_VERSION else {}
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def _write(path: Path, contents: bytes, setting: str) -> None:
    with Output(path, setting).writing_file() as draft:
        draft.write_bytes(contents)


def _hash(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()


def _hash_of(path: Path) -> str:
    """Return the hash of a regular file, and for anything else a string that matches none."""
    return _hash(path.read_bytes()) if path.is_file() and not path.is_symlink() else "not a file"
