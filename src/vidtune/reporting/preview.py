"""A run's first sample before and after training, drawn in the terminal, where a remote user has no browser."""

from pathlib import Path

from rich.color import Color
from rich.console import Console
from rich.style import Style
from rich.text import Text

from vidtune.reporting.page import build_gallery
from vidtune.reporting.reading import RunSummary

_FRAMES, _WIDEST = 3, 32


def show(run: RunSummary, terminal: Console | None = None) -> None:
    """Does nothing unless the output is a terminal with enough colours."""
    terminal = terminal or Console()
    if (
        terminal.color_system not in ("256", "truecolor")
        or terminal.no_color
        or not (grids := build_gallery([run]).grids)
    ):
        return
    row, width = grids[0].rows[0], max(2, min(_WIDEST, terminal.width // _FRAMES - 1))
    for step in sorted({min(row.videos), max(row.videos)}) if row.videos else ():
        terminal.print(Text(f"\n{f'Step {step}' if step else 'Before'}: {row.title}"))
        for parts in zip(*_frames(row.videos[step], width), strict=True):
            terminal.print(Text(" ").join(parts), no_wrap=True)


def _frames(video: Path, width: int) -> list[list[Text]]:
    """The first, middle and last. A character cell is two pixels, one above the other."""
    import av  # Not before it is needed: help and config errors answer at once.

    with av.open(f"file:{video}") as container:
        stream = container.streams.video[0]
        height = 2 * max(1, round(width * stream.height / stream.width / 2))
        frames = [frame.reformat(width, height, "rgb24", interpolation="AREA") for frame in container.decode(stream)]
    planes = [frames[number * (len(frames) - 1) // (_FRAMES - 1)].planes[0] for number in range(_FRAMES)]
    return [[_line(bytes(one), y, one.line_size, width) for y in range(0, height, 2)] for one in planes]


def _line(pixels: bytes, y: int, stride: int, width: int) -> Text:
    line = Text()
    for x in range(y * stride, y * stride + 3 * width, 3):
        above, below = (Color.from_rgb(*pixels[start : start + 3]) for start in (x, stride + x))
        line.append("▀", Style(color=above, bgcolor=below))
    return line
