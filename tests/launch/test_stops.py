"""Every stop that can be caught saves first: a lost terminal, a closed pipe, a scheduler's warning, vanished clips."""

import contextlib
import os
import pty
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

import vidtune
from forking import Fork
from harness import Witness, assert_identical, ready_job, saved_steps, steps_of
from vidtune.evaluation.validator import Validator
from vidtune.runs.claim import start_run
from vidtune.training.callbacks import Callback
from vidtune.utils.signals import catching_signals

ENDLESS = ("train.steps=50000", "validation.samples=0", "checkpoint.every_steps=0")
# Runs the command with its output sent to the file that is named first, which may be a pipe or a terminal.
REDIRECTED = """
import os, signal, sys
from vidtune.cli import main
target = os.open(sys.argv.pop(1), os.O_WRONLY | os.O_NOCTTY)
os.dup2(target, 1)
os.dup2(target, 2)
# Both cases are set, since the tests may themselves be running under nohup.
signal.signal(signal.SIGHUP, signal.SIG_IGN if os.environ.get("NOHUP") else signal.SIG_DFL)
main()
"""


def wait_for_steps(run, job, count=1):
    while not (run.metrics_file.exists() and len(steps_of(run)) >= count):
        assert job.poll() is None
        time.sleep(0.05)


def assert_saved(run, status):
    assert (status, run.result["status"]) == (75, "interrupted")
    assert saved_steps(run)[-1] == run.result["step"] == steps_of(run)[-1]["step"]


@contextlib.contextmanager
def training(jobs, output, *overrides, env=None):
    """Yields a run and its job, which prints to `output`, once it has taken a step."""
    (jobs.folder / "redirected.py").write_text(REDIRECTED)
    run = vidtune.Run(jobs.folder / "run")
    arguments = jobs.overrides("wan_t2v", *ENDLESS, f"run.dir={run.dir}", *overrides)
    with Fork([jobs.folder / "redirected.py", output, *arguments], jobs.folder, env) as job:
        wait_for_steps(run, job)
        yield run, job


@pytest.fixture
def pipe(tmp_path):
    """A named pipe, and its reading end."""
    os.mkfifo(tmp_path / "pipe")
    with os.fdopen(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        yield tmp_path / "pipe", reader


@pytest.mark.slow
def test_ctrl_c_saves_although_it_ends_tee_too(jobs, pipe):
    with training(jobs, pipe[0]) as (run, job):
        pipe[1].close()
        os.killpg(job.pid, signal.SIGINT)
        assert_saved(run, job.finish(timeout=120).returncode)


@pytest.mark.slow
def test_a_closed_pipe_saves_and_stops_all_ranks(jobs, pipe):
    overrides = (jobs.held_out(), "validation.every_steps=5", "validation.levels=1", "strategy.processes=2")
    with training(jobs, pipe[0], *overrides) as (run, job):
        pipe[1].close()
        assert_saved(run, job.finish(timeout=120).returncode)


@pytest.mark.slow
@pytest.mark.parametrize("nohup", ["", "1"], ids=["plain", "nohup"])
def test_a_closed_terminal_saves_and_stops_unless_under_nohup(jobs, nohup):
    window, terminal = pty.openpty()
    overrides = (jobs.held_out(), "validation.every_steps=5", "validation.levels=1")
    with training(jobs, os.ttyname(terminal), *overrides, env={"NOHUP": nohup}) as (run, job):
        os.close(window)
        os.close(terminal)
        os.killpg(job.pid, signal.SIGHUP)
        if nohup:
            # Two more validations print to the terminal that is gone.
            wait_for_steps(run, job, len(steps_of(run)) + 12)
            os.kill(job.pid, signal.SIGTERM)
        assert_saved(run, job.finish(timeout=120).returncode)


def test_a_programs_own_handler_runs_once_the_block_has_ended():
    events = []
    earlier = signal.signal(signal.SIGUSR2, lambda number, _: events.append(number))
    try:
        with catching_signals(pass_on=True) as received:
            signal.raise_signal(signal.SIGUSR2)
            signal.raise_signal(signal.SIGINT)  # Python's own handler is not a program's, and would raise.
            events.append("saved")
    finally:
        signal.signal(signal.SIGUSR2, earlier)
    assert received == [signal.SIGUSR2, signal.SIGINT] and events == ["saved", signal.SIGUSR2]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_submitits_warning_waits_for_a_slow_save(jobs, tmp_path):
    # The save outlasts the ten seconds that ranks get once their parent has an exception to raise.
    (tmp_path / "slow_disk.py").write_text(
        "import os, time\nfrom vidtune.models.wan import Wan\nreal = os.fsync\n"
        "def fsync(fd):\n"
        "    time.sleep(12 if os.readlink(f'/proc/self/fd/{fd}').endswith('SHA256SUMS') else 0)\n"
        "    real(fd)\n"
        "os.fsync = fsync\n"
    )
    overrides = jobs.overrides("wan_t2v", *ENDLESS, "model.adapter=slow_disk.Wan")
    overrides = [text for text in overrides if not text.startswith("run.dir")]
    sweep = ("-m", "--config-dir=.", "hydra/launcher=submitit_local", "hydra.sweep.dir=sweep", "hydra.sweep.subdir=job")
    run = vidtune.Run(tmp_path / "sweep" / "job")
    with subprocess.Popen([sys.executable, "-m", "vidtune", *sweep, *overrides], cwd=tmp_path) as command:
        wait_for_steps(run, command)
        family = psutil.Process(command.pid).children(recursive=True)
        (worker,) = [member for member in family if "vidtune.launch.worker" in member.cmdline()]
        task = worker.parent()
        task.send_signal(signal.SIGUSR2)
        task.wait(timeout=120)
        for member in psutil.Process(command.pid).children(recursive=True):
            member.kill()
        command.kill()
    assert run.result["status"] == "interrupted" and saved_steps(run) == [steps_of(run)[-1]["step"]]
    assert "Caught signal SIGUSR2" in "".join(log.read_text() for log in tmp_path.glob("sweep/.submitit/*/*.err"))


@pytest.mark.slow
def test_a_signal_during_a_validation_does_not_wait_for_another_step(jobs, monkeypatch):
    validate = Validator.validate

    def signalled(validator, step, backend):
        if step == 2:
            signal.raise_signal(signal.SIGUSR1)
        return validate(validator, step, backend)

    monkeypatch.setattr(Validator, "validate", signalled)
    settings = (jobs.held_out(), "validation.every_steps=2", "validation.levels=1", "checkpoint.keep_best=false")
    run = jobs.witnessed(jobs.config("wan_t2v", "train.steps=6", *settings))
    assert saved_steps(run) == [2] and steps_of(run, "step") == [(1,), (2,)]


@pytest.mark.slow
def test_a_signal_to_one_rank_during_the_first_validation_stops_all_at_once(jobs, tmp_path):
    (tmp_path / "signalled.py").write_text(
        "import os, signal\nfrom vidtune.models.wan import Wan as Stock\n"
        "class Wan(Stock):\n"
        "    def predict(self, model, inputs, shape):\n"
        "        if os.environ['RANK'] == '0' and not model.training:\n"
        "            signal.raise_signal(signal.SIGUSR1)\n"
        "        return super().predict(model, inputs, shape)\n"
    )
    overrides = (jobs.held_out(), "strategy=fsdp", "strategy.processes=2", "model.adapter=signalled.Wan")
    with Fork(["-m", "vidtune", "--config-dir=.", *jobs.overrides("wan_t2v", *overrides)], tmp_path) as job:
        done = job.finish(timeout=120)
    assert done.returncode == 75 and "Stopped by SIGUSR1" in done.stderr and "Traceback" not in done.stderr, done.stderr


class Unmount(Callback):
    def __init__(self, folder):
        self.folder = folder

    def on_step_end(self, output):
        if output.step == 2:
            self.folder.rename(self.folder.with_name("away"))


@pytest.mark.slow
def test_the_steps_before_the_clips_vanished_are_saved_and_the_run_resumes_exactly(jobs, clips, tmp_path):
    mount = shutil.copytree(clips, tmp_path / "mount")
    # Even a run that may skip any share of its clips must not go on to train on nothing.
    settings = (f"data.path={mount}", "data.cache=false", "data.max_skipped=1", "train.steps=8", "ema.decay=0.9")
    broken, whole = (jobs.config("wan_t2v", *settings, "run.export=false") for _ in range(2))
    with start_run(broken) as run, pytest.raises(vidtune.UserError, match="have disappeared"):
        job = ready_job(broken)
        job.train(job.load_denoiser(), Witness(run.dir), Unmount(mount))
    assert 2 <= len(steps_of(run)) < 8 and saved_steps(run) == [len(steps_of(run))]
    mount.with_name("away").rename(mount)
    assert_identical(jobs.witnessed(broken), jobs.witnessed(whole))


@pytest.mark.slow
def test_all_ranks_save_when_only_one_loses_its_clips(jobs, tmp_path):
    (tmp_path / "second_node.py").write_text(
        "import itertools, os\nfrom vidtune.data.store import SampleStore\nfrom vidtune.models.wan import Wan\n"
        "real, calls = SampleStore.finish, itertools.count()\n"
        "def finish(store, fetched):\n"
        "    if os.environ['RANK'] == '1' and next(calls) >= 3:\n"
        "        raise OSError(116, 'Stale file handle')\n"
        "    return real(store, fetched)\n"
        "SampleStore.finish = finish\n"
    )
    overrides = (*ENDLESS, "strategy=fsdp", "strategy.processes=2", "model.adapter=second_node.Wan", "data.cache=false")
    with Fork(["-m", "vidtune", "--config-dir=.", *jobs.overrides("wan_t2v", *overrides)], tmp_path) as job:
        done = job.finish(timeout=300)
    run = vidtune.Run(tmp_path / "run0")
    assert done.returncode == 1 and done.stderr.count("Stale file handle") == 1 and "Traceback" not in done.stderr
    assert (
        saved_steps(run) == [3] and f"Step 3 is saved. To go on, run: vidtune resume {run.dir} --config" in done.stderr
    )
