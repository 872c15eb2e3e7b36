"""The comparisons of `vidtune check`, which shows that an adapter trains what its stock pipeline samples.

The stock pipeline is run on a generated clip, with its denoiser replaced by an oracle. The oracle knows the clip's
clean latent, so it can answer each call with the adapter's exact training target. If the adapter is right, then:

- every argument that the pipeline passes equals the one that training would pass at the same noise level;
- each call goes to the expert that trains on that level;
- the scheduler, given these perfect predictions, ends at the VAE's own encoding of the clip.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution

from vidtune.denoiser.experts import trained_adapters
from vidtune.evaluation.pipeline import StopPipeline, forward_to, stub_model
from vidtune.models.adapter import Adapter, Encoders
from vidtune.models.encoders import ModelEncoder
from vidtune.objectives import Objective
from vidtune.types import Bucket, Clip, Input, Tensors
from vidtune.utils import randomness
from vidtune.utils.modules import relative_error

CAPTION = "A red  kite &amp; a café, at dusk"  # This is untidy on purpose, because some pipelines clean their prompts.
SAMPLING_STEPS = 10
# The relative error allowed for values that both sides compute in the same way.
_EXACT_TOLERANCE = 1e-4
# Schedulers round their timesteps to whole numbers, which moves the latents by about a thousandth.
_SAMPLED_TOLERANCE = 1e-2
# How many variants of a clip are checked if the conditioning is random, so that several kinds of mask are drawn.
_RANDOM_VARIANTS = 6
_BISECTIONS = 40


@dataclass(frozen=True)
class Finding:
    """The largest error that one comparison found for one size of clip. `vidtune check --json` prints its fields."""

    subject: str
    bucket: Bucket
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        """Whether the error is within the tolerance."""
        return self.error <= self.tolerance


class _Comparison(NamedTuple):
    """The result of one comparison for one clip."""

    subject: str
    error: float
    tolerance: float


@torch.no_grad()
def compare_with_pipeline(encoder: ModelEncoder) -> list[Finding]:
    """Compare the encoder's adapter with its stock pipeline, and return the worst finding for each subject and size.

    This patches the components that `encoder` has loaded, so do not train with it afterwards.
    """
    adapter = encoder.adapter
    _remove_posterior_noise(encoder.loaded["vae"])
    for name in adapter.text_parts:
        if adapter.parts.has_weights(name):
            _report_fp32(encoder.loaded[name])

    text: Tensors = {}
    empty_text: Tensors = {}
    if "text" in encoder.stages:
        text = encoder.encode_text(CAPTION)
        empty_text = encoder.encode_text("")

    worst: dict[tuple[str, Bucket], Finding] = {}
    for clip in _test_clips(encoder):
        for subject, error, tolerance in _check_clip(encoder, clip, text, empty_text):
            finding = Finding(subject, clip.bucket, math.inf if math.isnan(error) else error, tolerance)
            key = (subject, clip.bucket)
            if key not in worst or finding.error > worst[key].error:
                worst[key] = finding
    return list(worst.values())


def _test_clips(encoder: ModelEncoder) -> Iterator[Clip]:
    adapter = encoder.adapter
    geometry = adapter.geometry()
    square = geometry.smallest()
    if geometry.only:
        yield sample_clip(square, inputs=adapter.inputs)  # This clip is full size, and takes long to encode.
        return
    # The second size has another length as well as another shape, since some models treat odd and even lengths
    # differently.
    wide = Bucket(square.frames + geometry.frame_step, square.height, square.width + geometry.size_multiple)
    variants = _RANDOM_VARIANTS if "condition" in encoder.stages and adapter.random_condition else 1
    required = {name: declared for name, declared in adapter.inputs.items() if declared.required}
    for bucket in (square, wide):
        for variant in range(variants):
            yield sample_clip(bucket, variant, required)
        if required != adapter.inputs:
            yield sample_clip(bucket, inputs=adapter.inputs)


def sample_clip(bucket: Bucket, variant: int = 0, inputs: Mapping[str, Input] | None = None) -> Clip:
    """Generate a clip of smooth, drifting colours, with no symmetry that could hide a swapped or mirrored axis.

    `variant` changes only the seed of the clip's random conditioning. Each of `inputs` gets colours of its own.
    """
    made = {name: _sample_input(name, declared, bucket) for name, declared in (inputs or {}).items()}
    return Clip(_drifting_colours(bucket, "test clip"), fps=11, key=str(variant), inputs=made)


def _sample_input(name: str, declared: Input, bucket: Bucket) -> Any:
    if declared.kind == "images":
        # Another aspect ratio than the clip's shows whether an image is fitted as the pipeline fits it.
        return tuple(_drifting_colours(Bucket(declared.count, bucket.height + 6, bucket.width - 10), name))
    video = _drifting_colours(bucket, name)
    if declared.kind == "mask":
        return (video[..., 0] > video[..., 1]).byte().mul(255)
    return video[0] if declared.kind == "frame" else video


def _drifting_colours(size: Bucket, seed: str) -> torch.Tensor:
    coarse = torch.rand(1, 3, 3, 4, 5, generator=randomness.generator(seed))
    video = torch.nn.functional.interpolate(coarse, size, mode="trilinear")
    return video[0].permute(1, 2, 3, 0).mul(255).byte().contiguous()


def _check_clip(encoder: ModelEncoder, clip: Clip, text: Tensors, empty_text: Tensors) -> Iterator[_Comparison]:
    """Encode one clip as training does, sample it with the oracle, and make every comparison."""
    adapter = encoder.adapter
    sample = dict(text)
    for stage in encoder.stages:
        if stage != "text":
            sample |= encoder.encode_clip(stage, clip)
    shapes = {name: tuple(tensor.shape[1:]) for name, tensor in sample.items()}
    yield _Comparison("stated shapes", float(shapes != adapter.shapes(clip.bucket)), 0)

    clean = adapter.clean_latents(sample, randomness.generator("check"))
    oracle = _Oracle(adapter, adapter.objective(), sample, clean, randomness.generator("sampling"))
    oracle.run_pipeline(encoder.loaded, clip, CAPTION)
    yield from _compare_calls(oracle, sample, adapter.unconditional(sample | empty_text))
    yield _Comparison("noise range", _distance_outside_bounds(oracle), _SAMPLED_TOLERANCE)
    error = _difference(oracle.final_latents, _vae_latents(encoder.loaded["vae"], clip))
    yield _Comparison("sampler reaches the clip", error, _SAMPLED_TOLERANCE)


@dataclass
class _DenoiserCall:
    """One call that the pipeline made to a denoiser.

    Attributes:
        denoiser: The name of the component that was called.
        arguments: The call's arguments by name, with the latents first.
        level: The noise level at which training would pass the call's timestep.
        noise: The noise ε [1, C, T, H, W] that the call's latents hold, if they are at that level.
        batch_size: 2 if the pipeline batches the two branches of guidance, and otherwise 1.
    """

    denoiser: str
    arguments: dict[str, Any]
    level: float
    noise: torch.Tensor
    batch_size: int


@dataclass
class _Oracle:
    """A perfect denoiser for one clip, which records the calls that the stock pipeline makes to it."""

    adapter: Adapter
    objective: Objective
    # The clip as training encodes it, and its clean latent x0.
    sample: Tensors
    clean: torch.Tensor
    # The pipeline's source of noise.
    generator: torch.Generator

    # `run_pipeline` fills in the rest.
    calls: list[_DenoiserCall] = field(default_factory=list)
    # What the pipeline handed to the VAE to decode, as [B, C, T, H, W].
    final_latents: torch.Tensor | None = None
    # Whether the scheduler drew fresh noise between two calls.
    stochastic: bool = False
    _generator_state: torch.Tensor | None = None

    def run_pipeline(self, encoders: Encoders, clip: Clip, caption: str) -> None:
        """Run the stock pipeline with its real encoders, up to the point at which it would decode."""
        adapter = self.adapter
        components = {}
        for name in adapter.parts.names:
            if name in adapter.denoisers():
                stub = stub_model(adapter.parts, name)
                stub.forward = forward_to(self._denoise, name, stub)
                components[name] = stub
            else:
                components[name] = encoders[name]
        pipeline = adapter.pipeline(components)
        pipeline.set_progress_bar_config(disable=True)
        inputs = adapter.pipeline_inputs(clip, caption, 0.0)
        components["vae"].decode = self._stop_at_decode
        with contextlib.suppress(StopPipeline):
            pipeline(**inputs, num_inference_steps=SAMPLING_STEPS, generator=self.generator)
        del components["vae"].decode

    def training_inputs(
        self, sample: Tensors, level: float, noise: torch.Tensor, batch_size: int = 1
    ) -> dict[str, Any]:
        """Return the arguments that training would pass to the denoiser for this conditioning, level and noise."""
        noisy = self.objective.input(level).of(self.clean, noise).expand(batch_size, *self.clean.shape[1:])
        timestep = torch.tensor([self.objective.timestep(level)] * batch_size)
        return self.adapter.denoiser_inputs(noisy, timestep, sample, torch.float32)

    def _denoise(self, name: str, arguments: dict[str, Any]) -> torch.Tensor:
        """Work out which noise the latents hold, and answer with the training target for that noise."""
        state = self.generator.get_state()
        if self._generator_state is not None and not torch.equal(state, self._generator_state):
            self.stochastic = True
        self._generator_state = state

        level = self._level_of(float(arguments["timestep"].max()))
        latents = self.adapter.unpack(next(iter(arguments.values())), self.clean.shape)
        noisy = latents[:, : self.clean.shape[1]].float()  # Any further channels hold conditioning.
        mix = self.objective.input(level)
        noise = (noisy - mix.clean * self.clean) / max(mix.noise, 1e-6)
        self.calls.append(_DenoiserCall(name, arguments, level, noise[:1], len(noisy)))
        return self.adapter.pack(self.objective.target(level).of(self.clean, noise))

    def _level_of(self, timestep: float) -> float:
        """Find a timestep's noise level by bisection through the adapter's code, so no second formula is trusted."""
        low, high = 0.0, 1.0
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            if self.training_inputs(self.sample, middle, self.clean)["timestep"].max() < timestep:
                low = middle
            else:
                high = middle
        return high

    def _stop_at_decode(self, latents: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        self.final_latents = latents if latents.ndim == 5 else latents.transpose(0, 1)[None]
        raise StopPipeline


def _compare_calls(oracle: _Oracle, conditional: Tensors, unconditional: Tensors) -> Iterator[_Comparison]:
    """Compare each argument of each call with training's, and check that both branches of guidance were called."""
    choices = oracle.adapter.condition_choices
    branches = {"conditional": choices(conditional), "unconditional": choices(unconditional)}
    seen: set[str] = set()
    for call in oracle.calls:
        # With a perfect denoiser, a deterministic scheduler keeps its first noise. So each step must be the training
        # input for that same noise.
        noise = call.noise if oracle.stochastic else oracle.calls[0].noise
        order, errors = _match_branches(oracle, call, branches, noise)
        seen.update(order)
        latents_name = next(iter(call.arguments))
        for name, error in errors.items():
            yield _Comparison(f"input {name}", error, _SAMPLED_TOLERANCE if name == latents_name else _EXACT_TOLERANCE)
    if oracle.adapter.guidance_distilled:
        yield _Comparison("the prompt's branch", float("conditional" not in seen), 0)
    else:
        yield _Comparison("both branches of guidance", float(seen != set(branches)), 0)


def _match_branches(
    oracle: _Oracle, call: _DenoiserCall, branches: dict[str, list[Tensors]], noise: torch.Tensor
) -> tuple[tuple[str, ...], dict[str, float]]:
    """Find which branches of guidance a call fits best, and return them with the error of each argument.

    A pipeline runs the two branches one after the other, or as one batch in either order. `branches` lists the forms
    in which training gives each one's conditioning, and the call may match any of them.
    """
    names = tuple(branches)
    orders = [(name,) for name in names] if call.batch_size == 1 else [names, names[::-1]]
    matches = []
    for order in orders:
        for samples in itertools.product(*(branches[name] for name in order)):
            batch = {key: torch.cat([sample[key] for sample in samples]) for key in samples[0]}
            inputs = oracle.training_inputs(batch, call.level, noise, len(order))
            matches.append((order, _argument_errors(call, inputs)))
    # Infinite errors are capped, so that the other arguments can still tell two orders apart.
    return min(matches, key=lambda match: sum(min(error, 1e9) for error in match[1].values()))


def _argument_errors(call: _DenoiserCall, training: dict[str, Any]) -> dict[str, float]:
    """Return the error of each argument that either side passes. It is infinite if only one side does."""
    stock = {name: value for name, value in call.arguments.items() if value is not None and name != "return_dict"}
    errors = {name: _difference(training.get(name), stock.get(name)) for name in stock | training}
    training_timesteps = _timestep_rows(training["timestep"])
    stock_timesteps = _timestep_rows(stock["timestep"])
    largest_gap = (training_timesteps - stock_timesteps).abs().max()
    errors["timestep"] = float(largest_gap / stock_timesteps.abs().max().clamp_min(1))
    return errors


def _timestep_rows(timestep: Any) -> torch.Tensor:
    """Shape timesteps to broadcast over [B, tokens], since one for a batch or a sample stands for all its tokens."""
    tensor = torch.as_tensor(timestep).double()
    return tensor.reshape(-1, 1) if tensor.ndim < 2 else tensor


def _difference(ours: Any, stock: Any) -> float:
    """Return the relative error between two tensors, numbers or sequences of them. Other values must be equal."""
    if isinstance(ours, torch.Tensor) and isinstance(stock, torch.Tensor):
        return relative_error(ours, stock) if ours.shape == stock.shape else math.inf
    if isinstance(ours, torch.Tensor) and isinstance(stock, int | float):
        # Training may give each sample its own value, where the pipeline has one for the whole batch.
        return relative_error(ours, torch.full(ours.shape, stock))
    if isinstance(ours, tuple | list) and isinstance(stock, tuple | list) and len(ours) == len(stock):
        return max(map(_difference, ours, stock))
    if isinstance(ours, int | float) and isinstance(stock, int | float):
        return abs(ours - stock) / max(abs(stock), 1e-12)
    return 0.0 if type(ours) is type(stock) and ours == stock else math.inf


def _distance_outside_bounds(oracle: _Oracle) -> float:
    """Return how far the pipeline calls a trained expert outside its noise levels, or another expert inside them."""
    distances = []
    for trained in trained_adapters(oracle.adapter):
        low, high = trained.objective().bounds
        for call in oracle.calls:
            margin = min(call.level - low, high - call.level)  # This is positive inside the bounds.
            distances.append(-margin if call.denoiser == trained.denoiser else margin)
    return max(0.0, *distances)


def _vae_latents(vae: Any, clip: Clip) -> torch.Tensor:
    """Return the VAE's own encoding of a clip, [1, C, T, H, W], with none of the adapter's normalization."""
    video = clip.video()
    if any(isinstance(layer, torch.nn.Conv3d) for layer in vae.encoder.modules()):
        return vae.encode(video).latent_dist.mode()
    # An encoder with no 3D convolution takes the frames as a batch of images.
    return vae.encode(video[0].transpose(0, 1)).latent_dist.mode().transpose(0, 1)[None]


def _remove_posterior_noise(vae: Any) -> None:
    """Make the VAE's posterior deterministic, so that training and the pipeline must agree even where they sample."""
    encode = vae.encode

    def encode_without_noise(pixels: torch.Tensor) -> Any:
        output = encode(pixels)
        return type(output)(DiagonalGaussianDistribution(output.latent_dist.parameters, deterministic=True))

    vae.encode = encode_without_noise


def _report_fp32(text_encoder: Any) -> None:
    """Make a text encoder's `dtype` say fp32, without changing its weights.

    Pipelines cast images to their text encoder's dtype, and a large encoder's bf16 would not suit the fp32 VAE.
    """
    base = type(text_encoder)
    text_encoder.__class__ = type(base.__name__, (base,), {"dtype": torch.float32, "__module__": base.__module__})
