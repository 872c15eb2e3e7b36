"""job.json: what a sweep knows of one of its jobs, even of one that was refused before it had a run."""

import dataclasses
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from vidtune.errors import UserError
from vidtune.utils.files import read_json, write_text

FORMAT_VERSION = 1
_INDEX = "index.json"


@dataclass(frozen=True)
class ClipLoss:
    # From the video's content. Two runs that have an id in common gave that clip the same noise.
    id: str
    name: str
    # At each level, or None where it was not finite.
    losses: list[float | None]


@dataclass(frozen=True)
class HeldOut:
    step: int
    levels: list[float]
    clips: list[ClipLoss]

    @property
    def mean(self) -> float | None:
        return _mean([loss for clip in self.clips for loss in clip.losses])

    def by_clip(self) -> dict[str, float]:
        """Each clip's mean over the levels, by id, where it is finite."""
        return {clip.id: mean for clip in self.clips if (mean := _mean(clip.losses)) is not None}

    def line(self) -> dict[str, Any]:
        """For metrics.jsonl."""
        columns = zip(self.levels, *(clip.losses for clip in self.clips), strict=True)
        by_level = {f"val_loss/{level:.4g}": _mean(losses) for level, *losses in columns}
        return {"step": self.step, "val_loss": self.mean, **by_level}

    def write(self, run_dir: Path) -> None:
        _write(run_dir / "validation" / f"{_name(self.step)}.json", dataclasses.asdict(self))


@dataclass(frozen=True)
class Video:
    file: str
    prompt: str | None
    # Where its first frame came from.
    image: str | None
    seed: int
    fps: float


@dataclass(frozen=True)
class Samples:
    folder: Path
    step: int
    videos: list[Video]

    @classmethod
    def open(cls, folder: Path) -> "Samples":
        stored = _read(folder / _INDEX)
        try:
            videos = [Video(**video) for video in stored["videos"]]
            # A run folder may come from anyone, and a report embeds the files that it names.
            if any(Path(video.file).name != video.file for video in videos):
                raise UserError(f"{folder / _INDEX} names a video outside its folder. Delete it.")
            return cls(folder, int(stored["step"]), videos)
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"{folder / _INDEX} is not an index of samples. Delete it.") from error

    def write(self) -> None:
        """After the videos, so that an index names only whole files."""
        _write(self.folder / _INDEX, {"step": self.step, "videos": list(map(dataclasses.asdict, self.videos))})


def held_out_records(run_dir: Path) -> list[HeldOut]:
    """Oldest first."""
    return list(map(_read_held_out, sorted(run_dir.glob("validation/step-*.json"))))


def sample_records(run_dir: Path) -> list[Samples]:
    """Oldest first."""
    return [Samples.open(index.parent) for index in sorted(run_dir.glob(f"samples/step-*/{_INDEX}"))]


def sample_folder(run_dir: Path, step: int) -> Path:
    return run_dir / "samples" / _name(step)


def forget_after(run_dir: Path, step: int) -> None:
    """What lies beyond the step that a run has reached came from weights that were never saved."""
    digits = "[0-9]" * 8
    for file in run_dir.glob(f"validation/step-{digits}.json"):
        if file.stem > _name(step):
            file.unlink()
    for folder in run_dir.glob(f"samples/step-{digits}"):
        if folder.name > _name(step):
            shutil.rmtree(folder)


def _read_held_out(path: Path) -> HeldOut:
    stored = _read(path)
    try:
        return HeldOut(int(stored["step"]), list(stored["levels"]), [ClipLoss(**clip) for clip in stored["clips"]])
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is not a record of held-out losses. Delete it.") from error


def _mean(losses: list[float | None]) -> float | None:
    """Leaving out a loss that is not finite would flatter a broken model."""
    finite = [loss for loss in losses if loss is not None]
    return fmean(finite) if finite and len(finite) == len(losses) else None


def _name(step: int) -> str:
    return f"step-{step:08d}"


def _write(path: Path, values: dict[str, Any]) -> None:
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, **values}, indent=1, ensure_ascii=False) + "\n")


def _read(path: Path) -> dict[str, Any]:
    stored = read_json(path)
    if (version := stored.get("format_version")) != FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}, not {FORMAT_VERSION}. Upgrade vidtune.")
    return stored


SWEEP_JOB_VERSION = 1
SWEEP_JOB_FILE = "job.json"


@dataclass
class SweepJob:
    overrides: list[str]
    # Shared by the jobs that one command started.
    launch: str
    # Both are None until the job has ended.
    error: str | None = None
    answer: dict[str, Any] | None = None

    @classmethod
    def read(cls, folder: Path) -> "SweepJob":
        stored = read_json(folder / SWEEP_JOB_FILE)
        if (version := stored.pop("format_version", None)) != SWEEP_JOB_VERSION:
            raise UserError(
                f"{folder / SWEEP_JOB_FILE} has format version {version}, not {SWEEP_JOB_VERSION}. Upgrade vidtune."
            )
        try:
            return cls(**stored)
        except TypeError as error:
            raise UserError(f"{folder / SWEEP_JOB_FILE} is not a sweep's record of a job. Delete it.") from error

    def write(self, folder: Path) -> None:
        stored = {"format_version": SWEEP_JOB_VERSION, **dataclasses.asdict(self)}
        write_text(folder / SWEEP_JOB_FILE, json.dumps(stored, indent=2, ensure_ascii=False) + "\n")
