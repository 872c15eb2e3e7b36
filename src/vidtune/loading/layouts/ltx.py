"""The names in LTX-Video's single files, which hold the denoiser and the VAE, and which ComfyUI reads too."""

from typing import Any

from vidtune.loading.layouts.base import Layout, Source, rename

_DENOISER_NAMES = {
    r"^proj_in\.": "patchify_proj.",
    r"^time_embed\.": "adaln_single.",
    r"\.norm_([qk])\.": r".\1_norm.",
}
# These apply once the blocks have been renumbered.
_VAE_NAMES = {
    r"^latents_(mean|std)$": r"per_channel_statistics.\1-of-means",
    r"^decoder\.(time_embedder|scale_shift_table)": r"decoder.last_\1",
    r"\.resnets\.": ".res_blocks.",
    r"\.conv_shortcut\.conv\.": ".conv_shortcut.",
    r"\.norm3\.": ".norm3.norm.",
}


def original_denoiser_name(name: str) -> str:
    """Translate the name of a denoiser's tensor, or of a LoRA's, from diffusers' to Lightricks'."""
    return rename(name, _DENOISER_NAMES)


def _vae_stages(vae: Any) -> dict[str, str]:
    """Map diffusers' modules to the original's, which are one flat list for each half, in the order that they run."""

    def present(block: Any, *children: str) -> list[str]:
        # A block's own name, the empty child, stands for its residual layers.
        return [child for child in children if not child or getattr(block, child.partition(".")[0], None) is not None]

    def stages(half: str, blocks: str, *children: str) -> list[str]:
        numbered = enumerate(vae.get_submodule(f"{half}.{blocks}"))
        return [f"{half}.{blocks}.{index}.{child}" for index, block in numbered for child in present(block, *children)]

    encoder = [*stages("encoder", "down_blocks", "", "downsamplers.0.", "conv_out."), "encoder.mid_block."]
    decoder = ["decoder.mid_block.", *stages("decoder", "up_blocks", "conv_in.", "upsamplers.0.", "")]
    names = {stage: f"encoder.down_blocks.{index}." for index, stage in enumerate(encoder)}
    return names | {stage: f"decoder.up_blocks.{index}." for index, stage in enumerate(decoder)}


def _vae_source(vae: Any, name: str) -> Source:
    stages = _vae_stages(vae)
    if stage := max(filter(name.startswith, stages), key=len, default=None):
        name = stages[stage] + name.removeprefix(stage)
    return Source(rename(name, _VAE_NAMES))


DENOISER = Layout("LTX-Video's original layout", lambda model, name: Source(original_denoiser_name(name)))
VAE = Layout(
    "LTX-Video's original layout",
    _vae_source,
    # Only two of the stored statistics normalize the latents.
    is_unneeded=lambda model, key: key.startswith("per_channel_statistics."),
)
