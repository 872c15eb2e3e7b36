"""Saves the clips whose captions or first frames the samples use, so that a report can show them without the data."""

from collections.abc import Sequence
from pathlib import Path

from vidtune.data import video
from vidtune.errors import UserError
from vidtune.evaluation.requests import SampleRequest
from vidtune.runs import records
from vidtune.utils import console
from vidtune.utils.console import printable
from vidtune.utils.files import atomic


def save_real_clips(run_dir: Path, requests: Sequence[SampleRequest]) -> None:
    """Write the start of each request's clip at the size of its sample. A failure is only warned of.

    A request that was made from the user's own prompt or image has no clip, and pre-encoded shards hold no pixels.
    """
    sources = [(request, item) for request in requests if (item := request.source) and item.encoded is None]
    if not sources:
        return
    try:
        folder = records.list_companions(run_dir, records.REAL_CLIPS, [request.video for request, _ in sources])
        for request, item in sources:
            frames, height, width = request.clip.bucket
            times = item.times(0, min(frames, item.frames))
            pixels = item.read(times, (height, width))
            with atomic(folder / request.video.file) as temporary:
                video.write(temporary, pixels, item.fps)
    except (OSError, UserError, video.UnusableVideo) as error:
        console.warn(printable(f"the report will lack real clips beside the samples: {error}"))
