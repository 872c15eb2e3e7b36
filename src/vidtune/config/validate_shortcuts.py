"""Checks the keys under `speed` that make a run train on fewer tokens."""

from vidtune.config.schema import Config
from vidtune.errors import UserError


def check_shortcuts(config: Config) -> None:
    """Refuse shortcuts that conflict or would have no effect. Those that a model cannot take are refused by the job."""
    speed = config.speed
    if speed.shortcuts == "auto":
        _check_automatic(config)
        return
    if speed.token_routing_above and not speed.token_routing:
        raise UserError("speed.token_routing_above has no effect without speed.token_routing. Set that, or remove it.")
    if speed.token_routing and speed.half_size_above is not None and speed.half_size_above <= speed.token_routing_above:
        raise UserError(
            f"speed.token_routing has no effect, since steps above speed.half_size_above={speed.half_size_above:g} are "
            "at half size instead. Raise that, or lower speed.token_routing_above."
        )
    has_shortcuts = speed.token_routing or speed.half_size_above is not None or speed.half_size_until
    if speed.shortcuts_until != type(speed).shortcuts_until and not has_shortcuts:
        raise UserError(
            "speed.shortcuts_until has no effect without a shortcut. Add speed.shortcuts=auto, or remove it."
        )
    _check_order(config)


def _check_automatic(config: Config) -> None:
    speed = config.speed
    if speed.token_routing_above or speed.half_size_above is not None:
        key = "token_routing_above" if speed.token_routing_above else "half_size_above"
        raise UserError(f"speed.shortcuts=auto chooses speed.{key} itself. Remove one of the two.")
    if config.strategy.backend == "deepspeed" or config.memory.step_in_backward:
        setting = "memory.step_in_backward" if config.memory.step_in_backward else "ZeRO"
        raise UserError(
            f"speed.shortcuts=auto compares gradients without a step, which {setting} does not allow. Start the job "
            "once without that, for example under strategy=fsdp, and then give the overrides that it prints."
        )
    _check_order(config)


def _check_order(config: Config) -> None:
    speed = config.speed
    if speed.half_size_until > speed.shortcuts_until:
        raise UserError(
            f"speed.half_size_until={speed.half_size_until:g} is after speed.shortcuts_until="
            f"{speed.shortcuts_until:g}, which ends all shortcuts. Lower the first, or raise the second."
        )
