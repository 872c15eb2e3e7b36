"""Parses the regular expressions in `select.patterns`, `select.modules` and `select.exclude`."""

import math
import re
from dataclasses import dataclass
from typing import Any

from vidtune.errors import UserError


@dataclass(frozen=True)
class Rule:
    """One entry of a list of patterns: the names that it selects, and their learning rate if it is not `optim.lr`."""

    pattern: str
    lr: float | None = None
    exclude: tuple[str, ...] = ()

    def matches(self, name: str) -> bool:
        """Whether the pattern occurs anywhere in a parameter's or a module's name, and no exclusion does."""
        return bool(re.search(self.pattern, name)) and not any(re.search(other, name) for other in self.exclude)


def parse_rules(key: str, entries: list[Any]) -> list[Rule]:
    """Parse the entries of the config key `key`, and raise UserError for one that is malformed.

    An entry is a regular expression, or a mapping with a `pattern` and optionally an `lr` and an `exclude`.
    """
    return [_parse_rule(key, entry) for entry in entries]


def _parse_rule(key: str, entry: Any) -> Rule:
    if not isinstance(entry, dict):
        entry = {"pattern": entry}
    if "pattern" not in entry or set(entry) - {"pattern", "lr", "exclude"}:
        raise UserError(f"{key} holds {entry}. Write a pattern, or {{pattern:attn1,lr:1e-4,exclude:[bias]}}.")
    lr = entry.get("lr")
    if lr is not None and (type(lr) not in (int, float) or not 0 < lr < math.inf):
        raise UserError(f"{key} holds lr={lr}. A learning rate is a number above 0.")
    exclusions = entry.get("exclude", [])
    if not isinstance(exclusions, list):
        exclusions = [exclusions]
    return Rule(_checked_regex(key, entry["pattern"]), lr, tuple(_checked_regex(key, other) for other in exclusions))


def _checked_regex(key: str, pattern: Any) -> str:
    if not isinstance(pattern, str) or not pattern:
        raise UserError(f"{key} holds {pattern!r}, which is not a pattern. Quote it: \"{key}=['blocks\\.(0|1)\\.']\".")
    try:
        re.compile(pattern)
    except re.error as error:
        raise UserError(f"{key} holds '{pattern}', which is not a regular expression: {error}.") from error
    return pattern
