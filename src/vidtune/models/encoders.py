"""Runs an adapter's encoders, holding each only for as long as it is used."""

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
from vidtune.types import Bucket, Clip, Shapes, Tensors
from vidtune.utils.host_memory import free_memory
from vidtune.utils.modules import CPU, assign


class Cut(NamedTuple):
    """A caption has more tokens than the text encoder reads."""

    tokens: int
    kept: int


class LazyParts(dict[str, Any]):
    """Loads each frozen part on first use, where and how `memory` says."""

    def __init__(self, adapter: Adapter, device: torch.device, memory: MemoryConfig | None = None) -> None:
        self._adapter, self._device, self._memory = adapter, device, memory or MemoryConfig()
        self.cut: Cut | None = None
        if self._memory.text_encoder != "device" and not adapter.text_parts:
            raise UserError(f"memory.text_encoder={self._memory.text_encoder}: this model has none. Remove it.")
        if self._memory.vae == "tiled":
            try:
                adapter.tile_vae(adapter.parts.empty("vae"))
            except (NotImplementedError, AttributeError):
                raise UserError("memory.vae=tiled: this model's VAE cannot tile. Use memory.vae=host.") from None

    def note_cut(self, tokens: int, kept: int) -> None:
        self.cut = Cut(tokens, kept)

    def __missing__(self, name: str) -> Any:
        parts, manner = self._adapter.parts, placement(self._adapter, self._memory, name)
        part = parts.load(name, CPU if manner in ("host", "stream") else self._device)
        if manner == "stream":
            _stream(part, self._device)
        if manner == "tiled":
            self._adapter.tile_vae(part)
        self[name] = part
        return part


def _stream(model: nn.Module, device: torch.device) -> None:
    stream = BlockSwap(layers(model), device)
    for name in [name for name, _ in model.named_parameters()]:
        assign(model, name, stream.place(name, model.get_parameter(name).data))
    if hasattr(model, "tie_weights"):
        model.tie_weights()  # type: ignore[operator]
    nn.Module.to(model, device)


def placement(adapter: Adapter, memory: MemoryConfig, name: str) -> str:
    """The value of the `memory` key that governs a frozen part."""
    if name in adapter.text_parts and adapter.parts.has_weights(name):
        return memory.text_encoder
    return memory.vae if name == "vae" else "device"


def layers(model: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """The members of a model's outermost lists."""
    children = {prefix + name: child for name, child in model.named_children()}
    if isinstance(model, nn.ModuleList):
        return children
    return {name: layer for path, child in children.items() for name, layer in layers(child, f"{path}.").items()}


class ModelEncoder:
    """The three stages of encoding (text, video, condition), as the data side asks for them."""

    def __init__(self, adapter: Adapter, config: Config, device: torch.device) -> None:
        self.adapter, self.loaded = adapter, LazyParts(adapter, device, config.memory)
        self._tiled = config.memory.vae == "tiled"
        # How many encoded captions were cut short, and the first of them.
        self.cuts, self.first_cut = 0, ""
        self._noise, self._options = config.train.condition_noise, config.model.options
        if self._noise and not adapter.noisy_condition:
            raise UserError(f"train.condition_noise={self._noise} has no effect: this model adds none. Remove it.")
        used = {"text": adapter.text_parts, "video": adapter.video_parts, "condition": adapter.condition_parts}
        self._parts = {stage: names for stage, names in used.items() if names}
        self.stages, self.metadata_keys = tuple(self._parts), adapter.metadata_keys
        self.random_condition = adapter.random_condition or (adapter.noisy_condition and self._noise != 0)

    def identity(self, stage: str, digest: Callable[[Path], str]) -> object:
        adapter = self.adapter
        code = [type(adapter).__module__, type(adapter).__qualname__, adapter.encoding_version]
        parts = [adapter.parts.identity(name, digest) for name in self._parts[stage]]
        noise = self._noise if stage == "condition" and adapter.noisy_condition else None
        options = {name: value for name, value in self._options.items() if name not in adapter.denoiser_options}
        # Two denoisers may share their encoders and still want different tensors from them.
        wanted = sorted(adapter.shapes(adapter.geometry().smallest()).items()) if stage == "condition" else None
        # Tiles change the latents a little, most of all near their seams.
        tiled = ["tiled"] * (self._tiled and "vae" in self._parts[stage])
        return [stage, code, parts, noise, options, wanted, *tiled]

    def shapes(self, bucket: Bucket) -> Shapes:
        return self.adapter.shapes(bucket)

    @torch.no_grad()
    def encode_text(self, caption: str) -> Tensors:
        self.loaded.cut = None
        tensors = _on_host(self.adapter.encode_text(self.loaded, caption))
        if self.loaded.cut:
            self.cuts, self.first_cut = self.cuts + 1, self.first_cut or caption
        return tensors

    @torch.no_grad()
    def encode_clip(self, stage: str, clip: Clip) -> Tensors:
        if stage == "video":
            return _on_host(self.adapter.encode_video(self.loaded, clip))
        return _on_host(self.adapter.encode_condition(self.loaded, clip, self._noise))

    def release(self) -> None:
        if self.loaded:
            self.loaded.clear()
            free_memory()


class TokenCounter(LazyParts):
    """Runs an adapter's own text encoding as far as the first model, so it needs a tokenizer and no weights."""

    class _Reached(Exception):
        pass

    class _Absent:
        device = torch.device("cpu")

        def __call__(self, *arguments: Any, **keywords: Any) -> None:
            raise TokenCounter._Reached

    def __missing__(self, name: str) -> Any:
        return self._Absent() if self._adapter.parts.has_weights(name) else super().__missing__(name)

    def measure(self, caption: str) -> Cut | None:
        self.cut = None
        # An outside adapter may ask the stand-in for more than a call.
        with contextlib.suppress(self._Reached, AttributeError):
            self._adapter.encode_text(self, caption)
        return self.cut


def _on_host(tensors: Tensors) -> Tensors:
    return {
        name: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True) for name, tensor in tensors.items()
    }
