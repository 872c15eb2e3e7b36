"""`vidtune doctor`, in the worker: performs a list of checks, each under a time limit, and records their findings.

Unlike other jobs, this module does not import torch at its top. Importing is the first check, and may crash or hang
like any other. An exception ends the job, because CUDA or the process group may be unusable after it.
"""

import contextlib
import faulthandler
import gc
import importlib
import os
import sys
import tempfile
from pathlib import Path

from vidtune.config.schema import Config
from vidtune.doctor.checks import CHECKS
from vidtune.doctor.findings import Journal

# The variables that say where the libraries keep compiled code and temporary files.
_FOLDER_VARIABLES = ("TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "CUDA_CACHE_PATH")


def run(config: Config, names: list[str], folder: str, launch: int, timeout: float, under_launcher: bool) -> None:
    """Perform checks that are either all for one process or all for the ranks together.

    Args:
        config: The default config, which says where the cache is.
        names: The checks, in order.
        folder: The folder of the `Journal`.
        launch: Tells this launch from the doctor's others. For checks on ranks, it is the same on every rank.
        timeout: The seconds after which a check counts as hanging.
        under_launcher: Whether torchrun or the like started the ranks, so that each has a journal of its own.
    """
    journal = Journal(Path(folder))
    rank = int(os.environ.get("RANK", "0"))
    process = 0 if under_launcher else rank
    on_ranks = CHECKS[names[0]].on_ranks
    _keep_files_in(journal.folder)
    os.environ["HF_HUB_OFFLINE"] = "1"  # Importing bitsandbytes would ask the hub for a kernel.
    # Threads do not help a miniature, and on a busy machine they spend most of their time waiting for each other.
    os.environ["OMP_NUM_THREADS"] = "1"

    terminal = _redirect_output(journal.output_file(launch, process))
    # faulthandler works without the interpreter's lock, so it can end a process that is stuck inside a library.
    stack = os.open(journal.stack_file(launch, process), os.O_WRONLY | os.O_CREAT)
    faulthandler.enable(stack)
    # Under a launcher the other ranks may still be busy with checks of their own, or waiting for one to time out.
    faulthandler.dump_traceback_later(timeout * (3 if under_launcher and on_ranks else 1), exit=True, file=stack)

    module = importlib.import_module("vidtune.jobs.doctor_session")
    gc.freeze()  # Jobs collect garbage to free their models, and need not walk through the libraries each time.
    session = module.Session(config, journal, launch, on_ranks, under_launcher)
    journal.started_marker(launch).touch()

    for name in names:
        faulthandler.dump_traceback_later(timeout, exit=True, file=stack)
        os.ftruncate(sys.stdout.fileno(), 0)
        if rank == 0:
            with contextlib.suppress(OSError):  # A closed terminal or pipe is no failure of this check.
                os.write(terminal, f"Checking {name}\n".encode())
        finding = session.perform(CHECKS[name])
        if process == 0:
            journal.add(name, finding)
        session.wait_for_ranks()  # If one crashed in the next check before this record, this check would be blamed.
    # The timer stays on, since leaving the process group can hang too.


def _keep_files_in(folder: Path) -> None:
    """Make the libraries write into the doctor's own folder, so that no file is left and no stale one is used."""
    for name in _FOLDER_VARIABLES:
        path = folder / name.lower()
        path.mkdir(exist_ok=True)
        os.environ[name] = str(path)
    tempfile.tempdir = None


def _redirect_output(path: Path) -> int:
    """Send all that Python and the libraries print to a file, and return a descriptor of the former standard error."""
    terminal = os.dup(sys.stderr.fileno())
    with path.open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    return terminal
