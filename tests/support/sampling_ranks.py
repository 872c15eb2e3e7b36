"""Runs many `vidtune sample` commands on the same ranks, and records what each rank really computed and held."""

import contextlib
import gc
import io
import json
import os
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch.distributed.tensor import DTensor

from forking import Fork
from vidtune.cli import run_verbs
from vidtune.errors import UserError
from vidtune.evaluation.denoisers import DenoiserLoader
from vidtune.evaluation.sampler import Sampler
from vidtune.jobs import sample
from vidtune.launch import sampling
from vidtune.loading.parts import Parts


def sample_on_ranks(commands, folder, ranks):
    """Run each command's arguments on `ranks` ranks. Return, for each, what `sample_here` gave on every rank."""
    folder.mkdir()
    (folder / "commands.json").write_text(json.dumps(commands, default=str))
    with Fork([Path(__file__).with_name("start_ranks.py"), ranks, __file__, folder], folder) as fork:
        done = fork.finish(timeout=600)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    return {
        name: [SimpleNamespace(**torch.load(folder / f"{name}.{rank}")) for rank in range(ranks)] for name in commands
    }


def sample_here(arguments, out):
    """Run the command in this process, and return the evidence.

    `latents` has, for each model sampled, the floats that this rank would decode, by video. `held` is the share of
    each denoiser's weights that is in this rank's device memory afterwards, and `tokens` are the numbers of tokens
    that the blocks' feed-forward layers have seen.
    """
    seen = SimpleNamespace(
        latents=[], held={}, tokens=set(), loaded=set(), called=set(), types=set(), error=None, answer=None
    )
    earlier = []
    denoise, load, load_part = Sampler.denoise, DenoiserLoader.load, Parts.load

    def watched_load(loader, selection):
        assert not any(parameter() is not None for parameter in earlier), "The previous model has not been freed."
        live = load(loader, selection)
        earlier.extend(map(weakref.ref, live.model.parameters()))
        blocks = [block for model in live.models.values() for block in _blocks(model, live.adapter)]
        for module in (module for block in blocks for module in block.modules()):
            if type(module).__name__ == "FeedForward":
                module.register_forward_pre_hook(lambda _, inputs: seen.tokens.add(inputs[0].shape[1]))
        for name, model in live.models.items():
            model.register_forward_hook(lambda *_, name=name: seen.called.add(name))
        return live

    def watched_denoise(sampler, live, **options):
        latents = denoise(sampler, live, **options)
        seen.latents.append({index: one.tensor for index, one in latents.items()})
        seen.held = {name: _share_held(_blocks(model, live.adapter)) for name, model in live.models.items()}
        seen.types |= {type(value).__name__ for value in live.model.parameters()}
        return latents

    with (
        mock.patch.object(sampling, "run_job", _run_job_here),
        mock.patch.object(DenoiserLoader, "load", watched_load),
        mock.patch.object(Sampler, "denoise", watched_denoise),
        mock.patch.object(
            Parts, "load", lambda parts, name, *rest: seen.loaded.add(name) or load_part(parts, name, *rest)
        ),
        contextlib.redirect_stdout(io.StringIO()) as said,
    ):
        try:
            seen.answer = run_verbs.run("sample", [*map(str, arguments), f"--out={out}"])
        except UserError as error:
            seen.error = str(error)
    seen.said = said.getvalue()
    return seen


def _run_job_here(verb, config, config_dirs, processes, **arguments):
    return sample.run(config, **json.loads(json.dumps(arguments)))


def _blocks(model, adapter):
    return [module for module in model.modules() if type(module).__name__.removeprefix("FSDP") in adapter.blocks]


def _share_held(blocks):
    """The share of the blocks' bytes that this rank holds. FSDP keeps the rest of a model gathered."""
    parameters = {parameter for block in blocks for parameter in block.parameters()}
    local = [one.to_local() if isinstance(one, DTensor) else one for one in parameters if not one.is_meta]
    plain = [one for one in local if type(one) in (torch.Tensor, torch.nn.Parameter)]
    return sum(one.untyped_storage().nbytes() for one in plain) / sum(one.nbytes for one in parameters)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for name, arguments in json.loads((folder / "commands.json").read_text()).items():
        gc.freeze()
        torch.save(vars(sample_here(arguments, folder / name)), folder / f"{name}.{os.environ['RANK']}")
    torch.distributed.destroy_process_group()
