"""`hydra/launcher=parallel`. Hydra accepts plugins only from this package, and imports them for every command."""

from collections.abc import Sequence
from dataclasses import dataclass

from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


@dataclass
class ParallelConfig:
    _target_: str = "hydra_plugins.vidtune_parallel.ParallelLauncher"
    gpus: list[str] | None = None
    max_jobs: int | None = None


ConfigStore.instance().store(group="hydra/launcher", name="parallel", node=ParallelConfig, provider="vidtune")


class ParallelLauncher(Launcher):
    def __init__(self, gpus: Sequence[str] | None, max_jobs: int | None) -> None:
        self._gpus, self._max_jobs = gpus, max_jobs

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        from vidtune.launch.parallel_sweep import Pool

        self._pool = Pool(hydra_context, task_function, config, self._gpus, self._max_jobs)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        return self._pool.run(job_overrides, initial_job_idx)
