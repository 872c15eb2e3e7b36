"""job.json: what a sweep knows of one of its jobs, even of one that was refused before it had a run."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vidtune.errors import UserError
from vidtune.files import read_json, write_text

FORMAT_VERSION = 1
FILE = "job.json"


@dataclass
class JobNote:
    overrides: list[str]
    # Shared by the jobs that one command started.
    launch: str
    # Both are None until the job has ended.
    error: str | None = None
    answer: dict[str, Any] | None = None

    @classmethod
    def read(cls, folder: Path) -> "JobNote":
        stored = read_json(folder / FILE)
        if (version := stored.pop("format_version", None)) != FORMAT_VERSION:
            raise UserError(f"{folder / FILE} has format version {version}, not {FORMAT_VERSION}. Upgrade vidtune.")
        try:
            return cls(**stored)
        except TypeError as error:
            raise UserError(f"{folder / FILE} is not a sweep's record of a job. Delete it.") from error

    def write(self, folder: Path) -> None:
        stored = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        write_text(folder / FILE, json.dumps(stored, indent=2, ensure_ascii=False) + "\n")
