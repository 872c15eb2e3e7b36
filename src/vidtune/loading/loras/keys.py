"""Takes the keys of a LoRA file apart, and finds the layers that they name in a model.

A key is a layer's name followed by the tensor's role, as in `diffusion_model.blocks.0.self_attn.q` and `lora_A.weight`.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from torch import nn

from vidtune.loading.layouts.base import Source
from vidtune.loading.layouts.matching import layouts_of
from vidtune.loading.weight_files import WeightFile

TEXT_ENCODER = "text_encoder"
# Wan 2.2's experts, by the number that a file for both of them puts in its keys.
EXPERTS = {"1": "transformer", "2": "transformer_2"}

# The state dict of a live peft model has the adapter's name, usually `default`, after the role.
_ADAPTER = r"(?:\.(?!weight|bias)[\w-]+)?"
# The pattern that ends the key of each role.
_ROLES = {
    "down": rf"(?:lora_A|lora_down|lora\.down){_ADAPTER}(?:\.weight)?",
    "up": rf"(?:lora_B|lora_up|lora\.up){_ADAPTER}(?:\.weight)?",
    "up_bias": rf"lora_B{_ADAPTER}\.bias",
    "alpha": "alpha",
    "magnitude": rf"(?:lora_magnitude_vector{_ADAPTER}(?:\.weight)?|magnitude)",
    **{role: role for role in ("dora_scale", "diff", "diff_b", "diff_m")},
    **{f"lokr_{factor}": f"lokr_{factor}{_ADAPTER}" for factor in ("w1", "w2", "w1_a", "w1_b", "w2_a", "w2_b")},
    **{f"hada_{factor}": f"hada_{factor}{_ADAPTER}" for factor in ("w1_a", "w1_b", "w2_a", "w2_b")},
}
_KEY = re.compile(rf"(?P<layer>.+?)\.(?:{'|'.join(f'(?P<{role}>{pattern})' for role, pattern in _ROLES.items())})")

# What torch.compile, FSDP and gradient checkpointing add to the names of the modules that they wrap.
_WRAPPERS = re.compile(r"\b(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
# kohya's scripts and their descendants join a prefix and the layer's whole name with underscores.
_KOHYA_DENOISER = re.compile(r"^(?:lora_unet|lora_transformer|lycoris)_+")
_TEXT_ENCODER = re.compile(r"^lora_te1?_+|^(?:[a-z_]+\.)*text_encoders?\.")
_EXPERT = re.compile(r"(?:^|(?<=\.))transformer_([12])[._]")


# For each stored tensor of a layout, by its flattened name, the model's parameters that come from it.
_Table = dict[str, dict[str, Source]]


class Key(NamedTuple):
    """The parts of one key.

    Attributes:
        component: The pipeline's component that the key names, or None if it is for whichever denoiser loads it.
        layer: The layer's name as the trainer knew it, perhaps with a prefix, and perhaps with underscores for dots.
        role: What the tensor is, as a key of `_ROLES`.
    """

    component: str | None
    layer: str
    role: str


def parse_key(key: str) -> Key | None:
    """Take a key apart, or return None if it does not belong to a LoRA."""
    parsed = _KEY.fullmatch(key)
    if parsed is None:
        return None
    role = str(parsed.lastgroup)
    layer = _KOHYA_DENOISER.sub("", _WRAPPERS.sub("", parsed["layer"]))
    if _TEXT_ENCODER.match(layer):
        return Key(TEXT_ENCODER, _TEXT_ENCODER.sub("", layer), role)
    if expert := _EXPERT.search(layer):
        return Key(EXPERTS[expert[1]], _EXPERT.sub("", layer, count=1), role)
    return Key(None, layer, role)


def is_lora(file: WeightFile) -> bool:
    """Return whether the file holds a LoRA or one of its relatives, such as a LoKr. No tensor is read."""
    # A whole model may have parameters of its own that are called alpha or magnitude.
    return any(key and key.role not in ("alpha", "magnitude") for key in map(parse_key, file))


class LayerNames:
    """Finds a model's parameters by the names that one file gives to their layers.

    A name with underscores for dots cannot be split again, so the model's own names are flattened to compare with it.
    Of the model's layouts and the prefixes in the file, the pair that explains the most layers is used.

    Args:
        model: The model, which may be on the meta device.
        layers: The file's layer names for this model.
    """

    def __init__(self, model: nn.Module, layers: Collection[str]) -> None:
        names = [name for name, _ in model.named_parameters()]
        tables = []
        for layout in layouts_of(model):
            table: _Table = defaultdict(dict)
            for name in names:
                source = layout.source(model, name)
                # A LoRA of a tensor that the layout rearranges in any other way would not line up with the model's.
                if source.extract is None or source.takes_rows:
                    table[_flatten(source.key)][name] = source
            tables.append(table)
        prefixes = sorted({prefix for layer in layers for prefix in _prefixes(layer)}, key=lambda one: (len(one), one))

        def count_explained(choice: tuple[str, _Table]) -> int:
            return sum(bool(_find(*choice, layer, ("weight", "", "modulation"))) for layer in layers)

        self._prefix, self._table = max(itertools.product(prefixes, tables), key=count_explained)

    def parameter(self, layer: str, *leaves: str) -> str | None:
        """Return the model's name for the first of the layer's `leaves` that it has, such as "weight", or None.

        The leaf "" is for a name that is a parameter's own.
        """
        sources = _find(self._prefix, self._table, layer, leaves)
        return next((name for name, source in reversed(sources.items()) if source.extract is None), None)

    def fused(self, layer: str) -> dict[str, Source]:
        """Return the model's weights that the layer holds as rows, as a fused projection does. Most have none."""
        sources = _find(self._prefix, self._table, layer, ("weight",))
        return {name: source for name, source in sources.items() if source.takes_rows}

    def without_prefix(self, layer: str) -> str:
        """Return the layer's name inside the model that it was trained on."""
        return layer.removeprefix(self._prefix)


def _find(prefix: str, table: _Table, layer: str, leaves: Collection[str]) -> dict[str, Source]:
    name = _flatten(layer.removeprefix(prefix))
    candidates = (f"{name}_{leaf}" if leaf else name for leaf in leaves)
    return next((table[candidate] for candidate in candidates if candidate in table), {})


def _flatten(name: str) -> str:
    return name.replace(".", "_")


def _prefixes(layer: str) -> list[str]:
    """List what may come before the model's own name in `layer`. A block's number is always part of that name."""
    words = itertools.takewhile(lambda word: not word.isdigit(), layer.split(".")[:-1])
    return list(itertools.accumulate((f"{word}." for word in words), initial=""))
