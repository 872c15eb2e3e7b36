"""Joins the listings of several folders or manifests into one dataset."""

import bisect
import itertools
from collections.abc import Sequence

import numpy as np

from vidtune.data.sources.entry import DatasetEntry, LazyEntries, Listing


def concatenate(layout: str, listings: Sequence[Listing], notices: Sequence[str]) -> Listing:
    """Return one listing with the entries of each in turn, and with `notices` after their own. No entry is built."""
    starts = [0, *itertools.accumulate(len(listing.entries) for listing in listings)]

    def make_entry(index: int) -> DatasetEntry:
        part = bisect.bisect_right(starts, index) - 1
        return listings[part].entries[index - starts[part]]

    repeats = None
    if any(listing.repeats is not None for listing in listings):
        parts = [np.ones(len(one.entries)) if one.repeats is None else one.repeats for one in listings]
        repeats = np.concatenate(parts).tolist()
    return Listing(
        layout,
        LazyEntries(starts[-1], make_entry),
        absent=[entry for listing in listings for entry in listing.absent],
        notices=[*(notice for listing in listings for notice in listing.notices), *notices],
        unused_columns={key: name for listing in listings for key, name in listing.unused_columns.items()},
        repeats=repeats,
        held_out=[start + index for start, one in zip(starts, listings, strict=False) for index in one.held_out],
    )
