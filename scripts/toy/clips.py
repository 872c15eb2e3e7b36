"""Writes the denoiser's pretraining videos: for each caption, some grids of clips."""

import argparse
from pathlib import Path

import torch

from mosaic import SIDE, join
from vidtune.data import video
from vidtune.data.sources.demo import SUBJECTS, Scenes, at_night, draw_clip
from vidtune.utils import randomness


def indoors(scenes: Scenes, generator: torch.Generator) -> Scenes:
    """A wall and a floor of random colours."""
    count = len(scenes.shape)
    backdrop = torch.rand(count, 3, 3, generator=generator) * 0.45 + torch.tensor([[0.52], [0.52], [0.25]])
    return scenes._replace(backdrop=backdrop, horizon=torch.rand(count, generator=generator) * 0.3 + 0.65)


def write(folder: Path, number: int, side: int, inside: bool) -> None:
    subject = SUBJECTS[number % len(SUBJECTS)]
    scenes = at_night([subject] * side**2, generator := randomness.generator("pretraining", number))
    clips = draw_clip(indoors(scenes, generator) if inside else scenes, 9, SIDE, SIDE)
    grid = join(clips.permute(0, 4, 1, 2, 3), side, side)[0].permute(1, 2, 3, 0)
    video.write(folder / f"{number:04}.mp4", grid.mul(255).round().byte().numpy(), fps=8)
    (folder / f"{number:04}.txt").write_text(subject.caption + " indoors" * inside)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--videos", type=int, required=True, help="how many at night")
    parser.add_argument("--indoors", type=int, default=0, help="how many more indoors")
    parser.add_argument("--grid", type=int, required=True, help="clips along each side")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for number in range(options.videos + options.indoors):
        write(options.folder, number, options.grid, inside=number >= options.videos)
