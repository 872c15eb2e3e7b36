"""Sample videos, shared out among the ranks. One that fails is reported, and the others are still made."""

import contextlib
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import diffusers
import numpy as np
import torch
from torch import nn

from vidtune.config.schema import Config
from vidtune.data.cache import stable_hash
from vidtune.data.store import SampleStore
from vidtune.denoiser.batch import padding_sample
from vidtune.denoiser.build import find_blocks
from vidtune.denoiser.precision import apply_autocast
from vidtune.distributed.context import DistContext
from vidtune.errors import UserError
from vidtune.evaluation.pipeline import Latents, StockPipeline
from vidtune.evaluation.requests import Request
from vidtune.evaluation.synced_forward import SyncedForward
from vidtune.memory.block_swap import load_blocks_on_demand
from vidtune.models.adapter import Adapter
from vidtune.models.encoders import ModelEncoder
from vidtune.types import Tensors
from vidtune.utils.host_memory import free_memory

# A VAE that takes a batch of frames gets this many at once, or fewer: three of SVD's 576×1024.
_FRAMES_AT_ONCE, _PIXELS_AT_ONCE = 4, 2**21


def frames_at_once(size: tuple[int, int]) -> int:
    return max(1, min(_FRAMES_AT_ONCE, _PIXELS_AT_ONCE // (size[0] * size[1])))


@torch.no_grad()
def decode(vae: Any, latents: Latents, size: tuple[int, int]) -> np.ndarray:
    """uint8 [F, H, W, 3], for frames of `size`."""
    tensor = latents.tensor.to(vae.device, vae.dtype)
    if tensor.ndim == 5:
        return _pixels(vae.decode(tensor, *latents.args, **latents.kwargs)[0][0].transpose(0, 1))
    chunks = tensor.split(frames_at_once(size))
    return np.concatenate([_pixels(vae.decode(chunk, num_frames=len(chunk))[0]) for chunk in chunks])


def _pixels(frames: torch.Tensor) -> np.ndarray:
    """From [F, 3, H, W] in [-1, 1], a frame at a time, since a copy of a whole video is large."""
    if not all(frame.isfinite().all() for frame in frames):
        raise UserError("its pixels are not finite")
    converted = (frame.float().add(1).mul(127.5).clamp(0, 255).round().byte() for frame in frames)
    return np.stack([frame.permute(1, 2, 0).cpu().numpy() for frame in converted])


class Denoising:
    def __init__(self, live: SyncedForward) -> None:
        self._live, self._adapter = live, live.adapter
        self._experts: dict[str, nn.Module] = {}
        blank = padding_sample(live.adapter, live.adapter.objective())
        fed = live.adapter.denoiser_inputs(blank["noisy"], blank["timestep"], blank, live.compute)
        # The arguments that training brings to the compute dtype. Timesteps and tables are not among them.
        self._cast = {name for name, value in fed.items() if getattr(value, "dtype", None) == live.compute}

    def __call__(self, name: str, arguments: dict[str, Any]) -> torch.Tensor:
        """The branches of guidance, which some pipelines batch, are run in turn."""
        rows, predictions = len(next(iter(arguments.values()))), []
        for row in range(rows):
            own = {key: self._row(key, value, row, rows) for key, value in arguments.items()}
            use = _calling(own | {"return_dict": False})
            predictions.append(self._live.call(use) if name == self._adapter.denoiser else use(self._expert(name)))
        return torch.cat(predictions).float()

    def _row(self, key: str, value: Any, row: int, rows: int) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        value = value[row : row + 1] if value.ndim and len(value) == rows else value
        return value.to(self._live.compute) if key in self._cast and value.is_floating_point() else value

    def _expert(self, name: str) -> nn.Module:
        """An expert that is not training is read from its files a block at a time."""
        if name not in self._experts:
            parts, device = self._adapter.parts, self._live.dist.device
            self._experts[name] = model = parts.empty(name)
            load_blocks_on_demand(
                model, find_blocks(model, self._adapter), parts.weights(name, model).__getitem__, device
            )
            apply_autocast(model, self._live.compute, device)
        return self._experts[name]


def _calling(arguments: dict[str, Any]) -> Callable[[nn.Module], torch.Tensor]:
    return lambda model: model(**arguments)[0]


_TAPE_VERSION = 1
_CACHE_STAGE = "sampling"
_REHEARSED_STEPS = 2


class Sampler:
    """Its methods are for all ranks to call. Videos are known by their place in `requests`."""

    def __init__(
        self, config: Config, adapter: Adapter, dist: DistContext, requests: Sequence[Request], progress: bool = False
    ) -> None:
        self.requests, self._config, self._adapter, self._dist = requests, config, adapter, dist
        self._pipeline = StockPipeline(adapter, config.validation, dist.device, progress)
        # Not the dataset's, whose encoders may be in use for training.
        self._encoder = ModelEncoder(adapter, config, dist.device)
        self._tapes: dict[int, Tensors] = {n: {} for n in range(dist.dp_rank, len(requests), dist.dp_size)}
        self._failures: list[str] = []
        self._needs_tiles = False
        strategy = config.strategy
        self._sharded = dist.world_size > 1 and (dist.cp_size > 1 or strategy.backend == "fsdp" or strategy.stage == 3)

    def prepare(self, store: SampleStore | None) -> None:
        """Encodes prompts and first frames, or finds them in the store's cache. The denoiser is not loaded yet."""
        parts = self._adapter.parts
        with self._reporting("Preparing to sample"):
            if store and store.cache:
                keys = {number: self._key(number, store) for number in self._tapes}
                self._tapes = {number: store.cache.read(_CACHE_STAGE, key) or {} for number, key in keys.items()}
                for number in self._record():
                    store.cache.write(_CACHE_STAGE, keys[number], self._tapes[number])
            else:
                self._record()
            for name in {"vae", *self._adapter.denoisers()} - {self._adapter.denoiser}:
                parts.weights(name, parts.empty(name))  # Fetches them now if they are not on this machine.

    def denoise(self, live: SyncedForward, rehearsal: bool = False) -> dict[int, Latents]:
        """A rehearsal takes a few steps of this rank's largest video."""
        numbers, done, denoising = list(self._tapes), {}, Denoising(live)
        if rehearsal:
            numbers = sorted(numbers, key=lambda number: self.requests[number].clip.pixels.numel())[-1:]
        for number in numbers:
            request, steps = self.requests[number], _REHEARSED_STEPS if rehearsal else None
            with self._reporting(f"Sampling {request.video.file}", live):
                done[number] = self._pipeline.run(request, self._tapes[number], denoising, steps)
        live.finish()
        # A team's members all hold the result, and one is enough to decode it.
        return done if self._dist.rank % self._dist.cp_size == 0 else {}

    def decode(self, latents: Iterable[tuple[int, Latents]]) -> Iterator[tuple[int, np.ndarray]]:
        """The VAE is on the device only for as long as this lasts."""
        free_memory()
        try:
            for number, one in latents:
                request, pixels = self.requests[number], None
                with self._reporting(f"Decoding {request.video.file}"):
                    pixels = self._decoded(one, request.clip.bucket[1:])
                if pixels is not None:
                    yield number, pixels
        finally:
            self._encoder.release()

    def failures(self) -> list[str]:
        """What has gone wrong on any rank since this was last asked."""
        own, self._failures = self._failures, []
        return list(dict.fromkeys(failure for some in self._dist.all_gather(own) for failure in some))

    def _decoded(self, latents: Latents, size: tuple[int, int]) -> np.ndarray:
        """Whole if there is room. Unlike memory.vae=tiled, falling back to tiles leaves training's latents alone."""
        if not self._needs_tiles:
            try:
                return decode(self._encoder.loaded["vae"], latents, size)
            except torch.OutOfMemoryError:
                if latents.tensor.ndim < 5:  # A VAE that takes single frames has no tiles.
                    raise
            self._needs_tiles = True
            self._encoder.release()  # It may still hold frames of the video that it did not finish.
        self._adapter.tile_vae(self._encoder.loaded["vae"])
        return decode(self._encoder.loaded["vae"], latents, size)

    def _record(self) -> list[int]:
        """Makes the tapes that are missing, with one stage's encoders loaded at a time."""
        absent = [number for number, tape in self._tapes.items() if not tape]
        for stage in self._pipeline.stages:
            try:
                for number in absent:
                    self._pipeline.record(self.requests[number], self._tapes[number], stage, self._encoder.loaded)
            finally:
                self._encoder.release()
        return absent

    @contextlib.contextmanager
    def _reporting(self, doing: str, live: SyncedForward | None = None) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if live and live.inside and self._sharded:
                raise  # The other ranks are inside a collective call that this one will never make.
            self._failures.append(failure(doing, error))

    def _key(self, number: int, store: SampleStore) -> str:
        request, validation = self.requests[number], self._config.validation
        frame = hashlib.sha256(request.clip.pixels[0].numpy().tobytes()).hexdigest()
        code = _TAPE_VERSION, diffusers.__version__, self._adapter.pipeline_class().__name__
        text = request.video.prompt, validation.negative_prompt, validation.guidance
        return stable_hash(code, store.identity, text, frame, request.clip.bucket, request.video.seed)


def failure(doing: str, error: Exception) -> str:
    cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
    return f"{doing} failed: {cause.splitlines()[0][:300].rstrip('.')}."
