"""Starts a job's ranks and sees that all of them end.

This takes torchrun's place on one node. It needs no torch and no port, and a failure is one short message.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vidtune.utils.signals import catching_signals

# A rank that is waiting in a collective call cannot act on SIGTERM.
GRACE_SECONDS = 10


class Ending(NamedTuple):
    # 0 if all ranks succeeded, and otherwise that of the first to fail.
    status: int
    rank: int
    # The first signal that asked this process to stop.
    signal: int | None


def run_ranks(command: Sequence[str], environments: Sequence[Mapping[str, str]], inherited: Sequence[int]) -> Ending:
    """Returns once every rank has ended. `inherited` are file descriptors."""
    children: list[subprocess.Popen[bytes]] = []
    with catching_signals() as received:
        try:
            children.extend(subprocess.Popen(command, env=values, pass_fds=inherited) for values in environments)
            statuses = _wait(children, received)
        finally:
            _stop(children)
    status = min((status for status in statuses if status), default=0)
    return Ending(status, statuses.index(status), received[0] if received else None)


def _wait(children: Sequence[subprocess.Popen[bytes]], received: list[int]) -> list[int | None]:
    """A step and a save can take minutes, so ranks that are asked to stop get all the time they need."""
    asked = False
    while None in (statuses := [child.poll() for child in children]) and not any(statuses):
        if received and not asked:
            asked = True
            if received[0] == signal.SIGINT:
                print("\nStopping. A step in progress is finished and saved; Ctrl-C again drops it.", file=sys.stderr)
            for child in children:
                child.terminate()
        for child in children if received.count(signal.SIGINT) > 1 else ():
            child.kill()
        time.sleep(0.05)
    return statuses


def _stop(children: Sequence[subprocess.Popen[bytes]]) -> None:
    for child in children:
        child.terminate()
    deadline = time.monotonic() + GRACE_SECONDS
    for child in children:
        try:
            child.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            child.kill()
            child.wait()


def end_with_parent(parent: int) -> None:
    """For a rank. A parent killed outright cannot stop its job, which would keep its GPUs and its run folder."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(GRACE_SECONDS)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
