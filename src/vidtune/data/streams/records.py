"""A shard's members, grouped into samples by webdataset's rules. No member is decoded here, so none is unpickled."""

import tarfile
import zlib
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, BinaryIO

from webdataset.tariterators import base_plus_ext, group_by_keys

from vidtune.config.data import DataConfig
from vidtune.data.sources import Decoder, Entry
from vidtune.data.sources.folder import with_sidecars
from vidtune.data.sources.shards import shown
from vidtune.data.streams.transport import open_shard
from vidtune.data.video import IMAGE_SUFFIXES, VIDEO_SUFFIXES, Blob

MAX_SAMPLE_BYTES = 2 * 2**30


@dataclass(frozen=True)
class Record:
    """The members that share a key, by the rest of their names."""

    name: str
    fields: dict[str, bytes]
    problem: str | None = None

    @property
    def size(self) -> int:
        return sum(map(len, self.fields.values()))


class _Damage(Exception):
    """Nothing further can be read from a shard."""


class _Header(tarfile.TarInfo):
    """tarfile takes a header that is missing or garbled for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(str(error)) from error


def records(address: str, retries: int) -> Generator[Record, None, None]:
    """Ends with a record of the problem if the shard is damaged."""
    shard, problems = shown(address), list[str]()
    with open_shard(address, retries) as file:
        try:
            for sample in group_by_keys(_members(file, problems)):
                fields = {name: data for name, data in sample.items() if name not in ("__key__", "__url__")}
                # The last sample before the damage may have lost its caption to it.
                problem = "its shard is damaged there" if problems else None
                yield Record(f"{shard}/{sample['__key__'].removeprefix('./')}", fields, problem)
        except ValueError:
            problems.append("it has two members of one name")
    for problem in problems:
        yield Record(shard, {}, f"{problem}, so the rest of the shard is lost")


def _members(file: BinaryIO, problems: list[str]) -> Iterator[dict[str, Any]]:
    """As webdataset's tar_file_iterator, which would read a member of any size and not notice a shard that is cut."""
    key, size = None, 0
    try:
        with tarfile.open(fileobj=file, mode="r|*", tarinfo=_Header) as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]
                path = PurePosixPath(member.name)
                if not member.isreg() or path.name.startswith(".") or "__MACOSX" in path.parts:
                    continue
                previous, key = key, base_plus_ext(member.name)[0]
                size = member.size + (size if key == previous else 0)
                if size > MAX_SAMPLE_BYTES:
                    raise _Damage(
                        f"its member {member.name} is over the limit of {MAX_SAMPLE_BYTES >> 30} GiB a sample"
                    )
                content = archive.extractfile(member)
                assert content
                yield {"fname": member.name, "data": content.read(), "__url__": ""}
    except _Damage as error:
        problems.append(str(error))
    except (tarfile.TarError, zlib.error, EOFError):
        problems.append("it is cut off or damaged" if key else "it is not a tar file")


def entries(record: Record, config: DataConfig, decoder: Decoder) -> list[Entry]:
    """Usually one. `c.v1.mp4` and `c.v2.mp4` share the key `c`, and are two."""
    if record.problem:
        return [Entry(Blob(record.name), problem=record.problem)]
    fields = {f".{name}": data for name, data in record.fields.items()}

    def entry(field: str) -> Entry:
        stem = field.rpartition(".")[0]

        def read(suffix: str) -> bytes | None:
            names = (stem + suffix, field + suffix, suffix, f".caption{suffix}")
            return next((fields[name] for name in names if name in fields), None)

        return with_sidecars(Blob(record.name + field, fields.get(field, b"")), read, config, decoder)

    # An image beside a video is its thumbnail.
    for suffixes in (VIDEO_SUFFIXES, IMAGE_SUFFIXES):
        if media := [field for field in fields if field.endswith(tuple(suffixes))]:
            return list(map(entry, media))
    bare = entry("")
    if str(status := bare.metadata.get("status")).startswith("failed"):
        return [Entry(bare.path, bare.captions, problem=f"it was not downloaded ({status})", absent=True)]
    problem = (
        f"it has no video or image, only {', '.join(fields)[:100]}. A sample's files must be neighbours in the tar"
    )
    return [Entry(bare.path, bare.captions, problem=problem)]
