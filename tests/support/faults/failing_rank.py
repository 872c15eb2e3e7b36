"""An adapter whose denoiser runs out of memory on one rank only."""

import os

import torch

from vidtune.models.wan import Wan


class SecondRankFails(Wan):
    def adjust(self, model):
        if os.environ["RANK"] == "1":
            model.blocks[-1].register_forward_pre_hook(_run_out_of_memory)


def _run_out_of_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory")
