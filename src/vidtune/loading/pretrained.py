"""Loads a pretrained pipeline's components from a local folder or from the Hugging Face hub.

From the hub, the configs are downloaded first, and each component's weights only when they are needed. Weights are
read only from safetensors files. The last part of this module explains to the user why a model cannot be used.
"""

import contextlib
import io
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, Self

import diffusers
import huggingface_hub
import torch
import transformers
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, LocalEntryNotFoundError
from torch import nn

from vidtune.config.search import bundled_pipelines, group_options
from vidtune.errors import UserError
from vidtune.loading.parts import LazyWeights, Parts, Weights, bundled, describe_misfit, weights_stem
from vidtune.utils.files import copy_file, read_json
from vidtune.utils.modules import CPU
from vidtune.utils.tensor_files import StoredTensors, index_name, shard_files

# Some repositories keep half-precision copies beside their weights, such as model.fp16.safetensors.
_VARIANT = re.compile(r"\.(fp16|bf16)\b")
_VARIANT_PATTERNS = ["*.fp16*", "*.bf16*"]
_CONFIG_PATTERNS = ["*.json", "*/*.txt", "*/*.model", "*/*.jinja"]
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
# transformers draws a progress bar even for a model that loads at once, so it is hidden for models below this size.
_PROGRESS_BAR_FROM_BYTES = 2**27


class FolderParts(Parts):
    """The components of a pipeline in a local folder, as diffusers' `save_pretrained` writes it."""

    def __init__(self, origin: str, index: Mapping[str, Any], folder: Path) -> None:
        super().__init__(origin, index)
        self.folder = folder

    @classmethod
    def open(cls, folder: Path, origin: str | None = None) -> Self:
        """Read the folder's model_index.json. `origin` names the model, and is the folder's path by default."""
        index = read_json(folder / "model_index.json")
        misread = tuple(name for name, entry in index.items() if _is_llama_3_tokenizer(entry, folder / name))
        generic = {name: ["transformers", "PreTrainedTokenizerFast"] for name in misread}
        parts = cls(origin or str(folder), index | generic, folder)
        parts.reclassed = misread
        return parts

    def stored_config(self, name: str) -> dict[str, Any]:
        """Read the config file in the component's folder."""
        is_scheduler = issubclass(self.part_class(name), diffusers.SchedulerMixin)
        return read_json(self.folder / name / ("scheduler_config.json" if is_scheduler else "config.json"))

    def weight_files(self, name: str) -> list[Path]:
        """List a model's safetensors files. A half-precision variant is used only if the plain file is missing."""
        folder = self.folder / name
        stem = weights_stem(self.part_class(name))
        files = shard_files(folder, stem)
        if len(files) == 1 and not files[0].is_file():
            for precision in ("bf16", "fp16"):
                variant = folder / f"{stem}.{precision}.safetensors"
                if variant.is_file():
                    return [variant]
        missing = [path for path in files if not path.is_file()]
        if missing:
            if any(path.suffix in _PICKLE_SUFFIXES for path in folder.glob("*")):
                raise UserError(
                    f"{folder} has pickled weights, and no safetensors file. To read them, without running any of "
                    f"their code, add model.components.{name}={folder}"
                )
            raise UserError(f"{missing[0]} is missing. Download the model again, or set model.weights=random.")
        return files

    def require_weights_of(self, name: str) -> None:
        """Raise `UserError` unless the model's weight files are there."""
        self.weight_files(name)

    def weights(self, name: str, model: nn.Module) -> Weights:
        """Open the model's safetensors files, and check their names and shapes against `model`."""
        stored = StoredTensors.open(self.weight_files(name))
        wanted = {key: tuple(tensor.shape) for key, tensor in model.state_dict().items()}
        ignored = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
        unexpected = []
        for key in stored:
            if key not in wanted and not any(re.search(pattern, key) for pattern in ignored):
                unexpected.append(key)
        mismatched = [key for key in wanted if key in stored and stored.shapes[key] != wanted[key]]
        self._require_match(name, wanted.keys() - stored.keys(), unexpected, mismatched)
        return LazyWeights(wanted, stored.__getitem__)

    def load_model(self, name: str, dtype: torch.dtype, device: torch.device = CPU) -> Any:
        """Load a frozen model. A class of transformers is loaded by its own `from_pretrained`."""
        if not issubclass(self.part_class(name), transformers.PreTrainedModel):
            return super().load_model(name, dtype, device)
        # transformers has renamed tensors since these encoders were released, and only it knows how.
        files = self.weight_files(name)
        StoredTensors.open(files)  # This explains a damaged file, where transformers would crash.
        variant = None if self._is_sharded(name) else _VARIANT.search(files[0].name)
        is_small = sum(path.stat().st_size for path in files) < _PROGRESS_BAR_FROM_BYTES
        with contextlib.redirect_stderr(io.StringIO()) if is_small else contextlib.nullcontext():
            model, report = self.part_class(name).from_pretrained(
                self.folder / name,
                dtype=dtype,
                device_map=device,
                variant=variant[1] if variant else None,
                use_safetensors=True,
                # On a GPU, transformers would otherwise download native kernels from the hub and run them.
                use_kernels=False,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
        mismatched = [entry[0] for entry in report["mismatched_keys"]]
        self._require_match(name, report["missing_keys"], (), mismatched)
        return model.eval().requires_grad_(False)

    def identity(self, name: str, digest: Callable[[Path], str]) -> object:
        """Identify a component by the contents of its files, so that moving the folder does not change it."""
        weight_files = self.weight_files(name) if self.has_weights(name) else []
        return [digest(path) for path in (*self._config_files(name), *weight_files)]

    def place(self, name: str, folder: Path) -> None:
        """Copy the component's configs and weights into `folder`, a single file without its variant suffix.

        They are never linked: a write, or a change of permissions, would pass through a link to the base model.
        """
        folder.mkdir()
        for path in self._config_files(name):
            copy_file(path, folder / path.name)
        if self.has_weights(name):
            for path in self.weight_files(name):
                copy_file(path, folder / (path.name if self._is_sharded(name) else _VARIANT.sub("", path.name)))

    def placed_bytes(self, name: str) -> int:
        """Return the size of the component's weight files."""
        return sum(path.stat().st_size for path in self.weight_files(name)) if self.has_weights(name) else 0

    def _load_processor(self, name: str) -> Any:
        if not self._config_files(name):
            raise UserError(f"{self.folder / name} is missing. Download the model again.")
        return self.part_class(name).from_pretrained(self.folder / name)

    def _is_sharded(self, name: str) -> bool:
        """Return whether an index lists the model's files. They keep the names that it gives, even a variant's."""
        return (self.folder / name / index_name(weights_stem(self.part_class(name)))).is_file()

    def _config_files(self, name: str) -> list[Path]:
        """List the component's files that are not weights: its configs and vocabularies."""
        files = (path for path in (self.folder / name).glob("*") if path.is_file() and not path.name.startswith("."))
        return sorted(path for path in files if path.suffix not in (".safetensors", *_PICKLE_SUFFIXES))

    def _require_match(
        self, name: str, missing: Collection[str], unexpected: Collection[str], mismatched: Collection[str]
    ) -> None:
        if faults := describe_misfit(missing, unexpected, mismatched):
            raise UserError(
                f"The tensors in {self.folder / name} do not fit {self.part_class(name).__name__}: "
                f"{faults}.\nUse complete weights in diffusers' format. If these have the names of an "
                f"original release, add model.components.{name}={self.folder / name}"
            )


class HubParts(FolderParts):
    """The components of a hub repository. `origin` is its name, and `folder` is a snapshot in the local hub cache."""

    def __init__(self, origin: str, index: Mapping[str, Any], folder: Path) -> None:
        super().__init__(origin, index, folder)
        # A snapshot's folder is named after its commit. Later downloads are pinned to that commit, so that a push to
        # the repository during a run cannot mix two versions.
        self.commit = folder.name

    def weight_files(self, name: str) -> list[Path]:
        """List a model's safetensors files, and download them first if they are not in the cache."""
        try:
            return super().weight_files(name)
        except UserError:
            files = shard_files(self.folder / name, weights_stem(self.part_class(name)))
            self._download_files(name, [path.name for path in files])
            return super().weight_files(name)

    def identity(self, name: str, digest: Callable[[Path], str]) -> object:
        """Identify a component by its repository and commit, so that its weights need not be downloaded."""
        return [self.origin, self.commit, name]

    def _download_files(self, name: str, files: list[str]) -> None:
        """Download these files of a component's folder. One that the repository lacks is passed over."""
        _download(self.origin, self.commit, [f"{name}/{file}" for file in files], ignored=[])


def _is_llama_3_tokenizer(entry: object, folder: Path) -> bool:
    """Return whether an entry of model_index.json names Llama's tokenizer class for a byte-level vocabulary.

    Since transformers 5, that class splits every text as Llama 2 did, whatever tokenizer.json says. With Llama 3's
    vocabulary it then drops all spaces, and raises no error. The generic class follows the file.
    """
    file = folder / "tokenizer.json"
    if not (isinstance(entry, list) and {"LlamaTokenizer", "LlamaTokenizerFast"} & set(map(str, entry))):
        return False
    return file.is_file() and "ByteLevel" in str(read_json(file).get("pre_tokenizer"))


def download_configs(repo: str, revision: str | None) -> Path:
    """Download a repository's configs and vocabularies, but no weights, and return the snapshot's folder."""
    return _download(repo, revision, _CONFIG_PATTERNS, ignored=_VARIANT_PATTERNS)


def is_downloaded(repo: str, part: str) -> bool:
    """Return whether the local hub cache holds the weights of that component. This does not use the network."""
    index = huggingface_hub.try_to_load_from_cache(repo, "model_index.json")
    return isinstance(index, str) and any(Path(index).parent.glob(f"{part}/*.safetensors"))


def _download(repo: str, revision: str | None, patterns: list[str], ignored: list[str]) -> Path:
    try:
        folder = huggingface_hub.snapshot_download(
            repo,
            revision=revision,
            allow_patterns=patterns,
            ignore_patterns=ignored,
            # Given a commit, huggingface_hub 1.x would try to list its files on the hub even in offline mode.
            local_files_only=huggingface_hub.is_offline_mode(),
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
            f"Downloading from {repo} failed: {error}\n"
            f"Check the connection and the free space in {huggingface_hub.constants.HF_HUB_CACHE} (HF_HOME moves it), "
            "then run the command again."
        ) from error
    return Path(folder)


def wrong_family(parts: Parts, pipeline: str, adapter: str) -> UserError:
    """Build the error for `parts`, a `pipeline` that this adapter does not train. It lists the presets that do."""
    presets = []
    for preset in group_options()["model"]:
        if preset not in bundled_pipelines() and bundled("architecture", preset)["pipeline"] == pipeline:
            presets.append(preset)
    advice = f"Use one of model={', '.join(presets)}." if presets else "No built-in model trains that pipeline."
    return UserError(f"{parts} holds a {pipeline}, which the {adapter} adapter does not train.\n{advice}")
