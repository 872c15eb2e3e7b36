"""The names that Wan's own code, and so ComfyUI, gives to the tensors of its denoisers and VAEs."""

import re
from collections.abc import Collection
from typing import Any

from vidtune.loading.layouts.base import Layout, Source, rename

# The pipeline's component for each of Wan 2.2's experts, by the name that Wan and `model.options.expert` give it.
EXPERTS = {"high_noise": "transformer", "low_noise": "transformer_2"}
# Substitutions that turn diffusers' tensor names into those of Wan's own code. They are applied in this order.
_DENOISER_NAMES = {
    r"^condition_embedder\.(time|text)_embedder\.linear_1": r"\1_embedding.0",
    r"^condition_embedder\.(time|text)_embedder\.linear_2": r"\1_embedding.2",
    r"^condition_embedder\.time_proj": "time_projection.1",
    r"^condition_embedder\.image_embedder\.norm1": "img_emb.proj.0",
    r"^condition_embedder\.image_embedder\.ff\.net\.0\.proj": "img_emb.proj.1",
    r"^condition_embedder\.image_embedder\.ff\.net\.2": "img_emb.proj.3",
    r"^condition_embedder\.image_embedder\.norm2": "img_emb.proj.4",
    r"^condition_embedder\.image_embedder\.pos_embed": "img_emb.emb_pos",
    r"^(vace_blocks\.\d+)\.proj_in": r"\1.before_proj",
    r"^(vace_blocks\.\d+)\.proj_out": r"\1.after_proj",
    r"^proj_out": "head.head",
    r"^scale_shift_table": "head.modulation",
    r"\.scale_shift_table": ".modulation",
    r"\.attn1\.": ".self_attn.",
    r"\.attn2\.": ".cross_attn.",
    r"\.to_out\.0\.": ".o.",
    r"\.to_([qkv])\.": r".\1.",
    r"\.add_([kv])_proj\.": r".\1_img.",
    r"\.norm_added_k\.": ".norm_k_img.",
    r"\.ffn\.net\.0\.proj\.": ".ffn.0.",
    r"\.ffn\.net\.2\.": ".ffn.2.",
    r"\.norm2\.": ".norm3.",
}
# These apply to both VAEs, once the down and up blocks have been renumbered.
_VAE_NAMES = {
    r"\.norm1\.": ".residual.0.",
    r"\.conv1\.": ".residual.2.",
    r"\.norm2\.": ".residual.3.",
    r"\.conv2\.": ".residual.6.",
    r"\.conv_shortcut\.": ".shortcut.",
    r"\.mid_block\.resnets\.0\.": ".middle.0.",
    r"\.mid_block\.attentions\.0\.": ".middle.1.",
    r"\.mid_block\.resnets\.1\.": ".middle.2.",
    r"\.conv_in\.": ".conv1.",
    r"\.norm_out\.": ".head.0.",
    r"\.conv_out\.": ".head.2.",
    r"^quant_conv\.": "conv1.",
    r"^post_quant_conv\.": "conv2.",
}
_VAE_BLOCK = re.compile(r"(encoder|decoder)\.(down|up)_blocks\.(\d+)\.(?:resnets\.(\d+)|\w+sampler(?:s\.0)?)\.(.+)")


def original_denoiser_name(name: str) -> str:
    """Translate the name of a denoiser's tensor, or of a LoRA's, from diffusers' to Wan's."""
    return rename(name, _DENOISER_NAMES)


def is_vace_branch(present: Collection[str], missing: Collection[str]) -> bool:
    """Return whether these tensors of a denoiser are exactly VACE's control branch, which is often saved alone."""
    return {name.startswith("vace_") for name in present} == {True} and not any(
        name.startswith("vace_") for name in missing
    )


def _vae_source(vae: Any, name: str) -> Source:
    """Wan lists a block's residual layers and its resampler together, with the resampler last."""
    if found := _VAE_BLOCK.fullmatch(name):
        half, direction, block_number, resnet, rest = found.groups()
        blocks = vae.get_submodule(f"{half}.{direction}_blocks")
        block = int(block_number)
        layer = int(resnet) if resnet else len(blocks[block].resnets)
        if vae.config.is_residual:
            # This is the 2.2 VAE, which has one list for each block.
            name = f"{half}.{direction}samples.{block}.{direction}samples.{layer}.{rest}"
        else:
            # The 2.1 decoder has a single list for all its blocks.
            earlier = sum(len(one.resnets) + 1 for one in blocks[:block])
            name = f"{half}.{direction}samples.{earlier + layer}.{rest}"
    # So has the 2.1 encoder, which diffusers numbers in the same way.
    return Source(rename(name.replace(".down_blocks.", ".downsamples."), _VAE_NAMES))


DENOISER = Layout("Wan's original layout", lambda model, name: Source(original_denoiser_name(name)))
VAE = Layout("Wan's original layout", _vae_source)
