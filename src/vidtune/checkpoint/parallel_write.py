"""Writes a checkpoint's safetensors files from every rank that can reach its folder.

The files hold whole tensors, so all ranks gather every tensor, in the same order. Each file belongs to one rank, which
keeps that file's tensors and writes them on a thread while the next are gathered. The files do not depend on how many
ranks wrote them.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import torch

from vidtune.checkpoint.format import OWN_STATE, NamedTensors
from vidtune.distributed.context import DistContext
from vidtune.errors import UserError
from vidtune.types import Tensors
from vidtune.utils import tensor_files
from vidtune.utils.files import fsync


@dataclass
class _Shard:
    """One safetensors file. Every rank knows what it holds, and only its writer has the tensors."""

    # The file's name until all are written. The final name includes their number, which is not known before.
    draft_name: str
    writer: int
    names: list[str] = field(default_factory=list)
    size: int = 0


def write_tensors(
    folder: Path, tensors: Mapping[str, NamedTensors], step: int, dist: DistContext, copy: bool = True
) -> dict[str, str]:
    """Write each group of tensors into `folder` as `tensor_files.write_shards` lays them out. All ranks must call it.

    Args:
        folder: A folder that the first rank has just made under a unique name. Ranks that see it share its disk.
        tensors: The groups by their stems. Iterating over a group may be a collective call.
        step: The step that the tensors belong to, for the error message.
        dist: This process's place among the ranks.
        copy: Whether a tensor has to be copied before the next is asked for, because it may be live training state.

    Returns:
        On the first rank, the SHA-256 of each file by its name. The other ranks get an empty dictionary.

    Raises:
        UserError: On every rank, if a tensor is not finite or a file cannot be written.
    """
    can_write = dist.all_gather(dist.rank == 0 or os.access(folder, os.W_OK))
    bytes_by_writer = {rank: 0 for rank, able in enumerate(can_write) if able}
    shards: dict[str, list[_Shard]] = {stem: [] for stem in tensors}

    def next_shard(stem: str) -> _Shard:
        least_busy = min(bytes_by_writer, key=lambda rank: bytes_by_writer[rank])
        shards[stem].append(_Shard(f"{stem}.{len(shards[stem])}", least_busy))
        return shards[stem][-1]

    with ThreadPoolExecutor(1) as executor:
        own = _OwnShards(folder, step, dist.rank, executor, copy)
        for stem, named in tensors.items():
            shard = next_shard(stem)
            for name, tensor in named:
                if shard.names and shard.size + tensor.nbytes > tensor_files.SHARD_BYTES:
                    own.submit(shard)
                    shard = next_shard(stem)
                shard.names.append(name)
                shard.size += tensor.nbytes
                bytes_by_writer[shard.writer] += tensor.nbytes
                own.add(shard, name, tensor)
                del tensor  # Otherwise it would still be on the GPU while the next is gathered.
            own.submit(shard)
        own.wait()

    for failure in dist.all_gather(own.failure):
        if failure:
            raise failure
    digests = dist.all_gather_dict(own.digests)
    return _name_files(folder, shards, digests) if dist.rank == 0 else {}


def write_file(path: Path, tensors: Tensors) -> str:
    """Write contiguous CPU tensors through to the disk, and return the file's SHA-256.

    The tensors are hashed from memory while the kernel writes them, so only the header is read back. Serializing them
    to bytes first would be simpler, but that holds the GIL and takes twice their memory.
    """
    tensor_files.save_tensors(tensors, path)
    with path.open("rb") as file:
        length = file.read(8)
        header = file.read(int.from_bytes(length, "little"))
    digest = hashlib.sha256(length + header)
    layout = json.loads(header)
    for name in sorted(tensors, key=lambda name: layout[name]["data_offsets"]):
        if tensors[name].numel():
            digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    fsync(path)
    return digest.hexdigest()


@dataclass
class _OwnShards:
    """Collects and writes this rank's files, and passes over those of other ranks.

    A failure is kept and not raised, because the other ranks need this one to go on gathering tensors.
    """

    folder: Path
    step: int
    rank: int
    executor: ThreadPoolExecutor
    copy: bool
    digests: dict[str, str] = field(default_factory=dict)
    failure: UserError | OSError | None = None
    _collected: Tensors = field(default_factory=dict)
    _writing: Future[None] | None = None

    def add(self, shard: _Shard, name: str, tensor: torch.Tensor) -> None:
        if shard.writer == self.rank and not self.failure:
            self._collected[name] = tensor.to("cpu", copy=self.copy).contiguous()

    def submit(self, shard: _Shard) -> None:
        if shard.writer != self.rank:
            return
        self.wait()  # This bounds the memory to one file that is being written and one that is being collected.
        tensors, self._collected = self._collected, {}
        if not self.failure:
            self._writing = self.executor.submit(self._write, shard.draft_name, tensors)

    def wait(self) -> None:
        try:
            if self._writing:
                self._writing.result()
        except (UserError, OSError) as error:
            self.failure = error

    def _write(self, file_name: str, tensors: Tensors) -> None:
        if not file_name.startswith(OWN_STATE):  # A callback may well keep an infinity, as its lowest loss so far.
            for name, tensor in tensors.items():
                _require_finite(name, tensor, self.step)
        self.digests[file_name] = write_file(self.folder / file_name, tensors)


def _require_finite(name: str, tensor: torch.Tensor, step: int) -> None:
    """Refuse to save ruined weights, since their checkpoint would push out a good one."""
    # torch has no `isfinite` for the one-byte float types.
    if tensor.is_floating_point() and tensor.itemsize > 1 and not tensor.isfinite().all():
        raise UserError(f"{name} is not finite after step {step}, so nothing was saved. Lower optim.lr.")


def _name_files(folder: Path, shards: Mapping[str, list[_Shard]], by_draft_name: Mapping[str, str]) -> dict[str, str]:
    """Give the files their final names, write each group's index, and return the checksums by those names."""
    digests = {}
    for stem, files in shards.items():
        for shard, name in zip(files, tensor_files.shard_names(stem, len(files)), strict=True):
            (folder / shard.draft_name).rename(folder / name)
            digests[name] = by_draft_name[shard.draft_name]
        if len(files) > 1:
            index = tensor_files.shard_index(stem, [shard.names for shard in files], sum(shard.size for shard in files))
            name = tensor_files.index_name(stem)
            (folder / name).write_text(index, encoding="utf-8")
            digests[name] = hashlib.sha256(index.encode()).hexdigest()
    return digests
