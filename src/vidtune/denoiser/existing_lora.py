"""Turns the updates in a LoRA file into peft's settings and tensors, to continue it, load it or write it again."""

import functools
import statistics
from collections.abc import Callable, Iterable, Sequence

from torch import Tensor, nn

from vidtune.denoiser.lora import Lora
from vidtune.loading.loras import Update
from vidtune.loading.loras.updates import DIFFERENCE, LORA
from vidtune.loading.parts import LazyWeights, Weights


def without_zero_differences(updates: Iterable[Update]) -> list[Update]:
    """Leave out the differences that change nothing. An extracted LoRA often has one for every norm."""
    return [update for update in updates if update.method != DIFFERENCE or update.tensor("diff").any()]


def why_not_peft(updates: Sequence[Update], model: nn.Module) -> str | None:
    """Return why peft's LoRA layers cannot hold these updates, as a clause to follow the file's name, or None."""
    if not updates:
        return "changes no layer that affects the output"
    for update in updates:
        key = min(update.keys.values())
        if update.method == DIFFERENCE:
            return f"also changes whole weights, as {key} does"
        if update.method != LORA:
            return f"is a {update.method}, which is not of low rank"
        if not isinstance(model.get_submodule(layer_of(update)), nn.Linear):
            return f"adapts a layer that is not linear, in {key}"
        if update.normalizes_columns:
            return "is a DoRA with a magnitude for each input, and not for each output"
    return None


def as_peft(updates: Sequence[Update], pretrained: Callable[[], Weights]) -> tuple[Lora, Weights]:
    """Return the settings of a LoRA that makes the same changes, and its tensors by stored name.

    Args:
        updates: Updates that `why_not_peft` accepts.
        pretrained: Opens the model's weights. It is called only when a DoRA's magnitudes must be translated, and they
            are looked up.
    """
    layers = {layer_of(update): update for update in updates}
    rank, alpha = statistics.mode((update.rank, update.alpha) for update in updates)
    lora = Lora(
        targets=list(layers),
        rank=rank,
        alpha=alpha,
        dora=any(update.is_dora for update in updates),
        rslora=updates[0].rslora,
        ranks={name: update.rank for name, update in layers.items() if update.rank != rank},
        alphas={name: update.alpha for name, update in layers.items() if update.alpha != alpha},
    )
    open_once = functools.cache(pretrained)

    def magnitudes(update: Update) -> Tensor:
        if "magnitude" in update.keys:
            return update.tensor("magnitude").flatten()
        return update.peft_magnitudes(open_once()[update.parameter])

    def matrix(update: Update, role: str) -> Tensor:
        return update.file[update.keys[role]].flatten(1)

    readers = {}
    for name, update in layers.items():
        readers[f"{name}.lora_A.weight"] = functools.partial(matrix, update, "down")
        readers[f"{name}.lora_B.weight"] = functools.partial(matrix, update, "up")
        if lora.dora:
            readers[f"{name}.lora_magnitude_vector"] = functools.partial(magnitudes, update)
    return lora, LazyWeights(readers, lambda name: readers[name]())


def layer_of(update: Update) -> str:
    """Return the name of the module whose parameter is updated."""
    return update.parameter.rpartition(".")[0]
