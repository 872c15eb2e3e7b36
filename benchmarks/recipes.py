"""Plans every `experiment=` recipe, or runs the single-GPU ones on random weights within their card's memory.

python benchmarks/recipes.py             # plans; needs no GPU
python benchmarks/recipes.py --piece 1   # runs; each piece is meant for ten minutes on one 80 GB card
"""

import argparse
import contextlib
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from workloads import python, write_clip

import vidtune
from vidtune.config.search import group_options
from vidtune.distributed.context import DistContext
from vidtune.jobs.train import TrainingJob
from vidtune.launch.environment import ALLOCATOR_ENVIRONMENT
from vidtune.planning.plan import GIB, machine_for
from vidtune.planning.planner import Planner
from vidtune.planning.timing import estimate_job
from vidtune.runs.claim import start_run
from vidtune.training.callbacks import Callback
from vidtune.utils import console

# The recipes of a piece run side by side, within 80 GB on the card and 128 GiB on the host.
PIECES = {
    "1": ["wan14b_lora_1x16", "cogvideox5b_lora_1x8", "svd_temporal_1x12", "svd_xt_temporal_1x24"],
    "2": ["cogvideox5b_full_1x40", "cogvideox5b_full_1x16"],
    "3": ["easyanimate7b_inp_full_1x80"],
    "4": ["easyanimate_v3_960_1x80"],
    "5": ["easyanimate_v3_960_1x24"],
    "6": ["wan1_3b_character_1x16", "wan14b_character_1x16", "wan14b_character_1x24"],
    "7": ["wan22_a14b_character_1x16", "wan22_a14b_character_1x24"],
    "8": ["wan14b_lora_1x12"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipes", nargs="*", help="instead of all, or of the piece's own")
    parser.add_argument("--piece", choices=PIECES)
    parser.add_argument("--set", action="append", default=[], help="an override for every recipe")
    options = parser.parse_args()
    if options.piece:
        names = options.recipes or PIECES[options.piece]
        with ThreadPoolExecutor(len(names)) as pool:
            list(pool.map(lambda name: measure(name, options.set), names))
        return
    for name in options.recipes or sorted(set(group_options([])["experiment"]) - {"smoke", "fast_lora"}):
        config = vidtune.compose(f"experiment={name}", *options.set)
        planner = Planner.open(config, machine_for(config))
        plan, trace = planner.plan(config), planner.trace(config)
        teraflop = (trace.attention_flops + trace.other_flops) / 1e12
        work = f"{teraflop:,.0f} TFLOP for each clip, {estimate_job(planner, config).phases['training']} of training"
        peaks = f"{plan.peak('gpu') / GIB:.1f} GiB on each GPU, {plan.peak('host') / GIB:.0f} GiB on the host"
        console.say(f"{name}: {peaks}; {work}; {'fits' if plan.fits else plan.shortfall()}")


def measure(name: str, extra: list[str]) -> None:
    try:
        result = json.loads(python(__file__, "--job", name, *extra, env=ALLOCATOR_ENVIRONMENT))
    except RuntimeError as error:
        console.say(f"{name} failed: {error}")
        return
    pairs = {"tensors": "gpu_peak_gib", "reserved": "gpu_reserved_gib", "host": "host_peak_gib"}
    figures = [
        f"{label} {result.get(f'planned_{key}', 0):.1f} / {result.get(key, 0):.1f}" for label, key in pairs.items()
    ]
    console.say(f"{name}: planned / measured GiB: {', '.join(figures)}; {result['seconds']:.0f} s in all")


class Enough(Callback, Exception):
    def on_step_end(self, output: object) -> None:
        raise self


def job(name: str, *extra: str) -> None:
    """From a video file through the encoders to a step that accumulates. It stops before the checkpoint, which for
    the largest recipe would take 80 GB of disk."""
    config, started = vidtune.compose(f"experiment={name}", *extra), time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        write_clip(Path(folder, "clips"), (config.data.frames, *config.data.size))
        data = (f"data.path={folder}/clips", "data.fps=8", "data.variants=1", f"data.cache_dir={folder}/cache")
        brief = ("train.steps=1", "train.batch_size=2", "run.rehearse=false", f"run.dir={folder}/run")
        overrides = (f"experiment={name}", "model.weights=random", "data=folder", *data, *brief, *extra)
        config = vidtune.compose(*{text.partition("=")[0]: text for text in overrides}.values())
        with start_run(config), contextlib.suppress(Enough):
            training = TrainingJob(config, DistContext.initialize(config.strategy.context_parallel))
            training.preflight()
            training.precompute()
            training.train(training.load_denoiser(), Enough())
    print(json.dumps(training.monitor.peaks() | {"seconds": time.perf_counter() - started}), flush=True)
    os._exit(0)  # Unpinning tens of GiB tensor by tensor would only take time.


if __name__ == "__main__":
    job(*sys.argv[2:]) if sys.argv[1:2] == ["--job"] else main()
