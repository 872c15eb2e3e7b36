"""`vidtune sample`: videos from a checkpoint, beside the base model's."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Mapping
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
from vidtune.runs.records import Samples
from vidtune.training.dataset import TrainingDataset
from vidtune.utils import console
from vidtune.utils.files import atomic
from vidtune.utils.host_memory import free_memory

# Weights that would take more of the GPU's free memory than this are read a block at a time instead.
_RESIDENT_SHARE = 0.7


def run(
    config: Config,
    checkpoint: str,
    out: str | None = None,
    base: bool = True,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, object]:
    """`checkpoint` may be a run folder, for its newest whole one. `settings` replaces keys of `validation`."""
    saved, dist = open_checkpoint(Path(checkpoint)), DistContext.initialize()
    if dist.world_size > 1:
        raise UserError("`vidtune sample` runs in one process. Start it without torchrun or `accelerate launch`.")
    folder = _new_folder(out, saved)
    adapter = open_verified_base(config, saved)
    sampler = _sampler(config, adapter, dist, settings or {})
    sampler.prepare(None)
    _stop_at(sampler.failures())
    selections = {f"step {saved.step}": saved.selection()} | ({"the base model": Selection([])} if base else {})
    latents = []
    for name, selection in selections.items():
        console.say(f"Sampling {len(sampler.requests)} of {sampler.requests[0].clip.bucket} from {name}")
        latents.append(_denoise(config, adapter, dist, selection, sampler))
        free_memory()
    made = _write(sampler, latents, Samples(folder, saved.step, []))
    _stop_at(sampler.failures(), f"\nThe other videos are in {folder}." * bool(made))
    for path in made:
        console.say(str(path))
    return {"out": str(folder), "step": saved.step, "videos": list(map(str, made))}


def _new_folder(out: str | None, checkpoint: Checkpoint) -> Path:
    if out is None:
        usual = checkpoint.folder.parents[1] / "sampled" / f"step-{checkpoint.step:08d}"
        others = (usual.with_name(f"{usual.name}-{number}") for number in itertools.count(2))
        return next(folder for folder in itertools.chain([usual], others) if not folder.exists())
    if (folder := Path(out)).exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists, and is kept. Give a new folder with --out.")
    return folder


def _sampler(config: Config, adapter: Adapter, dist: DistContext, settings: Mapping[str, Any]) -> Sampler:
    # The run's count was for its own prompts, and may have been 0.
    samples = None if settings.keys() & {"prompts", "images"} else config.validation.samples or None
    validation = dataclasses.replace(config.validation, **{"samples": samples, **settings})
    config = dataclasses.replace(config, validation=validation)
    try:
        resolve_validation(validation)
        if not (count := validation.sample_count()):
            raise UserError("validation.samples=0 leaves nothing to do. Give 1 or more.")
        requests = plan_requests(config, adapter, count, functools.partial(_examples, config, adapter, dist))
    except UserError as error:
        raise UserError(re.sub(r"validation\.(\w+)", _flag, str(error))) from error
    return Sampler(config, adapter, dist, requests, progress=True)


def _flag(key: re.Match[str]) -> str:
    return "--" + {"prompts": "prompt", "images": "image"}.get(key[1], key[1].replace("_", "-"))


def _examples(config: Config, adapter: Adapter, dist: DistContext, count: int) -> list[DatasetItem]:
    try:
        return TrainingDataset.open(config, adapter, dist).sources.examples(count)
    except (UserError, OSError) as error:
        wanted = "validation.images" if adapter.condition_parts else "validation.prompts"
        raise UserError(f"The run's dataset cannot be read, so give {wanted}.\n{error}") from error


@torch.no_grad()
def _denoise(
    config: Config, adapter: Adapter, dist: DistContext, selection: Selection, sampler: Sampler
) -> dict[int, Latents]:
    dtypes = resolve_precision(config.precision, config.model.native.dtype, dist.device)
    # Nothing is updated here, so weights that trained need no more precision than the rest.
    stored = dtypes if selection.lora else dataclasses.replace(dtypes, trainable=dtypes.frozen)
    draft = MetaDenoiser(adapter, selection, stored)
    model = _loaded(draft, dist.device)
    for block in draft.blocks.values() if config.memory.chunks > 1 else ():
        chunk_block(block, config.memory.chunks)
    apply_autocast(model, dtypes.compute, dist.device)
    return sampler.denoise(SyncedForward(model.eval(), adapter, dist, dtypes.compute))


def _loaded(draft: MetaDenoiser, device: torch.device) -> nn.Module:
    each = PACKED_BYTES.get(str(draft.precision.quantised))
    size = sum(value.numel() * (each or value.element_size()) for value in draft.model.parameters())
    if device.type != "cuda" or size <= _RESIDENT_SHARE * torch.cuda.mem_get_info(device)[0]:
        return draft.materialize(device)
    console.say(f"Its {size / 2**30:.0f} GiB do not fit this GPU, and are read a block at a time.")
    load_blocks_on_demand(draft.model, draft.blocks, draft.value, device)
    return draft.model


def _write(sampler: Sampler, latents: list[dict[int, Latents]], index: Samples) -> list[Path]:
    """`latents` holds the checkpoint's, then any of the base model's."""
    whole = [number for number in latents[0] if all(number in some for some in latents)]
    decoded = sampler.decode((number, some[number]) for number in whole for some in latents)
    made = []
    for number, found in itertools.groupby(decoded, key=lambda one: one[0]):
        trained, *base = (pixels for _, pixels in found)
        if len(base) < len(latents) - 1:
            continue
        wanted = sampler.requests[number].video
        beside = {"-base": base[0], "-pair": np.concatenate([base[0], trained], axis=2)} if base else {}
        for suffix, pixels in {"": trained, **beside}.items():
            made.append(index.folder / f"{Path(wanted.file).stem}{suffix}.mp4")
            with atomic(made[-1]) as draft:
                video.write(draft, pixels, wanted.fps)
        index.videos.append(wanted)
        index.write()
    return made


def _stop_at(failures: list[str], note: str = "") -> None:
    if failures:
        raise UserError(f"{failures[0]} If memory ran out, lower --size or --frames.{note}")
