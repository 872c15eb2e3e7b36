"""What a later job of a run does with the settings that vidtune chose for an earlier one.

config.yaml holds the values that a job ran with. `chosen` in result.json lists, as overrides, those that vidtune chose.
"""

from vidtune.config.automatic import AUTO_CHECKPOINTING, checkpointing_is_auto
from vidtune.config.changes import Change, changes
from vidtune.config.schema import Config
from vidtune.runs.folder import Run
from vidtune.runs.recovery import stored_config, stored_result


def chosen_overrides(run: Run) -> list[str]:
    """Return the overrides that vidtune chose for the run's latest job. Earlier releases recorded none."""
    return list((stored_result(run) or {}).get("chosen", ()))


def reopen_choices(run: Run, config: Config) -> None:
    """Give the run's own `config`, in place, `auto` and null again where vidtune chose checkpointing and compiling.

    The next job then keeps those choices if it can, and is not bound to them on a smaller GPU or under a strategy that
    cannot compile. What `strategy=auto` chose belongs together, and stays as it is.
    """
    chosen, memory = chosen_overrides(run), config.memory
    if any(override.startswith("strategy=") for override in chosen):
        return
    # The values are compared too, because config.yaml may have been edited since.
    if f"memory.checkpointing={memory.checkpointing}" in chosen:
        memory.checkpointing = AUTO_CHECKPOINTING
        if f"memory.checkpoint_blocks={memory.checkpoint_blocks}" in chosen:
            memory.checkpoint_blocks = None
    if config.speed.compile and "speed.compile=true" in chosen:
        config.speed.compile = None


def changes_by_user(run: Run, stored: Config, config: Config) -> list[Change]:
    """Return how `config` differs from the run's `stored` one, apart from what vidtune chose and would choose again."""
    chosen = {override.partition("=")[0] for override in chosen_overrides(run)}
    open_keys = {"speed.compile"} if config.speed.compile is None else set()
    if checkpointing_is_auto(config):
        open_keys |= {"memory.checkpointing", "memory.checkpoint_blocks"}
    if config.strategy.backend != "auto":
        chosen &= open_keys
    return [change for change in changes(stored, config) if not chosen & {change.key, change.key.partition(".")[0]}]


def keep_numerics(run: Run, config: Config) -> None:
    """Under `strategy=auto`, copy the run's precision, 8-bit optimizer and VAE tiling into `config`, in place.

    These change the results, so what was chosen at the start is part of the run, on whichever hardware it resumes.
    A setting that the user has changed from its default is left alone.
    """
    if config.strategy.backend != "auto" or not run.checkpoints or not (previous := stored_config(run)):
        return
    defaults = Config()
    if config.precision == defaults.precision:
        config.precision = previous.precision
    if "8bit" in previous.memory.optimizer and config.memory.optimizer == defaults.memory.optimizer:
        config.memory.optimizer = previous.memory.optimizer
    if "tiled" in previous.memory.vae and config.memory.vae == defaults.memory.vae:
        config.memory.vae = previous.memory.vae
