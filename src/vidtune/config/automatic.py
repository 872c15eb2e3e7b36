"""Remembers that `memory.checkpointing` was `auto`, once the config has been resolved."""

import yaml

from vidtune.config.schema import Config


class _DefaultPolicy(str):
    """A policy that the user has not asked for. It equals the plain string, and is written to YAML as `auto`."""

    __slots__ = ()


# What `memory.checkpointing=auto` resolves to, so that a resolved config always names a real policy. A training job may
# replace it with a faster one. Setting the key in any way, even to "attention", removes the mark.
AUTO_CHECKPOINTING = _DefaultPolicy("attention")

yaml.SafeDumper.add_representer(_DefaultPolicy, lambda dumper, _: dumper.represent_str("auto"))


def resolve_checkpointing(config: Config) -> None:
    """Replace `memory.checkpointing=auto` in place. Under `strategy=auto` it stays, since the search settles it."""
    if config.memory.checkpointing == "auto" and config.strategy.backend != "auto":
        config.memory.checkpointing = AUTO_CHECKPOINTING


def checkpointing_is_auto(config: Config) -> bool:
    """Return whether the user has left `memory.checkpointing` for vidtune to choose."""
    policy = config.memory.checkpointing
    return policy == "auto" or isinstance(policy, _DefaultPolicy)
