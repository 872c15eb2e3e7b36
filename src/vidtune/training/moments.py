"""Carries Adam's moments between their plain and 8-bit forms, so that a run can be resumed with another optimizer."""

import torch

from vidtune.errors import UserError
from vidtune.memory.optimizers import MOMENTS, SCALED_TOGETHER, code_map
from vidtune.samples import Tensors


def fitted(name: str, stored: Tensors, live: Tensors) -> Tensors:
    """A parameter's stored optimizer state, whole, under the keys of this job's optimizer. `live` holds its pieces."""
    state = dict(stored)
    for moment in MOMENTS:
        codes, scales = f"{moment}_codes", f"{moment}_scales"
        if codes in state and moment in live:
            state[moment] = _unpack(moment, state.pop(codes), state.pop(scales))
        elif moment in state and codes in live:
            state[codes], state[scales] = _pack(moment, state.pop(moment))
    if state.keys() != live.keys():
        raise UserError(
            f"The checkpoint's optimizer keeps {', '.join(sorted(stored))} for {name}, which this job's optimizer "
            "cannot take. Resume with the memory.optimizer in the run's config.yaml."
        )
    return state


def _unpack(moment: str, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return code_map(moment).to(codes.device)[codes.int()] * _spread(scales, codes)


def _pack(moment: str, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    levels, values = code_map(moment).to(values.device), values.float()
    blocks = torch.nn.functional.pad(values.flatten(), (0, -values.numel() % SCALED_TOGETHER)).view(-1, SCALED_TOGETHER)
    scales = blocks.abs().amax(1)
    shares = values / _spread(scales, values).clamp_min(torch.finfo().tiny)
    # Adam divides by the second moment, so what is above 0 must not be rounded to it.
    shares = torch.where(shares > 0, shares.clamp_min(levels[levels > 0].min()), shares)
    return torch.bucketize(shares, (levels[1:] + levels[:-1]) / 2, out_int32=True).byte(), scales


def _spread(scales: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return scales.repeat_interleave(SCALED_TOGETHER)[: like.numel()].view(like.shape)
