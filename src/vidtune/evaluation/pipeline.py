"""Runs the stock pipeline with no weights in it.

Beforehand, it runs as far as its first denoising step while what its encoders return is recorded. Afterwards that tape
stands in for them, its denoiser's calls are passed on, and it stops where decoding would begin. So the prompt handling,
guidance and scheduler are diffusers' own, and yet only the model that is training has to be in memory.
"""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from diffusers.models.modeling_outputs import AutoencoderKLOutput
from torch import nn

from vidtune.config.schema import ValidationConfig
from vidtune.errors import UserError
from vidtune.evaluation.requests import Request
from vidtune.models.adapter import Adapter, Encoders
from vidtune.types import Tensors
from vidtune.utils.modules import assign, placeholder

# The methods in which diffusers' pipelines run their encoders, by stage.
_METHODS = {"encode_prompt": "text", "encode_image": "condition", "_encode_image": "condition"}

# From a denoiser's name and its arguments to its prediction.
Denoise = Callable[[str, dict[str, Any]], torch.Tensor]


class Latents(NamedTuple):
    """What the pipeline would have called its VAE's `decode` with."""

    tensor: torch.Tensor
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Stop(Exception):
    """The pipeline has come as far as it is wanted to."""


class StockPipeline:
    def __init__(self, adapter: Adapter, settings: ValidationConfig, device: torch.device, progress: bool) -> None:
        self._adapter, self._settings, self._device, self._progress = adapter, settings, device, progress
        self._hollow = {name: _hollow(adapter, name, device) for name in (*adapter.denoisers(), "vae")}
        used = {"text": adapter.text_parts, "condition": adapter.condition_parts}
        self.stages = {stage: names for stage, names in used.items() if names}

    def record(self, request: Request, tape: Tensors, stage: str, encoders: Encoders) -> None:
        """Adds one stage to `tape`, with only that stage's encoders. Text must come first."""

        def denoise(name: str, arguments: dict[str, Any]) -> torch.Tensor:
            raise _Stop

        parts = {name: encoders[name] for name in self.stages[stage]}
        with contextlib.ExitStack() as hooks:
            for part in parts.values():
                if isinstance(part, nn.Module):
                    hooks.enter_context(part.register_forward_pre_hook(_to_own_device, with_kwargs=True))
            self._call(request, _Tape(tape, self._device, stage), parts, denoise, steps=None)

    def run(self, request: Request, tape: Tensors, denoise: Denoise, steps: int | None = None) -> Latents:
        if latents := self._call(request, _Tape(tape, self._device, None), {}, denoise, steps):
            return latents
        raise UserError(f"{self._adapter.parts.pipeline} encodes or decodes in a way that sampling cannot follow.")

    @torch.no_grad()
    def _call(
        self, request: Request, tape: "_Tape", real: Encoders, denoise: Denoise, steps: int | None
    ) -> Latents | None:
        adapter, vae, arrived = self._adapter, self._hollow["vae"], list[Latents]()

        def posterior(pixels: torch.Tensor) -> torch.Tensor:
            return real["vae"].encode(pixels.to(real["vae"].device)).latent_dist.parameters

        def decode(latents: torch.Tensor, *args: Any, **kwargs: Any) -> None:
            arrived.append(Latents(latents.cpu(), args, kwargs))
            raise _Stop

        parts = {**dict.fromkeys(adapter.parts.names), **real, **self._hollow}
        pipeline = adapter.pipeline(parts | {"scheduler": adapter.parts.load("scheduler")})
        pipeline.set_progress_bar_config(disable=None if self._progress and not tape.recording else True, leave=False)
        for method, stage in _METHODS.items():
            if hasattr(pipeline, method):
                setattr(pipeline, method, tape.through(method, stage, getattr(pipeline, method)))
        encode = tape.through("vae", "condition", posterior)
        patches = [
            (vae, "encode", lambda pixels: AutoencoderKLOutput(DiagonalGaussianDistribution(encode(pixels)))),
            (vae, "decode", decode),
            *((self._hollow[name], "forward", self._passing_on(name, denoise)) for name in adapter.denoisers()),
        ]
        with _patched(patches), contextlib.suppress(_Stop):
            pipeline(**self._arguments(request, steps))
        return arrived[0] if arrived else None

    def _passing_on(self, name: str, denoise: Denoise) -> Callable[..., tuple[torch.Tensor]]:
        signature = inspect.signature(self._hollow[name].forward)
        return lambda *args, **kwargs: (denoise(name, dict(signature.bind(*args, **kwargs).arguments)),)

    def _arguments(self, request: Request, steps: int | None) -> dict[str, Any]:
        settings = self._settings
        arguments = self._adapter.sampling_inputs(
            request.clip, request.video.prompt or "", settings.negative_prompt, settings.guidance
        )
        if steps := steps or settings.inference_steps:
            arguments["num_inference_steps"] = steps
        # On the CPU, a seed gives the same noise whatever device samples.
        return arguments | {"generator": torch.Generator().manual_seed(request.video.seed)}


class _Tape:
    """Plays back what it holds, call by call, and adds the calls of the stage that it is `recording`."""

    def __init__(self, tensors: Tensors, device: torch.device, recording: str | None) -> None:
        self._tensors, self._device, self.recording = tensors, device, recording

    def through(self, name: str, stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` returns a tensor, or a tuple of tensors and Nones."""
        return functools.partial(self._answer, name, itertools.count(), stage, function)

    def _answer(
        self, name: str, calls: Iterator[int], stage: str, function: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        key, tensors = f"{name}.{next(calls)}", self._tensors
        if stage == self.recording:
            result = function(*args, **kwargs)
            items = {f"{key}.{n}": one for n, one in enumerate(result)} if isinstance(result, tuple) else {key: result}
            tensors |= {name: _stored(tensor) for name, tensor in items.items()}
        if key in tensors:
            return self._restored(tensors[key])
        keys = itertools.takewhile(tensors.__contains__, (f"{key}.{n}" for n in itertools.count()))
        if several := tuple(self._restored(tensors[one]) for one in keys):
            return several
        raise _Stop

    def _restored(self, tensor: torch.Tensor) -> torch.Tensor | None:
        # Pipelines keep their latents in the dtype of these, and so now in fp32.
        dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
        return tensor.to(self._device, dtype, copy=True) if tensor.numel() else None


def _to_own_device(part: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Some pipelines send an encoder's inputs to the denoiser's device, though the encoder is on the host."""

    def moved(value: Any) -> Any:
        return value.to(part.device) if isinstance(value, torch.Tensor) else value

    return tuple(map(moved, args)), {name: moved(value) for name, value in kwargs.items()}


def _stored(tensor: torch.Tensor | None) -> torch.Tensor:
    return torch.empty(0) if tensor is None else tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)


def _hollow(adapter: Adapter, name: str, device: torch.device) -> Any:
    """The real class and config, for the pipeline to read. It says that it is on `device`, in fp32."""
    model = adapter.parts.empty(name)
    zero = placeholder(torch.Size(), device)
    for key, parameter in list(model.named_parameters()):
        assign(model, key, zero.expand(parameter.shape))
    return model


@contextlib.contextmanager
def _patched(patches: list[tuple[Any, str, Any]]) -> Iterator[None]:
    """Left in place, the patches would keep the encoders and the live model alive."""
    for owner, name, value in patches:
        setattr(owner, name, value)
    try:
        yield
    finally:
        for owner, name, _ in patches:
            delattr(owner, name)
