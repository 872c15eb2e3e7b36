"""The verbs that take a run folder. They read its saved config, so later edits to conf/ cannot alter them."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vidtune.config.search import plugin_packages
from vidtune.errors import UserError
from vidtune.launch import launcher
from vidtune.reporting.page import write_report
from vidtune.runs.folder import Run
from vidtune.utils import console
from vidtune.utils.files import absolute_path

_RUN = "a run folder, for its last checkpoint, or one checkpoint in it"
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


def _export_flags(parser: argparse.ArgumentParser) -> None:
    _checkpoint_flags(parser)
    parser.add_argument(
        "--format",
        choices=["diffusers", "merged", "comfyui"],
        help="diffusers: a LoRA file, or a pipeline if there is no LoRA; merged: always a pipeline; "
        "comfyui: one file with Wan's original key names (default: what training writes)",
    )
    parser.add_argument("--weights", choices=["ema", "raw"], help="(default: ema, if the run kept an average)")
    parser.add_argument(
        "--out", type=absolute_path, help="a new folder (default: export or export-FORMAT in the run's)"
    )


def _sample_flags(parser: argparse.ArgumentParser) -> None:
    _checkpoint_flags(parser)
    add = parser.add_argument
    add("--prompt", dest="prompts", action="append", metavar="TEXT", help="may be repeated (default: the run's)")
    add(
        "--image",
        dest="images",
        action="append",
        type=absolute_path,
        metavar="FILE",
        help="a first frame; may be repeated",
    )
    add("--negative-prompt", metavar="TEXT")
    add("--samples", type=int, metavar="N", help="how many videos")
    add("--seed", type=int, metavar="N")
    add("--inference-steps", type=int, metavar="N")
    add("--guidance", type=float, metavar="X")
    add("--size", type=int, nargs=2, metavar=("HEIGHT", "WIDTH"))
    add("--frames", type=int, metavar="N")
    add("--no-base", dest="base", action="store_false", help="leave out the base model's videos")
    add("--out", type=absolute_path, help="a new folder (default: one in the run's)")


def _checkpoint_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=absolute_path, help=_RUN)
    parser.add_argument("--best", action="store_true", help="take the checkpoint with the lowest held-out loss")
    parser.add_argument("--config-dir", action="append", default=[], help="where the run's own adapter module is")


def _report_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", type=absolute_path, nargs="+", help="runs, sweeps, or any folders that hold runs")
    parser.add_argument("--out", type=absolute_path, help="the page (default: report.html in the first folder)")


def _export(options: argparse.Namespace) -> dict[str, Any]:
    run, checkpoint = _checkpoint(options)
    out = options.out or run.dir / (f"export-{options.format}" if options.format else "export")
    arguments = {"checkpoint": checkpoint, "format": options.format, "weights": options.weights, "out": str(out)}
    return launcher.run_job("export", run.config, options.config_dir, **arguments)


def _sample(options: argparse.Namespace) -> dict[str, Any]:
    run, checkpoint = _checkpoint(options)
    options.images = options.images and list(map(str, options.images))
    settings = {key: value for key in _SAMPLE_SETTINGS if (value := getattr(options, key)) is not None}
    out = options.out and str(options.out)
    arguments = {"checkpoint": checkpoint, "out": out, "base": options.base, "settings": settings}
    return launcher.run_job("sample", run.config, options.config_dir, **arguments)


def _report(options: argparse.Namespace) -> dict[str, Any]:
    out = options.out or options.folders[0] / "report.html"
    write_report(options.folders, out)
    console.say(f"Wrote {out}")
    return {"out": str(out)}


VERBS = {
    "sample": ("Make videos from a run's weights, beside the base model's.", _sample_flags, _sample),
    "export": ("Write weights from a run's checkpoint.", _export_flags, _export),
    "report": ("Write one self-contained page about a run, or one that compares several.", _report_flags, _report),
}


def parse(verb: str, arguments: list[str]) -> argparse.Namespace:
    description, add_flags, _ = VERBS[verb]
    parser = argparse.ArgumentParser(prog=f"vidtune {verb}", description=description, allow_abbrev=False)
    add_flags(parser)
    return parser.parse_args(arguments)


def run(verb: str, arguments: list[str]) -> dict[str, Any]:
    return VERBS[verb][2](parse(verb, arguments))


def _checkpoint(options: argparse.Namespace) -> tuple[Run, str]:
    """The run, and the checkpoint to use. A run's own folder stands for its newest undamaged one."""
    target: Path = options.run
    named = target.parent.name == "checkpoints" and target.name.startswith("step-")
    run = Run(target.parents[1] if named else target)
    _require_trusted(run.config.model.adapter, options.config_dir)
    if named and options.best:
        raise UserError(f"{target} is one checkpoint already. Remove --best, or give the run folder.")
    if not run.checkpoints:
        raise UserError(f"{run.dir} has no checkpoint: its job stopped before the first one.")
    return run, str(run.best_checkpoint if options.best else target)


def _require_trusted(adapter: str, config_dirs: Sequence[str]) -> None:
    """Importing a module runs it, and a run folder may come from anyone."""
    packages = ("vidtune.models", *plugin_packages())
    if not config_dirs and not adapter.startswith(tuple(f"{package}." for package in packages)):
        raise UserError(
            f"This run names the adapter {adapter}, which is neither built in nor an installed plugin.\n"
            "If you trust that code, add --config-dir with the folder that holds its module."
        )
