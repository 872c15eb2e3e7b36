"""EasyAnimate V3's VAE, which works through a video in slices of 8 frames and, if it is large, in overlapping tiles.

Its tensors have nearly the names of diffusers' `AutoencoderKLMagvit`, but that class computes something else. Here the
convolutions are not causal, and every GroupNorm spans all the frames of a slice. All tensors are [B, C, T, H, W].
"""

import re
from collections.abc import Callable, Sequence

import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from diffusers.models.autoencoders.vae import DecoderOutput, DiagonalGaussianDistribution
from diffusers.models.modeling_outputs import AutoencoderKLOutput
from diffusers.utils.accelerate_utils import apply_forward_hook
from torch import nn
from torch.nn import functional

from vidtune.models.easyanimate_v3.config_checks import require_defaults, require_value

_DOWN_BLOCKS = ("SpatialDownBlock3D", *3 * ["SpatialTemporalDownBlock3D"])
_UP_BLOCKS = ("SpatialUpBlock3D", *3 * ["SpatialTemporalUpBlock3D"])
# The config keys for which only the constructor's default is implemented.
_FIXED_KEYS = (
    *("slice_compression_vae", "mini_batch_encoder", "mini_batch_decoder", "tile_sample_min_size"),
    *("tile_overlap_factor", "act_fn", "mid_block_type", "mid_block_use_attention", "mid_block_attention_type"),
    *("mid_block_num_attention_heads", "cache_compression_vae", "spatial_group_norm"),
    *("use_tiling_encoder", "use_tiling_decoder"),
)


class EasyAnimateV3VAE(ModelMixin, ConfigMixin):
    """Compresses a video 4 times in time and 8 times along each side.

    The constructor takes the keys of upstream's vae/config.json, and its defaults describe the released model. The
    arguments from `down_block_types` on are switches for upstream's other models, and any value but the default raises
    UserError.

    Args:
        in_channels: The channels of the video that is encoded.
        out_channels: The channels of the decoded video.
        latent_channels: The channels of the latents.
        ch: The width of the first level. Upstream's `block_out_channels` has no effect.
        ch_mult: The width of each of the four levels, as a multiple of `ch`.
        layers_per_block: The residual blocks in each level of the encoder. The decoder has one more.
        norm_num_groups: The groups of every GroupNorm.
        scaling_factor: What the caller multiplies latents by to get those of the denoiser.
        use_tiling: Whether a video with a side of more than 384 pixels is processed in tiles. This changes the
            latents, and the released denoisers were trained with it.
    """

    spatial_compression_ratio = 8
    temporal_compression_ratio = 4
    # The released file also holds the discriminator and the perceptual loss that the VAE was trained with.
    _keys_to_ignore_on_load_unexpected = [r"^loss\."]  # noqa: RUF012

    @register_to_config
    def __init__(
        self,
        in_channels: int = 3,
        out_channels: int = 3,
        latent_channels: int = 4,
        ch: int = 128,
        ch_mult: Sequence[int] = (1, 2, 4, 4),
        layers_per_block: int = 2,
        norm_num_groups: int = 32,
        scaling_factor: float = 0.1825,
        use_tiling: bool = True,
        down_block_types: Sequence[str] = _DOWN_BLOCKS,
        up_block_types: Sequence[str] = _UP_BLOCKS,
        slice_compression_vae: bool = True,
        mini_batch_encoder: int = 8,
        mini_batch_decoder: int = 2,
        tile_sample_min_size: int = 384,
        tile_overlap_factor: float = 0.25,
        act_fn: str = "silu",
        mid_block_type: str = "MidBlock3D",
        mid_block_use_attention: bool = True,
        mid_block_attention_type: str = "3d",
        mid_block_num_attention_heads: int = 1,
        cache_compression_vae: bool = False,
        spatial_group_norm: bool = False,
        use_tiling_encoder: bool = False,
        use_tiling_decoder: bool = False,
    ) -> None:
        super().__init__()
        require_defaults(EasyAnimateV3VAE, self.config, _FIXED_KEYS)
        # Some configs hold these lists as strings of Python source.
        require_value("down_block_types", tuple(re.findall(r"\w+", str(down_block_types))), _DOWN_BLOCKS)
        require_value("up_block_types", tuple(re.findall(r"\w+", str(up_block_types))), _UP_BLOCKS)
        require_value("the length of ch_mult", len(ch_mult), len(_DOWN_BLOCKS))

        widths = [ch * multiple for multiple in ch_mult]
        self.encoder = _Encoder(in_channels, 2 * latent_channels, widths, layers_per_block, norm_num_groups)
        self.decoder = _Decoder(latent_channels, out_channels, widths[::-1], layers_per_block + 1, norm_num_groups)
        self.quant_conv = nn.Conv3d(2 * latent_channels, 2 * latent_channels, 1)
        self.post_quant_conv = nn.Conv3d(latent_channels, latent_channels, 1)
        self.use_tiling = use_tiling
        self.tile_sample_min_height = self.tile_sample_min_width = tile_sample_min_size

    def enable_tiling(self) -> None:
        """Process large videos in tiles. The released config already asks for this."""
        self.use_tiling = True

    @apply_forward_hook
    def encode(
        self, x: torch.Tensor, return_dict: bool = True
    ) -> AutoencoderKLOutput | tuple[DiagonalGaussianDistribution]:
        """Return the posterior `latent_dist` of a video in [-1, 1], which has 8n or 8n + 1 frames."""
        if x.shape[2] % self.config.mini_batch_encoder > 1:
            raise ValueError(f"EasyAnimate V3's VAE encodes 8n or 8n + 1 frames, not {x.shape[2]}.")
        side = self.config.tile_sample_min_size
        moments = self._in_tiles(self._encode_slices, x, side, side // self.spatial_compression_ratio)
        posterior = DiagonalGaussianDistribution(moments)
        return AutoencoderKLOutput(latent_dist=posterior) if return_dict else (posterior,)

    @apply_forward_hook
    def decode(
        self, z: torch.Tensor, return_dict: bool = True, smooth: bool = False
    ) -> DecoderOutput | tuple[torch.Tensor]:
        """Return the video `sample` of latents that are not scaled.

        `smooth` clamps it to [-1, 1] and hides the seams between its slices, as upstream's pipeline does. The video is
        then averaged with a reconstruction of itself whose seams lie half a slice later.
        """
        side = self.config.tile_sample_min_size
        video = self._in_tiles(self._decode_slices, z, side // self.spatial_compression_ratio, side)
        if smooth:
            video = video.clamp(-1, 1)
            margin = self.config.mini_batch_encoder // 2
            middle = video[:, :, margin:-margin]
            if middle.shape[2]:
                middle += self.decode(self.encode(middle, False)[0].mode(), False)[0]
                middle.div_(2).clamp_(-1, 1)
        return DecoderOutput(sample=video) if return_dict else (video,)

    def _encode_slices(self, video: torch.Tensor) -> torch.Tensor:
        """Encode each slice alone. If the number of frames is odd, the first frame is a slice of its own."""
        frames, length = video.shape[2], self.config.mini_batch_encoder
        lengths = [1] * (frames % 2) + [length] * (frames // length)
        return self.quant_conv(torch.cat([self.encoder(piece) for piece in video.split(lengths, dim=2)], dim=2))

    def _decode_slices(self, latents: torch.Tensor) -> torch.Tensor:
        """Decode each slice in the context of its neighbors. A first frame that is a slice of its own has none."""
        latents = self.post_quant_conv(latents)
        length = self.config.mini_batch_decoder
        pieces = []
        if latents.shape[2] % 2:
            pieces.append(self.decoder(latents[:, :, :1], keep=slice(0, 1)))
            latents = latents[:, :, 1:]
        for start in range(0, latents.shape[2], length):
            before = min(start, length)
            with_neighbors = latents[:, :, start - before : start + 2 * length]
            pieces.append(self.decoder(with_neighbors, keep=slice(before, before + length)))
        return torch.cat(pieces, dim=2)

    def _in_tiles(
        self, function: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor, side: int, output_side: int
    ) -> torch.Tensor:
        """Apply `function`, which turns a tile of `side` into one of `output_side`, and blend the overlaps."""
        height, width = x.shape[-2:]
        if not self.use_tiling or max(height, width) <= side:
            return function(x)
        stride = side - int(side * self.config.tile_overlap_factor)
        overlap = int(output_side * self.config.tile_overlap_factor)
        kept = output_side - overlap

        rows = []
        above: list[torch.Tensor] = []
        for top in range(0, height, stride):
            tiles = [function(x[..., top : top + side, left : left + side]) for left in range(0, width, stride)]
            for column, tile in enumerate(tiles):
                if above:
                    _fade_in(tile, above[column], overlap, dim=-2)
                if column:
                    _fade_in(tile, tiles[column - 1], overlap, dim=-1)
            rows.append(torch.cat([tile[..., :kept, :kept] for tile in tiles], dim=-1))
            above = tiles
        return torch.cat(rows, dim=-2)


def _fade_in(tile: torch.Tensor, previous: torch.Tensor, overlap: int, dim: int) -> None:
    """Blend the start of `tile` with the end of `previous` along `dim`, in place, so that later tiles see the blend."""
    length = min(overlap, tile.shape[dim], previous.shape[dim])
    start = tile.movedim(dim, -1)[..., :length]
    end = previous.movedim(dim, -1)[..., -length:]
    weight = (torch.arange(length, device=tile.device) / length).to(tile.dtype)
    start.copy_(end * (1 - weight) + start * weight)


class _Encoder(nn.Module):
    """Turns one slice into the mean and the log-variance of its latents, before `quant_conv`."""

    def __init__(self, in_channels: int, out_channels: int, widths: list[int], layers: int, groups: int) -> None:
        super().__init__()
        self.conv_in = _conv(in_channels, widths[0])
        self.down_blocks = _levels(widths, layers, groups, "downsampler", _Downsampler)
        self.mid_block = _MidBlock(widths[-1], groups)
        self.conv_norm_out = _norm(widths[-1], groups)
        self.conv_out = _conv(widths[-1], out_channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.mid_block(self.down_blocks(self.conv_in(x)))
        return self.conv_out(functional.silu(self.conv_norm_out(x)))


class _Decoder(nn.Module):
    """Turns the frames `keep` of some latents into pixels. The other frames are seen only up to the middle block."""

    def __init__(self, in_channels: int, out_channels: int, widths: list[int], layers: int, groups: int) -> None:
        super().__init__()
        self.conv_in = _conv(in_channels, widths[0])
        self.mid_block = _MidBlock(widths[0], groups)
        self.up_blocks = _levels(widths, layers, groups, "upsampler", _Upsampler)
        self.conv_norm_out = _norm(widths[-1], groups)
        self.conv_out = _conv(widths[-1], out_channels)

    def forward(self, x: torch.Tensor, keep: slice) -> torch.Tensor:
        x = self.up_blocks(self.mid_block(self.conv_in(x))[:, :, keep])
        return self.conv_out(functional.silu(self.conv_norm_out(x)))


class _MidBlock(nn.Module):
    def __init__(self, width: int, groups: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(_ResidualBlock(width, width, groups) for _ in range(2))
        self.attentions = nn.ModuleList([_Attention(width, groups)])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.convs[0](x)
        return self.convs[1](x + self.attentions[0](x))


class _Attention(nn.Module):
    """One head over all positions of all frames. diffusers' `Attention` would name the last layer `to_out.0`."""

    def __init__(self, width: int, groups: int) -> None:
        super().__init__()
        self.group_norm = _norm(width, groups)
        self.to_q, self.to_k, self.to_v, self.to_out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = self.group_norm(x).flatten(2).transpose(1, 2)[:, None]  # [B, 1, T·H·W, C]
        output = functional.scaled_dot_product_attention(self.to_q(tokens), self.to_k(tokens), self.to_v(tokens))
        return self.to_out(output[:, 0]).transpose(1, 2).reshape(x.shape)


class _ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, groups: int) -> None:
        super().__init__()
        self.norm1 = _norm(in_channels, groups)
        self.conv1 = _conv(in_channels, out_channels)
        self.norm2 = _norm(out_channels, groups)
        self.conv2 = _conv(out_channels, out_channels)
        self.shortcut = nn.Identity() if in_channels == out_channels else nn.Conv3d(in_channels, out_channels, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.conv1(functional.silu(self.norm1(x)))
        return self.shortcut(x) + self.conv2(functional.silu(self.norm2(y)))


class _Downsampler(nn.Module):
    def __init__(self, width: int, in_time: bool) -> None:
        super().__init__()
        self.conv = nn.Conv3d(width, width, 3, stride=(2 if in_time else 1, 2, 2), padding=(1, 0, 0))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.conv(functional.pad(x, (0, 1, 0, 1)))


class _Upsampler(nn.Module):
    def __init__(self, width: int, in_time: bool) -> None:
        super().__init__()
        self.in_time = in_time
        self.conv = _conv(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.conv(functional.interpolate(x, scale_factor=(1, 2, 2), mode="nearest"))
        # A single frame stays a single frame.
        if self.in_time and x.shape[2] > 1:
            x = functional.interpolate(x, scale_factor=(2, 1, 1), mode="trilinear")
        return x


def _levels(widths: list[int], layers: int, groups: int, name: str, resampler: type[nn.Module]) -> nn.Sequential:
    """Make a level of each width. All but the last end in a resampler called `name`, and the first keeps the frames."""
    levels = nn.Sequential()
    for index, width in enumerate(widths):
        level = _level(widths[max(index - 1, 0)], width, layers, groups)
        if index < len(widths) - 1:
            level.add_module(name, resampler(width, in_time=index > 0))
        levels.append(level)
    return levels


def _level(in_channels: int, width: int, layers: int, groups: int) -> nn.Sequential:
    """Make the residual blocks of one level of resolution, under the name `convs`."""
    blocks = [_ResidualBlock(width if index else in_channels, width, groups) for index in range(layers)]
    level = nn.Sequential()
    level.add_module("convs", nn.Sequential(*blocks))
    return level


def _conv(in_channels: int, out_channels: int) -> nn.Conv3d:
    return nn.Conv3d(in_channels, out_channels, 3, padding=1)


def _norm(width: int, groups: int) -> nn.GroupNorm:
    return nn.GroupNorm(groups, width, eps=1e-6)
