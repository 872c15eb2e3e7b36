"""A run's progress, held-out loss and videos, shown in a notebook's cell while it trains."""

import contextlib
import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from vidtune.errors import UserError
from vidtune.reporting import charts
from vidtune.reporting.page import COLOURS, build_gallery, held_out_chart, render
from vidtune.reporting.reading import RunSummary, read_runs

_REFRESH_SECONDS = 2
# A notebook keeps its outputs, so it gets fewer videos than a report does.
_VIDEO_BYTES = 8 * 2**20
_LOG_BYTES = 2**15


def in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


@contextlib.contextmanager
def watching(folder: Path, steps: int) -> Iterator[None]:
    """What the job's processes print goes into the view, and not to the terminal that started Jupyter."""
    from IPython.display import display

    done = threading.Event()
    with tempfile.TemporaryFile() as log, _output_to(log):

        def view(final: bool) -> dict[str, str]:
            size = os.fstat(log.fileno()).st_size
            text = os.pread(log.fileno(), _LOG_BYTES, max(0, size - _LOG_BYTES)).decode(errors="replace")
            return _view(folder, steps, text, final)

        handle = display(shown := view(final=False), raw=True, display_id=True)

        def refresh(shown: dict[str, str]) -> None:
            while not done.wait(_REFRESH_SECONDS):
                if (latest := view(final=False)) != shown:
                    handle.update(shown := latest, raw=True)

        (thread := threading.Thread(target=refresh, args=(shown,), daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            handle.update(view(final=True), raw=True)


@contextlib.contextmanager
def _output_to(log: IO[bytes]) -> Iterator[None]:
    kept = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    try:
        for descriptor in kept:
            os.dup2(log.fileno(), descriptor)
        yield
    finally:
        for descriptor, original in kept.items():
            os.dup2(original, descriptor)
            os.close(original)


def _view(folder: Path, steps: int, log: str, final: bool) -> dict[str, str]:
    try:
        run = read_runs([folder])[0]
    except UserError:
        run = RunSummary(folder)
    step, lines = run.steps[-1]["step"] if run.steps else 0, log.splitlines()
    status = f"{folder.name}: step {step} of {steps}"
    if run.val_loss is not None:
        status += f", held-out loss {run.val_loss:.4g}"
    if final or not step:
        status += f" ({run.status if final or not lines else lines[-1]})"
    # Until the end only small videos are shown, since each refresh sends them again.
    grids = build_gallery([run], _VIDEO_BYTES if final else _VIDEO_BYTES // 8).grids
    chart = held_out_chart([run]) or charts.chart("Training loss", "step", {0: charts.averaged(run.curve("loss"))})
    warnings = [line for line in lines if line.startswith("Warning:")]
    values = {"status": status, "step": step, "steps": steps, "chart": chart, "grids": grids, "warnings": warnings}
    return {
        "text/plain": status,
        "text/html": render("notebook.html", **values, log=log, strokes=[(COLOURS[0], "none")]),
    }
