"""Reads still images, animated WebP, PNG and AVIF, and folders of frames, all through Pillow."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, ImageSequence

from vidtune.data.video.masks import mask_of_image
from vidtune.data.video.media import Media, UnusableVideo, open_media
from vidtune.data.video.picture import SIZE_LIMIT, check_shape, check_size

IMAGE_SUFFIXES = frozenset((".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".avif"))
# Pillow has other formats, and one of them runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "AVIF")
_SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|BM|II\*\0|MM\0\*|....ftypavi[fs]", re.DOTALL)
# The further frames of a JPEG or TIFF are previews or pages.
_ANIMATED = ("WEBP", "PNG", "AVIF")
_LOSSY = ("JPEG", "MPO", "AVIF", "WEBP")
_STILL_SECONDS = 1 / 24
# Browsers show a frame that states no delay for this long.
_BROWSER_DELAY_MS = 100
_MILLISECOND = 0.001


def is_image(media: Media) -> bool:
    """Return whether a file is an image. Its content decides, since downloaders save whatever arrives as .mp4."""
    with open_media(media) as file:
        return bool(_SIGNATURE.match(file.read(12)))


def natural_order(name: str) -> tuple[list[str | int], str]:
    """Return a sort key that puts 2.jpg before 10.jpg."""
    parts = re.split(r"(\d+)", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def frame_files(folder: Path) -> list[Path]:
    """Return the images in a folder of frames, in natural order. Raises `UnusableVideo` if there are none."""
    try:
        names = [name for name in os.listdir(folder) if not name.startswith(".")]  # noqa: PTH208
    except OSError as error:
        raise UnusableVideo(f"it cannot be read ({error.strerror})") from error
    frames = [folder / name for name in sorted(names, key=natural_order) if Path(name).suffix.lower() in IMAGE_SUFFIXES]
    if not frames:
        raise UnusableVideo("it is not a regular file, nor a folder of frames")
    return frames


def measure(media: Media) -> tuple[int, int, np.ndarray]:
    """Return an image's displayed width and height, and the second at which each frame ends, as [frames]."""
    with _open_image(media) as image:
        width, height = ImageOps.exif_transpose(image).size
        check_shape(width, height)
        return width, height, _frame_ends(image)


def could_be_video_frame(media: Media) -> bool:
    """Return whether an image is one opaque picture, as a video's thumbnail is. A damaged one counts too."""
    try:
        with _open_image(media) as image:
            if len(_frame_ends(image)) > 1:
                return False
            return not image.has_transparency_data or np.asarray(image.convert("RGBA"))[..., 3].min() == 255
    except UnusableVideo:
        return True


def read_image(media: Media, times: np.ndarray, size: tuple[int, int], as_mask: bool = False) -> np.ndarray:
    """Return the frames of a still or animated image at `times` in seconds, as uint8 [len(times), *size, 3]."""
    with _open_image(media) as image:
        ends = _frame_ends(image)
        if times.size and times[-1] > ends[-1] + _MILLISECOND:
            raise UnusableVideo(f"it lasts {ends[-1]:.3f} seconds, so it has no frame at {times[-1]:.3f}")
        numbers = frames_at(ends, times)
        clip = np.empty((len(times), *size, 3), np.uint8)
        for number in np.unique(numbers).tolist():
            image.seek(number)
            clip[numbers == number] = _render(image, size, as_mask)
        return clip


def read_whole_image(media: Media) -> np.ndarray:
    """Return an image at its own size, as uint8 [height, width, 3]. Raises `UnusableVideo` if that fails.

    What is transparent becomes white, which is the background that models are shown a cut-out subject on.
    """
    with _open_image(media) as image:
        return np.array(_opaque(ImageOps.exif_transpose(image), "white"))


def frames_at(ends: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return the number of the frame on display at each of `times`, given the second at which each frame ends."""
    return np.searchsorted(ends[:-1], times + _MILLISECOND, side="right")


def files_at(positions: np.ndarray) -> np.ndarray:
    """Return the number of the file at each of `positions` in a folder of frames."""
    return np.floor(positions + 1e-6).astype(int)


def read_frames(folder: Path, positions: np.ndarray, size: tuple[int, int], as_mask: bool = False) -> np.ndarray:
    """Return a folder's frames at `positions`, which are rounded down to files, as uint8 [len(positions), *size, 3]."""
    files = frame_files(folder)
    numbers = files_at(positions)
    clip = np.empty((len(numbers), *size, 3), np.uint8)
    for number in np.unique(numbers).tolist():
        if number >= len(files):
            raise UnusableVideo(f"it has only {len(files)} frames")
        try:
            clip[numbers == number] = read_image(files[number], np.zeros(1), size, as_mask)
        except UnusableVideo as error:
            raise UnusableVideo(f"its frame {files[number].name} is unusable: {error}") from error
    return clip


@contextmanager
def _open_image(media: Media) -> Iterator[Image.Image]:
    """Open an image. What Pillow raises for a damaged file inside the block becomes `UnusableVideo`."""
    try:
        with open_media(media) as file, Image.open(file, formats=_FORMATS) as image:
            check_size(*image.size)
            yield image
    except Image.DecompressionBombError as error:
        raise UnusableVideo(f"its size is over {SIZE_LIMIT}") from error
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        raise UnusableVideo("it is a damaged or incomplete image") from error


def _frame_ends(image: Image.Image) -> np.ndarray:
    if image.format not in _ANIMATED or getattr(image, "n_frames", 1) == 1:
        return np.array([_STILL_SECONDS])
    delays = []
    for frame in ImageSequence.Iterator(image):
        frame.load()  # A WebP frame states its delay only once it is decoded.
        delays.append(frame.info.get("duration") or _BROWSER_DELAY_MS)
    ends = np.cumsum(delays) / 1000
    # Delays are whole milliseconds, so a steady rate is stored only roughly.
    steady = np.arange(1, len(ends) + 1) / max(1, round(len(ends) / ends[-1]))
    return steady if np.abs(ends - steady).max() <= 2 * _MILLISECOND else ends


def _render(image: Image.Image, size: tuple[int, int], as_mask: bool) -> np.ndarray:
    picture = ImageOps.exif_transpose(image)
    if as_mask:
        picture = mask_of_image(picture, lossy=image.format in _LOSSY)
    return np.asarray(ImageOps.fit(_opaque(picture, "black"), size[::-1], Image.Resampling.BICUBIC))


def _opaque(picture: Image.Image, background: str) -> Image.Image:
    if picture.mode.startswith("I"):  # Pillow would clip 16-bit grey to white.
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, background), picture.convert("RGBA"))
    return picture.convert("RGB")
