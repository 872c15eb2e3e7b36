"""The block of EasyAnimate V3's transformer, which is a PixArt-α block with a motion module in the middle.

In shapes, B is the batch size, T the number of latent frames, N the number of tokens in a frame and D the width. A
block has three kinds of self-attention, which differ only in the tokens that make up one sequence:

    spatial     [B·T, N, D]     the tokens of one frame
    temporal    [B·N, T, D]     one position in every frame
    global      [B, N·T, D]     all the tokens of the clip

No layer needs to know where in its frame a token lies. Context parallelism therefore gives each rank some of the N
positions, in all frames, and temporal attention needs no communication.
"""

from collections.abc import Sequence

import torch
from diffusers.models.attention import FeedForward
from diffusers.models.attention_dispatch import dispatch_attention_fn
from diffusers.models.attention_processor import Attention
from diffusers.models.embeddings import SinusoidalPositionalEmbedding
from torch import nn


class EasyAnimateV3Block(nn.Module):
    """Spatial attention, the motion module, cross-attention and a feed-forward layer, each added to its input."""

    def __init__(self, width: int, heads: int, norm_eps: float, motion_module: "MotionModule") -> None:
        super().__init__()
        self.scale_shift_table = nn.Parameter(torch.randn(6, width) / width**0.5)
        self.norm1 = nn.LayerNorm(width, norm_eps, elementwise_affine=False)
        self.attn1 = _attention(width, heads, bias=True)
        # The extra level is in the names of the released tensors.
        self.attn_temporal = nn.ModuleDict({"temporal_transformer": motion_module})
        self.attn2 = _attention(width, heads, bias=True)
        self.norm2 = nn.LayerNorm(width, norm_eps, elementwise_affine=False)
        self.ff = FeedForward(width, activation_fn="gelu-approximate")

    def forward(
        self, hidden_states: torch.Tensor, context: torch.Tensor, context_bias: torch.Tensor, temb: torch.Tensor
    ) -> torch.Tensor:
        """Update the video's tokens.

        Args:
            hidden_states: The tokens, [B·T, N, D].
            context: The text's and the image's tokens, [B, L, D].
            context_bias: What cross-attention adds to the score of each of them, [B, 1, 1, L].
            temb: The timestep's shifts, scales and gates, [B, 6, D].

        Returns:
            The new tokens, [B·T, N, D].
        """
        # Trainable weights may be in fp32 under autocast, and would otherwise turn all the tokens into fp32.
        modulation = (self.scale_shift_table + temb).to(hidden_states.dtype)
        shift1, scale1, gate1, shift2, scale2, gate2 = modulation[:, :, None, None].unbind(1)
        x = hidden_states.unflatten(0, (len(temb), -1))  # [B, T, N, D]

        frames = (self.norm1(x) * (1 + scale1) + shift1).flatten(0, 1)
        x = x + gate1 * self.attn1(frames).view_as(x)
        x = x + self.attn_temporal["temporal_transformer"](x)
        # As in PixArt-α, cross-attention has no norm and no gate.
        x = x + self.attn2(x.flatten(1, 2), context, context_bias).view_as(x)
        x = x + gate2 * self.ff(self.norm2(x) * (1 + scale2) + shift2)
        return x.flatten(0, 1)


class MotionModule(nn.Module):
    """A small transformer in the style of AnimateDiff. It is the only place where frames exchange information.

    Args:
        width: D.
        heads: The number of attention heads, which need not be the block's.
        is_global: For each attention layer, whether it is global and not temporal.
        max_frames: The length of the table of frame positions.
    """

    def __init__(self, width: int, heads: int, is_global: Sequence[bool], max_frames: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(32, width, eps=1e-6)
        self.proj_in = nn.Linear(width, width)
        self.transformer_blocks = nn.ModuleList([_MotionBlock(width, heads, is_global, max_frames)])
        self.proj_out = nn.Linear(width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Return what the module adds to the tokens `x`, [B, T, N, D]."""
        # The norm takes its statistics from each frame alone.
        normalized = self.norm(x.flatten(0, 1).transpose(1, 2)).unflatten(0, x.shape[:2])  # [B, T, D, N]
        y = self.proj_in(normalized.permute(0, 3, 1, 2).contiguous())  # [B, N, T, D]
        return self.proj_out(self.transformer_blocks[0](y)).transpose(1, 2)


class _MotionBlock(nn.Module):
    """The attention layers and the feed-forward layer of a motion module, on tokens of [B, N, T, D]."""

    def __init__(self, width: int, heads: int, is_global: Sequence[bool], max_frames: int) -> None:
        super().__init__()
        self.is_global = tuple(is_global)
        self.attention_blocks = nn.ModuleList(_attention(width, heads, bias=False) for _ in is_global)
        for attention in self.attention_blocks:
            # The released files store a copy of this table under each attention layer.
            attention.pos_encoder = SinusoidalPositionalEmbedding(width, max_frames)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in is_global)
        self.ff = FeedForward(width, activation_fn="geglu")
        self.ff_norm = nn.LayerNorm(width)

    def forward(self, y: torch.Tensor) -> torch.Tensor:
        attention: Attention
        for norm, attention, is_global in zip(self.norms, self.attention_blocks, self.is_global, strict=True):
            sequences = attention.pos_encoder(norm(y).flatten(0, 1)).to(y.dtype)  # [B·N, T, D]
            if is_global:
                sequences = sequences.view_as(y).flatten(1, 2)  # [B, N·T, D]
            y = y + attention(sequences).view_as(y)
        return y + self.ff(self.ff_norm(y))


class _AttentionProcessor:
    """Plain multi-head attention, on whichever of diffusers' attention backends is selected."""

    _attention_backend = None

    def __call__(
        self,
        attn: Attention,
        hidden_states: torch.Tensor,
        encoder_hidden_states: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
    ) -> torch.Tensor:
        source = hidden_states if encoder_hidden_states is None else encoder_hidden_states
        projected = attn.to_q(hidden_states), attn.to_k(source), attn.to_v(source)
        query, key, value = (tensor.unflatten(2, (attn.heads, -1)) for tensor in projected)
        output = dispatch_attention_fn(query, key, value, attn_mask=attention_mask, backend=self._attention_backend)
        return attn.to_out[0](output.flatten(2))


def _attention(width: int, heads: int, bias: bool) -> Attention:
    """Make an attention layer. `bias` is for the queries, keys and values, since the output always has one."""
    return Attention(width, heads=heads, dim_head=width // heads, bias=bias, processor=_AttentionProcessor())
