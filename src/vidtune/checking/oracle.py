"""Runs the stock pipeline with a perfect denoiser: one that answers with the adapter's own training target."""

import contextlib
import functools
import inspect
from dataclasses import dataclass, field
from typing import Any

import torch
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution

from vidtune import randomness
from vidtune.models.adapter import Adapter
from vidtune.models.encoders import LazyParts
from vidtune.models.filling import assign, placeholder
from vidtune.samples import Clip, Tensors

SAMPLING_STEPS = 10
_BISECTIONS = 40


@dataclass
class Call:
    """One call that the pipeline made to a denoiser."""

    part: str
    arguments: dict[str, Any]
    # The training level whose timestep is nearest to the call's, and the noise that the call's latents then imply.
    level: float
    noise: torch.Tensor
    rows: int


@dataclass
class Sampling:
    calls: list[Call] = field(default_factory=list)
    # What the pipeline handed the VAE to decode, as [B, C, T, H, W].
    latents: torch.Tensor | None = None
    # Whether the sampler drew fresh noise on the way.
    stochastic: bool = False


class _Arrived(Exception):
    """Ends the pipeline where decoding would begin."""


class Oracle:
    def __init__(self, adapter: Adapter, encoders: LazyParts, sample: Tensors) -> None:
        self.adapter, self.encoders, self.sample = adapter, encoders, sample
        self.objective = adapter.objective()
        self._generator = randomness.generator("sampling")
        self._state: torch.Tensor | None = None
        self._sampling = Sampling()
        self.clean = adapter.clean_latents(sample, randomness.generator("check"))

    def training_inputs(self, sample: Tensors, level: float, noise: torch.Tensor, rows: int = 1) -> dict[str, Any]:
        noisy = self.objective.input(level).of(self.clean, noise).expand(rows, *self.clean.shape[1:])
        timestep = torch.tensor([self.objective.timestep(level)] * rows)
        return self.adapter.denoiser_inputs(noisy, timestep, sample, torch.float32)

    def run(self, clip: Clip, caption: str) -> Sampling:
        parts = {name: self._part(name) for name in self.adapter.parts.names}
        pipeline = self.adapter.pipeline(parts)
        pipeline.set_progress_bar_config(disable=True)
        inputs = self.adapter.pipeline_inputs(clip, caption, 0.0)
        parts["vae"].decode = self._arrive
        with contextlib.suppress(_Arrived):
            pipeline(**inputs, num_inference_steps=SAMPLING_STEPS, generator=self._generator)
        del parts["vae"].decode
        return self._sampling

    def _part(self, name: str) -> Any:
        if name not in self.adapter.denoisers():
            return self.encoders[name]
        # The real class and config, for the pipeline to read, with no memory behind its weights.
        model = self.adapter.parts.empty(name)
        for key, parameter in model.named_parameters():
            assign(model, key, placeholder(parameter.shape))
        model.forward = functools.partial(self._answer, name, inspect.signature(model.forward))
        return model

    def _answer(self, part: str, signature: inspect.Signature, *args: Any, **kwargs: Any) -> tuple[torch.Tensor]:
        arguments = signature.bind(*args, **kwargs).arguments
        state = self._generator.get_state()
        self._sampling.stochastic |= self._state is not None and not torch.equal(state, self._state)
        self._state = state
        level = self._level(float(arguments["timestep"].max()))
        latents = self.adapter.unpack(arguments[next(iter(signature.parameters))], self.clean.shape)
        noisy, mix = latents[:, : self.clean.shape[1]].float(), self.objective.input(level)
        noise = (noisy - mix.clean * self.clean) / max(mix.noise, 1e-6)
        self._sampling.calls.append(Call(part, arguments, level, noise[:1], len(noisy)))
        return (self.adapter.pack(self.objective.target(level).of(self.clean, noise)),)

    def _level(self, timestep: float) -> float:
        """By bisection through the adapter's own code, so that there is no second formula to trust."""
        low, high = 0.0, 1.0
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            fed = self.training_inputs(self.sample, middle, self.clean)["timestep"].max()
            low, high = (middle, high) if fed < timestep else (low, middle)
        return high

    def _arrive(self, latents: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        self._sampling.latents = latents if latents.ndim == 5 else latents.transpose(0, 1)[None]
        raise _Arrived


def make_deterministic(vae: Any) -> None:
    """With no posterior noise, training and the pipeline must agree exactly wherever either of them samples."""
    encode = vae.encode

    def without_noise(pixels: torch.Tensor) -> Any:
        output = encode(pixels)
        return type(output)(DiagonalGaussianDistribution(output.latent_dist.parameters, deterministic=True))

    vae.encode = without_noise


def report_fp32(encoder: Any) -> None:
    """Pipelines bring images to their text encoder's dtype, and a large encoder's bf16 would not suit the fp32 VAE."""
    kind = type(encoder)
    encoder.__class__ = type(kind.__name__, (kind,), {"dtype": torch.float32, "__module__": kind.__module__})


def stock_latents(vae: Any, clip: Clip) -> torch.Tensor:
    """The VAE's own encoding, with none of the adapter's arithmetic."""
    video = clip.video()
    if any(isinstance(layer, torch.nn.Conv3d) for layer in vae.encoder.modules()):
        return vae.encode(video).latent_dist.mode()
    return vae.encode(video[0].transpose(0, 1)).latent_dist.mode().transpose(0, 1)[None]
