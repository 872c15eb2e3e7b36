"""Notices a run that is going wrong without crashing."""

import math
from collections import deque
from statistics import median

import torch

from vidtune.config.schema import Config
from vidtune.distributed.base import Backend
from vidtune.distributed.context import DistContext
from vidtune.errors import UserError
from vidtune.training.callbacks import StepOutput
from vidtune.utils import console

_CLIPS_NAMED = 8
_WINDOW = 20
_ELEMENTS_PROBED = 1024
# Below this an update is lost in fp32's rounding. Healthy runs lie between 1e-6 and 1e-2.
_STALLED = 1e-8


class SkipGuard:
    """The backend skips a step whose gradients are not finite. This says why, and stops a run that does little else."""

    def __init__(self, dist: DistContext, limit: int, in_a_row: int = 0) -> None:
        self._dist, self._limit, self.in_a_row = dist, limit, in_a_row

    def check(self, step: StepOutput, values: dict[str, float], losses: list[float]) -> None:
        """`values` are the same on every rank, so all ranks take the same branch."""
        if math.isfinite(values["grad_norm"]):
            self.in_a_row = 0
            return
        bad_loss = not math.isfinite(values["loss"])
        if not bad_loss and values.get("loss_scale", 1) > 1:
            return  # Loss scaling finds its level by overflowing.
        self.in_a_row += 1
        # A gradient cannot be traced to a clip, so then every clip of the step is a suspect.
        suspects = [
            f"{draw.item.entry.path} (noise level {level:.3f})"
            for batch, loss in zip(step.batches, losses, strict=True)
            if not (bad_loss and math.isfinite(loss))
            for draw, level in zip(batch.draws, batch.levels, strict=True)
        ]
        names = list(dict.fromkeys(name for some in self._dist.all_gather(suspects) for name in some))
        more = f" and {len(names) - _CLIPS_NAMED} more" * (len(names) > _CLIPS_NAMED)
        clips = f" on {', '.join(names[:_CLIPS_NAMED])}{more}" * bool(names)
        console.warn(f"step {step.number} was skipped: its {'loss' if bad_loss else 'gradient'} is not finite{clips}.")
        if self.in_a_row >= self._limit:
            raise self.stop(step.number)

    def stop(self, step: int) -> UserError:
        return UserError(
            f"{self.in_a_row} steps in a row, up to step {step}, had a loss or gradient that is not finite.\n"
            "Lower optim.lr, use precision=bf16 in place of fp16, or look at the clips named above. "
            "guards.max_skipped_steps sets how many are allowed."
        )


class DivergenceGuard:
    """Compares medians, since one step's loss says more about its noise levels than about the model."""

    def __init__(self, factor: float | None) -> None:
        self._factor, self._recent = factor, deque[float](maxlen=_WINDOW)
        self._lowest, self._diverged = math.inf, False

    def check(self, step: int, loss: float | None) -> str | None:
        """A warning, once each time the loss takes off."""
        if self._factor is None or loss is None:
            return None
        if not self._recent:
            # A run can take off before the first window is full. One loss is a noisy measure, hence the margin.
            self._lowest = 4 * loss
        self._recent.append(loss)
        if len(self._recent) < _WINDOW:
            return None
        level = median(self._recent)
        self._lowest = min(self._lowest, level)
        if self._diverged or level <= self._factor * self._lowest:
            self._diverged &= level > self._lowest * math.sqrt(self._factor)
            return None
        self._diverged = True
        return (
            f"the loss is diverging: at step {step} its median over {_WINDOW} steps is {level:.3g}, more than "
            f"{self._factor:g} times its lowest. Stop the run, and resume it with a lower optim.lr."
        )


class UpdateProbe:
    """Now and then, measures `update_ratio`: how far one step moved a sample of the weights, over their size."""

    def __init__(self, config: Config, backend: Backend, done: int) -> None:
        self._backend, self._every, self._rate = backend, config.guards.update_every_steps, config.optim.lr
        self._before = self._sample_for(done + 1)
        self._warned = False

    def step_done(self, step: StepOutput) -> None:
        if (before := self._before) is not None:
            sums = torch.stack([(self._sample() - before).square().sum(), before.square().sum()])
            moved, size = self._backend.dist.all_reduce_sum(sums)
            step.values["update_ratio"] = (moved / size.clamp_min(1e-30)).sqrt()
        self._before = self._sample_for(step.number + 1)

    def check(self, step: int, values: dict[str, float]) -> str | None:
        # The ends of a schedule are meant to move little.
        if "update_ratio" not in values or not math.isfinite(values["grad_norm"]) or values["lr"] < self._rate / 20:
            return None
        stalled = values["update_ratio"] < _STALLED or values["grad_norm"] == 0
        warn, self._warned = stalled and not self._warned, stalled
        if not warn:
            return None
        return (
            f"the trainable weights have stopped changing: step {step} moved them by {values['update_ratio']:.0e} of "
            f"their size, with a gradient norm of {values['grad_norm']:.2g}. Check optim.lr and the selection."
        )

    def _sample_for(self, step: int) -> torch.Tensor | None:
        return self._sample() if self._every and step % self._every == 0 else None

    def _sample(self) -> torch.Tensor:
        device = self._backend.dist.device
        return torch.cat(
            [
                piece.flatten()[:_ELEMENTS_PROBED].to(device, torch.float32, copy=True)
                for group in self._backend.local_shards()
                for piece in group.values()
            ]
        )
