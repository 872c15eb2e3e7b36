"""`Planner`, which combines traces, tensor sizes and the backend's memory layout into a plan for each phase of a job.

All sizes are in bytes. The names of phases and items are printed by `vidtune plan --json`, so scripts depend on them.
"""

import math
from collections.abc import Iterable

import torch

from vidtune.config.schema import Config
from vidtune.denoiser.experts import trained_adapters
from vidtune.distributed.backends import backend_class
from vidtune.evaluation import frozen_experts
from vidtune.evaluation.requests import largest_buckets
from vidtune.models.encoders import placement
from vidtune.optim.sizes import keeps_two_sets_of_weights
from vidtune.planning.encoders import input_videos
from vidtune.planning.export_sizes import fp32_bytes
from vidtune.planning.measurements import CLIPS_IN_CACHE, Measurements
from vidtune.planning.plan import (
    ALLOWED,
    COMPILER_ON_CPU,
    COMPILER_WITH_CUDA,
    COUNTED,
    GIB,
    HEAP_GAPS,
    MODELLED,
    TRACED,
    WIDE_HEAP_GAPS,
    MemoryPlan,
    PhaseBuilder,
    PlanItem,
)
from vidtune.planning.timing import step_seconds
from vidtune.types import Bucket
from vidtune.utils.malloc import MMAP_THRESHOLD
from vidtune.utils.modules import reader_thread_count
from vidtune.utils.tensor_files import SHARD_BYTES

# The phases that fill the cache, before the denoiser trains.
ENCODING_CAPTIONS = "encoding captions"
ENCODING_CLIPS = "encoding clips"

_IDLE_EXPERT = "the idle expert, offloaded"

_CLIPS_DECODED_AHEAD = 10
_STEPS_PREFETCHED = 3
# A VAE has few tensors alive at a time. If they take more than this, most are too large for the heap.
_VAE_BYTES_IN_HEAP = 8 * MMAP_THRESHOLD
# To decide whether a run lasts until `checkpoint.every_minutes`, its estimated time is multiplied by this, for safety.
_TIME_MARGIN = 10


class Planner(Measurements):
    """Estimates the memory of one experiment on one machine, phase by phase.

    As with the measurements that it adds up, each method takes a config that may differ from the one given to `open`
    in strategy, precision and memory optimizations, and may raise `Untraceable`.
    """

    def plan(self, config: Config) -> MemoryPlan:
        """Return the plan for the whole job."""
        items = [
            *self.listing(config),
            *self.loading(config),
            *self.encoding(config),
            *self.training(config),
            *self.held_out_loss(config),
            *self.sampling(config),
            *self.saving(config),
            *self.exporting(config),
            *self.disk(config),
        ]
        return MemoryPlan(self.machine, items)

    def listing(self, config: Config) -> list[PlanItem]:
        """Return what is held while the rows of WebVid's CSV files are matched with the videos on disk."""
        if not (size := self.data(config).listing):
            return []
        phase = self._phase("listing clips", config)
        phase.on_host("matching rows with videos", size, MODELLED)
        return phase.finish()

    def loading(self, config: Config) -> list[PlanItem]:
        """Return what is held while the denoiser's weights are read."""
        layout = self.layout(config)
        phase = self._phase("loading", config)
        phase.on_device("weights", layout.device.weights, COUNTED)
        phase.on_host("weights, offloaded", layout.host.weights, COUNTED)
        phase.on_host(_IDLE_EXPERT, layout.idle_experts, COUNTED)
        phase.on_host("tensors being read and cast", 2 * reader_thread_count() * self.sizes(config).largest, MODELLED)
        return phase.finish()

    def encoding(self, config: Config) -> list[PlanItem]:
        """Return what is held while the captions are encoded, and then while the clips are."""
        adapter, memory = self.adapter, config.memory
        self.require_placement(memory)
        items: list[PlanItem] = []
        # With pre-encoded shards, the encoders run only on the prompts and the inputs of the sample videos.
        pre_encoded = self.data(config).pre_encoded
        if pre_encoded and not _makes_samples(config):
            return items

        if adapter.text_parts:
            captions = self._phase(ENCODING_CAPTIONS, config)
            self._add_components(captions, config, adapter.text_parts)
            # A text encoder is not traced. Its activations are taken to be as large as one layer's weights.
            activations = max(self.frozen.weights(name).largest_layer for name in adapter.text_parts)
            if memory.text_encoder == "host":
                captions.on_host("activations", activations, MODELLED)
            else:
                captions.on_device("activations", activations, MODELLED)
            items += captions.finish()
        if pre_encoded and not adapter.condition_parts:
            return items

        clips = self._phase(ENCODING_CLIPS, config)
        pixels = math.prod(self.bucket)
        self._add_components(clips, config, (*adapter.video_parts, *adapter.condition_parts))
        self._add_vae_activations(clips, config, self.bucket, decoding=False)
        if adapter.condition_parts:
            # Conditioning makes a masked copy of the clip and a noised one, each with three channels in fp32.
            clips.on_device("conditioning", 2 * 12 * pixels, MODELLED)
        if videos := input_videos(adapter):
            clips.on_device("named inputs", 12 * pixels * videos, MODELLED)
        clips.on_host("decoded clips", 3 * pixels * (1 + videos) * _CLIPS_DECODED_AHEAD, MODELLED)
        return items + clips.finish()

    def training(self, config: Config) -> list[PlanItem]:
        """Return what is held at the peak of a training step, and while clips are encoded between steps if they are."""
        staged = self._saves_before_last_step(config)
        phase = self._phase_between_steps("training", config, staged)
        layout, trace = self.layout(config), self.trace(config)

        # The peak comes either during the forward and backward pass, or in the optimizer step.
        share = layout.gradient_share
        worst = max(trace.segments, key=lambda segment: segment.activations + share * segment.gradients)
        gradients_at_worst = share * worst.gradients
        gradients_at_end = share * self.sizes(config).all.trainable
        peak_in_pass = worst.activations + gradients_at_worst + layout.pass_workspace
        peak_in_update = gradients_at_end + layout.update_workspace
        if peak_in_pass >= peak_in_update:
            phase.on_device("gradients", layout.device.gradients + gradients_at_worst, TRACED)
            phase.on_device("activations", worst.activations, TRACED)
            phase.on_device("communication and staging", layout.pass_workspace, MODELLED)
        else:
            phase.on_device("gradients", layout.device.gradients + gradients_at_end, COUNTED)
            phase.on_device("the update", layout.update_workspace, MODELLED)
        # Gradients that are held for a whole step are still made anew in each.
        held = layout.device.gradients / self.sizes(config).all.trainable * trace.segments[-1].small_gradients
        in_heap = held + max(each.small_activations + share * each.small_gradients for each in trace.segments)
        # The heap fragments more when attention's outputs stay between freed tensors, or a UNet frees many sizes.
        policy = config.memory.checkpointing
        has_wide_gaps = policy == "attention" or (policy == "all" and self.adapter.denoiser == "unet")
        phase.heap_gaps(in_heap, WIDE_HEAP_GAPS if has_wide_gaps else HEAP_GAPS)
        phase.on_host("activations, offloaded", trace.offloaded_bytes, TRACED)
        phase.on_host("gradients, offloaded", layout.host.gradients, COUNTED)
        samples_prefetched = math.prod(self.micro_batches(config)) * _STEPS_PREFETCHED
        phase.on_host("batches", 3 * self.sample_bytes() * samples_prefetched, MODELLED)
        items = phase.finish()

        if self.data(config).encodes_while_training:
            encoding = self._phase_between_steps("encoding between steps", config, staged)
            self._add_vae_activations(encoding, config, self.bucket, decoding=False)
            items += encoding.finish()
        return items

    def held_out_loss(self, config: Config) -> list[PlanItem]:
        """Return what is held while the held-out loss is measured, unless a training step surely holds more."""
        is_measured = config.validation.enabled and config.validation.clips
        set_aside = config.ema.decay and self.precision(config).trainable != torch.float32
        first_staged = self._staged_checkpoint_bytes(config) and not self._saves_before_last_step(config)
        if not (is_measured and (set_aside or first_staged)):
            return []
        phase = self._phase_of_validation("held-out loss", config)
        phase.on_device("activations", self.inference_peak(config), TRACED)
        phase.on_device("communication and staging", self.layout(config).pass_workspace, MODELLED)
        return phase.finish()

    def sampling(self, config: Config) -> list[PlanItem]:
        """Return what is held while validation denoises a video, and then while it decodes it."""
        validation = config.validation
        if not _makes_samples(config):
            return []
        height, width = validation.size or (self.bucket.height, self.bucket.width)
        buckets = largest_buckets(
            Bucket(
                self.adapter.geometry().frames_within(own.get("frames") or validation.frames or self.bucket.frames),
                own.get("height", height),
                own.get("width", width),
            )
            for own in validation.prompt_settings or [{}]
        )

        denoising = self._phase_of_validation("sampling", config)
        # The trace is of the training bucket, and is scaled to the size of the samples.
        traced_peak = self.inference_peak(config)
        denoising.on_device("activations", traced_peak * math.prod(buckets[0]) / math.prod(self.bucket), TRACED)
        if videos := input_videos(self.adapter):
            # The pipeline keeps its fp32 copies until it returns. Every sample's own stay decoded for the whole run.
            pixels, count = videos * math.prod(buckets[0]), validation.sample_count(config.train.steps)
            denoising.on_device("named inputs", 12 * pixels, MODELLED)
            denoising.on_host("named inputs", 3 * pixels * count, MODELLED)
        denoising.on_device("communication and staging", self.layout(config).pass_workspace, MODELLED)
        if len(self.adapter.denoisers()) > self.experts:
            # Block swap holds two blocks in the compute dtype, and reading from disk holds one in fp32.
            largest_block = max(fp32_bytes(block) for block in self.blocks.values())
            outside_blocks = fp32_bytes(self.denoiser) - sum(map(fp32_bytes, self.blocks.values()))
            size = outside_blocks + largest_block * self.precision(config).compute.itemsize // 2 + traced_peak
            denoising.on_device("the other expert, a block at a time in fp32", size, MODELLED)
        items = denoising.finish()

        decodings = []
        for bucket in buckets:
            decoding = self._phase_of_validation("decoding samples", config)
            self._add_components(decoding, config, ["vae"])
            self._add_vae_activations(decoding, config, bucket, decoding=True)
            decodings.append(decoding.finish())
        largest = max(decodings, key=lambda phase: sum(item.size for item in phase))
        return items + self._frozen_experts_on_host(config, items) + largest

    def _frozen_experts_on_host(self, config: Config, sampling: list[PlanItem]) -> list[PlanItem]:
        """Return the item for the other expert's weights, if the host has room for them beside the `sampling` items."""
        videos = config.validation.sample_count(config.train.steps)
        holders = frozen_experts.ranks_that_sample(config, videos, self.machine.local_world_size)
        size = holders * self.frozen_experts_bytes(config)
        spare = self.machine.host_bytes - MemoryPlan(self.machine, sampling).peak("host")
        if not 0 < size <= frozen_experts.MAX_HOST_SHARE * spare:
            return []
        return [PlanItem("sampling", "host", "the other expert, offloaded", size, COUNTED, holders)]

    def saving(self, config: Config) -> list[PlanItem]:
        """Return what is held while a checkpoint is saved."""
        phase = self._phase_between_steps("saving", config)
        sizes = self.sizes(config)
        sharded = backend_class(config).shards_state
        if sharded:
            phase.on_device("a gathered tensor", 2 * sizes.largest_trainable, MODELLED)
        if not self._staged_checkpoint_bytes(config):
            # Each rank may be writing one file while it collects the next, but they hold no tensor twice.
            per_rank = min(2 * SHARD_BYTES, self._checkpoint_bytes(config) / self.machine.local_world_size)
            phase.on_host("a shard being written", per_rank, MODELLED)
        return phase.finish()

    def exporting(self, config: Config) -> list[PlanItem]:
        """Return what is held while the rehearsal tries the export beside the training state, and in the real one."""
        if not config.run.export:
            return []
        items = []
        if config.run.rehearse:
            trial = self.export_sizes(abridged=True)
            phase = self._phase_between_steps("rehearsing the export", config, staged=False)
            phase.on_host("a shortened export", max(trial.writing, trial.checking + trial.reading), MODELLED, once=True)
            items += phase.finish()

        whole = self.export_sizes(abridged=False)
        phase = self._phase("exporting", config)
        if self.machine.gpu:
            phase.on_device("the denoiser, a block at a time in fp32", whole.checking, COUNTED)
            on_host = max(whole.writing, whole.reading)
        else:
            on_host = max(whole.writing, whole.checking + whole.reading)
        if config.model.weights != "pretrained" and self.selection.parameters:
            # There are no files to copy, so each of the other components is made and then saved.
            others = set(self.adapter.parts.names) - {own.denoiser for own in trained_adapters(self.adapter)}
            on_host = max([on_host, *(self.frozen.weights(name).total for name in others)])
        phase.on_host("tensors being written or read", on_host, MODELLED, once=True)
        return items + phase.finish()

    def disk(self, config: Config) -> list[PlanItem]:
        """Return the disk space for checkpoints, the export, the downloaded base model and the cache."""
        parts, checkpoint = self.adapter.parts, config.checkpoint
        trained = {own.denoiser for own in trained_adapters(self.adapter)}
        denoiser_numel = self.experts * sum(parameter.numel() for parameter in self.denoiser.parameters())
        other_parts = sum(self.frozen.weights(name).total for name in parts.names if name not in trained)
        trainable = self.experts * self.sizes(config).all.trainable

        # An old checkpoint is deleted only once the new one is whole, so there is one more than the number kept.
        sizes = {"checkpoints": self._checkpoint_bytes(config) * (checkpoint.keep_last + 1 + checkpoint.keep_best)}
        if checkpoint.keep_lora:
            saves = math.ceil(config.train.steps / (checkpoint.every_steps or config.train.steps))
            sizes[f"LoRA files, at least {saves:,}"] = saves * trainable
        if config.run.export:
            only_lora = not self.selection.parameters
            sizes["export"] = trainable if only_lora else 4 * denoiser_numel + other_parts
        if config.model.weights == "pretrained":
            sizes["base model, twice this if stored in fp32"] = 2 * denoiser_numel + other_parts
        if config.data.cache and not self.data(config).streamed:
            clips = min(CLIPS_IN_CACHE, config.train.steps * config.train.batch_size)
            sizes[f"cache, for {clips:,} clips"] = clips * self.sample_bytes()
        return [PlanItem("disk", "disk", name, size, MODELLED) for name, size in sizes.items() if size]

    def _phase(self, name: str, config: Config) -> PhaseBuilder:
        """Start a phase with what the job holds from its start to its end."""
        phase = PhaseBuilder(name, self.machine, config)
        phase.on_host("the dataset's index", self.data(config).index_file, MODELLED, once=True)
        phase.on_host("the dataset's rows", self.data(config).rows, MODELLED)
        return phase

    def _phase_of_validation(self, name: str, config: Config) -> PhaseBuilder:
        """Start a phase in which the denoiser has the EMA's weights, if there is an EMA."""
        phase, layout = self._phase_between_steps(name, config), self.layout(config)
        # Validation reuses the heap that the gradients have freed, which makes some of its pages resident again.
        phase.heap_gaps(layout.gradient_share * self.trace(config).segments[-1].small_gradients)
        if config.ema.decay and self.precision(config).trainable != torch.float32:
            phase.on_host("weights, set aside for the EMA", (layout.device.ema + layout.host.ema) // 2, COUNTED)
        return phase

    def _phase_between_steps(self, name: str, config: Config, staged: bool = True) -> PhaseBuilder:
        """Start a phase with everything that stays in memory from one training step to the next.

        `staged` says whether a checkpoint has been saved by then, after which its buffer stays.
        """
        layout = self.layout(config)
        source = MODELLED if backend_class(config).shards_state else COUNTED
        phase = self._phase(name, config)
        phase.on_device("weights", layout.device.weights, source)
        phase.on_host("weights, offloaded", layout.host.weights, source)
        phase.on_host(_IDLE_EXPERT, layout.idle_experts, COUNTED)
        phase.on_device("optimizer", layout.device.optimizer, source)
        phase.on_host("optimizer, offloaded", layout.host.optimizer, source)
        phase.on_host("weights, set aside", self.copy_of_weights(config), MODELLED)
        phase.on_device("EMA", layout.device.ema, source)
        phase.on_host("EMA, offloaded", layout.host.ema, source)
        phase.on_device("gradient buckets", layout.gradient_buckets, MODELLED)
        if staged and (size := self._staged_checkpoint_bytes(config)):
            phase.on_host("a checkpoint, staged", size, COUNTED, once=True)
        if self.machine.gpu and name != "training":
            # PyTorch keeps pinned memory for its next use.
            phase.on_host("activations, offloaded", self.trace(config).offloaded_bytes, TRACED)
        if config.validation.enabled:
            own_clips = math.ceil(config.validation.clips / self.data_parallel_size(config))
            phase.on_host("held-out clips", own_clips * self.sample_bytes(), MODELLED)
        if config.speed.compile:
            phase.on_host("the compiler", COMPILER_WITH_CUDA if self.machine.gpu else COMPILER_ON_CPU, ALLOWED)
        phase.on_host("shuffle buffer", self.data(config).shuffle_buffer, MODELLED)
        if self.data(config).encodes_while_training:
            adapter = self.adapter
            self._add_components(phase, config, (*adapter.text_parts, *adapter.video_parts, *adapter.condition_parts))
            clips = math.prod(self.micro_batches(config)) * _STEPS_PREFETCHED * (1 + input_videos(adapter))
            phase.on_host("decoded clips", 3 * math.prod(self.bucket) * clips, MODELLED)
        return phase

    def _add_components(self, phase: PhaseBuilder, config: Config, names: Iterable[str]) -> None:
        """Add the weights of frozen components, where `memory.text_encoder` and `memory.vae` put them."""
        for name in dict.fromkeys(names):
            weights = self.frozen.weights(name)
            place = placement(self.adapter, config.memory, name)
            if place == "host":
                phase.on_host(f"{name}, offloaded", weights.total, COUNTED)
            elif place == "stream":
                # The layers stay on the host, and two at a time are on the device.
                phase.on_device(name, weights.total - weights.in_layers + 2 * weights.largest_layer, COUNTED)
                phase.on_host(f"{name}, offloaded", weights.in_layers, COUNTED)
            else:
                phase.on_device(name, weights.total, COUNTED)

    def _add_vae_activations(self, phase: PhaseBuilder, config: Config, bucket: Bucket, decoding: bool) -> None:
        size = self.vae_activations(bucket, config.memory.vae == "tiled", decoding)
        if config.memory.vae == "host":
            phase.on_host("VAE activations", size, TRACED)
        else:
            phase.on_device("VAE activations", size, TRACED)
        phase.heap_gaps(min(size, _VAE_BYTES_IN_HEAP))

    def _checkpoint_bytes(self, config: Config) -> int:
        sizes = self.sizes(config)
        copies_of_weights = 1 + bool(config.ema.decay) + keeps_two_sets_of_weights(config)
        return self.experts * (copies_of_weights * sizes.all.trainable + sizes.optimizer)

    def _staged_checkpoint_bytes(self, config: Config) -> int:
        """Return the size of the host buffer for saving in the background, which is kept for the whole run.

        It is 0 if a checkpoint is too large to be saved that way.
        """
        size = self._checkpoint_bytes(config)
        return size if size <= config.checkpoint.background_gib * GIB else 0

    def _saves_before_last_step(self, config: Config) -> bool:
        """Say whether any step may come after a checkpoint."""
        checkpoint, validation, steps = config.checkpoint, config.validation, config.train.steps
        intervals = [checkpoint.every_steps]
        if validation.enabled and validation.clips and checkpoint.keep_best:
            intervals.append(validation.every_steps or 0)
        if _makes_samples(config):
            intervals.append(validation.sample_every_steps or 0)
        if any(0 < interval < steps for interval in intervals):
            return True
        return 0 < 60 * checkpoint.every_minutes < _TIME_MARGIN * (steps - 1) * step_seconds(self, config)


def _makes_samples(config: Config) -> bool:
    return bool(config.validation.enabled and config.validation.sample_count(config.train.steps))
