"""Reads videos and images as a player would show them, and writes videos. It does not import torch.

`probe` measures a file, `read` returns frames of it at given times, and `write` saves frames as an MP4. A file that
cannot be read raises `UnusableVideo`.

Behind `reader`, which has the first two, `container` opens a video with FFmpeg and works out when each frame is shown,
`decoding` finds and decodes the wanted frames, and `picture` converts them to RGB at the wanted size. `images` does
all three for stills and folders of frames. `masks` gives both the values of a mask, and `media` has the types
that they share.
"""

from vidtune.data.video.container import VIDEO_SUFFIXES
from vidtune.data.video.images import IMAGE_SUFFIXES, frame_files, natural_order, read_whole_image
from vidtune.data.video.media import Blob, Crop, Media, UnusableVideo
from vidtune.data.video.reader import VideoInfo, frame_boundaries, frame_numbers, probe, read
from vidtune.data.video.writer import write

MEDIA_SUFFIXES = VIDEO_SUFFIXES | IMAGE_SUFFIXES

__all__ = [
    "IMAGE_SUFFIXES",
    "MEDIA_SUFFIXES",
    "VIDEO_SUFFIXES",
    "Blob",
    "Crop",
    "Media",
    "UnusableVideo",
    "VideoInfo",
    "frame_boundaries",
    "frame_files",
    "frame_numbers",
    "natural_order",
    "probe",
    "read",
    "read_whole_image",
    "write",
]
