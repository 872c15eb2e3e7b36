"""Generated footage whose cuts, flashes and bars are known."""

import json

import numpy as np
from PIL import Image, ImageDraw

from vidtune.cli import prepare_verb
from vidtune.data import video


def scene(seed, height, width):
    """A picture of overlapping shapes with sharp edges, on a smooth background."""
    random = np.random.default_rng(seed)
    picture = Image.fromarray(random.integers(50, 210, (3, 4, 3), np.uint8)).resize((width, height), Image.BICUBIC)
    draw = ImageDraw.Draw(picture)
    for _ in range(20 * width // height):
        x, y, across, down = random.random(4) * (width, height, height / 3, height / 3)
        shape = draw.ellipse if random.random() < 0.5 else draw.rectangle
        shape((x - across / 2, y - down / 2, x + across, y + down), fill=tuple(random.integers(30, 240, 3).tolist()))
    return np.asarray(picture)


def shot(seed, frames, size=(72, 128), speed=1.0, grain=0):
    """A pan across a scene, at `speed` pixels a frame."""
    height, width = size
    wide = scene(seed, height, width + int(frames * speed) + 1)
    pan = np.stack([wide[:, int(number * speed) :][:, :width] for number in range(frames)])
    if not grain:
        return pan
    return (pan + np.random.default_rng(seed).normal(0, grain, pan.shape)).clip(0, 255).astype(np.uint8)


def shots(*lengths, seed=0, **options):
    """One shot after another. The cuts are the running sums of `lengths`."""
    return np.concatenate([shot(100 * seed + number, frames, **options) for number, frames in enumerate(lengths)])


def with_flash(frames, start, strengths=(1.0,)):
    """Blend the frames from `start` on towards white, each by its strength."""
    frames = frames.copy()
    for number, strength in enumerate(strengths, start):
        frames[number] = frames[number] * (1 - strength) + 255 * strength
    return frames


def with_bars(frames, rows=0, columns=0):
    return np.pad(frames, ((0, 0), (rows, rows), (columns, columns), (0, 0)))


def save(path, frames, fps=24):
    path.parent.mkdir(parents=True, exist_ok=True)
    video.write(path, np.ascontiguousarray(frames), fps)
    return path


class Workspace:
    """A folder of footage, and the dataset that `vidtune prepare` makes of it."""

    def __init__(self, folder):
        self.raw, self.out = folder / "raw", folder / "dataset"
        self.raw.mkdir()

    def add(self, name, frames, fps=24):
        return save(self.raw / name, frames, fps)

    def prepare(self, *flags):
        """Runs the verb in this process, and returns the rows. The size is that of `shot`, unless a flag sets it."""
        self.summary = prepare_verb.run([str(self.raw), "--out", str(self.out), "--size", "72", "128", *flags])
        return self.rows()

    def rows(self):
        return [json.loads(line) for line in (self.out / "metadata.jsonl").read_text().split("\n") if line]

    def write_rows(self, rows, encoding="utf-8"):
        (self.out / "metadata.jsonl").write_text("".join(json.dumps(row) + "\r\n" for row in rows), encoding)


def frame_ranges(rows, fps=24):
    return [(round(row["start"] * fps), round(row["end"] * fps)) for row in rows]


def sliding_bar(frames, side=32):
    """A mask with a white bar that moves two pixels in each frame, uint8 [F, H, W]."""
    mask = np.zeros((frames, side, side), np.uint8)
    for frame in range(frames):
        mask[frame, :, 2 * frame : 2 * frame + 10] = 255
    return mask


def write_bar_masks(folder):
    """Writes nine frames of that mask as moving.mp4, and the first as still.png."""
    Image.fromarray(sliding_bar(1)[0]).save(folder / "still.png")
    video.write(folder / "moving.mp4", sliding_bar(9)[..., None].repeat(3, axis=-1), 8)
