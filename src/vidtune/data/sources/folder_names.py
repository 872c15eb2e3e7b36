"""What the names of a dataset's subfolders say about their clips: the split, and kohya's number of repeats."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Literal

Split = Literal["train", "validation", "test"]

_SPLITS: dict[str, Split] = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "valset", "eval", "evaluation", "holdout"), "validation"),
    **dict.fromkeys(("test", "testing", "testset"), "test"),
}
# Words that say only that a folder holds clips.
MEDIA_WORDS = frozenset(("video", "videos", "clips", "image", "images", "imgs", "frames", "media", "data"))
TRAINING_ON_TESTS = "To train on them, rename the folder or set data.conventions=false."
_REPEATS = re.compile(r"([0-9]+)_(.*[^\W\d_].*)")
# After these, the number is a measure or a day, as in 24_fps and 12_june_2024.
_UNIT_OR_MONTH = re.compile(
    r"fps|p|px|bit|sec|seconds|frames|deg|degrees|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[-_ ]\d{4}"
)
# A larger number before a name is a year, a date or an id.
_MAX_REPEATS = 999
# This many folders that count up by one are numbered, as 1_intro, 2_beach and 3_city are.
_SHORTEST_SERIES = 3


def _words_of(name: str) -> list[str]:
    """Return the words of a file's or a folder's name in lower case, without its numbers."""
    return re.findall(r"[^\W\d_]+", name.casefold())


def split_folders(folders: Collection[Path]) -> dict[Path, Split]:
    """Return those of `folders` that are named after a split.

    `test` and `test_videos` are. A name such as `test_tube` is only if a `train_tube` lies beside it.
    """
    words = {
        folder: [w for w in _words_of(folder.name) if w not in {*MEDIA_WORDS, "set", "split"}] for folder in folders
    }

    def subject(folder: Path) -> tuple[Path, tuple[str, ...]]:
        return folder.parent, tuple(word for word in words[folder] if word not in _SPLITS)

    named: dict[Path, Split] = {}
    for folder in folders:
        # A folder such as train_val has clips of both kinds, so its name settles nothing.
        if len(splits := {_SPLITS[word] for word in words[folder] if word in _SPLITS}) == 1:
            named[folder] = splits.pop()
    trained = {subject(folder) for folder, split in named.items() if split == "train"}
    found = {folder: split for folder, split in named.items() if not subject(folder)[1] or subject(folder) in trained}
    # Beside a training folder, `dev` is the validation split. Elsewhere it could be anything.
    return found | {one: "validation" for one in folders if words[one] == ["dev"] and (one.parent, ()) in trained}


def split_notices(counts: Mapping[Path, int], splits: Mapping[Path, Split]) -> list[str]:
    """Return a notice for the validation folders and one for the test folders, given the number of clips in each."""
    notices = []
    fates = {
        "validation": "are held out for validation, since that is a validation split.",
        "test": f"are left out, since that is a test split. {TRAINING_ON_TESTS}",
    }
    for split, fate in fates.items():
        if folders := [folder for folder in counts if splits[folder] == split]:
            others = f" and {len(folders) - 1} more such folders" if len(folders) > 1 else ""
            notices.append(f"{sum(counts[folder] for folder in folders)} clips in {folders[0]}{others} {fate}")
    return notices


def repeat_folders(folders: Iterable[Path]) -> tuple[dict[Path, int], list[str]]:
    """Return the repeats of those of `folders` that are named as kohya's `10_kite` is, and notices that say so."""
    siblings: defaultdict[Path, dict[Path, str]] = defaultdict(dict)
    for folder in sorted(folders):
        if (match := _REPEATS.fullmatch(folder.name)) and not _UNIT_OR_MONTH.fullmatch(match[2].lower()):
            siblings[folder.parent][folder] = match[1]
    repeats: dict[Path, int] = {}
    numbered = []
    for digits in siblings.values():
        if any(text.startswith("0") and text != "0" for text in digits.values()):
            continue  # Nobody pads a number of repeats, so these are in order, as 01_intro is.
        if _are_serial_numbers(sorted(map(int, digits.values()))):
            numbered += [folder for folder, text in digits.items() if int(text) <= _MAX_REPEATS]
        else:
            repeats |= {folder: int(text) for folder, text in digits.items() if int(text) <= _MAX_REPEATS}
    notices = []
    if repeated := [f"{folder.name} {count} times" for folder, count in repeats.items() if count > 1]:
        listed = ", ".join(repeated[:5]) + (", …" if len(repeated) > 5 else "")
        notices.append(
            f"the numbers in folders' names are read as repeats, so each epoch draws the clips in {listed}. "
            "If they mean something else, rename the folders or set data.conventions=false."
        )
    if numbered:
        notices.append(
            f"folders such as {numbered[0]} count up by one or from 0, so their numbers are not read as repeats. "
            "To draw some more often, give them weights in data.mix."
        )
    return repeats, notices


def _are_serial_numbers(numbers: list[int]) -> bool:
    """Return whether sorted numbers start at 0, or count up by one with at most a few left out."""
    missing = numbers[-1] - numbers[0] + 1 - len(numbers)
    is_series = len(set(numbers)) == len(numbers) >= _SHORTEST_SERIES and 3 * missing < len(numbers)
    return is_series or numbers[0] == 0


def nearest_folder(path: Path, folders: Collection[Path]) -> Path | None:
    """Return the innermost of `folders` that is `path` or holds it, or None if none does."""
    return next((folder for folder in (path, *path.parents) if folder in folders), None) if folders else None
