"""Chooses the device on which a process computes."""

import torch

from vidtune.errors import UserError


def select_device(local_rank: int, local_world_size: int) -> torch.device:
    """Return this process's GPU and make it the current one, or return the CPU if the machine has no GPU."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        gpus = torch.cuda.device_count()
        if local_rank >= gpus:
            raise UserError(
                f"strategy.processes={local_world_size} needs a GPU for each, and there are {gpus}. Lower it."
            )
        device = torch.device("cuda", local_rank)
        torch.cuda.set_device(device)
    return device
