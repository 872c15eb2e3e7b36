"""The child's side of a job: one rank, which `launcher` starts as `python -m vidtune.launch.worker JOB_FOLDER`.

The job folder is temporary, and is not the run folder. It holds these files:

    config.yaml        From the parent: the resolved config.
    request.json       From the parent: the verb, its arguments, the folders to import from and the parent's process id.
    answer.json        From rank 0: what the job returned, if anything.
    end-TIME.error     From a rank that failed: the message for the user, or nothing if it had to print that itself.
    end-TIME.NUMBER    From a rank that the signal with this number stopped. It is empty, so it fits on a full disk.
    activity-RANK      From each rank: what it is doing, in case it is killed before it can write an error.
"""

import contextlib
import importlib
import json
import os
import signal
import sys
import time
import traceback
from pathlib import Path
from types import FrameType
from typing import NoReturn

from vidtune.config.values import read_yaml
from vidtune.errors import UserError, disk_problem, is_out_of_memory, out_of_memory
from vidtune.launch import cluster
from vidtune.launch.processes import end_with_parent
from vidtune.utils import console
from vidtune.utils.console import activity
from vidtune.utils.files import read_json, write_text
from vidtune.utils.import_warnings import quiet_import_warnings
from vidtune.utils.imports import deferred_import, without_garbage_collection
from vidtune.utils.signals import RESUMABLE, Interrupted, stop_signals
from vidtune.utils.streams import protect_standard_streams


def main(job_folder: Path) -> int:
    """Run the job and return 0. If it fails or is stopped, leave the reason in the job folder and exit at once."""
    protect_standard_streams()
    try:
        for number in stop_signals():
            # Ctrl-C reaches the parent too, which passes it on as SIGTERM.
            signal.signal(number, signal.SIG_IGN if number == signal.SIGINT else _raise_interrupted)
        try:
            _run_job(job_folder)
        finally:
            # When one rank fails the parent stops the others, which must not break into the report of an error.
            _ignore_stop_signals()
    except Interrupted as stop:
        _exit_with_reason(job_folder, str(int(stop.number)), "", RESUMABLE)
    except Exception as error:
        if "TORCHELASTIC_ERROR_FILE" in os.environ:
            # Under torchrun, report the error before the other ranks can notice it and fail in turn.
            cluster.print_error(describe_error(error))
        _exit_with_reason(job_folder, "error", describe_error(error), 1)
    return 0


def describe_error(error: Exception) -> str:
    """Return the message that a user sees for an exception. Only an unexpected one is shown with its traceback."""
    notes = "".join(f"\n{note}" for note in getattr(error, "__notes__", ()))
    if isinstance(error, UserError):
        return f"{error}{notes}"
    if is_out_of_memory(error, on_gpu=True):
        # The second and third sentences of torch's message say how much was asked for and how much was free.
        sentences = str(error).partition("\n")[0].split(". ")
        sizes = ". ".join(sentences[1:3])
        what = f"The GPU ran out of memory ({sizes})" if sizes else "The GPU ran out of memory"
        return out_of_memory(what, activity.text, False) + notes
    if is_out_of_memory(error, on_gpu=False):
        return out_of_memory("The host ran out of memory", activity.text, True) + notes
    if message := disk_problem(error, activity.text):
        return message + notes
    return "The job crashed.\n" + "".join(traceback.format_exception(error)).rstrip()


def _run_job(job_folder: Path) -> None:
    request = read_json(job_folder / "request.json")
    end_with_parent(request["parent"])
    # Under an outside launcher, each parent has one worker and knows it as process 0.
    index = 0 if cluster.under_launcher() else int(os.environ.get("RANK", "0"))
    activity.keep_in(job_folder, index)
    quiet_import_warnings()

    sys.path += request["import_dirs"]
    # diffusers imports these two if they are installed, which takes seconds. It needs the first only for one option of
    # its schedulers, which a job imports as it goes, and the second only for its own quantized models.
    with deferred_import("scipy.stats"):
        with without_garbage_collection(), deferred_import("bitsandbytes"):
            job = importlib.import_module(f"vidtune.jobs.{request['verb']}")
        answer = job.run(read_yaml(job_folder / "config.yaml"), **request["arguments"])

    # The work is done, so a signal that arrives now must not turn it into an interruption.
    _ignore_stop_signals()
    if answer and os.environ.get("RANK", "0") == "0":
        activity.note(f"handing over the result in {job_folder.parent}, which TMPDIR sets")
        write_text(job_folder / "answer.json", json.dumps(answer))
    # This is imported by name because it needs torch, and nothing in this package may.
    importlib.import_module("vidtune.distributed.context").leave_process_group()


def _raise_interrupted(number: int, frame: FrameType | None) -> None:
    """Handle a signal outside the training loop, where there is nothing to save.

    Leaving by an exception removes half-written files. The loop installs its own handler, so that it can save first.
    """
    _ignore_stop_signals()  # A signal to the process group arrives twice: directly, and from the parent.
    raise Interrupted(number)


def _ignore_stop_signals() -> None:
    for number in stop_signals():
        signal.signal(number, signal.SIG_IGN)


def _exit_with_reason(job_folder: Path, kind: str, text: str, status: int) -> NoReturn:
    """Write `text` to the file `end-TIME.KIND` for the parent to read, and exit with `status`."""
    _ignore_stop_signals()
    path = job_folder / f"end-{time.time_ns()}.{kind}"
    try:
        write_text(path, text)
    except OSError:
        console.alert(text)
        with contextlib.suppress(OSError):
            path.touch()
    # An orderly exit would wait for collective calls that the other ranks will never make.
    os._exit(status)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
