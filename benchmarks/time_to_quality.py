"""Measures the training time to reach the held-out loss at which a stock LoRA loop ends.

    pip install --no-deps --target peer diffsynth einops
    python benchmarks/time_to_quality.py SCRATCH --peer peer

The model is the toy, pretrained further at 256×256 by scripts/toy/larger.py. Results that SCRATCH already holds are not
measured again, so several processes with different --seeds can share the work.
"""

import argparse
import json
import os
import shutil
import statistics
from pathlib import Path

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
STOCK_STEPS = 200
STOCK_RATES = (1e-3, 2e-3, 3.5e-3, 5e-3, 1e-2)
# The stock loop's learning rate, and all of vidtune's settings, were chosen on this seed. The others test them.
TUNING_SEED = 0

_LORA_PLUS = ("optim.lr=2e-3", "optim.groups.lora_B.lr_scale=4")
# Each run is about as long as it needs to be, since its cosine schedule gives its lowest loss only at the end.
CONTENDERS = {
    "plain": ("train.steps=200", "optim.lr=3.5e-3"),
    "lora_plus": ("train.steps=160", *_LORA_PLUS),
    "muon": ("train.steps=160", "optim.name=muon", "optim.lr=5e-3"),
    "routing": ("train.steps=280", *_LORA_PLUS, "speed.token_routing=0.5"),
    "half_size": ("train.steps=220", *_LORA_PLUS, "speed.half_size_until=0.4"),
    "recipe": ("train.steps=240", "optim.lr=2e-3", "experiment=fast_lora"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("contenders", nargs="*", default=list(CONTENDERS), help=", ".join(CONTENDERS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--peer", type=Path, help="a folder with diffsynth in it; without one the peer is left out")
    parser.add_argument("--checks", type=int, default=4, help="how often a run of vidtune measures its held-out loss")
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
            results.setdefault(name, []).append(race.ours(name, seed, options.checks))
    report(results)


class Race:
    """Runs the contenders, each in a fresh process. A result has the held-out `losses`, and the `seconds` to each."""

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
                python(HERE / "time_to_quality_loops.py", name, self.folder, seed, rate, STOCK_STEPS, env=env)
            )
        return json.loads(file.read_text())

    def ours(self, name: str, seed: int, checks: int) -> dict:
        run = vidtune.Run(self.folder / f"{name}-{seed}")
        overrides = (*self.overrides, *CONTENDERS[name], f"train.seed={seed}", f"run.dir={run.dir}")
        if not (run.result_file.exists() and run.result["status"] == "completed"):
            every = vidtune.compose(*overrides).train.steps // checks
            watched = (f"validation.every_steps={every}", "validation.sample_every_steps=null", "validation.samples=1")
            python("-m", "vidtune", *overrides, *watched)
        elapsed, seconds, losses = run.result.get("shortcut_trial_seconds", 0.0), [], []
        for line in run.metrics:
            elapsed += line["seconds"] if "loss" in line else 0
            if "val_loss" in line:
                seconds.append(elapsed)
                losses.append(line["val_loss"])
        _, samples = check_run(run)
        return {"seconds": seconds, "losses": losses, "samples": samples.fault or "sound"}


def seconds_to(result: dict, target: float) -> float | None:
    """Return the time of the first measurement that is at or below the target."""
    return next((at for at, loss in zip(result["seconds"], result["losses"], strict=True) if loss <= target), None)


def report(results: dict[str, list[dict]]) -> None:
    starts = [one["losses"][0] for some in results.values() for one in some]
    assert max(starts) - min(starts) < 1e-3, f"The contenders do not measure the same loss: they begin at {starts}"
    target = statistics.fmean(one["losses"][-1] for one in results["stock"])
    stock_seconds = statistics.fmean(one["seconds"][-1] for one in results["stock"])
    console.say(f"The held-out loss begins at {starts[0]:.4f}. The stock loop ends at {target:.4f} on average.")
    rows = []
    for name, some in results.items():
        # The mean curve is used, since two seeds of one contender differ by as much as two contenders do.
        curve = {
            key: torch.tensor([one[key] for one in some], dtype=float).mean(0).tolist() for key in ("seconds", "losses")
        }
        reached = seconds_to(curve, target + 1e-9)
        rows.append(
            (
                name,
                f"{curve['losses'][-1]:.4f}",
                " ".join(f"{one['losses'][-1]:.4f}" for one in some),
                " ".join(f"{one['seconds'][-1]:.0f}" for one in some),
                f"{reached:.0f} s, {reached / stock_seconds:.2f} of stock" if reached else "not reached",
                ", ".join(sorted({one.get("samples", "") for one in some})),
            )
        )
    console.table(("", "final loss", "by seed", "seconds by seed", "time to the stock loop's loss", "samples"), rows)


if __name__ == "__main__":
    main()
