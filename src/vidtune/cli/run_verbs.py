"""The verbs that take a run folder: sample, export and report.

They read the config that the run saved, so later edits to conf/ do not affect them.
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vidtune.cli.help import verb_parser
from vidtune.config.search import plugin_packages
from vidtune.errors import UserError
from vidtune.launch import launcher
from vidtune.reporting.page import write_report
from vidtune.runs.folder import Run
from vidtune.utils import console
from vidtune.utils.files import absolute_path

# The flags of `vidtune sample` that replace the `validation.*` key of the same name.
_SAMPLE_SETTINGS = (
    "prompts",
    "images",
    "negative_prompt",
    "samples",
    "seed",
    "inference_steps",
    "guidance",
    "size",
    "frames",
)


class RunVerb(NamedTuple):
    """How one verb declares its flags, and how it runs with their values."""

    add_flags: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace], dict[str, Any]]


def run(verb: str, arguments: list[str]) -> dict[str, Any]:
    """Run a verb, and return what it prints under `--json`."""
    return VERBS[verb].run(parse(verb, arguments))


def parse(verb: str, arguments: list[str]) -> argparse.Namespace:
    """Parse a verb's arguments. `--help` prints the help and exits, and a wrong flag exits with status 2."""
    parser = verb_parser(verb)
    VERBS[verb].add_flags(parser)
    return parser.parse_args(arguments)


def _add_sample_flags(parser: argparse.ArgumentParser) -> None:
    _add_checkpoint_flags(parser)
    parser.add_argument(
        "--prompt",
        dest="prompts",
        action="append",
        metavar="TEXT",
        help="the prompt of a video; may be repeated (default: the run's validation prompts)",
    )
    parser.add_argument(
        "--image",
        dest="images",
        action="append",
        type=absolute_path,
        metavar="FILE",
        help="the first frame for an image-to-video model, as an image or a video; may be repeated",
    )
    parser.add_argument("--negative-prompt", metavar="TEXT", help="the text that guidance steers away from")
    parser.add_argument(
        "--samples", type=int, metavar="N", help="the number of videos; prompts repeat with new seeds if need be"
    )
    parser.add_argument(
        "--seed", type=int, metavar="N", help="the seed of the first video; the others count up from it"
    )
    parser.add_argument("--inference-steps", type=int, metavar="N", help="the number of denoising steps")
    parser.add_argument(
        "--guidance", type=float, metavar="SCALE", help="the classifier-free guidance scale; 1 turns guidance off"
    )
    parser.add_argument("--size", type=int, nargs=2, metavar=("HEIGHT", "WIDTH"), help="the videos' size in pixels")
    parser.add_argument("--frames", type=int, metavar="N", help="the number of frames in each video")
    parser.add_argument(
        "--no-base", dest="base", action="store_false", help="leave out the base model's videos, which halves the work"
    )
    parser.add_argument(
        "--out",
        type=absolute_path,
        metavar="DIR",
        help="a new folder for the videos (default: sampled/step-N in the run folder)",
    )


def _sample(options: argparse.Namespace) -> dict[str, Any]:
    run, checkpoint = _checkpoint_from_flags(options)
    settings = {key: getattr(options, key) for key in _SAMPLE_SETTINGS if getattr(options, key) is not None}
    if options.images:
        settings["images"] = [str(image) for image in options.images]
    out = str(options.out) if options.out else None
    arguments = {"checkpoint": checkpoint, "out": out, "base": options.base, "settings": settings}
    return launcher.run_job("sample", run.config, options.config_dir, **arguments)


def _add_export_flags(parser: argparse.ArgumentParser) -> None:
    _add_checkpoint_flags(parser)
    parser.add_argument(
        "--format",
        choices=["diffusers", "merged", "comfyui"],
        help="diffusers writes a LoRA file, or a pipeline if the run has no LoRA; merged always writes a pipeline; "
        "comfyui writes one file with the model's original key names, for Wan only (default: what training writes)",
    )
    parser.add_argument(
        "--weights",
        choices=["ema", "raw"],
        help="export the moving average of the weights, or the trained weights themselves (default: ema, if the run "
        "has one)",
    )
    parser.add_argument(
        "--out",
        type=absolute_path,
        metavar="DIR",
        help="a new folder for the export (default: export or export-FORMAT in the run folder)",
    )


def _export(options: argparse.Namespace) -> dict[str, Any]:
    run, checkpoint = _checkpoint_from_flags(options)
    out = options.out or run.dir / (f"export-{options.format}" if options.format else "export")
    arguments = {"checkpoint": checkpoint, "format": options.format, "weights": options.weights, "out": str(out)}
    return launcher.run_job("export", run.config, options.config_dir, **arguments)


def _add_report_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders", type=absolute_path, nargs="+", help="the folders of runs or sweeps, or any folders that contain runs"
    )
    parser.add_argument(
        "--out", type=absolute_path, metavar="FILE", help="the page to write (default: report.html in the first folder)"
    )


def _report(options: argparse.Namespace) -> dict[str, Any]:
    out = options.out or options.folders[0] / "report.html"
    write_report(options.folders, out)
    console.say(f"Wrote {out}")
    return {"out": str(out)}


VERBS = {
    "sample": RunVerb(_add_sample_flags, _sample),
    "export": RunVerb(_add_export_flags, _export),
    "report": RunVerb(_add_report_flags, _report),
}


def _add_checkpoint_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run",
        type=absolute_path,
        help="a run folder, which stands for its newest intact checkpoint, or the folder of one checkpoint in it",
    )
    parser.add_argument("--best", action="store_true", help="take the checkpoint with the lowest held-out loss")
    parser.add_argument(
        "--config-dir",
        action="append",
        default=[],
        metavar="DIR",
        help="the folder that holds the run's model adapter, if that is neither built in nor an installed plugin; "
        "its code is imported and run",
    )


def _checkpoint_from_flags(options: argparse.Namespace) -> tuple[Run, str]:
    """Return the run, and the path of the checkpoint to use.

    The path may be the run folder itself, for which the job takes the newest intact checkpoint.
    """
    target: Path = options.run
    is_checkpoint = target.parent.name == "checkpoints" and target.name.startswith("step-")
    run = Run(target.parents[1] if is_checkpoint else target)
    _require_trusted(run.config.model.adapter, options.config_dir)
    if is_checkpoint and options.best:
        raise UserError(f"{target} is one checkpoint already. Remove --best, or give the run folder.")
    if not run.checkpoints:
        raise UserError(f"{run.dir} has no checkpoint: its job stopped before the first one.")
    return run, str(run.best_checkpoint if options.best else target)


def _require_trusted(adapter: str, config_dirs: Sequence[str]) -> None:
    """Refuse an adapter that is neither built in nor a plugin, unless the user has given a `--config-dir`.

    Importing a module runs its code, and a run folder may come from anyone.
    """
    packages = ("vidtune.models", *plugin_packages())
    if not config_dirs and not adapter.startswith(tuple(f"{package}." for package in packages)):
        raise UserError(
            f"This run names the adapter {adapter}, which is neither built in nor an installed plugin.\n"
            "If you trust that code, add --config-dir with the folder that holds its module."
        )
