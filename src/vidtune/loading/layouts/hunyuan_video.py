"""The names of HunyuanVideo's denoiser in Tencent's release and in ComfyUI's repackaged file.

Both fuse the queries, keys and values into one layer. In a single-stream block, that layer also begins the feed-forward
network. Tencent's VAE needs no table, because diffusers kept its names.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from vidtune.errors import UserError
from vidtune.loading.layouts.base import Layout, Source, rename

# Substitutions that turn diffusers' names into Tencent's. They are applied in this order.
_NAMES = {
    r"^x_embedder\.": "img_in.",
    r"^time_text_embed\.timestep_embedder\.": "time_in.",
    r"^time_text_embed\.guidance_embedder\.": "guidance_in.",
    r"^time_text_embed\.text_embedder\.linear_1\.": "vector_in.in_layer.",
    r"^time_text_embed\.text_embedder\.linear_2\.": "vector_in.out_layer.",
    r"^norm_out\.linear\.": "final_layer.adaLN_modulation.1.",
    r"^proj_out\.": "final_layer.linear.",
    r"\.net\.0\.proj\.": ".fc1.",
    r"\.net\.2\.": ".fc2.",
    # The text refiner.
    r"^context_embedder\.time_text_embed\.timestep_embedder\.": "txt_in.t_embedder.",
    r"^context_embedder\.time_text_embed\.text_embedder\.": "txt_in.c_embedder.",
    r"^context_embedder\.proj_in\.": "txt_in.input_embedder.",
    r"^context_embedder\.token_refiner\.refiner_blocks\.": "txt_in.individual_token_refiner.blocks.",
    r"^(txt_in\..+)\.attn\.to_[qkv]\.": r"\1.self_attn_qkv.",
    r"^(txt_in\..+)\.attn\.to_out\.0\.": r"\1.self_attn_proj.",
    r"^(txt_in\..+)\.ff\.": r"\1.mlp.",
    r"\.norm_out\.linear\.": ".adaLN_modulation.1.",
    r"^(time_in|guidance_in|txt_in\.t_embedder)\.linear_1\.": r"\1.mlp.0.",
    r"^(time_in|guidance_in|txt_in\.t_embedder)\.linear_2\.": r"\1.mlp.2.",
    # The single-stream blocks.
    r"^single_transformer_blocks\.": "single_blocks.",
    r"^(single_blocks\.\d+)\.(attn\.to_[qkv]|proj_mlp)\.": r"\1.linear1.",
    r"^(single_blocks\.\d+)\.attn\.norm_([qk])\.": r"\1.\2_norm.",
    r"\.proj_out\.": ".linear2.",
    r"\.norm\.linear\.": ".modulation.linear.",
    # The dual-stream blocks, which are all that is left.
    r"^transformer_blocks\.": "double_blocks.",
    r"\.attn\.to_[qkv]\.": ".img_attn_qkv.",
    r"\.attn\.add_[qkv]_proj\.": ".txt_attn_qkv.",
    r"\.attn\.norm_([qk])\.": r".img_attn_\1_norm.",
    r"\.attn\.norm_added_([qk])\.": r".txt_attn_\1_norm.",
    r"\.attn\.to_out\.0\.": ".img_attn_proj.",
    r"\.attn\.to_add_out\.": ".txt_attn_proj.",
    r"\.norm1\.linear\.": ".img_mod.linear.",
    r"\.norm1_context\.linear\.": ".txt_mod.linear.",
    r"\.ff\.": ".img_mlp.",
    r"\.ff_context\.": ".txt_mlp.",
}
# ComfyUI builds the model from its FLUX layers, and its own file has their names. These apply to Tencent's.
_COMFYUI_NAMES = {
    r"\.mlp\.0\.|(?<=c_embedder)\.linear_1\.": ".in_layer.",
    r"\.mlp\.2\.|(?<=c_embedder)\.linear_2\.": ".out_layer.",
    r"\.fc1\.": ".0.",
    r"\.fc2\.": ".2.",
    r"(_mod|\.modulation)\.linear\.": r"\1.lin.",
    r"_attn_(qkv|proj)\.": r"_attn.\1.",
    r"[._]q_norm\.weight": ".norm.query_norm.scale",
    r"[._]k_norm\.weight": ".norm.key_norm.scale",
}
_FUSED = re.compile(r"\.(?:to_([qkv])|add_([qkv])_proj|proj_mlp)\.")


def _source(model: Any, name: str) -> Source:
    key = rename(name, _NAMES)
    width = model.config.num_attention_heads * model.config.attention_head_dim
    if fused := _FUSED.search(name):
        projection = fused[1] or fused[2]
        start = width * ("qkv".index(projection) if projection else 3)
        # Nothing is cut off after a layer's last part, so that a layer of another size does not seem to fit.
        is_last = projection is None or (projection == "v" and ".linear1." not in key)
        rows = slice(start, None if is_last else start + width)
        return Source(key, lambda tensor: tensor[rows], takes_rows=True)
    if name.startswith("norm_out.linear."):
        # The original makes the shift and then the scale, and diffusers the reverse.
        return Source(key, lambda tensor: tensor.roll(width, dims=0), takes_rows=True)
    return Source(key)


def _comfyui_source(model: Any, name: str) -> Source:
    source = _source(model, name)
    return source._replace(key=rename(source.key, _COMFYUI_NAMES))


def fused_lora(model: Any, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Rewrite a LoRA for Tencent's layers, so that it makes exactly the same change to each weight.

    A fused layer gets the A matrices of its parts one below the other, and a block-diagonal B. So its rank is the sum
    of theirs.

    Args:
        model: The denoiser, which may be on the meta device.
        tensors: The LoRA with its scale folded in, under keys such as `transformer_blocks.0.attn.to_q.lora_A.weight`.

    Raises:
        UserError: There are other tensors than a plain LoRA's, which cannot be joined in this way.
    """
    if others := [name for name in tensors if not name.endswith((".lora_A.weight", ".lora_B.weight"))]:
        raise UserError(
            f"For HunyuanVideo, --format comfyui holds only a plain LoRA, and this one has {others[0]}. "
            "To train on it, give it in model.loras."
        )
    parts: dict[str, dict[str, Source]] = defaultdict(dict)
    for layer, module in model.named_modules():
        if getattr(module, "weight", None) is not None:
            source = _source(model, f"{layer}.weight")
            parts[source.key.removesuffix(".weight")][layer] = source

    fused = {}
    for original, sources in parts.items():
        height = sum(len(model.get_submodule(layer).weight) for layer in sources)
        downs, ups = [], []
        for layer, source in sources.items():
            if f"{layer}.lora_A.weight" not in tensors:
                continue
            up = tensors[f"{layer}.lora_B.weight"]
            rows = torch.arange(height)
            downs.append(tensors[f"{layer}.lora_A.weight"])
            ups.append(up.new_zeros(height, *up.shape[1:]))
            ups[-1][source.extract(rows) if source.extract else rows] = up
        if downs:
            fused[f"{original}.lora_A.weight"] = torch.cat(downs)
            fused[f"{original}.lora_B.weight"] = torch.cat(ups, dim=1)
    return fused


DENOISER = Layout("HunyuanVideo's original layout", _source)
COMFYUI_DENOISER = Layout("ComfyUI's layout", _comfyui_source)
