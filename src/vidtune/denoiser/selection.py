"""What a training run says about itself before its first step."""

import dataclasses
import difflib
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn

from vidtune.config.patterns import Rule, parse_rules
from vidtune.config.schema import Config, SelectConfig
from vidtune.denoiser.lora import Lora, read_lora, require_fit, target_of
from vidtune.errors import UserError, require_choice
from vidtune.models.adapter import Adapter
from vidtune.utils import console

Rates = dict[str, float | None]


@dataclass
class Selection:
    # The base model's parameters that train.
    parameters: list[str]
    lora: Lora | None = None
    # Learning rates other than the run's, by parameter or adapted module.
    rates: Rates = field(default_factory=dict)
    # Values to start from, by stored name.
    initial: Mapping[str, torch.Tensor] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def rate(self, name: str) -> float | None:
        return self.rates.get(target_of(name) or name)


def resolve_selection(config: SelectConfig, adapter: Adapter, model: nn.Module) -> Selection:
    names = [name for name, _ in model.named_parameters()]
    chooser = _Chooser(config, adapter, names)
    if config.mode == "lora":
        selection = _resolve_lora(config, adapter, model, chooser)
    else:
        rules, notes = parse_rules("select.patterns", config.patterns), []
        if config.mode == "temporal":
            require_choice("select.group", config.group, adapter.groups)
            group = adapter.groups[str(config.group)]
            rules, notes = [Rule(group.pattern)], [f"select=temporal trains {group.description}."]
        rates = chooser.choose("select.patterns", rules or [Rule(".")], names, "parameter")
        selection = Selection(list(rates), rates=rates, notes=notes)
    chooser.require_exclusions_used()
    if chooser.inert:
        selection.notes.append(
            f"{len(chooser.inert)} left frozen that cannot affect the output, as {chooser.inert[0]}."
        )
    return selection


def _resolve_lora(config: SelectConfig, adapter: Adapter, model: nn.Module, chooser: "_Chooser") -> Selection:
    layers = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    modules = chooser.choose(
        "select.modules", parse_rules("select.modules", config.modules), chooser.names, "parameter"
    )
    if config.init is not None:
        lora, initial = read_lora(Path(config.init), adapter.pipeline_class())
        require_fit(f"select.init={config.init}", lora, initial, model)
        selection = Selection(list(modules), dataclasses.replace(lora, dropout=config.dropout), modules, initial)
    else:
        rules = parse_rules("select.patterns", config.patterns) or [Rule(adapter.lora_targets)]
        rates = chooser.choose("select.patterns", rules, layers, "linear layer")
        # A layer that trains in full has no use for an adapter as well.
        rates = {name: rate for name, rate in rates.items() if f"{name}.weight" not in modules}
        if not rates:
            raise UserError("select.modules trains every LoRA target in full. Narrow it, or use select=regex.")
        assert config.rank and config.alpha
        lora = Lora(list(rates), config.rank, config.alpha, config.dropout, config.dora, config.rslora)
        selection = Selection(list(modules), lora, rates | modules)
    return selection


class _Chooser:
    def __init__(self, config: SelectConfig, adapter: Adapter, names: list[str]) -> None:
        self.names = names
        self.inert: list[str] = []
        self._inert_pattern = adapter.inert()
        self._exclusions = dict.fromkeys(config.exclude, False)

    def choose(self, key: str, rules: list[Rule], names: list[str], noun: str) -> Rates:
        """The matching names, each with the rate of the first rule that matches it."""
        chosen: Rates = {}
        for rule in rules:
            for pattern in (rule.pattern, *rule.exclude):
                if not any(re.search(pattern, name) for name in names):
                    raise UserError(f"{key}: '{pattern}' matches no {noun}. Nearest: {_nearest(pattern, names)}.")
            matches = [name for name in names if rule.matches(name) and not self._left_out(name)]
            if not matches:
                raise UserError(f"{key}: all that '{rule.pattern}' matches is excluded or cannot affect the output.")
            if rule.lr is not None and all(name in chosen for name in matches):
                raise UserError(f"{key}: earlier patterns take all that '{rule.pattern}' matches. Put it first.")
            chosen = dict.fromkeys(matches, rule.lr) | chosen
        return {name: chosen[name] for name in names if name in chosen}

    def _left_out(self, name: str) -> bool:
        excluding = [pattern for pattern in self._exclusions if re.search(pattern, name)]
        self._exclusions |= dict.fromkeys(excluding, True)
        inert = not excluding and bool(self._inert_pattern and re.search(self._inert_pattern, name))
        if inert and name not in self.inert:
            self.inert.append(name)
        return inert or bool(excluding)

    def require_exclusions_used(self) -> None:
        for pattern, used in self._exclusions.items():
            if not used:
                nearest = _nearest(pattern, self.names)
                raise UserError(f"select.exclude: '{pattern}' matches nothing that is selected. Nearest: {nearest}.")


def _nearest(pattern: str, names: Iterable[str]) -> str:
    """A pattern usually means a piece of a name, so each name is scored by its best run of components."""
    text = re.sub(r"[\\^$()*+?]", "", pattern).strip(".")
    width = text.count(".") + 1

    def likeness(name: str) -> float:
        pieces = name.split(".")
        runs = (".".join(pieces[start : start + width]) for start in range(len(pieces)))
        return max(difflib.SequenceMatcher(None, text, run).ratio() for run in runs)

    one_of_each: dict[str, str] = {}
    for name in names:
        one_of_each.setdefault(re.sub(r"\.\d+\.", ".N.", name), name)
    return ", ".join(sorted(one_of_each.values(), key=likeness, reverse=True)[:3])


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
