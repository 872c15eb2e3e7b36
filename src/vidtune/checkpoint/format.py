"""The checkpoint format: safetensors keyed by parameter name, JSON, and their checksums. docs/runs.md describes it."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from vidtune.denoiser.lora import Lora, target_of
from vidtune.denoiser.selection import Selection
from vidtune.errors import UserError
from vidtune.runs.folder import Run
from vidtune.utils import console
from vidtune.utils.files import atomic, read_json
from vidtune.utils.tensor_files import StoredTensors, read_shards, write_shards

FORMAT_VERSION = 1
# The groups of tensors, each in files of that stem.
WEIGHTS, OPTIMIZER, EMA = "weights", "optimizer", "ema"
_STATE, _SUMS = "state.json", "SHA256SUMS"

NamedTensors = Iterable[tuple[str, torch.Tensor]]


class DamagedCheckpoint(UserError):
    def __init__(self, folder: Path, fault: str) -> None:
        super().__init__(f"{folder} is damaged: {fault}.")


@dataclass(frozen=True)
class BaseModel:
    """The model that was trained from."""

    origin: str
    # The hub commit, if it came from the hub.
    commit: str | None
    # The first values of a few tensors, which tell the same model in a new place from another model.
    probe: dict[str, list[float]]


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    lora: Lora | None
    base: BaseModel
    # The rest of what a run needs to go on.
    state: Mapping[str, Any]
    sums: Mapping[str, str]

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        """Tensor files are checked by `verify`, so that an export need not read the optimizer's."""
        if not folder.is_dir():
            raise UserError(f"{folder} does not exist. Give a run folder, or a step-N folder in its checkpoints.")
        sums = _read_sums(folder)
        _verify(folder, {_STATE: sums[_STATE]})
        state = read_json(folder / _STATE)
        if state.get("format_version") != FORMAT_VERSION:
            raise UserError(f"{folder} has format version {state.get('format_version')}. Upgrade vidtune.")
        return cls(
            folder, state["step"], state["lora"] and Lora(**state["lora"]), BaseModel(**state["base"]), state, sums
        )

    @property
    def commit(self) -> str | None:
        return self.base.commit

    def has(self, stem: str) -> bool:
        return any(name.startswith(stem) for name in self.sums)

    def verify(self, stem: str = "") -> None:
        _verify(self.folder, {name: digest for name, digest in self.sums.items() if name.startswith(stem)})

    def tensors(self, stem: str) -> StoredTensors:
        return read_shards(self.folder, stem)

    def stem_for(self, weights: str | None) -> str:
        """`weights` is "ema", "raw", or None for the EMA if there is one."""
        if weights == "ema" and not self.has(EMA):
            raise UserError(f"{self.folder} has no EMA: its run did not set ema.decay. Use --weights raw.")
        return EMA if weights != "raw" and self.has(EMA) else WEIGHTS

    def selection(self, weights: str | None = None) -> Selection:
        """What trained, with its trained values as the values to start from."""
        self.verify(stem := self.stem_for(weights))
        tensors = self.tensors(stem)
        return Selection([name for name in tensors if target_of(name) is None], self.lora, initial=tensors)


def open_checkpoint(folder: Path) -> Checkpoint:
    """The checkpoint itself, or a run folder's newest whole one."""
    return newest_checkpoint(Run(folder)) if (folder / "result.json").exists() else Checkpoint.open(folder)


def newest_checkpoint(run: Run, stems: Iterable[str] = (WEIGHTS, EMA)) -> Checkpoint:
    """The latest whose files of those stems are whole."""
    faults = []
    for folder in reversed(run.checkpoints):
        try:
            checkpoint = Checkpoint.open(folder)
            for stem in stems:
                checkpoint.verify(stem)
        except DamagedCheckpoint as error:
            faults.append(str(error))
            continue
        for fault in faults:
            console.warn(f"{fault} Falling back to step {checkpoint.step}.")
        return checkpoint
    if not faults:
        raise UserError(f"{run.dir} has no checkpoint: its job stopped before the first one.")
    raise UserError(
        "\n".join([*faults[:3], "No other checkpoint is whole. Copy them again, or start in a new run.dir."])
    )


def write_checkpoint(
    folder: Path,
    step: int,
    lora: Lora | None,
    base: BaseModel,
    state: Mapping[str, Any],
    tensors: Mapping[str, NamedTensors],
) -> None:
    head = {"step": step, "lora": lora and dataclasses.asdict(lora), "base": dataclasses.asdict(base)}
    with atomic(folder, durable=True) as draft:
        draft.mkdir()
        for stem, named in tensors.items():
            write_shards(draft, stem, _finite(named, step))
        names = sorted(path.name for path in draft.iterdir())
        (draft / _STATE).write_text(json.dumps({"format_version": FORMAT_VERSION, **head, **state}, indent=2))
        # state.json comes last, so that a list which was cut short is noticed.
        digests = _digests(draft, [*names, _STATE])
        (draft / _SUMS).write_text("".join(f"{digest}  {name}\n" for name, digest in digests.items()))


def _finite(tensors: NamedTensors, step: int) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in tensors:
        if tensor.is_floating_point() and tensor.itemsize > 1 and not tensor.isfinite().all():
            raise UserError(f"{name} is not finite after step {step}, so nothing was saved. Lower optim.lr.")
        yield name, tensor


def _read_sums(folder: Path) -> dict[str, str]:
    try:
        text = (folder / _SUMS).read_bytes().decode("ascii", errors="replace")
    except FileNotFoundError as error:
        raise DamagedCheckpoint(folder, f"{_SUMS} is missing") from error
    if not re.fullmatch(rf"([0-9a-f]{{64}}  \w[\w.-]*\n)+[0-9a-f]{{64}}  {re.escape(_STATE)}\n", text):
        raise DamagedCheckpoint(folder, f"{_SUMS} is garbled or cut off")
    sums = {name: digest for digest, name in map(str.split, text.splitlines())}
    if missing := [name for name in sums if not (folder / name).is_file()]:
        raise DamagedCheckpoint(folder, f"{missing[0]} is missing")
    return sums


def _verify(folder: Path, sums: Mapping[str, str]) -> None:
    for name, digest in _digests(folder, list(sums)).items():
        if digest != sums[name]:
            raise DamagedCheckpoint(folder, f"{name} does not match its checksum")


def _digests(folder: Path, names: list[str]) -> dict[str, str]:
    def digest(name: str) -> str:
        with (folder / name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor(8) as pool:
        return dict(zip(names, pool.map(digest, names), strict=True))
