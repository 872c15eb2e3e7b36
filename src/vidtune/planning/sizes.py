"""Measures a denoiser's weights and optimizer state, which the backends then divide among the ranks."""

from collections import Counter
from collections.abc import Callable, Mapping

import torch

from vidtune.denoiser.build import MetaDenoiser
from vidtune.denoiser.precision import PACKED_BYTES
from vidtune.distributed.memory_layout import ModelSizes, ParameterBytes

# The owner of the tensors that are in no block.
_ROOT = ""


def measure_sizes(
    meta: MetaDenoiser, repeats: Mapping[str, int], state_bytes: Callable[[torch.Tensor], int]
) -> ModelSizes:
    """Add up the bytes of a denoiser's tensors, without loading any.

    Args:
        meta: The denoiser, from which repeated blocks may have been removed.
        repeats: For each block of `meta`, the number of the full model's blocks that it stands for.
        state_bytes: Gives the size of the optimizer's state for a parameter.

    Returns:
        The sizes of the full model.
    """
    quantization = meta.precision.quantized
    quantized = {f"{name}.weight" for name in meta.quantizable()} if quantization else set()
    owners = {}
    for block_name, block in meta.blocks.items():
        for name, _ in (*block.named_parameters(block_name), *block.named_buffers(block_name)):
            owners[name] = block_name

    # These count bytes by owner, which is a block's name or `_ROOT`.
    frozen: Counter[str] = Counter()
    trainable: Counter[str] = Counter()
    dequantized: Counter[str] = Counter()
    optimizer_bytes = 0
    parameters = dict(meta.model.named_parameters())
    for name, parameter in parameters.items():
        owner = owners.get(name, _ROOT)
        if name in quantized:
            frozen[owner] += int(parameter.numel() * PACKED_BYTES[str(quantization)])
            dequantized[owner] += parameter.nbytes
        elif parameter.requires_grad:
            trainable[owner] += parameter.nbytes
            optimizer_bytes += repeats.get(owner, 1) * state_bytes(parameter)
        else:
            frozen[owner] += parameter.nbytes
    # Buffers are never swapped or gathered with their block, so they all count as the root's.
    for name, buffer in meta.model.named_buffers():
        frozen[_ROOT] += repeats.get(owners.get(name, _ROOT), 1) * buffer.nbytes

    def in_full_model(sizes: Counter[str]) -> int:
        return sum(repeats.get(owner, 1) * size for owner, size in sizes.items())

    def in_largest_block(sizes: Counter[str]) -> int:
        return max(sizes[name] for name in meta.blocks)

    largest_block = max(meta.blocks, key=lambda name: frozen[name] + trainable[name])
    autocast = [parameters[name] for name in meta.autocast_weights() if owners[name] == largest_block]
    return ModelSizes(
        all=ParameterBytes(in_full_model(frozen), in_full_model(trainable)),
        root=ParameterBytes(frozen[_ROOT], trainable[_ROOT]),
        block=ParameterBytes(in_largest_block(frozen), in_largest_block(trainable)),
        optimizer=optimizer_bytes,
        largest=4 * max(parameter.numel() for parameter in parameters.values()),
        largest_trainable=4 * max(parameter.numel() for parameter in parameters.values() if parameter.requires_grad),
        dequantized_block=in_largest_block(dequantized),
        autocast_block=sum(parameter.nbytes for parameter in autocast),
    )
