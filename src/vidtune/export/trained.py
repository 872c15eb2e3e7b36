"""The weights that an export holds, with what its files and its model card say about where they came from."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from vidtune.checkpoint.format import EMA, Checkpoint
from vidtune.config.schema import Config
from vidtune.data.cache import stable_hash
from vidtune.data.trigger import trigger_words
from vidtune.denoiser.selection import Selection
from vidtune.errors import UserError
from vidtune.export.arithmetic import combine, reduce_rank
from vidtune.export.contents import ExportSource
from vidtune.export.local_paths import public_name_of
from vidtune.loading.expert_files import expert_metadata
from vidtune.loading.parts import Weights
from vidtune.models.adapter import Adapter


@dataclass(frozen=True)
class TrainedWeights:
    """One checkpoint's weights, or the average of several, perhaps at another strength or a lower rank.

    Attributes:
        selection: What was trained, with its values.
        source: The newest of the checkpoints. Its checksum also covers the others, the strength and the rank.
        steps: The step of each checkpoint, oldest first.
        strength: The factor on the update to the base model.
        notes: Further sentences for the console and the model card, such as what cutting the rank cost.
    """

    selection: Selection
    source: ExportSource
    steps: tuple[int, ...]
    strength: float = 1.0
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, checkpoint: Checkpoint, weights: str | None = None) -> Self:
        """Take a checkpoint as it is. `weights` is the value of `--weights`, which chooses the EMA or not."""
        stem = checkpoint.stem_for(weights)
        checksums = [checksum for file, checksum in checkpoint.sums.items() if file.startswith(stem)]
        source = ExportSource(checkpoint.step, stem, stable_hash(checksums))
        return cls(checkpoint.selection(weights), source, (checkpoint.step,))

    @classmethod
    def combined(cls, parts: Sequence[Self], base: Weights, strength: float) -> Self:
        """Average the results of `of`, which are of one run and in the order of their steps, and apply a strength."""
        if len(parts) == 1 and strength == 1:
            return parts[0]
        if len({part.source.weights for part in parts}) > 1:
            raise UserError("Only some of these checkpoints have an EMA. Add --weights raw, or leave out the others.")
        selection = combine([part.selection for part in parts], base, strength)
        checksum = stable_hash([part.source.checksum for part in parts], strength)
        steps = tuple(part.source.step for part in parts)
        return cls(selection, parts[-1].source._replace(checksum=checksum), steps, strength)

    def at_rank(self, rank: int, base: Weights) -> Self:
        """Cut the LoRA's rank by SVD, and note how much of the update that keeps."""
        if self.selection.lora is None:
            raise UserError("--rank cuts the rank of a LoRA, and this run trained none. Remove it.")
        if rank >= self.rank:
            raise UserError(f"--rank {rank} has no effect on a LoRA of rank {self.rank}. Lower it, or remove it.")
        selection, kept = reduce_rank(self.selection, base, rank)
        source = self.source._replace(checksum=stable_hash(self.source.checksum, rank))
        note = f"The rank was cut from {self.rank} to {rank} by SVD, which keeps {kept:.1%} of B·A's squared norm."
        return dataclasses.replace(self, selection=selection, source=source).with_note(note)

    def with_note(self, note: str) -> Self:
        """Return these weights with one more sentence in `notes`."""
        return dataclasses.replace(self, notes=(*self.notes, note))

    @property
    def rank(self) -> int:
        """The highest rank of any layer of the LoRA, or 0 if there is no LoRA."""
        lora = self.selection.lora
        return max(map(lora.rank_of, lora.targets), default=lora.rank) if lora else 0

    def describe(self) -> str:
        """Return a phrase such as "the EMA of step 500" or "the average of steps 400 and 500, at strength 0.8"."""
        *earlier, last = self.steps
        text = f"steps {', '.join(map(str, earlier))} and {last}" if earlier else f"step {last}"
        if self.source.weights == EMA:
            text = f"the EMA of {text}"
        if earlier:
            text = f"the average of {text}"
        return text if self.strength == 1 else f"{text}, at strength {self.strength:g}"

    def metadata(self, config: Config, adapter: Adapter) -> dict[str, str]:
        """Return what the header of each safetensors file records. docs/exports.md lists the keys."""
        trigger = ", ".join(trigger_words(config.data)) if adapter.text_parts else ""
        values = {
            "base_model": public_name_of(adapter.parts.origin),
            "base_revision": adapter.parts.commit,
            "step": self.source.step,
            "averaged_steps": ",".join(map(str, self.steps)) if len(self.steps) > 1 else None,
            "weights": "ema" if self.source.weights == EMA else "raw",
            "strength": f"{self.strength:g}",
            "rank": self.rank,
            "trigger": trigger,
            # This is the key of Stability AI's ModelSpec, where programs that manage LoRAs look for it.
            "modelspec.trigger_phrase": trigger,
        }
        if not adapter.experts():
            values |= expert_metadata(adapter.denoiser, adapter.parts.names)
        return {key: str(value) for key, value in values.items() if value}
