"""Reads the value in one cell of a manifest. In a CSV file every cell is text, even a number or a list."""

import ast
import json
import math
import re
from decimal import Decimal

from vidtune.data.sources.entry import captions_in

# How pandas, R, databases and people write that a cell is empty.
_NO_VALUE = frozenset(("", "nan", "none", "null", "na", "n/a", "#n/a", "<na>", "nat", "-", "[]", "{}"))
_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|None|null|nan|NaN""", re.DOTALL)
# Python and JSON put commas between the items of a list, and NumPy prints an array without them.
_LIST_OF_STRINGS = re.compile(rf"\[\s*+(?:(?:{_ITEM.pattern})\s*+,?\s*+)*+\]", re.DOTALL)
_NUMBER = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?", re.IGNORECASE)
# With three digits after it, a comma may also separate thousands.
_DECIMAL_COMMA = re.compile(r"0,\d+|\d+,(?:\d{1,2}|\d{4,})")


def is_blank(cell: object) -> bool:
    """Return whether a cell that should hold a number or a name holds none."""
    if isinstance(cell, str):
        return cell.strip().lower() in _NO_VALUE
    if isinstance(cell, float):
        return math.isnan(cell)
    return cell is None or cell in ([], {})


def number_in(cell: object) -> float:
    """Return the finite number in a cell, or raise `ValueError`."""
    if isinstance(cell, str | int | float | Decimal):
        text = str(cell).strip()
        if _DECIMAL_COMMA.fullmatch(text):
            text = text.replace(",", ".")
        if _NUMBER.fullmatch(text) and math.isfinite(number := float(text)):
            return number
    raise ValueError(cell)


def name_in(cell: object) -> str:
    """Return a cell as the name of a file or a group. Spreadsheets and pandas turn the name 17 into 17.0."""
    if isinstance(cell, bool) or not isinstance(cell, str | int | float):
        return ""
    if isinstance(cell, float) and math.isnan(cell):
        return ""
    return re.sub(r"^(\d+)\.0+$", r"\1", unquoted(str(cell).strip()))


def unquoted(text: str) -> str:
    """Drop one pair of quotes that encloses the whole text, which is left when a table was quoted twice."""
    if len(text) < 2 or not text[0] == text[-1] == '"':
        return text
    inner = text[1:-1]
    before, quote, _ = inner.partition('"')
    # In `"GO" beside "STOP"` the second quote closes the first, so the outer ones are no pair.
    return inner.strip() if not quote or before[-1:].isspace() else text


def list_in(cell: object) -> list[object] | None:
    """Return the items of a cell that holds a list, or the text of a list of strings. Otherwise return None."""
    if isinstance(cell, list):
        return cell
    if not isinstance(cell, str) or not _LIST_OF_STRINGS.fullmatch(cell.strip()):
        return None
    try:
        return [_string_literal(match[0]) for match in _ITEM.finditer(cell)]
    except (ValueError, SyntaxError):
        return None


def all_captions_in(cell: object) -> tuple[str, ...]:
    """Return the captions in a cell, as `captions_in` does, with the text of a list read as that list."""
    if isinstance(cell, str):
        cell = unquoted(cell.strip())
    items = list_in(cell)
    return captions_in(cell if items is None else items)


def quoted(cell: object) -> str:
    """Return the start of a cell in quotes, for a message."""
    return repr(str(cell)[:60])


def _string_literal(literal: str) -> str:
    """Return the text of one quoted string, with its escapes resolved. Nothing in it is run."""
    if literal[0] not in "'\"":
        return ""  # A missing item keeps its place, since lists in other columns may run parallel.
    try:
        return json.loads(literal, strict=False)
    except ValueError:
        return ast.literal_eval(literal.replace("\n", "\\n"))
