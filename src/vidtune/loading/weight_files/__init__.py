"""Opens a file of weights, or a folder of shards, whatever program wrote it. No code from a file is ever run.

This package knows how tensors are stored, and nothing about models. `loading.layouts` knows what their names mean.
"""

from pathlib import Path

from vidtune.errors import UserError
from vidtune.loading.weight_files import distcp, zero
from vidtune.loading.weight_files.base import LazyTensor, WeightFile
from vidtune.loading.weight_files.folders import choose_source, is_trainer_checkpoint, shards_of, weight_sources
from vidtune.loading.weight_files.gguf_file import open_gguf
from vidtune.loading.weight_files.pickle_file import open_pickle
from vidtune.loading.weight_files.quantized import dequantized
from vidtune.loading.weight_files.recognition import recognize
from vidtune.loading.weight_files.safetensors_file import open_safetensors

__all__ = ["WeightFile", "is_trainer_checkpoint", "open_weights", "weight_sources"]

_OPENERS = {"safetensors": open_safetensors, "pickle": open_pickle, "gguf": open_gguf}


def open_weights(path: Path) -> WeightFile:
    """Recognize a file or a folder by its content, and list its tensors without reading them.

    An index, or any one shard of several, stands for all the shards.

    Raises:
        UserError: It holds no weights that can be read, is damaged, or lacks one of its shards.
    """
    source = choose_source(path)
    if zero.is_shard_folder(source):
        stored = zero.open_zero(source)
    elif distcp.is_shard_folder(source):
        stored = distcp.open_distcp(source)
    else:
        stored = _open_shards(path, shards_of(source))
    if not stored:
        raise UserError(f"{source} holds no weights. " + " ".join([*stored.notes, "Give the model's own file."]))
    return dequantized(stored)


def _open_shards(path: Path, files: list[Path]) -> WeightFile:
    """Open the files as one, since a weight and its scale may be in different shards."""
    for file in files:
        # Read alone, its values would pass for plain fp8 and be wrong by a factor for each layer.
        if file.stem.endswith("_fp8") and (scales := file.with_name(f"{file.stem}_map.pt")).is_file():
            raise UserError(
                f"{file} keeps the scales of its fp8 weights in {scales.name}, which vidtune does not read.\n"
                "Give the unquantized file in model.components instead. precision=fp8 saves the same memory."
            )
    shards = [_OPENERS[recognize(file)](file) for file in files]
    tensors: dict[str, LazyTensor] = {}
    for shard in shards:
        if repeated := tensors.keys() & shard.keys():
            raise UserError(
                f"{shard.path} holds {min(repeated)}, and so does an earlier shard. They are not from the same model, "
                "so download or copy them again."
            )
        tensors |= shard.lazy_tensors()
    return WeightFile.of(
        path,
        tensors,
        files,
        metadata={key: text for shard in shards for key, text in shard.metadata.items()},
        quantization=next((shard.quantization for shard in shards if shard.quantization), None),
        notes=[note for shard in shards for note in shard.notes],
    )
