"""The review page: one HTML file that shows every clip with its caption and its flags, worst first."""

import base64
import functools
import hashlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import jinja2
from PIL import Image

from vidtune.data.video import UnusableVideo
from vidtune.preparation.clips import STRIP_FRAMES, encode_strip
from vidtune.preparation.manifest import Manifest, Row, file_name, flags_of, has_caption
from vidtune.preparation.merging import clip_under, is_row_of
from vidtune.preparation.scan import PREVIEW_AREA
from vidtune.preparation.state import State
from vidtune.utils.allocation import core_count
from vidtune.utils.outputs import Output
from vidtune.utils.prefetch import prefetch

_TEMPLATES = Path(__file__).parent / "templates"
# How much each flag harms training. Any other flag counts as 1.
_SEVERITY = {"missing": 64, "black": 32, "frozen": 16, "changed": 8, "blurred": 4, "enlarged": 2, "duplicate": 2}
# The pictures of a clip take about 10 KiB.
_MAX_CLIPS_WITH_PICTURES = 5000
# This line of the template tells the page from anyone else's.
_MARK = b'<meta name="generator" content="vidtune prepare">'


class _Card(NamedTuple):
    """What the page shows of one row. `line` is its line in the manifest, and `link` the URL that plays it."""

    line: int
    row: Row
    flags: dict[str, str]
    scores: dict[str, float]
    captions: list[object]
    link: str


class ReviewPage:
    """The file review.html in the folder `out`."""

    def __init__(self, out: Path) -> None:
        self.path = out / "review.html"
        self._output = Output(self.path, "--out")

    def require_writable(self) -> None:
        """Raise `UserError` if the file is someone else's."""
        self._output.require_replaceable("a review page", _is_review_page)

    def write(self, rows: Sequence[Row], unusable: dict[Path, str], manifest: Manifest, state: State) -> None:
        """Write the page on the manifest's `rows`, and on the files that were left out."""
        cards = sorted((_card(line, row) for line, row in enumerate(rows, start=1)), key=_badness, reverse=True)
        script = (_TEMPLATES / "review.js").read_text(encoding="utf-8")
        # Every value is escaped, since captions and file names may hold any text.
        environment = jinja2.Environment(
            loader=jinja2.FileSystemLoader(_TEMPLATES), autoescape=True, trim_blocks=True, lstrip_blocks=True
        )
        page = environment.get_template("review.html").generate(
            title=self.path.parent.name,
            count=len(cards),
            cards_with_strips=zip(cards, _strips(cards, manifest, state), strict=True),
            with_pictures=_MAX_CLIPS_WITH_PICTURES,
            files=len(set(map(file_name, rows))),
            flag_counts=Counter(name for card in cards for name in card.flags).most_common(),
            unusable=unusable,
            script=script,
            # The page's content security policy lets only the script with this hash run.
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )
        with self._output.writing_file() as draft, draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(page)


def _is_review_page(path: Path) -> bool:
    with path.open("rb") as file:
        return _MARK in file.read(1024)


def _card(line: int, row: Row) -> _Card:
    stored = row["scores"] if isinstance(row.get("scores"), dict) else {}
    scores = {name: value for name, value in stored.items() if isinstance(value, int | float)}
    captions = row.get("caption") if has_caption(row) else []
    link = quote(os.fsencode(file_name(row)))
    if row.get("start") is not None:
        link += f"#t={row['start']}" + (f",{row['end']}" if row.get("end") else "")
    return _Card(line, row, flags_of(row), scores, captions if isinstance(captions, list) else [captions], link)


def _badness(card: _Card) -> tuple[int, float]:
    """Order clips by their flags, and then by their blur."""
    return sum(_SEVERITY.get(name, 1) for name in card.flags), card.scores.get("blur", 0)


def _strips(cards: Sequence[_Card], manifest: Manifest, state: State) -> Iterator[str]:
    """Yield the pictures of each card as a JPEG in base64, or "" if it has none. Only edited clips are decoded."""
    clips_of = functools.cache(state.clips)

    def load(card: _Card) -> bytes:
        listed = state.listed.get(file_name(card.row))
        clips = clips_of(listed.signature) if listed else None
        if listed and clips and is_row_of(card.row, clip := clip_under(card.row, clips)):
            return state.strip(listed.signature, clip)
        try:
            frames, _ = manifest.frames_of(card.row, STRIP_FRAMES, PREVIEW_AREA)
        except UnusableVideo:
            return b""
        return encode_strip([Image.fromarray(frame) for frame in frames])

    for jpeg in prefetch(load, cards[:_MAX_CLIPS_WITH_PICTURES], core_count()):
        yield base64.b64encode(jpeg).decode()
    yield from [""] * (len(cards) - _MAX_CLIPS_WITH_PICTURES)
