"""`vidtune convert`: rewrites a model, one of its components or a LoRA in diffusers' format or in ComfyUI's."""

import dataclasses
from pathlib import Path

from vidtune.config.schema import Config, ModelConfig
from vidtune.denoiser.precision import DTYPES
from vidtune.errors import UserError
from vidtune.export import conversion
from vidtune.export.formats import COMFYUI_MODEL, public_name
from vidtune.export.lora_conversion import convert_lora
from vidtune.loading.component_files import ComponentFiles
from vidtune.loading.loras import is_lora
from vidtune.loading.original_formats import is_pipeline_folder
from vidtune.loading.releases import assign_components, nothing_fits, open_all_weights
from vidtune.loading.weight_files import WeightFile
from vidtune.models.adapter import Adapter
from vidtune.models.factory import adapter_around, open_adapter
from vidtune.models.sources import configs_for
from vidtune.utils import console
from vidtune.utils.console import activity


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
    if prefix is not None:
        files = [_under_prefix(path, files, prefix)]
    adapter, converted, whole = _open_source(config.model, path, files, has_base, whole_wanted=format == "diffusers")
    if dtype:
        names = [name for name in adapter.denoisers() if whole] or converted
        adapter = type(adapter)(conversion.CastParts(adapter.parts, names, DTYPES[dtype]), **config.model.options)
    adapter.parts.say_notes()

    if format == "comfyui":
        written = _write_for_comfyui(adapter, converted, target)
    else:
        written = _write_for_diffusers(adapter, converted, whole, target)
    return {"out": out, "format": format, "components": written}


def _open_source(
    model: ModelConfig, path: Path, files: list[WeightFile], has_base: bool, whole_wanted: bool
) -> tuple[Adapter, list[str], bool]:
    """Return an adapter with the source's weights, the models that the source holds, and whether there is a pipeline.

    Without `--base`, a source with a single model needs only the preset's bundled configs, so nothing is downloaded.
    """
    if not files:
        adapter = open_adapter(dataclasses.replace(model, path=str(path)))
        return adapter, [name for name in adapter.parts.names if adapter.parts.has_weights(name)], True

    configs = _open_configs(model, path, files, has_base)
    found = assign_components(files, configs.parts, configs.denoiser, skip=model.components)
    if not found:
        raise nothing_fits(path, files, "component", configs.parts)
    if has_base:
        adapter = open_adapter(model, found)
    elif model.components or (len(found) > 1 and whole_wanted):
        if configs.denoiser in found:
            return open_adapter(dataclasses.replace(model, path=str(path)), found), list(found), True
        adapter = open_adapter(model, found)
    else:
        parts = ComponentFiles(configs.parts, found)
        if partial := [name for name in found if name in parts.incomplete]:
            raise UserError(
                f"{path} lacks some of the {partial[0]}'s tensors, as a checkpoint does if they were frozen.\n"
                "Give the model that it was trained from with --base, as a folder or a hub id."
            )
        adapter = adapter_around(parts, model)
    used = {file.path for file in found.values()}
    adapter.parts.notes += [f"{file.path} is not used." for file in files if file.path not in used]
    return adapter, list(found), has_base or bool(model.components)


def _open_configs(model: ModelConfig, path: Path, files: list[WeightFile], has_base: bool) -> Adapter:
    """Return an adapter with the right configs and with random weights."""
    model = dataclasses.replace(model, weights="random", components={}, loras=[])
    return open_adapter(model) if has_base else adapter_around(configs_for(model, path, files), model)


def _write_for_diffusers(adapter: Adapter, converted: list[str], whole: bool, out: Path) -> list[str]:
    """Write the whole pipeline or else the one converted model, say how to load it, and return what was written."""
    parts = adapter.parts
    if whole:
        conversion.write_untrained(adapter, "merged", out)
        console.say(f"Wrote the whole pipeline to {out}. Load it with:\n")
        console.say(f"    {public_name(adapter.pipeline_class())}.from_pretrained({str(out)!r})")
        return list(parts.names)
    (name,) = converted
    if name == adapter.denoiser:
        conversion.write_untrained(adapter, "denoiser", out)
    else:
        conversion.write_component(adapter, name, out)
    console.say(f"Wrote the {name} to {out}. With --base, the result would be a whole pipeline. Load it with:\n")
    console.say(f"    {public_name(parts.part_class(name))}.from_pretrained({str(out)!r}, subfolder={name!r})")
    return [name]


def _write_for_comfyui(adapter: Adapter, converted: list[str], out: Path) -> list[str]:
    if adapter.denoiser not in converted:
        raise UserError(
            f"--format comfyui writes the {adapter.denoiser}, and the source holds only {', '.join(converted)}. "
            "Use --format diffusers."
        )
    if adapter.original_name("") is None:
        raise UserError(f"--format comfyui does not know {type(adapter).__name__}'s key names. Use --format diffusers.")
    conversion.write_untrained(adapter, "comfyui", out)
    console.say(f"Wrote the {adapter.denoiser} to {out if out.is_file() else out / COMFYUI_MODEL}")
    if others := [name for name in converted if name != adapter.denoiser]:
        console.say(f"ComfyUI keeps each model in a file of its own, so these were not written: {', '.join(others)}.")
    return [adapter.denoiser]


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
