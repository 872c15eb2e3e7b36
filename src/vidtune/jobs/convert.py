"""`vidtune convert`: rewrites a model, one of its components or a LoRA in diffusers' format or in ComfyUI's."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

from vidtune.config.schema import Config, ModelConfig
from vidtune.denoiser.experts import trained_adapters
from vidtune.denoiser.precision import DTYPES
from vidtune.errors import UserError
from vidtune.export import conversion
from vidtune.export.formats import COMFYUI_MODEL, public_name
from vidtune.export.lora_conversion import convert_lora
from vidtune.loading.component_files import ComponentFiles
from vidtune.loading.expert_files import file_for_expert
from vidtune.loading.loras import is_lora
from vidtune.loading.loras.merged import MergedLoraParts
from vidtune.loading.original_formats import is_pipeline_folder
from vidtune.loading.releases import assign_components, notes_on_unused_files, nothing_fits, open_all_weights
from vidtune.loading.weight_files import WeightFile
from vidtune.models.adapter import Adapter
from vidtune.models.factory import adapter_around, open_adapter
from vidtune.models.sources import configs_for
from vidtune.utils import console
from vidtune.utils.console import activity


class _Source(NamedTuple):
    """The source, opened as a model.

    Attributes:
        adapter: The adapter around the source's weights.
        models: The names of the models that the source holds.
        is_pipeline: Whether the adapter has all the other components too. If not, they are random, and not written.
    """

    adapter: Adapter
    models: list[str]
    is_pipeline: bool


def run(
    config: Config,
    source: str,
    out: str,
    has_base: bool,
    format: str = "diffusers",
    dtype: str | None = None,
    alpha: float | None = None,
    prefix: str | None = None,
) -> dict[str, object]:
    """Convert `source` to `out`, and return the fields that `--json` prints.

    `has_base` says whether `--base` was given, in which case it is `config.model.path`. The other arguments are the
    values of the flags of those names.
    """
    path, target = Path(source), Path(out)
    conversion.require_vacant(target)
    activity.note(f"converting {source}")
    files = [] if is_pipeline_folder(path) and not has_base else open_all_weights(path)

    # A LoRA's folder may hold it in two dialects, of which the reader of LoRAs chooses one.
    if files and all(map(is_lora, files)):
        _refuse_unused("a LoRA", {"--dtype": dtype, "--prefix": prefix})
        _convert_lora(config.model, path, files, has_base, format, alpha, target)
        return {"out": out, "format": format, "components": ["lora"]}

    _refuse_unused("a model, rather than a LoRA", {"--alpha": alpha})
    if format == "diffusers" and target.suffix == conversion.SINGLE_FILE_SUFFIX:
        raise UserError(f"diffusers' format is a folder, so {out} cannot hold it. Give a folder, or --format comfyui.")
    if format == "comfyui" and config.model.components:
        raise UserError(
            "model.components has no effect with --format comfyui, which writes only a denoiser. "
            "Remove it, and give the denoiser's file as the source."
        )
    if prefix is not None:
        files = [_under_prefix(path, files, prefix)]
    adapter, models, is_pipeline = _open_source(config.model, path, files, has_base, format)
    if format == "comfyui":
        _require_denoisers_for_comfyui(adapter, models, target)
        written = _chosen_denoisers(adapter)
    else:
        written = list(adapter.parts.names) if is_pipeline else models
    _require_loras_written(adapter, written)
    if dtype:
        # The encoders around a denoiser keep their dtype, since a VAE needs more precision than the denoiser does.
        names = adapter.denoisers() if set(models) & set(adapter.denoisers()) else models
        adapter = type(adapter)(conversion.CastParts(adapter.parts, names, DTYPES[dtype]), **config.model.options)
    adapter.parts.say_notes()

    if format == "comfyui":
        _write_for_comfyui(adapter, models, target)
    elif is_pipeline:
        _write_pipeline(adapter, target)
    else:
        _write_models(adapter, models, target)
    return {"out": out, "format": format, "components": written}


def _open_source(model: ModelConfig, path: Path, files: list[WeightFile], has_base: bool, format: str) -> _Source:
    """Open a source that is not a LoRA. `files` is empty for a pipeline in diffusers' format that needs no base."""
    as_model_path = dataclasses.replace(model, path=str(path))
    if not files:
        adapter = open_adapter(as_model_path)
        return _Source(adapter, [name for name in adapter.parts.names if adapter.parts.has_weights(name)], True)

    configs = _open_configs(model, path, files, has_base)
    found = assign_components(files, configs.parts, configs.denoiser, skip=model.components)
    if not found and model.components:
        raise UserError(
            f"{path} holds no component of {configs.parts} that model.components does not replace.\n"
            "Give the file to convert as the source."
        )
    if not found:
        raise nothing_fits(path, files, "component", configs.parts)

    models = [*found, *model.components]
    if not has_base and format == "diffusers" and configs.denoiser in models and len(models) > 1:
        # A denoiser and more is a release, which opens as it does for training.
        return _Source(open_adapter(as_model_path, found), models, True)
    adapter = open_adapter(model, found) if has_base else _open_alone(model, path, found, configs)
    adapter.parts.notes += notes_on_unused_files(files, found.values())
    return _Source(adapter, list(found), has_base)


def _open_alone(model: ModelConfig, path: Path, found: dict[str, WeightFile], configs: Adapter) -> Adapter:
    """Return an adapter in which only the models in `found` have their weights, so that nothing is downloaded."""
    for key, value in {"model.components": model.components, "model.revision": model.revision}.items():
        if value:
            raise UserError(
                f"{key} has no effect, since nothing but the source is written. Remove it, or add --base to write a "
                "whole pipeline."
            )
    parts = ComponentFiles(configs.parts, found)
    if partial := [name for name in found if name in parts.incomplete]:
        raise UserError(
            f"{path} lacks some of the {partial[0]}'s tensors, as a checkpoint does if they were frozen.\n"
            "Give the model that it was trained from with --base, as a folder or a hub id."
        )
    return adapter_around(parts, model)


def _open_configs(model: ModelConfig, path: Path, files: list[WeightFile], has_base: bool) -> Adapter:
    """Return an adapter with the right configs and with random weights."""
    model = dataclasses.replace(model, weights="random", components={}, loras=[])
    return open_adapter(model) if has_base else adapter_around(configs_for(model, path, files), model)


def _chosen_denoisers(adapter: Adapter) -> list[str]:
    """Return the denoiser that `model.options` chooses, or both experts."""
    return [own.denoiser for own in trained_adapters(adapter)]


def _require_denoisers_for_comfyui(adapter: Adapter, models: list[str], out: Path) -> None:
    if adapter.original_name("") is None:
        raise UserError(f"--format comfyui does not know {type(adapter).__name__}'s key names. Use --format diffusers.")
    denoisers = _chosen_denoisers(adapter)
    if not set(denoisers) <= set(models):
        is_other_expert = set(models) & set(adapter.denoisers())
        advice = "Choose its expert with model.options.expert." if is_other_expert else "Use --format diffusers."
        raise UserError(
            f"--format comfyui writes the {' and '.join(denoisers)}, and the source holds only {', '.join(models)}. "
            f"{advice}"
        )
    if len(denoisers) > 1 and out.suffix == conversion.SINGLE_FILE_SUFFIX:
        raise UserError(f"Each expert gets a file of its own, so {out} cannot hold them. Give a folder with --out.")


def _require_loras_written(adapter: Adapter, written: list[str]) -> None:
    """Refuse `model.loras` if it changes none of the models that are written, and note any that are left out."""
    parts = adapter.parts
    if not isinstance(parts, MergedLoraParts):
        return
    left_out = [name for name in parts.changed if name not in written]
    if left_out == parts.changed:
        raise UserError(
            f"model.loras has no effect, since it changes the {left_out[0]}, and only the {' and '.join(written)} "
            "would be written. Remove it, or convert the model that it is for."
        )
    parts.notes += [
        f"The {name} is not written, and so neither is what model.loras changes in it." for name in left_out
    ]


def _write_pipeline(adapter: Adapter, out: Path) -> None:
    conversion.write_untrained(adapter, "merged", out)
    console.say(f"Wrote the whole pipeline to {out}. Load it with:\n")
    console.say(f"    {public_name(adapter.pipeline_class())}.from_pretrained({str(out)!r})")


def _write_models(adapter: Adapter, names: list[str], out: Path) -> None:
    """Write each of these models as a subfolder, and say how to load it."""
    if names == _chosen_denoisers(adapter):
        conversion.write_untrained(adapter, "denoiser", out)
    else:
        conversion.write_components(adapter, names, out)
    console.say(
        f"Wrote the {' and '.join(names)} to {out}. With --base, the result would be a whole pipeline. Load it with:\n"
    )
    for name in names:
        class_name = public_name(adapter.parts.part_class(name))
        console.say(f"    {class_name}.from_pretrained({str(out)!r}, subfolder={name!r})")


def _write_for_comfyui(adapter: Adapter, models: list[str], out: Path) -> None:
    conversion.write_untrained(adapter, "comfyui", out)
    for expert, own in (adapter.experts() or {"": adapter}).items():
        path = out if out.is_file() else out / file_for_expert(COMFYUI_MODEL, expert)
        console.say(f"Wrote the {own.denoiser} to {path}")
    if others := [name for name in models if name not in _chosen_denoisers(adapter)]:
        console.say(f"ComfyUI keeps each model in a file of its own, so these were not written: {', '.join(others)}.")


def _convert_lora(
    model: ModelConfig, path: Path, files: list[WeightFile], has_base: bool, format: str, alpha: float | None, out: Path
) -> None:
    _refuse_unused("a LoRA", {"model.loras": model.loras or None})
    # Only some DoRAs need the base's weights. They are not read, nor downloaded, until then.
    adapter = open_adapter(model) if has_base or model.components else _open_configs(model, path, files, has_base)
    with conversion.writing(out) as draft:
        notes = convert_lora(path, adapter, format, draft, alpha)
    console.say("\n".join([*notes, f"Wrote the LoRA to {out}"]))


def _under_prefix(path: Path, files: list[WeightFile], prefix: str) -> WeightFile:
    """Return the one file with only those of its tensors whose names begin with `prefix`."""
    if len(files) != 1:
        raise UserError(f"--prefix chooses a model within one file, and {path} holds several. Give one of its files.")
    (file,) = files
    prefix = prefix.removesuffix(".") + "."
    shapes = {name: shape for name, shape in file.shapes.items() if name.startswith(prefix)}
    if not shapes:
        roots = sorted({name.partition(".")[0] for name in file})
        raise UserError(f"--prefix {prefix} matches no tensor. The names in {path} begin with {', '.join(roots[:10])}.")
    note = f"Only the tensors under {prefix!r} are read, which leaves out {len(file) - len(shapes)}."
    return dataclasses.replace(file, shapes=shapes, notes=[*file.notes, note])


def _refuse_unused(kind: str, flags: dict[str, object]) -> None:
    for flag, value in flags.items():
        if value is not None:
            raise UserError(f"{flag} has no effect when the source is {kind}. Remove it.")
