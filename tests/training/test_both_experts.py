"""Training Wan 2.2's two experts in one run, on one rank."""

import json
import statistics

import pytest
import torch

import vidtune
from harness import ROOT, assert_identical, exhaustive, largest_difference, ready_job, steps_of, trained_weights
from vidtune.denoiser.expert_schedule import ExpertSchedule
from vidtune.denoiser.experts import expert_tensors
from vidtune.errors import UserError
from vidtune.objectives import TimestepSampler
from vidtune.runs.claim import start_run
from vidtune.training.callbacks import Callback
from vidtune.types import Bucket

WAN22 = "wan_t2v_two_experts"
COMPONENTS = {"high_noise": "transformer", "low_noise": "transformer_2"}
QUIET = ("select=lora", "validation.enabled=false", "run.export=false", "optim.warmup_steps=0", "objective.shift=7")
BOTH = ("model.options.expert=both", *QUIET)  # At this shift, each expert has half of the levels.
OFFLOAD = "memory.offload_idle_expert=true"
OPTIMIZERS = ("prodigy", "muon", "adafactor", "came", "schedule_free")


def schedule_of(jobs, *overrides):
    config = jobs.config(WAN22, *BOTH, *overrides)
    return ExpertSchedule(config, jobs.adapter(WAN22, *BOTH)), config


# The schedule


@pytest.mark.parametrize(
    "overrides",
    [("objective.shift=12",), ("objective.shift=3", "objective.distribution=logit_normal", "train.seed=5")],
    ids=["uniform", "logit_normal"],
)
def test_the_levels_of_all_steps_together_follow_the_configured_distribution(jobs, overrides):
    schedule, config = schedule_of(jobs, "train.switch_expert_every=4", *overrides)
    steps = range(1, 4001)
    experts = [schedule.expert_at(step) for step in steps]
    levels = [schedule.draw((0, step, 0), step, Bucket(5, 32, 32))[0] for step in steps]
    assert [level >= 0.875 for level in levels] == [expert == "high_noise" for expert in experts]
    assert all(len(set(experts[start : start + 4])) == 1 for start in range(0, len(steps), 4))
    whole = TimestepSampler(vidtune.FlowMatching(), config.objective)
    assert statistics.quantiles(levels, n=10) == pytest.approx([whole.at(n / 10) for n in range(1, 10)], abs=0.02)


@pytest.mark.slow
def test_a_users_sampler_draws_within_the_range_of_the_steps_expert(jobs):
    schedule, _ = schedule_of(jobs, "objective.distribution=own_code.Beta")
    for step in range(1, 20):
        level, _ = schedule.draw((0, step, 0), step, Bucket(5, 32, 32))
        assert (level >= 0.875) == (schedule.expert_at(step) == "high_noise")


@pytest.mark.slow
def test_an_expert_that_would_not_train_is_refused_or_warned_of(jobs, capsys):
    with pytest.raises(UserError, match="high_noise expert would not train"):
        schedule_of(jobs, "objective.distribution=logit_normal", "objective.mean=-5")
    schedule_of(jobs, "train.switch_expert_every=2")[0].announce()
    assert "gets no turn in train.steps=2" in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ((OFFLOAD, *QUIET), "only with Wan 2.2 and model.options.expert=both"),
        (("train.switch_expert_every=5",), "only with Wan 2.2 and model.options.expert=both"),
        ((OFFLOAD, *QUIET, "train.switch_expert_every=5"), "switch_expert_every=1 memory.offload_idle_expert=false"),
        ((*BOTH, OFFLOAD, "strategy=fsdp"), "needs strategy=ddp"),
        ((*BOTH, OFFLOAD, "select=full"), "moves only frozen weights"),
        ((*BOTH, "strategy=zero3_offload", "strategy.nvme_path=swap"), "would write to the same files"),
    ],
)
def test_settings_that_cannot_work_are_refused(jobs, overrides, message):
    with pytest.raises(UserError, match=message):
        jobs.train(WAN22, *overrides)


# Training


@pytest.mark.parametrize(
    "case",
    [(WAN22, 0), *exhaustive((WAN22, 1), ("wan_i2v_two_experts", 2))],
    ids=str,
)
@pytest.mark.slow
def test_a_turn_trains_its_expert_as_a_run_of_its_own_would_from_the_same_cache(jobs, case, capsys):
    miniature, seed = case
    common = (f"train.seed={seed}", "ema.decay=0.5", f"data.cache_dir={jobs.folder}/cache")
    common += ("guards.update_every_steps=1",)
    both = jobs.train(miniature, *BOTH, *common, "train.switch_expert_every=2")
    ((expert,),) = set(steps_of(both, "expert"))
    assert f"Training loss of the {expert} expert: " in capsys.readouterr().out
    cached = sorted((jobs.folder / "cache").rglob("*"))
    alone = jobs.train(miniature, *QUIET, *common, f"model.options.expert={expert}")
    assert sorted((jobs.folder / "cache").rglob("*")) == cached
    for stem in ("weights", "optimizer", "ema"):
        own = expert_tensors(trained_weights(both, stem), COMPONENTS[expert])
        assert largest_difference(own, trained_weights(alone, stem)) == 0
    assert steps_of(both, f"loss_{expert}") == steps_of(alone, "loss")
    assert steps_of(both, "update_ratio") == steps_of(alone, "update_ratio") != [(None,), (None,)]


class Snapshots(Callback):
    """Copies the whole training state before the first step and after each, and notes which weights have memory."""

    def __init__(self):
        self.states, self.resident = [], []

    def on_step_end(self, output):
        assert all(parameter.grad is None for parameter in self.model.parameters())
        self.resident.append({name: resident_bytes(expert) for name, expert in self.model.items()})

    def take(self):
        state = self.trainer.checkpointer.state
        tensors = {f"{stem}/{name}": one.clone() for stem, group in state.tensors().items() for name, one in group}
        scalars = state.scalars()
        values = {**scalars.get("optimizer", {}), **scalars["ema_mass"]}
        values |= values.pop("(shared)", {})
        self.states.append((tensors, json.loads(json.dumps(values))))

    def changed(self, step):
        """The components of which anything differs from the step before."""
        (old, old_values), (new, new_values) = self.states[step - 1 : step + 1]
        names = [name for name in new if name not in old or not torch.equal(old[name], new[name])]
        names += [name for name in new_values if old_values.get(name) != new_values[name]]
        return {"transformer_2" if "transformer_2" in name else "transformer" for name in names}


def resident_bytes(model):
    weights = [getattr(weight, "qdata", weight) for weight in model.parameters() if not weight.requires_grad]
    return sum(weight.untyped_storage().nbytes() for weight in weights)


def watched(jobs, *overrides):
    config = jobs.config(WAN22, *BOTH, "train.steps=4", "train.batch_size=1", "ema.decay=0.5", *overrides)
    snapshots = Snapshots()
    with start_run(config) as run:
        job = ready_job(config)
        snapshots.model = job.load_denoiser()
        trainer = snapshots.trainer = job.build_trainer(snapshots.model, snapshots)
        job.backend.reset_optimizer()
        snapshots.take()
        finish_step = trainer.save_validate_or_stop
        trainer.save_validate_or_stop = lambda signals: (snapshots.take(), finish_step(signals))
        trainer.train()
    return run, snapshots


@pytest.mark.parametrize(
    "overrides",
    [
        ("optim.weight_decay=0.1",),
        *exhaustive(
            *((f"optim.name={name}", "optim.lr=0.1") for name in OPTIMIZERS),
            ("memory.optimizer=paged_8bit",),
            ("memory.step_in_backward=true", "optim.max_grad_norm=0"),
            ("select=full", "precision=bf16_pure"),
        ),
    ],
    ids=str,
)
def test_nothing_of_the_idle_expert_moves(jobs, overrides):
    run, snapshots = watched(jobs, *overrides)
    trained = [{COMPONENTS[expert]} for (expert,) in steps_of(run, "expert")]
    assert trained[0] != trained[1]
    assert [snapshots.changed(step) for step in (1, 2, 3, 4)] == trained


@pytest.mark.parametrize(
    "setting", ["precision=fp32", *exhaustive("precision=fp8", "precision=nf4", "memory.stream_frozen=true")]
)
@pytest.mark.slow
def test_offloading_frees_the_idle_expert_and_changes_no_result(jobs, setting):
    run, snapshots = watched(jobs, setting, OFFLOAD)
    for (expert,), resident in zip(steps_of(run, "expert"), snapshots.resident, strict=True):
        assert {component for component, size in resident.items() if size} == {COMPONENTS[expert]}
    assert largest_difference(trained_weights(run), trained_weights(watched(jobs, setting)[0])) == 0


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param((OFFLOAD,), marks=pytest.mark.slow),
        *exhaustive(
            ("optim.name=prodigy", "optim.lr=1"),
            ("optim.name=schedule_free",),
            ("precision=fp16", "select=full"),
            ("model.adapter=own_code.Bottlenecks", "loss.name=my_method.AlignedLoss", "run.rehearse=true"),
        ),
    ],
    ids=str,
)
def test_a_run_resumes_exactly_in_the_middle_of_a_turn(jobs, monkeypatch, overrides):
    monkeypatch.syspath_prepend(ROOT / "examples" / "method")
    settings = (*BOTH, "train.steps=5", "train.batch_size=1", "train.switch_expert_every=2", "ema.decay=0.5")
    reference = jobs.witnessed(jobs.config(WAN22, *settings, *overrides))
    interrupted = jobs.config(WAN22, *settings, *overrides)
    jobs.witnessed(interrupted, stop=1)  # One expert has not trained yet.
    jobs.witnessed(interrupted, stop=3)
    run = jobs.witnessed(interrupted)
    assert_identical(run, reference)
    assert steps_of(run, "expert") == steps_of(reference, "expert")
    assert len(set(steps_of(run, "expert"))) == 2


@pytest.mark.exhaustive
def test_an_ema_that_begins_on_resuming_keeps_what_the_idle_expert_has_learned(jobs):
    settings = jobs.overrides(WAN22, *BOTH, "train.batch_size=1")
    jobs.witnessed(vidtune.compose(*settings), stop=1)
    run = jobs.witnessed(vidtune.compose(*settings, "ema.decay=0.5"))
    assert len(set(steps_of(run, "expert"))) == 2
    assert largest_difference(trained_weights(run, "ema"), trained_weights(run)) == 0


@pytest.mark.exhaustive
def test_a_group_can_give_one_expert_its_own_learning_rate(jobs):
    slower = "optim.groups={low:{pattern:transformer_2,lr_scale:0.5}}"
    usual, scaled = (trained_weights(jobs.train(WAN22, *BOTH, *extra)) for extra in ((), (slower,)))
    for component, factor in (("transformer", 1), ("transformer_2", 0.5)):
        name = f"{component}.blocks.0.attn1.to_v.lora_B.weight"
        assert usual[name].any() and torch.allclose(scaled[name], factor * usual[name])


@pytest.mark.exhaustive
def test_a_ruined_expert_stops_the_run_although_the_other_trains_between_its_steps(jobs):
    config = jobs.config(WAN22, *BOTH, "train.steps=8", "guards.max_skipped_steps=3")
    with start_run(config), pytest.raises(UserError, match="3 steps of the low_noise expert in a row"):
        job = ready_job(config)
        model = job.load_denoiser()
        model["transformer_2"].proj_out.weight.data.fill_(torch.nan)
        job.train(model)


@pytest.mark.exhaustive
def test_each_experts_loss_is_compared_only_with_its_own(jobs, capsys):
    class Losses(Callback):
        def on_step_end(self, output):
            diverged = output.step > 45 and output.expert == "low_noise"
            output.metrics["loss"] = 100.0 if output.expert == "high_noise" or diverged else 1.0

    config = jobs.config(WAN22, *BOTH, "train.steps=80", "train.batch_size=1", "train.switch_expert_every=20")
    with start_run(config):
        job = ready_job(config)
        job.train(job.load_denoiser(), Losses())
    said = "".join(capsys.readouterr())
    assert "Training loss of the high_noise expert: 100.0000 on average" in said
    warnings = [line for line in said.splitlines() if "diverging" in line]
    assert len(warnings) == 1 and "low_noise" in warnings[0]
