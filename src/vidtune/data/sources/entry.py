"""One item of a dataset, before its video has been opened."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Entry:
    path: Path
    # None if the dataset gives no caption, which is not the same as giving an empty one.
    caption: str | None
    metadata: Mapping[str, Any] = field(default_factory=dict)
