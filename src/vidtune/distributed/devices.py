"""Chooses the device on which a process computes, and explains an installation of torch that cannot use the GPUs.

Every job that joins its ranks makes these checks, and `vidtune doctor` reports them.
"""

import os
import subprocess
import warnings

import torch

from vidtune.errors import UserError
from vidtune.utils import console
from vidtune.utils.gpu_files import has_compute_gpu

# The oldest driver for each major version of CUDA, from NVIDIA's page on minor version compatibility.
_OLDEST_DRIVER = {12: 525, 13: 580}
# torch's CUDA 13 builds have no kernels for GPUs below this compute capability, such as the V100. Its 12.6 builds do.
_OLDEST_CAPABILITY_IN_CUDA_13 = (7, 5)
_USE_THE_CPU = "To use the CPU, set CUDA_VISIBLE_DEVICES to nothing."


def select_device(local_rank: int, local_world_size: int) -> torch.device:
    """Return this process's GPU and make it the current one, or return the CPU if torch finds no GPU.

    Raises:
        UserError: If there are GPUs but none for this process, or if torch cannot compute on them.
    """
    gpus = usable_gpu_count()
    if not gpus:
        if problem := why_gpus_are_unused():
            console.warn(problem)
        return torch.device("cpu")
    if local_rank >= gpus:
        raise _too_few_gpus(local_rank, local_world_size, gpus)
    device = torch.device("cuda", local_rank)
    _start_gpu(device)
    return device


def usable_gpu_count() -> int:
    """Return the number of GPUs that torch finds, or raise a `UserError` if the driver does not let it use them."""
    # `device_count` asks NVML, which works with any driver. `is_available` asks CUDA, and warns of what we explain.
    with warnings.catch_warnings(action="ignore"):
        gpus = torch.cuda.device_count()
        if not gpus or torch.cuda.is_available():
            return gpus
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        raise _cannot_start(error) from error
    return gpus


def gpus_are_hidden() -> bool:
    """Return whether the user has asked for the CPU, through `CUDA_VISIBLE_DEVICES`."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def why_gpus_are_unused() -> str:
    """Return a message with advice if the machine has a GPU, torch finds none, and the user has not hidden it."""
    if gpus_are_hidden() or not has_compute_gpu() or torch.cuda.device_count():
        return ""
    if not (torch.version.cuda or torch.version.hip):
        cuda = "cu126" if _driver_is_older_than(_OLDEST_DRIVER[13]) else "cu130"
        return (
            f"This machine has a GPU, but torch {torch.__version__} is built for the CPU alone, so jobs run there.\n"
            f"For an NVIDIA GPU: {_install_command(cuda)}\n"
            f"For an AMD GPU, install a ROCm build. {_USE_THE_CPU}"
        )
    return (
        f"This machine has a GPU driver, but {describe_build()} finds no GPU, so jobs run on the CPU.\n"
        "Check that `nvidia-smi` (or `amd-smi`, with a ROCm build of torch) lists one, and that the scheduler, the "
        f"container and CUDA_VISIBLE_DEVICES give it to this job. {_USE_THE_CPU}"
    )


def describe_build() -> str:
    """Return torch's version and what it was built for, as in "torch 2.13.0 for CUDA 13.0"."""
    if torch.version.hip:
        return f"torch {torch.__version__} for ROCm {torch.version.hip}"
    if torch.version.cuda:
        return f"torch {torch.__version__} for CUDA {torch.version.cuda}"
    return f"torch {torch.__version__} for the CPU"


def driver_version() -> str | None:
    """Return the version of NVIDIA's driver, such as "580.65.06", or None if nvidia-smi does not tell it."""
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        lines = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return None
    return lines[0] if lines and lines[0].partition(".")[0].isdecimal() else None


def _start_gpu(device: torch.device) -> None:
    """Make the GPU the current one and run a kernel on it, which fails if torch has none for its architecture."""
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).add_(1).item()
    except RuntimeError as error:
        if "out of memory" in str(error):
            raise  # Another process has filled the GPU, which the worker explains.
        if "no kernel image" in str(error) or "invalid device function" in str(error):
            raise _no_kernels(device) from error
        raise _cannot_start(error) from error


def _cannot_start(error: Exception) -> UserError:
    driver = driver_version()
    with_driver = f"driver {driver}" if driver else "this driver"
    reason = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
    cuda_major = int((torch.version.cuda or "13").partition(".")[0])
    oldest = _OLDEST_DRIVER.get(cuda_major)

    if torch.version.hip or oldest is None or (driver and not _driver_is_older_than(oldest)):
        advice = (
            "The driver may have been updated without a reboot, another process may have the GPU to itself, or a node "
            "with NVSwitch may lack its fabric manager."
        )
    elif cuda_major == 12 or _driver_is_older_than(_OLDEST_DRIVER[12]):
        advice = f"CUDA {cuda_major} needs driver {oldest} or later. Update the driver."
    else:
        advice = (
            f"CUDA {cuda_major} needs driver {oldest} or later. Update the driver, or install the CUDA 12.6 build, "
            f"which needs {_OLDEST_DRIVER[12]}: {_install_command('cu126')}"
        )
    return UserError(f"{describe_build()} cannot use the GPU with {with_driver}: {reason}.\n{advice}\n{_USE_THE_CPU}")


def _no_kernels(device: torch.device) -> UserError:
    name, capability = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
    if torch.version.hip:
        advice = "Install a ROCm build that supports this GPU."
    elif capability < _OLDEST_CAPABILITY_IN_CUDA_13:
        advice = f"Install the CUDA 12.6 build, which is the one for older GPUs: {_install_command('cu126')}"
    else:
        advice = f"Install a build for a later CUDA, such as: {_install_command('cu130')}"
    return UserError(
        f"{describe_build()} has no kernels for the {name} (compute capability {capability[0]}.{capability[1]}).\n"
        f"{advice}"
    )


def _too_few_gpus(local_rank: int, local_world_size: int, gpus: int) -> UserError:
    # The ranks that vidtune starts itself meet through a file.
    if os.environ.get("VIDTUNE_RENDEZVOUS", "").startswith("file:"):
        return UserError(f"strategy.processes={local_world_size} needs a GPU for each, and there are {gpus}. Lower it.")
    return UserError(
        f"The launcher gave this process LOCAL_RANK={local_rank}, but it sees only {gpus} GPU{'s' * (gpus > 1)}.\n"
        "Start no more ranks on a node than it has GPUs (torchrun's --nproc-per-node, or Accelerate's "
        "--num_processes), and let each see all of them (SLURM's --gpus-per-node, and not --gpus-per-task)."
    )


def _driver_is_older_than(major: int) -> bool:
    driver = driver_version()
    return driver is not None and int(driver.partition(".")[0]) < major


def _install_command(cuda: str) -> str:
    # pip takes any build of the same version as satisfying the requirement, unless it is forced.
    version = torch.__version__.partition("+")[0]
    return f"pip install --force-reinstall torch=={version} --index-url https://download.pytorch.org/whl/{cuda}"
