"""Every use of an inner module that the compatibility tests need.

When code moves, update this file. The tests beside it and the data in released/ stay as they are.
"""

import shutil
from pathlib import Path
from unittest import mock

import torch

from vidtune.config.validate import resolve_config
from vidtune.jobs import cache as cache_job
from vidtune.jobs import train as train_job
from vidtune.models.encoders import ModelEncoder
from vidtune.runs.claim import start_run

RELEASED = Path(__file__).parent / "released"


def train(config):
    """Trains or resumes in this process, and returns the run."""
    with start_run(config := resolve_config(config)) as run:
        train_job.run(config)
    return run


def cache(config):
    """Runs `vidtune cache` in this process, and returns what it would print with --json."""
    return cache_job.run(config)


def cache_placeholders(config):
    """Fills the cache under the real keys, without running the encoders of captions and clips."""

    def placeholder(*_):
        return {"placeholder": torch.zeros(1)}

    with mock.patch.multiple(ModelEncoder, encode_text=placeholder, encode_clip=placeholder):
        cache(config)


def copy_released(folder, *names):
    """Copies stored folders into `folder`, because jobs write to what they are given."""
    for name in names:
        shutil.copytree(RELEASED / name, folder / name)
