"""Lists a video's packets without decoding them, and notices a file that was cut off."""

from typing import NamedTuple

import av

from vidtune.data.video.errors import UnusableVideo
from vidtune.data.video.source import Source

# Headers of whole files overstate their length a little, for instance by an audio encoder's delay.
_LENGTH_SLACK = 0.5


class Entry(NamedTuple):
    """What the container says about one packet, in ticks of the stream's time base."""

    pts: int | None
    dts: int | None
    duration: int
    is_keyframe: bool
    is_shown: bool


def scan(source: Source) -> list[Entry]:
    """Every packet from the first keyframe on, in decoding order."""
    entries: list[Entry] = []
    end, ends_mid_packet = 0.0, False
    for packet in source.container.demux():
        end = max(end, _end_time(packet))
        if packet.size and packet.stream is source.stream and (entries or packet.is_keyframe):
            entries.append(Entry(packet.pts, packet.dts, packet.duration or 0, packet.is_keyframe, _is_shown(packet)))
            ends_mid_packet = packet.is_corrupt
    _check_index(source)
    _check_length(source, end)
    if ends_mid_packet:
        raise UnusableVideo(f"it is cut off after {len(entries) - 1} frames")
    return entries


def _end_time(packet: av.Packet) -> float:
    stamp = packet.dts if packet.pts is None else packet.pts
    return 0.0 if stamp is None else (stamp + (packet.duration or 0)) * float(packet.time_base)


def _is_shown(packet: av.Packet) -> bool:
    # VP8 stores reference-only frames as packets of their own, marked by a bit in the first byte.
    hidden = packet.stream.codec_context.name == "vp8" and not memoryview(packet)[0] & 0x10
    return not (hidden or packet.is_discard)


def _check_index(source: Source) -> None:
    """An MP4 index lists every frame, so it shows exactly how many lie beyond the end of the file."""
    if "mp4" not in source.container.format.name:
        return
    index, size = source.stream.index_entries, source.container.size or 0
    present = sum(entry.pos + entry.size <= size for entry in index)
    if present < len(index):
        raise UnusableVideo(f"it is cut off after {present} of {len(index)} frames")


def _check_length(source: Source, end: float) -> None:
    """Compares where the last packet of any stream ends with the length in the header, for formats that state one."""
    container, stream = source.container, source.stream
    if container.format.name in ("matroska,webm", "flv"):
        promised = (container.duration or 0) / av.time_base
    elif container.format.name == "avi":  # FFmpeg shortens the duration to fit the file, but not the count.
        promised = float(stream.frames * (stream.time_base or 0))
    else:
        return
    if end < promised - _LENGTH_SLACK:
        raise UnusableVideo(f"it is cut off after {end:.1f} of {promised:.1f} seconds")
