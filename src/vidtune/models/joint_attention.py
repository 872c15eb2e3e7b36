"""Faster attention processors for CogVideoX and EasyAnimate, whose text and video tokens attend to each other jointly.

They give the results of diffusers' processors, to rounding. Those move the heads in front of the tokens before the
norms, which then have to copy their input, and write the rotated video tokens back into a slice, which costs two more
copies in the backward pass. Here the tensors stay [B, tokens, heads, head width], and are rotated whole.
"""

from typing import Any

import torch
from torch import Tensor, nn

from vidtune.models.processors import Kernel, Processor, attend, rotate

# The cosines and the sines of the video's tokens, each [tokens, head width], with every value given twice in a row.
RotaryTables = tuple[Tensor, Tensor]


class CogVideoXAttention(Processor):
    """Replaces `CogVideoXAttnProcessor2_0`. The text and the video share all projections."""

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        image_rotary_emb: RotaryTables | None = None,
        kernel: Kernel | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the attention's output for the video and for the text, each [B, tokens, width]."""
        lengths = [encoder_hidden_states.shape[1], hidden_states.shape[1]]
        query, key, value = _project(attn, torch.cat([encoder_hidden_states, hidden_states], dim=1))
        if attention_mask is not None:
            attention_mask = attn.prepare_attention_mask(attention_mask, sum(lengths), len(query))
            attention_mask = attention_mask.unflatten(0, (-1, attn.heads))
        query, key = _rotate_video(query, key, image_rotary_emb)
        output = attend(kernel, query, key, value, attention_mask)
        text, video = attn.to_out[1](attn.to_out[0](output)).split(lengths, dim=1)
        return video, text


class EasyAnimateAttention(Processor):
    """Replaces `EasyAnimateAttnProcessor2_0`. In the first `mmdit_layers` blocks the text has its own projections."""

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        image_rotary_emb: RotaryTables | None = None,
        kernel: Kernel | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the attention's output for the video and for the text, each [B, tokens, width]."""
        lengths = [encoder_hidden_states.shape[1], hidden_states.shape[1]]
        if attn.add_q_proj is None:
            query, key, value = _project(attn, torch.cat([encoder_hidden_states, hidden_states], dim=1))
        else:
            of_video, of_text = _project(attn, hidden_states), _project_text(attn, encoder_hidden_states)
            query, key, value = (torch.cat(pair, dim=1) for pair in zip(of_text, of_video, strict=True))
            del of_video, of_text
        query, key = _rotate_video(query, key, image_rotary_emb)
        text, video = attend(kernel, query, key, value, attention_mask).split(lengths, dim=1)
        video = attn.to_out[1](attn.to_out[0](video))
        return video, text if attn.to_add_out is None else attn.to_add_out(text)


def _project(attn: Any, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the queries, keys and values of `tokens`."""
    query = _split_heads(attn.to_q(tokens), attn.heads, attn.norm_q)
    key = _split_heads(attn.to_k(tokens), attn.heads, attn.norm_k)
    return query, key, _split_heads(attn.to_v(tokens), attn.heads, None)


def _project_text(attn: Any, text: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the queries, keys and values from the text's own projections."""
    query = _split_heads(attn.add_q_proj(text), attn.heads, attn.norm_added_q)
    key = _split_heads(attn.add_k_proj(text), attn.heads, attn.norm_added_k)
    return query, key, _split_heads(attn.add_v_proj(text), attn.heads, None)


def _split_heads(x: Tensor, heads: int, norm: nn.Module | None) -> Tensor:
    """Turn [B, tokens, width] into [B, tokens, heads, head width], and normalize each head if there is a `norm`."""
    x = x.unflatten(2, (heads, -1))
    return x if norm is None else norm(x)


def _rotate_video(query: Tensor, key: Tensor, tables: RotaryTables | None) -> tuple[Tensor, Tensor]:
    """Apply the rotary embedding, if there is one, to the video's tokens, which come after the text's."""
    if tables is None:
        return query, key
    cos, sin = (table[..., ::2].to(query.device) for table in tables)
    # The text's tokens get an angle of zero, which leaves them as they are.
    padding = (0, 0, query.shape[1] - cos.shape[-2], 0)
    cos = nn.functional.pad(cos, padding, value=1.0).unsqueeze(-2)
    sin = nn.functional.pad(sin, padding, value=0.0).unsqueeze(-2)
    return rotate(query, cos, sin), rotate(key, cos, sin)
