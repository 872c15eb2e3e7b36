"""The names in CogVideoX's SAT checkpoints. SAT is SwissArmyTransformer, the library that it was trained with."""

import re
from typing import Any

from vidtune.loading.layouts.base import Layout, Source, rename, third_of_qkv
from vidtune.loading.layouts.latent_diffusion import original_vae_name

_DENOISER_NAMES = {
    r"^patch_embed\.pos_embedding": "mixins.pos_embed.pos_embedding",
    r"^patch_embed\.": "mixins.patch_embed.",
    r"^(time|ofs)_embedding\.linear_1\.": r"\1_embed.0.",
    r"^(time|ofs)_embedding\.linear_2\.": r"\1_embed.2.",
    r"^norm_final\.": "transformer.final_layernorm.",
    r"^norm_out\.norm\.": "mixins.final_layer.norm_final.",
    r"^norm_out\.linear\.": "mixins.final_layer.adaLN_modulation.1.",
    r"^proj_out\.": "mixins.final_layer.linear.",
    r"^transformer_blocks\.(\d+)\.norm[12]\.linear\.": r"mixins.adaln_layer.adaLN_modulations.\1.1.",
    r"^transformer_blocks\.(\d+)\.attn1\.norm_q\.": r"mixins.adaln_layer.query_layernorm_list.\1.",
    r"^transformer_blocks\.(\d+)\.attn1\.norm_k\.": r"mixins.adaln_layer.key_layernorm_list.\1.",
    r"^transformer_blocks\.": "transformer.layers.",
    r"\.norm1\.norm\.": ".input_layernorm.",
    r"\.norm2\.norm\.": ".post_attention_layernorm.",
    r"\.attn1\.to_[qkv]\.": ".attention.query_key_value.",
    r"\.attn1\.to_out\.0\.": ".attention.dense.",
    r"\.ff\.net\.0\.proj\.": ".mlp.dense_h_to_4h.",
    r"\.ff\.net\.2\.": ".mlp.dense_4h_to_h.",
}
# The rotary tables are computed from the config, and SAT's own position embedding is never looked up.
_UNUSED = ("mixins.pos_embed.freqs_sin", "mixins.pos_embed.freqs_cos", "transformer.position_embeddings.weight")


def _denoiser_source(model: Any, name: str) -> Source:
    key = rename(name, _DENOISER_NAMES)
    if projection := re.search(r"\.to_([qkv])\.", name):
        return Source(key, third_of_qkv(projection[1]))
    if norm := re.search(r"\.norm([12])\.linear\.", name):
        # One layer makes all the shifts, scales and gates of a block. Its rows are ordered by stream (video, text) and
        # then by sublayer (attention, feed-forward). diffusers has one layer for each sublayer, with both streams.
        sublayer = int(norm[1]) - 1
        return Source(key, lambda fused: fused.unflatten(0, (2, 2, -1))[:, sublayer].flatten(0, 1))
    return Source(key)


def _is_unneeded(model: Any, key: str) -> bool:
    if key == "mixins.pos_embed.pos_embedding":
        # In 2B it is a fixed sine-cosine table, which diffusers computes. Beside rotary positions, it was learned.
        return not model.config.use_rotary_positional_embeddings
    return key in _UNUSED


DENOISER = Layout("CogVideoX's SAT layout", _denoiser_source, _is_unneeded)
VAE = Layout("CogVideoX's SAT layout", lambda model, name: Source(original_vae_name(model, name)))
