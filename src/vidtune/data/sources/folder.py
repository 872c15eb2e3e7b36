"""The folder layout: a tree of videos, still images and folders of frames.

A clip's caption and metadata are in *sidecar* files of the same name, such as kite.txt and kite.json beside kite.mp4.
"""

import dataclasses
import itertools
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Set
from pathlib import Path
from typing import Any, Literal

from vidtune.config.schema import DataConfig
from vidtune.data.sources.entry import DatasetEntry, LazyEntries, Listing, captions_in, fold_name, walk
from vidtune.data.sources.folder_names import (
    MEDIA_WORDS,
    TRAINING_ON_TESTS,
    nearest_folder,
    repeat_folders,
    split_folders,
    split_notices,
)
from vidtune.data.sources.own_output import is_contact_sheet
from vidtune.data.sources.side_files import find_side_files
from vidtune.data.sources.tables import CAPTION_COLUMNS, find_column
from vidtune.data.video import IMAGE_SUFFIXES, MEDIA_SUFFIXES, VIDEO_SUFFIXES, Media
from vidtune.errors import UserError
from vidtune.utils.text import Decoder, EncodingNotSet

MAX_SIDECAR_BYTES = 2**24
# Folders that hold the captions of the clips beside them, as labels/ does for videos/ in CogVideo's SAT trainer.
_CAPTION_FOLDERS = ("labels", "label", "captions", "caption", "prompts", "prompt", "texts", "text", "txt")
# A text file in such a folder may also hold a class number or YOLO's boxes.
_ONLY_NUMBERS = re.compile(rb"\s*\d[\d\s.,eE+-]*")
# Files that were probably meant to be trained on, so that leaving them out deserves a warning.
_UNSUPPORTED_MEDIA = (".heic", ".heif", ".jxl", ".mxf", ".vob", ".rmvb", ".psd", ".exr", ".dng", ".tar", ".zip")


def read_folder(
    root: Path,
    config: DataConfig,
    decoder: Decoder,
    only: Set[str] | None = None,
    is_input: Callable[[Path], bool] | None = None,
) -> Listing:
    """List the clips under `root`, sorted by path. A clip's sidecars are read only when its entry is asked for.

    With `only`, which is a set of suffixes, just those files are listed, and no subfolder is entered. The files for
    which `is_input` is true belong to other clips, and are left out.
    """
    own_output: list[Path] = []
    tree = dict(itertools.islice(walk(root, own_output), 1 if only else None))
    clips: list[Path] = []
    unsupported: list[Path] = []
    for folder, files in tree.items():
        clips += _clips_in(folder, files, config, folder == root, own_output)
        unsupported += [folder / name for name in files if name.lower().endswith(_UNSUPPORTED_MEDIA)]
    clips = sorted(clip for clip in clips if not only or clip.suffix.lower() in only)
    if is_input and clips:
        clips, example = list(itertools.filterfalse(is_input, clips)), clips[0]
        if not clips:
            raise UserError(f"{root} holds only inputs such as {example}, and no clips.")
    own_media = [path for path in own_output if path.suffix.lower() in MEDIA_SUFFIXES or path.is_dir()]
    if not clips:
        if only:
            kind = "videos" if only & VIDEO_SUFFIXES else "images"
            raise UserError(f"{root} holds no {kind}. A dataset config's subfolders are not read, so list each one.")
        message = f"data.path={root} holds no videos. Expected files such as kite.mp4, beside kite.txt."
        if any(path.suffix == ".tar" for path in unsupported):
            message += " Use data=webdataset for tar shards."
        if own_media:
            message += f"\nvidtune wrote {own_media[0]}, and never trains on its own output. To do so, copy the videos."
        raise UserError(message)

    sidecars = _Sidecars(tree, config, decoder)
    listing = Listing(str(root), LazyEntries(len(clips), lambda index: sidecars.entry(clips[index])))
    kept = clips
    if config.conventions:
        kept, listing = _follow_conventions(root, clips, tree, sidecars)

    notices = []
    if own_media:
        notices.append(f"what vidtune itself wrote in {root} is not trained on, such as {own_media[0]}.")
    if unsupported:
        notices.append(f"{len(unsupported)} files in formats that are not read are left out, such as {unsupported[0]}.")
    if frame_folders := [clip for clip in kept if clip in tree]:
        notices.append(
            f"{len(frame_folders)} folders of numbered images are read as clips, such as {frame_folders[0]}. "
            "If they hold stills, give each a caption file."
        )
    return dataclasses.replace(listing, notices=[*notices, *listing.notices])


def _follow_conventions(
    root: Path, clips: list[Path], tree: dict[Path, list[str]], sidecars: "_Sidecars"
) -> tuple[list[Path], Listing]:
    """Leave out side files and test splits, and return the other clips and their listing, with splits and repeats."""
    side_files = find_side_files(root, clips, tree, lambda clip: sidecars.entry(clip).captions)
    left_out = set(side_files.found)
    folder_of = {clip: clip.parent for clip in clips if clip not in left_out}
    # A folder of frames is a clip, whose name says nothing about a split or repeats.
    occupied = {parent for folder in set(folder_of.values()) for parent in (folder, *folder.parents)}
    subfolders = [folder for folder in tree if folder != root and folder in occupied]
    splits = {folder: split for folder, split in split_folders(subfolders).items() if split != "train"}
    split_folder_of = {folder: found for folder in subfolders if (found := nearest_folder(folder, splits))}
    split_of = {folder: splits[found] for folder, found in split_folder_of.items()}
    split_counts = Counter(split_folder_of[folder] for folder in folder_of.values() if folder in split_folder_of)
    clips = [clip for clip, folder in folder_of.items() if split_of.get(folder) != "test"]
    if not clips:
        if folder_of:
            raise UserError(f"Every clip in {root} is in a test split, such as {min(folder_of)}. {TRAINING_ON_TESTS}")
        raise UserError(f"{root} holds only side files such as {side_files.found[0]}, and no clips.")

    named, repeat_notices = repeat_folders(subfolders)
    repeats_of = {folder: named[found] for folder in subfolders if (found := nearest_folder(folder, named))}
    repeats = [repeats_of.get(folder_of[clip], 1) for clip in clips]

    def make_entry(index: int) -> DatasetEntry:
        split: Literal["held_out"] | None = "held_out" if folder_of[clips[index]] in split_of else None
        return dataclasses.replace(sidecars.entry(clips[index]), repeats=repeats[index], split=split)

    return clips, Listing(
        str(root),
        LazyEntries(len(clips), make_entry),
        notices=[*side_files.notices(), *split_notices(split_counts, splits), *repeat_notices],
        repeats=repeats if max(repeats) > 1 else None,
        held_out=[index for index, clip in enumerate(clips) if folder_of[clip] in split_of],
    )


class _Sidecars:
    """Finds and reads the sidecars of the clips in `tree`, which has the names of each folder's files."""

    def __init__(self, tree: dict[Path, list[str]], config: DataConfig, decoder: Decoder) -> None:
        self._by_folded_name = {folder: {fold_name(name): name for name in files} for folder, files in tree.items()}
        self._config = config
        self._decoder = decoder
        self._captions_below: defaultdict[Path, list[Path]] = defaultdict(list)
        for folder in tree:
            if config.conventions and folder.name.lower() in _CAPTION_FOLDERS:
                self._captions_below[folder.parent].append(folder)

    def entry(self, clip: Path) -> DatasetEntry:
        """Return a clip's entry, with its caption and its metadata."""
        # The caption of kite.mp4 is kite.txt or kite.mp4.txt. The name of a folder of frames has no suffix to drop.
        stems = [clip.name] if clip in self._by_folded_name else [clip.stem, clip.name]
        parent = clip.parent
        if self._config.conventions and clip.suffix.lower() in IMAGE_SUFFIXES:
            stems.reverse()  # kite.txt may describe kite.mp4, so kite.jpg.txt comes first.

        def read_sidecar(suffix: str) -> bytes | None:
            # The JSON files in a folder of labels are often boxes or poses, so only captions are looked for there.
            others = self._mirrors(clip) if suffix != ".json" or self._config.caption_column else []
            for folder, stem in itertools.product([parent, *others], stems):
                if name := self._by_folded_name.get(folder, {}).get(fold_name(stem + suffix)):
                    content = _read_small_file(folder / name)
                    if folder == parent or not _ONLY_NUMBERS.fullmatch(content):
                        return content
            return None

        return with_sidecars(clip, read_sidecar, self._config, self._decoder)

    def _mirrors(self, clip: Path) -> list[Path]:
        """Return the other folders that may hold a clip's caption, as labels/cats does for videos/cats/1.mp4."""
        mirrors = []
        for ancestor in clip.parents if self._captions_below else ():
            for captions in self._captions_below.get(ancestor, ()):
                below = clip.parent.relative_to(ancestor).parts
                mirrors.append(captions.joinpath(*below))
                if below and below[0].lower() in MEDIA_WORDS:
                    mirrors.append(captions.joinpath(*below[1:]))
        return mirrors


def captions_beside(file: Path, config: DataConfig) -> tuple[str, ...]:
    """Return the text of the caption files beside a file, without listing its folder.

    The text is read as Latin-1, so use it only to compare two files' captions, and never to train on.
    """

    def read_sidecar(suffix: str) -> bytes | None:
        sidecars = (file.with_name(stem + suffix) for stem in (file.name, file.stem))
        return next(map(_read_small_file, filter(os.path.isfile, sidecars)), None)

    # Any bytes are Latin-1, so a file that is no clip's caption cannot stop the job with its encoding.
    return tuple(filter(None, with_sidecars(file, read_sidecar, config, Decoder("latin-1")).captions))


def count_media(root: Path) -> int:
    """Return the number of videos and images under `root`."""
    return sum(Path(name).suffix.lower() in MEDIA_SUFFIXES for _, names in walk(root) for name in names)


def unlisted_videos(videos: list[Path], listing: Listing) -> list[Path]:
    """Return those of `videos` that are not in a manifest's listing, as clips or as inputs."""
    if not videos:
        return []
    entries = itertools.chain(listing.entries, listing.absent)
    files = (file for entry in entries for file in itertools.chain([entry.path], *entry.inputs.values()))
    listed = {os.path.realpath(str(file)) for file in files}
    return [path for path in videos if os.path.realpath(path) not in listed]


def videos_under(root: Path) -> list[Path]:
    """Return every video file under `root`."""
    files = (folder / name for folder, names in walk(root) for name in names)
    return [path for path in files if path.suffix.lower() in VIDEO_SUFFIXES]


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
    cannot be read becomes the entry's `problem`, unless it only needs `data.encoding`.
    """
    try:
        metadata = _parse_metadata(read_sidecar(".json"), decoder, f"the .json file of {media}")
        if not config.caption_column:
            for suffix in _caption_suffixes(config):
                raw = read_sidecar(suffix)
                if raw is not None:
                    caption = decoder.decode(raw, f"the {suffix} file of {media}")
                    return DatasetEntry(media, (caption.strip(),), metadata)
    except EncodingNotSet:
        raise
    except UserError as error:
        return DatasetEntry(media, problem=str(error).rstrip("."))
    keys = list(metadata)
    caption_keys = (config.caption_column,) if config.caption_column else CAPTION_COLUMNS
    for name in caption_keys if keys else ():
        index = find_column(keys, name)
        if index is not None:
            return DatasetEntry(media, captions_in(metadata[keys[index]]), metadata)
    return DatasetEntry(media, (), metadata)


def _caption_suffixes(config: DataConfig) -> tuple[str, ...]:
    if config.caption_suffix:
        return (f".{config.caption_suffix.lstrip('.').lower()}",)
    return (".txt", ".caption")


def _parse_metadata(raw: bytes | None, decoder: Decoder, name: str) -> Mapping[str, Any]:
    try:
        value = json.loads(decoder.decode(raw, name)) if raw else {}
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
