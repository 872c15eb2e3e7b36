"""The types in which the planner asks a backend how much memory it needs, and in which the backend answers.

The planner measures the model's sizes from its real tensors. Each backend's `memory_layout` divides them among the
ranks, with formulas that were derived from its library's source. All sizes are in bytes.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from vidtune.config.schema import Config
from vidtune.denoiser.precision import Precision


class ParameterBytes(NamedTuple):
    """The size of a set of parameters, in the dtypes in which they are stored."""

    frozen: int = 0
    trainable: int = 0

    @property
    def total(self) -> int:
        """The size of the frozen and the trainable parameters together."""
        return self.frozen + self.trainable


@dataclass(frozen=True)
class ModelSizes:
    """The sizes of a denoiser before any sharding. Buffers count as frozen parameters that are in no block.

    Attributes:
        all: The whole model.
        root: Everything that is in no block.
        block: The most frozen bytes in any one block, and the most trainable bytes in any one block.
        optimizer: The optimizer state of all trainable parameters.
        largest: The largest parameter, as it would be in fp32.
        largest_trainable: The largest trainable parameter, as it would be in fp32.
        dequantized_block: The most that any one block's quantized weights take once they are dequantized.
        autocast_block: The fp32 bytes in the largest block that a sharded job gathers in half precision.
    """

    all: ParameterBytes
    root: ParameterBytes
    block: ParameterBytes
    optimizer: int
    largest: int
    largest_trainable: int
    dequantized_block: int
    autocast_block: int = 0


@dataclass(frozen=True)
class PlannedJob:
    """Everything that a backend's memory depends on.

    Attributes:
        config: The job's config.
        precision: The dtypes that the job would use on the planned machine.
        sizes: The sizes of the denoiser.
        world_size: The number of ranks.
        local_world_size: The number of ranks on each node.
        gpu: Whether the ranks have GPUs. If they do not, the device is the CPU.
        accumulates: Whether a rank may run more than one micro-batch in a step.
        experts: The number of denoisers of these sizes that train in turns.
    """

    config: Config
    precision: Precision
    sizes: ModelSizes
    world_size: int
    local_world_size: int
    gpu: bool
    accumulates: bool
    experts: int = 1

    def ema_bytes(self, trainable_bytes: int) -> int:
        """Return the size of the fp32 EMA of that many bytes of trainable weights, or 0 if the job keeps no EMA."""
        if not self.config.ema.decay:
            return 0
        return trainable_bytes * (4 // self.precision.trainable.itemsize)


@dataclass
class StateBytes:
    """The training state that one rank keeps in one place, which is either its device or the host.

    Attributes:
        weights: The denoiser's weights.
        gradients: The gradients that are held for the whole of a step.
        optimizer: The optimizer state, with any copy of the weights that the optimizer updates.
        ema: The exponential moving average of the trainable weights.
    """

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    ema: int = 0


@dataclass
class MemoryLayout:
    """The memory that one rank needs for everything but activations.

    Attributes:
        device: The training state on the rank's device.
        host: The training state that is offloaded to the host.
        gradient_share: The share of each gradient that stays on the device once the backward pass has computed it.
            This is for gradients that build up during the pass, and so are not in `device.gradients`.
        gradient_buckets: Buffers for reducing gradients that stay on the device between steps.
        pass_workspace: What the device needs only during the forward and backward passes, such as gathered weights.
        update_workspace: What the device needs only during the optimizer step.
        idle_experts: The frozen weights that wait on the host with `memory.offload_idle_expert`.
    """

    device: StateBytes
    host: StateBytes = field(default_factory=StateBytes)
    gradient_share: float = 0.0
    gradient_buckets: int = 0
    pass_workspace: int = 0
    update_workspace: int = 0
    idle_experts: int = 0

    @property
    def between_steps(self) -> int:
        """The bytes that stay on the device from one step to the next."""
        return self.device.weights + self.device.optimizer + self.device.ema + self.gradient_buckets
