"""A diffusers pipeline that samples EasyAnimate V3: text-to-video, image-to-video and inpainting."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from diffusers import DiffusionPipeline, EulerDiscreteScheduler
from diffusers.utils import BaseOutput
from diffusers.utils.torch_utils import randn_tensor
from diffusers.video_processor import VideoProcessor
from PIL import Image
from transformers import CLIPImageProcessor, CLIPVisionModelWithProjection, T5EncoderModel, T5Tokenizer

from vidtune.errors import UserError
from vidtune.loading.pretrained import FolderParts, HubParts, download_configs
from vidtune.models.easyanimate_v3 import release
from vidtune.models.easyanimate_v3.transformer import CLIP_TOKENS, CLIP_WIDTH, EasyAnimateV3Transformer
from vidtune.models.easyanimate_v3.vae import EasyAnimateV3VAE

TEXT_LENGTH = 120
# The VAE encodes this many frames at a time, so a video has a multiple of it.
FRAME_STEP = 8


@dataclass
class EasyAnimateV3Output(BaseOutput):
    """What the pipeline returns. `frames` is a batch of one video, in the form that `output_type` names."""

    frames: Any


class EasyAnimateV3Pipeline(DiffusionPipeline):
    """Samples EasyAnimate V3, which diffusers has no pipeline for. Load it with `from_pretrained`.

    Example:
        pipe = vidtune.EasyAnimateV3Pipeline.from_pretrained("runs/first/export", dtype=torch.bfloat16).to("cuda")
        frames = pipe("A kite rises.", image=first_frame, num_frames=48, height=384, width=672).frames[0]
    """

    model_cpu_offload_seq = "text_encoder->image_encoder->transformer->vae"

    def __init__(
        self,
        tokenizer: T5Tokenizer,
        text_encoder: T5EncoderModel,
        vae: EasyAnimateV3VAE,
        transformer: EasyAnimateV3Transformer,
        scheduler: EulerDiscreteScheduler,
        image_encoder: CLIPVisionModelWithProjection,
        image_processor: CLIPImageProcessor,
    ) -> None:
        super().__init__()
        self.register_modules(
            tokenizer=tokenizer,
            text_encoder=text_encoder,
            vae=vae,
            transformer=transformer,
            scheduler=scheduler,
            image_encoder=image_encoder,
            image_processor=image_processor,
        )
        self.video_processor = VideoProcessor(vae_scale_factor=EasyAnimateV3VAE.spatial_compression_ratio)

    @classmethod
    def from_pretrained(
        cls,
        source: str | os.PathLike[str],
        *,
        revision: str | None = None,
        dtype: torch.dtype | None = None,
        torch_dtype: torch.dtype | None = None,
        **components: Any,
    ) -> Self:
        """Load a release of V3, or an export of it, on the CPU.

        Args:
            source: A folder, or the name of a hub repository.
            revision: The repository's branch, tag or commit.
            dtype: The dtype of all the models. The default is fp32.
            torch_dtype: The older name of `dtype`.
            **components: Components to use in place of the stored ones, such as `transformer=model`.

        Raises:
            UserError: `source` does not hold EasyAnimate V3, or lacks some of its files.
        """
        source = os.fspath(source)
        if Path(source).is_dir():
            stored = FolderParts.open(Path(source))
        else:
            stored = HubParts.open(download_configs(source, revision), source)
        parts = release.corrected(stored)
        if parts.pipeline != EasyAnimateV3Pipeline.__name__:
            raise UserError(f"{source} holds a {stored.pipeline}, and not EasyAnimate V3. Load it with diffusers.")
        dtype = dtype or torch_dtype or torch.float32
        for name in parts.names:
            if name not in components:
                components[name] = parts.load_model(name, dtype) if parts.has_weights(name) else parts.load(name)
        return cls(**components)

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        """Write the pipeline into a folder, in the layout of the release."""
        super().save_pretrained(save_directory)
        release.restore_layout(Path(save_directory))

    def encode_prompt(self, prompts: list[str]) -> tuple[torch.Tensor, torch.Tensor]:
        """Return T5's embeddings [B, 120, width] of the prompts as they are written, and their masks [B, 120]."""
        tokens = self.tokenizer(
            prompts, padding="max_length", max_length=TEXT_LENGTH, truncation=True, return_tensors="pt"
        ).to(self._execution_device)
        embeddings = self.text_encoder(tokens.input_ids, attention_mask=tokens.attention_mask)[0]
        return embeddings, tokens.attention_mask.bool()

    def encode_image(self, image: Image.Image) -> torch.Tensor:
        """Return CLIP's embedding of an image, [1, 768]."""
        pixels = self.image_processor(images=image, return_tensors="pt").pixel_values
        return self.image_encoder(pixels.to(self._execution_device, self.image_encoder.dtype)).image_embeds

    @torch.no_grad()
    def __call__(
        self,
        prompt: str,
        negative_prompt: str = "",
        image: Image.Image | None = None,
        video: torch.Tensor | None = None,
        mask_video: torch.Tensor | None = None,
        num_frames: int = 144,
        height: int = 512,
        width: int = 512,
        num_inference_steps: int = 25,
        guidance_scale: float = 7.0,
        clip_apply_ratio: float = 0.5,
        generator: torch.Generator | None = None,
        output_type: str = "pil",
    ) -> EasyAnimateV3Output:
        """Generate one video. With neither `image` nor `video`, it is made from the prompt alone.

        Args:
            prompt: What the video should show. Only its first 120 tokens are read.
            negative_prompt: What guidance steers away from.
            image: The first frame, which is resized to the video's size. CLIP also encodes it. If `video` is given,
                CLIP's encoding is all that this is used for.
            video: A video to inpaint, [1, 3, num_frames, height, width] in [0, 1].
            mask_video: [1, 1, num_frames, height, width], with 1 or 255 where the model generates and 0 where `video`
                is given to it.
            num_frames: The number of frames, which is 1 or a multiple of 8.
            height: The height in pixels, which is a multiple of 16.
            width: The width in pixels, which is a multiple of 16.
            num_inference_steps: The number of denoising steps.
            guidance_scale: The scale of classifier-free guidance. At 1 or less, guidance is off.
            clip_apply_ratio: The share of the steps, counted from the last, in which the model sees CLIP's encoding.
            generator: The source of all random numbers.
            output_type: "pil", "np" or "pt" for frames, as in diffusers' video pipelines, or "latent".

        Raises:
            UserError: The model cannot make a video of this size, or `video` and `mask_video` do not have it.
        """
        size = (num_frames, height, width)
        self._check_inputs(size, video, mask_video)
        device, dtype = self._execution_device, self.transformer.dtype
        guided = guidance_scale > 1
        prompts = [negative_prompt, prompt] if guided else [prompt]
        branches = len(prompts)
        text, text_mask = self.encode_prompt(prompts)

        # Only the conditional branch, which is the last, ever sees the image.
        image_embeddings = torch.zeros(branches, CLIP_WIDTH, device=device, dtype=dtype)
        image_mask = torch.zeros(branches, CLIP_TOKENS, device=device, dtype=torch.bool)
        without_image = (image_embeddings.clone(), image_mask.clone())
        if image is not None:
            image_embeddings[-1:] = self.encode_image(image)
            image_mask[-1] = True

        inpaint = self._encode_inpainting(*self._known_pixels(size, image, video, mask_video), generator)
        inpaint = torch.cat([inpaint.to(device, dtype)] * branches)

        self.scheduler.set_timesteps(num_inference_steps, device=device)
        channels = self.vae.config.latent_channels
        # The latents stay in fp32. They start at a standard deviation of 157, where half precision is coarse.
        latents = randn_tensor((1, channels, *inpaint.shape[2:]), generator, device, torch.float32)
        latents = latents * self.scheduler.init_noise_sigma
        timesteps = self.scheduler.timesteps
        for step, timestep in enumerate(self.progress_bar(timesteps)):
            sees_image = step >= len(timesteps) * (1 - clip_apply_ratio)
            clip_states, clip_mask = (image_embeddings, image_mask) if sees_image else without_image
            noisy = self.scheduler.scale_model_input(latents, timestep)
            prediction = self.transformer(
                hidden_states=torch.cat([noisy.to(dtype)] * branches),
                timestep=timestep.expand(branches),
                encoder_hidden_states=text.to(device, dtype),
                encoder_attention_mask=text_mask,
                inpaint_latents=inpaint,
                clip_encoder_hidden_states=clip_states,
                clip_attention_mask=clip_mask,
                return_dict=False,
            )[0]
            noise = prediction[:, :channels].float()  # The other channels are the variance, which samplers ignore.
            if guided:
                unconditional, conditional = noise.chunk(2)
                noise = unconditional + guidance_scale * (conditional - unconditional)
            latents = self.scheduler.step(noise, timestep, latents, return_dict=False)[0]

        frames = latents
        if output_type != "latent":
            scaled = (latents / self.vae.config.scaling_factor).to(self.vae.dtype)
            pixels = self.vae.decode(scaled, return_dict=False, smooth=True)[0]
            frames = self.video_processor.postprocess_video(pixels.float(), output_type)
        self.maybe_free_model_hooks()
        return EasyAnimateV3Output(frames=frames)

    def _check_inputs(self, size: tuple[int, int, int], video: torch.Tensor | None, mask: torch.Tensor | None) -> None:
        frames, height, width = size
        multiple = EasyAnimateV3VAE.spatial_compression_ratio * self.transformer.config.patch_size
        if min(size) < 1 or (frames > 1 and frames % FRAME_STEP) or height % multiple or width % multiple:
            raise UserError(
                f"EasyAnimate V3 cannot make {frames} frames of {height}×{width}. num_frames must be 1 or a multiple "
                f"of {FRAME_STEP}, and height and width must be multiples of {multiple}."
            )
        if video is None and mask is None:
            return
        for name, tensor, channels in (("video", video, 3), ("mask_video", mask, 1)):
            if tensor is None or tensor.shape != (1, channels, *size):
                found = "it is missing" if tensor is None else f"it is {list(tensor.shape)}"
                raise UserError(f"To inpaint at this size, {name} must be {[1, channels, *size]}, but {found}.")

    def _known_pixels(
        self,
        size: tuple[int, int, int],
        image: Image.Image | None,
        video: torch.Tensor | None,
        mask: torch.Tensor | None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return pixels in [-1, 1] that broadcast to [1, 3, F, H, W], and a mask that is true where they are hidden."""
        if video is not None and mask is not None:
            return video.cpu().float() * 2 - 1, mask.cpu().float() >= 0.5
        hidden = torch.ones(1, 1, *size, dtype=torch.bool)
        if image is None:
            return torch.zeros(1, 3, 1, 1, 1), hidden
        hidden[:, :, 0] = False
        return self.video_processor.preprocess(image.convert("RGB"), *size[1:])[:, :, None], hidden

    def _encode_inpainting(
        self, pixels: torch.Tensor, hidden: torch.Tensor, generator: torch.Generator | None
    ) -> torch.Tensor:
        """Return the latents of the mask and of the masked video, joined as [1, 2·C, T, H, W]."""
        latents = []
        for video in (hidden.expand(-1, 3, -1, -1, -1), torch.where(hidden, -1.0, pixels)):
            posterior = self.vae.encode(video.to(self._execution_device, self.vae.dtype)).latent_dist
            latents.append(posterior.sample(generator))
        return torch.cat(latents, dim=1) * self.vae.config.scaling_factor
