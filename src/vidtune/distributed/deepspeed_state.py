"""Where each parameter lies in ZeRO's flat buffers.

DeepSpeed's own accessors are not enough: they leave out Adam's step count, fail on a parameter that does not divide
by the ranks, and swap a whole group from NVMe for each tensor.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import distributed

from vidtune.types import Tensors


class Span(NamedTuple):
    """This rank's piece of a parameter."""

    group: int
    # Where it starts in this rank's buffer, and in the flattened parameter.
    offset: int
    start: int
    length: int


class ZeroState(ABC):
    def __init__(self, zero: Any, parameters: dict[str, Any], groups: list[list[Any]]) -> None:
        self._zero, self._parameters = zero, parameters
        names = {id(parameter): name for name, parameter in parameters.items()}
        self._spans = {names[id(member)]: self._span(n, member) for n, group in enumerate(groups) for member in group}

    @abstractmethod
    def _span(self, group: int, parameter: Any) -> Span: ...

    @abstractmethod
    def _state(self, group: int) -> dict[str, Any]: ...

    @abstractmethod
    def local_shards(self, writing: bool) -> Iterator[Tensors]: ...

    @abstractmethod
    def full_tensor(self, name: str, piece: torch.Tensor) -> torch.Tensor: ...

    def optimizer_state(self, name: str) -> Tensors:
        span = self._spans[name]
        state = {key: value for key, value in self._state(span.group).items() if isinstance(value, torch.Tensor)}
        return {key: _cut(value, span) if value.ndim else value for key, value in state.items()}

    def load_full_tensor(self, name: str, piece: torch.Tensor, whole: torch.Tensor) -> None:
        span = self._spans[name]
        # The last ranks' pieces may end in padding.
        part = whole.flatten()[span.start : span.start + span.length]
        piece[: len(part)].copy_(part)

    def _members(self, group: int, flat: torch.Tensor) -> Tensors:
        return {name: _cut(flat, span) for name, span in self._spans.items() if span.group == group}


class SplitGroups(ZeroState):
    """Stages 1 and 2: a group is flattened and then split, so most parameters lie on one rank."""

    def __init__(self, zero: Any, parameters: dict[str, Any]) -> None:
        super().__init__(zero, parameters, zero.bit16_groups)

    def _span(self, group: int, parameter: Any) -> Span:
        if (mapping := parameter._hp_mapping) is None:
            return Span(group, 0, 0, 0)
        here = mapping.hp_fragment_address
        return Span(group, here.start, mapping.lp_fragment_address.start, here.numel)

    def _state(self, group: int) -> dict[str, Any]:
        return self._zero.optimizer.state.get(self._zero.single_partition_of_fp32_groups[group], {})

    def local_shards(self, writing: bool) -> Iterator[Tensors]:
        for group, flat in enumerate(self._zero.single_partition_of_fp32_groups):
            yield self._members(group, flat)
        if writing:
            self._zero.update_lp_params()

    def full_tensor(self, name: str, piece: torch.Tensor) -> torch.Tensor:
        span, parameter = self._spans[name], self._parameters[name]
        whole = torch.zeros(parameter.shape, dtype=piece.dtype, device=parameter.device)
        whole.view(-1)[span.start : span.start + span.length] = piece
        distributed.all_reduce(whole)
        return whole


class SplitParameters(ZeroState):
    """Stage 3: each parameter is split evenly, and a group may be on NVMe."""

    def __init__(self, zero: Any, parameters: dict[str, Any], device: torch.device) -> None:
        super().__init__(zero, parameters, zero.fp16_groups)
        self._device = device

    def _span(self, group: int, parameter: Any) -> Span:
        _, offset, length = self._zero.grad_position[self._zero.get_param_id(parameter)]
        return Span(group, offset, self._zero._get_param_partition_rank(parameter) * length, length)

    def _state(self, group: int) -> dict[str, Any]:
        return self._zero._sub_group_optimizer(group).state.get(self._zero.fp32_partitioned_groups_flat[group], {})

    def local_shards(self, writing: bool) -> Iterator[Tensors]:
        zero = self._zero
        if writing:
            zero._partition_all_parameters()  # Small parameters stay gathered, and would keep their old values.
        for group, flat in enumerate(zero.fp32_partitioned_groups_flat):
            if swapped := zero._swappable_optimizer_subgroup(group):
                zero._optimizer_states_and_gradient_swap_in(group)
            yield self._members(group, flat)
            if writing:
                zero._reassign_or_swap_out_partitioned_parameters(group)
            if swapped and writing:
                zero._writeback_swap_state(group, write_opt_state=True, write_gradients=False)
            elif swapped:
                zero._release_swap_buffers(group)

    def full_tensor(self, name: str, piece: torch.Tensor) -> torch.Tensor:
        parameter = self._parameters[name]
        group = self._zero._get_param_partition_group(parameter)
        padded = torch.empty(len(piece) * distributed.get_world_size(group), dtype=piece.dtype, device=self._device)
        distributed.all_gather_into_tensor(padded, piece.to(self._device), group)
        return padded[: parameter.ds_numel].view(parameter.ds_shape)


def _cut(flat: torch.Tensor, span: Span) -> torch.Tensor:
    return flat.detach().narrow(0, span.offset, span.length)
