"""The interface between a model family and everything else. docs/adding-a-model.md walks through it."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import diffusers
import torch
from torch import nn

from vidtune.loading.parts import Parts
from vidtune.objectives import Objective
from vidtune.types import Bucket, Clip, Geometry, Shapes, Tensors

Encoders = Mapping[str, Any]
ATTENTION_PROJECTIONS = r"\.(to_q|to_k|to_v|to_out\.0)$"


class Group(NamedTuple):
    """Parameters that users can select by one name, with what they are in plain words."""

    pattern: str
    description: str


class TokenPlan(NamedTuple):
    """How the blocks' arguments are split along the sequence, for context parallelism."""

    heads: int
    # The arguments, each [B, tokens, width], that a block returns updated. The video's comes first.
    streams: tuple[str, ...]
    # The arguments that have an entry for each video token, with the axis that counts them.
    tables: Mapping[str, int]
    # A pattern for the attention modules in which the streams' tokens attend to each other.
    attention: str = r"\.attn1$"


SELF_ATTENTION = Group(
    r"\.attn1\.",
    "self-attention. This model has no layers for time alone: frames exchange information only there, "
    "and the same weights also mix space",
)


class Adapter(ABC):
    """All that is particular to one family. Outside it, latents are always [B, C, T, H, W].

    Constructor keywords after `parts` are the family's `model.options`. Encoders return tensors with a batch
    dimension of 1, which are cached, merged into one `sample` mapping and concatenated into batches.
    """

    # The stock pipeline classes whose folders this adapter accepts, and the part that it trains.
    pipelines: tuple[str, ...]
    denoiser = "transformer"
    # Class names of the repeated blocks: the units of checkpointing and quantisation.
    blocks: tuple[str, ...]
    groups: Mapping[str, Group] = {"temporal": SELF_ATTENTION}
    lora_targets = ATTENTION_PROJECTIONS
    # The parts that each stage of encoding uses. A stage without parts is skipped.
    text_parts: tuple[str, ...] = ("tokenizer", "text_encoder")
    video_parts: tuple[str, ...] = ("vae",)
    condition_parts: tuple[str, ...] = ()
    # The default share of samples that train the unconditional branch.
    condition_dropout = 0.1
    # Whether `encode_condition` uses its `noise`, and whether it draws anything else from `clip.generator`.
    noisy_condition = False
    random_condition = False
    # The keys of a clip's metadata that `encode_condition` reads. It is given no others.
    metadata_keys: tuple[str, ...] = ()
    # Leading latent frames that the denoiser is given clean, and that the loss leaves out.
    given_frames = 0
    # Raise this when a change alters what the encoders return, so that cached entries are made again.
    encoding_version = 1
    # The options that encoding does not depend on, so that runs which differ in them share a cache.
    denoiser_options: tuple[str, ...] = ()

    def __init__(self, parts: Parts) -> None:
        self.parts = parts

    @property
    def config(self) -> Any:
        """The denoiser's config, with its class's defaults filled in."""
        return self.parts.config(self.denoiser)

    @abstractmethod
    def geometry(self) -> Geometry: ...

    @abstractmethod
    def objective(self) -> Objective: ...

    @abstractmethod
    def shapes(self, bucket: Bucket) -> Shapes:
        """The shape of everything that the encoders return for a clip, without the batch dimension."""

    @abstractmethod
    def encode_video(self, encoders: Encoders, clip: Clip) -> Tensors:
        """`mean`: the normalised latent. Add `std` if the family trains on a sample of the posterior."""

    def encode_text(self, encoders: Encoders, caption: str) -> Tensors:
        raise NotImplementedError(f"{type(self).__name__} lists text_parts but has no encode_text")

    def encode_condition(self, encoders: Encoders, clip: Clip, noise: float | None) -> Tensors:
        """Image or mask conditioning. `noise` is `train.condition_noise`; None asks for the family's own."""
        raise NotImplementedError(f"{type(self).__name__} lists condition_parts but has no encode_condition")

    def unconditional(self, sample: Tensors) -> Tensors:
        """The sample as the unconditional branch of guidance sees it. Its caption is already the empty one."""
        return sample

    def clean_latents(self, sample: Tensors, generator: torch.Generator) -> torch.Tensor:
        """x0 for one sample."""
        mean = sample["mean"]
        return mean + sample["std"] * torch.randn(mean.shape, generator=generator) if "std" in sample else mean

    @abstractmethod
    def denoiser_inputs(
        self, noisy: torch.Tensor, timestep: torch.Tensor, sample: Tensors, dtype: torch.dtype
    ) -> dict[str, Any]:
        """The denoiser's keyword arguments, on the device of `noisy`. Timesteps must not be cast to `dtype`."""

    def pack(self, latents: torch.Tensor) -> torch.Tensor:
        """From [B, C, T, H, W] to the denoiser's own layout."""
        return latents

    def unpack(self, latents: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        """The inverse of `pack`. The result has the T, H and W of `shape`."""
        return latents

    def predict(self, model: nn.Module, inputs: dict[str, Any], shape: torch.Size) -> torch.Tensor:
        return self.unpack(model(**inputs, return_dict=False)[0], shape)

    def adjust(self, model: nn.Module) -> None:  # noqa: B027
        """A chance to make the empty denoiser train faster. Its results must not change."""

    def inert(self) -> str | None:
        """A pattern for the modules and parameters that cannot affect the output, and so are never trained."""
        return None

    def token_plan(self) -> TokenPlan | None:
        """None if the denoiser is not one stack of blocks over one sequence."""
        return None

    def tokens(self, latent: Sequence[int]) -> int:
        """How many tokens the denoiser makes of a latent of this [T, H, W]. Used only to report speed."""
        patch = self.config.get("patch_size") or 1
        per_token = patch**2 * (self.config.get("patch_size_t") or 1) if isinstance(patch, int) else math.prod(patch)
        return math.prod(latent) // per_token

    def tile_vae(self, vae: Any) -> None:
        """Makes the VAE work on tiles of the picture. Raises NotImplementedError if it cannot."""
        vae.enable_tiling()

    def pipeline_class(self) -> Any:
        return getattr(diffusers, self.parts.pipeline)

    def pipeline(self, parts: Mapping[str, Any]) -> Any:
        """The stock pipeline around `parts`."""
        return self.pipeline_class()(**parts, **self.parts.settings)

    def denoisers(self) -> list[str]:
        """The part that trains, and any other expert of its class."""
        return [name for name in self.parts.names if self.parts.index[name] == self.parts.index[self.denoiser]]

    def pipeline_inputs(self, clip: Clip, caption: str, noise: float) -> dict[str, Any]:
        """The arguments with which the stock pipeline generates `clip`, with guidance on."""
        frames, height, width = clip.bucket
        return {"prompt": caption, "negative_prompt": "", "num_frames": frames, "height": height, "width": width}

    def sampling_inputs(self, clip: Clip, prompt: str, negative_prompt: str, guidance: float | None) -> dict[str, Any]:
        """Return the keyword arguments with which the stock pipeline generates a sample video."""
        inputs = self.pipeline_inputs(clip, prompt, 0.0)
        inputs.pop("noise_aug_strength", None)  # The pipeline's default is what users of the export get.
        if "mask_video" in inputs:
            inputs["mask_video"].fill_(255)
            inputs["mask_video"][:, :, 0] = 0  # Only the first frame is given.
        if "negative_prompt" in inputs:
            inputs["negative_prompt"] = negative_prompt
        if guidance is not None:
            accepted = inspect.signature(self.pipeline_class().__call__).parameters
            inputs["max_guidance_scale" if "max_guidance_scale" in accepted else "guidance_scale"] = guidance
        return inputs

    @property
    def lora_prefix(self) -> str:
        """The first word of each key in a LoRA file, without the dot."""
        return stock_denoiser_name([self.denoiser])

    def lora_loader_options(self) -> dict[str, Any]:
        """What the stock `load_lora_weights` needs to be told to put a LoRA on this denoiser."""
        return {}

    def original_name(self, name: str) -> str | None:
        """A tensor's name in the family's original format, which ComfyUI reads. None if that is not supported."""
        return None


def stock_denoiser_name(component_names: Collection[str]) -> str:
    """Return what diffusers calls the denoiser among these components of a pipeline: `unet` or `transformer`."""
    return "unet" if "unet" in component_names else "transformer"
