"""The names of the UNet and the VAE in SVD's single file. Its image encoder is OpenCLIP, which is in `clip.py`."""

import re
from typing import Any

import torch

from vidtune.loading.layouts.base import Layout, Source, rename
from vidtune.loading.layouts.latent_diffusion import original_vae_name

_LAYOUT_NAME = "SVD's original layout"

# The original's residual block is the spatial one, and holds the temporal one as `time_stack`.
_RESIDUAL_NAMES = {
    r"(_res_block)\.norm1\.": r"\1.in_layers.0.",
    r"(_res_block)\.conv1\.": r"\1.in_layers.2.",
    r"(_res_block)\.time_emb_proj\.": r"\1.emb_layers.1.",
    r"(_res_block)\.norm2\.": r"\1.out_layers.0.",
    r"(_res_block)\.conv2\.": r"\1.out_layers.3.",
    r"(_res_block)\.conv_shortcut\.": r"\1.skip_connection.",
    r"\.spatial_res_block\.": ".",
    r"\.temporal_res_block\.": ".time_stack.",
}
_UNET_NAMES = {
    r"^conv_in\.": "input_blocks.0.0.",
    r"^time_embedding\.": "time_embed.",
    r"^add_embedding\.": "label_emb.0.",
    r"\.linear_1\.": ".0.",
    r"\.linear_2\.": ".2.",
    r"^mid_block\.resnets\.0\.": "middle_block.0.",
    r"^mid_block\.attentions\.0\.": "middle_block.1.",
    r"^mid_block\.resnets\.1\.": "middle_block.2.",
    r"^conv_norm_out\.": "out.0.",
    r"^conv_out\.": "out.2.",
    r"\.temporal_transformer_blocks\.": ".time_stack.",
    **_RESIDUAL_NAMES,
}
_DECODER_NAMES = {
    # Unlike the UNet's, the decoder's spatial layers have diffusers' names already.
    r"\.spatial_res_block\.": ".",
    r"\.time_mixer\.": ".",
    r"\.time_conv_out\.": ".conv_out.time_mix_conv.",
    **_RESIDUAL_NAMES,
}
_UNET_BLOCK = re.compile(r"(down|up)_blocks\.(\d+)\.(resnets|attentions|downsamplers|upsamplers)\.(\d+)\.(.+)")
# The autoencoder with which the original encodes the conditioning frame.
_CONDITIONER = "conditioner.embedders.3.encoder."


def _unet_source(unet: Any, name: str) -> Source:
    """The original has one list of stages on each side. A stage is a residual layer and the layers that follow it."""
    if found := _UNET_BLOCK.fullmatch(name):
        side, block_number, kind, layer, rest = found.groups()
        *earlier, block = unet.get_submodule(f"{side}_blocks")[: int(block_number) + 1]
        if side == "down":
            # The input convolution and each downsampler are stages of their own.
            stages, first = "input_blocks", 1 + sum(len(one.resnets) + 1 for one in earlier)
        else:
            stages, first = "output_blocks", sum(len(one.resnets) for one in earlier)
        if kind == "downsamplers":
            name = f"{stages}.{first + len(block.resnets)}.0.op.{rest.removeprefix('conv.')}"
        elif kind == "upsamplers":
            name = f"{stages}.{first + len(block.resnets) - 1}.{2 if hasattr(block, 'attentions') else 1}.{rest}"
        else:
            name = f"{stages}.{first + int(layer)}.{0 if kind == 'resnets' else 1}.{rest}"
    return Source(rename(name, _UNET_NAMES))


def _autoencoder_source(vae: Any, name: str) -> Source:
    key = original_vae_name(vae, rename(name, _DECODER_NAMES))
    if re.search(r"\.attentions\.0\.to_.*weight$", name):
        # The original's attention projects with 1×1 convolutions.
        return Source(key, lambda kernel: kernel.flatten(1))
    return Source(key)


def _single_file_vae_source(vae: Any, name: str) -> Source:
    """The file has two autoencoders, and diffusers' VAE is half of each.

    Only `first_stage_model` has the temporal decoder, and only the conditioner's has a `quant_conv`. The encoder must
    come from the same autoencoder as the `quant_conv` that follows it.
    """
    key, extract, _ = _autoencoder_source(vae, name)
    return Source(("first_stage_model." if name.startswith("decoder.") else _CONDITIONER) + key, extract)


def _is_other_half(vae: Any, key: str) -> bool:
    return not key.startswith(("first_stage_model.decoder.", f"{_CONDITIONER}encoder.", f"{_CONDITIONER}quant_conv."))


def _first_stage_source(vae: Any, name: str) -> Source:
    """ComfyUI saves only `first_stage_model`. Its encoder gives the latents directly, so `quant_conv` does nothing."""
    if name == "quant_conv.weight":
        return Source("encoder.conv_out.bias", lambda bias: torch.ones_like(bias).diag()[:, :, None, None])
    if name == "quant_conv.bias":
        return Source("encoder.conv_out.bias", torch.zeros_like)
    return _autoencoder_source(vae, name)


UNET = Layout(_LAYOUT_NAME, _unet_source)
SINGLE_FILE_VAE = Layout(_LAYOUT_NAME, _single_file_vae_source, _is_other_half)
FIRST_STAGE_VAE = Layout(_LAYOUT_NAME, _first_stage_source)
