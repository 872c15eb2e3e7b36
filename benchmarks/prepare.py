"""The CPU time and the peak memory of `vidtune prepare` without captions, against only decoding. Linux only.

    python benchmarks/prepare.py [VIDEO...]

Without arguments, it generates H.264 footage at three sizes, and one video at two lengths for the memory.
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import av
import numpy as np
from PIL import Image

from vidtune.preparation.options import Options
from vidtune.preparation.pipeline import prepare

FPS = 30
SHOT_SECONDS = 3
# Height, width and bits a second.
FORMATS = [(360, 640, 1_000_000), (720, 1280, 3_000_000), (1080, 1920, 6_000_000)]
ROUNDS = 3
# A new process inherits its parent's peak, so the command is started from this small one. It prints the peak in KiB.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def write_two_shots(path: Path, height: int, width: int, bit_rate: int) -> None:
    """Write two pans across textures, with grain."""
    random = np.random.default_rng(0)
    frames = SHOT_SECONDS * FPS
    grain = random.integers(0, 8, (height + frames, width, 1), np.uint8)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=FPS, options={"preset": "veryfast"})
        stream.height, stream.width, stream.bit_rate = height, width, bit_rate
        for _ in range(2):
            layers = [Image.fromarray(random.integers(0, 120, (rows, 2 * rows, 3), np.uint8)) for rows in (6, 90)]
            scene = sum(np.asarray(layer.resize((width + 2 * frames, height))) for layer in layers).clip(0, 247)
            for number in range(frames):
                pixels = scene[:, 2 * number :][:, :width] + grain[random.integers(frames) :][:height]
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode(None))


def repeat(source: Path, target: Path, seconds: int) -> Path:
    """Make a longer video by copying the packets of a short one."""
    with av.open(str(target), "w") as output:
        for start in range(0, seconds, 2 * SHOT_SECONDS):
            with av.open(str(source)) as short:
                stream = output.streams[0] if start else output.add_stream_from_template(short.streams.video[0])
                for packet in short.demux(video=0):
                    if packet.size:
                        shift = int(start / packet.time_base)
                        packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                        output.mux(packet)
    return target


def decode_seconds(video: Path) -> float:
    start = time.process_time()
    with av.open(str(video)) as container:
        stream = container.streams.best("video")
        stream.codec_context.thread_count = 1
        for _ in container.decode(stream):
            pass
    return time.process_time() - start


def folder_with(video: Path, scratch: Path) -> Path:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    (folder / video.name).symlink_to(video.resolve())
    return folder


def prepare_seconds(video: Path, scratch: Path) -> float:
    """The CPU time of all threads, from listing the folder to writing the review page."""
    folder = folder_with(video, scratch)
    start = time.process_time()
    with redirect_stdout(None):
        prepare(Options(folder, folder / "out"))
    seconds = time.process_time() - start
    shutil.rmtree(folder)
    return seconds


def report_time(video: Path, scratch: Path) -> None:
    rounds = [(prepare_seconds(video, scratch), decode_seconds(video)) for _ in range(ROUNDS)]
    ratios = sorted(ours / bare for ours, bare in rounds)
    ours, bare = map(statistics.median, zip(*rounds, strict=True))
    spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
    print(f"{video.name}: {ours:.2f} s against {bare:.2f} s, {statistics.median(ratios):.2f} times ({spread})")


def report_memory(video: Path, scratch: Path) -> None:
    folder = folder_with(video, scratch)
    command = [sys.executable, "-m", "vidtune", "prepare", folder, "--out", folder / "out"]
    peak = subprocess.run([sys.executable, "-c", MEASURE, *command], capture_output=True, check=True).stdout
    print(f"{video.name}: a peak of {int(peak) / 1024:.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="*", type=Path, help="time these files, and generate none")
    videos = parser.parse_args().videos
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for video in videos:
            report_time(video, scratch)
        if videos:
            return
        for height, width, bit_rate in FORMATS:
            write_two_shots(scratch / f"{height}.mp4", height, width, bit_rate)
            report_time(repeat(scratch / f"{height}.mp4", scratch / f"{height}p.mp4", 24), scratch)
        for minutes in (1, 15):
            report_memory(repeat(scratch / "360.mp4", scratch / f"{minutes}-minutes.mp4", 60 * minutes), scratch)


if __name__ == "__main__":
    main()
