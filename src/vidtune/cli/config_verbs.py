"""The verbs that take overrides: train, plan, data, cache and check."""

import argparse
import difflib
import functools
import importlib.metadata
from pathlib import Path
from typing import Any

from hydra.types import RunMode
from omegaconf import DictConfig

from vidtune.cli.help import describe_groups, overview, verb_parser
from vidtune.config.compose import (
    check_sweep,
    compose,
    explaining_interpolations,
    hydra_output_dir,
    hydra_settings,
    resolved_yaml,
    through_hydra,
    to_config,
)
from vidtune.config.overrides import hydra_overrides, parse_override
from vidtune.config.schema import Config
from vidtune.config.search import outside_dirs
from vidtune.config.suggestions import flag_advice
from vidtune.errors import UserError, require_choice
from vidtune.launch import cluster, launcher, training
from vidtune.launch.environment import process_count
from vidtune.launch.sweep import sweep
from vidtune.reporting import preview
from vidtune.reporting.page import write_report
from vidtune.reporting.reading import read_runs
from vidtune.utils import console

# What a verb prints under --json.
Answer = dict[str, Any]

_DEFAULT_VERB = "train"
_INFO_TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")
_LONG_FLAGS = ("--help", "--version", "--json", "--config-dir", "--multirun", "--cfg", "--resolve", "--info")


def run(verb: str | None, arguments: list[str], answer: Answer) -> None:
    """Run a verb as one job or as a sweep, or print what its flags ask for. Without a verb, train.

    The result goes into `answer`, so that a sweep can report its jobs even if it then raises.
    """
    options = parse(verb, arguments)
    folders = outside_dirs(options.config_dir)
    if options.help:
        print(overview(folders) if verb is None else verb_help(verb, folders))
        return
    verb = verb or _DEFAULT_VERB
    overrides = hydra_overrides(options.overrides, folders)
    settings = hydra_settings(overrides)
    if options.cfg or options.info or options.resolve:
        _print_config(options, overrides)
        return
    if options.multirun or settings.mode == RunMode.MULTIRUN:
        check_sweep(overrides, settings)
        with explaining_interpolations():
            sweep(verb, functools.partial(start, verb, folders), overrides, settings, answer)
        return
    for text in overrides:
        if text.lstrip("+").startswith(("hydra/launcher", "hydra/sweeper")):
            raise UserError(f"{text} has an effect only in a sweep. Add --multirun.")
    # The config is checked before Hydra makes a folder for the run, so that a mistake leaves none behind.
    config = compose(*options.overrides, config_dirs=folders)
    if verb == "train" and config.run.dir is None and cluster.rank() == 0:
        answer |= _train_in_hydra_folder(overrides, folders)
    else:
        answer |= start(verb, folders, config)
    if "dir" in answer:
        show_samples(Path(answer["dir"]))


def start(verb: str, folders: list[Path], config: Config) -> Answer:
    """Run one job in child processes, and return its result."""
    if verb == "train":
        run = training.train(config, folders)
        return {"dir": str(run.dir), **run.result} if cluster.rank() == 0 else {}
    processes = process_count(config) if verb == "cache" else 1
    return launcher.run_job(verb, config, folders, processes=processes)


def parse(verb: str | None, arguments: list[str]) -> argparse.Namespace:
    """Parse a verb's flags and overrides, in any order. An unknown flag exits with status 2 and a suggestion."""
    parser = _parser(verb or _DEFAULT_VERB)
    _, unknown = parser.parse_known_intermixed_args(arguments)
    for argument in unknown:
        if argument.startswith("-"):
            near = difflib.get_close_matches(argument.partition("=")[0], _LONG_FLAGS, n=1, cutoff=0.85)
            advice = f"Did you mean {near[0]}?" if near else flag_advice(argument)
            parser.error(f"unrecognized flag {argument}. {advice}")
    return parser.parse_intermixed_args(arguments)


def verb_help(verb: str, folders: list[Path]) -> str:
    """Return the text of `vidtune VERB --help`. It also lists the group options in `folders`."""
    parser = _parser(verb)
    parser.epilog = f"{describe_groups(folders)}\n\n{parser.epilog}"
    return parser.format_help().rstrip()


def _parser(verb: str) -> argparse.ArgumentParser:
    # The help lists the options in each --config-dir, so it can be printed only after all flags are parsed.
    parser = verb_parser(verb, usage="%(prog)s [flags] [group=option] [key=value] ...", add_help=False)
    parser.add_argument(
        "overrides",
        nargs="*",
        help="a group's option, such as model=wan1_3b, or a key's value, such as optim.lr=2e-4",
    )
    parser.add_argument("--help", "-h", action="store_true", help="show this help message and exit")
    parser.add_argument(
        "--version",
        action="version",
        version=f"vidtune {importlib.metadata.version('vidtune')}",
        help="print vidtune's version and exit",
    )
    parser.add_argument(
        "--config-dir",
        "-cd",
        action="append",
        default=[],
        metavar="DIR",
        help="also take <group>/<option>.yaml files and model adapter modules from DIR; may be repeated",
    )
    parser.add_argument(
        "--multirun",
        "-m",
        action="store_true",
        help="sweep: run one job for each combination of comma-separated values; repeating the command finishes an "
        "interrupted training sweep",
    )
    # Of Hydra's other flags, only those that print are offered. The rest replace the root config or unpickle one.
    parser.add_argument(
        "--cfg",
        "-c",
        choices=["job", "hydra", "all"],
        help="print the job's config, Hydra's own settings or both, and exit",
    )
    parser.add_argument("--resolve", action="store_true", help="with --cfg, replace each ${...} with its value")
    parser.add_argument(
        "--info",
        "-i",
        nargs="?",
        const="all",
        metavar="TOPIC",
        help=f"print where Hydra looks for configs and what it composed, and exit; TOPIC is {', '.join(_INFO_TOPICS)}",
    )
    return parser


def _print_config(options: argparse.Namespace, overrides: list[str]) -> None:
    """Print what `--cfg` or `--info` asks for."""
    if options.cfg and options.info:
        raise UserError("--cfg and --info cannot be combined. Remove one.")
    if options.resolve and not options.cfg:
        raise UserError("--resolve has an effect only with --cfg. Add --cfg job.")
    for text in overrides:
        if parse_override(text).is_sweep_override():
            raise UserError(f"{text} gives several values, but only one job's config can be printed. Give one.")
    if options.info:
        require_choice("--info", options.info, _INFO_TOPICS)
        through_hydra(to_config, [f"--info={options.info}", *overrides])
    elif options.resolve:
        print(resolved_yaml(overrides, options.cfg), end="")
    else:
        through_hydra(to_config, [f"--cfg={options.cfg}", *overrides])


def _train_in_hydra_folder(overrides: list[str], folders: list[Path]) -> Answer:
    """Train a run that has no `run.dir`, in the new folder that Hydra makes for it at `hydra.run.dir`."""
    answer: Answer = {}
    errors: list[UserError] = []

    def job(composed: DictConfig) -> None:
        try:
            with console.muted():  # Its warnings were printed when it was checked.
                config = to_config(composed, overrides=overrides)
            config.run.dir = str(hydra_output_dir())
            answer.update(start("train", folders, config))
        except UserError as error:
            errors.append(error)  # If it passed through Hydra, Hydra would add a message of its own.

    through_hydra(job, overrides)
    if errors:
        raise errors[0]
    return answer


def show_samples(folder: Path) -> None:
    """Show a finished run's sample videos in the terminal and write its report, if it has any videos."""
    # The weights are safe by now, so a report that cannot be written does not make the job a failure.
    try:
        (run,) = read_runs([folder])
        if run.samples:
            preview.show(run)
            page = folder / "report.html"
            write_report([folder], page)
            console.say(f"\nBefore and after, with curves: {page.as_uri()}")
    except UserError as error:
        console.warn(f"no report was written. {error}")
