"""Ways to run jobs from tests: in this process, in a fork that starts quickly, or as a user does."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import miniatures
import vidtune
from forking import Fork
from vidtune.data import video
from vidtune.distributed.context import DistContext
from vidtune.jobs import export, train
from vidtune.models.factory import open_adapter
from vidtune.objectives import TimestepSampler
from vidtune.runs.claim import start_run
from vidtune.runs.folder import step_of
from vidtune.training.callbacks import Callback
from vidtune.training.dataloader import DataLoader
from vidtune.utils.signals import Interrupted
from vidtune.utils.tensor_files import read_shards

ROOT = Path(__file__).parents[2]
FAULTS = Path(__file__).parent / "faults"
CARDS = ROOT / "tests" / "data" / "cards"


def exhaustive(*values):
    """Values of a test's one parameter that only the exhaustive tier runs."""
    return [pytest.param(value, marks=pytest.mark.exhaustive) for value in values]


def product(*axes, usual):
    """Every combination of a test's parameters. Only the exhaustive tier runs those that are not in `usual`."""
    cases = list(itertools.product(*axes))
    assert set(usual) <= set(cases)
    return [pytest.param(*case, marks=() if case in usual else pytest.mark.exhaustive) for case in cases]


def slow(*values):
    """Values of a test's one parameter that the quick tier leaves out."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def write_clip(path, caption, frames=9, size=(32, 32), seed=0, fps=8):
    coarse = torch.rand(1, 3, 3, 4, 4, generator=torch.Generator().manual_seed(seed))
    pixels = torch.nn.functional.interpolate(coarse, (frames, *size), mode="trilinear")[0].permute(1, 2, 3, 0)
    path.parent.mkdir(parents=True, exist_ok=True)
    video.write(path, pixels.mul(255).byte().contiguous().numpy(), fps)
    if caption is not None:
        path.with_suffix(".txt").write_text(caption, encoding="utf-8")
    return path


def command(*arguments, cwd, env=None, check=True):
    """Run `vidtune ARGUMENTS` in a fresh interpreter, exactly as a user does."""
    done = subprocess.run(
        [sys.executable, "-m", "vidtune", *map(str, arguments)],
        cwd=cwd,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def forked_command(*arguments, cwd, env=None, check=True):
    """Like `command`, but about ten seconds cheaper for each worker. `forking` says what it cannot show."""
    with Fork(["-m", "vidtune", *arguments], cwd, env) as fork:
        done = fork.finish()
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def trained_weights(run, stem="weights"):
    return dict(read_shards(run.checkpoints[-1], stem))


def steps_of(run, *names):
    """Each step's line, or those values of it."""
    lines = [line for line in run.metrics if "loss" in line]
    return [tuple(map(line.get, names)) for line in lines] if names else lines


def saved_steps(run):
    return [step_of(folder) for folder in run.checkpoints]


def hidden_files(run):
    """What an unfinished write has left in the run's folder."""
    return [path.name for path in run.dir.rglob(".*") if path.name != ".lock"]


def ready_job(config):
    """A job that has done everything that comes before loading the denoiser."""
    job = train.TrainingJob(config, DistContext.initialize(config.strategy.context_parallel))
    job.preflight()
    job.precompute()
    return job


def dataloader(dataset):
    """A new loader of the dataset's micro-batches, from the first step."""
    timesteps = TimestepSampler(dataset.encoder.adapter.objective(), dataset.config.objective)
    return DataLoader(dataset.config, dataset, timesteps, dataset.dist)


class Witness(Callback):
    """Notes which clips each step really got, and sends this process a signal during the step `stop`."""

    def __init__(self, folder, stop=None, cp_size=1):
        rank = int(os.environ.get("RANK", "0"))
        # The ranks of a context-parallel group share their clips.
        self.file, self.stop = Path(os.devnull if rank % cp_size else f"{folder}.seen{rank}"), stop

    def on_step_end(self, output):
        with self.file.open("a") as file:
            for draw in (draw for batch in output.batches for draw in batch.specs):
                print(json.dumps([*draw.key[1:], Path(str(draw.item.entry.path)).name, draw.start]), file=file)
        if output.step == self.stop:
            signal.raise_signal(signal.SIGUSR1)


def clips_seen(run):
    """[step, position, clip, first frame], over all ranks and jobs."""
    files = run.dir.parent.glob(f"{run.dir.name}.seen*")
    return sorted(json.loads(line) for file in files for line in file.read_text().splitlines())


def largest_difference(first, second):
    assert first.keys() == second.keys()
    return max(float((first[name].float() - second[name].float()).abs().max()) for name in first)


def assert_identical(run, reference):
    for stem in ("weights", "optimizer", "ema"):
        assert largest_difference(trained_weights(run, stem), trained_weights(reference, stem)) == 0, stem
    names = ("step", "loss", "lr", "grad_norm", "loss_scale")
    assert steps_of(run, *names) == steps_of(reference, *names)
    assert clips_seen(run) == clips_seen(reference) != []
    states = [json.loads((one.checkpoints[-1] / "state.json").read_text()) for one in (run, reference)]
    assert states[0] == states[1]


class Jobs:
    def __init__(self, folder, folder_of, clips):
        self.folder, self.folder_of, self.clips = folder, folder_of, clips
        self._numbers = itertools.count()

    def overrides(self, miniature, *overrides, wide=False):
        """A short job on a miniature's folder. Later overrides replace earlier ones."""
        side = 64 if "ti2v" in miniature else 32
        usual = [
            f"model={miniatures.preset(miniature)}",
            f"model.path={self.folder_of(miniature, wide)}",
            "data=folder",
            f"data.path={self.controlled() if miniature in miniatures.NEED_CONTROL else self.clips}",
            f"data.size=[{side},{side}]",
            f"data.frames={miniatures.frames(miniature)}",
            "data.fps=8",
            "train.steps=2",
            "train.batch_size=2",
            "optim.lr=1e-3",
            "run.rehearse=false",
            "memory.plan=false",
            f"run.dir={self.folder / f'run{next(self._numbers)}'}",
        ]
        return list({text.partition("=")[0]: text for text in (*usual, *overrides)}.values())

    def controlled(self):
        """A folder of clips that each have a control video, in its subfolder `control`."""
        if not (folder := self.clips.with_name("controlled")).exists():
            for number in range(3):
                write_clip(folder / f"{number}.mp4", f"clip number {number}", frames=12, seed=number)
                write_clip(folder / "control" / f"{number}.mp4", None, frames=12, seed=10 + number)
        return folder

    def held_out(self):
        """The override that gives a job a clip to validate on."""
        if not (path := self.folder / "held-out" / "clip.mp4").exists():
            write_clip(path, "a held-out clip", seed=9)
        return f"data.holdout_path={path.parent}"

    def config(self, miniature, *overrides):
        return vidtune.compose(*self.overrides(miniature, *overrides))

    def adapter(self, miniature, *overrides):
        return open_adapter(self.config(miniature, *overrides).model)

    def train(self, miniature, *overrides):
        config = self.config(miniature, *overrides)
        with start_run(config) as run:
            train.run(config)
        return run

    def witnessed(self, config, stop=None):
        """Trains until the end, or until a signal stops it at the step `stop`."""
        with start_run(config) as run, contextlib.suppress(Interrupted):
            job = ready_job(config)
            job.train(job.load_denoiser(), Witness(run.dir, stop))
            job.export()
        return run

    def live(self, miniature, *overrides):
        """Trains, and returns the job, its model, and a copy of the model's tensors from before the first step."""
        config = self.config(miniature, *overrides)
        with start_run(config):
            job = ready_job(config)
            model = job.load_denoiser()
            before = {name: _dense(value).clone() for name, value in model.named_parameters()}
            job.train(model)
            job.export()
        return job, model, before

    def export(self, run, format):
        out = self.folder / f"export{next(self._numbers)}"
        export.run(run.config, str(run.checkpoints[-1]), format, str(out))
        return out


def moved(model, before):
    return {name for name, value in model.named_parameters() if not torch.equal(_dense(value), before[name])}


def _dense(parameter):
    return parameter.qdata.view(torch.uint8) if hasattr(parameter, "qdata") else parameter.data
