"""Gives each trainable parameter its learning rate and weight decay, from `optim`, `optim.groups` and `select`."""

from collections.abc import Callable, Container, Mapping
from typing import Any

from torch import nn

from vidtune.config.optimizers import Group, parse_groups
from vidtune.config.schema import OptimConfig
from vidtune.errors import UserError

# Gives the learning rate that `select` sets for a stored name, or None if it sets none.
SelectedRate = Callable[[str], float | None]


def parameter_groups(
    parameters: Mapping[str, nn.Parameter], matrices: Container[str], lr_for: SelectedRate, config: OptimConfig
) -> list[dict[str, Any]]:
    """Return one of PyTorch's parameter groups for each pair of learning rate and weight decay.

    Args:
        parameters: The trainable parameters, by stored name.
        matrices: The names of the parameters that get `optim.weight_decay`.
        lr_for: The learning rates that `select` sets.
        config: The `optim` settings.
    """
    groups = parse_groups(config.groups)
    by_setting: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in parameters.items():
        lr = lr_for(name) or config.lr
        # Decay would pull gains, biases and mixing factors towards 0, which is not their neutral value.
        weight_decay = config.weight_decay if name in matrices else 0.0
        if group := _group_of(name, groups):
            lr = group.rule.lr or lr * (group.lr_scale or 1)
            weight_decay = weight_decay if group.weight_decay is None else group.weight_decay
        by_setting.setdefault((lr, weight_decay), []).append(parameter)
    return [{"params": members, "lr": lr, "weight_decay": decay} for (lr, decay), members in by_setting.items()]


def describe_groups(parameters: Mapping[str, nn.Parameter], lr_for: SelectedRate, config: OptimConfig) -> list[str]:
    """Return a line about each entry of `optim.groups`.

    Raises:
        UserError: If an entry takes no parameter, or would replace a learning rate that `select` sets.
    """
    groups = parse_groups(config.groups)
    lines = []
    for group in groups:
        key = f"optim.groups.{group.name}"
        names = [name for name in parameters if _group_of(name, groups) is group]
        if not names:
            if any(group.rule.matches(name) for name in parameters):
                raise UserError(f"{key} has no effect, since earlier groups take all that it matches. Put it first.")
            raise UserError(
                f"{key} has the pattern '{group.rule.pattern}', which matches no parameter that trains. Those have "
                f"names such as {next(iter(parameters))}."
            )
        if group.rule.lr and (twice := next(filter(lr_for, names), None)):
            raise UserError(f"{twice} gets a learning rate from both select and {key}.lr. Keep one, or use lr_scale.")
        rates = sorted({group.rule.lr or (lr_for(name) or config.lr) * (group.lr_scale or 1) for name in names})
        line = f"{key}: {sum(parameters[name].numel() for name in names):,} parameters at lr "
        line += " or ".join(f"{rate:g}" for rate in rates)
        lines.append(line if group.weight_decay is None else f"{line}, with weight decay {group.weight_decay:g}")
    return lines


def _group_of(name: str, groups: list[Group]) -> Group | None:
    return next((group for group in groups if group.rule.matches(name)), None)
