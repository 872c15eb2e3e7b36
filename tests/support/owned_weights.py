"""Writes a miniature pipeline's weights in the forms in which people own them."""

import json
import shutil

import diffusers
import torch
from safetensors.torch import save_file

import original_names as names


def states_of(folder):
    """The state dict of each model in a pipeline folder, as the stock libraries load it."""
    components = diffusers.DiffusionPipeline.from_pretrained(folder).components
    return {name: part.state_dict() for name, part in components.items() if isinstance(part, torch.nn.Module)}


def save(tensors, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.clone().contiguous() for name, tensor in tensors.items()}, path)
    return path


def pickle(content, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(content, path)
    return path


def without_weights(folder, copy, *components):
    """A copy of a pipeline folder from which these components cannot be loaded."""
    shutil.copytree(folder, copy)
    for name in components:
        for path in (copy / name).glob("*.safetensors*"):
            path.unlink()
    return copy


def with_denoiser(folder, copy, state):
    """A copy of a pipeline folder with other weights in its transformer."""
    save(state, without_weights(folder, copy, "transformer") / "transformer" / "diffusion_pytorch_model.safetensors")
    return copy


def wan_release(folder, out):
    states = states_of(folder)
    experts = {"transformer": "high_noise_model", "transformer_2": "low_noise_model"}
    for name, subfolder in (experts if "transformer_2" in states else {"transformer": ""}).items():
        save(names.wan_denoiser(states[name]), out / subfolder / "diffusion_pytorch_model.safetensors")
        (out / subfolder / "config.json").write_text('{"_class_name": "WanModel"}')
    pickle(names.wan_vae(states["vae"]), out / "Wan2.1_VAE.pth")
    pickle(names.wan_umt5(states["text_encoder"]), out / "models_t5_umt5-xxl-enc-bf16.pth")
    if "image_encoder" in states:
        clip = names.wan_clip(states["image_encoder"])
        pickle(clip, out / "models_clip_open-clip-xlm-roberta-large-vit-huge-14.pth")
    shutil.copytree(folder / "tokenizer", out / "google" / "umt5-xxl")
    (out / "assets").mkdir()
    (out / "assets" / "logo.png").touch()
    return out


def comfyui_files(folder, out):
    """Returns the file of each component."""
    states = states_of(folder)
    denoiser = names.prefixed("model.diffusion_model.", names.wan_denoiser(states["transformer"]))
    files = {
        "transformer": save(denoiser, out / "diffusion_models" / "wan.safetensors"),
        "vae": save(names.wan_vae(states["vae"]), out / "vae" / "wan_vae.safetensors"),
        "text_encoder": save(names.comfy_umt5(states["text_encoder"]), out / "text_encoders" / "umt5.safetensors"),
    }
    if "image_encoder" in states:
        clip = names.comfy_clip(states["image_encoder"])
        files["image_encoder"] = save(clip, out / "clip_vision" / "clip_vision_h.safetensors")
    return files


def svd_file(folder, out):
    states = states_of(folder)
    return save(names.svd_single_file(states["unet"], states["vae"], states["image_encoder"]), out / "svd.safetensors")


def sat_release(folder, out):
    """It has no text encoder and no tokenizer."""
    states = states_of(folder)
    module = names.sat_denoiser(states["transformer"])
    pickle({"module": module, "iteration": 1}, out / "transformer" / "1" / "mp_rank_00_model_states.pt")
    (out / "transformer" / "latest").write_text("1")
    pickle({"state_dict": names.sat_vae(states["vae"])}, out / "vae" / "3d-vae.pt")
    return out


def easyanimate_release(folder, out):
    """Its transformer's config is misleading, as upstream's YAML overrides the released one."""
    with_denoiser(folder, out, names.easyanimate_denoiser(states_of(folder)["transformer"]))
    config = out / "transformer" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"norm_eps": 0.5, "swa_layers": None}))
    return out


def components(files):
    return [f"model.components.{name}={path}" for name, path in files.items()]
