"""The model card that goes with each export."""

import re
from pathlib import Path
from typing import NamedTuple

import yaml

from vidtune.config.schema import Config
from vidtune.export.formats import Format

FORMAT_VERSION = 1


class ExportSource(NamedTuple):
    """What an export was made from."""

    step: int
    # "weights" or "ema", and the checksum of their files' checksums.
    weights: str
    checksum: str


def source_of(folder: Path) -> ExportSource | None:
    """None unless the folder has a card of ours."""
    try:
        stored = yaml.safe_load((folder / "README.md").read_text(encoding="utf-8").partition("\n---\n")[0])
        return ExportSource(int(stored["vidtune"]["step"]), stored["vidtune"]["weights"], stored["vidtune"]["checksum"])
    except (OSError, ValueError, TypeError, KeyError, yaml.YAMLError):
        return None


def model_card(config: Config, export: Format, source: ExportSource, usage: list[str], checked: str) -> str:
    parts, lora = export.adapter.parts, export.trained.lora
    header: dict[str, object] = {"library_name": "diffusers", "tags": ["vidtune", *["lora"] * bool(lora)]}
    if parts.commit:
        header["base_model"] = parts.origin
    header["vidtune"] = {"format_version": FORMAT_VERSION, **source._asdict()}
    facts = [f"Base model: {_code(parts.origin)}, part {_code(export.adapter.denoiser)}. Its licence applies."]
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
    lines = ["---", yaml.safe_dump(header).strip(), "---", "", "# Fine-tuned with vidtune", ""]
    lines += [f"- {fact}" for fact in (*facts, checked)]
    return "\n".join([*lines, "", "Load it from inside this folder:", "", "```python", *usage, "```", ""])


def _code(text: str) -> str:
    """A code span that no text can break out of."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {' '.join(text.splitlines())} {fence}"
