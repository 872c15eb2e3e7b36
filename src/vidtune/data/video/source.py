"""Opens an untrusted file and finds the video in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import BinaryIO, cast

import av
from av.container import InputContainer
from av.stream import Disposition

from vidtune.data.video.errors import UnusableVideo
from vidtune.data.video.geometry import MAX_PIXELS, check_size
from vidtune.data.video.media import Media, open_media

# Only self-contained formats: playlists and concat lists name other files.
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

# FFmpeg is handed an open file, so it needs no protocol at all.
_CONTAINER_OPTIONS = {"format_whitelist": ",".join(_DEMUXERS), "protocol_whitelist": "none"}
# Stops the allocation itself, also for a frame that outgrows what the header promised.
_DECODER_OPTIONS = {"max_pixels": str(MAX_PIXELS)}


@dataclass(frozen=True)
class Source:
    """An open file, the stream to show, and a decoder for it."""

    container: InputContainer
    stream: av.VideoStream
    decoder: av.VideoCodecContext

    def packets(self) -> Iterator[av.Packet]:
        """The stream's packets from the current position, without the empty ones that would end decoding."""
        return (packet for packet in self.container.demux(self.stream) if packet.size)


@contextmanager
def open_video(path: Media) -> Iterator[Source]:
    """Opens `path`. Whatever FFmpeg or the file system raises inside the block becomes `UnusableVideo`."""
    try:
        with open_media(path) as file, _open_container(file) as container:
            stream = _main_stream(container)
            yield Source(container, stream, _decoder(stream))
    except av.FFmpegError as error:
        raise UnusableVideo(f"it is damaged ({error.strerror})") from error
    except OSError as error:
        raise UnusableVideo(f"it cannot be read ({error.strerror})") from error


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
    videos = [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]
    if not videos:
        raise UnusableVideo("it has no video stream")
    best = container.streams.best("video")
    return next((stream for stream in videos if stream is best), videos[0])


def _decoder(stream: av.VideoStream) -> av.VideoCodecContext:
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
