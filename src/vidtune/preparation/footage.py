"""Lists the files to prepare, with the captions that they already have."""

import dataclasses
import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vidtune.config.schema import DataConfig
from vidtune.data import video
from vidtune.data.sources import DatasetEntry, Listing, open_source
from vidtune.data.sources.folder import read_folder
from vidtune.data.sources.folder_names import split_folders
from vidtune.data.video.media import open_media
from vidtune.errors import UserError
from vidtune.preparation.state import is_prepared
from vidtune.utils import console
from vidtune.utils.text import Decoder

_SIGNATURE_BLOCKS = 8
_SIGNATURE_BLOCK_BYTES = 2**16


@dataclass(frozen=True)
class SourceFile:
    """A video, a still image or a folder of frames.

    Attributes:
        path: Where it is.
        name: Its path in the manifest, which starts from the manifest's folder.
        signature: Identifies its content.
        size: Its size in bytes.
        caption: The caption that the user gave it, or a list if there are several, or "".
        columns: The repeats and the split that its dataset gives it, as columns for each of its rows.
    """

    path: Path
    name: str
    signature: str
    size: int
    caption: str | list[str]
    columns: dict[str, Any]


def list_footage(folder: Path, out: Path, encoding: str | None) -> tuple[list[SourceFile], dict[Path, str]]:
    """Return the files under `folder` as training would find them, and the reason for each that cannot be read."""
    try:
        entries = _entries(folder, out, encoding)
    except UserError as error:
        raise UserError(_in_flags(str(error))) from error
    files = []
    unusable = {}
    for entry in entries:
        path = Path(str(entry.path))
        try:
            if entry.problem:
                raise video.UnusableVideo(_in_flags(entry.problem))
            signature, size = _signature(path)
        except video.UnusableVideo as error:
            unusable[path] = str(error)
            continue
        caption = list(entry.captions) if len(entry.captions) > 1 else "".join(entry.captions)
        # The folders are resolved, because ".." leads out of the folder that a link points to.
        name = os.path.relpath(path.parent.resolve() / path.name, out.resolve())
        files.append(SourceFile(path, name, signature, size, caption, _columns(entry)))
    return files, unusable


def _entries(folder: Path, out: Path, encoding: str | None) -> list[DatasetEntry]:
    """Return one entry for each file that `data=folder` would list, which reads a manifest if the folder has one."""
    if folder.resolve() in out.resolve().parents and split_folders([out]):
        raise UserError(f"A manifest in {out} would be read as that of one split of {folder}. Choose another --out.")
    config, decoder = DataConfig(source="folder", path=str(folder), encoding=encoding), Decoder(encoding)
    # The manifest of an earlier run does not list the new files.
    listing = read_folder(folder, config, decoder) if is_prepared(folder) else open_source(config, decoder)
    assert isinstance(listing, Listing)
    if listing.layout != str(folder) and out.resolve() == folder.resolve():
        raise UserError(f"{folder} has a manifest of its own, which a second would hide. Choose another --out.")
    for notice in listing.notices:
        console.warn(_in_flags(notice))
    by_path: dict[video.Media, DatasetEntry] = {}
    excerpts = 0
    for entry in listing.entries:
        excerpts += bool(entry.span or entry.crop)
        captions = () if entry.span else entry.captions
        if earlier := by_path.get(entry.path):
            captions = earlier.captions + captions
        by_path[entry.path] = dataclasses.replace(entry, captions=captions)
    if excerpts:
        console.warn(
            f"{listing.layout} gives {excerpts} ranges or crops, which data=folder would train on. Their whole files "
            "are prepared anew, without the captions of ranges."
        )
    return list(by_path.values())


def _in_flags(message: str) -> str:
    """Reword a message of the dataset readers, which name config keys where this verb has flags."""
    without_runs = message.partition("\nA run that has begun")[0]
    return without_runs.replace("data.path=", "").replace("data.encoding", "--encoding")


def _columns(entry: DatasetEntry) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    if entry.repeats != 1:
        columns["repeats"] = entry.repeats
    if entry.split:
        columns["split"] = "validation" if entry.split == "held_out" else "train"
    return columns


def _signature(path: Path) -> tuple[str, int]:
    """Return a hash of a file's size and of some blocks spread over it, and that size.

    Hashing all of it would read the whole dataset on every run, and its date changes when it is merely copied.
    """
    digest = hashlib.sha256()
    total = 0
    for member in video.frame_files(path) if path.is_dir() else [path]:
        with open_media(member) as file:
            size = file.seek(0, os.SEEK_END)
            digest.update(f"{size}:".encode())
            last = max(0, size - _SIGNATURE_BLOCK_BYTES)
            for block in range(_SIGNATURE_BLOCKS):
                file.seek(block * last // (_SIGNATURE_BLOCKS - 1))
                digest.update(file.read(_SIGNATURE_BLOCK_BYTES))
        total += size
    return digest.hexdigest()[:32], total
