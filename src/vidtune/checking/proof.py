"""The comparisons that `vidtune check` makes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from vidtune import randomness
from vidtune.checking.oracle import Call, Oracle, Sampling, make_deterministic, report_fp32, stock_latents
from vidtune.exports.verify import relative_error
from vidtune.models.adapter import Adapter
from vidtune.models.encoders import ModelEncoder
from vidtune.samples import Bucket, Clip, Tensors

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
