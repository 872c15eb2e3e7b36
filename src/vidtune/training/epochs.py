"""Counts the clips of an epoch, for a run whose length is given as `train.epochs`."""

import dataclasses
from pathlib import Path

from vidtune.config.epochs import resolve_length
from vidtune.config.schema import Config
from vidtune.data.cache import Cache, Memo
from vidtune.data.datasets import Datasets
from vidtune.distributed.context import DistContext
from vidtune.errors import UserError
from vidtune.models.factory import open_adapter
from vidtune.training.dataset import buckets_for
from vidtune.utils import console
from vidtune.utils.console import activity


def resolve_epochs(config: Config, dist: DistContext | None = None) -> None:
    """Give a config that has `train.epochs` its `train.epoch_size` and `train.steps`, in place.

    All ranks of `dist` must call this. They divide the probing of the dataset among them, and read no weights.
    """
    train = config.train
    if train.epochs is None:
        return
    if dist:
        train.epoch_size = dist.from_first_rank(train.epoch_size)  # Only the first rank has seen the run folder.
    if train.epoch_size is None:
        train.epoch_size = _count_epoch(config, dist)
    resolve_length(config)


def _count_epoch(config: Config, dist: DistContext | None) -> int:
    """Return the number of draws in which the first dataset gives each of its training clips once, with its repeats."""
    activity.note("counting the clips of an epoch")
    data, model = config.data, config.model
    if model.weights == "pretrained":
        model = dataclasses.replace(model, weights="random")  # Which clips are usable depends only on config files.
    adapter = open_adapter(model)
    memo = Memo(Cache(Path(str(data.cache_dir))).folder / "memo" if data.cache else None)
    with console.muted():  # The job prints the warnings about its data when it opens it.
        sources = Datasets.open(
            data,
            buckets_for(data, adapter),
            memo,
            dict,
            dist,
            adapter.metadata_keys,
            adapter.inputs,
            adapter.input_hints,
        )
    if sources.streams:
        raise UserError(
            f"train.epochs needs the number of clips, and {sources.streams[0].layout} is streamed, so that is not "
            "known. Give it as train.epoch_size, or set train.steps instead."
        )
    return round(sources.map_datasets[0].epoch_length() * sum(sources.weights) / sources.weights[0])
