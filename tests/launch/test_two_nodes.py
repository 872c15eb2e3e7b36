"""Two nodes on loopback, with timeouts that a save, a step and the export all outlast. See `support/slow_cluster`."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import vidtune
from harness import ROOT, largest_difference, steps_of, trained_weights
from ranks import TORCHRUN

pytestmark = pytest.mark.slow

SLOW_CLUSTER = ROOT / "tests" / "support" / "slow_cluster"
JOB = (
    "train.steps=4",
    "train.batch_size=4",
    "optim.eps=1e-4",
    "checkpoint.every_steps=1",
    "checkpoint.background_gib=0",
)
# Stand-ins for SLURM's commands. Each node gets a cache of its own, as with local disks.
SLURM = {
    "srun": """
        while [[ $1 == --* ]]; do shift; done
        : > tasks
        for node in 0 1; do
            SLURM_NODEID=$node SLURM_STEP_NUM_TASKS=2 VIDTUNE_CACHE=$PWD/cache$node "$@" &
            echo $! >> tasks
        done
        status=0
        for task in $(cat tasks); do wait $task || status=$?; done
        exit $status
    """,
    "scancel": 'kill -s "${1#--signal=}" $(cat tasks)',
    "scontrol": 'if [[ $1 == show ]]; then echo 127.0.0.1; echo 127.0.0.1; else echo "$@" >> requests; fi',
}


def free_port(candidates):
    for port in candidates:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)):
                return port


@pytest.fixture
def start(tmp_path):
    """Starts a command in `tmp_path`, with its output in the file `log`, and kills whatever is left at the end."""
    started = []

    def start(*arguments, slow=True, **variables):
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        environment["PATH"] = f"{tmp_path / 'bin'}:{Path(sys.executable).parent}:{os.environ['PATH']}"
        if slow:
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SLOW_CLUSTER), os.getenv("PYTHONPATH")]))
        with (tmp_path / "log").open("a") as log:
            started.append(subprocess.Popen(arguments, cwd=tmp_path, env=environment, stdout=log, stderr=log))
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:
            for member in (*psutil.Process(process.pid).children(recursive=True), process):
                member.kill()


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("strategy", "ranks_per_node", "engine"),
    [
        ("zero2", 1, "ZeRO-2"),
        pytest.param("zero3", 1, "ZeRO-3", marks=pytest.mark.exhaustive),
        # With one rank on each node, FSDP would use only the default process group.
        pytest.param("fsdp", 2, "2 shards × 2 copies", marks=pytest.mark.exhaustive),
    ],
)
def test_the_documented_script_survives_slow_ranks_and_a_requeue(
    jobs, tmp_path, start, strategy, ranks_per_node, engine
):
    script = re.search(r"```bash\n(#!/bin/bash\n.*?)```", (ROOT / "docs" / "distributed.md").read_text(), re.DOTALL)[1]
    (tmp_path / "train.sbatch").write_text(script)
    (tmp_path / "bin").mkdir()
    for name, body in SLURM.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    run, log = vidtune.Run(tmp_path / "run"), tmp_path / "log"
    job_id = free_port(range(20000 + os.getpid() % 5000, 30000))
    overrides = jobs.overrides("wan_t2v", *JOB, f"strategy={strategy}", f"run.dir={run.dir}")

    def sbatch():
        allocation = {"SLURM_NNODES": 2, "SLURM_NTASKS": 2, "SLURM_CPUS_PER_TASK": 1, "SLURM_JOB_NODELIST": "n[0-1]"}
        return start(
            "bash", "train.sbatch", *overrides, SLURM_JOB_ID=job_id, SLURM_GPUS_ON_NODE=ranks_per_node, **allocation
        )

    # The time limit is announced during the slow save, and the job takes no further step.
    batch = sbatch()
    while "Slowing down write_file" not in log.read_text():
        assert batch.poll() is None, log.read_text()
        time.sleep(0.1)
    batch.send_signal(signal.Signals["SIG" + re.search(r"--signal=B:(\w+)@", script)[1]])
    batch.wait(timeout=600)
    assert "Slowing down compute_loss" in log.read_text()
    assert (run.result["status"], run.result["step"]) == ("interrupted", 1), log.read_text()
    assert (tmp_path / "requests").read_text() == f"requeue {job_id}\n"

    log.write_text("")
    assert sbatch().wait(timeout=600) == 0, log.read_text()
    said = log.read_text()
    # Once all ranks have ended, the torchrun that hosts the store can exit while the other still reads from it. That
    # one logs the lost connection at once, and succeeds. A barrier that fails after waiting still counts.
    if re.search(r"Error waiting on exit barrier\. Elapsed: 0\.", said):
        said = re.sub(r".* torch/distributed/elastic/agent/server/api\.py:\d+\] .*\n", "", said)
    assert "Slowing down write_file" in said and "Slowing down export_last" in said and "Traceback" not in said, said
    assert (tmp_path / "requests").read_text().count("requeue") == 1
    assert (run.result["status"], run.result["resumed_from"]) == ("completed", 1) and engine in run.result["engine"]
    assert (run.export_dir / "model_index.json").is_file() and steps_of(run, "step") == [(1,), (2,), (3,), (4,)]
    assert largest_difference(trained_weights(run), trained_weights(jobs.train("wan_t2v", *JOB))) < 2e-6


@pytest.mark.exhaustive
def test_a_slow_export_survives_a_rendezvous_store_on_the_other_node(jobs, tmp_path, start):
    run = vidtune.Run(tmp_path / "run")
    endpoint = f"127.0.0.1:{free_port(range(25000 + os.getpid() % 5000, 32000))}"
    place = ("--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}")
    job = ("-m", "vidtune", *jobs.overrides("wan_t2v", f"run.dir={run.dir}"))
    # The node with the lower process id gets rank 0.
    nodes = [start(*TORCHRUN, *place, f"--rdzv-conf=is_host={is_host}", *job) for is_host in (0, 1)]
    assert [node.wait(timeout=600) for node in nodes] == [0, 0], (tmp_path / "log").read_text()
    assert run.result["status"] == "completed" and (run.export_dir / "model_index.json").is_file()


@pytest.mark.exhaustive
def test_a_launcher_need_not_say_how_many_ranks_a_node_has(jobs, tmp_path, start):
    run = vidtune.Run(tmp_path / "run")
    job = (sys.executable, "-m", "vidtune", *jobs.overrides("wan_t2v", "strategy=fsdp", f"run.dir={run.dir}"))
    port = free_port(range(25000 + os.getpid() % 5000, 32000))
    shared = {"WORLD_SIZE": 2, "LOCAL_RANK": 0, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    nodes = [start(*job, slow=False, RANK=rank, VIDTUNE_CACHE=tmp_path / f"cache{rank}", **shared) for rank in (0, 1)]
    assert [node.wait(timeout=600) for node in nodes] == [0, 0], (tmp_path / "log").read_text()
    assert (run.result["status"], run.result["engine"]) == ("completed", "FSDP2, 1 shards × 2 copies")
