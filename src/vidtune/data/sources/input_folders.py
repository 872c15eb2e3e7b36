"""Finds the files of an input by their clip's name: in a folder such as control/, or beside it as kite_control.mp4."""

import functools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from vidtune.config.schema import DataConfig
from vidtune.data.sources.entry import fold_name, walk
from vidtune.data.sources.folder import captions_beside
from vidtune.data.sources.folder_names import MEDIA_WORDS
from vidtune.data.sources.input_names import resembles
from vidtune.data.video import IMAGE_SUFFIXES, MEDIA_SUFFIXES, natural_order

# Words that mark the clip itself, as in target/ beside control/, or in kite_rgb.mp4 beside kite_mask.mp4.
_CLIP_WORDS = frozenset((*MEDIA_WORDS - {"data"}, "clip", "img", "rgb", "gt", "target", "targets"))
_SEPARATOR = re.compile(r"[-_. ]")
_NUMBER_AT_END = re.compile(r"[-_. ]\d+$")
# The names in this many folders are kept at a time, which bounds the memory for a dataset of millions.
_FOLDERS_KEPT = 1024

# Files and folders of frames, by a name of the clip to which they belong.
_ByName = dict[str, list[Path]]


class Tree:
    """The folders of one dataset, which are read when they are first asked about. It is thread-safe."""

    def __init__(self, root: Path, config: DataConfig) -> None:
        self.root = root
        self._config = config
        self.subfolders = functools.cache(_subfolders)
        self.media = functools.lru_cache(_FOLDERS_KEPT)(_media)
        self.namesakes = functools.lru_cache(_FOLDERS_KEPT)(self._namesakes)

    def top(self, clip: Path) -> Path:
        """Return the dataset's folder, or the clip's own if a manifest lists it from elsewhere."""
        return self.root if clip.is_relative_to(self.root) else clip.parent

    def ancestors(self, clip: Path) -> Sequence[Path]:
        """Return the folders in which an input's folder may lie, from the clip's own to the one above `top`."""
        return clip.parents[: len(clip.parts) - len(self.top(clip).parts) + 1]

    def folders_around(self, clips: Sequence[Path]) -> set[str]:
        """Return the names of the folders that could hold the inputs of these clips."""
        ancestors = {ancestor for clip in clips for ancestor in self.ancestors(clip)}
        return {folder.name for ancestor in ancestors for folder in self.subfolders(ancestor)}

    def endings_beside(self, clips: Sequence[Path]) -> set[str]:
        """Return what follows these clips' names in the names of the files beside them, as "mask" in kite_mask.png."""
        stems = set(map(_stem, clips))
        others = (other for folder in {clip.parent for clip in clips} for other in self.media(folder))
        return {word for other in others for word, rest in _ends_of(other) if rest in stems}

    def has_own_caption(self, file: Path, *owners: Path) -> bool:
        """Return whether a file is a clip after all, as face_mask.mp4 is if its caption is not that of face.mp4."""
        captions = captions_beside(file, self._config)
        return bool(captions) and all(captions != captions_beside(owner, self._config) for owner in owners)

    def has_captioned_clips(self, folder: Path) -> bool:
        """Return whether a folder has clips with captions of their own, as masks/ may beside hats/ and shoes/."""
        files = (parent / name for parent, names in walk(folder) for name in names)
        first = next((file for file in files if file.suffix.lower() in MEDIA_SUFFIXES), None)
        if first is None or not self.has_own_caption(first):
            return False
        others = (other for other in (folder.parent, *self.subfolders(folder.parent)) if other != folder)
        mirrors = (self.media(other / first.parent.relative_to(folder)) for other in others)
        return self.has_own_caption(first, *(file for media in mirrors for file in media.get(_stem(first), ())))

    def _namesakes(self, folder: Path, below: tuple[str, ...]) -> Counter[str]:
        """Count the clips of each name at the path `below` in all of a folder's subfolders."""
        of_clips = (child for child in self.subfolders(folder) if not resembles(child.name))
        return Counter(stem for child in of_clips for stem in _media(child.joinpath(*below)))


class InputFolders:
    """Finds one input for the clips of a dataset. It is thread-safe.

    Args:
        tree: The dataset's folders.
        kind: The input's `Input.kind`.
        place: The folder that has the input, or else a test of whether the name of a folder or the ending of a file's
            name means it.
        beside: Whether to look beside the clips too.
        taken: Folders that hold other inputs, whatever they are called.
        may_hold_clips: Whether a folder with this input's name counts as clips if its files have their own captions.

    Attributes:
        looks_above: Whether a folder beside the dataset's own counts even if that is not called something like videos/.
    """

    def __init__(
        self,
        tree: Tree,
        kind: str,
        place: Path | Callable[[str], bool],
        beside: bool,
        taken: Sequence[Path] = (),
        may_hold_clips: bool = False,
    ) -> None:
        self._tree = tree
        self._kind = kind
        self._folder = place if isinstance(place, Path) else None
        self._is_label: Callable[[str], bool] = lambda _: False
        if not isinstance(place, Path):
            self._is_label = functools.lru_cache(4096)(place)
        self._looks_beside = beside and self._folder is None
        self._taken = taken
        self._may_hold_clips = may_hold_clips
        self._has_captioned_clips = functools.lru_cache(_FOLDERS_KEPT)(tree.has_captioned_clips)
        self.looks_above = True
        self._labeled_in = functools.cache(self._find_labeled)
        self._is_within = functools.lru_cache(_FOLDERS_KEPT)(self._is_within_own_folder)
        self._beside = functools.lru_cache(_FOLDERS_KEPT)(self._index_beside)
        self._renamed = functools.lru_cache(_FOLDERS_KEPT)(self._index_renamed)

    def holds(self, path: Path) -> bool:
        """Return whether a file or a folder of frames of the dataset belongs to this input."""
        if self._is_within(path.parent) or (path.suffix.lower() not in MEDIA_SUFFIXES and self._is_within(path)):
            return True
        return self._looks_beside and path in self._beside(path.parent)[1]

    def place(self, clip: Path) -> str | None:
        """Return a few words on where a clip should have this input, or None if the clips around it have none."""
        if folders := [folder for _, folder in self._folders_for(clip)]:
            return str(folders[0])
        if self._looks_beside and (files := self._beside(clip.parent)[1]):
            return f"files such as {min(files).name}"
        return None

    def files(self, clip: Path) -> list[Path]:
        """Return the files of a clip's input, from the nearest place that has any."""
        names = _names_of(clip)
        if self._looks_beside:
            by_name = self._beside(clip.parent)[0]
            if found := next(filter(None, map(by_name.get, (*names, ""))), None):
                return self._of_the_right_kind(found)
        for ancestor, folder in self._folders_for(clip):
            below = clip.parent.relative_to(ancestor).parts
            for mirror in dict.fromkeys((below, tuple(part for part in below if not _holds_clips(part)), below[1:])):
                found = self._named_after(clip, folder.joinpath(*mirror))
                # cats/1.mp4 and dogs/1.mp4 cannot both have control/1.mp4.
                is_guess = found and below and mirror == below[1:] and not _holds_clips(below[0])
                if found and not (is_guess and self._has_namesake(clip, ancestor, folder, mirror)):
                    return self._of_the_right_kind(found)
            if not below and self._is_the_only_clip(clip) and _has_only_images(self._tree.media(folder)):
                return [folder]  # kite/masks/0001.png, beside kite/video.mp4.
        return []

    def _is_within_own_folder(self, folder: Path) -> bool:
        root = self._tree.root
        if self._folder:
            return folder.is_relative_to(self._folder) and not root.is_relative_to(self._folder)
        depth = len(folder.parts) - len(root.parts)
        return folder.is_relative_to(root) and any(map(self._is_labeled, (folder, *folder.parents)[:depth]))

    def _is_labeled(self, folder: Path) -> bool:
        return self._is_label(folder.name) and not (self._may_hold_clips and self._has_captioned_clips(folder))

    def _folders_for(self, clip: Path) -> Iterator[tuple[Path, Path]]:
        """Yield each folder that may have a clip's input, after the folder whose tree of clips it mirrors."""
        top = self._tree.top(clip)
        if self._folder:
            yield top, self._folder
            return
        for ancestor in self._tree.ancestors(clip):
            if ancestor.is_relative_to(top) or self.looks_above or _holds_clips(top.name):
                yield from ((ancestor, one) for one in self._labeled_in(ancestor) if not clip.is_relative_to(one))

    def _find_labeled(self, folder: Path) -> list[Path]:
        return [one for one in self._tree.subfolders(folder) if self._is_labeled(one) and one not in self._taken]

    def _has_namesake(self, clip: Path, ancestor: Path, folder: Path, below: tuple[str, ...]) -> bool:
        stem = _names_of(clip)[0]
        # The count includes the input's own folder if that has an unusual name.
        is_counted = folder.parent == ancestor and not resembles(folder.name)
        own = is_counted and stem in self._tree.media(folder.joinpath(*below))
        return self._tree.namesakes(ancestor, below)[stem] - own > 1

    def _is_the_only_clip(self, clip: Path) -> bool:
        others = (stem for stem in self._tree.media(clip.parent) if stem != _names_of(clip)[0])
        return clip.parent != self._tree.root and all(map(self._is_marker, others))

    def _named_after(self, clip: Path, folder: Path) -> list[Path]:
        """Return what an input's folder has under a clip's name, or else under that name with a word or a number."""
        names, siblings = _names_of(clip), self._tree.media(clip.parent)
        exact = next(filter(None, map(self._tree.media(folder).get, names[:2])), [])
        if exact and self._kind != "images":
            return exact
        renamed = (file for name in names for file in self._renamed(folder).get(name, ()))
        # kite_2.png belongs to the clip kite_2, if there is one.
        return [*dict.fromkeys((*exact, *(file for file in renamed if _stem(file) not in siblings)))]

    def _index_renamed(self, folder: Path) -> _ByName:
        index: _ByName = defaultdict(list)
        for stem, files in self._tree.media(folder).items():
            for form in self._without_number(stem):
                for name in (form, *(rest for word, rest in _ends_of(form) if self._is_marker(word))):
                    index[name] += files
        return index

    def _index_beside(self, folder: Path) -> tuple[_ByName, set[Path]]:
        """Return the input's files among the clips of a folder, by their clip's name and as a set.

        A file that is called only mask.png, say, belongs to every clip there, and is under the name "".
        """
        media = self._tree.media(folder)
        marked = {stem: forms for stem in media if self._is_marked(forms := self._without_number(stem))}
        clips = (files for stem, files in media.items() if not resembles(stem)) if marked else ()
        owners = {name: files[0] for files in clips for name in _names_of(files[0])}
        index: _ByName = defaultdict(list)
        for stem, forms in marked.items():
            files = media[stem]
            names = [rest for form in forms for word, rest in _ends_of(form) if rest in owners and self._is_label(word)]
            if names and not self._tree.has_own_caption(files[0], owners[names[0]]):
                index[names[0]] += files
            elif any(map(self._is_label, forms)) and files[0].is_file() and not self._tree.has_own_caption(files[0]):
                index[""] += files
        return index, {file for files in index.values() for file in files}

    def _without_number(self, stem: str) -> list[str]:
        """Return a file's stem, and what is left of it without the number that tells several images apart."""
        return [*dict.fromkeys((stem, _NUMBER_AT_END.sub("", stem)))] if self._kind == "images" else [stem]

    def _is_marked(self, stems: list[str]) -> bool:
        return any(self._is_label(word) for stem in stems for word, _ in [(stem, ""), *_ends_of(stem)])

    def _is_marker(self, word: str) -> bool:
        return word in _CLIP_WORDS or self._is_label(word) or resembles(word) is not None

    def _of_the_right_kind(self, files: list[Path]) -> list[Path]:
        """Leave out a control video's thumbnail, or the video beside a reference image."""
        if self._kind != "mask":
            wants_images = self._kind != "video"
            files = [file for file in files if (file.suffix.lower() in IMAGE_SUFFIXES) == wants_images] or files
        return sorted(files, key=lambda file: natural_order(file.name))


def _subfolders(folder: Path) -> list[Path]:
    return sorted(Path(entry) for entry in _scan(folder) if entry.is_dir())


def _media(folder: Path) -> _ByName:
    """Return a folder's videos, images and subfolders by their stems."""
    media: _ByName = defaultdict(list)
    for entry in _scan(folder):
        if (path := folder / entry.name).suffix.lower() in MEDIA_SUFFIXES or entry.is_dir():
            media[_stem(path)].append(path)
    return {stem: sorted(files) for stem, files in media.items()}


def _scan(folder: Path) -> Iterator[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            yield from (entry for entry in entries if not entry.name.startswith("."))
    except (OSError, ValueError):
        return  # It is not there, or is another user's, as the folder above a dataset may be.


def _stem(path: Path) -> str:
    return fold_name(path.stem if path.suffix.lower() in MEDIA_SUFFIXES else path.name)


def _names_of(clip: Path) -> list[str]:
    """Return the names by which an input may refer to a clip: its stem, its name, and its stem without "video"."""
    stem = _stem(clip)
    return [stem, fold_name(clip.name), *(rest for word, rest in _ends_of(stem) if word in _CLIP_WORDS)]


def _ends_of(stem: str) -> Iterator[tuple[str, str]]:
    """Yield each run of words at either end of a stem, with the rest of it."""
    for match in _SEPARATOR.finditer(stem):
        head, tail = stem[: match.start()], stem[match.end() :]
        if head and tail:
            yield tail, head
            yield head, tail


def _holds_clips(name: str) -> bool:
    """Return whether a folder's name says only that it has the clips, as videos and target_videos do."""
    return _CLIP_WORDS.issuperset(_SEPARATOR.split(name.lower()))


def _has_only_images(media: _ByName) -> bool:
    return bool(media) and all(file.suffix.lower() in IMAGE_SUFFIXES for files in media.values() for file in files)
