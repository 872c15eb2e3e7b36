"""Finds the inputs that a manifest's columns name."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from vidtune.config.schema import DataConfig
from vidtune.config.validate_data import is_url
from vidtune.data.sources.cells import is_blank, list_in, name_in
from vidtune.data.sources.entry import DatasetEntry, Listing
from vidtune.data.sources.locator import FileLocator
from vidtune.data.sources.tables import find_column, is_media_name
from vidtune.data.video import UnusableVideo

# A cell that is no list may still name several images.
_BETWEEN_NAMES = re.compile(r"\s*[,;|]\s*")


class InputColumns:
    """The columns of a listing's manifest, if it has one, any of which may hold an input. It is thread-safe.

    A column is given by its key in an entry's `metadata`. What it holds is judged by the entries in `sample`.
    """

    def __init__(self, listing: Listing, config: DataConfig, sample: Sequence[DatasetEntry]) -> None:
        self.manifest = listing.manifest
        self.unused: Mapping[str, str] = listing.unused_columns
        # The metadata of a clip that no manifest lists is its .json file.
        self._rows = [entry.metadata for entry in sample if listing.manifest]
        self._locator = FileLocator(Path(listing.manifest or "."), config)

    def name_of(self, column: str) -> str:
        """Return a column's name as the manifest has it."""
        return self.unused.get(column, column)

    def called(self, name: str) -> str | None:
        """Return the column of this name, whatever its case and separators, or None if there is none."""
        keys = [*self.unused, *(key for row in self._rows for key in row)]
        index = find_column(keys, name)
        return None if index is None else keys[index]

    def holds_files(self, column: str) -> bool:
        """Return whether a column may name files. A `last_frame` may also be a number, and a `reference` a URL."""
        names = [name for row in self._rows for name in _names_in(row.get(column))]
        local = [name for name in names if not is_url(name)]
        if not names or any(map(is_media_name, names)):
            return True
        return any(not name.isdigit() and self._locator.find(name)[1] is None for name in local[:16])

    def overlap(self, columns: Sequence[str]) -> bool:
        """Return whether some row fills more than one of these columns."""
        return any(sum(bool(_names_in(row.get(column))) for column in columns) > 1 for row in self._rows)

    def sampled_files(self, columns: Collection[str]) -> set[Path]:
        """Return the videos and images that the sampled rows name in these columns."""
        names = (name for row in self._rows for column in columns for name in _names_in(row.get(column)))
        return {self._locator.as_written(name) for name in names if is_media_name(name)}

    def files(self, name: str, column: str, entry: DatasetEntry) -> list[Path]:
        """Return the files of the input `name` in a clip's row, of which an empty cell has none.

        Raises:
            UnusableVideo: If one of them is not there.
        """
        files = []
        for text in _names_in(entry.metadata.get(column)):
            file, problem = self._locator.find(text)
            parts = _BETWEEN_NAMES.split(text) if problem else []
            is_list = len(parts) > 1 and all(map(is_media_name, parts))
            for found, reason in map(self._locator.find, parts) if is_list else [(file, problem)]:
                if reason:
                    raise UnusableVideo(f"its {name} {found} is unusable: {reason}")
                files.append(found)
        return files


def _names_in(cell: object) -> list[str]:
    items = list_in(cell)
    # Hugging Face's datasets store a file as {"path": ..., "bytes": ...}.
    cells = [item.get("path") or str(item) if isinstance(item, dict) and item else item for item in items or [cell]]
    return [name_in(one) or str(one) for one in cells if not is_blank(one)]
