"""Access to single parameters, and to their optimizer state, inside ZeRO's flat buffers.

DeepSpeed's own accessors are not enough: they leave out Adam's step count, fail on a parameter that does not divide
by the ranks, and swap a whole group from NVMe for each tensor. This module therefore reads DeepSpeed's internals.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import distributed

from vidtune.types import Tensors


class ShardLocation(NamedTuple):
    """Where this rank's local shard of a parameter lies, in elements.

    Attributes:
        group: The index of the flat buffer that holds the shard.
        buffer_offset: Where the shard starts in this rank's part of that buffer.
        parameter_offset: Where the shard starts in the flattened parameter.
        length: The shard's length, which is 0 if this rank holds none of the parameter.
    """

    group: int
    buffer_offset: int
    parameter_offset: int
    length: int

    def view_of(self, buffer: torch.Tensor) -> torch.Tensor:
        """Return the shard as a detached view of a flat buffer, which may hold weights or one of Adam's moments."""
        return buffer.detach().narrow(0, self.buffer_offset, self.length)


class ZeroState(ABC):
    """Implements the methods of `Backend` that deal in local shards. Under ZeRO, every local shard is one-dimensional.

    Args:
        zero: The engine's ZeRO optimizer.
        parameters: The trainable parameters by stored name.
        groups: The parameters in each of ZeRO's flat buffers.
    """

    def __init__(self, zero: Any, parameters: dict[str, Any], groups: list[list[Any]]) -> None:
        self._zero = zero
        self._parameters = parameters
        names = {id(parameter): name for name, parameter in parameters.items()}
        self._locations: dict[str, ShardLocation] = {}
        for group, members in enumerate(groups):
            for parameter in members:
                self._locations[names[id(parameter)]] = self._locate(group, parameter)

    @abstractmethod
    def local_shards(self, writing: bool) -> Iterator[Tensors]:
        """Yield the fp32 master weights of each flat buffer. With `writing`, copy them to the model afterwards."""

    def buffer_of(self, name: str) -> torch.Tensor:
        """Return the flat buffer that holds a parameter, which the inner optimizer sees as a single parameter."""
        return self._buffer(self._locations[name].group)

    def drop_state_views(self) -> None:  # noqa: B027
        """Forget the views of the optimizer's state that DeepSpeed keeps for its own accessors."""

    def optimizer_state(self, name: str) -> Tensors:
        """Return views of a parameter's part of its group's optimizer state, and the group's scalars."""
        location = self._locations[name]
        state = {}
        for key, value in self._inner_optimizer(location.group).state.get(self.buffer_of(name), {}).items():
            if isinstance(value, torch.Tensor):
                state[key] = location.view_of(value) if value.ndim else value
        return state

    @abstractmethod
    def full_tensor(self, name: str, shard: torch.Tensor) -> torch.Tensor:
        """Gather the ranks' shards into a new tensor of the parameter's shape."""

    def load_full_tensor(self, name: str, shard: torch.Tensor, full: torch.Tensor) -> None:
        """Copy this rank's elements of `full` into `shard`."""
        location = self._locations[name]
        values = full.flatten()[location.parameter_offset : location.parameter_offset + location.length]
        # The last ranks' shards may end in padding, which has no values.
        shard[: len(values)].copy_(values)

    @abstractmethod
    def _locate(self, group: int, parameter: Any) -> ShardLocation:
        """Find this rank's shard of a parameter that belongs to the given flat buffer."""

    @abstractmethod
    def _buffer(self, group: int) -> torch.Tensor:
        """Return this rank's part of a flat buffer of fp32 master weights."""

    def _inner_optimizer(self, group: int) -> Any:
        return self._zero.optimizer

    def _shards_in(self, group: int, buffer: torch.Tensor) -> Tensors:
        return {name: where.view_of(buffer) for name, where in self._locations.items() if where.group == group}


class Stage1And2State(ZeroState):
    """Stages 1 and 2 flatten a whole group and then split it, so most parameters lie on a single rank."""

    def __init__(self, zero: Any, parameters: dict[str, Any]) -> None:
        super().__init__(zero, parameters, zero.bit16_groups)

    def local_shards(self, writing: bool) -> Iterator[Tensors]:
        """Yield each group. With `writing`, all-gather the master weights into the model after the last one."""
        for group, buffer in enumerate(self._zero.single_partition_of_fp32_groups):
            yield self._shards_in(group, buffer)
        if writing:
            self._zero.update_lp_params()

    def full_tensor(self, name: str, shard: torch.Tensor) -> torch.Tensor:
        """Place each rank's shard among zeros and sum over the ranks, since the shards differ in length."""
        location, parameter = self._locations[name], self._parameters[name]
        full = torch.zeros(parameter.shape, dtype=shard.dtype, device=parameter.device)
        full.view(-1)[location.parameter_offset : location.parameter_offset + location.length] = shard
        distributed.all_reduce(full)
        return full

    def _locate(self, group: int, parameter: Any) -> ShardLocation:
        # In DeepSpeed's names, "hp" is the high-precision master copy and "lp" is the model's parameter.
        mapping = parameter._hp_mapping
        if mapping is None:
            return ShardLocation(group, buffer_offset=0, parameter_offset=0, length=0)
        in_buffer, in_parameter = mapping.hp_fragment_address, mapping.lp_fragment_address
        return ShardLocation(group, in_buffer.start, in_parameter.start, in_buffer.numel)

    def drop_state_views(self) -> None:
        """Forget the view that each parameter has of its part of the state."""
        for parameter in self._parameters.values():
            if parameter._hp_mapping is not None:
                parameter._hp_mapping.optim_fragment = {}

    def _buffer(self, group: int) -> torch.Tensor:
        return self._zero.single_partition_of_fp32_groups[group]


class Stage3State(ZeroState):
    """Stage 3 pads each parameter and splits it evenly among the ranks. A group's buffers may be on NVMe."""

    def __init__(self, zero: Any, parameters: dict[str, Any], device: torch.device) -> None:
        super().__init__(zero, parameters, zero.fp16_groups)
        self._device = device

    def local_shards(self, writing: bool) -> Iterator[Tensors]:
        """Yield each group. One that is on NVMe is swapped in for its turn, and with `writing` is written back."""
        zero = self._zero
        if writing:
            zero._partition_all_parameters()  # Small parameters stay gathered, and would keep their old values.
        for group, buffer in enumerate(zero.fp32_partitioned_groups_flat):
            on_nvme = zero._swappable_optimizer_subgroup(group)
            if on_nvme:
                zero._optimizer_states_and_gradient_swap_in(group)
            yield self._shards_in(group, buffer)
            if writing:
                zero._reassign_or_swap_out_partitioned_parameters(group)
            if on_nvme and writing:
                zero._writeback_swap_state(group, write_opt_state=True, write_gradients=False)
            elif on_nvme:
                zero._release_swap_buffers(group)

    def full_tensor(self, name: str, shard: torch.Tensor) -> torch.Tensor:
        """All-gather the shards on the device, and drop the padding."""
        parameter = self._parameters[name]
        process_group = self._zero._get_param_partition_group(parameter)
        padded_length = len(shard) * distributed.get_world_size(process_group)
        padded = torch.empty(padded_length, dtype=shard.dtype, device=self._device)
        distributed.all_gather_into_tensor(padded, shard.to(self._device), process_group)
        return padded[: parameter.ds_numel].view(parameter.ds_shape)

    def _locate(self, group: int, parameter: Any) -> ShardLocation:
        _, buffer_offset, length = self._zero.grad_position[self._zero.get_param_id(parameter)]
        parameter_offset = self._zero._get_param_partition_rank(parameter) * length
        return ShardLocation(group, buffer_offset, parameter_offset, length)

    def _buffer(self, group: int) -> torch.Tensor:
        return self._zero.fp32_partitioned_groups_flat[group]

    def _inner_optimizer(self, group: int) -> Any:
        return self._zero._sub_group_optimizer(group)
