"""The names that Wan's own code, and so ComfyUI, gives to the tensors of its models."""

from vidtune.loading.layouts.base import Layout, Source, rename

# Substitutions that turn diffusers' tensor names into those of Wan's own code. They are applied in this order.
_DENOISER_NAMES = {
    r"^condition_embedder\.(time|text)_embedder\.linear_1": r"\1_embedding.0",
    r"^condition_embedder\.(time|text)_embedder\.linear_2": r"\1_embedding.2",
    r"^condition_embedder\.time_proj": "time_projection.1",
    r"^condition_embedder\.image_embedder\.norm1": "img_emb.proj.0",
    r"^condition_embedder\.image_embedder\.ff\.net\.0\.proj": "img_emb.proj.1",
    r"^condition_embedder\.image_embedder\.ff\.net\.2": "img_emb.proj.3",
    r"^condition_embedder\.image_embedder\.norm2": "img_emb.proj.4",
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


def original_denoiser_name(name: str) -> str:
    """Translate the name of a denoiser's tensor, or of a LoRA's, from diffusers' to Wan's."""
    return rename(name, _DENOISER_NAMES)


DENOISER = Layout("Wan's original layout", lambda model, name: Source(original_denoiser_name(name)))
