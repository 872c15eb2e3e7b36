"""Writes an export's model card (README.md). Its YAML header records the checkpoint and the files, for `contents`."""

import re

import yaml

from vidtune.config.schema import Config, DataConfig
from vidtune.config.validate_data import datasets
from vidtune.export.formats import (
    COMFYUI_MODEL,
    WRITTEN_BASE,
    ComfyLoraFormat,
    ComfyModelFormat,
    ExportFormat,
    LoraFormat,
)
from vidtune.export.layers import describe_layers
from vidtune.export.local_paths import is_local, public_name_of
from vidtune.export.lora import COMFYUI_LORA
from vidtune.export.trained import TrainedWeights
from vidtune.loading.expert_files import expert_name, has_experts

FORMAT_VERSION = 1


def model_card(
    config: Config, export: ExportFormat, trained: TrainedWeights, files: dict[str, int], usage: list[str], verdict: str
) -> str:
    """Return the card's text.

    Args:
        config: The run's config.
        export: The format that was written.
        trained: The weights that were exported.
        files: The size of each of the export's files, by its relative path.
        usage: The lines of Python that load the export.
        verdict: The result of comparing the export with the trained model.
    """
    header = yaml.safe_dump(_header(export, trained, files)).strip()
    lines = ["---", header, "---", "", "# Fine-tuned with vidtune", ""]
    lines += [f"- {fact}" for fact in (*_facts(config, export, trained), verdict)]
    lines += ["", "Load it from inside this folder:", "", "```python", *usage, "```", ""]
    return "\n".join(lines)


def describe_dependence(export: ExportFormat, base: str) -> str:
    """Return sentences that say whether the export needs the files of its base model, which is called `base`."""
    if export.self_contained:
        return "The export is self-contained: it needs no file of the base model, and holds no link to one."
    if not export.adapter.parts.is_stock:
        return (
            "The export is not self-contained: it loads only together with the weights that it was trained from, which "
            f"are not a diffusers pipeline. `vidtune export RUN --format base --out {WRITTEN_BASE}` writes them as "
            "one, for the code below. With `--format merged`, it writes a pipeline that needs no other files."
        )
    return (
        f"The export is not self-contained: it loads only together with its base model, {base}. "
        "`vidtune export` with `--format merged` writes a pipeline that needs no other files."
    )


def advice_for_comfyui(config: Config, export: ExportFormat) -> str | None:
    """Return sentences that name the file for ComfyUI, or None if vidtune writes no such file for this model."""
    adapter = export.adapter
    if adapter.experts():
        return _advice_for_experts(config, export)
    if isinstance(export, ComfyLoraFormat):
        return f"For ComfyUI, put `{COMFYUI_LORA}` in `models/loras/`. Strength 1 there gives these weights."
    if isinstance(export, ComfyModelFormat):
        return f"For ComfyUI, put `{COMFYUI_MODEL}` in `models/diffusion_models/`."
    is_dora = bool(export.trained.lora and export.trained.lora.dora)
    knows_whole_model = adapter.original_name("") is not None
    # Whoever reads the card may have only the export and not the run, so the advice starts from the export's files.
    flags = _convert_flags(config)
    if not isinstance(export, LoraFormat):
        command = f"vidtune convert EXPORT {flags} --out {COMFYUI_MODEL}"
        return f"ComfyUI needs the denoiser as one file, which `{command}` writes." if knows_whole_model else None
    if not (knows_whole_model if is_dora else adapter.original_lora({}) is not None):
        return None
    # A DoRA's magnitudes are translated with the base model's weights, which only `convert` does.
    command = f"vidtune convert {export.file} {flags}{' --base BASE' * is_dora} --out {COMFYUI_LORA}"
    from_run = "" if is_dora else " `vidtune export RUN --format comfyui` writes it too."
    return (
        f"ComfyUI does not know the key names in `{export.file}`, and would sample the base model without it. "
        f"It needs `{COMFYUI_LORA}`, which `{command}` writes.{from_run}"
    )


def _advice_for_experts(config: Config, export: ExportFormat) -> str:
    if isinstance(export, ComfyLoraFormat | ComfyModelFormat):
        files = " and ".join(f"`{share.file}`" for share in export.per_denoiser())
        if isinstance(export, ComfyModelFormat):
            return f"For ComfyUI, put {files} in `models/diffusion_models/`."
        return (
            f"For ComfyUI, put {files} in `models/loras/`, and load each onto the model of the expert that it is named "
            "after. Strength 1 there gives these weights."
        )
    is_dora = isinstance(export, LoraFormat) and bool(export.trained.lora and export.trained.lora.dora)
    command = f"vidtune convert EXPORT {_convert_flags(config)}{' --base BASE' * is_dora} --out comfyui"
    if not isinstance(export, LoraFormat):
        return f"ComfyUI needs each expert as one file, and `{command}` writes both."
    from_run = "" if is_dora else " `vidtune export RUN --format comfyui` writes them too."
    return (
        "ComfyUI does not know the key names in these files, and would sample the base model without them. "
        f"`{command}` writes the two that it needs.{from_run}"
    )


def _convert_flags(config: Config) -> str:
    options = "".join(f" model.options.{key}={value}" for key, value in config.model.options.items() if value)
    return f"--model {config.model.architecture or 'PRESET'}{options} --format comfyui"


def _header(export: ExportFormat, trained: TrainedWeights, files: dict[str, int]) -> dict[str, object]:
    tags = ["vidtune"]
    if export.trained.lora:
        tags.append("lora")
    header: dict[str, object] = {"library_name": "diffusers", "tags": tags}
    parts = export.adapter.parts
    # The hub accepts only one of its own repositories as a base model.
    if parts.commit and not is_local(parts.origin):
        header["base_model"] = parts.origin
    if trigger := export.metadata.get("trigger"):
        header["instance_prompt"] = trigger  # The hub shows this as the model's trigger words.
    header["vidtune"] = {"format_version": FORMAT_VERSION, **trained.source._asdict(), "files": files}
    return header


def _facts(config: Config, export: ExportFormat, trained: TrainedWeights) -> list[str]:
    facts = []
    if trigger := export.metadata.get("trigger"):
        facts.append(f"Trigger: {_code_span(trigger)}. The captions had it in training, so put it in your prompts.")
    base = _code_span(public_name_of(export.adapter.parts.origin))
    shares = export.per_denoiser()
    denoisers = " and ".join(_code_span(share.adapter.denoiser) for share in shares)
    facts.append(f"Base model: {base}, part{'s' * (len(shares) > 1)} {denoisers}. Its license applies.")
    if len(shares) > 1:
        facts.append("Both experts were trained, in one run. Use them together, as the code below does.")
    elif has_experts(export.adapter.parts.names):
        facts.append(f"Only the {expert_name(export.adapter.denoiser)} expert was trained.")
    for name, path in config.model.components.items():
        facts.append(f"Its {_code_span(name)} was replaced with {_code_span(public_name_of(path))}.")
    for entry in config.model.loras:
        merged = _code_span(public_name_of(entry["path"]))
        facts.append(f"The LoRA {merged} was merged into it, at strength {entry['strength']:g}.")
    lora = export.trained.lora
    if lora:
        kind = "DoRA" if lora.dora else "LoRA"
        facts.append(f"{kind} of {lora.describe()}.")
    sizes = dict.fromkeys(_describe_size(data) for data, _ in datasets(config.data))
    facts.append(
        f"Trained with select={config.select.mode} for {trained.source.step} steps of {config.train.batch_size} clips, "
        f"of {', and of '.join(sizes)}."
    )
    facts += [f"These weights are from {trained.describe()}.", *trained.notes]
    facts += describe_layers(export)
    if advice := advice_for_comfyui(config, export):
        facts.append(advice)
    return [*facts, describe_dependence(export, base)]


def _describe_size(data: DataConfig) -> str:
    height, width = data.size
    length = "one frame" if data.frames == 1 else f"up to {data.frames} frames"
    # LTX-Video and SVD are told the frame rate, and the videos of every model play too fast or too slowly at another.
    rate = f" and {data.fps:g} frames a second" if data.fps and data.frames > 1 else ""
    return f"{length} at about {height}×{width}{rate}"


def _code_span(text: str) -> str:
    """Format `text` as Markdown code, in a way that no backtick or newline in it can break out of."""
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * (longest_run + 1)
    return f"{fence} {' '.join(text.splitlines())} {fence}"
