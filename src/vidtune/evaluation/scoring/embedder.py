"""Embeds video frames with an image model from transformers, such as DINOv2."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import torch
import transformers
from torch.nn import functional

from vidtune.errors import UserError
from vidtune.utils.files import read_json

_PREPROCESSOR_FILE = "preprocessor_config.json"
_ADVICE = "Give --embedder an image model of transformers with safetensors weights, such as facebook/dinov2-small."
# These models take any size, so small frames need not be enlarged to the size that they were trained at.
_ANY_SIZE = ("dinov2", "dinov2_with_registers", "dinov3_vit")


class Embedder:
    """An image model from a folder or from the hub. Only safetensors are read, and no code of the model's own is run.

    The constructor downloads the model and tries it on one frame, so that a wrong name is refused before any sampling.

    Args:
        name: A folder, or the name of a repository on the hub.
        side: The longer side of the run's frames, in pixels.
    """

    def __init__(self, name: str, side: int) -> None:
        self._folder = find_model(name)
        try:
            settings = read_json(self._folder / _PREPROCESSOR_FILE)
            self._model, self._has_pooler = _load(self._folder)
            self._mean, self._std = (torch.tensor(settings[key]).view(-1, 1, 1) for key in ("image_mean", "image_std"))
            self._side = _input_side(settings, self._model.config, side)
            self.embed(np.zeros((1, 8, 8, 3), np.uint8))
        except Exception as error:  # transformers raises many kinds, and they all have one remedy.
            cause = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
            raise UserError(f"--embedder {name} cannot embed images: {cause}.\n{_ADVICE}") from error

    def identity(self, digest: Callable[[Path], str]) -> list[Any]:
        """Return JSON values that change whenever the embeddings would. `digest` hashes a file."""
        files = [*sorted(self._folder.glob("*.safetensors")), self._folder / _PREPROCESSOR_FILE]
        return [self._side, *map(digest, files)]

    def to(self, device: torch.device) -> None:
        """Move the model, so that it can leave the GPU to the denoiser."""
        self._model.to(device)

    @torch.no_grad()
    def embed(self, frames: np.ndarray) -> torch.Tensor:
        """Return an embedding of length 1 for each of uint8 RGB [F, H, W, 3], as fp32 [F, D] on the CPU."""
        pixels = torch.from_numpy(frames).permute(0, 3, 1, 2).float() / 255
        # The model's own preprocessing would crop away the sides of a wide frame.
        pixels = functional.interpolate(pixels, (self._side, self._side), mode="bicubic", antialias=True).clamp(0, 1)
        output = self._model(pixel_values=((pixels - self._mean) / self._std).to(self._model.device))
        pooled = output.pooler_output if self._has_pooler else output.last_hidden_state[:, 0]
        return functional.normalize(pooled.flatten(1).float(), dim=1).cpu()


def find_model(name: str) -> Path:
    """Return the model's folder, and download it first if it is on the hub."""
    if Path(name).is_dir():
        return Path(name)
    try:
        patterns = ["config.json", _PREPROCESSOR_FILE, "model*.safetensors*"]
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # Each transport has errors of its own.
        raise UserError(
            f"--embedder {name} is not a folder, and could not be fetched from the hub ({type(error).__name__}).\n"
            "Check the name, the connection and `hf auth login`. To work offline, give the folder of a copy."
        ) from error


def _load(folder: Path) -> tuple[Any, bool]:
    """Return the image model, and whether its pooled output can be used."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # It would list the unused weights of a classifier's head.
    transformers.logging.disable_progress_bar()
    try:
        # Naming the attention keeps the model's config from asking for a kernel from the hub.
        model, loading = transformers.AutoModel.from_pretrained(
            folder,
            trust_remote_code=False,
            use_safetensors=True,
            attn_implementation="eager",
            dtype=torch.float32,
            output_loading_info=True,
        )
    finally:
        transformers.logging.set_verbosity(verbosity)
    # A classifier's checkpoint has no pooler, which transformers then fills with random numbers.
    if missing := sorted(key for key in loading["missing_keys"] if "pooler." not in key):
        raise ValueError(f"its weights lack {missing[0]}")
    return getattr(model, "vision_model", model).eval(), not loading["missing_keys"]


def _input_side(settings: dict[str, Any], config: Any, frame_side: int) -> int:
    """Return the height and width of the model's input."""
    size = (settings.get("do_center_crop", True) and settings.get("crop_size")) or settings["size"]
    side = int(size if isinstance(size, int) else size.get("height") or size["shortest_edge"])
    if config.model_type in _ANY_SIZE:
        return min(side, math.ceil(frame_side / config.patch_size) * config.patch_size)
    return side
