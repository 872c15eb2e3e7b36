"""The learning rate schedules: a linear warm-up, and then a built-in decay or one of PyTorch's `LRScheduler`s.

A schedule is a function of the step number, so a checkpoint holds nothing of it.
"""

import math

import torch
from torch.optim.lr_scheduler import LRScheduler

from vidtune.config.class_paths import check_options, constructor_parameters, describe_failure, import_class
from vidtune.config.optimizers import SCHEDULES
from vidtune.config.schema import OptimConfig
from vidtune.errors import UserError

# A scheduler's argument of one of these names is given the number of steps after the warm-up, unless it is an option.
_LENGTH_ARGUMENTS = ("T_max", "total_steps")
# A scheduler is tried for this many steps before the run starts, which takes about a second.
_STEPS_TRIED = 50_000


class Schedule:
    """The factor on every learning rate in each step of a run of `steps` steps.

    A scheduler class never sees the real optimizer. It drives a stand-in whose learning rate is `optim.lr`, and is
    replayed from the start when a run resumes.

    Raises:
        UserError: If a scheduler class cannot be imported, refuses its options or gives an invalid learning rate.
    """

    def __init__(self, config: OptimConfig, steps: int) -> None:
        self._config = config
        self._warmup = config.warmup_steps or 0
        self._length = steps - self._warmup
        # What a scheduler class has given so far, for the steps after the warm-up.
        self._factors: list[float] = []
        self._scheduler: LRScheduler | None = None
        if config.schedule not in SCHEDULES:
            base_name = "torch.optim.lr_scheduler.LRScheduler"
            self._class = import_class("optim.schedule", config.schedule, LRScheduler, base_name)
            self._advance_to(min(self._length, _STEPS_TRIED) - 1)

    def __call__(self, step: int) -> float:
        """Return the factor at `step`, which counts from 1. A built-in schedule never gives 0, and wastes no step."""
        if step <= self._warmup:
            return step / self._warmup
        index = step - 1 - self._warmup
        if self._config.schedule not in SCHEDULES:
            self._advance_to(index)
            return self._factors[index]
        progress = index / self._length
        factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return factors[self._config.schedule]

    def _advance_to(self, index: int) -> None:
        name = f"optim.schedule={self._config.schedule}"
        while len(self._factors) <= max(index, 0):
            step = self._warmup + len(self._factors) + 1
            try:
                lr = self._next_lr()
            except UserError:
                raise
            except Exception as error:
                raise UserError(
                    f"{name} fails at step {step}: {describe_failure(self._class, error)}\n"
                    "Check optim.schedule_options. A scheduler may depend only on the step number, and may set only "
                    "the learning rate."
                ) from error
            if not 0 <= lr < math.inf:
                raise UserError(f"{name} gives the learning rate {lr} at step {step}. Check optim.schedule_options.")
            self._factors.append(lr / self._config.lr)

    def _next_lr(self) -> float:
        if self._scheduler is None:
            self._scheduler = self._new_scheduler()
        else:
            self._scheduler.optimizer.step()  # A scheduler warns if it is stepped before its optimizer.
            self._scheduler.step()
        return float(self._scheduler.optimizer.param_groups[0]["lr"])

    def _new_scheduler(self) -> LRScheduler:
        config, cls = self._config, self._class
        accepted = constructor_parameters(cls, given=1)
        options = {name: max(self._length, 1) for name in _LENGTH_ARGUMENTS if name in accepted}
        options |= config.schedule_options
        check_options("optim.schedule_options", cls, options, given=1)
        stand_in = _StandIn([torch.zeros(())], {"lr": config.lr})
        return cls(stand_in, **options)


class _StandIn(torch.optim.Optimizer):
    """Holds a learning rate and nothing else, so that a scheduler which would also cycle the momentum is refused."""

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Do nothing."""
