"""Measures what an export holds in memory while it is written, and while it is reloaded and checked."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

from torch import nn

from vidtune.denoiser.selection import Selection
from vidtune.export.abridged import abridged_depth
from vidtune.models.adapter import Adapter
from vidtune.utils.tensor_files import SHARD_BYTES


class ExportSizes(NamedTuple):
    """The bytes that the export of one denoiser needs, in the format that training writes.

    Attributes:
        writing: What the host holds while the files are written.
        checking: The weights on the device that runs the check, which are those outside the blocks and one block's.
        reading: What the host holds beside those during the check.
    """

    writing: int
    checking: int
    reading: int


def measure_export(
    adapter: Adapter, empty: nn.Module, blocks: Mapping[str, nn.Module], selection: Selection, abridged: bool
) -> ExportSizes:
    """Return the sizes for the denoiser `empty`, or with `abridged`, for the shortened one that the rehearsal tries."""
    dropped: list[str] = []
    if abridged and (depth := abridged_depth(adapter, blocks, [selection])):
        for _, names in itertools.groupby(blocks, lambda name: name.rpartition(".")[0]):
            dropped += list(names)[depth:]
    prefixes = tuple(f"{name}." for name in dropped)

    lora_bytes = 0
    if lora := selection.lora:
        for target in lora.targets:
            if not target.startswith(prefixes):
                weight = empty.get_parameter(f"{target}.weight")
                lora_bytes += 4 * lora.rank_of(target) * (len(weight) + weight[0].numel())

    block_bytes = {name: fp32_bytes(block) for name, block in blocks.items()}
    total = fp32_bytes(empty)
    checking = total - sum(block_bytes.values()) + max(block_bytes.values()) + lora_bytes
    # A tensor is copied once as it is read.
    largest = 4 * max(parameter.numel() for parameter in empty.parameters())
    if not selection.parameters:
        # diffusers' loader holds the file's tensors beside the layers into which it copies them.
        return ExportSizes(writing=lora_bytes, checking=checking, reading=lora_bytes + largest)
    kept = total - sum(block_bytes[name] for name in dropped)
    shard = min(kept, SHARD_BYTES + largest) if adapter.shard_exports else largest
    return ExportSizes(writing=shard + largest, checking=checking, reading=largest)


def fp32_bytes(module: nn.Module) -> int:
    """Return the size that a module's parameters have in fp32."""
    return 4 * sum(parameter.numel() for parameter in module.parameters())
