"""`Loss`, the interface of a training loss that `loss.name` selects, and the Huber loss. See docs/extending.md."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from vidtune.config.class_paths import construct
from vidtune.config.schema import LossConfig
from vidtune.denoiser.batch import family_loss
from vidtune.errors import UserError
from vidtune.models.adapter import Adapter
from vidtune.types import Tensors


class LossBatch:
    """All that a `Loss` can know about one micro-batch of B clips. vidtune makes it, with its tensors on the device.

    Attributes:
        step: The number of the step, counted from 1. It is 0 in the trial steps that come before training.
        tensors: `noisy` [B, C, T, H, W], `timestep` [B], and the conditioning under the adapter's own keys. If any clip
            has a mask, there is `loss_mask` [B, 1, T, H, W]. With prior preservation, there is `is_prior`, bool [B].
        levels: Each clip's noise level, from 0 (clean) to 1 (pure noise), as fp32 [B].
        block_outputs: The output of each block in `Loss.blocks`, under the same number. For a transformer, that is all
            of the video's tokens, [B, tokens, width], even under context parallelism.
    """

    def __init__(
        self,
        adapter: Adapter,
        step: int,
        tensors: Tensors,
        levels: Sequence[float],
        block_outputs: Mapping[int, torch.Tensor],
        output: torch.Tensor,
    ) -> None:
        self.step = step
        self.tensors = tensors
        self.levels = torch.tensor(levels).to(output.device, non_blocking=True)
        self.block_outputs = block_outputs
        self._adapter = adapter
        self._levels = levels
        self._output = output

    def mean(self, errors: torch.Tensor) -> torch.Tensor:
        """Average each clip's errors over the part that counts: within its loss mask, and not the given frames.

        Args:
            errors: An error for each position of the latents, as [B, any number of channels, T, H, W].

        Returns:
            fp32 [B].
        """
        return self._adapter.mean_error(errors, self.tensors)

    def default_loss(self) -> torch.Tensor:
        """Compute the loss that training would use without `loss.name`, from `Adapter.loss`.

        Returns:
            Each clip's loss, as fp32 [B]. For most families it is the mean squared error.
        """
        unweighted = self.tensors | {"weight": torch.ones_like(self.tensors["weight"])}
        losses = []
        for index in range(len(self._output)):
            row = {name: tensor[index : index + 1] for name, tensor in unweighted.items()}
            losses.append(family_loss(self._adapter, self._output[index : index + 1], row))
        return torch.stack(losses)

    def to_clean(self, prediction: torch.Tensor) -> torch.Tensor:
        """Convert a prediction to the clean latents x0 that it implies, whatever the family's objective is.

        Args:
            prediction: [B, C, T, H, W]. Pass the target to get the true clean latents.

        Returns:
            fp32 [B, C, T, H, W].
        """
        objective = self._adapter.objective()
        coefficients = []
        for level in self._levels:
            # The input and the target are two linear equations in x0 and the noise.
            noisy, target = objective.input(level), objective.target(level)
            determinant = noisy.clean * target.noise - noisy.noise * target.clean
            coefficients.append([target.noise / determinant, -noisy.noise / determinant])
        table = torch.tensor(coefficients).to(prediction.device, non_blocking=True)
        of_noisy, of_prediction = table.T[..., None, None, None, None]
        return of_noisy * self.tensors["noisy"] + of_prediction * prediction.float()


class Loss(nn.Module, ABC):
    """A training loss, which `loss.name` names by its class path. The held-out loss stays the family's own.

    Its parameters that require a gradient are trained, saved and exported with the denoiser's. Create them in the
    constructor, on the CPU, where the global generator has been seeded from `train.seed`, and use all of them in every
    call. A loss keeps no other state. It is also called in trial steps, for padding, and on fake tensors by the plan.

    Args:
        adapter: The model's adapter, whose `config` gives the denoiser's sizes. Any further parameters of a subclass's
            constructor are `loss.options`.

    Attributes:
        blocks: The numbers of the denoiser's blocks whose outputs `forward` needs. They index the blocks as a list.
    """

    blocks: Sequence[int] = ()

    def __init__(self, adapter: Adapter) -> None:
        super().__init__()

    @abstractmethod
    def forward(
        self, prediction: torch.Tensor, target: torch.Tensor, batch: LossBatch
    ) -> torch.Tensor | tuple[torch.Tensor, Mapping[str, torch.Tensor]]:
        """Compute each clip's loss. This runs under the same autocast as the denoiser.

        Args:
            prediction: The denoiser's prediction, as fp32 [B, C, T, H, W].
            target: What it should have been, likewise.
            batch: The rest of the micro-batch, and helpers such as `batch.mean`.

        Returns:
            The losses, [B], which vidtune weights by `objective.weighting` and averages over the global batch. Or a
            pair of those and of terms by name, each [B], which are averaged likewise and logged as `loss/NAME`. Every
            call must return the same names.
        """


class Huber(Loss):
    """The squared error up to `delta`, and a linear one beyond it, so that outliers count for less.

    It is twice PyTorch's Huber loss, so that for small errors it is on the scale of the mean squared error.
    """

    def __init__(self, adapter: Adapter, delta: float = 1.0) -> None:
        super().__init__(adapter)
        if not 0 < delta < math.inf:
            raise UserError(f"loss.options.delta={delta} must be above 0. For example: loss.options.delta=0.5")
        self.delta = delta

    def forward(self, prediction: torch.Tensor, target: torch.Tensor, batch: LossBatch) -> torch.Tensor:
        """Return each clip's mean Huber error."""
        return batch.mean(2 * nn.functional.huber_loss(prediction, target, reduction="none", delta=self.delta))


def build_loss(config: LossConfig, adapter: Adapter) -> Loss | None:
    """Construct the loss that the config names, or return None for the family's own."""
    if config.name == "default":
        return None
    path = f"{__name__}.{Huber.__name__}" if config.name == "huber" else config.name
    base: Any = Loss
    loss = construct("loss.name", path, base, "loss.options", config.options, adapter)
    if not hasattr(loss, "training"):  # The constructor of `nn.Module` sets this.
        raise UserError(f"The constructor of {type(loss).__name__} must begin with super().__init__(adapter).")
    return loss
