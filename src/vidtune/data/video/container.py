"""Opens a video with FFmpeg, checks that it is whole, and works out from its packets when each frame is shown.

A packet is one compressed frame. Its `pts` says when it is shown and its `dts` when it is decoded, both in *ticks* of
the stream's time base.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from typing import BinaryIO, NamedTuple, Self, cast

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

from vidtune.data.video.media import Media, UnusableVideo, open_media
from vidtune.data.video.picture import MAX_PIXELS, check_size

# Only self-contained formats are read, because playlists and concat lists name other files.
_DEMUXERS = {
    "asf": (".wmv",),
    "avi": (".avi",),
    "flv": (".flv",),
    "gif": (".gif",),
    "h264": (".h264",),
    "hevc": (".h265", ".hevc"),
    "matroska": (".mkv", ".webm"),
    "mov": (".mp4", ".m4v", ".mov", ".3gp"),
    "mpeg": (".mpg", ".mpeg"),
    "mpegts": (".ts", ".mts", ".m2ts"),
    "mpegvideo": (".m2v",),
    "ogg": (".ogv",),
}
VIDEO_SUFFIXES = frozenset(suffix for suffixes in _DEMUXERS.values() for suffix in suffixes)

_LOSSLESS_CODECS = ("ffv1", "ffvhuff", "gif", "huffyuv", "png", "qtrle", "rawvideo", "utvideo")

# FFmpeg is handed an open file, so it needs no protocol at all.
_CONTAINER_OPTIONS = {"format_whitelist": ",".join(_DEMUXERS), "protocol_whitelist": "none"}
# This stops the allocation itself, even for a frame that is larger than the header promised.
_DECODER_OPTIONS = {"max_pixels": str(MAX_PIXELS)}

# Headers of whole files overstate their length a little, for instance by an audio encoder's delay.
_LENGTH_SLACK_SECONDS = 0.5
_MILLISECOND = 0.001
# GIF rounds its timestamps to this many seconds. A longer tick is a frame period, which is exact.
_COARSEST_ROUNDING = 0.01


@dataclass(frozen=True)
class OpenVideo:
    """An open file, the stream to show, and a decoder for it."""

    container: InputContainer
    stream: av.VideoStream
    decoder: av.VideoCodecContext

    def packets(self) -> Iterator[av.Packet]:
        """Yield the stream's packets from the current position, without the empty ones that would end decoding."""
        return (packet for packet in self.container.demux(self.stream) if packet.size)


@contextmanager
def open_video(path: Media) -> Iterator[OpenVideo]:
    """Open a video. Whatever FFmpeg or the file system raises inside the block becomes `UnusableVideo`."""
    try:
        with open_media(path) as file, _open_container(file) as container:
            stream = _main_stream(container)
            yield OpenVideo(container, stream, _configure_decoder(stream))
    except av.FFmpegError as error:
        raise UnusableVideo(f"it is damaged ({error.strerror})") from error
    except OSError as error:
        raise UnusableVideo(f"it cannot be read ({error.strerror})") from error


def is_lossy(path: Media) -> bool:
    """Return whether a video's codec may have changed the values of its pixels."""
    with open_video(path) as source:
        return source.decoder.name not in _LOSSLESS_CODECS


def _open_container(file: BinaryIO) -> InputContainer:
    try:
        return av.open(
            file,
            "r",
            options=_DECODER_OPTIONS,  # Opening decodes a little to learn about the streams.
            container_options=_CONTAINER_OPTIONS,
            metadata_errors="replace",
        )
    except av.FFmpegError as error:
        raise UnusableVideo("it is not a video in a supported format, or it is incomplete") from error


def _main_stream(container: InputContainer) -> av.VideoStream:
    """Return the video stream that a player would choose. Cover art does not count."""
    videos = [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]
    if not videos:
        raise UnusableVideo("it has no video stream")
    best = container.streams.best("video")
    return next((stream for stream in videos if stream is best), videos[0])


def _configure_decoder(stream: av.VideoStream) -> av.VideoCodecContext:
    decoder = stream.codec_context
    if decoder is None:
        raise UnusableVideo("its video codec is not supported")
    check_size(decoder.width, decoder.height)
    tags = {key.lower(): value for key, value in stream.metadata.items()}
    if decoder.name in ("vp8", "vp9") and tags.get("alpha_mode") == "1":
        # FFmpeg's own decoders ignore the alpha plane.
        library = "libvpx" if decoder.name == "vp8" else "libvpx-vp9"
        decoder = cast(av.VideoCodecContext, av.CodecContext.create(library, "r"))
    decoder.options = dict(_DECODER_OPTIONS)
    # Callers read several files at once, and threaded decoding swallows errors.
    decoder.thread_count = 1
    return decoder


class PacketInfo(NamedTuple):
    """What the container says about one packet, in ticks of the stream's time base."""

    pts: int | None
    dts: int | None
    duration: int
    is_keyframe: bool
    is_shown: bool


def scan_packets(source: OpenVideo) -> list[PacketInfo]:
    """Return every packet of the video stream from the first keyframe on, in decoding order. None is decoded.

    Raises `UnusableVideo` if the file is cut off.
    """
    packets: list[PacketInfo] = []
    end = 0.0
    ends_mid_packet = False
    for packet in source.container.demux():
        end = max(end, _end_time(packet))
        if packet.size and packet.stream is source.stream and (packets or packet.is_keyframe):
            packets.append(
                PacketInfo(packet.pts, packet.dts, packet.duration or 0, packet.is_keyframe, _is_shown(packet))
            )
            ends_mid_packet = packet.is_corrupt
    _check_index(source)
    _check_length(source, end)
    if ends_mid_packet:
        raise UnusableVideo(f"it is cut off after {len(packets) - 1} frames")
    return packets


def _end_time(packet: av.Packet) -> float:
    stamp = packet.dts if packet.pts is None else packet.pts
    return 0.0 if stamp is None else (stamp + (packet.duration or 0)) * float(packet.time_base)


def _is_shown(packet: av.Packet) -> bool:
    # VP8 stores reference-only frames as packets of their own, marked by a bit in the first byte.
    hidden = packet.stream.codec_context.name == "vp8" and not memoryview(packet)[0] & 0x10
    return not (hidden or packet.is_discard)


def _check_index(source: OpenVideo) -> None:
    """Refuse an MP4 whose index, which lists every frame, has frames that lie beyond the end of the file."""
    if "mp4" not in source.container.format.name:
        return
    index = source.stream.index_entries
    size = source.container.size or 0
    present = sum(entry.pos + entry.size <= size for entry in index)
    if present < len(index):
        raise UnusableVideo(f"it is cut off after {present} of {len(index)} frames")


def _check_length(source: OpenVideo, end: float) -> None:
    """Refuse a file whose header states a length well beyond `end`, the second at which its last packet ends."""
    container, stream = source.container, source.stream
    if container.format.name in ("matroska,webm", "flv"):
        promised = (container.duration or 0) / av.time_base
    elif container.format.name == "avi":  # FFmpeg shortens the duration to fit the file, but not the count.
        promised = float(stream.frames * (stream.time_base or 0))
    else:
        return
    if end < promised - _LENGTH_SLACK_SECONDS:
        raise UnusableVideo(f"it is cut off after {end:.1f} of {promised:.1f} seconds")


@dataclass(frozen=True)
class Timeline:
    """When each frame of a video is shown. Frames are numbered from 0 in display order.

    Attributes:
        starts: The seconds from the start of the first frame to the start of each frame, as [frames].
        duration: The seconds from the start of the first frame to the end of the last.
        rounding: The seconds by which rounding may have made a start later than was intended.
        stamps: The `pts` that identifies each frame, as [frames]. It is None if the timestamps cannot be trusted, in
            which case a frame can be found only by decoding from the start and counting.
        keyframes: The packets to which a seek can go. It is empty if `stamps` is None.
    """

    starts: np.ndarray
    duration: float
    rounding: float
    stamps: np.ndarray | None
    keyframes: tuple[PacketInfo, ...]

    @classmethod
    def from_packets(cls, source: OpenVideo, packets: list[PacketInfo], first_pts: int | None) -> Self:
        """Build the timeline from the result of `scan_packets`, and the `pts` of the first frame that decodes."""
        shown = [packet for packet in packets if packet.is_shown]
        rate = source.stream.guessed_rate or Fraction(25)
        stamps = _sorted_stamps(shown)
        if stamps is None:
            return cls(*_constant_rate_timing(len(shown), rate), stamps=None, keyframes=())
        tick = float(source.stream.time_base or 0)
        if first_pts is None or _stamps_follow_decoding_order(source, shown):
            return cls(*_stamped_timing(stamps, shown, tick, rate), stamps=None, keyframes=())
        # A stream cut at an open GOP starts with frames whose references are gone.
        stamps = stamps[stamps >= min(first_pts, stamps[-1])]
        keyframes = tuple(packet for packet in packets if packet.is_keyframe)
        return cls(*_stamped_timing(stamps, shown, tick, rate), stamps=stamps, keyframes=keyframes)

    def frames_at(self, times: np.ndarray) -> np.ndarray:
        """Return the number of the frame on display at each of the ascending `times`, which are in seconds."""
        if times.size and times[-1] > self.duration + self.rounding:
            raise UnusableVideo(f"it lasts {self.duration:.3f} seconds, so it has no frame at {times[-1]:.3f}")
        return np.searchsorted(self.starts, times + self.rounding, side="right") - 1


def _sorted_stamps(shown: list[PacketInfo]) -> np.ndarray | None:
    """Return the distinct `pts` values, or None if some are missing, many repeat, or the clock jumps back."""
    stamps = [packet.pts for packet in shown if packet.pts is not None]
    clock = [packet.dts for packet in shown if packet.dts is not None]
    distinct = np.unique(stamps)
    if len(stamps) < len(shown) or len(distinct) < 0.9 * len(shown) or any(b < a for a, b in pairwise(clock)):
        return None
    return distinct


def _stamps_follow_decoding_order(source: OpenVideo, shown: list[PacketInfo]) -> bool:
    """Return whether the codec reorders frames while `pts` only numbers the packets, as in AVI and its remuxes."""
    if not source.stream.codec_context.has_b_frames:
        return False
    return source.container.format.name == "avi" or all((a.pts or 0) <= (b.pts or 0) for a, b in pairwise(shown))


class _Timing(NamedTuple):
    """The first three fields of a `Timeline`."""

    starts: np.ndarray
    duration: float
    rounding: float


def _stamped_timing(stamps: np.ndarray, shown: list[PacketInfo], tick: float, rate: Fraction) -> _Timing:
    """Time the frames by their timestamps, or by `rate` if the timestamps differ from it only by rounding."""
    starts = (stamps - stamps[0]) * tick
    last = max(shown, key=lambda packet: packet.pts or 0)
    duration = float(starts[-1] + (last.duration * tick if last.duration > 0 else 1 / rate))
    # Remuxing keeps Matroska's rounding to milliseconds under a finer tick.
    error = max(tick, _MILLISECOND) if tick <= _COARSEST_ROUNDING else _MILLISECOND
    grid = np.arange(len(starts) + 1) / float(rate)
    if np.abs(starts - grid[:-1]).max() <= error and abs(duration - grid[-1]) <= 2 * error:
        return _constant_rate_timing(len(starts), rate)
    return _Timing(starts, duration, rounding=min(1.5 * error, duration / len(starts) / 3))


def _constant_rate_timing(frames: int, rate: Fraction) -> _Timing:
    starts = np.arange(frames) / float(rate)
    return _Timing(starts, duration=float(frames / rate), rounding=min(_MILLISECOND, float(1 / rate / 3)))
