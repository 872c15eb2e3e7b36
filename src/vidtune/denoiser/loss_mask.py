"""How a clip's loss mask travels from the encoded sample to the loss. See docs/masks-and-priors.md.

The mask is a weight in [0, 1] for each latent position, under the key `LOSS_MASK`. Only a clip that has one carries it,
and a micro-batch has the key only if one of its clips does.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from vidtune.errors import UserError
from vidtune.types import LOSS_MASK, Tensors
from vidtune.utils.torch_compat import tensor_leaves


def mask_of(sample: Tensors, floor: float) -> Tensors:
    """Return a mapping with only the sample's mask, rescaled so that black counts as `floor`. It is empty if none."""
    return {LOSS_MASK: sample[LOSS_MASK] + floor * (1 - sample[LOSS_MASK])} if LOSS_MASK in sample else {}


def is_masked_out(sample: Tensors, given_frames: int) -> bool:
    """Return whether the sample's mask is black in every frame that the loss covers."""
    return LOSS_MASK in sample and not sample[LOSS_MASK][:, :, given_frames:].any()


def extended_to(mask: torch.Tensor, frames: int) -> torch.Tensor:
    """Put white frames in front of a mask [1, 1, T, H, W], for those that `Adapter.clean_latents` has put there."""
    return torch.nn.functional.pad(mask.float(), (0, 0, 0, 0, frames - mask.shape[2], 0), value=1.0)


def with_white_mask(row: Tensors) -> Tensors:
    """Give a noised sample that has no mask a white one, which changes nothing, so that it can join those that have."""
    return row if LOSS_MASK in row else row | {LOSS_MASK: torch.ones_like(row["noisy"][:, :1])}


@contextlib.contextmanager
def requiring_use_of_mask(batch: Tensors, loss: str, way_out: str) -> Iterator[None]:
    """Refuse a loss that runs in this context and never touches the batch's mask, if there is one.

    Args:
        batch: The micro-batch's tensors.
        loss: What to call the loss in the message.
        way_out: A sentence on how to make it use the mask.
    """
    if LOSS_MASK not in batch:
        yield
        return
    with _Watch(batch[LOSS_MASK]) as watch:
        yield
    if not watch.used:
        raise UserError(
            f"{loss} ignores the clips' {LOSS_MASK}, so the whole picture would train.\n{way_out} Or remove the masks."
        )


class _Watch(TorchFunctionMode):
    """Notes whether any PyTorch function is given a certain tensor. This reads no values, so the GPU never waits."""

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__()
        self._tensor = tensor
        self.used = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.used = self.used or any(tensor is self._tensor for tensor in tensor_leaves((args, kwargs)))
        return func(*args, **(kwargs or {}))
