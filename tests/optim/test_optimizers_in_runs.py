"""Each optimizer in a real job: against its library alone, resumed, and on other layouts."""

import contextlib

import outside_optimizers
import pytest
import torch
from came_pytorch import CAME
from prodigyopt import Prodigy
from safetensors.torch import load_file
from schedulefree import AdamWScheduleFree
from transformers.optimization import Adafactor

import ranks
from harness import Witness, assert_identical, exhaustive, largest_difference, ready_job, steps_of, trained_weights
from vidtune.denoiser.build import trainable_parameters
from vidtune.distributed.base import LossScale
from vidtune.errors import UserError
from vidtune.planning.plan import machine_for
from vidtune.planning.planner import Planner
from vidtune.planning.search import StrategySearch
from vidtune.runs.claim import start_run
from vidtune.training.callbacks import Callback
from vidtune.utils.signals import Interrupted

pytestmark = pytest.mark.slow

OUTSIDE = "outside_optimizers."
SHORT = ("train.steps=4", "validation.enabled=false", "run.export=false", "optim.warmup_steps=0")
LIBRARIES = {
    "torch.optim.NAdam": lambda weights: torch.optim.NAdam(weights, 1e-3),
    "torch.optim.Rprop": lambda weights: torch.optim.Rprop(weights, 1e-3),
    "torch.optim.Adagrad": lambda weights: torch.optim.Adagrad(weights, 1e-3, eps=1e-8),
    "torch.optim.AdamW": lambda weights: torch.optim.AdamW(weights, 1e-3, weight_decay=0),
    OUTSIDE + "Drifting": lambda weights: outside_optimizers.Drifting(weights, 1e-3),
    "prodigy": lambda weights: Prodigy(weights, d_coef=30, use_bias_correction=True, safeguard_warmup=True),
    "adafactor": lambda weights: Adafactor(weights, 1e-3, scale_parameter=False, relative_step=False),
    "came": lambda weights: CAME(weights, 1e-3),
    "schedule_free": lambda weights: AdamWScheduleFree(weights, 1e-3),
}


def named(name):
    # With this coefficient, Prodigy's estimate grows from the second step on.
    return (f"optim.name={name}", *(["optim.lr=1", "optim.options.d_coef=30"] if name == "prodigy" else []))


class Replay(Callback):
    """Gives the job's gradients to a new optimizer from the library, on a copy of the weights as they were loaded."""

    def __init__(self, job, model, name):
        self.job, self.live = job, trainable_parameters(model)
        self.weights = {key: torch.nn.Parameter(weight.detach().clone()) for key, weight in self.live.items()}
        self.optimizer = LIBRARIES[name](list(self.weights.values()))
        self.history = []

    def on_train_start(self, step):
        self.job.backend._optimizer.register_step_pre_hook(self.step)

    def step(self, *_):
        for key, weight in self.weights.items():
            weight.grad = self.live[key].grad.clone()
        getattr(self.optimizer, "train", list)()
        self.optimizer.step()
        getattr(self.optimizer, "eval", list)()
        self.history.append({key: weight.detach().clone() for key, weight in self.weights.items()})


def replayed(jobs, name, *overrides):
    common = ("select=lora", "select.rank=2", "optim.weight_decay=0", "run.rehearse=true")
    config = jobs.config("wan_t2v", *SHORT, *common, *named(name), *overrides)
    with start_run(config) as run:
        job = ready_job(config)
        model = job.load_denoiser()
        replay = Replay(job, model, name)
        job.train(model, replay)
        job.export()
    return run, replay


@pytest.mark.parametrize(
    "name", ["torch.optim.NAdam", *exhaustive(*sorted(LIBRARIES.keys() - {"torch.optim.NAdam", "schedule_free"}))]
)
def test_the_rehearsal_leaves_no_trace_on_the_optimizer(jobs, name):
    run, replay = replayed(jobs, name)
    assert len(replay.history) == 4
    assert largest_difference(trained_weights(run), replay.history[-1]) == 0


def test_schedule_free_saves_exports_and_averages_its_evaluation_weights(jobs):
    run, replay = replayed(jobs, "schedule_free", "ema.decay=0.5")
    assert largest_difference(trained_weights(run), replay.history[-1]) < 1e-6
    assert largest_difference({key: weight.data for key, weight in replay.live.items()}, replay.history[-1]) > 2e-5
    shares = [1 / 15, 2 / 15, 4 / 15, 8 / 15]
    average = {key: sum(s * step[key] for s, step in zip(shares, replay.history, strict=True)) for key in replay.live}
    assert largest_difference(trained_weights(run, "ema"), average) < 1e-6


@pytest.mark.exhaustive
def test_schedule_free_validates_its_evaluation_weights_and_trains_on_as_if_it_had_not(jobs):
    common = ("select=lora", "select.rank=2", "optim.name=schedule_free", "optim.lr=1e-2", *SHORT)
    plain = jobs.train("wan_t2v", *common, jobs.held_out())
    validating = ("validation.enabled=true", "validation.samples=0", "validation.every_steps=1", jobs.held_out())
    run = jobs.train("wan_t2v", *common, *validating, "checkpoint.every_steps=1", "run.export=true")
    assert largest_difference(trained_weights(run), trained_weights(plain)) == 0
    exported = load_file(next(run.export_dir.glob("pytorch_lora*.safetensors")))
    total = sum(tensor.abs().sum() for tensor in trained_weights(run).values())
    assert sum(tensor.abs().sum() for tensor in exported.values()) == pytest.approx(total)
    # A run that starts from the export has, as its base model, the weights that the last validation should have seen.
    again = jobs.train("wan_t2v", "select=lora", f"select.init={run.export_dir}", *SHORT, *validating)
    losses = [[line["val_loss"] for line in one.metrics if "val_loss" in line] for one in (run, again)]
    assert losses[1][0] == pytest.approx(losses[0][-1], rel=1e-6)


@pytest.mark.parametrize(
    "name",
    [
        "prodigy",
        *exhaustive("schedule_free", "muon", "adafactor", "came"),
        *exhaustive("torch.optim.SGD", "torch.optim.Adagrad", OUTSIDE + "Factored"),
    ],
)
def test_each_optimizer_resumes_exactly(jobs, name):
    schedule = ("optim.schedule=torch.optim.lr_scheduler.ExponentialLR", "optim.schedule_options.gamma=0.9")
    settings = (*SHORT, *named(name), *schedule, "ema.decay=0.5", "train.steps=5", "optim.warmup_steps=1")
    reference = jobs.witnessed(jobs.config("wan_t2v", *settings))
    config = jobs.config("wan_t2v", *settings)
    assert jobs.witnessed(config, stop=3).result["step"] == 3
    run = jobs.witnessed(config)
    if name == "torch.optim.SGD":  # It has no state to compare.
        assert largest_difference(trained_weights(run), trained_weights(reference)) == 0
        return
    assert_identical(run, reference)
    rates = [rate for (rate,) in steps_of(run, "effective_lr")]
    if name == "prodigy":
        assert rates[0] == 1e-6 and rates[3] > 2e-6
    else:
        assert rates == [None] * 5


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["adafactor", "came", "muon", "torch.optim.NAdam"])
def test_stepping_in_the_backward_pass_gives_the_same_weights(jobs, name):
    settings = (*SHORT, *named(name), "train.batch_size=1", "optim.max_grad_norm=0")
    plain, fused = (jobs.train("wan_t2v", *settings, f"memory.step_in_backward={on}") for on in (False, True))
    assert largest_difference(trained_weights(plain), trained_weights(fused)) == 0


class OverflowFirst(Callback):
    def __init__(self, job):
        self.job = job

    def on_train_start(self, step):
        if step == 0:
            self.job.backend.set_loss_scale(LossScale(2.0**40))

    def on_step_end(self, output):
        self.job.backend.set_loss_scale(LossScale(2.0**10))


@pytest.mark.exhaustive
def test_an_optimizer_in_fp16_skips_an_overflow_and_resumes(jobs):
    def train(config, stop=None):
        with start_run(config) as run, contextlib.suppress(Interrupted):
            job = ready_job(config)
            job.train(job.load_denoiser(), OverflowFirst(job), Witness(run.dir, stop))
        return run

    settings = (*SHORT, *named("prodigy"), "precision=fp16", "ema.decay=0.5")
    reference, config = train(jobs.config("wan_t2v", *settings)), jobs.config("wan_t2v", *settings)
    assert steps_of(reference, "skipped") == [(True,), (None,), (None,), (None,)]
    train(config, stop=1)  # This checkpoint is of an optimizer that has never stepped.
    assert_identical(train(config), reference)


@pytest.mark.exhaustive
def test_a_run_moves_between_one_process_and_two_ranks(jobs, tmp_path):
    """Each run takes two steps in one process, two on the ranks and the last two in one process again."""
    layouts = {
        OUTSIDE + "Momentum": ["fsdp", "zero3"],
        "torch.optim.NAdam": ["zero2_offload"],
        "schedule_free": ["fsdp_offload", "zero1"],
        "muon": ["fsdp"],
        "prodigy": ["ddp"],
    }

    def config(name, *overrides):
        # A large epsilon keeps Adam from turning rounding errors into whole steps.
        eps = [] if "Momentum" in name else ["optim.eps=1e-4"]
        return jobs.config("wan_t2v", *SHORT, *named(name), *eps, "train.steps=6", "ema.decay=0.5", *overrides)

    cases = [(name, strategy) for name, strategies in layouts.items() for strategy in strategies]
    begun = [jobs.witnessed(config(name), stop=2) for name, _ in cases]
    moved = [
        config(name, f"strategy={strategy}", f"run.dir={run.dir}", f"run.rehearse={name == 'schedule_free'}")
        for (name, strategy), run in zip(cases, begun, strict=True)
    ]
    fresh = [("torch.optim.NAdam", "zero2"), ("torch.optim.NAdam", "zero3")]
    from_the_start = [config(name, f"strategy={strategy}") for name, strategy in fresh]
    runs = ranks.train_all([*moved, *from_the_start], tmp_path, 2, stops=[4] * (len(moved) + len(fresh)))

    references = {name: jobs.witnessed(config(name)) for name in layouts}
    initial = jobs.adapter("wan_t2v")
    initial = initial.parts.weights(initial.denoiser, initial.parts.empty(initial.denoiser))
    for (name, strategy), run in zip([*cases, *fresh], runs, strict=True):
        assert run.result["step"] == 4 and run.result["processes"] == 2
        jobs.witnessed(config(name, f"run.dir={run.dir}"))
        for stem in ("weights", "ema"):
            found, expected = (trained_weights(one, stem) for one in (run, references[name]))
            error = sum((found[key] - expected[key]).square().sum() for key in expected).sqrt()
            distance = sum((initial[key] - expected[key]).square().sum() for key in expected).sqrt()
            # Muon orthogonalizes in bf16, and Prodigy's first steps are not far above the rounding of the weights.
            assert error < {"muon": 0.05, "prodigy": 0.01}.get(name, 1e-3) * distance, (name, strategy, stem)


def test_the_plan_counts_the_state_that_the_job_holds(jobs):
    job, _, _ = jobs.live("wan_t2v", *SHORT, "train.steps=1", "optim.name=came")
    held = sum(t.nbytes for name in job.backend.parameter_names for t in job.backend.optimizer_state(name).values())
    assert Planner.open(job.config, machine_for(job.config)).layout(job.config).device.optimizer == held


@pytest.mark.exhaustive
def test_the_planner_does_not_shard_an_optimizer_that_needs_whole_tensors(jobs):
    config = jobs.config("wan_t2v", f"optim.name={OUTSIDE}Normalized", "hardware.gpus=2", "hardware.gpu_gib=24")
    planner = Planner.open(config, machine_for(config))
    search = StrategySearch(planner, config, keep=False)
    assert search._state_fits(("strategy=ddp",)) and not search._state_fits(("strategy=fsdp",))
    config.strategy.backend = "fsdp"
    with pytest.raises(UserError, match="computes other weights"):
        planner.plan(config)
