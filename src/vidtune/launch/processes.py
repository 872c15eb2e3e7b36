"""Starts a job's ranks as child processes, and makes sure that all of them end.

This takes the place of torchrun on one node. It needs neither torch nor a port, and a failure gives one short message.
"""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vidtune.utils import console
from vidtune.utils.signals import catching_signals

# The time between SIGTERM and SIGKILL. A rank that is waiting in a collective call cannot act on SIGTERM.
_GRACE_SECONDS = 10


class JobExit(NamedTuple):
    """How a job's processes ended."""

    # This is 0 if all ranks succeeded. Otherwise it is the exit status of the first rank to fail, or the lowest if
    # several failed at once. A rank that a signal killed has minus the signal's number.
    status: int
    # The index of the process that had this status.
    rank: int
    # The first signal that asked the parent to stop, if there was one.
    signal: int | None


def run_ranks(command: Sequence[str], environments: Sequence[Mapping[str, str]], inherited: Sequence[int]) -> JobExit:
    """Start `command` once with each environment, and return when every process has ended.

    As soon as one rank fails, the others are stopped. A signal to stop this process reaches the ranks as SIGTERM, and a
    second Ctrl-C kills them. `inherited` lists the file descriptors that stay open in the ranks.
    """
    children: list[subprocess.Popen[bytes]] = []
    with catching_signals(pass_on=True) as received:
        try:
            for environment in environments:
                children.append(subprocess.Popen(command, env=environment, pass_fds=inherited))
            statuses = _wait(children, received)
        finally:
            _stop(children)
    status = min((status for status in statuses if status), default=0)
    return JobExit(status, statuses.index(status), received[0] if received else None)


def end_with_parent(parent: int) -> None:
    """Start a thread that stops this process once its parent, whose process id is `parent`, has died.

    A parent that gets SIGKILL cannot stop its job, which would otherwise keep its GPUs and the lock on its run folder.
    """

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_GRACE_SECONDS)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def _wait(children: Sequence[subprocess.Popen[bytes]], received: list[int]) -> list[int | None]:
    """Wait until all ranks have ended or one has failed, and return their statuses, with None for those still running.

    `received` grows as signals arrive. A step and a checkpoint can take minutes, so ranks that have been asked to stop
    get as much time as they need.
    """
    asked_to_stop = False
    while True:
        statuses = [child.poll() for child in children]
        if None not in statuses or any(statuses):
            return statuses
        if received and not asked_to_stop:
            asked_to_stop = True
            if received[0] == signal.SIGINT:
                console.alert("\nStopping. A step in progress is finished and saved; Ctrl-C again drops it.")
            for child in children:
                child.terminate()
        if received.count(signal.SIGINT) > 1:
            for child in children:
                child.kill()
        time.sleep(0.05)


def _stop(children: Sequence[subprocess.Popen[bytes]]) -> None:
    """Terminate the ranks that are still running, and kill those that outlast the grace period."""
    for child in children:
        child.terminate()
    deadline = time.monotonic() + _GRACE_SECONDS
    for child in children:
        try:
            child.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            child.kill()
            child.wait()
