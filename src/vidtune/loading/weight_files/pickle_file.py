"""Opens a state dict that `torch.save` wrote, alone or inside a trainer's checkpoint."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from vidtune.errors import UserError
from vidtune.loading.weight_files.base import WeightFile, join_names
from vidtune.loading.weight_files.unpickling import SavedObject

# The keys under which Lightning, DeepSpeed and handwritten loops keep the state dict.
_WRAPPERS = ("state_dict", "module", "model_state_dict", "model")
# Dictionaries are not searched below this depth, since a pickle can hold one that contains itself.
_DEEPEST = 6


def open_pickle(path: Path) -> WeightFile:
    """List the tensors of the state dict. If there are several, the keys that they are under become prefixes."""
    saved = SavedObject(path)
    if not isinstance(saved.value, dict):
        raise UserError(
            f"{path} holds a whole model or another object, and not a state dict. "
            "If you trust it, load it with the program that wrote it, and save `model.state_dict()`."
        )
    state, passed_over = _unwrap(saved.value)
    tensors = {name: saved.lazy(name, tensor) for name, tensor in _tensors_in(state)}
    notes = [f"These entries of {path} are not used: {join_names(passed_over)}."] if passed_over else []
    return WeightFile.of(path, tensors, [path], notes=notes)


def _unwrap(state: Mapping[object, object]) -> tuple[Mapping[object, object], list[object]]:
    """Return the state dict inside any wrappers, and the keys of the wrappers' other entries that hold tensors."""
    passed_over = []
    for _ in range(_DEEPEST):
        keys = [key for key, value in state.items() if any(_tensors_in({key: value}))]
        wrapper = next((key for key in _WRAPPERS if key in keys), None)
        inner = state[wrapper] if wrapper else None
        if not isinstance(inner, dict):
            break
        passed_over += [key for key in keys if key != wrapper]
        state = inner
    return state, passed_over


def _tensors_in(
    state: Mapping[object, object], prefix: str = "", depth: int = _DEEPEST
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the tensors in nested dictionaries and lists, each named by its keys joined with dots."""
    for key, value in state.items():
        if isinstance(value, torch.Tensor):
            yield f"{prefix}{key}", value
        elif depth and isinstance(value, dict | list | tuple):
            items = value if isinstance(value, dict) else dict(enumerate(value))
            yield from _tensors_in(items, f"{prefix}{key}.", depth - 1)
