"""Keeps the planner's traces on disk. Tracing takes seconds, and a job that starts again would only repeat it."""

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self, TypeVar

import diffusers
import peft
import torch

from vidtune.config.schema import Config
from vidtune.data.cache import Cache, Memo, stable_hash
from vidtune.denoiser.selection import Selection
from vidtune.models.adapter import Adapter
from vidtune.planning.tracing import SegmentPeak, StepTrace

# What a trace gives: the figures of a training step, or a number of bytes.
Traced = TypeVar("Traced", StepTrace, int)


@dataclasses.dataclass(frozen=True)
class StoredTraces:
    """The traces of one experiment in `data.cache_dir`. Without a folder, none is kept."""

    folder: Path | None = None
    experiment: str = ""

    @classmethod
    def open(cls, config: Config, adapter: Adapter, selection: Selection, gpu: bool) -> Self:
        """Key the traces by all that could change them: the config, the model's configs, and the code that runs.

        Changes to the user's own adapter or loss could not be noticed, so their traces are not kept.
        """
        own_code = not type(adapter).__module__.startswith("vidtune.") or config.loss.name != "default"
        if own_code or not config.data.cache:
            return cls()
        settings = repr(dataclasses.replace(config, run=Config().run))
        parts = adapter.parts
        models = [parts.index, *(parts.stored_config(name) for name in (adapter.denoiser, *adapter.video_parts))]
        trained = (selection.parameters, selection.lora)
        versions = [library.__version__ for library in (torch, diffusers, peft)]
        experiment = stable_hash(settings, repr(models), repr(trained), gpu, versions, _source_files())
        return cls(Cache(Path(str(config.data.cache_dir))).folder / "memo", experiment)

    def get_or_trace(self, key: tuple[object, ...], trace: Callable[[], Traced]) -> Traced:
        """Return the result that is stored under `key`, or else store and return `trace()`."""
        traced: list[Traced] = []

        def trace_to_json() -> Any:
            traced.append(result := trace())
            return dataclasses.asdict(result) if isinstance(result, StepTrace) else result

        stored = None
        # The plan does not depend on the cache. A job that cannot write there is told so when it stores its latents.
        with contextlib.suppress(OSError):
            stored = Memo(self.folder).get_or_compute(stable_hash(self.experiment, repr(key)), trace_to_json)
        if traced:
            return traced[0]
        return trace() if stored is None else _from_json(stored)


def _from_json(stored: Any) -> Any:
    if not isinstance(stored, dict):
        return stored
    segments = [SegmentPeak(*segment) for segment in stored["segments"]]
    return dataclasses.replace(StepTrace(**stored), segments=segments, attention_shape=tuple(stored["attention_shape"]))


def _source_files() -> list[tuple[str, int, int]]:
    """Identify vidtune's own code, which in an editable install changes while its version stays the same."""
    files = ((path, path.stat()) for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    return [(str(path), stat.st_size, stat.st_mtime_ns) for path, stat in files]
