"""Draws a run's first sample before and after training in the terminal, for a remote user who has no browser."""

from pathlib import Path

from rich.color import Color
from rich.console import Console
from rich.style import Style
from rich.text import Text

from vidtune.reporting.gallery import build_gallery
from vidtune.reporting.reading import RunSummary
from vidtune.utils.console import printable

_FRAMES_SHOWN = 3
_MAX_FRAME_COLUMNS = 32


def show(run: RunSummary, terminal: Console | None = None) -> None:
    """Draw three frames of the run's first sample video, at the first and at the last step that sampled it.

    This does nothing if the run has no samples, or unless the output is a terminal with at least 256 colours.
    """
    terminal = terminal or Console()
    if terminal.color_system not in ("256", "truecolor") or terminal.no_color:
        return
    grids = build_gallery([run]).grids
    if not grids or not grids[0].rows[0].videos:
        return
    row = grids[0].rows[0]
    width = max(2, min(_MAX_FRAME_COLUMNS, terminal.width // _FRAMES_SHOWN - 1))
    for step in sorted({min(row.videos), max(row.videos)}):
        heading = f"Step {step}" if step else "Before"
        terminal.print(Text(f"\n{heading}: {printable(row.title)}"))
        frames = _draw_frames(row.videos[step], width)
        for side_by_side in zip(*frames, strict=True):
            terminal.print(Text(" ").join(side_by_side), no_wrap=True)


def _draw_frames(video: Path, width: int) -> list[list[Text]]:
    """Return the first, the middle and the last frame of a video, each as lines of `width` characters."""
    # The command line imports this module, and help and config errors should not wait for PyAV to load.
    import av

    with av.open(f"file:{video}") as container:
        stream = container.streams.video[0]
        # Each line of text shows two rows of pixels, so the height is even.
        height = 2 * max(1, round(width * stream.height / stream.width / 2))
        frames = [frame.reformat(width, height, "rgb24", interpolation="AREA") for frame in container.decode(stream)]
    drawn = []
    for number in range(_FRAMES_SHOWN):
        plane = frames[number * (len(frames) - 1) // (_FRAMES_SHOWN - 1)].planes[0]
        pixels = bytes(plane)
        drawn.append([_draw_line(pixels, y, plane.line_size, width) for y in range(0, height, 2)])
    return drawn


def _draw_line(pixels: bytes, y: int, stride: int, width: int) -> Text:
    """Return rows `y` and `y + 1` of an RGB image, whose rows are `stride` bytes apart, as one line of text.

    Each character is a half block, with the upper pixel as its colour and the lower pixel as its background.
    """
    line = Text()
    for x in range(width):
        upper = y * stride + 3 * x
        lower = upper + stride
        colour = Color.from_rgb(*pixels[upper : upper + 3])
        background = Color.from_rgb(*pixels[lower : lower + 3])
        line.append("▀", Style(color=colour, bgcolor=background))
    return line
