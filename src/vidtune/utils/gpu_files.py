"""Whether the machine has a GPU, found without importing torch."""

from __future__ import annotations

from pathlib import Path

DEVICE_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
"""The files through which a process reaches NVIDIA's driver, AMD's, and the GPUs of WSL 2."""


def has_gpu_device_file() -> bool:
    """Whether a GPU driver is loaded and exposed to this process, whatever torch was built for."""
    return any(Path(name).exists() for name in DEVICE_FILES)
