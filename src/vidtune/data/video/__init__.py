"""Reads video files as a player would show them, and writes them."""

from vidtune.data.video.errors import UnusableVideo
from vidtune.data.video.reader import VideoInfo, probe, read
from vidtune.data.video.source import VIDEO_SUFFIXES
from vidtune.data.video.writer import write

__all__ = ["VIDEO_SUFFIXES", "UnusableVideo", "VideoInfo", "probe", "read", "write"]
