"""Turns what any optimizer has learned into named tensors and JSON, and back. Nothing is pickled.

An optimizer keeps state in three places: in `state[parameter]`, in its parameter groups, as with Prodigy's estimate of
the step size, and in `state` under keys that are not parameters. Its settings lie in the groups too, but those come
from the config at every start. So of a group, only what the optimizer itself has changed is saved.
"""

import copy
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from vidtune.errors import UserError
from vidtune.types import Tensors

# vidtune itself sets these entries of a parameter group.
_OWN_GROUP_KEYS = ("params", "lr", "base_lr")


class UnstorableState(UserError):
    """A state holds an object that is not made of tensors, numbers, strings, lists and dictionaries."""


def split_state(state: Mapping[str, Any]) -> tuple[Tensors, dict[str, Any]]:
    """Return the tensors of a state dictionary, which are not copied, and the rest of it as JSON values.

    A tensor inside a list or a dictionary is named by its path, such as `factors.0`, and the JSON refers to that name.

    Raises:
        UnstorableState: If that would take pickling.
    """
    tensors = {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}
    rest = {key: value for key, value in state.items() if key not in tensors}
    return tensors, {key: _encode(value, key, tensors) for key, value in rest.items()}


def join_state(tensors: Mapping[str, torch.Tensor], values: Mapping[str, Any]) -> dict[str, Any]:
    """Put together the state dictionary that `split_state` took apart."""
    outermost = dict(tensors)
    decoded = {key: _decode(value, outermost.pop) for key, value in values.items()}
    return outermost | decoded


def _encode(value: Any, path: str, tensors: Tensors) -> Any:
    """Return a JSON value. A JSON object always has one key, which says what type it stands for."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else {"float": str(value)}
    if isinstance(value, torch.Tensor):
        while path in tensors:  # The keys 1 and "1" give the same path.
            path += "'"
        tensors[path] = value
        return {"tensor": path}
    if isinstance(value, list | tuple):
        items = [_encode(item, f"{path}.{index}", tensors) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, Mapping) and not any(isinstance(key, torch.Tensor) for key in value):
        pairs = [[_encode(part, f"{path}.{key}", tensors) for part in (key, item)] for key, item in value.items()]
        return {"dict": pairs}
    raise UnstorableState(
        f"The state has a {type(value).__name__} under '{path}', which a checkpoint cannot hold without pickling it. "
        "Keep only tensors, numbers and strings there, or lists and dictionaries of them."
    )


def _decode(value: Any, take_tensor: Callable[[str], torch.Tensor]) -> Any:
    match value:
        case list():
            return [_decode(item, take_tensor) for item in value]
        case {"float": text}:
            return float(text)
        case {"tensor": path}:
            return take_tensor(path)
        case {"tuple": items}:
            return tuple(_decode(items, take_tensor))
        case {"dict": pairs}:
            return {_decode(key, take_tensor): _decode(item, take_tensor) for key, item in pairs}
    return value


class InitialState:
    """Remembers an optimizer as it was built, in order to tell what it has learned since and to make it forget that.

    Make one before the first step, and before DeepSpeed replaces the parameters in the groups.

    Attributes:
        group_names: The stored names of the parameters in each group.
    """

    def __init__(self, optimizer: Optimizer, parameters: Mapping[str, nn.Parameter]) -> None:
        names = {id(parameter): name for name, parameter in parameters.items()}
        self.group_names = [[names[id(member)] for member in group["params"]] for group in optimizer.param_groups]
        self._optimizer = optimizer
        self._groups = [copy.deepcopy(_settings(group)) for group in optimizer.param_groups]
        # Few optimizers have any state before their first step. Adagrad does.
        self._state = {key: copy.deepcopy(value) for key, value in optimizer.state.items()}

    def restore(self) -> None:
        """Put the optimizer back as it was built, to allocate its state anew in its next step. Call this only once."""
        optimizer = self._optimizer
        for group, settings in zip(optimizer.param_groups, self._groups, strict=True):
            for key in _settings(group):
                del group[key]
            group.update(copy.deepcopy(settings))
        optimizer.state.clear()
        optimizer.state.update(self._state)
        self._state = {}  # The optimizer now owns these tensors, and may replace them.

    def shared_state(self) -> dict[str, Any]:
        """Return the live state that belongs to no single parameter, as a dictionary that `split_state` takes."""
        optimizer = self._optimizer
        groups = []
        for names, group, initial in zip(self.group_names, optimizer.param_groups, self._groups, strict=True):
            learned = {key: value for key, value in _settings(group).items() if not _is_unchanged(key, value, initial)}
            if learned:
                groups.append({"parameters": names, "values": learned})
        others = {key: value for key, value in optimizer.state.items() if not isinstance(key, torch.Tensor)}
        return {key: value for key, value in (("groups", groups), ("state", others)) if value}

    def load_shared_state(self, shared: Mapping[str, Any]) -> None:
        """Load what `shared_state` returned. A group goes by its first parameter, since the groups may have changed."""
        by_name = {name: group["values"] for group in shared.get("groups", ()) for name in group["parameters"]}
        for names, group in zip(self.group_names, self._optimizer.param_groups, strict=True):
            group.update(copy.deepcopy(by_name.get(names[0], {})) if names else {})
        self._optimizer.state.update(shared.get("state", {}))


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _OWN_GROUP_KEYS}


def _is_unchanged(key: str, value: Any, initial: Mapping[str, Any]) -> bool:
    """Compare a group's entry with its initial value. Tensors count as changed, which spares a wait for the GPU."""
    try:
        tensors, encoded = split_state({key: value})
    except UnstorableState:
        return key in initial  # An object that was there from the start, such as a dtype, is a setting.
    return not tensors and key in initial and encoded == split_state({key: initial[key]})[1]
