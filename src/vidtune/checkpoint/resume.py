"""Finds the checkpoint to go on from, and checks that this job's model and data are the ones it was trained with."""

import dataclasses
import itertools
import math
from pathlib import Path, PurePosixPath

from vidtune.checkpoint.format import EMA, OPTIMIZER, WEIGHTS, BaseModel, Checkpoint, newest_checkpoint
from vidtune.config.schema import Config, ModelConfig
from vidtune.data.cache import stable_hash
from vidtune.data.datasets import Datasets
from vidtune.distributed.context import DistContext
from vidtune.errors import UserError
from vidtune.models.adapter import Adapter
from vidtune.models.factory import open_adapter
from vidtune.runs.folder import Run, reopen_run, step_of
from vidtune.utils import console
from vidtune.utils.files import set_aside

_TENSORS_PROBED = 24
_CLIPS_PROBED = 64


def find_checkpoint(run: Run, dist: DistContext) -> Checkpoint | None:
    found = None
    if dist.rank == 0 and run.checkpoints:
        found = newest_checkpoint(run, (WEIGHTS, OPTIMIZER, EMA))
    return dist.all_gather(found)[0]


def open_base(model: ModelConfig, checkpoint: Checkpoint | None) -> Adapter:
    """At the hub commit that the checkpoint was trained from, wherever the repository has moved since."""
    if checkpoint and model.path == checkpoint.base.origin and checkpoint.commit:
        model = dataclasses.replace(model, revision=model.revision or checkpoint.commit)
    return open_adapter(model)


def identify_base(adapter: Adapter, checkpoint: Checkpoint | None) -> BaseModel:
    """Refuses a model other than the checkpoint's. Its name is no proof: folders are moved, and overwritten."""
    parts = adapter.parts
    weights = parts.weights(adapter.denoiser, parts.empty(adapter.denoiser))
    every = sorted(weights)
    names = checkpoint.base.probe if checkpoint else every[:: math.ceil(len(every) / _TENSORS_PROBED)]
    probe = {name: weights[name].flatten()[:4].float().tolist() for name in names if name in every}
    for name, values in checkpoint.base.probe.items() if checkpoint else ():
        found = probe.get(name, [])
        if len(found) != len(values) or math.dist(found, values) > 1e-6 * math.hypot(*values):
            assert checkpoint
            raise UserError(
                f"{parts.origin} is not the model that {checkpoint.folder} was trained from: {name} differs.\n"
                f"Point model.path and model.revision at the original ({checkpoint.base.origin}), or use a new run.dir."
            )
    return BaseModel(parts.origin, parts.commit, probe)


def identify_data(sources: Datasets) -> str:
    """From the number of clips or shards and the first few names, so that it stays the same when they are moved."""
    listings = [catalogue.listing.entries for catalogue in sources.catalogues]
    clips = [(len(some), [_name(one.path) for one in itertools.islice(some, _CLIPS_PROBED)]) for some in listings]
    return stable_hash(
        clips, [[_name(address.partition("?")[0]) for address in one.addresses] for one in sources.streams]
    )


def _name(path: object) -> str:
    return PurePosixPath(str(path)).name


def require_same_data(run: Run, config: Config, checkpoint: Checkpoint, identity: str) -> None:
    if identity == checkpoint.state["dataset"]:
        return
    before = run.config.data
    for key in ("path", "root", "mix"):
        if (old := getattr(before, key)) != (new := getattr(config.data, key)):
            raise UserError(
                f"data.{key}={new} lists other clips than {old}, on which {run.dir} was trained.\n"
                "Restore it to resume the run, or choose another run.dir."
            )
    console.warn("the dataset has changed since the checkpoint, so clips come in a new order from here on.")


def record_resume(run: Run, config: Config, checkpoint: Checkpoint) -> None:
    """For the first rank, once nothing more can be refused."""
    for folder in run.checkpoints:
        if step_of(folder) > checkpoint.step:
            console.say(f"The damaged checkpoint is kept as {set_aside(folder, f'damaged-{folder.name}')}")
    changed = reopen_run(run, config, checkpoint.step)
    console.say(f"Resuming after step {checkpoint.step}, from {Path(*checkpoint.folder.parts[-2:])}")
    for change in changed:
        console.say(f"  Applied {change}")


def open_verified_base(config: Config, checkpoint: Checkpoint) -> Adapter:
    """The model that the checkpoint was trained from."""
    adapter = open_base(config.model, checkpoint)
    identify_base(adapter, checkpoint)
    return adapter
