"""Peak host memory of each rank while a sharded job loads, saves and exports. Linux and CPU only.

    python benchmarks/sharded_memory.py SCRATCH_FOLDER

The model is Wan 1.3B's 30 blocks in fp32 (5.2 GiB) between miniature encoders. It needs 16 GiB of scratch space.
"""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import vidtune
from vidtune.checkpoint.state import TrainingState
from vidtune.checkpoint.writer import CheckpointWriter
from vidtune.denoiser.selection import Selection
from vidtune.distributed.backends import build_optimizer
from vidtune.distributed.context import DistContext, leave_process_group
from vidtune.export.formats import PipelineFormat
from vidtune.jobs.train import TrainingJob
from vidtune.loading.parts import bundled
from vidtune.loading.random_weights import DescribedParts
from vidtune.models.wan import Wan
from vidtune.runs.claim import start_run

RANKS = 2


def write_model(folder: Path, blocks: int = 30) -> None:
    description, full = bundled("miniature", "wan_t2v"), bundled("architecture", "wan1_3b")
    sizes = ("num_attention_heads", "attention_head_dim", "ffn_dim")
    description["parts"]["transformer"]["config"] |= {key: full["parts"]["transformer"]["config"][key] for key in sizes}
    description["parts"]["transformer"]["config"]["num_layers"] = blocks
    folder.mkdir(parents=True)
    PipelineFormat(Wan(DescribedParts("benchmark", description)), Selection([])).write(folder)


def resident(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20


@contextlib.contextmanager
def peak(into: dict[str, float], phase: str, floor: float) -> Iterator[None]:
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    yield
    into[phase] = resident("VmHWM") - floor


def sharded_config(scratch: Path, strategy: str) -> vidtune.Config:
    return vidtune.compose(
        "model=wan1_3b",
        f"model.path={scratch / 'model'}",
        f"strategy={strategy}",
        *("data.size=[32,32]", "data.frames=5", "train.steps=1", "data.cache=false"),
        *("validation.enabled=false", "memory.plan=false"),
        f"data.cache_dir={scratch / 'cache'}",
        f"run.dir={scratch / 'run'}",
    )


def torchrun(ranks: int) -> list[str]:
    place = ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    return [sys.executable, "-m", "torch.distributed.run", *place, f"--nproc-per-node={ranks}"]


def measure(scratch: Path, strategy: str) -> None:
    config = sharded_config(scratch, strategy)
    with start_run(config) if os.environ["RANK"] == "0" else contextlib.nullcontext():
        job, peaks = TrainingJob(config, DistContext.initialize()), {}
        job.preflight()
        job.precompute()
        size = 4 * job.adapter.parts.size("transformer") / 2**30
        libraries = resident("VmRSS")
        with peak(peaks, "loading", libraries):
            model = job.load_denoiser()
        job.backend.prepare(model, build_optimizer(config, job.meta_denoiser))
        del model
        writer = CheckpointWriter(TrainingState(job.backend, None), None, job.base, background_gib=0)
        # What the engine keeps for training is not the cost of saving, so the shard stands in for it here.
        with peak(peaks, "gathering", resident("VmRSS") - size / RANKS):
            writer.write(job.run.checkpoint_dir / "step-00000001", 1, {})
        del writer
        job.release()
        with peak(peaks, "exporting", libraries):
            job.export()
    figures = ", ".join(f"{phase} {value:.2f}" for phase, value in peaks.items())
    limit = size / RANKS + size / 4
    print(f"{strategy}, rank {job.dist.rank}: {figures} GiB; shard + 25% of {size:.2f} is {limit:.2f}", file=sys.stderr)
    leave_process_group()


def main(scratch: Path) -> None:
    write_model(scratch / "model")
    for strategy in ("fsdp", "zero3"):
        subprocess.run([*torchrun(RANKS), __file__, str(scratch), strategy], stdout=subprocess.DEVNULL, check=True)
        shutil.rmtree(scratch / "run")
    shutil.rmtree(scratch / "model")


if __name__ == "__main__":
    if "RANK" in os.environ:
        measure(Path(sys.argv[1]), sys.argv[2])
    else:
        main(Path(sys.argv[1]).absolute())
