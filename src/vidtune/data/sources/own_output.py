"""Recognizes what vidtune itself wrote, so that a folder which is searched for clips never yields it as data.

A run folder, the videos of `vidtune sample` or the cache may lie inside a dataset's folder, or be that folder. Only
what can be shown to be vidtune's is left out, so the user's own files beside it still count.
"""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from PIL import Image, ImageStat

from vidtune.runs.folder import Run
from vidtune.runs.records import SWEEP_JOB_FILE
from vidtune.runs.scores import SCORES_FILE, VIDEOS_FOLDER

# What a run folder holds that would be taken for a manifest, and the folders in which `vidtune evaluate` keeps its
# videos and wandb its copies of samples.
_IN_A_RUN = ("result.json", "metrics.jsonl", "deepspeed.json", SWEEP_JOB_FILE, SCORES_FILE, VIDEOS_FOLDER, "wandb")
_SAMPLE_INDEX = "index.json"
_SAMPLE_FOLDERS = ("samples", "sampled")
_STEP_FOLDER = re.compile(r"step-\d{8}(-\d+)?")
# `vidtune sample` writes each video that its index lists in up to four versions.
_VIDEO_ENDINGS = (".mp4", "-base.mp4", "-pair.mp4", "-inputs.mp4")
# The cache's only videos are the demo's, in folders such as demo-v2/9x32x32-8fps.
_DEMO_FOLDER = re.compile(r"demo-v\d+")
_DEMO_SIZE_FOLDER = re.compile(r"\d+x\d+x\d+-[\d.e+-]+fps")
# A larger JSON file is someone else's, and is not parsed.
_MAX_RECORD_BYTES = 2**26
# A contact sheet is one or two columns of strips of this size, on a grey of this brightness.
_SHEET_WIDTHS = (1156, 2312)
_SHEET_ROW_HEIGHT = 170
_SHEET_BRIGHTNESS = 32


def own_names(folder: Path, names: Collection[str]) -> set[str]:
    """Return those of a folder's files and subfolders, given by their `names`, that vidtune wrote."""
    own: set[str] = set()
    if Run(folder).result_file.name in names and _is_run(folder):
        own.update(_IN_A_RUN)
    if folder.name in _SAMPLE_FOLDERS and _is_run(folder.parent):
        # These go by name, because a job that was killed while it wrote one has left no index in it.
        own.update(filter(_STEP_FOLDER.fullmatch, names))
    if _SAMPLE_INDEX in names:
        own.update(_indexed_samples(folder))
    if _DEMO_FOLDER.fullmatch(folder.name):
        own.update(filter(_DEMO_SIZE_FOLDER.fullmatch, names))
    return own.intersection(names) if own else own


def is_contact_sheet(path: Path) -> bool:
    """Return whether an image is a contact sheet of `vidtune data`, which its size and its left margin show."""
    try:
        if not path.is_file():
            return False
        with Image.open(path, formats=("PNG", "JPEG")) as image:
            if image.width not in _SHEET_WIDTHS or image.height % _SHEET_ROW_HEIGHT:
                return False
            margin = image.crop((0, 0, 1, image.height)).convert("L")
    except (OSError, ValueError, Image.DecompressionBombError):
        return False
    # JPEG moves the brightness of single pixels a little.
    return abs(ImageStat.Stat(margin).median[0] - _SHEET_BRIGHTNESS) <= 4


def _is_run(folder: Path) -> bool:
    return {"format_version", "status"} <= _read_record(Run(folder).result_file).keys()


def _indexed_samples(folder: Path) -> list[str]:
    """Return the names of a folder's index of samples and of its videos, or nothing if the index is someone else's."""
    index = _read_record(folder / _SAMPLE_INDEX)
    if not {"format_version", "step"} <= index.keys() or not isinstance(index.get("videos"), list):
        return []
    stems = [str(video.get("file")).removesuffix(".mp4") for video in index["videos"] if isinstance(video, dict)]
    return [_SAMPLE_INDEX, *(stem + ending for stem in stems for ending in _VIDEO_ENDINGS)]


def _read_record(path: Path) -> dict[str, Any]:
    """Return the object in a small JSON file, or an empty one if the file is anything else."""
    try:
        is_small = path.is_file() and path.stat().st_size <= _MAX_RECORD_BYTES
        record = json.loads(path.read_bytes()) if is_small else None
    except (OSError, ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) else {}
