"""Teaches the toy a new subject with and without prior preservation, and prints how far its other prompts drift.

    python benchmarks/prior.py --seeds 1 2 3

The subject is a white ball by day, which the toy calls "sks". Each run stops once it has halved the subject's held-out
loss, so that none drifts less merely because it learned less. A seed takes about a minute on one thread.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from vidtune.utils import console

# The test makes the same runs.
sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))

import toy_drift


def main() -> None:
    """Print a row for each way of training and each seed."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    options = parser.parse_args()

    rows = []
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as folder:
            outcomes = toy_drift.compare(seed, Path(folder), learned=0.5)
        for method, outcome in outcomes.items():
            rows.append([method, seed, outcome.steps, f"{outcome.loss_ratio:.3f}", f"{outcome.drift:.4f}"])
    console.table(["method", "seed", "steps", "subject's loss / base model's", "drift"], sorted(rows))


if __name__ == "__main__":
    main()
