"""Starts jobs as forks of a server that has already imported torch, diffusers and the other large libraries.

A fresh interpreter spends about ten seconds on those imports, which is far more than a miniature takes to train. A fork
is still a process of its own, with its own exit status and signals, and it imports vidtune afresh.

Use a fresh interpreter instead for anything that is settled when Python or a library starts: the hub's variables,
which modules get imported, `atexit` and peak memory. All forks of one server also share its hash seed.
"""

import atexit
import functools
import gc
import importlib
import json
import multiprocessing
import os
import runpy
import select
import signal
import subprocess
import sys
import tempfile
import types
from pathlib import Path

_PRELOADED = (
    "av",
    "diffusers.loaders.lora_pipeline",
    "diffusers.models.autoencoders",
    "diffusers.models.transformers",
    "diffusers.models.unets",
    "diffusers.pipelines.wan.pipeline_wan",
    "diffusers.schedulers.scheduling_unipc_multistep",
    "hydra",
    "peft",
    "rich.console",
    "rich.table",
    "torch.distributed.fsdp",
    "webdataset",
)
# This is taken before any test has changed it.
_SERVER_ENVIRONMENT = dict(os.environ)
_TIMEOUT_SECONDS = 1500


class Fork:
    """Like `subprocess.Popen([sys.executable, *arguments])` in a new session, with its output captured as text.

    `arguments` start with `-m MODULE` or with a script. `env` is added to the environment.
    Only one fork runs at a time, and leaving its `with` block kills it if it is still running.
    """

    def __init__(self, arguments, cwd, env=None):
        self.arguments = [str(argument) for argument in arguments]
        self.cwd = str(cwd)
        self.env = os.environ | (env or {})
        self.returncode = None

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory(prefix="fork-")
        request = {"arguments": self.arguments, "cwd": self.cwd, "env": self.env, "logs": self._folder.name}
        _server().stdin.write(json.dumps(request).encode() + b"\n")
        self.pid = int(_server().stdout.readline())
        return self

    def __exit__(self, *error):
        if self.poll() is None:
            os.killpg(self.pid, signal.SIGKILL)
            self.poll(timeout=None)
        self._folder.cleanup()

    def poll(self, timeout=0):
        """Return the exit status, or None if the process is still running after `timeout` seconds."""
        if self.returncode is None and select.select([_server().stdout], [], [], timeout)[0]:
            self.returncode = int(_server().stdout.readline())
        return self.returncode

    def finish(self, timeout=_TIMEOUT_SECONDS):
        """Wait for the process to end, and return what `subprocess.run` would."""
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self.arguments, timeout)
        stdout, stderr = (Path(self._folder.name, name).read_text() for name in ("stdout", "stderr"))
        return subprocess.CompletedProcess(self.arguments, self.returncode, stdout, stderr)


@functools.cache
def _server():
    server = subprocess.Popen(
        [sys.executable, "-P", __file__],
        env=_SERVER_ENVIRONMENT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
    )
    atexit.register(server.communicate)  # The server ends when its input is closed.
    return server


# Everything below runs in the server or in its forks.

_CONTEXT = multiprocessing.get_context("fork")


def _serve():
    """For each request on standard input, fork, and then write the fork's process id and its exit status."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    gc.disable()
    for name in _PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    for line in sys.stdin:
        process = _CONTEXT.Process(target=_run_request, kwargs=json.loads(line))
        process.start()
        print(process.pid, file=answers, flush=True)
        process.join()
        print(process.exitcode, file=answers, flush=True)


def _run_request(arguments, cwd, env, logs):
    os.setsid()
    os.chdir(cwd)
    sys.path[:0] = [folder for folder in env.get("PYTHONPATH", "").split(os.pathsep) if folder]
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        with Path(logs, name).open("a") as file:
            os.dup2(file.fileno(), descriptor)
    _run_python(arguments, env, fork_workers=True)


def _run_python(arguments, env, fork_workers):
    """Do in this process what `python ARGUMENTS` would do in the environment `env`."""
    os.environ.clear()
    os.environ.update(env)
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__  # A worker would inherit its parent's replacements.
    # Fresh processes start from different random states, and ranks must agree in spite of that.
    importlib.import_module("torch").seed()
    importlib.import_module("numpy").random.seed()
    for name in list(sys.modules):
        if name.partition(".")[0] == "vidtune":
            del sys.modules[name]
    if fork_workers:
        processes = importlib.import_module("vidtune.launch.processes")
        processes.subprocess = types.SimpleNamespace(Popen=_Worker, TimeoutExpired=subprocess.TimeoutExpired)

    arguments = [argument for argument in arguments if argument != "-P"]
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path.insert(0, str(Path(arguments[0]).parent))
        runpy.run_path(arguments[0], run_name="__main__")


class _Worker:
    """The part of `subprocess.Popen` that `run_ranks` uses. A fork inherits every file descriptor."""

    def __init__(self, command, env, pass_fds):
        self._process = _CONTEXT.Process(target=_run_python, args=(command[1:], env, False))
        self._process.start()
        self.terminate, self.kill = self._process.terminate, self._process.kill

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self._process.exitcode is None:
            raise subprocess.TimeoutExpired("worker", timeout)


if __name__ == "__main__":
    _serve()
