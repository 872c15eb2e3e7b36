"""Decides which expert each step trains, and draws the step's noise levels within that expert's range."""

import math
from collections import Counter
from collections.abc import Sequence

from vidtune.config.schema import Config
from vidtune.errors import UserError
from vidtune.models.adapter import Adapter
from vidtune.objectives import TimestepSampler
from vidtune.types import Bucket
from vidtune.utils import console, randomness

# An expert with a smaller share of the noise levels counts as having none.
_MIN_SHARE = 0.001


class ExpertSchedule:
    """Gives each expert the share of the steps that its range has of the configured noise levels.

    A *turn* is `train.switch_expert_every` steps on one expert. The turns are spread evenly, as leap years are, from a
    starting point that the seed decides. So the schedule has no state, and is the same on every rank and after a
    resume. In the data loader, it takes the place of the `TimestepSampler`.

    Attributes:
        objective: The objective over the whole range of levels.
        components: The component of each expert, by the expert's name.
        shares: Each expert's share of the turns, by its name.
    """

    def __init__(self, config: Config, adapter: Adapter) -> None:
        experts = adapter.experts()
        self._train = config.train
        self._whole = TimestepSampler(adapter.objective(), config.objective)
        self._samplers = {name: TimestepSampler(own.objective(), config.objective) for name, own in experts.items()}
        self.objective = self._whole.objective
        self.components = {name: own.denoiser for name, own in experts.items()}
        self.shares = {name: sampler.share / self._whole.share for name, sampler in self._samplers.items()}
        for name, share in self.shares.items():
            if share < _MIN_SHARE:
                raise UserError(
                    f"The {name} expert would not train: {self._range_of(name)} hold less than {_MIN_SHARE:.1%} of the "
                    f"{self._whole.describe()}.\nChange objective.shift, objective.mean or objective.std, or choose "
                    "the other expert alone with model.options.expert."
                )

    def expert_at(self, step: int) -> str:
        """Return the name of the expert that a step trains. Steps count from 1."""
        turn = (step - 1) // self._train.switch_expert_every
        *others, last = self.shares
        share_left = 1.0
        for name in others:
            share = self.shares[name] / share_left
            start = randomness.uniform(self._train.seed, "expert", name)
            turns_before = math.floor(start + turn * share)
            if math.floor(start + (turn + 1) * share) > turns_before:
                return name
            # The remaining experts share out the turns that this one leaves.
            turn -= turns_before
            share_left -= self.shares[name]
        return last

    def draw(self, key: Sequence[object], step: int, bucket: Bucket) -> tuple[float, float]:
        """Return a sample's noise level and loss weight, as a run of the step's expert alone would draw them."""
        return self._samplers[self.expert_at(step)].draw(key, step, bucket)

    def describe(self, buckets: Sequence[Bucket] = ()) -> str:
        """Return the distribution of all steps' levels together, as one line for the console."""
        return self._whole.describe(buckets)

    def announce(self) -> None:
        """Print each expert's share, and warn if the run is too short to reach one of them."""
        train, every = self._train, self._train.switch_expert_every
        parts = [f"{name} for {share:.0%} of the steps ({self._range_of(name)})" for name, share in self.shares.items()]
        console.say(f"Experts: {', '.join(parts)}{f', in turns of {every} steps' if every > 1 else ''}")
        first_steps = range(1, train.steps + 1, every)[: math.ceil(len(self.shares) / _MIN_SHARE)]
        turns = Counter(map(self.expert_at, first_steps))
        for name in self.shares:
            if not turns[name]:
                lower = ", or lower train.switch_expert_every" if every > 1 else ""
                console.warn(f"the {name} expert gets no turn in train.steps={train.steps}. Train for longer{lower}.")

    def _range_of(self, name: str) -> str:
        low, high = self._samplers[name].objective.bounds
        return f"levels {low:g} to {high:g}"


def schedule_experts(config: Config, adapter: Adapter) -> ExpertSchedule | None:
    """Return the schedule of a run with several experts. For any other, refuse the keys that would have no effect."""
    if adapter.experts():
        return ExpertSchedule(config, adapter)
    # A recipe may have set them, so the way out is an override, and all of them are named at once.
    resets = {}
    if (every := config.train.switch_expert_every) > 1:
        resets[f"train.switch_expert_every={every}"] = "train.switch_expert_every=1"
    if config.memory.offload_idle_expert:
        resets["memory.offload_idle_expert=true"] = "memory.offload_idle_expert=false"
    if resets:
        raise UserError(
            f"{' and '.join(resets)} can have an effect only with Wan 2.2 and model.options.expert=both.\n"
            f"To train one denoiser, use {' '.join(resets.values())}"
        )
    return None
