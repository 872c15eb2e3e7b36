"""Where clips come from. A source only lists them; bucketing and order are done once, after it."""

from collections.abc import Sequence
from pathlib import Path

from vidtune.config.data import DataConfig
from vidtune.data.sources.demo import demo_folder
from vidtune.data.sources.entry import Entry
from vidtune.data.sources.folder import read_folder

__all__ = ["Entry", "open_source"]


def open_source(config: DataConfig) -> Sequence[Entry]:
    return read_folder(demo_folder(config) if config.source == "demo" else Path(str(config.path)))
