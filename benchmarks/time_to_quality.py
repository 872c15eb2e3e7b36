"""Measures whether vidtune reaches the held-out loss at which a stock LoRA loop ends, in half of its training time.

    pip install --no-deps --target peer diffsynth einops
    python benchmarks/time_to_quality.py SCRATCH --peer peer

The model is the toy, pretrained further at 256×256 by scripts/toy/larger.py. Results that SCRATCH already holds are not
measured again, so several processes with different --seeds can share the work.
"""

import argparse
import json
import os
import shutil
from pathlib import Path
from statistics import fmean

import torch
from safetensors.torch import save_file
from workloads import python

import vidtune
from vidtune.data.order import SampleSpec
from vidtune.denoiser.batch import noised_sample
from vidtune.distributed.context import DistContext
from vidtune.evaluation.held_out import prepare_held_out_loss
from vidtune.models.factory import open_adapter
from vidtune.reporting.collapse import check_run
from vidtune.training.dataset import TrainingDataset
from vidtune.utils import console, randomness

HERE = Path(__file__).parent
# DiffSynth-Studio weights its loss as `objective.weighting=bell` does, and so needs fewer steps.
LOOP_STEPS = {"stock": 200, "peer": 140}
STOCK_RATES = (1e-3, 2e-3, 3.5e-3, 5e-3, 1e-2)
# The stock loop's learning rate is chosen on this seed. vidtune's settings were chosen on seeds 0 to 2.
TUNING_SEED = 0

_BELL = "objective.weighting=bell"
_LORA_PLUS = (_BELL, "optim.lr=2e-3", "optim.groups.lora_B.lr_scale=4")
# A cosine schedule gives its lowest loss only at the end, so whole runs are compared. Their lengths give each of them
# a little under half of the stock loop's time on a CPU.
CONTENDERS = {
    "bell": ("train.steps=155", _BELL, "optim.lr=5e-3"),
    "muon": ("train.steps=115", _BELL, "optim.name=muon", "optim.lr=5e-3"),
    "lora_plus": ("train.steps=155", *_LORA_PLUS),
    "routing": ("train.steps=280", *_LORA_PLUS, "speed.token_routing=0.5"),
    "recipe": ("train.steps=200", "optim.lr=2e-3", "experiment=fast_lora"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("contenders", nargs="*", default=list(CONTENDERS), help=", ".join(CONTENDERS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[3, 4, 5])
    parser.add_argument("--peer", type=Path, help="a folder with diffsynth in it; without one the peer is left out")
    options = parser.parse_args()

    race = Race(options.scratch.absolute())
    rate = min(STOCK_RATES, key=lambda rate: race.loop("stock", TUNING_SEED, rate)["losses"][-1])
    console.say(f"The stock loop's best learning rate is {rate:g}.")
    results: dict[str, list[dict]] = {}
    for seed in options.seeds:
        results.setdefault("stock", []).append(race.loop("stock", seed, rate))
        if options.peer:
            results.setdefault("peer", []).append(race.loop("peer", seed, rate, options.peer.absolute()))
        for name in options.contenders:
            results.setdefault(name, []).append(race.ours(name, seed))
    report(results)


class Race:
    """Runs the contenders, each in a fresh process. A result has the `seconds` and the first and last `losses`."""

    def __init__(self, folder: Path) -> None:
        self.folder, model = folder, folder / "model"
        if not model.exists():
            shutil.copytree(Path(vidtune.__file__).parent / "models" / "toy", model)
            shutil.copytree(HERE / "toy_256", model / "transformer", dirs_exist_ok=True)
        self.overrides = [
            *(f"model.path={model}", "select=lora", "data.size=[256,256]", "data.variants=1", "train.batch_size=1"),
            *(f"data.cache_dir={folder / 'cache'}", "train.condition_dropout=0", "strategy.processes=1"),
        ]
        if not (folder / "data.pt").exists():
            self._write_inputs()

    def _write_inputs(self) -> None:
        """Give the other loops vidtune's latents, and the very inputs on which it measures the held-out loss."""
        config, dist = vidtune.compose(*self.overrides), DistContext.initialize()
        adapter = open_adapter(config.model)
        dataset = TrainingDataset.open(config, adapter, dist)
        (clips,) = dataset.sources.map_datasets
        specs = [
            SampleSpec(item, 0, 0, item.entry.captions[0]) for item in clips.usable_items() if not clips.holds_out(item)
        ]
        dataset.store.fill(specs)
        held_out = prepare_held_out_loss(config, adapter, dist, dataset.sources, dataset.store, dataset.memo)
        tests = []
        for item, sample in held_out.clips.values():
            for level in held_out.levels:
                generator = randomness.generator("held-out noise", item.digest[:16], level)
                tests.append(noised_sample(adapter, held_out.objective, sample, level, 1.0, generator))
        weights = adapter.parts.load_model(adapter.denoiser, torch.float32).state_dict()
        save_file({adapter.original_name(name): one for name, one in weights.items()}, self.folder / "peer.safetensors")
        training = [dataset.store.finish(dataset.store.fetch(spec)) for spec in specs]
        torch.save({"training": training, "held_out": tests}, self.folder / "data.pt")

    def loop(self, name: str, seed: int, rate: float, path: Path | None = None) -> dict:
        file = self.folder / f"{name}-{seed}-{rate:g}.json"
        if not file.exists():
            env = {"PYTHONPATH": os.pathsep.join([str(path), os.environ.get("PYTHONPATH", "")])} if path else None
            file.write_text(
                python(HERE / "time_to_quality_loops.py", name, self.folder, seed, rate, LOOP_STEPS[name], env=env)
            )
        return json.loads(file.read_text())

    def ours(self, name: str, seed: int) -> dict:
        run = vidtune.Run(self.folder / f"{name}-{seed}")
        overrides = (*self.overrides, *CONTENDERS[name], f"train.seed={seed}", f"run.dir={run.dir}")
        if not (run.result_file.exists() and run.result["status"] == "completed"):
            at_the_ends = ("validation.every_steps=null", "validation.sample_every_steps=null", "validation.samples=1")
            python("-m", "vidtune", *overrides, *at_the_ends)
        steps = sum(line["seconds"] for line in run.metrics if "loss" in line)
        _, samples = check_run(run)
        return {
            "seconds": steps + run.result.get("shortcut_trial_seconds", 0),
            "losses": [line["val_loss"] for line in run.metrics if "val_loss" in line],
            "samples": samples.fault or "sound",
        }


def report(results: dict[str, list[dict]]) -> None:
    starts = [one["losses"][0] for some in results.values() for one in some]
    assert max(starts) - min(starts) < 1e-3, f"The contenders do not measure the same loss: they begin at {starts}"
    # Means are compared, since two seeds of one contender can differ by as much as two contenders do.
    losses = {name: fmean(one["losses"][-1] for one in some) for name, some in results.items()}
    seconds = {name: fmean(one["seconds"] for one in some) for name, some in results.items()}
    console.say(f"The held-out loss begins at {starts[0]:.4f}.")
    rows = [
        (
            name,
            f"{losses[name]:.4f}",
            " ".join(f"{one['losses'][-1]:.4f}" for one in some),
            "yes" if losses[name] <= losses["stock"] else "no",
            f"{seconds[name]:.1f}",
            f"{seconds[name] / seconds['stock']:.2f}",
            ", ".join(sorted({one.get("samples", "") for one in some})),
        )
        for name, some in results.items()
    ]
    console.table(("", "loss", "by seed", "reached", "seconds", "of stock", "samples"), rows)


if __name__ == "__main__":
    main()
