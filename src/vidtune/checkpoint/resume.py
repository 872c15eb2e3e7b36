"""Finds the checkpoint to resume from, and checks that this job has the model and the data that it was trained with."""

import dataclasses
import math
from pathlib import Path

from torch import nn

from vidtune.checkpoint.format import EMA, OPTIMIZER, OWN_STATE, WEIGHTS, BaseModel, Checkpoint, newest_checkpoint
from vidtune.config.schema import Config, ModelConfig
from vidtune.data.datasets import Datasets
from vidtune.data.fingerprint import fingerprint_names
from vidtune.denoiser.added_layers import is_added
from vidtune.denoiser.build import trainable_parameters
from vidtune.denoiser.experts import base_weights, split_name
from vidtune.distributed.context import DistContext
from vidtune.errors import UserError
from vidtune.loading.loras.merged import MergedLoraParts
from vidtune.loading.parts import Parts
from vidtune.models.adapter import Adapter
from vidtune.models.factory import open_adapter
from vidtune.runs.claim import reopen_run
from vidtune.runs.folder import Run, step_of
from vidtune.runs.recovery import stored_config
from vidtune.utils import console
from vidtune.utils.files import set_aside

# How many tensors identify a base model.
_TENSORS_PROBED = 24


def find_checkpoint(run: Run, dist: DistContext) -> Checkpoint | None:
    """Return the run's latest undamaged checkpoint on every rank, or None for a new run. The first rank finds it."""
    found = None
    if dist.rank == 0 and run.checkpoints:
        found = newest_checkpoint(run, (WEIGHTS, OPTIMIZER, EMA, OWN_STATE))
    return dist.from_first_rank(found)


def open_base(model: ModelConfig, checkpoint: Checkpoint | None) -> Adapter:
    """Open the model at the hub commit that the checkpoint was trained from, even if the repository has moved on."""
    if checkpoint and model.path == checkpoint.base.origin and checkpoint.commit:
        model = dataclasses.replace(model, revision=model.revision or checkpoint.commit)
    return open_adapter(model)


def identify_base(adapter: Adapter, checkpoint: Checkpoint | None) -> BaseModel:
    """Return what identifies the adapter's model, and refuse a model other than the checkpoint's.

    It compares a few weights, since a path proves nothing: folders get moved and overwritten.
    """
    if checkpoint:
        _require_same_experts(adapter, checkpoint)
    parts = adapter.parts
    loras = parts.fingerprints if isinstance(parts, MergedLoraParts) else {}
    if checkpoint and loras != checkpoint.base.loras:
        raise UserError(
            f"model.loras does not give the LoRAs that {checkpoint.folder} was trained over.\n"
            "Give the same files, in the same order and at the same strengths, or use a new run.dir."
        )
    weights = base_weights(adapter)
    every = sorted(weights)
    names = checkpoint.base.probe if checkpoint else every[:: math.ceil(len(every) / _TENSORS_PROBED)]
    probe = {name: weights[name].flatten()[:4].float().tolist() for name in names if name in every}
    if checkpoint:
        for name, expected in checkpoint.base.probe.items():
            found = probe.get(name, [])
            if len(found) != len(expected) or math.dist(found, expected) > 1e-6 * math.hypot(*expected):
                raise UserError(
                    f"{parts.origin} is not the model that {checkpoint.folder} was trained from: {name} differs.\n"
                    f"{_how_to_find_base(parts, checkpoint.base)}"
                )
    return BaseModel(parts.origin, parts.commit, probe, loras)


def _require_same_experts(adapter: Adapter, checkpoint: Checkpoint) -> None:
    """Refuse an override that asks a run of one expert for both, or a run of both for one."""
    had_both = all(split_name(name)[0] in adapter.denoisers() for name in checkpoint.base.probe)
    if len(adapter.denoisers()) > 1 and had_both != bool(adapter.experts()):
        raise UserError(
            f"{checkpoint.folder} is from a run of {'both experts' if had_both else 'one expert'}, which "
            "model.options.expert cannot change. Remove it.\nTo sample any choice of LoRAs, give their files in "
            "model.loras, with a base model in place of the run."
        )


def _how_to_find_base(parts: Parts, base: BaseModel) -> str:
    origin = parts.origin
    if not parts.is_stock:
        return "Give model.path and model.components the files that the run began with, or use a new run.dir."
    if origin != base.origin or base.commit:
        return f"Point model.path and model.revision at the original ({base.origin}), or use a new run.dir."
    advice = "The files there have been replaced since. Add model.path= with the place of the original."
    kept = sorted(Path(origin).parent.glob(f"{Path(origin).name}-step-*"))
    if kept:
        advice += f" The run that exported it has trained on, and kept earlier exports as {', '.join(map(str, kept))}."
    return advice


def fingerprint_data(sources: Datasets) -> str:
    """Hash the number of clips and the first file names. The result stays the same when the dataset is moved."""
    return fingerprint_names(sources.listed)


def require_same_data(run: Run, config: Config, checkpoint: Checkpoint, fingerprint: str) -> None:
    """Refuse a config that points at another dataset. If the same dataset has only changed, warn instead."""
    if fingerprint == checkpoint.state["dataset"]:
        return
    before = (stored_config(run) or config).data
    for key in ("path", "root", "mix"):
        old, new = getattr(before, key), getattr(config.data, key)
        if old != new:
            raise UserError(
                f"data.{key}={new} lists other clips than {old}, on which {run.dir} was trained.\n"
                "Restore it to resume the run, or choose another run.dir."
            )
    console.warn("the dataset has changed since the checkpoint, so clips come in a new order from here on.")


def require_same_added_layers(checkpoint: Checkpoint, model: nn.Module) -> None:
    """Refuse a loss or an adapter that adds other trainable layers to `model` than those in the checkpoint."""
    stored = {name: shape for name, shape in checkpoint.tensors(WEIGHTS).shapes.items() if is_added(name)}
    made = {name: tuple(tensor.shape) for name, tensor in trainable_parameters(model).items() if is_added(name)}
    if differing := stored.items() ^ made.items():
        raise UserError(
            f"The loss and the adapter do not add the layers that {checkpoint.folder} trained: {min(differing)[0]} "
            "differs.\nRestore loss.name, loss.options and their code to resume the run, or choose another run.dir."
        )


def record_resume(run: Run, config: Config, checkpoint: Checkpoint) -> None:
    """Set damaged later checkpoints aside, and store the new config. The first rank calls this after all checks."""
    for folder in run.checkpoints:
        if step_of(folder) > checkpoint.step:
            console.say(f"The damaged checkpoint is kept as {set_aside(folder, f'damaged-{folder.name}')}")
    changed = reopen_run(run, config, checkpoint.step)
    console.say(f"Resuming after step {checkpoint.step}, from {Path(*checkpoint.folder.parts[-2:])}")
    for change in changed:
        console.say(f"  Applied {change}")


def open_verified_base(config: Config, checkpoint: Checkpoint) -> Adapter:
    """Open the model that the checkpoint was trained from, and refuse any other."""
    adapter = open_base(config.model, checkpoint)
    identify_base(adapter, checkpoint)
    return adapter
