"""Finds the files that a path stands for: the weights in a folder, or all the shards that belong with one."""

import re
from pathlib import Path

from vidtune.errors import UserError
from vidtune.loading.weight_files import distcp, zero
from vidtune.loading.weight_files.base import join_names
from vidtune.utils.files import read_json

_INDEX_SUFFIX = ".index.json"
_WEIGHT_SUFFIXES = (".safetensors", ".sft", ".gguf", ".pth", ".pt", ".ckpt", ".bin")
# The names under which diffusers, transformers and peft save a model, in the order in which they are preferred. What
# lies beside such a file is another copy of it, or another component.
_STANDARD_NAMES = [
    f"{stem}{suffix}{index}"
    for suffix in (".safetensors", ".bin")
    for stem in ("diffusion_pytorch_model", "model", "pytorch_model", "adapter_model")
    for index in (_INDEX_SUFFIX, "")
]
# What Accelerate and transformers' Trainer save beside the weights.
_TRAINER_STATE = re.compile(r"(optimizer|scheduler|sampler|scaler|rng_state|training_args)(_\d+)*(\.\w+)?")
_NUMBERED_SHARD = re.compile(r"(?P<stem>.*-)(?P<number>\d+)(?P<rest>-of-(?P<count>\d{1,5})\..+)")
# The file in which DeepSpeed keeps the name of the newest checkpoint's folder.
_LATEST = "latest"


def choose_source(path: Path) -> Path:
    """Return the one file, index or folder of a trainer's shards that `path` stands for."""
    try:
        if path.is_dir():
            return _choose_in_folder(path)
        if path.is_file() and (path.name == _LATEST or zero.is_rank_file(path) or distcp.is_rank_file(path)):
            return _choose_in_folder(path.parent)
    except OSError as error:
        raise UserError(f"{error.filename or path} cannot be read: {error.strerror}.") from error
    return path


def is_trainer_checkpoint(folder: Path) -> bool:
    """Return whether `folder` holds DeepSpeed's or FSDP's files, or is the parent of such a folder.

    The files need not be complete. Nothing is read.
    """
    return folder.is_dir() and (_is_shard_folder(folder) or bool(_shard_folders(folder)))


def weight_sources(folder: Path) -> list[Path]:
    """List the weight files directly in `folder`, going by their suffixes.

    A set of shards is listed once, by its index, or by its first shard if it has none.
    """
    files = [path for path in _entries(folder) if not path.is_dir() and not _TRAINER_STATE.fullmatch(path.name)]
    sources = [path for path in files if _is_index(path)]
    covered = {shard.name for index in sources for shard in _indexed_shards(index)}
    for path in files:
        if path.suffix.lower() in _WEIGHT_SUFFIXES and path.name not in covered:
            sources.append(path)
            covered |= {shard.name for shard in _numbered_shards(path)}
    return sorted(sources)


def shards_of(path: Path) -> list[Path]:
    """Return the files that an index lists, or all those that a numbered shard is one of, or else `path` alone."""
    shards = _indexed_shards(path) if _is_index(path) else _numbered_shards(path)
    missing = [shard.name for shard in shards if not shard.exists() and not shard.is_symlink()]
    if missing and shards != [path]:
        raise UserError(
            f"{path.parent} lacks {len(missing)} of the model's {len(shards)} files: {join_names(missing)}. "
            "Download or copy all of them into that folder."
        )
    return shards


def _choose_in_folder(folder: Path) -> Path:
    if _is_shard_folder(folder):
        return folder
    latest = _read_latest(folder)
    if latest and _is_shard_folder(folder / latest):
        return folder / latest
    files = {path.name: path for path in weight_sources(folder)}
    for name in _STANDARD_NAMES:
        if name in files:
            return files[name]
    if latest and not files:
        raise UserError(
            f"{folder / _LATEST} names the checkpoint {latest!r}, but {folder} has no shards in such a folder. "
            "Copy it there, or give the folder of another checkpoint."
        )
    choices = [*_shard_folders(folder), *files.values()]
    if len(choices) == 1:
        return choices[0]
    if choices:
        raise UserError(f"{folder} holds several sets of weights: {join_names(p.name for p in choices)}. Give one.")
    below = [p.name for p in _entries(folder) if p.is_dir() and (is_trainer_checkpoint(p) or weight_sources(p))]
    if below:
        raise UserError(f"{folder} holds weights only in its subfolders: {join_names(below)}. Give one of those.")
    raise UserError(f"{folder} holds no safetensors, PyTorch or GGUF file, and no trainer's shards. Check the path.")


def _read_latest(folder: Path) -> str | None:
    if not (folder / _LATEST).is_file():
        return None
    with (folder / _LATEST).open(encoding="utf-8-sig", errors="replace") as file:
        # Only the last component is used, so that the file cannot point outside its folder.
        name = Path(file.readline(200).strip()).name
    return name if name.isprintable() and name != ".." else None


def _entries(folder: Path) -> list[Path]:
    """List a folder without its hidden entries, such as the `._` files that macOS adds to a copy."""
    return sorted(folder.glob("[!.]*"))


def _is_shard_folder(folder: Path) -> bool:
    return zero.is_shard_folder(folder) or distcp.is_shard_folder(folder)


def _shard_folders(folder: Path) -> list[Path]:
    return [path for path in _entries(folder) if _is_shard_folder(path) and not _TRAINER_STATE.fullmatch(path.name)]


def _is_index(path: Path) -> bool:
    # A variant's index is named as in `diffusion_pytorch_model.safetensors.index.fp16.json`.
    return ".index." in path.name and path.suffix == ".json"


def _indexed_shards(index: Path) -> list[Path]:
    weight_map = read_json(index).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise UserError(f"{index} has no weight_map, so it is not an index of shards. Download or copy it again.")
    # Only the last component is used, so that an index cannot point outside its folder.
    return [index.parent / name for name in sorted({Path(str(name)).name for name in weight_map.values()})]


def _numbered_shards(path: Path) -> list[Path]:
    """Return the whole set for a name such as `model-00002-of-00003.safetensors`, and `path` alone for any other."""
    match = _NUMBERED_SHARD.fullmatch(path.name)
    if not match or not 1 <= int(match["number"]) <= int(match["count"]):
        return [path]
    numbers = (str(number).zfill(len(match["number"])) for number in range(1, int(match["count"]) + 1))
    return [path.with_name(match["stem"] + number + match["rest"]) for number in numbers]
