"""Starts a job's ranks and sees that all of them end.

This takes torchrun's place on one node. It needs no torch and no port, and a failure is one short message.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

# A rank that is waiting in a collective call cannot act on SIGTERM.
GRACE_SECONDS = 10
# EX_TEMPFAIL, which schedulers and scripts read as "run it again".
RESUMABLE = 75
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


class Interrupted(KeyboardInterrupt):
    """A signal stopped the job. Not an Exception, so that a sweep stops too."""

    def __init__(self, number: int, exit_code: int = RESUMABLE) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}.")
        self.number, self.exit_code = number, exit_code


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


@contextmanager
def catching_signals() -> Iterator[list[int]]:
    """Within it, a signal to stop is only added to the list."""
    received: list[int] = []
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, lambda caught, _: received.append(caught)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def end_with_parent(parent: int) -> None:
    """For a rank. A parent killed outright cannot stop its job, which would keep its GPUs and its run folder."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(GRACE_SECONDS)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
