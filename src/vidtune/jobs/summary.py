"""What a training run says about itself before its first step."""

import re
from collections import Counter

from torch import nn

from vidtune import console
from vidtune.config.schema import Config
from vidtune.selection.resolve import Selection

_ROWS = 10


def describe_selection(config: Config, model: nn.Module, selection: Selection) -> dict[str, int]:
    """Prints what trains, from the empty model. Returns the counts."""
    sizes: Counter[tuple[str, str, float]] = Counter()
    parameters = dict(model.named_parameters())
    for name in selection.parameters:
        sizes[_family(name), "full", selection.rate(name) or config.optim.lr] += parameters[name].numel()
    if lora := selection.lora:
        kind = f"{'DoRA' if lora.dora else 'LoRA'} {lora.rank}"
        for name in lora.targets:
            rows, columns = parameters[f"{name}.weight"].shape
            size = lora.rank * (rows + columns) + rows * lora.dora
            sizes[_family(name), kind, selection.rate(name) or config.optim.lr] += size
    trained, base = sizes.total(), sum(parameter.numel() for parameter in parameters.values())
    console.say(f"Training: {trained:,} parameters, {trained / base:.1%} of the denoiser's {base:,}")
    table = [(name, kind, f"{size:,}", f"{rate:g}") for (name, kind, rate), size in sizes.most_common(_ROWS)]
    if rest := sizes.most_common()[_ROWS:]:
        table.append((f"{len(rest)} more", "", f"{sum(size for _, size in rest):,}", ""))
    console.table(("modules", "as", "parameters", "lr"), table)
    for note in selection.notes:
        console.say(note)
    return {"trainable_parameters": trained, "denoiser_parameters": base}


def _family(name: str) -> str:
    """`blocks.3.attn1.to_q.weight` is counted under `blocks.*.attn1`."""
    if inner := re.search(r"(\w*(?:blocks|resnets))\.\d+\.(?!.*(?:blocks|resnets|attentions)\.\d)(\w+)", name):
        return f"{inner[1]}.*.{inner[2]}"
    return name.partition(".")[0]
