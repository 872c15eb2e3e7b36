"""Each export format: what it can express, how it is written, and how a user loads it."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import torch
from torch import nn

from vidtune.denoiser.build import find_blocks
from vidtune.denoiser.lora import FILE_NAME, Lora
from vidtune.denoiser.selection import Selection
from vidtune.errors import UserError
from vidtune.export.lora import load_lora, write_lora
from vidtune.loading.parts import Parts
from vidtune.loading.pretrained import FolderParts
from vidtune.memory.block_swap import load_blocks_on_demand
from vidtune.models.adapter import Adapter
from vidtune.utils.tensor_files import save_tensors, write_shards


def merged_weights(adapter: Adapter, trained: Selection) -> Iterator[tuple[str, torch.Tensor]]:
    """Changed tensors are fp32, since half precision would round small changes away. The rest are as stored."""
    adapted = {f"{target}.weight" for target in trained.lora.targets} if trained.lora else set()
    for name, tensor in adapter.parts.weights(adapter.denoiser, adapter.parts.empty(adapter.denoiser)).items():
        if name in trained.initial:
            tensor = trained.initial[name]
        if trained.lora and name in adapted:
            tensor = _merge(tensor.float(), name.removesuffix(".weight"), trained.lora, trained.initial)
        yield name, tensor


def _merge(weight: torch.Tensor, layer: str, lora: Lora, tensors: Mapping[str, torch.Tensor]) -> torch.Tensor:
    down, up = (tensors[f"{layer}.lora_{half}.weight"].float() for half in "AB")
    weight = torch.addmm(weight, up, down, alpha=lora.scale)
    if lora.dora:
        # DoRA keeps each row's direction and gives it a learned length (Liu et al. 2024, equation 5).
        weight *= (tensors[f"{layer}.lora_magnitude_vector"] / weight.norm(dim=1))[:, None]
    return weight


def write_pipeline(folder: Path, adapter: Adapter, trained: Selection) -> None:
    parts = adapter.parts
    for name in parts.names:
        if name != adapter.denoiser:
            parts.place(name, folder / name)
    parts.empty(adapter.denoiser).save_config(folder / adapter.denoiser)
    write_shards(folder / adapter.denoiser, "diffusion_pytorch_model", merged_weights(adapter, trained))
    index = {
        **parts.index,
        "_class_name": adapter.pipeline_class().__name__,
        "_diffusers_version": diffusers.__version__,
    }
    (folder / "model_index.json").write_text(json.dumps(index, indent=2))


COMFYUI_LORA = "comfyui_lora.safetensors"
COMFYUI_MODEL = "comfyui_model.safetensors"


@dataclass
class Format(ABC):
    adapter: Adapter
    trained: Selection

    @abstractmethod
    def write(self, folder: Path) -> None: ...

    @abstractmethod
    def reload(self, folder: Path, device: torch.device) -> nn.Module:
        """The denoiser in fp32, with the export applied by the stock loader where there is one to apply."""

    @abstractmethod
    def usage(self, folder: str, dtype: torch.dtype) -> list[str]:
        """Python that loads the export as `pipe`."""

    def _streamed(self, parts: Parts, device: torch.device) -> nn.Module:
        model = parts.empty(self.adapter.denoiser)
        weights = parts.weights(self.adapter.denoiser, model)
        load_blocks_on_demand(model, find_blocks(model, self.adapter), weights.__getitem__, device)
        return model

    def _pipeline_line(self, source: str, dtype: torch.dtype, extra: str = "") -> list[str]:
        kind, commit = self.adapter.pipeline_class().__name__, self.adapter.parts.commit
        revision = f", revision={commit!r}" if commit and source == self.adapter.parts.origin else ""
        call = f"pipe = diffusers.{kind}.from_pretrained({source!r}{revision}{extra}, dtype={dtype})"
        return ["import diffusers, torch", call]


class Pipeline(Format):
    def write(self, folder: Path) -> None:
        write_pipeline(folder, self.adapter, self.trained)

    def reload(self, folder: Path, device: torch.device) -> nn.Module:
        return self._streamed(FolderParts(folder), device)

    def usage(self, folder: str, dtype: torch.dtype) -> list[str]:
        return self._pipeline_line(folder, dtype)


class LoraFile(Format):
    file = FILE_NAME

    @property
    def _stock_loader(self) -> bool:
        return hasattr(self.adapter.pipeline_class(), "load_lora_weights")

    def write(self, folder: Path) -> None:
        assert self.trained.lora
        write_lora(folder, self.trained.lora, self.trained.initial, self.adapter.lora_prefix, self.adapter.parts.origin)

    def reload(self, folder: Path, device: torch.device) -> nn.Module:
        adapter = self.adapter
        model = self._streamed(adapter.parts, device)
        # The stock loader looks at both experts, and needs no other part.
        twins: dict[str, Any] = dict.fromkeys(adapter.denoisers(), model)
        pipeline = adapter.pipeline(dict.fromkeys(adapter.parts.names) | twins)
        if self._stock_loader:
            pipeline.load_lora_weights(folder, weight_name=self.file, **adapter.lora_loader_options())
        else:
            load_lora(pipeline, folder)
        return model

    def usage(self, folder: str, dtype: torch.dtype) -> list[str]:
        lines = self._pipeline_line(self.adapter.parts.origin, dtype)
        if not self._stock_loader:
            return ["import vidtune", *lines, f"vidtune.load_lora(pipe, {folder!r})"]
        options = "".join(f", {key}={value!r}" for key, value in self.adapter.lora_loader_options().items())
        return [*lines, f"pipe.load_lora_weights({folder!r}, weight_name={self.file!r}{options})"]


class ComfyLora(LoraFile):
    file = COMFYUI_LORA

    def write(self, folder: Path) -> None:
        assert self.trained.lora
        # The scale is folded in: with no alpha key every loader applies 1, while not all of them read that key.
        tensors = {
            f"diffusion_model.{self.adapter.original_name(name)}": tensor.float()
            * (self.trained.lora.scale if ".lora_B." in name else 1)
            for name, tensor in self.trained.initial.items()
        }
        save_tensors(tensors, folder / self.file, {"base_model": self.adapter.parts.origin})


class ComfyModel(Format):
    def write(self, folder: Path) -> None:
        weights = merged_weights(self.adapter, self.trained)
        save_tensors({str(self.adapter.original_name(name)): value for name, value in weights}, folder / COMFYUI_MODEL)
        self.adapter.parts.empty(self.adapter.denoiser).save_config(folder)

    def reload(self, folder: Path, device: torch.device) -> nn.Module:
        kind = self.adapter.parts.part_class(self.adapter.denoiser)
        return kind.from_single_file(str(folder / COMFYUI_MODEL), config=str(folder), dtype=torch.float32)

    def usage(self, folder: str, dtype: torch.dtype) -> list[str]:
        name = self.adapter.denoiser
        imports, pipeline = self._pipeline_line(self.adapter.parts.origin, dtype, f", {name}=model")
        arguments = f"{f'{folder}/{COMFYUI_MODEL}'!r}, config={folder!r}, dtype={dtype}"
        kind = self.adapter.parts.part_class(name).__name__
        return [imports, f"model = diffusers.{kind}.from_single_file({arguments})", pipeline]


def choose_format(name: str | None, adapter: Adapter, trained: Selection) -> Format:
    """With no `name`, a LoRA file where that holds all of the training, and otherwise a pipeline."""
    lora_only = trained.lora is not None and not trained.parameters
    if name == "comfyui" and adapter.original_name("") is None:
        raise UserError(f"--format comfyui does not know {type(adapter).__name__}'s key names. Use --format merged.")
    if name in ("diffusers", "comfyui") and trained.lora and not lora_only:
        raise UserError(
            f"--format {name} would write a LoRA file, which cannot hold the modules that trained in full "
            f"(such as {trained.parameters[0]}). Use --format merged."
        )
    if name == "comfyui" and trained.lora and trained.lora.dora:
        raise UserError("--format comfyui cannot hold DoRA's magnitudes. Use --format diffusers or --format merged.")
    if name == "comfyui":
        return (ComfyLora if lora_only else ComfyModel)(adapter, trained)
    return (LoraFile if lora_only and name != "merged" else Pipeline)(adapter, trained)
