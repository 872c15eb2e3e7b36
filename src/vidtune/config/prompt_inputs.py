"""The files that give sample prompts their named inputs, such as a control video.

They are in `validation.inputs`, and under `inputs` in each table of `validation.prompt_settings`. Only the model's
adapter knows which names there are, so the job checks those, and reads the files.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from vidtune.config.schema import ValidationConfig
from vidtune.errors import UserError
from vidtune.utils.files import absolute_path

# What one video is given as one input: a file or a folder, or a list of images.
InputFiles = str | list[str]


def is_input_files(value: Any) -> bool:
    """Return whether a value is a path, or a list of paths."""
    paths = value if isinstance(value, list | tuple) else [value]
    return bool(paths) and all(isinstance(path, str | Path) and str(path).strip() for path in paths)


def paths_in(files: InputFiles) -> list[str]:
    """Return one input's paths as a list."""
    return [files] if isinstance(files, str) else files


def checked_files(value: Any, where: str) -> InputFiles:
    """Return one input's paths as absolute ones, or raise UserError that begins with `where`."""
    if not is_input_files(value):
        raise UserError(f"{where} must be the path of a file, or a list of images, and is {value!r}.")
    if isinstance(value, list | tuple):
        return [str(absolute_path(str(path))) for path in value]
    return str(absolute_path(str(value)))


def files_by_input(given: Any, where: str) -> dict[str, list[InputFiles]]:
    """Return a table such as `validation.inputs` with a list for each name, which has an entry for each video.

    A single path stands for a list of one. Null or an empty list removes the input.
    """
    table = {}
    for name, value in given.items():
        entries = [] if value is None else value if isinstance(value, list | tuple) else [value]
        if entries:
            table[str(name)] = [checked_files(entry, f"{where}{name}") for entry in entries]
    return table


def parse_assignments(assignments: Iterable[str], flag: str) -> dict[str, list[InputFiles]]:
    """Return the files in arguments such as `control=pose.mp4`, by name. `flag` is the flag that they followed."""
    given: dict[str, list[str]] = {}
    for assignment in assignments:
        name, _, path = assignment.partition("=")
        if not (name.strip().isidentifier() and path.strip()):
            raise UserError(f"{flag} {assignment} needs a name and a file, as in {flag} control=pose.mp4.")
        given.setdefault(name.strip(), []).append(path.strip())
    return files_by_input(given, f"{flag} ")


def with_input_flags(message: str) -> str:
    """Return a message with `--input NAME=FILE` in place of each `validation.inputs.NAME`."""
    return re.sub(r"validation\.inputs\.(\w+)", r"--input \1=FILE", message)


def resolve_inputs(validation: ValidationConfig) -> None:
    """Check `validation.inputs`, and give it a list of absolute paths for each name, in place."""
    validation.inputs = files_by_input(validation.inputs, "validation.inputs.")
    for name, entries in validation.inputs.items():
        for path in (path for files in entries for path in paths_in(files)):
            if not Path(path).exists():
                raise UserError(f"validation.inputs.{name}: {path} does not exist. Correct the path.")
