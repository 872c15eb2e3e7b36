"""The verb `convert`, which takes weights that vidtune did not train, and the preset that they belong to."""

import argparse
import math
from typing import Any

from vidtune.cli.help import verb_parser
from vidtune.config.compose import compose
from vidtune.config.overrides import parse_override
from vidtune.config.search import group_options, outside_dirs
from vidtune.config.validate import resolve_config
from vidtune.errors import UserError, require_choice
from vidtune.launch import launcher
from vidtune.utils.files import absolute_path

# The keys that have an effect on a conversion.
_KEYS = ("model.components", "model.loras", "model.options", "model.revision")


def run(arguments: list[str]) -> dict[str, Any]:
    """Run the verb, and return what it prints under `--json`."""
    options = parse(arguments)
    job = job_arguments(options)
    return launcher.run_job("convert", config_dirs=options.config_dir, **job)


def job_arguments(options: argparse.Namespace) -> dict[str, Any]:
    """Check the flags and the overrides, and return the arguments of `jobs.convert.run`."""
    if not options.source.exists():
        raise UserError(f"{options.source} does not exist. Give a file or a folder on this machine.")
    if options.alpha is not None and not 0 < options.alpha < math.inf:
        raise UserError(f"--alpha {options.alpha} must be a number above zero.")
    require_choice("--model", options.model, group_options(outside_dirs(options.config_dir))["model"])
    for text in options.overrides:
        if not f"{parse_override(text).key_or_group}.".startswith(tuple(f"{key}." for key in _KEYS)):
            raise UserError(f"{text} has no effect on `vidtune convert`, which takes {', '.join(_KEYS)}. Remove it.")
    config = compose(f"model={options.model}", *options.overrides, config_dirs=options.config_dir)
    if options.base is not None:
        config.model.path = options.base
        config = resolve_config(config)
    flags = {name: getattr(options, name) for name in ("format", "dtype", "alpha", "prefix")}
    paths = {"source": str(options.source), "out": str(options.out)}
    return {"config": config, "has_base": options.base is not None, **paths, **flags}


def parse(arguments: list[str]) -> argparse.Namespace:
    """Parse the verb's arguments. `--help` prints the help and exits, and a wrong flag exits with status 2."""
    parser = verb_parser("convert")
    parser.add_argument(
        "source",
        type=absolute_path,
        help="a file of weights, the folder of a release, another trainer's checkpoint, or a LoRA",
    )
    parser.add_argument(
        "overrides",
        nargs="*",
        default=[],
        metavar="key=value",
        help="changes to the model's config, such as model.options.expert=low_noise",
    )
    parser.add_argument(
        "--model", required=True, metavar="PRESET", help="the preset that the weights belong to, such as wan14b"
    )
    parser.add_argument(
        "--base",
        metavar="FOLDER",
        help="the pipeline, as a folder or a hub id, that supplies all that the source lacks: the other components, "
        "and any weights that were frozen (default: write only what the source holds)",
    )
    parser.add_argument(
        "--out",
        required=True,
        type=absolute_path,
        metavar="DIR",
        help="a new or empty folder, or a new .safetensors file if the result is a single file",
    )
    parser.add_argument(
        "--format",
        choices=["diffusers", "comfyui"],
        default="diffusers",
        help="comfyui writes the denoiser or the LoRA as one file with the model's original key names, for Wan and "
        "LTX-Video, and for LoRAs of HunyuanVideo and EasyAnimate V3 (default: diffusers)",
    )
    parser.add_argument(
        "--dtype",
        choices=["bf16", "fp16", "fp32"],
        help="the dtype in which to write the denoiser, or the source's other models if it has none (default: as they "
        "are stored, and fp32 for a denoiser in scaled fp8 or GGUF)",
    )
    parser.add_argument("--alpha", type=float, help="the alpha that a LoRA was trained with, if it records none")
    parser.add_argument(
        "--prefix", help="read only the tensors whose names begin with this, in a file that holds several models"
    )
    parser.add_argument(
        "--config-dir",
        action="append",
        default=[],
        metavar="DIR",
        help="also take model presets and model adapter modules from DIR",
    )
    return parser.parse_intermixed_args(arguments)
