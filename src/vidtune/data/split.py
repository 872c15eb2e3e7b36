"""Which videos are held out of training.

A video's side follows from that video alone, so it stays as the dataset grows, and all its windows share it.
"""

import re
from dataclasses import dataclass

from vidtune import randomness
from vidtune.config.data import DataConfig
from vidtune.data.video import Media


@dataclass(frozen=True)
class Split:
    share: float
    # Clips whose paths give the same match were cut from one video.
    group: str | None

    @classmethod
    def of(cls, config: DataConfig) -> "Split":
        return cls(0.0 if config.holdout_path else config.holdout, config.holdout_group)

    def spares(self, clips: int) -> bool:
        """Whether a dataset of that size has a whole clip to spare."""
        return clips * self.share >= 1

    def holds_out(self, path: Media, digest: str) -> bool:
        """By content unless a group is named, so that a copy or a new name cannot carry a video across."""
        match = re.search(self.group, str(path)) if self.group else None
        origin = (match.groups() or match[0]) if match else digest
        return randomness.chance("held out", origin) < self.share
