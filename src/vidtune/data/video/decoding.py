"""Indexes a video, and then decodes the wanted frames of it and as few others as it can."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, dropwhile
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

from vidtune.data.video.container import OpenVideo, PacketInfo, Timeline, open_video, scan_packets
from vidtune.data.video.media import Blob, Media, UnusableVideo
from vidtune.data.video.picture import SIZE_LIMIT, DisplayGeometry

# Frames, each with its number in the timeline.
NumberedFrames = Iterator[tuple[int, av.VideoFrame]]

# These heed `skip_frame` packet by packet. The AV1 decoder reads it once, and would go on to drop wanted frames.
_CODECS_THAT_SKIP = ("h264", "hevc")


class VideoIndex(NamedTuple):
    """What must be known about a video before frames can be picked from it."""

    geometry: DisplayGeometry
    timeline: Timeline


def index_video(path: Media) -> VideoIndex:
    """Index a video from its packets and its first frame. Raises `UnusableVideo` if that fails.

    Recent results for files are cached, so that a long video is not scanned again for each of its windows.
    """
    if isinstance(path, Blob):
        return _build_index(path)
    try:
        status = path.stat()
    except OSError:
        return _build_index(path)  # Opening it gives the reason.
    return _cached_index(path, (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns))


@lru_cache(maxsize=64)
def _cached_index(path: Path, version: tuple[int, ...]) -> VideoIndex:
    """`version` is only part of the cache key, so that a file that has changed is indexed again."""
    return _build_index(path)


def _build_index(path: Media) -> VideoIndex:
    # The file is opened twice, because not every format can seek back to its start.
    with open_video(path) as source:
        packets = scan_packets(source)
    with open_video(path) as source:
        first = _first_frame(source)
        if first is None or not any(packet.is_shown for packet in packets):
            raise UnusableVideo("it has no frames that can be decoded")
        geometry = DisplayGeometry.from_frame(first, source.stream.sample_aspect_ratio)
        return VideoIndex(geometry, Timeline.from_packets(source, packets, first.pts))


def _first_frame(source: OpenVideo) -> av.VideoFrame | None:
    try:
        return next(_decode(source, _from_first_keyframe(source)), None)
    except av.FFmpegError as error:
        if source.decoder.width:
            raise
        # FFmpeg forgets a size that it has refused.
        raise UnusableVideo(f"its frame size is missing or over {SIZE_LIMIT}") from error


def decode_frames(path: Media, timeline: Timeline, numbers: Sequence[int]) -> NumberedFrames:
    """Yield `(number, frame)` for each of the strictly ascending `numbers`, or raise `UnusableVideo`."""
    missing = deque(numbers)
    # Some files flag keyframes at which decoding cannot really start. Decoding from the start does not depend on them.
    for decode in (_decode_by_seeking, _decode_from_start):
        if missing:
            with open_video(path) as source:
                yield from _take_missing(decode(source, timeline, list(missing)), missing)
    if missing:
        raise UnusableVideo(f"frame {missing[0] + 1} of its {len(timeline.starts)} cannot be decoded")


def _take_missing(frames: NumberedFrames, missing: deque[int]) -> NumberedFrames:
    """Yield the `missing` frames and remove each from it. Stop at the first that is absent or damaged."""
    for number, frame in frames:
        if number < missing[0]:
            continue
        if number > missing[0] or frame.is_corrupt:
            return
        yield missing.popleft(), frame
        if not missing:
            return


def _decode_by_seeking(source: OpenVideo, timeline: Timeline, numbers: list[int]) -> NumberedFrames:
    """Decode from the last keyframe before the first wanted frame. If that fails, yield fewer frames or none."""
    if timeline.stamps is None:
        return
    wanted = _numbers_by_pts(timeline.stamps, numbers)
    first = min(wanted)
    keyframes = [packet for packet in timeline.keyframes if packet.pts is not None and packet.pts <= first]
    with suppress(av.FFmpegError):  # Decoding from the start meets the error again if it is the file's fault.
        packets = _seek(source, keyframes)
        if source.decoder.name in _CODECS_THAT_SKIP:
            packets = _skip_unwanted(source, packets, wanted)
        yield from _number_wanted(_decode(source, packets), wanted)


def _decode_from_start(source: OpenVideo, timeline: Timeline, numbers: list[int]) -> NumberedFrames:
    frames = _decode(source, _from_first_keyframe(source))
    if timeline.stamps is None:
        return enumerate(frames)
    return _number_wanted(frames, _numbers_by_pts(timeline.stamps, numbers))


def _numbers_by_pts(stamps: np.ndarray, numbers: list[int]) -> dict[int, int]:
    return {int(stamps[number]): number for number in numbers}


def _number_wanted(frames: Iterator[av.VideoFrame], wanted: dict[int, int]) -> NumberedFrames:
    return ((wanted[frame.pts], frame) for frame in frames if frame.pts in wanted)


def _from_first_keyframe(source: OpenVideo) -> Iterator[av.Packet]:
    return dropwhile(lambda packet: not packet.is_keyframe, source.packets())


def _seek(source: OpenVideo, keyframes: list[PacketInfo]) -> Iterator[av.Packet]:
    """Return the packets from the last of `keyframes` on, or none if it cannot be reached."""
    if len(keyframes) <= 1:
        return _from_first_keyframe(source)
    goal = keyframes[-1].pts or 0
    # A seek can land late, so aim further back until one does not. Passing over packets costs little.
    for aim in (keyframes[-1], keyframes[-2], keyframes[0]):
        source.container.seek((aim.pts or 0) if aim.dts is None else aim.dts, stream=source.stream)
        packets = source.packets()
        found = next((packet for packet in packets if packet.is_keyframe and (packet.pts or 0) >= goal), None)
        if found is not None and found.pts == goal:
            return chain([found], packets)
    return iter(())


def _skip_unwanted(source: OpenVideo, packets: Iterable[av.Packet], wanted: dict[int, int]) -> Iterator[av.Packet]:
    """Yield every packet, but let the decoder drop each unwanted frame that no other frame refers to."""
    for packet in packets:
        source.decoder.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
        yield packet


def _decode(source: OpenVideo, packets: Iterable[av.Packet]) -> Iterator[av.VideoFrame]:
    for packet in packets:
        yield from source.decoder.decode(packet)
    yield from source.decoder.decode(None)  # Flushes the frames that the decoder still holds.
