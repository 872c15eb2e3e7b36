"""Samples with the stock diffusers pipeline, while only the denoiser that is training has to be in memory.

The prompt handling, the guidance and the scheduler are diffusers' own, but the pipeline is given stubs in place of its
models. It is run in two ways:

1. `record` runs it with real encoders as far as its first denoising step, and records what they return. This happens
   before the denoiser is loaded.
2. `run` replays those recorded embeddings in place of the encoders, and passes the denoiser's calls to the live model.
   It stops where the VAE would decode, and returns the latents for the caller to decode later.
"""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from diffusers.models.modeling_outputs import AutoencoderKLOutput
from torch import nn

from vidtune.errors import UserError
from vidtune.evaluation.requests import SampleRequest
from vidtune.loading.parts import Parts
from vidtune.models.adapter import Adapter, Encoders
from vidtune.types import Tensors
from vidtune.utils.modules import CPU, assign, placeholder

# The methods in which diffusers' pipelines run their encoders, with the stage of encoding that each belongs to.
_ENCODING_METHODS = {"encode_prompt": "text", "encode_image": "condition", "_encode_image": "condition"}

# Takes the name of the denoiser that the pipeline called and the call's arguments by name, and returns the prediction.
Denoise = Callable[[str, dict[str, Any]], torch.Tensor]


class Latents(NamedTuple):
    """The arguments with which the pipeline would have called its VAE's `decode`.

    `tensor` is on the CPU. It is [1, C, T, H, W], or [T, C, H, W] for a VAE that decodes single frames.
    """

    tensor: torch.Tensor
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class StopPipeline(Exception):
    """Raised from inside a stock pipeline's call to end it early."""


class StockPipeline:
    """The adapter's stock pipeline, run with stubs in place of its models. Call `build_stubs` before anything else.

    Attributes:
        stages: The stages of encoding that `record` must be called for, in order, with the components of each.
    """

    def __init__(self, adapter: Adapter, device: torch.device, progress: bool) -> None:
        self._adapter = adapter
        self._device = device
        self._progress = progress
        self._stubs: dict[str, Any] = {}
        stage_parts = {"text": adapter.text_parts, "condition": adapter.condition_parts}
        self.stages = {stage: names for stage, names in stage_parts.items() if names}

    def build_stubs(self) -> None:
        """Build the stubs of the denoisers and of the VAE, which all later calls share."""
        for name in (*self._adapter.denoisers(), "vae"):
            self._stubs[name] = stub_model(self._adapter.parts, name, self._device)
        _load_stored_buffers(self._adapter.parts, "vae", self._stubs["vae"])

    def record(self, request: SampleRequest, embeddings: Tensors, stage: str, encoders: Encoders) -> None:
        """Run one stage's encoders, and add their outputs to `embeddings`. The "text" stage must be recorded first."""

        def stop(name: str, arguments: dict[str, Any]) -> torch.Tensor:
            raise StopPipeline

        loaded = {name: encoders[name] for name in self.stages[stage]}
        with contextlib.ExitStack() as hooks:
            for part in loaded.values():
                if isinstance(part, nn.Module):
                    hooks.enter_context(part.register_forward_pre_hook(_move_inputs_to_module, with_kwargs=True))
            self._call(request, _EmbeddingRecorder(embeddings, self._device, stage), loaded, stop, steps=None)

    def run(self, request: SampleRequest, embeddings: Tensors, denoise: Denoise, steps: int | None = None) -> Latents:
        """Denoise one video from its recorded embeddings. `steps` overrides the request's own number."""
        latents = self._call(request, _EmbeddingRecorder(embeddings, self._device, None), {}, denoise, steps)
        if latents is None:
            raise UserError(f"{self._adapter.parts.pipeline} encodes or decodes in a way that sampling cannot follow.")
        return latents

    @torch.no_grad()
    def _call(
        self,
        request: SampleRequest,
        recorder: "_EmbeddingRecorder",
        loaded: Encoders,
        denoise: Denoise,
        steps: int | None,
    ) -> Latents | None:
        """Call the pipeline with the real components in `loaded`. Return None if it stops before it would decode."""
        pipeline = self._build_pipeline(recorder, loaded)
        result: Latents | None = None

        def posterior_parameters(pixels: torch.Tensor) -> torch.Tensor:
            vae = loaded["vae"]
            return vae.encode(pixels.to(vae.device)).latent_dist.parameters

        # The posterior is recorded, and not a sample of it, so that the pipeline draws its own random numbers as usual.
        recorded_posterior = recorder.wrap("vae", "condition", posterior_parameters)

        def encode(pixels: torch.Tensor) -> AutoencoderKLOutput:
            return AutoencoderKLOutput(DiagonalGaussianDistribution(recorded_posterior(pixels)))

        def decode(latents: torch.Tensor, *args: Any, **kwargs: Any) -> None:
            nonlocal result
            result = Latents(latents.cpu(), args, kwargs)
            raise StopPipeline

        patches: list[tuple[Any, str, Any]] = [
            (self._stubs["vae"], "encode", encode),
            (self._stubs["vae"], "decode", decode),
        ]
        for name in self._adapter.denoisers():
            patches.append((self._stubs[name], "forward", forward_to(denoise, name, self._stubs[name])))
        with _patched(patches), _noise_from_any_generator(), contextlib.suppress(StopPipeline):
            pipeline(**self._arguments(request, steps))
        return result

    def _build_pipeline(self, recorder: "_EmbeddingRecorder", loaded: Encoders) -> Any:
        """Construct the pipeline with a fresh scheduler, and route its encoding methods through `recorder`."""
        parts = self._adapter.parts
        components = {**dict.fromkeys(parts.names), **loaded, **self._stubs, "scheduler": parts.load("scheduler")}
        pipeline = self._adapter.pipeline(components)
        show_progress = self._progress and not recorder.stage
        # With `disable=None`, tqdm draws the bar only on a terminal.
        pipeline.set_progress_bar_config(disable=None if show_progress else True, leave=False)
        for method, stage in _ENCODING_METHODS.items():
            if hasattr(pipeline, method):
                setattr(pipeline, method, recorder.wrap(method, stage, getattr(pipeline, method)))
        return pipeline

    def _arguments(self, request: SampleRequest, steps: int | None) -> dict[str, Any]:
        video = request.video
        arguments = self._adapter.sampling_inputs(
            request.clip, video.prompt or "", video.negative_prompt, video.guidance
        )
        if self._adapter.optional_image and video.image is None:
            del arguments["image"]
        steps = steps or video.inference_steps
        if steps:
            arguments["num_inference_steps"] = steps
        # On the CPU, a seed gives the same noise whatever device samples.
        arguments["generator"] = torch.Generator().manual_seed(video.seed)
        return arguments


class _EmbeddingRecorder:
    """Records the results of one stage's encoder calls in `embeddings`, and replays all the results that it holds.

    The keys are stored in the cache. The result of a function's first call is under `NAME.0`, or under `NAME.0.0`,
    `NAME.0.1` and so on if it is a tuple. None is stored as an empty tensor. If `stage` is None, nothing is recorded.
    """

    def __init__(self, embeddings: Tensors, device: torch.device, stage: str | None) -> None:
        self._embeddings = embeddings
        self._device = device
        self.stage = stage

    def wrap(self, name: str, stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return a replacement for `function`, which must return a tensor, or a tuple of tensors and Nones."""
        calls = itertools.count()

        def replacement(*args: Any, **kwargs: Any) -> Any:
            key = f"{name}.{next(calls)}"
            if stage == self.stage:
                self._record(key, function(*args, **kwargs))
            return self._replay(key)

        return replacement

    def _record(self, key: str, result: Any) -> None:
        if isinstance(result, tuple):
            for index, tensor in enumerate(result):
                self._embeddings[f"{key}.{index}"] = self._to_stored(tensor)
        else:
            self._embeddings[key] = self._to_stored(result)

    def _replay(self, key: str) -> Any:
        if key in self._embeddings:
            return self._from_stored(self._embeddings[key])
        items: list[torch.Tensor | None] = []
        while f"{key}.{len(items)}" in self._embeddings:
            items.append(self._from_stored(self._embeddings[f"{key}.{len(items)}"]))
        if not items:
            raise StopPipeline  # The pipeline has reached a stage that has not been recorded yet.
        return tuple(items)

    @staticmethod
    def _to_stored(tensor: torch.Tensor | None) -> torch.Tensor:
        if tensor is None:
            return torch.empty(0)
        return tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)

    def _from_stored(self, tensor: torch.Tensor) -> torch.Tensor | None:
        if not tensor.numel():
            return None
        # Pipelines keep their latents in the dtype of their embeddings, so this keeps the latents in fp32.
        dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
        return tensor.to(self._device, dtype, copy=True)


def stub_model(parts: Parts, name: str, device: torch.device = CPU) -> Any:
    """Build a model with its real class and config, for a pipeline to read, but with no memory behind its weights.

    Unlike a model on the meta device, it reports that it is on `device`, in fp32. Pipelines put their tensors there.
    """
    model = parts.empty(name)
    zero = placeholder(torch.Size(), device)
    for key, parameter in list(model.named_parameters()):
        assign(model, key, zero.expand(parameter.shape))
    return model


def _load_stored_buffers(parts: Parts, name: str, stub: nn.Module) -> None:
    """Give a stub the buffers that are stored with its weights. Some pipelines normalize their latents with those."""
    stored = stub.state_dict().keys() & dict(stub.named_buffers())
    if stored:
        weights = parts.weights(name, parts.empty(name))
        for key in stored:
            assign(stub, key, weights[key].to(stub.get_buffer(key).dtype))


def forward_to(denoise: Denoise, name: str, stub: nn.Module) -> Callable[..., tuple[torch.Tensor]]:
    """Return a `forward` for the stub of the denoiser `name`, which hands each call to `denoise`.

    The arguments are passed by name and in the order of the real `forward`, so the noisy latents come first.
    """
    signature = inspect.signature(stub.forward)

    def forward(*args: Any, **kwargs: Any) -> tuple[torch.Tensor]:
        return (denoise(name, dict(signature.bind(*args, **kwargs).arguments)),)

    return forward


def _move_inputs_to_module(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Move an encoder's inputs to its own device. Some pipelines send them to the denoiser's, wherever it is."""

    def move(value: Any) -> Any:
        return value.to(module.device) if isinstance(value, torch.Tensor) else value

    return tuple(map(move, args)), {name: move(value) for name, value in kwargs.items()}


@contextlib.contextmanager
def _noise_from_any_generator() -> Iterator[None]:
    """Let `torch.randn` fill a GPU's tensor from a generator on the CPU, as diffusers' `randn_tensor` does.

    Some pipelines call it directly, and would refuse the generator that makes a sample the same on every device.
    """
    randn = torch.randn

    def draw(*args: Any, **options: Any) -> torch.Tensor:
        generator, device = options.get("generator"), options.get("device")
        if generator is None or device is None:
            return randn(*args, **options)
        return randn(*args, **options | {"device": generator.device}).to(device)

    with mock.patch.object(torch, "randn", draw):
        yield


@contextlib.contextmanager
def _patched(patches: list[tuple[Any, str, Any]]) -> Iterator[None]:
    """Set each (object, attribute, value) for a while. Left in place, they would keep the real models alive."""
    for owner, name, value in patches:
        setattr(owner, name, value)
    try:
        yield
    finally:
        for owner, name, _ in patches:
            delattr(owner, name)
