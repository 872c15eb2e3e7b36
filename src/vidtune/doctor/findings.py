"""What a check found, and the files through which the doctor's workers tell it to the process that reports."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vidtune.doctor.checks import Check
from vidtune.utils.files import read_json, write_text

PASSED = "passed"
WARNING = "warning"
SKIPPED = "skipped"
FAILED = "failed"


@dataclass(frozen=True)
class Finding:
    """The result of one check. These fields are what `--json` prints for it.

    Attributes:
        status: `PASSED`, `WARNING`, `SKIPPED` or `FAILED`.
        detail: What was measured or what went wrong, for a person.
        remedy: What to do about it. A failure that has none gets its check's general remedy.
        values: The measurements and facts in `detail`, by name, for a program.
    """

    status: str
    detail: str
    remedy: str = ""
    values: dict[str, Any] = field(default_factory=dict)


def skipped_for_needs(check: Check, findings: Mapping[str, Finding]) -> Finding | None:
    """Return the finding for a check that cannot run because of an earlier one, or None if it can run."""
    for name in check.needs:
        needed = findings[name]
        if needed.status == FAILED:
            return Finding(SKIPPED, f"`{name}` failed")
        if needed.status == SKIPPED:
            return Finding(SKIPPED, needed.detail, needed.remedy)
    return None


@dataclass(frozen=True)
class Journal:
    """The doctor's temporary folder. What a worker writes there outlasts a crash.

    Under an outside launcher, each rank has a folder of its own. `process` is a worker's index among those that share
    one, and `launch` tells apart the sets of workers that the doctor starts.
    """

    folder: Path

    def findings(self) -> dict[str, Finding]:
        """Return the findings so far by the names of their checks, oldest first."""
        stored = read_json(self._findings_file) if self._findings_file.exists() else {}
        return {name: Finding(**fields) for name, fields in stored.items()}

    def add(self, name: str, finding: Finding) -> None:
        """Record a check's finding. Only one process may do so at a time."""
        findings = self.findings() | {name: finding}
        write_text(self._findings_file, json.dumps({key: dataclasses.asdict(one) for key, one in findings.items()}))

    def started_marker(self, launch: int) -> Path:
        """Return the file that a launch creates once it has imported its libraries and joined its ranks."""
        return self.folder / f"started-{launch}"

    def output_file(self, launch: int, process: int) -> Path:
        """Return the file that holds what a worker has printed during its current check."""
        return self.folder / f"output-{launch}-{process}"

    def stack_file(self, launch: int, process: int) -> Path:
        """Return the file to which Python writes a worker's stack if it crashes or runs out of time."""
        return self.folder / f"stack-{launch}-{process}"

    def stacks(self, launch: int) -> dict[int, str]:
        """Return the stack of each of a launch's workers that has crashed or run out of time."""
        files = [path for path in self.folder.glob(f"stack-{launch}-*") if path.stat().st_size]
        return {int(path.name.rpartition("-")[2]): path.read_text(errors="replace") for path in files}

    @property
    def _findings_file(self) -> Path:
        return self.folder / "findings.json"
