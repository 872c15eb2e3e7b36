"""Finds the YAML files of the config groups, in the package, in `--config-dir` folders and in installed plugins."""

import importlib.metadata
import importlib.util
from collections.abc import Iterable
from pathlib import Path

from vidtune.errors import UserError

PLUGIN_ENTRY_POINT = "vidtune.plugins"

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries conf/ inside the package, and a checkout has it at the top.
BUILT_IN = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"


def group_options(folders: Iterable[Path] = ()) -> dict[str, dict[str, Path]]:
    """Return the YAML file of each option of each group, as `{group: {option: path}}`.

    `folders` can add options to the built-in groups. Two files with the same name are refused, because Hydra would
    silently take the first.
    """
    groups: dict[str, dict[str, Path]] = {path.name: {} for path in sorted(BUILT_IN.iterdir()) if path.is_dir()}
    for folder in (BUILT_IN, *folders):
        for group, options in groups.items():
            for path in sorted((folder / group).glob("*.yaml")):
                first = options.setdefault(path.stem, path)
                if first != path:
                    raise UserError(f"{path} has the same name as {first}, which would win. Rename it.")
    return groups


def outside_dirs(config_dirs: Iterable[str | Path]) -> list[Path]:
    """Return the user's folders and then each plugin's package folder. Both hold `<group>/<option>.yaml` files."""
    folders = [Path(folder).expanduser().absolute() for folder in config_dirs]
    for folder in folders:
        if not folder.is_dir():
            raise UserError(f"--config-dir {folder} is not a folder.")
    for package in plugin_packages():
        spec = importlib.util.find_spec(package)
        if spec and spec.submodule_search_locations:
            folders += map(Path, spec.submodule_search_locations)
    return list(dict.fromkeys(folders))


def plugin_packages() -> list[str]:
    """Return the names of the installed packages that declare the `vidtune.plugins` entry point."""
    return sorted({entry.module for entry in importlib.metadata.entry_points(group=PLUGIN_ENTRY_POINT)})


def bundled_pipelines() -> list[str]:
    """Return the architectures whose pretrained weights ship inside the package, and so need no `model.path`."""
    return sorted(index.parent.name for index in _PACKAGE.glob("models/*/model_index.json"))
