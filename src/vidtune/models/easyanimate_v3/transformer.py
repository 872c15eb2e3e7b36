"""EasyAnimate V3's denoiser: PixArt-α with a motion module in each block, and long skip connections as in U-ViT.

The constructor takes the keys of upstream's transformer/config.json, and the tensors have upstream's names.
"""

from collections.abc import Mapping
from typing import Any

import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from diffusers.loaders import PeftAdapterMixin
from diffusers.models.embeddings import PatchEmbed, PixArtAlphaTextProjection
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from diffusers.models.normalization import AdaLayerNormSingle
from torch import nn

from vidtune.errors import UserError
from vidtune.models.adapter import TokenPlan
from vidtune.models.easyanimate_v3.blocks import EasyAnimateV3Block, MotionModule
from vidtune.models.easyanimate_v3.config_checks import require_defaults, require_value

# The width of CLIP's image embedding, and the number of context tokens that are made of it.
CLIP_WIDTH = 768
CLIP_TOKENS = 8

_PIXELS_PER_LATENT = 8
_MASKED_BIAS = -10000.0
# The config keys for which only the constructor's default is implemented.
_FIXED_KEYS = (
    *("basic_block_type", "motion_module_type", "enable_uvit", "activation_fn", "attention_bias", "attention_type"),
    *("norm_type", "norm_elementwise_affine", "dropout", "only_cross_attention", "double_self_attention"),
    *("upcast_attention", "qk_norm", "after_norm", "patch_3d", "fake_3d", "casual_3d"),
    "time_position_encoding_before_transformer",
)
# The same for the keys of `motion_module_kwargs_even` and `motion_module_kwargs_odd`, with their values.
_FIXED_MOTION_OPTIONS = {
    "num_transformer_block": 1,
    "temporal_position_encoding": True,
    "temporal_attention_dim_div": 1,
    "block_size": 1,
    "remove_time_embedding_in_photo": False,
}
_TEMPORAL, _GLOBAL = "Temporal_Self", "Global_Self"


class EasyAnimateV3Transformer(ModelMixin, ConfigMixin, PeftAdapterMixin):
    """Predicts the noise in a video's latents and its variance, given a caption, a masked video and an image.

    The defaults describe the released models. The arguments from `basic_block_type` on are switches for upstream's
    other models, and any value but the default raises UserError.

    Args:
        num_attention_heads: The heads of spatial attention and cross-attention.
        attention_head_dim: The width of each of those heads.
        num_layers: The number of blocks.
        in_channels: The channels of the noisy latents and of `inpaint_latents` together.
        out_channels: The channels of the predicted noise and of its variance together.
        patch_size: The side of a token, in latents.
        sample_size: The side in latents that positions are scaled to. At 128 the model also embeds the video's size
            and aspect ratio, as PixArt-α does.
        caption_channels: The width of the text encoder.
        cross_attention_dim: The width of the projected context, which must be the model's own.
        norm_eps: The epsilon of the blocks' own LayerNorms.
        motion_module_kwargs_even: The options of the motion modules in blocks 0, 2 and so on: `num_attention_heads`,
            `attention_block_types` and `temporal_position_encoding_max_len`.
        motion_module_kwargs_odd: The same for the other blocks, whose second attention layer is global by default.
    """

    _supports_gradient_checkpointing = True
    _no_split_modules = ["EasyAnimateV3Block"]  # noqa: RUF012

    @register_to_config
    def __init__(
        self,
        num_attention_heads: int = 16,
        attention_head_dim: int = 72,
        num_layers: int = 28,
        in_channels: int = 12,
        out_channels: int = 8,
        patch_size: int = 2,
        sample_size: int = 64,
        caption_channels: int = 4096,
        cross_attention_dim: int = 1152,
        norm_eps: float = 1e-6,
        motion_module_kwargs_even: dict[str, Any] | None = None,
        motion_module_kwargs_odd: dict[str, Any] | None = None,
        basic_block_type: str = "global_motionmodule",
        motion_module_type: str = "Vanilla",
        enable_uvit: bool = True,
        activation_fn: str = "gelu-approximate",
        attention_bias: bool = True,
        attention_type: str = "default",
        norm_type: str = "ada_norm_single",
        norm_elementwise_affine: bool = False,
        dropout: float = 0.0,
        only_cross_attention: bool = False,
        double_self_attention: bool = False,
        upcast_attention: bool = False,
        qk_norm: bool = False,
        after_norm: bool = False,
        patch_3d: bool = False,
        fake_3d: bool = False,
        casual_3d: bool = False,
        time_position_encoding_before_transformer: bool = False,
    ) -> None:
        super().__init__()
        width = num_attention_heads * attention_head_dim
        require_defaults(EasyAnimateV3Transformer, self.config, _FIXED_KEYS)
        require_value("cross_attention_dim", cross_attention_dim, width)
        motion = _motion_options(self.config)
        self.max_frames = min(options["max_frames"] for options in motion)

        self.pos_embed = PatchEmbed(
            sample_size, sample_size, patch_size, in_channels, width, interpolation_scale=max(sample_size // 64, 1)
        )
        self.adaln_single = AdaLayerNormSingle(width, use_additional_conditions=sample_size == 128)
        self.caption_projection = PixArtAlphaTextProjection(caption_channels, width)
        self.clip_projection = PixArtAlphaTextProjection(CLIP_WIDTH, CLIP_TOKENS * width)
        self.transformer_blocks = nn.ModuleList(
            EasyAnimateV3Block(width, num_attention_heads, norm_eps, MotionModule(width, **motion[index % 2]))
            for index in range(num_layers)
        )
        # Every block but the middle two is at one end of a skip connection, so 28 blocks have 13.
        self.long_connect_fc = nn.ModuleList(nn.Linear(width, width) for _ in range(num_layers // 2 - 1))
        self.norm_out = nn.LayerNorm(width, 1e-6, elementwise_affine=False)
        self.scale_shift_table = nn.Parameter(torch.randn(2, width) / width**0.5)
        self.proj_out = nn.Linear(width, patch_size**2 * out_channels)
        self.gradient_checkpointing = False

    def forward(
        self,
        hidden_states: torch.Tensor,
        timestep: torch.Tensor,
        encoder_hidden_states: torch.Tensor,
        encoder_attention_mask: torch.Tensor,
        inpaint_latents: torch.Tensor,
        clip_encoder_hidden_states: torch.Tensor,
        clip_attention_mask: torch.Tensor,
        return_dict: bool = True,
    ) -> Transformer2DModelOutput | tuple[torch.Tensor]:
        """Run the denoiser.

        Args:
            hidden_states: The noisy latents, [B, 4, T, H, W].
            timestep: The timestep, from 0 to 999, as [B] or as one value for the whole batch.
            encoder_hidden_states: T5's embedding of the caption, [B, L, caption_channels].
            encoder_attention_mask: [B, L], with 1 for the tokens to attend to and 0 for padding.
            inpaint_latents: The encoded mask and the encoded masked video, [B, 8, T, H, W].
            clip_encoder_hidden_states: CLIP's embedding of one frame, [B, 768].
            clip_attention_mask: [B, 8], with 1 to attend to the image's tokens and 0 to hide them.
            return_dict: Whether to return an output object, and not a tuple.

        Returns:
            `sample`, [B, 8, T, H, W]. Its first four channels are the noise, and the others are its variance.
        """
        batch, _, frames, height, width = hidden_states.shape
        if frames > self.max_frames:
            raise UserError(f"This model takes at most {self.max_frames} latent frames, not {frames}. Use fewer.")

        latents = torch.cat([hidden_states, inpaint_latents], dim=1)
        tokens = self.pos_embed(latents.transpose(1, 2).flatten(0, 1)).contiguous()  # [B·T, N, D]
        temb, embedded_timestep = self._embed_timestep(timestep, hidden_states)

        image_tokens = self.clip_projection(clip_encoder_hidden_states).view(batch, CLIP_TOKENS, -1)
        context = torch.cat([self.caption_projection(encoder_hidden_states), image_tokens], dim=1)
        mask = torch.cat([encoder_attention_mask, clip_attention_mask], dim=1).to(context.dtype)
        context_bias = ((1 - mask) * _MASKED_BIAS)[:, None, None]

        tokens = self._run_blocks(tokens, context, context_bias, temb.view(batch, 6, -1))

        shift, scale = (self.scale_shift_table + embedded_timestep[:, None]).to(tokens.dtype).chunk(2, dim=1)
        tokens = self.norm_out(tokens).view(batch, -1, tokens.shape[-1])
        patches = self.proj_out(tokens * (1 + scale) + shift)
        side = self.config.patch_size
        patches = patches.view(batch, frames, height // side, width // side, side, side, -1)
        sample = patches.permute(0, 6, 1, 2, 4, 3, 5).reshape(batch, -1, frames, height, width)
        return Transformer2DModelOutput(sample=sample) if return_dict else (sample,)

    def _embed_timestep(self, timestep: torch.Tensor, latents: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the modulation of the blocks, [B, 6·D], and the embedding that it is made from, [B, D]."""
        batch = len(latents)
        sizes = None
        if self.config.sample_size == 128:
            height, width = (_PIXELS_PER_LATENT * side for side in latents.shape[-2:])
            # These are filled in on the device, because copying a list there would wait for it.
            ones = torch.ones(batch, 1, device=latents.device)
            resolution = torch.cat([height * ones, width * ones], dim=1)
            sizes = {"resolution": resolution, "aspect_ratio": height / width * ones}
        return self.adaln_single(timestep.expand(batch), sizes, batch_size=batch, hidden_dtype=latents.dtype)

    def _run_blocks(self, tokens: torch.Tensor, *conditioning: torch.Tensor) -> torch.Tensor:
        """Run the blocks. The last one also gets the first one's output, the second last the second's, and so on."""
        first_receiver = self.config.num_layers - len(self.long_connect_fc)
        skips: list[torch.Tensor] = []
        # The blocks are looked up by number, which tells the planner that none of them can stand for another.
        for index in range(self.config.num_layers):
            block = self.transformer_blocks[index]
            if index >= first_receiver:
                tokens = tokens + self.long_connect_fc[index - first_receiver](skips.pop())
            if self.gradient_checkpointing and torch.is_grad_enabled():
                tokens = self._gradient_checkpointing_func(block, tokens, *conditioning)
            else:
                tokens = block(tokens, *conditioning)
            if index < len(self.long_connect_fc):
                skips.append(tokens)
        return tokens


def token_plan(config: Mapping[str, Any]) -> TokenPlan:
    """Describe the transformer with this config for context parallelism, which splits the tokens of every frame.

    The ranks then meet in spatial attention, in global attention, and in the motion modules' GroupNorm.
    """
    heads = [config["num_attention_heads"]]
    across_ranks = [r"\.attn1$", r"\.temporal_transformer\.norm$"]
    for last_digit, options in zip(("[02468]", "[13579]"), _motion_options(config), strict=True):
        for layer, is_global in enumerate(options["is_global"]):
            if is_global:
                heads.append(options["heads"])
                across_ranks.append(rf"{last_digit}\.attn_temporal\..*\.attention_blocks\.{layer}$")
    return TokenPlan(min(heads), ("hidden_states",), {}, "|".join(across_ranks))


def _motion_options(config: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Translate the config's options to the arguments of `MotionModule`, for the even blocks and for the odd ones."""
    translated = []
    for key, second_layer in (("motion_module_kwargs_even", _TEMPORAL), ("motion_module_kwargs_odd", _GLOBAL)):
        options = dict(config[key] or {})
        heads = options.pop("num_attention_heads", 16)
        max_frames = options.pop("temporal_position_encoding_max_len", 4096)
        kinds = options.pop("attention_block_types", (_TEMPORAL, second_layer))
        for kind in kinds:
            if kind != _GLOBAL:
                require_value(f"{key}.attention_block_types", kind, _TEMPORAL)
        for name, value in options.items():
            require_value(f"{key}.{name}", value, _FIXED_MOTION_OPTIONS.get(name))
        translated.append({"heads": heads, "is_global": [kind == _GLOBAL for kind in kinds], "max_frames": max_frames})
    return translated
