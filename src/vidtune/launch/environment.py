"""Decides how many workers a job starts on this machine, and which environment variables each of them gets."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import psutil

from vidtune.config.schema import Config
from vidtune.launch import cluster
from vidtune.utils.allocation import core_count
from vidtune.utils.gpu_files import has_gpu_device_file
from vidtune.utils.malloc import with_malloc_settings

# Without this, buckets of many sizes would fragment the GPU's memory in ways that the memory plan cannot foresee.
ALLOCATOR_ENVIRONMENT = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
# If another launcher has left these set, they would make a single process wait for ranks that do not exist.
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


def process_count(config: Config) -> int:
    """Return how many workers this process has to start. By default that is one for each GPU, or one on a CPU."""
    if cluster.under_launcher():
        return 1
    return config.strategy.processes or max(1, gpu_count())


def gpu_count() -> int:
    """Return the number of GPUs that a job can use."""
    if not has_gpu_device_file():
        return 0
    # Only torch knows which GPUs it can use, and this process must not import it.
    script = "import torch; print(torch.cuda.device_count())"
    counted = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True)
    # If torch does not import, the job itself will say why.
    return int(counted.stdout.split()[-1]) if counted.returncode == 0 else 0


def worker_environments(processes: int, job_folder: Path) -> list[dict[str, str]]:
    """Return the environment variables of each worker, in the order of their ranks."""
    # Accelerate would read its variables as a second config. Those that conflict with ours have been refused.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("ACCELERATE_")}
    allocator_is_set = "PYTORCH_ALLOC_CONF" in environment or "PYTORCH_CUDA_ALLOC_CONF" in environment
    # On some machines with WSL 2, expandable segments fail with "CUDA driver error: unknown error".
    under_wsl = "microsoft" in platform.release().lower()
    if not allocator_is_set and not under_wsl:
        environment |= ALLOCATOR_ENVIRONMENT
    if not has_gpu_device_file() or environment.get("CUDA_VISIBLE_DEVICES") == "":
        environment = with_malloc_settings(environment)
    if _torchrun_chose_one_thread():
        # One thread would read the weights and take an offloaded optimizer step. The ranks share the cores instead.
        del environment["OMP_NUM_THREADS"]

    if processes == 1:
        if not cluster.under_launcher():
            for name in _RANK_VARIABLES:
                environment.pop(name, None)
        return [environment]

    environment.setdefault("OMP_NUM_THREADS", str(max(1, core_count() // processes)))
    environment["WORLD_SIZE"] = str(processes)
    environment["LOCAL_WORLD_SIZE"] = str(processes)
    # The ranks meet through a file, so jobs that run side by side need no free port.
    environment["VIDTUNE_RENDEZVOUS"] = f"file://{job_folder}/rendezvous"
    return [environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(processes)]


def _torchrun_chose_one_thread() -> bool:
    """Return whether `OMP_NUM_THREADS=1` is torchrun's default, and not a value that the user started it with."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("OMP_NUM_THREADS") != "1":
        return False
    try:
        # This gives the variables that torchrun was started with, without those that it has set since.
        return "OMP_NUM_THREADS" not in psutil.Process(os.getppid()).environ()
    except psutil.Error:
        return False
