"""Sample videos, shared out among the ranks. One that fails is reported, and the others are still made."""

import contextlib
import hashlib
from collections.abc import Iterable, Iterator, Sequence

import diffusers
import numpy as np
import torch

from vidtune.backends.world import World
from vidtune.config.schema import Config
from vidtune.data.memo import key_of
from vidtune.data.store import SampleStore
from vidtune.errors import UserError
from vidtune.freeing import free_memory
from vidtune.models.adapter import Adapter
from vidtune.models.encoders import ModelEncoder
from vidtune.samples import Tensors
from vidtune.validation.decoding import decode
from vidtune.validation.denoising import Denoising
from vidtune.validation.lockstep import Lockstep
from vidtune.validation.pipeline import Latents, StockPipeline
from vidtune.validation.requests import Request

_TAPE_VERSION = 1
_CACHE_STAGE = "sampling"
_REHEARSED_STEPS = 2


class Sampler:
    """Its methods are for all ranks to call. Videos are known by their place in `requests`."""

    def __init__(
        self, config: Config, adapter: Adapter, world: World, requests: Sequence[Request], progress: bool = False
    ) -> None:
        self.requests, self._config, self._adapter, self._world = requests, config, adapter, world
        self._pipeline = StockPipeline(adapter, config.validation, world.device, progress)
        # Not the dataset's, whose encoders may be in use for training.
        self._encoder = ModelEncoder(adapter, config, world.device)
        self._tapes: dict[int, Tensors] = {n: {} for n in range(world.replica, len(requests), world.replicas)}
        self._failures: list[str] = []
        self._needs_tiles = False
        strategy = config.strategy
        self._sharded = world.ranks > 1 and (world.team > 1 or strategy.backend == "fsdp" or strategy.stage == 3)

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

    def denoise(self, live: Lockstep, rehearsal: bool = False) -> dict[int, Latents]:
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
        return done if self._world.rank % self._world.team == 0 else {}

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
        return list(dict.fromkeys(failure for some in self._world.gather(own) for failure in some))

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
    def _reporting(self, doing: str, live: Lockstep | None = None) -> Iterator[None]:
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
        return key_of(code, store.identity, text, frame, request.clip.bucket, request.video.seed)


def failure(doing: str, error: Exception) -> str:
    cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
    return f"{doing} failed: {cause.splitlines()[0][:300].rstrip('.')}."
