"""`Backend`, the interface through which training uses DDP, FSDP or DeepSpeed without knowing which it has."""

import functools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from vidtune.config.schema import Config
from vidtune.denoiser.build import MetaDenoiser
from vidtune.denoiser.precision import Precision
from vidtune.distributed.context import DistContext
from vidtune.distributed.memory_layout import MemoryLayout, PlannedJob
from vidtune.memory.offload import ActivationOffload
from vidtune.optim.factory import effective_lr, has_evaluation_weights
from vidtune.optim.state import InitialState
from vidtune.types import Tensors

# Scalars by name. A value may be a tensor on the GPU, so that the CPU does not wait for it until it is read.
Metrics = dict[str, torch.Tensor | float]
Result = TypeVar("Result")

# The loss scale doubles after this many steps without an overflow.
SCALE_WINDOW = 2000


class LossScale(NamedTuple):
    """The state of dynamic loss scaling in fp16. Checkpoints store these fields by name.

    Attributes:
        scale: The factor by which the loss is multiplied before the backward pass.
        good_steps: The number of steps since the last overflow or doubling.
    """

    scale: float = 2.0**16
    good_steps: int = 0


class Backend(ABC):
    """Places the denoiser on the job's devices, reduces its gradients and takes optimizer steps.

    Every rank has one backend. Most methods communicate, so **every rank must make the same calls in the same order**.
    A job uses a backend like this:

        backend = create_backend(config, dist, precision)  # Calls `setup`.
        model = backend.load(meta)
        backend.prepare(model, build_optimizer(config, meta))
        for micro_batches in steps:
            backend.set_lr(multiplier)
            for batch in micro_batches:
                with backend.accumulate(sync=batch is micro_batches[-1]) as wrapped:
                    backend.backward(loss_of(batch, wrapped))
            metrics = backend.optimizer_step()
        backend.close()

    A *local shard* is this rank's part of a trainable parameter, or of a tensor that is laid out like one, such as an
    Adam moment or the EMA. It may be the whole tensor, a slice, a flat run of elements, or empty, so only elementwise
    operations on it are meaningful. Checkpoints and the EMA use nothing but local shards, `full_tensor` and
    `load_full_tensor`. That is why a checkpoint is the same under every strategy and world size.

    Parameters are known by their *stored names*, which are their keys in a checkpoint.

    The class attributes and class methods describe a strategy without starting it. The planner relies on them.

    Args:
        config: The job's resolved config.
        dist: This process's rank and device.
        precision: The dtypes of the weights and of the computation.

    Attributes:
        libraries: The packages, beyond vidtune's usual ones, whose versions are recorded in result.json.
        shards_state: Whether the backend splits any of the weights, gradients or optimizer state among the ranks. If
            it does, `full_tensor` has to gather each tensor that is saved.
    """

    libraries: tuple[str, ...] = ()
    shards_state: bool = False

    # `prepare` sets these: the wrapped model, its optimizer, the trainable parameters by stored name, and the optimizer
    # as it was before its first step.
    _model: Any
    _optimizer: Any
    _parameters: dict[str, nn.Parameter]
    initial_state: InitialState

    def __init__(self, config: Config, dist: DistContext, precision: Precision) -> None:
        self.config = config
        self.dist = dist
        self.precision = precision

    @functools.cached_property
    def activation_offload(self) -> ActivationOffload | None:
        """The offload of activations, if it is on. The experts that one backend loads share its host buffers."""
        return ActivationOffload(self.dist.device) if self.config.memory.offload_activations else None

    # Describing a strategy

    @classmethod
    def shards_parameters(cls, config: Config) -> bool:
        """Say whether the weights themselves are sharded.

        Args:
            config: A config that selects this backend.

        Returns:
            True if a forward pass gathers weights from other ranks, so that no rank can call the model alone.
        """
        return False

    @classmethod
    def gathers_each_layer(cls, config: Config) -> bool:
        """Say whether a layer's weights are gathered by a hook on that very layer.

        Args:
            config: A config that selects this backend.

        Returns:
            True if a layer's weights exist only while the layer is being called. No code may then read them from
            outside it, as the fused LoRA layer does.
        """
        return False

    @classmethod
    def process_group_count(cls, config: Config, world_size: int, local_world_size: int) -> int:
        """Count the process groups in which a rank talks to other ranks. NCCL takes GPU memory for each of them.

        Args:
            config: A config that selects this backend.
            world_size: The number of ranks, which is at least 2.
            local_world_size: The number of ranks on each node.

        Returns:
            The count, with the default group and without the group for context parallelism.
        """
        return 1

    @classmethod
    @abstractmethod
    def memory_layout(cls, job: PlannedJob) -> MemoryLayout:
        """Estimate the memory that one rank needs for everything but activations.

        Args:
            job: The config, the model's sizes and the machine, which need not be the one that this code runs on.

        Returns:
            The bytes of weights, gradients, optimizer state and communication buffers, on the device and on the host.

        Raises:
            UserError: If the backend cannot run that job.
        """

    # Starting and ending a job

    def setup(self) -> None:  # noqa: B027
        """Start the backend's library and refuse what it cannot do. This is called once, before any weight is read.

        Raises:
            UserError: If the backend cannot run this job.
        """

    @abstractmethod
    def load(self, meta: MetaDenoiser) -> nn.Module:
        """Give the denoiser its weights, or this rank's shard of them.

        Tensors are read one at a time, so that a rank never holds a second copy of the model.

        Args:
            meta: The denoiser on the meta device, with the source of each of its tensors.

        Returns:
            `meta.model`, filled in place. Its parameters are new objects, so build the optimizer afterwards.
        """

    @abstractmethod
    def prepare(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        """Wrap the model and the optimizer for training. The methods below work only after this call.

        Args:
            model: The model that `load` returned.
            optimizer: An optimizer over its trainable parameters. Each parameter group must have a `base_lr`.
        """

    @property
    @abstractmethod
    def engine(self) -> str:
        """A description of what runs the model, such as "FSDP2, 8 shards", for the console and result.json.

        It must be read from the live wrapper and not from the config, because libraries fall back silently.
        """

    def files(self) -> dict[str, str]:
        """Return the backend's own records, such as a generated config, for the run folder.

        Returns:
            The text of each file, by file name.
        """
        return {}

    def close(self) -> None:  # noqa: B027
        """Remove the hooks and global references that would keep the model in memory once the backend is dropped."""

    # Taking a step

    def set_lr(self, multiplier: float) -> None:
        """Set the learning rates for the next step. Call this before the step's first forward pass.

        Args:
            multiplier: The schedule's value. Each parameter group's learning rate becomes this times its `base_lr`.
        """
        for group in self._optimizer.param_groups:
            group["lr"] = group["base_lr"] * multiplier

    def lr_metrics(self) -> Metrics:
        """Return `effective_lr` for the next step if the optimizer scales its learning rate itself, as Prodigy does."""
        lr = effective_lr(self._optimizer)
        return {} if lr is None else {"effective_lr": lr}

    @abstractmethod
    def accumulate(self, sync: bool) -> AbstractContextManager[nn.Module]:
        """Enclose one micro-batch's forward and backward passes, for gradient accumulation.

        Args:
            sync: True for a step's last micro-batch, after which the gradients must be reduced over the ranks.

        Returns:
            A context manager that yields the model to call. Call that one, since it may wrap the model from `load`.
        """

    @abstractmethod
    def backward(self, loss: torch.Tensor) -> None:
        """Add the gradients of a micro-batch's loss to those of the step. Call this inside `accumulate`.

        Gradients are summed, not averaged, over micro-batches and data-parallel ranks.

        Args:
            loss: A scalar, already weighted as its share of the global batch. The backend applies any loss scale.
        """

    @abstractmethod
    def optimizer_step(self) -> Metrics:
        """Clip the gradients to `optim.max_grad_norm`, update the weights and clear the gradients.

        Returns:
            `grad_norm`, the global norm before clipping, and `loss_scale` if the loss is scaled. If `grad_norm` is not
            finite, the step was skipped: no rank has changed a weight or the optimizer's state.
        """

    def evaluate(self, fn: Callable[[nn.Module], Result]) -> Result:
        """Run a function on the model in eval mode and without gradients. Call this between steps.

        Args:
            fn: Receives the wrapped model. It must call the model the same number of times on every rank.

        Returns:
            Whatever `fn` returns.
        """
        self._model.eval()
        try:
            with torch.no_grad():
                return fn(self._model)
        finally:
            self._model.train()
            self._reshard()

    def _reshard(self) -> None:  # noqa: B027
        """Free any gathered weights that a forward pass has kept for a backward pass that will not come."""

    # Reading and writing the training state

    @property
    def parameter_names(self) -> list[str]:
        """The stored names of the trainable parameters."""
        return list(self._parameters)

    def numel(self, name: str) -> int:
        """Count the elements of a trainable parameter.

        Args:
            name: The parameter's stored name.

        Returns:
            The number of elements in the whole parameter, over all ranks.
        """
        return self._parameters[name].numel()

    @abstractmethod
    def local_shards(self, writing: bool = False) -> Iterator[Tensors]:
        """Iterate over the local shards of the trainable weights, in groups. Every rank must iterate to the end.

        Args:
            writing: Pass True if you will change the shards in place, so that the model takes up the new values.

        Returns:
            An iterator of groups, each of which maps stored names to detached views of the live weights. A group is
            valid only until the next one is requested, because it may have been swapped in from disk.
        """

    @contextmanager
    def restoring_weights(self, on_host: bool = True) -> Iterator[None]:
        """Give the trainable weights their present values back, bit for bit, when the context ends.

        Args:
            on_host: Whether to keep the copy in host memory. Otherwise it lies beside the weights, which is faster.
        """
        kept: Tensors = {}
        for group in self.local_shards():
            kept |= {name: shard.to("cpu" if on_host else shard.device, copy=True) for name, shard in group.items()}
        # There is no `finally`, because an error ends the job, and collective calls on the way out could only hang it.
        yield
        for group in self.local_shards(writing=True):
            for name, shard in group.items():
                shard.copy_(kept[name])

    @property
    def has_evaluation_weights(self) -> bool:
        """Whether the optimizer takes its gradients at other weights than those that are to be used."""
        return has_evaluation_weights(self._optimizer)

    @contextmanager
    def evaluation_weights(self, on_host: bool = True) -> Iterator[None]:
        """Give the model a schedule-free optimizer's averaged weights. With any other optimizer this does nothing.

        Args:
            on_host: Whether the training weights wait in host memory. They are restored from a copy, since the
                optimizer's own way back rounds them, and the run would then depend on when it validates and saves.
        """
        if not self.has_evaluation_weights:
            yield
            return
        with self.restoring_weights(on_host):
            self._optimizer.eval()
            deque(self.local_shards(writing=True), maxlen=0)  # Under ZeRO, this copies the change to the model.
            yield
            self._optimizer.train()

    def reset_optimizer(self) -> None:
        """Remove all trace of the trial steps, which had no gradient. Call this once, before training or resuming."""
        if self.config.optim.name != "adamw":
            self.initial_state.restore()
            return
        # Adam's moments are still 0. They stay allocated, because they may be pinned or be registered for NVMe.
        for group in self.local_shards():
            for name in group:
                if (step_count := self.optimizer_state(name).get("step")) is not None:
                    step_count.zero_()

    def shared_optimizer_state(self) -> dict[str, Any]:
        """Return what the optimizer has learned that belongs to no single parameter, such as Prodigy's step size."""
        return self.initial_state.shared_state()

    def load_shared_optimizer_state(self, shared: Mapping[str, Any]) -> None:
        """Load what `shared_optimizer_state` returned."""
        self.initial_state.load_shared_state(shared)

    def optimizer_entry(self, name: str) -> dict[str, Any]:
        """Return the optimizer's own dictionary of state for a parameter, which is empty before the first step.

        Args:
            name: The parameter's stored name. Under ZeRO, all parameters in one flat buffer share a dictionary.
        """
        return self._optimizer.state.get(self._optimized_tensor(name), {})

    def set_optimizer_entry(self, name: str, entry: dict[str, Any]) -> None:
        """Replace the dictionary that `optimizer_entry` returns."""
        self._optimizer.state[self._optimized_tensor(name)] = entry

    def _optimized_tensor(self, name: str) -> torch.Tensor:
        """Return the tensor that the optimizer updates for a parameter, and under which it keeps the state."""
        return self._parameters[name]

    def new_state_tensor(self, name: str, full: torch.Tensor) -> torch.Tensor:
        """Allocate a tensor for a parameter's `optimizer_entry`, laid out as the optimizer itself would make it.

        Args:
            name: The parameter's stored name.
            full: The whole tensor that will be loaded into it, which is not a scalar.
        """
        like = self._optimized_tensor(name).detach()
        # Only state that has its weight's shape can be sharded. `optim/probe.py` refuses any other.
        if self.shards_state:
            return torch.zeros_like(like, dtype=full.dtype)
        return torch.zeros_like(full, device=like.device)

    @abstractmethod
    def optimizer_state(self, name: str) -> Tensors:
        """Return the local shards of a parameter's optimizer state.

        Args:
            name: The stored name of a parameter in the group that `local_shards` has just yielded.

        Returns:
            Views of the live state, under the optimizer's own keys, such as `exp_avg` and `step`. Scalars are whole
            on every rank. The result is empty before the first optimizer step.
        """

    @abstractmethod
    def full_tensor(self, name: str, shard: torch.Tensor) -> torch.Tensor:
        """Gather a whole tensor from the ranks' local shards.

        Args:
            name: The stored name of the parameter that the tensor is laid out like.
            shard: This rank's local shard of the tensor. A scalar is returned as it is.

        Returns:
            The whole tensor, on every rank. It may be `shard` itself, so copy it if it must outlast the next step.
        """

    @abstractmethod
    def load_full_tensor(self, name: str, shard: torch.Tensor, full: torch.Tensor) -> None:
        """Copy this rank's part of a whole tensor into a local shard. This is the inverse of `full_tensor`.

        Args:
            name: The stored name of the parameter that the tensor is laid out like.
            shard: The local shard to overwrite. A scalar takes all of `full`.
            full: The whole tensor, which must be the same on every rank.
        """

    @abstractmethod
    def loss_scale(self) -> LossScale | None:
        """Read the state of loss scaling. This may wait for the GPU.

        Returns:
            The state, or None if the job does not scale its loss.
        """

    @abstractmethod
    def set_loss_scale(self, state: LossScale) -> None:
        """Restore the state of loss scaling. This has no effect if the job does not scale its loss.

        Args:
            state: A state that `loss_scale` returned, under this backend or any other.
        """
