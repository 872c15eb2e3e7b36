"""Compares a reloaded export with the trained model, on one input."""

import shlex
from pathlib import Path

import torch
from torch import nn

from vidtune.checkpoint.format import EMA, Checkpoint
from vidtune.config.schema import Config
from vidtune.data.cache import stable_hash
from vidtune.denoiser.build import MetaDenoiser
from vidtune.denoiser.precision import DTYPES, Precision
from vidtune.errors import UserError
from vidtune.export.formats import ComfyModel, Format, Pipeline, choose_format
from vidtune.export.model_card import ExportSource, model_card, source_of
from vidtune.loading.random_weights import RandomParts
from vidtune.memory.block_swap import load_blocks_on_demand
from vidtune.models.adapter import Adapter
from vidtune.runs.folder import Run
from vidtune.utils import console, randomness
from vidtune.utils.console import activity
from vidtune.utils.files import atomic, set_aside
from vidtune.utils.host_memory import free_memory
from vidtune.utils.modules import CPU, relative_error

# The largest relative error that fp32 rounding explains.
TOLERANCE = 1e-4


@torch.no_grad()
def respond(model: nn.Module, adapter: Adapter, device: torch.device) -> torch.Tensor:
    """The prediction for a fixed random sample of the smallest legal size."""
    generator, objective = randomness.generator("export"), adapter.objective()
    geometry = adapter.geometry()
    # Where only the full size is legal, one frame of it still runs every layer, and does not take a CPU hours.
    shapes = adapter.shapes(
        geometry.only._replace(frames=geometry.min_frames) if geometry.only else geometry.smallest()
    )
    sample = {name: torch.randn(1, *shape, generator=generator) for name, shape in shapes.items()}
    noisy = adapter.clean_latents(sample, generator).to(device)
    timestep = torch.tensor([objective.timestep(sum(objective.bounds) / 2)], device=device)
    inputs = adapter.denoiser_inputs(noisy, timestep, {name: t.to(device) for name, t in sample.items()}, torch.float32)
    # TF32 convolutions would use up the whole tolerance.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return adapter.predict(model.eval(), inputs, noisy.shape).float().cpu()


def export_last(config: Config, adapter: Adapter, run: Run) -> None:
    """Writes `export/`. One that is there from an earlier step is moved aside."""
    checkpoint, out = Checkpoint.open(run.checkpoints[-1]), run.export_dir
    try:
        if out.exists():
            if (earlier := source_of(out)) == _source(checkpoint, None):
                return console.say(f"Step {checkpoint.step} is already exported to {out}")
            moved = set_aside(out, f"export-step-{earlier.step:08d}" if earlier else "export-earlier")
            console.say(f"The earlier export is kept as {moved}")
        export_checkpoint(config, adapter, checkpoint, None, out)
    except Exception as error:
        error.add_note(f"Training is complete and saved. To export it: vidtune export {shlex.quote(str(run.dir))}")
        raise


def write_export(
    config: Config,
    adapter: Adapter,
    checkpoint: Checkpoint,
    name: str | None,
    out: Path,
    weights: str | None = None,
    device: torch.device | None = None,
) -> tuple[Format, str]:
    """Nothing appears at `out` until it has been reloaded and found equal to the trained model."""
    chosen = choose_format(name, adapter, checkpoint.selection(weights))
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists, and is kept. Give a new folder with --out.")
    with atomic(out, durable=True) as draft:
        draft.mkdir()
        chosen.write(draft)
        checked = _verify(chosen, draft, device)
        card = model_card(config, chosen, _source(checkpoint, weights), chosen.usage(".", _dtype(config)), checked)
        (draft / "README.md").write_text(card, encoding="utf-8")
    return chosen, checked


def _source(checkpoint: Checkpoint, weights: str | None) -> ExportSource:
    stem = checkpoint.stem_for(weights)
    return ExportSource(
        checkpoint.step, stem, stable_hash([value for name, value in checkpoint.sums.items() if name.startswith(stem)])
    )


def _dtype(config: Config) -> torch.dtype:
    return torch.float32 if config.model.weights == "miniature" else DTYPES[config.model.native.dtype]


def export_checkpoint(
    config: Config, adapter: Adapter, checkpoint: Checkpoint, name: str | None, out: Path, weights: str | None = None
) -> None:
    activity.note(f"exporting step {checkpoint.step}")
    chosen, checked = write_export(config, adapter, checkpoint, name, out, weights)
    dtype, averaged = _dtype(config), "the EMA of " * (checkpoint.stem_for(weights) == EMA)
    console.say(f"Exported {averaged}step {checkpoint.step} to {out}\n{checked}")
    if isinstance(adapter.parts, RandomParts) and not isinstance(chosen, Pipeline):
        command = f"vidtune export {shlex.quote(str(checkpoint.folder.parents[1]))} --format merged"
        console.say(f"Its base has random weights that are stored nowhere. For a pipeline that loads:\n\n    {command}")
    else:
        console.say("Load it with:\n\n" + "\n".join(f"    {line}" for line in chosen.usage(str(out), dtype)))


def _verify(chosen: Format, folder: Path, device: torch.device | None) -> str:
    """In fp32, a block at a time, so that the check is as sharp and as light for 14B as for a miniature."""
    # The stock loader of single files builds the whole model, which only the host may have room for.
    cuda = torch.cuda.is_available() and not isinstance(chosen, ComfyModel)
    adapter, device = chosen.adapter, device or (torch.device("cuda") if cuda else CPU)
    trained = MetaDenoiser(adapter, chosen.trained, Precision())
    load_blocks_on_demand(trained.model, trained.blocks, trained.value, device)
    expected = respond(trained.model, adapter, device)
    del trained
    free_memory()
    error = relative_error(respond(chosen.reload(folder, device), adapter, device), expected)
    if not error <= TOLERANCE:
        raise UserError(
            f"The export, reloaded, differs from the trained model by {error:.1e}, so it was not kept.\n"
            "No checkpoint is affected. Try `vidtune export` with --format merged."
        )
    return f"Reloaded, it matches the trained model to a relative error of {error:.0e}."
