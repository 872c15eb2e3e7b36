"""Workers get the GPUs, the allocator settings and the share of the cores that suit the machine."""

import os
import platform
import socket
import subprocess
import sys

import pytest
import torch

import ranks
import vidtune
from vidtune.distributed.context import DistContext
from vidtune.launch import environment
from vidtune.utils import allocation, gpu_files


@pytest.fixture
def sixteen_of_128_cores(monkeypatch, tmp_path):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(allocation, "_OWN_CGROUPS", tmp_path / "none")
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)


@pytest.mark.usefixtures("sixteen_of_128_cores")
def test_workers_share_the_allocated_cores(tmp_path):
    assert [worker["OMP_NUM_THREADS"] for worker in environment.worker_environments(4, tmp_path)] == ["4"] * 4


@pytest.mark.usefixtures("sixteen_of_128_cores")
@pytest.mark.parametrize(
    ("others", "variable", "threads"),
    [
        pytest.param([("here", range(16))] * 3, None, [4], id="the same cores"),
        pytest.param([("here", range(16, 32))] * 3, None, [16], id="cores of their own"),
        pytest.param([("here", range(16)), *[("there", range(16))] * 2], None, [8], id="two nodes"),
        pytest.param([("here", range(16))] * 3, "2", [], id="the user's choice"),
    ],
)
def test_the_ranks_of_an_outside_launcher_share_their_cores(monkeypatch, others, variable, threads):
    chosen = []
    if variable:
        monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.setattr(socket, "gethostname", lambda: "here")
    monkeypatch.setattr(DistContext, "all_gather", lambda _, own: [own, *others])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    DistContext.initialize()
    assert chosen == threads


@pytest.mark.slow
@pytest.mark.parametrize(("given", "passed_on"), [({}, "None"), ({"OMP_NUM_THREADS": "1"}, "1")])
def test_one_thread_is_kept_only_if_the_user_asked_torchrun_for_it(tmp_path, given, passed_on):
    script = (
        "import os, pathlib; from vidtune.launch.environment import worker_environments\n"
        "threads = worker_environments(1, pathlib.Path())[0].get('OMP_NUM_THREADS')\n"
        "pathlib.Path(os.environ['RANK']).write_text(f\"{os.environ['OMP_NUM_THREADS']} {threads}\")"
    )
    launch = [*ranks.TORCHRUN, *ranks.ONE_NODE, "--nproc-per-node=2", "--no-python", sys.executable, "-c", script]
    inherited = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    subprocess.run(launch, cwd=tmp_path, env=inherited | given, check=True, timeout=300)
    assert [(tmp_path / rank).read_text() for rank in "01"] == [f"1 {passed_on}"] * 2


@pytest.mark.parametrize(("device_file", "workers"), [("nvidiactl", 4), ("kfd", 4), ("dxg", 4), ("null", 1)])
def test_every_kind_of_gpu_gets_a_worker(tmp_path, monkeypatch, device_file, workers):
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev" / device_file).touch()
    monkeypatch.setattr(gpu_files, "DEVICE_FILES", [f"{tmp_path}{name}" for name in gpu_files.DEVICE_FILES])
    (tmp_path / "torch.py").write_text("class cuda:\n    device_count = lambda: 4")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert environment.process_count(vidtune.compose()) == workers


@pytest.mark.parametrize(
    ("release", "setting"),
    [("6.8.0-45-generic", "expandable_segments:True"), ("5.15.167.4-microsoft-standard-WSL2", None)],
)
def test_expandable_segments_stay_off_under_wsl(tmp_path, monkeypatch, release, setting):
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(platform, "release", lambda: release)
    assert environment.worker_environments(1, tmp_path)[0].get("PYTORCH_CUDA_ALLOC_CONF") == setting


@pytest.mark.parametrize(
    ("gpu", "given", "tuned"),
    [
        (False, {}, True),
        (False, {"GLIBC_TUNABLES": "glibc.rtld.nns=2"}, True),
        (False, {"GLIBC_TUNABLES": "glibc.malloc.arena_max=2"}, False),
        (False, {"MALLOC_MMAP_THRESHOLD_": "65536"}, False),
        (True, {}, False),
        (True, {"CUDA_VISIBLE_DEVICES": ""}, True),
    ],
)
def test_malloc_is_tuned_for_a_cpu_job_unless_the_user_has_tuned_it(tmp_path, monkeypatch, gpu, given, tuned):
    monkeypatch.setattr(os, "environ", given)
    monkeypatch.setattr(gpu_files, "DEVICE_FILES", [tmp_path if gpu else tmp_path / "absent"])
    (variables,) = environment.worker_environments(1, tmp_path)
    tunables = variables.get("GLIBC_TUNABLES", "")
    assert ("glibc.malloc.tcache_count=0" in tunables) == tuned
    assert tunables.startswith(given.get("GLIBC_TUNABLES", ""))


# This allocates and frees as PyTorch does, and counts the places that it was given.
_CHURN = """
import ctypes
libc, tensor, places = ctypes.CDLL(None), ctypes.c_void_p(), set()
for _ in range(20):
    libc.posix_memalign(ctypes.byref(tensor), 64, 2**20)
    places.add(tensor.value >> 19)
    libc.free(tensor)
print(len(places))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="The settings are glibc's.")
def test_a_freed_tensors_place_is_used_again(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": ""})
    (variables,) = environment.worker_environments(1, tmp_path)
    done = subprocess.run([sys.executable, "-S", "-c", _CHURN], env=variables, capture_output=True, check=True)
    assert int(done.stdout) <= 2
