"""The trainable layers that an adapter or a loss adds to a run.

They become children of the denoiser, as `added_layers.adapter` and `added_layers.loss`. So the backends, the optimizer,
the EMA, checkpoints and the plan treat them as they treat any other weights that lie outside the blocks.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import nn

from vidtune.config.schema import LossConfig
from vidtune.denoiser.loss import Loss, build_loss
from vidtune.errors import UserError
from vidtune.models.adapter import Adapter
from vidtune.types import Tensors
from vidtune.utils import console, randomness
from vidtune.utils.torch_compat import has_forward_hooks

# The denoiser's child that holds them, and the names of its own two children.
CONTAINER = "added_layers"
ADAPTER = "adapter"
LOSS = "loss"


def is_added(name: str) -> bool:
    """Return whether a tensor's name is that of an added layer, with or without an expert's component in front."""
    return CONTAINER in name.split(".")[:2]


def tensors_of(owner: str, added: Mapping[str, torch.Tensor]) -> Tensors:
    """Return the tensors of `ADAPTER` or of `LOSS`, under the names that they have in that module's state dict."""
    prefix = f"{CONTAINER}.{owner}."
    return {name.removeprefix(prefix): added[name] for name in added if name.startswith(prefix)}


def state_of(model: nn.Module) -> Tensors:
    """Return the parameters and the persistent buffers of the model's added layers, by their names in the model."""
    if not hasattr(model, CONTAINER):
        return {}
    return model.get_submodule(CONTAINER).state_dict(prefix=f"{CONTAINER}.", keep_vars=True)


def describe_added_layers(models: Sequence[nn.Module], loss: LossConfig) -> int:
    """Print the loss and the sizes of these denoisers' added layers, and count their trainable parameters."""
    if loss.name != "default":
        console.say(f"Loss function: {loss.name}")
    total = 0
    for owner in (ADAPTER, LOSS):
        tensors = [tensor for model in models for tensor in tensors_of(owner, state_of(model)).values()]
        if count := sum(one.numel() for one in tensors if one.requires_grad):
            console.say(f"The {owner} adds {count:,} trainable parameters, as {CONTAINER}.{owner}")
            total += count
    return total


def require_same_layers(adapter: Adapter, layers: nn.Module | None, added: Mapping[str, torch.Tensor]) -> None:
    """Refuse a checkpoint's tensors, `added`, unless they are those of the layers that the adapter has just made."""
    made = {name: tensor.shape for name, tensor in layers.state_dict().items()} if layers is not None else {}
    stored = {name: tensor.shape for name, tensor in tensors_of(ADAPTER, added).items()}
    if differing := made.items() ^ stored.items():
        raise UserError(
            f"{type(adapter).__name__}.add_layers does not make the layers that the run trained: {min(differing)[0]} "
            "differs. Restore the adapter's code to what it was."
        )


def adds_layers(adapter: Adapter) -> bool:
    """Return whether the adapter's class may add layers. Its denoiser then cannot be cut down to fewer blocks."""
    return type(adapter).add_layers is not Adapter.add_layers


def add_adapter_layers(model: nn.Module, adapter: Adapter, seed: int = 0) -> nn.Module | None:
    """Have the adapter add its layers to the denoiser, if it has any, and return them. They are on the CPU."""
    if not adds_layers(adapter):
        return None
    method = f"{type(adapter).__name__}.add_layers"
    names_before = model.state_dict().keys()
    with _seeded(seed, ADAPTER):
        layers = adapter.add_layers(model)
    if changed := model.state_dict().keys() ^ names_before:
        raise UserError(
            f"{method} changes the denoiser's own tensors, such as {min(changed)}. Return the new layers, and call "
            "them from hooks."
        )
    if has_forward_hooks(model):
        raise UserError(f"{method} puts a hook on the whole denoiser. Hook one of its modules, or wrap its forward.")
    if layers is None:
        return None
    if not isinstance(layers, nn.Module):
        raise UserError(f"{method} must return one torch.nn.Module, such as a ModuleDict, or None.")
    trained = {name for name, parameter in layers.named_parameters(remove_duplicate=False) if parameter.requires_grad}
    if untrained := layers.state_dict().keys() - trained:
        raise UserError(
            f"{method} returns {min(untrained)}, which does not train and so would not be saved. Make it a trainable "
            "parameter, or, if it is a constant, a buffer with persistent=False."
        )
    _attach(model, ADAPTER, layers, method)
    return layers


def add_loss(model: nn.Module, adapter: Adapter, config: LossConfig, seed: int, blocks: int) -> Loss | None:
    """Construct the config's loss as a child of the denoiser, which has this many blocks. It is on the CPU."""
    with _seeded(seed, LOSS):
        loss = build_loss(config, adapter)
    if loss is None:
        return None
    for number in loss.blocks:
        if not isinstance(number, int) or not -blocks <= number < blocks:
            raise UserError(
                f"{type(loss).__name__} asks for the output of block {number!r}, but this model's blocks are numbered "
                f"from 0 to {blocks - 1}. Check loss.options."
            )
    _attach(model, LOSS, loss, type(loss).__name__)
    return loss


def _attach(model: nn.Module, owner: str, layers: nn.Module, source: str) -> None:
    """Make `layers` a descendant of the model, unless they hold what some backend would train wrongly."""
    distinct = dict(layers.named_parameters())
    for name, parameter in layers.named_parameters(remove_duplicate=False):
        if name not in distinct:
            raise UserError(f"{source} has the parameter {name} under two names. Keep each in one place.")
        if parameter.is_meta:
            raise UserError(f"{source} has no values for {name}, which is on the meta device. Create it on the CPU.")
        if parameter.ndim == 0:
            raise UserError(f"{source} has the scalar parameter {name}, which cannot be sharded. Give it shape [1].")
    if not hasattr(model, CONTAINER):
        model.add_module(CONTAINER, nn.Module())
    model.get_submodule(CONTAINER).add_module(owner, layers)


@contextlib.contextmanager
def _seeded(seed: int, owner: str) -> Iterator[None]:
    """Seed the CPU's global generator, from which PyTorch's layers take their initial weights, alike on every rank."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(randomness.seed_for(seed, CONTAINER, owner))
        yield
