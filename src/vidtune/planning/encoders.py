"""Measures the frozen components of a pipeline: the weights of each, and the activations of the VAE."""

import math
from typing import Any, NamedTuple

import torch

from vidtune.evaluation.sampler import frames_at_once
from vidtune.models.adapter import Adapter
from vidtune.models.encoders import encoder_layers
from vidtune.planning.tracing import Tracer, fill_with_fakes
from vidtune.types import Bucket, Clip
from vidtune.utils.torch_compat import fake_tensor_mode

# Three channels in fp32.
_BYTES_PER_PIXEL = 12


def input_videos(adapter: Adapter) -> int:
    """Count the named inputs that are as large as a clip, for a model that takes a control video.

    An inpainting model's mask is left out, since it only takes the place of the random one.
    """
    kinds = [declared.kind for declared in adapter.inputs.values()]
    return kinds.count("video") + kinds.count("mask") if "video" in kinds else 0


class ComponentWeights(NamedTuple):
    """The bytes of a frozen component's weights.

    Attributes:
        total: All of them.
        in_layers: Those in its repeated layers, which can be kept on the host and copied in one layer at a time.
        largest_layer: Those in the largest such layer.
    """

    total: int
    in_layers: int
    largest_layer: int


class FrozenComponents:
    """Measures an adapter's text encoders, image encoders and VAE from their configs. It loads no weights."""

    def __init__(self, adapter: Adapter, gpu: bool) -> None:
        self._adapter = adapter
        self._gpu = gpu
        self._weights: dict[str, ComponentWeights] = {}

    def weights(self, name: str) -> ComponentWeights:
        """Return the size of a component's weights. It is 0 for one that has none, such as a tokenizer."""
        if name not in self._weights:
            self._weights[name] = self._measure_weights(name)
        return self._weights[name]

    def _measure_weights(self, name: str) -> ComponentWeights:
        parts = self._adapter.parts
        if not parts.has_weights(name):
            return ComponentWeights(0, 0, 0)
        model = parts.empty(name)
        count = sum(parameter.numel() for parameter in model.parameters())
        itemsize = parts.dtype_at(count).itemsize
        layer_sizes = []
        for layer in encoder_layers(model).values():
            layer_sizes.append(itemsize * sum(parameter.numel() for parameter in layer.parameters()))
        return ComponentWeights(itemsize * count, sum(layer_sizes), max(layer_sizes, default=0))

    def vae_activations(self, bucket: Bucket, tiled: bool, decoding: bool) -> int:
        """Estimate the peak bytes of activations while the VAE encodes or decodes one clip of the bucket's size.

        Most VAEs work through a clip a few frames at a time, which makes a long clip slow to trace. So two short clips
        are traced, and the peak is extrapolated linearly from them. With `tiled`, or if the VAE's own config turns
        tiling on, they are the size of one tile. A VAE that always cuts a long clip into tiles in time is traced on one
        of those.
        """
        vae = self._adapter.parts.empty("vae")
        geometry = self._adapter.geometry()
        height, width = bucket.height, bucket.width
        full_size_clips = 0
        framewise = "use_framewise_decoding" if decoding else "use_framewise_encoding"
        tile_frames = vae.tile_sample_min_num_frames + 1 if getattr(vae, framewise, False) else math.inf
        if tiled or getattr(vae, "use_tiling", False):
            self._adapter.tile_vae(vae)
            tile_height = getattr(vae, "tile_sample_min_height", math.inf)
            tile_width = getattr(vae, "tile_sample_min_width", math.inf)
            height = min(height, geometry.nearest_side(min(height, tile_height)))
            width = min(width, geometry.nearest_side(min(width, tile_width)))
            vae.use_tiling = False
            # Decoding also holds the decoded tiles, their rows and the finished clip. Encoding holds only its input.
            full_size_clips = 4 if decoding else 1

        stride = geometry.frame_step * math.ceil(4 / geometry.frame_step)
        short = min(bucket.frames, geometry.frames_within(1 + 2 * stride))
        longer = min(bucket.frames, geometry.frames_within(1 + 3 * stride))
        if bucket.frames > tile_frames:
            short = longer = int(tile_frames)
            setattr(vae, framewise, False)
            full_size_clips = 4 if decoding else 1
        trace = self._trace_decoding if decoding else self._trace_encoding
        with fake_tensor_mode(), torch.no_grad():
            fill_with_fakes(vae)
            peak = trace(vae, Bucket(longer, height, width))
            if bucket.frames > longer > short:
                growth = max(0, peak - trace(vae, Bucket(short, height, width)))
                peak += growth * (bucket.frames - longer) // (longer - short)
        return peak + full_size_clips * _BYTES_PER_PIXEL * math.prod(bucket)

    def _trace_encoding(self, vae: Any, bucket: Bucket) -> int:
        clip = Clip(torch.empty(*bucket, 3, dtype=torch.uint8), fps=8)
        with Tracer(self._gpu) as tracer:
            self._adapter.encode_video({"vae": vae}, clip)
        return tracer.peak

    def _trace_decoding(self, vae: Any, bucket: Bucket) -> int:
        channels, frames, *size = self._adapter.shapes(bucket)["mean"]
        with Tracer(self._gpu) as tracer:
            if self._adapter.geometry().frame_step == 1:
                # A VAE that does not compress time takes frames as a batch, and sampling gives it a few at a time.
                count = min(frames, frames_at_once((bucket.height, bucket.width)))
                vae.decode(torch.empty(count, channels, *size), num_frames=count)
            else:
                latents = torch.empty(1, channels, frames, *size)
                vae.decode(latents, **self._adapter.decoder_inputs(latents))
        return tracer.peak
