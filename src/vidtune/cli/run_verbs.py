"""The verbs that take a run folder: resume, sample, evaluate, export and report.

They read the config that the run saved, so later edits to conf/ do not affect them. `sample` also takes a base
model in place of a run.
"""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

from vidtune.cli import config_verbs
from vidtune.cli.help import verb_parser
from vidtune.config.prompt_inputs import parse_assignments
from vidtune.config.schema import DTYPES
from vidtune.config.search import outside_dirs
from vidtune.launch import evaluating, exporting, sampling
from vidtune.launch.stored_run import config_to_resume
from vidtune.reporting.report import Report
from vidtune.runs.scores import DEFAULT_EMBEDDER
from vidtune.utils import console
from vidtune.utils.files import absolute_path

_CHECKPOINT_HELP = "a run folder, which stands for its newest intact checkpoint, or the folder of one checkpoint in it"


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
    return parser.parse_intermixed_args(arguments)


def _add_resume_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=absolute_path, help="the run's folder")
    _add_config_flags(parser, example="train.steps=2000")


def _resume(options: argparse.Namespace) -> dict[str, Any]:
    config = config_to_resume(options.run, options.overrides, options.config_dir)
    answer = config_verbs.start("train", outside_dirs(options.config_dir), config)
    if "dir" in answer:
        config_verbs.show_samples(options.run)
    return answer


def _add_sample_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run",
        help=f"{_CHECKPOINT_HELP}; several checkpoints, or files in the run's loras/, to compare in a grid; "
        "or model=PRESET, to sample a base model with no run",
    )
    _add_checkpoint_flags(parser)
    parser.add_argument(
        "--strength",
        dest="strengths",
        type=float,
        nargs="+",
        action="extend",
        default=[],
        metavar="S",
        help="the strengths to compare in a grid, where 0 is the base model and 1 is the checkpoint as it was trained",
    )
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
    parser.add_argument(
        "--input",
        dest="inputs",
        action="append",
        default=[],
        metavar="NAME=FILE",
        help="a named input of the model, as in control=pose.mp4; may be repeated, for other inputs or for each prompt",
    )
    parser.add_argument(
        "--no-trigger",
        dest="trigger",
        action="store_const",
        const=False,
        help="do not put the run's data.trigger before the prompts; it still takes the place of [trigger]",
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
        help="a new or empty folder for the videos (default: sampled/step-N in the run folder, or outputs/DATE/TIME "
        "for a base model)",
    )
    parser.add_argument(
        "--processes",
        type=int,
        metavar="N",
        help="the number of GPUs, which share each video and the weights where the model allows it, and otherwise "
        "divide the videos among them (default: 1, or the ranks that torchrun has started)",
    )


def _sample(options: argparse.Namespace) -> dict[str, Any]:
    options.inputs = parse_assignments(options.inputs, "--input") or None
    return sampling.sample(
        options.run,
        options.overrides,
        {name: getattr(options, name) for name in sampling.SETTINGS},
        best=options.best,
        base=options.base,
        out=options.out,
        processes=options.processes,
        config_dirs=options.config_dir,
        strengths=options.strengths,
    )


def _add_evaluate_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run", type=absolute_path, help="a run folder, which stands for all of its checkpoints, or one checkpoint in it"
    )
    _add_checkpoint_flags(parser)
    parser.add_argument(
        "--embedder",
        default=DEFAULT_EMBEDDER,
        metavar="MODEL",
        help="the image model that gives the embeddings, as a name on the hub or a folder (default: %(default)s)",
    )
    parser.add_argument(
        "--samples",
        type=int,
        default=evaluating.DEFAULT_SAMPLES,
        metavar="N",
        help="the number of videos that each model samples for held-out clips, for training clips and for unrelated "
        "prompts (default: %(default)s of each)",
    )
    parser.add_argument(
        "--clips",
        type=int,
        default=evaluating.DEFAULT_CLIPS,
        metavar="N",
        help="the largest number of training clips to search for copies and wrong captions (default: %(default)s)",
    )
    parser.add_argument(
        "--prompt",
        dest="prompts",
        action="append",
        default=[],
        metavar="TEXT",
        help="a prompt that is unrelated to the data, on which forgetting is measured; may be repeated (default: "
        "built-in prompts)",
    )
    parser.add_argument(
        "--image",
        dest="images",
        action="append",
        default=[],
        type=absolute_path,
        metavar="FILE",
        help="a first frame that is unrelated to the data, which an image-to-video model needs in order to measure "
        "forgetting; may be repeated",
    )
    parser.add_argument(
        "--input",
        dest="inputs",
        action="append",
        default=[],
        metavar="NAME=FILE",
        help="a named input that is unrelated to the data, as in control=pose.mp4, which a control model needs in "
        "order to measure forgetting; may be repeated",
    )


def _evaluate(options: argparse.Namespace) -> dict[str, Any]:
    return evaluating.evaluate(
        options.run,
        options.overrides,
        best=options.best,
        embedder=options.embedder,
        samples=options.samples,
        clips=options.clips,
        prompts=options.prompts,
        images=options.images,
        inputs=parse_assignments(options.inputs, "--input"),
        config_dirs=options.config_dir,
    )


def _add_export_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=absolute_path, help=f"{_CHECKPOINT_HELP}; several checkpoints are averaged")
    _add_checkpoint_flags(parser)
    parser.add_argument(
        "--format",
        choices=["diffusers", "merged", "denoiser", "comfyui", "base"],
        help="diffusers writes a LoRA file, or a pipeline if the run has no LoRA; merged always writes a pipeline, "
        "which needs no other files; denoiser writes that pipeline's denoiser alone; "
        "comfyui writes one file with the model's original key names, for Wan and LTX-Video, and for LoRAs of "
        "HunyuanVideo and EasyAnimate V3; "
        "base writes the pipeline that the run began from, with its model.components and model.loras and nothing "
        "trained (default: what training writes)",
    )
    parser.add_argument(
        "--weights",
        choices=["ema", "raw"],
        help="export the moving average of the weights, or the trained weights themselves (default: ema, if the run "
        "has one)",
    )
    parser.add_argument("--average", type=int, metavar="N", help="average the run's N newest checkpoints")
    parser.add_argument(
        "--strength",
        type=float,
        metavar="S",
        help="multiply the change that training made to the weights by S (default: 1)",
    )
    parser.add_argument(
        "--rank",
        type=int,
        metavar="N",
        help="cut the LoRA to this rank by SVD, and measure what that costs in held-out loss",
    )
    parser.add_argument(
        "--dtype",
        choices=DTYPES,
        help="the dtype in which to write the LoRA or the denoiser (default: nothing is rounded)",
    )
    parser.add_argument(
        "--out",
        type=absolute_path,
        metavar="DIR",
        help="a new or empty folder for the export (default: export in the run folder, followed by the options, as in "
        "export-comfyui-rank-16)",
    )


def _export(options: argparse.Namespace) -> dict[str, Any]:
    return exporting.export(
        options.run,
        options.overrides,
        best=options.best,
        format=options.format,
        weights=options.weights,
        average=options.average,
        strength=options.strength,
        rank=options.rank,
        dtype=options.dtype,
        out=options.out,
        config_dirs=options.config_dir,
    )


def _add_report_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders", type=absolute_path, nargs="+", help="the folders of runs or sweeps, or any folders that contain runs"
    )
    parser.add_argument(
        "--out",
        type=absolute_path,
        metavar="FILE",
        help="the page to write, beside which the folder NAME-paper is written (default: report.html in the first "
        "folder)",
    )


def _report(options: argparse.Namespace) -> dict[str, Any]:
    report = Report(*options.folders)
    page, paper = report.write(options.out)
    for caveat in report.caveats:
        console.warn(console.printable(caveat))
    console.say(f"Wrote {page}\nThe table, the curves and the strips for a paper are in {paper}")
    return {"out": str(page), "paper": str(paper), "caveats": report.caveats}


VERBS = {
    "resume": RunVerb(_add_resume_flags, _resume),
    "sample": RunVerb(_add_sample_flags, _sample),
    "evaluate": RunVerb(_add_evaluate_flags, _evaluate),
    "export": RunVerb(_add_export_flags, _export),
    "report": RunVerb(_add_report_flags, _report),
}


def _add_checkpoint_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--best", action="store_true", help="take the checkpoint with the lowest held-out loss")
    _add_config_flags(parser, example="model.path=FOLDER for a base model that has moved")


def _add_config_flags(parser: argparse.ArgumentParser, example: str) -> None:
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="key=value", help=f"changes to the run's config, such as {example}"
    )
    parser.add_argument(
        "--config-dir",
        action="append",
        default=[],
        metavar="DIR",
        help="the folder that holds the run's model adapter, if that is neither built in nor an installed plugin; "
        "its code is imported and run",
    )
