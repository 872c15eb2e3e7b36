"""The signals that ask a job to stop, and how it puts off stopping until its state is saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# The exit code of a job that can be resumed. It is EX_TEMPFAIL, which schedulers and scripts read as "run it again".
RESUMABLE = 75
# A terminal sends the first three. Schedulers send the rest: submitit, for example, warns with SIGUSR2.
_STOP_SIGNALS = (
    signal.SIGINT,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGXCPU,
)

# The list of each `catching_signals` block that is active.
_collectors: list[list[int]] = []
_pipe_closed = False


class Interrupted(KeyboardInterrupt):
    """Raised when the signal with this `number` has stopped a job. SIGPIPE stands for output that nobody reads.

    It is not an `Exception`, so a sweep stops too, rather than treating it as one failed job.
    """

    def __init__(self, number: int, exit_code: int = RESUMABLE) -> None:
        cause = "a closed output pipe" if number == signal.SIGPIPE else signal.Signals(number).name
        super().__init__(f"Stopped by {cause}.")
        self.number = number
        self.exit_code = exit_code


def stop_signals() -> list[signal.Signals]:
    """Return the signals that stop this process. SIGHUP is not among them if `nohup` has turned it off."""
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in _STOP_SIGNALS if not (under_nohup and number == signal.SIGHUP)]


@contextmanager
def catching_signals(pass_on: bool = False) -> Iterator[list[int]]:
    """Yield a list that collects the number of each stop signal, in place of that signal's usual effect.

    Python lets only the main thread set signal handlers. On any other thread the list gets no signals.

    Args:
        pass_on: Whether handlers that the calling program had installed get their signals once the block has ended.
            That is how submitit comes to requeue a job after it has been saved.
    """
    received: list[int] = [signal.SIGPIPE] if _pipe_closed else []
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for number in stop_signals():
            previous_handlers[number] = signal.signal(number, lambda caught, _: received.append(caught))
    _collectors.append(received)
    try:
        yield received
    finally:
        _collectors[:] = [collector for collector in _collectors if collector is not received]
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
    for number, handler in previous_handlers.items():
        if pass_on and number in received and callable(handler) and handler is not signal.default_int_handler:
            handler(number, None)


def note_closed_pipe() -> None:
    """Add SIGPIPE to the list of every `catching_signals` block, now and later, because the output has no reader.

    The real SIGPIPE stays ignored, as Python leaves it, since any socket that closes would send it too.
    """
    global _pipe_closed
    if not _pipe_closed:
        _pipe_closed = True
        for collector in _collectors:
            collector.append(signal.SIGPIPE)
