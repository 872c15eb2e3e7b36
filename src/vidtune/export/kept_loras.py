"""The LoRA files that a run keeps at every save, for `checkpoint.keep_lora`. Unlike checkpoints, none is deleted."""

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path

from vidtune.checkpoint.format import Checkpoint, DamagedCheckpoint
from vidtune.config.schema import Config
from vidtune.denoiser.added_layers import adds_layers
from vidtune.denoiser.existing_lora import as_peft
from vidtune.denoiser.experts import join_selections
from vidtune.denoiser.selection import Selection
from vidtune.errors import UserError
from vidtune.export.formats import LoraFormat, choose_format
from vidtune.export.trained import TrainedWeights
from vidtune.loading.expert_files import pair_of
from vidtune.loading.loras import LoraFile
from vidtune.loading.parts import Parts
from vidtune.models.adapter import Adapter
from vidtune.runs.folder import Run, step_name, step_of
from vidtune.utils import console
from vidtune.utils.files import atomic, remove_temporaries, set_aside

_ENDING = re.compile(r"-step-(\d{8})(-\w+_noise)?(-comfyui)?\.safetensors$")
# A sweep's folders have long names, and a file's name can have only 255 bytes.
_MAX_NAME_BYTES = 160


@dataclass(frozen=True)
class LoraKeeper:
    """Converts each checkpoint to a LoRA file once it is on disk, as `vidtune export` would. Experts get one each.

    Starting from the checkpoint makes the file independent of the strategy, and takes no collective call. Only the
    first rank may call the methods that write.
    """

    config: Config
    adapter: Adapter
    run: Run

    def require_possible(self, selection: Selection) -> None:
        """Raise `UserError` unless the format holds what trains."""
        self._format(selection)

    def write(self, folder: Path) -> None:
        """Write the file of the checkpoint in `folder`. This may run on the thread that writes checkpoints."""
        trained = TrainedWeights.of(Checkpoint.open(folder))
        metadata = trained.metadata(self.config, self.adapter)
        shares = dataclasses.replace(self._format(trained.selection), metadata=metadata).per_denoiser()
        for share, path in zip(shares, self._paths(trained.source.step), strict=True):
            try:
                with atomic(path, durable=True) as temporary:
                    share.write_file(temporary)
            except OSError as error:
                raise UserError(f"{path} could not be written: {error.strerror}. Free some disk space.") from error

    def catch_up(self, start_step: int) -> None:
        """Make the files agree with a job that goes on after `start_step`, wherever the last job was killed."""
        remove_temporaries(self.run.lora_dir / "*.safetensors")
        for path in sorted(self.run.lora_dir.glob("*.safetensors")):
            ending = _ENDING.search(path.name)
            if ending and int(ending[1]) > start_step and path in self._paths(int(ending[1])):
                # Its checkpoint was damaged or removed, and the run will come to that step again.
                kept = set_aside(path, f"{path.name}.superseded")
                console.say(f"The run goes on from before {path.name}, which is kept as {kept}")
        for folder in self.run.checkpoints:
            if not all(path.exists() for path in self._paths(step_of(folder))):
                try:
                    self.write(folder)
                except DamagedCheckpoint as error:
                    console.warn(f"{error} It gets no LoRA file.")

    def _format(self, selection: Selection) -> LoraFormat:
        name = self.config.checkpoint.keep_lora
        try:
            export = choose_format(name, self.adapter, selection)
        except UserError as error:
            raise UserError(
                f"checkpoint.keep_lora={name} writes what `vidtune export --format {name}` does, and this run does not "
                f"allow that. Remove the key, and export after training.\n{error}"
            ) from error
        if not isinstance(export, LoraFormat) or adds_layers(self.adapter):
            raise UserError(f"checkpoint.keep_lora={name} needs a run that trains only a LoRA. Remove it.")
        return export

    def _paths(self, step: int) -> list[Path]:
        name = self.run.dir.name.encode(errors="ignore")[:_MAX_NAME_BYTES].decode(errors="ignore")
        suffix = "-comfyui" if self.config.checkpoint.keep_lora == "comfyui" else ""
        experts = [f"-{expert}" for expert in self.adapter.experts()] or [""]
        return [self.run.lora_dir / f"{name}-{step_name(step)}{expert}{suffix}.safetensors" for expert in experts]


def read_kept_lora(path: Path, adapter: Adapter) -> tuple[int, Selection]:
    """Return the step and the weights of a file that `LoraKeeper` wrote. One expert's file stands for the pair."""
    ending = _ENDING.search(path.name)
    if ending is None:
        raise UserError(f"{path} is not named as a run's LoRA files are. To sample any LoRA, give it in model.loras.")
    if not adapter.experts():
        return int(ending[1]), _read(path, adapter.parts, adapter.denoiser)
    if not (pair := pair_of(path)):
        raise UserError(
            f"{path} is one expert's LoRA, and the other's file of that step is not beside it.\n"
            "Put it back, or give this one in model.loras to sample it alone."
        )
    selections = {denoiser: _read(file, adapter.parts, denoiser) for denoiser, file in pair.items()}
    return int(ending[1]), join_selections(selections)


def _read(path: Path, parts: Parts, denoiser: str) -> Selection:
    model = parts.empty(denoiser)
    lora, tensors = as_peft(LoraFile(path, denoiser).updates(denoiser, model), lambda: parts.weights(denoiser, model))
    return Selection([], lora, initial=tensors)
