"""Loads a sample's tensors from the cache or an encoded shard if it can, and runs the encoders if it must.

A sample is encoded in up to four *stages*, each of which is one cache entry:

    text        the embeddings of the caption
    video       the latents of the window
    condition   what the model is given besides, such as an encoded first frame or a control video
    loss_mask   the weight of each latent in the loss, only for a clip that has a loss mask

The functions that build cache keys are part of the stored format. A change to what they hash orphans every cache, and
makes every encoded shard unreadable.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

import torch

from vidtune.data import video
from vidtune.data.cache import Cache, Memo, pack, stable_hash, unpack
from vidtune.data.clip_warnings import CutLog
from vidtune.data.items import DatasetItem
from vidtune.data.order import SampleSpec, window_start
from vidtune.data.ranks import Ranks
from vidtune.errors import UserError
from vidtune.types import LOSS_MASK, Bucket, Clip, Shapes, Tensors
from vidtune.utils import console
from vidtune.utils.console import printable
from vidtune.utils.files import require_space
from vidtune.utils.prefetch import prefetch

_DECODED_AHEAD = 4
_FP32_BYTES = 4


class SampleEncoder(Protocol):
    """What the store needs of a model's frozen encoders. `vidtune.models.encoders.ModelEncoder` implements it.

    Attributes:
        stages: Those of "text", "video" and "condition" that the model has.
        random_condition: Whether the condition is random, so that variants with the same window still differ.
        metadata_keys: The keys of a clip's metadata that the condition depends on.
    """

    stages: tuple[str, ...]
    random_condition: bool
    metadata_keys: tuple[str, ...]

    def identity(self, stage: str, digest: Callable[[Path], str]) -> object:
        """Return a JSON value that changes whenever a stage's output would. `digest` hashes a file of weights."""

    def shapes(self, bucket: Bucket) -> Shapes:
        """Return the shape of each tensor of a sample in `bucket`, by name."""

    def encode_text(self, caption: str) -> Tensors:
        """Run the "text" stage, and return its tensors on the CPU."""

    def encode_clip(self, stage: str, clip: Clip) -> Tensors:
        """Run the "video", "condition" or "loss_mask" stage, and return its tensors on the CPU."""

    def release(self) -> None:
        """Unload the encoders. They are loaded again when they are next needed."""


class CacheEntry(NamedTuple):
    """The name of one entry of the cache."""

    stage: str
    key: str


@dataclass
class Fetched:
    """A partly loaded sample, with as much as can be had without running an encoder.

    Attributes:
        spec: The sample that is being loaded.
        tensors: The tensors of the stages that were already encoded.
        missing: The stages that still have to be encoded.
        clip: The decoded window, if a missing stage needs it.
        broken: Whether the video, or its tensors in an encoded shard, turned out to be damaged.
    """

    spec: SampleSpec
    tensors: Tensors = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    clip: Clip | None = None
    broken: bool = False


class SampleStore:
    """Gives the encoded tensors of a sample.

    Loading has two halves. `fetch` reads and decodes, and may run on any thread. `finish` runs the encoders for
    whatever is still missing. `fill` precomputes the cache before training, so that nothing is missing then.

    Args:
        encoder: The model's frozen encoders.
        cache: The cache on disk, or None to encode every sample on the fly.
        memo: Where the hashes of the encoders' files are remembered between runs.
        skip: Called with a sample and the reason when its clip turns out to be damaged.

    Attributes:
        cuts: Which of the windows that this store has decoded cross a cut.
    """

    def __init__(
        self, encoder: SampleEncoder, cache: Cache | None, memo: Memo, skip: Callable[[SampleSpec, str], None]
    ) -> None:
        self.encoder = encoder
        self.cache = cache
        self._memo = memo
        self._skip = skip
        self.cuts = CutLog()

    @functools.cached_property
    def identity(self) -> dict[str, str]:
        """A hash of each stage's encoders. It reads their files, so it is lazy: encoding on the fly never needs it."""
        return {stage: stable_hash(self.encoder.identity(stage, self._memo.digest)) for stage in self.encoder.stages}

    def share_identity(self, ranks: Ranks) -> None:
        """Take `identity` from the first rank, so that no other hashes the encoders' files. All ranks must call it."""
        self.identity = ranks.all_gather_dict(self.identity if ranks.rank == 0 else {})

    def _stages(self, item: DatasetItem) -> tuple[str, ...]:
        return (*self.encoder.stages, LOSS_MASK) if LOSS_MASK in item.inputs else self.encoder.stages

    # Loading one sample.

    def fetch(self, spec: SampleSpec) -> Fetched:
        """Read the stages that are already encoded, and decode the window if another needs it. This is thread-safe."""
        if spec.item.encoded is not None:
            return self._fetch_from_encoded_shard(spec, spec.item.encoded)
        fetched = Fetched(spec)
        for stage in self._stages(spec.item):
            tensors = self.cache.read(stage, self._cache_key(stage, spec)) if self.cache else None
            if tensors:
                fetched.tensors |= tensors
            else:
                fetched.missing.append(stage)
        return self._decode(fetched)

    def finish(self, fetched: Fetched) -> Tensors | None:
        """Encode the stages in `fetched.missing`, and return the whole sample, or None if its clip is damaged."""
        if fetched.missing:
            self._encode_missing(fetched)
            if self.cache:
                # A cache entry was damaged or deleted. That is rare, and training needs the memory.
                self.encoder.release()
        return None if fetched.broken else fetched.tensors

    def _fetch_from_encoded_shard(self, spec: SampleSpec, packed: Mapping[str, bytes]) -> Fetched:
        fetched = Fetched(spec)
        for stage in self._stages(spec.item):
            tensors = unpack(packed.get(self._cache_key(stage, spec), b""))
            if not tensors:
                self._skip(spec, f"its encoded {stage} is damaged. Delete its tar shard and encode that again")
                return Fetched(spec, broken=True)
            fetched.tensors |= tensors
        return fetched

    # Precomputing the cache.

    def lacks(self, specs: Iterable[SampleSpec], rank: int = 0, world_size: int = 1) -> bool:
        """Return whether the cache lacks any of this rank's share of the entries, so that `fill` has work to do."""
        return any(self._share_of_missing(specs, rank, world_size))

    def holders(self, specs: Iterable[SampleSpec], world_size: int) -> dict[CacheEntry, int]:
        """Return the entries that `specs` need, each with the rank to whose share `fill` counts it."""
        return {entry: rank for spec in specs for entry, rank in self._holders_of(spec, world_size).items()}

    def fill(self, specs: Iterable[SampleSpec], rank: int = 0, world_size: int = 1) -> int:
        """Encode this rank's share of the cache entries that `specs` lack, and return the size of that share.

        `world_size` ranks divide the work, and they must all be given the same samples. The encoders are
        unloaded afterwards.
        """
        assert self.cache
        captions, clips = self._share_of_missing(specs, rank, world_size)
        size = sum(self._max_bytes(job) for job in captions + clips) * world_size
        require_space(self.cache.folder, size, "The cache", "Set data.cache_dir, or data.cache=false.")
        # Captions go first and alone: the text encoder is by far the largest part, and the VAE needs room to work.
        for title, jobs in (("Encoding captions", captions), ("Encoding clips", clips)):
            with console.Progress(title, len(jobs)) as progress:
                # Threads decode the next videos while the encoders work on this one.
                for decoded in prefetch(self._decode_together, _group_overlapping(jobs), _DECODED_AHEAD):
                    for fetched in decoded:
                        self._encode_missing(fetched)
                        progress.advance()
            self.encoder.release()
        return sum(len(job.missing) for job in captions + clips)

    def _share_of_missing(
        self, specs: Iterable[SampleSpec], rank: int, world_size: int
    ) -> tuple[list[Fetched], list[Fetched]]:
        """Return the captions and the clips that this rank has to encode, with each cache entry listed once."""
        assert self.cache
        captions: list[Fetched] = []
        clips: list[Fetched] = []
        seen: set[CacheEntry] = set()
        for spec in specs:
            holders = self._holders_of(spec, world_size)
            own = [entry for entry, holder in holders.items() if holder == rank and entry not in seen]
            seen.update(own)
            missing = [entry.stage for entry in own if not self.cache.path(*entry).exists()]
            if "text" in missing:
                captions.append(Fetched(spec, missing=["text"]))
            if visual := [stage for stage in missing if stage != "text"]:
                clips.append(Fetched(spec, missing=visual))
        return captions, clips

    def _holders_of(self, spec: SampleSpec, world_size: int) -> dict[CacheEntry, int]:
        """Return a sample's entries, each with the rank that encodes it. The rest go with their video."""
        keys = {stage: self._cache_key(stage, spec) for stage in self._stages(spec.item)}
        # A position in the list of missing entries would not do, as other ranks and jobs are shortening that list.
        return {
            CacheEntry(stage, key): int(key if stage == "text" else keys["video"], 16) % world_size
            for stage, key in keys.items()
        }

    def _max_bytes(self, job: Fetched) -> int:
        """Return an upper bound on the disk space for the entries of one caption or one clip."""
        shapes = self.encoder.shapes(job.spec.item.bucket)
        if "text" in job.missing:
            written = [shape for name, shape in shapes.items() if name == "text"]
        else:
            written = [shape for name, shape in shapes.items() if name != "text"]
        return _FP32_BYTES * sum(map(math.prod, written))

    # Filling an encoded shard.

    def pack_item(self, item: DatasetItem, variants: int) -> dict[str, bytes] | None:
        """Encode every variant and caption of a clip, and return the serialized entries by cache key.

        The empty caption is left out, because all the clips of an encoded shard share `pack_empty_caption`. The result
        is None if the video turns out to be damaged.
        """
        first_caption, *other_captions = [caption for caption in item.entry.captions if caption] or [""]
        specs = [
            SampleSpec(item, variant, window_start(item, variant, variants), first_caption)
            for variant in range(variants)
        ]
        specs += [SampleSpec(item, variant=0, start=0, caption=caption) for caption in other_captions]
        packed: dict[str, bytes] = {}
        for spec in specs:
            stages = [stage for stage in self._stages(item) if stage != "text" or spec.caption]
            keys = {stage: self._cache_key(stage, spec) for stage in stages}
            fetched = self._decode(Fetched(spec, missing=[stage for stage in stages if keys[stage] not in packed]))
            if fetched.broken:
                return None
            for stage in fetched.missing:
                packed[keys[stage]] = pack(self._encode_stage(stage, fetched))
        return packed

    def pack_empty_caption(self) -> dict[str, bytes]:
        """Return the serialized entry of the empty caption by cache key, or nothing if the model reads no text."""
        if "text" not in self.encoder.stages:
            return {}
        key = self._text_key("")
        tensors = self.encoder.encode_text("")
        _require_finite(tensors, "the empty caption")
        return {key: pack(tensors)}

    # Cache keys.

    def _cache_key(self, stage: str, spec: SampleSpec) -> str:
        if stage == "text":
            return self._text_key(spec.caption)
        if stage == "video":
            return stable_hash(self.identity[stage], _window_identity(spec))
        inputs = {name: spec.item.inputs[name].digest for name in _inputs_of(stage, spec.item)}
        if stage == LOSS_MASK:
            # The mask has the shape of the latents, so it depends on whatever they depend on.
            return stable_hash(self.identity["video"], _window_identity(spec), inputs)
        identity = [self.identity[stage], self._variant_key(spec), self._metadata(spec)]
        return stable_hash(*identity, inputs) if inputs else stable_hash(*identity)

    def _text_key(self, caption: str) -> str:
        return stable_hash(self.identity["text"], caption)

    def _variant_key(self, spec: SampleSpec) -> str:
        """Return a hash of the window and the variant. As `Clip.key`, it also seeds the random conditioning."""
        return stable_hash(_window_identity(spec), spec.variant if self.encoder.random_condition else 0)

    def _metadata(self, spec: SampleSpec) -> dict[str, object]:
        return {key: value for key, value in spec.item.entry.metadata.items() if key in self.encoder.metadata_keys}

    # Decoding and encoding.

    def _decode(self, fetched: Fetched) -> Fetched:
        return self._decode_together([fetched])[0]

    def _decode_together(self, jobs: list[Fetched]) -> list[Fetched]:
        """Return copies of `jobs` with their clips. They are windows of one video, in order, and it is read once.

        The results are copies so that `fill`, which keeps the list of all its jobs, does not keep their tensors too.
        """
        if all(stage == "text" for stage in jobs[0].missing):
            return [dataclasses.replace(job, tensors=dict(job.tensors)) for job in jobs]
        first = jobs[0].spec
        item = first.item
        length = item.bucket.frames
        times = item.times(first.start, jobs[-1].spec.start - first.start + length)
        try:
            pixels = torch.from_numpy(item.read(times))
            names = {name for job in jobs for stage in job.missing for name in _inputs_of(stage, item)}
            inputs = {name: item.read_input(name, times) for name in sorted(names)}
        except video.UnusableVideo as error:
            if len(jobs) > 1:  # The damage may have spared some of the windows.
                return [self._decode(job) for job in jobs]
            for path in itertools.chain([item.entry.path], *item.entry.inputs.values()):
                _require_still_there(path)
            self._skip(first, str(error))
            return [Fetched(first, broken=True)]
        decoded = []
        for job in jobs:
            offset = job.spec.start - first.start
            frames = slice(offset, offset + length)
            window = pixels[frames]
            own = {
                name: value[frames] if item.inputs[name].kind in ("video", "mask") else value
                for name, value in inputs.items()
            }
            self.cuts.check(job.spec.item, job.spec.start, window.numpy())
            clip = Clip(window, item.fps, self._metadata(job.spec), self._variant_key(job.spec), own)
            decoded.append(Fetched(job.spec, dict(job.tensors), job.missing, clip))
        return decoded

    def _encode_missing(self, fetched: Fetched) -> None:
        """Add the missing stages to `fetched.tensors`, and to the cache if there is one."""
        for stage in fetched.missing:
            tensors = self._encode_stage(stage, fetched)
            if self.cache:
                self.cache.write(stage, self._cache_key(stage, fetched.spec), tensors)
            fetched.tensors |= tensors

    def _encode_stage(self, stage: str, fetched: Fetched) -> Tensors:
        if stage == "text":
            tensors = self.encoder.encode_text(fetched.spec.caption)
        else:
            assert fetched.clip
            # A stage is shown only the inputs that its cache key covers.
            inputs = {name: fetched.clip.inputs[name] for name in _inputs_of(stage, fetched.spec.item)}
            tensors = self.encoder.encode_clip(stage, dataclasses.replace(fetched.clip, inputs=inputs))
        _require_finite(tensors, fetched.spec.item.entry.name)
        return tensors


def _inputs_of(stage: str, item: DatasetItem) -> list[str]:
    """Return the names of those of a clip's inputs that a stage reads."""
    if stage == "condition":
        return [name for name in item.inputs if name != LOSS_MASK]
    return [LOSS_MASK] if stage == LOSS_MASK else []


def _require_still_there(path: object) -> None:
    """Stop if a clip's whole folder has gone, as when a mount drops. Skipping would train on empty batches."""
    if isinstance(path, Path) and not (path.parent.is_dir() and any(path.parent.iterdir())):
        raise UserError(f"The clips in {printable(path.parent)} have disappeared. Bring them back first.")


def _window_identity(spec: SampleSpec) -> list[object]:
    """Return the values that decide which pixels a sample's window has."""
    item = spec.item
    identity: list[object] = [item.video_digest or item.digest, spec.start, item.fps, item.bucket]
    # A folder of frames is read at an interval that does not follow from its fps.
    if item.interval != 1 / item.fps:
        identity.append(item.interval)
    return identity


def _group_overlapping(jobs: list[Fetched]) -> Iterator[list[Fetched]]:
    """Group the windows that share frames. A group is at most two windows long, which bounds its memory."""
    by_video: dict[tuple[object, ...], list[Fetched]] = {}
    for job in jobs:
        item = job.spec.item
        by_video.setdefault((item.digest, item.inputs.get(LOSS_MASK), item.interval, item.bucket), []).append(job)
    for windows in by_video.values():
        group: list[Fetched] = []
        for job in sorted(windows, key=lambda job: job.spec.start):
            if group and job.spec.start - group[0].spec.start > job.spec.item.bucket.frames:
                yield group
                group = []
            group.append(job)
        yield group


def _require_finite(tensors: Tensors, origin: object) -> None:
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise UserError(
                f"Encoding {printable(origin)} gave non-finite values in '{name}'. Check the encoders' weights."
            )
