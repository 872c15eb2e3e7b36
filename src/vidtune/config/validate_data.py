"""Checks the `data` keys, and splits `data.mix` into the config of each dataset."""

import dataclasses
import itertools
import os
import re
from pathlib import Path
from typing import Any

from vidtune.config.ranges import (
    ABOVE_ZERO,
    MAX_FRAMES,
    MAX_SIDE,
    MAX_SOURCE_FPS,
    SIZE,
    Range,
    bucket_rows,
    within_limit,
)
from vidtune.config.schema import RANGE_UNITS, SOURCES, DataConfig
from vidtune.errors import UserError, require_choice
from vidtune.utils.files import absolute_path, user_cache_dir

_FILE_SOURCES = ("folder", "manifest", "webvid", "webdataset")
# The keys that describe one dataset, with the sources that use them. Each entry of data.mix may set them.
_USED_BY = {
    "path": _FILE_SOURCES,
    "root": ("folder", "manifest", "webvid"),
    "path_column": ("folder", "manifest", "webvid"),
    "caption_column": _FILE_SOURCES,
    "range_unit": ("folder", "manifest", "webvid"),
    "caption_suffix": ("folder", "webdataset"),
    "encoding": _FILE_SOURCES,
    "trigger": SOURCES,
    "source_fps": ("folder", "manifest"),
}
# The numeric keys of an entry of data.mix, each with its types, its range and its limit.
_NUMBERS_OF_MIX: dict[str, tuple[tuple[type, ...], Range, int | None]] = {
    "weight": ((int, float), ABOVE_ZERO, None),
    "source_fps": ((int, float), ABOVE_ZERO, MAX_SOURCE_FPS),
    "size": ((list,), SIZE, MAX_SIDE),
    "frames": ((int,), ABOVE_ZERO, MAX_FRAMES),
}
# What data.path must be, for the sources that need one.
_PATH_IS = {
    "folder": "a folder of videos, each beside a .txt caption of its name",
    "manifest": "a CSV, JSON, JSONL or Parquet file, a videos.txt, or the folder that holds one",
    "webdataset": "a folder of .tar shards, a glob, a brace pattern or a URL",
}


def resolve_data(data: DataConfig) -> None:
    """Check the `data` keys, make their paths absolute and turn `data.buckets` into rows of integers, all in place.

    The keys must be within their ranges already.
    """
    if data.buckets is not None:
        data.buckets = [list(map(round, row)) for row in bucket_rows(data.buckets)]
    data.inputs = _resolved_inputs(data.inputs, "data.inputs")
    if data.mix is None:
        _resolve_dataset(data)
    else:
        _resolve_mix(data)
    _resolve_holdout(data)
    _resolve_shards_out(data)
    data.cache_dir = str(absolute_path(data.cache_dir) if data.cache_dir else user_cache_dir())


def datasets(data: DataConfig) -> list[tuple[DataConfig, float]]:
    """Return the config and the weight of each dataset. An entry of `data.mix` inherits the keys that it leaves out."""
    if data.mix is None:
        return [(data, 1.0)]
    weighted = []
    for entry in data.mix:
        keys = {key: value for key, value in entry.items() if key not in ("weight", "prior")}
        inherited = data.inputs
        if entry.get("prior"):
            # These clips do not show the subject, so they have neither its word nor its masks, and are not validated.
            keys = {"trigger": None, "holdout": 0.0, "holdout_group": None} | keys
            inherited = {name: where for name, where in inherited.items() if name != "loss_mask" or where is None}
        keys["inputs"] = inherited | keys.get("inputs", {})
        if "size" in keys:
            keys["buckets"] = None  # The table would take the place of the size.
        weighted.append((dataclasses.replace(data, mix=None, **keys), float(entry.get("weight", 1))))
    return weighted


def prior_flags(data: DataConfig) -> list[bool]:
    """Return, for each of `datasets`, whether it is a regularization set for prior preservation."""
    return [bool(entry.get("prior")) for entry in data.mix] if data.mix else [False]


def prior_share(data: DataConfig) -> float:
    """Return the share of the samples that come from regularization sets."""
    weights = [weight for _, weight in datasets(data)]
    return sum(itertools.compress(weights, prior_flags(data))) / sum(weights)


def is_url(text: str) -> bool:
    """Whether the text is a URL or a `pipe:` command, and so is not a local path."""
    return bool(re.match(r"[a-z][a-z0-9+.-]+://|pipe:", text, re.IGNORECASE))


def _resolve_dataset(data: DataConfig) -> None:
    require_choice("data.source", data.source, SOURCES)
    for key, sources in _USED_BY.items():
        value = getattr(data, key)
        if value is not None and data.source not in sources:
            raise UserError(f"data.{key}={value} has no effect with data={data.source}. Add data={sources[0]}.")
    if data.source == "demo" and any(data.inputs.values()):
        raise UserError("data.inputs has no effect with data=demo. Add data=folder.")
    if data.source == "webvid":
        data.path = data.path or os.environ.get("WEBVID_ROOT") or "data/webvid"
    if data.source in _PATH_IS and data.path is None:
        raise UserError(f"data={data.source} needs data.path: {_PATH_IS[data.source]}.")
    if data.path is not None:
        data.path = _resolved_path(data.source, data.path)
    if data.root is not None:
        data.root = str(absolute_path(data.root))
        if not Path(data.root).is_dir():
            raise UserError(f"data.root={data.root} is not a folder. Give the one that the listed paths start from.")
    if data.range_unit is not None:
        require_choice("data.range_unit", data.range_unit, RANGE_UNITS)
        if not data.conventions:
            raise UserError(f"data.range_unit={data.range_unit} has no effect with data.conventions=false. Remove it.")
    try:
        "a".encode(data.encoding or "utf-8")  # Unlike codecs.lookup, this refuses codecs such as base64.
    except (LookupError, ValueError) as error:
        raise UserError(f"data.encoding={data.encoding} is not known. Try cp1252, cp1251, gbk or shift_jis.") from error


def _resolved_inputs(inputs: object, key: str) -> dict[str, Any]:
    """Return a checked table of inputs. A folder that is given from the working folder gets its absolute path."""
    if not isinstance(inputs, dict):
        raise UserError(f"{key}={inputs} must be a table, such as {{control:depth}}.")
    resolved: dict[str, Any] = {}
    for name, value in inputs.items():
        if isinstance(value, bool | list | dict) or not str(value).strip():
            raise UserError(f"{key}.{name}={value} must be the name of one column or folder, or null.")
        label = None if value is None else str(value).strip()
        if label and ("/" in label or os.sep in label) and absolute_path(label).is_dir():
            label = str(absolute_path(label))
        resolved[str(name)] = label
    return resolved


def _resolved_path(source: str, text: str, key: str = "data.path") -> str:
    if is_url(text):
        if source != "webdataset" or not text.lower().startswith(("http://", "https://")):
            raise UserError(f"{key}={text} is not a local path. Only data=webdataset reads URLs, over http(s).")
        return text
    path = absolute_path(text)
    if source == "folder" and not path.is_dir():
        way_out = "Use data=manifest for a file." if path.exists() else "Give the folder that holds the videos."
        raise UserError(f"{key}={path} is not a folder. {way_out}")
    if source == "manifest" and not path.exists():
        raise UserError(f"{key}={path} does not exist. Give {_PATH_IS[source]}.")
    return str(path)


def _resolve_mix(data: DataConfig) -> None:
    if data.path is not None:
        raise UserError(f"data.path={data.path} has no effect beside data.mix. Make it one of the mix's entries.")
    if not data.mix or not all(isinstance(entry, dict) and "path" in entry for entry in data.mix):
        raise UserError("data.mix needs a path in each entry, as in 'data.mix=[{path:cats,weight:3},{path:dogs}]'.")
    for entry in data.mix:
        _resolve_mix_entry(entry, data)
    if prior_flags(data)[0]:
        raise UserError(
            "data.mix begins with a regularization set. Put the clips to learn from first, as in "
            "'data.mix=[{path:my-dog},{path:dogs,prior:true}]'."
        )
    for entry, (dataset, _) in zip(data.mix, datasets(data), strict=True):
        _resolve_dataset(dataset)
        if dataset.path:
            entry["path"] = dataset.path
        if dataset.root:
            entry["root"] = dataset.root


def _resolve_mix_entry(entry: dict[str, Any], data: DataConfig) -> None:
    for key, value in entry.items():
        require_choice(
            "data.mix key", key, [*dict.fromkeys(("source", "inputs", "prior", *_NUMBERS_OF_MIX, *_USED_BY))]
        )
        if key == "inputs":
            entry[key] = _resolved_inputs(value, "data.mix: inputs")
            continue
        if key == "prior":
            if not isinstance(value, bool):
                raise UserError(f"data.mix: prior={value} for {entry['path']} must be true or false.")
            continue
        if key not in _NUMBERS_OF_MIX:
            entry[key] = None if value is None else str(value)
            continue
        types, allowed, limit = _NUMBERS_OF_MIX[key]
        setting = f"data.mix: {key}={value} for {entry['path']}"
        if type(value) not in types or not allowed.contains(value):
            kind = {"size": "", "frames": "a whole number "}.get(key, "a number ")
            raise UserError(f"{setting} must be {kind}{allowed.description}.")
        if limit and not within_limit(value, limit):
            raise UserError(f"{setting} is past the limit of {limit:,}.")
    if "size" in entry:
        entry["size"] = list(map(round, entry["size"]))
    elif "frames" in entry and any(len(row) == 3 for row in data.buckets or ()):
        raise UserError(
            f"data.mix: frames={entry['frames']} for {entry['path']} has no effect on rows of data.buckets that have "
            "frames of their own. Give that entry a size too."
        )


def _resolve_holdout(data: DataConfig) -> None:
    if data.holdout_group is not None:
        try:
            re.compile(data.holdout_group)
        except re.error as error:
            raise UserError(f"data.holdout_group={data.holdout_group} is not a regular expression: {error}.") from error
    if data.holdout_path is None:
        return
    if data.source == "demo":
        raise UserError(f"data.holdout_path={data.holdout_path} has no effect with data=demo. Add data=folder.")
    if data.holdout_group is not None or data.holdout not in (0, DataConfig.holdout):
        raise UserError("data.holdout_path takes the place of data.holdout and data.holdout_group. Remove one of them.")
    data.holdout_path = _resolved_path(data.source, data.holdout_path, "data.holdout_path")
    for dataset, _ in datasets(data):
        is_inside = dataset.source == "folder" and Path(data.holdout_path).is_relative_to(str(dataset.path))
        if is_inside or data.holdout_path == dataset.path:
            raise UserError(
                f"data.holdout_path={data.holdout_path} is part of {dataset.path}, which trains. Move it out. "
                "A subfolder called val or validation is held out without this key."
            )


def _resolve_shards_out(data: DataConfig) -> None:
    if data.machine >= data.machines:
        raise UserError(f"data.machine={data.machine} counts from 0, and must be below data.machines={data.machines}.")
    if data.shards_out is None:
        if data.machines > 1:
            raise UserError(f"data.machines={data.machines} has no effect without data.shards_out. Add that.")
    elif data.mix is not None:
        raise UserError("data.shards_out encodes one dataset. Encode each of data.mix alone, and mix the results.")
    else:
        data.shards_out = str(absolute_path(data.shards_out))
