"""Feed-forward chunking (`memory.chunks`): runs the layers that treat each token alone on parts of the sequence.

Only one chunk's intermediate activations exist at a time, in the forward and in the backward pass. The price is one
more forward pass through those layers.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from vidtune.utils.modules import replace_forward


def chunk_block(block: nn.Module, chunks: int) -> None:
    """Make the block's feed-forward layers, LayerNorms and RMSNorms process their input in `chunks` parts.

    The setting is a number of chunks rather than a chunk length, because under ZeRO-3 every rank must make the same
    calls, whatever the size of its bucket.
    """
    module: Any
    for module in block.modules():
        is_feed_forward = type(module).__name__ == "FeedForward"
        if is_feed_forward:
            _FEED_FORWARDS[id(module)] = module
            module.chunking_key = torch.tensor([id(module)])
        if is_feed_forward or isinstance(module, nn.LayerNorm | nn.RMSNorm) or type(module).__name__ == "RMSNorm":
            replace_forward(module, _in_chunks(type(module).forward, chunks, is_feed_forward))


@functools.cache
def _in_chunks(forward: Callable[[Any, Tensor], Tensor], chunks: int, is_feed_forward: bool) -> Callable[..., Tensor]:
    """Return the chunked version of a class's `forward`. Modules share it, so that their blocks can share a graph."""

    def chunked_forward(module: nn.Module, tokens: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            # A compiled norm is one kernel, and has no intermediate activations to bound.
            return _compiled_feed_forward(module, tokens, chunks) if is_feed_forward else forward(module, tokens)
        run: Callable[..., Tensor] = functools.partial(forward, module)
        if torch.is_grad_enabled():
            # Only the input is kept, and the backward pass recomputes one chunk at a time.
            run = functools.partial(checkpoint, run, use_reentrant=False)
        return torch.cat([run(chunk) for chunk in _split(tokens, chunks)], _token_axis(tokens))

    chunked_forward.__wrapped__ = forward  # type: ignore[attr-defined]
    return chunked_forward


def _token_axis(tokens: Tensor) -> int:
    """Return the longest axis of `tokens`, [..., channels], other than the last."""
    return max(range(tokens.ndim - 1), key=tokens.size)


def _split(tokens: Tensor, chunks: int) -> tuple[Tensor, ...]:
    axis = _token_axis(tokens)
    length = tokens.size(axis)
    # The first `length % chunks` chunks are one token longer than the rest.
    return tokens.split([length // chunks + (index < length % chunks) for index in range(chunks)], axis)


# Chunking under torch.compile. The compiler would unroll the loop over the chunks, and then be free to compute them
# side by side and to keep them all for the backward pass. So the loop is hidden from it, inside two custom operators.

# An operator cannot take a module, so it takes the module's key here. The key is in a tensor, because a number would
# become part of the graph, and each block would need its own.
_FEED_FORWARDS: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


def _compiled_feed_forward(module: Any, tokens: Tensor, chunks: int) -> Tensor:
    device = tokens.device
    autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
    # The backward pass needs the forward pass's dropout masks. Reading the seed waits for the GPU, so it is optional.
    drops = module.training and any(isinstance(layer, nn.Dropout) and layer.p > 0 for layer in module.modules())
    seed = torch.randint(2**31, (1,), device=device) if drops else None
    return chunked_feed_forward(tokens, _trainable(module), module.chunking_key, seed, chunks, autocast)


def _trainable(module: nn.Module) -> list[Tensor]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


@torch.library.custom_op("vidtune::chunked_feed_forward", mutates_args=())
def chunked_feed_forward(
    tokens: Tensor, trainable: list[Tensor], key: Tensor, seed: Tensor | None, chunks: int, autocast: torch.dtype | None
) -> Tensor:
    """Run the feed-forward layer that has `key` on each chunk of `tokens`, and return a result of the same shape.

    `trainable` are the layer's trainable parameters, which are arguments only so that they get their gradients. `seed`
    seeds any dropout, and `autocast` is the dtype of autocast, or None if it is off.
    """
    output = _empty_output(tokens, trainable, key, seed, chunks, autocast)
    module = _FEED_FORWARDS[int(key)]
    with torch.no_grad(), _seeded(seed):
        for chunk, target in zip(_split(tokens, chunks), _split(output, chunks), strict=True):
            target.copy_(_run_chunk(module, chunk, autocast))
    return output


@chunked_feed_forward.register_fake
def _empty_output(
    tokens: Tensor, trainable: list[Tensor], key: Tensor, seed: Tensor | None, chunks: int, autocast: torch.dtype | None
) -> Tensor:
    return tokens.new_empty(tokens.shape, dtype=autocast or tokens.dtype)


@torch.library.custom_op("vidtune::chunked_feed_forward_backward", mutates_args=())
def _gradients(
    gradient: Tensor,
    tokens: Tensor,
    trainable: list[Tensor],
    key: Tensor,
    seed: Tensor | None,
    chunks: int,
    autocast: torch.dtype | None,
) -> list[Tensor]:
    """Recompute one chunk at a time, and return the gradients of `tokens` and of each of `trainable`."""
    module = _FEED_FORWARDS[int(key)]
    parameters = _trainable(module)
    of_tokens = tokens.new_empty(tokens.shape)
    of_parameters = [weight.new_zeros(weight.shape, dtype=torch.float32) for weight in trainable]
    parts = zip(*(_split(tensor, chunks) for tensor in (tokens, gradient, of_tokens)), strict=True)
    # Inside an operator, autograd is off in a way that `enable_grad` does not undo, but leaving inference mode does.
    with torch.inference_mode(False), _seeded(seed):
        for chunk, output_gradient, target in parts:
            leaf = chunk.detach().requires_grad_()
            found = torch.autograd.grad(_run_chunk(module, leaf, autocast), [leaf, *parameters], output_gradient)
            target.copy_(found[0])
            for total, part in zip(of_parameters, found[1:], strict=True):
                total.add_(part)
            del found
    return [of_tokens, *(total.to(weight.dtype) for total, weight in zip(of_parameters, trainable, strict=True))]


@_gradients.register_fake
def _empty_gradients(gradient: Tensor, tokens: Tensor, trainable: list[Tensor], *settings: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in (tokens, *trainable)]


def _save_for_backward(ctx: Any, inputs: Any, output: Tensor) -> None:
    tokens, trainable, key, seed, ctx.chunks, ctx.autocast = inputs
    ctx.save_for_backward(tokens, key, seed, *trainable)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    tokens, key, seed, *trainable = ctx.saved_tensors
    of_tokens, *of_parameters = _gradients(gradient, tokens, trainable, key, seed, ctx.chunks, ctx.autocast)
    return of_tokens, of_parameters, None, None, None, None


chunked_feed_forward.register_autograd(_backward, setup_context=_save_for_backward)


def _run_chunk(module: Any, chunk: Tensor, autocast: torch.dtype | None) -> Tensor:
    with torch.autocast(chunk.device.type, autocast, enabled=autocast is not None, cache_enabled=False):
        return type(module).forward.__wrapped__(module, chunk)


@contextlib.contextmanager
def _seeded(seed: Tensor | None) -> Iterator[None]:
    """Draw random numbers from `seed`, if there is one, and then restore the generator of its device."""
    if seed is None:
        yield
        return
    with torch.random.fork_rng([seed.device] if seed.is_cuda else []):
        torch.manual_seed(int(seed))
        yield
