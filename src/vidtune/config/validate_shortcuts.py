"""Checks the keys under `speed` that make a run train on fewer tokens."""

from vidtune.config.schema import Config, SpeedConfig
from vidtune.errors import UserError

# The key that turns on each shortcut, with the key for its range of noise levels.
_LEVEL_KEYS = {"token_routing": "token_routing_levels", "half_size_until": "half_size_levels"}


def check_shortcuts(config: Config) -> None:
    """Refuse shortcuts that conflict or would have no effect. Those that a model cannot take are refused by the job."""
    speed, defaults = config.speed, SpeedConfig()
    is_automatic = speed.shortcuts == "auto"
    for key, levels_key in _LEVEL_KEYS.items():
        if getattr(speed, levels_key) != getattr(defaults, levels_key):
            if is_automatic:
                raise UserError(f"speed.shortcuts=auto chooses speed.{levels_key} itself. Remove one of the two.")
            if not getattr(speed, key):
                raise UserError(f"speed.{levels_key} has no effect without speed.{key}. Set that, or remove it.")
    if speed.token_routing_until != defaults.token_routing_until and not (is_automatic or speed.token_routing):
        raise UserError("speed.token_routing_until has no effect without speed.token_routing. Set that, or remove it.")
    if speed.token_routing and speed.half_size_until >= speed.token_routing_until:
        raise UserError(
            f"speed.half_size_until={speed.half_size_until:g} leaves no steps for token routing, which ends at "
            f"speed.token_routing_until={speed.token_routing_until:g}. Lower the first, or raise the second."
        )
    if is_automatic and (config.strategy.backend == "deepspeed" or config.memory.step_in_backward):
        setting = "memory.step_in_backward" if config.memory.step_in_backward else "ZeRO"
        raise UserError(
            f"speed.shortcuts=auto compares gradients without a step, which {setting} does not allow. Start the job "
            "once without that, for example under strategy=fsdp, and then give the overrides that it prints."
        )
