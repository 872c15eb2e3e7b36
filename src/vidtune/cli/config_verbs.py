"""The verbs that take overrides."""

import argparse
import contextlib
import functools
import importlib.metadata
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from vidtune.cli.help import usage
from vidtune.config.compose import compose, hydra_overrides, hydra_settings, through_hydra, to_config
from vidtune.config.schema import Config
from vidtune.config.search import outside_dirs
from vidtune.errors import UserError
from vidtune.launch import cluster, launcher
from vidtune.launch.sweep import sweep
from vidtune.reporting import preview
from vidtune.reporting.page import write_report
from vidtune.reporting.reading import read_runs
from vidtune.utils import console

Answer = dict[str, Any]


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="vidtune", usage="see `vidtune --help`", add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--help", "-h", action="store_true")
    parser.add_argument("--version", action="version", version=f"vidtune {importlib.metadata.version('vidtune')}")
    parser.add_argument("--config-dir", "-cd", action="append", default=[])
    parser.add_argument("--multirun", "-m", action="store_true")
    # Hydra's flags that only print. Its others swap the root config or unpickle one, and are not passed on.
    parser.add_argument("--cfg", "-c", choices=["job", "hydra", "all"])
    parser.add_argument("--resolve", action="store_true")
    parser.add_argument("--info", "-i", nargs="?", const="all")
    return parser.parse_intermixed_args(arguments)


def run(verb: str, arguments: list[str], answer: Answer) -> None:
    options = parse(arguments)
    folders = outside_dirs(options.config_dir)
    if options.help:
        print(usage(folders))
        return
    overrides = hydra_overrides(options.overrides, folders)
    shown = [f"--{name}={value}" for name in ("cfg", "info") if (value := getattr(options, name))]
    if shown or options.resolve:
        through_hydra(to_config, [*shown, *["--resolve"] * options.resolve, *overrides])
        return
    settings = hydra_settings(overrides)
    if options.multirun or settings.mode == RunMode.MULTIRUN:
        sweep(verb, functools.partial(start, verb, folders), overrides, settings, answer)
        return
    if unused := [text for text in overrides if text.lstrip("+").startswith(("hydra/launcher", "hydra/sweeper"))]:
        raise UserError(f"{unused[0]} has an effect only in a sweep. Add --multirun.")
    # Composing first means that a mistake is explained in our words, and leaves no folder behind.
    config = compose(*options.overrides, config_dirs=folders)
    if verb == "train" and config.run.dir is None and cluster.rank() == 0:
        answer |= _in_hydras_folder(overrides, folders)
    else:
        answer |= start(verb, folders, config)
    if "dir" in answer:
        _show_outcome(Path(answer["dir"]))


def start(verb: str, folders: list[Path], config: Config) -> Answer:
    if verb == "train":
        run = launcher.train(config, folders)
        return {"dir": str(run.dir), **run.result} if cluster.rank() == 0 else {}
    return launcher.run_job(verb, config, folders, processes=launcher.process_count(config) if verb == "cache" else 1)


def _show_outcome(folder: Path) -> None:
    # The weights are safe by now, and a page that cannot be written is no reason to call the job failed.
    with contextlib.suppress(UserError):
        (run,) = read_runs([folder])
        if run.samples:
            preview.show(run)
            write_report([folder], page := folder / "report.html")
            console.say(f"\nBefore and after, with curves: {page.as_uri()}")


def _in_hydras_folder(overrides: list[str], folders: list[Path]) -> Answer:
    answer: Answer = {}
    errors: list[UserError] = []

    def job(composed: DictConfig) -> None:
        try:
            config = to_config(composed)
            config.run.dir = HydraConfig.get().runtime.output_dir
            answer.update(start("train", folders, config))
        except UserError as error:
            errors.append(error)  # Hydra would show it with a traceback.

    through_hydra(job, overrides)
    if errors:
        raise errors[0]
    return answer
