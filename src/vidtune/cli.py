"""The command line. It settles the config and hands each job to `launch`, without importing torch."""

import argparse
import importlib.metadata
import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import CompactHydraException
from hydra.types import RunMode
from omegaconf import DictConfig

from vidtune import cluster, launch
from vidtune.config.compose import compose, hydra_overrides, parse_override, to_config
from vidtune.config.schema import Config
from vidtune.config.search import BUILT_IN, outside_dirs, plugin_packages
from vidtune.errors import UserError, suggest
from vidtune.processes import Interrupted
from vidtune.runs import Run
from vidtune.usage import VERBS, usage

Answer = dict[str, Any]


def main() -> None:
    arguments = [argument for argument in sys.argv[1:] if argument != "--json"]
    with _answering(as_json="--json" in sys.argv) as answer:
        try:
            verb, arguments = _split_verb(arguments)
            if verb == "export":
                answer |= _export(arguments)
            else:
                _composed(verb, arguments, answer)
        except UserError as error:
            answer["error"] = str(error)
            cluster.report(str(error))
            sys.exit(1)
        except Interrupted as stop:
            answer["error"] = str(stop)
            print(stop, file=sys.stderr)
            sys.exit(stop.exit_code)


@contextmanager
def _answering(as_json: bool) -> Iterator[Answer]:
    """With --json, all that this process and its children print goes to standard error, except the answer."""
    answer: Answer = {}
    if not as_json:
        yield answer
        return
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as output:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        try:
            yield answer
        finally:
            if cluster.rank() == 0:
                print(json.dumps(answer), file=output)


def _split_verb(arguments: list[str]) -> tuple[str, list[str]]:
    if not arguments or "=" in arguments[0] or arguments[0].startswith(("-", "~")):
        return "train", arguments
    if arguments[0] not in VERBS:
        raise UserError(f"{arguments[0]} is not a verb or a key=value override. {suggest(arguments[0], VERBS)}")
    return arguments[0], arguments[1:]


def _composed(verb: str, arguments: list[str], answer: Answer) -> None:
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
    options = parser.parse_intermixed_args(arguments)
    folders = outside_dirs(options.config_dir)
    if options.help:
        print(usage(folders))
        return
    overrides = hydra_overrides(options.overrides, folders)
    shown = [f"--{name}={value}" for name in ("cfg", "info") if (value := getattr(options, name))]
    if shown or options.resolve:
        _through_hydra(verb, folders, answer, [*shown, *["--resolve"] * options.resolve, *overrides])
    elif options.multirun:
        if cluster.under_launcher():
            raise UserError("A sweep starts its own processes. Run it without torchrun or `accelerate launch`.")
        _refuse_shared_folder(options.overrides)
        _through_hydra(verb, folders, answer, ["--multirun", *overrides])
    else:
        # Composing first means that a mistake is explained in our words, and leaves no folder behind.
        config = compose(*options.overrides, config_dirs=folders)
        if verb == "train" and config.run.dir is None and cluster.rank() == 0:
            _through_hydra(verb, folders, answer, overrides)
        else:
            answer |= _start(verb, config, folders)


def _refuse_shared_folder(overrides: Sequence[str]) -> None:
    for text in overrides:
        override = parse_override(text)
        if override.key_or_group == "run.dir" and not override.is_sweep_override() and "${" not in text:
            raise UserError(f"{text} would put every job of the sweep in one folder. Use hydra.sweep.dir instead.")


def _through_hydra(verb: str, folders: list[Path], answer: Answer, arguments: list[str]) -> None:
    def job(composed: DictConfig) -> None:
        sweeping = HydraConfig.get().mode == RunMode.MULTIRUN
        own: Answer = {} if sweeping else answer
        if sweeping:
            answer.setdefault("jobs", []).append(own)
        try:
            config = to_config(composed)
            config.run.dir = config.run.dir or HydraConfig.get().runtime.output_dir
            own |= _start(verb, config, folders)
        except UserError as error:
            own["error"] = str(error)
            cluster.report(str(error))
            if not sweeping:
                sys.exit(1)
            # An exception lets the sweep go on, and Hydra shows this class without a traceback.
            raise CompactHydraException("At least one job of the sweep failed; its error is above.") from None

    sys.argv[1:] = arguments
    hydra.main(config_path=str(BUILT_IN), config_name="config", version_base="1.3")(job)()


def _start(verb: str, config: Config, folders: list[Path]) -> Answer:
    if verb == "train":
        run = launch.train(config, folders)
        return {"dir": str(run.dir), **run.result} if cluster.rank() == 0 else {}
    return launch.run_job(verb, config, folders, processes=launch.process_count(config) if verb == "cache" else 1)


def _export(arguments: list[str]) -> Answer:
    parser = argparse.ArgumentParser(prog="vidtune export", description="Write weights from a run's checkpoint.")
    parser.add_argument("run", type=Path, help="a run folder (its last checkpoint is used), or one checkpoint in it")
    parser.add_argument(
        "--format",
        choices=["diffusers", "merged", "comfyui"],
        help="diffusers: a LoRA file, or a pipeline if there is no LoRA; merged: always a pipeline; "
        "comfyui: one file with Wan's original key names (default: what training writes)",
    )
    parser.add_argument("--out", type=Path, help="a new folder (default: export or export-FORMAT in the run folder)")
    parser.add_argument("--config-dir", action="append", default=[], help="where the run's own adapter module is")
    options = parser.parse_args(arguments)
    target = options.run.expanduser().absolute()
    one_checkpoint = target.parent.name == "checkpoints" and target.name.startswith("step-")
    run = Run(target.parents[1] if one_checkpoint else target)
    config = run.config
    _require_trusted(config.model.adapter, options.config_dir)
    if not run.checkpoints:
        raise UserError(f"{run.dir} has no checkpoint to export: its job stopped before the first one.")
    out = options.out or run.dir / (f"export-{options.format}" if options.format else "export")
    return launch.run_job(
        "export",
        config,
        options.config_dir,
        checkpoint=str(target if one_checkpoint else run.checkpoints[-1]),
        format=options.format,
        out=str(out.expanduser().absolute()),
    )


def _require_trusted(adapter: str, config_dirs: Sequence[str]) -> None:
    """Importing a module runs it, and a run folder may come from anyone."""
    packages = ("vidtune.models", *plugin_packages())
    if not config_dirs and not adapter.startswith(tuple(f"{package}." for package in packages)):
        raise UserError(
            f"This run names the adapter {adapter}, which is neither built in nor an installed plugin.\n"
            "If you trust that code, add --config-dir with the folder that holds its module."
        )
