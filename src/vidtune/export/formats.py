"""The export formats: what each can hold, how it is written, and how a user loads it."""

import dataclasses
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import diffusers
import torch
from torch import nn

from vidtune.denoiser.build import open_on_demand
from vidtune.denoiser.lora import FILE_NAME, Lora, target_of
from vidtune.denoiser.selection import Selection
from vidtune.errors import UserError
from vidtune.export.local_paths import is_local, public_name_of, remove_from_configs
from vidtune.export.lora import COMFYUI_LORA, load_lora, write_comfyui_lora, write_lora
from vidtune.loading.parts import LazyWeights, Weights, cast_weights, weights_stem
from vidtune.loading.pretrained import FolderParts
from vidtune.models.adapter import Adapter
from vidtune.utils.tensor_files import stream_tensors, write_shards

COMFYUI_MODEL = "comfyui_model.safetensors"
# Where the instructions expect a base model that diffusers can load only once `--format base` has written it.
WRITTEN_BASE = "base"


@dataclass
class ExportFormat(ABC):
    """One way to store a trained model.

    Attributes:
        adapter: The adapter around the base model.
        trained: What was trained. Its `initial` holds the checkpoint's tensors.
        dtype: The dtype in which to write the LoRA or the denoiser. With None, no value is rounded.
        metadata: What to record in the header of each file of trained weights.
    """

    adapter: Adapter
    trained: Selection
    dtype: torch.dtype | None = None
    metadata: dict[str, str] = field(default_factory=dict)
    # Whether the export loads without the base model's files.
    self_contained: ClassVar[bool] = False

    def least_bytes(self) -> int:
        """Return a lower bound on the export's size, which takes the denoiser to be stored in half precision."""
        return 2 * self.adapter.parts.size(self.adapter.denoiser)

    def stored(self) -> Selection:
        """Return the values that the files hold. By default those are the whole denoiser's, with any LoRA merged in."""
        weights = merged_weights(self.adapter, self.trained)
        if self.dtype:
            weights = cast_weights(self.adapter.parts.empty(self.adapter.denoiser), weights, self.dtype)
        return dataclasses.replace(self.trained, lora=None, initial=weights)

    @abstractmethod
    def write(self, folder: Path) -> None:
        """Write the export's files into an empty folder."""

    @abstractmethod
    def reload(self, folder: Path, device: torch.device) -> nn.Module:
        """Load the denoiser from the written files, in fp32. A LoRA is applied by the loader that `usage` names."""

    @abstractmethod
    def usage(self, folder: str, base: str, dtype: torch.dtype) -> list[str]:
        """Return lines of Python that load the export in `folder` as a pipeline named `pipe`.

        `base` is where they find the base model, from `base_source`.
        """

    def base_source(self, for_sharing: bool = False) -> str:
        """Return the hub id or the folder of the base model. `for_sharing` puts a placeholder for a local path."""
        parts = self.adapter.parts
        if not parts.is_stock:
            return WRITTEN_BASE
        return f"path/to/{public_name_of(parts.origin)}" if for_sharing and is_local(parts.origin) else parts.origin

    def _write_denoiser(self, folder: Path) -> None:
        """Write the denoiser's subfolder of a pipeline."""
        adapter, weights = self.adapter, self.stored().initial
        model = adapter.parts.empty(adapter.denoiser)
        subfolder, stem = folder / adapter.denoiser, weights_stem(type(model))
        model.save_config(subfolder)
        if adapter.shard_exports:
            write_shards(subfolder, stem, weights.items(), metadata=self.metadata)
        else:
            stream_tensors(weights, subfolder / f"{stem}.safetensors", self.metadata)

    def _from_pretrained_line(self, source: str, dtype: torch.dtype, *overrides: str) -> str:
        """Return the line that loads a pipeline from `source`. A base model from the hub is pinned to its commit."""
        parts = self.adapter.parts
        arguments = [repr(source)]
        if parts.commit and source == parts.origin:
            arguments.append(f"revision={parts.commit!r}")
        dtypes = {name: torch.float32 for name in self.adapter.fp32_parts if name in parts.names}
        by_component = {"default": dtype, **dtypes} if dtypes and dtype != torch.float32 else dtype
        arguments += [*overrides, f"dtype={by_component}"]
        return f"pipe = {public_name(self.adapter.pipeline_class())}.from_pretrained({', '.join(arguments)})"

    @property
    def _imports(self) -> str:
        """The line that imports torch, and the packages of the pipeline's class and of the denoiser's."""
        adapter = self.adapter
        classes = (adapter.pipeline_class(), adapter.parts.part_class(adapter.denoiser))
        packages = {"vidtune" if _is_own(model_class) else "diffusers" for model_class in classes}
        return f"import {', '.join(sorted({'torch', *packages}))}"


def _is_own(model_class: type) -> bool:
    return model_class.__module__.startswith("vidtune.")


def public_name(model_class: type) -> str:
    """Return the name by which a user's code refers to the class of a pipeline or of one of its models."""
    package = model_class.__module__.partition(".")[0]
    return f"{package if package in ('vidtune', 'transformers') else 'diffusers'}.{model_class.__name__}"


def choose_format(name: str | None, adapter: Adapter, trained: Selection) -> ExportFormat:
    """Return the format that `--format` asks for, or raise `UserError` if it cannot hold what was trained.

    `name` is "diffusers", "merged", "denoiser", "comfyui" or None. With None, the result is a LoRA file if only a LoRA
    was trained, and otherwise a pipeline.
    """
    lora_only = trained.lora is not None and not trained.parameters
    if name == "comfyui" and (adapter.original_lora({}) if lora_only else adapter.original_name("")) is None:
        if adapter.original_lora({}) is not None:
            raise UserError(f"For {type(adapter).__name__}, --format comfyui holds only a LoRA. Use --format merged.")
        raise UserError(f"--format comfyui does not know {type(adapter).__name__}'s key names. Use --format merged.")
    if name in ("diffusers", "comfyui") and trained.lora and not lora_only:
        raise UserError(
            f"--format {name} would write a LoRA file, which cannot hold the modules that trained in full "
            f"(such as {trained.parameters[0]}). Use --format merged."
        )
    if name == "comfyui" and trained.lora and trained.lora.dora:
        raise UserError("--format comfyui cannot hold DoRA's magnitudes. Use --format diffusers or --format merged.")

    if name == "comfyui":
        return ComfyLoraFormat(adapter, trained) if lora_only else ComfyModelFormat(adapter, trained)
    if name == "denoiser":
        return DenoiserFormat(adapter, trained)
    if not lora_only or name == "merged":
        return PipelineFormat(adapter, trained)
    if trained.lora and trained.lora.dora and (added := adapter.lora_loader_additions(trained.lora.targets)):
        raise UserError(
            f"diffusers cannot load this DoRA: it adds {min(added)} to it, and gives that layer no magnitudes. "
            "Use --format merged."
        )
    return LoraFormat(adapter, trained)


class PipelineFormat(ExportFormat):
    """A whole diffusers pipeline folder, with any LoRA merged into the denoiser's weights."""

    self_contained = True

    def least_bytes(self) -> int:
        """Add the other components to the denoiser."""
        return super().least_bytes() + other_components_bytes(self.adapter)

    def write(self, folder: Path) -> None:
        """Write the trained denoiser, and copy the other components."""
        adapter, parts = self.adapter, self.adapter.parts
        for name in parts.names:
            if name != adapter.denoiser:
                parts.place(name, folder / name)
        self._write_denoiser(folder)
        index = {
            **parts.index,
            "_class_name": adapter.pipeline_class().__name__,
            "_diffusers_version": diffusers.__version__,
        }
        (folder / "model_index.json").write_text(json.dumps(index, indent=2))
        remove_from_configs(folder)
        adapter.finish_export(folder)

    def reload(self, folder: Path, device: torch.device) -> nn.Module:
        """Read the exported denoiser a block at a time."""
        return _open_denoiser(folder, self.adapter, device)

    def usage(self, folder: str, base: str, dtype: torch.dtype) -> list[str]:
        """Return the lines that load the folder with `from_pretrained`."""
        return [self._imports, self._from_pretrained_line(folder, dtype)]


class DenoiserFormat(ExportFormat):
    """Only the denoiser's subfolder of a pipeline, which is loaded into the base model's pipeline."""

    def write(self, folder: Path) -> None:
        """Write the trained denoiser, with any LoRA merged in."""
        self._write_denoiser(folder)
        self.adapter.finish_export(folder)

    def reload(self, folder: Path, device: torch.device) -> nn.Module:
        """Read the exported denoiser a block at a time."""
        return _open_denoiser(folder, self.adapter, device)

    def usage(self, folder: str, base: str, dtype: torch.dtype) -> list[str]:
        """Return the lines that load the denoiser from its subfolder, and the base pipeline around it."""
        denoiser = self.adapter.denoiser
        class_name = public_name(self.adapter.parts.part_class(denoiser))
        return [
            self._imports,
            f"model = {class_name}.from_pretrained({folder!r}, subfolder={denoiser!r}, dtype={dtype})",
            self._from_pretrained_line(base, dtype, f"{denoiser}=model"),
        ]


class LoraFormat(ExportFormat):
    """A LoRA file in diffusers' format, which is loaded on top of the base model."""

    file = FILE_NAME

    @property
    def _has_stock_loader(self) -> bool:
        return hasattr(self.adapter.pipeline_class(), "load_lora_weights")

    def least_bytes(self) -> int:
        """Return the size of the LoRA's tensors, which are few enough to read."""
        return sum(tensor.nbytes for tensor in self.stored().initial.values())

    def stored(self) -> Selection:
        """Return the LoRA's tensors, unmerged."""
        tensors = self.trained.initial
        cast = LazyWeights(tensors, lambda name: tensors[name].to(self.dtype))
        return dataclasses.replace(self.trained, initial=cast)

    def write(self, folder: Path) -> None:
        """Write the one file."""
        self.write_file(folder / self.file)

    def write_file(self, path: Path) -> None:
        """Write the LoRA's tensors and settings."""
        assert self.trained.lora
        write_lora(path, self.trained.lora, self.stored().initial, self.adapter, self.metadata)

    def reload(self, folder: Path, device: torch.device) -> nn.Module:
        """Read the base model a block at a time, and load the LoRA onto it as a user would."""
        adapter = self.adapter
        model = open_on_demand(adapter, adapter.parts, adapter.denoiser, device)
        # The stock loader looks at every expert, so the one model stands for them all. It needs no other component.
        components: dict[str, Any] = dict.fromkeys(adapter.parts.names)
        for name in adapter.denoisers():
            components[name] = model
        pipeline = adapter.pipeline(components)
        if self._has_stock_loader:
            pipeline.load_lora_weights(folder, weight_name=self.file, **adapter.lora_loader_options())
        else:
            load_lora(pipeline, folder)
        return model

    def usage(self, folder: str, base: str, dtype: torch.dtype) -> list[str]:
        """Return the lines that load the base pipeline, and then the LoRA."""
        lines = [self._imports, self._from_pretrained_line(base, dtype)]
        if not self._has_stock_loader:
            if not _is_own(self.adapter.pipeline_class()):
                lines.insert(0, "import vidtune")
            return [*lines, f"vidtune.load_lora(pipe, {folder!r})"]
        options = "".join(f", {key}={value!r}" for key, value in self.adapter.lora_loader_options().items())
        return [*lines, f"pipe.load_lora_weights({folder!r}, weight_name={self.file!r}{options})"]


class ComfyLoraFormat(LoraFormat):
    """A LoRA file with the family's original tensor names, for ComfyUI. The loader in `usage` reads it too."""

    file = COMFYUI_LORA

    def stored(self) -> Selection:
        """Return the LoRA's tensors with its scale folded into the B matrices, in fp32 unless there is a `dtype`."""
        lora, tensors = self.trained.lora, self.trained.initial
        assert lora

        def folded(name: str) -> torch.Tensor:
            scale = lora.scale(str(target_of(name))) if ".lora_B." in name else 1
            return (tensors[name].float() * scale).to(self.dtype)

        unscaled = dataclasses.replace(lora, alpha=lora.rank, alphas=dict(lora.ranks), rslora=False)
        return dataclasses.replace(self.trained, lora=unscaled, initial=LazyWeights(tensors, folded))

    def write_file(self, path: Path) -> None:
        """Write the LoRA's tensors under their original names."""
        write_comfyui_lora(path, self.stored().initial, self.adapter, self.metadata)


class ComfyModelFormat(ExportFormat):
    """The whole denoiser in one file with the family's original tensor names, for ComfyUI."""

    def write(self, folder: Path) -> None:
        """Write the weights, and beside them the config that diffusers needs to load the file."""
        adapter = self.adapter
        weights = self.stored().initial
        names = {str(adapter.original_name(name)): name for name in weights}
        renamed = LazyWeights(names, lambda original: weights[names[original]])
        stream_tensors(renamed, folder / COMFYUI_MODEL, self.metadata)
        adapter.parts.empty(adapter.denoiser).save_config(folder)

    def reload(self, folder: Path, device: torch.device) -> nn.Module:
        """Load the whole denoiser with `from_single_file`. It stays on the CPU, whatever `device` is."""
        model_class = self.adapter.parts.part_class(self.adapter.denoiser)
        return model_class.from_single_file(str(folder / COMFYUI_MODEL), config=str(folder), dtype=torch.float32)

    def usage(self, folder: str, base: str, dtype: torch.dtype) -> list[str]:
        """Return the lines that load the denoiser from its file, and the base pipeline around it."""
        denoiser = self.adapter.denoiser
        class_name = self.adapter.parts.part_class(denoiser).__name__
        path = f"{folder}/{COMFYUI_MODEL}"
        return [
            self._imports,
            f"model = diffusers.{class_name}.from_single_file({path!r}, config={folder!r}, dtype={dtype})",
            self._from_pretrained_line(base, dtype, f"{denoiser}=model"),
        ]


def other_components_bytes(adapter: Adapter) -> int:
    """Return the size of what a pipeline export copies from the base model, such as its text encoder and VAE."""
    return sum(adapter.parts.placed_bytes(name) for name in adapter.parts.names if name != adapter.denoiser)


def _open_denoiser(folder: Path, adapter: Adapter, device: torch.device) -> nn.Module:
    """Open an export's denoiser as the base model's class, since `finish_export` may have renamed that in the files."""
    return open_on_demand(adapter, FolderParts(str(folder), adapter.parts.index, folder), adapter.denoiser, device)


def merged_weights(adapter: Adapter, trained: Selection) -> Weights:
    """Return the denoiser's tensors, each read on demand, with trained values in place and any LoRA merged in.

    Changed tensors are fp32, since half precision would round small changes away. The rest keep their stored dtype.
    """
    parts = adapter.parts
    adapted = {f"{target}.weight" for target in trained.lora.targets} if trained.lora else set()
    base = parts.weights(adapter.denoiser, parts.empty(adapter.denoiser))

    def read(name: str) -> torch.Tensor:
        tensor = trained.initial[name] if name in trained.initial else base[name]
        if trained.lora and name in adapted:
            tensor = _merge_lora(tensor.float(), name.removesuffix(".weight"), trained.lora, trained.initial)
        return tensor

    return LazyWeights(base, read)


def _merge_lora(weight: torch.Tensor, layer: str, lora: Lora, tensors: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """Return W + scale·B·A for one linear layer, as a new tensor."""
    down = tensors[f"{layer}.lora_A.weight"].float()
    up = tensors[f"{layer}.lora_B.weight"].float()
    weight = torch.addmm(weight, up, down, alpha=lora.scale(layer))
    if lora.dora:
        # DoRA keeps each row's direction and gives it a learned length (Liu et al. 2024, equation 5).
        weight *= (tensors[f"{layer}.lora_magnitude_vector"] / weight.norm(dim=1))[:, None]
    return weight
