"""The `data` keys and their checks."""

import codecs
import dataclasses
import os
import re
from pathlib import Path
from typing import Any

from vidtune.config.ranges import ABOVE_ZERO, NOT_NEGATIVE, SHARE, Range, check_ranges
from vidtune.config.schema import DataConfig
from vidtune.errors import UserError, require_choice
from vidtune.utils.files import absolute_path, user_cache_dir

SOURCES = ("demo", "folder", "manifest", "webvid", "webdataset")


# The keys that describe one dataset, which each entry of data.mix may set, and the sources that use them.
_USED_BY = {
    "path": SOURCES[1:],
    "root": ("folder", "manifest", "webvid"),
    "path_column": ("folder", "manifest", "webvid"),
    "caption_column": SOURCES[1:],
    "caption_suffix": ("folder", "webdataset"),
    "encoding": SOURCES[1:],
    "trigger": SOURCES,
    "source_fps": ("folder", "manifest"),
}
_PATH_IS = {
    "folder": "a folder of videos, each beside a .txt caption of its name",
    "manifest": "a CSV, JSON, JSONL or Parquet file, a videos.txt, or the folder that holds one",
    "webdataset": "a folder of .tar shards, a glob, a brace pattern or a URL",
}


def _positive(values: Any, lengths: tuple[int, ...]) -> bool:
    numbers = isinstance(values, list) and all(type(value) in (int, float) and 1 <= value < 1e6 for value in values)
    return numbers and len(values) in lengths


def _rows(table: Any) -> list[Any]:
    return list(table.values()) if isinstance(table, dict) else table if isinstance(table, list) else []


SIZE = Range("[height,width], both above 0", lambda value: _positive(value, lengths=(2,)))
_RANGES = {
    **dict.fromkeys(("frames", "fps", "variants", "shuffle_buffer", "machines", "inspect_limit"), ABOVE_ZERO),
    **dict.fromkeys(("retries", "machine"), NOT_NEGATIVE),
    "source_fps": ABOVE_ZERO,
    "max_skipped": Range("a share from 0 to 1", lambda value: 0 <= value <= 1),
    "size": SIZE,
    "holdout": SHARE,
    "sheet": Range("a .png or .jpg file", lambda value: Path(value).suffix.lower() in (".png", ".jpg", ".jpeg")),
    "buckets": Range(
        "a list or table of [height,width] or [frames,height,width]",
        lambda table: bool(_rows(table)) and all(_positive(row, lengths=(2, 3)) for row in _rows(table)),
    ),
}


def is_url(text: str) -> bool:
    return bool(re.match(r"[a-z][a-z0-9+.-]+://|pipe:", text, re.IGNORECASE))


def datasets(data: DataConfig) -> list[tuple[DataConfig, float]]:
    """Each dataset's own config, with its weight. An entry of data.mix inherits what it does not set."""
    if data.mix is None:
        return [(data, 1.0)]
    own = [{key: value for key, value in entry.items() if key != "weight"} for entry in data.mix]
    weights = [float(entry.get("weight", 1)) for entry in data.mix]
    return [(dataclasses.replace(data, mix=None, **keys), weight) for keys, weight in zip(own, weights, strict=True)]


def resolve_data(data: DataConfig) -> None:
    check_ranges(data, _RANGES, prefix="data.")
    if data.buckets is not None:
        data.buckets = [[round(value) for value in row] for row in _rows(data.buckets)]
    if data.mix is None:
        _settle_dataset(data)
    else:
        _settle_mix(data)
    _settle_holdout(data)
    _settle_shards_out(data)
    data.cache_dir = str(absolute_path(data.cache_dir) if data.cache_dir else user_cache_dir())


def _settle_dataset(data: DataConfig) -> None:
    require_choice("data.source", data.source, SOURCES)
    for key, sources in _USED_BY.items():
        if (value := getattr(data, key)) is not None and data.source not in sources:
            raise UserError(f"data.{key}={value} has no effect with data={data.source}. Add data={sources[0]}.")
    if data.source == "webvid":
        data.path = data.path or os.environ.get("WEBVID_ROOT") or "data/webvid"
    if data.source in _PATH_IS and data.path is None:
        raise UserError(f"data={data.source} needs data.path: {_PATH_IS[data.source]}.")
    if data.path is not None:
        data.path = _settled_path(data.source, data.path)
    if data.root is not None:
        data.root = str(absolute_path(data.root))
        if not Path(data.root).is_dir():
            raise UserError(f"data.root={data.root} is not a folder. Give the one that the listed paths start from.")
    try:
        codecs.lookup(data.encoding or "utf-8")
    except LookupError as error:
        raise UserError(f"data.encoding={data.encoding} is not known. Try cp1252, cp1251, gbk or shift_jis.") from error


def _settled_path(source: str, text: str, key: str = "data.path") -> str:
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


def _settle_mix(data: DataConfig) -> None:
    if data.path is not None:
        raise UserError(f"data.path={data.path} has no effect beside data.mix. Make it one of the mix's entries.")
    if not data.mix or not all(isinstance(entry, dict) and "path" in entry for entry in data.mix):
        raise UserError("data.mix needs a path in each entry, as in 'data.mix=[{path:cats,weight:3},{path:dogs}]'.")
    for entry in data.mix:
        for key, value in entry.items():
            require_choice("data.mix key", key, ("source", "weight", *_USED_BY))
            if key not in ("weight", "source_fps"):
                entry[key] = None if value is None else str(value)
            elif type(value) not in (int, float) or not ABOVE_ZERO.holds(value):
                raise UserError(f"data.mix: {key}={value} for {entry['path']} must be a number above 0.")
    for entry, (own, _) in zip(data.mix, datasets(data), strict=True):
        _settle_dataset(own)
        entry |= {key: getattr(own, key) for key in ("path", "root") if getattr(own, key)}


def _settle_holdout(data: DataConfig) -> None:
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
    data.holdout_path = _settled_path(data.source, data.holdout_path, "data.holdout_path")
    for own, _ in datasets(data):
        inside = own.source == "folder" and Path(data.holdout_path).is_relative_to(str(own.path))
        if inside or data.holdout_path == own.path:
            raise UserError(f"data.holdout_path={data.holdout_path} is part of {own.path}, which trains. Move it out.")


def _settle_shards_out(data: DataConfig) -> None:
    if data.machine >= data.machines:
        raise UserError(f"data.machine={data.machine} counts from 0, and must be below data.machines={data.machines}.")
    if data.shards_out is None:
        if data.machines > 1:
            raise UserError(f"data.machines={data.machines} has no effect without data.shards_out. Add that.")
    elif data.mix is not None:
        raise UserError("data.shards_out encodes one dataset. Encode each of data.mix alone, and mix the results.")
    else:
        data.shards_out = str(absolute_path(data.shards_out))
