"""Sets the plan beside the measured peak of real jobs on the CPU, and fails if any is off by more than 10%.

Both are the resident memory of the first rank. glibc is told to return freed tensors at once, as it otherwise keeps
holes that no plan can foresee.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from workloads import Workload, python

from vidtune.utils import console

# Wide and short, so that the time goes into memory and not into attention.
_SHAPE = (9, 128, 256)
WORKLOADS = {
    "wan": Workload("wan", _SHAPE, 768, 8),
    "cogvideox": Workload("cogvideox", _SHAPE, 768, 8),
    "easyanimate": Workload("easyanimate", _SHAPE, 640, 6),
    "svd": Workload("svd", (4, 128, 192), 192, 1),
    "wan 1.3B": Workload("wan", (5, 128, 192)),
}
_TWO, _NONE = "strategy.processes=2 train.batch_size=2", "memory.checkpointing=none"
_FOUR = "train.batch_size=4 train.micro_batch=4"
CASES = [
    ("wan", "select=full"),
    ("wan", f"select=lora {_NONE} {_FOUR}"),
    ("wan", f"select=lora memory.checkpointing=matmuls {_FOUR}"),
    ("wan", "select=full memory.step_in_backward=true optim.max_grad_norm=0"),
    ("wan", f"select=full strategy=fsdp {_TWO}"),
    ("wan", f"select=full strategy=zero2 {_TWO}"),
    ("wan", f"select=lora strategy=zero3 {_TWO}"),
    ("cogvideox", "select=full train.batch_size=2 ema.decay=0.99"),
    ("cogvideox", f"select=temporal {_NONE} train.batch_size=2 train.micro_batch=2"),
    ("cogvideox", f"select=lora memory.chunks=4 memory.offload_activations=true {_FOUR}"),
    ("cogvideox", f"select=full strategy=zero3 {_TWO}"),
    ("cogvideox", f"select=full {_TWO}"),
    ("easyanimate", f"select=full {_NONE}"),
    ("easyanimate", "select=full memory.optimizer=8bit"),
    ("easyanimate", f"select=lora memory.checkpoint_blocks=3 memory.stream_frozen=true {_FOUR}"),
    ("easyanimate", f"select=full strategy=zero1 {_TWO}"),
    ("svd", "select=full"),
    ("svd", f"select=temporal {_NONE}"),
    ("svd", f"select=full strategy=fsdp {_TWO}"),
    ("wan 1.3B", "select=lora"),
]
TOLERANCE = 0.10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", type=int, default=range(len(CASES)), help="by number")
    parser.add_argument("--folder", type=Path, help="keeps caches from one call to the next")
    options, worst = parser.parse_args(), 0.0
    with tempfile.TemporaryDirectory() as scratch:
        for number in options.cases:
            name, settings = CASES[number]
            result = _train(WORKLOADS[name].overrides(options.folder or Path(scratch)), settings.split())
            planned, measured = result["planned_host_peak_gib"], result["host_peak_gib"]
            worst = max(worst, abs(error := planned / measured - 1))
            console.say(
                f"{number:2} planned {planned:.2f}, measured {measured:.2f} GiB, {error:+6.1%}  {name}: {settings}"
            )
    console.say(f"The worst is off by {worst:.1%}.")
    sys.exit(worst > TOLERANCE)


def _train(workload: list[str], settings: list[str]) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        # The checkpoint is written in the foreground, so that its staging does not hide the step's own peak.
        brief = [
            "train.steps=1",
            "train.batch_size=1",
            "run.export=false",
            "run.rehearse=false",
            "checkpoint.background_gib=0",
        ]
        overrides = {text.partition("=")[0]: text for text in (*workload, *brief, *settings, f"run.dir={folder}")}
        return json.loads(
            python("-m", "vidtune", "--json", *overrides.values(), env={"MALLOC_MMAP_THRESHOLD_": "65536"})
        )


if __name__ == "__main__":
    main()
