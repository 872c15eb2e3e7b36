"""Keeps the text in an override as it was typed.

Hydra reads `1.10` as a number before it knows that the key takes text, and OmegaConf takes every `${...}` for an
interpolation. So such values are quoted and escaped here, before either sees them.
"""

import re
import shlex

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from vidtune.config.mistakes import split_optional
from vidtune.config.prompt_settings import NUMBERS
from vidtune.config.schema import KeySpec
from vidtune.config.values import literal

# The keys whose values are words for the text encoder. A `${...}` in them is text too.
PROSE_KEYS = ("data.trigger", "validation.prompts", "validation.negative_prompt")
# The keys that hold tables of mixed types, and the names of the numbers and flags in them. All the rest is text.
_NUMBERS_IN = {
    "data.inputs": (),
    "data.mix": ("weight", "source_fps", "prior"),
    "model.components": (),
    "model.loras": ("strength", "alpha"),
    "select.patterns": ("lr",),
    "select.modules": ("lr",),
    "validation.inputs": (),
    "validation.prompt_settings": NUMBERS,
}

# One value in an override, after its name if it is in a table. What lies between two matches is punctuation.
_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_UNQUOTED = r"""(?:\$\{[^}]*\}|\\[^$]|[^][{}(),'"])+"""
_VALUE = re.compile(rf"(?P<value>{_QUOTED}|{_UNQUOTED})", re.DOTALL)
_VALUE_IN_TABLE = re.compile(rf"(?:\s*(?P<name>\w+)\s*:\s*)?{_VALUE.pattern}", re.DOTALL)
# A prompt may refer to the trigger word. Any other `${` is to be escaped, unless it has been already.
_OPENING = re.compile(r"(?<!\\)((?:\\\\)*)\$\{(?!data\.trigger\})")


def keep_as_text(key: str, spec: KeySpec, written: str) -> str:
    """Return what follows the `=` of an override, with its texts protected. Doing this twice changes nothing more.

    Args:
        key: The override's key, which is `spec`'s own or reaches inside it, as `data.mix.0.trigger` does.
        spec: The schema's key.
        written: A value, a list or a sweep's choices, which Hydra's grammar accepts.
    """
    numbers = _NUMBERS_IN.get(spec.name)
    if numbers is None and (spec.choices or split_optional(spec.type)[0] not in (str, list[str])):
        return written

    def protect(match: re.Match[str]) -> str:
        name = match.groupdict().get("name") or key.rpartition(".")[2]
        if name in (numbers or ()) or not match["value"].strip():
            return match[0]
        is_prose = spec.name in PROSE_KEYS or name in ("trigger", "negative_prompt")
        return match[0].removesuffix(match["value"]) + _as_text(match["value"], is_prose)

    return (_VALUE_IN_TABLE if numbers is not None and "{" in written else _VALUE).sub(protect, written)


def quoted(text: str) -> str:
    """Return a text as Hydra's grammar takes it, which allows few characters outside quotes."""
    return text if re.fullmatch(r"[\w./-]+", text, re.ASCII) else QuotedString(text, Quote.double).with_quotes()


def shell_override(key: str, path: object) -> str:
    """Return what to type in a shell to set `key` to a path. The shell and Hydra each need their own quotes."""
    return shlex.quote(f"{key}={quoted(literal(str(path)))}")


def _as_text(written: str, is_prose: bool) -> str:
    """Quote one value if it would not otherwise arrive as it was written. Null is left alone."""
    try:
        value = OverridesParser.create().parse_override(f"key={written}").value()
    except HydraException:
        return written  # This is no value, but an argument of a sweep's function, such as `reverse=true`.
    text = value if isinstance(value, str) else written.strip()
    if is_prose:
        text = _OPENING.sub(r"\1\1\\${", text)
    # A sweep's folder is named after its overrides, so a value that needs no change must keep its spelling.
    if value is None or text == str(value):
        return written
    return QuotedString(text, Quote.single).with_quotes()
