"""The parts of a diffusers pipeline, each built or loaded on its own."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from accelerate import init_empty_weights
from diffusers.configuration_utils import FrozenDict
from torch import nn

from vidtune.errors import UserError, require_choice
from vidtune.utils.files import read_json
from vidtune.utils.modules import CPU, assign, read_ahead, storage_dtype

Weights = Mapping[str, torch.Tensor]

# Larger encoders run in bf16, as they were released; smaller ones, all VAEs among them, in fp32. The rule ignores
# the device and the precision policy, so that every job of a sweep shares one cache.
_FP32_PARAMETERS = 1_000_000_000


class Parts(ABC):
    """A pipeline's description, with somewhere to get its weights from."""

    # The hub commit in use, if the weights come from the hub.
    commit: str | None = None

    def __init__(self, origin: str, index: Mapping[str, Any]) -> None:
        """`index` is the pipeline's model_index.json."""
        self.origin, self.index = origin, index
        self.pipeline = str(index.get("_class_name"))
        public = {key: value for key, value in index.items() if not key.startswith("_")}
        self.settings = {key: value for key, value in public.items() if not isinstance(value, list)}
        self.names = [key for key, value in public.items() if isinstance(value, list) and all(value)]
        self._configs: dict[str, Any] = {}

    def __str__(self) -> str:
        return self.origin

    def part_class(self, name: str) -> Any:
        """Only classes of diffusers and transformers: a model folder never chooses other code to run."""
        if name not in self.names:
            raise UserError(f"{self} has no {name} in its model_index.json. Give a complete pipeline folder.")
        library, class_name = self.index[name]
        found = getattr({"diffusers": diffusers, "transformers": transformers}.get(library), class_name, None)
        if not inspect.isclass(found):
            raise UserError(f"{self} needs {library}.{class_name} for its {name}, which is not a stock class.")
        return found

    def has_weights(self, name: str) -> bool:
        return issubclass(self.part_class(name), nn.Module)

    def config(self, name: str) -> Any:
        """The config of a model or scheduler, with its class's defaults filled in. No weight is read."""
        if name not in self._configs:
            kind, stored = self.part_class(name), self.stored_config(name)
            if issubclass(kind, transformers.PreTrainedModel):
                self._configs[name] = kind.config_class(**stored)
            else:
                arguments = inspect.signature(kind.__init__).parameters.values()
                defaults = {arg.name: arg.default for arg in arguments if arg.default is not arg.empty}
                self._configs[name] = FrozenDict(defaults | stored)
        return self._configs[name]

    def empty(self, name: str) -> Any:
        """The model with its parameters on the meta device. Buffers, which are computed, are real."""
        kind = self.part_class(name)
        with init_empty_weights(include_buffers=False):
            model = self._construct(kind, name)
        if issubclass(kind, transformers.PreTrainedModel):
            model.tie_weights()
        return model.eval().requires_grad_(False)

    def _construct(self, kind: Any, name: str) -> Any:
        if issubclass(kind, transformers.PreTrainedModel):
            return kind(self.config(name))
        stored, arguments = self.stored_config(name), inspect.signature(kind.__init__).parameters
        built = kind(**{key: value for key, value in stored.items() if key in arguments})
        # Pipelines read some keys that are no constructor arguments.
        built.register_to_config(**{k: v for k, v in stored.items() if k not in arguments and not k.startswith("_")})
        return built

    def load(self, name: str, device: torch.device = CPU) -> Any:
        """A frozen encoder, tokenizer, image processor or scheduler."""
        kind = self.part_class(name)
        if issubclass(kind, diffusers.SchedulerMixin):
            return self._construct(kind, name)
        if not self.has_weights(name):
            return self._load_processor(name)
        return self.load_model(name, self.dtype_at(self.size(name)), device)

    @staticmethod
    def dtype_at(parameters: int) -> torch.dtype:
        """What a frozen part of this size runs in."""
        return torch.float32 if parameters < _FP32_PARAMETERS else torch.bfloat16

    def size(self, name: str) -> int:
        """In parameters."""
        return sum(parameter.numel() for parameter in self.empty(name).parameters())

    def load_model(self, name: str, dtype: torch.dtype, device: torch.device = CPU) -> Any:
        model = self.empty(name)
        weights = self.weights(name, model)

        def cast(key: str) -> torch.Tensor:
            tensor = weights[key]
            return tensor.to(storage_dtype(model, key, tensor, dtype))

        for key, tensor in read_ahead(cast, list(weights)):
            assign(model, key, tensor.to(device))
        if hasattr(model, "tie_weights"):
            model.tie_weights()
        return nn.Module.to(model, device)

    def require_weights(self) -> None:  # noqa: B027
        """Makes sure that every part's weights are at hand, as a pipeline export needs them."""

    @abstractmethod
    def stored_config(self, name: str) -> dict[str, Any]: ...

    @abstractmethod
    def weights(self, name: str, model: nn.Module) -> Weights:
        """Every stored tensor of `model`, each read when it is asked for. A mismatch is refused at once."""

    @abstractmethod
    def identity(self, name: str, digest: Callable[[Path], str]) -> object:
        """A JSON value that changes whenever the part does. `digest` hashes a file's content."""

    @abstractmethod
    def place(self, name: str, folder: Path) -> None:
        """Makes `folder` hold the unchanged part, for an export."""

    @abstractmethod
    def _load_processor(self, name: str) -> Any: ...


class LazyWeights(Weights):
    def __init__(self, names: Iterable[str], make: Callable[[str], torch.Tensor]) -> None:
        self._names, self._make = list(names), make

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._make(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def bundled(kind: str, name: str | None) -> dict[str, Any]:
    """The description of a full-size `architecture` or of a `miniature`."""
    files = {path.stem: path for path in (Path(__file__).parents[1] / "models" / f"{kind}s").glob("*.json")}
    require_choice(f"model.{kind}", name, files)
    return read_json(files[str(name)])
