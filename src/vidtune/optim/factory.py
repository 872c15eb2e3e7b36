"""Builds the optimizer that `optim.name` names, and works out the arguments of its constructor."""

from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from vidtune.config.class_paths import check_options, constructor_parameters, import_class
from vidtune.config.optimizers import OPTIMIZERS, parse_groups
from vidtune.config.schema import KEYS, MemoryConfig, OptimConfig
from vidtune.errors import UserError, import_extra
from vidtune.optim.adamw import make_adamw
from vidtune.optim.groups import SelectedRate, parameter_groups


def make_optimizer(
    parameters: Mapping[str, nn.Parameter],
    matrices: Container[str],
    lr_for: SelectedRate,
    config: OptimConfig,
    memory: MemoryConfig,
) -> Optimizer:
    """Return the optimizer, ready to step. `parameter_groups` describes the first four arguments.

    Each group keeps its learning rate under `base_lr` too, for the schedule to multiply.
    """
    groups = parameter_groups(parameters, matrices, lr_for, config)
    optimizer: Any
    if config.name == "adamw":
        optimizer = make_adamw(groups, config, memory)
    else:
        arguments = optimizer_arguments(config)
        if "weight_decay" not in arguments:
            groups = [{"params": group["params"], "lr": group["lr"]} for group in groups]
        elif config.name in OPTIMIZERS:
            del arguments["weight_decay"]  # The groups have it, and Prodigy's constructor would print a line about it.
        optimizer = optimizer_class(config)(groups, **arguments)
    for group in optimizer.param_groups:
        group["base_lr"] = group["lr"]
    if has_evaluation_weights(optimizer):
        optimizer.train()
    return optimizer


def optimizer_class(config: OptimConfig) -> type[Optimizer]:
    """Import the class that `optim.name` stands for. The UserError for a missing library says how to install it."""
    built_in = OPTIMIZERS.get(config.name)
    if built_in and built_in.package:
        import_extra(built_in.path.rpartition(".")[0], config.name.replace("_", "-"), built_in.package)
    return import_class("optim.name", built_in.path if built_in else config.name, Optimizer, "torch.optim.Optimizer")


def optimizer_arguments(config: OptimConfig) -> dict[str, Any]:
    """Return the keyword arguments of the optimizer's constructor.

    `optim.lr`, `optim.betas`, `optim.eps` and `optim.weight_decay` go to the arguments of those names, unless an
    argument has another form there, as CAME's three betas do. `optim.options` sets the rest.

    Raises:
        UserError: If a setting has no argument to go to, or is given in both places.
    """
    cls = optimizer_class(config)
    accepted = constructor_parameters(cls, given=1)  # The first argument is the parameter groups.
    if "lr" not in accepted:
        raise UserError(
            f"optim.name={config.name} has no argument lr, so optim.lr and the schedule cannot reach it. Name one in "
            "its constructor, as in __init__(self, params, lr, **kwargs)."
        )
    shared = {"lr": config.lr, "betas": tuple(config.betas), "eps": config.eps, "weight_decay": config.weight_decay}
    arguments = dict(OPTIMIZERS[config.name].options) if config.name in OPTIMIZERS else {}
    for name, value in shared.items():
        if name in accepted and _same_form(value, accepted[name].default):
            if name in config.options:
                raise UserError(f"optim.options.{name} has a key of its own. Set optim.{name} instead.")
            arguments[name] = value
        elif getattr(config, name) not in (0, KEYS[f"optim.{name}"].default):
            way_out = f"Its {name} has another form: set optim.options.{name}." if name in accepted else "Remove it."
            raise UserError(f"optim.{name} has no effect on optim.name={config.name}. {way_out}")
    if "weight_decay" not in arguments and any(group.weight_decay for group in parse_groups(config.groups)):
        raise UserError(f"optim.name={config.name} has no weight decay. Remove weight_decay from optim.groups.")

    options = dict(config.options)
    for name, value in options.items():
        if name in accepted and isinstance(value, list) and isinstance(accepted[name].default, tuple):
            options[name] = tuple(value)  # The config has no tuples.
    check_options("optim.options", cls, arguments | options, given=1)
    return arguments | options


def _same_form(value: Any, default: Any) -> bool:
    """Return whether a value is like an argument's default. An argument whose default is no sequence takes any."""
    if isinstance(default, tuple | list):
        return isinstance(value, tuple) and len(value) == len(default)
    return True


def describe_optimizer(config: OptimConfig) -> str:
    """Return the optimizer's name with the arguments that it is given, for the console."""
    arguments = ", ".join(f"{name}={value}" for name, value in sorted(optimizer_arguments(config).items()))
    return f"{config.name} ({arguments})"


def has_evaluation_weights(optimizer: Optimizer | type[Optimizer]) -> bool:
    """Return whether the optimizer, like the schedule-free ones, has `train()` and `eval()` to switch the weights."""
    return hasattr(optimizer, "train") and hasattr(optimizer, "eval")


def effective_lr(optimizer: Optimizer) -> float | torch.Tensor | None:
    """Return the step size of an optimizer that estimates a factor `d` on its learning rate, as Prodigy does."""
    group = optimizer.param_groups[0]
    # PyTorch's Adafactor has a setting of the same name, but no initial estimate `d0`, nor a step count `k`.
    if "d" in group and ("d0" in group or "k" in group):
        return group["d"] * group["lr"]
    return None


def step_one(optimizer: Optimizer, group: dict[str, Any], parameter: torch.Tensor, gradient: torch.Tensor) -> None:
    """Update a single parameter of `group`, by showing the optimizer a group that holds nothing else."""
    every_group = optimizer.param_groups
    optimizer.param_groups = [group | {"params": [parameter]}]
    parameter.grad = gradient
    optimizer.step()
    parameter.grad = None
    optimizer.param_groups = every_group
