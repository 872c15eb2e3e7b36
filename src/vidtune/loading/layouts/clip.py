"""The names of CLIP's vision tower in Wan's release and in OpenCLIP, which SVD's single file contains.

Both keep the tower under `visual.`, which is found like any other prefix. ComfyUI's file has transformers' names.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch

from vidtune.loading.layouts.base import Layout, Source, rename, third_of_qkv

_WAN_NAMES = {
    r"^embeddings\.class_embedding": "cls_embedding",
    r"^embeddings\.position_embedding\.weight": "pos_embedding",
    r"^embeddings\.patch_embedding\.": "patch_embedding.",
    r"^pre_layrnorm\.": "pre_norm.",
    r"^post_layernorm\.": "post_norm.",
    r"^visual_projection\.weight": "head",
    r"^encoder\.layers\.": "transformer.",
    r"\.layer_norm([12])\.": r".norm\1.",
    r"\.self_attn\.[qkv]_proj\.": ".attn.to_qkv.",
    r"\.self_attn\.out_proj\.": ".attn.proj.",
    r"\.mlp\.fc1\.": ".mlp.0.",
    r"\.mlp\.fc2\.": ".mlp.2.",
}
_OPEN_CLIP_NAMES = {
    r"^embeddings\.class_embedding": "class_embedding",
    r"^embeddings\.position_embedding\.weight": "positional_embedding",
    r"^embeddings\.patch_embedding\.": "conv1.",
    r"^pre_layrnorm\.": "ln_pre.",
    r"^post_layernorm\.": "ln_post.",
    r"^visual_projection\.weight": "proj",
    r"^encoder\.layers\.": "transformer.resblocks.",
    r"\.layer_norm([12])\.": r".ln_\1.",
    r"\.self_attn\.[qkv]_proj\.": ".attn.in_proj_",
    r"\.self_attn\.out_proj\.": ".attn.out_proj.",
    r"\.mlp\.fc1\.": ".mlp.c_fc.",
    r"\.mlp\.fc2\.": ".mlp.c_proj.",
}


def _source(name: str, names: Mapping[str, str]) -> Source:
    # Whether the state dict has this prefix depends on the class and on the version of transformers.
    key = rename(name.removeprefix("vision_model."), names)
    if projection := re.search(r"\.([qkv])_proj\.", name):
        return Source(key, third_of_qkv(projection[1]))
    if name == "visual_projection.weight":
        # The original is a matrix that multiplies from the right, and not a linear layer.
        return Source(key, torch.t)
    return Source(key)


def _wan_source(model: Any, name: str) -> Source:
    source = _source(name, _WAN_NAMES)
    # Wan stores both embeddings with a batch dimension, and the class token with a sequence dimension too.
    if source.key == "cls_embedding":
        return Source(source.key, torch.flatten)
    if source.key == "pos_embedding":
        return Source(source.key, lambda embedding: embedding.squeeze(0))
    return source


# `CLIPVisionModel` has no projection, so it does without the stored one.
WAN = Layout("Wan's original layout", _wan_source, is_unneeded=lambda model, key: key == "head")
OPEN_CLIP = Layout(
    "OpenCLIP's layout",
    lambda model, name: _source(name, _OPEN_CLIP_NAMES),
    is_unneeded=lambda model, key: key == "proj",
)
