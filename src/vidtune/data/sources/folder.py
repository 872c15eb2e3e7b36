"""The folder layout: a tree of videos, still images and folders of frames.

A clip's caption and metadata are in *sidecar* files of the same name, such as kite.txt and kite.json beside kite.mp4.
"""

import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from vidtune.config.schema import DataConfig
from vidtune.data.sources.entry import DatasetEntry, LazyEntries, Listing, captions_in, fold_name, walk
from vidtune.data.sources.own_output import is_contact_sheet
from vidtune.data.sources.tables import CAPTION_COLUMNS, find_column
from vidtune.data.sources.text import Decoder
from vidtune.data.video import IMAGE_SUFFIXES, MEDIA_SUFFIXES, VIDEO_SUFFIXES, Media
from vidtune.errors import UserError

MAX_SIDECAR_BYTES = 2**24
# Files that were probably meant to be trained on, so that leaving them out deserves a warning.
_UNSUPPORTED_MEDIA = (".heic", ".heif", ".jxl", ".mxf", ".vob", ".rmvb", ".psd", ".exr", ".dng", ".tar", ".zip")


def read_folder(root: Path, config: DataConfig, decoder: Decoder) -> Listing:
    """List the clips under `root`, sorted by path. A clip's sidecars are read only when its entry is asked for."""
    own_output: list[Path] = []
    tree = dict(walk(root, own_output))
    clips: list[Path] = []
    unsupported: list[Path] = []
    by_folded_name: dict[Path, dict[str, str]] = {}
    for folder, files in tree.items():
        clips += _clips_in(folder, files, config, folder == root, own_output)
        unsupported += [folder / name for name in files if name.lower().endswith(_UNSUPPORTED_MEDIA)]
        by_folded_name[folder] = {fold_name(name): name for name in files}
    clips.sort()
    own_media = [path for path in own_output if path.suffix.lower() in MEDIA_SUFFIXES or path.is_dir()]
    if not clips:
        message = f"data.path={root} holds no videos. Expected files such as kite.mp4, beside kite.txt."
        if any(path.suffix == ".tar" for path in unsupported):
            message += " Use data=webdataset for tar shards."
        if own_media:
            message += f"\nvidtune wrote {own_media[0]}, and never trains on its own output. To do so, copy the videos."
        raise UserError(message)

    def make_entry(index: int) -> DatasetEntry:
        clip = clips[index]
        neighbours = by_folded_name[clip.parent]
        # The caption of kite.mp4 is kite.txt or kite.mp4.txt. The name of a folder of frames has no suffix to drop.
        stems = (clip.name,) if clip in tree else (clip.stem, clip.name)

        def read_sidecar(suffix: str) -> bytes | None:
            for stem in stems:
                if name := neighbours.get(fold_name(stem + suffix)):
                    return _read_small_file(clip.parent / name)
            return None

        return with_sidecars(clip, read_sidecar, config, decoder)

    notices = []
    if own_media:
        notices.append(f"what vidtune itself wrote in {root} is not trained on, such as {own_media[0]}.")
    if unsupported:
        notices.append(f"{len(unsupported)} files in formats that are not read are left out, such as {unsupported[0]}.")
    if frame_folders := [clip for clip in clips if clip in tree]:
        notices.append(
            f"{len(frame_folders)} folders of numbered images are read as clips, such as {frame_folders[0]}. "
            "If they hold stills, give each a caption file."
        )
    return Listing(str(root), LazyEntries(len(clips), make_entry), notices=notices)


def unlisted_videos(root: Path, listing: Listing) -> list[Path]:
    """Return the videos under `root` that are not in a manifest's listing."""
    listed = {os.path.realpath(str(entry.path)) for entry in listing.entries}
    files = (folder / name for folder, names in walk(root) for name in names)
    return [path for path in files if path.suffix.lower() in VIDEO_SUFFIXES and os.path.realpath(path) not in listed]


def _clips_in(folder: Path, files: list[str], config: DataConfig, is_root: bool, own_output: list[Path]) -> list[Path]:
    """Return a folder's videos and stills, or the folder itself if it is a folder of frames.

    Contact sheets are left out, and appended to `own_output`.
    """
    contact_sheet = Path(config.sheet).name
    paths = [folder / name for name in files if name != contact_sheet]
    media = [path for path in paths if path.suffix.lower() in MEDIA_SUFFIXES]
    sidecar_suffixes = (*_caption_suffixes(config), ".json")
    with_sidecar = {Path(name).stem for name in files if name.lower().endswith(sidecar_suffixes)}
    bare_images = {
        path
        for path in media
        if path.suffix.lower() in IMAGE_SUFFIXES and path.stem not in with_sidecar and path.name not in with_sidecar
    }
    # Of a numbered series only the first image is opened, since the rest are of the same kind.
    if not is_root and _are_frames(media, bare_images) and not is_contact_sheet(media[0]):
        return [folder]
    sheets = set(filter(is_contact_sheet, bare_images))
    own_output += sorted(sheets)
    return [path for path in media if path not in sheets]


def _are_frames(media: list[Path], bare_images: set[Path]) -> bool:
    """Return whether `media` are all images without a sidecar, whose names differ only by a number."""
    if len(media) < 2 or len(bare_images) < len(media):
        return False
    return len({re.sub(r"\d+", "0", path.stem) for path in media}) == 1


def with_sidecars(
    media: Media, read_sidecar: Callable[[str], bytes | None], config: DataConfig, decoder: Decoder
) -> DatasetEntry:
    """Return the entry for a clip, with the caption and the metadata in its sidecars. Tar shards use this too.

    `read_sidecar` takes a suffix such as ".txt", and returns the content of that sidecar or None. The caption comes
    from a caption file, or from the .json if there is no such file or `data.caption_column` is set. A sidecar that
    cannot be read becomes the entry's `problem`.
    """
    try:
        metadata = _parse_metadata(read_sidecar(".json"), decoder)
        if not config.caption_column:
            for suffix in _caption_suffixes(config):
                raw = read_sidecar(suffix)
                if raw is not None:
                    return DatasetEntry(media, (decoder.decode(raw, f"the caption of {media}").strip(),), metadata)
    except UserError as error:
        return DatasetEntry(media, problem=str(error).rstrip("."))
    keys = list(metadata)
    caption_keys = (config.caption_column,) if config.caption_column else CAPTION_COLUMNS
    for name in caption_keys:
        index = find_column(keys, name)
        if index is not None:
            return DatasetEntry(media, captions_in(metadata[keys[index]]), metadata)
    return DatasetEntry(media, (), metadata)


def _caption_suffixes(config: DataConfig) -> tuple[str, ...]:
    if config.caption_suffix:
        return (f".{config.caption_suffix.lstrip('.').lower()}",)
    return (".txt", ".caption")


def _parse_metadata(raw: bytes | None, decoder: Decoder) -> Mapping[str, Any]:
    try:
        value = json.loads(decoder.decode(raw, "its .json")) if raw else {}
    except (ValueError, RecursionError) as error:
        raise UserError(f"its .json is not valid ({error})") from error
    return value if isinstance(value, dict) else {}


def _read_small_file(path: Path) -> bytes:
    try:
        if not path.is_file() or path.stat().st_size > MAX_SIDECAR_BYTES:
            raise UserError(f"{path.name} is not a regular file within the limit of {MAX_SIDECAR_BYTES >> 20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"{path.name} cannot be read ({error.strerror})") from error
