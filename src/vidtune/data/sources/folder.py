"""Videos, stills and folders of frames in a tree, each beside a caption and, optionally, a .json of metadata."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from vidtune.config.schema import DataConfig
from vidtune.data.sources.entry import DatasetEntry, Lazy, Listing, captions_in, folded, walk
from vidtune.data.sources.tables import CAPTIONS, find
from vidtune.data.sources.text import Decoder
from vidtune.data.video import IMAGE_SUFFIXES, MEDIA_SUFFIXES, VIDEO_SUFFIXES, Media
from vidtune.errors import UserError

MAX_SIDECAR_BYTES = 2**24
_UNREAD_MEDIA = (".heic", ".heif", ".jxl", ".mxf", ".vob", ".rmvb", ".psd", ".exr", ".dng", ".tar", ".zip")


def caption_suffixes(config: DataConfig) -> tuple[str, ...]:
    return (f".{config.caption_suffix.lstrip('.').lower()}",) if config.caption_suffix else (".txt", ".caption")


def with_sidecars(
    media: Media, read: Callable[[str], bytes | None], config: DataConfig, decoder: Decoder
) -> DatasetEntry:
    """`read` gives the content of the file beside `media` that has a certain suffix."""
    try:
        metadata = _metadata(read(".json"), decoder)
        found = (raw for suffix in caption_suffixes(config) if (raw := read(suffix)) is not None)
        if not config.caption_column and (raw := next(found, None)) is not None:
            return DatasetEntry(media, (decoder.decode(raw, f"the caption of {media}").strip(),), metadata)
    except UserError as error:
        return DatasetEntry(media, problem=str(error).rstrip("."))
    keys = list(metadata)
    indices = (find(keys, name) for name in ([config.caption_column] if config.caption_column else CAPTIONS))
    return DatasetEntry(media, next((captions_in(metadata[keys[i]]) for i in indices if i is not None), ()), metadata)


def _metadata(raw: bytes | None, decoder: Decoder) -> Mapping[str, Any]:
    try:
        value = json.loads(decoder.decode(raw, "its .json")) if raw else {}
    except (ValueError, RecursionError) as error:
        raise UserError(f"its .json is not valid ({error})") from error
    return value if isinstance(value, dict) else {}


def read_folder(root: Path, config: DataConfig, decoder: Decoder) -> Listing:
    tree = dict(walk(root))
    names = {folder: {folded(name): name for name in files} for folder, files in tree.items()}
    clips = sorted(clip for folder in tree for clip in _clips(folder, tree[folder], folder == root, config))
    unread = [folder / name for folder in tree for name in tree[folder] if name.lower().endswith(_UNREAD_MEDIA)]
    if not clips:
        shards = " Use data=webdataset for tar shards." * any(path.suffix == ".tar" for path in unread)
        raise UserError(f"data.path={root} holds no videos. Expected files such as kite.mp4, beside kite.txt.{shards}")

    def entry(index: int) -> DatasetEntry:
        clip = clips[index]
        beside = names[clip.parent]
        stems = (clip.name,) if clip in tree else (clip.stem, clip.name)

        def read(suffix: str) -> bytes | None:
            name = next(filter(None, (beside.get(folded(stem + suffix)) for stem in stems)), None)
            return None if name is None else _read_sidecar(clip.parent / name)

        return with_sidecars(clip, read, config, decoder)

    notices = [f"{len(unread)} files in formats that are not read are left out, such as {one}." for one in unread[:1]]
    if frames := [clip for clip in clips if clip in tree]:
        notices.append(
            f"{len(frames)} folders of numbered images are read as clips, such as {frames[0]}. "
            "If they hold stills, give each a caption file."
        )
    return Listing(str(root), Lazy(len(clips), entry), notices=notices)


def unlisted_videos(root: Path, listing: Listing) -> list[Path]:
    listed = {os.path.realpath(str(entry.path)) for entry in listing.entries}
    files = (folder / name for folder, names in walk(root) for name in names)
    return [path for path in files if path.suffix.lower() in VIDEO_SUFFIXES and os.path.realpath(path) not in listed]


def _clips(folder: Path, files: list[str], is_root: bool, config: DataConfig) -> Iterator[Path]:
    media = [folder / name for name in files if name != Path(config.sheet).name]
    media = [path for path in media if path.suffix.lower() in MEDIA_SUFFIXES]
    if not is_root and _are_frames(media, files, config):
        yield folder
    else:
        yield from media


def _are_frames(media: list[Path], files: list[str], config: DataConfig) -> bool:
    """Images whose names differ only by a number, none of which has a caption of its own."""
    if len(media) < 2 or any(path.suffix.lower() in VIDEO_SUFFIXES for path in media):
        return False
    described = {Path(name).stem for name in files if name.lower().endswith((*caption_suffixes(config), ".json"))}
    patterns = {re.sub(r"\d+", "0", path.stem) for path in media if path.suffix.lower() in IMAGE_SUFFIXES}
    return len(patterns) == 1 and not any(path.stem in described or path.name in described for path in media)


def _read_sidecar(path: Path) -> bytes:
    try:
        if not path.is_file() or path.stat().st_size > MAX_SIDECAR_BYTES:
            raise UserError(f"{path.name} is not a regular file within the limit of {MAX_SIDECAR_BYTES >> 20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"{path.name} cannot be read ({error.strerror})") from error
