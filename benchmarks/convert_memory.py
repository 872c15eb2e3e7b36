"""Peak host memory of `vidtune convert` on a full-size Wan 1.3B with random weights. Linux only.

    python benchmarks/convert_memory.py SCRATCH

The sources are the two shards of a ZeRO-3 checkpoint, and a scaled fp8 file. Each is converted to both formats, and
every tensor of each result is compared with the source's. It needs 22 GiB of scratch space and 5 GiB of memory.
"""

import argparse
import math
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from vidtune.loading.layouts.wan import original_denoiser_name
from vidtune.loading.parts import bundled
from vidtune.loading.random_weights import DescribedParts
from vidtune.utils.tensor_files import StoredTensors

RANKS = 2
LIMIT_GIB = 2.0
# A new process inherits its parent's peak, so the command is started from this small one. It prints the peak of the
# command's largest process in KiB.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""

Weights = Mapping[str, torch.Tensor]


def write_zero3(folder: Path, weights: Weights, shapes: Mapping[str, torch.Size]) -> None:
    """Write the files of DeepSpeed's ZeRO-3 one rank at a time, which takes far less memory than DeepSpeed would."""
    folder.mkdir()
    shares = {name: math.ceil(shape.numel() / RANKS) for name, shape in shapes.items()}
    length = sum(shares.values())
    for rank in range(RANKS):
        # numpy's zeros take no memory until they are written to, and AdamW's two moments never are.
        flat, first, second = (torch.from_numpy(np.zeros(length, np.float32)) for _ in range(3))
        for name, place in zip(shares, flat.split(list(shares.values())), strict=True):
            values = weights[name].flatten()[rank * len(place) : (rank + 1) * len(place)]
            place[: len(values)] = values
        adamw = {"state": {0: {"exp_avg": first, "exp_avg_sq": second}}}
        optimizer = {"partition_count": RANKS, "optimizer_state_dict": adamw, "fp32_flat_groups": [flat]}
        model = {"module": dict.fromkeys(shapes, torch.empty(0)), "param_shapes": [dict(shapes)]}
        torch.save({"optimizer_state_dict": optimizer}, folder / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
        torch.save(model, folder / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
        del flat, place, optimizer


def quantize(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scale = weight.abs().max() / torch.finfo(torch.float8_e4m3fn).max
    return (weight / scale).to(torch.float8_e4m3fn), scale


def write_fp8(path: Path, weights: Weights) -> None:
    """Write a file in Wan's own names, with every matrix in scaled fp8, as ComfyUI's are."""
    stored = {"scaled_fp8": torch.zeros(2, dtype=torch.float8_e4m3fn)}
    for name, tensor in weights.items():
        key = original_denoiser_name(name)
        if tensor.ndim == 2:
            stored[key], stored[key.removesuffix("weight") + "scale_weight"] = quantize(tensor)
        else:
            stored[key] = tensor
    save_file(stored, path)


def rounded_to_fp8(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.ndim != 2:
        return tensor
    values, scale = quantize(tensor)
    return values.float() * scale


def peak_gib(*arguments: object) -> float:
    command = [sys.executable, "-c", MEASURE, sys.executable, *map(str, arguments)]
    return int(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout) / 2**20


def size_gib(path: Path) -> float:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file()) / 2**30


def convert(source: Path, format: str, weights: Weights, rounding: Callable[[torch.Tensor], torch.Tensor]) -> float:
    """Convert `source`, check and delete the result, and return the peak."""
    out = source.with_name("out")
    started = time.perf_counter()
    peak = peak_gib("-m", "vidtune", "convert", source, "--model", "wan1_3b", "--format", format, "--out", out)
    seconds = time.perf_counter() - started
    written = StoredTensors.open(out.rglob("*.safetensors"))
    for name, tensor in weights.items():
        result = written[original_denoiser_name(name) if format == "comfyui" else name]
        if not torch.equal(result, rounding(tensor).to(result.dtype)):
            sys.exit(f"{name} differs from the source's.")
    sizes = f"{size_gib(source):.2f} GiB to {size_gib(out):.2f} GiB"
    print(f"{source.name} to {format}, {sizes}: a peak of {peak:.2f} GiB, in {seconds:.0f} s", flush=True)
    shutil.rmtree(out)
    return peak


def main(scratch: Path) -> None:
    parts = DescribedParts("benchmark", bundled("architecture", "wan1_3b"))
    model = parts.empty("transformer")
    weights = parts.weights("transformer", model)
    print(
        f"Importing the libraries alone: a peak of {peak_gib('-c', 'import vidtune.jobs.convert'):.2f} GiB", flush=True
    )

    shards, fp8 = scratch / "zero3", scratch / "fp8.safetensors"
    write_zero3(shards, weights, {name: tensor.shape for name, tensor in model.state_dict().items()})
    peaks = [convert(shards, format, weights, lambda tensor: tensor) for format in ("diffusers", "comfyui")]
    shutil.rmtree(shards)
    write_fp8(fp8, weights)
    peaks += [convert(fp8, format, weights, rounded_to_fp8) for format in ("diffusers", "comfyui")]
    if max(peaks) > LIMIT_GIB:
        sys.exit(f"That is above the limit of {LIMIT_GIB} GiB.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("scratch", type=lambda text: Path(text).absolute(), help="a folder for temporary files")
    folder = parser.parse_args().scratch
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        main(Path(temporary))
