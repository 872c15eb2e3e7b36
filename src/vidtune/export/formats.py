"""The export formats: what each can hold, how it is written, and how a user loads it."""

import dataclasses
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

import diffusers
import torch
from safetensors.torch import load_file
from torch import nn

from vidtune.denoiser.build import open_on_demand
from vidtune.denoiser.experts import expert_selection, trained_adapters
from vidtune.denoiser.lora import FILE_NAME, Lora, target_of
from vidtune.denoiser.selection import Selection
from vidtune.errors import UserError
from vidtune.export.local_paths import is_local, public_name_of, remove_from_configs
from vidtune.export.lora import COMFYUI_LORA, load_lora, write_comfyui_lora, write_lora
from vidtune.loading.expert_files import expert_metadata, file_for_expert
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

    If several experts trained together, each is stored as a run of its own would store it, in the same folder.
    `stored` and `reload` are about one denoiser, so call them on the results of `per_denoiser`.

    Attributes:
        adapter: The adapter around the base model.
        trained: What was trained. Its `initial` holds the checkpoint's tensors.
        dtype: The dtype in which to write the LoRA or the denoiser. With None, no value is rounded.
        metadata: What to record in the header of each file of trained weights.
        expert: The expert's name, if this is one expert's share of an export. Its files have that in their names.
    """

    adapter: Adapter
    trained: Selection
    dtype: torch.dtype | None = None
    metadata: dict[str, str] = field(default_factory=dict)
    expert: str | None = None
    # Whether the export loads without the base model's files.
    self_contained: ClassVar[bool] = False

    def per_denoiser(self) -> list[Self]:
        """Return each trained denoiser's share of the export, which is all of it unless several experts trained."""
        shares = []
        for name, adapter in self.adapter.experts().items():
            trained = expert_selection(self.trained, adapter.denoiser)
            metadata = dict(self.metadata)
            if metadata:
                metadata |= expert_metadata(adapter.denoiser, adapter.parts.names)
            if trained.lora and "rank" in metadata:
                metadata["rank"] = str(max(map(trained.lora.rank_of, trained.lora.targets)))
            shares.append(dataclasses.replace(self, adapter=adapter, trained=trained, metadata=metadata, expert=name))
        return shares or [self]

    def least_bytes(self) -> int:
        """Return a lower bound on the export's size, which takes each denoiser to be stored in half precision."""
        return 2 * sum(self.adapter.parts.size(share.adapter.denoiser) for share in self.per_denoiser())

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

    def _write_denoisers(self, folder: Path) -> None:
        """Write each trained denoiser's subfolder of a pipeline."""
        for share in self.per_denoiser():
            adapter, weights = share.adapter, share.stored().initial
            model = adapter.parts.empty(adapter.denoiser)
            subfolder, stem = folder / adapter.denoiser, weights_stem(type(model))
            model.save_config(subfolder)
            if adapter.shard_exports:
                write_shards(subfolder, stem, weights.items(), metadata=share.metadata)
            else:
                stream_tensors(weights, subfolder / f"{stem}.safetensors", share.metadata)

    def _usage_around(self, load: Callable[[Self], str], base: str, dtype: torch.dtype) -> list[str]:
        """Return the lines that load each denoiser with the expression that `load` gives, and the base around them."""
        shares = {share.expert or "model": share for share in self.per_denoiser()}
        overrides = [f"{share.adapter.denoiser}={variable}" for variable, share in shares.items()]
        lines = [f"{variable} = {load(share)}" for variable, share in shares.items()]
        return [self._imports, *lines, self._from_pretrained_line(base, dtype, *overrides)]

    def _from_pretrained_line(self, source: str, dtype: torch.dtype, *overrides: str) -> str:
        """Return the line that loads a pipeline from `source`. A base model from the hub is pinned to its commit."""
        parts = self.adapter.parts
        arguments = [repr(source)]
        if pinned := bool(parts.commit and source == parts.origin):
            arguments.append(f"revision={parts.commit!r}")
        dtypes = {name: torch.float32 for name in self.adapter.fp32_parts if name in parts.names}
        by_component = {"default": dtype, **dtypes} if dtypes and dtype != torch.float32 else dtype
        for name in self._reclassed:
            location = ", ".join([*arguments[: 1 + pinned], f"subfolder={name!r}"])
            arguments.append(f"{name}=transformers.{parts.index[name][1]}.from_pretrained({location})")
        arguments += [*overrides, f"dtype={by_component}"]
        return f"pipe = {public_name(self.adapter.pipeline_class())}.from_pretrained({', '.join(arguments)})"

    @property
    def _imports(self) -> str:
        """The line that imports torch, and the packages of the pipeline's class and of the denoiser's."""
        adapter = self.adapter
        classes = (adapter.pipeline_class(), adapter.parts.part_class(adapter.denoiser))
        packages = {"vidtune" if _is_own(model_class) else "diffusers" for model_class in classes}
        if self._reclassed:
            packages.add("transformers")
        return f"import {', '.join(sorted({'torch', *packages}))}"

    @property
    def _reclassed(self) -> tuple[str, ...]:
        """The components that `from_pretrained` would load with the wrong class. No folder of vidtune's has any."""
        parts = self.adapter.parts
        return parts.reclassed if parts.is_stock and not self.self_contained else ()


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

    if name == "comfyui" and lora_only:
        comfyui = ComfyLoraFormat(adapter, trained)
        for share in comfyui.per_denoiser():
            _try_original_names(share.adapter, share.trained)
        return comfyui
    if name == "comfyui":
        return ComfyModelFormat(adapter, trained)
    if name == "denoiser":
        return DenoiserFormat(adapter, trained)
    if not lora_only or name == "merged":
        return PipelineFormat(adapter, trained)
    export = LoraFormat(adapter, trained)
    for own in export.per_denoiser():
        lora = own.trained.lora
        if lora and lora.dora and (added := own.adapter.lora_loader_additions(lora.targets)):
            raise UserError(
                f"diffusers cannot load this DoRA: it adds {min(added)} to it, and gives that layer no magnitudes. "
                "Use --format merged."
            )
    return export


def _try_original_names(adapter: Adapter, trained: Selection) -> None:
    """Translate a blank LoRA of the trained layers, so that a family that refuses one of them does so at once."""
    assert trained.lora
    model = adapter.parts.empty(adapter.denoiser)
    blank: dict[str, torch.Tensor] = {}
    for target in trained.lora.targets:
        outputs, inputs = model.get_parameter(f"{target}.weight").shape
        blank |= {f"{target}.lora_A.weight": torch.zeros(1, inputs), f"{target}.lora_B.weight": torch.zeros(outputs, 1)}
    adapter.original_lora(blank)


class PipelineFormat(ExportFormat):
    """A whole diffusers pipeline folder, with any LoRA merged into the denoiser's weights."""

    self_contained = True

    def least_bytes(self) -> int:
        """Add the other components to the denoiser."""
        return super().least_bytes() + other_components_bytes(self.adapter)

    def write(self, folder: Path) -> None:
        """Write the trained denoiser, and copy the other components."""
        adapter, parts = self.adapter, self.adapter.parts
        for name in _other_components(adapter):
            parts.place(name, folder / name)
        self._write_denoisers(folder)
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
        self._write_denoisers(folder)
        self.adapter.finish_export(folder)

    def reload(self, folder: Path, device: torch.device) -> nn.Module:
        """Read the exported denoiser a block at a time."""
        return _open_denoiser(folder, self.adapter, device)

    def usage(self, folder: str, base: str, dtype: torch.dtype) -> list[str]:
        """Return the lines that load the denoiser from its subfolder, and the base pipeline around it."""

        def load(share: ExportFormat) -> str:
            denoiser = share.adapter.denoiser
            class_name = public_name(share.adapter.parts.part_class(denoiser))
            return f"{class_name}.from_pretrained({folder!r}, subfolder={denoiser!r}, dtype={dtype})"

        return self._usage_around(load, base, dtype)


class LoraFormat(ExportFormat):
    """A LoRA file in diffusers' format, which is loaded on top of the base model."""

    _file_name = FILE_NAME

    @property
    def file(self) -> str:
        """The name of one denoiser's file."""
        return file_for_expert(self._file_name, self.expert)

    @property
    def _has_stock_loader(self) -> bool:
        return hasattr(self.adapter.pipeline_class(), "load_lora_weights")

    def least_bytes(self) -> int:
        """Return the size of the LoRA's tensors, which are few enough to read."""
        return sum(tensor.nbytes for share in self.per_denoiser() for tensor in share.stored().initial.values())

    def stored(self) -> Selection:
        """Return the LoRA's tensors, unmerged."""
        tensors = self.trained.initial
        cast = LazyWeights(tensors, lambda name: tensors[name].to(self.dtype))
        return dataclasses.replace(self.trained, initial=cast)

    def write(self, folder: Path) -> None:
        """Write one file for each denoiser."""
        for share in self.per_denoiser():
            share.write_file(folder / share.file)

    def write_file(self, path: Path) -> None:
        """Write the tensors and settings of one denoiser's LoRA."""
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
            load_lora(pipeline, folder / self.file)
        return model

    def usage(self, folder: str, base: str, dtype: torch.dtype) -> list[str]:
        """Return the lines that load the base pipeline, and then the LoRA."""
        lines = [self._imports, self._from_pretrained_line(base, dtype)]
        if not self._has_stock_loader:
            if not _is_own(self.adapter.pipeline_class()):
                lines.insert(0, "import vidtune")
            return [*lines, f"vidtune.load_lora(pipe, {folder!r})"]
        for share in self.per_denoiser():
            # With a name, `pipe.set_adapters` can give each expert's LoRA a strength of its own.
            name = {"adapter_name": share.expert} if share.expert else {}
            options = {"weight_name": share.file, **name, **share.adapter.lora_loader_options()}
            arguments = ", ".join(f"{key}={value!r}" for key, value in options.items())
            lines.append(f"pipe.load_lora_weights({folder!r}, {arguments})")
        return lines


class ComfyLoraFormat(LoraFormat):
    """A LoRA file with the family's original tensor names, for ComfyUI. The loader in `usage` reads it too."""

    _file_name = COMFYUI_LORA

    @property
    def _has_stock_loader(self) -> bool:
        return super()._has_stock_loader and self.adapter.stock_loads_original_lora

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

    @property
    def file(self) -> str:
        """The name of one denoiser's file."""
        return file_for_expert(COMFYUI_MODEL, self.expert)

    def write(self, folder: Path) -> None:
        """Write the weights, and beside them the config that diffusers needs to load the file."""
        for share in self.per_denoiser():
            share._write_file(folder / share.file)
        # Experts have one architecture, so one config serves them all.
        self.adapter.parts.empty(self.adapter.denoiser).save_config(folder)

    def _write_file(self, path: Path) -> None:
        adapter = self.adapter
        weights = self.stored().initial
        names = {str(adapter.original_name(name)): name for name in weights}
        renamed = LazyWeights(names, lambda original: weights[names[original]])
        stream_tensors(renamed, path, self.metadata)

    def reload(self, folder: Path, device: torch.device) -> nn.Module:
        """Load the whole denoiser with `from_single_file`. It stays on the CPU, whatever `device` is."""
        model_class = self.adapter.parts.part_class(self.adapter.denoiser)
        source: Any = str(folder / self.file)
        if renamed := self._renamed_for_diffusers():
            source = {renamed.get(name, name): tensor for name, tensor in load_file(source).items()}
        return model_class.from_single_file(source, config=str(folder), dtype=torch.float32)

    def usage(self, folder: str, base: str, dtype: torch.dtype) -> list[str]:
        """Return the lines that load the denoiser from its file, and the base pipeline around it."""
        renamed = self._renamed_for_diffusers()

        def load(share: ComfyModelFormat) -> str:
            class_name = share.adapter.parts.part_class(share.adapter.denoiser).__name__
            source = repr(f"{folder}/{share.file}")
            if renamed:
                source = f"{{renamed.get(name, name): tensor for name, tensor in load_file({source}).items()}}"
            return f"diffusers.{class_name}.from_single_file({source}, config={folder!r}, dtype={dtype})"

        imports, *loading = self._usage_around(load, base, dtype)
        renaming = ["from safetensors.torch import load_file", f"renamed = {renamed!r}"] if renamed else []
        return [imports, *renaming, *loading]

    def _renamed_for_diffusers(self) -> dict[str, str]:
        """Return diffusers' name for each original name that `from_single_file` cannot translate itself."""
        return {str(self.adapter.original_name(name)): name for name in self.adapter.single_file_gaps}


def other_components_bytes(adapter: Adapter) -> int:
    """Return the size of what a pipeline export copies from the base model, such as its text encoder and VAE."""
    return sum(map(adapter.parts.placed_bytes, _other_components(adapter)))


def _other_components(adapter: Adapter) -> list[str]:
    trained = [own.denoiser for own in trained_adapters(adapter)]
    return [name for name in adapter.parts.names if name not in trained]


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
