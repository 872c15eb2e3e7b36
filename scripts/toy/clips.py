"""Writes the denoiser's pretraining videos: for each caption, some grids of 4×4 clips."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mosaic import SIDE, join
from vidtune import randomness
from vidtune.data import video
from vidtune.data.sources.shapes import SUBJECTS, at_night, draw


def write(folder: Path, number: int) -> None:
    subject = SUBJECTS[number % len(SUBJECTS)]
    clips = draw(at_night([subject] * 16, randomness.generator("pretraining", number)), 9, SIDE, SIDE)
    grid = join(clips.permute(0, 4, 1, 2, 3), 4, 4)[0].permute(1, 2, 3, 0)
    video.write(folder / f"{number:04}.mp4", grid.mul(255).round().byte().numpy(), fps=8)
    (folder / f"{number:04}.txt").write_text(subject.caption)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--videos", type=int, default=8 * len(SUBJECTS))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: write(options.folder, number), range(options.videos)))
