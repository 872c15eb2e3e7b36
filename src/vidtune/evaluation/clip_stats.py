"""Measures a few of a run's real clips, so that samples which merely resemble them do not count as collapsed."""

from contextlib import suppress

from PIL import Image

from vidtune.data.datasets import Datasets
from vidtune.data.video import UnusableVideo
from vidtune.runs.collapse import VideoStats

_CLIPS_MEASURED = 8
# Clips are decoded at about this height, which is ample for the thumbnails that are measured.
_HEIGHT = 64


def measure_real_clips(sources: Datasets, decode: bool = True) -> list[VideoStats]:
    """Measure the first window of the first few clips. All ranks must call it, and those without `decode` get none.

    Pre-encoded shards hold no pixels, so their clips are left out, as are those that cannot be decoded.
    """
    measured = []
    for item in sources.examples(_CLIPS_MEASURED):
        if decode and item.encoded is None:
            size = (_HEIGHT, max(1, round(_HEIGHT * item.bucket.width / item.bucket.height)))
            with suppress(UnusableVideo):
                measured.append(VideoStats.of_frames(map(Image.fromarray, item.read(item.times(0), size))))
    return measured
