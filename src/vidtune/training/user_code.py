"""Constructs the callbacks, metrics and logger that a config names, and carries their state through checkpoints."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from vidtune.checkpoint.format import OWN_STATE, Checkpoint
from vidtune.checkpoint.own_state import Stateful, by_class, has_state, pack_state, unpack_state
from vidtune.config.class_paths import construct, construct_each, is_class_path
from vidtune.config.schema import Config
from vidtune.distributed.context import DistContext
from vidtune.errors import UserError
from vidtune.evaluation.sample_metrics import Metric, measure_samples
from vidtune.evaluation.validator import ValidationResult
from vidtune.optim.state import UnstorableState
from vidtune.training.callbacks import Callback, StepOutput
from vidtune.training.loggers.base import Logger
from vidtune.types import Tensors
from vidtune.utils import console


@dataclass
class UserCode:
    """The user's objects on this rank. Only the first rank has metrics and a logger, and only its state is saved."""

    dist: DistContext
    present: bool  # Whether any rank has any.
    callbacks: list[Callback] = field(default_factory=list)
    metrics: list[Metric] = field(default_factory=list)
    logger: Logger | None = None
    # Those of the above that have state, by the names under which a checkpoint stores their state.
    named: dict[str, Stateful] = field(default_factory=dict)

    @classmethod
    def open(cls, config: Config, dist: DistContext) -> Self:
        """Import and construct the classes. Raises UserError if a class or an option is wrong."""
        validation, logger = config.validation, config.logger
        if validation.metrics and not (validation.enabled and validation.sample_count(config.train.steps)):
            raise UserError(
                "validation.metrics are measured on the sample videos, and this run makes none. Remove them, or remove "
                "validation.enabled=false and validation.samples=0."
            )
        present = bool(config.callbacks or validation.metrics) or is_class_path(logger.name)
        code = cls(dist, present, construct_each("callbacks", config.callbacks, Callback))
        code.named |= by_class("callbacks", code.callbacks)
        if dist.rank == 0:
            code.metrics = construct_each("validation.metrics", validation.metrics, Metric)  # type: ignore[type-abstract]
            code.named |= by_class("validation.metrics", code.metrics)
            if is_class_path(logger.name):
                code.logger = construct("logger.name", logger.name, Logger, "logger.options", logger.options)  # type: ignore[type-abstract]
                code.named |= by_class("logger.name", [code.logger])
        code.named = {name: one for name, one in code.named.items() if has_state(one)}
        return code

    def add_metrics(self, result: ValidationResult) -> None:
        """Measure a validation's videos, and give every rank the first rank's line. All ranks must call this."""
        if not self.present:
            return
        if result.videos:
            first_file, _ = result.videos[0]
            result.metrics |= measure_samples(self.metrics, first_file.parent, taken=result.metrics)
        result.metrics = self.dist.from_first_rank(result.metrics)

    def state_dict(self) -> tuple[dict[str, Any], Tensors]:
        """Return the first rank's states, as JSON values by name and the tensors in them. All ranks must call this."""
        if not self.present:
            return {}, {}
        states: dict[str, Any] = {}
        tensors: Tensors = {}
        for name, one in self.named.items() if self.dist.rank == 0 else ():
            try:
                states[name], own_tensors = pack_state(name, one)
                tensors |= own_tensors
            except UnstorableState as error:
                # Stopping here would cost all the training since the previous checkpoint.
                console.warn(f"this checkpoint lacks the state of {name}, so a resumed run starts that anew. {error}")
        return self.dist.from_first_rank((states, tensors))

    def load(self, states: Mapping[str, Any], checkpoint: Checkpoint) -> None:
        """Give each object the state that the checkpoint holds for it. All ranks must call this."""
        tensors = dict(checkpoint.tensors(OWN_STATE)) if self.dist.rank == 0 and checkpoint.has(OWN_STATE) else {}
        tensors = {key: tensor.clone() for key, tensor in self.dist.from_first_rank(tensors).items()}
        for name, packed in states.items():
            if not (state := unpack_state(packed, tensors)):
                continue
            if name in self.named:
                self.named[name].load_state_dict(state)
            elif self.dist.rank == 0:
                console.warn(f"the checkpoint has state for {name}, which this job does not use and will not save.")


class StateCheck(Callback):
    """Refuses state that a checkpoint cannot hold after a job's first step, which is long before its first save."""

    def __init__(self, code: UserCode) -> None:
        # The logger is left out, because it may not have been opened by then.
        named = code.named if code.dist.rank == 0 else {}
        self._unchecked = {name: one for name, one in named.items() if one is not code.logger}

    def on_step_end(self, output: StepOutput) -> None:
        """Try each state once."""
        while self._unchecked:
            pack_state(*self._unchecked.popitem())
