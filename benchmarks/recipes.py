"""Plans every `experiment=` recipe, or runs the single-GPU ones on random weights within their card's memory.

python benchmarks/recipes.py             # plans; needs no GPU
python benchmarks/recipes.py --piece 1   # runs; each piece takes under ten minutes on one 80 GB card
"""

import argparse
import json
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from workloads import python, write_clip

import vidtune
from vidtune import console
from vidtune.config.search import group_options
from vidtune.planning.machine import GIB, machine_for
from vidtune.planning.planner import Planner

# The recipes of a piece run side by side, within 80 GB on the card and 128 GiB on the host. Their times mean little.
PIECES = {
    "1": ["wan14b_lora_1x16", "cogvideox5b_lora_1x8", "svd_temporal_1x12", "svd_xt_temporal_1x24"],
    "2": ["cogvideox5b_full_1x40"],
    "3": ["cogvideox5b_full_1x16"],
    "4": ["easyanimate7b_inp_full_1x80"],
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
    for name in options.recipes or sorted(set(group_options([])["experiment"]) - {"smoke"}):
        config = vidtune.compose(f"experiment={name}", *options.set)
        plan = Planner(config, machine_for(config)).plan(config)
        peaks = f"{plan.peak('gpu') / GIB:.1f} GiB on each GPU, {plan.peak('host') / GIB:.0f} GiB on the host"
        console.say(f"{name}: {peaks}; {'fits' if plan.fits else plan.shortfall()}")


def measure(name: str, extra: list[str]) -> None:
    """A whole job from a video file: encoders, two steps with accumulation, and a checkpoint."""
    config = vidtune.compose(f"experiment={name}")
    with tempfile.TemporaryDirectory() as folder:
        write_clip(Path(folder, "clips"), (config.data.frames, *config.data.size))
        data = (
            "data=folder",
            f"data.path={folder}/clips",
            "data.fps=8",
            "data.variants=1",
            f"data.cache_dir={folder}/cache",
        )
        brief = (
            "train.steps=2",
            "train.batch_size=2",
            "run.export=false",
            "run.rehearse=false",
            "checkpoint.keep_last=1",
        )
        overrides = (f"experiment={name}", "model.weights=random", *data, *brief, f"run.dir={folder}/run", *extra)
        try:
            result = json.loads(
                python("-m", "vidtune", "--json", *{t.partition("=")[0]: t for t in overrides}.values())
            )
        except RuntimeError as error:
            console.say(f"{name} failed: {error}")
            return
        seconds = statistics.median(
            line["seconds"] for line in vidtune.Run(Path(folder, "run")).metrics if "loss" in line
        )
    pairs = {"tensors": "gpu_peak_gib", "reserved": "gpu_reserved_gib", "host": "host_peak_gib"}
    figures = [f"{label} {result[f'planned_{key}']:.1f} / {result[key]:.1f}" for label, key in pairs.items()]
    console.say(f"{name}: planned / measured GiB: {', '.join(figures)}; {seconds:.1f} s/step on {result['attention']}")


if __name__ == "__main__":
    main()
