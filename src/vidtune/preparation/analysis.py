"""Analyzes the files that have not been analyzed before, on every core."""

import math
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from vidtune.data.video import UnusableVideo
from vidtune.preparation.clips import find_clips
from vidtune.preparation.footage import SourceFile
from vidtune.preparation.scan import Scan
from vidtune.preparation.state import State
from vidtune.utils import console
from vidtune.utils.allocation import core_count
from vidtune.utils.files import atomic, remove_temporaries, scratch


def analyze(files: Sequence[SourceFile], state: State) -> dict[Path, str]:
    """Find the clips of each file, and store them as each is finished. Return why each unusable file is so.

    FFmpeg releases Python's lock, so threads are enough. One pool opens the files and describes their clips. The other
    decodes their segments, so that a single long video also keeps every core busy.
    """
    for left_by_a_kill in (state.folder / "scan", state.strips_file("*")):
        remove_temporaries(left_by_a_kill)
    distinct = {file.signature: file for file in files}
    stop = threading.Event()
    total = sum(map(_mebibytes, distinct.values()))
    with (
        console.Progress("Analyzing (MiB)", total) as progress,
        ThreadPoolExecutor(core_count()) as decoders,
        ThreadPoolExecutor(core_count()) as openers,
    ):
        lock = threading.Lock()

        def analyze_file(file: SourceFile) -> str | None:
            meter = _FileProgress(progress, lock, file)
            try:
                with scratch(state.folder / "scan") as folder:
                    folder.mkdir()
                    scan = Scan(file.path, folder, math.prod(state.settings.size))
                    scan.run(decoders, stop, meter.advance)
                    with atomic(state.strips_file(file.signature)) as draft, draft.open("wb") as strips:
                        clips = find_clips(scan, state.settings, strips)
                state.save_clips(file.signature, clips)
                reason = None
            except UnusableVideo as error:
                reason = str(error)
            meter.advance(1)
            return reason

        try:
            reasons = dict(zip(distinct, openers.map(analyze_file, distinct.values()), strict=True))
        finally:
            stop.set()
            openers.shutdown(cancel_futures=True)
    return {file.path: reason for file in files if (reason := reasons[file.signature])}


def _mebibytes(file: SourceFile) -> int:
    return math.ceil(file.size / 2**20)


class _FileProgress:
    """Moves a progress display that counts MiB, as shares of one file are done. `lock` guards the display."""

    def __init__(self, progress: console.Progress, lock: threading.Lock, file: SourceFile) -> None:
        self._progress = progress
        self._lock = lock
        self._note = console.printable(file.path.name)
        self._total = _mebibytes(file)
        self._done = 0.0

    def advance(self, share: float) -> None:
        """Count a further share of the file as done. What exceeds the whole file is ignored."""
        with self._lock:
            before, self._done = self._done, min(self._total, self._done + share * self._total)
            for _ in range(int(self._done) - int(before)):
                self._progress.advance(self._note)
