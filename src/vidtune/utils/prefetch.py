"""An ordered `map` that works ahead of its consumer, on threads."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

In = TypeVar("In")
Out = TypeVar("Out")


def prefetch(
    work: Callable[[In], Out], inputs: Iterable[In], ahead: int, threads: int | None = None
) -> Generator[Out, None, None]:
    """Yield `work(value)` for each input, in order, making up to `ahead` more results while the caller uses one.

    `threads` defaults to `ahead`. `inputs` is consumed on the caller's thread, and an error in `work` is raised when
    its result is due. Closing the generator cancels the calls that have not started, and waits for the others.
    """
    pool = ThreadPoolExecutor(threads or ahead)
    waiting: deque[Future[Out]] = deque()
    try:
        for value in inputs:
            waiting.append(pool.submit(work, value))
            if len(waiting) > ahead:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
