"""The limits that a scheduler or a container sets are seen, wherever in the cgroup tree they are."""

import os

import psutil
import pytest

import vidtune
from vidtune.planning.plan import this_machine
from vidtune.utils import allocation

MIB = 2**20
JOB = "system.slice/slurmstepd.scope/job_7"
V1_JOB = "slurm/uid_1000/job_7"


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Make up this process's /proc/self/cgroup, and the files under /sys/fs/cgroup."""

    def make(own, files):
        if own:
            (tmp_path / "own").write_text(own)
        for name, value in files.items():
            (path := tmp_path / "mount" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{value}\n")

    monkeypatch.setattr(allocation, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(allocation, "_CGROUP_MOUNT", tmp_path / "mount")
    return make


@pytest.mark.parametrize(
    ("own", "files"),
    [
        pytest.param(
            f"0::/{JOB}/step_0/user/task_0\n",
            {
                f"{JOB}/step_0/user/task_0/memory.max": "max",
                f"{JOB}/step_0/memory.max": 900 * MIB,
                f"{JOB}/memory.max": 500 * MIB,
                "system.slice/slurmstepd.scope/job_8/memory.max": MIB,
            },
            id="SLURM with v2",
        ),
        pytest.param(
            f"5:cpu,cpuacct:/other\n4:memory:/{V1_JOB}/step_0\n0::/\n",
            {
                f"memory/{V1_JOB}/step_0/memory.limit_in_bytes": 2**63 - 4096,
                f"memory/{V1_JOB}/memory.limit_in_bytes": 500 * MIB,
                "memory/other/memory.limit_in_bytes": MIB,
            },
            id="SLURM with v1",
        ),
        pytest.param("0::/\n", {"memory.max": 500 * MIB}, id="a container with v2"),
        pytest.param("4:memory:/docker/1f\n", {"memory/memory.limit_in_bytes": 500 * MIB}, id="a container with v1"),
    ],
)
def test_the_plan_is_for_the_lowest_memory_limit_above_this_process(cgroups, own, files):
    cgroups(own, files)
    assert this_machine(vidtune.compose()).host_bytes == 500 * MIB


@pytest.mark.parametrize("own", [None, "0::/\n"])
def test_without_a_limit_the_whole_machine_counts(cgroups, own):
    cgroups(own, {"memory.max": "max"})
    assert allocation.memory_limit() == psutil.virtual_memory().total


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        ("0::/pod/a\n", {"pod/a/cpu.max": "max 100000"}, 12),
        ("0::/pod/a\n", {"pod/a/cpu.max": "max 100000", "pod/cpu.max": "250000 100000"}, 3),
        ("0::/pod/a\n", {"pod/a/cpu.max": "6400000 100000"}, 12),
        ("3:cpu,cpuacct:/a\n", {"cpu/a/cpu.cfs_quota_us": -1, "cpu/a/cpu.cfs_period_us": 100000}, 12),
        ("3:cpu,cpuacct:/a\n", {"cpu/a/cpu.cfs_quota_us": 400000, "cpu/a/cpu.cfs_period_us": 100000}, 4),
    ],
)
def test_cores_are_limited_by_affinity_and_by_a_quota(cgroups, monkeypatch, own, files, cores):
    cgroups(own, files)
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(20, 32)), raising=False)
    assert allocation.core_count() == cores


def test_available_memory_is_what_the_cgroup_has_left_with_its_cached_files(tmp_path, monkeypatch):
    files = {
        "own": "0::/\n",
        "memory.max": "1000",
        "memory.current": "900",
        "memory.stat": "anon 650\ninactive_file 250",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(allocation, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(allocation, "_CGROUP_MOUNT", tmp_path)
    assert allocation.available_memory() == 350
