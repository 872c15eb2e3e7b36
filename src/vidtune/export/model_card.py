"""The model card (README.md) of an export. Its YAML header also records which checkpoint was exported."""

import re
from pathlib import Path
from typing import NamedTuple

import yaml

from vidtune.config.schema import Config
from vidtune.export.formats import ExportFormat

FORMAT_VERSION = 1


class ExportSource(NamedTuple):
    """The checkpoint that an export was made from. The field names are stored in the card's header.

    Attributes:
        step: The checkpoint's step.
        weights: "weights" for the trained weights, or "ema" for their exponential moving average.
        checksum: A hash of the checksums of those weights' files.
    """

    step: int
    weights: str
    checksum: str


def model_card(config: Config, export: ExportFormat, source: ExportSource, usage: list[str], verdict: str) -> str:
    """Return the card's text. `usage` is the Python that loads the export, and `verdict` the result of its check."""
    header = yaml.safe_dump(_header(export, source)).strip()
    lines = ["---", header, "---", "", "# Fine-tuned with vidtune", ""]
    lines += [f"- {fact}" for fact in (*_facts(config, export, source), verdict)]
    lines += ["", "Load it from inside this folder:", "", "```python", *usage, "```", ""]
    return "\n".join(lines)


def read_source(folder: Path) -> ExportSource | None:
    """Return what the export in `folder` was made from, or None unless it has a card that vidtune wrote."""
    try:
        header, _, _ = (folder / "README.md").read_text(encoding="utf-8").partition("\n---\n")
        stored = yaml.safe_load(header)["vidtune"]
        return ExportSource(int(stored["step"]), stored["weights"], stored["checksum"])
    except (OSError, ValueError, TypeError, KeyError, yaml.YAMLError):
        return None


def _header(export: ExportFormat, source: ExportSource) -> dict[str, object]:
    tags = ["vidtune"]
    if export.trained.lora:
        tags.append("lora")
    header: dict[str, object] = {"library_name": "diffusers", "tags": tags}
    parts = export.adapter.parts
    if parts.commit:  # The hub accepts only one of its own repositories as a base model.
        header["base_model"] = parts.origin
    header["vidtune"] = {"format_version": FORMAT_VERSION, **source._asdict()}
    return header


def _facts(config: Config, export: ExportFormat, source: ExportSource) -> list[str]:
    base = _code_span(export.adapter.parts.origin)
    facts = [f"Base model: {base}, part {_code_span(export.adapter.denoiser)}. Its licence applies."]
    lora = export.trained.lora
    if lora:
        kind = "DoRA" if lora.dora else "LoRA"
        scaling = "rank-stabilised, " if lora.rslora else ""
        facts.append(f"{kind} of rank {lora.rank} and alpha {lora.alpha:g} ({scaling}scale {lora.scale:g}).")
    height, width = config.data.size
    facts.append(
        f"Trained with select={config.select.mode} for {source.step} steps of {config.train.batch_size} clips, "
        f"of up to {config.data.frames} frames at about {height}×{width}."
    )
    if source.weights == "ema":
        facts.append("These are the exponential moving average of the trained weights.")
    return facts


def _code_span(text: str) -> str:
    """Format `text` as Markdown code, in a way that no backtick or newline in it can break out of."""
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * (longest_run + 1)
    return f"{fence} {' '.join(text.splitlines())} {fence}"
