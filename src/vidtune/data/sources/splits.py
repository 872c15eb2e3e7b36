"""Split folders whose clips are listed by manifests, as in Hugging Face's videofolder layout."""

import dataclasses
import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from vidtune.data.sources.concatenate import concatenate
from vidtune.data.sources.entry import Listing
from vidtune.data.sources.folder import count_media
from vidtune.data.sources.folder_names import TRAINING_ON_TESTS, Split, nearest_folder, split_folders, split_notices
from vidtune.errors import UserError


def top_level_splits(root: Path) -> dict[Path, Split]:
    """Return the split folders in `root`, or in its data/ folder, where the Hugging Face hub often has them.

    A validation or test folder counts only if it has clips, since a project's own test/ folder has none.
    """
    children = []
    for place in filter(Path.is_dir, (root, root / "data")):
        with os.scandir(place) as entries:  # A dataset's folder may have millions of files.
            children += [Path(entry) for entry in entries if entry.is_dir() and not entry.name.startswith(".")]
    splits = split_folders(sorted(children))
    return {folder: split for folder, split in splits.items() if split == "train" or count_media(folder)}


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
