"""Examines a file that lies where an encoded shard belongs: whether vidtune wrote it, and what is left of it."""

import json
import math
import re
import tarfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from vidtune.data.streams import encoded

# The names that `encoded.write_shard` gives to a shard's first member, and to the description of a clip.
_FIRST_MEMBER = re.compile(r"header\.(vidtune\.json|[0-9a-f]{40}\.safetensors)")
_CLIP_DESCRIPTION = re.compile(r"\d+\.vidtune\.json")


@dataclass
class ExistingShard:
    """An encoded shard on disk, which may have been cut short.

    Attributes:
        header: Its header, or None if the damage starts there.
        clips: The content hash of each clip before any damage, by the clip's path or its name in a tar shard.
        is_whole: Whether every member is there. The tensors are not read: training checks those as it uses them.
    """

    header: dict[str, Any] | None = None
    clips: dict[str, str] = field(default_factory=dict)
    is_whole: bool = False

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """Examine the file at `path`. Return None if it is anything but an encoded shard or an empty file."""
        if not path.is_file():
            return None
        size = path.stat().st_size
        shard = cls()
        is_ours = size == 0
        try:
            with tarfile.open(path, "r:") as archive:
                first = archive.next()
                if first is None or not _FIRST_MEMBER.fullmatch(first.name):
                    return None
                is_ours = True
                shard.header = encoded.stored_header(path)
                for member in archive:
                    if _CLIP_DESCRIPTION.fullmatch(member.name) and (content := archive.extractfile(member)):
                        description = json.load(content)
                        shard.clips[description["name"]] = description["digest"]
                # tarfile takes a missing or garbled member for the end. At the real end, two empty blocks follow and
                # the record is filled up.
                records = math.ceil((archive.offset + 2 * tarfile.BLOCKSIZE) / tarfile.RECORDSIZE)
                shard.is_whole = shard.header is not None and size == records * tarfile.RECORDSIZE
        except (tarfile.TarError, ValueError, KeyError, TypeError):
            pass  # The damage starts here.
        return shard if is_ours else None
