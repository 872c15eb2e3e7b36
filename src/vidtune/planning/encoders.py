"""What the encoders and the VAE's decoder need."""

import functools
import math
from typing import Any, NamedTuple

import torch

from vidtune.evaluation.sampler import frames_at_once
from vidtune.models.adapter import Adapter
from vidtune.models.encoders import layers
from vidtune.planning.tracing import Tracer, fake_mode, fill_with_fakes
from vidtune.types import Bucket, Clip


class EncoderCost(NamedTuple):
    """Bytes of weights."""

    whole: int
    # In all its layers, and in the largest.
    layered: int
    layer: int


class FrozenParts:
    def __init__(self, adapter: Adapter, gpu: bool) -> None:
        self._adapter, self._gpu = adapter, gpu
        self.weights = functools.cache(self._weights)

    def _weights(self, name: str) -> EncoderCost:
        parts = self._adapter.parts
        if not parts.has_weights(name):
            return EncoderCost(0, 0, 0)
        model = parts.empty(name)
        count = sum(value.numel() for value in model.parameters())
        itemsize = parts.dtype_at(count).itemsize
        each = [itemsize * sum(value.numel() for value in layer.parameters()) for layer in layers(model).values()]
        return EncoderCost(itemsize * count, sum(each), max(each, default=0))

    def activations(self, bucket: Bucket, tiled: bool, decoding: bool) -> int:
        """Traces two short clips, and continues the line through them: most VAEs take a few frames at a time."""
        vae, geometry = self._adapter.parts.empty("vae"), self._adapter.geometry()
        size: tuple[int, ...] = bucket[1:]
        whole_clips = 0
        if tiled:
            self._adapter.tile_vae(vae)
            tile = [getattr(vae, f"tile_sample_min_{side}", math.inf) for side in ("height", "width")]
            size = tuple(
                min(side, geometry.nearest_side(min(side, limit))) for side, limit in zip(size, tile, strict=True)
            )
            # The tiles, their rows and the finished clip, or just the clip that goes in.
            vae.use_tiling, whole_clips = False, 4 if decoding else 1
        step = geometry.frame_step * math.ceil(4 / geometry.frame_step)
        short, longer = (min(bucket.frames, 1 + count * step) for count in (2, 3))
        trace = self._decode if decoding else self._encode
        with fake_mode(), torch.no_grad():
            fill_with_fakes(vae)
            peak = trace(vae, Bucket(longer, *size))
            if bucket.frames > longer:
                growth = max(0, peak - trace(vae, Bucket(short, *size)))
                peak += growth * (bucket.frames - longer) // (longer - short)
        return peak + whole_clips * 12 * math.prod(bucket)

    def _encode(self, vae: Any, bucket: Bucket) -> int:
        clip = Clip(torch.empty(*bucket, 3, dtype=torch.uint8), fps=8)
        with Tracer(self._gpu) as tracer:
            self._adapter.encode_video({"vae": vae}, clip)
        return tracer.peak

    def _decode(self, vae: Any, bucket: Bucket) -> int:
        channels, frames, *size = self._adapter.shapes(bucket)["mean"]
        with Tracer(self._gpu) as tracer:
            if self._adapter.geometry().frame_step == 1:
                count = min(frames, frames_at_once((bucket.height, bucket.width)))
                vae.decode(torch.empty(count, channels, *size), num_frames=count)
            else:
                vae.decode(torch.empty(1, channels, frames, *size))
        return tracer.peak
