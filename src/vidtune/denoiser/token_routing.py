"""Token routing: a random share of the video's tokens skips the denoiser's blocks, and is left out of the loss.

The tokens that are kept attend only to each other, so the cost of a block falls faster than their number. No weight is
added, so sampling and exports are not affected.

TREAD (Krause et al. 2025) routes tokens around the middle blocks only, and trains on all of them. That suits training
from scratch, but the last blocks of a pretrained model cannot read tokens that have skipped the others.
"""

import contextlib
import functools
import inspect
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from vidtune.config.schema import Config
from vidtune.config.validate_shortcuts import may_route
from vidtune.denoiser.added_layers import adds_layers
from vidtune.denoiser.build import find_blocks
from vidtune.denoiser.loss_mask import with_white_mask
from vidtune.errors import UserError
from vidtune.models.adapter import TOKEN_AXIS, Adapter, TokenPlan
from vidtune.types import LOSS_MASK, Tensors
from vidtune.utils import randomness
from vidtune.utils.torch_compat import map_tensors

# These treat each position alone, so a loss mask keeps the dropped tokens out of them entirely.
_ELEMENTWISE_LOSSES = ("default", "huber")


def require_routing(config: Config, adapter: Adapter) -> None:
    """Refuse `speed.token_routing` and `speed.shortcuts=auto` if this job cannot route tokens."""
    if may_route(config.speed) and (reason := _why_not_routable(config, adapter)):
        if config.speed.shortcuts == "auto":
            raise UserError(f"speed.shortcuts=auto cannot route tokens, since {reason}. Set speed.shortcuts=manual.")
        raise UserError(f"speed.token_routing cannot work, since {reason}. Remove it.")


def _why_not_routable(config: Config, adapter: Adapter) -> str | None:
    if not adapter.routable or adapter.token_plan() is None:
        return f"the blocks of {type(adapter).__name__} need all of a clip's tokens"
    if adapter.branch:
        return "this model's control branch adds to every token between the blocks"
    if config.strategy.context_parallel > 1:
        return "strategy.context_parallel gives each rank a fixed share of the tokens"
    if adds_layers(adapter):
        return f"the layers that {type(adapter).__name__} adds may need all of a clip's tokens"
    if config.loss.name not in _ELEMENTWISE_LOSSES:
        return f"{config.loss.name} may read the predictions or the features of tokens that were dropped"
    return None


def draw_kept_tokens(adapter: Adapter, latent: Sequence[int], ratio: float, key: Sequence[object]) -> torch.Tensor:
    """Return the sorted indices of the tokens that stay when a share `ratio` is dropped, as int64 on the host.

    Args:
        adapter: The model family. The tokens of its `given_frames` always stay, since the others are predicted from
            them.
        latent: The latent's (T, H, W).
        ratio: The share of the remaining tokens to drop. At least one of them stays.
        key: Seeds the choice.
    """
    frames, height, width = _token_grid(adapter, latent)
    given = math.ceil(adapter.given_frames / adapter.patch_size()[0]) * height * width
    others = frames * height * width - given
    order = torch.randperm(others, generator=randomness.generator(*key, "routing"))
    chosen = order[: max(1, round(others * (1 - ratio)))].sort().values
    return torch.cat([torch.arange(given), given + chosen])


def without_dropped_tokens(adapter: Adapter, row: Tensors, kept: torch.Tensor) -> Tensors:
    """Return a noised sample whose loss mask is black wherever a token is not among `kept`."""
    grid = _token_grid(adapter, row["noisy"].shape[2:])
    mask = torch.zeros(math.prod(grid)).index_fill_(0, kept, 1).view(grid)
    for axis, size in enumerate(adapter.patch_size()):
        mask = mask.repeat_interleave(size, axis)
    return row | {LOSS_MASK: with_white_mask(row)[LOSS_MASK] * mask}


@contextlib.contextmanager
def routing(model: nn.Module, adapter: Adapter, kept: torch.Tensor | None, device: torch.device) -> Iterator[None]:
    """Make the model's blocks see only the video tokens `kept` within this context. With None, they see all.

    This is done with hooks, which run outside of a block's gradient checkpointing and its compiled graph. So the
    backward pass recomputes from the tokens that were kept, and may come after the context has ended.
    """
    if kept is None:
        yield
        return
    plan = adapter.token_plan()
    assert plan is not None
    blocks = list(find_blocks(model, adapter).values())
    route = _Route(plan, kept.to(device, non_blocking=True))
    with contextlib.ExitStack() as hooks:
        for block in blocks:
            before = functools.partial(route.before_block, is_first=block is blocks[0])
            hooks.enter_context(block.register_forward_pre_hook(before, with_kwargs=True))
        hooks.enter_context(blocks[-1].register_forward_hook(route.after_last_block))
        yield


class _Route:
    """The hooks for one forward pass, and the full sequence that waits while the blocks run."""

    _all_tokens: torch.Tensor

    def __init__(self, plan: TokenPlan, kept: torch.Tensor) -> None:
        self._plan = plan
        self._kept = kept
        # Every block gets the same tables, and would otherwise keep its own copy of them for the backward pass.
        self._tables: dict[str, Any] = {}

    def before_block(
        self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], is_first: bool
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        names = list(inspect.signature(type(block).forward).parameters)[1 : len(args) + 1]
        arguments = dict(zip(names, args, strict=True)) | kwargs
        video = self._plan.streams[0]
        if is_first:
            self._all_tokens = arguments[video]
            arguments[video] = self._select(TOKEN_AXIS, self._all_tokens)
        for name, axis in self._plan.tables.items():
            if name in arguments:
                if name not in self._tables:
                    self._tables[name] = map_tensors(functools.partial(self._select, axis), arguments[name])
                arguments[name] = self._tables[name]
        if len(self._plan.streams) > 1 and arguments.get("attention_mask") is not None:
            # The mask of a joint attention has the video's keys first, and then the text's.
            of_video, of_text = arguments["attention_mask"].tensor_split([self._all_tokens.shape[TOKEN_AXIS]], -1)
            arguments["attention_mask"] = torch.cat([self._select(-1, of_video), of_text], -1)
        return tuple(arguments[name] for name in names), {name: arguments[name] for name in kwargs}

    def after_last_block(self, block: nn.Module, args: Any, output: Any) -> Any:
        video = output[0] if isinstance(output, tuple) else output
        joined = self._all_tokens.to(video.dtype).index_copy(TOKEN_AXIS, self._kept, video)
        return (joined, *output[1:]) if isinstance(output, tuple) else joined

    def _select(self, axis: int, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.index_select(axis, self._kept)


def _token_grid(adapter: Adapter, latent: Sequence[int]) -> list[int]:
    return [side // patch for side, patch in zip(latent, adapter.patch_size(), strict=True)]
