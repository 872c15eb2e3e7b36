"""The trained weights at a step, as safetensors and JSON keyed by parameter name."""

import dataclasses
import json
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from vidtune.backends.base import Backend
from vidtune.config.schema import Config
from vidtune.errors import UserError
from vidtune.files import atomic, read_json
from vidtune.runs import Run, record
from vidtune.selection.lora import Lora, target_of
from vidtune.selection.resolve import Selection
from vidtune.shards import read_shards, write_shards

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    lora: Lora | None
    # The hub commit of the base model.
    commit: str | None

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        state = read_json(folder / "state.json")
        if state.get("format_version") != FORMAT_VERSION:
            raise UserError(f"{folder} has format version {state.get('format_version')}. Upgrade vidtune.")
        return cls(folder, state["step"], state["lora"] and Lora(**state["lora"]), state["commit"])

    def selection(self) -> Selection:
        """What trained, with its trained values as the values to start from."""
        tensors = read_shards(self.folder, "weights")
        return Selection([name for name in tensors if target_of(name) is None], self.lora, initial=tensors)


@dataclass
class Checkpointer:
    run: Run
    config: Config
    backend: Backend
    lora: Lora | None
    commit: str | None

    def step_done(self, step: int, values: dict[str, torch.Tensor | float]) -> None:
        every = self.config.checkpoint.every_steps
        if step != self.config.train.steps and not (every and step % every == 0):
            return
        if self.backend.world.rank == 0:
            self._save(step)
        else:
            for _ in self.backend.trained_weights():
                pass  # This rank only lends its shards.

    def _save(self, step: int) -> None:
        lora = self.lora and dataclasses.asdict(self.lora)
        state = {"format_version": FORMAT_VERSION, "step": step, "lora": lora, "commit": self.commit}
        with atomic(self.run.checkpoint_dir / f"step-{step:08d}") as draft:
            draft.mkdir()
            write_shards(draft, "weights", _finite(self.backend.trained_weights(), step))
            (draft / "state.json").write_text(json.dumps(state, indent=2))
        record(self.run, step=step)
        for old in self.run.checkpoints[: -self.config.checkpoint.keep_last]:
            shutil.rmtree(old)


def _finite(weights: Iterator[tuple[str, torch.Tensor]], step: int) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in weights:
        if not tensor.isfinite().all():
            raise UserError(f"{name} is not finite after step {step}, so nothing was saved. Lower optim.lr.")
        yield name, tensor
