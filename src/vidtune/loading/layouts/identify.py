"""Works out from names and shapes what a file holds, to tell the user who gave it for another model.

The presets' models are built on the meta device and matched against the file, which can take a few seconds. So call
this only to explain an error, or when the preset is not known.
"""

import functools
import json
import re
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import nn

from vidtune.config.search import bundled_pipelines, group_options
from vidtune.loading.layouts.matching import Match, match
from vidtune.loading.parts import bundled
from vidtune.loading.random_weights import DescribedParts
from vidtune.loading.weight_files import WeightFile

_DENOISERS = ("transformer", "transformer_2", "unet")
# Building every preset's models would take too long. A class is tried only if the file names one of these modules.
_TELLTALES = {
    "AutoencoderKLCogVideoX": {"conv_y"},
    "AutoencoderKLHunyuanVideo": {"group_norm"},
    "AutoencoderKLLTXVideo": {"latents_mean", "per_channel_statistics"},
    "AutoencoderKLMagvit": {"convs"},
    "AutoencoderKLTemporalDecoder": {"time_conv_out", "time_mix_conv"},
    "AutoencoderKLWan": {"gamma"},
    "CLIPTextModel": {"token_embedding"},
    "CLIPVisionModelWithProjection": {"class_embedding", "cls_embedding"},
    "CogVideoXTransformer3DModel": {"transformer_blocks", "mixins"},
    "EasyAnimateTransformer3DModel": {"transformer_blocks"},
    "EasyAnimateV3Transformer": {"attn_temporal"},
    "EasyAnimateV3VAE": {"convs"},
    "HunyuanVideoTransformer3DModel": {"single_blocks", "single_transformer_blocks"},
    "LlamaModel": {"gate_proj"},
    "LTXVideoTransformer3DModel": {"caption_projection"},
    "Qwen2VLForConditionalGeneration": {"gate_proj"},
    "T5EncoderModel": {"SelfAttention", "attn_rel_b"},
    "UMT5EncoderModel": {"SelfAttention", "attn_rel_b", "token_embedding"},
    "UNetSpatioTemporalConditionModel": {"temporal_res_block", "temporal_transformer_blocks", "time_stack"},
    "WanTransformer3DModel": {"blocks"},
    "WanVACETransformer3DModel": {"vace_blocks"},
}
_LORA_KEY = re.compile(r"\.(lora_(A|B|down|up)|lokr_w[12]|hada_w[12]|matrix_[AB])(\.|_|$)")
# The relatives of the presets, each with a module that only it has, in its own names or in diffusers'. The first that
# is found counts, since a camera-control model may also take a reference image.
_RELATIVES = {
    "Wan S2V": "casual_audio_encoder",
    "Wan Animate": "face_adapter",
    "Wan Fun with camera control": "control_adapter",
    "Wan Fun with a reference image": "ref_conv",
    "EasyAnimate V5": "text_proj_t5",
    "EasyAnimate V4 or HunyuanDiT": "text_embedding_padding",
    "HunyuanVideo 1.5": "byt5_in|context_embedder_2",
    "FramePack": "clean_x_embedder",
    "LTX-2": "audio_patchify_proj|audio_proj_in",
}
# A file resembles a model if it has this share of the model's tensors in the right shapes.
_RESEMBLANCE = 0.9


class Fit(NamedTuple):
    """One component of one preset, such as `Fit("wan1_3b", "vae")`."""

    preset: str
    component: str


class _Known(NamedTuple):
    """A model on the meta device, and the components that have its class and config."""

    model: nn.Module
    fits: list[Fit]


def identify(file: WeightFile) -> list[Fit]:
    """List the components of the built-in presets that the file holds.

    There are several if the file holds several models, or if names and shapes cannot tell presets apart. A trainer's
    checkpoint may lack tensors, and any other file must have them all.
    """
    return _fits(file, _match_all(file))


def describe(file: WeightFile) -> str:
    """Say in a sentence or two what the file holds and how to use it. Return "" if it is nothing that vidtune knows."""
    if key := _first_key(file, _LORA_KEY):
        return f"It has the tensors of a LoRA, such as {key}. Give a LoRA as model.loras, or as select.init."
    for name, module in _RELATIVES.items():
        if key := _first_key(file, re.compile(rf"(^|\.)({module})(\.|$)")):
            return f"It has {key}, so it is {name}, which vidtune does not train."
    matches = _match_all(file)
    if fits := _fits(file, matches):
        return _describe_fits(fits)
    return _describe_nearest(file, matches)


def _first_key(file: WeightFile, pattern: re.Pattern[str]) -> str | None:
    return min(filter(pattern.search, file), default=None)


@functools.cache
def _known_models(class_name: str) -> list[_Known]:
    """Build each distinct model of that class which a preset has."""
    known: dict[str, _Known] = {}
    for preset in sorted(group_options()["model"].keys() - bundled_pipelines()):
        architecture = bundled("architecture", preset)
        for name, part in architecture["parts"].items():
            if part["class"] != class_name:
                continue
            config = json.dumps(part["config"], sort_keys=True)
            if config not in known:
                # This puts the buffers on the meta device too. Some are tables of hundreds of megabytes.
                with torch.device("meta"):
                    known[config] = _Known(DescribedParts(preset, architecture).empty(name), [])
            known[config].fits.append(Fit(preset, name))
    return list(known.values())


def _match_all(file: WeightFile) -> list[tuple[_Known, Match]]:
    modules = {module for key in file for module in key.split(".")}
    classes = [name for name, telltales in _TELLTALES.items() if telltales & modules]
    return [(known, match(file, known.model)) for name in classes for known in _known_models(name)]


def _fits(file: WeightFile, matches: list[tuple[_Known, Match]]) -> list[Fit]:
    fitting = [known for known, found in matches if found.fits]
    if file.partial and not any(fit.component in _DENOISERS for known in fitting for fit in known.fits):
        fitting += [known for known, found in matches if found.missing and found.is_subset]
    return sorted(fit for known in fitting for fit in known.fits)


def _describe_fits(fits: list[Fit]) -> str:
    presets = sorted({fit.preset for fit in fits if fit.component in _DENOISERS})
    if not presets:
        components = sorted({fit.component for fit in fits})
        return " ".join(
            f"It holds the {component} for model={_listed([one for one, name in fits if name == component], 'or')}."
            for component in components
        )
    # The two experts have the same tensors, and a file with one of them is not known to be either.
    names = {name.removesuffix("_2") for preset, name in fits if preset in presets}
    components = sorted(names, key=lambda name: (name not in _DENOISERS, name))
    doubt = ", which names and shapes cannot tell apart" if len(presets) > 1 else ""
    return (
        f"It holds the {_listed(components, 'and')} of {_listed(map(_title, presets), 'or')}{doubt}. "
        f"Use {_listed([f'model={preset}' for preset in presets], 'or')}."
    )


def _describe_nearest(file: WeightFile, matches: list[tuple[_Known, Match]]) -> str:
    """Describe a file that is one shard of a known model, or a variant that differs from one in a few tensors."""

    def faults(found: Match) -> int:
        return len(found.missing) + len(found.mismatched) + len(found.unexpected)

    def is_near(found: Match) -> bool:
        right = len(found.weights) - len(found.mismatched)
        return found.is_subset or right >= _RESEMBLANCE * (len(found.weights) + len(found.missing))

    near = [(known, found) for known, found in matches if is_near(found)]
    if not near:
        return ""
    known, found = min(near, key=lambda pair: faults(pair[1]))
    preset, component = known.fits[0]
    if found.mismatched:
        key = found.used[found.mismatched[0]]
        difference = f"its {key} has another shape, {list(file.shapes[key])}"
    elif found.unexpected:
        difference = f"it also has {found.unexpected[0]}"
    else:
        total = len(found.weights) + len(found.missing)
        difference = f"it lacks {len(found.missing)} of its {total} tensors, such as {found.missing[0]}"
    return f"It resembles the {component} of {_title(preset)}, but {difference}."


def _title(preset: str) -> str:
    """Return the name under which the preset's model was released."""
    repository = bundled("architecture", preset)["repo"]
    return re.sub("-diffusers$", "", repository.rpartition("/")[2], flags=re.IGNORECASE)


def _listed(words: Iterable[str], conjunction: str) -> str:
    *others, last = words
    return f"{', '.join(others)} {conjunction} {last}" if others else last
