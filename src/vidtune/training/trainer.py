"""The training loop: how a step is taken, and when the run saves, validates and stops.

`jobs/train.py` builds the Trainer and its parts. Nothing here knows which model family or which backend is in use.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn

from vidtune.checkpoint.checkpointer import Checkpointer
from vidtune.checkpoint.format import Checkpoint
from vidtune.config.schema import Config
from vidtune.config.validate_shortcuts import runs_trial
from vidtune.data.order import SampleSpec
from vidtune.denoiser.batch import MicroBatch
from vidtune.denoiser.expert_schedule import ExpertSchedule
from vidtune.denoiser.loss_forward import loss_and_terms
from vidtune.denoiser.prior import set_prior_targets
from vidtune.denoiser.token_routing import routing
from vidtune.distributed.base import Backend
from vidtune.distributed.context import DistContext
from vidtune.distributed.experts import ExpertsBackend
from vidtune.evaluation.validator import Validator
from vidtune.models.adapter import Adapter
from vidtune.optim.schedules import Schedule
from vidtune.training.callbacks import Callback, StepOutput
from vidtune.training.dataloader import DataLoader, DataUnavailable
from vidtune.training.ema import EMA
from vidtune.training.guards import Guards
from vidtune.training.metrics import MetricsLogger
from vidtune.training.user_code import UserCode
from vidtune.types import IS_PRIOR, Tensors
from vidtune.utils import randomness
from vidtune.utils.console import activity
from vidtune.utils.signals import Interrupted, catching_signals


class SavedAndStopped(Interrupted):
    """All ranks have agreed to stop after the same step, and that step is saved."""


@dataclass
class Trainer:
    """Runs the training loop.

    Every rank has a Trainer, and all ranks must take the same branches, because most calls here are collective. So
    each decision follows from the step number, or from a value that has been reduced over the ranks.
    """

    config: Config
    dist: DistContext
    adapter: Adapter  # The model family's class, which knows how to call its denoiser. It is not a LoRA.
    backend: Backend  # Holds the denoiser and its optimizer, and knows how they are spread over the ranks.
    schedule: Schedule  # Gives the factor on the learning rate in each step.
    ema: EMA | None
    dataloader: DataLoader
    validator: Validator
    checkpointer: Checkpointer
    metrics: MetricsLogger
    guards: Guards
    user_code: UserCode  # The callbacks, metrics and logger that the config names.
    callbacks: Sequence[Callback] = ()  # The built-in ones, and then the user's.
    experts: ExpertSchedule | None = None  # Says which expert each step trains, if the run has several.

    # The number of the latest step. Steps count from 1, so 0 stands for the base model.
    step: int = field(default=0, init=False)
    # Whether a checkpoint has fallen due and has not been saved yet.
    _save_due: bool = field(default=False, init=False)
    # Whether the state of the user's code is from before the current step's validation.
    _state_predates_validation: bool = field(default=False, init=False)

    def train(self) -> None:
        """Train up to `train.steps`, from the start or from the step that `load_checkpoint` restored.

        Raises:
            SavedAndStopped: If a signal to stop reached any rank after the first validation.
            DataUnavailable: If any rank cannot read its clips. The steps before have been saved by then.
            UserError: If too many steps in a row had a loss or a gradient that is not finite.
        """
        for callback in (*self.callbacks, self.guards):
            callback.on_train_start(self.step)
        # A step is saved before it is validated. So to bring the user's state up to date, it is validated again.
        validation_due = self.validator.due(self.step)
        validate_again = validation_due and self._state_predates_validation
        with self.metrics.open(self.step, validation_due, keep_validation=not validate_again):
            self.validate_if_missing()
            self.checkpointer.warn_of_surplus()
            with catching_signals() as signals, self.checkpointer, self._saving_if_data_fails():
                self.metrics.restart_clock()
                # Closing the iterator waits for its background reads. Naming it keeps it open while an error or a stop
                # signal unwinds, so that a stalled download cannot delay the job's exit.
                batches = iter(self.dataloader)
                for micro_batches in batches:  # This rank's share of one global batch.
                    self.step += 1
                    self._state_predates_validation = True
                    expert = self.experts.expert_at(self.step) if self.experts else None
                    output = self.train_step(micro_batches, self.schedule(self.step), expert)
                    if self.dataloader.epoch:
                        output.metrics["epoch"] = self.dataloader.epoch
                    if self.dataloader.routing_schedule.routing.ratio:
                        output.metrics["token_routing"] = self.dataloader.routing_schedule.ratio_at(self.step)
                    output.metrics["data_wait"] = round(self.dataloader.wait_seconds, 6)

                    for callback in self.callbacks:
                        callback.on_step_end(output)
                    if self.ema:
                        with self.backend.evaluation_weights(on_host=False):
                            self.ema.update()
                    self.guards.on_step_end(output)

                    # Log the previous step and only queue this one, so that logging does not wait for the GPU.
                    self.flush_metrics()
                    self.metrics.record(output)

                    self.save_validate_or_stop(signals)
                self.finish(signals)

    def train_step(self, micro_batches: list[MicroBatch], lr_scale: float, expert: str | None = None) -> StepOutput:
        """Accumulate gradients over one global batch, clip them and update the weights.

        Args:
            micro_batches: This rank's share of the global batch, already noised: see `denoiser/batch.py`. Every rank
                has equally many.
            lr_scale: What the schedule multiplies each base learning rate by in this step.
            expert: The name of the expert to train, if the run has several. The others are left as they are.

        Returns:
            The step's losses and metrics, as tensors that the GPU may still be computing.
        """
        self.activate_expert(expert)
        self.backend.set_lr(lr_scale)
        rates = {"lr": self.config.optim.lr * lr_scale, **self.backend.lr_metrics()}

        if any(batch.needs_base_model for batch in micro_batches):
            activity.note("running the base model on the regularization clips")
            self.backend.evaluate(functools.partial(self._set_prior_targets, micro_batches))

        terms = []  # Each micro-batch's loss, and any named terms of it.
        for batch in micro_batches:
            if batch.specs:
                activity.note(f"training on {len(batch.specs)} × bucket {batch.specs[0].item.bucket} (F×H×W)")
            self.seed_dropout(batch.specs)
            # Gradients add up over the micro-batches, and are summed over the ranks after the last one.
            with self.backend.accumulate(sync=batch is micro_batches[-1]) as model:
                losses = self.compute_loss(model, batch)
                losses["loss"] = poison_if_not_finite(losses["loss"])
                self.backend.backward(losses["loss"])
                # This frees the graph, which would keep the inputs of compiled blocks alive through the next pass.
                losses["loss"] = losses["loss"].detach()
            terms.append(losses)
        means = self._global_means(terms)

        # Stochastic rounding in the optimizer uses the global generator too, and must be the same on every rank.
        _seed_global_generator(self.dist.device, self.config.train.seed, self.step)
        # This undoes any fp16 loss scale, clips the gradients to `optim.max_grad_norm`, steps the optimizer and clears
        # the gradients. It returns their norm as `grad_norm`, and if that is not finite, every rank skips the update.
        optimizer_metrics = self.backend.optimizer_step()

        metrics = {**means, **rates, **optimizer_metrics}
        return StepOutput(self.step, micro_batches, [losses["loss"] for losses in terms], metrics, expert=expert)

    def activate_expert(self, expert: str | None) -> None:
        """Make the following passes run the expert of this name, if the run has several."""
        if expert:
            assert self.experts and isinstance(self.backend, ExpertsBackend)
            self.backend.activate(self.experts.components[expert])

    def seed_dropout(self, specs: Sequence[SampleSpec]) -> None:
        """Seed the global generator, which dropout layers use, from the clips, so that a resumed run repeats them."""
        _seed_global_generator(self.dist.device, self.config.train.seed, self.step, [spec.key for spec in specs])

    def compute_loss(self, model: nn.Module, batch: MicroBatch) -> Tensors:
        """Run the denoiser on one micro-batch, and return its weighted `loss` and any named terms, as scalars.

        Autocast, gradient checkpointing and torch.compile are already part of `model`: see
        `distributed/parallelize.py`.
        """
        with routing(model, self.adapter, batch.kept_tokens, self.dist.device):
            if self.config.loss.name != "default":
                terms = loss_and_terms(model, batch, self.step)
            else:
                terms = batch.terms(model, self.adapter, self.dist.device, self.backend.precision.compute)
        if IS_PRIOR in batch.tensors:
            terms["prior_clips"] = terms["loss"].new_full((), int(batch.tensors[IS_PRIOR].sum()))
        return terms

    def save_validate_or_stop(self, signals: list[int]) -> None:
        """Do whatever is due after the current step. `signals` holds the stop signals that this rank has received.

        A checkpoint is saved:

        - every `checkpoint.every_steps` steps, and once `checkpoint.every_minutes` have passed since the latest save;
        - before sample videos are generated, which is every `validation.sample_every_steps` steps;
        - when a signal stops the run, when the data can no longer be read, and after the last step;
        - by `validate`, if `checkpoint.keep_best` is on and the held-out loss is below that of every kept checkpoint.

        After a skipped step, the first two kinds wait for a step that succeeds. The base model at step 0 is never
        saved, and an exception within a step saves nothing.
        """
        self.checkpointer.raise_if_write_failed()
        # Ranks have their own clocks and receive their own signals, so they have to agree on both.
        signal, time_is_up = self.dist.all_reduce_max(max(signals, default=0), int(self.checkpointer.time_is_up()))
        every_steps = self.config.checkpoint.every_steps
        if time_is_up or (every_steps and self.step % every_steps == 0):
            self._save_due = True
        if self.validator.samples_due(self.step):
            self._save_due = True  # Generating videos is slow, and on a sharded model a failure in it ends the job.
        ending = bool(signal) or self.step == self.config.train.steps
        validating = self.validator.due(self.step)
        if not (ending or validating or self._save_due):
            return

        self.flush_metrics()  # The guards must see this step before it is saved.
        # A loss or gradient that is not finite may mean that an earlier update ruined the weights. So a periodic save,
        # which would push out an older checkpoint, stays due until a step succeeds. Ordinary fp16 overflows do not
        # count. A run that is ending saves regardless, as it has no later chance.
        if ending or (self._save_due and not self.guards.skipped_in_a_row):
            self.save_checkpoint()
        # A scheduler gives only minutes, so a signal that came meanwhile must not have to wait for another step.
        self._stop_if_signalled(signals)
        if validating:
            self.validate()
            self._stop_if_signalled(signals)
        self.metrics.restart_clock()  # Saving and validating do not count towards the next step's time.

    def flush_metrics(self) -> None:
        """Wait for the metrics of the latest recorded step, log them, and let the guards check them."""
        if result := self.metrics.flush():
            self.guards.check(result)

    def validate(self) -> None:
        """Measure the held-out loss and generate sample videos, whichever is due, with the EMA weights if any."""
        activity.note(f"validating at step {self.step}")
        with self.ema_weights():
            result = self.validator.validate(self.step, self.backend)
            self.user_code.add_metrics(result)
            for callback in self.callbacks:
                callback.on_validation_end(result)
        self._state_predates_validation = False
        self.metrics.log_validation(result)
        # `saved_step` starts at 0, so this never saves the base model.
        if self.step != self.checkpointer.saved_step and self.checkpointer.is_best(self.step):
            self.save_checkpoint()

    def validate_if_missing(self) -> None:
        """Validate the base model, or a restored step whose job was killed between saving and validating it."""
        if self.validator.due(self.step):
            # Only the first rank has read metrics.jsonl.
            already_validated = self.dist.from_first_rank(self.metrics.has_validation(self.step))
            if not already_validated:
                self.validate()

    def ema_weights(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which the denoiser has the weights that an export would: the EMA, if there is one."""
        return self.ema.applied() if self.ema else self.backend.evaluation_weights()

    def save_checkpoint(self) -> None:
        """Save the weights, the optimizer, the EMA, the loss scale, the data position and the user's state."""
        activity.note(f"saving step {self.step}")
        self.metrics.sync_to_disk()  # A checkpoint must never be ahead of metrics.jsonl.
        progress = {"position": self.dataloader.state_dict(), "skipped_in_a_row": self.guards.skipped_in_a_row}
        if self.experts:
            progress["skipped_by_expert"] = dict(self.guards.skipped_by_expert)
        if runs_trial(self.config.speed):
            progress["shortcuts"] = self.dataloader.routing_schedule.state_dict()
        user_state, user_tensors = self.user_code.state_dict()
        if user_state:
            progress |= {"user_state": user_state, "predates_validation": self._state_predates_validation}
        folder = self.checkpointer.save(self.step, progress, user_tensors)
        self._save_due = False
        self._call_on_save(folder)

    def load_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Restore everything that `save_checkpoint` saved, so that `train` goes on with the next step."""
        self.dataloader.load_state_dict(checkpoint.state["position"])
        activity.note(f"restoring step {checkpoint.step}")
        self.checkpointer.load(checkpoint)
        self.guards.skipped_in_a_row = checkpoint.state["skipped_in_a_row"]
        self.guards.skipped_by_expert = dict(checkpoint.state.get("skipped_by_expert", {}))
        if user_state := checkpoint.state.get("user_state"):
            self.user_code.load(user_state, checkpoint)
            self._state_predates_validation = checkpoint.state["predates_validation"]
        self.step = checkpoint.step

    def finish(self, signals: list[int]) -> None:
        """Wait for the last checkpoint, and summarize the run in result.json."""
        self.checkpointer.wait()
        self.checkpointer.prune()  # The last validation may have changed which checkpoint is the best.
        self.metrics.summarize()
        self.guards.require_an_update()
        self._stop_if_signalled(signals)  # A signal that arrived since still stops the job before its export.
        for callback in self.callbacks:
            callback.on_train_end(self.step)

    def _set_prior_targets(self, micro_batches: list[MicroBatch], model: nn.Module) -> None:
        if isinstance(self.backend, ExpertsBackend):
            model = model.get_submodule(self.backend.active)
        set_prior_targets(model, micro_batches, self.adapter, self.dist.device, self.backend.precision.compute)

    def _call_on_save(self, folder: Path) -> None:
        """Hand the checkpoint to the callbacks that ask for it. Only for those does training wait for the write."""
        for callback in self.callbacks:
            if type(callback).on_save is not Callback.on_save:
                self.checkpointer.wait()
                self.dist.barrier()  # Only the first rank writes in the background.
                callback.on_save(self.step, folder)

    def _global_means(self, terms: list[Tensors]) -> Tensors:
        """Turn the micro-batches' shares of the loss, and of each named term, into means over the global batch."""
        # Each clip's loss is already divided by the global batch size, so the sum is the mean over the batch. Ranks
        # that share their clips through context parallelism each hold a copy of the same loss.
        sums = torch.stack([torch.stack([losses[name] for losses in terms]).sum() for name in terms[0]])
        return dict(zip(terms[0], self.dist.all_reduce_sum(sums) / self.dist.cp_size, strict=True))

    @contextlib.contextmanager
    def _saving_if_data_fails(self) -> Iterator[None]:
        """Save the finished steps if the data gives out. All ranks learn of that together, between two steps."""
        try:
            yield
        except DataUnavailable:
            self._save_before_stopping()
            raise

    def _stop_if_signalled(self, signals: list[int]) -> None:
        (signal,) = self.dist.all_reduce_max(max(signals, default=0))
        if signal:
            self._save_before_stopping()
            raise SavedAndStopped(signal)

    def _save_before_stopping(self) -> None:
        self.flush_metrics()
        if self.step != self.checkpointer.saved_step:
            self.save_checkpoint()
        self.checkpointer.wait()


def poison_if_not_finite(loss: torch.Tensor) -> torch.Tensor:
    """Make the gradients NaN if the loss is not finite, so that all ranks skip the step without a CPU sync.

    The factor is exactly 1 for a finite loss, and NaN for an infinite or NaN one.
    """
    return loss * (loss.detach() * 0 + 1)


def _seed_global_generator(device: torch.device, *key: object) -> None:
    # torch.manual_seed would also record a stack trace for each accelerator that is not in use, which is slow.
    generator = torch.cuda.default_generators[device.index or 0] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(randomness.seed_for(*key))
