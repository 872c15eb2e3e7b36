"""The signals that ask a job to stop, and how it puts off stopping until its state is saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# The exit code of a job that can be resumed. It is EX_TEMPFAIL, which schedulers and scripts read as "run it again".
RESUMABLE = 75
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


class Interrupted(KeyboardInterrupt):
    """Raised when the signal with this `number` has stopped a job.

    It is not an `Exception`, so a sweep stops too, rather than treating it as one failed job.
    """

    def __init__(self, number: int, exit_code: int = RESUMABLE) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}.")
        self.number = number
        self.exit_code = exit_code


@contextmanager
def catching_signals() -> Iterator[list[int]]:
    """Yield a list that collects the number of each stop signal, in place of that signal's usual effect.

    Python lets only the main thread set signal handlers. On any other thread the list stays empty.
    """
    received: list[int] = []
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for number in STOP_SIGNALS:
            previous_handlers[number] = signal.signal(number, lambda caught, _: received.append(caught))
    try:
        yield received
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
