"""Tells what an export folder holds, and whether it is whole. The launcher uses this, so it must import no torch."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from vidtune.utils.outputs import is_vacant

CARD = "README.md"
# A safetensors file starts with the length of its JSON header, in this many bytes.
_LENGTH_BYTES = 8
# The limit that the safetensors library itself sets.
_MAX_HEADER_BYTES = 100_000_000


class ExportSource(NamedTuple):
    """The checkpoint that an export was made from. The field names are stored in the model card's header.

    Attributes:
        step: The checkpoint's step.
        weights: "weights" for the trained weights, or "ema" for their exponential moving average.
        checksum: A hash of the checksums of those weights' files.
    """

    step: int
    weights: str
    checksum: str


def read_source(folder: Path) -> ExportSource | None:
    """Return what the export in `folder` was made from, or None unless it has a card that vidtune wrote."""
    stored = _read_card(folder)
    try:
        return ExportSource(int(stored["step"]), stored["weights"], stored["checksum"])
    except (ValueError, TypeError, KeyError):
        return None


def file_sizes(folder: Path) -> dict[str, int]:
    """Return the size of each file in `folder`, by its relative path. The model card stores this list."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}


def find_damage(folder: Path) -> str | None:
    """Return the first thing that is wrong with the export in `folder`, as a clause, or None if it is whole.

    This reads only headers and configs, so it finds files that are missing or cut short, and not changed values. A
    JSON or safetensors file that the user has replaced with another whole one is not damage.
    """
    try:
        if is_vacant(folder):
            return "it is empty" if folder.exists() else "it is missing"
        if not folder.is_dir():
            return "it is not a folder"
        listed = _read_card(folder).get("files")
        if not isinstance(listed, dict):
            # The first release listed no files, and a user may have rewritten the card.
            listed = dict.fromkeys(_implied_files(folder))
        for name, size in listed.items():
            path = folder / str(name)
            if not path.is_file():
                return f"{name} is a link to a file that is gone" if path.is_symlink() else f"{name} is missing"
            if not _is_whole(path, size):
                return f"{name} is cut short or damaged"
    except OSError as error:
        return f"{error.filename} cannot be read: {error.strerror}"
    return None


def _read_card(folder: Path) -> dict[str, Any]:
    """Return vidtune's part of the model card's header, which is empty unless that header is whole."""
    try:
        header, closed, _ = (folder / CARD).read_text(encoding="utf-8").partition("\n---\n")
        return dict(yaml.safe_load(header)["vidtune"]) if closed else {}
    except (OSError, ValueError, TypeError, KeyError, yaml.YAMLError):
        return {}


def _implied_files(folder: Path) -> Iterator[str]:
    """Yield the files that an export must have, judging by those that it has. A pattern stands for an unknown name."""
    if (folder / "model_index.json").exists() or any(folder.glob("[!.]*/config.json")):
        yield "model_index.json"
        for name, value in _read_object(folder / "model_index.json").items():
            # A component is a [library, class] pair, and one that the pipeline does without is [null, null].
            if isinstance(value, list) and all(value):
                yield from (f"{name}/{file}" for file in _implied_component_files(folder / name))
    else:
        yield from _names(folder, "*.safetensors")
        if any(folder.glob("comfyui_model*.safetensors")):
            yield "config.json"


def _implied_component_files(folder: Path) -> Iterator[str]:
    yield from _names(folder, "*config.json")
    yield from (path.name for path in sorted(folder.glob("*.json")))
    # Models have a config.json. Tokenizers, image processors and schedulers give their configs longer names.
    if (folder / "config.json").exists() or any(folder.glob("*.safetensors")):
        yield "config.json"
        for index in folder.glob("*.safetensors.index.json"):
            yield from sorted(set(_read_object(index).get("weight_map", {}).values()))
        if any(folder.glob("*-of-*.safetensors")):
            yield from _names(folder, "*.safetensors.index.json")
        yield from _names(folder, "*.safetensors")


def _names(folder: Path, pattern: str) -> list[str]:
    """Return the names that match `pattern`, or the pattern itself if none does."""
    return sorted(path.name for path in folder.glob(pattern)) or [pattern]


def _read_object(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _is_whole(path: Path, listed_size: int | None) -> bool:
    size = path.stat().st_size
    try:
        if path.suffix == ".safetensors":
            return _stated_size(path) == size
        if path.suffix == ".json":
            json.loads(path.read_bytes())
            return True
    except (ValueError, TypeError, KeyError, AttributeError):
        return False
    return listed_size in (None, size)


def _stated_size(path: Path) -> int:
    """Return the size that a safetensors file's header gives it. The library opens files only for torch or numpy."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        header = json.loads(file.read(min(length, _MAX_HEADER_BYTES)))
    ends = [tensor["data_offsets"][1] for name, tensor in header.items() if name != "__metadata__"]
    return _LENGTH_BYTES + length + max(ends, default=0)
