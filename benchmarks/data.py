"""Measures the data path: `python benchmarks/data.py [decode] [caching] [webvid] [stream]`.

Exits 1 if a target is missed. It makes its own inputs in a temporary folder; `webvid` needs about 4 GiB there.
"""

import contextlib
import functools
import io
import itertools
import multiprocessing
import resource
import statistics
import sys
import tarfile
import tempfile
import time
import types
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import av
import numpy as np
import psutil

from vidtune.data import video

MIB = 2**20
ROUNDS = 3
ROWS = 10_000_000
ON_DISK = 100_000


def decode(folder: Path) -> bool:
    """49 frames at 16 fps from 8.5 s into 20 s of 1080p H.264, scaled and cropped to 480×832."""
    path, times = _grainy_video(folder / "1080p.mp4"), 8.5 + np.arange(49) / 16

    def bare() -> None:
        with av.open(str(path)) as container:
            stream = container.streams.video[0]
            stream.thread_count = 1
            container.seek(int(times[0] / stream.time_base), stream=stream)
            next(frame for frame in container.decode(stream) if frame.time >= times[-1])

    def ours() -> None:
        path.touch()  # So that the file is surveyed again, as one that is read once would be.
        video.read(path, times, (480, 832))

    pairs = [(_cpu_seconds(ours), _cpu_seconds(bare)) for _ in range(7)]
    ratio = statistics.median(own / floor for own, floor in pairs)
    own, floor = map(statistics.median, zip(*pairs, strict=True))
    print(f"decode: {own:.2f} s of CPU against {floor:.2f} s for the bare span: {ratio:.2f}× (target 1.2×)")
    return ratio <= 1.2


def caching(folder: Path) -> bool:
    """The decoding side of filling the cache with 81 frames at 16 fps and 480×832, from 1080p H.264 at 30 fps."""
    whole = _grainy_video(folder / "1080p.mp4")
    met = True
    for seconds, variants in ((6, 4), (10, 4), (20, 4), (20, 1)):
        path = _first_seconds(whole, seconds, folder / f"{seconds}s" / "clip.mp4")
        ours, plain = (functools.partial(work, path, variants) for work in (_fill_cache, _decode_everything))
        ours()  # Imports are paid for once in a job, not for each clip.
        rounds = [(*_cpu_and_wall(ours), *_cpu_and_wall(plain)) for _ in range(ROUNDS)]
        own, own_wall, other, other_wall = map(statistics.median, zip(*rounds, strict=True))
        ratios = [cpu / own_cpu for own_cpu, _, cpu, _ in rounds]
        print(
            f"caching {variants} of a {seconds} s clip's windows: {own:.2f} s of CPU against {other:.2f} s: "
            f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f}; target 3×); "
            f"{own_wall:.2f} s against {other_wall:.2f} s by the clock"
        )
        met &= statistics.median(ratios) >= 3
    return met


def _fill_cache(path: Path, variants: int) -> None:
    """All that the cache does for a new clip, hashing and probing included, with an encoder that does nothing."""
    import torch

    from vidtune.config.schema import DataConfig
    from vidtune.data.buckets import Buckets
    from vidtune.data.cache import Cache, Memo
    from vidtune.data.items import Prober
    from vidtune.data.order import SampleSpec, window_start
    from vidtune.data.sources import DatasetEntry
    from vidtune.data.store import SampleStore
    from vidtune.types import Geometry

    encoder = types.SimpleNamespace(stages=("video",), random_condition=False, metadata_keys=(), release=lambda: None)
    encoder.identity, encoder.shapes = lambda *_: None, lambda _: {}
    encoder.encode_clip = lambda *_: {"mean": torch.zeros(1)}
    config = DataConfig(size=[480, 832], frames=81, fps=16, buckets=[[81, 480, 832]])
    path.touch()  # So that the file is surveyed again.
    item = Prober(config, Buckets(config, Geometry(4, 16)), Memo(None)).probe(DatasetEntry(path)).item
    draws = [SampleSpec(item, number, window_start(item, number, variants), "") for number in range(variants)]
    with tempfile.TemporaryDirectory() as cache, contextlib.redirect_stdout(io.StringIO()):
        assert SampleStore(encoder, Cache(Path(cache)), Memo(None), print).fill(draws) == variants


def _decode_everything(path: Path, variants: int) -> None:
    """Every frame to RGB, once for all windows. Only the frames that a window needs are then resized, each once."""
    import torch

    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        stream.thread_count, reformatter = 1, av.video.reformatter.VideoReformatter()
        frames = [reformatter.reformat(one, format="rgb24", threads=1).to_ndarray() for one in container.decode(stream)]
    starts = np.linspace(0, len(frames) * 16 // 30 - 81, variants).round().astype(int)
    resized = {}
    for number in {(start + frame) * 30 // 16 for start in starts for frame in range(81)}:
        # uint8 with channels last is PyTorch's fastest antialiased path.
        image = torch.from_numpy(frames[number]).permute(2, 0, 1)[None]
        resized[number] = torch.nn.functional.interpolate(image, (480, 853), mode="bicubic", antialias=True)[
            ..., 10:842
        ]
    for start in starts:
        torch.cat([resized[(start + frame) * 30 // 16] for frame in range(81)])


def _first_seconds(source: Path, seconds: int, path: Path) -> Path:
    path.parent.mkdir(exist_ok=True)
    with av.open(str(source)) as whole, av.open(str(path), "w") as part:
        track = part.add_stream_from_template(whole.streams.video[0])
        for packet in itertools.islice(whole.demux(video=0), 30 * seconds):
            packet.stream = track
            part.mux(packet)
    return path


def _cpu_and_wall(work) -> tuple[float, float]:
    start = time.perf_counter()
    return _cpu_seconds(work), time.perf_counter() - start


def webvid(folder: Path) -> bool:
    """From a cold CSV to the first batch."""
    caption = "Aerial view of a red kite, rising over the green hills at sunset in slow motion, stock footage"
    with (folder / "results_10M_train.csv").open("w") as file:
        file.write("videoid,name,page_idx,page_dir,duration,contentUrl\n")
        url = "https://example.com/videos/preview/stock-footage-aerial-view-of-a-red-kite.mp4"
        file.writelines(f'{10**9 + n},"{caption} {n}",1,{_page(n)},PT00H00M14S,{url}\n' for n in range(ROWS))
    clip = _small_clip(folder)
    for number in range(0, ROWS, ROWS // ON_DISK):
        path = folder / "videos" / _page(number) / f"{10**9 + number}.mp4"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(clip)
    size = (folder / "results_10M_train.csv").stat().st_size / 2**30
    for state in ("cold", "warm"):
        seconds, peak, probed = _in_fresh_process(_first_batch, folder)
        print(f"webvid, {state}: {ROWS} rows ({size:.1f} GiB) in {seconds:.1f} s and {peak:.0f} MiB; {probed} probed")
        if seconds >= 60 or peak >= 2048:
            return False
    return True


def stream(folder: Path) -> bool:
    """Resident memory while clips are read, shuffled, bucketed and decoded. The encoders are left out."""
    clip = _small_clip(folder).read_bytes()
    for shard in range(40):
        with tarfile.open(folder / f"{shard:02d}.tar", "w") as archive:
            for number in range(shard * 250, shard * 250 + 250):
                # A padding box makes each clip distinct and 100 kB, so that keeping the clips would show as 0.9 GiB.
                padding = (100_000).to_bytes(4) + b"free" + number.to_bytes(99_992)
                for suffix, data in (("mp4", clip + padding), ("txt", f"clip {number}".encode())):
                    member = tarfile.TarInfo(f"{number}.{suffix}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))
    early, late = _in_fresh_process(_streamed_memory, folder)
    print(f"stream: a peak of {early:.0f} MiB by 1,000 clips and {late:.0f} MiB by 10,000 (target: within 3%)")
    return late <= 1.03 * early


def _first_batch(folder: Path) -> tuple[float, float, int]:
    make = _dataset_maker("data=webvid", f"data.path={folder}", f"data.cache_dir={folder / '.cache'}")
    start = time.perf_counter()
    dataset = make()
    next(dataset.order.steps(1))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return time.perf_counter() - start, peak, dataset.sources.all[0].skips.seen


def _streamed_memory(folder: Path) -> tuple[float, float]:
    from vidtune.data.streams.dataset import StreamOrder

    dataset = _dataset_maker("data=webdataset", f"data.path={folder}")()
    resident = []
    for draws, _ in StreamOrder(dataset.sources.streams, dataset.choices).steps(range(1, 1251), range(8), {}):
        assert all(dataset.store.fetch(draw).clip for draw in draws)
        resident.append(psutil.Process().memory_info().rss / MIB)
    return max(resident[:125]), max(resident)


def _dataset_maker(*overrides: str):
    import vidtune
    from vidtune.distributed.context import DistContext
    from vidtune.models.factory import open_adapter
    from vidtune.training.dataset import TrainingDataset

    config = vidtune.compose(*overrides)
    adapter = open_adapter(config.model)
    return lambda: TrainingDataset.open(config, adapter, DistContext.initialize())


def _in_fresh_process(work, folder: Path):
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, folder).result()


def _cpu_seconds(work) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def _page(row: int) -> str:
    return f"{row // 2500 * 50 + 1:06d}_{row // 2500 * 50 + 50:06d}"


def _small_clip(folder: Path) -> Path:
    video.write(folder / ".clip.mp4", np.random.default_rng(0).integers(0, 256, (9, 32, 32, 3), np.uint8), 8)
    return folder / ".clip.mp4"


def _grainy_video(path: Path) -> Path:
    """A panning pattern with grain: 30 fps, B-frames, a keyframe every 5 s, 6 Mbit/s."""
    generator, (rows, columns) = np.random.default_rng(0), np.ogrid[:1620, :3200]
    scene = (128 + 50 * np.sin(rows / 23) * np.cos(columns / 31) + 30 * np.sin((rows + columns) / 7)).astype(np.uint8)
    grain = generator.integers(0, 8, (7, 1620, 1920), np.uint8)
    with av.open(str(path), "w") as container:
        options = {"preset": "veryfast", "x264-params": "keyint=150:min-keyint=150:scenecut=0"}
        track = container.add_stream("libx264", rate=30, options=options)
        track.width, track.height, track.bit_rate, track.thread_count = 1920, 1080, 6_000_000, 1
        for number in range(600):
            planes = scene[:, 2 * number : 2 * number + 1920] + grain[number % 7]
            container.mux(track.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")))
        container.mux(track.encode(None))
    return path


if __name__ == "__main__":
    met = []
    benchmarks = {"decode": decode, "caching": caching, "webvid": webvid, "stream": stream}
    for name in sys.argv[1:] or benchmarks:
        with tempfile.TemporaryDirectory() as scratch:
            met.append(benchmarks[name](Path(scratch)))
    sys.exit(not all(met))
