"""Tells the user of a `model.options` key that the clips' own inputs take the place of, as masks do of random ones."""

import itertools
from collections.abc import Collection

from vidtune.data.datasets import Datasets
from vidtune.data.items import DatasetItem
from vidtune.models.adapter import Adapter
from vidtune.utils import console

_CLIPS_PEEKED = 16


def report_replaced_options(adapter: Adapter, given: Collection[str], sources: Datasets) -> None:
    """Say how many clips each of the `given` options does not apply to.

    This warns and does not refuse, because only the first clips of a large dataset have been opened.
    """
    replaced = {option: name for option, name in adapter.replaced_options.items() if option in given}
    items = _first_clips(sources) if replaced else []
    for option, name in replaced.items():
        count = sum(name in item.inputs for item in items)
        if count and count == len(items):
            console.warn(
                f"model.options.{option} has no effect on the {count} clips that were checked, since each has its own "
                f"{name}. Remove it, or train without that input: data.inputs.{name}=null"
            )
        elif count:
            console.say(
                f"model.options.{option} applies only to the clips without their own {name}, "
                f"which are {len(items) - count} of the {len(items)} that were checked."
            )


def _first_clips(sources: Datasets) -> list[DatasetItem]:
    results = [result for dataset in sources.map_datasets for result in dataset.probed_so_far()]
    for stream in sources.streams:
        results += itertools.islice(stream.probe_all(stream.addresses[0]), _CLIPS_PEEKED)
    return [result.item for result in results if result.item]
