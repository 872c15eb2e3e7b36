"""How a training job settles its shortcuts: it refuses those that cannot work, and chooses under `auto`."""

import dataclasses
import itertools
import math
import time
from typing import Any

from torch import nn

from vidtune.checkpoint.format import Checkpoint
from vidtune.config.schema import Config
from vidtune.config.validate import with_overrides
from vidtune.data.order import SampleSpec
from vidtune.denoiser.token_routing import require_routing, why_not_routable
from vidtune.distributed.context import DistContext
from vidtune.errors import UserError
from vidtune.planning.plan import this_machine
from vidtune.planning.planner import NO_RECOMPUTATION, Planner, Untraceable
from vidtune.training.dataset import TrainingDataset
from vidtune.training.shortcut_trial import CLIPS, ShortcutTrial
from vidtune.training.shortcuts import Shortcut, ShortcutSettings, may_halve
from vidtune.training.trainer import Trainer
from vidtune.utils import console

_ROUTING_RATIOS = (0.25, 0.5)
# The clips for the trial come from this many steps at most.
_STEPS_SEARCHED = 64


def possible_shortcuts(config: Config, dataset: TrainingDataset) -> list[Shortcut]:
    """Return the shortcuts for `speed.shortcuts=auto` to try, and refuse any that the user asks for in vain."""
    speed, is_automatic = config.speed, config.speed.shortcuts == "auto"
    require_routing(config, dataset.encoder.adapter)
    against_half = dataset.why_not_half_size if may_halve(speed) else None
    if speed.half_size_until and against_half:
        raise UserError(f"speed.half_size_until cannot work, since {against_half}. Remove it.")
    if not is_automatic:
        return []
    against_routing = why_not_routable(config, dataset.encoder.adapter)
    if against_half and against_routing:
        raise UserError(f"speed.shortcuts=auto has nothing to try, since {against_half} and {against_routing}.")
    for name, reason in (("Half size", against_half), ("Token routing", against_routing)):
        if reason:
            console.say(f"{name} will not be tried, since {reason}.")
    ratios = () if against_routing else (speed.token_routing,) if speed.token_routing else _ROUTING_RATIOS
    return [Shortcut(half_size=True)] * (not against_half) + [Shortcut(routing=ratio) for ratio in ratios]


def choose_shortcuts(
    trainer: Trainer,
    denoiser: nn.Module,
    dataset: TrainingDataset,
    candidates: list[Shortcut],
    checkpoint: Checkpoint | None,
) -> dict[str, Any]:
    """Give the trainer the shortcuts that pay, or those that the run has chosen before. All ranks must call this.

    Returns:
        What result.json records of the choice.
    """
    config, started = trainer.config, time.perf_counter()
    record: dict[str, Any] = {}
    stored: dict[str, Any] | None = checkpoint.state.get("shortcuts") if checkpoint else None
    if stored and stored["asked"] == trainer.dataloader.shortcuts.state_dict()["asked"]:
        settings, lead = ShortcutSettings.of(stored["chosen"]), "chose earlier in this run"
        if settings.token_routing:
            _require_still_routable(config, trainer)
    else:
        clips = _first_clips(dataset, trainer.step)
        trial = ShortcutTrial(trainer, denoiser, clips, _attention_share(config, trainer.dist))
        settings, lead = trial.choose(candidates), "chose"
        record["shortcut_trial_seconds"] = round(time.perf_counter() - started, 1)
    console.say(f"speed.shortcuts=auto {lead}: {' '.join(settings.overrides) or 'none, since none pays'}")
    trainer.dataloader.shortcuts = dataclasses.replace(trainer.dataloader.shortcuts, settings=settings)
    return record | {"shortcuts": settings.overrides}


def _require_still_routable(config: Config, trainer: Trainer) -> None:
    if reason := why_not_routable(config, trainer.adapter):
        raise UserError(
            f"This run has chosen token routing, which cannot go on, since {reason}. Undo that change, or set "
            "speed.shortcuts=manual to finish without shortcuts."
        )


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


def _attention_share(config: Config, dist: DistContext) -> float:
    """Return self-attention's share of a step's FLOPs. A timing would differ between jobs, and the choice with it."""
    machine = this_machine(config, dist)
    plain = with_overrides(config, [*NO_RECOMPUTATION, "train.micro_batch=1", "strategy.context_parallel=1"])
    try:
        planner = Planner.open(plain, machine)
        trace = planner.trace(plain)
    except Untraceable:
        return 0.0  # This understates what shortcuts save, so it can only make the choice more cautious.
    # The forward and the backward pass have six matrix products between them.
    in_one_block = 2 * 6 * math.prod(trace.attention_shape) * trace.attention_shape[-2]
    attention = min(trace.attention_flops, in_one_block * len(planner.blocks))
    return attention / (trace.attention_flops + trace.other_flops)
