"""Starts a job's ranks and sees that all of them end.

This takes torchrun's place on one node. It needs no torch and no port, and a failure is one short message.
"""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

# A rank that is waiting in a collective call cannot act on SIGTERM.
GRACE_SECONDS = 10


class Interrupted(KeyboardInterrupt):
    """A signal stopped the job. Not an Exception, so that a sweep stops too."""

    def __init__(self, number: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}.")
        self.exit_code = 128 + number


def run_ranks(command: Sequence[str], environments: Sequence[Mapping[str, str]]) -> int:
    """0 if all succeed. Otherwise the status of the first to fail, once the rest have been stopped."""
    children: list[subprocess.Popen[bytes]] = []
    with _catching_signals() as received:
        try:
            children.extend(subprocess.Popen(command, env=environment) for environment in environments)
            while not received and None in (statuses := [child.poll() for child in children]) and not any(statuses):
                time.sleep(0.05)
        finally:
            _stop(children)
    if received:
        raise Interrupted(received[0])
    return min((status for status in statuses if status), default=0)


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
def _catching_signals() -> Iterator[list[int]]:
    received: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, lambda caught, _: received.append(caught)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def end_with_parent() -> None:
    """For a rank. A parent killed outright cannot stop its job, which would keep its GPUs and its run folder."""

    def watch(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(GRACE_SECONDS)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, args=(os.getppid(),), daemon=True).start()
