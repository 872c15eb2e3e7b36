"""Checks the keys under `speed` that make a run train on fewer tokens."""

from vidtune.config.schema import Config, SpeedConfig
from vidtune.errors import UserError

# The shares of the tokens that `speed.shortcuts=auto` tries dropping, unless `speed.token_routing` names one.
_TRIED_RATIOS = (0.25, 0.5)


def check_shortcuts(config: Config) -> None:
    """Refuse shortcuts that conflict or would have no effect. Those that a model cannot take are refused by the job."""
    speed, defaults = config.speed, SpeedConfig()
    is_automatic = runs_trial(speed)
    if is_automatic and speed.token_routing_levels != defaults.token_routing_levels:
        raise UserError(
            "speed.shortcuts=auto chooses speed.token_routing_levels itself. To set them, add speed.shortcuts=manual."
        )
    for key in ("token_routing_levels", "token_routing_until"):
        if getattr(speed, key) != getattr(defaults, key) and not may_route(speed):
            raise UserError(f"speed.{key} has no effect without speed.token_routing. Set that, or remove it.")
    if is_automatic and (config.strategy.backend == "deepspeed" or config.memory.step_in_backward):
        setting = "memory.step_in_backward" if config.memory.step_in_backward else "ZeRO"
        raise UserError(
            f"speed.shortcuts=auto compares gradients without a step, which {setting} does not allow. Start the job "
            "once without that, for example under strategy=fsdp, and then give the overrides that it prints and "
            "speed.shortcuts=manual. That alone trains without routing."
        )


def may_route(speed: SpeedConfig) -> bool:
    """Return whether any step of the run may route tokens."""
    return bool(routing_ratios(speed))


def runs_trial(speed: SpeedConfig) -> bool:
    """Return whether a trial decides the routing. `speed.token_routing=0` leaves it nothing to try."""
    return speed.shortcuts == "auto" and speed.token_routing != 0


def routing_ratios(speed: SpeedConfig) -> tuple[float, ...]:
    """Return the shares of the tokens that a routed step of the run may drop, in rising order."""
    if speed.token_routing:
        return (speed.token_routing,)
    return _TRIED_RATIOS if runs_trial(speed) else ()
