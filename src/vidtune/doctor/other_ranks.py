"""Under an outside launcher, each rank first checks its own node. This module shares their findings among them.

They go through the launcher's store and not through a process group, which a rank with a broken driver cannot join.
"""

import dataclasses
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import distributed

from vidtune.distributed.context import DEFAULT_PORT
from vidtune.doctor.checks import DRIVER
from vidtune.doctor.findings import FAILED, PASSED, SKIPPED, WARNING, Finding
from vidtune.doctor.report import package_versions

_WORST_FIRST = (FAILED, SKIPPED, WARNING, PASSED)


class RankFindings(NamedTuple):
    """One rank's findings so far by the names of their checks, and its versions of the packages and of the driver."""

    findings: dict[str, Finding]
    versions: dict[str, str | None]


def meet_other_ranks(launch: int, findings: Mapping[str, Finding]) -> list[RankFindings]:
    """Return every rank's findings, and make the process group of this launch meet in the same place later.

    torchrun's store outlives a worker, and keeps the addresses of the ranks of earlier launches. So each launch uses
    keys of its own.
    """
    os.environ.setdefault("MASTER_PORT", DEFAULT_PORT)
    shared_store, rank, world_size = next(distributed.rendezvous("env://"))
    store = distributed.PrefixStore(f"doctor-{launch}", shared_store)

    def rendezvous(url: str, **options: object) -> Iterator[tuple[distributed.Store, int, int]]:
        yield store, rank, world_size

    distributed.register_rendezvous_handler("doctor", rendezvous)
    os.environ["VIDTUNE_RENDEZVOUS"] = "doctor://"

    driver = findings[DRIVER].values.get("driver") if DRIVER in findings else None
    own = {name: dataclasses.asdict(finding) for name, finding in findings.items()}
    store.set(f"findings-{rank}", json.dumps([own, package_versions() | {"driver": driver}]))
    ranks = []
    for other in range(world_size):
        stored, versions = json.loads(store.get(f"findings-{other}"))
        ranks.append(RankFindings({name: Finding(**fields) for name, fields in stored.items()}, versions))
    return ranks


def worst_findings(ranks: Sequence[RankFindings]) -> dict[str, Finding]:
    """Return each check's worst finding on any rank. All ranks decide from these which checks to skip."""
    worst: dict[str, Finding] = {}
    for rank in ranks:
        for name, finding in rank.findings.items():
            worst[name] = min(worst.get(name, finding), finding, key=lambda one: _WORST_FIRST.index(one.status))
    return worst


def check_other_ranks(ranks: Sequence[RankFindings]) -> Finding:
    """Report the problems that other ranks have and the first has not, since only its findings are printed."""
    first = ranks[0]
    problems: dict[str, list[str]] = {FAILED: [], WARNING: []}
    for number, rank in enumerate(ranks):
        for name, finding in rank.findings.items():
            if finding.status in problems and finding.status != first.findings.get(name, Finding(PASSED, "")).status:
                summary = finding.detail.partition("\n")[0]
                problems[finding.status].append(f"on rank {number}, `{name}`: {summary}")
        for name in sorted(rank.versions.keys() | first.versions.keys()):
            if (version := rank.versions.get(name)) != first.versions.get(name):
                has = f"{name} {version}" if version else f"no {name}"
                problems[WARNING].append(f"rank {number} has {has}, unlike rank 0")
    if problems[FAILED]:
        return Finding(FAILED, "\n".join(problems[FAILED] + problems[WARNING]))
    if problems[WARNING]:
        return Finding(WARNING, "\n".join(problems[WARNING]), "Give every node the same installation and disks.")
    return Finding(PASSED, f"all {len(ranks)} ranks have the same versions, and none has a problem that rank 0 has not")
