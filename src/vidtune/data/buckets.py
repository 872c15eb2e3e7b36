"""Aspect ratio bucketing: the clip sizes that a run trains at, and which of them each video gets."""

import math

from vidtune.config.schema import DataConfig
from vidtune.errors import UserError
from vidtune.types import Bucket, Geometry

# The aspect ratios of the default table, as width over height. Each is also used in portrait.
_ASPECTS = (1, 4 / 3, 3 / 2, 16 / 9, 21 / 9)
# Shorter videos are kept, at these shares of data.frames. Few lengths mean few shapes, and so fuller micro-batches.
_LENGTHS = (1, 3 / 4, 1 / 2, 1 / 4, 1 / 8)
# An aspect ratio within about 4% of the one that was asked for gets no bucket of its own.
_SAME_ASPECT = 0.04


class Buckets:
    """The table of buckets, each of which is a clip size (frames, height, width) that the model accepts.

    The table is `data.buckets` if that is set. Otherwise it has several aspect ratios with the area of `data.size`,
    each at several lengths up to `data.frames`. A size that the model cannot take is rounded with a notice, or raises
    `UserError` if it is too large or the model has only one size.

    Args:
        config: The `data` section of the config.
        geometry: The sizes that the model accepts.
        stills: Whether to derive one-frame buckets for still images, if the table has none of its own.
        image_to_video: Whether the model is always shown a clip's first frame, so that a still is its own answer.
        section: The section of the config in which the size and the frames were set, for messages.

    Attributes:
        all: The table, without the buckets that are derived for stills.
        stills: The buckets for still images. It is empty if the model cannot train on one frame.
        shortest: The number of frames in the shortest bucket for videos.
        notices: A warning for each size that had to be changed, for the caller to print.
    """

    def __init__(
        self,
        config: DataConfig,
        geometry: Geometry,
        stills: bool = True,
        image_to_video: bool = False,
        section: str = "data",
    ) -> None:
        self._geometry = geometry
        self._derives_stills = stills
        self._skips_stills = image_to_video and config.conventions
        self.notices: list[str] = []
        self.all = self._table(config, section)
        one_frame = [bucket for bucket in self.all if bucket.frames == 1]
        self._for_videos = [bucket for bucket in self.all if bucket.frames > 1] or one_frame
        self.shortest = min(bucket.frames for bucket in self._for_videos)
        # A table's own one-frame rows are for stills. Without any, stills take the videos' heights and widths.
        self.stills = one_frame
        if not one_frame and stills and geometry.min_frames == 1 and not geometry.only:
            self.stills = list(dict.fromkeys(bucket._replace(frames=1) for bucket in self.all))

    def choose(self, frames: int, height: int, width: int) -> Bucket | None:
        """Return the bucket for a video: the nearest aspect ratio, at the greatest length that the video fills.

        The result is None if the video is too short for every bucket.
        """
        return _least_cropping([bucket for bucket in self._for_videos if bucket.frames <= frames], height, width)

    def choose_still(self, height: int, width: int) -> Bucket | None:
        """Return the bucket for a still image, or None if the model cannot train on one frame."""
        return None if self._skips_stills else _least_cropping(self.stills, height, width)

    def for_dataset(self, config: DataConfig) -> "Buckets":
        """Return the same model's buckets for an entry of `data.mix`, which may have a size and frames of its own."""
        return Buckets(config, self._geometry, self._derives_stills, self._skips_stills)

    def cost(self, bucket: Bucket) -> int:
        """Return a number in proportion to a bucket's tokens. The VAE compresses a video in time, and a still not."""
        return math.ceil(bucket.frames / self._geometry.frame_step) * bucket.height * bucket.width

    def _table(self, config: DataConfig, section: str) -> list[Bucket]:
        table = []
        if config.buckets is None:
            largest = self._rounded(Bucket(config.frames, *config.size), f"{section}.frames and {section}.size")
            sizes = self._sizes(largest.height, largest.width)
            for frames in self._lengths(largest.frames):
                table += [Bucket(frames, *size) for size in sizes]
        else:
            for row in config.buckets:
                table += self._from_row(row, config.frames)
        # The table is built even for a model with one size, since that refuses a request for any other.
        if self._geometry.only:
            return [self._geometry.only]
        return list(dict.fromkeys(table))

    def _from_row(self, row: list[int], frames: int) -> list[Bucket]:
        """Return one bucket for a row `[frames, height, width]`, and one of each length for `[height, width]`."""
        key = f"data.buckets entry {row}"
        has_frames = len(row) == 3
        asked = Bucket(*row) if has_frames else Bucket(frames, *row)
        if limits := self._geometry.max_size:
            # A table pasted from another trainer has extreme shapes that nobody chose. They should not stop the run.
            max_height, max_width = limits
            scale = min(max_height / asked.height, max_width / asked.width)
            if scale < 1:
                asked = Bucket(asked.frames, round(asked.height * scale), round(asked.width * scale))
                self.notices.append(f"{key} shrinks to {asked}, since this model takes at most {limits} (H, W).")
        bucket = self._rounded(asked, key)
        if has_frames:
            return [bucket]
        return [bucket._replace(frames=length) for length in self._lengths(bucket.frames)]

    def _rounded(self, asked: Bucket, key: str) -> Bucket:
        """Round a size to one that the model accepts. `key` says where it was set, for messages."""
        geometry = self._geometry
        frames = geometry.frames_within(asked.frames)
        bucket = Bucket(frames, geometry.nearest_side(asked.height), geometry.nearest_side(asked.width))
        if geometry.only and bucket != geometry.only:
            raise UserError(f"{key}: {asked} was asked for, and this model takes only {geometry.only} (F×H×W).")
        if not self._fits(bucket.height, bucket.width):
            raise UserError(f"{key}: {asked} is too large. This model takes a height and width of {geometry.max_size}.")
        if bucket != asked:
            counts = f"{geometry.frame_step}n" + (f"+{geometry.frame_offset}" if geometry.frame_offset else "")
            self.notices.append(
                f"{key}: {asked} becomes {bucket}, since this model takes {counts} frames "
                f"(at least {geometry.min_frames}) and sides that divide by {geometry.size_multiple}."
            )
        return bucket

    def _fits(self, height: int, width: int) -> bool:
        if self._geometry.max_size is None:
            return True
        max_height, max_width = self._geometry.max_size
        return height <= max_height and width <= max_width

    def _lengths(self, frames: int) -> list[int]:
        """Return `frames` and the shorter lengths that go with it, longest first."""
        lengths = [self._geometry.frames_within(1 + int((frames - 1) * share)) for share in _LENGTHS]
        # A single frame would teach no motion, so a video never shrinks to one.
        return [length for length in dict.fromkeys(lengths) if length > 1 or length == frames]

    def _sizes(self, height: int, width: int) -> list[tuple[int, int]]:
        """Return the given (height, width) and one for each other aspect ratio, each in landscape and in portrait.

        None of them has more pixels than the given size, so that size decides how much memory the run needs.
        """
        shapes = [(height, width)]
        for aspect in _ASPECTS:
            short, long = self._landscape_size(height * width, aspect)
            if abs(math.log(long / short * min(height, width) / max(height, width))) > _SAME_ASPECT:
                shapes.append((short, long))
        sizes = []
        for one_side, other_side in shapes:
            sizes += [(one_side, other_side), (other_side, one_side)]
        return [size for size in sizes if self._fits(*size)]

    def _landscape_size(self, area: int, aspect: float) -> tuple[int, int]:
        """Return the legal (height, width) of at most `area` pixels that comes closest to that area and to `aspect`."""
        unit = self._geometry.size_multiple
        cells = area // unit**2
        grids = []
        for rows in range(1, math.isqrt(cells) + 1):
            # For each height, only the two widths next to the ideal one, or the widest that fits, can be best.
            for columns in (int(rows * aspect), int(rows * aspect) + 1):
                grids.append((rows, min(max(rows, columns), cells // rows)))

        def cost(grid: tuple[int, int]) -> float:
            rows, columns = grid
            aspect_error = abs(math.log(columns / rows / aspect))
            lost_area = math.log(cells / (rows * columns))
            return 2 * aspect_error + lost_area

        rows, columns = min(grids, key=cost)
        return rows * unit, columns * unit


def crop_loss(bucket: Bucket, height: int, width: int) -> float:
    """Return the share of a picture that is cropped away when it is scaled to cover the bucket."""
    ratio = bucket.width / bucket.height * height / width
    return 1 - min(ratio, 1 / ratio)


def _least_cropping(buckets: list[Bucket], height: int, width: int) -> Bucket | None:
    """Return the bucket that crops a picture least, and the longest one if several tie."""
    return min(buckets, key=lambda bucket: (round(crop_loss(bucket, height, width), 6), -bucket.frames), default=None)
