"""Applies overrides to the config that a run has stored, for `vidtune resume`, `export` and `sample`."""

import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path

import hydra
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from vidtune.config.automatic import checkpointing_is_auto
from vidtune.config.compose import compose_unresolved, to_config
from vidtune.config.overrides import (
    advice_on_commas,
    hydra_overrides,
    is_hydra_key,
    parse_override,
    warn_of_split_prompts,
)
from vidtune.config.schema import KEYS, SECTIONS, Config
from vidtune.config.search import BUILT_IN, group_options, outside_dirs
from vidtune.config.values import literal
from vidtune.config.yaml_files import read_yaml_values
from vidtune.errors import UserError

# The other groups say which model, weights and data a run has, and those cannot change.
_CHANGEABLE_GROUPS = ("strategy", "precision", "logger")


def override_stored(config: Config, overrides: Sequence[str], config_dirs: Iterable[str | Path] = ()) -> Config:
    """Return a checked copy of `config` with the overrides applied, and with every other key as it was.

    The overrides are written as for training. Choosing a group's option changes only the keys that the options of
    that group differ in, so `strategy=fsdp` keeps the run's `strategy.context_parallel`.

    Raises:
        UserError: If an override is invalid, gives several values, or chooses another model, selection or data source.
    """
    folders = outside_dirs(config_dirs)
    for text in overrides:
        _require_applicable(text)
    choices = [text for text in overrides if parse_override(text).key_or_group in _CHANGEABLE_GROUPS]
    settings = [text for text in overrides if text not in choices]

    values = dataclasses.asdict(config)
    if checkpointing_is_auto(config):
        values["memory"]["checkpointing"] = "auto"
    stored = OmegaConf.merge(OmegaConf.structured(Config), literal(values))
    assert isinstance(stored, DictConfig)
    if any(parse_override(text).key_or_group == "validation.prompts" for text in settings):
        stored.validation.prompt_settings = []  # They belong to the prompts that are replaced.
    warn_of_split_prompts(settings)
    if choices:
        _choose_options(stored, choices, folders)
    ConfigStore.instance().store(name="stored", node=stored)
    with hydra.initialize_config_dir(str(BUILT_IN), version_base="1.3"):
        try:
            composed = hydra.compose("stored", hydra_overrides(settings, []))
        except (HydraException, OmegaConfBaseException) as error:
            reason = str(error).partition("\n")[0]
            raise UserError(f"The overrides cannot be applied to the run's config: {reason}") from error
    # An export on another machine must not be refused for lack of the dataset. Training checks all sections again.
    overridden = {parse_override(text).key_or_group.partition(".")[0] for text in overrides}
    return to_config(composed, skip=set(SECTIONS) - overridden, overrides=settings)


def _require_applicable(text: str) -> None:
    override = parse_override(text)
    key = override.key_or_group
    if override.is_sweep_override():
        raise UserError(f"{text} gives several values, but a run has one config. Give one.{advice_on_commas(override)}")
    if is_hydra_key(key) or key == "run.dir":
        raise UserError(f"{text} has no effect on a run that is given by its folder. Remove it.")
    if key in group_options() and key not in _CHANGEABLE_GROUPS:
        raise UserError(f"{text} cannot be chosen for a run that has begun. Set single keys instead, or start anew.")


def _choose_options(stored: DictConfig, choices: Sequence[str], folders: Sequence[Path]) -> None:
    """Give `stored` the values of the chosen options, and undo those of the options that they replace."""
    default = compose_unresolved([])
    chosen = compose_unresolved(hydra_overrides(choices, folders))
    set_by_an_option = set()
    for text in choices:
        group = parse_override(text).key_or_group
        for path in group_options(folders)[group].values():
            set_by_an_option |= {f"{group}.{name}" for name in read_yaml_values(path) or {}}
    for key in KEYS:
        value = OmegaConf.select(chosen, key)
        # An option may also set keys through a file that it includes.
        if key in set_by_an_option or value != OmegaConf.select(default, key):
            OmegaConf.update(stored, key, value, merge=False)
