"""Registers `hydra/launcher=parallel`, which `vidtune.launch.parallel_sweep` implements.

Hydra accepts plugins only from the `hydra_plugins` package. It imports all of them for every command of every Hydra
program, so this module imports nothing from vidtune until a sweep uses it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


@dataclass
class ParallelConfig:
    """The `hydra.launcher.*` keys, which are the arguments of `ParallelLauncher`."""

    _target_: str = "hydra_plugins.vidtune_parallel.ParallelLauncher"
    gpus: list[str] | None = None
    max_jobs: int | None = None


ConfigStore.instance().store(group="hydra/launcher", name="parallel", node=ParallelConfig, provider="vidtune")


class ParallelLauncher(Launcher):
    """A Hydra launcher that runs a sweep's jobs side by side on this machine, each on its own GPUs.

    Args:
        gpus: The GPUs to use, or None for all that are visible. A GPU that is listed twice takes two jobs.
        max_jobs: The largest number of jobs that run at once. None means one for each entry of `gpus`, or without GPUs
            one for each core, up to four.
    """

    def __init__(self, gpus: Sequence[str] | None, max_jobs: int | None) -> None:
        self._gpus = gpus
        self._max_jobs = max_jobs

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        """Find the GPUs and create the pool. Hydra calls this once, before the first `launch`."""
        from vidtune.launch.parallel_sweep import JobPool

        self._pool = JobPool.for_this_machine(hydra_context, task_function, config, self._gpus, self._max_jobs)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        """Run one batch of jobs to their end, and return their results in the order of `job_overrides`."""
        return self._pool.run(job_overrides, initial_job_idx)
