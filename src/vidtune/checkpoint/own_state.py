"""The state of the user's callbacks, metrics and logger, and how a checkpoint stores it without pickling."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from vidtune.errors import UserError
from vidtune.optim.state import join_state, split_state
from vidtune.types import Tensors


class Stateful:
    """An object whose state is saved in each checkpoint, and restored when the run resumes."""

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run needs in order to go on as this one would have.

        Returns:
            Tensors, numbers, strings, booleans and None, in any nesting of lists, tuples and dicts. By default there is
            none. This is called on the first rank only, so it must not communicate with the others.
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


def has_state(one: Stateful) -> bool:
    """Return whether an object's class defines a state, which may be empty for now. Refuse one that cannot load it."""
    defines = type(one).state_dict is not Stateful.state_dict
    if defines and type(one).load_state_dict is Stateful.load_state_dict:
        raise UserError(f"{type(one).__name__} defines state_dict, so a resumed run needs its load_state_dict too.")
    return defines


def pack_state(name: str, one: Stateful) -> tuple[Any, Tensors]:
    """Return a copy of an object's state that JSON can hold, and copies on the CPU of the tensors that it refers to.

    The state is written as an optimizer's is, and the tensors' names begin with `name`.
    """
    tensors, values = split_state({name: dict(one.state_dict() or {})})
    return values[name], {
        key: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for key, tensor in tensors.items()
    }


def unpack_state(packed: Any, tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """Return the state that `pack_state` was given. `tensors` may hold those of other objects too."""
    return join_state(tensors, {"": packed})[""]
