"""What a job says about its data before it starts, and what it refuses on that first look."""

import itertools
import math
from collections import Counter
from pathlib import Path

from vidtune import console
from vidtune.config.schema import Config
from vidtune.data.opening import Sources
from vidtune.data.order import Choices, Order
from vidtune.errors import UserError

# The summary describes this many draws, so that a large dataset is not opened whole before the first step.
DRAWS_SURVEYED = 2000
_SAMPLES_PEEKED = 16


def describe_data(config: Config, sources: Sources, order: Order, choices: Choices, text: bool) -> None:
    """`text` says whether the model reads captions."""
    fps = config.data.fps
    for source, weight in zip(sources.all, sources.weights, strict=True):
        share = f", {weight / sum(sources.weights):.0%} of draws" * (len(sources.all) > 1)
        console.say(f"Source: {source.layout}{share}")
    manner = f"at {f'{fps:g}' if fps else 'their own'} fps, with {choices.dropout:.0%} of conditions dropped"
    if sources.streams:
        _describe_streams(sources, text, manner)
    else:
        steps = min(config.train.steps, math.ceil(DRAWS_SURVEYED / choices.batch_size))
        _describe_listings(sources, order, steps, text, manner)
    sources.warn()


def _describe_streams(sources: Sources, text: bool, manner: str) -> None:
    """Reads a few samples, so that a wrong address or missing captions show before any weight is loaded."""
    for stream in sources.streams:
        found = [one for one in itertools.islice(stream.verdicts(stream.addresses[0]), _SAMPLES_PEEKED) if one.item]
        if found and text and not any(one.entry.captions for one in found):
            raise UserError(
                f"None of the first clips in {stream.layout} has a caption. Expected 0001.txt beside 0001.mp4.\n"
                "Name another member with data.caption_suffix, or a field of the .json with data.caption_column."
            )
    console.say(f"Data: {sum(len(stream.addresses) for stream in sources.streams)} shards, streamed {manner}")


def _describe_listings(sources: Sources, order: Order, steps: int, text: bool, manner: str) -> None:
    catalogues = sources.catalogues
    items = {draw.item.entry.path: draw.item for batch in order.steps(steps) for draw in batch}
    uncaptioned = [path for path, item in items.items() if not item.entry.captions]
    if uncaptioned and text:
        if len(uncaptioned) == len(items) and not any(e.captions for one in catalogues for e in one.listing.entries):
            raise UserError(
                f"No video has a caption. Write one in {Path(str(uncaptioned[0])).with_suffix('.txt')} and so on, "
                "or set data.caption_column, data.caption_suffix or data.trigger.\n"
                "An empty file trains with no text."
            )
        console.warn(f"{len(uncaptioned)} without a caption will train with no text, such as {uncaptioned[0]}.")
    total, skipped = (
        sum(len(one.listing.entries) for one in catalogues),
        sum(one.skips.skipped for one in catalogues),
    )
    console.say(f"Data: {total} videos, {skipped} skipped, {len(items)} drawn in {steps} steps; {manner}")
    if absent := sum(len(one.listing.absent) for one in catalogues):
        console.say(f"Data: {absent} more rows have no video on disk.")
    console.table(("bucket (F×H×W)", "videos"), Counter(item.bucket for item in items.values()).most_common())
