"""Builds a checked config from overrides and YAML files, with Hydra. No error of Hydra's own reaches the user."""

import contextlib
import itertools
import math
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Glob, Override, RangeSweep
from hydra.errors import CompactHydraException, ConfigCompositionException, InstantiationException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import GrammarParseError, InterpolationResolutionError, MissingMandatoryValue

from vidtune.config.diagnosis import diagnose, search_folders
from vidtune.config.epochs import prefer_overridden_length
from vidtune.config.mistakes import as_override, unresolved
from vidtune.config.overrides import hydra_overrides, parse_override, values_of, warn_of_split_prompts
from vidtune.config.schema import Config
from vidtune.config.search import BUILT_IN, group_options, outside_dirs
from vidtune.config.validate import resolve_config
from vidtune.config.values import from_values, literal
from vidtune.errors import UserError
from vidtune.utils import console

MAX_SWEEP_JOBS = 100_000

ConfigStore.instance().store(name="schema", node=Config)


def compose(*overrides: str, config_dirs: Iterable[str | Path] = ()) -> Config:
    """Build and check the config of one job, from the same overrides as on the command line.

    For example, `compose("model=svd", "optim.lr=1e-4")`. No weights and no clips are read.

    Args:
        *overrides: Strings of the form `group=option` or `section.key=value`. They cannot sweep over several values.
        config_dirs: Folders with more `<group>/<option>.yaml` files, as with `--config-dir`.

    Returns:
        The config, with absolute paths, and with the defaults that depend on other keys filled in.

    Raises:
        UserError: If a key is unknown, a value is invalid, or a setting conflicts with another or has no effect.
    """
    arguments = hydra_overrides(overrides, outside_dirs(config_dirs))
    warn_of_split_prompts(overrides)
    return to_config(compose_unresolved(arguments), overrides=arguments)


def to_config(composed: DictConfig, skip: Collection[str] = (), overrides: Iterable[str] = ()) -> Config:
    """Resolve the interpolations in what Hydra composed from `overrides`, and return it as `resolve_config` does."""
    config = from_values(_resolved_values(composed))
    given = {override.key_or_group: override.value() for override in map(parse_override, overrides)}
    prefer_overridden_length(config.train, [key for key, value in given.items() if value is not None])
    lr = config.optim.lr
    config = resolve_config(config, skip)
    if "optim.lr" in given and config.optim.lr != lr:
        console.warn(
            f"optim.lr={lr:g} is replaced by {config.optim.lr:g}, since Prodigy finds the learning rate itself and "
            "multiplies it by optim.lr. To make it more careful, lower optim.options.d_coef."
        )
    return config


def hydra_settings(arguments: Sequence[str]) -> DictConfig:
    """Return the `hydra` node that all jobs of a command share. `arguments` come from `hydra_overrides`."""
    return compose_unresolved(_fixed(arguments), with_hydra=True).hydra


def resolved_yaml(arguments: Sequence[str], part: str) -> str:
    """Return what `--cfg PART --resolve` prints, where `part` is "job", "hydra" or "all".

    Hydra's own printing resolves the config in place, and so takes a `${` in someone's text for a second interpolation.
    """
    composed = compose_unresolved(arguments, with_hydra=True)
    # Hydra stores these, which hold paths and the command line, without escaping them.
    written = {name: _as_written(composed.hydra[name]) for name in ("runtime", "searchpath", "overrides")}
    composed.hydra.merge_with(literal(written))
    HydraConfig.instance().set_config(composed)
    names = [name for name in composed if part == "all" or (name == "hydra") == (part == "hydra")]
    with explaining_interpolations():
        values = {name: OmegaConf.to_container(composed[name], resolve=True, enum_to_str=True) for name in names}
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def hydra_output_dir() -> Path:
    """Return the folder that Hydra has made for the current job."""
    # Hydra stores the path without escaping it, so a `${` in the working folder's name must not be resolved.
    return Path(_as_written(HydraConfig.get().runtime)["output_dir"])


def check_sweep(arguments: Sequence[str], settings: DictConfig) -> None:
    """Raise UserError for a mistake that would stop Hydra from composing the jobs of a sweep.

    `hydra_overrides` has checked the keys and values on the command line. That leaves the files of the options that are
    swept, and the overrides in `hydra.sweeper.params`, which a recipe can hold. `settings` is from `hydra_settings`.
    """
    folders = search_folders(arguments)
    groups = group_options(folders)
    sweeper: Any = OmegaConf.to_container(settings.sweeper)
    params = [f"{key}={value}" for key, value in (sweeper.get("params") or {}).items()]
    hydra_overrides(params, folders)
    warn_of_split_prompts(arguments)
    if sweeper["_target_"].endswith(".BasicSweeper"):
        _check_grid_size([*params, *arguments], groups)
    # Overrides of single keys are left out, because they can depend on an option of another swept group.
    fixed_groups = []
    for text in _fixed(arguments):
        key = parse_override(text).key_or_group
        if key in groups or key.startswith("hydra/"):
            fixed_groups.append(text)
    for override in map(parse_override, [*params, *arguments]):
        if override.is_interval_sweep() and sweeper["_target_"].endswith(".BasicSweeper"):
            raise UserError(
                f"{override.input_line} is an interval, which a grid cannot cover. "
                "List the values, as in optim.lr=1e-4,1e-3, or add hydra/sweeper=optuna."
            )
        group = override.key_or_group
        if group not in groups or not override.is_sweep_override():
            continue
        options = values_of(override)
        if options and isinstance(options[0], Glob):
            options = options[0].filter(list(groups[group]))
        for option in options:
            if not groups[group][as_override(option)].is_relative_to(BUILT_IN):
                compose_unresolved(hydra_overrides([*fixed_groups, f"{group}={option}"], folders))


def through_hydra(task: Callable[[DictConfig], object], arguments: Sequence[str]) -> None:
    """Run `task` under Hydra's own command line, and so with its launchers, sweepers and callbacks.

    `arguments` are Hydra's flags followed by the result of `hydra_overrides`. They replace `sys.argv`.
    """

    # Hydra reads the name and the module of its task, so that must be a plain function.
    def job(composed: DictConfig) -> object:
        return task(composed)

    sys.argv[1:] = arguments
    overrides = [text for text in arguments if not text.startswith("-")]
    try:
        with _hydra_errors_raised():
            hydra.main(config_path=str(BUILT_IN), config_name="config", version_base="1.3")(job)()
    except (InterpolationResolutionError, MissingMandatoryValue) as error:
        raise unresolved(error) from error
    except ConfigCompositionException as error:
        raise diagnose(error, overrides, _compose_with_hydra, is_sweep="--multirun" in arguments) from error
    except InstantiationException as error:
        raise UserError(
            f"The hydra.* settings do not describe a working launcher, sweeper or callback: {error.__cause__ or error}"
        ) from error
    except CompactHydraException as error:
        # A task or a launcher raises this to end a sweep with a message of its own.
        print(error, file=sys.stderr)
        sys.exit(1)


@contextlib.contextmanager
def explaining_interpolations() -> Iterator[None]:
    """Turn OmegaConf's error for a `${...}` or a `???` that it cannot resolve into a UserError."""
    try:
        yield
    except (InterpolationResolutionError, MissingMandatoryValue) as error:
        raise unresolved(error) from error


def _check_grid_size(arguments: Sequence[str], groups: Mapping[str, Collection[str]]) -> None:
    """Refuse a grid of too many jobs, since Hydra lists them all before it starts the first."""

    def count(override: Override) -> int:
        value = override.value()
        if isinstance(value, Glob):
            return len(value.filter(list(groups[override.key_or_group])))
        if isinstance(value, RangeSweep):
            return sum(1 for _ in itertools.islice(value.range(), MAX_SWEEP_JOBS + 1))
        return len(values_of(override))

    # Of several overrides of one key, the last one wins.
    counts = {override.key_or_group: count(override) for override in map(parse_override, arguments)}
    if math.prod(counts.values()) > MAX_SWEEP_JOBS:
        raise UserError(
            f"This sweep has more than the limit of {MAX_SWEEP_JOBS:,} jobs. "
            f"Give {max(counts, key=counts.__getitem__)} fewer values, or add hydra/sweeper=optuna."
        )


def _as_written(node: Any) -> Any:
    """Return the plain values of a part of the config, without resolving its interpolations."""
    return OmegaConf.to_container(node)


def _require_usable_working_folder() -> None:
    """Refuse a working folder whose name Hydra cannot store, because it looks like a malformed interpolation."""
    try:
        OmegaConf.create([str(Path.cwd())])
    except GrammarParseError as error:
        raise UserError(
            f"Hydra cannot work in {Path.cwd()}, because of the ${{ in its name. Run vidtune from another folder."
        ) from error


def _resolved_values(composed: DictConfig) -> Any:
    with explaining_interpolations():
        return OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)


def _fixed(arguments: Sequence[str]) -> list[str]:
    """Return the overrides that are not swept."""
    return [text for text in arguments if not parse_override(text).is_sweep_override()]


def compose_unresolved(arguments: Sequence[str], with_hydra: bool = False) -> DictConfig:
    """Return what Hydra composes from the result of `hydra_overrides`, with its interpolations still in place."""
    _require_usable_working_folder()
    with hydra.initialize_config_dir(str(BUILT_IN), version_base="1.3"):
        try:
            return hydra.compose("config", list(arguments), return_hydra_config=with_hydra)
        except Exception as error:  # Besides its own errors, Hydra raises ValueError, TypeError and others.
            failure = error
    raise diagnose(failure, arguments, _compose_with_hydra) from failure


def _compose_with_hydra(arguments: Sequence[str]) -> DictConfig:
    """Compose a config with its `hydra` node, and let Hydra's errors through."""
    with hydra.initialize_config_dir(str(BUILT_IN), version_base="1.3"):
        return hydra.compose("config", list(arguments), return_hydra_config=True)


@contextlib.contextmanager
def _hydra_errors_raised() -> Iterator[None]:
    """Make Hydra's command line raise its errors. Otherwise it prints them in its own words and exits."""
    before = os.environ.get("HYDRA_FULL_ERROR")
    os.environ["HYDRA_FULL_ERROR"] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ["HYDRA_FULL_ERROR"]
        else:
            os.environ["HYDRA_FULL_ERROR"] = before
