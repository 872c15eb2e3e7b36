"""Runs a sweep's jobs side by side on this machine, each on GPUs of its own."""

import contextlib
import math
import multiprocessing
import os
import signal
import sys
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from hydra.core.utils import JobReturn, JobStatus, filter_overrides, run_job, setup_globals
from hydra.errors import CompactHydraException
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, open_dict

from vidtune.config.changes import without_secrets
from vidtune.launch.launcher import gpu_count
from vidtune.launch.processes import end_with_parent
from vidtune.utils import console
from vidtune.utils.signals import STOP_SIGNALS, Interrupted, catching_signals

# This process has no torch and no threads, so it forks safely, and nothing has to be pickled on the way in.
_FORK = multiprocessing.get_context("fork")


@dataclass
class _Running:
    number: int
    gpus: list[str]
    process: BaseProcess
    output: int
    returned: Connection
    result: JobReturn | None = None
    unfinished_line: bytes = b""


class Pool:
    def __init__(
        self,
        context: HydraContext,
        task: TaskFunction,
        config: DictConfig,
        gpus: Sequence[str] | None,
        max_jobs: int | None,
    ) -> None:
        if max_jobs is not None and max_jobs < 1:
            raise CompactHydraException(f"Error: hydra.launcher.max_jobs={max_jobs} must be above 0.")
        self._context, self._task, self._config = context, task, config
        # A GPU that is listed twice takes two jobs.
        self._gpus = Counter(_visible_gpus() if gpus is None else gpus)
        self._max_jobs = max_jobs or self._gpus.total() or min(4, _cores())

    def run(self, jobs: Sequence[Sequence[str]], first: int) -> list[JobReturn]:
        setup_globals()
        waiting = deque(enumerate(jobs, first))
        running: list[_Running] = []
        results: dict[int, JobReturn] = {}
        threads, passed_on = max(1, _cores() // min(self._max_jobs, len(jobs))), 0
        with catching_signals() as received:
            while running or (waiting and not received):
                while waiting and not received and (job := self._start(*waiting[0], running, threads)):
                    waiting.popleft()
                    running.append(job)
                for number in received[passed_on:]:
                    passed_on += 1
                    for job in running:
                        os.kill(job.process.pid or 0, number)
                for job in _attend(running):
                    running.remove(job)
                    results[job.number] = job.result or _lost(job, quietly=bool(received))
        if received:
            raise Interrupted(received[0])
        return [results[number] for number in sorted(results)]

    def _start(self, number: int, overrides: Sequence[str], running: list[_Running], threads: int) -> _Running | None:
        """None if the job has to wait its turn."""
        free = self._gpus - Counter(gpu for job in running for gpu in job.gpus)
        if len(running) >= self._max_jobs or (self._gpus and not free):
            return None
        config = self._context.config_loader.load_sweep_config(self._config, list(overrides))
        with open_dict(config):
            config.hydra.job.id = config.hydra.job.num = number
        wanted = min(config.strategy.processes or config.strategy.context_parallel, len(self._gpus))
        if len(free) < wanted:
            return None
        gpus = [gpu for gpu, _ in free.most_common(wanted)]
        place = f" on GPU {','.join(gpus)}" if gpus else ""
        console.say(f"[{number}] Starting{place}: {without_secrets(' '.join(filter_overrides(overrides)))}")
        (output, written), (returned, sent) = os.pipe(), _FORK.Pipe(duplex=False)
        process = _FORK.Process(target=self._job, args=(config, gpus, threads, written, sent, os.getpid()))
        process.start()
        os.close(written)
        sent.close()
        return _Running(number, gpus, process, output, returned)

    def _job(
        self, config: DictConfig, gpus: list[str], threads: int, output: int, sent: Connection, parent: int
    ) -> None:
        # Outside the terminal's group it gets each Ctrl-C once, from its parent. A second would drop the step.
        os.setpgid(0, 0)
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output, stream.fileno())
        end_with_parent(parent)
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, threads // (config.strategy.processes or 1))))
        try:
            sent.send(run_job(self._task, config, "hydra.sweep.dir", "hydra.sweep.subdir", self._context))
        except Interrupted as stop:
            sys.exit(stop.exit_code)


def _attend(running: Sequence[_Running]) -> list[_Running]:
    """Passes on what the jobs print, each line under its job's number. Returns those that have ended."""
    results = [job.returned for job in running if not job.returned.closed]
    ready, ended = wait([*results, *(job.output for job in running)], timeout=0.2), []
    for job in running:
        if job.returned in ready:
            with job.returned, contextlib.suppress(EOFError):
                job.result = job.returned.recv()
        elif job.output in ready:
            chunk = os.read(job.output, 2**16)
            *lines, job.unfinished_line = (job.unfinished_line + (chunk or b"\n")).split(b"\n")
            for line in filter(None, lines):
                console.say(f"[{job.number}] {line.decode(errors='replace')}")
            if not chunk:
                os.close(job.output)
                job.process.join()
                ended.append(job)
    return ended


def _lost(job: _Running, quietly: bool) -> JobReturn:
    if not quietly:
        console.say(f"[{job.number}] Ended with status {job.process.exitcode}, unfinished.")
    return JobReturn(status=JobStatus.COMPLETED, _return_value=math.inf)


def _visible_gpus() -> list[str]:
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu for gpu in listed.replace(" ", "").split(",") if gpu not in ("", "-1")]
    return [str(index) for index in range(gpu_count())]


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
