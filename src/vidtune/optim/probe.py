"""Tries an optimizer on three tiny tensors, to refuse it before any weight is loaded if it would go wrong later.

Nothing in PyTorch's interface says whether an optimizer can work on shards, or whether all its state is where a
checkpoint looks for it. So the probe takes a few steps on whole tensors, takes them again as a resumed job and as the
job's layout would, and compares the weights. It cannot see behavior that begins only after more steps than it takes.
"""

import contextlib
import dataclasses
import io
import json
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from vidtune.config.class_paths import describe_failure
from vidtune.config.optimizers import OPTIMIZERS, has_several_rates, layout_of, unsupported_layout
from vidtune.config.schema import Config, MemoryConfig
from vidtune.errors import UserError
from vidtune.optim.factory import has_evaluation_weights, make_optimizer, optimizer_arguments, optimizer_class, step_one
from vidtune.optim.state import InitialState, UnstorableState, join_state, split_state
from vidtune.types import Tensors

# bitsandbytes treats a tensor of under 4096 values differently, so the matrices are larger than that.
_SHAPES = {"wide": (64, 96), "tall": (96, 64), "bias": (80,)}
_MATRICES = ("wide", "tall")
_STEPS = 8
# At a smaller learning rate, the steps could be lost in the rounding of the weights.
_MIN_LR = 1e-3
# Weights count as the same if they differ by less than this share of the distance that they have moved.
_TOLERANCE = 1e-3


def check_optimizer(config: Config, device: torch.device) -> None:
    """Raise UserError unless the config's optimizer takes its options, resumes exactly and suits the strategy."""
    name = config.optim.name
    if name == "adamw":
        return
    optimizer_arguments(config.optim)
    probe = _Probe(config, device)
    with quietly(device):
        try:
            expected = probe.whole()
            follows_schedule = not probe.agree(probe.whole(lr_scale=0.5), expected)
            resumes = probe.agree(probe.resumed(), expected)
            takes_zeros = probe.takes_zero_gradients()
        except UnstorableState as error:
            raise UserError(f"optim.name={name} cannot be saved. {error}") from None
        except UserError:
            raise
        except Exception as error:
            failure = describe_failure(optimizer_class(config.optim), error)
            raise UserError(
                f"optim.name={name} fails on a few small tensors: {failure}\n"
                "Check optim.options. The optimizer must take parameters of any shape, in groups, and need no closure."
            ) from error
        if not takes_zeros:
            raise UserError(
                f"optim.name={name} gives NaN for a gradient of zero, which half of a LoRA has in its first step. "
                "Add an epsilon to what it divides by."
            )
        if name in OPTIMIZERS:
            return  # The rest is known of these, and config/optimizers.py has checked their layout.
        if not follows_schedule:
            raise UserError(
                f"optim.name={name} moves the weights alike at any learning rate, so the warm-up and the schedule "
                'would have no effect. It must read group["lr"] in each step.'
            )
        if not resumes:
            raise UserError(
                f"optim.name={name} would not resume exactly: it has state outside self.state and self.param_groups, "
                "where a checkpoint cannot find it. Keep its counters and averages in one of those."
            )
        if layout := layout_of(config):
            _check_layout(probe, name, layout, expected)


def _check_layout(probe: "_Probe", name: str, layout: str, expected: Tensors) -> None:
    given = {"step_in_backward": "one tensor at a time", "zero": "flat shards", "zero3": "flat shards in turn"}
    what = given.get(layout, "a shard of each tensor")
    try:
        found = probe.one_at_a_time() if layout == "step_in_backward" else probe.sharded(layout)
    except Exception as error:
        raise unsupported_layout(name, layout, f"fails when it is given {what} ({error})") from error
    if not probe.agree(found, expected):
        raise unsupported_layout(name, layout, f"computes other weights when it is given {what}")


@contextlib.contextmanager
def quietly(device: torch.device) -> Iterator[None]:
    """Hide what an optimizer prints and warns of while it is only being tried, and undo its random draws."""
    with (
        contextlib.redirect_stdout(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
    ):
        yield


class _Probe:
    """Trains the same weights on the same gradients in several ways. Each method returns the whole weights."""

    def __init__(self, config: Config, device: torch.device) -> None:
        self._device = device
        self._config = dataclasses.replace(config.optim, lr=max(config.optim.lr, _MIN_LR), groups={})
        self._rates = {"tall": 2 * self._config.lr} if has_several_rates(config) else {}
        generator = torch.Generator().manual_seed(0)

        def draw(growing: bool) -> Tensors:
            tensors = {name: torch.randn(shape, generator=generator) / 10 for name, shape in _SHAPES.items()}
            if growing:
                # The values grow along each tensor, so that any statistic of a shard differs from that of the whole.
                tensors = {name: t * torch.linspace(0.1, 4, t.numel()).view(t.shape) for name, t in tensors.items()}
            return {name: tensor.to(device) for name, tensor in tensors.items()}

        self._initial = draw(growing=False)
        trend = draw(growing=False)
        self._gradients = [{name: trend[name] + noise for name, noise in draw(True).items()} for _ in range(_STEPS)]

    def agree(self, found: Tensors, expected: Tensors) -> bool:
        """Return whether two results are the same but for rounding."""
        return all(
            (found[name] - weight).norm() <= _TOLERANCE * (weight - self._initial[name]).norm()
            for name, weight in expected.items()
        )

    def whole(self, lr_scale: float = 1.0) -> Tensors:
        """Train on one device."""
        weights, optimizer = self._build(self._initial)
        for step in range(_STEPS):
            self._step(optimizer, weights, step, lr_scale)
        return _evaluated(optimizer, weights)

    def resumed(self) -> Tensors:
        """Train halfway, and go on with a new optimizer that gets only what a checkpoint would hold."""
        weights, optimizer = self._build(self._initial)
        initial = InitialState(optimizer, weights)
        for step in range(_STEPS // 2):
            self._step(optimizer, weights, step)
        saved = {name: _through_json(optimizer.state.get(weight, {})) for name, weight in weights.items()}
        shared = _through_json(initial.shared_state())

        weights, optimizer = self._build(weights)
        InitialState(optimizer, weights).load_shared_state(shared)
        optimizer.state.update({weights[name]: state for name, state in saved.items() if state})
        for step in range(_STEPS // 2, _STEPS):
            self._step(optimizer, weights, step)
        return _evaluated(optimizer, weights)

    def takes_zero_gradients(self) -> bool:
        """Return whether the rehearsal's trial step, which has no gradient and no learning rate, stays finite."""
        weights, optimizer = self._build(self._initial)
        self._begin_step(optimizer, 0, lr_scale=0.0)
        for weight in weights.values():
            weight.grad = torch.zeros_like(weight)
        optimizer.step()
        return all(weight.isfinite().all() for weight in weights.values())

    def one_at_a_time(self) -> Tensors:
        """Train as `memory.step_in_backward` does."""
        weights, optimizer = self._build(self._initial)
        names = {id(weight): name for name, weight in weights.items()}
        for step, gradients in enumerate(self._gradients):
            self._begin_step(optimizer, step)
            for group in optimizer.param_groups:
                for weight in group["params"]:
                    step_one(optimizer, group, weight, gradients[names[id(weight)]].clone())
        return _evaluated(optimizer, weights)

    def sharded(self, layout: str) -> Tensors:
        """Train as two ranks do, each with an optimizer of its own."""
        first, second = (
            self._rows(rank) if "fsdp" in layout else self._flat(rank, layout == "zero3") for rank in (0, 1)
        )
        return {name: torch.cat([first[name], second[name]]).view(shape) for name, shape in _SHAPES.items()}

    def _rows(self, rank: int) -> Tensors:
        """Train on half the rows of each tensor, as a rank of FSDP does."""
        weights, optimizer = self._build({name: tensor.chunk(2)[rank] for name, tensor in self._initial.items()})
        for step, gradients in enumerate(self._gradients):
            self._begin_step(optimizer, step)
            for name, weight in weights.items():
                weight.grad = gradients[name].chunk(2)[rank].clone()
            optimizer.step()
        _require_shardable_state(optimizer)
        return _evaluated(optimizer, weights)

    def _flat(self, rank: int, in_turn: bool) -> Tensors:
        """Train as a rank of ZeRO does, which puts one flat buffer into each group and steps once for each.

        Stages 1 and 2 hide the other groups from the optimizer. Stage 3, `in_turn`, shows them without parameters.
        """
        weights, optimizer = self._build(self._initial)
        if any(optimizer.state.values()):
            raise ValueError("it creates its state before DeepSpeed has made the shards")
        groups, group_names = optimizer.param_groups, InitialState(optimizer, weights).group_names

        def flatten(tensors: Tensors, names: list[str]) -> torch.Tensor:
            return torch.cat([tensors[name].flatten().chunk(2)[rank] for name in names])

        buffers = [nn.Parameter(flatten(self._initial, names)) for names in group_names]
        for group, buffer in zip(groups, buffers, strict=True):
            group["params"] = [] if in_turn else [buffer]
        for step, gradients in enumerate(self._gradients):
            self._begin_step(optimizer, step)
            for group, buffer, names in zip(groups, buffers, group_names, strict=True):
                buffer.grad = flatten(gradients, names)
                group["params"] = [buffer]
                optimizer.param_groups = groups if in_turn else [group]
                optimizer.step()
                group["params"] = [] if in_turn else [buffer]
                buffer.grad = None
            optimizer.param_groups = groups
        _require_shardable_state(optimizer)

        halves: Tensors = {}
        for buffer, names in zip(buffers, group_names, strict=True):
            halves.update(zip(names, buffer.detach().split([weights[n].numel() // 2 for n in names]), strict=True))
        return _evaluated(optimizer, halves)

    def _build(self, values: Tensors) -> tuple[dict[str, Any], torch.optim.Optimizer]:
        weights = {name: nn.Parameter(tensor.detach().clone()) for name, tensor in values.items()}
        return weights, make_optimizer(weights, _MATRICES, self._rates.get, self._config, MemoryConfig())

    def _begin_step(self, optimizer: torch.optim.Optimizer, step: int, lr_scale: float = 1.0) -> None:
        # The trainer seeds the global generator before each step too, for an optimizer that draws from it.
        cuda = self._device.type == "cuda"
        (torch.cuda.default_generators[self._device.index or 0] if cuda else torch.default_generator).manual_seed(step)
        for group in optimizer.param_groups:
            group["lr"] = group["base_lr"] * lr_scale

    def _step(self, optimizer: torch.optim.Optimizer, weights: Tensors, step: int, lr_scale: float = 1.0) -> None:
        self._begin_step(optimizer, step, lr_scale)
        for name, weight in weights.items():
            weight.grad = self._gradients[step][name].clone()
        optimizer.step()


def _evaluated(optimizer: Any, weights: Tensors) -> Tensors:
    if has_evaluation_weights(optimizer):
        optimizer.eval()
    return {name: weight.detach() for name, weight in weights.items()}


def _through_json(state: dict[str, Any]) -> dict[str, Any]:
    tensors, values = split_state(state)
    return join_state(tensors, json.loads(json.dumps(values)))


def _require_shardable_state(optimizer: torch.optim.Optimizer) -> None:
    """Refuse state that a checkpoint could not gather from the ranks, since it is not laid out like its weight."""
    for weight, state in optimizer.state.items():
        if isinstance(weight, torch.Tensor):
            for key, tensor in split_state(state)[0].items():
                if key not in state or tensor.shape not in ((), weight.shape):
                    raise ValueError(f"its state '{key}' is neither a scalar nor one tensor of the weight's shape")
