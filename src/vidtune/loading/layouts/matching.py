"""Finds a model's tensors in a file: which layout the file is in, under which prefix, and what is left over.

Only names and shapes are compared, so a 14B model is matched in a fraction of a second.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import torch
from torch import nn

from vidtune.loading.layouts import clip, cogvideox, easyanimate, hunyuan_video, ltx, svd, text_encoders, wan
from vidtune.loading.layouts.base import Layout, Source
from vidtune.loading.parts import LazyWeights, Weights
from vidtune.loading.weight_files.base import Shape, WeightFile

NATIVE = Layout("diffusers' layout", lambda model, name: Source(name))
# By class name. If two layouts fit a file equally well, the earlier one is used.
_OTHER_LAYOUTS = {
    "AutoencoderKLCogVideoX": [cogvideox.VAE],
    "AutoencoderKLLTXVideo": [ltx.VAE],
    "AutoencoderKLTemporalDecoder": [svd.SINGLE_FILE_VAE, svd.FIRST_STAGE_VAE],
    "AutoencoderKLWan": [wan.VAE],
    "CLIPVisionModel": [clip.WAN, clip.OPEN_CLIP],
    "CLIPVisionModelWithProjection": [clip.WAN, clip.OPEN_CLIP],
    "CogVideoXTransformer3DModel": [cogvideox.DENOISER],
    "EasyAnimateTransformer3DModel": [easyanimate.DENOISER],
    "HunyuanVideoTransformer3DModel": [hunyuan_video.DENOISER, hunyuan_video.COMFYUI_DENOISER],
    "LTXVideoTransformer3DModel": [ltx.DENOISER],
    "Qwen2VLForConditionalGeneration": [text_encoders.RELEASED_QWEN],
    "T5EncoderModel": [text_encoders.LLAMA_CPP_T5],
    "UMT5EncoderModel": [text_encoders.WAN_UMT5, text_encoders.LLAMA_CPP_T5],
    "UNetSpatioTemporalConditionModel": [svd.UNET],
    "WanTransformer3DModel": [wan.DENOISER],
    "WanVACETransformer3DModel": [wan.DENOISER],
}

# Top-level names that mean something stored beside a model, unless the model itself uses that name. Any other unknown
# name under the model's prefix is taken for a part of it, such as a control branch, and makes the match fail.
_NEIGHBORS = re.compile(
    r"""
    vae | first_stage_model | text_encoders?(_\d)? | image_encoder | clip_vision | conditioner  # a pipeline's parts
    | loss | discriminator | (\w+_)?ema(_\w+)?                                                  # a trainer's state
    | spiece_model | decoder | lm_head                                                          # the rest of T5
    | text_model | text_projection | visual_projection | logit_scale                            # the rest of CLIP
    """,
    re.VERBOSE,
)
# What torch.compile, activation checkpointing and FSDP insert after a block's number, and peft before a weight.
_WRAPPERS = re.compile(
    r"(?<=\d\.)((_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.)+|(?<=\.)base_layer\.(?=(weight|bias)$)"
)
# Another prefix counts as a copy of the model if it has this share of its tensors. An EMA often lacks the buffers.
_COPY_SHARE = 0.9


def layouts_of(model: nn.Module) -> list[Layout]:
    """List the layouts in which files hold this model. The first is that of its own state dict."""
    # Sharding replaces a model's class with a subclass.
    others = (_OTHER_LAYOUTS.get(model_class.__name__, []) for model_class in type(model).__mro__)
    return [NATIVE, *next(filter(None, others), [])]


@dataclass
class Match:
    """The result of looking for one model in a file.

    Each of the file's tensors is in exactly one of `used`, `unexpected` and `left_out`.

    Attributes:
        layout: The layout that accounts for most of the model.
        prefix: What the file puts before the model's names, with its last dot, or "".
        weights: The tensors that the file has, under the names and in the order of the model's state dict.
        missing: The model's names that the file does not have.
        mismatched: The model's names that the file has in another shape.
        unexpected: The file's names that seem to belong to this model, but that it has no place for.
        left_out: The file's other names, which belong to another model in the same file or are known to be unneeded.
        used: For each name in `weights`, the file's name of the tensor that it is made from.
        other_prefixes: The prefixes under which the file holds the model again, as it may for an EMA or for a second
            expert. Those tensors are in `left_out`. The caller must tell the user of the choice, or refuse the file.
    """

    layout: Layout
    prefix: str
    weights: Weights
    missing: list[str]
    mismatched: list[str]
    unexpected: list[str]
    left_out: list[str]
    used: dict[str, str] = field(default_factory=dict)
    other_prefixes: list[str] = field(default_factory=list)

    @property
    def fits(self) -> bool:
        """Whether the file holds exactly this model."""
        return not (self.missing or self.mismatched or self.unexpected)

    @property
    def is_subset(self) -> bool:
        """Whether the file holds part of this model, and not just a few tensors with the same names by chance."""
        is_substantial = len(self.weights) > min(len(self.left_out), len(self.missing))
        return is_substantial and not (self.mismatched or self.unexpected)


@dataclass
class _Candidate:
    """One layout under one prefix. `sources` has the file's full key for each of the model's tensors that is there."""

    layout: Layout
    prefix: str
    sources: dict[str, Source]
    mismatched: set[str] = field(default_factory=set)

    @property
    def keys(self) -> set[str]:
        return {source.key for source in self.sources.values()}

    @property
    def fitting(self) -> int:
        return len(self.sources) - len(self.mismatched)


def match(file: WeightFile, model: nn.Module, prefix: str | None = None) -> Match:
    """Look for a model in a file. No tensor is read, and a poor match is no error.

    Args:
        file: The stored tensors.
        model: The model, which may be on the meta device.
        prefix: Look only under this prefix, such as one of an earlier match's `other_prefixes`. By default, the prefix
            with the most tensors that fit is used. Among equals, the trained weights are preferred to their EMA.
    """
    state = model.state_dict(keep_vars=True)
    keys = _unwrapped_keys(file)
    tables = {layout: {name: layout.source(model, name) for name in state} for layout in layouts_of(model)}
    candidates = [one for layout, table in tables.items() for one in _candidates(keys, state, layout, table)]
    allowed = [one for one in candidates if prefix in (None, one.prefix)] or [_Candidate(NATIVE, prefix or "", {})]

    # Short names such as `proj.weight` occur under many prefixes by chance. Their shapes need not be checked.
    enough = _COPY_SHARE * max(len(one.sources) for one in allowed)
    for one in candidates:
        if len(one.sources) >= enough:
            shapes = {name: _extracted_shape(file, source) for name, source in one.sources.items()}
            one.mismatched = {name for name, shape in shapes.items() if shape != state[name].shape}
    best = max(
        (one for one in allowed if len(one.sources) >= enough),
        key=lambda one: (one.fitting, len(one.sources), not is_ema(one.prefix)),
    )
    used = best.keys
    copies = [
        one
        for one in candidates
        if len(one.sources) >= enough and one.fitting >= _COPY_SHARE * best.fitting > 0 and used.isdisjoint(one.keys)
    ]

    copied = {key for one in copies for key in one.keys}
    others = {name: key for name, key in keys.items() if key not in used}
    unexpected = {others[name] for name in _unexpected(others, model, best, tables[best.layout])} - copied

    def read(name: str) -> torch.Tensor:
        key, extract, _ = best.sources[name]
        # A view would keep the whole stored tensor in memory, and safetensors cannot save one that is transposed.
        return extract(file[key]).clone(memory_format=torch.contiguous_format) if extract else file[key]

    found = [name for name in state if name in best.sources]
    return Match(
        best.layout,
        best.prefix,
        LazyWeights(found, read),
        missing=[name for name in state if name not in best.sources],
        mismatched=[name for name in found if name in best.mismatched],
        unexpected=sorted(unexpected),
        left_out=sorted(set(others.values()) - unexpected),
        used={name: best.sources[name].key for name in found},
        other_prefixes=sorted({one.prefix for one in copies} - {best.prefix}),
    )


def is_ema(prefix: str) -> bool:
    """Return whether a prefix, such as `model_ema.`, marks a trainer's moving average of the weights."""
    return re.search(r"(?<![a-z])ema(?![a-z])", prefix) is not None


def _unwrapped_keys(file: WeightFile) -> dict[str, str]:
    """Map each stored name, as it would be had the trainer not wrapped any layer, to the name in the file."""
    keys: dict[str, str] = {}
    for key in file:
        plain = _WRAPPERS.sub("", key)
        # Should two names become the same, one is kept as it is, so that it is reported.
        keys[key if plain in file or plain in keys else plain] = key
    return keys


def _candidates(
    keys: dict[str, str], state: dict[str, torch.Tensor], layout: Layout, table: dict[str, Source]
) -> list[_Candidate]:
    """Return a candidate for each prefix under which the file has any of the layout's names, the shortest first."""
    wanted: dict[str, dict[str, Source]] = defaultdict(dict)
    for name, source in table.items():
        wanted[source.key][name] = source
    most_dots = max((key.count(".") for key in wanted), default=0)

    by_prefix: dict[str, dict[str, Source]] = defaultdict(dict)
    for plain, key in keys.items():
        # Try each ending of the name that starts after a dot, and the whole name, up to the layout's longest.
        start = len(plain) + 1
        for _ in range(min(most_dots, plain.count(".")) + 1):
            start = plain.rfind(".", 0, start - 1) + 1
            for name, source in wanted.get(plain[start:], {}).items():
                by_prefix[plain[:start]][name] = Source(key, source.extract)

    # Tied weights are one tensor with several names, and most files store it under only one of them.
    names_by_tensor = defaultdict(list)
    for name, tensor in state.items():
        names_by_tensor[id(tensor)].append(name)
    for tied in (names for names in names_by_tensor.values() if len(names) > 1):
        for sources in by_prefix.values():
            if stored := [sources[name] for name in tied if name in sources]:
                sources |= {name: stored[0] for name in tied if name not in sources}
    return [_Candidate(layout, prefix, by_prefix[prefix]) for prefix in sorted(by_prefix, key=lambda p: (len(p), p))]


def _extracted_shape(file: WeightFile, source: Source) -> Shape | None:
    """Return the shape that the model's tensor would have, or None if it cannot be made from the stored one."""
    if source.extract is None:
        return tuple(file.shapes[source.key])
    try:
        return tuple(source.extract(torch.empty(file.shapes[source.key], device="meta")).shape)
    except (RuntimeError, IndexError):
        return None


def _unexpected(unused: Iterable[str], model: nn.Module, found: _Candidate, table: dict[str, Source]) -> list[str]:
    """Return those of the file's unused names that seem to be part of the model, and are not known to be unneeded."""
    under_prefix = [name.removeprefix(found.prefix) for name in unused if name.startswith(found.prefix)]
    own_roots = {source.key.partition(".")[0] for source in table.values()}
    # The model computes the buffers that are not in its state dict. Older versions of its class saved them.
    computed = {found.layout.source(model, name).key for name, _ in model.named_buffers() if name not in table}
    ignored: Collection[str] = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()

    def is_unneeded(name: str) -> bool:
        root = name.partition(".")[0]
        return (
            name in computed
            or (root not in own_roots and _NEIGHBORS.fullmatch(root) is not None)
            or any(re.search(pattern, name) for pattern in ignored)
            or found.layout.is_unneeded(model, name)
        )

    return [found.prefix + name for name in under_prefix if not is_unneeded(name)]
