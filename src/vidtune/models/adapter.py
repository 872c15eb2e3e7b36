"""The interface that a model family implements. docs/adding-a-model.md walks through an example.

An adapter tells vidtune how to encode data for one family, how to call its denoiser, and how to drive its stock
diffusers pipeline. The rest of vidtune knows no family. A clip passes through the adapter as follows:

    # Once. The result is cached.
    sample = encode_text(encoders, caption) | encode_video(encoders, clip) | encode_condition(encoders, clip, noise)

    # In each step, for each sample, on the CPU.
    sample = unconditional(sample)  # Only if condition dropout picks this sample.
    x0 = clean_latents(sample, generator)
    noisy, target, timestep = ...  # From x0, random noise and `objective()`.
    sample = random.choice(condition_choices(sample))

    # In each step, for each micro-batch, on the training device.
    inputs = denoiser_inputs(noisy, timestep, sample, dtype)
    loss(predict(model, inputs, noisy.shape), batch)  # By default, the mean squared error against the target.

In shapes, B is the batch size, C the number of latent channels, and T, H and W the latent's frames, height and width.
"""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import torch
from torch import nn

from vidtune.errors import UserError
from vidtune.loading.parts import Parts
from vidtune.objectives import Objective, masked_mean
from vidtune.types import LOSS_MASK, Bucket, Clip, Geometry, Input, Shapes, Tensors

# The pipeline's frozen components by their names in model_index.json, such as `encoders["vae"]` and
# `encoders["tokenizer"]`. Each is loaded when it is first indexed, so use `[]` and not `get` or `in`. They can be on
# different devices, so send each input to its model's own `.device`.
Encoders = Mapping[str, Any]


class Group(NamedTuple):
    """A set of the denoiser's parameters that users can train by name, with `select.group`.

    Attributes:
        pattern: A regular expression that is searched for in each parameter's name.
        description: What these parameters are, in plain words. It is shown to the user.
    """

    pattern: str
    description: str


# Blocks take their token streams as [B, tokens, width].
TOKEN_AXIS = 1


class TokenPlan(NamedTuple):
    """How context parallelism and token routing split the arguments of the denoiser's blocks along the token sequence.

    Attributes:
        heads: The number of attention heads.
        streams: The names of the block's arguments that hold tokens, each [B, tokens, width], and that the block
            returns updated. The video's comes first. A model with joint attention lists the text's second.
        tables: The names of the block's arguments that have an entry for each video token, such as a rotary
            embedding, each with the axis that counts the tokens.
        attention: A regular expression for the names of the attention modules in which the tokens of `streams` attend
            to each other. Their input may fold a further axis, such as frames, out of the batch and into the tokens. It
            may also match a GroupNorm of [B, channels, tokens], which then takes its statistics from all ranks' tokens.
    """

    heads: int
    streams: tuple[str, ...]
    tables: Mapping[str, int]
    attention: str = r"\.attn1$"


ATTENTION_PROJECTIONS = r"\.(to_q|to_k|to_v|to_out\.0)$"
SELF_ATTENTION = Group(
    r"\.attn1\.",
    "self-attention. This model has no layers for time alone: frames exchange information only there, "
    "and the same weights also mix space",
)


class Adapter(ABC):
    """Everything that is particular to one model family.

    A subclass must set `pipelines` and `blocks`, and define `geometry`, `objective`, `shapes`, `encode_video` and
    `denoiser_inputs`. A model that reads text must also define `encode_text`. The defaults of all other members suit
    a text-to-video transformer. Attributes that depend on the checkpoint can be set in the constructor.

    Outside the adapter, latents are always [B, C, T, H, W]. The three `encode_*` methods run without gradients, on
    one caption or clip at a time, and return tensors with a batch dimension of 1. Their results are cached, merged
    into one `sample` mapping and concatenated into batches. So their keys must differ from each other, and from
    `noisy`, `target`, `timestep`, `weight`, `loss_mask` and `is_prior`, which training adds.

    An adapter holds no weights. Many commands construct one only to ask it about shapes, so its constructor should
    read configs and nothing larger.

    Args:
        parts: The pipeline's components. Any further parameters of a subclass's constructor are the family's
            `model.options`, which are checked against the parameters' names and annotations.

    Attributes:
        pipelines: The class names of the stock pipelines whose folders this adapter accepts.
        denoiser: The name of the component that trains, as in model_index.json.
        blocks: The class names of the denoiser's repeated blocks. They are the units of gradient checkpointing,
            sharding, compilation, block swap and quantization.
        branch: The name of a second list of `blocks`, such as a control branch, that runs first and whose outputs are
            added to those of the main blocks. None means that all blocks run one after the other.
        branch_streams: The arguments of the branch's blocks that hold video tokens, besides the `TokenPlan`'s streams.
        masked_attention: Whether self-attention is always given a mask, which rules out some attention kernels.
        groups: The sets of parameters that `select.group` can name. `select=temporal` trains the one named `temporal`.
        lora_targets: A regular expression for the names of the linear layers that get a LoRA by default.
        text_parts: The components that `encode_text` uses. If there are none, it is never called. The cache key of
            each stage of encoding covers the components that are listed for it, so list all that it uses.
        video_parts: The components that `encode_video` uses.
        condition_parts: The components that `encode_condition` uses. If there are none, it is never called.
        condition_dropout: The share of samples that train the unconditional branch of classifier-free guidance,
            unless `train.condition_dropout` is set.
        guidance_distilled: Whether the denoiser takes the guidance scale as an input, so that its pipeline has no
            unconditional branch. `vidtune check` then expects none, and a negative prompt is refused. Let
            `pipeline_inputs` pass training's scale as `guidance_scale`, and set `condition_dropout` to 0.
        noisy_condition: Whether `encode_condition` uses its `noise` argument.
        random_condition: Whether `encode_condition` draws anything else from `clip.generator`, such as a mask. Each
            variant of a clip then gets its own cache entry.
        optional_image: Whether the pipeline can do without the `image` that `sampling_inputs` gives it. A video is then
            sampled from its prompt alone if the user gives no first frame.
        metadata_keys: The keys of `clip.metadata` that `encode_condition` reads. It is given no others.
        input_hints: For an input that only some option or a related preset takes, a sentence that tells the user so.
        inputs: What the model is given beside the clip, such as `control`, `mask`, `reference` or `last_frame`. Users
            supply each under its name, and `encode_condition` and `pipeline_inputs` find it in `clip.inputs`.
        replaced_options: The `model.options` that have no effect on a clip with a certain input, each with that input's
            name. A user who sets one is told how many clips it misses.
        given_frames: The number of leading latent frames that the denoiser is given clean. The loss leaves them out.
            `denoiser_inputs` has to put them in place.
        routable: Whether token routing may give the blocks any subset of the video's tokens. That needs a
            `token_plan`, and one token for each patch of `patch_size`, in the order of frames, rows and columns.
        image_to_video: Whether the condition always shows the clip's whole first frame. Still images are then skipped,
            since the condition would be the target. An inpainting model hides a part, and so leaves this false.
        encoding_version: Part of every cache key. Raise it when a change to the code alters what an `encode_*` method
            returns, so that cached entries are made again.
        denoiser_options: The names of the `model.options` that encoding does not depend on. Runs that differ only in
            these share a cache.
        shard_exports: Whether an exported denoiser may be split into several files, as diffusers' loader allows.
        fp32_parts: The components that an export's instructions load in fp32, when they load the rest in half
            precision.
        stock_loads_original_lora: Whether the pipeline's `load_lora_weights` reads what `original_lora` returns. If
            not, `vidtune.load_lora` verifies that export, and its instructions say to use it.
        single_file_gaps: The names of the denoiser's tensors whose `original_name` diffusers' `from_single_file` does
            not know. They are renamed for it, when an export is verified and in the export's instructions.
    """

    pipelines: tuple[str, ...]
    denoiser = "transformer"
    blocks: tuple[str, ...]
    masked_attention = False
    branch: str | None = None
    branch_streams: tuple[str, ...] = ()
    groups: Mapping[str, Group] = {"temporal": SELF_ATTENTION}
    lora_targets = ATTENTION_PROJECTIONS

    text_parts: tuple[str, ...] = ("tokenizer", "text_encoder")
    video_parts: tuple[str, ...] = ("vae",)
    condition_parts: tuple[str, ...] = ()

    condition_dropout = 0.1
    guidance_distilled = False
    noisy_condition = False
    random_condition = False
    optional_image = False
    metadata_keys: tuple[str, ...] = ()
    input_hints: Mapping[str, str] = {}
    inputs: Mapping[str, Input] = {}
    replaced_options: Mapping[str, str] = {}
    given_frames = 0
    routable = False
    image_to_video = False

    encoding_version = 1
    denoiser_options: tuple[str, ...] = ()
    shard_exports = True
    fp32_parts: tuple[str, ...] = ()
    stock_loads_original_lora = True
    single_file_gaps: tuple[str, ...] = ()

    def __init__(self, parts: Parts) -> None:
        self.parts = parts

    # Describing the model. None of these methods may need weights.

    @property
    def config(self) -> Any:
        """The denoiser's diffusers config, with its class's defaults filled in. This is not the run's `Config`."""
        return self.parts.config(self.denoiser)

    @abstractmethod
    def geometry(self) -> Geometry:
        """Describe the clip sizes that the model accepts.

        Returns:
            The rules for frame counts, heights and widths, from which the dataset's buckets are made.
        """

    @abstractmethod
    def objective(self) -> Objective:
        """Describe the objective that the model was pretrained with.

        Returns:
            `FlowMatching`, `VPrediction`, `EDM`, or your own subclass of `Objective`.
        """

    @abstractmethod
    def shapes(self, bucket: Bucket) -> Shapes:
        """State the shape of everything that the `encode_*` methods return, without running an encoder.

        The memory plan and the check of an export build their inputs from these shapes. `vidtune check` compares
        them with the real ones.

        Args:
            bucket: The size of a clip, in frames and pixels. `geometry()` accepts it.

        Returns:
            The shape of each key of the merged sample, without the batch dimension. `mean` is (C, T, H, W).
        """

    # Encoding. The results may be on any device.

    def encode_text(self, encoders: Encoders, caption: str) -> Tensors:
        """Encode a caption as the stock pipeline's `encode_prompt` does. This is required if there are `text_parts`.

        Args:
            encoders: The components in `text_parts`, by name.
            caption: The text. It is empty for the unconditional branch of guidance.

        Returns:
            The embedding [1, tokens, width] under the key `text`, which the cache's check of free space relies on, and
            any other tensors, such as a mask. Pad them, since their shapes must be the same for every caption.
        """
        raise NotImplementedError(f"{type(self).__name__} lists text_parts but has no encode_text")

    @abstractmethod
    def encode_video(self, encoders: Encoders, clip: Clip) -> Tensors:
        """Encode a clip with the VAE.

        `vidtune plan` traces this method on fake tensors, so it must not read a tensor's values or keep a tensor.

        Args:
            encoders: The components in `video_parts`, by name.
            clip: The clip. `clip.video(vae.device)` is its pixels as fp32 [1, 3, F, H, W] in [-1, 1].

        Returns:
            `mean`, the latent [1, C, T, H, W], normalized as the denoiser expects it. A family that trains on samples
            of the VAE's posterior also returns `std`, of the same shape and on the same scale.
        """

    def encode_condition(self, encoders: Encoders, clip: Clip, noise: float | None) -> Tensors:
        """Encode conditioning such as a first frame or a mask. This is required if there are `condition_parts`.

        Take any random numbers from `clip.generator(purpose)`, so that the result depends only on the clip, and set
        `noisy_condition` or `random_condition` to say so.

        Args:
            encoders: The components in `condition_parts`, by name.
            clip: The clip to take the conditioning from.
            noise: `train.condition_noise`, the standard deviation of the noise to add to the conditioning pixels.
                None asks for the family's own default.

        Returns:
            Tensors with a batch dimension of 1, such as `{"image_latents": [1, C, 1, H, W]}`.
        """
        raise NotImplementedError(f"{type(self).__name__} lists condition_parts but has no encode_condition")

    def latent_mask(self, mask: torch.Tensor) -> torch.Tensor:
        """Shrink a loss mask from pixels to latents. Each latent position gets the mean of the pixels it stands for.

        By default the frames are split into equal groups, after a first frame of its own if the geometry's
        `frame_offset` is 1. Override this if the VAE groups them otherwise, or if `clean_latents` repeats frames. Any
        other frames that `clean_latents` puts in front, such as reference images, count in full.

        Args:
            mask: The weight of each pixel, as fp32 [1, 1, F, H, W] in [0, 1].

        Returns:
            The weight of each latent position, as fp32 [1, 1, T, H, W] in [0, 1].
        """
        frames, height, width = self.shapes(Bucket(*mask.shape[2:]))["mean"][1:]
        pool = nn.functional.adaptive_avg_pool3d
        if frames == 1 or self.geometry().frame_offset == 0:
            return pool(mask, (frames, height, width))
        first, rest = mask[:, :, :1], mask[:, :, 1:]
        return torch.cat([pool(first, (1, height, width)), pool(rest, (frames - 1, height, width))], dim=2)

    # The training step.

    def unconditional(self, sample: Tensors) -> Tensors:
        """Turn a sample into what the unconditional branch of classifier-free guidance sees.

        Override this if the pipeline drops more than the prompt in that branch, for example by zeroing an image.

        Args:
            sample: One encoded sample, whose text is already that of the empty caption. Do not change it in place.

        Returns:
            A sample with the same keys and shapes. By default it is `sample` itself.
        """
        return sample

    def condition_choices(self, sample: Tensors) -> list[Tensors]:
        """List the forms in which training may give a sample's conditioning. Each step draws one, all equally likely.

        Override this if the model learns both with and without some input, such as an image embedding that the
        pipeline passes in only some of its steps.

        Args:
            sample: One encoded sample. Do not change it in place.

        Returns:
            Samples with the same keys and shapes. By default the only one is `sample` itself.
        """
        return [sample]

    def clean_latents(self, sample: Tensors, generator: torch.Generator) -> torch.Tensor:
        """Return the clean latent x0 that one sample is noised from.

        Args:
            sample: One encoded sample, on the CPU.
            generator: The CPU generator to take any random numbers from.

        Returns:
            The latent [1, C, T, H, W]. By default it is a draw from the VAE's posterior if the sample has `std`, and
            otherwise `mean`.
        """
        mean = sample["mean"]
        if "std" not in sample:
            return mean
        return mean + sample["std"] * torch.randn(mean.shape, generator=generator)

    @abstractmethod
    def denoiser_inputs(
        self, noisy: torch.Tensor, timestep: torch.Tensor, sample: Tensors, dtype: torch.dtype
    ) -> dict[str, Any]:
        """Build the keyword arguments of the denoiser's `forward`, as the stock pipeline's denoising loop does.

        `vidtune plan` traces this method on fake tensors, so it must not read a tensor's values or keep a tensor.

        Args:
            noisy: The noised latents [B, C, T, H, W]. Call `pack` on them if the denoiser has another layout.
            timestep: Each sample's `Objective.timestep`, [B]. Do not cast it to `dtype`, which would round it.
            sample: The encoded conditioning, batched and on the device of `noisy`. Training leaves out `mean` and
                `std`.
            dtype: The compute dtype. Cast latents and embeddings to it.

        Returns:
            The arguments, without `return_dict`. Their tensors must be on the device of `noisy`.
        """

    def pack(self, latents: torch.Tensor) -> torch.Tensor:
        """Convert latents to the denoiser's own layout, such as a sequence of tokens.

        Args:
            latents: [B, C, T, H, W].

        Returns:
            The same values as the denoiser takes and returns them. By default the layout does not change.
        """
        return latents

    def unpack(self, latents: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        """Convert latents back from the denoiser's own layout. This is the inverse of `pack`.

        Args:
            latents: The denoiser's input or output, in its own layout.
            shape: [B, C, T, H, W] of the noisy latents. Use only T, H and W, since `latents` can have another batch
                size and more channels.

        Returns:
            The same values as [B, C, T, H, W].
        """
        return latents

    def predict(self, model: nn.Module, inputs: dict[str, Any], shape: torch.Size) -> torch.Tensor:
        """Run the denoiser.

        Args:
            model: The denoiser, possibly wrapped for distributed training. Call it exactly once.
            inputs: What `denoiser_inputs` returned.
            shape: [B, C, T, H, W] of the noisy latents.

        Returns:
            The prediction [B, C, T, H, W], which `loss` compares with the objective's target. Any further channels,
            such as a learned variance, come after these and need a `loss` that takes them.
        """
        return self.unpack(model(**inputs, return_dict=False)[0], shape)

    def loss(self, prediction: torch.Tensor, batch: Tensors) -> torch.Tensor:
        """Compute the loss of a micro-batch. The held-out loss uses this one, and so does training by default.

        `vidtune plan` traces this method on fake tensors, so it must not read a tensor's values or keep a tensor.

        Args:
            prediction: What `predict` returned.
            batch: The conditioning, with `noisy` and `target` [B, C, T, H, W], and `timestep` and `weight` [B].
                If any clip has a mask, it holds `loss_mask` [B, 1, T, H, W], and a loss that ignores it is refused.
                With prior preservation, `is_prior` [B] marks the clips whose target is the base model's prediction.

        Returns:
            The sum of each sample's loss times its `weight`, as an fp32 scalar. By default a sample's loss is its mean
            squared error, as `mean_error` averages it.
        """
        errors = (prediction.float() - batch["target"]).square()
        return (self.mean_error(errors, batch) * batch["weight"]).sum()

    def mean_error(self, errors: torch.Tensor, batch: Tensors) -> torch.Tensor:
        """Average each clip's errors, weighted by its loss mask and without the `given_frames`. Use this in a `loss`.

        Args:
            errors: An error for each position of the latents, as [B, any number of channels, T, H, W].
            batch: What `loss` was given.

        Returns:
            fp32 [B]. It is 0 for a clip whose mask is empty.
        """
        given, mask = self.given_frames, batch.get(LOSS_MASK)
        if mask is not None and errors.shape[2:] != mask.shape[2:]:
            raise UserError(
                f"The loss averages errors of shape {list(errors.shape)}, which a {LOSS_MASK} of {list(mask.shape)} "
                "cannot weight. Give an error for each latent position, as errors.diff(dim=2, prepend=...) does."
            )
        return masked_mean(errors[:, :, given:], None if mask is None else mask[:, :, given:])

    def add_layers(self, model: nn.Module) -> nn.Module | None:
        """Create new trainable layers, and register hooks on the denoiser's modules that call them.

        The layers train beside whatever `select` chooses, and validation and `vidtune sample` use them. An export holds
        them in `layers/adapter.safetensors`. The denoiser must still work without them, as the base model.

        Args:
            model: The denoiser, whose weights may not be loaded yet. Add no module to it, and put no hook on it itself.

        Returns:
            One module that holds all the layers, or None. Create them on the CPU, where the global generator has been
            seeded from `train.seed`. Each forward pass of the denoiser must use all of their parameters.
        """
        return None

    # Parameter selection, parallelism, memory and speed.

    def inert(self) -> str | None:
        """Name the denoiser's modules and parameters that cannot affect its output, so that they are never trained.

        Every parameter that gets no gradient must be covered, or DDP will wait for it.

        Returns:
            A regular expression that is searched for in module and parameter names, or None if there are none.
        """
        return None

    def token_plan(self) -> TokenPlan | None:
        """Describe the denoiser's blocks for context parallelism.

        Returns:
            How to split the blocks' arguments, or None to refuse `strategy.context_parallel`. A denoiser that is not
            one stack of blocks over one sequence must return None.
        """
        return None

    def adjust(self, model: nn.Module) -> None:  # noqa: B027
        """Patch the denoiser in place to make it train faster. Its results must not change.

        Args:
            model: The denoiser, on the meta device, before its weights are loaded.
        """

    def tokens(self, latent: Sequence[int]) -> int:
        """Count the tokens that the denoiser makes of one latent. This is used only to report and estimate speed.

        Args:
            latent: The latent's (T, H, W).

        Returns:
            The count. By default it follows from `patch_size`.
        """
        return math.prod(latent) // math.prod(self.patch_size())

    def patch_size(self) -> tuple[int, ...]:
        """Return the latent frames, rows and columns that one token stands for.

        Returns:
            Three numbers. By default they follow from `patch_size` and `patch_size_t` in the denoiser's config.
        """
        patch = self.config.get("patch_size") or 1
        return (self.config.get("patch_size_t") or 1, patch, patch) if isinstance(patch, int) else tuple(patch)

    def tile_vae(self, vae: Any) -> None:
        """Turn on VAE tiling, for `memory.vae=tiled` and for sample videos that are too large to decode whole.

        Args:
            vae: The pipeline's VAE, which may be on the meta device.

        Raises:
            NotImplementedError: The VAE cannot work on tiles.
        """
        vae.enable_tiling()

    def decoder_inputs(self, latents: torch.Tensor) -> dict[str, Any]:
        """Build what the VAE's `decode` needs beside the latents, so that `vidtune plan` can trace it.

        Args:
            latents: A fake tensor [B, C, T, H, W].

        Returns:
            Keyword arguments like those that the stock pipeline passes, such as a timestep. By default there are none.
        """
        return {}

    # The stock pipeline, which makes sample videos and which `vidtune check` compares the adapter with.

    def pipeline_class(self) -> Any:
        """Choose the stock pipeline that samples from this model and loads its exports.

        Returns:
            A subclass of `diffusers.DiffusionPipeline`. By default it is the one that model_index.json names.
        """
        return getattr(diffusers, self.parts.pipeline)

    def pipeline(self, parts: Mapping[str, Any]) -> Any:
        """Construct the stock pipeline.

        Args:
            parts: Its components by name. Those that the caller does not need are None, or stubs without weights.

        Returns:
            An instance of `pipeline_class()`, with the settings from model_index.json.
        """
        return self.pipeline_class()(**parts, **self.parts.settings)

    def denoisers(self) -> list[str]:
        """List the components that the pipeline calls to denoise.

        Returns:
            The names of `denoiser` and of any other expert. By default these are all components of the same class.
        """
        denoiser_class = self.parts.index[self.denoiser]
        return [name for name in self.parts.names if self.parts.index[name] == denoiser_class]

    def experts(self) -> Mapping[str, "Adapter"]:
        """List the denoisers that train together in one run, each on its own range of noise levels.

        Returns:
            For each expert's name, such as "high_noise", the adapter that would train it alone. The default is empty,
            which means that only `denoiser` trains.
        """
        return {}

    @property
    def takes_first_frame(self) -> bool:
        """Whether sample videos start from a first frame, which users give with `validation.images` or `--image`.

        By default that holds for a model with `condition_parts`, unless it has other `inputs` than masks to work from
        and is not `image_to_video`. A subclass can replace this property with a class attribute.
        """
        only_masks = all(declared.kind == "mask" for declared in self.inputs.values())
        return bool(self.condition_parts) and (self.image_to_video or only_masks)

    def pipeline_inputs(self, clip: Clip, caption: str, noise: float) -> dict[str, Any]:
        """Build the arguments with which the stock pipeline conditions its denoiser as training does for `clip`.

        Override this if the pipeline needs more than a prompt and a size, such as `image=clip.first_frame()`.

        Args:
            clip: The clip whose size, frame rate and conditioning the pipeline should use.
            caption: The prompt.
            noise: The standard deviation of the noise on the conditioning pixels, for pipelines that take one.

        Returns:
            Keyword arguments for the pipeline's `__call__`. They must leave any classifier-free guidance on, and leave
            out `num_inference_steps` and `generator`, which the caller adds.
        """
        frames, height, width = clip.bucket
        return {"prompt": caption, "negative_prompt": "", "num_frames": frames, "height": height, "width": width}

    def sampling_inputs(self, clip: Clip, prompt: str, negative_prompt: str, guidance: float | None) -> dict[str, Any]:
        """Build the arguments with which the stock pipeline makes a video for validation or for `vidtune sample`.

        The default starts from `pipeline_inputs`, and changes the arguments that diffusers' pipelines commonly have:

        - `negative_prompt` is replaced, if it is there.
        - `guidance` is passed as `max_guidance_scale` if the pipeline takes that, and otherwise as `guidance_scale`.
        - A distilled model's `guidance_scale` is removed otherwise, since it is training's.
        - `noise_aug_strength` is removed, so that the pipeline uses its own default, as it will for users of an export.
        - `mask_video` is overwritten to keep only the first frame, unless the clip has its own input named `mask`.

        Override this if your pipeline has other names for them.

        Args:
            clip: The first frame, or a black frame if the model takes none, repeated to the size of the video.
            prompt: The prompt. It is empty for a model that reads no text.
            negative_prompt: `validation.negative_prompt`.
            guidance: `validation.guidance`, the scale of classifier-free guidance. None asks for the pipeline's own.

        Returns:
            Keyword arguments for the pipeline's `__call__`. The caller adds `generator`, and `num_inference_steps` if
            it needs a particular number.
        """
        inputs = self.pipeline_inputs(clip, prompt, 0.0)
        if "negative_prompt" in inputs:
            inputs["negative_prompt"] = negative_prompt
        if guidance is not None:
            accepted = inspect.signature(self.pipeline_class().__call__).parameters
            name = "max_guidance_scale" if "max_guidance_scale" in accepted else "guidance_scale"
            inputs[name] = guidance
        elif self.guidance_distilled:
            inputs.pop("guidance_scale", None)
        inputs.pop("noise_aug_strength", None)
        if "mask_video" in inputs and "mask" not in clip.inputs:
            mask = inputs["mask_video"]  # [1, 1, F, H, W], with 255 where the model generates.
            mask.fill_(255)
            mask[:, :, 0] = 0
        return inputs

    # Export.

    @property
    def lora_prefix(self) -> str:
        """The component name that the keys of an exported LoRA file start with, without the dot.

        It must be the one that the pipeline's LoRA loader looks for. The default is `unet` for a denoiser of that name
        and `transformer` for any other, because diffusers also reads a second expert's LoRA under the first one's
        name. A subclass can replace this property with a class attribute. If the pipeline has no loader, keep the
        default, since `vidtune.load_lora` knows only those two prefixes.
        """
        return stock_denoiser_name([self.denoiser])

    def example_arguments(self) -> dict[str, str]:
        """Say how the code in an export's model card passes the model's `inputs` to the stock pipeline.

        Returns:
            A Python expression for each of the pipeline's arguments that holds pictures. It may use `Image.open(path)`,
            `read_image(path)` and `read_video(path)`, which give a PIL image and a list of them at the video's size,
            and `to_tensor(frames)`, which gives [1, 3, F, H, W] in [0, 1]. The prompt and the size are added to these.
            The default is empty, and the card then only loads the pipeline.
        """
        return {}

    def abridged_config(self, depth: int) -> dict[str, Any]:
        """Say how to cut the denoiser down to its first blocks, for the trial export that comes before training.

        Args:
            depth: The number of blocks to keep, not counting those of a `branch`.

        Returns:
            The keys of the denoiser's config that change, with their new values. By default that is `num_layers`.
        """
        return {"num_layers": depth}

    def finish_export(self, folder: Path) -> None:  # noqa: B027
        """Rearrange an export in place, if the family's own code reads another layout than diffusers writes.

        Args:
            folder: A pipeline in diffusers' layout, or a folder that holds only the denoiser's subfolder.
        """

    def lora_loader_options(self) -> dict[str, Any]:
        """Say what the pipeline's `load_lora_weights` needs in order to put a LoRA on this denoiser.

        Returns:
            Extra keyword arguments, such as the choice of an expert. By default there are none.
        """
        return {}

    def lora_loader_additions(self, targets: Collection[str]) -> dict[str, str]:
        """Name the layers to which the pipeline's `load_lora_weights` adds a LoRA of zeros, if the file has none.

        Args:
            targets: The names of the layers that the file adapts.

        Returns:
            The name of each added layer, with that of the target whose rank it takes. By default there are none.
        """
        return {}

    def original_name(self, name: str) -> str | None:
        """Translate a tensor's name to the family's original checkpoint format, which ComfyUI reads.

        Args:
            name: The name of a tensor of the denoiser or of its LoRA, in diffusers' format.

        Returns:
            The original name. The default is None for every name, which refuses `--format comfyui` for a whole model.
            A family that supports the format must return a string for every name, even the empty one.
        """
        return None

    def original_lora(self, tensors: Tensors) -> Tensors | None:
        """Translate a LoRA to the keys that the family's original code and ComfyUI read.

        Args:
            tensors: The LoRA, with its scale folded in, under keys such as `blocks.0.attn1.to_q.lora_A.weight`.

        Returns:
            The contents of the file, or None to refuse `--format comfyui` for any LoRA, even an empty one. By default
            each key is its `original_name` after `diffusion_model.`, and a family without such names is refused.

        Raises:
            UserError: The format cannot hold this particular LoRA.
        """
        if self.original_name("") is None:
            return None
        return {f"diffusion_model.{self.original_name(name)}": tensor for name, tensor in tensors.items()}


def stock_denoiser_name(component_names: Collection[str]) -> str:
    """Return what diffusers calls the denoiser of a pipeline with these components: `unet` or `transformer`."""
    return "unet" if "unet" in component_names else "transformer"
