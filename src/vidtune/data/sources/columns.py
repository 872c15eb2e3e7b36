"""Tells a layout by its columns."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from vidtune.config.data import DataConfig
from vidtune.errors import UserError, suggest

# In order of preference. A row takes the first of the media columns that it fills.
_MEDIA = ("video", "video_path", "file_path", "file_name", "video_file_name", "filename", "filepath", "path", "file")
_STILLS = ("image", "image_path", "image_file_name")
CAPTIONS = ("caption", "captions", "prompt", "prompts", "text", "description", "cap")
_FACTS = ("type", "id", "split", "url", "duration", "resolution")
_CONDITIONS = re.compile(r"control|reference|vace|mask|input_image|end_image")


class NotAManifest(UserError):
    """A file has a manifest's name, and lists no clips."""


def plain(name: object) -> str:
    """`File Name`, `file-name` and `FILE_NAME` are one column."""
    return re.sub(r"[\s_-]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name)).strip().strip("#*:").strip()).lower()


def find(columns: Sequence[str], name: str) -> int | None:
    squeezed = [plain(column).replace("_", "") for column in columns]
    wanted = plain(name).replace("_", "")
    return squeezed.index(wanted) if wanted in squeezed else None


def is_webvid(columns: Sequence[str]) -> bool:
    return find(columns, "videoid") is not None and not _present(columns, (*_MEDIA, *_STILLS))


def header_score(cells: Sequence[str], config: DataConfig) -> int:
    """How many of the cells name a column that is of use."""
    given = filter(None, (config.path_column, config.caption_column))
    known = _present(cells, (*given, *_MEDIA, *_STILLS, *CAPTIONS, "videoid", "name"))
    return len({*known, *_hub_media(cells)})


def require(columns: Sequence[str], key: str, name: str, manifest: Path) -> int:
    index = find(columns, name)
    if index is None:
        raise UserError(f"data.{key}={name} is not a column of {manifest}. {suggest(name, columns)}")
    return index


@dataclass(frozen=True)
class Roles:
    """Which columns hold what."""

    media: list[int]
    caption: int | None
    unused: list[int]

    @classmethod
    def of(
        cls, columns: Sequence[str], rows: Sequence[Sequence[object]], config: DataConfig, manifest: Path
    ) -> "Roles":
        conditions = [index for index, name in enumerate(columns) if _CONDITIONS.search(plain(name))]
        if config.path_column:
            media = [require(columns, "path_column", config.path_column, manifest)]
        else:
            named = _present(columns, (*_MEDIA, *_STILLS))
            media = named or [index for index in _hub_media(columns) if index not in conditions]
        if not media:
            raise NotAManifest(
                f"{manifest} has no column of paths known by name. Its columns are: {', '.join(columns)[:300]}.\n"
                "Name one with data.path_column, or add a header row such as video,caption."
            )
        others = [index for index, name in enumerate(columns) if name and index not in (*media, *conditions)]
        others = [index for index in others if plain(columns[index]) not in _FACTS and _has_words(rows, index)]
        caption = _caption(columns, others, config, manifest)
        for index in (*media, caption):
            if index is not None and list(map(plain, columns)).count(plain(columns[index])) > 1:
                raise UserError(f"{manifest} has two columns named {columns[index]}. Rename or remove one.")
        return cls(media, caption, [index for index in conditions if index not in (*media, caption)])


def _caption(columns: Sequence[str], others: list[int], config: DataConfig, manifest: Path) -> int | None:
    if config.caption_column:
        return require(columns, "caption_column", config.caption_column, manifest)
    if known := _present(columns, CAPTIONS):
        return known[0]
    # The Hugging Face layout fixes no name for it.
    likely = [index for index in others if re.search("caption|prompt|text|desc", plain(columns[index]))] or others
    return likely[0] if len(likely) == 1 else None


def _has_words(rows: Sequence[Sequence[object]], column: int) -> bool:
    return any(isinstance(cell := row[column], str | list) and re.search(r"[^\W\d]", str(cell)) for row in rows)


def _present(columns: Sequence[str], names: Iterable[str]) -> list[int]:
    return list(dict.fromkeys(index for name in names if (index := find(columns, name)) is not None))


def _hub_media(columns: Sequence[str]) -> list[int]:
    return [index for index, name in enumerate(columns) if plain(name).endswith("_file_name")]
