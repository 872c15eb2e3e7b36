"""Lists the built-in optimizers and schedules, and checks the `optim` keys against each other and the strategy.

An optimizer that is named by its class path cannot be judged without importing it. `optim/probe.py` does that.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from vidtune.config.patterns import Rule, parse_rules
from vidtune.config.schema import KEYS, Config
from vidtune.errors import UserError, require_choice

SCHEDULES = KEYS["optim.schedule"].choices

# The ways in which an optimizer can be given less than all the weights at once, each with how a user asks for it.
LAYOUTS = {
    "fsdp": "strategy=fsdp",
    "fsdp_offload": "strategy=fsdp_offload",
    "zero": "ZeRO-1 or ZeRO-2",
    "zero3": "ZeRO-3",
    "step_in_backward": "memory.step_in_backward=true",
}
_SHARDED = ("fsdp", "fsdp_offload", "zero", "zero3")
# The defaults of `optim.lr`: its own, that of `select=lora` and that of `model=toy`. For Prodigy they become 1.
_DEFAULT_RATES = (1e-5, 1e-4, 2e-3)
# Prodigy hardly moves the weights at a smaller `optim.lr`, so such a value was meant for another optimizer.
_MIN_PRODIGY_LR = 0.01


@dataclass(frozen=True)
class BuiltIn:
    """An optimizer that has a short name.

    Attributes:
        path: The import path of its class.
        package: The package that vidtune's extra of the same name installs, if the optimizer needs one.
        options: The options that vidtune sets differently from the class, unless `optim.options` has them.
        unsupported: The keys of `LAYOUTS` under which it would compute something else.
        reason: Why it would, as the end of a sentence that begins with its name.
    """

    path: str
    package: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    unsupported: tuple[str, ...] = ()
    reason: str = ""


OPTIMIZERS = {
    "adamw": BuiltIn("torch.optim.AdamW"),
    "prodigy": BuiltIn(
        "prodigyopt.Prodigy",
        package="prodigyopt",
        # Prodigy's authors recommend both for diffusion models.
        options={"use_bias_correction": True, "safeguard_warmup": True},
        unsupported=tuple(LAYOUTS),
        reason="estimates its step size from all the weights at once",
    ),
    "muon": BuiltIn(
        "vidtune.optim.muon.MuonWithAdamW",
        unsupported=("fsdp_offload", "zero", "zero3"),
        reason="orthogonalizes whole matrices on the device",
    ),
    "adafactor": BuiltIn(
        "transformers.optimization.Adafactor",
        # Otherwise the step is scaled by the size of the weight, and a LoRA's B, which starts at zero, hardly moves.
        options={"scale_parameter": False, "relative_step": False},
        unsupported=_SHARDED,
        reason="factors the second moment of whole matrices",
    ),
    "came": BuiltIn(
        "came_pytorch.CAME",
        package="came-pytorch",
        unsupported=_SHARDED,
        reason="factors the second moment of whole matrices",
    ),
    "schedule_free": BuiltIn(
        "schedulefree.AdamWScheduleFree",
        package="schedulefree",
        unsupported=("zero3", "step_in_backward"),
        reason="must update all the weights of a group in one call",
    ),
}


@dataclass(frozen=True)
class Group:
    """One entry of `optim.groups`. Its `rule` holds the pattern, the exclusions and any `lr`."""

    name: str
    rule: Rule
    lr_scale: float | None
    weight_decay: float | None


def parse_groups(entries: Mapping[str, Any]) -> list[Group]:
    """Parse `optim.groups`, and raise UserError for an entry that is malformed. An entry that is null is left out."""
    return [_parse_group(str(name), entry) for name, entry in entries.items() if entry is not None]


def _parse_group(name: str, entry: Any) -> Group:
    key = f"optim.groups.{name}"
    if not isinstance(entry, dict):
        raise UserError(f"{key}={entry} must say what it sets, as in {key}.lr_scale=4.")
    for setting in entry:
        require_choice(key, setting, ("pattern", "exclude", "lr", "lr_scale", "weight_decay"))
    given = {setting: value for setting, value in entry.items() if value is not None}
    lr_scale, weight_decay = given.pop("lr_scale", None), given.pop("weight_decay", None)
    (rule,) = parse_rules(key, [{"pattern": name} | given])
    if lr_scale is not None and not (_is_number(lr_scale) and lr_scale > 0):
        raise UserError(f"{key}.lr_scale={lr_scale} must be a number above 0.")
    if weight_decay is not None and not (_is_number(weight_decay) and weight_decay >= 0):
        raise UserError(f"{key}.weight_decay={weight_decay} must be a number of 0 or more.")
    if rule.lr and lr_scale:
        raise UserError(f"{key} has both lr and lr_scale. Keep one.")
    if rule.lr is None and lr_scale is None and weight_decay is None:
        raise UserError(f"{key} has no effect. Give it an lr, an lr_scale or a weight_decay.")
    return Group(name, rule, lr_scale, weight_decay)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def layout_of(config: Config) -> str | None:
    """Return the config's key in `LAYOUTS`, or None if its optimizer is given all the weights, whole and at once."""
    strategy = config.strategy
    if strategy.backend == "fsdp":
        return "fsdp_offload" if strategy.offload else "fsdp"
    if strategy.backend == "deepspeed":
        return "zero3" if strategy.stage == 3 else "zero"
    return "step_in_backward" if config.memory.step_in_backward else None


def unsupported_layout(name: str, layout: str, reason: str) -> UserError:
    """Return the error for an optimizer that cannot run under a layout. `reason` follows the word "it"."""
    way_out = "Remove that" if layout == "step_in_backward" else "Use strategy=ddp"
    return UserError(
        f"optim.name={name} does not work with {LAYOUTS[layout]}: it {reason}.\n"
        f"{way_out}, or another optimizer. docs/optimizers.md lists what works together."
    )


def has_several_rates(config: Config) -> bool:
    """Return whether `optim.groups` or a pattern of `select` gives some parameters a learning rate of their own."""
    rules = parse_rules("select", [*config.select.patterns, *config.select.modules])
    groups = parse_groups(config.optim.groups)
    return any(rule.lr for rule in rules) or any(group.rule.lr or group.lr_scale for group in groups)


def resolve_optim(config: Config) -> None:
    """Refuse `optim` settings that conflict or would have no effect, and give Prodigy its learning rate, in place."""
    optim = config.optim
    parse_groups(optim.groups)
    if optim.schedule in SCHEDULES and optim.schedule_options:
        raise UserError(
            f"optim.schedule={optim.schedule} takes no optim.schedule_options. Remove them, or name a class such as "
            "torch.optim.lr_scheduler.CosineAnnealingLR."
        )
    if optim.name == "adamw":
        if optim.options:
            raise UserError(
                "optim.name=adamw takes no optim.options: its settings are optim.betas, optim.eps and "
                "optim.weight_decay. For PyTorch's other options, set optim.name=torch.optim.AdamW."
            )
        return
    _refuse_what_needs_adamw(config)
    built_in, layout = OPTIMIZERS.get(optim.name), layout_of(config)
    if built_in and layout and layout in built_in.unsupported:
        raise unsupported_layout(optim.name, layout, built_in.reason)
    if optim.name == "prodigy":
        _resolve_prodigy(config)
    if optim.name == "schedule_free" and "warmup_steps" in optim.options:
        raise UserError("optim.options.warmup_steps would warm up a second time. Set optim.warmup_steps instead.")


def _refuse_what_needs_adamw(config: Config) -> None:
    name = config.optim.name
    if config.memory.optimizer != "adamw":
        raise UserError(
            f"memory.optimizer={config.memory.optimizer} says how AdamW's state is stored, and has no effect on "
            f"optim.name={name}. Remove one of the two."
        )
    if config.precision.trainable == "bf16":
        raise UserError(
            f"optim.name={name} would lose most of its updates in bf16 weights, which only adamw rounds "
            "stochastically. Use precision=bf16 in place of bf16_pure."
        )
    if config.strategy.nvme_path:
        raise UserError(f"strategy.nvme_path holds only the state of adamw, and not of optim.name={name}. Remove it.")


def _resolve_prodigy(config: Config) -> None:
    optim = config.optim
    if optim.lr in _DEFAULT_RATES:
        optim.lr = 1.0
    if optim.lr < _MIN_PRODIGY_LR:
        raise UserError(
            f"optim.lr={optim.lr:g} is too small for Prodigy, which finds the learning rate itself and multiplies it "
            "by optim.lr. Set optim.lr=1, and tune optim.options.d_coef instead."
        )
    if has_several_rates(config):
        raise UserError(
            "optim.name=prodigy finds one learning rate for all the weights. Remove the rates in optim.groups and in "
            "the patterns of select, or choose another optimizer."
        )
