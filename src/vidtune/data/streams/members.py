"""Tells the clips in a sample of a tar shard from their named inputs, as in `0001.mp4` and `0001.control.mp4`.

A member is given by what follows the sample's key in its name, such as ".control.mp4". An input's *label* is the last
part of that before the file type, without the number that several images have, as in ".reference.2.png".
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from vidtune.config.schema import DataConfig
from vidtune.data.clip_warnings import count_inputs
from vidtune.data.items import ProbeResult
from vidtune.data.sources.input_names import advice_on, input_called, resembles
from vidtune.data.sources.tables import normalize_column
from vidtune.data.video import IMAGE_SUFFIXES, MEDIA_SUFFIXES, VIDEO_SUFFIXES, natural_order
from vidtune.errors import UserError
from vidtune.types import Input
from vidtune.utils import console
from vidtune.utils.console import printable

# In ".v1.control.mp4", the owner ".v1" says that the input belongs to the clip ".v1.mp4" alone.
_MEMBER = re.compile(r"(?P<owner>.*?)\.(?P<label>[^.]*[^.\d_-])(?P<number>[._-]?\d+)?\.\w+")


class Members(NamedTuple):
    """The videos and images of one sample.

    Attributes:
        clips: The member of each clip, with the members of each of its inputs.
        unused: The labels of the members that look like inputs, and that the model is not given.
    """

    clips: dict[str, dict[str, list[str]]]
    unused: set[str]


def sort_members(members: Iterable[str], config: DataConfig, takes: Mapping[str, Input]) -> Members:
    """Find a sample's clips, in their stored order, and give each those of `takes` that it has."""
    media = [member for member in members if member.endswith(tuple(MEDIA_SUFFIXES))]
    parts = {member: match for member in media if (match := _MEMBER.fullmatch(member))}
    names = {member: name for member, match in parts.items() if (name := _input_of(match, config, takes))}
    lookalikes = [
        member
        for member, match in parts.items()
        if member not in names
        and config.conventions
        and (input_called(match["label"], takes) or resembles(match["label"]))
    ]
    candidates = [member for member in media if member not in names and member not in lookalikes]
    if not candidates and not names:
        candidates, lookalikes = lookalikes, []  # A dataset of nothing but depth videos trains on those.

    # Videos come first, because an image beside a video is its thumbnail.
    kinds = ([clip for clip in candidates if clip.endswith(tuple(known))] for known in (VIDEO_SUFFIXES, IMAGE_SUFFIXES))
    clips: dict[str, dict[str, list[str]]] = {clip: {} for clip in next(filter(None, kinds), [])}
    for clip, inputs in clips.items():
        # An input with no owner serves every clip that has none of its own.
        for owners in (("",), (clip, clip.rpartition(".")[0])):
            own = [member for member in sorted(names, key=natural_order) if parts[member]["owner"] in owners]
            inputs |= {names[first]: [member for member in own if names[member] == names[first]] for first in own}

    used = {member for inputs in clips.values() for files in inputs.values() for member in files}
    labels = {parts[member]["label"] for member in (*lookalikes, *names) if clips and member not in used}
    # The user knows of an input that they have turned off, or have taken from elsewhere.
    return Members(
        clips, {label for label in labels if (input_called(label, takes) or resembles(label)) not in config.inputs}
    )


def describe_members(layout: str, clips: Sequence[ProbeResult], config: DataConfig, takes: Mapping[str, Input]) -> None:
    """Print which inputs the first `clips` of a stream have, and refuse the stream if none has one that it needs."""
    listed = [clip for clip in clips if not clip.entry.problem]
    # A clip that is skipped has no item, and a clip of an encoded shard has no files.
    found = {name for clip in listed for name in (clip.item.inputs if clip.item else clip.entry.inputs)}
    for name, declared in takes.items():
        label = config.inputs.get(name)
        if name in found or not listed or not (declared.required or label):
            continue
        member = f"0001.{label or name}.{'mp4' if declared.kind == 'video' else 'png'}"
        lack = f"of the first clips in {printable(layout)} has a {name}. Expected {member} beside 0001.mp4."
        if declared.required:
            raise UserError(f"None {lack}\nThis model needs it. Name another member with data.inputs.{name}=NAME.")
        console.warn(f"none {lack}")
    if line := count_inputs(clips):
        console.say(line)


def unused_notice(label: str, takes: Mapping[str, Input], hints: Mapping[str, str]) -> str:
    """Say that the members with this label are not used, and how to use them if the model could."""
    name = input_called(label, takes) or resembles(label) or label
    return f"the members KEY.{label}.* are not used. {advice_on(name, label, takes, hints)}"


def _input_of(member: re.Match[str], config: DataConfig, takes: Mapping[str, Input]) -> str | None:
    """Return the input that a member supplies: the one that `data.inputs` names it for, or else its namesake."""
    labels = {normalize_column(member["label"]), normalize_column(member["label"] + (member["number"] or ""))}
    for name, chosen in config.inputs.items():
        if chosen and name in takes and normalize_column(str(chosen)) in labels:
            return name
    called = input_called(member["label"], takes) if config.conventions else None
    return None if called in config.inputs else called
