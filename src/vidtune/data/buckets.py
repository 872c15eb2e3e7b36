"""The sizes that a run trains at, and which of them each video gets."""

import math
from collections.abc import Iterable

from vidtune.config.schema import DataConfig
from vidtune.errors import UserError
from vidtune.types import Bucket, Geometry

# Width over height. Landscape ones are also used upright.
_ASPECTS = (1, 4 / 3, 3 / 2, 16 / 9, 21 / 9)
# Shorter videos are kept, at these shares of data.frames. Few lengths mean few shapes, and so fuller micro-batches.
_LENGTHS = (1, 3 / 4, 1 / 2, 1 / 4, 1 / 8)


def crop_loss(bucket: Bucket, height: int, width: int) -> float:
    """The share of the picture that is cut away when it is scaled to cover the bucket."""
    ratio = bucket.width / bucket.height * height / width
    return 1 - min(ratio, 1 / ratio)


def _nearest(buckets: list[Bucket], height: int, width: int) -> Bucket | None:
    return min(buckets, key=lambda bucket: (round(crop_loss(bucket, height, width), 6), -bucket.frames), default=None)


class Buckets:
    def __init__(self, config: DataConfig, geometry: Geometry, stills: bool = True, section: str = "data") -> None:
        """`section` is where the size and frames were set, for messages."""
        self._geometry = geometry
        self.notices: list[str] = []
        if config.buckets is None:
            wanted = self._legal(Bucket(config.frames, *config.size), f"{section}.frames and {section}.size")
            table = [Bucket(n, *size) for n in self._lengths(wanted.frames) for size in self._sizes(wanted)]
        else:
            table = [bucket for row in config.buckets for bucket in self._from_row(row, config.frames)]
        self.all = [geometry.only] if geometry.only else list(dict.fromkeys(table))
        # A table's own one-frame rows are for stills. Without any, stills take the videos' shapes.
        single = [bucket for bucket in self.all if bucket.frames == 1]
        self._moving = [bucket for bucket in self.all if bucket.frames > 1] or single
        derived = list(dict.fromkeys(bucket._replace(frames=1) for bucket in self.all))
        self.stills = single or (derived if stills and geometry.min_frames == 1 and not geometry.only else [])
        self.shortest = min(bucket.frames for bucket in self._moving)

    def choose(self, frames: int, height: int, width: int) -> Bucket | None:
        """The nearest shape, at the greatest length that the video fills. None if it is too short for any."""
        return _nearest([bucket for bucket in self._moving if bucket.frames <= frames], height, width)

    def choose_still(self, height: int, width: int) -> Bucket | None:
        """None if the model cannot train on one frame."""
        return _nearest(self.stills, height, width)

    def _from_row(self, row: list[int], frames: int) -> list[Bucket]:
        asked, key = Bucket(*row) if len(row) == 3 else Bucket(frames, *row), f"data.buckets entry {row}"
        if limits := self._geometry.max_size:
            # A pasted table has extreme shapes that nobody chose, and they should not stop the run.
            scale = min(limit / side for side, limit in zip(asked[1:], limits, strict=True))
            if scale < 1:
                asked = Bucket(asked.frames, round(asked.height * scale), round(asked.width * scale))
                self.notices.append(f"{key} shrinks to {asked}, since this model takes at most {limits} (H, W).")
        bucket = self._legal(asked, key)
        return [bucket] if len(row) == 3 else [bucket._replace(frames=n) for n in self._lengths(bucket.frames)]

    def _legal(self, asked: Bucket, key: str) -> Bucket:
        geometry = self._geometry
        bucket = Bucket(geometry.frames_within(asked.frames), *map(geometry.nearest_side, asked[1:]))
        if geometry.only and bucket != geometry.only:
            raise UserError(f"{key}: {asked} was asked for, and this model takes only {geometry.only} (F×H×W).")
        if not self._fits(bucket[1:]):
            raise UserError(f"{key}: {asked} is too large. This model takes a height and width of {geometry.max_size}.")
        if bucket != asked:
            self.notices.append(
                f"{key}: {asked} becomes {bucket}, since this model takes {geometry.frame_step}n+1 frames "
                f"(at least {geometry.min_frames}) and sides that divide by {geometry.size_multiple}."
            )
        return bucket

    def _fits(self, size: Iterable[int]) -> bool:
        limits = self._geometry.max_size
        return limits is None or all(side <= limit for side, limit in zip(size, limits, strict=True))

    def _lengths(self, frames: int) -> list[int]:
        lengths = (self._geometry.frames_within(1 + int((frames - 1) * share)) for share in _LENGTHS)
        # A single frame would teach no motion, so a video never shrinks to one.
        return [n for n in dict.fromkeys(lengths) if n > 1 or n == frames]

    def _sizes(self, wanted: Bucket) -> list[tuple[int, int]]:
        """None has more pixels than the size asked for, so that one sets the run's memory."""
        own = (wanted.height, wanted.width)
        shapes = [self._shape(wanted.height * wanted.width, aspect) for aspect in _ASPECTS]
        distinct = [size for size in shapes if abs(math.log(size[1] / size[0] * min(own) / max(own))) > 0.04]
        return [size for flat in (own, *distinct) for size in (flat, flat[::-1]) if self._fits(size)]

    def _shape(self, area: int, aspect: float) -> tuple[int, int]:
        unit = self._geometry.size_multiple
        cells = area // unit**2
        # For each height, only the widths next to the ideal one, or the widest that fits, can be best.
        grids = [
            (rows, min(max(rows, int(rows * aspect) + extra), cells // rows))
            for rows in range(1, math.isqrt(cells) + 1)
            for extra in (0, 1)
        ]

        def cost(grid: tuple[int, int]) -> float:
            return 2 * abs(math.log(grid[1] / grid[0] / aspect)) + math.log(cells / math.prod(grid))

        rows, columns = min(grids, key=cost)
        return rows * unit, columns * unit
