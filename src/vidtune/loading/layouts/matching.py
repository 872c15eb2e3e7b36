"""Finds a model's tensors in a file: which layout the file is in, under which prefix, and what is left over."""

from dataclasses import dataclass

from torch import nn

from vidtune.loading.layouts import easyanimate, wan
from vidtune.loading.layouts.base import Layout, Source
from vidtune.loading.parts import LazyWeights, Weights
from vidtune.loading.weight_files import WeightFile

NATIVE = Layout("diffusers' layout", lambda model, name: Source(name))
_OTHER_LAYOUTS = {"WanTransformer3DModel": [wan.DENOISER], "EasyAnimateTransformer3DModel": [easyanimate.DENOISER]}


def layouts_of(model: nn.Module) -> list[Layout]:
    """List the layouts in which files hold this model. The first is that of its own state dict."""
    return [NATIVE, *_OTHER_LAYOUTS.get(type(model).__name__, [])]


@dataclass
class Match:
    """The result of looking for one model in a file.

    Attributes:
        layout: The layout that accounts for most of the model.
        prefix: What the file puts before the model's names, with its last dot, or "".
        weights: The tensors that the file has, under the names and in the order of the model's state dict.
        missing: The model's names that the file does not have.
        mismatched: The model's names that the file has in another shape.
        unexpected: The file's names that seem to belong to this model, but that it has no place for.
        left_out: The file's other names, which belong to another model in the same file or are known to be unneeded.
    """

    layout: Layout
    prefix: str
    weights: Weights
    missing: list[str]
    mismatched: list[str]
    unexpected: list[str]
    left_out: list[str]

    @property
    def fits(self) -> bool:
        """Whether the file holds exactly this model."""
        return not (self.missing or self.mismatched or self.unexpected)


def match(file: WeightFile, model: nn.Module) -> Match:
    """Look for `model`, which is on the meta device, in `file`. No tensor is read, and a poor match is no error."""
    wanted = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    layout = max(layouts_of(model), key=lambda one: sum(one.source(model, name).key in file for name in wanted))
    keys = {name: layout.source(model, name).key for name in wanted}
    found = [name for name in wanted if keys[name] in file]
    return Match(
        layout,
        "",
        LazyWeights(found, lambda name: file[keys[name]]),
        missing=[name for name in wanted if keys[name] not in file],
        mismatched=[name for name in found if file.shapes[keys[name]] != wanted[name]],
        unexpected=sorted(set(file) - set(keys.values())),
        left_out=[],
    )
