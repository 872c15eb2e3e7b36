"""Names and counts the clips that are skipped, and stops a run that would lose too many."""

import threading

from vidtune import console
from vidtune.errors import UserError

_SAID = 20
_REMEMBERED = 10_000
# A share of fewer clips than this says little about the rest.
_SAMPLE = 64


class Skips:
    """The record of one dataset. Safe on any thread."""

    def __init__(self, dataset: str, max_share: float, total: int | None) -> None:
        """`total` is None for a stream, whose clips count each time they pass."""
        self._dataset, self._max_share, self._total = dataset, max_share, total
        self._lock = threading.Lock()
        self.reasons: dict[str, str] = {}
        self.seen = self.skipped = 0

    def note(self, name: object, reason: str | None) -> None:
        """Counts a clip that has been looked at, whether or not there is a reason to skip it."""
        with self._lock:
            self.seen += 1
            if reason is not None:
                self._add(str(name), reason)

    def fail(self, name: object, reason: str) -> None:
        """For a clip that looked usable until it was decoded."""
        with self._lock:
            if self._total is None or str(name) not in self.reasons:
                self._add(str(name), reason)
        self.check()

    def check(self) -> None:
        if self._total is not None and self.skipped >= self._total:
            raise self.nothing_left()
        if self.skipped > self._max_share * max(self.seen, min(self._total or _SAMPLE, _SAMPLE)):
            raise UserError(
                f"{self.skipped} of the {self.seen} clips read from {self._dataset} were skipped, more than "
                f"data.max_skipped={self._max_share:g}.{self._example()}\n"
                "`vidtune data` gives every reason. Mend the clips, or raise data.max_skipped."
            )

    def nothing_left(self) -> UserError:
        clips = f"{self._total} videos" if self._total else f"clips in {self._dataset}"
        advice = "If they are too short, lower data.frames or raise data.fps. " * ("shortest" in self._example())
        return UserError(f"None of the {clips} is usable.{self._example()}\n{advice}`vidtune data` gives every reason.")

    def _example(self) -> str:
        with self._lock:
            return next((f" For one, {name}: {reason}." for name, reason in self.reasons.items()), "")

    def _add(self, name: str, reason: str) -> None:
        self.skipped += 1
        if name not in self.reasons and len(self.reasons) < _REMEMBERED:
            self.reasons[name] = reason
            if len(self.reasons) <= _SAID:
                console.warn(f"skipping {name}: {reason}.")
