"""The names that the VAEs of SVD and CogVideoX both inherit from the original Latent Diffusion code."""

import re
from typing import Any

from vidtune.loading.layouts.base import rename

_VAE_NAMES = {
    r"\.mid_block\.resnets\.0\.": ".mid.block_1.",
    r"\.mid_block\.resnets\.1\.": ".mid.block_2.",
    r"\.mid_block\.attentions\.0\.": ".mid.attn_1.",
    r"\.down_blocks\.": ".down.",
    r"\.resnets\.": ".block.",
    r"\.(down|up)samplers\.0\.": r".\1sample.",
    r"\.conv_shortcut\.": ".nin_shortcut.",
    r"\.conv_norm_out\.": ".norm_out.",
    r"\.group_norm\.": ".norm.",
    r"\.to_([qkv])\.": r".\1.",
    r"\.to_out\.0\.": ".proj_out.",
}


def original_vae_name(vae: Any, name: str) -> str:
    """Translate the name of a VAE's tensor from diffusers' to Latent Diffusion's."""
    # The original numbers the decoder's blocks by resolution, so the block that runs last is number 0.
    last = len(vae.decoder.up_blocks) - 1
    name = re.sub(r"\.up_blocks\.(\d+)\.", lambda block: f".up.{last - int(block[1])}.", name)
    return rename(name, _VAE_NAMES)
