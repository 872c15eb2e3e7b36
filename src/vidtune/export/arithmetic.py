"""Arithmetic on what a run trained: scaling it, averaging checkpoints, and cutting a LoRA's rank.

All of it acts on the update W − W₀ that training made to each weight, however that update is stored. So a strength of
0 is the base model and 1 is the checkpoint, for a LoRA, a DoRA and a full fine-tune alike.
"""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vidtune.denoiser.added_layers import ADAPTER, CONTAINER
from vidtune.denoiser.lora import Lora
from vidtune.denoiser.selection import Selection
from vidtune.errors import UserError
from vidtune.loading.parts import LazyWeights, Weights


class _Layer(NamedTuple):
    """An adapted layer, whose weight is `gain`·(W₀ + `up`·`down`). All tensors are fp32.

    Attributes:
        up: B with the LoRA's scale folded in, [out_features, rank].
        down: A, [rank, in_features].
        gain: A factor for each row, [out_features, 1]. For a DoRA it is the magnitude over the row's norm, and for a
            plain LoRA it is 1.
    """

    up: Tensor
    down: Tensor
    gain: Tensor


def combine(selections: Sequence[Selection], base: Weights, strength: float = 1.0) -> Selection:
    """Return the weights W₀ + `strength`·mean(W − W₀), where the mean is over checkpoints of one run.

    The mean of LoRAs is that of their products B·A, since the product of the mean factors is another matrix. It is
    exact, and so its rank is the sum of theirs. A loss's own layers are taken from the last checkpoint as they are.

    Args:
        selections: What each checkpoint trained, with its values.
        base: The base model's weights W₀. A plain LoRA reads none of them.
        strength: The factor on the update.
    """
    last, share = selections[-1], strength / len(selections)
    if len(selections) == 1 and strength == 1:
        return last
    require_combinable(last)

    def combined_parameter(name: str) -> Tensor:
        mean = sum((one.initial[name].float() for one in selections), torch.zeros(())) / len(selections)
        return mean if strength == 1 else torch.lerp(base[name].float(), mean, strength)

    result = dataclasses.replace(last, initial=LazyWeights(last.initial, combined_parameter))
    if last.lora is None:
        return result
    layers = {}
    for target in last.lora.targets:
        terms = [_read_layer(one, target, base) for one in selections]
        # The result is gain·W₀ + Σ share·gainᵢ·Bᵢ·Aᵢ. With `gain` factored out, that is one DoRA or LoRA again.
        gain = 1 + share * torch.stack([term.gain - 1 for term in terms]).sum(0)
        up = torch.cat([term.up * (share * term.gain / gain) for term in terms], dim=1)
        layers[target] = _Layer(up, torch.cat([term.down for term in terms]), gain)
    return _with_layers(result, layers, base)


def require_combinable(selection: Selection) -> None:
    """Raise `UserError` if what was trained is more than an update to the base model's weights."""
    # With several experts, each name has its component in front.
    parts = [name.partition(f"{CONTAINER}.{ADAPTER}.") for name in selection.added or {}]
    if added := [own_name for _, found, own_name in parts if found]:
        raise UserError(
            f"This run's model adapter adds layers, such as {min(added)}. They are no update to a weight of the base "
            "model, so they cannot be given a strength or averaged. Use each checkpoint as it is."
        )


def reduce_rank(selection: Selection, base: Weights, rank: int) -> tuple[Selection, float]:
    """Replace each layer's B·A with the nearest matrix of at most this rank, which its truncated SVD gives.

    Returns:
        The smaller LoRA, and the share of the squared Frobenius norm of all layers' B·A that it keeps.
    """
    assert selection.lora
    layers, kept, total = {}, 0.0, 0.0
    for target in selection.lora.targets:
        up, down, gain = _read_layer(selection, target, base)
        # With the QR decomposition of both factors, only a small square matrix needs an SVD, and not B·A itself.
        left, left_core = torch.linalg.qr(up)
        right, right_core = torch.linalg.qr(down.T)
        u, singular_values, vh = torch.linalg.svd(left_core @ right_core.T, full_matrices=False)
        roots = singular_values[:rank].sqrt()
        layers[target] = _Layer(left @ u[:, :rank] * roots, roots[:, None] * vh[:rank] @ right.T, gain)
        kept += float(singular_values[:rank].square().sum())
        total += float(singular_values.square().sum())
    return _with_layers(selection, layers, base), kept / total if total else 1.0


def _read_layer(selection: Selection, target: str, base: Weights) -> _Layer:
    lora, tensors = selection.lora, selection.initial
    assert lora
    up = tensors[f"{target}.lora_B.weight"].float() * lora.scale(target)
    down = tensors[f"{target}.lora_A.weight"].float()
    gain = torch.ones(len(up))
    if lora.dora:
        gain = tensors[f"{target}.lora_magnitude_vector"].float() / _row_norms(selection, target, base, up, down)
    return _Layer(up, down, gain[:, None])


def _with_layers(selection: Selection, layers: Mapping[str, _Layer], base: Weights) -> Selection:
    """Return `selection` with these layers as its LoRA. The parameters that trained in full stay as they are."""
    assert selection.lora
    lora = _with_ranks(selection.lora, {target: len(layer.down) for target, layer in layers.items()})
    tensors = {}
    for target, (up, down, gain) in layers.items():
        tensors[f"{target}.lora_A.weight"] = down
        tensors[f"{target}.lora_B.weight"] = up / lora.scale(target)
        if lora.dora:
            tensors[f"{target}.lora_magnitude_vector"] = gain[:, 0] * _row_norms(selection, target, base, up, down)
    others = selection.initial
    initial = LazyWeights(others, lambda name: tensors[name] if name in tensors else others[name])
    return dataclasses.replace(selection, lora=lora, initial=initial)


def _with_ranks(lora: Lora, ranks: Mapping[str, int]) -> Lora:
    """Return the settings for these ranks. If any has changed, each alpha equals its rank, for a scale of 1."""
    if all(rank == lora.rank_of(target) for target, rank in ranks.items()):
        return lora
    usual = statistics.mode(ranks.values())
    others = {target: rank for target, rank in ranks.items() if rank != usual}
    return dataclasses.replace(lora, rank=usual, alpha=usual, rslora=False, ranks=others, alphas=dict(others))


def _row_norms(selection: Selection, target: str, base: Weights, up: Tensor, down: Tensor) -> Tensor:
    """Return the norms by which DoRA divides the rows of W + B·A."""
    name = f"{target}.weight"
    weight = selection.initial[name] if name in selection.initial else base[name]
    return torch.addmm(weight.float(), up, down).norm(dim=1)
