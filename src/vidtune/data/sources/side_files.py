"""Finds the masks, control videos, references and thumbnails that lie among a folder's clips and belong to them."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from vidtune.data.sources.entry import fold_name
from vidtune.data.sources.folder_names import MEDIA_WORDS
from vidtune.data.video import VIDEO_SUFFIXES
from vidtune.data.video.images import could_be_video_frame

# The words that mark a side file, in its own name or in a folder's.
_KIND = (
    r"(?:mask|matte|alpha|seg|segmentation|annotation|control|ctrl|cond|condition|conditioning|depth|pose|dwpose|"
    r"openpose|densepose|canny|hed|softedge|lineart|scribble|trimap|masked|flow|ref|reference|thumb|thumbnail|preview|"
    r"poster|(?:first|last|start|end)[-_ ]?frame)s?"
)
_IS_KIND = re.compile(rf"(?:src[-_])?{_KIND}(?:[-_ ]?(?:video|image|map)s?)?")
# These words mark a side file only after its clip's name. As a folder's name they are as often a class of clips.
_KIND_AS_SUFFIX = r"(?:normal|edge|skeleton|proxy|cover)s?"
_KIND_AT_AN_END = re.compile(rf"[-_. ](?:{_IS_KIND.pattern}|{_KIND_AS_SUFFIX})(?:[-_.]?\d+)?$|^{_KIND}[-_. ]")
_KIND_IN_FOLDER = re.compile(rf"(?<![a-z]){_KIND}(?![a-z])")
# The clip itself may be marked too, as kite_rgb.mp4 beside kite_mask.mp4 is.
_MARK_OF_CLIP = re.compile(r"[-_. ](?:rgb|video|target|gt)$")
# OneTrainer's endings and ai-toolkit's folder can mean nothing else.
_ONETRAINER_ENDINGS = ("-masklabel", "-condlabel")
_AI_TOOLKIT_FOLDER = "_controls"


class SideFiles(NamedTuple):
    """The files that belong to a clip, and those that are named as if they did but have captions of their own."""

    found: list[Path]
    captioned: list[Path]

    def notices(self) -> list[str]:
        """Return a notice for each kind that there is."""
        notices = []
        if self.found:
            notices.append(
                f"{len(self.found)} side files (masks, controls, references or thumbnails of other clips) are left "
                f"out, such as {self.found[0]}. To train on one, give it a caption that differs from its clip's, in "
                f"{self.found[0].name}.txt. To train on all, set data.conventions=false."
            )
        if self.captioned:
            notices.append(
                f"{len(self.captioned)} files are named like the masks or controls of other clips, and train because "
                f"they have captions of their own, such as {self.captioned[0]}."
            )
        return notices


def find_side_files(
    root: Path, clips: Sequence[Path], tree: Mapping[Path, list[str]], captions_of: Callable[[Path], tuple[str, ...]]
) -> SideFiles:
    """Return the side files among `clips`. One with a caption that differs from its clip's is a clip itself.

    `tree` has the names of the files in each folder under `root`. `captions_of` is called only for likely side files
    and their clips.
    """
    owners = _Owners(root, clips, tree)
    result = SideFiles([], [])
    for clip in clips:
        owner, is_marked = owners.of(clip)
        is_control = _AI_TOOLKIT_FOLDER in clip.parts[len(root.parts) :]
        if owners.stems[clip].endswith(_ONETRAINER_ENDINGS):
            result.found.append(clip)
        elif owner or is_control:
            captions = captions_of(clip)
            of_owner = captions_of(owner) if owner and (captions or not is_marked) else ()
            # Many datasets give every clip the same caption, so that does not make yoga_poses/1.mp4 a side file.
            if any(captions) and (captions != of_owner or owners.is_in_a_subjects_folder(clip)):
                result.captioned.extend([clip] if is_marked else [])
            # Uncaptioned images/1.png and videos/1.mp4 may have nothing to do with each other.
            elif is_control or is_marked or any(of_owner) or _is_thumbnail(clip, owner):
                result.found.append(clip)
    return result


class _Owners:
    """Finds the clip to which a file would belong, going by names alone."""

    def __init__(self, root: Path, clips: Sequence[Path], tree: Mapping[Path, list[str]]) -> None:
        self._tree = tree
        self.stems = {clip: fold_name(clip.name if clip in tree else clip.stem) for clip in clips}
        # For each folder within one such as masks/, the outermost such folder. Parents come first in the tree.
        self._marked_folder: dict[Path, Path] = {}
        for folder in tree:
            if folder.parent in self._marked_folder:
                self._marked_folder[folder] = self._marked_folder[folder.parent]
            elif folder != root and _KIND_IN_FOLDER.search(fold_name(folder.name)):
                self._marked_folder[folder] = folder
        # The clips in each folder, and those at any depth below it, by the names that side files may give them.
        self._in_folder: defaultdict[Path, dict[str, Path]] = defaultdict(dict)
        self._below: defaultdict[Path, dict[str, Path]] = defaultdict(dict)
        self._videos_below: defaultdict[Path, dict[str, Path]] = defaultdict(dict)
        wanted = {folder.parent for folder in tree if folder in self._marked_folder or _holds_stills(folder)}
        for clip in sorted(clips, key=_is_video):  # Of a video and an image with one stem, the video is kept.
            stem = self.stems[clip]
            self._in_folder[clip.parent] |= dict.fromkeys(
                (stem, fold_name(clip.name), _MARK_OF_CLIP.sub("", stem)), clip
            )
        for folder, names in self._in_folder.items():
            if folder not in self._marked_folder:
                for above in wanted.intersection((folder, *folder.parents)):
                    self._below[above] |= names
                    self._videos_below[above] |= {name: clip for name, clip in names.items() if _is_video(clip)}

    def is_in_a_subjects_folder(self, clip: Path) -> bool:
        """Return whether the folder that marks a file has other words in its name too, as yoga_poses/ has."""
        folder = self._marked_folder.get(clip.parent)
        if folder is None:
            return False
        other_words = re.findall(r"[^\W\d_]+", _KIND_IN_FOLDER.sub("", fold_name(folder.name)))
        return not {*MEDIA_WORDS, "map", "maps", "src", "train"}.issuperset(other_words)

    def of(self, clip: Path) -> tuple[Path | None, bool]:
        """Return the clip that `clip` is named after, or None, and whether a word such as "mask" marks it."""
        stem, parent = self.stems[clip], clip.parent
        beside = self._in_folder[parent]
        unmarked = _KIND_AT_AN_END.sub("", stem)
        if unmarked != stem and beside.get(unmarked, clip) != clip:  # kite_mask.mp4
            return beside[unmarked], True
        if not _is_video(clip) and _is_video(beside[stem]):  # kite.jpg
            return beside[stem], False
        if _IS_KIND.fullmatch(stem):  # kite/mask.mp4, beside the only clip in its folder.
            others = {other for other in beside.values() if not _IS_KIND.fullmatch(self.stems[other])}
            if len(others) == 1:
                return others.pop(), True

        # The images in masks/0001.png and masks/0002.png have been taken for the frames of one clip.
        is_series = clip in self._tree and (self._marked_folder.get(clip) == clip or _holds_stills(clip))
        folder = clip if is_series else parent
        if is_series:
            stem = fold_name(Path(self._tree[clip][0]).stem)
        if marked := self._marked_folder.get(folder):  # masks/kite.png, _controls/kite.depth.jpg
            below = self._below[marked.parent]
            names = (stem, unmarked, stem.rpartition(".")[0], re.sub(r"[-_]\d+$", "", stem))
            return next((below[name] for name in names if below.get(name, clip) != clip), None), True
        if _holds_stills(folder) and not _is_video(clip):  # images/kite.png, the first frame of videos/kite.mp4
            return self._videos_below[folder.parent].get(stem), False
        return None, False


def _is_thumbnail(image: Path, owner: Path | None) -> bool:
    """Return whether an image that shares a video's name, and has no caption to go by, is that video's thumbnail."""
    return owner is not None and owner.parent == image.parent and could_be_video_frame(image)


def _is_video(clip: Path) -> bool:
    return clip.suffix.lower() in VIDEO_SUFFIXES


def _holds_stills(folder: Path) -> bool:
    return folder.name.lower() in ("image", "images", "imgs", "frames")
