"""Trains randomly drawn jobs, and fails if the memory plan of any is more than 5% too low or 15% too high.

    python benchmarks/planned_memory.py 3024-3039

Each seed gives one job, which runs from the command line as a user's would: from a video file and an empty cache,
through the rehearsal, validation and checkpoints, to the export. The peaks are those of its first rank.

On a CPU the plan is compared with the peak resident memory. On a GPU the jobs are larger, and it is compared with the
peak of the tensors and of the memory that PyTorch reserved. Host memory is then printed too, but cannot fail the
comparison, because most of its plan is a fixed allowance for the CUDA libraries.
"""

import argparse
import importlib.util
import json
import os
import random
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from workloads import PRESETS, Workload, python, write_clip

from vidtune.utils import console
from vidtune.utils.allocation import core_count

LOWEST, HIGHEST = -0.05, 0.15
# The name of each peak in result.json.
PEAKS = {"tensors": "gpu_peak_gib", "reserved": "gpu_reserved_gib", "host": "host_peak_gib"}
_EXTRAS = {"precision=fp8": "torchao", "precision=nf4": "bitsandbytes", "memory.optimizer=8bit": "bitsandbytes"}
_EXTRAS |= {f"strategy=zero{stage}": "deepspeed" for stage in (1, 2, 3)}


class Job(NamedTuple):
    workload: Workload
    settings: list[str]

    def __str__(self) -> str:
        model = self.workload
        size = "×".join(map(str, model.bucket))
        vae = f", VAE {model.vae_width} wide" if model.vae_width else ""
        return f"{model.family}, {model.layers} × {model.width} wide{vae}, {size}: {' '.join(self.settings)}"

    def overrides(self, folder: Path) -> list[str]:
        """Write the model and the clips under `folder`, and return the job's command line."""
        chosen = dict(text.split("=", 1) for text in self.workload.overrides(folder))
        del chosen["validation.enabled"], chosen["train.condition_dropout"]
        frames, height, width = self.workload.bucket
        write_clip(folder / "held-out", (frames + 1, height, width))
        chosen["data.holdout_path"] = str(folder / "held-out")
        # These shorten the job, and change the memory of none of its phases.
        chosen |= {"train.steps": "2", "validation.levels": "1"}
        return [*(f"{key}={value}" for key, value in chosen.items()), *self.settings]


def draw(seed: int, gpus: int) -> Job:
    """Return the job of this seed for a machine with that many GPUs.

    To be both large and quick, a job is large in one way. It has a wide model and few tokens, or a narrow model and
    many tokens, or a wide VAE beside a small model.
    """
    rng = random.Random(seed)
    family = rng.choice(sorted(PRESETS))
    (largest,) = rng.choices(["weights", "activations", "VAE"], [4, 4, 0 if family == "ltx" else 1])
    select = rng.choice(["full", "full", "lora", "lora", "temporal"])
    checkpointing = rng.choice(["all", "attention", "matmuls", "none"])
    workload, micro_batch = _draw_sizes(rng, family, largest, select, checkpointing, on_gpu=gpus > 0)
    strategy = "ddp"
    if gpus != 1 and rng.random() < 0.2:
        strategy = rng.choice(["ddp", "fsdp", "fsdp", "zero1", "zero2", "zero3"])
        processes = 2
    else:
        processes = 1
    settings = [
        f"select={select}",
        f"memory.checkpointing={checkpointing}",
        f"strategy={strategy}",
        f"strategy.processes={processes}",
        f"train.micro_batch={micro_batch}",
        f"train.batch_size={processes * micro_batch * rng.choice([1, 1, 1, 2])}",
    ]

    def sometimes(chance: float, *options: str) -> None:
        if rng.random() < chance:
            settings.extend(rng.choice(options).split())

    if select == "lora":
        sometimes(0.5, "select.rank=8", "select.rank=64", "select.rank=128")
    # Most CPUs emulate half precision, which is bearable only on few tokens.
    if gpus or (largest == "weights" and family != "svd"):
        quantized = ["precision=fp8", "precision=nf4"] if select == "lora" and strategy == "ddp" else []
        sometimes(0.5 if gpus else 0.25, "precision=fp32" if gpus else "precision=bf16", *quantized)
    if strategy == "ddp":
        sometimes(0.15, "memory.optimizer=8bit", "memory.optimizer=paged")
    if family != "svd":
        sometimes(0.15, "memory.chunks=2", "memory.chunks=4")
    if checkpointing != "none":
        sometimes(0.15, "memory.offload_activations=true")
    sometimes(0.3, "ema.decay=0.99")
    sometimes(0.6, "validation.samples=1 validation.inference_steps=2")
    # Without this, the only checkpoint comes after the last step, as it does in a short run.
    sometimes(0.6, "checkpoint.every_steps=1")
    # A checkpoint that is written in the foreground, as those of large models are.
    sometimes(0.2, "checkpoint.background_gib=0")
    sometimes(0.1, "data.cache=false")
    return Job(workload, settings)


def _draw_sizes(
    rng: random.Random, family: str, largest: str, select: str, checkpointing: str, on_gpu: bool
) -> tuple[Workload, int]:
    """Return the model and its clips, and the number of clips in a micro-batch."""
    lengths = {"svd": [3, 4], "ltx": [9, 17]}.get(family, [5, 9])
    if on_gpu:
        lengths = [8, 14] if family == "svd" else [17, 33]
    # `scale` is the number of weights, or the number of values in the hidden states that a step keeps.
    if largest == "weights":
        sides, widths = ([192, 256], [1536, 2048]) if on_gpu else ([32, 64], [768, 896, 1024, 1280])
        scale = rng.uniform(120e6, 240e6) if on_gpu else rng.uniform(40e6, 80e6)
    elif largest == "activations":
        sides, widths = ([256, 320, 384], [768, 1024]) if on_gpu else ([96, 128, 160], [128, 256])
        scale = rng.uniform(40e6, 80e6) if on_gpu else rng.uniform(3e6, 5e6)
    else:
        sides, widths, scale = [384, 480] if on_gpu else [192, 256], [128], 0
    frames = rng.choice(lengths) if on_gpu or largest == "activations" else lengths[0]
    bucket, width = (frames, rng.choice(sides), rng.choice(sides)), rng.choice(widths)

    layers, micro_batch = 3, 1
    if largest == "weights":
        # A frozen weight takes far less memory than one that trains.
        layers = max(3, round(scale * (1 if select == "full" else 2) / (18 * width**2)))
    elif largest == "activations":
        keeps_all = checkpointing in ("matmuls", "none")
        layers = rng.randint(3, 8) if keeps_all or on_gpu else 3
        # These round figures only have to make the job about as large as the others.
        tokens = (frames // 4 + 1) * bucket[1] * bucket[2] / 256 + 200
        tokens *= 8 if family == "svd" else 1
        micro_batch = max(1, round(scale / (tokens * width * (layers if keeps_all else 1.5))))
    if family == "svd":
        width, layers = max(64, width // 256 * 64), rng.randint(1, 2)
    vae_width = (128 if on_gpu else 32) if largest == "VAE" else None
    return Workload(family, bucket, width, layers, vae_width), micro_batch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("seeds", nargs="*", default=["3024-3039"], help="seeds, or ranges of them such as 0-9")
    parser.add_argument("--parallel", type=int, default=1, help="how many jobs run side by side, sharing the GPUs")
    parser.add_argument("--list", action="store_true", help="only print the jobs")
    options = parser.parse_args()
    gpus = torch.cuda.device_count()
    ranges = [text.split("-") for text in options.seeds]
    jobs = {seed: draw(seed, gpus) for ends in ranges for seed in range(int(ends[0]), int(ends[-1]) + 1)}
    for seed, job in list(jobs.items()):
        missing = [name for key, name in _EXTRAS.items() if key in job.settings and not importlib.util.find_spec(name)]
        if missing or options.list:
            console.say(f"{seed} {f'is left out, since it needs {missing[0]}: ' if missing else ''}{job}")
            del jobs[seed]
    if not jobs:
        return

    environment = {}
    if options.parallel > 1 and "OMP_NUM_THREADS" not in os.environ:
        environment["OMP_NUM_THREADS"] = str(max(1, core_count() // options.parallel))
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.parallel) as pool:
        # The models are written one after another, because building one on the meta device is not thread-safe.
        runs = [
            pool.submit(_train, seed, job, job.overrides(Path(scratch, str(seed))), environment)
            for seed, job in jobs.items()
        ]
        errors = [run.result() for run in runs]
    sys.exit(not _summarize(errors, ["tensors", "reserved"] if gpus else ["host"]))


def _train(seed: int, job: Job, overrides: list[str], environment: dict[str, str]) -> dict[str, float]:
    """Run a job and print its peaks. Return the plan's relative error in each, or nothing if the job failed."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            result = json.loads(python("-m", "vidtune", "--json", *overrides, f"run.dir={folder}", env=environment))
    except RuntimeError as error:
        console.say(f"{seed} FAILED: {job}\n{error}")
        return {}
    peaks = {name: (result[f"planned_{key}"], result[key]) for name, key in PEAKS.items() if key in result}
    errors = {name: planned / measured - 1 for name, (planned, measured) in peaks.items()}
    figures = [
        f"{name} {errors[name]:+.1%} (planned {planned:.2f}, measured {measured:.2f} GiB)"
        for name, (planned, measured) in peaks.items()
    ]
    console.say(f"{seed} {'; '.join(figures)}\n     {job}")
    return errors


def _summarize(errors: list[dict[str, float]], judged: list[str]) -> bool:
    """Print the range of the errors, and return whether every job ran and every judged peak is within the limits."""
    holds = all(errors)
    for name in PEAKS:
        if values := [one[name] for one in errors if name in one]:
            within = sum(LOWEST <= value <= HIGHEST for value in values)
            console.say(
                f"{name}: {min(values):+.1%} to {max(values):+.1%}, {within} of {len(values)} within the limits"
            )
            holds &= name not in judged or within == len(values)
    return holds


if __name__ == "__main__":
    main()
