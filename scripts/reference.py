"""Writes docs/reference.md from the config schema, which has each key's type, default, help and accepted values."""

import dataclasses
import inspect
import json
import typing
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from vidtune.config.mistakes import split_optional
from vidtune.config.ranges import describe_limit
from vidtune.config.schema import KEYS, Config, KeySpec
from vidtune.config.search import group_options

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"

_INTRODUCTION = """# Config reference

<!-- Generated from src/vidtune/config/schema.py. Edit that file, and run `make reference`. -->

This page lists every config key. Set one with `key=value`, and choose a group's option with `group=option`, as
[Configuration](config.md) explains. The defaults below are the schema's, and an option such as `model=svd` replaces
some of them. To see the values that a command would use, run:

    vidtune --cfg job --resolve model=svd

Every number has an upper limit, which is far above real use and is there to catch a slip before any work starts. Where
negative numbers are allowed, the limit is on their size. The flags of `vidtune sample` have the limits of the
`validation` keys that they replace.
"""
# The page of the manual that explains each section.
_GUIDES = {
    "model": "[Models](models.md)",
    "select": "[Selection and precision](selection-and-precision.md)",
    "precision": "[Selection and precision](selection-and-precision.md)",
    "strategy": "[Distributed training](distributed.md)",
    "data": "[Data](data.md)",
    "objective": "[Configuration](config.md)",
    "train": "[Configuration](config.md)",
    "optim": "[Configuration](config.md)",
    "memory": "[Memory](memory.md)",
    "speed": "[Speed](speed.md)",
    "hardware": "[Memory](memory.md)",
    "checkpoint": "[Runs and checkpoints](runs.md)",
    "guards": "[Runs and checkpoints](runs.md)",
    "ema": "[Runs and checkpoints](runs.md)",
    "validation": "[Validation and tracking](validation.md)",
    "logger": "[Validation and tracking](validation.md)",
    "run": "[Runs and checkpoints](runs.md)",
    "loss": "[Your own method](extending.md)",
    "callbacks": "[Your own method](extending.md)",
}


def reference() -> str:
    """Return the text of the page."""
    lines = [_INTRODUCTION, "| Group | Options |", "|---|---|"]
    lines += [f"| `{group}=` | {_code_list(options)} |" for group, options in group_options().items()]
    for section in dataclasses.fields(Config):
        lines += ["", f"## {section.name}", ""]
        if dataclasses.is_dataclass(section.type):
            lines.append(inspect.getdoc(section.type) or "")
        lines += [f"See {_GUIDES[section.name]}.", ""]
        lines += ["| Key | Values | Default | Meaning |", "|---|---|---|---|"]
        for spec in KEYS.values():
            if spec.name.partition(".")[0] == section.name:
                lines.append(f"| `{spec.name}` | {_values(spec)} | `{_default(spec)}` | {spec.help} |")
    return "\n".join(lines) + "\n"


def _values(spec: KeySpec) -> str:
    kind, optional = split_optional(spec.type)
    if spec.choices:
        text = _code_list(spec.choices)
        if spec.or_class:
            text += ", or a class path"
    elif spec.range and kind in (bool, int, float):
        text = f"{_type_name(kind)}, {spec.range.description}"
    else:
        text = _type_name(kind)
    if spec.limit:
        text += f", {'' if kind in (int, float) else 'each number '}up to {describe_limit(spec.limit)}"
    return f"{text}, or null" if optional else text


def _type_name(kind: Any) -> str:
    container = typing.get_origin(kind)
    if container is None:
        return kind.__name__.lower()
    item = typing.get_args(kind)[-1]
    return container.__name__ if item is Any else f"{container.__name__} of {item.__name__}"


def _default(spec: KeySpec) -> str:
    if spec.default and isinstance(spec.default, str):
        return spec.default
    return json.dumps(spec.default)


def _code_list(options: Iterable[str]) -> str:
    return ", ".join(f"`{option}`" for option in options)


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
