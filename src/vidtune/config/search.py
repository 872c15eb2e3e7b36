"""Where configs come from: the package, `--config-dir` folders and installed plugins."""

import importlib.metadata
import importlib.util
from collections.abc import Iterable
from pathlib import Path

from vidtune.errors import UserError

PLUGIN_ENTRY_POINT = "vidtune.plugins"

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries conf/ inside the package; a checkout has it at the top.
BUILT_IN = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"


def plugin_packages() -> list[str]:
    return sorted({entry.module for entry in importlib.metadata.entry_points(group=PLUGIN_ENTRY_POINT)})


def outside_dirs(config_dirs: Iterable[str | Path]) -> list[Path]:
    """The user's folders, then each plugin's package folder. Both hold `<group>/<option>.yaml`."""
    folders = [Path(folder).expanduser().absolute() for folder in config_dirs]
    for folder in folders:
        if not folder.is_dir():
            raise UserError(f"--config-dir {folder} is not a folder.")
    for package in plugin_packages():
        if spec := importlib.util.find_spec(package):
            folders += map(Path, spec.submodule_search_locations or ())
    return list(dict.fromkeys(folders))


def group_options(folders: Iterable[Path] = ()) -> dict[str, dict[str, Path]]:
    """The file of each option of each group."""
    groups: dict[str, dict[str, Path]] = {path.name: {} for path in sorted(BUILT_IN.iterdir()) if path.is_dir()}
    for folder in (BUILT_IN, *folders):
        for group, options in groups.items():
            for path in sorted((folder / group).glob("*.yaml")):
                # Hydra would take the first and say nothing.
                if options.setdefault(path.stem, path) != path:
                    raise UserError(f"{path} has the same name as {options[path.stem]}, which would win. Rename it.")
    return groups
