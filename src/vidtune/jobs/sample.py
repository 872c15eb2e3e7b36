"""`vidtune sample`: generates videos from a checkpoint, and from the base model for comparison."""

import dataclasses
import functools
import itertools
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from vidtune.checkpoint.format import Checkpoint, open_checkpoint
from vidtune.checkpoint.resume import open_verified_base
from vidtune.config.schema import Config
from vidtune.config.validate import resolve_validation
from vidtune.data import video
from vidtune.data.items import DatasetItem
from vidtune.denoiser.build import MetaDenoiser
from vidtune.denoiser.precision import PACKED_BYTES, apply_autocast, resolve_precision
from vidtune.denoiser.selection import Selection
from vidtune.distributed.context import DistContext
from vidtune.errors import UserError
from vidtune.evaluation.pipeline import Latents
from vidtune.evaluation.requests import plan_requests
from vidtune.evaluation.sampler import Sampler
from vidtune.evaluation.synced_forward import SyncedForward
from vidtune.memory.block_swap import load_blocks_on_demand
from vidtune.memory.chunking import chunk_block
from vidtune.models.adapter import Adapter
from vidtune.runs.folder import step_name
from vidtune.runs.records import SampleIndex
from vidtune.training.dataset import TrainingDataset
from vidtune.utils import console
from vidtune.utils.host_memory import free_memory
from vidtune.utils.outputs import Output

# A denoiser that would take more than this share of the GPU's free memory is read a block at a time instead.
_MAX_RESIDENT_SHARE = 0.7
# The keys of `validation` whose flags are not simply their own names.
_FLAG_NAMES = {"prompts": "prompt", "images": "image"}


def run(
    config: Config,
    checkpoint: str,
    out: str | None = None,
    base: bool = True,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, object]:
    """Sample from a checkpoint, in one process.

    Args:
        config: The config of the run that the checkpoint belongs to.
        checkpoint: A checkpoint's folder, or a run folder, which stands for its newest complete checkpoint.
        out: A new or empty folder for the videos. The default is under `sampled/` in the run folder.
        base: Whether to make each video with the base model too, and a third that shows both side by side.
        settings: Values that replace keys of `config.validation`.

    Returns:
        The fields that `--json` prints.
    """
    saved = open_checkpoint(Path(checkpoint))
    dist = DistContext.initialize()
    if dist.world_size > 1:
        raise UserError("`vidtune sample` runs in one process. Start it without torchrun or `accelerate launch`.")
    with _output_folder(out, saved) as (folder, scratch):
        adapter = open_verified_base(config, saved)
        sampler = _build_sampler(config, adapter, dist, settings or {})
        sampler.prepare(None)
        _raise_first_failure(sampler.failures())

        selections = {f"step {saved.step}": saved.selection()}
        if base:
            selections["the base model"] = Selection([])
        latents_by_model = []
        for name, selection in selections.items():
            console.say(f"Sampling {len(sampler.requests)} of {sampler.requests[0].clip.bucket} from {name}")
            latents_by_model.append(_denoise(config, adapter, dist, selection, sampler))
            free_memory()

        paths = _write_videos(sampler, latents_by_model, SampleIndex(folder, saved.step, []), scratch)
    _raise_first_failure(sampler.failures(), f"\nThe other videos are in {folder}." if paths else "")
    for path in paths:
        console.say(str(path))
    return {"out": str(folder), "step": saved.step, "videos": [str(path) for path in paths]}


@contextmanager
def _output_folder(out: str | None, checkpoint: Checkpoint) -> Iterator[tuple[Path, Path]]:
    """Claim a folder that holds nothing yet, so that no other job's videos are overwritten, even those still to come.

    Yields:
        The folder, and a scratch folder on the same disk. A folder that was made here and stays empty is removed.
    """
    folder = _new_default_folder(checkpoint) if out is None else Path(out)
    made_here = out is None or not os.path.lexists(folder)
    try:
        with Output(folder, "--out").claiming_folder() as scratch:
            yield folder, scratch
    finally:
        if made_here:
            with suppress(OSError):
                folder.rmdir()


def _new_default_folder(checkpoint: Checkpoint) -> Path:
    """Make the first of `sampled/step-N`, `sampled/step-N-2`... that does not exist, in the run folder."""
    name = step_name(checkpoint.step)
    folder = checkpoint.folder.parents[1] / "sampled" / name
    attempt = 1
    while True:
        try:
            folder.mkdir(parents=True)
            return folder
        except OSError as error:
            if not os.path.lexists(folder):
                raise UserError(
                    f"{folder} cannot be made: {error.strerror}. Give another folder with --out."
                ) from error
        attempt += 1
        folder = folder.with_name(f"{name}-{attempt}")


def _build_sampler(config: Config, adapter: Adapter, dist: DistContext, settings: Mapping[str, Any]) -> Sampler:
    """Apply `settings` to `config.validation`, and plan the videos. Errors name flags instead of config keys."""
    # The run's own count of samples does not apply to other prompts or images, and it may have been 0.
    samples = config.validation.samples or None
    if "prompts" in settings or "images" in settings:
        samples = None
    validation = dataclasses.replace(config.validation, **{"samples": samples, **settings})
    config = dataclasses.replace(config, validation=validation)
    try:
        resolve_validation(validation)
        count = validation.sample_count()
        if not count:
            raise UserError("validation.samples=0 leaves nothing to do. Give 1 or more.")
        requests = plan_requests(config, adapter, count, functools.partial(_dataset_examples, config, adapter, dist))
    except UserError as error:
        raise UserError(re.sub(r"validation\.(\w+)", _flag_for_key, str(error))) from error
    return Sampler(config, adapter, dist, requests, progress=True)


def _flag_for_key(match: re.Match[str]) -> str:
    key = match[1]
    return "--" + _FLAG_NAMES.get(key, key.replace("_", "-"))


def _dataset_examples(config: Config, adapter: Adapter, dist: DistContext, count: int) -> list[DatasetItem]:
    try:
        return TrainingDataset.open(config, adapter, dist).sources.examples(count)
    except (UserError, OSError) as error:
        wanted = "validation.images" if adapter.condition_parts else "validation.prompts"
        raise UserError(f"The run's dataset cannot be read, so give {wanted}.\n{error}") from error


@torch.no_grad()
def _denoise(
    config: Config, adapter: Adapter, dist: DistContext, selection: Selection, sampler: Sampler
) -> dict[int, Latents]:
    """Load the denoiser with the weights in `selection`, and return the latents of each video by its index."""
    precision = resolve_precision(config.precision, config.model.native.dtype, dist.device)
    if not selection.lora:
        # Nothing is updated here, so weights that trained need no more precision than the rest.
        precision = dataclasses.replace(precision, trainable=precision.frozen)
    meta = MetaDenoiser.create(adapter, selection, precision)
    model = _load_denoiser(meta, dist.device)
    if config.memory.chunks > 1:
        for block in meta.blocks.values():
            chunk_block(block, config.memory.chunks)
    apply_autocast(model, precision.compute, dist.device)
    return sampler.denoise(SyncedForward(model.eval(), adapter, dist, precision.compute))


def _load_denoiser(meta: MetaDenoiser, device: torch.device) -> nn.Module:
    """Load the whole denoiser if it fits on the device, and otherwise read each block when it is called."""
    quantized_bytes = PACKED_BYTES.get(str(meta.precision.quantized))
    size = sum(value.numel() * (quantized_bytes or value.element_size()) for value in meta.model.parameters())
    if device.type != "cuda" or size <= _MAX_RESIDENT_SHARE * torch.cuda.mem_get_info(device)[0]:
        return meta.materialize(device)
    console.say(f"Its {size / 2**30:.0f} GiB do not fit this GPU, and are read a block at a time.")
    load_blocks_on_demand(meta.model, meta.blocks, meta.value, device)
    return meta.model


def _write_videos(
    sampler: Sampler, latents_by_model: list[dict[int, Latents]], samples: SampleIndex, scratch: Path
) -> list[Path]:
    """Decode and write the videos that every model could make, list them in `samples`, and return their paths.

    `latents_by_model` holds the checkpoint's latents, and then the base model's if it was sampled. Each video is
    written in `scratch`, and moved to the folder of `samples` once it is whole.
    """
    # The versions of each video are decoded one after the other, so that only one video's pixels are held at a time.
    to_decode = []
    for index in latents_by_model[0]:
        if all(index in latents for latents in latents_by_model):
            to_decode += [(index, latents[index]) for latents in latents_by_model]

    paths = []
    for index, group in itertools.groupby(sampler.decode(to_decode), key=lambda decoded: decoded[0]):
        versions = [pixels for _, pixels in group]
        if len(versions) < len(latents_by_model):
            continue  # One version could not be decoded, which `sampler.failures` reports.
        by_suffix = {"": versions[0]}
        if len(versions) > 1:
            trained, base = versions
            by_suffix["-base"] = base
            by_suffix["-pair"] = np.concatenate([base, trained], axis=2)
        record = sampler.requests[index].video
        for suffix, pixels in by_suffix.items():
            path = samples.folder / f"{Path(record.file).stem}{suffix}.mp4"
            video.write(scratch / path.name, pixels, record.fps)
            samples.folder.mkdir(exist_ok=True)
            paths.append((scratch / path.name).rename(path))
        samples.videos.append(record)
        samples.write()
    return paths


def _raise_first_failure(failures: list[str], note: str = "") -> None:
    if failures:
        raise UserError(f"{failures[0]} If memory ran out, lower --size or --frames.{note}")
