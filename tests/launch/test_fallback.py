"""A job whose chosen settings run out of memory or do not compile starts again with the next ones."""

import os
import subprocess
import sys

import pytest
import torch

import vidtune
from harness import FAULTS, forked_command, hidden_files, largest_difference, steps_of, trained_weights
from ranks import ONE_NODE, TORCHRUN

USUAL = ("select=lora", "memory.plan=true", "run.rehearse=true", "run.export=false", "validation.enabled=false")
AGAIN = "the job starts again"


def arguments(jobs, adapter, *overrides):
    settings = (*USUAL, f"model.adapter=short_of_memory.{adapter}", f"run.dir={jobs.folder / 'run'}", *overrides)
    return ["--config-dir", str(FAULTS), *jobs.overrides("wan_t2v", *settings)]


def train(jobs, adapter, *overrides, check=True):
    done = forked_command(*arguments(jobs, adapter, *overrides), cwd=jobs.folder, check=check)
    return vidtune.Run(jobs.folder / "run"), done.stdout + done.stderr


def assert_finished_with(run, policy):
    assert (run.result["status"], run.config.memory.checkpointing) == ("completed", policy)
    assert f"memory.checkpointing={policy}" in run.result["chosen"] and "error" not in run.result
    assert steps_of(run, "step") == [(1,), (2,)] and hidden_files(run) == []


@pytest.mark.slow
def test_the_next_setting_trains_the_same_weights(jobs):
    run, said = train(jobs, "GreedyOnce")
    assert_finished_with(run, "matmuls")
    assert said.count(AGAIN) == 1 and "Memory ran out while rehearsing a step" in said and "Error" not in said
    plain = jobs.train("wan_t2v", *USUAL, "memory.plan=false", "run.rehearse=false")
    assert largest_difference(trained_weights(run), trained_weights(plain)) == 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_an_allocation_that_fails_on_one_rank_restarts_them_all(jobs, strategy):
    run, said = train(jobs, "Greedy", "strategy.processes=2", f"strategy={strategy}")
    assert_finished_with(run, "attention")
    assert said.count(AGAIN) == 2 and run.result["processes"] == 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("processes", [1, 2])
def test_a_job_that_runs_out_of_memory_while_training_goes_on_from_its_checkpoint(jobs, processes):
    common = ("train.steps=5", f"train.batch_size={processes}", f"strategy.processes={processes}")
    run, said = train(jobs, "GreedyLater", *common, "checkpoint.every_steps=2", "checkpoint.background_gib=0")
    assert said.count(AGAIN) == 1 and "Memory ran out while training on" in said
    assert "Resuming after step 2" in said.partition(AGAIN)[2]
    assert (run.result["status"], run.config.memory.checkpointing) == ("completed", "matmuls")
    assert steps_of(run, "step") == [(step,) for step in range(1, 6)]
    plain = jobs.train("wan_t2v", *USUAL, *common[:2], "memory.plan=false", "run.rehearse=false")
    assert largest_difference(trained_weights(run), trained_weights(plain)) <= (1e-6 if processes > 1 else 0)


@pytest.mark.exhaustive
def test_strategy_auto_chooses_and_falls_back_under_torchrun(jobs):
    launch = [*TORCHRUN, *ONE_NODE, "--nproc-per-node=2", "-m", "vidtune"]
    done = subprocess.run(
        [*launch, *arguments(jobs, "GreedyOnce", "strategy=auto")],
        cwd=jobs.folder,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        timeout=900,
    )
    said, run = done.stdout + done.stderr, vidtune.Run(jobs.folder / "run")
    assert done.returncode == 0, said
    assert_finished_with(run, "matmuls")
    assert said.count(AGAIN) == 1 and "strategy=auto chose: strategy=" in said and "Error:" not in said
    assert run.result["processes"] == 2


@pytest.mark.exhaustive
def test_a_rehearsal_that_the_kernel_kills_falls_back(jobs):
    run, said = train(jobs, "Killed")
    assert_finished_with(run, "matmuls")
    assert "The rehearsal was killed" in said


@pytest.mark.exhaustive
def test_the_last_setting_fails_with_the_usual_error(jobs):
    run, said = train(jobs, "Insatiable", "memory.plan=false", check=False)
    assert said.count(AGAIN) == 1 and "Error: The host ran out of memory" in said
    assert run.result["status"] == "failed"


@pytest.mark.exhaustive
def test_a_setting_of_the_user_is_never_replaced(jobs):
    run, said = train(jobs, "GreedyOnce", "memory.checkpointing=none", check=False)
    assert AGAIN not in said and "Error: The GPU ran out of memory" in said and run.result["status"] == "failed"


@pytest.mark.exhaustive
def test_a_chosen_compile_that_fails_goes_on_uncompiled(jobs):
    run, said = train(jobs, "Uncompilable")
    assert_finished_with(run, "none")
    assert said.index("speed.compile=true") < said.index("Compiling failed") and said.count(AGAIN) == 1
    assert not run.config.speed.compile


@pytest.mark.exhaustive
def test_a_chosen_compile_is_given_up_if_nothing_else_can_save_memory(jobs):
    run, said = train(jobs, "GreedyIfCompiled", "memory.checkpointing=all")
    assert said.index("vidtune chose: speed.compile=true") < said.index("Memory ran out") and said.count(AGAIN) == 1
    assert (run.result["status"], run.result["chosen"], run.config.speed.compile) == ("completed", [], None)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_an_allocation_that_fails_on_a_gpu_falls_back(jobs):
    command = [sys.executable, "-m", "vidtune", *arguments(jobs, "GreedyOnTheGpu")]
    done = subprocess.run(command, cwd=jobs.folder, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    assert_finished_with(vidtune.Run(jobs.folder / "run"), "matmuls")
    assert "s/step" in done.stdout
