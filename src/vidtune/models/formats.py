"""Recognises model folders that cannot be trained as they are, and names what to use instead."""

from pathlib import Path

from vidtune.config.search import group_options
from vidtune.errors import UserError
from vidtune.files import read_json
from vidtune.models.parts import Parts
from vidtune.models.synthetic import bundled

# The files and the classes in config.json that give each original release away, and its converted form.
_ORIGINALS = [
    (
        ("Wan2*VAE.pth", "models_t5_umt5*", "high_noise_model", "low_noise_model"),
        ("WanModel",),
        "Wan's original format",
        "the repository whose name ends in -Diffusers, such as Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
    ),
    (
        ("latest", "*/latest", "**/mp_rank_*_model_states.pt"),
        (),
        "CogVideoX's SAT format",
        "the repository without -SAT in its name, such as THUDM/CogVideoX-5b",
    ),
    (
        ("svd*.safetensors",),
        (),
        "SVD's original single-file format",
        "the whole of stabilityai/stable-video-diffusion-img2vid, with its unet and vae folders",
    ),
]
_EASYANIMATE = "a V5.1 repository whose name ends in -diffusers, with model=easyanimate7b or model=easyanimate7b_inp"


def require_diffusers_format(folder: Path, origin: str) -> None:
    config = folder / "transformer" / "config.json"
    denoiser = read_json(config) if config.is_file() else {}
    if denoiser.get("_class_name") in ("Transformer3DModel", "HunyuanTransformer3DModel"):
        raise UserError(f"{origin} is EasyAnimate V4, V3 or older, which diffusers cannot load. Use {_EASYANIMATE}.")
    if (folder / "model_index.json").is_file():
        return
    if denoiser.get("_class_name") == "EasyAnimateTransformer3DModel":
        raise UserError(f"{origin} is in EasyAnimate's original format. Use {_EASYANIMATE}.")
    # A hub repository is judged by its configs, since only they have been downloaded.
    top = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    for marks, classes, kind, instead in _ORIGINALS:
        if any(any(folder.glob(mark)) for mark in marks) or top.get("_class_name") in classes:
            raise UserError(f"{origin} is in {kind}, which diffusers cannot load. Use {instead}.")
    raise UserError(
        f"{origin} has no model_index.json, so it is not a pipeline in diffusers' format.\n"
        "Set model.path to the folder that holds model_index.json, the denoiser's folder and vae/."
    )


def wrong_family(parts: Parts, adapter: str) -> UserError:
    presets = [name for name in group_options()["model"] if bundled("architecture", name)["pipeline"] == parts.pipeline]
    presets = [name for name in presets if name != "toy"]
    instead = f"Use one of model={', '.join(presets)}." if presets else "No built-in model trains that pipeline."
    return UserError(f"{parts} holds a {parts.pipeline}, which the {adapter} adapter does not train.\n{instead}")
