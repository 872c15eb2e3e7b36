"""A step's numbers, from the device to metrics.jsonl."""

import json
import math
import os
from pathlib import Path
from typing import Any

import torch

from vidtune.files import write_text
from vidtune.training.loop import Step

Line = dict[str, Any]


class Readout:
    """A step's numbers on their way to the host. Read a step later, they have arrived and nothing waits."""

    def __init__(self, step: Step) -> None:
        self.step, device = step, step.losses[0].device
        sent = {name: v for name, v in step.values.items() if isinstance(v, torch.Tensor) and v.device == device}
        self._names = list(sent)
        numbers = torch.stack([value.detach().float().reshape(()) for value in (*sent.values(), *step.losses)])
        # A plain read would queue behind the whole of the next step. This copy has pinned memory and an event.
        self._numbers = numbers.to("cpu", non_blocking=device.type == "cuda")
        self._arrival = torch.cuda.current_stream().record_event() if device.type == "cuda" else None

    def read(self) -> tuple[dict[str, float], list[float]]:
        """The step's values, and the loss of each of this rank's micro-batches."""
        if self._arrival:
            self._arrival.synchronize()
        numbers = self._numbers.tolist()
        values = self.step.values | dict(zip(self._names, numbers, strict=False))
        return {name: float(value) for name, value in values.items()}, numbers[len(self._names) :]


class MetricsFile:
    def __init__(self, path: Path, step: int) -> None:
        """Drops whatever was logged after `step`, since those steps will be taken again."""
        self.lines = _lines_until(path, step) if step else []
        write_text(path, "".join(json.dumps(line) + "\n" for line in self.lines), durable=True)
        self._file = path.open("ab", buffering=0)

    def write(self, line: Line) -> Line:
        """Returns the line as it was written. JSON has no infinity or NaN, so those become null."""
        line = {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in line.items()}
        text = memoryview(json.dumps(line).encode() + b"\n")
        while text:
            text = text[self._file.write(text) :]
        self.lines.append(line)
        return line

    def sync(self) -> None:
        """Before a checkpoint, which must never be ahead of the metrics."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def _lines_until(path: Path, step: int) -> list[Line]:
    lines = []
    for text in path.read_bytes().splitlines() if path.exists() else ():
        try:
            if (line := json.loads(text))["step"] <= step:
                lines.append(line)
        except (ValueError, KeyError, TypeError):
            continue  # Cut short by a crash.
    return lines
