"""Trains the toy with each planted fault and with none, and prints what `vidtune evaluate` makes of each run.

    python benchmarks/scores.py SCRATCH --seeds 0 1 2

A seed takes about four minutes on one thread. Runs and scores that SCRATCH already holds are not made again.
"""

import argparse
import sys
from pathlib import Path

from vidtune.runs.scores import DEFAULT_EMBEDDER
from vidtune.utils import console

# The tests plant the same faults.
sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))

import toy_faults

FIGURES = (
    "held_out_loss",
    "held_out_similarity",
    "drift",
    "training_similarity",
    "training_correlation",
    "caption_rise",
)


def main() -> None:
    """Print a row for each run, with its figures, its faults and the captions that were named rightly and wrongly."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--embedder", default=DEFAULT_EMBEDDER)
    options = parser.parse_args()

    rows = []
    for kind in toy_faults.KINDS:
        for seed in options.seeds:
            run = toy_faults.train_toy(kind, seed, options.scratch.absolute())
            scores = toy_faults.score_toy(kind, run, options.embedder)
            figures = scores.figures(scores.models[-1])
            named = {Path(clip.name).stem for clip in scores.wrong_captions() or []}
            swapped = toy_faults.swapped_clips(run) if kind == "swapped" else set()
            captions = f"{len(named & swapped)} of {len(swapped)}, and {len(named - swapped)} others"
            cells = ["" if figures[name] is None else f"{figures[name]:.3f}" for name in FIGURES]
            rows.append([kind, seed, *cells, ", ".join(scores.faults(scores.models[-1])), captions])
    console.table(["run", "seed", *(name.replace("_", " ") for name in FIGURES), "faults", "wrong captions"], rows)


if __name__ == "__main__":
    main()
