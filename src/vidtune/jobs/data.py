"""`vidtune data`: reports what training would do with every clip, and saves a contact sheet. No weight is read."""

import dataclasses
import itertools
from collections import Counter
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
from PIL import Image

from vidtune.config.schema import Config, ModelConfig
from vidtune.data import contact_sheet, video
from vidtune.data.buckets import crop_loss
from vidtune.data.cache import Memo
from vidtune.data.clip_warnings import CutLog, clip_warnings, count_inputs
from vidtune.data.datasets import Datasets
from vidtune.data.items import ProbeResult
from vidtune.data.order import window_start
from vidtune.errors import UserError
from vidtune.loading.tokenizer_files import has_users_tokenizer
from vidtune.models.adapter import Adapter
from vidtune.models.encoders import TokenCounter
from vidtune.models.factory import open_adapter
from vidtune.models.sources import uses_preset_weights
from vidtune.training.dataset import buckets_for
from vidtune.types import Bucket
from vidtune.utils import console
from vidtune.utils.console import printable
from vidtune.utils.files import absolute_path
from vidtune.utils.modules import CPU

# The report on one clip. Its keys are part of what `--json` prints.
ClipReport = dict[str, Any]

# At most this many usable clips are printed, and as many skipped ones.
_CLIPS_PRINTED = 200
_CLIPS_ON_SHEET = 24
_BAR_WIDTH = 40


def run(config: Config) -> dict[str, Any]:
    """Probe up to `data.inspect_limit` clips of each dataset, and print what becomes of them.

    Returns:
        A dict with `clips`, which has a report on each clip, `complete`, which says whether those are all the clips,
        and `sheet`, which is the path of the contact sheet or None if it would be empty.
    """
    data = config.data
    if data.shards_out:
        raise UserError("data.shards_out is for `vidtune cache`. Remove it.")
    path = absolute_path(data.sheet)
    contact_sheet.require_sheet_path(path)
    adapter, has_tokenizer = _open_adapter_offline(config.model)
    # An empty identity means that encoded shards are not compared with the encoders, whose weights may be absent.
    datasets = Datasets.open(
        data,
        buckets_for(data, adapter),
        Memo(None),
        identity=dict,
        metadata_keys=adapter.metadata_keys,
        inputs=adapter.inputs,
        hints=adapter.input_hints,
    )
    counter = TokenCounter(adapter, CPU) if adapter.text_parts and has_tokenizer else None

    reports: list[ClipReport] = []
    usable: list[ProbeResult] = []
    sheet = _SheetBuilder()
    complete = True
    for dataset, is_prior in zip(datasets.all, datasets.is_prior, strict=True):
        console.say(f"Source: {dataset.layout}" + (", for prior preservation" if is_prior else ""))
        results = dataset.probe_all()
        for probed in itertools.islice(results, data.inspect_limit):
            result = sheet.offer(probed)
            report = _report(result, data.variants, counter)
            report["held_out"] = result.item is not None and dataset.holds_out(result.item)
            report["split"] = "held_out" if report["held_out"] or result.entry.split == "held_out" else "train"
            report["prior"] = is_prior
            reports.append(report)
            if result.item:  # Only what the warnings need is kept, since a streamed clip holds its whole file.
                usable.append(_without_content(result))
        if next(results, None) is not None:
            complete = False

    _print_clips([report for report in reports if not report["skipped"]])
    _print_clips([report for report in reports if report["skipped"]])
    datasets.warn()
    if adapter.text_parts:
        _print_caption_warnings(reports, tokens_counted=counter is not None)
    for warning in clip_warnings(usable, data.variants, bool(adapter.text_parts)):
        console.warn(printable(warning))
    if cuts := sheet.cuts.warning():
        console.warn(printable(cuts))
    if sheet.black_masks:
        example = printable(sheet.black_masks[0])
        console.warn(f"{len(sheet.black_masks)} of the masks on the contact sheet are all black, such as {example}.")
    _print_summary(reports, data.max_skipped)
    if inputs := count_inputs(usable):
        console.say(inputs)
    if not complete:
        console.warn(
            f"only the first {data.inspect_limit} clips of a dataset were read. data.inspect_limit=null reads all."
        )
    if sheet.strips:
        contact_sheet.write_sheet(path, sheet.strips)
        console.say(f"Contact sheet of {len(sheet.strips)} clips: {path}")
    return {"clips": reports, "complete": complete, "sheet": str(path) if sheet.strips else None}


def _open_adapter_offline(model: ModelConfig) -> tuple[Adapter, bool]:
    """Return the adapter, and whether it has the model's own tokenizer. Nothing is downloaded for a preset's model."""
    if model.weights != "pretrained" or not uses_preset_weights(model):
        return open_adapter(model), True
    index = huggingface_hub.try_to_load_from_cache(str(model.path), "model_index.json")
    if isinstance(index, str) and (Path(index).parent / "tokenizer").is_dir():
        return open_adapter(dataclasses.replace(model, path=str(Path(index).parent))), True
    adapter = open_adapter(dataclasses.replace(model, weights="random"))
    return adapter, has_users_tokenizer(adapter.parts)


class _SheetBuilder:
    """Collects the strips of the contact sheet, which shows the first clips and one of every bucket that those miss."""

    def __init__(self) -> None:
        self.strips: list[Image.Image] = []
        self.cuts = CutLog()
        self.black_masks: list[str] = []
        self._buckets: set[Bucket] = set()

    def offer(self, result: ProbeResult) -> ProbeResult:
        """Draw a clip if the sheet wants it. Return its result, which becomes a skip if it could not be decoded."""
        item = result.item
        if item is None or item.encoded is not None:
            return result
        if len(self.strips) < _CLIPS_ON_SHEET or item.bucket not in self._buckets:
            try:
                window = contact_sheet.read_window(item)
                inputs = contact_sheet.read_inputs(item)
            except video.UnusableVideo as error:
                return dataclasses.replace(result, item=None, reason=str(error))
            self.strips.append(contact_sheet.draw_strip(item, window, inputs))
            masks = (name for name, aligned in item.inputs.items() if aligned.kind == "mask")
            self.black_masks += [str(item.entry.inputs[name][0]) for name in masks if not np.any(inputs[name])]
            self.cuts.check(item, 0, window)
            self._buckets.add(item.bucket)
        return result


def _without_content(result: ProbeResult) -> ProbeResult:
    assert result.item
    entry = dataclasses.replace(result.entry, path=Path(str(result.entry.path)), inputs={})
    return dataclasses.replace(result, entry=entry, item=dataclasses.replace(result.item, entry=entry, encoded=None))


def _seconds(result: ProbeResult) -> tuple[float | None, float | None]:
    """Return the times in its file at which a clip starts and ends. Both are None for a whole file."""
    span, item = result.entry.span, result.item
    if item and item.excerpt:
        # A folder of frames counts its time in files, of which there are `interval * fps` in a second.
        per_second = item.interval * item.fps
        return round(item.excerpt.start / per_second, 6), round(item.excerpt.end / per_second, 6)
    if span and span.unit == "seconds" and not item:
        return span.start, span.end
    return None, None


def _report(result: ProbeResult, variants: int, counter: TokenCounter | None) -> ClipReport:
    """Return the report on a clip. What is not known about it, or does not apply to a skipped clip, is None."""
    entry, info, item = result.entry, result.info, result.item
    start, end = _seconds(result)
    return {
        "path": str(entry.path),
        "start": start,
        "end": end,
        "crop": entry.crop._asdict() if entry.crop else None,
        "repeats": entry.repeats,
        "inputs": {name: list(map(str, files)) for name, files in entry.inputs.items()},
        "caption": entry.captions[0] if entry.captions else None,
        "captions": list(entry.captions),
        "width": info.width if info else None,
        "height": info.height if info else None,
        "frames": info.frames if info else None,
        "bucket": list(item.bucket) if item else None,
        "skipped": result.reason,
        "absent": entry.absent,
        "resampled_frames": item.frames if item else None,
        "windows": len({window_start(item, variant, variants) for variant in range(variants)}) if item else None,
        "crop_loss": round(crop_loss(item.bucket, info.height, info.width), 4) if item and info else None,
        "truncated": any(map(counter.measure, entry.captions)) if counter is not None and item else None,
    }


def _print_clips(reports: list[ClipReport]) -> None:
    for report in reports[:_CLIPS_PRINTED]:
        span = "" if report["end"] is None else f" [{report['start']:g}-{report['end']:g} s]"
        console.say(printable(f"{report['path']}{span}: {_describe(report)}"))
    if len(reports) > _CLIPS_PRINTED:
        console.say(f"… and {len(reports) - _CLIPS_PRINTED} more. --json lists them all.")


def _describe(report: ClipReport) -> str:
    if report["skipped"]:
        return f"skipped, as {report['skipped']}"
    original = Bucket(report["frames"], report["height"], report["width"])
    facts = [f"{original} → {Bucket(*report['bucket'])}", f"{report['crop_loss']:.0%} cropped"]
    if report["frames"] > 1:
        facts.append(f"{report['resampled_frames']} frames once resampled")
    if report["windows"] > 1:
        facts.append(f"{report['windows']} windows")
    if report["repeats"] != 1:
        facts.append(f"{report['repeats']:g} repeats")
    if report["inputs"]:
        facts.append(f"with {' and '.join(report['inputs'])}")
    if report["held_out"]:
        facts.append("held out")
    return ", ".join(facts)


def _print_caption_warnings(reports: list[ClipReport], tokens_counted: bool) -> None:
    usable = [report for report in reports if report["bucket"]]
    if uncaptioned := [report["path"] for report in usable if report["caption"] is None]:
        console.warn(f"{len(uncaptioned)} without a caption, such as {printable(uncaptioned[0])}.")
    if cut := [report["path"] for report in usable if report["truncated"]]:
        name = printable(cut[0])
        console.warn(f"{len(cut)} captions will be truncated to what the text encoder reads, such as that of {name}.")
    if not tokens_counted:
        console.say("Caption lengths were not checked, since the model's tokenizer is not on this machine.")


def _print_summary(reports: list[ClipReport], max_skipped: float) -> None:
    """Print a histogram of the buckets and the totals, and warn if training would refuse this data."""
    counts = Counter(Bucket(*report["bucket"]) for report in reports if report["bucket"])
    if counts:
        most = max(counts.values())
        bars = [(bucket, count, "█" * max(1, _BAR_WIDTH * count // most)) for bucket, count in counts.most_common()]
        console.table(("bucket (F×H×W)", "clips", ""), bars)
    usable = counts.total()
    absent = sum(report["absent"] for report in reports)
    skipped = len(reports) - usable - absent
    totals = f"{len(reports)} clips: {usable} usable, {skipped} skipped"
    if absent:
        totals += f", {absent} not downloaded or not for training"
    console.say(totals)
    if held_out := sum(report["held_out"] for report in reports):
        console.say(f"{held_out} of the usable clips are held out for validation, and never train.")
    if not usable:
        console.warn("training would stop: nothing is left.")
    elif skipped > max_skipped * (usable + skipped):
        console.warn(f"training would stop: data.max_skipped is {max_skipped:g}.")
