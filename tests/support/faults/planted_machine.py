"""Faults of a machine or a library, for `vidtune doctor` to find. `$PLANTED` names them, with commas between.

`python planted_machine.py ARGUMENTS` is `vidtune ARGUMENTS` with the faults, if its workers are forks. Fresh
interpreters get them through `in_every_interpreter`.
"""

import ctypes
import os
import sys
import time
from pathlib import Path

from after_import import after_import


def fsdp_averages_gradients():
    """The gradients are half their size, which clipping and Adam hide from the weights."""

    @after_import("vidtune.distributed.fsdp")
    def _(fsdp):
        backward = fsdp.FSDPBackend.backward
        fsdp.FSDPBackend.backward = lambda self, loss: backward(self, loss / self.dist.dp_size)


def fsdp_crashes_on_rank_1():
    @after_import("vidtune.distributed.fsdp")
    def _(fsdp):
        setup = fsdp.FSDPBackend.setup

        def crashing_setup(self):
            if not self.config.strategy.offload:
                if self.dist.rank == 1:
                    ctypes.string_at(0)
                time.sleep(5)  # Rank 0 is busy, so it is stopped by a signal before any collective call fails.
            setup(self)

        fsdp.FSDPBackend.setup = crashing_setup


def all_to_all_is_wrong_on_rank_1():
    @after_import("vidtune.doctor.links")
    def _(links):
        exchange = links.distributed.all_to_all_single

        def wrong_exchange(output, *args):
            exchange(output, *args)
            output[0] += links.distributed.get_rank()

        links.distributed.all_to_all_single = wrong_exchange


def cpu_wheel():
    @after_import("vidtune.utils.gpu_files")
    def _(gpu_files):
        gpu_files.DEVICE_FILES = (os.devnull,)


def old_driver():
    """torch's view of it, on the last rank. The test supplies nvidia-smi."""
    if int(os.environ.get("RANK", "0")) == int(os.environ.get("WORLD_SIZE", "1")) - 1:

        @after_import("vidtune.distributed.devices")
        def _(devices):
            devices.torch.cuda.device_count = lambda: 2


def disks_fail():
    """Syncing a file without a name hangs in the working directory, and crashes the process anywhere else."""
    fsync = os.fsync

    def failing_fsync(descriptor):
        if os.fstat(descriptor).st_nlink:
            return fsync(descriptor)
        print("the file server is not responding", flush=True)
        if Path(f"/proc/self/fd/{descriptor}").readlink().parent == Path.cwd():
            time.sleep(1000)
        return ctypes.string_at(0)

    os.fsync = failing_fsync


def avx512_bf16():
    @after_import("bitsandbytes.functional")
    def _(functional):
        functional.has_avx512bf16 = lambda: print("bitsandbytes finds AVX-512 with bf16") or True


def in_every_interpreter(faults, folder):
    """Write a sitecustomize.py into `folder`, and return the variables that make fresh interpreters plant `faults`."""
    (folder / "sitecustomize.py").write_text("import planted_machine\nplanted_machine.plant()\n")
    folders = [str(folder), str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PLANTED": faults, "PYTHONPATH": os.pathsep.join(folders)}


def plant():
    for name in os.environ["PLANTED"].split(","):
        globals()[name]()


if __name__ == "__main__":
    from vidtune.cli import main

    plant()
    sys.exit(main())
