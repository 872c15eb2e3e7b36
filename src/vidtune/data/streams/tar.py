"""Reads one tar shard, from disk or over HTTP, and groups its members into samples by WebDataset's rules.

Members stay bytes. WebDataset's decoders are not used, so nothing in a tar shard is ever unpickled.
"""

import dataclasses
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
from vidtune.data.sources.tar_shards import redact_url
from vidtune.data.streams.members import Members
from vidtune.data.video import Blob
from vidtune.errors import UserError

MAX_SAMPLE_BYTES = 2 * 2**30

_TIMEOUT_SECONDS = 60
_FIRST_WAIT_SECONDS = 0.25
_LONGEST_WAIT_SECONDS = 30
_RETRIED_STATUSES = (408, 429, 500, 502, 503, 504)
_BUFFER_BYTES = 2**18


@dataclass(frozen=True)
class TarSample:
    """The neighbouring members of a tar shard that share a key, such as `0001.mp4` and `0001.txt`.

    Attributes:
        name: The tar shard's address and the key, for messages.
        fields: The content of each member, by the part of its name after the first dot, such as "mp4".
        problem: Why the sample cannot be used, if the tar shard is damaged there.
    """

    name: str
    fields: dict[str, bytes]
    problem: str | None = None

    @property
    def size(self) -> int:
        """The total size of the members in bytes."""
        return sum(map(len, self.fields.values()))


def read_samples(address: str, retries: int) -> Generator[TarSample, None, None]:
    """Yield the samples of the tar shard at a path or URL. A download survives `retries` failures in a row.

    A damaged tar shard does not raise. It is read up to the damage, and ends with an empty sample that has a `problem`.
    """
    shard = redact_url(address)
    problems: list[str] = []
    with _open_shard(address, retries) as file:
        try:
            for sample in group_by_keys(_members(file, problems)):
                fields = {name: data for name, data in sample.items() if name not in ("__key__", "__url__")}
                # The last sample before the damage may have lost its caption to it.
                problem = "its tar shard is damaged there" if problems else None
                yield TarSample(f"{shard}/{sample['__key__'].removeprefix('./')}", fields, problem)
        except ValueError:
            problems.append("it has two members of one name")
    for problem in problems:
        yield TarSample(shard, {}, f"{problem}, so the rest of the tar shard is lost")


def entries_of(sample: TarSample, members: Members, config: DataConfig, decoder: Decoder) -> list[DatasetEntry]:
    """Return the clips in a sample, with their captions, metadata and inputs, or one entry that says why it has none.

    There is usually one clip. But `c.v1.mp4` and `c.v2.mp4` share the key `c`, and so are two clips of one sample.
    """
    if sample.problem:
        return [DatasetEntry(Blob(sample.name), problem=sample.problem)]
    by_suffix = {f".{name}": data for name, data in sample.fields.items()}

    def make_entry(media_suffix: str) -> DatasetEntry:
        def read_sidecar(suffix: str) -> bytes | None:
            # The caption of c.v1.mp4 may be c.v1.txt, c.v1.mp4.txt, c.txt or c.caption.txt.
            stem = media_suffix.rpartition(".")[0]
            for name in (stem + suffix, media_suffix + suffix, suffix, f".caption{suffix}"):
                if name in by_suffix:
                    return by_suffix[name]
            return None

        media = Blob(sample.name + media_suffix, by_suffix.get(media_suffix, b""))
        return with_sidecars(media, read_sidecar, config, decoder)

    def blobs(suffixes: list[str]) -> tuple[Blob, ...]:
        return tuple(Blob(sample.name + suffix, by_suffix[suffix]) for suffix in suffixes)

    if members.clips:
        return [
            dataclasses.replace(make_entry(clip), inputs={name: blobs(files) for name, files in inputs.items()})
            for clip, inputs in members.clips.items()
        ]

    no_media = make_entry("")
    status = str(no_media.metadata.get("status"))
    if status.startswith("failed"):  # This is how video2dataset records a failed download.
        return [
            DatasetEntry(no_media.path, no_media.captions, problem=f"it was not downloaded ({status})", absent=True)
        ]
    found = ", ".join(by_suffix)[:100]
    problem = f"it has no video or image, only {found}. A sample's files must be neighbours in the tar"
    return [DatasetEntry(no_media.path, no_media.captions, problem=problem)]


def _members(file: BinaryIO, problems: list[str]) -> Iterator[dict[str, Any]]:
    """Yield a tar shard's files in the form that `group_by_keys` takes. At damage, append to `problems` and stop.

    This replaces WebDataset's `tar_file_iterator`, which reads a member of any size and does not notice truncation.
    """
    key = None
    sample_bytes = 0
    try:
        with tarfile.open(fileobj=file, mode="r|*", tarinfo=_StrictTarInfo) as archive:
            while member := archive.next():
                # tarfile would otherwise keep the header of every member that it has passed.
                archive.members.clear()  # type: ignore[attr-defined]
                path = PurePosixPath(member.name)
                if not member.isreg() or path.name.startswith(".") or "__MACOSX" in path.parts:
                    continue
                member_key, _ = base_plus_ext(member.name)
                if member_key != key:
                    key = member_key
                    sample_bytes = 0
                sample_bytes += member.size
                if sample_bytes > MAX_SAMPLE_BYTES:
                    limit = f"{MAX_SAMPLE_BYTES >> 30} GiB"
                    problems.append(f"its member {member.name} is over the limit of {limit} a sample")
                    return
                content = archive.extractfile(member)
                assert content
                yield {"fname": member.name, "data": content.read(), "__url__": ""}
    except (tarfile.TarError, zlib.error, EOFError):
        problems.append("it is cut off or damaged" if key else "it is not a tar file")


class _StrictTarInfo(tarfile.TarInfo):
    """Raises for a missing or garbled header, which tarfile would take for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":  # The real end. tarfile does not export this class.
                raise
            raise tarfile.ReadError(str(error)) from error


def _open_shard(address: str, retries: int) -> BinaryIO:
    if is_url(address):
        return io.BufferedReader(_ResumingDownload(address, retries), _BUFFER_BYTES)
    try:
        return Path(address).open("rb")
    except OSError as error:
        raise UserError(f"{address} cannot be read: {error.strerror}. Restore it, or change data.path.") from error


class _ResumingDownload(io.RawIOBase):
    """A download that resumes at the byte where its connection broke, so a bad network never changes what is read."""

    def __init__(self, url: str, retries: int) -> None:
        self._url = url
        self._retries = retries
        self._response: requests.Response | None = None
        self._position = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        for attempt in range(self._retries + 1):
            if attempt:
                time.sleep(min(_FIRST_WAIT_SECONDS * 2 ** (attempt - 1), _LONGEST_WAIT_SECONDS))
            try:
                data = self._connect().raw.read1(len(buffer))
            except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
                # The other errors' messages may hold the whole URL, with its signature.
                cause = str(error) if isinstance(error, requests.HTTPError) else type(error).__name__
                self._disconnect()
                continue
            buffer[: len(data)] = data
            self._position += len(data)
            return len(data)
        raise UserError(
            f"{redact_url(self._url)} failed {self._retries + 1} times in a row ({cause}).\n"
            "Check the server, or raise data.retries."
        )

    def close(self) -> None:
        self._disconnect()
        super().close()

    def _connect(self) -> requests.Response:
        """Return the open response, or else request the rest of the file. Its next byte is the one at `_position`."""
        if self._response is not None:
            return self._response
        headers = {"Accept-Encoding": "identity"}
        if self._position:
            headers["Range"] = f"bytes={self._position}-"
        self._response = response = requests.get(self._url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS)
        if response.status_code in _RETRIED_STATUSES:
            raise requests.HTTPError(f"HTTP {response.status_code}")
        if response.status_code == 416 and self._position:  # The break came just after the last byte.
            response.raw = io.BytesIO()
        elif not response.ok:
            raise UserError(f"{redact_url(self._url)} answered HTTP {response.status_code}. Check data.path.")
        # A server that does not take ranges sends the whole file, so what has already been read is discarded.
        to_discard = self._position if response.status_code == 200 else 0
        while to_discard:
            discarded = response.raw.read(min(to_discard, _BUFFER_BYTES))
            if not discarded:
                break
            to_discard -= len(discarded)
        return response

    def _disconnect(self) -> None:
        if self._response is not None:
            self._response.close()
        self._response = None
