"""Draws the README's before-and-after picture from a run of the demo."""

import argparse
from pathlib import Path

import av
from PIL import Image, ImageDraw, ImageFont

from vidtune.runs import records

SIDE, GAP, LEFT, TOP = 160, 8, 84, 28


def pictures(run: Path) -> list[Image.Image]:
    before, *_, after = records.sample_records(run)
    sheet = Image.new("RGB", (LEFT + len(after.videos) * (SIDE + GAP), TOP + 2 * (SIDE + GAP)), "white")
    pen, font, tiles = ImageDraw.Draw(sheet), ImageFont.load_default(13), {}
    for row, samples in enumerate((before, after)):
        y = TOP + row * (SIDE + GAP)
        pen.text((LEFT - GAP, y + SIDE / 2), f"{samples.step} steps" if row else "before", "black", font, "rm")
        for column, video in enumerate(samples.videos):
            x = LEFT + column * (SIDE + GAP)
            if not row:
                pen.text((x + SIDE / 2, TOP / 2), str(video.prompt), "black", font, "mm")
            with av.open(samples.folder / video.file) as container:
                tiles[x, y] = [frame.to_image().resize((SIDE, SIDE)) for frame in container.decode(video=0)]
    frames = []
    for moment in zip(*tiles.values(), strict=True):
        frames.append(frame := sheet.copy())
        for place, tile in zip(tiles, moment, strict=True):
            frame.paste(tile, place)
    return frames


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--out", type=Path, default=Path("docs/before-and-after.gif"))
    options = parser.parse_args()
    first, *rest = pictures(options.run)
    first.save(options.out, save_all=True, append_images=rest, duration=125, loop=0)
