"""`vidtune data`: what becomes of every clip. No weight is read."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
from PIL import Image

from vidtune.config.schema import Config, ModelConfig
from vidtune.data import contact_sheet, video
from vidtune.data.buckets import crop_loss
from vidtune.data.cache import Memo
from vidtune.data.datasets import Datasets
from vidtune.data.items import ProbeResult
from vidtune.data.order import window_start
from vidtune.errors import UserError
from vidtune.models.adapter import Adapter
from vidtune.models.encoders import TokenCounter
from vidtune.models.factory import open_adapter, uses_preset_weights
from vidtune.training.dataset import buckets_for
from vidtune.types import Bucket
from vidtune.utils import console
from vidtune.utils.modules import CPU

Row = dict[str, Any]

_LISTED = 200
_ON_SHEET = 24
_BAR = 40


def run(config: Config) -> dict[str, Any]:
    data = config.data
    if data.shards_out:
        raise UserError("data.shards_out is for `vidtune cache`. Remove it.")
    adapter, has_tokenizer = _without_weights(config.model)
    sources = Datasets.open(data, buckets_for(data, adapter), Memo(None), identity=dict)
    counter = TokenCounter(adapter, CPU) if adapter.text_parts and has_tokenizer else None
    rows, strips, complete = list[Row](), list[Image.Image](), True
    shapes = set[Bucket]()
    for source in sources.all:
        console.say(f"Source: {source.layout}")
        verdicts = source.verdicts()
        for verdict in itertools.islice(verdicts, data.inspect_limit):
            row = _row(_onto_sheet(verdict, strips, shapes), data.variants, counter)
            rows.append(row | {"held_out": bool(row["bucket"] and verdict.item and source.holds_out(verdict.item))})
        complete &= next(verdicts, None) is None
    _print_clips(rows)
    sources.warn()
    if adapter.text_parts:
        _print_captions(rows, counted=counter is not None)
    _print_summary(rows, data.max_skipped)
    if not complete:
        console.warn(
            f"only the first {data.inspect_limit} clips of a dataset were read. data.inspect_limit=null reads all."
        )
    path = Path(data.sheet).expanduser().absolute()
    if strips:
        contact_sheet.write_sheet(path, strips)
        console.say(f"Contact sheet of {len(strips)} clips: {path}")
    return {"clips": rows, "complete": complete, "sheet": str(path) if strips else None}


def _without_weights(model: ModelConfig) -> tuple[Adapter, bool]:
    """The adapter, and whether it has the model's own tokenizer. A preset never reaches for the network."""
    if model.weights != "pretrained" or not uses_preset_weights(model):
        return open_adapter(model), True
    index = huggingface_hub.try_to_load_from_cache(str(model.path), "model_index.json")
    if isinstance(index, str) and (Path(index).parent / "tokenizer").is_dir():
        return open_adapter(dataclasses.replace(model, path=str(Path(index).parent))), True
    return open_adapter(dataclasses.replace(model, weights="random")), False


def _onto_sheet(verdict: ProbeResult, strips: list[Image.Image], shapes: set[Bucket]) -> ProbeResult:
    """The sheet shows the first clips, and one of every bucket that those miss."""
    item = verdict.item
    if item and item.encoded is None and (len(strips) < _ON_SHEET or item.bucket not in shapes):
        try:
            strips.append(contact_sheet.strip(item))
        except video.UnusableVideo as error:
            return dataclasses.replace(verdict, item=None, reason=str(error))
        shapes.add(item.bucket)
    return verdict


def _row(verdict: ProbeResult, variants: int, counter: TokenCounter | None) -> Row:
    entry, info, item = verdict.entry, verdict.info, verdict.item
    return {
        "path": str(entry.path),
        "caption": entry.captions[0] if entry.captions else None,
        "captions": list(entry.captions),
        **{name: info and getattr(info, name) for name in ("width", "height", "frames")},
        "bucket": item and list(item.bucket),
        "skipped": verdict.reason,
        "absent": entry.absent,
        "resampled_frames": item and item.frames,
        "windows": item and len({window_start(item, variant, variants) for variant in range(variants)}),
        "crop_loss": round(crop_loss(item.bucket, info.height, info.width), 4) if item and info else None,
        "truncated": any(map(counter.measure, entry.captions)) if counter is not None and item else None,
    }


def _print_clips(rows: list[Row]) -> None:
    for skipped in (False, True):
        some = [row for row in rows if bool(row["skipped"]) == skipped]
        for row in some[:_LISTED]:
            console.say(f"{row['path']}: {', '.join(_facts(row))}")
        if len(some) > _LISTED:
            console.say(f"… and {len(some) - _LISTED} more. --json lists them all.")


def _facts(row: Row) -> Iterator[str]:
    if row["skipped"]:
        yield f"skipped, as {row['skipped']}"
        return
    yield f"{Bucket(row['frames'], row['height'], row['width'])} → {Bucket(*row['bucket'])}"
    yield f"{row['crop_loss']:.0%} cropped"
    if row["frames"] > 1:
        yield f"{row['resampled_frames']} frames once resampled"
    if row["windows"] > 1:
        yield f"{row['windows']} windows"
    if row["held_out"]:
        yield "held out"


def _print_captions(rows: list[Row], counted: bool) -> None:
    usable = [row for row in rows if row["bucket"]]
    if bare := [row["path"] for row in usable if row["caption"] is None]:
        console.warn(f"{len(bare)} without a caption, such as {bare[0]}.")
    if cut := [row["path"] for row in usable if row["truncated"]]:
        console.warn(f"{len(cut)} captions will be truncated to what the text encoder reads, such as that of {cut[0]}.")
    if not counted:
        console.say("Caption lengths were not checked, since the model's tokenizer is not on this machine.")


def _print_summary(rows: list[Row], max_skipped: float) -> None:
    counts = Counter(Bucket(*row["bucket"]) for row in rows if row["bucket"])
    if counts:
        most = max(counts.values())
        bars = [(bucket, count, "█" * max(1, _BAR * count // most)) for bucket, count in counts.most_common()]
        console.table(("bucket (F×H×W)", "clips", ""), bars)
    usable, absent = counts.total(), sum(row["absent"] for row in rows)
    skipped = len(rows) - usable - absent
    console.say(f"{len(rows)} clips: {usable} usable, {skipped} skipped" + f", {absent} not downloaded" * bool(absent))
    if held_out := sum(row["held_out"] for row in rows):
        console.say(f"{held_out} of the usable clips are held out for validation, and never train.")
    if not usable or skipped > max_skipped * (usable + skipped):
        console.warn(f"training would stop: {f'data.max_skipped is {max_skipped:g}' if usable else 'nothing is left'}.")
