"""Prior preservation: the target of a regularization clip is the base model's own prediction.

The base model is the denoiser that trains, with its LoRA switched off, so no second copy of the weights exists. It gets
the same noisy latents, timestep and conditioning as the training pass that follows. See docs/masks-and-priors.md.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import nn

from vidtune.config.schema import Config
from vidtune.config.validate_data import prior_share
from vidtune.denoiser.added_layers import adds_layers
from vidtune.denoiser.batch import MicroBatch, padding_sample
from vidtune.denoiser.token_routing import routing
from vidtune.errors import UserError
from vidtune.models.adapter import Adapter
from vidtune.types import IS_PRIOR


def require_base_model(config: Config, adapter: Adapter) -> None:
    """Refuse prior preservation if switching the LoRA off would not bring back the base model."""
    select = config.select
    if not prior_share(config.data):
        return
    if select.mode != "lora":
        cause, way_out = f"select={select.mode} changes the base weights", "Use select=lora"
    elif select.modules:
        cause, way_out = "select.modules changes base weights", "Remove select.modules"
    elif adds_layers(adapter):
        cause, way_out = f"{type(adapter).__name__} adds layers that cannot be switched off", "Use another adapter"
    else:
        return
    raise UserError(
        f"data.mix has prior:true, whose target is the model's prediction with the LoRA off. But {cause}, so that "
        f"would need a second copy of the model.\n{way_out}, or remove prior:true to train on those clips as ordinary "
        "data."
    )


def set_prior_targets(
    model: nn.Module, batches: Sequence[MicroBatch], adapter: Adapter, device: torch.device, dtype: torch.dtype
) -> None:
    """Overwrite the `target` of each regularization clip with the base model's prediction.

    Run this through `Backend.evaluate`, which turns off gradients and dropout. It calls the model once for each
    micro-batch that `needs_base_model`, on every rank alike.
    """
    with lora_off(model):
        for batch in batches:
            if not batch.needs_base_model:
                continue
            rows = batch.tensors[IS_PRIOR].nonzero().flatten().tolist()
            if rows:
                # Selecting on the device lets the copies come from pinned memory.
                tensors = {name: torch.stack([one[row] for row in rows]) for name, one in batch.on(device).items()}
            else:
                # Only another rank has such a clip, but a sharded model needs all ranks for each call.
                tensors = MicroBatch([], padding_sample(adapter, adapter.objective())).on(device)
            inputs = adapter.denoiser_inputs(tensors["noisy"], tensors["timestep"], tensors, dtype)
            # Without the same routing, the LoRA would be pushed to make up for the tokens that it does not see.
            with routing(model, adapter, batch.kept_tokens if rows else None, device):
                predictions = adapter.predict(model, inputs, tensors["noisy"].shape)
            target = batch.tensors["target"]
            for row, prediction in zip(rows, predictions, strict=False):
                # The targets wait on the host, like the rest of the step. The copy back is queued behind this one, so
                # the CPU need not wait. Further channels hold a learned variance.
                target[row].copy_(prediction[: target.shape[1]].float().contiguous(), non_blocking=True)


@contextlib.contextmanager
def lora_off(model: nn.Module) -> Iterator[None]:
    """Make the model compute what it would without its LoRA, by scaling each update to 0.

    peft's own switch also changes `requires_grad`, which FSDP and DeepSpeed have already acted on, and the fused layers
    do not consult it. A scale of 0 keeps the order in which modules run, from which ZeRO-3 prefetches.
    """
    layers: list[Any] = [module for module in model.modules() if isinstance(module, LoraLayer)]
    settings = [(layer.scaling, layer.lora_variant) for layer in layers]
    for layer in layers:
        layer.scaling = dict.fromkeys(layer.scaling, 0.0)
        layer.lora_variant = {}  # A DoRA's magnitudes would still rescale the base weights.
    try:
        yield
    finally:
        for layer, (scaling, variant) in zip(layers, settings, strict=True):
            layer.scaling, layer.lora_variant = scaling, variant
