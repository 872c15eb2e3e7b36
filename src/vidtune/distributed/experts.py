"""The backend of a run that trains several experts, as with `model.options.expert=both`.

Each expert has a backend, a wrapper and an optimizer of its own, as it would in a run of its own. A step reaches only
one of them. So no optimizer can move the idle expert, by weight decay, momentum or a shared estimate of the step size,
and DDP never waits for its gradients.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from vidtune.config.schema import Config
from vidtune.denoiser.build import MetaDenoiser
from vidtune.denoiser.experts import Experts, prefixed, split_name, trained_adapters
from vidtune.denoiser.precision import Precision
from vidtune.distributed.backends import backend_class, create_backend
from vidtune.distributed.base import Backend, LossScale, Metrics, Result
from vidtune.distributed.context import DistContext
from vidtune.distributed.memory_layout import MemoryLayout, PlannedJob
from vidtune.errors import UserError
from vidtune.memory.idle_experts import IdleExperts
from vidtune.models.adapter import Adapter
from vidtune.types import Tensors


def create_training_backend(config: Config, dist: DistContext, precision: Precision, adapter: Adapter) -> Backend:
    """Like `create_backend`, but return an `ExpertsBackend` if the adapter trains several experts."""
    if not adapter.experts():
        return create_backend(config, dist, precision)
    _require_supported(config)
    backends = {own.denoiser: create_backend(config, dist, precision) for own in trained_adapters(adapter)}
    return ExpertsBackend(config, dist, precision, backends)


def _require_supported(config: Config) -> None:
    if config.strategy.nvme_path:
        raise UserError(
            "strategy.nvme_path cannot hold several experts, whose DeepSpeed engines would write to the same files. "
            "Remove it, or train each expert in a run of its own."
        )


class ExpertsBackend(Backend):
    """Passes a step on to the expert that `activate` chose, and shows checkpoints the state of all experts.

    Call `load` and `prepare` once for each expert. Stored names have the expert's component in front.

    Args:
        config: The job's resolved config.
        dist: This process's rank and device.
        precision: The dtypes of the weights and of the computation.
        backends: Each expert's own backend, by component.

    Attributes:
        active: The component that the next step trains.
    """

    def __init__(
        self, config: Config, dist: DistContext, precision: Precision, backends: Mapping[str, Backend]
    ) -> None:
        super().__init__(config, dist, precision)
        self._backends = backends
        self._models: dict[str, nn.Module] = {}
        self._idle = IdleExperts(dist.device) if config.memory.offload_idle_expert else None
        self.active = next(iter(backends))
        self.libraries = self._current.libraries
        self.shards_state = self._current.shards_state

    @classmethod
    def memory_layout(cls, job: PlannedJob) -> MemoryLayout:
        """Add the idle experts' state to the layout of the one that trains. `job.sizes` are those of one expert."""
        _require_supported(job.config)
        layout = backend_class(job.config).memory_layout(job)
        idle = job.experts - 1
        frozen_on_device = 0
        if job.config.memory.offload_idle_expert:
            # This needs `strategy=ddp`, under which all trainable weights are on the device.
            frozen_on_device = layout.device.weights - job.sizes.all.trainable
        for state in (layout.device, layout.host):
            state.weights *= job.experts
            state.optimizer *= job.experts
            state.ema *= job.experts
            if job.config.strategy.backend == "deepspeed":
                state.gradients *= job.experts  # An engine may keep its buffers for gradients between its steps.
        layout.gradient_buckets *= job.experts
        layout.device.weights -= idle * frozen_on_device
        layout.idle_experts = idle * frozen_on_device
        if frozen_on_device:
            layout.idle_experts += job.sizes.block.frozen  # The exchange needs a spare buffer of each size.
        return layout

    # Starting and ending a job

    def load(self, meta: MetaDenoiser) -> nn.Module:
        """Load one expert. With `memory.offload_idle_expert`, the one before it goes to the host first."""
        component = meta.adapter.denoiser
        if self._idle:
            self._idle.make_room()
        model = self._models[component] = self._backends[component].load(meta)
        if self._idle:
            self._idle.add(model)
        return model

    def prepare(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        """Wrap one expert, which `load` returned, with the optimizer for its parameters alone."""
        (component,) = (name for name, loaded in self._models.items() if loaded is model)
        self._backends[component].prepare(model, optimizer)

    @property
    def engine(self) -> str:
        """The description of what runs each expert."""
        offloaded = ", the idle one on the host" if self._idle else ""
        return f"{self._current.engine}, for each of {len(self._backends)} experts{offloaded}"

    def files(self) -> dict[str, str]:
        """Return one backend's records, which are the same for all experts."""
        return self._current.files()

    def close(self) -> None:
        """Close each expert's backend."""
        for backend in self._backends.values():
            backend.close()

    # Taking a step

    def activate(self, component: str) -> None:
        """Make the following steps train this expert. Every rank must choose the same one."""
        if component != self.active:
            # The run has one loss scale, which checkpoints store, so it is handed on.
            if scale := self.loss_scale():
                self._backends[component].set_loss_scale(scale)
            self.active = component
        if self._idle:
            self._idle.bring(self._models[component])

    @property
    def _current(self) -> Backend:
        return self._backends[self.active]

    def set_lr(self, multiplier: float) -> None:
        """Set the active expert's learning rates."""
        self._current.set_lr(multiplier)

    def lr_metrics(self) -> Metrics:
        """Return those of the active expert's optimizer."""
        return self._current.lr_metrics()

    def accumulate(self, sync: bool) -> AbstractContextManager[nn.Module]:
        """Yield the active expert."""
        return self._current.accumulate(sync)

    def backward(self, loss: torch.Tensor) -> None:
        """Add to the active expert's gradients."""
        self._current.backward(loss)

    def optimizer_step(self) -> Metrics:
        """Clip the active expert's gradients, and step its optimizer."""
        return self._current.optimizer_step()

    def evaluate(self, fn: Callable[[nn.Module], Result]) -> Result:
        """Run a function on the `Experts`, each wrapped and in eval mode. Calling one brings it to the device."""
        models = Experts()

        def enter(remaining: list[str]) -> Result:
            if not remaining:
                return fn(models)

            def with_model(model: nn.Module) -> Result:
                models[remaining[0]] = model
                return enter(remaining[1:])

            return self._backends[remaining[0]].evaluate(with_model)

        try:
            return enter(list(self._backends))
        finally:
            models.clear()  # `enter` refers to itself, and that cycle would keep the models in memory.

    # Reading and writing the training state

    def _owner(self, name: str) -> tuple[Backend, str]:
        """Return the backend that has a parameter, and the name under which it knows it."""
        component, own_name = split_name(name)
        return self._backends[component], own_name

    @property
    def parameter_names(self) -> list[str]:
        """The stored names of all experts' trainable parameters."""
        return [f"{component}.{name}" for component, one in self._backends.items() for name in one.parameter_names]

    def numel(self, name: str) -> int:
        """Count the elements of any expert's parameter."""
        backend, own_name = self._owner(name)
        return backend.numel(own_name)

    def local_shards(self, writing: bool = False) -> Iterator[Tensors]:
        """Yield the groups of each expert in turn."""
        for component, backend in self._backends.items():
            for group in backend.local_shards(writing):
                yield prefixed(group, component)

    def active_shards(self) -> Iterator[Tensors]:
        """Yield only the active expert's groups."""
        for group in self._current.local_shards():
            yield prefixed(group, self.active)

    @property
    def has_evaluation_weights(self) -> bool:
        """Whether the optimizers, which are all of one kind, have weights of their own for evaluation."""
        return self._current.has_evaluation_weights

    @contextlib.contextmanager
    def evaluation_weights(self, on_host: bool = True) -> Iterator[None]:
        """Give every expert its optimizer's weights for evaluation."""
        with contextlib.ExitStack() as stack:
            for backend in self._backends.values():
                stack.enter_context(backend.evaluation_weights(on_host))
            yield

    def reset_optimizer(self) -> None:
        """Reset every expert's optimizer."""
        for backend in self._backends.values():
            backend.reset_optimizer()

    def shared_optimizer_state(self) -> dict[str, Any]:
        """Return each optimizer's shared state, if it has any, by component."""
        states = {component: backend.shared_optimizer_state() for component, backend in self._backends.items()}
        return {component: state for component, state in states.items() if state}

    def load_shared_optimizer_state(self, shared: Mapping[str, Any]) -> None:
        """Give each optimizer its part of what `shared_optimizer_state` returned."""
        for component, backend in self._backends.items():
            backend.load_shared_optimizer_state(shared.get(component, {}))

    def optimizer_entry(self, name: str) -> dict[str, Any]:
        """Ask the parameter's own backend."""
        backend, own_name = self._owner(name)
        return backend.optimizer_entry(own_name)

    def set_optimizer_entry(self, name: str, entry: dict[str, Any]) -> None:
        """Pass the entry on to the parameter's own backend."""
        backend, own_name = self._owner(name)
        backend.set_optimizer_entry(own_name, entry)

    def new_state_tensor(self, name: str, full: torch.Tensor) -> torch.Tensor:
        """Ask the parameter's own backend."""
        backend, own_name = self._owner(name)
        return backend.new_state_tensor(own_name, full)

    def optimizer_state(self, name: str) -> Tensors:
        """Ask the parameter's own backend."""
        backend, own_name = self._owner(name)
        return backend.optimizer_state(own_name)

    def full_tensor(self, name: str, shard: torch.Tensor) -> torch.Tensor:
        """Have the parameter's own backend gather the tensor."""
        backend, own_name = self._owner(name)
        return backend.full_tensor(own_name, shard)

    def load_full_tensor(self, name: str, shard: torch.Tensor, full: torch.Tensor) -> None:
        """Have the parameter's own backend fill the shard."""
        backend, own_name = self._owner(name)
        backend.load_full_tensor(own_name, shard, full)

    def loss_scale(self) -> LossScale | None:
        """Return the run's loss scale, which the active expert holds."""
        return self._current.loss_scale()

    def set_loss_scale(self, state: LossScale) -> None:
        """Set the run's loss scale."""
        self._current.set_loss_scale(state)
