"""Has the job started again with the next settings, if those that vidtune chose run out of memory or do not compile.

The job cannot recover in its own processes: when one rank fails, the others are left in a collective call that never
ends. So it leaves a request for its parent (`runs/attempts.py`) and ends, and the parent starts new workers.
"""

import contextlib
import json
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from torch import distributed

from vidtune.distributed.context import DistContext
from vidtune.errors import is_out_of_memory
from vidtune.planning.spare import Overrides
from vidtune.runs.attempts import AFTER_FAILURE, IF_KILLED, Attempt
from vidtune.utils import torch_compat
from vidtune.utils.console import activity

_POLL_SECONDS = 1
# How long a rank waits for the others to hear of a request, before it ends without them.
_WAIT_SECONDS = 120
_REQUEST_KEY, _HEARD_KEY = "vidtune-request", "vidtune-heard"


class Fallback:
    """One rank's means to ask for another attempt.

    Args:
        dist: The job's ranks.
        folder: Where the parent looks for requests. Without it, as in a job that has no parent, errors are only raised.
        attempt: The present attempt, if there has been an earlier one.
        own_parent: Whether each rank has a parent of its own, as under torchrun. No parent can then stop the other
            ranks, so they pass the request on through the store at which they met.

    Attributes:
        leaner: The settings to try after running out of memory, or None. An empty tuple means the user's own.
        uncompiled: The settings to try after compiling has failed, likewise.
    """

    def __init__(
        self, dist: DistContext, folder: Path | None = None, attempt: Attempt | None = None, own_parent: bool = False
    ) -> None:
        self.attempt = attempt
        self.leaner: Overrides | None = None
        self.uncompiled: Overrides | None = None
        self._dist = dist
        self._folder = folder
        self._own_parent = own_parent
        self._store: distributed.Store | None = None
        self._leaving = threading.Lock()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """End this rank as soon as another asks for a new attempt, whatever it is waiting for."""
        world = distributed.group.WORLD
        if not (self._own_parent and world and (self.leaner is not None or self.uncompiled is not None)):
            yield
            return
        # A client of its own is not held up by the main thread's calls to the store.
        self._store = world.get_group_store().clone()  # type: ignore[attr-defined]
        done = threading.Event()
        listener = threading.Thread(target=self._listen, args=(self._store, done), daemon=True)
        listener.start()
        try:
            yield
        finally:
            done.set()
            listener.join()  # If another rank has ended for a new attempt, the listener ends this one too.

    @contextlib.contextmanager
    def on_failure(self) -> Iterator[None]:
        """Ask for another attempt if the block fails in a way that other settings may avoid."""
        try:
            yield
        except Exception as error:
            if self._folder and (request := self._request_after(error)):
                if self._own_parent:
                    self._leave(request)
                with contextlib.suppress(OSError):  # The job's own error matters more than a full TMPDIR.
                    request.write(self._folder / AFTER_FAILURE)
            raise

    @contextlib.contextmanager
    def if_killed(self) -> Iterator[None]:
        """Ask for another attempt if the block gets a rank killed, which is how a CPU usually runs out of memory."""
        dist = self._dist
        stops_all_ranks = dist.world_size == 1 or not self._own_parent
        can_ask = dist.device.type == "cpu" and dist.rank == 0 and stops_all_ranks
        if not (self._folder and can_ask) or self.leaner is None:
            yield
            return
        reason = "The rehearsal was killed, most likely because the host ran out of memory"
        with contextlib.suppress(OSError):  # A full TMPDIR must not fail a job that may well fit.
            self._request(self.leaner, reason).write(self._folder / IF_KILLED)
        yield  # There is no `finally`, because an error here may come from the death of another rank.
        (self._folder / IF_KILLED).unlink(missing_ok=True)

    def _request_after(self, error: Exception) -> Attempt | None:
        causes = list(_causes(error))
        # The leaner settings of a job on a GPU would not help a full host, and some of them need more of its memory.
        places = [True] if self._dist.device.type == "cuda" else [True, False]
        if self.leaner is not None and any(is_out_of_memory(cause, on_gpu) for cause in causes for on_gpu in places):
            return self._request(self.leaner, f"Memory ran out while {activity.text}")
        if self.uncompiled is not None:
            for cause in causes:
                if isinstance(cause, torch_compat.compile_error_type()):
                    first_line = str(cause).strip().partition("\n")[0]
                    return self._request(self.uncompiled, f"Compiling failed ({first_line})")
        return None

    def _request(self, overrides: Overrides, reason: str) -> Attempt:
        return Attempt(self.attempt.number + 1 if self.attempt else 1, list(overrides), reason)

    def _listen(self, store: distributed.Store, done: threading.Event) -> None:
        # The store is gone if its host has failed in some other way, which the main thread reports.
        with contextlib.suppress(distributed.DistError):
            while not done.wait(_POLL_SECONDS):
                if store.check([_REQUEST_KEY]):
                    self._leave(Attempt(*json.loads(store.get(_REQUEST_KEY))))

    def _leave(self, request: Attempt) -> NoReturn:
        """Give every rank's parent the same request, which is the first that any rank has made, and end the process."""
        assert self._folder is not None
        with self._leaving:
            if store := self._store:
                request = Attempt(*json.loads(store.compare_set(_REQUEST_KEY, "", json.dumps(request))))
            request.write(self._folder / AFTER_FAILURE)
            # The first rank may be the store's host, so none ends until all have heard.
            with contextlib.suppress(distributed.DistError):
                heard = store.add(_HEARD_KEY, 1) if store else 1
                deadline = time.monotonic() + _WAIT_SECONDS
                while store and heard < self._dist.world_size and time.monotonic() < deadline:
                    time.sleep(_POLL_SECONDS / 10)
                    heard = store.add(_HEARD_KEY, 0)
            # An exception would be printed as the job's error, and could not reach a main thread that is waiting.
            os._exit(1)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__
