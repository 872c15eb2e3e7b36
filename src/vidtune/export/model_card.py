"""Writes an export's model card (README.md). Its YAML header records the checkpoint and the files, for `contents`."""

import re
from pathlib import Path

import yaml

from vidtune.config.schema import Config
from vidtune.export.contents import ExportSource
from vidtune.export.formats import WRITTEN_BASE, ExportFormat, LoraFormat

FORMAT_VERSION = 1


def model_card(
    config: Config, export: ExportFormat, source: ExportSource, files: dict[str, int], usage: list[str], verdict: str
) -> str:
    """Return the card's text.

    Args:
        config: The run's config.
        export: The format that was written.
        source: The checkpoint that was exported.
        files: The size of each of the export's files, by its relative path.
        usage: The lines of Python that load the export.
        verdict: The result of comparing the export with the trained model.
    """
    header = yaml.safe_dump(_header(export, source, files)).strip()
    lines = ["---", header, "---", "", "# Fine-tuned with vidtune", ""]
    lines += [f"- {fact}" for fact in (*_facts(config, export, source), verdict)]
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


def advice_for_comfyui(export: ExportFormat) -> str | None:
    """Return a warning if this is a LoRA in diffusers' names of a model that ComfyUI knows by other names."""
    if type(export) is not LoraFormat or export.adapter.original_lora({}) is None:
        return None
    assert export.trained.lora
    format = "merged" if export.trained.lora.dora else "comfyui"
    return (
        "ComfyUI does not know this file's key names, and would sample the base model without it. "
        f"For ComfyUI, use `vidtune export` with `--format {format}`."
    )


def _header(export: ExportFormat, source: ExportSource, files: dict[str, int]) -> dict[str, object]:
    tags = ["vidtune"]
    if export.trained.lora:
        tags.append("lora")
    header: dict[str, object] = {"library_name": "diffusers", "tags": tags}
    parts = export.adapter.parts
    # The hub accepts only one of its own repositories as a base model.
    if parts.commit and not Path(parts.origin).is_absolute():
        header["base_model"] = parts.origin
    header["vidtune"] = {"format_version": FORMAT_VERSION, **source._asdict(), "files": files}
    return header


def _facts(config: Config, export: ExportFormat, source: ExportSource) -> list[str]:
    base = _code_span(export.adapter.parts.origin)
    facts = [f"Base model: {base}, part {_code_span(export.adapter.denoiser)}. Its licence applies."]
    for name, path in config.model.components.items():
        facts.append(f"Its {_code_span(name)} was replaced with {_code_span(path)}.")
    for entry in config.model.loras:
        facts.append(f"The LoRA {_code_span(entry['path'])} was merged into it, at strength {entry['strength']:g}.")
    lora = export.trained.lora
    if lora:
        kind = "DoRA" if lora.dora else "LoRA"
        facts.append(f"{kind} of {lora.describe()}.")
    height, width = config.data.size
    facts.append(
        f"Trained with select={config.select.mode} for {source.step} steps of {config.train.batch_size} clips, "
        f"of up to {config.data.frames} frames at about {height}×{width}."
    )
    if source.weights == "ema":
        facts.append("These are the exponential moving average of the trained weights.")
    if advice := advice_for_comfyui(export):
        facts.append(advice)
    return [*facts, describe_dependence(export, base)]


def _code_span(text: str) -> str:
    """Format `text` as Markdown code, in a way that no backtick or newline in it can break out of."""
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * (longest_run + 1)
    return f"{fence} {' '.join(text.splitlines())} {fence}"
