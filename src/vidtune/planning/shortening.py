"""Cuts a denoiser's runs of identical blocks short, so that tracing it takes a few blocks' time."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from vidtune.config.schema import LossConfig
from vidtune.denoiser.build import MetaDenoiser
from vidtune.denoiser.precision import Precision
from vidtune.denoiser.selection import Selection
from vidtune.models.adapter import Adapter
from vidtune.utils.torch_compat import remove_child

# The config key in which diffusers lists the main block to which each block of a control branch adds its hint.
_HINTS_KEY = "vace_layers"


def block_repeats(empty: nn.Module, policies: Mapping[str, str], selection: Selection) -> dict[str, int]:
    """Choose the blocks that a trace can leave out.

    Consecutive blocks are identical if they are in the same `ModuleList` and have the same checkpointing policy, shapes
    and trained weights. Of each such run, the first two and the last are kept, since they differ from the rest in what
    comes before or after them, prefetching included. The third stands for itself and all the others.

    Args:
        empty: The full denoiser on the meta device.
        policies: Each block's gradient checkpointing policy, by name and in the model's order.
        selection: The weights that train.

    Returns:
        For each block, the number of blocks that it stands for, which is 0 if it can be removed.
    """
    counts = _cut_runs(map(_signature_of(empty, policies, selection), policies))
    return dict(zip(policies, counts, strict=True))


def branch_repeats(
    adapter: Adapter, empty: nn.Module, policies: Mapping[str, str], selection: Selection
) -> dict[str, int]:
    """Do what `block_repeats` does, for a model with a control branch. One whose config lists no hints stays whole.

    What repeats there is a group: a block of the branch, the main block that gets its hint, and the main blocks up to
    the next hint. Identical groups are cut to four. Within a group, one block stands for all after the first two main
    blocks, which add the hint and compute its gradient.
    """
    repeats = dict.fromkeys(policies, 1)
    hints = adapter.config.get(_HINTS_KEY)
    if not hints:
        return repeats
    branch, main = _branch_and_main(adapter, policies)
    spans = itertools.pairwise([*hints, len(main)])
    groups = [[name, *main[start:end]] for name, (start, end) in zip(branch, spans, strict=True)]
    if min(map(len, groups)) < 3:
        return repeats  # The gradient of a hint would be counted with the next group.

    signature = _signature_of(empty, policies, selection)
    counts = _cut_runs([list(map(signature, group)) for group in groups])
    for group, count in zip(groups, counts, strict=True):
        repeats.update(dict.fromkeys(group, count))
        for _, identical in itertools.groupby((name for name in group[3:] if name != main[-1]), signature):
            first, *others = identical
            repeats.update({first: count * (1 + len(others))} | dict.fromkeys(others, 0))
    return repeats


def _cut_runs(signatures: Iterable[object]) -> list[int]:
    """Return how many each stands for, if the third of a run of equal ones stands for all up to the run's last."""
    counts = []
    for _, run in itertools.groupby(signatures):
        length = len(list(run))
        counts += [1] * length if length <= 4 else [1, 1, length - 3, *[0] * (length - 4), 1]
    return counts


def _branch_and_main(adapter: Adapter, blocks: Iterable[str]) -> tuple[Sequence[str], Sequence[str]]:
    branch = [name for name in blocks if name.rpartition(".")[0] == adapter.branch]
    return branch, [name for name in blocks if name not in branch]


def _signature_of(empty: nn.Module, policies: Mapping[str, str], selection: Selection) -> Callable[[str], object]:
    """Return a function that gives equal values for the names of identical blocks."""
    trained = set(selection.parameters)
    lora = selection.lora
    ranks = {f"{layer}.weight": lora.rank_of(layer) for layer in lora.targets} if lora else {}

    def signature(name: str) -> object:
        parent = empty.get_submodule(name.rpartition(".")[0])
        if not isinstance(parent, nn.ModuleList):
            return name  # Only a member of a list can be removed, so this block equals no other.
        parameters = empty.get_submodule(name).named_parameters()
        shapes = [
            (leaf, parameter.shape, f"{name}.{leaf}" in trained, ranks.get(f"{name}.{leaf}"))
            for leaf, parameter in parameters
        ]
        return parent, policies[name], shapes

    return signature


def without_repeated_blocks(
    adapter: Adapter,
    empty: nn.Module,
    selection: Selection,
    precision: Precision,
    repeats: Mapping[str, int],
    loss: LossConfig | None = None,
) -> MetaDenoiser:
    """Return a copy of the denoiser without the blocks whose `repeats` is 0. The others keep their names."""
    removed = [name for name, count in repeats.items() if count == 0]
    # These entries make deepcopy skip the removed blocks, and share the buffers, which can be large.
    memo: dict[int, Any] = {id(empty.get_submodule(name)): None for name in removed}
    memo.update({id(buffer): buffer for buffer in empty.buffers()})
    model: Any = copy.deepcopy(empty, memo)
    for name in removed:
        parent, _, index = name.rpartition(".")
        remove_child(model.get_submodule(parent), index)
    if removed and adapter.branch:
        _, main = _branch_and_main(adapter, repeats)
        kept, hints = [name for name in main if repeats[name]], adapter.config[_HINTS_KEY]
        places = [kept.index(main[hint]) for hint in hints if repeats[main[hint]]]
        # The list keeps its length, since the model checks that against the scales which the adapter passes.
        model.register_to_config(**{_HINTS_KEY: places + [-1] * (len(hints) - len(places))})

    prefixes = tuple(f"{name}." for name in removed)
    parameters = [name for name in selection.parameters if not name.startswith(prefixes)]
    lora = selection.lora
    if lora:
        lora = dataclasses.replace(lora, targets=[name for name in lora.targets if not name.startswith(prefixes)])
    remaining = dataclasses.replace(selection, parameters=parameters, lora=lora)
    return MetaDenoiser.create(adapter, remaining, precision, model=model, loss=loss)
