"""The types of GPU that `hardware.gpu` accepts, with the figures that the planner and the MFU metric need."""

from typing import NamedTuple


class GpuSpec(NamedTuple):
    """The memory and the peak speed of one type of GPU."""

    # The usable memory. It is a little under the advertised size where error correction or the driver takes a share.
    gib: float
    # Dense half-precision TFLOPS with fp32 accumulation, from the maker's data sheet.
    teraflops: float
    bf16: bool = True


# A device is recognized by searching its name for these, so a name that contains another must come before it.
GPUS = {
    "b200": GpuSpec(178, 2250),
    "h200": GpuSpec(139.8, 989),
    "h100pcie": GpuSpec(79.1, 756),
    "h100": GpuSpec(79.1, 989),
    "a100": GpuSpec(79.1, 312),
    "l40s": GpuSpec(44.4, 362),
    "a6000": GpuSpec(47.4, 155),
    "a10g": GpuSpec(22.0, 70),
    "rtx5090": GpuSpec(31.3, 209),
    "rtx4090": GpuSpec(23.5, 165),
    "rtx4080": GpuSpec(15.6, 97),
    "rtx4070": GpuSpec(11.6, 58),
    "rtx3090": GpuSpec(23.5, 71),
    "rtx3060": GpuSpec(11.6, 25),
    "v100": GpuSpec(31.7, 125, bf16=False),
    "t4": GpuSpec(14.5, 65, bf16=False),
}
