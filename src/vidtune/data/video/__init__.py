"""Reads video files as a player would show them, and writes them."""

from vidtune.data.video.container import VIDEO_SUFFIXES
from vidtune.data.video.images import IMAGE_SUFFIXES, frame_files, natural_order
from vidtune.data.video.media import Blob, Media, UnusableVideo
from vidtune.data.video.reader import VideoInfo, probe, read
from vidtune.data.video.writer import write

MEDIA_SUFFIXES = VIDEO_SUFFIXES | IMAGE_SUFFIXES

__all__ = [
    "IMAGE_SUFFIXES",
    "MEDIA_SUFFIXES",
    "VIDEO_SUFFIXES",
    "Blob",
    "Media",
    "UnusableVideo",
    "VideoInfo",
    "frame_files",
    "natural_order",
    "probe",
    "read",
    "write",
]
