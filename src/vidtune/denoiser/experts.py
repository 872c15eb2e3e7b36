"""The names of what trains when several experts share a run, as with `model.options.expert=both`.

Each expert is built and trained as it would be alone. The run's checkpoints hold all of them, so there each name has
its expert's component in front: `transformer.blocks.0...` and `transformer_2.blocks.0...`. The functions here put the
experts' selections together under those names, and take them apart again.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import TypeVar

import torch
from torch import nn

from vidtune.config.schema import Config, SelectConfig
from vidtune.denoiser.build import MetaDenoiser
from vidtune.denoiser.lora import Lora
from vidtune.denoiser.precision import Precision
from vidtune.denoiser.selection import Selection, resolve_selection
from vidtune.errors import UserError
from vidtune.loading.parts import LazyWeights, Weights
from vidtune.models.adapter import Adapter

Value = TypeVar("Value")


class Experts(nn.ModuleDict):
    """The denoisers of a run's experts, by component. Its parameters have the names that checkpoints use."""


def trained_adapters(adapter: Adapter) -> list[Adapter]:
    """Return an adapter for each denoiser that trains: one for each expert, or else the adapter itself."""
    return list(adapter.experts().values()) or [adapter]


def split_name(name: str) -> tuple[str, str]:
    """Return the component that a stored name belongs to, and the name within that expert."""
    component, _, own_name = name.partition(".")
    return component, own_name


def prefixed(values: Mapping[str, Value], component: str) -> dict[str, Value]:
    """Return one expert's values under their stored names."""
    return {f"{component}.{name}": value for name, value in values.items()}


def expert_tensors(tensors: Mapping[str, torch.Tensor], component: str) -> Mapping[str, torch.Tensor]:
    """Return a view of one expert's tensors, under the names that they would have in a run of its own."""
    return LazyWeights(_own_names(tensors, component), lambda name: tensors[f"{component}.{name}"])


def join_tensors(tensors: Mapping[str, Mapping[str, torch.Tensor]]) -> Mapping[str, torch.Tensor]:
    """Return a view of the experts' tensors, which are given by component, under their stored names."""

    def value(name: str) -> torch.Tensor:
        component, own_name = split_name(name)
        return tensors[component][own_name]

    return LazyWeights((f"{component}.{name}" for component, own in tensors.items() for name in own), value)


def expert_lora(lora: Lora | None, component: str) -> Lora | None:
    """Return one expert's part of a run's LoRA, or None if it has none."""
    if lora is None or not (targets := _own_names(lora.targets, component)):
        return None
    ranks, alphas = _own_values(lora.ranks, component), _own_values(lora.alphas, component)
    return dataclasses.replace(lora, targets=targets, ranks=ranks, alphas=alphas)


def expert_selection(selection: Selection, component: str) -> Selection:
    """Return one expert's part of a run's selection, as a run of its own would have it."""
    return Selection(
        parameters=_own_names(selection.parameters, component),
        lora=expert_lora(selection.lora, component),
        rates=_own_values(selection.rates, component),
        initial=expert_tensors(selection.initial, component),
        notes=selection.notes,
        added=None if selection.added is None else expert_tensors(selection.added, component),
    )


def selections_by_denoiser(adapter: Adapter, selection: Selection) -> dict[str, Selection]:
    """Return what each denoiser that trains has of a run's selection. Without experts, the one denoiser has it all."""
    experts = adapter.experts().values()
    return {own.denoiser: expert_selection(selection, own.denoiser) for own in experts} or {adapter.denoiser: selection}


def base_weights(adapter: Adapter) -> Weights:
    """Open the pretrained weights of all that trains, under the names that the run's checkpoints use."""
    parts = adapter.parts
    weights = {
        own.denoiser: parts.weights(own.denoiser, parts.empty(own.denoiser)) for own in trained_adapters(adapter)
    }
    return join_tensors(weights) if adapter.experts() else weights[adapter.denoiser]


def join_selections(selections: Mapping[str, Selection]) -> Selection:
    """Put the experts' selections, by component, together into the run's. This is the inverse of `expert_selection`."""
    joined = Selection([], _join_loras({component: own.lora for component, own in selections.items() if own.lora}))
    for component, own in selections.items():
        joined.parameters += [f"{component}.{name}" for name in own.parameters]
        joined.rates |= prefixed(own.rates, component)
        joined.notes += [note for note in own.notes if note not in joined.notes]
        if own.added is not None:
            joined.added = {**(joined.added or {}), **prefixed(own.added, component)}
    joined.initial = join_tensors({component: own.initial for component, own in selections.items()})
    return joined


def empty_denoiser(adapter: Adapter) -> nn.Module:
    """Build what trains on the meta device: the adapter's denoiser, or the `Experts` if several train together."""
    if not adapter.experts():
        return adapter.parts.empty(adapter.denoiser)
    return Experts({own.denoiser: adapter.parts.empty(own.denoiser) for own in trained_adapters(adapter)})


def resolve_run_selection(
    config: SelectConfig, adapter: Adapter, model: nn.Module, resumed: Lora | None = None
) -> Selection:
    """Like `resolve_selection`, but for the `model` from `empty_denoiser`. `select` applies to each expert alike."""
    if not isinstance(model, Experts):
        return resolve_selection(config, adapter, model, resumed)
    selections = {}
    for own in trained_adapters(adapter):
        component = own.denoiser
        lora = expert_lora(resumed, component)
        selections[component] = resolve_selection(config, own, model[component], lora, with_other_expert=True)
    return join_selections(selections)


def create_meta_denoisers(
    config: Config, adapter: Adapter, selection: Selection, precision: Precision, model: nn.Module
) -> list[MetaDenoiser]:
    """Prepare each denoiser in the `model` from `empty_denoiser` for training, in place."""
    seed, loss = config.train.seed, config.loss
    if not isinstance(model, Experts):
        return [MetaDenoiser.create(adapter, selection, precision, seed, model, loss)]
    return [
        MetaDenoiser.create(own, expert_selection(selection, own.denoiser), precision, seed, model[own.denoiser], loss)
        for own in trained_adapters(adapter)
    ]


def _join_loras(loras: Mapping[str, Lora]) -> Lora | None:
    if not loras:
        return None
    if len({(lora.dora, lora.rslora) for lora in loras.values()}) > 1:
        raise UserError(
            f"The LoRAs of {' and '.join(loras)} are of different kinds, such as a DoRA and a plain LoRA, so one run "
            "cannot hold both. Train each expert in a run of its own."
        )
    first = next(iter(loras.values()))
    targets, ranks, alphas = [], {}, {}
    for component, lora in loras.items():
        for target in lora.targets:
            name = f"{component}.{target}"
            targets.append(name)
            if (rank := lora.rank_of(target)) != first.rank:
                ranks[name] = rank
            if (alpha := lora.alphas.get(target, lora.alpha)) != first.alpha:
                alphas[name] = alpha
    return dataclasses.replace(first, targets=targets, ranks=ranks, alphas=alphas)


def _own_names(names: Iterable[str], component: str) -> list[str]:
    return [own_name for owner, own_name in map(split_name, names) if owner == component]


def _own_values(values: Mapping[str, Value], component: str) -> dict[str, Value]:
    return {name: values[f"{component}.{name}"] for name in _own_names(values, component)}
