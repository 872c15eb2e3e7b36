"""The child process: runs the job that `launch` described in a folder, and leaves any error there."""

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

from vidtune import cluster
from vidtune.config.values import read_yaml
from vidtune.errors import UserError
from vidtune.files import read_json, write_text
from vidtune.processes import end_with_parent


def main(folder: Path) -> int:
    # Ctrl-C reaches the parent too, which passes it on as SIGTERM. Exiting by exception removes half-written files.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    end_with_parent()
    # Importing torchao, which diffusers does if it is installed, reports kernels for other GPUs as failures.
    for name in ("torchao", "torch.utils._pytree", "diffusers.quantizers.torchao.torchao_quantizer"):
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)
    request = read_json(folder / "request.json")
    sys.path += request["import_dirs"]
    try:
        job = importlib.import_module(f"vidtune.jobs.{request['verb']}")
        gc.freeze()  # Jobs collect garbage to free their models, and need not walk the libraries each time.
        answer = job.run(read_yaml(folder / "config.yaml"), **request["with"])
        if os.environ.get("RANK", "0") == "0":
            write_text(folder / "answer.json", json.dumps(answer or {}))
    except Exception as error:
        write_text(folder / f"error-{time.time_ns()}", _describe(error))
        if "TORCHELASTIC_ERROR_FILE" in os.environ:
            # Under torchrun, report before the other ranks can notice and fail in turn.
            cluster.report(_describe(error))
        sys.stdout.flush()
        # An orderly exit would wait for collective calls that the other ranks will never make.
        os._exit(1)
    importlib.import_module("vidtune.backends.world").leave()
    return 0


def _describe(error: Exception) -> str:
    if isinstance(error, UserError):
        return str(error)
    if type(error).__name__ == "OutOfMemoryError":
        return (
            f"The GPU ran out of memory: {'. '.join(str(error).split('. ')[1:3])}.\n"
            "Try select=lora, precision=fp8 or nf4, train.micro_batch=1, or a smaller data.size or data.frames."
        )
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EACCES, errno.EROFS, errno.ENOTDIR):
        return f"{error}\nCheck that run.dir and data.cache_dir are writable folders with free space."
    return "The job crashed.\n" + "".join(traceback.format_exception(error)).rstrip()


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
