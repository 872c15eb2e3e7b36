"""TODO"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# EX_TEMPFAIL, which schedulers and scripts read as "run it again".
RESUMABLE = 75
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


class Interrupted(KeyboardInterrupt):
    """A signal stopped the job. Not an Exception, so that a sweep stops too."""

    def __init__(self, number: int, exit_code: int = RESUMABLE) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}.")
        self.number, self.exit_code = number, exit_code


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
