"""The state of the user's callbacks, metrics and logger, and how a checkpoint stores it without pickling."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from vidtune.errors import UserError
from vidtune.types import Tensors

# A tensor is stored in a safetensors file, and an object with this one key takes its place in the JSON.
_TENSOR = "__tensor__"


class Stateful:
    """An object whose state is saved in each checkpoint, and restored when the run resumes."""

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run needs in order to go on as this one would have.

        Returns:
            Tensors, numbers, strings, booleans and None, in any nesting of lists and of dicts with string keys. A tuple
            comes back as a list. The first rank's state is the one that is saved. By default there is none.
        """
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the state. This is called before anything else in a resumed run, unless the state was empty.

        Args:
            state: What `state_dict` returned, with its tensors on the CPU.
        """
        raise UserError(f"{type(self).__name__} has state in the checkpoint, but does not define load_state_dict.")


def by_class(key: str, objects: Iterable[Stateful]) -> dict[str, Stateful]:
    """Name the objects of a config key after their classes, so that adding or removing others changes no name."""
    named: dict[str, Stateful] = {}
    counts: Counter[str] = Counter()
    for one in objects:
        name = f"{key}={type(one).__module__}.{type(one).__qualname__}"
        counts[name] += 1
        named[name if counts[name] == 1 else f"{name} #{counts[name]}"] = one
    return named


def split_tensors(states: Mapping[str, Any]) -> tuple[dict[str, Any], Tensors]:
    """Return a copy of the states that JSON can hold, and copies on the CPU of the tensors that it refers to."""
    tensors: Tensors = {}

    def plain(value: Any, where: str) -> Any:
        if isinstance(value, torch.Tensor):
            name = str(len(tensors))
            tensors[name] = value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            return {_TENSOR: name}
        if isinstance(value, Mapping):
            for key in value:
                if not isinstance(key, str) or key == _TENSOR:
                    raise UserError(f"The state of {where} has the key {key!r}. Use strings as keys.")
            return {key: plain(item, f"{where}[{key!r}]") for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item, f"{where}[{index}]") for index, item in enumerate(value)]
        try:
            json.dumps(value)
        except TypeError:
            raise UserError(
                f"The state of {where} is a {type(value).__name__}, which a checkpoint cannot hold. "
                "Have state_dict return tensors, numbers, strings, lists and dicts."
            ) from None
        return value

    return {name: plain(state, name) for name, state in states.items()}, tensors


def join_tensors(value: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    """Put the tensors back into what `split_tensors` returned."""
    if isinstance(value, list):
        return [join_tensors(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    if _TENSOR in value:
        return tensors[value[_TENSOR]].clone()
    return {key: join_tensors(item, tensors) for key, item in value.items()}
