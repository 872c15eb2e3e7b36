"""How a training job asks its parent to start it again with other settings. See `training/fallback.py`."""

import json
from pathlib import Path
from typing import NamedTuple

from vidtune.utils.files import read_json, write_text

# The files in the parent's folder for requests. A job cannot write anything once it is killed, so it writes the second
# beforehand, and deletes it when the danger is over.
AFTER_FAILURE = "after-failure.json"
IF_KILLED = "if-killed.json"


class Attempt(NamedTuple):
    """A new start of a job whose earlier settings have failed.

    Attributes:
        number: How many starts have come before it.
        overrides: What it uses in place of a choice of its own.
        reason: What went wrong in the last start, as a sentence without its full stop.
    """

    number: int
    overrides: list[str]
    reason: str

    @classmethod
    def read(cls, path: Path) -> "Attempt | None":
        """Return the request in this file, or None if the job has left none."""
        return cls(**read_json(path)) if path.exists() else None

    def write(self, path: Path) -> None:
        """Leave this request for the parent."""
        write_text(path, json.dumps(self._asdict()))
