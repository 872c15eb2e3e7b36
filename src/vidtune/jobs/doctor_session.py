"""`Session`, which gives each of the doctor's checks its device or its ranks, and calls its function."""

import functools
import os
from pathlib import Path

import torch

from vidtune.config.schema import Config
from vidtune.distributed.context import DistContext
from vidtune.distributed.devices import select_device
from vidtune.doctor import checks, links, machine
from vidtune.doctor.checks import Check
from vidtune.doctor.findings import FAILED, PASSED, SKIPPED, WARNING, Finding, Journal, skipped_for_needs
from vidtune.doctor.other_ranks import check_other_ranks, meet_other_ranks, worst_findings
from vidtune.errors import UserError
from vidtune.jobs.doctor_training import Miniature

# A machine without a GPU tries the strategies on this many processes.
_RANKS_ON_A_CPU = 2


class Session:
    """One worker's state, for checks that are either all for one process or all `on_ranks`."""

    def __init__(self, config: Config, journal: Journal, launch: int, on_ranks: bool, under_launcher: bool) -> None:
        self._config = config
        self._folder = journal.folder
        self._on_ranks = on_ranks
        self._local_rank = int(os.environ.get("LOCAL_RANK", "0"))
        self._launched_ranks = int(os.environ["WORLD_SIZE"]) if under_launcher else None
        self._group: DistContext | None = None
        # All ranks must skip the same checks, so these are the same on each of them.
        self._findings = journal.findings()

        if not on_ranks:
            # The libraries must take this process to be alone with its GPU, although a launcher has started others.
            for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
                os.environ.pop(name, None)
            return
        if under_launcher:
            self._ranks = meet_other_ranks(launch, self._findings)
            self._findings = worst_findings(self._ranks)
        # The first time, joining is part of the check of the links. After a crash, it is part of starting.
        if checks.LINKS in self._findings and self._findings[checks.LINKS].status in (PASSED, WARNING):
            self._group = DistContext.initialize()

    def perform(self, check: Check) -> Finding:
        """Perform or skip a check. If the ranks perform it together, each of them gets the first rank's finding."""
        # After a crash, some ranks may have recorded one more check than the others.
        finding = self._findings.get(check.name) or skipped_for_needs(check, self._findings) or self._call(check)
        if self._group:
            finding = self._group.from_first_rank(finding)
        assert finding is not None
        self._findings[check.name] = finding
        return finding

    def wait_for_ranks(self) -> None:
        """Wait until all ranks have got here, if they have joined."""
        if self._group:
            self._group.barrier()

    def _call(self, check: Check) -> Finding | None:
        name = check.name
        if check.overrides:
            return self._miniature.train_and_compare(check)
        if name in checks.PACKAGES:
            return machine.check_package(name, *checks.PACKAGES[name])
        if name in checks.KERNELS:
            return machine.check_attention(checks.KERNELS[name], self._dist.device)
        others = {
            checks.LIBRARIES: lambda: Finding(PASSED, "torch, diffusers and the other dependencies import"),
            checks.TORCH_BUILD: machine.check_torch_build,
            checks.DRIVER: self._check_driver,
            checks.MEMORY_PLAN: lambda: self._miniature.check_memory_plan(),
            checks.COMPILER: lambda: machine.check_compiler(self._dist.device),
            checks.PINNED_MEMORY: lambda: machine.check_pinned_memory(self._dist.device),
            checks.RUNS_DISK: lambda: self._check_disk(Path("outputs").absolute()),
            checks.CACHE_DISK: lambda: self._check_disk(Path(str(self._config.data.cache_dir))),
            checks.LINKS: lambda: links.check_links(self._dist),
            checks.OTHER_RANKS: lambda: check_other_ranks(self._ranks),
        }
        return others[name]()

    @functools.cached_property
    def _dist(self) -> DistContext:
        if not self._on_ranks:
            return DistContext(select_device(self._local_rank, 1))
        self._group = self._group or DistContext.initialize()
        return self._group

    @functools.cached_property
    def _miniature(self) -> Miniature:
        return Miniature(self._folder, self._dist, self._findings[checks.DRIVER].values["ranks"])

    def _check_driver(self) -> Finding:
        """Start the GPU as a job does. The finding also holds the number of ranks for the checks that follow."""
        try:
            device = self._dist.device
        except UserError as error:
            detail, _, remedy = str(error).partition("\n")
            return Finding(FAILED, detail, remedy)
        finding = machine.describe_devices(device)
        finding.values["ranks"] = self._launched_ranks or torch.cuda.device_count() or _RANKS_ON_A_CPU
        return finding

    def _check_disk(self, folder: Path) -> Finding:
        if self._local_rank:
            return Finding(SKIPPED, "the first rank of each node checks its disks")
        return machine.check_disk(folder)
