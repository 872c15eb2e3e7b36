"""Checks that notice a run going wrong without crashing: skipped steps, stalled weights and a diverging loss."""

import math
from collections import defaultdict, deque
from statistics import median

import torch

from vidtune.config.schema import Config
from vidtune.denoiser.experts import split_name
from vidtune.distributed.base import Backend
from vidtune.distributed.experts import ExpertsBackend
from vidtune.errors import UserError
from vidtune.training.callbacks import Callback, StepMetrics, StepOutput
from vidtune.types import LOSS_MASK
from vidtune.utils import console
from vidtune.utils.console import printable

# The most clips that the warning about a skipped step names.
_CLIPS_NAMED = 8
# The number of steps over which the loss's median is taken.
_WINDOW = 20
# `update_ratio` is measured on this many leading elements of each local shard.
_ELEMENTS_PROBED = 1024
# An update ratio below this is lost in fp32's rounding. Healthy runs lie between 1e-6 and 1e-2.
_STALLED = 1e-8


class Guards(Callback):
    """Explains skipped steps, stops a run that skips too many, and warns when the weights stop changing.

    The backend itself skips a step whose gradients are not finite. To notice stalled weights, this logs `update_ratio`
    every `guards.update_every_steps` steps: how far that step moved a sample of the weights, relative to their norm.
    With several experts, those are the weights of the step's expert.

    Attributes:
        skipped_in_a_row: How many of the latest steps were skipped. Checkpoints store it.
        skipped_by_expert: The same for each expert's own steps, of which `skipped_in_a_row` is then the sum. One
            expert's good steps must not hide that the other is ruined.
    """

    def __init__(self, config: Config, backend: Backend) -> None:
        self._config = config
        self._backend = backend
        self.skipped_in_a_row = 0
        self.skipped_by_expert: dict[str, int] = {}
        # A sample of the weights, held only across a step that is to be measured. Experts have one each, by component.
        self._weights_before: dict[str | None, torch.Tensor] = {}
        self._stalled: dict[str | None, bool] = {}  # By expert.
        self._zero_loss_reported = False

    def on_train_start(self, step: int) -> None:
        """Sample the weights if the first step is to be measured."""
        self._prepare_to_measure(step + 1)

    def on_step_end(self, output: StepOutput) -> None:
        """Add `update_ratio` to a measured step's metrics, and sample the weights if the next step is measured."""
        if self._weights_before:
            active = self._backend.active if isinstance(self._backend, ExpertsBackend) else None
            before, after = self._weights_before[active], self._sample_weights()[active]
            sums = torch.stack([(after - before).square().sum(), before.square().sum()])
            moved, size = self._backend.dist.all_reduce_sum(sums)
            output.metrics["update_ratio"] = (moved / size.clamp_min(1e-30)).sqrt()
        self._prepare_to_measure(output.step + 1)

    def check(self, result: StepMetrics) -> None:
        """Check a finished step. Its metrics are the same on every rank, so all ranks take the same branch.

        Raises:
            UserError: If this makes `guards.max_skipped_steps` skipped steps in a row.
        """
        if not result.skipped:
            self._count(result.expert, skipped=False)
            self._warn_if_stalled(result)
            return
        if math.isfinite(result.metrics["loss"]) and result.metrics.get("loss_scale", 1) > 1:
            return  # Overflows are normal while the fp16 loss scale adjusts.
        count = self._count(result.expert, skipped=True)
        self._warn_of_skip(result)
        if count >= self._config.guards.max_skipped_steps:
            raise self._too_many_skips(count, result.step, result.expert)

    def require_an_update(self) -> None:
        """Fail a finished run that skipped every step, and was too short to reach `guards.max_skipped_steps`."""
        if self.skipped_in_a_row >= self._config.train.steps:
            raise self._too_many_skips(self.skipped_in_a_row, self._config.train.steps)

    def _count(self, expert: str | None, skipped: bool) -> int:
        """Count a step, and return how many steps in a row its expert, or else the run, has skipped."""
        if expert is None:
            self.skipped_in_a_row = self.skipped_in_a_row + 1 if skipped else 0
            return self.skipped_in_a_row
        count = self.skipped_by_expert.get(expert, 0) + 1 if skipped else 0
        self.skipped_by_expert[expert] = count
        self.skipped_in_a_row = sum(self.skipped_by_expert.values())
        return count

    def _warn_of_skip(self, result: StepMetrics) -> None:
        loss_is_finite = math.isfinite(result.metrics["loss"])
        suspects = []
        for batch, loss in zip(result.batches, result.losses, strict=True):
            # A bad loss points to its micro-batch. A bad gradient cannot be traced, so every clip is a suspect.
            if loss_is_finite or not math.isfinite(loss):
                for spec, level in zip(batch.specs, batch.levels, strict=True):
                    suspects.append(f"{printable(spec.item.entry.name)} (noise level {level:.3f})")
        names = list(dict.fromkeys(name for of_rank in self._backend.dist.all_gather(suspects) for name in of_rank))

        message = f"step {result.step} was skipped: its {'gradient' if loss_is_finite else 'loss'} is not finite"
        if names:
            message += f" on {', '.join(names[:_CLIPS_NAMED])}"
        if len(names) > _CLIPS_NAMED:
            message += f" and {len(names) - _CLIPS_NAMED} more"
        console.warn(f"{message}.")

    def _too_many_skips(self, count: int, step: int, expert: str | None = None) -> UserError:
        steps = f"steps of the {expert} expert" if expert else "steps"
        return UserError(
            f"{count} {steps} in a row, up to step {step}, had a loss or gradient that is not finite.\n"
            "Lower optim.lr, use precision=bf16 in place of fp16, or look at the clips named above. "
            "guards.max_skipped_steps sets how many are allowed."
        )

    def _warn_if_stalled(self, result: StepMetrics) -> None:
        """Warn when the weights stop changing, and not again until they have moved."""
        values = result.metrics
        # At the start of warmup and the end of a decay, the weights are meant to move little.
        if "update_ratio" not in values or values["lr"] < self._config.optim.lr / 20:
            return
        if values["loss"] == 0:
            # A loss of 0 has no gradient, however healthy the run. A regularization clip's begins at 0.
            if not (values.get("prior_clips") or self._zero_loss_reported):
                console.warn(
                    f"step {result.step} taught nothing: its loss is 0, as it is for clips whose {LOSS_MASK} is all "
                    "black. White is the part that trains."
                )
                self._zero_loss_reported = True
            return
        stalled = values["update_ratio"] < _STALLED or values["grad_norm"] == 0
        if stalled and not self._stalled.get(result.expert):
            console.warn(
                f"the trainable weights have stopped changing: step {result.step} moved them by "
                f"{values['update_ratio']:.0e} of their size, with a gradient norm of {values['grad_norm']:.2g}. "
                "Check optim.lr and the selection."
            )
        self._stalled[result.expert] = stalled

    def _prepare_to_measure(self, next_step: int) -> None:
        every = self._config.guards.update_every_steps
        self._weights_before = self._sample_weights() if every and next_step % every == 0 else {}

    def _sample_weights(self) -> dict[str | None, torch.Tensor]:
        device, has_experts = self._backend.dist.device, isinstance(self._backend, ExpertsBackend)
        samples = defaultdict[str | None, list[torch.Tensor]](list)
        for group in self._backend.local_shards():
            for name, shard in group.items():
                sample = shard.flatten()[:_ELEMENTS_PROBED].to(device, torch.float32, copy=True)
                samples[split_name(name)[0] if has_experts else None].append(sample)
        return {component: torch.cat(own) for component, own in samples.items()}


class DivergenceGuard:
    """Notices when the loss has grown to `factor` times its lowest value. A factor of None turns it off.

    It compares medians over a window of steps, since one step's loss says more about its noise levels than about the
    model. The metrics logger runs it, because that can replay the losses from before a resume.
    """

    def __init__(self, factor: float | None) -> None:
        self._factor = factor
        self._recent = deque[float](maxlen=_WINDOW)
        self._lowest = math.inf
        self._diverged = False

    def check(self, step: int, loss: float | None) -> str | None:
        """Take one step's loss, and return a warning if the run has just begun to diverge."""
        if self._factor is None or loss is None:
            return None
        if not self._recent:
            # A run can diverge before the first window is full. One loss is a noisy measure, hence the margin.
            self._lowest = 4 * loss
        self._recent.append(loss)
        if len(self._recent) < _WINDOW:
            return None
        median_loss = median(self._recent)
        self._lowest = min(self._lowest, median_loss)
        if self._diverged:
            # The loss must come well down before it can warn again, or one near the limit would warn at every step.
            self._diverged = median_loss > self._lowest * math.sqrt(self._factor)
            return None
        if median_loss <= self._factor * self._lowest:
            return None
        self._diverged = True
        return (
            f"the loss is diverging: at step {step} its median over {_WINDOW} steps is {median_loss:.3g}, more "
            f"than {self._factor:g} times its lowest. Stop the run, and resume it with a lower optim.lr."
        )
