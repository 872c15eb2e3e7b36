"""Writes a LoRA from any trainer in diffusers' format or in ComfyUI's, for `vidtune convert`."""

import functools
from collections.abc import Callable
from pathlib import Path

from torch import Tensor, nn

from vidtune.denoiser.existing_lora import as_peft, layer_of, why_not_peft, without_zero_differences
from vidtune.denoiser.lora import FILE_NAME
from vidtune.errors import UserError
from vidtune.export.local_paths import public_name_of
from vidtune.export.lora import COMFYUI_LORA, write_comfyui_lora, write_lora
from vidtune.loading.expert_files import expert_metadata, expert_name, file_for_expert, named_expert
from vidtune.loading.loras import Update, open_loras
from vidtune.loading.loras.keys import TEXT_ENCODER
from vidtune.loading.loras.updates import DIFFERENCE
from vidtune.loading.parts import Weights
from vidtune.models.adapter import Adapter

# The ends of ComfyUI's keys, for the roles that it does not call by their own names.
_COMFYUI_ENDINGS = {"down": "lora_A.weight", "up": "lora_B.weight"}
# Each method has one of these factors, and ΔW is proportional to it.
_TAKES_THE_SCALE = ("up", "lokr_w1", "lokr_w1_a", "hada_w1_a")


def convert_lora(source: Path, adapter: Adapter, format: str, folder: Path, alpha: float | None = None) -> list[str]:
    """Write the LoRA at `source` so that the format's loader applies it at the strength that it was trained with.

    Args:
        source: The LoRA's file or folder.
        adapter: The adapter around the model that it was trained on. The model's weights are read only to translate a
            DoRA's magnitudes between peft's definition and ComfyUI's.
        format: "diffusers" or "comfyui".
        folder: An empty folder. A pair of LoRAs keeps the experts' names in those of its files. One file for both
            experts does so with `expert=both`, and otherwise gets a subfolder for each, with the component's name.
        alpha: The alpha of the layers that record none.

    Returns:
        Sentences for the user, which say what was written and what was assumed.

    Raises:
        UserError: The LoRA does not fit the model, or the format cannot hold it.
    """
    parts = adapter.parts
    if format == "comfyui" and adapter.original_lora({}) is None:
        raise UserError(f"--format comfyui does not know {type(adapter).__name__}'s key names. Use --format diffusers.")
    # A DoRA is translated with its own expert's weights, so the file's name counts where the choice is left open.
    named = named_expert(source) if adapter.experts() else None
    files = open_loras(source, parts.names, [named or adapter.denoiser], alpha, "--alpha")
    if TEXT_ENCODER in files:
        raise UserError(
            f"{source} also adapts the text encoder, as in {files[TEXT_ENCODER].first_key(TEXT_ENCODER)}, and a "
            "converted LoRA is for the denoiser alone. To train on it, give it in model.loras."
        )
    is_pair = len({file.path for file in files.values()}) > 1 or bool(len(files) > 1 and adapter.experts())

    def open_pretrained(component: str, model: nn.Module) -> Weights:
        if parts.is_random:
            raise UserError(
                f"{source} is a DoRA, whose magnitudes can be translated only with the weights that it was trained on. "
                "Give that model with --base."
            )
        return parts.weights(component, model)

    written = []
    for component, file in files.items():
        model = parts.empty(component)
        updates = file.updates(component, model)
        pretrained = functools.cache(functools.partial(open_pretrained, component, model))
        out = folder / component if len(files) > 1 and not is_pair else folder
        out.mkdir(exist_ok=True)
        name = COMFYUI_LORA if format == "comfyui" else FILE_NAME
        path = out / file_for_expert(name, expert_name(component) if is_pair else None)
        metadata = {"base_model": public_name_of(parts.origin)}
        if is_pair or named or file.names_experts or file.recorded_expert:
            metadata |= expert_metadata(component, parts.names)
        if format == "comfyui":
            tensors = _comfyui_tensors(updates, model, pretrained)
            write_comfyui_lora(path, tensors, adapter, metadata)
        else:
            changes = without_zero_differences(updates)
            _require_peft(file.path, adapter, changes, model)
            write_lora(path, *as_peft(changes, pretrained), adapter, metadata)
        count = len({update.parameter for update in updates})
        written.append(f"{path.relative_to(folder)} changes {count} tensors of {component}.")
    return [*written, *dict.fromkeys(note for file in files.values() for note in file.notes)]


def _require_peft(source: Path, adapter: Adapter, updates: list[Update], model: nn.Module) -> None:
    if reason := why_not_peft(updates, model):
        comfyui = "" if adapter.original_name("") is None else "Use --format comfyui, which can. "
        raise UserError(
            f"{source} {reason}, so diffusers' LoRA format cannot hold it.\n"
            f"{comfyui}To train on it, give it in model.loras."
        )


def _comfyui_tensors(updates: list[Update], model: nn.Module, pretrained: Callable[[], Weights]) -> dict[str, Tensor]:
    """Return the tensors with ComfyUI's endings on diffusers' layer names, and with each scale folded in."""
    tensors = {}
    for update in updates:
        layer = layer_of(update)
        if update.method == DIFFERENCE:
            endings = {f"{layer}.weight": f"{layer}.diff", f"{layer}.bias": f"{layer}.diff_b"}
            # ComfyUI has no `diff_m`, but reads a `diff` after the whole name of any other parameter.
            key = endings.get(update.parameter, f"{update.parameter}.diff")
            tensors[key] = update.tensor("diff").reshape(model.get_parameter(update.parameter).shape) * update.scale
            continue
        for role in update.keys:
            if role == "magnitude":
                tensors[f"{layer}.dora_scale"] = update.comfyui_magnitudes(pretrained()[update.parameter])
            else:
                scale = update.scale if role in _TAKES_THE_SCALE else 1
                tensors[f"{layer}.{_COMFYUI_ENDINGS.get(role, role)}"] = update.tensor(role) * scale
    return tensors
