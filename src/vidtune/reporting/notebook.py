"""The live view that `vidtune.train` shows in a notebook's cell: the run's progress, its loss curve and its videos."""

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
from vidtune.reporting.curves import curves_of
from vidtune.reporting.gallery import build_gallery
from vidtune.reporting.page import page_values, render
from vidtune.reporting.ranking import rank_runs
from vidtune.reporting.reading import RunSummary, read_runs

_REFRESH_SECONDS = 2
# A notebook stores its outputs, so it gets fewer videos than a report does.
_FINAL_VIDEO_BYTES = 8 * 2**20
# While the job runs it gets fewer still, since each refresh sends them again.
_LIVE_VIDEO_BYTES = 2**20
_LOG_TAIL_BYTES = 2**15


def in_notebook() -> bool:
    """Return whether this process is a Jupyter kernel. IPython in a terminal does not count."""
    if "IPython" not in sys.modules:
        return False
    return hasattr(sys.modules["IPython"].get_ipython(), "kernel")


@contextlib.contextmanager
def live_view(folder: Path, steps: int) -> Iterator[None]:
    """Show the run in `folder` in the current cell, and keep the view up to date until the block ends.

    `steps` is the length of the progress bar. What the job's processes print inside the block goes into the view, and
    not to the terminal that started Jupyter.
    """
    from IPython.display import display

    done = threading.Event()
    with tempfile.TemporaryFile() as log, _redirect_output(log):
        first_view = _render_view(folder, steps, _read_tail(log), final=False)
        handle = display(first_view, raw=True, display_id=True)

        def refresh() -> None:
            shown = first_view
            while not done.wait(_REFRESH_SECONDS):
                latest = _render_view(folder, steps, _read_tail(log), final=False)
                if latest != shown:
                    handle.update(latest, raw=True)
                    shown = latest

        thread = threading.Thread(target=refresh, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            handle.update(_render_view(folder, steps, _read_tail(log), final=True), raw=True)


@contextlib.contextmanager
def _redirect_output(log: IO[bytes]) -> Iterator[None]:
    """Point the file descriptors of stdout and stderr at `log`, so that child processes write to it too."""
    originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    try:
        for descriptor in originals:
            os.dup2(log.fileno(), descriptor)
        yield
    finally:
        for descriptor, original in originals.items():
            os.dup2(original, descriptor)
            os.close(original)


def _read_tail(log: IO[bytes]) -> str:
    size = os.fstat(log.fileno()).st_size
    # `pread` does not move the file's offset, which the processes that write to it share.
    tail = os.pread(log.fileno(), _LOG_TAIL_BYTES, max(0, size - _LOG_TAIL_BYTES))
    return tail.decode(errors="replace")


def _render_view(folder: Path, steps: int, log: str, final: bool) -> dict[str, str]:
    """Return the view by MIME type, as IPython displays it. `final` says that the job has ended."""
    try:
        run = read_runs([folder])[0]
    except UserError:
        # The job has not created its run yet, or was refused.
        run = RunSummary(folder)
    step = run.steps[-1]["step"] if run.steps else 0
    if run.settings.get("train.epoch_size"):
        steps = run.settings["train.steps"]  # The job has worked it out from `train.epochs`.
    log_lines = log.splitlines()

    status = f"{folder.name}: step {step} of {steps}"
    if run.val_loss is not None:
        status += f", held-out loss {run.val_loss:.4g}"
    if final:
        status += f" ({run.status})"
    elif not step:
        # Before the first step, the log's last line says what the job is busy with.
        status += f" ({log_lines[-1] if log_lines else run.status})"

    ranking = rank_runs([run])
    curves = curves_of(ranking.groups, "val_loss") or curves_of(ranking.groups, "loss")
    html = render(
        "notebook.html",
        status=status,
        step=step,
        steps=steps,
        chart=charts.chart(curves) if curves else None,
        **page_values(ranking),
        grids=build_gallery([run], _FINAL_VIDEO_BYTES if final else _LIVE_VIDEO_BYTES).grids,
        warnings=[line for line in log_lines if line.startswith("Warning:")],
        log=log,
    )
    return {"text/plain": status, "text/html": html}
