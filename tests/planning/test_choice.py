"""With no flags a job spends spare memory and compiles when that pays, and a resumed run keeps what was chosen."""

import dataclasses

import psutil
import pytest
import torch
from torch.torch_version import TorchVersion

import vidtune
from harness import assert_identical
from vidtune.config.automatic import checkpointing_is_auto
from vidtune.config.validate import with_overrides
from vidtune.config.values import read_yaml, to_yaml
from vidtune.denoiser.compile import prepare_compiler
from vidtune.launch import training
from vidtune.launch.stored_run import config_to_resume
from vidtune.planning import measurements, spare, timing
from vidtune.planning.choice import choose_settings, with_less_memory, without_compiling
from vidtune.planning.plan import GIB, Machine, machine_for
from vidtune.planning.planner import Planner

NONE, MATMULS, ATTENTION, ALL = (f"memory.checkpointing={name}" for name in ("none", "matmuls", "attention", "all"))
PLANNED = ("select=lora", "memory.plan=true", "run.export=false", "validation.enabled=false")
GPU = Machine(1, 1, gpu_bytes=24 * GIB, host_bytes=64 * GIB)


def no_planner():
    raise AssertionError("This choice needs no trace.")


def compose(*overrides):
    return vidtune.compose("model=wan1_3b", "select=lora", *overrides)


def test_auto_survives_a_yaml_file_and_yields_to_any_value_of_the_user(tmp_path):
    config = compose()
    (tmp_path / "config.yaml").write_text(to_yaml(config))
    stored = read_yaml(tmp_path / "config.yaml")
    assert stored == config and stored.memory.checkpointing == "attention" and checkpointing_is_auto(stored)
    assert not checkpointing_is_auto(with_overrides(config, [ATTENTION]))
    config.memory.checkpointing = "attention"
    assert not checkpointing_is_auto(config)


@pytest.mark.parametrize(
    ("settings", "chosen"), [((MATMULS, "speed.compile=false"), ()), (("memory.plan=false",), (ATTENTION,))]
)
def test_nothing_is_traced_if_there_is_nothing_to_choose_or_no_plan(settings, chosen):
    assert choose_settings(compose(*settings), no_planner, room=80 * GIB).overrides == chosen


def test_a_run_that_began_uncompiled_stays_so_however_far_it_is_extended():
    config = compose("train.steps=99999999")
    released = with_overrides(config, [ATTENTION, "train.steps=10"])
    assert choose_settings(config, no_planner, 80 * GIB, previous=released).overrides == (ATTENTION,)


@pytest.mark.parametrize(("strategy", "compiles"), [("ddp", True), ("zero3", False)])
def test_a_run_that_began_compiled_stays_so_where_it_can(strategy, compiles):
    config = with_overrides(compose("train.steps=10", "memory.plan=false"), [f"strategy={strategy}"])
    previous = with_overrides(config, ["strategy=ddp", MATMULS, spare.COMPILE])
    kept = choose_settings(config, no_planner, 0, previous).config
    assert (kept.memory.checkpointing, bool(kept.speed.compile)) == ("matmuls", compiles)


def ladder(config, chosen):
    steps = []
    while (chosen := with_less_memory(config, chosen, GPU)) is not None:
        steps.append(chosen)
    return steps


@pytest.mark.slow
def test_each_fallback_needs_less_memory_and_keeps_the_users_settings():
    assert ladder(compose(), (NONE,)) == [(MATMULS,), (ATTENTION,), (ALL,)]
    assert ladder(compose(), (ATTENTION, "memory.checkpoint_blocks=9")) == [(ATTENTION,), (ALL,)]
    assert ladder(compose(NONE), (spare.COMPILE,)) == [()]
    assert ladder(compose(), (ATTENTION, spare.COMPILE)) == [(spare.COMPILE, ALL), (ALL,)]
    assert ladder(compose(NONE, spare.COMPILE), ()) == []
    assert without_compiling((spare.COMPILE,)) == () and without_compiling((NONE,)) is None
    last = ladder(compose("strategy=auto", "memory.chunks=2"), ("strategy=ddp", ATTENTION))[-1]
    offloads = {"memory.offload_activations=true", "memory.stream_frozen=true", "memory.optimizer=paged"}
    assert set(last) == {"strategy=ddp", ALL, *offloads}


def test_memory_that_other_processes_hold_is_not_spent(monkeypatch):
    host = Machine(1, 1, gpu_bytes=0, host_bytes=1000 * GIB)
    monkeypatch.setattr(spare, "available_memory", lambda: 2 * GIB)
    assert GIB < spare.room_now(host) < 2 * GIB + psutil.Process().memory_info().rss

    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: 0)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (23.5 * GIB, 24 * GIB))
    assert spare.room_now(GPU) == spare.room_when_idle(GPU) == pytest.approx(21.6 * GIB)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (9 * GIB, 24 * GIB))
    assert spare.room_now(GPU) == pytest.approx(9 * GIB)


@pytest.mark.exhaustive
def test_more_room_means_less_recomputation_and_a_long_run_compiles(monkeypatch):
    traces, trace_step = [], measurements.trace_step
    monkeypatch.setattr(measurements, "trace_step", lambda *given: traces.append(1) or trace_step(*given))
    config = compose("data.frames=17", "hardware.gpu=h100", "train.steps=20")
    planner = Planner.open(config, machine_for(config))

    def choose(room, config=config, previous=None):
        choice = choose_settings(config, lambda: planner, room, previous)
        assert choice.overrides == (ATTENTION,) or spare.training_peak(planner, choice.config) <= room
        return choice.overrides

    assert choose(70 * GIB) == (NONE,) and len(traces) <= 1
    peaks = {name: spare.training_peak(planner, with_overrides(config, [name])) for name in (NONE, MATMULS, ATTENTION)}
    assert choose(peaks[NONE] - 1) == (MATMULS,)
    policy, blocks = choose(peaks[MATMULS] - 1)
    assert policy == ATTENTION and 1 < int(blocks.removeprefix("memory.checkpoint_blocks=")) < 30
    assert choose(peaks[ATTENTION]) == (ATTENTION,)
    assert choose(70 * GIB, with_overrides(config, ["train.steps=5000"])) == (NONE, spare.COMPILE)
    # A run that moves to a smaller GPU chooses again.
    assert choose(peaks[NONE] - 1, previous=with_overrides(config, [NONE])) == (MATMULS,)


@pytest.mark.slow
def test_a_job_compiles_only_with_room_on_the_gpu_and_the_host_and_a_compiler_for_its_weights(jobs, monkeypatch):
    monkeypatch.setattr(timing, "_COMPILE_SECONDS", 0)
    config = jobs.config("wan_t2v", *PLANNED, NONE, "precision=fp8", "hardware.gpu=rtx3090")
    planner = Planner.open(config, GPU)
    step, host = spare.training_peak(planner, config), planner.plan(config).peak("host")

    def compiles(room=step, host_bytes=64 * GIB):
        planner.machine = dataclasses.replace(GPU, host_bytes=host_bytes)
        return choose_settings(config, lambda: planner, room).overrides == (spare.COMPILE,)

    assert compiles() and not compiles(room=step - 1) and not compiles(host_bytes=host + GIB)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 6))
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.13.0+cu130"))
    assert compiles()
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.11.0+cu130"))
    assert not compiles()
    with pytest.raises(vidtune.UserError, match="cannot compile fp8 weights for this GPU"):
        prepare_compiler(fp8=True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 9))
    assert compiles()


@pytest.mark.exhaustive
def test_strategy_auto_keeps_the_last_jobs_settings_while_they_fit(jobs):
    config = jobs.config("wan_t2v", *PLANNED, "strategy=auto")
    planner = Planner.open(config, machine_for(config))
    earlier = ("strategy=ddp", MATMULS, spare.COMPILE)
    assert choose_settings(config, lambda: planner, GIB, with_overrides(config, earlier)).overrides == earlier
    # The search never chooses ZeRO, so it starts anew, and a run that has not been compiled stays so.
    extended, sharded = with_overrides(config, ["train.steps=99999999"]), with_overrides(config, ["strategy=zero2"])
    assert choose_settings(extended, lambda: planner, 9 * GIB, sharded).overrides == ("strategy=ddp", NONE)


@pytest.mark.slow
def test_a_job_prints_and_records_its_choice_and_resuming_reopens_it(jobs, capsys):
    run = jobs.train("wan_t2v", *PLANNED, "train.steps=7")
    said = capsys.readouterr().out
    assert said.index(f"vidtune chose: {NONE}") < said.index("Estimated time: ") < said.index("Model:")
    assert "Time left: about" in said and "(the estimate was" in said
    assert all(text in said.partition("Training 7/7")[2] for text in ("lr ", " s/step", " tokens/s", " GiB"))
    assert run.result["chosen"] == [NONE] and run.config.memory.checkpointing == "none"
    assert read_yaml(run.checkpoints[-1] / "config.yaml").memory.checkpointing == "none"

    assert checkpointing_is_auto(config_to_resume(run.dir, ["memory.offload_activations=true"], []))
    assert not checkpointing_is_auto(config_to_resume(run.dir, [ATTENTION], []))
    training._say_already_finished(run, jobs.config("wan_t2v", *PLANNED, "train.steps=7"), [])
    assert "no effect" not in capsys.readouterr().out


@pytest.mark.exhaustive
def test_a_compiled_run_resumes_bit_identically_when_compiling_would_no_longer_be_chosen(jobs, monkeypatch):
    def train(name, stop=None):
        torch.compiler.reset()  # A resumed job is a new process.
        settings = (*PLANNED, "train.steps=6", "train.batch_size=1", "run.rehearse=true")
        return jobs.witnessed(jobs.config("wan_t2v", *settings, "ema.decay=0.5", f"run.dir={jobs.folder / name}"), stop)

    with monkeypatch.context() as patch:
        patch.setattr(timing, "_COMPILE_SECONDS", 0)
        unbroken = train("unbroken")
        train("resumed", stop=3)
    resumed = train("resumed")
    assert spare.COMPILE in resumed.result["chosen"] and resumed.result["resumes"] == [{"step": 3, "changed": {}}]
    assert_identical(resumed, unbroken)
