"""A shard's members, grouped into samples by webdataset's rules. No member is decoded here, so none is unpickled."""

import io
import tarfile
import time
import zlib
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import requests
import urllib3
from webdataset.tariterators import base_plus_ext, group_by_keys

from vidtune.config.schema import DataConfig
from vidtune.config.validate_data import is_url
from vidtune.data.sources import DatasetEntry, Decoder
from vidtune.data.sources.folder import with_sidecars
from vidtune.data.sources.tar_shards import shown
from vidtune.data.video import IMAGE_SUFFIXES, VIDEO_SUFFIXES, Blob
from vidtune.errors import UserError

_TIMEOUT_SECONDS = 60
_FIRST_WAIT_SECONDS = 0.25
_LONGEST_WAIT_SECONDS = 30
_PASSING = (408, 429, 500, 502, 503, 504)
_BLOCK = 2**18


def open_shard(address: str, retries: int) -> BinaryIO:
    if is_url(address):
        return io.BufferedReader(_Download(address, retries), _BLOCK)
    try:
        return Path(address).open("rb")
    except OSError as error:
        raise UserError(f"{address} cannot be read: {error.strerror}. Restore it, or change data.path.") from error


class _Download(io.RawIOBase):
    """Goes on from the byte at which a connection broke, so a failing network never changes what is read."""

    def __init__(self, url: str, retries: int) -> None:
        self._url, self._retries = url, retries
        self._response: requests.Response | None = None
        self._position = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        for attempt in range(self._retries + 1):
            if attempt:
                time.sleep(min(_FIRST_WAIT_SECONDS * 2 ** (attempt - 1), _LONGEST_WAIT_SECONDS))
            try:
                data = self._connected().raw.read1(len(buffer))
            except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
                cause = str(error) if isinstance(error, requests.HTTPError) else type(error).__name__
                self._disconnect()
                continue
            buffer[: len(data)] = data
            self._position += len(data)
            return len(data)
        raise UserError(
            f"{shown(self._url)} failed {self._retries + 1} times in a row ({cause}).\n"
            "Check the server, or raise data.retries."
        )

    def close(self) -> None:
        self._disconnect()
        super().close()

    def _disconnect(self) -> None:
        if self._response is not None:
            self._response.close()
        self._response = None

    def _connected(self) -> requests.Response:
        if self._response is not None:
            return self._response
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={self._position}-"} if self._position else {})
        self._response = response = requests.get(self._url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS)
        if response.status_code in _PASSING:
            raise requests.HTTPError(f"HTTP {response.status_code}")
        if response.status_code == 416 and self._position:  # The break came just after the last byte.
            response.raw = io.BytesIO()
        elif not response.ok:
            raise UserError(f"{shown(self._url)} answered HTTP {response.status_code}. Check data.path.")
        # Not every server takes ranges.
        ahead = self._position if response.status_code == 200 else 0
        while ahead and (passed := len(response.raw.read(min(ahead, _BLOCK)))):
            ahead -= passed
        return response


MAX_SAMPLE_BYTES = 2 * 2**30


@dataclass(frozen=True)
class TarSample:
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


def records(address: str, retries: int) -> Generator[TarSample, None, None]:
    """Ends with a record of the problem if the shard is damaged."""
    shard, problems = shown(address), list[str]()
    with open_shard(address, retries) as file:
        try:
            for sample in group_by_keys(_members(file, problems)):
                fields = {name: data for name, data in sample.items() if name not in ("__key__", "__url__")}
                # The last sample before the damage may have lost its caption to it.
                problem = "its shard is damaged there" if problems else None
                yield TarSample(f"{shard}/{sample['__key__'].removeprefix('./')}", fields, problem)
        except ValueError:
            problems.append("it has two members of one name")
    for problem in problems:
        yield TarSample(shard, {}, f"{problem}, so the rest of the shard is lost")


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


def entries(record: TarSample, config: DataConfig, decoder: Decoder) -> list[DatasetEntry]:
    """Usually one. `c.v1.mp4` and `c.v2.mp4` share the key `c`, and are two."""
    if record.problem:
        return [DatasetEntry(Blob(record.name), problem=record.problem)]
    fields = {f".{name}": data for name, data in record.fields.items()}

    def entry(field: str) -> DatasetEntry:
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
        return [DatasetEntry(bare.path, bare.captions, problem=f"it was not downloaded ({status})", absent=True)]
    problem = (
        f"it has no video or image, only {', '.join(fields)[:100]}. A sample's files must be neighbours in the tar"
    )
    return [DatasetEntry(bare.path, bare.captions, problem=problem)]
