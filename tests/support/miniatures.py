"""Miniature pipelines, built and saved by the stock libraries."""

import json
import re
from pathlib import Path

import diffusers
import numpy as np
import torch
from PIL import Image

import vidtune
from vidtune.loading.random_weights import DescribedParts
from vidtune.models.easyanimate_v3.pipeline import EasyAnimateV3Pipeline

_DESCRIPTIONS = Path(vidtune.__file__).parent / "models" / "miniatures"
ALL = sorted(path.stem for path in _DESCRIPTIONS.glob("*.json"))
FAMILIES = ["wan_t2v", "cogvideox_t2v", "easyanimate_t2v", "svd_i2v"]
PRESETS = {
    "wan": "wan1_3b",
    "wan_vace": "wan1_3b_vace",
    "cogvideox": "cogvideox5b",
    "cogvideox_control": "cogvideox5b_fun_control",
    "easyanimate": "easyanimate7b",
    "easyanimate_control": "easyanimate12b_control",
    "svd": "svd",
    "ltx": "ltx2b",
    "ltx_t2v_13b": "ltx13b",
    "hunyuan": "hunyuan_video",
    "easyanimate_v3": "easyanimate_v3_512",
}
V3 = "easyanimate_v3_inpaint"
# These skip any clip that has no control video.
NEED_CONTROL = ["cogvideox_control", "easyanimate_control"]


def family(name):
    """The longest key of `PRESETS` that the name starts with."""
    return max(filter(name.startswith, PRESETS), key=len)


def preset(name):
    return PRESETS[family(name)]


def frames(name):
    """A short length that the family accepts."""
    return {"svd": 4, "easyanimate_v3": 8}.get(family(name), 9)


def stock_pipeline(name, folder):
    """The pipeline in a folder, loaded as a user of that family loads it."""
    own = {V3: EasyAnimateV3Pipeline, "easyanimate_control": vidtune.EasyAnimateControlPipeline}
    own["ltx_t2v_13b"] = diffusers.LTXPipeline  # Its folder names LTXConditionPipeline.
    return own.get(name, diffusers.DiffusionPipeline).from_pretrained(folder)


def as_tensor(frames):
    """PIL images or uint8 frames as EasyAnimate's pipelines take a video: [1, 3, F, H, W] in [0, 1]."""
    return torch.from_numpy(np.stack(frames)).permute(3, 0, 1, 2)[None] / 255


def with_control(pipe, arguments, frames):
    """The arguments of a `NEED_CONTROL` pipeline, with a control video made of uint8 `frames` [F, H, W, 3]."""
    if isinstance(pipe, diffusers.EasyAnimateControlPipeline):
        return arguments | {"control_video": as_tensor(frames)}
    arguments = {name: value for name, value in arguments.items() if name != "num_frames"}
    return arguments | {"control_video": [Image.fromarray(frame) for frame in frames]}


def save(name, folder, wide=False):
    """`wide` gives a transformer enough width to learn a clip."""
    description = json.loads((_DESCRIPTIONS / f"{name}.json").read_text())
    if wide and "transformer" in description["parts"]:
        _widen(description["parts"]["transformer"]["config"])
    described, parts = DescribedParts(name, description), {}
    torch.manual_seed(0)
    for part in described.names:
        kind, config = described.part_class(part), described.stored_config(part)
        if not described.has_weights(part):
            parts[part] = described.load(part)
        elif issubclass(kind, diffusers.ModelMixin):
            parts[part] = kind.from_config(config).eval()
        else:
            parts[part] = kind(kind.config_class(**config)).eval()
    _tame(parts["vae"])
    if wide and name == "wan_vace":
        # The output layer stays frozen and follows a norm, so at its initial scale it could not reach the targets.
        parts["transformer"].proj_out.weight.data *= 4
    if wide and name == V3:
        _silence_ungated_branches(parts["transformer"])
    pipeline = EasyAnimateV3Pipeline if name == V3 else getattr(diffusers, description["pipeline"])
    pipeline(**parts, **description["pipeline_config"]).save_pretrained(folder)
    return folder


def _widen(config):
    config |= {"num_attention_heads": 4, "attention_head_dim": 16}
    if "ffn_dim" in config:
        config |= {"ffn_dim": 256, "freq_dim": 64} | ({"added_kv_proj_dim": 64} if "image_dim" in config else {})
    else:
        config |= {key: 64 for key in ("time_embed_dim", "ofs_embed_dim", "cross_attention_dim") if key in config}


def _silence_ungated_branches(transformer):
    """V3 adds these to its tokens with no gate. It learns far sooner if they start from zero."""
    for name, parameter in transformer.named_parameters():
        if re.search(r"temporal_transformer\.proj_out|attn2\.to_out|long_connect_fc", name):
            parameter.data.zero_()


@torch.no_grad()
def _tame(vae):
    """A random VAE's posterior is almost all noise. This gives it a mean of unit scale and next to no variance."""
    last = getattr(vae, "quant_conv", None) or vae.encoder.conv_out.conv
    video = torch.nn.functional.interpolate(torch.rand(1, 3, 3, 4, 4) * 2 - 1, (9, 32, 32), mode="trilinear")
    mean = vae.encode(video if last.weight.ndim == 5 else video[0].transpose(0, 1)).latent_dist.mean
    channels, values = mean.shape[1], mean.transpose(0, 1).flatten(1)
    gain = 1 / values.std(1) / vae.config.get("scaling_factor", 1)
    last.weight[:channels] *= gain.view(-1, *[1] * (last.weight.ndim - 1))
    last.bias[:channels] = (last.bias[:channels] - values.mean(1)) * gain
    last.weight[channels:], last.bias[channels:] = 0, -20
    if "latents_std" in vae.state_dict():
        # LTX stores its latents' statistics with the weights. Left at 0 and 1, they could be ignored unnoticed.
        last.weight[:channels] *= vae.latents_std.uniform_(0.5, 2).view(-1, 1, 1, 1, 1)
        last.bias[:channels] = last.bias[:channels] * vae.latents_std + vae.latents_mean.uniform_(-1, 1)
