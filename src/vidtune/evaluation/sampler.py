"""Generates sample videos, shared out among the ranks. A video that fails is reported, and the others are still made.

Sampling has three phases, so that the encoders, the denoiser and the VAE's decoder need not be busy at the same time:
`Sampler.prepare` encodes the prompts and first frames, `denoise` makes the latents, and `decode` makes the pixels.
"""

import contextlib
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import diffusers
import numpy as np
import torch

from vidtune.config.schema import Config
from vidtune.data.cache import stable_hash
from vidtune.data.store import SampleStore
from vidtune.denoiser.batch import padding_sample
from vidtune.distributed.backends import backend_class
from vidtune.distributed.context import DistContext
from vidtune.errors import UserError
from vidtune.evaluation.frozen_experts import FrozenExperts
from vidtune.evaluation.pipeline import Latents, StockPipeline
from vidtune.evaluation.requests import SampleRequest, largest_buckets
from vidtune.evaluation.synced_forward import SyncedForward
from vidtune.models.adapter import Adapter
from vidtune.models.encoders import ModelEncoder
from vidtune.types import Tensors
from vidtune.utils.host_memory import free_memory

# The cause in the failure of a video that a diverged model has made.
NOT_FINITE = "its pixels are not finite"
# Part of the cache key of recorded embeddings. Raise it when their format changes.
_EMBEDDINGS_VERSION = 1
_CACHE_STAGE = "sampling"
_REHEARSAL_STEPS = 2
# A VAE that decodes a batch of single frames is given at most this many frames and pixels at once. At 576×1024 that
# is three frames.
_MAX_DECODE_FRAMES = 4
_MAX_DECODE_PIXELS = 2**21


class Sampler:
    """Generates the videos in `requests`, each of which is known by its index there.

    Every rank has one, and must call its methods together with the others, starting with `prepare`. The videos are
    dealt out to the data-parallel ranks in turn. Errors are collected for `failures` instead of being raised.
    `progress` shows the pipeline's progress bar.
    """

    def __init__(
        self,
        config: Config,
        adapter: Adapter,
        dist: DistContext,
        requests: Sequence[SampleRequest],
        progress: bool = False,
    ) -> None:
        self.requests = requests
        self._config = config
        self._adapter = adapter
        self._dist = dist
        self._pipeline = StockPipeline(adapter, dist.device, progress)
        # This is not the dataset's encoder, which may be in use for training.
        self._encoder = ModelEncoder.create(adapter, config, dist.device)
        # The recorded embeddings of each video that this rank samples.
        own_indices = range(dist.dp_rank, len(requests), dist.dp_size)
        self._embeddings: dict[int, Tensors] = {index: {} for index in own_indices}
        self._leads_group = dist.rank % dist.cp_size == 0
        self._failures: list[str] = []
        self._needs_tiles = False

    def prepare(self, store: SampleStore | None) -> None:
        """Encode the prompts and first frames, or read them from the store's cache if it has one.

        Call this before the denoiser is loaded, while there is memory for the encoders.
        """
        self._pipeline.build_stubs()
        parts = self._adapter.parts
        with self._collect_failure("Preparing to sample"):
            if store and store.cache:
                keys = {index: self._cache_key(index, store) for index in self._embeddings}
                self._embeddings = {index: store.cache.read(_CACHE_STAGE, key) or {} for index, key in keys.items()}
                for index in self._record_missing_embeddings():
                    store.cache.write(_CACHE_STAGE, keys[index], self._embeddings[index])
            elif self._leads_group:
                self._record_missing_embeddings()
            for name in {"vae", *self._adapter.denoisers()} - {self._adapter.denoiser}:
                parts.weights(name, parts.empty(name))  # This downloads them now if they are not on this machine.
        if not (store and store.cache):
            self._share_embeddings_in_group()

    def denoise(
        self,
        live: SyncedForward,
        rehearsal: bool = False,
        keep_going: bool = True,
        on_video: Callable[[], object] = lambda: None,
    ) -> dict[int, Latents]:
        """Run the denoising loop for this rank's videos, and return the latents that this rank should decode, by index.

        A rehearsal takes only a few steps of this rank's largest videos, to find out early whether sampling fits.
        Without `keep_going`, the first failure is raised as a UserError. `on_video` is called after each video.
        """
        experts = FrozenExperts(self._config, self._adapter, self._dist, live.compute, len(self.requests))
        denoiser = _PipelineDenoiser(live, experts, _arguments_in_compute_dtype(live))
        indices = list(self._embeddings)
        steps = None
        if rehearsal:
            # Of the videos of one size, the one with the most inputs comes last, and so is chosen.
            indices.sort(key=lambda index: len(self.requests[index].clip.inputs))
            by_bucket = {self.requests[index].clip.bucket: index for index in indices}
            indices = [by_bucket[bucket] for bucket in largest_buckets(by_bucket)]
            steps = _REHEARSAL_STEPS

        latents = {}
        for index in indices:
            request = self.requests[index]
            with self._collect_failure(f"Sampling {request.video.file}", live, keep_going):
                latents[index] = self._pipeline.run(request, self._embeddings[index], denoiser, steps)
            on_video()
        live.finish()
        # All ranks of a context-parallel group hold the same result, and one is enough to decode it.
        return latents if self._leads_group else {}

    def decode(self, latents: Iterable[tuple[int, Latents]]) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each video's index with its pixels, uint8 [F, H, W, 3]. A video that fails is left out.

        The VAE is loaded for the first video, and freed when the iteration ends.
        """
        free_memory()
        try:
            for index, video_latents in latents:
                request = self.requests[index]
                pixels = None
                with self._collect_failure(f"Decoding {request.video.file}"):
                    pixels = self._decode_video(video_latents, request.clip.bucket[1:])
                if pixels is not None:
                    yield index, pixels
        finally:
            self._encoder.release()

    def failures(self) -> list[str]:
        """Return what has gone wrong on any rank since the last call, without repeats. This is a collective call."""
        own = self._failures
        self._failures = []
        messages = []
        for rank_messages in self._dist.all_gather(own):
            messages += rank_messages
        return list(dict.fromkeys(messages))

    def _record_missing_embeddings(self) -> list[int]:
        """Record the embeddings of the videos that have none, and return their indices.

        Only one stage's encoders are loaded at a time.
        """
        missing = [index for index, embeddings in self._embeddings.items() if not embeddings]
        for stage in self._pipeline.stages:
            try:
                for index in missing:
                    self._pipeline.record(self.requests[index], self._embeddings[index], stage, self._encoder.loaded)
            finally:
                self._encoder.release()
        return missing

    def _share_embeddings_in_group(self) -> None:
        """Send the first rank's embeddings to the rest of its context-parallel group, which then loads no encoder."""
        dist = self._dist
        if dist.cp_size > 1:
            leader = dist.dp_rank * dist.cp_size
            receivers = range(leader, leader + dist.cp_size) if self._leads_group else ()
            sent = [self._embeddings if rank in receivers else {} for rank in range(dist.world_size)]
            self._embeddings = dist.all_to_all(sent)[leader]

    def _cache_key(self, index: int, store: SampleStore) -> str:
        request = self.requests[index]
        code = (_EMBEDDINGS_VERSION, diffusers.__version__, self._adapter.pipeline_class().__name__)
        text = (request.video.prompt, request.video.negative_prompt, request.video.guidance)
        frame = hashlib.sha256(request.clip.pixels[0].numpy().tobytes()).hexdigest()
        if self._adapter.optional_image and request.video.image is None:
            frame = "none"  # The black frame that stands in for it must not share the entry of a real black one.
        if request.clip.inputs:
            frame += request.inputs_digest
        return stable_hash(code, store.identity, text, frame, request.clip.bucket, request.video.seed)

    def _decode_video(self, latents: Latents, size: tuple[int, int]) -> np.ndarray:
        """Decode a video whole if there is memory for that, and otherwise in tiles, as all later ones then are.

        Unlike `memory.vae=tiled`, this fallback does not change the latents that training uses.
        """
        if not self._needs_tiles:
            try:
                return decode_latents(self._encoder.loaded["vae"], latents, size)
            except torch.OutOfMemoryError:
                if latents.tensor.ndim < 5:  # A VAE that takes single frames has no tiles.
                    raise
            self._needs_tiles = True
            self._encoder.release()  # The VAE may still hold frames of the video that it did not finish.
        self._adapter.tile_vae(self._encoder.loaded["vae"])
        return decode_latents(self._encoder.loaded["vae"], latents, size)

    @contextlib.contextmanager
    def _collect_failure(
        self, doing: str, live: SyncedForward | None = None, keep_going: bool = True
    ) -> Iterator[None]:
        """Turn an exception into a message for `failures`, unless the other ranks could not go on after it."""
        try:
            yield
        except Exception as error:
            if not keep_going:
                raise UserError(describe_failure(doing, error)) from error
            if live and live.inside and self._forward_is_collective():
                raise  # The other ranks are inside a collective call that this one will never make.
            self._failures.append(describe_failure(doing, error))

    def _forward_is_collective(self) -> bool:
        if self._dist.world_size == 1:
            return False
        return self._dist.cp_size > 1 or backend_class(self._config).shards_parameters(self._config)


def describe_failure(doing: str, error: Exception) -> str:
    """Describe an error in one short sentence, such as "Decoding 00.mp4 failed: its pixels are not finite."."""
    cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
    first_line = cause.splitlines()[0][:300].rstrip(".")
    return f"{doing} failed: {first_line}."


class _PipelineDenoiser:
    """Answers the stock pipeline's denoiser calls, with the live model or with an expert that is not training.

    `cast` names the arguments to convert to the compute dtype, since the pipeline itself works in fp32.
    """

    def __init__(self, live: SyncedForward, frozen_experts: FrozenExperts, cast: set[str]) -> None:
        self._live = live
        self._cast = cast
        self._frozen_experts = frozen_experts

    def __call__(self, name: str, arguments: dict[str, Any]) -> torch.Tensor:
        """Return the prediction in fp32. Some pipelines batch the two branches of guidance, which are run in turn."""
        batch_size = len(next(iter(arguments.values())))  # The first argument holds the latents.
        predictions = []
        for row in range(batch_size):
            inputs = {key: self._take_row(key, value, row, batch_size) for key, value in arguments.items()}
            predictions.append(self._predict(name, inputs | {"return_dict": False}))
        return torch.cat(predictions).float()

    def _predict(self, name: str, inputs: dict[str, Any]) -> torch.Tensor:
        if name in self._live.models:
            return self._live.call(lambda model: model(**inputs)[0], name)
        return self._frozen_experts[name](**inputs)[0]

    def _take_row(self, key: str, value: Any, row: int, batch_size: int) -> Any:
        """Return one sample's share of an argument. An argument with no batch dimension is the same for all."""
        if not isinstance(value, torch.Tensor):
            return value
        if value.ndim and len(value) == batch_size:
            value = value[row : row + 1]
        if key in self._cast and value.is_floating_point():
            value = value.to(self._live.compute)
        return value


def _arguments_in_compute_dtype(live: SyncedForward) -> set[str]:
    """Name the denoiser's arguments that training casts to the compute dtype. Timesteps and rotary tables are not."""
    adapter = live.adapter
    blank = padding_sample(adapter, adapter.objective())
    inputs = adapter.denoiser_inputs(blank["noisy"], blank["timestep"], blank, live.compute)
    return {name for name, value in inputs.items() if getattr(value, "dtype", None) == live.compute}


@torch.no_grad()
def decode_latents(vae: Any, latents: Latents, size: tuple[int, int]) -> np.ndarray:
    """Decode one video to uint8 [F, H, W, 3]. `size` is the height and width of its frames."""
    tensor = latents.tensor.to(vae.device, vae.dtype)
    if tensor.ndim == 5:
        # A decoder may take a timestep too, which the pipeline made on the denoiser's device.
        args = (value.to(vae.device) if isinstance(value, torch.Tensor) else value for value in latents.args)
        videos = vae.decode(tensor, *args, **latents.kwargs)[0]  # [1, 3, F, H, W]
        return _pixels(videos[0].transpose(0, 1))
    chunks = tensor.split(frames_at_once(size))
    return np.concatenate([_pixels(vae.decode(chunk, num_frames=len(chunk))[0]) for chunk in chunks])


def frames_at_once(size: tuple[int, int]) -> int:
    """Return how many frames of this height and width to decode at once, with a VAE that takes single frames."""
    return max(1, min(_MAX_DECODE_FRAMES, _MAX_DECODE_PIXELS // (size[0] * size[1])))


def _pixels(frames: torch.Tensor) -> np.ndarray:
    """Convert [F, 3, H, W] in [-1, 1] to uint8 [F, H, W, 3], a frame at a time, since a whole copy would be large."""
    if not all(frame.isfinite().all() for frame in frames):
        raise UserError(NOT_FINITE)
    converted = (frame.float().add(1).mul(127.5).clamp(0, 255).round().byte() for frame in frames)
    return np.stack([frame.permute(1, 2, 0).cpu().numpy() for frame in converted])
