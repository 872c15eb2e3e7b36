"""Adapters that make one rank of a job fail or stop at an awkward moment."""

import os
import signal
import time

import torch

from vidtune.errors import UserError
from vidtune.models.wan import Wan


class SecondRankFails(Wan):
    def adjust(self, model):
        if os.environ["RANK"] == "1":
            model.blocks[-1].register_forward_pre_hook(_run_out_of_memory)


class CtrlCOnSecondRank(Wan):
    def adjust(self, model):
        if os.environ["RANK"] == "1":
            model.blocks[-1].register_forward_pre_hook(_press_ctrl_c)


class StoppedWhileFailing(Wan):
    def adjust(self, model):
        raise _StopsWhenShown("The rank's own error.")


class _StopsWhenShown(UserError):
    @property
    def __notes__(self):
        """The parent stops a rank as soon as another has failed, and this one may be reporting its own error then."""
        signal.raise_signal(signal.SIGTERM)
        return []


def _press_ctrl_c(*_):
    """Signal the job's process group, as a terminal does. The other rank is then waiting in a collective call."""
    assert os.getsid(0) == os.getpgid(0) == os.getppid(), "The command must have a session of its own."
    os.killpg(0, signal.SIGINT)
    time.sleep(60)


def _run_out_of_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory")
