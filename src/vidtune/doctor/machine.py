"""The doctor's checks of one process's installation and hardware.

Each returns a `Finding`, or raises. The caller reports an exception as the check's failure.
"""

import importlib.metadata
import importlib.util
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from vidtune.denoiser.attention import choose_kernel, library_is_installed
from vidtune.denoiser.compile import has_compiler, prepare_compiler
from vidtune.denoiser.precision import DTYPE_NAMES
from vidtune.distributed.devices import describe_build, driver_version, gpus_are_hidden, why_gpus_are_unused
from vidtune.doctor.findings import FAILED, PASSED, SKIPPED, WARNING, Finding
from vidtune.errors import UserError, import_extra
from vidtune.memory.offload import CopyStream, pinned
from vidtune.utils import randomness
from vidtune.utils.files import free_space
from vidtune.utils.gpu_files import has_nvidia_gpu_on_bus
from vidtune.utils.modules import relative_error

_NEEDS_A_GPU = Finding(SKIPPED, "needs a GPU")
# Wan's heads are 128 wide, and the other families' 64. The number of tokens is no multiple of a kernel's tile.
_ATTENTION_SHAPES = ((2, 4, 333, 64), (1, 2, 333, 128))
# The relative error that rounding may cause in one kernel. In half precision, PyTorch's on a CPU has an eighth of it.
_KERNEL_LIMITS = {"fp32": 1e-4, "fp16": 4e-3, "bf16": 3e-2}

_PINNED_BYTES = 2**28
_DISK_BLOCK_BYTES = 2**24
_DISK_BLOCKS = 16
_DISK_SECONDS = 5
# At this speed, a full checkpoint of a 14B model takes half an hour, which is the default time between checkpoints.
_SLOW_DISK_MB_PER_SECOND = 100


def has_bf16(device: torch.device) -> bool:
    """Return whether the device computes in bf16. Every CPU does, if slowly."""
    return device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)


def check_torch_build() -> Finding:
    """Fail if the machine has a GPU that this build of torch does not find."""
    if problem := why_gpus_are_unused():
        detail, _, remedy = problem.partition("\n")
        return Finding(FAILED, detail, remedy)
    if not torch.cuda.device_count() and not gpus_are_hidden() and has_nvidia_gpu_on_bus():
        remedy = "Load the driver, which a new kernel may lack, or give the GPU to this container, as with --gpus all."
        return Finding(WARNING, "the host has an NVIDIA GPU, but its driver cannot be reached from here", remedy)
    return Finding(PASSED, describe_build(), values={"cuda": torch.version.cuda, "hip": torch.version.hip})


def describe_devices(device: torch.device) -> Finding:
    """Describe the driver and the GPUs. `select_device`, which gave `device`, has already refused a broken driver."""
    if device.type != "cuda":
        capability = torch.backends.cpu.get_cpu_capability()
        return Finding(PASSED, f"no GPU is in use, so the checks run on the CPU ({capability})", values={"gpus": []})
    gpus = []
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        gpus.append(f"{gpu.name} ({gpu.total_memory / 2**30:.1f} GiB, compute capability {gpu.major}.{gpu.minor})")
    driver = driver_version()
    listing = ", ".join(f"{gpus.count(gpu)} × {gpu}" for gpu in dict.fromkeys(gpus))
    return Finding(PASSED, f"{listing}; driver {driver or 'unknown'}", values={"gpus": gpus, "driver": driver})


def check_package(name: str, module: str, extra: str) -> Finding:
    """Import an optional package, if it is installed. The runs that use it then show whether it computes correctly."""
    if not importlib.util.find_spec(name):
        return Finding(SKIPPED, f"{name} is not installed", f"pip install {name}, or vidtune's [{extra}] extra")
    import_extra(module, extra)
    return Finding(PASSED, f"version {importlib.metadata.version(name)} imports")


def check_attention(name: str, device: torch.device) -> Finding:
    """Compare a kernel's output and gradients with the definition of attention, computed in fp64 on the CPU."""
    if device.type != "cuda" and name != "flash":
        return _NEEDS_A_GPU
    installed = library_is_installed(name)
    if installed is False:
        return Finding(SKIPPED, f"{name} is not installed", f"speed.attention={name} prints the command to install it")

    dtype = torch.float32 if device.type != "cuda" else torch.bfloat16 if has_bf16(device) else torch.float16
    errors = []
    for shape in _ATTENTION_SHAPES:
        try:
            kernel = choose_kernel(name, shape, dtype, device).kernel
        except UserError as refusal:
            if installed:
                return Finding(WARNING, str(refusal), f"Install {name} again for this torch and GPU, or uninstall it.")
            before_ampere = device.type == "cuda" and not has_bf16(device)  # Flash and cuDNN need Ampere or later.
            if before_ampere or "No available kernel" in str(refusal) or "No viable backend" in str(refusal):
                return Finding(SKIPPED, "PyTorch has no such kernel for this device")
            remedy = (
                "speed.attention=auto avoids it. Check that LD_LIBRARY_PATH has no other CUDA or cuDNN than torch's."
            )
            return Finding(WARNING, str(refusal), remedy)
        inputs = torch.randn(4, *shape, generator=randomness.generator("attention")).to(dtype)
        errors.append(_gradient_error(kernel, _attention_by_definition, inputs.to(device)))
    return _judge(errors, dtype, "the output and the gradients")


def check_compiler(device: torch.device) -> Finding:
    """Compile a small function with its backward pass, and compare it with the same function uncompiled."""
    if not has_compiler():
        return Finding(SKIPPED, "there is no C++ compiler, which only speed.compile needs", "install g++")
    prepare_compiler()

    def modulated_norm(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.layer_norm(x, x.shape[-1:]) * (1 + scale)

    inputs = torch.randn(3, 32, 64, generator=randomness.generator("compiler")).to(device)
    error = _gradient_error(torch.compile(modulated_norm, fullgraph=True), modulated_norm, inputs)
    return _judge([error], torch.float32, "a compiled function and its gradients")


def check_pinned_memory(device: torch.device) -> Finding:
    """Copy data to the GPU and back as CPU offload does, through pinned memory and on a stream of its own."""
    return copy_through_pinned_memory(device) if device.type == "cuda" else _NEEDS_A_GPU


def copy_through_pinned_memory(device: torch.device, size: int = _PINNED_BYTES) -> Finding:
    """Time copies of `size` bytes to `device` and back, and check that the bytes arrive."""
    sent, returned = (pinned((size // 4,), torch.int32, device) for _ in range(2))
    torch.arange(len(sent), out=sent)
    returned.fill_(-1)
    on_device = torch.empty(sent.shape, dtype=sent.dtype, device=device)
    stream = CopyStream(device)

    def gb_per_second(target: torch.Tensor, source: torch.Tensor) -> float:
        started = time.perf_counter()
        stream.wait(stream.copy([(target, source)]))
        on_device[0].item()  # This waits for the compute stream, and so for the copy.
        return round(size / 1e9 / (time.perf_counter() - started), 1)

    to_device = max(gb_per_second(on_device, sent) for _ in range(3))
    to_host = max(gb_per_second(returned, on_device) for _ in range(3))
    if not torch.equal(returned, sent):
        return Finding(FAILED, "data that was copied to the GPU and back has changed", "Have the machine tested.")
    values = {"to_gpu_gb_per_second": to_device, "to_host_gb_per_second": to_host}
    return Finding(PASSED, f"{to_device} GB/s to the GPU, {to_host} GB/s back", values=values)


def check_disk(folder: Path) -> Finding:
    """Time writing and reading a file on the disk that holds `folder`, which is not created if it does not exist."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    try:
        write_speed, read_speed, intact = _write_and_read(existing)
    except OSError as error:
        return Finding(FAILED, f"{folder} cannot be written: {error.strerror}")
    if not intact:
        return Finding(FAILED, f"a file in {existing} changed between writing and reading it")

    free_gib = round(free_space(folder) / 2**30, 1)
    detail = f"{folder}: writes {write_speed} MB/s, reads {read_speed} MB/s, {free_gib} GiB free"
    values = {"write_mb_per_second": write_speed, "read_mb_per_second": read_speed, "free_gib": free_gib}
    if min(write_speed, read_speed) < _SLOW_DISK_MB_PER_SECOND:
        return Finding(WARNING, detail, "Put run.dir and data.cache_dir on a faster disk, or expect to wait.", values)
    return Finding(PASSED, detail, values=values)


def _write_and_read(folder: Path) -> tuple[int, int, bool]:
    """Return the speeds of writing and of reading in MB/s, and whether the bytes that were read are those written."""
    block = os.urandom(_DISK_BLOCK_BYTES)  # A file system could compress anything else.
    # The file has no name, so that it disappears even if this process is killed.
    with tempfile.TemporaryFile(dir=folder) as file:
        blocks, started = 0, time.perf_counter()
        while blocks < _DISK_BLOCKS and time.perf_counter() - started < _DISK_SECONDS:
            file.write(block)
            file.flush()
            os.fsync(file.fileno())
            blocks += 1
        writing = time.perf_counter() - started

        if sys.platform == "linux":
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # Or the page cache would be measured.
        file.seek(0)
        started = time.perf_counter()
        matches = [file.read(len(block)) == block for _ in range(blocks)]
        reading = time.perf_counter() - started
    megabytes = blocks * len(block) / 1e6
    return round(megabytes / writing), round(megabytes / reading), all(matches)


def _attention_by_definition(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    return (query @ key.mT / query.shape[-1] ** 0.5).softmax(-1) @ value


def _gradient_error(
    function: Callable[..., torch.Tensor], definition: Callable[..., torch.Tensor], inputs: torch.Tensor
) -> float:
    """Return the largest relative error of a function's output and gradients, against `definition` in fp64 on the CPU.

    The rows of `inputs` are the function's arguments, and then the gradient of its output.
    """

    def evaluate(function: Callable[..., torch.Tensor], inputs: torch.Tensor) -> list[torch.Tensor]:
        arguments = [row.clone().requires_grad_() for row in inputs[:-1]]
        output = function(*arguments)
        return [output.detach(), *torch.autograd.grad(output, arguments, inputs[-1])]

    return max(map(relative_error, evaluate(function, inputs), evaluate(definition, inputs.cpu().double())))


def _judge(errors: list[float], dtype: torch.dtype, what: str) -> Finding:
    error, name = max(errors), DTYPE_NAMES[dtype]
    limit = _KERNEL_LIMITS[name]
    if error > limit:
        return Finding(FAILED, f"{what} are off by {error:.1e} in {name} (limit {limit:.0e})")
    detail = f"{what} are within {error:.0e} in {name} (limit {limit:.0e})"
    return Finding(PASSED, detail, values={"error": error, "limit": limit})
