"""Errors that a user can mend. They are shown as a few lines, without a traceback."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class UserError(Exception):
    """Names the key or file, the value and the way out."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, or all of them when none is near."""
    options = sorted(choices)
    near = difflib.get_close_matches(word, options, n=1)
    if near:
        return f"Did you mean {near[0]}?"
    return f"Choose from: {', '.join(options)}." if options else "There are none to choose from."


def require_choice(key: str, value: object, choices: Iterable[str]) -> None:
    options = list(choices)
    if value not in options:
        raise UserError(f"{key}={value} is not known. {suggest(str(value), options)}")


def out_of_memory(what: str, activity: str, host: bool) -> str:
    """`activity` is what the job was doing, if that is known."""
    offloading = "\nOffloading, the encoders and checkpoint.background_gib take host memory too." if host else ""
    return (
        f"{what}{f', while {activity}' if activity else ''}.\n"
        "`vidtune plan` shows where the memory goes, and strategy=auto finds settings that fit.\n"
        f"By hand: train.micro_batch=1, select=lora, precision=fp8, or a smaller data.size or data.frames.{offloading}"
    )


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{extra} needs {module}, which did not import ({error}).\n"
            f"Install it with `pip install {module.partition('.')[0]}`, or as vidtune's [{extra}] extra."
        ) from error
