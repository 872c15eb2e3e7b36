"""Sets up sampling outside of training, for `vidtune sample` and `vidtune evaluate`."""

import dataclasses
import math
from contextlib import suppress

from vidtune.config.schema import Config
from vidtune.denoiser.attention import SMALL_SHAPE, KernelChoice, choose_kernel
from vidtune.denoiser.build import MetaDenoiser
from vidtune.denoiser.precision import Precision, resolve_precision
from vidtune.denoiser.selection import Selection
from vidtune.distributed.context import DistContext
from vidtune.evaluation.denoisers import DenoiserLoader
from vidtune.evaluation.parallelism import choose_parallelism, room_for_weights
from vidtune.evaluation.requests import SampleRequest
from vidtune.evaluation.sampler import Sampler
from vidtune.models.adapter import Adapter
from vidtune.planning.tracing import trace_attention_shape
from vidtune.types import Bucket
from vidtune.utils import console


def divide_work(
    config: Config,
    adapter: Adapter,
    dist: DistContext,
    requests: list[SampleRequest],
    context_parallel: int | None,
    trained_kernel: str | None,
    progress: bool = True,
) -> tuple[Sampler, DenoiserLoader]:
    """Settle the precision, what each rank does and the attention kernel, and say what they are.

    No model is loaded. `progress` shows the pipeline's own progress bar for each video.
    """
    precision = resolve_precision(config.precision, config.model.native.dtype, dist.device)
    buckets = [request.clip.bucket for request in requests]
    tokens = [adapter.tokens(adapter.shapes(bucket)["mean"][1:]) for bucket in buckets]
    chosen = choose_parallelism(config, adapter, dist, precision, tokens, context_parallel, room_for_weights(dist))
    config = dataclasses.replace(config, strategy=chosen.strategy)
    dist = dataclasses.replace(dist, cp_size=chosen.strategy.context_parallel)

    attention = _choose_attention(config, adapter, dist, precision, max(buckets, key=math.prod), trained_kernel)
    loader = DenoiserLoader(
        config, adapter, dist, precision, attention.kernel, len(requests), chosen.fits, chosen.experts_fit
    )
    sampler = Sampler(config, adapter, dist, requests, progress=progress and dist.rank == 0)
    lines = [f"Device: {dist.world_size} × {dist.device.type}; {precision}", f"Attention: {attention}"]
    console.say("\n".join([*lines, *chosen.explanation]))
    return sampler, loader


def _choose_attention(
    config: Config, adapter: Adapter, dist: DistContext, precision: Precision, bucket: Bucket, previous: str | None
) -> KernelChoice:
    """Choose the attention kernel as training does: on a GPU, for the shape of the largest self-attention."""
    shape = SMALL_SHAPE
    if dist.device.type == "cuda" and config.speed.attention != "sdpa":
        # An outside model may do what fake tensors cannot, and still sample.
        with suppress(Exception):
            shape = trace_attention_shape(MetaDenoiser.create(adapter, Selection([]), precision), config, bucket)
    return choose_kernel(
        config.speed.attention,
        shape,
        precision.compute,
        dist.device,
        dist.all_gather,
        previous,
        adapter.masked_attention,
    )
