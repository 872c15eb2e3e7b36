"""A faster forward pass for Wan's blocks, which gives the results of diffusers' own, to rounding.

It makes fewer passes over the tokens for the rotary embedding and the modulation, and it merges a caption's padding.
Wan pads every caption with zeros to 512 tokens, and attends to all of them. But n equal keys and values count in a
softmax as one of them does with log(n) added to its score, so most of the padding need not be computed.
"""

import math
from typing import Any

import torch
from diffusers.models.transformers.transformer_wan import WanAttnProcessor, WanTransformerBlock
from torch import Tensor, nn

from vidtune.models.processors import Kernel, Processor, attend, rotate
from vidtune.utils.modules import replace_forward
from vidtune.utils.torch_compat import has_forward_hooks, is_fake, is_for_cpu

# Cross-attention takes the last 512 tokens for text and the rest for the image, so no other length works.
TEXT_LENGTH = 512
# A shorter caption than this is cut to this length. There is only one, as each would need a compiled graph of its own.
MERGED_LENGTH = 128


def speed_up_blocks(model: nn.Module) -> None:
    """Give the model's blocks and attention layers the faster forward pass."""
    WanAttention().replace(model, WanAttnProcessor)
    for block in model.modules():
        if type(block) is WanTransformerBlock:
            replace_forward(block, _block_forward)
            # The hook reads the text's values, which it can because it runs outside a compiled block.
            block.register_forward_pre_hook(_note_short_captions, with_kwargs=True)


class WanAttention(Processor):
    """Replaces `WanAttnProcessor`, for self-attention and for cross-attention."""

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        rotary_emb: tuple[Tensor, Tensor] | None = None,
        merge_padding: bool = False,
        kernel: Kernel | None = None,
    ) -> Tensor:
        """Return the attention's output, [B, tokens, width]. `merge_padding` comes from `_note_short_captions`."""
        context = hidden_states if encoder_hidden_states is None else encoder_hidden_states
        image = None
        if attn.add_k_proj is not None:
            image, context = context[:, :-TEXT_LENGTH], context[:, -TEXT_LENGTH:]
        if merge_padding:
            context, attention_mask = _merge_padding(context)

        heads = (attn.heads, -1)
        query = attn.norm_q(attn.to_q(hidden_states)).unflatten(2, heads)
        key = attn.norm_k(attn.to_k(context)).unflatten(2, heads)
        value = attn.to_v(context).unflatten(2, heads)
        if rotary_emb is not None:
            cos, sin = (table[..., ::2] for table in rotary_emb)  # The tables give every value twice in a row.
            query, key = rotate(query, cos, sin), rotate(key, cos, sin)

        output = attend(kernel, query, key, value, attention_mask)
        if image is not None:
            image_key = attn.norm_added_k(attn.add_k_proj(image)).unflatten(2, heads)
            output = output + attend(kernel, query, image_key, attn.add_v_proj(image).unflatten(2, heads), None)
        return attn.to_out[1](attn.to_out[0](output))


def _block_forward(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    rotary_emb: tuple[Tensor, Tensor],
    merge_padding: bool = False,
) -> Tensor:
    # `temb` is [B, 6, width], or [B, tokens, 6, width] if each token has its own timestep.
    modulation = block.scale_shift_table + (temb if temb.ndim == 4 else temb.unsqueeze(1)).float()
    shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = modulation.unbind(2)
    x, dtype = hidden_states, hidden_states.dtype

    normalized = torch.addcmul(shift, block.norm1(x.float()), 1 + scale).to(dtype)
    x = _add_gated(x, block.attn1(normalized, None, None, rotary_emb), gate)

    options = {"merge_padding": True} if merge_padding else {}  # Only our own processor takes it.
    x = x + block.attn2(block.norm2(x.float()).to(dtype), encoder_hidden_states, None, None, **options)

    normalized = torch.addcmul(ffn_shift, block.norm3(x.float()), 1 + ffn_scale).to(dtype)
    return _add_gated(x, block.ffn(normalized), ffn_gate)


def _add_gated(x: Tensor, update: Tensor, gate: Tensor) -> Tensor:
    """Return x + update · gate in the dtype of `x`. It is computed in fp32, which is the dtype of `gate`."""
    # CUDA's autocast would first copy the other two to fp32, which the kernel does not need.
    with torch.autocast(x.device.type, enabled=False):
        return torch.addcmul(x, update, gate).to(x.dtype)


def _note_short_captions(block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Add `merge_padding` to a block's arguments if every caption's tokens from `MERGED_LENGTH` on are all equal."""
    context = args[1] if len(args) > 1 else kwargs["encoder_hidden_states"]
    # On a GPU, reading the values would stall the queue, and the fastest kernels take no mask. In half precision,
    # log(n) would be rounded too coarsely.
    if not is_for_cpu(context) or context.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
        return args, kwargs
    text = context if block.attn2.add_k_proj is None else context[:, -TEXT_LENGTH:]
    padding = text.detach()[:, MERGED_LENGTH - 1 :]
    # The memory plan's fake tensors have no values, and it takes the captions to be short, as most are.
    is_short = padding.shape[1] > 1 and (is_fake(padding) or torch.equal(padding[:, 1:], padding[:, :-1]))
    if is_short and _keeps_tokens_equal(block.attn2):
        return args, kwargs | {"merge_padding": True}
    return args, kwargs


def _keeps_tokens_equal(attn: Any) -> bool:
    """Return whether equal tokens are sure to get equal keys and values. A hook or a LoRA's dropout may part them."""
    return isinstance(attn.processor, WanAttention) and not any(
        has_forward_hooks(module) or (isinstance(module, nn.Dropout) and module.p > 0) for module in attn.modules()
    )


def _merge_padding(text: Tensor) -> tuple[Tensor, Tensor]:
    """Return the text as [B, `MERGED_LENGTH`, width], and what to add to the attention's scores for each token."""
    caption, padding = text.split([MERGED_LENGTH - 1, text.shape[1] - MERGED_LENGTH + 1], dim=1)
    # Unlike taking one of the equal tokens, their mean gives each of them its own share of the gradient.
    merged = padding.mean(dim=1, keepdim=True)
    bias = nn.functional.pad(text.new_full((1, 1, 1, 1), math.log(padding.shape[1])), (MERGED_LENGTH - 1, 0))
    return torch.cat([caption, merged], dim=1), bias
