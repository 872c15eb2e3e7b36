"""Decides which clips are held out for validation, so that related clips are never on both sides."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

from vidtune.config.schema import DataConfig
from vidtune.data.sources import DatasetEntry
from vidtune.utils import randomness


@dataclass(frozen=True)
class HoldoutSplit:
    """The split of a dataset into training clips and held-out clips. It does not depend on the seed.

    Attributes:
        share: The share of videos to hold out.
        group: A regular expression. Clips whose paths give the same match were cut from one video, and stay together.
    """

    share: float
    group: str | None

    @classmethod
    def from_config(cls, config: DataConfig) -> Self:
        """Return the configured split, which holds nothing out if there is a separate validation set."""
        return cls(0.0 if config.holdout_path else config.holdout, config.holdout_group)

    def applies_to(self, videos: int) -> bool:
        """Return whether the held-out share of a dataset with that many videos is at least one whole video."""
        return videos * self.share >= 1

    def holds_out(self, path: object, origin: str) -> bool:
        """Return whether a clip is held out.

        `origin` decides unless `group` matches the path. It is the hash of the clip's whole file, or the name of its
        group of near-duplicates, so a copy, a new name or another span cannot move a video across the split.
        """
        match = re.search(self.group, str(path)) if self.group else None
        return randomness.uniform("held out", (match.groups() or match[0]) if match else origin) < self.share


def group_of_each_file(entries: Iterable[DatasetEntry]) -> Mapping[object, str]:
    """Return a group for each path that has a clip in one.

    The spans of a file stay together, and so do the clips of a group. So two groups that share a file become one,
    under the name that sorts first.
    """
    merged_into: dict[str, str] = {}

    def final_name(group: str) -> str:
        while group in merged_into:
            group = merged_into[group]
        return group

    groups: dict[object, str] = {}
    for entry in entries:
        if entry.group is not None:
            first, second = sorted((final_name(entry.group), final_name(groups.setdefault(entry.path, entry.group))))
            if first != second:
                merged_into[second] = first
    return {path: final_name(group) for path, group in groups.items()}
