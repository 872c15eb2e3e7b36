"""The entries of `select.patterns` and `select.modules`."""

import math
import re
from dataclasses import dataclass
from typing import Any

from vidtune.errors import UserError


@dataclass(frozen=True)
class Rule:
    pattern: str
    lr: float | None = None
    exclude: tuple[str, ...] = ()

    def matches(self, name: str) -> bool:
        return bool(re.search(self.pattern, name)) and not any(re.search(other, name) for other in self.exclude)


def parse_rules(key: str, entries: list[Any]) -> list[Rule]:
    """An entry is a pattern, or a mapping of `pattern` and optionally `lr` and `exclude`."""
    return [_parse(key, entry if isinstance(entry, dict) else {"pattern": entry}) for entry in entries]


def _parse(key: str, entry: dict[str, Any]) -> Rule:
    if "pattern" not in entry or set(entry) - {"pattern", "lr", "exclude"}:
        raise UserError(f"{key} holds {entry}. Write a pattern, or {{pattern:attn1,lr:1e-4,exclude:[bias]}}.")
    lr, exclude = entry.get("lr"), entry.get("exclude", [])
    if lr is not None and (type(lr) not in (int, float) or not 0 < lr < math.inf):
        raise UserError(f"{key} holds lr={lr}. A learning rate is a number above 0.")
    exclusions = exclude if isinstance(exclude, list) else [exclude]
    return Rule(_regex(key, entry["pattern"]), lr, tuple(_regex(key, other) for other in exclusions))


def _regex(key: str, pattern: Any) -> str:
    if not isinstance(pattern, str) or not pattern:
        raise UserError(f"{key} holds {pattern!r}, which is not a pattern. Quote it: \"{key}=['blocks\\.(0|1)\\.']\".")
    try:
        re.compile(pattern)
    except re.error as error:
        raise UserError(f"{key} holds '{pattern}', which is not a regular expression: {error}.") from error
    return pattern
