"""The LoRA files that a run keeps at every save, for `checkpoint.keep_lora`. Unlike checkpoints, none is deleted."""

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path

from vidtune.checkpoint.format import Checkpoint, DamagedCheckpoint
from vidtune.config.schema import Config
from vidtune.denoiser.added_layers import adds_layers
from vidtune.denoiser.existing_lora import as_peft
from vidtune.denoiser.selection import Selection
from vidtune.errors import UserError
from vidtune.export.formats import LoraFormat, choose_format
from vidtune.export.trained import TrainedWeights
from vidtune.loading.loras import LoraFile
from vidtune.models.adapter import Adapter
from vidtune.runs.folder import Run, step_name, step_of
from vidtune.utils import console
from vidtune.utils.files import atomic, remove_temporaries, set_aside

_ENDING = re.compile(r"-step-(\d{8})(-comfyui)?\.safetensors$")
# A sweep's folders have long names, and a file's name can have only 255 bytes.
_MAX_NAME_BYTES = 160


@dataclass(frozen=True)
class LoraKeeper:
    """Converts each checkpoint to a LoRA file once it is on disk, as `vidtune export` would.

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
        path = self._path(trained.source.step)
        try:
            with atomic(path, durable=True) as temporary:
                dataclasses.replace(self._format(trained.selection), metadata=metadata).write_file(temporary)
        except OSError as error:
            raise UserError(f"{path} could not be written: {error.strerror}. Free some disk space.") from error

    def catch_up(self, start_step: int) -> None:
        """Make the files agree with a job that goes on after `start_step`, wherever the last job was killed."""
        remove_temporaries(self.run.lora_dir / "*.safetensors")
        for path in sorted(self.run.lora_dir.glob("*.safetensors")):
            ending = _ENDING.search(path.name)
            if ending and int(ending[1]) > start_step and path == self._path(int(ending[1])):
                # Its checkpoint was damaged or removed, and the run will come to that step again.
                kept = set_aside(path, f"{path.name}.superseded")
                console.say(f"The run goes on from before {path.name}, which is kept as {kept}")
        for folder in self.run.checkpoints:
            if not self._path(step_of(folder)).exists():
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

    def _path(self, step: int) -> Path:
        name = self.run.dir.name.encode(errors="ignore")[:_MAX_NAME_BYTES].decode(errors="ignore")
        suffix = "-comfyui" if self.config.checkpoint.keep_lora == "comfyui" else ""
        return self.run.lora_dir / f"{name}-{step_name(step)}{suffix}.safetensors"


def read_kept_lora(path: Path, adapter: Adapter) -> tuple[int, Selection]:
    """Return the step and the weights of a file that `LoraKeeper` wrote."""
    ending = _ENDING.search(path.name)
    if ending is None:
        raise UserError(f"{path} is not named as a run's LoRA files are. To sample any LoRA, give it in model.loras.")
    parts, denoiser = adapter.parts, adapter.denoiser
    model = parts.empty(denoiser)
    lora, tensors = as_peft(LoraFile(path, denoiser).updates(denoiser, model), lambda: parts.weights(denoiser, model))
    return int(ending[1]), Selection([], lora, initial=tensors)
