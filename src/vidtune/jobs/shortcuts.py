"""Settles `speed.shortcuts=auto` for a training job, by a trial or from the checkpoint that it resumes."""

import itertools
import time
from typing import Any

from torch import nn

from vidtune.checkpoint.format import Checkpoint
from vidtune.config.validate_shortcuts import routing_ratios
from vidtune.data.order import SampleSpec
from vidtune.planning.monitor import MemoryMonitor
from vidtune.training.dataset import TrainingDataset
from vidtune.training.shortcut_trial import CLIPS, ShortcutTrial
from vidtune.training.shortcuts import Routing
from vidtune.training.trainer import Trainer
from vidtune.utils import console

# The clips for the trial come from this many steps at most.
_STEPS_SEARCHED = 64


def choose_shortcuts(
    trainer: Trainer,
    denoiser: nn.Module,
    dataset: TrainingDataset,
    monitor: MemoryMonitor,
    checkpoint: Checkpoint | None,
) -> dict[str, Any]:
    """Give the trainer the routing that pays, or the one that the run has chosen before. All ranks must call this.

    Returns:
        What result.json records of the choice.
    """
    config, started = trainer.config, time.perf_counter()
    record: dict[str, Any] = {}
    stored = checkpoint.state.get("shortcuts") if checkpoint else None
    if stored and stored["asked"] == config.speed.token_routing:
        routing, lead = Routing(**stored["chosen"]), "chose earlier in this run"
    else:
        clips = _first_clips(dataset, trainer.step)
        trial = ShortcutTrial(trainer, denoiser, clips, monitor.attention_share())
        routing, lead = trial.choose(routing_ratios(config.speed)), "chose"
        record["shortcut_trial_seconds"] = round(time.perf_counter() - started, 1)
    console.say(f"speed.shortcuts=auto {lead}: {' '.join(routing.overrides) or 'none, since none pays'}")
    if record:
        console.say("To skip the trial in later runs, give them speed.shortcuts=manual with this choice.")
    trainer.dataloader.routing_schedule.routing = routing
    return record | {"shortcuts": routing.overrides}


def _first_clips(dataset: TrainingDataset, after_step: int) -> list[SampleSpec]:
    """Return ordinary samples of different clips, from the coming steps. A tiny dataset's clips are repeated."""
    sources, steps = dataset.sources, dataset.config.train.steps
    if sources.streams:
        index = sources.is_prior.index(False)
        items = itertools.islice(sources.streams[index].examples(False), CLIPS)
        specs = [dataset.choices.draw(item, 1, position, index) for position, item in enumerate(items)]
    else:
        after_step = min(after_step, steps - 1)
        specs = list(itertools.chain(*dataset.order.steps(min(steps, after_step + _STEPS_SEARCHED), after_step)))
    ordinary = [spec for spec in specs if not (spec.dropped or sources.is_prior[spec.dataset])] or specs
    distinct = {spec.item.digest: spec for spec in ordinary}.values()
    return list(itertools.islice(itertools.cycle(distinct), CLIPS))
