"""The names under which datasets keep a clip's inputs, in a column, a folder or the ending of a file's name."""

import functools
import re
from collections.abc import Collection, Mapping

from vidtune.config.text_values import shell_override
from vidtune.data.sources.tables import normalize_column

# What other trainers call the built-in inputs, without the words in `_PADDING`.
_OTHER_NAMES: dict[str, tuple[str, ...]] = {
    "control": ("ctrl", "cond", "condition", "conditioning", "vace", "src_video"),
    "mask": ("vace_mask", "src_mask", "inpaint_mask", "inpainting_mask"),
    "reference": ("ref", "vace_reference", "vace_ref", "src_ref"),
    "last_frame": ("end_frame", "end_image", "last_image"),
    "loss_mask": (),
}
# Words that say only that a column or a folder holds files.
_PADDING = frozenset(("video", "clip", "image", "img", "frame", "file", "name", "filename", "path", "dir", "directory"))
# These are controls too, but a dataset may have several, so the user says which one to train with.
_KINDS_OF_CONTROL = ("depth", "pose", "dwpose", "openpose", "densepose", "canny", "hed", "lineart", "scribble", "flow")
# OneTrainer's ending for the mask of its loss, and other words for a picture of the subject's outline.
_KINDS_OF_MASK = ("masklabel", "matte", "alpha", "seg", "segmentation", "annotation")


def is_called(label: str, name: str) -> bool:
    """Return whether the name of a column or a folder, such as `control_videos`, means the input `name`."""
    return any(_is_padded(label, other) for other in (name, *_OTHER_NAMES.get(name, ())))


def input_called(label: str, takes: Collection[str]) -> str | None:
    """Return the one of `takes` that a column or a folder of this name supplies. An input's own name comes first."""
    if not _first_words(tuple(takes)).search(label):
        return None
    for matches in (lambda name: _words(label) == _words(name), lambda name: is_called(label, name)):
        if name := next(filter(matches, takes), None):
            return name
    return None


@functools.lru_cache(maxsize=4096)
def resembles(label: str) -> str | None:
    """Return the built-in input that a column or a folder of this name could be used as, whichever model trains."""
    if not _first_words((*_OTHER_NAMES, *_KINDS_OF_CONTROL, *_KINDS_OF_MASK)).search(label):
        return None
    for name, kinds in (("control", _KINDS_OF_CONTROL), ("mask", _KINDS_OF_MASK)):
        if any(_is_padded(re.sub(r"(?i)[-_ ]maps?$", "", label), kind) for kind in kinds):
            return name
    return next((name for name in _OTHER_NAMES if is_called(label, name)), None)


def advice_on(name: str, label: str, takes: Collection[str], hints: Mapping[str, str]) -> str:
    """Return a sentence or two on how to use a column or a folder that is called `label` and `resembles` an input."""
    advice = hints.get(name) or f"This model takes no {name}."
    if name in takes:
        advice = f"To give it to the model as its {name}, set {shell_override(f'data.inputs.{name}', label)}."
    if name == "mask":
        advice += f" To weight the loss with it, set {shell_override('data.inputs.loss_mask', label)}."
    elif name == "loss_mask":
        advice = f"To weight the loss with it, set {shell_override('data.inputs.loss_mask', label)}."
    elif name not in takes and name not in hints:
        advice += " docs/inputs.md lists the models that do."
    return advice


@functools.cache
def _first_words(names: tuple[str, ...]) -> re.Pattern[str]:
    """Return a pattern that any name of these inputs has. It quickly rules out nearly every file of a large dataset."""
    words = {word for name in names for other in (name, *_OTHER_NAMES.get(name, ())) for word in _words(other)[:1]}
    return re.compile("|".join(map(re.escape, sorted(words))), re.IGNORECASE)


def _is_padded(label: str, name: str) -> bool:
    """Return whether `label` has the words of `name` in order, and besides them only words such as "path"."""
    wanted = _words(name)
    words = _words(label)
    if "".join(words) == "".join(wanted):
        return True
    return [word for word in words if word in wanted or word not in _PADDING] == wanted


@functools.lru_cache(maxsize=4096)
def _words(label: str) -> list[str]:
    return [re.sub(r"(?<!s)s$", "", word) for word in normalize_column(label).split("_") if word]
