"""Runs an adapter's encoders, holding each only for as long as it is used."""

import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from vidtune.config.schema import Config
from vidtune.errors import UserError
from vidtune.models.adapter import Adapter
from vidtune.samples import Bucket, Clip, Shapes, Tensors


class LazyParts(dict[str, Any]):
    def __init__(self, adapter: Adapter, device: torch.device) -> None:
        self._adapter, self._device = adapter, device

    def __missing__(self, name: str) -> Any:
        self[name] = self._adapter.parts.load(name, self._device)
        return self[name]


class ModelEncoder:
    """The three stages of encoding (text, video, condition), as the data side asks for them."""

    def __init__(self, adapter: Adapter, config: Config, device: torch.device) -> None:
        self.adapter, self.loaded = adapter, LazyParts(adapter, device)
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
        return [stage, code, parts, noise, options, wanted]

    def shapes(self, bucket: Bucket) -> Shapes:
        return self.adapter.shapes(bucket)

    @torch.no_grad()
    def encode_text(self, caption: str) -> Tensors:
        return _on_host(self.adapter.encode_text(self.loaded, caption))

    @torch.no_grad()
    def encode_clip(self, stage: str, clip: Clip) -> Tensors:
        if stage == "video":
            return _on_host(self.adapter.encode_video(self.loaded, clip))
        return _on_host(self.adapter.encode_condition(self.loaded, clip, self._noise))

    def release(self) -> None:
        if self.loaded:
            self.loaded.clear()
            free_memory()


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _on_host(tensors: Tensors) -> Tensors:
    return {
        name: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True) for name, tensor in tensors.items()
    }
