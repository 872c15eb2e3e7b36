"""Parts read from a folder in diffusers' format."""

import contextlib
import io
import os
import re
import shutil
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from torch import nn

from vidtune.errors import UserError
from vidtune.files import read_json
from vidtune.models.filling import CPU
from vidtune.models.parts import LazyWeights, Parts, Weights
from vidtune.shards import StoredTensors, shard_files

# Half-precision copies that some repositories keep beside their weights: model.fp16.safetensors.
_VARIANT = re.compile(r"\.(fp16|bf16)\b")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")
# transformers draws a progress bar even for a model that loads at once.
_BAR_ABOVE_BYTES = 2**27


class FolderParts(Parts):
    def __init__(self, folder: Path, origin: str | None = None) -> None:
        self.folder = folder
        super().__init__(origin or str(folder), read_json(folder / "model_index.json"))

    def stored_config(self, name: str) -> dict[str, Any]:
        scheduler = issubclass(self.part_class(name), diffusers.SchedulerMixin)
        return read_json(self.folder / name / ("scheduler_config.json" if scheduler else "config.json"))

    def weight_files(self, name: str) -> list[Path]:
        folder = self.folder / name
        stem = "diffusion_pytorch_model" if issubclass(self.part_class(name), diffusers.ModelMixin) else "model"
        files = shard_files(folder, stem)
        for variant in (folder / f"{stem}.{half}.safetensors" for half in ("bf16", "fp16")):
            if len(files) == 1 and not files[0].is_file() and variant.is_file():
                files = [variant]
        if absent := [path for path in files if not path.is_file()]:
            if any(path.suffix in _PICKLES for path in folder.glob("*")):
                raise UserError(f"{folder} has pickled weights, which are never opened. Convert them to safetensors.")
            raise UserError(f"{absent[0]} is missing. Download the model again, or set model.weights=random.")
        return files

    def require_weights(self) -> None:
        for name in filter(self.has_weights, self.names):
            self.weight_files(name)

    def weights(self, name: str, model: nn.Module) -> Weights:
        stored = StoredTensors(self.weight_files(name))
        wanted = {key: tuple(tensor.shape) for key, tensor in model.state_dict().items()}
        ignored = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
        surplus = [key for key in stored if key not in wanted and not any(re.search(p, key) for p in ignored)]
        misshapen = [key for key in wanted if key in stored and stored.shapes[key] != wanted[key]]
        self._require_match(name, wanted.keys() - stored.keys(), surplus, misshapen)
        return LazyWeights(wanted, stored.__getitem__)

    def _require_match(
        self, name: str, missing: Collection[str], surplus: Collection[str], misshapen: Collection[str]
    ) -> None:
        kinds = {"missing": missing, "unexpected": surplus, "of another shape": misshapen}
        if faults := [f"{len(keys)} {kind} (such as {min(keys)})" for kind, keys in kinds.items() if keys]:
            raise UserError(
                f"The tensors in {self.folder / name} do not fit {self.part_class(name).__name__}: "
                f"{'; '.join(faults)}.\nUse complete weights in diffusers' format: original releases name their "
                "tensors differently, and the converted repositories often end in -diffusers."
            )

    def load_model(self, name: str, dtype: torch.dtype, device: torch.device = CPU) -> Any:
        if not issubclass(self.part_class(name), transformers.PreTrainedModel):
            return super().load_model(name, dtype, device)
        # transformers has renamed tensors since these encoders were released, and only it knows how.
        files = self.weight_files(name)
        StoredTensors(files)  # Explains a damaged file, where transformers would crash.
        variant = _VARIANT.search(files[0].name)
        brief = sum(path.stat().st_size for path in files) < _BAR_ABOVE_BYTES
        with contextlib.redirect_stderr(io.StringIO()) if brief else contextlib.nullcontext():
            loaded, report = self.part_class(name).from_pretrained(
                self.folder / name,
                dtype=dtype,
                device_map=device,
                variant=variant and variant[1],
                use_safetensors=True,
                # On a GPU, transformers would otherwise download native kernels from the hub and run them.
                use_kernels=False,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
        self._require_match(name, report["missing_keys"], (), [entry[0] for entry in report["mismatched_keys"]])
        return loaded.eval().requires_grad_(False)

    def _load_processor(self, name: str) -> Any:
        if not self._small_files(name):
            raise UserError(f"{self.folder / name} is missing. Download the model again.")
        return self.part_class(name).from_pretrained(self.folder / name)

    def _small_files(self, name: str) -> list[Path]:
        """Configs and vocabularies."""
        files = (path for path in (self.folder / name).glob("*") if path.is_file() and not path.name.startswith("."))
        return sorted(path for path in files if path.suffix not in (".safetensors", *_PICKLES))

    def identity(self, name: str, digest: Callable[[Path], str]) -> object:
        weights = self.weight_files(name) if self.has_weights(name) else []
        return [digest(path) for path in (*self._small_files(name), *weights)]

    def place(self, name: str, folder: Path) -> None:
        folder.mkdir()
        for path in self._small_files(name):
            shutil.copyfile(path, folder / path.name)
        for path in self.weight_files(name) if self.has_weights(name) else ():
            _link(path.resolve(), folder / _VARIANT.sub("", path.name))


def _link(source: Path, target: Path) -> None:
    """A hard link outlives the original's deletion; a symbolic one reaches across file systems."""
    for make in (os.link, os.symlink):
        try:
            return make(source, target)
        except OSError:
            continue
    shutil.copyfile(source, target)
