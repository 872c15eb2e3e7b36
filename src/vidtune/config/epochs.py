"""Turns `train.epochs` into `train.steps`, which is the only length that the rest of vidtune reads.

That needs the size of an epoch. The first job of a run counts it, in `training/epochs.py`, and the run stores it as
`train.epoch_size`. Until then `train.steps` is not yet the run's length.
"""

import math
from collections.abc import Collection

from vidtune.config.ranges import MAX_STEPS
from vidtune.config.schema import Config, TrainConfig
from vidtune.errors import UserError


def length_is_known(train: TrainConfig) -> bool:
    """Return whether `train.steps` is the run's length. It is not while the clips of an epoch are uncounted."""
    return train.epochs is None or train.epoch_size is not None


def length_key(train: TrainConfig) -> str:
    """Return the key that the user raises to make the run longer."""
    return "train.epochs" if train.epochs else "train.steps"


def prefer_overridden_length(train: TrainConfig, overridden: Collection[str]) -> None:
    """Let an override of `train.steps` replace the epochs of a recipe or a stored run, in place.

    Otherwise epochs take the place of steps, which a preset may have set. `overridden` holds the keys that the user's
    overrides set to something other than null.
    """
    if "train.steps" not in overridden:
        return
    if "train.epochs" in overridden:
        raise UserError("train.steps and train.epochs both give the length of the run. Keep one.")
    train.epochs = None
    if "train.epoch_size" not in overridden:
        train.epoch_size = None


def resolve_length(config: Config) -> None:
    """Work out `train.steps` and what depends on it, in place, unless an epoch has yet to be counted."""
    train = config.train
    if train.epochs is None and train.epoch_size is not None:
        raise UserError("train.epoch_size has an effect only with train.epochs. Set that too, or set this to null.")
    if not length_is_known(train):
        return
    if train.epochs and train.epoch_size:
        # Without the rounding, 1.1 epochs of 100 clips would be a little over 110 clips, and take one step more.
        train.steps = max(1, math.ceil(round(train.epochs * train.epoch_size / train.batch_size, 6)))
        if train.steps > MAX_STEPS:
            raise UserError(
                f"train.epochs={train.epochs:g} makes {train.steps:,} steps, over the limit of {MAX_STEPS:,}. Lower it."
            )
    if config.optim.warmup_steps is None:
        config.optim.warmup_steps = min(100, train.steps // 10)
    if (config.speed.profile_step or 0) > train.steps:
        raise UserError(f"speed.profile_step={config.speed.profile_step} is past train.steps. Lower it.")
