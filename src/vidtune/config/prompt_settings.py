"""The settings that a prompt may have of its own, which `validation.prompt_settings` holds."""

from typing import Any

from vidtune.config.prompt_inputs import checked_files
from vidtune.config.ranges import describe_limit, within_limit
from vidtune.config.schema import KEYS, ValidationConfig
from vidtune.errors import UserError, require_choice
from vidtune.utils.files import absolute_path

# Each setting, with the key of `validation` that it takes the place of for its prompt.
REPLACED_KEYS = {
    "height": "size",
    "width": "size",
    "frames": "frames",
    "seed": "seed",
    "inference_steps": "inference_steps",
    "guidance": "guidance",
    "negative_prompt": "negative_prompt",
    "image": "images",
    "inputs": "inputs",
}
# These inputs may also be written beside the settings, as in `{seed:7,control:pose.mp4}`.
_COMMON_INPUTS = ("control", "mask", "reference", "last_frame")
NUMBERS = ("height", "width", "frames", "seed", "inference_steps", "guidance")


def checked_setting(name: str, value: Any, where: str) -> Any:
    """Return a setting's value in its own type, or raise UserError that begins with `where`.

    A number may be given as text. It has the range and the limit of the key that it replaces.
    """
    if name == "inputs":
        if not isinstance(value, dict):
            raise UserError(f"{where} must be a table such as {{control:pose.mp4}}, and is {value}.")
        return {str(key): checked_files(files, f"{where}: {key}") for key, files in value.items()}
    if name not in NUMBERS:
        if not isinstance(value, str):
            raise UserError(f"{where} must be text, and is {value}.")
        return value
    spec = KEYS[f"validation.{REPLACED_KEYS[name]}"]
    assert spec.range
    is_side = name in ("height", "width")
    number = _number(str(value), whole=name != "guidance")
    if number is None or not spec.range.contains([number, number] if is_side else number):
        kind = "a number" if name == "guidance" else "a whole number"
        raise UserError(f"{where} must be {kind} that is {'above 0' if is_side else spec.range.description}: {value}")
    if spec.limit and not within_limit(number, spec.limit):
        raise UserError(f"{where} is past the limit of {describe_limit(spec.limit)}: {value}")
    return number


def resolve_prompt_settings(validation: ValidationConfig) -> None:
    """Check `validation.prompt_settings` and make the paths of its files absolute, in place."""
    tables = validation.prompt_settings
    if tables and (len(tables) != len(validation.prompts) or not all(isinstance(table, dict) for table in tables)):
        raise UserError(
            f"validation.prompt_settings needs a table for each of the {len(validation.prompts)} prompts, as in "
            '"validation.prompt_settings=[{seed:7},{}]". To remove the settings, give it [].'
        )
    for number, table in enumerate(tables, start=1):
        if isinstance(table.get("inputs", {}), dict) and (common := [name for name in _COMMON_INPUTS if name in table]):
            table["inputs"] = table.get("inputs", {}) | {name: table.pop(name) for name in common}
        for name, value in table.items():
            require_choice("validation.prompt_settings key", name, REPLACED_KEYS)
            table[name] = checked_setting(name, value, f"validation.prompt_settings: {name} of prompt {number}")
        if "image" in table:
            table["image"] = str(absolute_path(table["image"]))


def _number(text: str, whole: bool) -> float | None:
    try:
        # A large seed would lose digits as a float. Spreadsheets and pandas write other whole numbers as 17.0.
        number = int(text) if whole and text.strip().isdecimal() else float(text)
    except ValueError:
        return None
    if whole and isinstance(number, float):
        return int(number) if number.is_integer() and abs(number) < 10**9 else None
    return number
