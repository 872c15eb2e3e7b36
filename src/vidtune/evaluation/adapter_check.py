"""The comparisons that `vidtune check` makes."""

import contextlib
import functools
import inspect
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution

from vidtune.models.adapter import Adapter
from vidtune.models.encoders import LazyParts, ModelEncoder
from vidtune.types import Bucket, Clip, Tensors
from vidtune.utils import randomness
from vidtune.utils.modules import assign, placeholder, relative_error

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


CAPTION = "A red  kite &amp; a café, at dusk"  # Untidy on purpose: some pipelines clean their prompts.
_EXACT = 1e-4
# Samplers round their timesteps to whole numbers, which moves the latents by about a thousandth.
_SAMPLED = 1e-2
_MASK_VARIANTS = 6


@dataclass(frozen=True)
class Finding:
    subject: str
    bucket: Bucket
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


@torch.no_grad()
def prove(encoder: ModelEncoder) -> list[Finding]:
    """The worst finding for each subject and size."""
    adapter = encoder.adapter
    worst: dict[tuple[str, Bucket], Finding] = {}
    make_deterministic(encoder.loaded["vae"])
    for name in filter(adapter.parts.has_weights, adapter.text_parts):
        report_fp32(encoder.loaded[name])
    texts = [encoder.encode_text(text) if "text" in encoder.stages else {} for text in (CAPTION, "")]
    variants = _MASK_VARIANTS if "condition" in encoder.stages and adapter.random_condition else 1
    for bucket in _buckets(adapter):
        for variant in range(1 if adapter.geometry().only else variants):
            for subject, error, tolerance in _examine(encoder, sample_clip(bucket, variant), *texts):
                finding = Finding(subject, bucket, math.inf if math.isnan(error) else error, tolerance)
                worst[subject, bucket] = max(worst.get((subject, bucket), finding), finding, key=lambda f: f.error)
    return list(worst.values())


def _buckets(adapter: Adapter) -> list[Bucket]:
    geometry = adapter.geometry()
    square = geometry.smallest()
    # Another length as well as another shape: some models treat odd and even lengths differently.
    wide = Bucket(square.frames + geometry.frame_step, square.height, square.width + geometry.size_multiple)
    return [square] if geometry.only else [square, wide]


def sample_clip(bucket: Bucket, variant: int = 0) -> Clip:
    """Smooth colours that drift, with no symmetry that could hide a swapped or mirrored axis."""
    coarse = torch.rand(1, 3, 3, 4, 5, generator=randomness.generator("test clip"))
    video = torch.nn.functional.interpolate(coarse, bucket, mode="trilinear")
    return Clip(video[0].permute(1, 2, 3, 0).mul(255).byte().contiguous(), fps=11, key=str(variant))


def _examine(encoder: ModelEncoder, clip: Clip, text: Tensors, no_text: Tensors) -> Iterator[tuple[str, float, float]]:
    adapter, sample = encoder.adapter, dict(text)
    for stage in encoder.stages:
        sample |= encoder.encode_clip(stage, clip) if stage != "text" else {}
    shapes = {name: tuple(tensor.shape[1:]) for name, tensor in sample.items()}
    yield "stated shapes", float(shapes != adapter.shapes(clip.bucket)), 0

    oracle = Oracle(adapter, encoder.loaded, sample)
    sampling = oracle.run(clip, CAPTION)
    yield from _compare_calls(oracle, sampling, sample, adapter.unconditional(sample | no_text))
    yield "noise range", _outside_range(oracle, sampling), _SAMPLED
    yield (
        "sampler reaches the clip",
        _difference(sampling.latents, stock_latents(encoder.loaded["vae"], clip)),
        _SAMPLED,
    )


def _compare_calls(
    oracle: Oracle, sampling: Sampling, conditional: Tensors, unconditional: Tensors
) -> Iterator[tuple[str, float, float]]:
    branches, seen = {"conditional": conditional, "unconditional": unconditional}, set[str]()
    for call in sampling.calls:
        # Guided by a perfect denoiser, a sampler keeps its first noise, so each step must be a training input.
        noise = call.noise if sampling.stochastic else sampling.calls[0].noise
        # A pipeline runs the two branches one after the other, or as one batch in either order.
        orders = [(name,) for name in branches] if call.rows == 1 else [tuple(branches), tuple(branches)[::-1]]
        outcomes = {}
        for order in orders:
            batch = {key: torch.cat([branches[name][key] for name in order]) for key in conditional}
            outcomes[order] = _differences(call, oracle.training_inputs(batch, call.level, noise, len(order)))
        best = min(outcomes, key=lambda order: sum(min(error, 1e9) for error in outcomes[order].values()))
        seen.update(best)
        latents = next(iter(call.arguments))
        for name, error in outcomes[best].items():
            yield f"input {name}", error, _SAMPLED if name == latents else _EXACT
    yield "both branches of guidance", float(seen != set(branches)), 0


def _differences(call: Call, fed: dict[str, Any]) -> dict[str, float]:
    recorded = {name: value for name, value in call.arguments.items() if value is not None and name != "return_dict"}
    timesteps = [torch.as_tensor(side["timestep"]).double() for side in (fed, recorded)]
    # One timestep for a batch, or for a sample, stands for the same one on each of its tokens.
    rows = [t.reshape(-1, 1) if t.ndim < 2 else t for t in timesteps]
    errors = {name: _difference(fed.get(name), recorded.get(name)) for name in {**recorded, **fed}}
    return errors | {"timestep": float((rows[0] - rows[1]).abs().max() / rows[1].abs().max().clamp_min(1))}


def _difference(ours: Any, stock: Any) -> float:
    if isinstance(ours, torch.Tensor) and isinstance(stock, torch.Tensor):
        return relative_error(ours, stock) if ours.shape == stock.shape else math.inf
    if isinstance(ours, tuple | list) and isinstance(stock, tuple | list) and len(ours) == len(stock):
        return max(map(_difference, ours, stock))
    if isinstance(ours, int | float) and isinstance(stock, int | float):
        return abs(ours - stock) / max(abs(stock), 1e-12)
    return 0.0 if type(ours) is type(stock) and ours == stock else math.inf


def _outside_range(oracle: Oracle, sampling: Sampling) -> float:
    """How far the sampler's use of the trained expert strays from the levels that it trains on."""
    low, high = oracle.objective.bounds
    depths = [(call, min(call.level - low, high - call.level)) for call in sampling.calls]
    return max(0.0, *(-depth if call.part == oracle.adapter.denoiser else depth for call, depth in depths))
