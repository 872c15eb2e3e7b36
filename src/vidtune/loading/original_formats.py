"""Tells a pipeline in diffusers' format from the formats in which models were first released.

This is not part of any adapter, because it must work whichever `model=` the user chose, and before that is opened.
"""

import re
from pathlib import Path

from vidtune.errors import UserError
from vidtune.utils.files import read_json
from vidtune.utils.tensor_files import StoredTensors

# EasyAnimate V5.1's original release has diffusers' folders and a model_index.json. Only its tensors' names differ.
_EASYANIMATE_CLASS = "EasyAnimateTransformer3DModel"
_ORIGINAL_EASYANIMATE_TENSOR = "transformer_blocks.0.attn2.to_q.weight"
# On the hub, only the name tells before the weights have been downloaded.
_ORIGINAL_EASYANIMATE_REPOSITORY = re.compile(r"alibaba-pai/EasyAnimateV5.*(?<!-diffusers)", re.IGNORECASE)


def is_pipeline_folder(path: Path) -> bool:
    """Return whether a local path is to be opened by its model_index.json, rather than searched for weights."""
    _refuse_old_easyanimate(path, str(path))
    if not (path / "model_index.json").is_file():
        return False
    if _configured_class(path / "transformer") != _EASYANIMATE_CLASS:
        return True
    return _ORIGINAL_EASYANIMATE_TENSOR not in StoredTensors.open((path / "transformer").glob("[!.]*.safetensors"))


def require_diffusers_format(snapshot: Path, repo: str) -> None:
    """Raise `UserError` unless a hub repository holds a diffusers pipeline. `snapshot` has only its configs."""
    _refuse_old_easyanimate(snapshot, repo)
    if not (snapshot / "model_index.json").is_file() or _ORIGINAL_EASYANIMATE_REPOSITORY.fullmatch(repo):
        raise UserError(
            f"{repo} is not a pipeline in diffusers' format.\n"
            f"If it is an original release, fetch it with `hf download {repo} --local-dir FOLDER`, and give that "
            "folder. Or remove model.path, to use the preset's own repository."
        )


def is_easyanimate_v3(folder: Path) -> bool:
    """Return whether `folder` holds EasyAnimate V3, the only version whose motion modules have global attention."""
    config = folder / "transformer" / "config.json"
    return config.is_file() and read_json(config).get("basic_block_type") == "global_motionmodule"


def _refuse_old_easyanimate(folder: Path, origin: str) -> None:
    denoiser_class = _configured_class(folder / "transformer")
    if denoiser_class in ("Transformer3DModel", "HunyuanTransformer3DModel") and not is_easyanimate_v3(folder):
        raise UserError(
            f"{origin} is EasyAnimate V1, V2 or V4, which vidtune does not train.\n"
            "Use V3 with model=easyanimate_v3_512, or V5.1 with model=easyanimate7b or model=easyanimate7b_inp."
        )


def _configured_class(folder: Path) -> str | None:
    """Return the class name in a folder's config.json, or None if there is none."""
    config = folder / "config.json"
    return read_json(config).get("_class_name") if config.is_file() else None
