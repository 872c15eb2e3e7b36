"""Finds the columns of a manifest that say which part of a video is the clip, and reads them as a `Span`."""

import dataclasses
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vidtune.config.schema import DataConfig
from vidtune.data.sources.cells import is_blank, list_in, number_in, quoted
from vidtune.data.sources.entry import Span
from vidtune.data.sources.tables import Table, find_column, find_columns, is_media_name, normalize_column
from vidtune.errors import UserError

_STARTS = ("start", "begin", "from", "in", "first")
_ENDS = ("end", "stop", "finish", "to", "out", "last")
# The others also have everyday uses, as in `last_modified`.
_PLAIN_EDGES = {"start", "begin", "end", "stop"}
# The words by which a column's name gives its unit. "time" means seconds unless the values make that doubtful.
_UNITS = {
    "milliseconds": {"ms", "msec", "millis", "milliseconds"},
    "seconds": {"s", "sec", "secs", "second", "seconds"},
    "frames": {"frame", "frames"},
    "time": {"t", "ts", "time", "times", "timestamp", "timestamps", "timestep", "timecode", "timecodes"},
}
_RANGE_WORDS = {"range", "ranges", "span", "spans", "interval", "intervals", "segment", "segments", "clips", "scenes"}
_OTHER_WORDS = {"clip", "scene", "shot", "cut", "trim", "video", "point"}
# These are at home in `start_frame_idx`, but `start_idx` could count anything.
_COUNTING_WORDS = {"index", "idx", "id", "number", "num", "no"}
_KNOWN_WORDS = _OTHER_WORDS.union(_RANGE_WORDS, _COUNTING_WORDS, *_UNITS.values())
# Names whose words cannot be told apart by their spelling. `ss` is FFmpeg's option.
_ABBREVIATIONS = {"t0": "start_t", "t1": "end_t", "sframe": "start_frame", "eframe": "end_frame", "ss": "start"}
_LENGTHS = {"frames": ("num_frames", "n_frames", "frame_count", "length"), "time": ("duration", "length")}

# The word "start" or "end" in a name that has no separators, such as STARTTIME.
_JOINED_EDGE = re.compile(r"(?<![a-z])(?:start|end)(?=time|frame|sec|ms)|(?:(?<=time)|(?<=frame))(?:start|end)")
_TIMESTAMP = re.compile(r"(?:(\d{1,6}):)?(\d{1,6}):(\d\d?(?:[.,]\d+)?)")
# When a video was recorded. The year 1900 is not meant, since spreadsheets and pandas put it before a bare time.
_DATE = re.compile(r"\b(?:20\d\d[-/]\d\d?[-/]\d|\d\d?[-/.]\d\d?[-/.]20\d\d\b)")
_INNERMOST_BRACKETS = re.compile(r"[\[({]([^\[\](){}]*)[\])}]")
_BETWEEN_TIMES = re.compile(r"(?<=[\ds])\s*(?:-->|->|-|–|~|to)\s*(?=\d)|[\s;]+")
# Whole numbers of no stated unit are seconds if a typical range would be too few frames to train on. They are compared
# with each file only if every range would be about a second of frames or more, and too few for milliseconds.
_FEWEST_FRAMES = 14
_FRAMES_IN_A_SECOND = 24
_MILLISECONDS = 1000


@dataclass(frozen=True)
class RangeColumns:
    """The columns that give each row's range. It is either `pairs`, or `start` with `end` or `length`.

    Attributes:
        names: The columns' names, for messages.
        unit: "seconds", "milliseconds" or "frames", or None if only each file can tell.
        pairs: The column whose cells hold a start and an end, or a list of such pairs.
        fps: The column of the frame rate at which frames were counted, if that is not the file's own.
        includes_end: Whether the frame in `end` belongs to the clip.
        certain: Whether the names leave no doubt that this is a range of the video.
    """

    names: str
    unit: str | None
    start: int | None = None
    end: int | None = None
    length: int | None = None
    pairs: int | None = None
    fps: int | None = None
    includes_end: bool = False
    certain: bool = True

    @property
    def columns(self) -> list[int]:
        """The index of every column that is read."""
        return [index for index in (self.start, self.end, self.length, self.pairs, self.fps) if index is not None]

    def spans(self, row: Sequence[Any]) -> list[Span]:
        """Return a row's spans, of which there are none if its cells are blank.

        Raises `ValueError` with the reason, worded to follow the clip's name, if they cannot be read.
        """
        try:
            return [self._span(start, end, row) for start, end in self._edges(row)]
        except ValueError as error:
            cells = " and ".join(quoted(row[index]) for index in self.columns)
            raise ValueError(
                f"its range in {self.names} cannot be read from {cells}. Write seconds, H:MM:SS.mmm or frame numbers, "
                "or set data.range_unit=ignore"
            ) from error

    def _edges(self, row: Sequence[Any]) -> list[tuple[Any, Any]]:
        """Return the start and the end (or the length) of each of a row's ranges, as they are written."""
        if self.pairs is not None:
            return _pairs_in(row[self.pairs])
        other = self.length if self.end is None else self.end
        start, end = (None if index is None else row[index] for index in (self.start, other))
        return [] if is_blank(start) and (is_blank(end) or self.length is not None) else [(start, end)]

    def _span(self, first: object, second: object, row: Sequence[Any]) -> Span:
        per_second: float | None = _MILLISECONDS if self.unit == "milliseconds" else None
        if self.fps is not None and not is_blank(row[self.fps]):
            per_second = number_in(row[self.fps])

        def position(cell: object) -> float:
            if (seconds := _timestamp_in(cell)) is not None:
                if self.unit == "frames":
                    raise ValueError(cell)
                return seconds
            number = number_in(cell)
            if self.unit == "frames" and number % 1:
                raise ValueError(cell)
            return number / (per_second or 1)

        start = 0.0 if self.start is None and self.pairs is None else position(first)
        end = None if is_blank(second) or str(second).strip() in ("-1", "-1.0") else position(second)
        if end is not None:
            end += start if self.length is not None else self.includes_end
        if per_second or self.unit == "seconds" or any(_timestamp_in(cell) is not None for cell in (first, second)):
            return Span(start, end, "seconds")
        return Span(start, end, "frames" if self.unit == "frames" else None)


def find_ranges(table: Table, config: DataConfig, manifest: Path, in_seconds: bool) -> list[RangeColumns]:
    """Return the columns that hold ranges, best first. A row uses the first that it fills.

    `in_seconds` says that the manifest is known to count in seconds. Raises `UserError` if a unit is in doubt.
    """
    chosen = config.range_unit
    found = [*_columns_of_edges(table), *_columns_of_pairs(table)]
    if chosen and not found and config.path != config.holdout_path:
        raise UserError(f"data.range_unit={chosen} has no effect: {manifest} has no columns of ranges. Remove it.")
    if chosen == "ignore" or not found:
        return []
    # Times come first, because they still hold if the video was downloaded at another frame rate.
    preference = ["seconds", "time", "milliseconds", "frames", None]
    found.sort(key=lambda ranges: (not ranges.certain, preference.index(ranges.unit)))
    if chosen:
        return [_with_unit(next((ranges for ranges in found if ranges.unit == chosen), found[0]), chosen, table)]

    best = found[0]
    if not best.certain:
        raise UserError(
            f"{manifest}: {best.names} may be the part of each video to train on. If so, set data.range_unit to "
            "seconds, milliseconds or frames. If not, set data.range_unit=ignore."
        )
    if best.unit in ("time", None):
        best = _with_unit(best, "seconds" if in_seconds else _unit_of_values(best, table, manifest), table)
    others = [ranges for ranges in found[1:] if ranges.certain and ranges.unit not in ("time", None)]
    return [best, *(ranges for ranges in others if ranges.pairs is None)]


def count_pairs(cell: object) -> int:
    """Return the number of ranges in a cell of pairs, and at least 1. This is much faster than reading them."""
    if isinstance(cell, str):
        return len(_INNERMOST_BRACKETS.findall(cell)) or 1
    return len(cell) if isinstance(cell, list) and cell and isinstance(cell[0], list | dict) else 1


def _with_unit(ranges: RangeColumns, unit: str | None, table: Table) -> RangeColumns:
    # Columns that are called frames count the file's own. Bare ones beside `fps` count at that rate, as TaiChi's do.
    fps = find_column(table.columns, "fps") if unit == "frames" and ranges.unit is None else None
    return dataclasses.replace(ranges, unit=unit, fps=fps, includes_end=ranges.includes_end and unit == "frames")


def _unit_of_values(ranges: RangeColumns, table: Table, manifest: Path) -> str | None:
    """Return the unit that a sample of the values allows, or None if each file must tell."""
    spans: list[Span] = []
    for row in table.sample_rows:
        try:
            spans += dataclasses.replace(ranges, unit=None).spans(row)
        except ValueError:
            continue  # The row is skipped when it is read.
    lengths = [span.end - span.start for span in spans if span.end is not None]
    typical = statistics.median(lengths) if lengths else 0
    if typical < _MILLISECONDS:
        if ranges.unit == "time" or any(span.unit or span.start % 1 or (span.end or 0) % 1 for span in spans):
            return "seconds"
        if len(find_columns(table.columns, ("bbox", "fps", "width", "height"))) == 4:  # TaiChi and VoxCeleb.
            return "frames"
        if not lengths:
            return None
        if typical < _FEWEST_FRAMES:
            return "seconds"
        if min(lengths) >= _FRAMES_IN_A_SECOND and find_column(table.columns, "fps") is None:
            return None
    elif any(span.unit for span in spans):
        return "seconds"
    example = next(span for span in spans if span.end is not None)
    raise UserError(
        f"{manifest} does not say what {ranges.names} count, as in {example.start:g} to {example.end:g}.\n"
        "Set data.range_unit to seconds, milliseconds or frames."
    )


def _columns_of_edges(table: Table) -> Iterator[RangeColumns]:
    """Yield the starts and ends whose names otherwise agree, such as `Start Time (s)` and `End Time (s)`."""
    starts: dict[tuple[str, ...], int] = {}
    ends: dict[tuple[str, ...], int] = {}
    for index, name in enumerate(table.columns):
        words = _words(name)
        for edge_words, found in ((_STARTS, starts), (_ENDS, ends)):
            rest = tuple(word for word in words if word not in edge_words)
            if len(rest) == len(words) - 1 and _is_edge(table, index, words, rest):
                found.setdefault(rest, index)

    lone_starts = [index for rest, index in starts.items() if rest not in ends]
    lone_ends = [index for rest, index in ends.items() if rest not in starts and _is_certain(rest)]
    for rest, index in (ends | starts).items():
        start, end, length = starts.get(rest), ends.get(rest), None
        unit, certain = _unit_in(rest), _is_certain(rest)
        if start is None or end is None:
            if not certain or not _PLAIN_EDGES.intersection(_words(table.columns[index])):
                continue
            # A start and an end that are named unalike may still belong together, so neither is used alone.
            if start is None and lone_starts:
                continue
            if end is None and lone_ends:
                end, certain = lone_ends[0], False
            elif end is None:
                length = _length_column(table, rest, unit)
        names = " and ".join(table.columns[index] for index in (start, end, length) if index is not None)
        includes_end = unit == "frames" and end is not None and "last" in _words(table.columns[end])
        yield RangeColumns(names, unit, start, end, length, includes_end=includes_end, certain=certain)


def _length_column(table: Table, rest: tuple[str, ...], unit: str | None) -> int | None:
    """Return the column of lengths that goes with a start, such as `duration_ms` with `start_ms`."""
    for index, name in enumerate(table.columns):
        if sorted(_words(name)) in (sorted([*rest, "duration"]), sorted([*rest, "length"])):
            return index
    usual = () if unit == "milliseconds" else _LENGTHS["frames" if unit == "frames" else "time"]
    return next(iter(find_columns(table.columns, usual)), None)


def _columns_of_pairs(table: Table) -> Iterator[RangeColumns]:
    """Yield the columns whose cells hold whole ranges, such as Panda-70M's `timestamp` and Open-Sora-Plan's `cut`."""
    for index, name in enumerate(table.columns):
        words = _words(name)
        unit = "frames" if words == ["cut"] else _unit_in(words)
        if not _KNOWN_WORDS.issuperset(words) or not (unit or _RANGE_WORDS.intersection(words)):
            continue
        # A `timestamp` may also be a date, and `frames` a count. A list of times is never passed over.
        cells = table.sample(index)
        is_list = any(str(cell).lstrip().startswith("[") and not _lists_files(cell) for cell in cells)
        if any(map(_is_range, cells)) or (unit and is_list):
            yield RangeColumns(name, unit, pairs=index)


def _lists_files(cell: object) -> bool:
    return any(is_media_name(str(item)) for item in list_in(cell) or ())


def _words(name: str) -> list[str]:
    name = normalize_column(name)
    return re.findall(r"[^\W_]+", _JOINED_EDGE.sub(r" \g<0> ", _ABBREVIATIONS.get(name, name)))


def _unit_in(words: Sequence[str]) -> str | None:
    return next((unit for unit, names in _UNITS.items() if names.intersection(words)), None)


def _is_certain(words: Sequence[str]) -> bool:
    """Return whether a start or an end whose name has these other words can only be a place in the video."""
    return _KNOWN_WORDS.issuperset(words) and (bool(_unit_in(words)) or _COUNTING_WORDS.isdisjoint(words))


def _is_edge(table: Table, column: int, words: Sequence[str], rest: Sequence[str]) -> bool:
    """Return whether a column may be the start or the end of a range. `rest` is its name without the word for that."""
    is_plain, is_certain = not _PLAIN_EDGES.isdisjoint(words), _is_certain(rest)
    if not is_plain and not is_certain:
        return False
    # An `end_frame` may also name the image that a clip ends on, and a `start` may be a date or a pose in words.
    cells = [text for text in map(str, table.sample(column)) if not is_media_name(text) and not _DATE.search(text)]
    # Under a name that leaves no doubt, any digit counts, so that a time in an unknown form never trains whole.
    position = r".*\d.*" if is_plain and is_certain else r"\W*\d[\d\W]*(?:[a-z]{1,3})?"
    return any(re.fullmatch(position, text.strip().removeprefix("0 days ")) for text in cells)


def _is_range(cell: object) -> bool:
    try:
        spans = RangeColumns("", None, pairs=0).spans([cell])
    except ValueError:
        return False
    return any(span.end is not None and span.start < span.end for span in spans)


def _pairs_in(cell: object) -> list[tuple[Any, Any]]:
    """Return the pairs in a cell such as `[0, 2]`, `0:00-0:02`, `[[0, 2], [4, 6]]` or `{"start": 0, "end": 2}`."""
    if is_blank(cell):
        return []
    if isinstance(cell, str):
        bracketed = _INNERMOST_BRACKETS.findall(cell)
        # Without brackets, a comma or a space may be part of one number, as in 4,5 or 1 200 or 0:00:02,500.
        if not bracketed and (_timestamp_in(cell) is not None or not re.search("[-–~:]|to", cell)):
            raise ValueError(cell)
        items: list[Any] = [_split_pair(text) for text in bracketed or [cell]]
    else:
        items = cell if isinstance(cell, list) and isinstance(cell[0], list | dict) else [cell]
    pairs = []
    for item in items:
        if isinstance(item, dict) and item.keys() in ({"start", "end"}, {"start_time", "end_time"}):
            item = [item[key] for key in sorted(item, reverse=True)]
        if not isinstance(item, list) or len(item) != 2:
            raise ValueError(cell)
        pairs.append((item[0], item[1]))
    return pairs


def _split_pair(text: str) -> list[str] | dict[str, str]:
    if fields := re.findall(r"""["'](\w+)["']\s*:\s*["']?([^,"']*)""", text):
        return dict(fields)
    if strings := re.findall(r"""["']([^"']*)["']""", text):
        return strings
    edges = _BETWEEN_TIMES.split(text.strip())
    return [edge.rstrip(",") for edge in edges] if len(edges) == 2 else text.split(",")


def _timestamp_in(cell: object) -> float | None:
    """Return the seconds in a cell that states its own unit, such as `0:01:10.5` or `70.5s`, or else None."""
    text = str(cell).strip().removeprefix("0 days ")  # That is how pandas writes a length of time.
    if match := _TIMESTAMP.fullmatch(text):
        return int(match[1] or 0) * 3600 + int(match[2]) * 60 + float(match[3].replace(",", "."))
    if match := re.fullmatch(r"([\d.]+) ?s(?:ec)?", text):
        return number_in(match[1])
    return None
