"""Runs an adapter's frozen encoders (text encoder, VAE, image encoder), and loads each only while it is needed."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from vidtune.config.schema import Config, MemoryConfig
from vidtune.errors import UserError
from vidtune.memory.block_swap import BlockSwap
from vidtune.models.adapter import Adapter
from vidtune.types import LOSS_MASK, Bucket, Clip, Shapes, Tensors
from vidtune.utils.host_memory import free_memory
from vidtune.utils.modules import CPU, assign


class ModelEncoder:
    """Encodes captions and clips with an adapter, for the data code, which knows nothing about adapters.

    Encoding has up to three stages, "text", "video" and "condition", and each is cached on its own. Every result is on
    the CPU and has a batch dimension of 1. Make one with `create`.

    Attributes:
        loaded: The components that have been loaded so far, until `release`.
        stages: The stages that this model has.
        metadata_keys: The keys of a clip's metadata that the "condition" stage reads.
        inputs: The named inputs that the "condition" stage reads, which are `Adapter.inputs`.
        random_condition: Whether the "condition" stage gives another result for each variant of a clip.
        truncated_count: How many of the captions encoded so far were truncated.
        first_truncated: The first of those captions, or "".
    """

    def __init__(self, adapter: Adapter, config: Config, device: torch.device) -> None:
        self.adapter = adapter
        self.loaded = LazyParts(adapter, device, config.memory)
        self._tiled = config.memory.vae == "tiled"
        self._options = config.model.options
        self._noise = config.train.condition_noise
        stage_parts = {"text": adapter.text_parts, "video": adapter.video_parts, "condition": adapter.condition_parts}
        self._stage_parts = {stage: names for stage, names in stage_parts.items() if names}
        self.stages = tuple(self._stage_parts)
        self.metadata_keys = adapter.metadata_keys
        self.inputs = adapter.inputs
        self.random_condition = adapter.random_condition or (adapter.noisy_condition and self._noise != 0)
        self.truncated_count = 0
        self.first_truncated = ""

    @classmethod
    def create(cls, adapter: Adapter, config: Config, device: torch.device) -> "ModelEncoder":
        """Refuse settings that the model cannot follow, and return an encoder that has loaded nothing yet."""
        require_placement(adapter, config.memory)
        noise = config.train.condition_noise
        if noise and not adapter.noisy_condition:
            raise UserError(f"train.condition_noise={noise} has no effect: this model adds none. Remove it.")
        return cls(adapter, config, device)

    def identity(self, stage: str, digest: Callable[[Path], str]) -> object:
        """Return all that a stage's result depends on besides its input, as a value that JSON can hold.

        `digest` hashes a file's content. The result is hashed into every cache key, so any change to its values or
        their order makes existing caches useless, and existing encoded shards are then refused.
        """
        adapter = self.adapter
        code = [type(adapter).__module__, type(adapter).__qualname__, adapter.encoding_version]
        parts = [adapter.parts.identity(name, digest) for name in self._stage_parts[stage]]
        options = {name: value for name, value in self._options.items() if name not in adapter.denoiser_options}
        noise = None
        shapes = None
        if stage == "condition":
            if adapter.noisy_condition:
                noise = self._noise
            # Two denoisers may share their encoders and still want different tensors from them.
            shapes = sorted(adapter.shapes(adapter.geometry().smallest()).items())
        identity: list[object] = [stage, code, parts, noise, options, shapes]
        if self._tiled and "vae" in self._stage_parts[stage]:
            # Tiles change the latents a little, most of all near their seams.
            identity.append("tiled")
        return identity

    def shapes(self, bucket: Bucket) -> Shapes:
        """Return the shapes of all stages' results for a clip of this size, without the batch dimension."""
        return self.adapter.shapes(bucket)

    @torch.no_grad()
    def encode_text(self, caption: str) -> Tensors:
        """Run the "text" stage, and count the caption if it was truncated."""
        self.loaded.truncation = None
        tensors = _copy_to_cpu(self.adapter.encode_text(self.loaded, caption))
        if self.loaded.truncation:
            self.truncated_count += 1
            self.first_truncated = self.first_truncated or caption
        return tensors

    @torch.no_grad()
    def encode_clip(self, stage: str, clip: Clip) -> Tensors:
        """Run the "video" stage or the "condition" stage, or bring a clip's loss mask to the size of its latents."""
        if stage == LOSS_MASK:
            return _copy_to_cpu({LOSS_MASK: self.adapter.latent_mask(clip.mask(LOSS_MASK))})
        if stage == "video":
            return _copy_to_cpu(self.adapter.encode_video(self.loaded, clip))
        return _copy_to_cpu(self.adapter.encode_condition(self.loaded, clip, self._noise))

    def release(self) -> None:
        """Free the components that are loaded. They are loaded again if they are needed later."""
        if self.loaded:
            self.loaded.clear()
            free_memory()


def _copy_to_cpu(tensors: Tensors) -> Tensors:
    return {
        name: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True) for name, tensor in tensors.items()
    }


class Truncation(NamedTuple):
    """The length of a caption that was too long for the text encoder, and how many of its tokens were kept."""

    tokens: int
    kept: int


class LazyParts(dict[str, Any]):
    """The `encoders` that an adapter is given: a dict that loads each frozen component when it is first indexed.

    `memory.text_encoder` and `memory.vae` say where each one goes.
    """

    def __init__(self, adapter: Adapter, device: torch.device, memory: MemoryConfig | None = None) -> None:
        self._adapter = adapter
        self._device = device
        self._memory = memory or MemoryConfig()
        self.truncation: Truncation | None = None

    def __missing__(self, name: str) -> Any:
        where = placement(self._adapter, self._memory, name)
        part = self._adapter.parts.load(name, CPU if where in ("host", "stream") else self._device)
        if where == "stream":
            _enable_block_swap(part, self._device)
        if where == "tiled":
            self._adapter.tile_vae(part)
        self[name] = part
        return part

    def note_truncation(self, tokens: int, kept: int) -> None:
        """Record that the caption being encoded has `tokens` tokens, of which only `kept` are read."""
        self.truncation = Truncation(tokens, kept)


def require_placement(adapter: Adapter, memory: MemoryConfig) -> None:
    """Refuse a `memory.text_encoder` or a `memory.vae` that this model cannot follow."""
    if memory.text_encoder != "device" and not adapter.text_parts:
        raise UserError(f"memory.text_encoder={memory.text_encoder}: this model has none. Remove it.")
    if memory.vae == "tiled":
        try:
            adapter.tile_vae(adapter.parts.empty("vae"))
        except (NotImplementedError, AttributeError):
            raise UserError("memory.vae=tiled: this model's VAE cannot tile. Use memory.vae=host.") from None


def placement(adapter: Adapter, memory: MemoryConfig, name: str) -> str:
    """Return where and how the frozen component `name` runs: "device", "host", "stream" or "tiled"."""
    if name in adapter.text_parts and adapter.parts.has_weights(name):
        return memory.text_encoder
    if name == "vae":
        return memory.vae
    return "device"


def encoder_layers(model: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """Return an encoder's repeated layers by name. These are the members of its outermost `ModuleList`s."""
    children = {prefix + name: child for name, child in model.named_children()}
    if isinstance(model, nn.ModuleList):
        return children
    found: dict[str, nn.Module] = {}
    for path, child in children.items():
        found |= encoder_layers(child, f"{path}.")
    return found


def _enable_block_swap(model: nn.Module, device: torch.device) -> None:
    """Make an encoder run on `device`, while the weights of its layers stay on the CPU until each is called."""
    swap = BlockSwap.attach(encoder_layers(model), device)
    # Only the names are listed, so that each original tensor is freed as soon as it has been replaced.
    names = [name for name, _ in model.named_parameters()]
    for name in names:
        assign(model, name, swap.place(name, model.get_parameter(name).data))
    if hasattr(model, "tie_weights"):
        model.tie_weights()  # type: ignore[operator]
    nn.Module.to(model, device)


class TokenCounter(LazyParts):
    """Finds out whether a caption would be truncated, with the tokenizer and without any weights.

    It runs the adapter's own `encode_text`, which may clean the caption or wrap it in a template, and stops it at the
    first call to a model.
    """

    def __missing__(self, name: str) -> Any:
        if self._adapter.parts.has_weights(name):
            return _ModelStub()
        return super().__missing__(name)

    def measure(self, caption: str) -> Truncation | None:
        """Return how the caption is truncated. None means that it fits, or that the adapter does not report it."""
        self.truncation = None
        # An outside adapter may ask the stub for more than a call, which raises AttributeError.
        with contextlib.suppress(_ModelCalled, AttributeError):
            self._adapter.encode_text(self, caption)
        return self.truncation


class _ModelCalled(Exception):
    """Ends `encode_text` once the caption has been tokenized."""


class _ModelStub:
    """Stands in for a text encoder that is not loaded."""

    device = CPU

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        raise _ModelCalled
