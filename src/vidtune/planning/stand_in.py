"""A denoiser that is quick to trace: each long run of like blocks is cut to four, of which one stands for the rest."""

import copy
import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from vidtune.denoiser import Draft
from vidtune.models.adapter import Adapter
from vidtune.models.filling import assign
from vidtune.precision import Precision
from vidtune.selection.resolve import Selection

# The first two and the last differ from the rest in what comes before or after them, prefetching included.
_KEPT = 4


def spans(empty: nn.Module, degree_of: Mapping[str, str], selection: Selection) -> dict[str, int]:
    """For each block, how many it stands for: 0 if it is cut."""
    chosen = {*selection.parameters, *(f"{name}.weight" for name in (selection.lora.targets if selection.lora else ()))}

    def likeness(name: str) -> object:
        tensors = empty.get_submodule(name).named_parameters()
        holder = empty.get_submodule(name.rpartition(".")[0])
        layout = [(leaf, value.shape, f"{name}.{leaf}" in chosen) for leaf, value in tensors]
        return holder if isinstance(holder, nn.ModuleList) else name, degree_of[name], layout

    counts = dict.fromkeys(degree_of, 1)
    for _, group in itertools.groupby(degree_of, likeness):
        if len(run := list(group)) > _KEPT:
            counts |= dict.fromkeys(run[_KEPT - 1 : -1], 0) | {run[_KEPT - 2]: len(run) - _KEPT + 1}
    return counts


def shortened(
    adapter: Adapter, empty: nn.Module, selection: Selection, precision: Precision, counts: Mapping[str, int]
) -> Draft:
    cut = [name for name, count in counts.items() if not count]
    # The copy skips the blocks that are cut, and shares the buffers, which can be large.
    memo: dict[int, Any] = {id(empty.get_submodule(name)): None for name in cut}
    model = copy.deepcopy(empty, memo | {id(buffer): buffer for buffer in empty.buffers()})
    for name in cut:
        holder, _, number = name.rpartition(".")
        del model.get_submodule(holder)._modules[number]  # `del holder[n]` would renumber the others.
    gone = tuple(f"{name}." for name in cut)
    lora = selection.lora and dataclasses.replace(
        selection.lora, targets=[name for name in selection.lora.targets if not name.startswith(gone)]
    )
    kept = [name for name in selection.parameters if not name.startswith(gone)]
    return Draft(adapter, dataclasses.replace(selection, parameters=kept, lora=lora), precision, model=model)


def fill_with_fakes(model: nn.Module) -> None:
    """Call it inside `fake_mode`."""
    for name, value in list(model.named_parameters(remove_duplicate=False)):
        assign(model, name, torch.empty(value.shape, dtype=value.dtype))
