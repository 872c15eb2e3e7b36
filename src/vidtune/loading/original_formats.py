"""Recognizes models in the formats that their makers first released, and says which download to use instead.

This is not part of any adapter, because it must work whichever `model=` the user chose, and before that is opened.
"""

from pathlib import Path
from typing import NamedTuple

from vidtune.errors import UserError
from vidtune.utils.files import read_json


class _OriginalFormat(NamedTuple):
    """A format in which a model was first released, and which diffusers cannot load."""

    name: str
    # It is recognised by any of these file patterns, or by any of these classes in its top-level config.json.
    file_patterns: tuple[str, ...]
    class_names: tuple[str, ...]
    # The converted release to recommend.
    alternative: str


_ORIGINAL_FORMATS = [
    _OriginalFormat(
        name="Wan's original format",
        file_patterns=("Wan2*VAE.pth", "models_t5_umt5*", "high_noise_model", "low_noise_model"),
        class_names=("WanModel",),
        alternative="the repository whose name ends in -Diffusers, such as Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
    ),
    _OriginalFormat(
        name="CogVideoX's SAT format",
        file_patterns=("latest", "*/latest", "**/mp_rank_*_model_states.pt"),
        class_names=(),
        alternative="the repository without -SAT in its name, such as THUDM/CogVideoX-5b",
    ),
    _OriginalFormat(
        name="SVD's original single-file format",
        file_patterns=("svd*.safetensors",),
        class_names=(),
        alternative="the whole of stabilityai/stable-video-diffusion-img2vid, with its unet and vae folders",
    ),
]
_EASYANIMATE = "a V5.1 repository whose name ends in -diffusers, with model=easyanimate7b or model=easyanimate7b_inp"


def require_diffusers_format(folder: Path, origin: str) -> None:
    """Raise `UserError` unless `folder` holds a diffusers pipeline. For a known format, say what to use instead."""
    denoiser_class = _configured_class(folder / "transformer")
    if denoiser_class in ("Transformer3DModel", "HunyuanTransformer3DModel") and not is_easyanimate_v3(folder):
        raise UserError(
            f"{origin} is EasyAnimate V1, V2 or V4, which vidtune does not train.\n"
            f"Use a V3 repository with model=easyanimate_v3_512, or {_EASYANIMATE}."
        )
    if (folder / "model_index.json").is_file():
        return
    if denoiser_class == "EasyAnimateTransformer3DModel":
        raise UserError(f"{origin} is in EasyAnimate's original format. Use {_EASYANIMATE}.")
    # A hub repository is judged by its configs, since only they have been downloaded.
    top_class = _configured_class(folder)
    for original in _ORIGINAL_FORMATS:
        has_its_files = any(any(folder.glob(pattern)) for pattern in original.file_patterns)
        if has_its_files or top_class in original.class_names:
            raise UserError(f"{origin} is in {original.name}, which diffusers cannot load. Use {original.alternative}.")
    raise UserError(
        f"{origin} has no model_index.json, so it is not a pipeline in diffusers' format.\n"
        "Set model.path to the folder that holds model_index.json, the denoiser's folder and vae/."
    )


def is_easyanimate_v3(folder: Path) -> bool:
    """Return whether `folder` holds EasyAnimate V3, the only version whose motion modules have global attention."""
    config = folder / "transformer" / "config.json"
    return config.is_file() and read_json(config).get("basic_block_type") == "global_motionmodule"


def _configured_class(folder: Path) -> str | None:
    """Return the class name in a folder's config.json, or None if there is none."""
    config = folder / "config.json"
    return read_json(config).get("_class_name") if config.is_file() else None
