"""Learns what must be known about a file before frames can be picked from it."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, dropwhile
from pathlib import Path

import av
import numpy as np

from vidtune.data.video.container import OpenVideo, PacketInfo, Timeline, open_video, scan
from vidtune.data.video.media import Blob, Media, UnusableVideo
from vidtune.data.video.picture import SIZE_LIMIT, DisplayGeometry

Numbered = Iterator[tuple[int, av.VideoFrame]]

# These heed `skip_frame` packet by packet. The AV1 decoder reads it once, and would go on to drop wanted frames.
_CAN_SKIP = ("h264", "hevc")


def decode_frames(path: Media, timeline: Timeline, numbers: Sequence[int]) -> Numbered:
    """Yields every frame of the strictly ascending `numbers`, or raises."""
    missing = deque(numbers)
    # Some files flag keyframes at which decoding cannot really start; the slow route does not depend on them.
    for route in (_by_seeking, _from_start):
        if missing:
            with open_video(path) as source:
                yield from _take(route(source, timeline, list(missing)), missing)
    if missing:
        raise UnusableVideo(f"frame {missing[0] + 1} of its {len(timeline.starts)} cannot be decoded")


def decode_from_start(source: OpenVideo) -> Iterator[av.VideoFrame]:
    return _decode(source, _from_keyframe(source))


def _take(frames: Numbered, missing: deque[int]) -> Numbered:
    """Yields frames as they are crossed off `missing`, and stops at the first that is absent or damaged."""
    for number, frame in frames:
        if number < missing[0]:
            continue
        if number > missing[0] or frame.is_corrupt:
            return
        yield missing.popleft(), frame
        if not missing:
            return


def _by_seeking(source: OpenVideo, timeline: Timeline, numbers: list[int]) -> Numbered:
    if timeline.stamps is None:
        return
    wanted = _by_stamp(timeline.stamps, numbers)
    first = min(wanted)
    keyframes = [entry for entry in timeline.keyframes if entry.pts is not None and entry.pts <= first]
    with suppress(av.FFmpegError):  # The slow route meets the error again if it is the file's fault.
        packets = _seek(source, keyframes)
        if source.decoder.name in _CAN_SKIP:
            packets = _skipping(source, packets, wanted)
        yield from _identify(_decode(source, packets), wanted)


def _from_start(source: OpenVideo, timeline: Timeline, numbers: list[int]) -> Numbered:
    frames = decode_from_start(source)
    if timeline.stamps is None:
        return enumerate(frames)
    return _identify(frames, _by_stamp(timeline.stamps, numbers))


def _by_stamp(stamps: np.ndarray, numbers: list[int]) -> dict[int, int]:
    return {int(stamps[number]): number for number in numbers}


def _identify(frames: Iterator[av.VideoFrame], wanted: dict[int, int]) -> Numbered:
    return ((wanted[frame.pts], frame) for frame in frames if frame.pts in wanted)


def _from_keyframe(source: OpenVideo) -> Iterator[av.Packet]:
    return dropwhile(lambda packet: not packet.is_keyframe, source.packets())


def _seek(source: OpenVideo, keyframes: list[PacketInfo]) -> Iterator[av.Packet]:
    """The packets from the last of `keyframes` on, or none if it cannot be reached."""
    if len(keyframes) <= 1:
        return _from_keyframe(source)
    goal = keyframes[-1].pts or 0
    # A seek can land late, so aim further back until one does not. Passing over packets costs little.
    for aim in (keyframes[-1], keyframes[-2], keyframes[0]):
        source.container.seek((aim.pts or 0) if aim.dts is None else aim.dts, stream=source.stream)
        packets = source.packets()
        found = next((packet for packet in packets if packet.is_keyframe and (packet.pts or 0) >= goal), None)
        if found is not None and found.pts == goal:
            return chain([found], packets)
    return iter(())


def _skipping(source: OpenVideo, packets: Iterable[av.Packet], wanted: dict[int, int]) -> Iterator[av.Packet]:
    """Lets the decoder drop each unwanted frame that no other frame refers to."""
    for packet in packets:
        source.decoder.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
        yield packet


def _decode(source: OpenVideo, packets: Iterable[av.Packet]) -> Iterator[av.VideoFrame]:
    for packet in packets:
        yield from source.decoder.decode(packet)
    yield from source.decoder.decode(None)


@dataclass(frozen=True)
class Survey:
    geometry: DisplayGeometry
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
        return Survey(
            DisplayGeometry.of(first, source.stream.sample_aspect_ratio), Timeline.of(source, entries, first.pts)
        )


def _first_frame(source: OpenVideo) -> av.VideoFrame | None:
    try:
        return next(decode_from_start(source), None)
    except av.FFmpegError as error:
        if source.decoder.width:
            raise
        # FFmpeg forgets a size that it has refused.
        raise UnusableVideo(f"its frame size is missing or over {SIZE_LIMIT}") from error
