"""Whether the machine has a GPU, found without importing torch."""

import shutil
from pathlib import Path

DEVICE_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
"""The files through which a process reaches NVIDIA's driver, AMD's, and the GPUs of WSL 2."""
PCI_DEVICES = Path("/sys/bus/pci/devices")


def has_gpu_device_file() -> bool:
    """Whether a GPU driver is loaded and exposed to this process, whatever torch was built for."""
    return any(Path(name).exists() for name in DEVICE_FILES)


def has_compute_gpu() -> bool:
    """Whether that GPU looks meant for computing. Integrated graphics have AMD's or WSL's file too, but no tools."""
    has_tools = any(map(shutil.which, ("nvidia-smi", "amd-smi", "rocm-smi")))
    return Path(DEVICE_FILES[0]).exists() or (has_tools and has_gpu_device_file())


def has_nvidia_gpu_on_bus() -> bool:
    """Whether the host has a display controller from NVIDIA, which shows even if no driver has loaded."""
    return any(
        (device / "vendor").read_text().strip() == "0x10de" and (device / "class").read_text().startswith("0x03")
        for device in PCI_DEVICES.glob("*")
    )
