"""`hydra/launcher=parallel`, which runs a sweep's jobs side by side on this machine, each on its own GPUs.

Each job gets a fork of this process, which goes on to start the job's workers as any single job does. The fork sends
its output and its result back through two pipes.
"""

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
from typing import Self

from hydra.core.utils import JobReturn, JobStatus, filter_overrides, run_job, setup_globals
from hydra.errors import CompactHydraException
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, open_dict

from vidtune.config.redaction import without_secrets
from vidtune.launch.environment import gpu_count
from vidtune.launch.processes import end_with_parent
from vidtune.utils import console
from vidtune.utils.allocation import core_count
from vidtune.utils.signals import Interrupted, catching_signals, stop_signals

# This process has no torch and no threads, so it is safe to fork, and a job's arguments need not be pickled.
_FORK = multiprocessing.get_context("fork")
_DEFAULT_MAX_CPU_JOBS = 4


@dataclass
class _RunningJob:
    number: int
    gpus: list[str]
    process: BaseProcess
    # The file descriptor from which the job's stdout and stderr are read.
    output_pipe: int
    result_pipe: Connection
    # This stays None if the process dies before it sends a result.
    result: JobReturn | None = None
    # What the job has printed since its last newline.
    partial_line: bytes = b""


class JobPool:
    """Starts a sweep's jobs in order, each as soon as enough GPUs are free. Create one with `for_this_machine`.

    Args:
        context: Hydra's context, with which each job's config is composed.
        task: The function that Hydra calls for each job.
        config: The sweep's config, including its `hydra` node.
        gpu_slots: How many jobs each GPU takes at once, by its id in CUDA_VISIBLE_DEVICES. It is empty on a CPU.
        max_jobs: The largest number of jobs that run at once.
    """

    def __init__(
        self, context: HydraContext, task: TaskFunction, config: DictConfig, gpu_slots: Counter[str], max_jobs: int
    ) -> None:
        self._context = context
        self._task = task
        self._config = config
        self._gpu_slots = gpu_slots
        self._max_jobs = max_jobs

    @classmethod
    def for_this_machine(
        cls,
        context: HydraContext,
        task: TaskFunction,
        config: DictConfig,
        gpus: Sequence[str] | None,
        max_jobs: int | None,
    ) -> Self:
        """Create a pool from `hydra.launcher.gpus` and `hydra.launcher.max_jobs`.

        A GPU that is listed twice takes two jobs. By default the pool runs one job on each visible GPU, or without GPUs
        one on each core, up to four.
        """
        if max_jobs is not None and max_jobs < 1:
            raise CompactHydraException(f"Error: hydra.launcher.max_jobs={max_jobs} must be above 0.")
        gpu_slots = Counter(_visible_gpus() if gpus is None else gpus)
        if max_jobs is None:
            max_jobs = gpu_slots.total() or min(_DEFAULT_MAX_CPU_JOBS, core_count())
        return cls(context, task, config, gpu_slots, max_jobs)

    def run(self, jobs: Sequence[Sequence[str]], first_number: int) -> list[JobReturn]:
        """Run one job for each list of overrides, numbered from `first_number`, and return their results in order.

        A signal to stop is passed on to the running jobs and no more are started. Once they have ended, this raises
        Interrupted.
        """
        setup_globals()
        waiting = deque(enumerate(jobs, first_number))
        running: list[_RunningJob] = []
        results: dict[int, JobReturn] = {}
        threads = max(1, core_count() // min(self._max_jobs, len(jobs)))
        signals_forwarded = 0
        with catching_signals() as received:
            while running or (waiting and not received):
                while waiting and not received:
                    number, overrides = waiting[0]
                    started = self._try_to_start(number, overrides, running, threads)
                    if started is None:
                        break
                    waiting.popleft()
                    running.append(started)
                for signal_number in received[signals_forwarded:]:
                    signals_forwarded += 1
                    for job in running:
                        assert job.process.pid is not None
                        os.kill(job.process.pid, signal.SIGTERM if signal_number == signal.SIGPIPE else signal_number)
                for job in _poll(running):
                    running.remove(job)
                    results[job.number] = job.result or _result_of_dead_job(job, quiet=bool(received))
        if received:
            raise Interrupted(received[0])
        return [results[number] for number in sorted(results)]

    def _try_to_start(
        self, number: int, overrides: Sequence[str], running: list[_RunningJob], threads: int
    ) -> _RunningJob | None:
        """Start a job, or return None if it has to wait for others to end."""
        free_slots = self._gpu_slots - Counter(gpu for job in running for gpu in job.gpus)
        if len(running) >= self._max_jobs or (self._gpu_slots and not free_slots):
            return None
        config = self._context.config_loader.load_sweep_config(self._config, list(overrides))
        with open_dict(config):
            config.hydra.job.id = number
            config.hydra.job.num = number
        # A job that wants more GPUs than the pool has gets all of them, and does not wait forever.
        needed = min(config.strategy.processes or config.strategy.context_parallel, len(self._gpu_slots))
        if len(free_slots) < needed:
            return None
        gpus = [gpu for gpu, _ in free_slots.most_common(needed)]

        where = f" on GPU {','.join(gpus)}" if gpus else ""
        console.say(f"[{number}] Starting{where}: {without_secrets(' '.join(filter_overrides(overrides)))}")
        output_reader, output_writer = os.pipe()
        result_reader, result_writer = _FORK.Pipe(duplex=False)
        arguments = (config, gpus, threads, output_writer, result_writer, os.getpid())
        process = _FORK.Process(target=self._run_in_fork, args=arguments)
        process.start()
        # A pipe reports its end only when every process has closed the side that writes.
        os.close(output_writer)
        result_writer.close()
        return _RunningJob(number, gpus, process, output_reader, result_reader)

    def _run_in_fork(
        self, config: DictConfig, gpus: list[str], threads: int, output_pipe: int, result_pipe: Connection, parent: int
    ) -> None:
        # Outside the terminal's process group, the job gets each Ctrl-C only once, from the pool. A second one would
        # make it drop the step that it is saving.
        os.setpgid(0, 0)
        for number in stop_signals():
            signal.signal(number, signal.SIG_DFL)
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output_pipe, stream.fileno())
        end_with_parent(parent)
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, threads // (config.strategy.processes or 1))))
        try:
            result_pipe.send(run_job(self._task, config, "hydra.sweep.dir", "hydra.sweep.subdir", self._context))
        except Interrupted as stop:
            sys.exit(stop.exit_code)


def _poll(running: Sequence[_RunningJob]) -> list[_RunningJob]:
    """Wait briefly for the jobs' results and output, and return the jobs that have ended."""
    result_pipes = [job.result_pipe for job in running if not job.result_pipe.closed]
    output_pipes = [job.output_pipe for job in running]
    ready = wait([*result_pipes, *output_pipes], timeout=0.2)
    ended = []
    for job in running:
        # The result is read first, so that a job whose output has ended has nothing more to give.
        if job.result_pipe in ready:
            with job.result_pipe, contextlib.suppress(EOFError):
                job.result = job.result_pipe.recv()
        elif job.output_pipe in ready:
            chunk = os.read(job.output_pipe, 2**16)
            # At the end of the output, a newline completes the last line.
            _print_output(job, chunk or b"\n")
            if not chunk:
                os.close(job.output_pipe)
                job.process.join()
                ended.append(job)
    return ended


def _print_output(job: _RunningJob, chunk: bytes) -> None:
    """Print each line that `chunk` completes, after the job's number."""
    *lines, job.partial_line = (job.partial_line + chunk).split(b"\n")
    for line in lines:
        if line:
            console.say(f"[{job.number}] {line.decode(errors='replace')}")


def _result_of_dead_job(job: _RunningJob, quiet: bool) -> JobReturn:
    """Return a result for a job that sent none. It counts as an infinite loss, since a failure would end the sweep."""
    if not quiet:
        console.say(f"[{job.number}] Ended with status {job.process.exitcode}, unfinished.")
    return JobReturn(status=JobStatus.COMPLETED, _return_value=math.inf)


def _visible_gpus() -> list[str]:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return [str(index) for index in range(gpu_count())]
    return [gpu for gpu in listed.replace(" ", "").split(",") if gpu not in ("", "-1")]
