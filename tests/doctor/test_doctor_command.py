"""`vidtune doctor` as a user runs it, on this machine and on machines with planted faults."""

import json
import os
import re
import subprocess

import pytest
import torch

from forking import Fork
from harness import FAULTS, command
from planted_machine import in_every_interpreter
from ranks import ONE_NODE, TORCHRUN
from vidtune.doctor.checks import CHECKS

pytestmark = pytest.mark.slow
without_a_gpu = pytest.mark.skipif(torch.version.cuda is not None, reason="simulates GPUs on a CPU build of torch")


@pytest.fixture
def places(tmp_path):
    """An empty working directory, and the environment of a user whose home and temporary folder are empty too."""
    for name in ("work", "home", "tmp", "bin"):
        (tmp_path / name).mkdir()
    smi = tmp_path / "bin" / "nvidia-smi"
    if torch.version.cuda is None:
        smi.write_text("#!/bin/sh\necho 550.54.15\n")
        smi.chmod(0o755)
    environment = {
        "HOME": str(tmp_path / "home"),
        "TMPDIR": str(tmp_path / "tmp"),
        "VIDTUNE_CACHE": str(tmp_path / "home" / "cache"),
        "PATH": f"{smi.parent}{os.pathsep}{os.environ['PATH']}",
    }
    return tmp_path / "work", environment


def files_left(places):
    root = places[0].parent
    return [path for name in ("work", "home", "tmp") for path in (root / name).rglob("*")]


def only(*names):
    return [f"--only={name}" for name in names]


def by_name(done):
    report = json.loads(done.stdout)
    assert report["passed"] == (done.returncode == 0), done.stderr
    return {check["name"]: check for check in report["checks"]}


def with_status(checks, status):
    return [name for name, check in checks.items() if check["status"] == status]


def doctor_with(fault, places, *arguments):
    work, environment = places
    script = [FAULTS / "planted_machine.py", "doctor", *arguments]
    with Fork(script, work, environment | {"PLANTED": fault}) as fork:
        return fork.finish()


def torchrun_doctor_with(fault, places, *arguments):
    work, environment = places
    return subprocess.run(
        [*TORCHRUN, *ONE_NODE, "--nproc-per-node=2", "-m", "vidtune", "doctor", "--json", *arguments],
        cwd=work,
        env=os.environ | environment | in_every_interpreter(fault, work.parent),
        capture_output=True,
        text=True,
        timeout=900,
    )


@without_a_gpu
def test_a_wrong_gradient_under_one_strategy_is_named_and_the_others_pass(places):
    done = doctor_with("fsdp_averages_gradients", places, "--json", *only("strategy=ddp", "strategy=fsdp"))
    checks = by_name(done)
    assert done.returncode == 1 and with_status(checks, "failed") == ["strategy=fsdp"]
    assert with_status(checks, "passed") == ["libraries", "driver", "reference", "links", "strategy=ddp"]
    errors = checks["strategy=fsdp"]["values"]["errors"]
    assert errors["gradient_norm"] == pytest.approx(0.5, rel=1e-3) and errors["update"] < 1e-3
    assert "Do not train with strategy=fsdp" in checks["strategy=fsdp"]["remedy"]
    assert checks["links"]["values"]["ranks"] == 2 and files_left(places) == []


@without_a_gpu
def test_a_cpu_wheel_on_a_gpu_machine_fails_with_the_command_that_mends_it(places):
    done = doctor_with("cpu_wheel", places, *only("torch build"))
    assert done.returncode == 1 and "These checks failed: torch build." in done.stderr
    assert re.search(
        r"(?s)FAILED +torch build .*built for the CPU alone.*What to do: .*pip install .*cu126", done.stdout
    )
    assert f"torch {torch.__version__}" in done.stdout and "1 passed, 1 failed" in done.stdout


@without_a_gpu
def test_an_old_driver_fails_and_nothing_trains_on_the_cpu_in_its_place(places):
    checks = by_name(doctor_with("old_driver", places, "--json", *only("precision=bf16", "strategy=ddp")))
    assert with_status(checks, "failed") == ["driver"] and with_status(checks, "passed") == ["libraries"]
    assert "550.54.15" in checks["driver"]["detail"] and "needs driver 580" in checks["driver"]["remedy"]
    assert checks["strategy=ddp"]["detail"] == "`driver` failed"


@without_a_gpu
def test_a_collective_that_is_wrong_on_another_rank_fails(places):
    checks = by_name(doctor_with("all_to_all_is_wrong_on_rank_1", places, "--json", *only("links")))
    assert checks["links"]["detail"] == "wrong values came from all-to-all on rank 1"


@pytest.mark.exhaustive
def test_a_hang_and_a_crash_each_fail_one_check_and_the_rest_still_run(places):
    names = only("disk for runs", "disk for the cache", "links")
    checks = by_name(doctor_with("disks_fail", places, "--json", "--timeout=30", *names))
    assert with_status(checks, "passed") == ["libraries", "driver", "links"]
    hang, crash = checks["disk for runs"]["detail"], checks["disk for the cache"]["detail"]
    assert hang.startswith("it did not finish in time") and "Segmentation fault" in crash.partition("\n")[0]
    for detail in (hang, crash):
        assert "in _write_and_read" in detail and "the file server is not responding" in detail
    assert files_left(places) == []


@without_a_gpu
@pytest.mark.exhaustive
def test_a_crash_of_one_rank_fails_its_check_and_the_next_one_runs(places):
    names = only("strategy=fsdp", "strategy=fsdp_offload")
    checks = by_name(doctor_with("fsdp_crashes_on_rank_1", places, "--json", *names))
    assert with_status(checks, "failed") == ["strategy=fsdp"] and checks["strategy=fsdp_offload"]["status"] == "passed"
    assert re.match(r"it crashed .*Segmentation fault", checks["strategy=fsdp"]["detail"]) and files_left(places) == []


@pytest.mark.exhaustive
@without_a_gpu
def test_under_torchrun_a_crash_of_another_rank_fails_one_strategy(places):
    done = torchrun_doctor_with("fsdp_crashes_on_rank_1", places, *only("strategy=fsdp", "strategy=fsdp_offload"))
    checks = by_name(done)
    assert with_status(checks, "failed") == ["strategy=fsdp"] and with_status(checks, "skipped") == []
    assert "FSDP2, 2 shards" in checks["strategy=fsdp_offload"]["detail"]
    assert re.search(r"FAILED on rank 1: strategy=fsdp\n.*Segmentation fault", done.stderr)


@pytest.mark.exhaustive
@without_a_gpu
def test_under_torchrun_an_old_driver_on_another_rank_is_in_the_report(places):
    checks = by_name(torchrun_doctor_with("old_driver", places, *only("links")))
    assert with_status(checks, "failed") == ["other ranks"] and with_status(checks, "skipped") == ["links"]
    assert re.match(r"on rank 1, `driver`: .*550\.54\.15", checks["other ranks"]["detail"])


def assert_this_machine_passes(places):
    work, environment = places
    done = command("doctor", "--json", cwd=work, env=environment)
    checks = by_name(done)
    assert list(checks) == [name for name in CHECKS if name != "other ranks"] and files_left(places) == []
    assert checks["memory plan"]["status"] == "passed", checks["memory plan"]
    return checks


@pytest.mark.exhaustive
@without_a_gpu
def test_this_machine_passes_and_skips_only_what_needs_a_gpu(places):
    checks = assert_this_machine_passes(places)
    assert {checks[name]["detail"] for name in with_status(checks, "skipped")} == {"needs a GPU"}
    assert "ZeRO-3, optimizer on cpu" in checks["strategy=zero3_offload"]["detail"]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_gpu_machine_passes(places):
    checks = assert_this_machine_passes(places)
    assert len(checks["driver"]["values"]["gpus"]) == torch.cuda.device_count()
    assert all(checks[name]["status"] == "passed" for name in ("pinned memory", "compiler", "strategy=zero3"))
