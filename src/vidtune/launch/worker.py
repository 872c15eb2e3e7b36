"""The child process: runs the job that `launch` described in a folder, and leaves any error there."""

import contextlib
import errno
import gc
import importlib
import json
import logging
import os
import signal
import sys
import time
import traceback
from pathlib import Path
from typing import NoReturn

from vidtune.config.values import read_yaml
from vidtune.errors import UserError, out_of_memory
from vidtune.launch import cluster
from vidtune.launch.processes import end_with_parent
from vidtune.utils.console import activity
from vidtune.utils.files import read_json, write_text
from vidtune.utils.signals import RESUMABLE, STOP_SIGNALS, Interrupted

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS, errno.ENOTDIR)


def main(folder: Path) -> int:
    # Ctrl-C reaches the parent too, which passes it on as SIGTERM.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, _interrupt)
        _work(folder)
    except Interrupted as stop:
        _end(folder, "signal", str(stop.number), RESUMABLE)
    except Exception as error:
        if "TORCHELASTIC_ERROR_FILE" in os.environ:
            # Under torchrun, report before the other ranks can notice and fail in turn.
            cluster.report(describe(error))
        _end(folder, "error", describe(error), 1)
    return 0


def _work(folder: Path) -> None:
    request = read_json(folder / "request.json")
    end_with_parent(request["parent"])
    activity.keep_in(folder, 0 if cluster.under_launcher() else int(os.environ.get("RANK", "0")))
    # Importing torchao, which diffusers does if it is installed, reports kernels for other GPUs as failures.
    for name in ("torchao", "torch.utils._pytree", "diffusers.quantizers.torchao.torchao_quantizer"):
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)
    sys.path += request["import_dirs"]
    job = importlib.import_module(f"vidtune.jobs.{request['verb']}")
    gc.freeze()  # Jobs collect garbage to free their models, and need not walk the libraries each time.
    answer = job.run(read_yaml(folder / "config.yaml"), **request["with"])
    _ignore_signals()
    if os.environ.get("RANK", "0") == "0":
        write_text(folder / "answer.json", json.dumps(answer or {}))
    importlib.import_module("vidtune.distributed.context").destroy_process_group()


def _interrupt(number: int, _: object) -> None:
    """Outside the training loop there is nothing to save. Leaving by exception removes half-written files."""
    raise Interrupted(number)


def _ignore_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _end(folder: Path, kind: str, text: str, status: int) -> NoReturn:
    _ignore_signals()
    try:
        write_text(folder / f"end-{time.time_ns()}.{kind}", text)
    except OSError:
        print(text, file=sys.stderr)
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    # An orderly exit would wait for collective calls that the other ranks will never make.
    os._exit(status)


def describe(error: Exception) -> str:
    notes = "".join(f"\n{note}" for note in getattr(error, "__notes__", ()))
    if isinstance(error, UserError):
        return f"{error}{notes}"
    if type(error).__name__ == "OutOfMemoryError" or "CUDA error: out of memory" in str(error):
        detail = ". ".join(str(error).partition("\n")[0].split(". ")[1:3])
        return out_of_memory("The GPU ran out of memory" + f" ({detail})" * bool(detail), activity.text, False) + notes
    if isinstance(error, MemoryError) or "DefaultCPUAllocator: " in str(error):
        return out_of_memory("The host ran out of memory", activity.text, True) + notes
    if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
        return f"{error}\nCheck that run.dir and data.cache_dir are writable folders with free space.{notes}"
    return "The job crashed.\n" + "".join(traceback.format_exception(error)).rstrip()


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
