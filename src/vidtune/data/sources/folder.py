"""Videos in a folder tree, each beside a .txt caption and, optionally, a .json of metadata."""

import codecs
from pathlib import Path

from vidtune.data.sources.entry import Entry
from vidtune.data.video import VIDEO_SUFFIXES
from vidtune.errors import UserError
from vidtune.files import read_json


def read_folder(folder: Path) -> list[Entry]:
    videos = [
        path
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() in VIDEO_SUFFIXES
        and not path.is_dir()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    if not videos:
        raise UserError(f"data.path={folder} holds no videos. Expected files such as kite.mp4, beside kite.txt.")
    return [_entry(path) for path in videos]


def _entry(video: Path) -> Entry:
    caption, metadata = video.with_suffix(".txt"), video.with_suffix(".json")
    return Entry(
        video,
        _read_caption(caption) if caption.is_file() else None,
        read_json(metadata) if metadata.is_file() else {},
    )


def _read_caption(path: Path) -> str:
    raw = path.read_bytes()
    try:
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from error
    return text.replace("\r\n", "\n").strip()
