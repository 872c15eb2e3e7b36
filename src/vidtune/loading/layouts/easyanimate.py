"""The names that EasyAnimate's own code gives to the tensors of V5.1. Its VAE's names are diffusers' too."""

from vidtune.loading.layouts.base import Layout, Source, rename

# The text's projections in the joint attention are a second attention module there.
_DENOISER_NAMES = {
    r"\.attn1\.add_([qkv])_proj\.": r".attn2.to_\1.",
    r"\.attn1\.to_add_out\.": ".attn2.to_out.0.",
    r"\.attn1\.norm_added_([qk])\.": r".attn2.norm_\1.",
}

DENOISER = Layout("EasyAnimate's original layout", lambda model, name: Source(rename(name, _DENOISER_NAMES)))
