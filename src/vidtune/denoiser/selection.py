"""Which parts of the denoiser train (`select`): from the config's patterns to names, and the table that shows them."""

import dataclasses
import difflib
import functools
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn

from vidtune.config.patterns import Rule, parse_rules
from vidtune.config.schema import Config, SelectConfig
from vidtune.denoiser.existing_lora import as_peft, layer_of, why_not_peft, without_zero_differences
from vidtune.denoiser.lora import Lora, target_of
from vidtune.errors import UserError, require_choice
from vidtune.loading.expert_files import expert_name, has_experts, named_expert, pair_in, pair_of
from vidtune.loading.loras import LoraFile
from vidtune.loading.loras.keys import TEXT_ENCODER
from vidtune.loading.loras.pairs import require_expert
from vidtune.models.adapter import Adapter, Group
from vidtune.utils import console

# A learning rate for each parameter or adapted layer, by name. None stands for `optim.lr`.
LearningRates = dict[str, float | None]

_TABLE_ROWS = 10


@dataclass
class Selection:
    """What a run trains.

    Attributes:
        parameters: The names of the base model's parameters that train in full.
        lora: The LoRA that is added and trained, if there is one.
        rates: The learning rates that the patterns set, by parameter or by adapted layer.
        initial: Values to start from in place of the pretrained or freshly initialized ones, by stored name.
        notes: Sentences to show the user beneath the table of what trains.
        added: The values of the layers that the adapter or the loss adds, by stored name. It is empty for layers that
            are to be initialized, and None for the base model, which has none.
    """

    parameters: list[str]
    lora: Lora | None = None
    rates: LearningRates = field(default_factory=dict)
    initial: Mapping[str, torch.Tensor] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    added: Mapping[str, torch.Tensor] | None = None

    def learning_rate(self, name: str) -> float | None:
        """Return the learning rate of the parameter with this stored name, or None if it uses `optim.lr`."""
        return self.rates.get(target_of(name) or name)


def resolve_selection(
    config: SelectConfig,
    adapter: Adapter,
    model: nn.Module,
    resumed: Lora | None = None,
    with_other_expert: bool = False,
) -> Selection:
    """Apply the `select` settings to the denoiser, which may be on the meta device and is not changed.

    A pattern or an exclusion that has no effect raises a `UserError`, since it is most likely a mistake.

    `resumed` is the LoRA of the checkpoint that the job resumes from. It takes the place of `select.init`, so that a
    run goes on as it began even if that file has been replaced since. `with_other_expert` says that the denoiser is one
    of two that train in this run, so that `select.init` has to hold a LoRA for each.
    """
    parameter_names = [name for name, _ in model.named_parameters()]
    matcher = _NameMatcher(parameter_names, config.exclude, adapter.inert())
    if config.mode == "lora":
        continued = None
        if config.init is not None:
            continued = (
                Selection([], resumed)
                if resumed
                else _continue_lora(config, adapter, model, matcher, with_other_expert)
            )
        selection = _select_lora(config, adapter, model, matcher, continued)
    else:
        selection = _select_parameters(config, adapter, matcher)
    matcher.require_exclusions_used()
    if matcher.inert:
        selection.notes.append(
            f"{len(matcher.inert)} left frozen that cannot affect the output, as {matcher.inert[0]}."
        )
    selection.added = {}
    return selection


def _select_parameters(config: SelectConfig, adapter: Adapter, matcher: "_NameMatcher") -> Selection:
    """Select parameters to train in full: a named group, those that the patterns match, or else all of them."""
    rules = parse_rules("select.patterns", config.patterns) or [Rule(".")]
    notes = []
    if group := _chosen_group(config, adapter):
        rules = [Rule(group.pattern)]
        notes.append(f"select={config.mode} trains {group.description}.{_other_groups(config, adapter)}")
    rates = matcher.match("select.patterns", rules, matcher.parameter_names, "parameter")
    return Selection(list(rates), rates=rates, notes=notes)


def _chosen_group(config: SelectConfig, adapter: Adapter) -> Group | None:
    if config.group is None:
        return None
    require_choice("select.group", config.group, adapter.groups)
    return adapter.groups[config.group]


def _other_groups(config: SelectConfig, adapter: Adapter) -> str:
    """Return a sentence that names the other groups, since a preset may have chosen this one for the user."""
    others = [name for name in adapter.groups if name != config.group]
    if config.mode == "temporal" or not others:
        return ""
    return f" That is select.group={config.group}. The other groups are {', '.join(others)}."


def _select_lora(
    config: SelectConfig, adapter: Adapter, model: nn.Module, matcher: "_NameMatcher", continued: Selection | None
) -> Selection:
    """Select a LoRA, new or `continued`, and the parameters that `select.modules` trains beside it."""
    full_rules = parse_rules("select.modules", config.modules)
    full_rates = matcher.match("select.modules", full_rules, matcher.parameter_names, "parameter")

    if continued:
        return dataclasses.replace(continued, parameters=list(full_rates), rates=full_rates)

    layer_names = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    notes = []
    if group := _chosen_group(config, adapter):
        layer_names = [name for name in layer_names if re.search(group.pattern, f"{name}.weight")]
        notes.append(f"select=lora adapts {group.description}.{_other_groups(config, adapter)}")
    lora_rules = parse_rules("select.patterns", config.patterns) or [Rule(adapter.lora_targets)]
    matched = matcher.match("select.patterns", lora_rules, layer_names, "linear layer")
    # A layer that trains in full has no use for a LoRA as well.
    lora_rates = {name: lr for name, lr in matched.items() if f"{name}.weight" not in full_rates}
    if not lora_rates:
        raise UserError("select.modules trains every LoRA target in full. Narrow it, or use select=regex.")
    assert config.rank and config.alpha
    lora = Lora(list(lora_rates), config.rank, config.alpha, config.dropout, config.dora, config.rslora)
    return Selection(list(full_rates), lora, lora_rates | full_rates, notes=notes)


def _continue_lora(
    config: SelectConfig, adapter: Adapter, model: nn.Module, matcher: "_NameMatcher", with_other_expert: bool
) -> Selection:
    """Select the LoRA in `select.init`, with its own layers, ranks and alphas, and its tensors to start from."""
    source = f"select.init={config.init}"
    denoiser = adapter.denoiser
    path = Path(str(config.init))
    pair = {}
    if has_experts(adapter.parts.names):
        # One file of a pair stands for both, since a run's loras/ holds the pairs of many steps.
        pair = pair_in(path) or (pair_of(path) if with_other_expert else {})
    file = _open_init(pair.get(denoiser, path), config, adapter, model)
    if pair:
        require_expert(file, denoiser)
    file.require_components(adapter.parts.names)
    way_out = "Give it in model.loras instead, which merges all of it into the base model, and train a new LoRA on top."
    if TEXT_ENCODER in file.components:
        example = file.first_key(TEXT_ENCODER)
        raise UserError(f"{source} also adapts the text encoder, which never trains, as in {example}.\n{way_out}")
    if denoiser not in file.components:
        raise UserError(
            f"{source} is for {file.components[0]}, and this run trains {denoiser}. "
            "Choose its expert with model.options.expert."
        )

    updates = without_zero_differences(file.updates(denoiser, model))
    # Other trainers adapt even layers that cannot affect the output. DDP would wait in vain for their gradients.
    updates = [update for update in updates if not matcher.is_inert(layer_of(update))]
    if reason := why_not_peft(updates, model):
        raise UserError(f"{source} {reason}, so it cannot be continued.\n{way_out}")
    lora, initial = as_peft(updates, lambda: adapter.parts.weights(denoiser, adapter.parts.empty(denoiser)))

    notes = [f"Continuing {file.path}, which has {lora.describe()}.", *file.notes]
    if has_experts(adapter.parts.names) and not pair:
        notes += _notes_on_expert(file, denoiser, with_other_expert)
    return Selection([], dataclasses.replace(lora, dropout=config.dropout), initial=initial, notes=notes)


def _notes_on_expert(file: LoraFile, denoiser: str, with_other_expert: bool) -> list[str]:
    """Say how a lone file is used in a model with two experts. Refuse one expert's file for a run of both."""
    if file.names_experts:
        unused = [] if with_other_expert else [other for other in file.components if other != denoiser]
        return [
            f"Its layers for {name} are not used. Continue them in a run that trains that expert." for name in unused
        ]
    meant_for = file.recorded_expert or named_expert(file.path)
    if meant_for is None:
        return ["It does not say which expert it is for, so both start from it."] if with_other_expert else []
    if with_other_expert:
        raise UserError(
            f"select.init={file.path} is for the {expert_name(meant_for)} expert only, and this run trains both.\n"
            "Give a folder that holds only the two files, with high_noise and low_noise in their names. To continue "
            f"this one alone, use model.options.expert={expert_name(meant_for)}."
        )
    if meant_for == denoiser:
        return []
    return [
        f"Warning: it is for the {expert_name(meant_for)} expert, and this run trains the {expert_name(denoiser)} one. "
        "model.options.expert chooses which."
    ]


def _open_init(path: Path, config: SelectConfig, adapter: Adapter, model: nn.Module) -> LoraFile:
    """Open `select.init`. vidtune has no key tables for an outside family, so its pipeline may translate the file."""
    open_file = functools.partial(LoraFile, path, adapter.denoiser, config.alpha, "select.alpha")
    convert = getattr(adapter.pipeline_class(), "lora_state_dict", None)
    if convert is None or type(adapter).__module__.startswith("vidtune."):
        return open_file()
    try:
        file = open_file()
        if adapter.denoiser in file.components:
            file.updates(adapter.denoiser, model)
        return file
    except UserError as error:
        try:
            return open_file(convert)
        except (ValueError, KeyError):
            raise error from None


class _NameMatcher:
    """Matches rules against names, leaving out what `select.exclude` lists and what cannot affect the output."""

    def __init__(self, parameter_names: list[str], exclusions: list[str], inert_pattern: str | None) -> None:
        self.parameter_names = parameter_names
        self._exclusions = exclusions
        self._inert_pattern = inert_pattern
        self._used_exclusions: set[str] = set()
        # The names that a rule matched, but that cannot affect the output.
        self.inert: list[str] = []

    def match(self, key: str, rules: list[Rule], names: list[str], noun: str) -> LearningRates:
        """Return the matching names in their given order, each with the learning rate of the first rule to match it.

        Errors name the config `key` that the rules come from, and use `noun` for one of the names.
        """
        rates: LearningRates = {}
        for rule in rules:
            for pattern in (rule.pattern, *rule.exclude):
                if not any(re.search(pattern, name) for name in names):
                    raise UserError(f"{key}: '{pattern}' matches no {noun}. Nearest: {_nearest(pattern, names)}.")
            matches = [name for name in names if rule.matches(name) and not self._leave_out(name)]
            if not matches:
                raise UserError(f"{key}: all that '{rule.pattern}' matches is excluded or cannot affect the output.")
            if rule.lr is not None and all(name in rates for name in matches):
                raise UserError(f"{key}: earlier patterns take all that '{rule.pattern}' matches. Put it first.")
            for name in matches:
                rates.setdefault(name, rule.lr)
        return {name: rates[name] for name in names if name in rates}

    def require_exclusions_used(self) -> None:
        """Raise a `UserError` if a pattern of `select.exclude` has left nothing out."""
        for pattern in self._exclusions:
            if pattern not in self._used_exclusions:
                nearest = _nearest(pattern, self.parameter_names)
                raise UserError(f"select.exclude: '{pattern}' matches nothing that is selected. Nearest: {nearest}.")

    def _leave_out(self, name: str) -> bool:
        """Return whether a matched name must stay frozen, and note the reason."""
        excluded_by = [pattern for pattern in self._exclusions if re.search(pattern, name)]
        if excluded_by:
            self._used_exclusions.update(excluded_by)
            return True
        return self.is_inert(name)

    def is_inert(self, name: str) -> bool:
        """Return whether a name cannot affect the output, and note it if so."""
        if self._inert_pattern and re.search(self._inert_pattern, name):
            if name not in self.inert:
                self.inert.append(name)
            return True
        return False


def _nearest(pattern: str, names: Iterable[str]) -> str:
    """List the three names that are most like `pattern`, for an error message.

    A pattern usually means a part of a name, so each name is scored by its best run of dotted components.
    """
    text = re.sub(r"[\\^$()*+?]", "", pattern).strip(".")
    run_length = text.count(".") + 1

    def similarity(name: str) -> float:
        components = name.split(".")
        runs = (".".join(components[start : start + run_length]) for start in range(len(components)))
        return max(difflib.SequenceMatcher(None, text, run).ratio() for run in runs)

    # Of the names that differ only in a block's number, the first stands for all.
    distinct: dict[str, str] = {}
    for name in names:
        distinct.setdefault(re.sub(r"\.\d+\.", ".N.", name), name)
    return ", ".join(sorted(distinct.values(), key=similarity, reverse=True)[:3])


def describe_selection(config: Config, model: nn.Module, selection: Selection) -> dict[str, int]:
    """Print a table of what trains, and return the counts `trainable_parameters` and `denoiser_parameters`.

    `model` is the denoiser before any LoRA is added, and may be on the meta device. If it is a `ModuleDict` of experts,
    each row counts them together.
    """
    parameters = dict(model.named_parameters())
    of_experts = isinstance(model, nn.ModuleDict)
    sizes = _count_trainable(parameters, selection, config.optim.lr, of_experts)
    trainable = sizes.total()
    total = sum(parameter.numel() for parameter in parameters.values())
    owner = "experts'" if of_experts else "denoiser's"
    console.say(f"Training: {trainable:,} parameters, {trainable / total:.1%} of the {owner} {total:,}")

    ranked = sizes.most_common()
    rows = [(modules, method, f"{size:,}", f"{lr:g}") for (modules, method, lr), size in ranked[:_TABLE_ROWS]]
    other_sizes = [size for _, size in ranked[_TABLE_ROWS:]]
    if other_sizes:
        rows.append((f"{len(other_sizes)} more", "", f"{sum(other_sizes):,}", ""))
    console.table(("modules", "as", "parameters", "lr"), rows)
    for note in selection.notes:
        console.say(note)
    return {"trainable_parameters": trainable, "denoiser_parameters": total}


def _count_trainable(
    parameters: Mapping[str, nn.Parameter], selection: Selection, default_lr: float, of_experts: bool
) -> Counter[tuple[str, str, float]]:
    """Count the trainable parameters in each row of the table, which is keyed by (modules, method, learning rate)."""

    def label(name: str) -> str:
        return _row_label(name.partition(".")[2] if of_experts else name)

    sizes: Counter[tuple[str, str, float]] = Counter()
    for name in selection.parameters:
        sizes[label(name), "full", selection.learning_rate(name) or default_lr] += parameters[name].numel()
    lora = selection.lora
    if lora is not None:
        for name in lora.targets:
            rank = lora.rank_of(name)
            method = f"DoRA {rank}" if lora.dora else f"LoRA {rank}"
            out_features, in_features = parameters[f"{name}.weight"].shape
            size = rank * (out_features + in_features)
            if lora.dora:
                size += out_features
            sizes[label(name), method, selection.learning_rate(name) or default_lr] += size
    return sizes


def _row_label(name: str) -> str:
    """Return the modules under which a name is counted: `blocks.*.attn1` for `blocks.3.attn1.to_q.weight`."""
    # The lookahead finds the innermost numbered list, since such lists may be nested.
    match = re.search(r"(\w*(?:blocks|resnets))\.\d+\.(?!.*(?:blocks|resnets|attentions)\.\d)(\w+)", name)
    if match:
        return f"{match[1]}.*.{match[2]}"
    return name.partition(".")[0]
