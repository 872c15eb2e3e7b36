"""Starting ranks: by the plain command, under torchrun on two nodes, and under `accelerate launch`."""

import os
import shutil
import socket
import subprocess
import sys
import time

import diffusers
import pytest

import vidtune
from harness import (
    FAULTS,
    command,
    exhaustive,
    forked_command,
    largest_difference,
    steps_of,
    trained_weights,
    write_clip,
)
from ranks import ONE_NODE, TORCHRUN
from vidtune.launch import cluster

COMPARABLE = ("train.batch_size=5", "optim.eps=1e-4", "optim.max_grad_norm=0.1")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(*arguments, cwd):
    return subprocess.Popen(
        list(map(str, arguments)),
        cwd=cwd,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def only_run(folder):
    (result,) = folder.glob("outputs/*/*/result.json")
    assert len(list(folder.glob("outputs/*/*"))) == 1
    return vidtune.Run(result.parent)


@pytest.mark.slow
def test_the_headline_command(folder_of, tmp_path):
    repo, commit, root = tmp_path / "hub" / "models--THUDM--CogVideoX-5b", "ab" * 20, tmp_path / "data" / "webvid"
    shutil.copytree(folder_of("cogvideox_t2v"), repo / "snapshots" / commit)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(commit)
    rows = ["videoid,name,page_idx,page_dir,duration,contentUrl"]
    for number in range(6):
        rows.append(f'{number},"Colours, number {number}",1,000001_000050,PT00H00M02S,https://example.com/{number}.mp4')
        if number != 3:
            write_clip(root / "videos" / "000001_000050" / f"{number}.mp4", None, frames=16, seed=number)
    (root / "results_2M_train.csv").write_text("\n".join(rows))

    headline = ("model=cogvideox5b", "strategy=zero3", "data=webvid")
    small = ("data.size=[32,32]", "data.frames=9", "train.steps=2", "strategy.processes=2")
    command(*headline, *small, cwd=tmp_path, env={"HF_HUB_CACHE": str(tmp_path / "hub")})

    run = only_run(tmp_path)
    assert (run.result["engine"], run.result["processes"]) == ("DeepSpeedEngine ZeRO-3", 2)
    pipe = diffusers.DiffusionPipeline.from_pretrained(run.export_dir)
    assert largest_difference(trained_weights(run), pipe.transformer.state_dict()) == 0
    frames = pipe("colours", height=32, width=32, num_frames=9, num_inference_steps=2, output_type="pt").frames
    assert frames.shape == (1, 9, 3, 32, 32) and frames.isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("each", "engine"),
    [(1, "FSDP2, 1 shards × 2 copies"), (2, "FSDP2, 2 shards × 2 copies")],
)
@pytest.mark.exhaustive
def test_two_nodes_equal_one_process(jobs, tmp_path, each, engine):
    overrides = [text for text in jobs.overrides("wan_t2v", *COMPARABLE) if not text.startswith("run.dir")]
    place = ("--nnodes=2", f"--nproc-per-node={each}", "--master-addr=127.0.0.1", f"--master-port={free_port()}")
    # Each node has a cache of its own, as on a cluster with no shared disk.
    job = [("-m", "vidtune", *overrides, "strategy=fsdp", f"data.cache_dir=cache{node}") for node in (0, 1)]
    agents = [start(*TORCHRUN, *place, f"--node-rank={node}", *job[node], cwd=tmp_path) for node in (0, 1)]
    for agent in agents:
        output = agent.communicate(timeout=600)[0]
        assert agent.returncode == 0, output
    run = only_run(tmp_path)
    entries = [{path.name for path in tmp_path.glob(f"cache{node}/**/*.safetensors")} for node in (0, 1)]
    assert entries[0] == entries[1] != set()
    assert (run.result["engine"], run.result["processes"], run.result["status"]) == (engine, 2 * each, "completed")
    assert largest_difference(trained_weights(run), trained_weights(jobs.train("wan_t2v", *COMPARABLE))) < 2e-6


@pytest.mark.slow
@pytest.mark.exhaustive
def test_accelerate_launch_starts_the_ranks(tmp_path):
    launcher = (sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2")
    place = ("--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}")
    job = start(*launcher, *place, "-m", "vidtune", "train.steps=2", "run.export=false", cwd=tmp_path)
    output = job.communicate(timeout=600)[0]
    assert job.returncode == 0, output
    assert only_run(tmp_path).result["engine"] == "DistributedDataParallel"


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["own", *exhaustive("torchrun")])
def test_one_ranks_error_stops_all_and_is_shown_once(tmp_path, launcher):
    overrides = ("strategy.processes=2", "model.adapter=planted.SecondRankFails_wan", "run.dir=run")
    arguments = ("--config-dir", FAULTS, *overrides)
    if launcher == "own":
        job = forked_command(*arguments, cwd=tmp_path, check=False)
        output = job.stdout + job.stderr
    else:
        job = start(*TORCHRUN, *ONE_NODE, "--nproc-per-node=2", "-m", "vidtune", *arguments, cwd=tmp_path)
        output = job.communicate(timeout=600)[0]
    assert job.returncode == 1
    assert output.count("Error: the second rank's fault") == 1 and "Connection" not in output
    assert vidtune.Run(tmp_path / "run").result["status"] != "running"


@pytest.mark.slow
def test_a_crash_of_one_rank_does_not_pass_for_a_stop_that_can_be_requeued(jobs, tmp_path):
    overrides = jobs.overrides("wan_t2v", "strategy.processes=2", "model.adapter=planted.SecondRankCrashes_wan")
    job = forked_command("--config-dir", FAULTS, *overrides, "data.cache_dir=cold", cwd=tmp_path, check=False)
    assert job.returncode == 1 and "crashed (Segmentation fault), while running the encoders" in job.stderr, job.stderr
    assert vidtune.Run(tmp_path / "run0").result["status"] == "failed"


def test_under_torchrun_only_a_nodes_first_error_is_shown(tmp_path, monkeypatch, capsys):
    for rank in ("1", "0"):
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
        for name, value in place.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", str(tmp_path / rank / "error.json"))
        cluster.print_error(f"the fault of rank {rank}")
    assert capsys.readouterr().err == "Error: the fault of rank 1\n"


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1"}, "each would train alone"),
        ({"ACCELERATE_USE_DEEPSPEED": "true"}, "would overrule"),
        ({"ACCELERATE_MIXED_PRECISION": "bf16"}, "would overrule"),
        ({"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "4", "MASTER_ADDR": "127.0.0.1"}, "the launcher started 4"),
    ],
)
def test_an_environment_that_would_mislead_is_refused(tmp_path, monkeypatch, environment, message):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(vidtune.UserError, match=message):
        vidtune.train(vidtune.compose("strategy.processes=2", f"run.dir={tmp_path / 'run'}"))
    assert not (tmp_path / "run").exists()


def test_a_batch_script_without_srun_is_one_process_however_many_tasks_it_was_given(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "8")
    assert cluster.refuse_conflicts(None) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("strategy=zero3 strategy.deepspeed.zero_optimization.reduce_bucket=1", "DeepSpeed refuses"),
        ("model=svd model.weights=miniature strategy.processes=2 strategy.context_parallel=2", "no single sequence"),
    ],
)
def test_what_a_strategy_cannot_do_is_refused_by_the_job(tmp_path, overrides, message):
    done = forked_command(*overrides.split(), cwd=tmp_path, check=False)
    assert done.returncode == 1 and done.stderr.count(message) == 1 and "Traceback" not in done.stderr


@pytest.mark.slow
@pytest.mark.exhaustive
def test_offload_works_on_one_device(tmp_path):
    run = vidtune.train(vidtune.compose("strategy=zero3_offload", "train.steps=2", f"run.dir={tmp_path}"))
    assert "parameters on cpu" in run.result["engine"] and run.result["processes"] == 1


@pytest.mark.slow
@pytest.mark.exhaustive
def test_under_torchrun_a_run_is_stopped_resumed_and_then_left_alone(jobs, tmp_path):
    def torchrun(steps):
        overrides = jobs.overrides("wan_t2v", f"train.steps={steps}", "validation.enabled=false", f"run.dir={run.dir}")
        return start(*TORCHRUN, *ONE_NODE, "--nproc-per-node=2", "-m", "vidtune", *overrides, cwd=tmp_path)

    run = vidtune.Run(tmp_path / "run")
    job = torchrun(5000)
    while not (run.metrics_file.exists() and run.metrics):
        assert job.poll() is None
        time.sleep(0.2)
    job.terminate()
    output, last = job.communicate(timeout=600)[0], len(steps_of(run))
    assert job.returncode != 0 and (run.result["status"], run.result["step"]) == ("interrupted", last), output

    for said in (f"Resuming after step {last}", "is left as it is"):
        job = torchrun(last + 1)
        output = job.communicate(timeout=600)[0]
        assert job.returncode == 0 and said in output, output
        assert (run.result["status"], len(steps_of(run))) == ("completed", last + 1)
