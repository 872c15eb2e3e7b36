"""Opens, verifies, completes and deletes the folder of a checkpoint. docs/runs.md describes the format.

A checkpoint is a folder of safetensors files keyed by parameter name, a state.json, and the checksums of both. It holds
whole tensors, so it does not depend on the strategy or the number of GPUs that wrote it. `parallel_write` writes them.
"""

import contextlib
import dataclasses
import fcntl
import hashlib
import json
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from vidtune.denoiser.added_layers import is_added
from vidtune.denoiser.lora import Lora, target_of
from vidtune.denoiser.selection import Selection
from vidtune.errors import UserError
from vidtune.loading.parts import LazyWeights
from vidtune.runs.folder import CONFIG_FILE, Run
from vidtune.runs.versions import current_version, read_versioned
from vidtune.utils import console
from vidtune.utils.files import read_json, scratch, set_aside
from vidtune.utils.tensor_files import StoredTensors, read_shards

# The three groups of tensors. Each name is the stem of that group's files, as in weights.safetensors.
WEIGHTS = "weights"
OPTIMIZER = "optimizer"
EMA = "ema"
# The tensors in the state of the user's callbacks, metrics and logger. Most checkpoints have none.
OWN_STATE = "user_state"
_STATE = "state.json"
_SUMS = "SHA256SUMS"

NamedTensors = Iterable[tuple[str, torch.Tensor]]


class DamagedCheckpoint(UserError):
    """A checkpoint's files are missing or do not match their checksums. An older checkpoint may still be usable."""

    def __init__(self, folder: Path, fault: str) -> None:
        super().__init__(f"{folder} is damaged: {fault}.")


@dataclass(frozen=True)
class BaseModel:
    """Identifies the pretrained model that a run started from. Its fields are stored in state.json.

    Attributes:
        origin: The folder or the hub repository that it was loaded from.
        commit: The hub commit, if it came from the hub.
        probe: The first values of a few tensors, which tell the same model in a new place from another model.
        loras: A hash of the LoRAs that were merged into each component, which may leave the probed tensors unchanged.
    """

    origin: str
    commit: str | None
    probe: dict[str, list[float]]
    loras: dict[str, str] = dataclasses.field(default_factory=dict)


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint on disk. Make one with `open`; its tensors are read only when they are asked for.

    Attributes:
        folder: The step-N folder.
        step: The step after which it was saved.
        lora: The LoRA's rank, scale and layers, or None if the run has no LoRA.
        base: The model that the run started from.
        state: The contents of state.json, which include the data position and the loss scale.
        sums: The SHA-256 of each file, by name.
    """

    folder: Path
    step: int
    lora: Lora | None
    base: BaseModel
    state: Mapping[str, Any]
    sums: Mapping[str, str]

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        """Read and check state.json. The tensor files are left to `verify`, so that an export can skip the largest."""
        if not folder.is_dir():
            raise UserError(f"{folder} does not exist. Give a run folder, or a step-N folder in its checkpoints.")
        sums = _read_sums(folder)
        _verify(folder, {_STATE: sums[_STATE]})
        state = read_versioned("checkpoint", read_json(folder / _STATE), folder)
        lora = Lora(**state["lora"]) if state["lora"] else None
        return cls(folder, state["step"], lora, BaseModel(**state["base"]), state, sums)

    @property
    def commit(self) -> str | None:
        """The hub commit of the base model, if it came from the hub."""
        return self.base.commit

    def has(self, stem: str) -> bool:
        """Return whether the checkpoint holds a group of tensors: `WEIGHTS`, `OPTIMIZER` or `EMA`."""
        return any(name.startswith(stem) for name in self.sums)

    def verify(self, stem: str = "") -> None:
        """Raise DamagedCheckpoint unless one group's files, or by default all files, match their checksums."""
        _verify(self.folder, {name: digest for name, digest in self.sums.items() if name.startswith(stem)})

    def tensors(self, stem: str) -> StoredTensors:
        """Return a group of tensors by name. Each is read from disk when it is looked up."""
        return read_shards(self.folder, stem)

    def stem_for(self, weights: str | None) -> str:
        """Return the group that `--weights` means: "ema", "raw", or None for the EMA if there is one."""
        if weights == "ema" and not self.has(EMA):
            raise UserError(f"{self.folder} has no EMA: its run did not set ema.decay. Use --weights raw.")
        return EMA if weights != "raw" and self.has(EMA) else WEIGHTS

    def selection(self, weights: str | None = None) -> Selection:
        """Return a selection of the parameters that trained, which builds the denoiser with their trained values."""
        stem = self.stem_for(weights)
        self.verify(stem)
        tensors = self.tensors(stem)
        added = {name: tensors[name] for name in tensors if is_added(name)}
        initial = LazyWeights([name for name in tensors if name not in added], tensors.__getitem__)
        parameters = [name for name in initial if target_of(name) is None]
        return Selection(parameters, self.lora, initial=initial, added=added or None)


def open_checkpoint(folder: Path) -> Checkpoint:
    """Open a step-N folder, or the newest undamaged checkpoint of a run folder, to export it or sample from it.

    The run may still be training. Its job does not delete the checkpoint for as long as the result is alive.
    """
    run = Run(folder)
    if not run.checkpoint_dir.is_dir():
        return _open_and_hold(folder)
    while True:
        listed = run.checkpoints
        try:
            return newest_checkpoint(run, opener=_open_and_hold)
        except UserError:
            # If the list has changed, the job deleted what was about to be opened, and has saved a newer one.
            if run.checkpoints == listed:
                raise


def newest_checkpoint(
    run: Run, stems: Iterable[str] = (WEIGHTS, EMA), opener: Callable[[Path], Checkpoint] = Checkpoint.open
) -> Checkpoint:
    """Return the latest checkpoint whose groups `stems` are undamaged, and warn of any later ones that are not."""
    faults = []
    for folder in reversed(run.checkpoints):
        try:
            checkpoint = opener(folder)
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


def complete_checkpoint(
    folder: Path, step: int, lora: Lora | None, base: BaseModel, state: Mapping[str, Any], digests: Mapping[str, str]
) -> None:
    """Add state.json, with `state` in it, and the list of checksums to a folder whose tensor files are written."""
    contents = {
        "format_version": current_version("checkpoint"),
        "step": step,
        "lora": dataclasses.asdict(lora) if lora else None,
        "base": dataclasses.asdict(base),
        **state,
    }
    text = json.dumps(contents, indent=2).encode()
    (folder / _STATE).write_bytes(text)
    # state.json comes last, so that a list which was cut short is noticed.
    listed = [*sorted(digests.items()), (_STATE, hashlib.sha256(text).hexdigest())]
    (folder / _SUMS).write_text("".join(f"{digest}  {name}\n" for name, digest in listed))


def delete_checkpoint(folder: Path) -> None:
    """Delete a checkpoint, unless it is being exported or sampled from. Files that vidtune did not write are kept."""
    try:
        own_names = {*_read_sums(folder), _SUMS, CONFIG_FILE}
    except DamagedCheckpoint as error:
        console.warn(f"{error} It is kept as {set_aside(folder, f'damaged-{folder.name}')}")
        return
    # The folder is only renamed under the lock, and deleted after it, because NFS cannot delete a file that is open.
    with scratch(folder) as hidden, _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB) as free:
        if not free:
            return
        if folder.is_symlink() or {path.name for path in folder.iterdir()} <= own_names:
            folder.rename(hidden)
            return
        kept = set_aside(folder, f"files-from-{folder.name}")
    for name in own_names:
        (kept / name).unlink(missing_ok=True)
    console.say(f"Deleted the checkpoint {folder.name}. The other files that were in its folder are kept in {kept}")


def _open_and_hold(folder: Path) -> Checkpoint:
    with contextlib.ExitStack() as stack:
        stack.enter_context(_locked(folder, fcntl.LOCK_SH))
        checkpoint = Checkpoint.open(folder)
        weakref.finalize(checkpoint, stack.pop_all().close)
    return checkpoint


@contextlib.contextmanager
def _locked(folder: Path, operation: int) -> Iterator[bool]:
    """Hold a `flock` on a checkpoint. The result is False only if another process has a lock that excludes this one."""
    with contextlib.ExitStack() as stack:
        try:
            # NFS gives an exclusive lock only on a file that is open for writing.
            file = stack.enter_context((folder / _SUMS).open("r+b" if operation & fcntl.LOCK_EX else "rb"))
            fcntl.flock(file, operation)
            free = True
        except BlockingIOError:
            free = False
        except OSError:
            free = True  # Some cluster file systems have no locks, and a missing file is for the caller to report.
        yield free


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
