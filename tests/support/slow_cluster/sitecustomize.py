"""Makes every Python process that has this folder on its PYTHONPATH behave as on a large, slow cluster.

torch's default timeouts shrink to seconds, and one save, one step and the export each take longer than all of them.
Modules are patched as they load, so this imports nothing, and the command's parent stays free of torch.
"""

import datetime
import functools
import importlib.machinery
import os
import sys
import time

TIMEOUT_SECONDS = 2
SLOW_SECONDS = 6


def _slow_once(owner, name, when=lambda *arguments: True):
    """Delay the first matching call on the first rank, and leave a note that shows the test that it happened."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def delayed(*arguments, **keywords):
        if os.environ["RANK"] == "0" and when(*arguments):
            setattr(owner, name, original)
            print(f"Slowing down {name}", flush=True)
            time.sleep(SLOW_SECONDS)
        return original(*arguments, **keywords)

    setattr(owner, name, delayed)


def _short_group_timeout(c10d):
    c10d.default_pg_timeout = datetime.timedelta(seconds=TIMEOUT_SECONDS)


def _short_exit_barrier(api):
    original = api.SimpleElasticAgent.__init__

    def shortened(agent, *arguments, **keywords):
        original(agent, *arguments, **keywords)
        agent._exit_barrier_timeout = TIMEOUT_SECONDS

    api.SimpleElasticAgent.__init__ = shortened


_PATCHES = {
    "torch.distributed.distributed_c10d": _short_group_timeout,
    "torch.distributed.elastic.agent.server.api": _short_exit_barrier,
    "vidtune.checkpoint.parallel_write": lambda module: _slow_once(module, "write_file"),
    # The other ranks wait for a slow forward pass in the process groups that DeepSpeed and FSDP have made.
    "vidtune.training.trainer": lambda module: _slow_once(module.Trainer, "compute_loss", lambda it, *_: it.step == 1),
    "vidtune.jobs.train": lambda module: _slow_once(module, "export_last"),
}


class _PatchingFinder(importlib.machinery.PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name not in _PATCHES:
            return None
        spec = super().find_spec(name, path, target)
        load = spec.loader.exec_module

        def load_and_patch(module):
            load(module)
            _PATCHES[name](module)

        spec.loader.exec_module = load_and_patch
        return spec


sys.meta_path.insert(0, _PatchingFinder)
