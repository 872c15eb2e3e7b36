"""`vidtune sample`: generates videos from checkpoints and from their base model, or from a base model alone.

Every rank runs this. The encoders, the denoiser and the VAE's decoder are loaded in turn, so they never share a GPU.
"""

import dataclasses
import functools
import itertools
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from vidtune.checkpoint.format import Checkpoint, open_checkpoint
from vidtune.checkpoint.resume import open_verified_base
from vidtune.config.prompt_inputs import with_input_flags
from vidtune.config.prompt_settings import REPLACED_KEYS
from vidtune.config.schema import Config
from vidtune.config.validate import resolve_validation
from vidtune.data import video
from vidtune.data.items import DatasetItem
from vidtune.denoiser.experts import base_weights
from vidtune.denoiser.selection import Selection
from vidtune.distributed.context import DistContext
from vidtune.errors import UserError
from vidtune.evaluation.conditioning import keys_to_give
from vidtune.evaluation.denoisers import DenoiserLoader
from vidtune.evaluation.grid import BASE, Grid, InputCell, Variant, arrange
from vidtune.evaluation.input_videos import INPUTS_SUFFIX, input_panels, inputs_video
from vidtune.evaluation.pipeline import Latents
from vidtune.evaluation.requests import SampleRequest, describe_sizes, plan_requests
from vidtune.evaluation.sampler import Sampler, describe_failure
from vidtune.export.arithmetic import combine, require_combinable
from vidtune.export.kept_loras import read_kept_lora
from vidtune.jobs.inference import divide_work
from vidtune.models.adapter import Adapter
from vidtune.models.factory import open_adapter
from vidtune.runs.folder import step_name
from vidtune.runs.records import SampleIndex
from vidtune.training.dataset import TrainingDataset
from vidtune.utils import console
from vidtune.utils.console import activity
from vidtune.utils.outputs import Output

# The keys of `validation` whose flags are not simply their own names.
_FLAG_NAMES = {"prompts": "prompt", "images": "image"}
_ENCODER_ADVICE = "If memory ran out, add memory.text_encoder=stream or memory.vae=tiled."
_MEMORY_ADVICE = "If memory ran out, lower --size or --frames, or see the other settings in `vidtune sample --help`."


# The pixels of one video from each variant of the weights, decoded as they are asked for.
_Versions = Iterator[tuple[Variant, np.ndarray]]


class _VideoFiles(NamedTuple):
    """The MP4 files of one request, as their contents by name."""

    request: int
    contents: dict[str, bytes]


def run(
    config: Config,
    checkpoint: str | None,
    out: str | None = None,
    base: bool = True,
    settings: Mapping[str, Any] | None = None,
    context_parallel: int | None = None,
    trained_kernel: str | None = None,
    compared: Sequence[str] = (),
    strengths: Sequence[float] = (),
) -> dict[str, object]:
    """Sample from a checkpoint or from a base model, or draw a grid of several checkpoints and strengths.

    Args:
        config: The config of the model, or of the run that the checkpoint belongs to. With `strategy=auto`, the job
            decides whether to shard the weights.
        checkpoint: A checkpoint's folder, or a run folder, which stands for its newest complete checkpoint. With None,
            only the base model is sampled, and `out` must be given.
        out: A new or empty folder for the videos. The default is under `sampled/` in the run folder.
        base: Whether to make each video with the base model too, and a third that shows both side by side.
        settings: Values that replace keys of `config.validation`.
        context_parallel: The number of ranks that share each video. By default, as many as the model allows.
        trained_kernel: The attention kernel that the run named, which `speed.attention=auto` keeps if it runs here.
        compared: Checkpoints or kept LoRA files of the same run, to draw in a grid in place of `checkpoint`.
        strengths: The strengths at which to draw each checkpoint in a grid. 0 is the base model.

    Returns:
        The fields that `--json` prints, on the first rank.
    """
    dist = DistContext.initialize()
    saved = _open_on_every_rank(Path(checkpoint), dist) if checkpoint else None
    with ExitStack() as stack:
        # Only the first rank has to be able to reach the folder.
        if dist.rank == 0:
            folder, scratch = stack.enter_context(_output_folder(out, saved))
        else:
            folder = scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        adapter = open_verified_base(config, saved) if saved else open_adapter(config.model)
        adapter.parts.say_notes()
        config, requests = _plan_videos(config, adapter, dist, settings or {})
        sampler, loader = divide_work(config, adapter, dist, requests, context_parallel, trained_kernel)
        # A checkpoint that is open is not deleted by a run that is still training.
        opened = {path: open_checkpoint(path) for path in map(Path, compared) if path.is_dir()}
        trained = {saved.step: saved.selection()} if saved and not compared else {}
        trained |= {one.step: one.selection() for one in opened.values()}
        trained |= dict(read_kept_lora(path, adapter) for path in map(Path, compared) if path not in opened)
        step = max(trained, default=0)
        columns = set(strengths or [1.0]) | ({0.0} if base else set())
        rows = arrange(sorted(trained), columns) if trained else [[BASE]]
        # The base model comes last, so that the loader can make it from the model that it has.
        variants = sorted(set(itertools.chain(*rows)), key=lambda variant: (variant == BASE, variant))
        is_grid = bool(compared or strengths)
        if columns - {0, 1}:
            require_combinable(trained[step])

        activity.note("running the encoders")
        sampler.prepare(None)
        _raise_first_failure(sampler.failures(), _ENCODER_ADVICE)

        latents = {}
        pretrained = base_weights(adapter)
        for variant in variants:
            if variant == BASE:
                name, selection = "the base model", Selection([])
            else:
                name = variant.label if is_grid else f"step {step}"
                selection = combine([trained[variant.step]], pretrained, variant.strength)
            console.say(f"Sampling {len(requests)} of {describe_sizes(requests)} from {name}")
            activity.note(f"sampling from {name}")
            latents[variant] = _denoise(loader, selection, sampler)
        loader.release()

        activity.note("decoding the videos")
        compose = functools.partial(_with_grid, rows) if is_grid else _with_pair
        files = _gather(_encode_videos(sampler, latents, compose, scratch), dist)
        paths = _store_videos(files, requests, SampleIndex(folder, step, []), scratch, index_all=is_grid)
    failures = sampler.failures()
    if dist.rank != 0:
        return {}  # The first rank reports the failures, since it knows which videos were kept.
    _raise_first_failure(failures, _MEMORY_ADVICE + (f"\nThe other videos are in {folder}." if paths else ""))
    for path in paths:
        console.say(str(path))
    return {"out": str(folder), "step": step, "videos": [str(path) for path in paths]}


def _open_on_every_rank(path: Path, dist: DistContext) -> Checkpoint:
    """Open the checkpoint that the first rank finds, since a run that is still training may save another meanwhile."""
    saved = open_checkpoint(path) if dist.rank == 0 else None
    folder = dist.from_first_rank(saved.folder if saved else path)
    return saved or open_checkpoint(folder)


@contextmanager
def _output_folder(out: str | None, checkpoint: Checkpoint | None) -> Iterator[tuple[Path, Path]]:
    """Claim a folder that holds nothing yet, so that no other job's videos are overwritten, even those still to come.

    Yields:
        The folder, and a scratch folder on the same disk. A folder that was made here and stays empty is removed.
    """
    folder = _new_default_folder(checkpoint) if checkpoint and out is None else Path(str(out))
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


def _plan_videos(
    config: Config, adapter: Adapter, dist: DistContext, settings: Mapping[str, Any]
) -> tuple[Config, list[SampleRequest]]:
    """Apply `settings` to `config.validation`, and plan the videos. Errors name flags instead of config keys."""
    # The run's own count of samples does not apply to other prompts or images, and it may have been 0.
    samples = config.validation.samples or None
    if settings.keys() & {"prompts", "images", "inputs"}:
        samples = None
    # A flag also replaces what a prompt sets for itself, and other prompts do not inherit that.
    own_settings = [
        _without_replaced(table, settings)
        for table in ([] if "prompts" in settings else config.validation.prompt_settings)
    ]
    if "inputs" in settings:
        settings = {**settings, "inputs": config.validation.inputs | settings["inputs"]}
    validation = dataclasses.replace(
        config.validation, **{"samples": samples, "prompt_settings": own_settings, **settings}
    )
    if validation.trigger is None:
        validation.trigger = True  # Unlike training, this has no earlier samples to stay comparable with.
    config = dataclasses.replace(config, validation=validation)
    try:
        resolve_validation(validation)
        count = validation.sample_count()
        if not count:
            raise UserError("validation.samples=0 leaves nothing to do. Give 1 or more.")
        requests = plan_requests(config, adapter, count, functools.partial(_dataset_examples, config, adapter, dist))
    except UserError as error:
        raise UserError(re.sub(r"validation\.(\w+)", _flag_for_key, with_input_flags(str(error)))) from error
    return config, requests


def _without_replaced(table: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a prompt's own settings without those that a flag gives. `--input` replaces only the input it names."""
    kept = {name: value for name, value in table.items() if REPLACED_KEYS[name] not in settings}
    if "inputs" in table:
        kept["inputs"] = {
            name: files for name, files in table["inputs"].items() if name not in settings.get("inputs", ())
        }
    return kept


def _flag_for_key(match: re.Match[str]) -> str:
    key = match[1]
    return "--" + _FLAG_NAMES.get(key, key.replace("_", "-"))


def _dataset_examples(config: Config, adapter: Adapter, dist: DistContext, count: int) -> list[DatasetItem]:
    try:
        return TrainingDataset.open(config, adapter, dist).sources.examples(count)
    except (UserError, OSError) as error:
        raise UserError(f"The run's dataset cannot be read, so give {keys_to_give(adapter)}.\n{error}") from error


@torch.no_grad()
def _denoise(loader: DenoiserLoader, selection: Selection, sampler: Sampler) -> dict[int, Latents]:
    """Give the denoiser the weights in `selection`, and return the latents that this rank decodes, by index."""
    try:
        denoiser = loader.use(selection)
    except torch.OutOfMemoryError as error:
        raise UserError(f"{describe_failure('Loading the denoiser', error)} {_MEMORY_ADVICE}") from error
    try:
        # A rank cannot go on to its next video while others wait for it inside a forward pass.
        return sampler.denoise(denoiser, keep_going=not loader.is_collective)
    except UserError as error:
        raise UserError(f"{error} {_MEMORY_ADVICE}") from error


def _encode_videos(
    sampler: Sampler,
    latents: Mapping[Variant, Mapping[int, Latents]],
    compose: Callable[[SampleRequest, _Versions], Iterator[tuple[str, np.ndarray]]],
    scratch: Path,
) -> Iterator[_VideoFiles]:
    """Decode those of this rank's videos that every variant could make, and yield their MP4 files.

    `compose` turns the versions of one video into the videos to write, each with the suffix of its name.
    """
    # The versions of each video are decoded one after the other, so that only one video's pixels are held at a time.
    complete = set.intersection(*(set(by_index) for by_index in latents.values()))
    to_decode = [(index, by_index[index]) for index in sorted(complete) for by_index in latents.values()]

    for index, decoded in itertools.groupby(sampler.decode(to_decode), key=lambda pair: pair[0]):
        request, remaining = sampler.requests[index], iter(latents)
        record = request.video
        contents = {}
        for suffix, pixels in compose(request, ((next(remaining), pixels) for _, pixels in decoded)):
            video.write(scratch / "encoded.mp4", pixels, record.fps)
            contents[f"{Path(record.file).stem}{suffix}.mp4"] = (scratch / "encoded.mp4").read_bytes()
        # If a variant remains, a version could not be decoded, which `sampler.failures` reports.
        if next(remaining, None) is None:
            yield _VideoFiles(index, contents)


def _with_pair(request: SampleRequest, versions: _Versions) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the checkpoint's video, the base model's if that follows it, any inputs, and then all side by side."""
    _, first = next(versions)
    yield "", first
    side_by_side = [first]
    for _, base in versions:
        yield BASE.suffix, base
        side_by_side.insert(0, base)
    if request.clip.inputs:
        side_by_side.insert(0, inputs_video(request.clip))
        yield INPUTS_SUFFIX, side_by_side[0]
    if len(side_by_side) > 1:
        yield "-pair", np.concatenate(side_by_side, axis=2)


def _with_grid(
    rows: list[list[Variant]], request: SampleRequest, versions: _Versions
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each version at its full size, and then the grid of them all, below a row of any inputs."""
    record, first = request.video, next(versions)
    panels = {InputCell(name, number): pixels for number, (name, pixels) in enumerate(input_panels(request.clip))}
    title = f"seed {record.seed}: {record.prompt or Path(record.image or '').name}"
    grid = Grid([list(panels), *rows] if panels else rows, title, first[1].shape)
    for cell, pixels in panels.items():
        grid.add(cell, pixels)
    for variant, pixels in itertools.chain([first], versions):
        grid.add(variant, pixels)
        yield variant.suffix, pixels
    yield "-grid", grid.pixels


def _gather(own: Iterator[_VideoFiles], dist: DistContext) -> Iterator[_VideoFiles]:
    """Yield every rank's files on the first rank, as they are made. Every rank must iterate to the end."""
    while made := [files for files in dist.all_gather(next(own, None)) if files]:
        if dist.rank == 0:
            yield from made


def _store_videos(
    videos: Iterator[_VideoFiles], requests: list[SampleRequest], samples: SampleIndex, scratch: Path, index_all: bool
) -> list[Path]:
    """Put the files in the folder of `samples`, list them in its index, and return their paths in the requests' order.

    Each file is written in `scratch`, and moved once it is whole. The index lists each request's first file, or with
    `index_all` every file.
    """
    stored: dict[int, list[str]] = {}
    for index, contents in videos:
        samples.folder.mkdir(exist_ok=True)
        for name, content in contents.items():
            (scratch / name).write_bytes(content)
            (scratch / name).rename(samples.folder / name)
        stored[index] = list(contents)
        listed = [(done, name) for done in sorted(stored) for name in stored[done][: None if index_all else 1]]
        samples.videos[:] = [dataclasses.replace(requests[done].video, file=name) for done, name in listed]
        samples.write()
    return [samples.folder / name for index in sorted(stored) for name in stored[index]]


def _raise_first_failure(failures: list[str], advice: str) -> None:
    if failures:
        raise UserError(f"{failures[0]} {advice}")
