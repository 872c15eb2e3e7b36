"""Runs a `Loss` inside the denoiser's own forward pass.

DDP, FSDP and DeepSpeed all expect a model's parameters to be used while the model is being called. A loss may have
parameters, so the denoiser's `forward` is given a second form, which takes a whole micro-batch and returns its loss.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from vidtune.denoiser.batch import PRIOR_TERM, MicroBatch
from vidtune.denoiser.build import MetaDenoiser
from vidtune.denoiser.loss import LossBatch
from vidtune.denoiser.loss_mask import requiring_use_of_mask
from vidtune.errors import UserError
from vidtune.types import IS_PRIOR, Tensors
from vidtune.utils.torch_compat import buffer_versions


def loss_and_terms(model: nn.Module, batch: MicroBatch, step: int) -> Tensors:
    """Return a micro-batch's share of the step's `loss`, and of each `loss/NAME`, from a model with a `LossForward`."""
    return model(micro_batch=batch, step=step)


class LossForward:
    """Takes the place of the denoiser's `forward`, and passes ordinary calls on to it.

    Args:
        meta: The denoiser and its loss.
        device: The device that the model runs on.
        gather: Under context parallelism, turns this rank's tokens into all of the video's.
    """

    def __init__(
        self, meta: MetaDenoiser, device: torch.device, gather: Callable[[torch.Tensor], torch.Tensor] | None
    ) -> None:
        assert meta.loss is not None
        self._loss = meta.loss
        self._name = type(meta.loss).__name__
        self._denoise = meta.model.forward
        self._blocks = list(meta.blocks.values())
        main_blocks = [block for name, block in meta.blocks.items() if name.rpartition(".")[0] != meta.adapter.branch]
        self._last_block = main_blocks[-1]
        self._adapter = meta.adapter
        self._dtype = meta.precision.compute
        self._device = device
        self._gather = gather
        self._term_names: list[str] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Return what `loss_and_terms` asks for, or else what the denoiser itself returns."""
        if "micro_batch" in kwargs:
            return self._compute(**kwargs)
        return self._denoise(*args, **kwargs)

    def _compute(self, micro_batch: MicroBatch, step: int) -> Tensors:
        adapter, dtype = self._adapter, self._dtype
        tensors = micro_batch.on(self._device)
        inputs = adapter.denoiser_inputs(tensors["noisy"], tensors["timestep"], tensors, dtype)
        with self._recording_blocks() as block_outputs:
            output = adapter.predict(self._denoise, inputs, tensors["noisy"].shape)

        weight = tensors["weight"]
        levels = micro_batch.levels
        if not micro_batch.specs:
            levels = [sum(adapter.objective().bounds) / 2] * len(weight)
            tensors = _without_zeros(tensors)
        batch = LossBatch(adapter, step, tensors, levels, block_outputs, output)
        target = tensors["target"]
        prediction = output[:, : target.shape[1]].float()  # Further channels hold a learned variance.

        buffers = buffer_versions(self._loss)
        with (
            torch.autocast(self._device.type, dtype, enabled=dtype != torch.float32),
            requiring_use_of_mask(tensors, self._name, "Average its errors with batch.mean(errors)."),
        ):
            returned = self._loss(prediction, target, batch)
        if changed := buffer_versions(self._loss).items() - buffers.items():
            raise UserError(
                f"{self._name} changes its buffer {min(changed)[0]}, which would differ between ranks and be lost on "
                "resuming. A loss can keep only parameters and constants. In place of a BatchNorm, use a LayerNorm."
            )
        terms = self._checked(returned, len(weight))
        if IS_PRIOR in tensors:
            if PRIOR_TERM in terms:
                raise UserError(f"{self._name} returns a term called prior, which prior preservation logs. Rename it.")
            terms[PRIOR_TERM] = terms["loss"].detach() * tensors[IS_PRIOR]
        return {name: (values.float() * weight).sum() for name, values in terms.items()}

    @contextlib.contextmanager
    def _recording_blocks(self) -> Iterator[dict[int, torch.Tensor]]:
        """Collect the outputs that the loss asks for.

        A hook runs outside of the block's `forward`, and so outside of its gradient checkpointing and its compiling.
        """
        outputs: dict[int, torch.Tensor] = {}

        def record(number: int, block: nn.Module, arguments: Any, output: Any) -> None:
            tokens = output[0] if isinstance(output, tuple) else output
            # The last block has gathered its tokens already.
            outputs[number] = self._gather(tokens) if self._gather and block is not self._last_block else tokens

        with contextlib.ExitStack() as hooks:
            for number in self._loss.blocks:
                hooks.enter_context(self._blocks[number].register_forward_hook(functools.partial(record, number)))
            yield outputs

    def _checked(self, returned: Any, clips: int) -> Tensors:
        """Return what the loss returned under the names that are logged, and refuse anything but a value per clip."""
        loss, terms = returned if isinstance(returned, tuple) and len(returned) == 2 else (returned, {})
        if not isinstance(terms, Mapping):
            raise UserError(f"{self._name} must return the losses, or a pair of them and a dict of named terms.")
        names = sorted(terms)
        named = {"loss": loss} | {f"loss/{name}": terms[name] for name in names}
        for name, values in named.items():
            found = list(values.shape) if isinstance(values, torch.Tensor) else f"a {type(values).__name__}"
            if found != [clips]:
                raise UserError(
                    f"{self._name} must return {name} as a tensor with one value for each clip, [{clips}], and not as "
                    f"{found}. batch.mean(errors) makes one from the errors of all positions."
                )
        if self._term_names is None:
            self._term_names = names
        if names != self._term_names:
            raise UserError(
                f"{self._name} returned the terms {self._term_names} and later {names}. The ranks add them up, so "
                "return the same ones in every call, with zeros for one that does not apply."
            )
        return {name: values if name == "loss" else values.detach() for name, values in named.items()}


def _without_zeros(padding: Tensors) -> Tensors:
    """Replace the zeros that padding is made of. A loss may divide by a norm, and a weight of 0 does not undo a NaN."""
    return {
        name: torch.rand_like(tensor) if tensor.is_floating_point() and name not in ("timestep", "weight") else tensor
        for name, tensor in padding.items()
    }
