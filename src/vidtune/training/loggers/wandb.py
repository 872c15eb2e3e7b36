"""The logger for Weights & Biases. Its API key comes from `wandb login` or WANDB_API_KEY, and never from the config."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import wandb

from vidtune.config.redaction import storable
from vidtune.config.schema import Config
from vidtune.training.loggers.base import Logger
from vidtune.utils import console

_MAX_NAME_LENGTH = 120


class WandbLogger(Logger):
    """A `Logger` that sends to one wandb run. Create one with `start`."""

    def __init__(self, run: wandb.Run) -> None:
        self._run = run

    @classmethod
    def start(cls, config: Config, folder: Path, run_id: str) -> Self:
        """Start the wandb run with this id, or resume it. If wandb has no key or cannot start, it logs offline.

        The project, the group and the name each come from the config, or else from wandb's environment variable, or
        else from a default.
        """
        settings = config.logger
        init = functools.partial(
            wandb.init,
            dir=folder,
            id=run_id,
            project=settings.project or os.environ.get("WANDB_PROJECT") or "vidtune",
            entity=settings.entity,
            group=settings.group or os.environ.get("WANDB_RUN_GROUP") or _sweep_name(folder),
            name=settings.run_name or os.environ.get("WANDB_NAME") or _display_name(folder),
            tags=settings.tags or None,
            config=dataclasses.asdict(storable(config)),
            resume="allow",
            allow_val_change=True,
            # A git remote's address can hold a token, and so can the console's output.
            settings=wandb.Settings(disable_git=True, console="off", quiet=True),
        )
        try:
            session = wandb.setup(wandb.Settings(mode=settings.mode) if settings.mode else None)  # type: ignore[arg-type]
            # Without a key, wandb would wait at a prompt, and every rank would wait with it.
            if session.settings.mode == "online" and not wandb.login(prompt=False, verify=False):
                raise wandb.Error("it has no key: run `wandb login`")
            run = init()
        except wandb.Error as error:
            run = init(mode="offline")
            console.warn(f"wandb is logging offline ({error}). Upload it later: wandb sync {folder}/wandb/offline-*")
        # wandb's own step may only rise, but a resumed run goes back to its checkpoint. So the step is a metric.
        run.define_metric("step", hidden=True)
        run.define_metric("*", step_metric="step")
        return cls(run)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        """Send the values as one row."""
        self._run.log({"step": step, **values})

    def videos(self, step: int, videos: Sequence[tuple[Path, str]]) -> None:
        """Send the video files as they are, with their captions."""
        media = {f"samples/{path.stem}": wandb.Video(str(path), caption, format="mp4") for path, caption in videos}
        self._run.log({"step": step, **media})

    def close(self, failed: bool) -> None:
        """Finish the wandb run, as failed or as finished."""
        self._run.finish(exit_code=int(failed))


def _sweep_name(folder: Path) -> str | None:
    """Return the name of the sweep that a run folder belongs to, or None if it belongs to none."""
    for parent in folder.parents:
        # Hydra leaves this file in a sweep's folder.
        if (parent / "multirun.yaml").is_file():
            return _display_name(parent)
    return None


def _display_name(folder: Path) -> str:
    """Return the last two parts of a path. Hydra names folders by date and time, or by sweep and job, so both count."""
    return f"{folder.parent.name}/{folder.name}"[-_MAX_NAME_LENGTH:]
