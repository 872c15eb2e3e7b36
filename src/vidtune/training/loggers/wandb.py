"""Weights & Biases. The key comes from `wandb login` or WANDB_API_KEY, and is never a setting."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import wandb

from vidtune.config.changes import storable
from vidtune.config.schema import Config
from vidtune.utils import console


class WandbLogger:
    def __init__(self, config: Config, folder: Path, run_id: str) -> None:
        logger, environment = config.logger, os.environ
        # Hydra leaves this file in a sweep's folder.
        sweep = next((parent for parent in folder.parents if (parent / "multirun.yaml").is_file()), None)
        start = functools.partial(
            wandb.init,
            dir=folder,
            id=run_id,
            project=logger.project or environment.get("WANDB_PROJECT") or "vidtune",
            entity=logger.entity,
            group=logger.group or environment.get("WANDB_RUN_GROUP") or (_short(sweep) if sweep else None),
            name=logger.run_name or environment.get("WANDB_NAME") or _short(folder),
            tags=logger.tags or None,
            config=dataclasses.asdict(storable(config)),
            resume="allow",
            allow_val_change=True,
            # A git remote's address can hold a token, and so can the console's output.
            settings=wandb.Settings(disable_git=True, console="off", quiet=True),
        )
        try:
            session = wandb.setup(wandb.Settings(mode=logger.mode) if logger.mode else None)  # type: ignore[arg-type]
            # Left to itself, wandb would wait at a prompt, and every rank with it.
            if session.settings.mode == "online" and not wandb.login(prompt=False, verify=False):
                raise wandb.Error("it has no key: run `wandb login`")
            self._run = start()
        except wandb.Error as error:
            self._run = start(mode="offline")
            console.warn(f"wandb is logging offline ({error}). Upload it later: wandb sync {folder}/wandb/offline-*")
        # wandb's own step may only rise, and a resumed run goes back to its checkpoint.
        self._run.define_metric("step", hidden=True)
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({"step": step, **values})

    def videos(self, step: int, videos: Sequence[tuple[Path, str]]) -> None:
        media = {f"samples/{path.stem}": wandb.Video(str(path), caption, format="mp4") for path, caption in videos}
        self._run.log({"step": step, **media})

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


def _short(folder: Path) -> str:
    """Hydra's folders are named by date and time, or by sweep and number, so one name is not enough."""
    return f"{folder.parent.name}/{folder.name}"[-120:]
