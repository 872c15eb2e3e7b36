"""Split folders whose clips are listed by manifests, as in Hugging Face's videofolder layout."""

import dataclasses
import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from vidtune.data.sources.concatenate import concatenate
from vidtune.data.sources.entry import Listing
from vidtune.data.sources.folder import count_media
from vidtune.data.sources.folder_names import (
    MEDIA_WORDS,
    TRAINING_ON_TESTS,
    Split,
    nearest_folder,
    split_folders,
    split_notices,
)
from vidtune.errors import UserError


def top_level_splits(root: Path) -> dict[Path, Split]:
    """Return the split folders in `root` and its data/ folder, or else those in a subfolder such as videos/.

    A validation or test folder counts only if it has clips, since a project's own test/ folder has none.
    """
    children = _subfolders(root)
    # The manifest in train/ may list the clips in videos/train/, which must not be read a second time.
    return _splits_among([*children, *_subfolders(root / "data")]) or _splits_among(
        [below for child in children if child.name.lower() in MEDIA_WORDS for below in _subfolders(child)]
    )


def _splits_among(folders: list[Path]) -> dict[Path, Split]:
    splits = split_folders(sorted(folders))
    return {folder: split for folder, split in splits.items() if split == "train" or count_media(folder)}


def _subfolders(folder: Path) -> list[Path]:
    if not folder.is_dir():
        return []
    with os.scandir(folder) as entries:  # A dataset's folder may have millions of files.
        return [Path(entry) for entry in entries if entry.is_dir() and not entry.name.startswith(".")]


def join_splits(splits: dict[Path, Split], open_folder: Callable[[Path], Listing]) -> Listing:
    """List each training and validation folder by itself, with its own manifest, and return them as one dataset."""
    listings = []
    counts = {}
    for folder, split in splits.items():
        if split == "train":
            listings.append(open_folder(folder))
        elif split == "test":
            counts[folder] = count_media(folder)
        else:
            listing = open_folder(folder)
            entries = [dataclasses.replace(entry, split="held_out") for entry in listing.entries]
            listings.append(dataclasses.replace(listing, entries=entries))
            counts[folder] = len(entries)
    layout = " and ".join(listing.layout for listing in listings)
    return concatenate(layout, listings, split_notices(counts, splits))


def apply_splits(listing: Listing, splits: dict[Path, Split]) -> Listing:
    """Hold out or leave out the rows of one manifest by the folders that their files are in.

    A row that names its own split keeps it.
    """
    if set(splits.values()) <= {"train"}:
        return listing
    entries = []
    counts: Counter[Path] = Counter()
    for entry in listing.entries:
        folder = nearest_folder(Path(str(entry.path)), splits)
        if folder is None or entry.split or splits[folder] == "train":
            entries.append(entry)
            continue
        counts[folder] += 1
        if splits[folder] == "validation":
            entries.append(dataclasses.replace(entry, split="held_out"))
    if not entries:
        raise UserError(f"Every clip in {listing.layout} is in a test split. {TRAINING_ON_TESTS}")
    return dataclasses.replace(listing, entries=entries, notices=[*listing.notices, *split_notices(counts, splits)])
