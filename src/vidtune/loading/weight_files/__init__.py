"""Opens a file of weights, or a folder of shards, whatever program wrote it. No code from a file is ever run.

This package knows how tensors are stored, and nothing about models. `loading.layouts` knows what their names mean.
"""

from pathlib import Path

from vidtune.loading.weight_files.base import WeightFile
from vidtune.utils.tensor_files import StoredTensors

__all__ = ["WeightFile", "open_weights"]


def open_weights(path: Path) -> WeightFile:
    """Recognize a file or a folder by its content, and list its tensors without reading them.

    Raises:
        UserError: It holds no weights that can be read, is damaged, or lacks one of its shards.
    """
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    stored = StoredTensors.open(files)
    return WeightFile(path, stored.shapes, stored.__getitem__, files)
