"""Pre-encoded shards: each sample is a description, beside the cache entries that training can ask of it.

header.vidtune.json           the format's version, the settings, and what the shard was made from
header.<key>.safetensors      the empty caption, which all samples share
000000.vidtune.json           a clip's name, captions, size and bucket
000000.<key>.safetensors      its captions, windows and conditions
"""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from webdataset.writer import TarWriter

from vidtune.data.items import DatasetItem, ProbeResult
from vidtune.data.sources import DatasetEntry
from vidtune.data.streams.tar import TarSample, records
from vidtune.data.video import Blob, VideoInfo
from vidtune.errors import UserError
from vidtune.types import Bucket
from vidtune.utils.files import atomic

FORMAT_VERSION = 1
_DESCRIPTION = "vidtune.json"
_TENSORS = ".safetensors"

Packed = Mapping[str, bytes]


def is_encoded(record: TarSample) -> bool:
    return _DESCRIPTION in record.fields and not record.problem


def write_shard(
    path: Path, header: Mapping[str, Any], shared: Packed, clips: Iterable[tuple[ProbeResult, Packed]]
) -> int:
    """Returns the number of clips. The shard appears whole or not at all."""
    count = 0
    with atomic(path) as draft, draft.open("wb") as file, TarWriter(file, encoder=False, mtime=0) as writer:
        writer.write(_sample("header", {"version": FORMAT_VERSION, **header}, shared))
        for count, (verdict, packed) in enumerate(clips, start=1):
            writer.write(_sample(f"{count - 1:06d}", _description(verdict), packed))
    return count


def stored_header(path: Path) -> dict[str, Any] | None:
    """Of a shard that an earlier job wrote, if there is one."""
    if not path.is_file():
        return None
    with closing(records(str(path), retries=0)) as found:
        first = next(found, None)
    return read_header(first)[0] if first and is_encoded(first) else None


def read_header(record: TarSample) -> tuple[dict[str, Any], Packed]:
    try:
        header = json.loads(record.fields[_DESCRIPTION])
        version, _ = header["version"], dict(header["settings"])
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{record.name} is not a whole header. Delete that shard and encode it again.") from error
    if version != FORMAT_VERSION:
        raise UserError(
            f"{record.name} has format {version}, and this vidtune reads {FORMAT_VERSION}. Encode it again."
        )
    return header, _packed(record)


def require_settings(shard: str, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    if differing := [name for name, value in wanted.items() if stored.get(name) != value]:
        name = differing[0]
        values = f" ({stored.get(name)} there, {wanted[name]} here)" * (len(str(wanted[name])) < 40)
        raise UserError(
            f"{shard} was encoded with another {name}{values}.\n"
            "Use the model and data settings that it was made with, or encode into a new data.shards_out."
        )


def read_clip(record: TarSample, shared: Packed) -> ProbeResult:
    try:
        stored = json.loads(record.fields[_DESCRIPTION])
        entry = DatasetEntry(Blob(str(stored["name"])), tuple(map(str, stored["captions"])), dict(stored["metadata"]))
        timing = stored["fps"], int(stored["frames"]), stored["interval"]
        item = DatasetItem(entry, stored["digest"], Bucket(*stored["bucket"]), *timing, {**shared, **_packed(record)})
        return ProbeResult(entry, VideoInfo(**stored["source"]), item)
    except (ValueError, KeyError, TypeError):
        return ProbeResult(DatasetEntry(Blob(record.name)), reason=record.problem or "its description is damaged")


def _description(verdict: ProbeResult) -> dict[str, Any]:
    item, entry = verdict.item, verdict.entry
    assert item and verdict.info
    placed = {name: getattr(item, name) for name in ("digest", "bucket", "fps", "frames", "interval")}
    source = dataclasses.asdict(verdict.info)
    return {"name": str(entry.path), "captions": entry.captions, "metadata": entry.metadata, "source": source} | placed


def _sample(key: str, description: Mapping[str, Any], packed: Packed) -> dict[str, Any]:
    tensors = {name + _TENSORS: data for name, data in packed.items()}
    return {"__key__": key, _DESCRIPTION: json.dumps(description, default=str).encode(), **tensors}


def _packed(record: TarSample) -> dict[str, bytes]:
    return {name.removesuffix(_TENSORS): data for name, data in record.fields.items() if name.endswith(_TENSORS)}
