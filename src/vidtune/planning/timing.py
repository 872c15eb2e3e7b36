"""Estimates how long a step and a whole job take, from the planner's traces and round figures for the hardware.

The estimates rank the candidates of `strategy=auto`, decide whether compiling repays itself, and give the hours that
`vidtune plan` and `vidtune train` print. The rates that they assume are at the top of this file.
"""

import math
from typing import NamedTuple

import torch

from vidtune.config.gpus import GPUS
from vidtune.config.schema import Config
from vidtune.config.validate import with_overrides
from vidtune.config.validate_data import prior_share
from vidtune.config.validate_shortcuts import may_route, routing_ratios
from vidtune.distributed.backends import backend_class
from vidtune.distributed.parallelize import checkpointing_policies
from vidtune.planning.measurements import CLIPS_IN_CACHE, NO_RECOMPUTATION, Measurements
from vidtune.planning.plan import GIB, Machine
from vidtune.planning.tracing import StepTrace
from vidtune.types import Bucket
from vidtune.utils.allocation import core_count

# A GPU's rates, as shares of its peak FLOPs per second in half precision.
_GPU_MATMUL_SHARE = 0.6
_GPU_ATTENTION_SHARE = 0.45
_GPU_VAE_SHARE = 0.07  # Most VAEs run in fp32, a few frames at a time.
_GPU_FP32_SHARE = 0.15  # A factor on the first two, if the denoiser computes in fp32.
_GPU_BYTES_PER_FLOP = 1 / 300
# A GPU of unknown type is taken to be as fast as the first of these that has about as much memory, or as the last.
_TYPICAL_GPUS = ("rtx4070", "rtx4080", "rtx4090", "rtx5090", "a100")
# A CPU's rates.
_CPU_FLOPS_PER_THREAD = 5e10
_CPU_BYTES_PER_SECOND = 1e10
# The true time is expected between these multiples of the estimate.
_GPU_RANGE = (0.7, 1.5)
_CPU_RANGE = (0.5, 2.0)

_HOST_BYTES_PER_SECOND = 2e10  # Between a GPU and the host.
_UNPINNED_BYTES_PER_SECOND = 4e9  # From a GPU into newly allocated host memory that is not pinned.
_PEER_BYTES_PER_SECOND = 1e11  # Between GPUs.
_EXPOSED_TRANSFER_SHARE = 0.1  # Transfers that overlap the computation still cost this share of their time.
_OFFLOAD_SHARE = 0.3  # The time that offloading activations takes, as a share of the computation.
_CONTEXT_PARALLEL_EXPONENT = 0.1  # Sharing a clip among n ranks makes each one's part n ** this times slower.
_PYTHON_SECONDS_PER_BLOCK = 0.008  # Launching one block's operators, forward and backward. A GPU works meanwhile.

_FORWARD_SHARE = 0.36  # The forward pass's share of a micro-batch in which nothing is recomputed.
_ELEMENTWISE_SHARE = 0.1  # What recomputing a block costs besides its matmuls and attention, in forward passes.
_CHUNKING_SHARE = 0.12  # What feed-forward chunking adds to a micro-batch.

_COMPILE_SECONDS = 90  # For each graph.
_COMPILED_TRAFFIC_SHARE = 0.25  # What fusion leaves of the memory traffic outside the matmuls and attention.
# Compiling is chosen if it saves this many times its cost. Further buckets cost a second graph.
_COMPILE_MUST_REPAY = 2

# A VAE's FLOPs, for each of its parameters and each position in the latent.
_ENCODING_FLOPS = 10
_DECODING_FLOPS = 17
_DECODED_PIXELS_PER_SECOND = 2e7  # Reading a video file on one core, in pixels of the resized clip.
_INFERENCE_STEPS = 50  # The default of most pipelines.


class Duration(NamedTuple):
    """The range of seconds that one part of a job is expected to take, and a phrase that says what it covers."""

    low: float
    high: float
    covers: str = ""

    def __str__(self) -> str:
        unit, name = _unit_for(self.high)
        return f"{_rounded(self.low / unit)} to {_rounded(self.high / unit)} {name}"


class TimeEstimate(NamedTuple):
    """How long a job is expected to take. Downloading and loading the model, saving and the export are not included.

    Attributes:
        step_seconds: The time of one step on the largest bucket.
        phases: The time of "caching", "compiling", "training", "held-out loss" and "sampling", if the job has them.
        assumption: A sentence about the speed that the estimate assumes, if the type of GPU is not known.
    """

    step_seconds: float
    phases: dict[str, Duration]
    assumption: str = ""

    @property
    def total(self) -> Duration:
        """The range for the whole job."""
        durations = self.phases.values()
        return Duration(sum(duration.low for duration in durations), sum(duration.high for duration in durations))

    def __str__(self) -> str:
        return f"{self.total} ({', '.join(f'{name} {duration}' for name, duration in self.phases.items())})"


def format_seconds(seconds: float) -> str:
    """Return a rounded duration in seconds, minutes or hours, such as "2.5 h"."""
    unit, name = _unit_for(seconds)
    return f"{_rounded(seconds / unit)} {name}"


def format_step(seconds: float) -> str:
    """Return the seconds of one step as a number with about three digits."""
    return f"{seconds:,.0f}" if seconds >= 100 else f"{seconds:.3g}"


def estimate_job(measured: Measurements, config: Config, start_step: int = 0) -> TimeEstimate:
    """Estimate the time of the steps after `start_step`, and of all that goes with them.

    Unless the job routes tokens, this needs only the trace that the config's memory plan has made.
    """
    low, high = _GPU_RANGE if measured.machine.gpu else _CPU_RANGE

    def about(seconds: float, covers: str) -> Duration:
        return Duration(low * seconds, high * seconds, covers)

    steps, replicas = config.train.steps - start_step, measured.data_parallel_size(config)
    whole_step = step_seconds(measured, config)
    fastest_step, step = (whole_step * cost for cost in _mean_routed_costs(measured, config))
    phases = {}
    clip_seconds = _encoding_seconds(measured) / measured.machine.world_size
    if not config.data.cache:
        step += clip_seconds * config.train.batch_size
        fastest_step += clip_seconds * config.train.batch_size
    elif config.data.source != "webdataset":
        clips = min(CLIPS_IN_CACHE, steps * config.train.batch_size)
        phases["caching"] = about(clips * clip_seconds, f"{clips:,} clips that are not cached yet")
    if config.speed.compile:
        phases["compiling"] = about(_compile_seconds(measured, config), "the blocks, unless they are cached")
    covers = f"{steps:,} steps at about {format_step(step)} s/step"
    if fastest_step < step:
        covers += ", and less where tokens are routed"
    phases["training"] = Duration(low * steps * fastest_step, high * steps * step, covers)

    validation = config.validation
    if validation.enabled and validation.clips and (config.data.holdout or config.data.holdout_path):
        rounds = _rounds(validation.every_steps, start_step, config.train.steps)
        passes = rounds * math.ceil(validation.clips / replicas) * validation.levels * measured.experts
        seconds = passes * _forward_seconds(measured, config, measured.bucket)
        # How many clips are held out depends on the dataset, and it may be none.
        phases["held-out loss"] = about(seconds, f"{rounds:,} times up to {validation.clips} clips")._replace(low=0)
    if validation.enabled and (videos := validation.sample_count(config.train.steps)):
        rounds = _rounds(validation.sample_every_steps, start_step, config.train.steps)
        seconds = rounds * math.ceil(videos / replicas) * _video_seconds(measured, config)
        phases["sampling"] = about(seconds, f"{rounds:,} times {videos} video{'s' * (videos > 1)}")
    return TimeEstimate(step, phases, _assumption(measured.machine))


def step_seconds(measured: Measurements, config: Config, traced: Config | None = None) -> float:
    """Estimate the time of one step on the largest bucket.

    Args:
        measured: The measurements of the job, for its machine.
        config: The job's config.
        traced: A config that differs from it in how memory is saved, and whose trace is used in place of a new one.
    """
    memory, layout, traced = config.memory, measured.layout(config), traced or config
    trace = measured.trace(traced)
    plain = _pass_seconds(measured, config, trace, bool(config.speed.compile)) / _slowdown(measured, traced, trace)
    replicas = measured.data_parallel_size(config)
    # A regularization clip takes one more forward pass, for which the other ranks wait.
    base_passes = 1 - (1 - prior_share(config.data)) ** min(replicas, config.train.batch_size)
    compute = plain * (_slowdown(measured, config, trace) + base_passes * _FORWARD_SHARE)

    between_gpus = 0.0
    if backend_class(config).shards_parameters(config):
        # The weights are gathered for each of the two passes, and then the gradients are scattered.
        between_gpus = (3 + base_passes) * measured.sizes(config).all.total / _PEER_BYTES_PER_SECOND
    from_host = (2 + base_passes) * layout.host.weights / measured.experts / _HOST_BYTES_PER_SECOND
    if memory.offload_activations:
        from_host += _OFFLOAD_SHARE * compute

    overlapped = max(compute, between_gpus, from_host) + _EXPOSED_TRANSFER_SHARE * (between_gpus + from_host)
    # The next three do not overlap the computation.
    gradient_copies = layout.host.gradients / _UNPINNED_BYTES_PER_SECOND  # Only `fsdp_offload` has these.
    optimizer_copies = 2 * layout.host.optimizer / measured.experts / _HOST_BYTES_PER_SECOND
    # At worst every turn goes to the other expert, which costs a copy in each direction.
    exchange = 2 * layout.idle_experts / _HOST_BYTES_PER_SECOND / config.train.switch_expert_every

    micro_batches, _ = measured.micro_batches(config)
    context_slowdown = config.strategy.context_parallel**_CONTEXT_PARALLEL_EXPONENT
    return micro_batches * (overlapped + gradient_copies) * context_slowdown + optimizer_copies + exchange


def compiling_pays(measured: Measurements, config: Config) -> bool:
    """Say whether torch.compile can be expected to repay its time well over the run."""
    micro_batches, _ = measured.micro_batches(config)
    # Only fusion is counted. A compiled block also needs less of Python's time, which is harder to foresee.
    saved_bytes = (1 - _COMPILED_TRAFFIC_SHARE) * measured.trace(config).traffic * micro_batches * config.train.steps
    return saved_bytes / _rates(measured, config).traffic > _COMPILE_MUST_REPAY * _compile_seconds(measured, config)


def self_attention_share(measured: Measurements, config: Config) -> float:
    """Return self-attention's share of the FLOPs of a step that recomputes nothing."""
    plain = with_overrides(config, [*NO_RECOMPUTATION, "train.micro_batch=1", "strategy.context_parallel=1"])
    trace = measured.trace(plain)
    # The forward and the backward pass have six matrix products between them.
    in_one_block = 2 * 6 * math.prod(trace.attention_shape) * trace.attention_shape[-2]
    attention = min(trace.attention_flops, in_one_block * len(measured.blocks))
    return attention / (trace.attention_flops + trace.other_flops)


def routed_cost(ratio: float, attention_share: float) -> float:
    """Return the FLOPs of a step that drops the share `ratio` of its tokens, as a share of those of a whole step."""
    tokens = 1 - ratio
    return attention_share * tokens**2 + (1 - attention_share) * tokens


def _mean_routed_costs(measured: Measurements, config: Config) -> tuple[float, float]:
    """Return the least and the most that the run's mean step may cost with token routing, as shares of a whole step."""
    speed = config.speed
    if not may_route(speed):
        return 1.0, 1.0
    cost = routed_cost(max(routing_ratios(speed)), self_attention_share(measured, config))
    least = 1 - speed.token_routing_until * (1 - cost)
    # Otherwise the trial or the noise levels decide how many steps are routed, and that may be none.
    routes_every_step = speed.shortcuts != "auto" and list(speed.token_routing_levels) == [0, 1]
    return least, least if routes_every_step else 1.0


class _Rates(NamedTuple):
    """One rank's FLOPs per second in matmuls and in attention, and its bytes per second in all other operators."""

    matmul: float
    attention: float
    traffic: float


def _rates(measured: Measurements, config: Config) -> _Rates:
    peak = _peak_flops(measured)
    if not measured.machine.gpu:
        return _Rates(peak, peak, _CPU_BYTES_PER_SECOND)
    usable = peak * (_GPU_FP32_SHARE if measured.precision(config).compute == torch.float32 else 1)
    return _Rates(_GPU_MATMUL_SHARE * usable, _GPU_ATTENTION_SHARE * usable, _GPU_BYTES_PER_FLOP * peak)


def _peak_flops(measured: Measurements) -> float:
    machine = measured.machine
    if machine.gpu:
        return 1e12 * (machine.gpu_spec or GPUS[_typical_gpu(machine)]).teraflops
    return _CPU_FLOPS_PER_THREAD * min(torch.get_num_threads(), core_count() / machine.local_world_size)


def _typical_gpu(machine: Machine) -> str:
    # `GpuSpec.gib` is a little under the advertised size, which is what users type.
    large_enough = (name for name in _TYPICAL_GPUS if GPUS[name].gib + 1 >= machine.gpu_bytes / GIB)
    return next(large_enough, _TYPICAL_GPUS[-1])


def _assumption(machine: Machine) -> str:
    if not machine.gpu or machine.gpu_spec:
        return ""
    name = _typical_gpu(machine)
    return (
        f"The type of GPU is not known, so it is taken to be as fast as hardware.gpu={name}, which has a peak of "
        f"{GPUS[name].teraflops:g} TFLOP/s."
    )


def _pass_seconds(measured: Measurements, config: Config, trace: StepTrace, compiled: bool) -> float:
    """Return the time of the forward and backward pass that `trace` describes, with whatever it recomputes."""
    rates = _rates(measured, config)
    traffic = trace.traffic * (_COMPILED_TRAFFIC_SHARE if compiled else 1)
    kernels = trace.attention_flops / rates.attention + trace.other_flops / rates.matmul + traffic / rates.traffic
    python = _PYTHON_SECONDS_PER_BLOCK * len(measured.blocks)
    return max(kernels, python) if measured.machine.gpu else kernels + python


def _slowdown(measured: Measurements, config: Config, trace: StepTrace) -> float:
    """Return the factor by which gradient checkpointing and chunking lengthen a micro-batch."""
    matmul_share = trace.other_flops / max(1, trace.attention_flops + trace.other_flops)
    # The share of a block's forward pass that each policy runs again.
    recomputed = {
        "none": 0,
        "matmuls": _ELEMENTWISE_SHARE,
        "attention": _ELEMENTWISE_SHARE + matmul_share,
        "all": _ELEMENTWISE_SHARE + 1,
    }
    policies = checkpointing_policies(config.memory, measured.blocks).values()
    chunking = _CHUNKING_SHARE if config.memory.chunks > 1 else 0
    return 1 + _FORWARD_SHARE * sum(recomputed[policy] for policy in policies) / len(policies) + chunking


def _compile_seconds(measured: Measurements, config: Config) -> float:
    """Return the time that compiling takes. Blocks share a graph if they have the same class, shapes and policy."""
    policies = checkpointing_policies(config.memory, measured.blocks)
    graphs = {
        (type(block), policies[name], *(parameter.shape for parameter in block.parameters()))
        for name, block in measured.blocks.items()
    }
    return _COMPILE_SECONDS * len(graphs)


def _forward_seconds(measured: Measurements, config: Config, bucket: Bucket) -> float:
    """Return the time of an uncompiled forward pass on one clip of this size."""
    trace = measured.trace(config)
    _, samples = measured.micro_batches(config)
    seconds = (
        _FORWARD_SHARE * _pass_seconds(measured, config, trace, compiled=False) / _slowdown(measured, config, trace)
    )
    tokens = math.prod(bucket) / math.prod(measured.bucket)
    attention_share = trace.attention_flops / max(1, trace.attention_flops + trace.other_flops)
    return seconds / samples * tokens * (attention_share * tokens + 1 - attention_share)


def _video_seconds(measured: Measurements, config: Config) -> float:
    """Return the time to generate and decode one sample video."""
    validation, (frames, height, width) = config.validation, measured.bucket
    bucket = Bucket(validation.frames or frames, *(validation.size or (height, width)))
    passes = (validation.inference_steps or _INFERENCE_STEPS) * (1 if validation.guidance == 1 else 2)
    decoding = _vae_seconds(measured, _DECODING_FLOPS) * math.prod(bucket) / math.prod(measured.bucket)
    return passes * _forward_seconds(measured, config, bucket) + decoding


def _encoding_seconds(measured: Measurements) -> float:
    """Return the time to cache one clip. Files are read while the VAE runs, and the text encoder takes far less."""
    cores = max(1, core_count() / measured.machine.local_world_size)
    reading = math.prod(measured.bucket) / _DECODED_PIXELS_PER_SECOND / cores
    return max(reading, _vae_seconds(measured, _ENCODING_FLOPS))


def _vae_seconds(measured: Measurements, flops_per_parameter: float) -> float:
    positions = math.prod(measured.adapter.shapes(measured.bucket)["mean"][1:])
    rate = _peak_flops(measured) * (_GPU_VAE_SHARE if measured.machine.gpu else 1)
    return flops_per_parameter * measured.adapter.parts.size("vae") * positions / rate


def _rounds(every: int | None, start_step: int, last_step: int) -> int:
    """Count the validations of a job: of the base model, at every multiple of `every`, and after the last step."""
    between = max(0, (last_step - 1) // every - start_step // every) if every else 0
    return (start_step == 0) + between + 1


def _unit_for(seconds: float) -> tuple[int, str]:
    if seconds < 120:
        return 1, "s"
    return (60, "min") if seconds < 3600 else (3600, "h")


def _rounded(number: float) -> str:
    return f"{number:,.0f}" if number >= 10 or number == 0 else f"{number:.1f}"
