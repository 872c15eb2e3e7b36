"""Work done ahead of its use, on threads."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

In = TypeVar("In")
Out = TypeVar("Out")


def prefetch(
    work: Callable[[In], Out], inputs: Iterable[In], ahead: int, threads: int | None = None
) -> Generator[Out, None, None]:
    """`map(work, inputs)`, with up to `ahead` results made while the caller uses the present one."""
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
