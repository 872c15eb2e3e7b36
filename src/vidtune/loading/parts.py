"""The components of a diffusers pipeline, each of which can be described, built empty or loaded on its own.

`Parts` is the interface. `pretrained.py` implements it for local folders and hub repositories, `random_weights.py` for
random weights, and `component_files.py` for the user's own files.
"""

import inspect
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from accelerate import init_empty_weights
from diffusers.configuration_utils import FrozenDict
from torch import nn

from vidtune.errors import UserError, require_choice
from vidtune.utils import console
from vidtune.utils.files import read_json
from vidtune.utils.modules import CPU, assign, prefetch_tensors, storage_dtype

# A model's state dict, on the CPU. Each tensor is read or made when it is asked for.
Weights = Mapping[str, torch.Tensor]

# Encoders with at least this many parameters run in bf16, as they were released. Smaller ones, which include all VAEs,
# run in fp32. The rule ignores the device and the precision policy, so that every job of a sweep shares one cache.
_BF16_FROM_PARAMETERS = 1_000_000_000
_LIBRARIES = {"diffusers": diffusers, "transformers": transformers}
# The networks that diffusers lacks, which an index lists under the library "vidtune". Each is imported on first use.
OWN_CLASSES = {
    "EasyAnimateV3Transformer": "vidtune.models.easyanimate_v3.transformer",
    "EasyAnimateV3VAE": "vidtune.models.easyanimate_v3.vae",
}


class Parts(ABC):
    """The components ("parts") of a diffusers pipeline, by their names in model_index.json.

    An adapter is given one as `parts`, and need not know whether the weights come from a folder, from the hub or from
    a random generator. It mostly calls `config("vae")` to read a config, `empty("vae")` for values that only the
    constructed model has, and `load("scheduler")`. None of these calls reads or downloads weights.

    vidtune constructs the `Parts` from the `model` config, so an outside adapter never subclasses it.

    Args:
        origin: The folder, the hub repository or a description of the model. `str(parts)` returns it, for messages.
        index: The contents of the pipeline's model_index.json.

    Attributes:
        pipeline: The class name of the pipeline, such as "WanPipeline".
        names: The names of the components that are present, such as "vae" and "transformer".
        settings: The pipeline's constructor arguments that are not components, such as `boundary_ratio`.
        commit: The hub commit in use, or None if the model does not come from the hub.
        is_random: Whether any weights are random, and so are stored nowhere.
        is_stock: Whether diffusers' `from_pretrained(origin)` loads these very weights. It does not if they come from
            files in other formats, or have LoRAs merged in.
        reclassed: The components that `index` gives another class than the stored model_index.json does, because that
            one would misread their files.
        notes: Sentences for the user about where the weights come from, such as that a file is quantized.
    """

    commit: str | None = None
    is_random = False
    is_stock = True
    reclassed: tuple[str, ...] = ()

    def __init__(self, origin: str, index: Mapping[str, Any]) -> None:
        self.origin = origin
        self.index = index
        self.pipeline = str(index.get("_class_name"))
        # A component is listed as [library, class name], and an absent one as [null, null].
        public = {key: value for key, value in index.items() if not key.startswith("_")}
        self.settings = {key: value for key, value in public.items() if not isinstance(value, list)}
        self.names = [key for key, value in public.items() if isinstance(value, list) and all(value)]
        self.notes: list[str] = []
        self._configs: dict[str, Any] = {}

    def __str__(self) -> str:
        return self.origin

    def say_notes(self) -> None:
        """Print `notes`."""
        for note in self.notes:
            console.say(note)

    def config(self, name: str) -> Any:
        """Read the config of a model or a scheduler.

        Args:
            name: The component's name.

        Returns:
            The config with its class's defaults filled in, and its keys as attributes. It is a `FrozenDict` for a
            class of diffusers, and the model's own config class for a class of transformers.
        """
        if name not in self._configs:
            part_class = self.part_class(name)
            stored = self.stored_config(name)
            if issubclass(part_class, transformers.PreTrainedModel):
                self._configs[name] = part_class.config_class(**stored)
            else:
                arguments = inspect.signature(part_class.__init__).parameters.values()
                defaults = {arg.name: arg.default for arg in arguments if arg.default is not arg.empty}
                self._configs[name] = FrozenDict(defaults | stored)
        return self._configs[name]

    def empty(self, name: str) -> Any:
        """Build a model without its weights.

        Args:
            name: The name of a component that is a model.

        Returns:
            A new model, frozen and in eval mode, with its parameters on the meta device. Its buffers are real, and
            hold what the constructor computed rather than what the checkpoint stores.
        """
        part_class = self.part_class(name)
        with init_empty_weights(include_buffers=False):
            model = self._construct(part_class, name)
        if issubclass(part_class, transformers.PreTrainedModel):
            model.tie_weights()
        return model.eval().requires_grad_(False)

    def load(self, name: str, device: torch.device = CPU) -> Any:
        """Load an encoder, a tokenizer, an image processor or a scheduler.

        Args:
            name: The component's name.
            device: Where to put it, if it is a model.

        Returns:
            A new instance. A model is frozen, in eval mode, and in the dtype that `dtype_at` gives for its size.
        """
        part_class = self.part_class(name)
        if issubclass(part_class, diffusers.SchedulerMixin):
            return self._construct(part_class, name)
        if not self.has_weights(name):
            return self._load_processor(name)
        return self.load_model(name, self.dtype_at(self.size(name)), device)

    def load_model(self, name: str, dtype: torch.dtype, device: torch.device = CPU) -> Any:
        """Load a model in a given dtype, one tensor at a time.

        Args:
            name: The name of a component that is a model.
            dtype: The dtype of its floating-point weights, except those that its class keeps in fp32.
            device: Where to put it.

        Returns:
            A new model, frozen and in eval mode.
        """
        model = self.empty(name)
        weights = cast_weights(model, self.weights(name, model), dtype)
        for key, tensor in prefetch_tensors(weights.__getitem__, list(weights)):
            assign(model, key, tensor.to(device))
        if hasattr(model, "tie_weights"):
            model.tie_weights()
        # This moves the buffers that are not in the state dict.
        return nn.Module.to(model, device)

    def part_class(self, name: str) -> Any:
        """Look up a component's class.

        Args:
            name: The component's name.

        Returns:
            A class of diffusers or transformers, or one of the few networks that vidtune implements itself.

        Raises:
            UserError: The pipeline has no such component, or its class is from another library. A model folder must
                never be able to choose other code to run.
        """
        if name not in self.names:
            raise UserError(f"{self} has no {name} in its model_index.json. Give a complete pipeline folder.")
        library, class_name = self.index[name]
        if library == "vidtune" and class_name in OWN_CLASSES:
            return pkgutil.resolve_name(f"{OWN_CLASSES[class_name]}:{class_name}")
        found = getattr(_LIBRARIES.get(library), class_name, None)
        if not inspect.isclass(found):
            raise UserError(f"{self} needs {library}.{class_name} for its {name}, which is not a stock class.")
        return found

    def has_weights(self, name: str) -> bool:
        """Return whether the component `name` is a model, and not a tokenizer, a processor or a scheduler."""
        return issubclass(self.part_class(name), nn.Module)

    def size(self, name: str) -> int:
        """Return the number of parameters of the model `name`, without reading its weights."""
        return sum(parameter.numel() for parameter in self.empty(name).parameters())

    @staticmethod
    def dtype_at(parameters: int) -> torch.dtype:
        """Return the dtype of a frozen encoder with this many parameters: fp32 below one billion, else bf16."""
        return torch.float32 if parameters < _BF16_FROM_PARAMETERS else torch.bfloat16

    def _construct(self, part_class: Any, name: str) -> Any:
        if issubclass(part_class, transformers.PreTrainedModel):
            return part_class(self.config(name))
        stored = self.stored_config(name)
        accepted = inspect.signature(part_class.__init__).parameters
        part = part_class(**{key: value for key, value in stored.items() if key in accepted})
        # Pipelines read some config keys that are not constructor arguments.
        others = {key: value for key, value in stored.items() if key not in accepted and not key.startswith("_")}
        part.register_to_config(**others)
        return part

    # Each source of weights implements the methods below.

    @abstractmethod
    def stored_config(self, name: str) -> dict[str, Any]:
        """Return the config of the component `name` as it is stored, without its class's defaults."""

    @abstractmethod
    def weights(self, name: str, model: nn.Module) -> Weights:
        """Open a model's weights.

        Args:
            name: The name of a component that is a model.
            model: That model, from `empty`.

        Returns:
            A value for each key of `model.state_dict()`, on the CPU and in its stored dtype. Each is read when it is
            asked for.

        Raises:
            UserError: The stored tensors do not have the model's names and shapes. This is checked at once.
        """

    @abstractmethod
    def identity(self, name: str, digest: Callable[[Path], str]) -> object:
        """Identify a component, for cache keys.

        Args:
            name: The component's name.
            digest: A function that hashes a file's content.

        Returns:
            A value that JSON can hold, and that changes whenever the component does.
        """

    @abstractmethod
    def place(self, name: str, folder: Path) -> None:
        """Put an unchanged component into an export, in diffusers' format.

        Args:
            name: The component's name.
            folder: The folder to create for it.
        """

    def placed_bytes(self, name: str) -> int:
        """Return the disk space that the weights of the component `name` take once `place` has written them."""
        if not self.has_weights(name):
            return 0
        parameters = self.size(name)
        return parameters * self.dtype_at(parameters).itemsize

    def require_weights(self) -> None:
        """Make sure that the weights of every component are on this machine, as a pipeline export needs them."""
        for name in self.names:
            if self.has_weights(name):
                self.require_weights_of(name)

    def require_weights_of(self, name: str) -> None:  # noqa: B027
        """Make sure that the weights of the model `name` are on this machine."""

    @abstractmethod
    def _load_processor(self, name: str) -> Any:
        """Load a tokenizer or an image processor."""


class LazyWeights(Weights):
    """A state dict that calls `make(name)` each time that a tensor is asked for, and keeps none of them."""

    def __init__(self, names: Iterable[str], make: Callable[[str], torch.Tensor]) -> None:
        self._names = dict.fromkeys(names)
        self._make = make

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._make(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def cast_weights(model: nn.Module, weights: Weights, dtype: torch.dtype) -> Weights:
    """Return `weights` in `dtype`, except for those that are not floats or that the model's class keeps in fp32."""

    def read_and_cast(name: str) -> torch.Tensor:
        tensor = weights[name]
        return tensor.to(storage_dtype(model, name, tensor, dtype))

    return LazyWeights(weights, read_and_cast)


def describe_misfit(missing: Collection[str], unexpected: Collection[str], mismatched: Collection[str]) -> str:
    """Count each kind of tensor that does not fit a model, with an example, for a message. Return "" if all fit."""
    kinds = {"missing": missing, "unexpected": unexpected, "of another shape": mismatched}
    return "; ".join(f"{len(keys)} {kind} (such as {min(keys)})" for kind, keys in kinds.items() if keys)


def weights_stem(model_class: type) -> str:
    """Return the name that a model's library gives its file of weights, without any suffix."""
    return "diffusion_pytorch_model" if issubclass(model_class, diffusers.ModelMixin) else "model"


def bundled(kind: str, name: str | None) -> dict[str, Any]:
    """Read the description of a pipeline that ships with vidtune: its class, and each component's class and config.

    `kind` is "architecture" for a model at its released size, or "miniature" for a tiny one with the same classes.
    """
    folder = Path(__file__).parents[1] / "models" / f"{kind}s"
    files = {path.stem: path for path in folder.glob("*.json")}
    require_choice(f"model.{kind}", name, files)
    return read_json(files[str(name)])
