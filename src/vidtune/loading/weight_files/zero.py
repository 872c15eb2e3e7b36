"""Rebuilds the weights in a checkpoint of DeepSpeed's ZeRO stages 1 to 3, without importing DeepSpeed.

The trained weights are the fp32 copies in the ranks' `*_optim_states.pt` files, where they are flattened, joined and
divided among the ranks. The `*_model_states.pt` files have their names and shapes, the frozen weights and the buffers.
Stages 1 and 2 write one such file. Stage 3 writes one for each rank, because it also divides the frozen weights.
"""

import bisect
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from vidtune.errors import UserError
from vidtune.loading.weight_files.base import LazyTensor, WeightFile, join_names
from vidtune.loading.weight_files.pickle_file import open_pickle
from vidtune.loading.weight_files.unpickling import SavedObject

_FILE_NAME = re.compile(
    r"(bf16_)?(zero_pp_rank_(?P<rank>\d+)_)?mp_rank_(?P<model_rank>\d+)_(?P<kind>model|optim)_states\.pt"
)
_SHARED_MODEL_STATES = "mp_rank_00_model_states.pt"
_STAGE_3_WEIGHTS = "fp32_flat_groups"
_STAGE_1_AND_2_WEIGHTS = "single_partition_of_fp32_groups"


class _Piece(NamedTuple):
    """A one-dimensional meta tensor, and the file that has its values."""

    file: SavedObject
    tensor: torch.Tensor


class _Flat:
    """Pieces that are laid end to end, from which a range can be cut without reading them."""

    def __init__(self, pieces: Sequence[_Piece]) -> None:
        self._pieces = pieces
        self._starts = [0, *itertools.accumulate(piece.tensor.numel() for piece in pieces)]
        self.length = self._starts[-1]

    def cut(self, start: int, length: int) -> list[_Piece]:
        """Return the pieces that make up the range. They are fewer values than `length` if it goes past the end."""
        first = bisect.bisect_right(self._starts, start) - 1
        last = bisect.bisect_left(self._starts, start + length)
        return [
            _Piece(piece.file, piece.tensor[max(start - at, 0) : start + length - at])
            for piece, at in zip(self._pieces[first:last], self._starts[first:last], strict=False)
        ]


def is_shard_folder(path: Path) -> bool:
    """Return whether `path` is a folder with any of the files of DeepSpeed's `save_checkpoint`."""
    return path.is_dir() and bool(_named_files(path))


def is_rank_file(path: Path) -> bool:
    """Return whether `path` is one rank's file, which is of no use without the rest of its folder."""
    match = _FILE_NAME.fullmatch(path.name)
    return bool(match and match["rank"])


def open_zero(folder: Path) -> WeightFile:
    """List the tensors under the names of the trainer's own module."""
    if any(int(match["model_rank"]) for match in _named_files(folder).values()):
        raise UserError(
            f"{folder} is divided by tensor or pipeline parallelism, which vidtune cannot undo. "
            "Merge it with the trainer that wrote it."
        )
    optim_files, model_files = _rank_files(folder, "optim"), _rank_files(folder, "model")
    if not optim_files and not model_files:
        # Without ZeRO's files, the weights in `module` are all that there is. CogVideoX's SAT releases are like this.
        return open_pickle(folder / _SHARED_MODEL_STATES)
    try:
        return _open_ranks(folder, optim_files, model_files)
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise UserError(
            f"{folder} is not laid out as ZeRO-1, 2 or 3 writes a checkpoint ({error!r}). "
            "Save the whole model with the trainer that wrote it."
        ) from error


def _open_ranks(folder: Path, optim_files: dict[int, Path], model_files: dict[int, Path]) -> WeightFile:
    optimizers = {rank: SavedObject(path) for rank, path in optim_files.items()}
    states = [file.value["optimizer_state_dict"] for file in optimizers.values()]
    counts = {_rank_count(state) for state in states} or {max(model_files) + 1}
    if len(counts) > 1 or max(optim_files | model_files) >= max(counts):
        raise _mixed(folder, "they were written by different numbers of ranks")
    (count,) = counts
    # `zero_stage` is one of DeepSpeed's own classes, and so a placeholder. The keys tell the stage instead.
    stage_3 = _STAGE_3_WEIGHTS in states[0] if states else True
    _require_ranks(folder, "optim", optim_files, count)
    if stage_3:
        _require_ranks(folder, "model", model_files, count)
    models = [SavedObject(path) for path in (model_files.values() if stage_3 else [folder / _SHARED_MODEL_STATES])]
    if len({model.value.get("global_steps") for model in models}) > 1:
        raise _mixed(folder, "they were written at different steps")

    key = _STAGE_3_WEIGHTS if stage_3 else _STAGE_1_AND_2_WEIGHTS
    pieces = [
        [_Piece(file, group) for group in state[key]] for file, state in zip(optimizers.values(), states, strict=True)
    ]
    groups = models[0].value["param_shapes"]
    if stage_3:
        trained = _trained_in_stage_3(folder, groups, pieces)
    else:
        trained = _trained_in_stages_1_and_2(folder, groups, pieces, states[0].get("param_alignment_paddings"))
    tensors = _module_tensors(models[0], stage_3) | _frozen(folder, models) | trained
    for alias, source in dict(models[0].value.get("shared_params") or {}).items():
        if source in tensors and alias not in trained:
            tensors[alias] = tensors[source]
    files = [file.path for file in (*models, *optimizers.values())]
    notes = [f"Only the weights in {folder} are used, and not its optimizer state."]
    return WeightFile.of(folder, tensors, files, partial=True, notes=notes)


def _module_tensors(model: SavedObject, stage_3: bool) -> dict[str, LazyTensor]:
    """Return the buffers, and under stages 1 and 2 every parameter too, rounded to the dtype that it trained in."""
    buffers = model.value.get("buffer_names") or []
    return {
        name: model.lazy(name, tensor)
        for name, tensor in model.value["module"].items()
        # Stage 3 saves an empty tensor for each parameter.
        if isinstance(tensor, torch.Tensor) and (tensor.numel() or name in buffers or not stage_3)
    }


def _frozen(folder: Path, models: list[SavedObject]) -> dict[str, LazyTensor]:
    """Return the frozen parameters, which stage 1 does not list and which a trainer may have left out."""
    tensors = {}
    for name, shape in (models[0].value.get("frozen_param_shapes") or {}).items():
        fragments = [_Piece(model, model.value["frozen_param_fragments"][name]) for model in models]
        # Stage 2 has the whole tensor, and so does stage 3 for a parameter that it does not manage.
        if fragments[0].tensor.shape == tuple(shape):
            tensors[name] = models[0].lazy(name, fragments[0].tensor)
        else:
            tensors[name] = _join(folder, name, shape, fragments)
    return tensors


def _trained_in_stages_1_and_2(
    folder: Path,
    groups: list[Mapping[str, Sequence[int]]],
    pieces_by_rank: list[list[_Piece]],
    paddings: list[list[int]] | None,
) -> dict[str, LazyTensor]:
    """Cut the parameters, in order, from each optimizer group. Every rank has one consecutive part of a group."""
    tensors = {}
    # A group is padded to a multiple of this, and the padding is saved only in some versions.
    alignment = 2 * len(pieces_by_rank)
    for number, (shapes, *pieces) in enumerate(zip(groups, *pieces_by_rank, strict=True)):
        flat = _Flat(pieces)
        used = 0
        for index, (name, shape) in enumerate(shapes.items()):
            tensors[name] = _join(folder, name, shape, flat.cut(used, math.prod(shape)))
            used += math.prod(shape) + (paddings[number][index] if paddings else 0)
        if math.ceil(used / alignment) != math.ceil(flat.length / alignment):
            raise _mixed(folder, f"a group of {used:,} trained values takes {flat.length:,} in them")
    return tensors


def _trained_in_stage_3(
    folder: Path, groups: list[Mapping[str, Sequence[int]]], pieces_by_rank: list[list[_Piece]]
) -> dict[str, LazyTensor]:
    """Cut the parameters, in order, from each rank's joined groups. Every rank has an equal part of each parameter."""
    tensors = {}
    flats = [_Flat(pieces) for pieces in pieces_by_rank]
    used = 0
    for shapes in groups:
        for name, shape in shapes.items():
            share = math.ceil(math.prod(shape) / len(flats))
            tensors[name] = _join(folder, name, shape, [piece for flat in flats for piece in flat.cut(used, share)])
            used += share
    for rank, flat in enumerate(flats):
        if flat.length != used:
            raise _mixed(folder, f"rank {rank} has {flat.length:,} trained values, and should have {used:,}")
    return tensors


def _join(folder: Path, name: str, shape: Sequence[int], pieces: list[_Piece]) -> LazyTensor:
    """Return the tensor whose values are those of the pieces, less any padding at the end."""
    parts = [piece.file.lazy(name, piece.tensor) for piece in pieces]
    if sum(math.prod(part.shape) for part in parts) < math.prod(shape):
        raise _mixed(folder, f"they hold too few values for {name}")
    dtype = parts[0].dtype if parts else torch.float32
    return LazyTensor(tuple(shape), dtype, partial(_read_joined, parts, tuple(shape), dtype))


def _read_joined(parts: list[LazyTensor], shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    whole = torch.empty(shape, dtype=dtype)
    remaining = whole.view(-1)
    for part in parts:
        values = part.read().reshape(-1)[: len(remaining)]
        remaining[: len(values)] = values
        remaining = remaining[len(values) :]
    return whole


def _named_files(folder: Path) -> dict[Path, re.Match[str]]:
    return {path: match for path in folder.glob("*_states.pt") if (match := _FILE_NAME.fullmatch(path.name))}


def _rank_files(folder: Path, kind: str) -> dict[int, Path]:
    """Return the ranks' files of one kind, in the order of the ranks. By name, rank 10 would come before rank 2."""
    files = _named_files(folder).items()
    found = sorted((int(match["rank"]), path) for path, match in files if match["rank"] and match["kind"] == kind)
    if len(dict(found)) < len(found):
        raise _mixed(folder, "a rank has files both with and without bf16_ in their names")
    return dict(found)


def _rank_count(optimizer_state: Mapping[str, Any]) -> int:
    count = optimizer_state["partition_count"]
    return max(count) if isinstance(count, list) else count


def _require_ranks(folder: Path, kind: str, files: Mapping[int, Path], count: int) -> None:
    missing = [rank for rank in range(count) if rank not in files]
    if missing:
        prefix = "bf16_" if any(path.name.startswith("bf16_") for path in files.values()) else ""
        raise UserError(
            f"{folder} was written by {count} ranks, but lacks a file of rank {join_names(missing)}, such as "
            f"{prefix}zero_pp_rank_{missing[0]}_mp_rank_00_{kind}_states.pt. Each rank has a part of the weights. "
            "If the job ran on several machines, copy the files from all of them into this folder."
        )


def _mixed(folder: Path, evidence: str) -> UserError:
    return UserError(
        f"The files in {folder} do not make up one checkpoint: {evidence}. Copy it again, or use another checkpoint."
    )
