"""What the loop needs from a backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from vidtune.config.schema import Config
from vidtune.denoiser.build import MetaDenoiser
from vidtune.denoiser.precision import Precision
from vidtune.distributed.context import DistContext
from vidtune.types import Tensors

Metrics = dict[str, torch.Tensor | float]
Result = TypeVar("Result")

# The steps without an overflow after which the loss scale doubles.
SCALE_WINDOW = 2000


class LossScale(NamedTuple):
    scale: float = 2.0**16
    good_steps: int = 0


class Backend(ABC):
    """Every rank must make the same calls, in the same order.

    A *piece* is this rank's part of a trainable parameter, or of a tensor that is laid out like it. It may be all of
    it, or empty. Checkpoints and the EMA are written in terms of pieces, and so are the same under every strategy.
    """

    # The packages, beyond vidtune's usual ones, whose versions are recorded in result.json.
    libraries: tuple[str, ...] = ()

    # The wrapped model, its optimizer, and its trainable parameters by stored name. `prepare` sets both.
    _model: Any
    _optimizer: Any
    _parameters: dict[str, nn.Parameter]

    def __init__(self, config: Config, dist: DistContext, precision: Precision) -> None:
        """Refuses what the backend cannot do. No weight has been loaded yet."""
        self.config, self.dist, self.precision = config, dist, precision

    @classmethod
    def shards_parameters(cls, config: Config) -> bool:
        """Whether a forward pass gathers weights from other ranks, so that no rank can call the model alone."""
        return False

    @abstractmethod
    def load(self, meta: MetaDenoiser) -> nn.Module:
        """Fills the model, or this rank's shard of it, tensor by tensor."""

    @abstractmethod
    def prepare(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None: ...

    @property
    @abstractmethod
    def engine(self) -> str:
        """Read from the live wrapper, since libraries fall back to another without a word."""

    def files(self) -> dict[str, str]:
        """Text to keep in the run folder, by file name."""
        return {}

    def set_lr(self, multiplier: float) -> None:
        """Set each parameter group's learning rate to `multiplier` times its base rate, before a step's first pass."""
        for group in self._optimizer.param_groups:
            group["lr"] = group["base_lr"] * multiplier

    @abstractmethod
    def accumulate(self, sync: bool) -> AbstractContextManager[nn.Module]:
        """Wrap one micro-batch's forward and backward passes, and yield the model to call.

        `sync` is true for a step's last micro-batch, after which the gradients must be reduced over the ranks.
        """

    @abstractmethod
    def backward(self, loss: torch.Tensor) -> None:
        """Add the gradients of a scalar loss. They are summed, not averaged, over micro-batches and replicas."""

    @abstractmethod
    def optimizer_step(self) -> Metrics:
        """Clips, updates and clears the gradients. Returns `grad_norm` (before clipping) and any other metrics.

        If `grad_norm` is not finite, no rank has changed a weight or the optimizer's state.
        """

    def evaluate(self, fn: Callable[[nn.Module], Result]) -> Result:
        """`fn(model)` in eval mode and without gradients, between steps. Ranks must call the model equally often."""
        self._model.eval()
        try:
            with torch.no_grad():
                return fn(self._model)
        finally:
            self._model.train()
            self._reshard()

    @abstractmethod
    def _reshard(self) -> None:
        """Drops the gathered weights that a forward pass keeps for its backward pass."""

    @abstractmethod
    def local_shards(self, writing: bool = False) -> Iterator[Tensors]:
        """The live pieces of the trainable weights, in groups. A group is valid only until the next is asked for.

        With `writing`, the model takes up what is written to them. Every rank must read to the end.
        """

    @abstractmethod
    def optimizer_state(self, name: str) -> Tensors:
        """The live pieces of a parameter's optimizer state, while its group is valid. Empty before the first step."""

    @abstractmethod
    def full_tensor(self, name: str, piece: torch.Tensor) -> torch.Tensor:
        """The whole tensor, which may be the piece itself."""

    @abstractmethod
    def load_full_tensor(self, name: str, piece: torch.Tensor, whole: torch.Tensor) -> None:
        """Copies this rank's part of `whole` into `piece`."""

    @property
    def parameter_names(self) -> list[str]:
        """Of the trainable parameters."""
        return list(self._parameters)

    def numel(self, name: str) -> int:
        """The elements of the whole parameter."""
        return self._parameters[name].numel()

    @abstractmethod
    def loss_scale(self) -> LossScale | None:
        """None unless the loss is scaled."""

    @abstractmethod
    def set_loss_scale(self, state: LossScale) -> None:
        """Has no effect unless the loss is scaled."""

    def close(self) -> None:  # noqa: B027
        """Undoes whatever would keep the model alive once the backend is dropped."""
