"""Encoded shards: tar shards that hold the encoders' outputs in place of videos, so that training loads no encoder.

`vidtune cache data.shards_out=DIR` writes them. The first sample is a header, and each further sample is one clip. A
sample has a JSON description, and a safetensors member for each cache entry, which is named after its cache key:

    header.vidtune.json        the format's version, the settings, and what the shard was made from
    header.<key>.safetensors   the empty caption, which all the clips share
    000000.vidtune.json        a clip's name, captions, size and bucket, and any span, split, group and inputs
    000000.<key>.safetensors   its captions, windows, conditions and loss masks
"""

import dataclasses
import json
from collections.abc import Collection, Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from webdataset.writer import TarWriter

from vidtune.data.inputs import AlignedInput
from vidtune.data.items import DatasetItem, ProbeResult
from vidtune.data.sources.entry import DatasetEntry, Span
from vidtune.data.spans import Excerpt
from vidtune.data.streams.tar import TarSample, read_samples
from vidtune.data.video import Blob, VideoInfo
from vidtune.errors import UserError
from vidtune.runs.versions import current_version, read_versioned
from vidtune.types import LOSS_MASK, Bucket
from vidtune.utils.files import atomic

_DESCRIPTION = "vidtune.json"
_TENSORS = ".safetensors"

# Cache entries by cache key, each as `vidtune.data.cache.pack` serializes it.
Packed = Mapping[str, bytes]


def write_shard(
    path: Path, header: Mapping[str, Any], shared: Packed, clips: Iterable[tuple[ProbeResult, Packed]]
) -> int:
    """Write an encoded shard atomically, and return the number of clips in it.

    Args:
        path: The tar file to write.
        header: JSON values for the header. It must have `settings`, and the format's version is added to it.
        shared: The entries that all the clips share.
        clips: Each usable clip, with its own entries.
    """
    count = 0
    with atomic(path) as temporary, temporary.open("wb") as file, TarWriter(file, encoder=False, mtime=0) as writer:
        writer.write(_tar_members("header", {"version": current_version("encoded shard"), **header}, shared))
        for result, packed in clips:
            writer.write(_tar_members(f"{count:06d}", _describe_clip(result), packed))
            count += 1
    return count


def _describe_clip(result: ProbeResult) -> dict[str, Any]:
    item, entry = result.item, result.entry
    assert item and result.info
    # These are left out for a clip that is a whole file, with no inputs and no place of its own in the split.
    optional = {
        "span": entry.span and dataclasses.asdict(entry.span),
        "excerpt": item.excerpt,
        "file_digest": item.file_digest,
        "split": entry.split,
        "group": entry.group,
        "inputs": dict(item.inputs) or None,
        "video_digest": item.video_digest,
    }
    return {
        "name": str(entry.path),
        "captions": entry.captions,
        "metadata": entry.metadata,
        "source": dataclasses.asdict(result.info),
        "digest": item.digest,
        "bucket": item.bucket,
        "fps": item.fps,
        "frames": item.frames,
        "interval": item.interval,
        **{key: value for key, value in optional.items() if value is not None},
    }


def _tar_members(key: str, description: Mapping[str, Any], packed: Packed) -> dict[str, Any]:
    """Return one sample in the form that `TarWriter.write` takes."""
    tensors = {name + _TENSORS: data for name, data in packed.items()}
    return {"__key__": key, _DESCRIPTION: json.dumps(description, default=str).encode(), **tensors}


def is_encoded(sample: TarSample) -> bool:
    """Return whether a sample is an intact member of an encoded shard."""
    return _DESCRIPTION in sample.fields and not sample.problem


def stored_header(path: Path) -> dict[str, Any] | None:
    """Return the header of the encoded shard at `path`, or None if there is no such file or it is something else."""
    if not path.is_file():
        return None
    with closing(read_samples(str(path), retries=0)) as samples:
        first = next(samples, None)
    if first is None or not is_encoded(first):
        return None
    header, _ = read_header(first)
    return header


def read_header(sample: TarSample) -> tuple[dict[str, Any], Packed]:
    """Return the header in an encoded shard's first sample, and the entries that all its clips share.

    An older header is migrated to the current version. Raises `UserError` if it is damaged, or if a newer vidtune
    wrote it.
    """
    damaged = f"{sample.name} is not a whole header. Delete that tar shard and encode it again."
    try:
        stored = json.loads(sample.fields[_DESCRIPTION])
    except (ValueError, KeyError) as error:
        raise UserError(damaged) from error
    if not isinstance(stored, dict) or "version" not in stored:
        raise UserError(damaged)
    # The version comes first, because another version may keep its settings elsewhere.
    header = read_versioned("encoded shard", stored, sample.name, key="version")
    if not isinstance(header.get("settings"), dict):
        raise UserError(damaged)
    return header, _packed_entries(sample)


def require_settings(shard: str, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    """Raise `UserError` unless an encoded shard was made with the `wanted` settings. `shard` is its name."""
    for name, value in wanted.items():
        if stored.get(name) == value:
            continue
        difference = name
        if len(str(value)) < 40:  # Hashes have 40 digits, and would tell the user nothing.
            difference += f" ({stored.get(name)} there, {value} here)"
        raise UserError(
            f"{shard} was encoded with another {difference}.\n"
            "Use the model and data settings that it was made with, or encode into a new data.shards_out."
        )


def require_inputs(shard: str, header: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    """Raise `UserError` if `data.inputs` takes an input from another place than an encoded shard was made with."""
    for name, label in wanted.items():
        if label and header.get("inputs", {}).get(name) != label:
            raise _no_effect(name, label, shard)


def _no_effect(name: str, label: str, where: str) -> UserError:
    return UserError(
        f"data.inputs.{name}={label} has no effect on {where}, which was encoded without that setting.\n"
        "Remove it, or encode into a new data.shards_out."
    )


def read_clip(sample: TarSample, shared: Packed, without: Collection[str] = ()) -> ProbeResult:
    """Return the clip in a sample as if it had just been probed, with its own entries and the `shared` ones.

    A damaged description gives a result with a reason. The tensors are not checked until they are fetched. `without`
    names the inputs that are turned off. Only a loss mask is stored apart, so a clip with any other of those raises
    `UserError`.
    """
    try:
        stored = json.loads(sample.fields[_DESCRIPTION])
        entry = DatasetEntry(Blob(str(stored["name"])), tuple(map(str, stored["captions"])), dict(stored["metadata"]))
        span = Span(**stored["span"]) if "span" in stored else None
        entry = dataclasses.replace(entry, span=span, split=stored.get("split"), group=stored.get("group"))
        inputs = {name: AlignedInput(*fields) for name, fields in dict(stored.get("inputs", {})).items()}
        if fixed := [name for name in without if name in inputs and name != LOSS_MASK]:
            raise _no_effect(fixed[0], "null", sample.name)
        item = DatasetItem(
            entry,
            digest=stored["digest"],
            bucket=Bucket(*stored["bucket"]),
            fps=stored["fps"],
            frames=int(stored["frames"]),
            interval=stored["interval"],
            excerpt=Excerpt(*stored["excerpt"]) if "excerpt" in stored else None,
            file_digest=stored.get("file_digest"),
            encoded={**shared, **_packed_entries(sample)},
            inputs={name: aligned for name, aligned in inputs.items() if name not in without},
            video_digest=stored.get("video_digest"),
        )
        return ProbeResult(entry, VideoInfo(**stored["source"]), item)
    except (ValueError, KeyError, TypeError):
        return ProbeResult(DatasetEntry(Blob(sample.name)), reason=sample.problem or "its description is damaged")


def _packed_entries(sample: TarSample) -> dict[str, bytes]:
    return {name.removesuffix(_TENSORS): data for name, data in sample.fields.items() if name.endswith(_TENSORS)}
