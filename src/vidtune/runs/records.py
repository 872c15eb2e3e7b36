"""The small JSON files in a run folder: held-out losses, the index of sample videos and a sweep's job.json.

The field names of these dataclasses are the keys of the stored files, so renaming a field changes the format.
docs/validation.md and docs/sweeps.md describe the files.
"""

import contextlib
import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from vidtune.errors import UserError
from vidtune.runs.folder import Run, step_name
from vidtune.runs.versions import current_version, read_versioned
from vidtune.utils.files import read_json, remove_temporaries, set_aside, write_text
from vidtune.utils.outputs import is_vacant

SWEEP_JOB_FILE = "job.json"
# A held-out loss on fewer clips than this is said to rest on too few. It is a rule of thumb.
FEW_CLIPS = 8
_SAMPLE_INDEX_FILE = "index.json"
# The folders in samples/ for what is shown beside the samples of every step.
REAL_CLIPS = "real"
INPUT_VIDEOS = "inputs"


@dataclass(frozen=True)
class ClipLoss:
    """The held-out loss of one clip at each noise level."""

    # This is derived from the video's content. Two runs that have an id in common gave that clip the same noise.
    id: str
    name: str
    # There is one loss for each noise level, which is None if it was not finite.
    losses: list[float | None]


@dataclass(frozen=True)
class HeldOutRecord:
    """The losses of all held-out clips at one step, as stored in `validation/step-N.json`."""

    step: int
    # The noise levels, in the order of each clip's losses.
    levels: list[float]
    clips: list[ClipLoss]
    # The expert that each level was measured on, such as "high_noise". Only a run that trains several has any.
    experts: Sequence[str] = ()

    @property
    def mean(self) -> float | None:
        """The mean over all clips and noise levels, or None if any loss was not finite."""
        return _mean_if_finite([loss for clip in self.clips for loss in clip.losses])

    def by_clip(self) -> dict[str, float]:
        """Return each clip's mean over the noise levels, by id. A clip with a loss that was not finite is left out."""
        means = {}
        for clip in self.clips:
            mean = _mean_if_finite(clip.losses)
            if mean is not None:
                means[clip.id] = mean
        return means

    def by_expert(self) -> dict[str, float | None]:
        """Return each expert's mean over all clips and its own noise levels, or None if one of those is not finite."""
        losses: dict[str, list[float | None]] = {}
        for position, expert in enumerate(self.experts):
            losses.setdefault(expert, []).extend(clip.losses[position] for clip in self.clips)
        return {expert: _mean_if_finite(losses[expert]) for expert in sorted(losses)}

    def describe(self) -> str:
        """Return the mean as the console shows it, followed by that of each expert."""

        def shown(mean: float | None) -> str:
            return "not finite" if mean is None else f"{mean:.4f}"

        experts = ", ".join(f"{expert} {shown(mean)}" for expert, mean in self.by_expert().items())
        return f"{shown(self.mean)} ({experts})" if experts else shown(self.mean)

    def metrics_line(self) -> dict[str, Any]:
        """Return the line for metrics.jsonl: `step`, `val_loss`, each `val_loss_EXPERT` and each `val_loss/LEVEL`."""
        line = {"step": self.step, "val_loss": self.mean}
        line |= {f"val_loss_{expert}": mean for expert, mean in self.by_expert().items()}
        losses_by_clip = [clip.losses for clip in self.clips]
        for level, *losses in zip(self.levels, *losses_by_clip, strict=True):
            line[f"val_loss/{level:.4g}"] = _mean_if_finite(losses)
        return line

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read one step's file. Raises UserError if it is damaged or from a newer vidtune."""
        stored = _read_record("held-out losses", path)
        try:
            clips = [ClipLoss(**clip) for clip in stored["clips"]]
            return cls(int(stored["step"]), list(stored["levels"]), clips, tuple(stored.get("experts", ())))
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"{path} is not a record of held-out losses. Delete it.") from error

    def write(self, run_dir: Path) -> None:
        """Write this step's file in a run folder."""
        path = Run(run_dir).validation_dir / f"{step_name(self.step)}.json"
        fields = dataclasses.asdict(self)
        if not self.experts:
            del fields["experts"]
        _write_record("held-out losses", path, fields)


@dataclass(frozen=True)
class SampleVideo:
    """One sample video, and what it was sampled from."""

    # The file's name, which is in the same folder as the index.
    file: str
    prompt: str | None
    # Where the first frame came from, for an image-to-video model.
    image: str | None
    seed: int
    fps: float
    # The indexes of earlier releases lack the rest.
    frames: int | None = None
    height: int | None = None
    width: int | None = None
    # For these two, None stands for the pipeline's own default.
    inference_steps: int | None = None
    guidance: float | None = None
    negative_prompt: str = ""
    # The path that each named input was read from, or a list for several images. It is stored only if there are any.
    inputs: dict[str, str | list[str]] = dataclasses.field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class SampleIndex:
    """The videos that were sampled at one step, as listed by the index.json in their folder."""

    folder: Path
    step: int
    videos: list[SampleVideo]

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Read a folder's index. Raises UserError if it is damaged or from a newer vidtune."""
        path = folder / _SAMPLE_INDEX_FILE
        stored = _read_record("samples", path)
        try:
            videos = [SampleVideo(**video) for video in stored["videos"]]
            if not all(isinstance(video.inputs, dict) for video in videos):
                raise TypeError("inputs")
            # A run folder may come from anyone, and a report embeds the files that the index names.
            if any(Path(video.file).name != video.file for video in videos):
                raise UserError(f"{path} names a video outside its folder. Delete it.")
            return cls(folder, int(stored["step"]), videos)
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"{path} is not an index of samples. Delete it.") from error

    def write(self) -> None:
        """Write the index. Call this after writing the videos, so that an index names only complete files."""
        videos = [dataclasses.asdict(video) for video in self.videos]
        videos = [{key: value for key, value in video.items() if key != "inputs" or value} for video in videos]
        _write_record("samples", self.folder / _SAMPLE_INDEX_FILE, {"step": self.step, "videos": videos})


@dataclass
class SweepJob:
    """What a sweep knows about one of its jobs, as stored in job.json.

    The file is written before the job starts, so it exists even for a job that was refused before it had a run.
    """

    overrides: list[str]
    # An id that is shared by all the jobs that one command started.
    launch: str
    # A job that failed has an error, and one that succeeded has an answer. Both are None until the job has ended.
    error: str | None = None
    answer: dict[str, Any] | None = None

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read the job.json in a job's folder. Raises UserError if it is damaged or from a newer vidtune."""
        path = folder / SWEEP_JOB_FILE
        stored = _read_record("sweep job", path)
        try:
            return cls(**stored)
        except TypeError as error:
            raise UserError(f"{path} is not a sweep's record of a job. Delete it.") from error

    def write(self, folder: Path) -> None:
        """Write job.json in the job's folder. A file of that name that is no such record is moved aside first."""
        if (folder / SWEEP_JOB_FILE).exists():
            try:
                self.read(folder)
            except UserError:
                set_aside(folder / SWEEP_JOB_FILE, f"earlier-{SWEEP_JOB_FILE}")
        _write_record("sweep job", folder / SWEEP_JOB_FILE, dataclasses.asdict(self), indent=2)


def held_out_records(run_dir: Path) -> list[HeldOutRecord]:
    """Return the held-out losses of every step that measured them, oldest first."""
    paths = sorted(Run(run_dir).validation_dir.glob("step-*.json"))
    return [HeldOutRecord.read(path) for path in paths]


def sample_records(run_dir: Path) -> list[SampleIndex]:
    """Return the index of every step that sampled videos during training, oldest first."""
    paths = sorted(Run(run_dir).samples_dir.glob(f"step-*/{_SAMPLE_INDEX_FILE}"))
    return [SampleIndex.open(path.parent) for path in paths]


def sample_folder(run_dir: Path, step: int) -> Path:
    """Return the folder for the videos that training samples at `step`."""
    return Run(run_dir).samples_dir / step_name(step)


def real_clips(run_dir: Path) -> SampleIndex | None:
    """Return the index of the dataset's clips that the samples imitate, or None if the run has saved none.

    Each clip is listed with the prompt, the image and the seed of its sample.
    """
    return _companions(run_dir, REAL_CLIPS)


def input_videos(run_dir: Path) -> SampleIndex | None:
    """Return the index of the videos that show each sample's named inputs, or None if the run has saved none."""
    return _companions(run_dir, INPUT_VIDEOS)


def _companions(run_dir: Path, kind: str) -> SampleIndex | None:
    try:
        return SampleIndex.open(Run(run_dir).samples_dir / kind)
    except UserError:
        return None


def list_companions(run_dir: Path, kind: str, videos: list[SampleVideo]) -> Path:
    """Replace the run's `REAL_CLIPS` or `INPUT_VIDEOS` by an index of `videos`, and return the folder for their files.

    The index comes first, so that the files are known to be vidtune's even if the job is killed between two of them.
    """
    folder = Run(run_dir).samples_dir / kind
    if _companions(run_dir, kind):
        _delete_samples(folder)
    if not is_vacant(folder):
        raise UserError(f"{folder} holds files that vidtune did not write, which are kept.")
    SampleIndex(folder, 0, videos).write()
    return folder


def delete_after_step(run_dir: Path, step: int) -> None:
    """Delete the held-out losses and the samples of all steps after `step`.

    When a run resumes from `step`, anything later came from weights that were never saved. Only records that can be
    read, and the videos that they list, are deleted, since nothing else is known to be vidtune's.
    """
    run = Run(run_dir)
    # With a fixed number of digits, names compare in the order of their steps.
    pattern = "step-" + "[0-9]" * 8
    for file in run.validation_dir.glob(f"{pattern}.json"):
        if file.stem > step_name(step):
            with contextlib.suppress(UserError):
                HeldOutRecord.read(file)
                file.unlink()
    for folder in run.samples_dir.glob(pattern):
        if folder.name > step_name(step):
            _delete_samples(folder)


def _delete_samples(folder: Path) -> None:
    remove_temporaries(folder / "*")
    with contextlib.suppress(UserError):
        for video in SampleIndex.open(folder).videos:
            (folder / video.file).unlink(missing_ok=True)
        (folder / _SAMPLE_INDEX_FILE).unlink()
    with contextlib.suppress(OSError):
        folder.rmdir()  # This fails if anything else is in it.


def _mean_if_finite(losses: Sequence[float | None]) -> float | None:
    """Return the mean, or None if any loss is missing. Averaging only the rest would flatter a broken model."""
    finite = [loss for loss in losses if loss is not None]
    if not finite or len(finite) < len(losses):
        return None
    return fmean(finite)


def _read_record(kind: str, path: Path) -> dict[str, Any]:
    """Return a file's fields in the current version of its format, without the version itself."""
    fields = read_versioned(kind, read_json(path), path)
    del fields["format_version"]
    return fields


def _write_record(kind: str, path: Path, fields: dict[str, Any], indent: int = 1) -> None:
    stored = {"format_version": current_version(kind), **fields}
    write_text(path, json.dumps(stored, indent=indent, ensure_ascii=False) + "\n")
