"""Gives each listed clip the files of its named inputs, such as a control video or a mask."""

import dataclasses
from collections.abc import Mapping

from vidtune.config.schema import DataConfig
from vidtune.data.sources.entry import DatasetEntry, LazyEntries, Listing
from vidtune.data.sources.input_columns import InputColumns
from vidtune.data.sources.input_names import input_called
from vidtune.data.video import UnusableVideo
from vidtune.types import Input


def attach_inputs(listing: Listing, config: DataConfig, takes: Mapping[str, Input]) -> Listing:
    """Return `listing` with the files of each of `takes` in its entries."""
    columns = InputColumns(listing, config)
    found = {name: key for key in columns.names if config.conventions and (name := input_called(key, takes))}
    found |= {name: key for name, label in config.inputs.items() if label and (key := columns.called(label))}
    if not found:
        return listing

    def make_entry(index: int) -> DatasetEntry:
        entry = listing.entries[index]
        try:
            files = {name: tuple(columns.files(name, key, entry)) for name, key in found.items()}
        except UnusableVideo as error:
            return dataclasses.replace(entry, problem=entry.problem or str(error))
        return dataclasses.replace(entry, inputs={name: paths for name, paths in files.items() if paths})

    unused = {key: name for key, name in listing.unused_columns.items() if key not in found.values()}
    return dataclasses.replace(listing, entries=LazyEntries(len(listing.entries), make_entry), unused_columns=unused)
