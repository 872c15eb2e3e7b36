"""Learns what must be known about a file before frames can be picked from it."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import av

from vidtune.data.video.decoding import decode_from_start
from vidtune.data.video.errors import UnusableVideo
from vidtune.data.video.geometry import SIZE_LIMIT, Geometry
from vidtune.data.video.media import Blob, Media
from vidtune.data.video.scan import scan
from vidtune.data.video.source import Source, open_video
from vidtune.data.video.timeline import Timeline


@dataclass(frozen=True)
class Survey:
    geometry: Geometry
    timeline: Timeline


def survey(path: Media) -> Survey:
    """Surveys `path`. Recent results are kept, so that a long video is not scanned again for each of its clips."""
    if isinstance(path, Blob):
        return _survey(path)
    try:
        status = path.stat()
    except OSError:
        return _survey(path)  # Opening it gives the reason.
    return _survey_version(path, (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns))


@lru_cache(maxsize=64)
def _survey_version(path: Path, version: tuple[int, ...]) -> Survey:
    return _survey(path)


def _survey(path: Media) -> Survey:
    # Opened twice, because not every format can seek back to its start.
    with open_video(path) as source:
        entries = scan(source)
    with open_video(path) as source:
        first = _first_frame(source)
        if first is None or not any(entry.is_shown for entry in entries):
            raise UnusableVideo("it has no frames that can be decoded")
        return Survey(Geometry.of(first, source.stream.sample_aspect_ratio), Timeline.of(source, entries, first.pts))


def _first_frame(source: Source) -> av.VideoFrame | None:
    try:
        return next(decode_from_start(source), None)
    except av.FFmpegError as error:
        if source.decoder.width:
            raise
        # FFmpeg forgets a size that it has refused.
        raise UnusableVideo(f"its frame size is missing or over {SIZE_LIMIT}") from error
