"""Parts read from the Hugging Face hub. Configs come first, and each part's weights only when needed."""

import contextlib
import io
import os
import re
import shutil
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import diffusers
import huggingface_hub
import torch
import transformers
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, LocalEntryNotFoundError
from torch import nn

from vidtune.config.search import group_options
from vidtune.errors import UserError
from vidtune.loading.parts import LazyWeights, Parts, Weights, bundled
from vidtune.utils.files import read_json
from vidtune.utils.modules import CPU
from vidtune.utils.tensor_files import StoredTensors, shard_files

# The files and the classes in config.json that give each original release away, and its converted form.
_ORIGINALS = [
    (
        ("Wan2*VAE.pth", "models_t5_umt5*", "high_noise_model", "low_noise_model"),
        ("WanModel",),
        "Wan's original format",
        "the repository whose name ends in -Diffusers, such as Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
    ),
    (
        ("latest", "*/latest", "**/mp_rank_*_model_states.pt"),
        (),
        "CogVideoX's SAT format",
        "the repository without -SAT in its name, such as THUDM/CogVideoX-5b",
    ),
    (
        ("svd*.safetensors",),
        (),
        "SVD's original single-file format",
        "the whole of stabilityai/stable-video-diffusion-img2vid, with its unet and vae folders",
    ),
]
_EASYANIMATE = "a V5.1 repository whose name ends in -diffusers, with model=easyanimate7b or model=easyanimate7b_inp"


def require_diffusers_format(folder: Path, origin: str) -> None:
    config = folder / "transformer" / "config.json"
    denoiser = read_json(config) if config.is_file() else {}
    if denoiser.get("_class_name") in ("Transformer3DModel", "HunyuanTransformer3DModel"):
        raise UserError(f"{origin} is EasyAnimate V4, V3 or older, which diffusers cannot load. Use {_EASYANIMATE}.")
    if (folder / "model_index.json").is_file():
        return
    if denoiser.get("_class_name") == "EasyAnimateTransformer3DModel":
        raise UserError(f"{origin} is in EasyAnimate's original format. Use {_EASYANIMATE}.")
    # A hub repository is judged by its configs, since only they have been downloaded.
    top = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    for marks, classes, kind, instead in _ORIGINALS:
        if any(any(folder.glob(mark)) for mark in marks) or top.get("_class_name") in classes:
            raise UserError(f"{origin} is in {kind}, which diffusers cannot load. Use {instead}.")
    raise UserError(
        f"{origin} has no model_index.json, so it is not a pipeline in diffusers' format.\n"
        "Set model.path to the folder that holds model_index.json, the denoiser's folder and vae/."
    )


def wrong_family(parts: Parts, adapter: str) -> UserError:
    presets = [name for name in group_options()["model"] if bundled("architecture", name)["pipeline"] == parts.pipeline]
    presets = [name for name in presets if name != "toy"]
    instead = f"Use one of model={', '.join(presets)}." if presets else "No built-in model trains that pipeline."
    return UserError(f"{parts} holds a {parts.pipeline}, which the {adapter} adapter does not train.\n{instead}")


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


_CONFIGS = ["*.json", "*/*.txt", "*/*.model", "*/*.jinja"]
_VARIANTS = ["*.fp16*", "*.bf16*"]


class HubParts(FolderParts):
    def __init__(self, folder: Path, repo: str) -> None:
        super().__init__(folder, repo)
        # Pinned, so that a push to the repository during a run cannot mix two versions.
        self.commit = folder.name

    def weight_files(self, name: str) -> list[Path]:
        try:
            return super().weight_files(name)
        except UserError:
            _download(self.origin, self.commit, [f"{name}/*.safetensors"])
            return super().weight_files(name)

    def identity(self, name: str, digest: Callable[[Path], str]) -> object:
        return [self.origin, self.commit, name]


def download_configs(repo: str, revision: str | None) -> Path:
    return _download(repo, revision, _CONFIGS)


def is_downloaded(repo: str, part: str) -> bool:
    """Whether the local hub cache holds that part's weights."""
    index = huggingface_hub.try_to_load_from_cache(repo, "model_index.json")
    return isinstance(index, str) and any(Path(index).parent.glob(f"{part}/*.safetensors"))


def _download(repo: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        folder = huggingface_hub.snapshot_download(
            repo, revision=revision, allow_patterns=patterns, ignore_patterns=_VARIANTS
        )
    except GatedRepoError as error:
        raise UserError(f"{repo} is gated. Accept its licence on huggingface.co, then run `hf auth login`.") from error
    except (HfHubHTTPError, LocalEntryNotFoundError, ValueError) as error:
        at = f" at revision {revision}" if revision else ""
        raise UserError(
            f"model.path={repo} is not a folder, and {patterns[0]} could not be fetched "
            f"from the hub{at} ({type(error).__name__}).\n"
            "Check the name, the connection and `hf auth login`. To work offline, give a local folder, "
            "or set model.weights=random."
        ) from error
    except Exception as error:
        # Each transport (httpx, xet, the disk) has errors of its own, and they all have one remedy.
        raise UserError(
            f"Downloading {', '.join(patterns)} from {repo} failed: {error}\n"
            f"Check the connection and the free space in {huggingface_hub.constants.HF_HUB_CACHE} (HF_HOME moves it), "
            "then run the command again."
        ) from error
    return Path(folder)
