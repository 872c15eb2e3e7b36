"""Reads `validation.prompts_file`: lines of text with flags, or the JSON, TOML and CSV files of other trainers.

Every format is first turned into one record for each prompt, whose fields have the names that the file gives them.
"""

import csv
import io
import json
import math
import os
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from vidtune.config.prompt_inputs import InputFiles, is_input_files, paths_in
from vidtune.config.prompt_settings import checked_setting
from vidtune.errors import UserError
from vidtune.utils.text import Decoder

MAX_PROMPT_FILE_BYTES = 2**25

# What other trainers call the prompt and each setting, as a field or as a flag. Of two names, the earlier one wins.
_TEXT_NAMES = ("prompt", "caption", "text", "prompts", "captions")
_SETTING_NAMES = {
    "height": ("h", "height"),
    "width": ("w", "width"),
    "frames": ("f", "frames", "num_frames", "frame_count", "video_length"),
    "seed": ("d", "seed"),
    "inference_steps": ("s", "steps", "inference_steps", "num_inference_steps", "sample_steps"),
    "guidance": ("l", "cfg", "cfg_scale", "guidance", "guidance_scale"),
    "negative_prompt": ("n", "neg", "negative", "negative_prompt"),
    "image": ("i", "image", "image_path", "input_image", "ref", "ctrl_img", "video_path"),
}
# The same for the named inputs. Any other is given as `--input NAME=FILE`, or in a table called `inputs`.
_INPUT_NAMES = {
    "control": ("cn", "control", "control_video", "control_video_path", "control_path"),
    "mask": ("mask", "mask_path", "mask_video"),
    "reference": ("ci", "reference", "reference_image", "reference_images", "control_image_path"),
    "last_frame": ("ei", "last_frame", "last_image", "end_image", "end_image_path"),
}
# A file's name has an extension, and the path of a folder of frames has a slash and no spaces. A link is neither.
_LIKE_A_PATH = re.compile(r"""^(?!\w+://)(?:.*\w\.[A-Za-z]\w{2,3}["']?|\S*[/\\]\S*)$""")
# A line may have these flags several times.
_REPEATABLE = ("input", *_INPUT_NAMES["reference"])
_FLAG = re.compile(r"(?:^|\s)--([A-Za-z][\w-]*)(?:\s+|=|$)")
# Word processors turn the two hyphens of a flag into a dash.
_DASH_OF_A_FLAG = re.compile(r"(?<=\s)[\u2013\u2014](?=[whfdsl]\s+\d|n\s)")
_IMAGE_NAME = r".+\.(?i:png|jpe?g|webp|bmp)"
# CogVideo's SAT trainer puts the first frame after the prompt, as in "a kite rises@@kite.png".
_IMAGE_AFTER_PROMPT = re.compile(rf"@@({_IMAGE_NAME})$")

# Prompts that were copied from a chat or a web page may bring along the lines around a Markdown code block.
_CODE_FENCE = re.compile(r"^```\w*[ \t]*$", re.MULTILINE)

# Where a prompt is in its file, for messages, and its fields.
_Record = tuple[str, dict[str, Any]]


class PromptFile(NamedTuple):
    """The prompts in a file, the settings of each, and the names of the flags and fields that cannot be applied."""

    prompts: list[str]
    settings: list[dict[str, Any]]
    unused: list[str]


def read_prompt_file(path: Path, decoder: Decoder) -> PromptFile:
    """Read a file of prompts, whose suffix decides its format. Raises UserError for a value that cannot be read."""
    found = PromptFile([], [], [])
    unused: dict[str, None] = {}
    for place, fields in _records(_CODE_FENCE.sub("", _read(path, decoder).replace("\xa0", " ")), path):
        where = f"{path}, {place}"
        fields = {name: value for name, value in fields.items() if not _is_empty(value)}
        name = _find(fields, _TEXT_NAMES)
        text, flags = _split_flags(fields.pop(name), where) if name and isinstance(fields[name], str) else ("", {})
        if not text:
            raise UserError(f"{where}, has no prompt. Give it one text, which a field must call prompt or caption.")
        settings = _take_settings(fields, where) | _take_settings(flags, where)
        if "image" in settings:
            settings["image"] = _locate(settings["image"], path)
        if inputs := _take_inputs(fields, path, where) | _take_inputs(flags, path, where):
            settings["inputs"] = inputs
        found.prompts.append(text)
        found.settings.append(settings)
        unused |= dict.fromkeys(map(str, [*fields, *flags]))
    if not found.prompts:
        raise UserError(f"{path} is empty. Write one prompt on each line.")
    return found._replace(unused=list(unused))


def prompt_lines(path: Path) -> list[str]:
    """Return the lines of a Unicode file that are not blank, as they are written."""
    return [line.strip() for line in _read(path, Decoder(None)).splitlines() if line.strip()]


def _read(path: Path, decoder: Decoder) -> str:
    if path.is_file() and path.stat().st_size > MAX_PROMPT_FILE_BYTES:
        raise UserError(f"{path} is past the limit of {MAX_PROMPT_FILE_BYTES >> 20} MiB.")
    return decoder.read(path)


def _is_empty(value: Any) -> bool:
    return value in (None, "") or (isinstance(value, float) and math.isnan(value))  # pandas writes NaN for no value.


def _split_flags(line: str, where: str) -> tuple[str, dict[str, Any]]:
    """Return the text of a line such as `a kite --w 832 --n blurry`, and its flags by name."""
    text, *rest = _FLAG.split(_DASH_OF_A_FLAG.sub("--", _IMAGE_AFTER_PROMPT.sub(r" --i \1", line)))
    flags: dict[str, Any] = {}
    for name, value in zip(rest[::2], rest[1::2], strict=True):
        flag = f"--{name}"
        is_known = any(_find({flag: value}, names) for names in _SETTING_NAMES.values())
        # Words such as "mask" occur in prose too, so they are flags only before one word or a path.
        if any(_find({flag: value}, names) for names in (_REPEATABLE, *_INPUT_NAMES.values())):
            is_known = len(value.split()) == 1 or bool(re.search(r"[./\\]\w", value))
        if not (flags or is_known or len(name) <= 2 or value[:1].isdigit()):
            text += f" {flag} {value}"  # This is prose, as in "a kite --slowly rising".
        elif _find({flag: value}, _REPEATABLE):
            flags.setdefault(flag, []).append(value.strip())
        elif flag in flags and is_known:
            raise UserError(f"{where}, has {flag} twice. Remove one, or put each prompt on its own line.")
        else:
            flags[flag] = value.strip()
    return text.strip(), flags


def _take_settings(fields: dict[str, Any], where: str) -> dict[str, Any]:
    """Remove the fields or flags that are settings from `fields`, and return them under vidtune's names."""
    settings = {}
    # Only musubi-tuner writes frame_count, and its guidance_scale is the embedded guidance of distilled models.
    other_meaning = "guidance_scale" if "frame_count" in fields else None
    for setting, names in _SETTING_NAMES.items():
        if name := _find(fields, tuple(name for name in names if name != other_meaning)):
            settings[setting] = checked_setting(setting, fields.pop(name), f"{where}: {name}")
    return settings


def _take_inputs(fields: dict[str, Any], prompt_file: Path, where: str) -> dict[str, InputFiles]:
    """Remove the fields or flags that give named inputs from `fields`, and return their files by the inputs' names."""
    written: dict[str, Any] = {}
    for input_name, names in _INPUT_NAMES.items():
        if (name := _find(fields, names)) and _names_files(fields[name], prompt_file):
            written[input_name] = fields.pop(name)
    if (name := _find(fields, ("inputs",))) and isinstance(fields[name], dict):
        written |= {key: files for key, files in fields.pop(name).items() if not _is_empty(files)}
    assigned: dict[str, list[str]] = {}
    for assignment in fields.pop("--input", ()):
        input_name, _, file = assignment.partition("=")
        if not file:
            raise UserError(f"{where}: --input {assignment} needs a name, as in --input control=pose.mp4.")
        assigned.setdefault(input_name.strip(), []).append(file)

    inputs: dict[str, InputFiles] = {}
    for input_name, files in (written | assigned).items():
        if not is_input_files(files):
            raise UserError(f"{where}: the input {input_name} must be the path of a file, and is {files!r}.")
        paths = [_locate(file, prompt_file) for file in paths_in(files)]
        inputs[str(input_name)] = paths if len(paths) > 1 else paths[0]
    return inputs


def _names_files(value: Any, prompt_file: Path) -> bool:
    """Return whether a field holds paths. One that is called `reference` may as well hold a caption or a link."""
    if not is_input_files(value):
        return False
    texts = paths_in(value)
    return any(_LIKE_A_PATH.search(text.strip()) or os.path.exists(_locate(text, prompt_file)) for text in texts)  # noqa: PTH110


def _find(fields: dict[str, Any], names: tuple[str, ...]) -> str | None:
    """Return the field that has the earliest of `names`, whatever its case and its separators."""
    by_letters = {re.sub(r"[\W_]", "", str(field)).lower(): field for field in fields}
    return next((by_letters[key] for name in names if (key := name.replace("_", "")) in by_letters), None)


def _locate(written: str, prompt_file: Path) -> str:
    """Return a file's path. Other trainers start from the working folder, so the prompt file's is tried second."""
    name = written.strip().strip("\"'").replace("\\", "/")
    # pathlib raises for an unknown ~name and for an overlong name, and os.path does not.
    candidates = (Path(os.path.expanduser(name)).absolute(), prompt_file.parent / name)  # noqa: PTH111
    return str(next(filter(os.path.exists, candidates), candidates[0]))


# The formats.


def _records(text: str, path: Path) -> Iterator[_Record]:
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        return _csv_records(text, path)
    try:
        if suffix == ".toml":
            return _document_records(tomllib.loads(text), path)
        if suffix in (".yaml", ".yml"):
            return _document_records(yaml.safe_load(text), path)
        # A prompt may begin with a bracket too, as in "[wide shot] a kite".
        if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?\{\s*"|\s*\[\s*"', text):
            return _document_records(_parse_json(text), path)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise UserError(f"{path} cannot be parsed: {' '.join(str(error).split())}. Fix that place.") from error
    lines = enumerate((line.strip() for line in text.split("\n")), start=1)
    return ((f"line {number}", {"prompt": line}) for number, line in lines if line and not line.startswith("#"))


def _parse_json(text: str) -> Any:
    """Return the value in a JSON file, or the list of values in a JSONL file. People give either the other's suffix."""
    values, position = [], 0
    parser, start_of_value = json.JSONDecoder(strict=False), re.compile(r"\S")
    while start := start_of_value.search(text, position):
        value, position = parser.raw_decode(text, start.start())
        values.append(value)
    return values[0] if len(values) == 1 else values


def _document_records(document: Any, path: Path) -> Iterator[_Record]:
    items, defaults = _items_and_defaults(document)
    if not isinstance(items, list):
        raise UserError(f'{path} holds no list of prompts, such as [{{"prompt": "a kite rises", "seed": 7}}].')
    for number, item in enumerate(items, start=1):
        yield f"prompt {number}", defaults | (item if isinstance(item, dict) else {"prompt": item})


def _items_and_defaults(document: Any) -> tuple[Any, dict[str, Any]]:
    """Return the list of prompts in a JSON, TOML or YAML document, and the fields that apply to all of them."""
    if not isinstance(document, dict):
        return document, {}
    name = _find(document, _TEXT_NAMES)
    if name and isinstance(document[name], dict):  # [prompt] and its [[prompt.subset]] tables.
        return _items_and_defaults({key: value for key, value in document.items() if key != name} | document[name])
    lists = [key for key, value in document.items() if isinstance(value, list) and value]
    of_prompts = [key for key in lists if key == name or isinstance(document[key][0], dict)]
    if not (of_prompts or name):
        of_prompts = [key for key in lists if isinstance(document[key][0], str)]
    if len(of_prompts) == 1:  # {"data": [...]}
        return document[of_prompts[0]], {key: value for key, value in document.items() if key not in of_prompts}
    if name and not of_prompts:
        return [document], {}
    if all(re.fullmatch(_IMAGE_NAME, str(key)) and isinstance(value, str) for key, value in document.items()):
        return [{"prompt": text, "image": image} for image, text in document.items()], {}  # {"a.png": "a kite rises"}
    if {type(value) for value in document.values()} in ({str}, {dict}):  # {"short name": "a kite rises", ...}
        return list(document.values()), {}
    return None, {}


def _csv_records(text: str, path: Path) -> Iterator[_Record]:
    """Yield the rows below the first one that names a column of prompts. That row also shows the delimiter."""
    lines = io.StringIO(text).readlines()
    headers = (
        (number, delimiter, [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter), [])])
        for number, line in enumerate(lines[:30], start=1)
        for delimiter in ",;\t|"
    )
    found = next((header for header in headers if _find(dict.fromkeys(header[2]), _TEXT_NAMES)), None)
    if found is None:
        raise UserError(f"{path} has no column called prompt, caption or text. Name one so in its first line.")
    skipped, delimiter, header = found
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise UserError(f"{path} has two columns named {twice[0]}. Rename or remove one.")
    if len(header) == 1:
        delimiter = "\x1f"  # With one column there is no delimiter, and so a prompt needs no quotes around a comma.
    width = max(index + 1 for index, name in enumerate(header) if name)
    reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            place, cells = f"line {skipped + reader.line_num}", [cell.strip() for cell in row]
            if any(cells[width:]):
                raise UserError(
                    f"{path}, {place}, has more cells than its header. "
                    f"Put double quotes around any prompt that holds {delimiter!r}."
                )
            # Files that were joined repeat their header, and pandas writes its index under an empty name.
            if any(cells) and cells != header and not cells[0].startswith("# "):
                yield place, {name: cell for name, cell in zip(header, cells, strict=False) if name}
    except csv.Error as error:
        raise UserError(
            f"{path}, line {skipped + reader.line_num}, has a quote out of place ({error}). "
            'Write a quote inside a prompt as "".'
        ) from error
