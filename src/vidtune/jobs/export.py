"""`vidtune export`, which is also how training ends."""

import shlex
from pathlib import Path

import torch

from vidtune import console, denoiser
from vidtune.activity import activity
from vidtune.config.schema import Config
from vidtune.data.memo import key_of
from vidtune.errors import UserError
from vidtune.exports import formats
from vidtune.exports.card import Source, model_card, source_of
from vidtune.exports.verify import TOLERANCE, relative_error, respond
from vidtune.files import atomic, set_aside
from vidtune.freeing import free_memory
from vidtune.jobs import resuming
from vidtune.memory.streaming import stream_blocks
from vidtune.models.adapter import Adapter
from vidtune.models.filling import CPU
from vidtune.models.synthetic import RandomParts
from vidtune.precision import DTYPES, Precision
from vidtune.runs import Run
from vidtune.training import checkpoints
from vidtune.training.checkpoints import Checkpoint


def run(config: Config, checkpoint: str, format: str | None, out: str, weights: str | None = None) -> dict[str, object]:
    """`checkpoint` may be a run folder, for its newest whole checkpoint."""
    saved = checkpoints.named(Path(checkpoint))
    export(config, open_base(config, saved), saved, format, Path(out), weights)
    return {"out": out, "step": saved.step}


def open_base(config: Config, checkpoint: Checkpoint) -> Adapter:
    """The model that the checkpoint was trained from."""
    adapter = resuming.open_base(config.model, checkpoint)
    resuming.identify_base(adapter, checkpoint)
    return adapter


def export_last(config: Config, adapter: Adapter, run: Run) -> None:
    """Writes `export/`. One that is there from an earlier step is moved aside."""
    checkpoint, out = Checkpoint.open(run.checkpoints[-1]), run.export_dir
    try:
        if out.exists():
            if (earlier := source_of(out)) == _source(checkpoint, None):
                return console.say(f"Step {checkpoint.step} is already exported to {out}")
            moved = set_aside(out, f"export-step-{earlier.step:08d}" if earlier else "export-earlier")
            console.say(f"The earlier export is kept as {moved}")
        export(config, adapter, checkpoint, None, out)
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
) -> tuple[formats.Format, str]:
    """Nothing appears at `out` until it has been reloaded and found equal to the trained model."""
    chosen = formats.choose(name, adapter, checkpoint.selection(weights))
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists, and is kept. Give a new folder with --out.")
    with atomic(out, durable=True) as draft:
        draft.mkdir()
        chosen.write(draft)
        checked = _verify(chosen, draft, device)
        card = model_card(config, chosen, _source(checkpoint, weights), chosen.usage(".", _dtype(config)), checked)
        (draft / "README.md").write_text(card, encoding="utf-8")
    return chosen, checked


def _source(checkpoint: Checkpoint, weights: str | None) -> Source:
    stem = checkpoint.stem_for(weights)
    return Source(
        checkpoint.step, stem, key_of([value for name, value in checkpoint.sums.items() if name.startswith(stem)])
    )


def _dtype(config: Config) -> torch.dtype:
    return torch.float32 if config.model.weights == "miniature" else DTYPES[config.model.native.dtype]


def export(
    config: Config, adapter: Adapter, checkpoint: Checkpoint, name: str | None, out: Path, weights: str | None = None
) -> None:
    activity.note(f"exporting step {checkpoint.step}")
    chosen, checked = write_export(config, adapter, checkpoint, name, out, weights)
    dtype, averaged = _dtype(config), "the EMA of " * (checkpoint.stem_for(weights) == checkpoints.EMA)
    console.say(f"Exported {averaged}step {checkpoint.step} to {out}\n{checked}")
    if isinstance(adapter.parts, RandomParts) and not isinstance(chosen, formats.Pipeline):
        command = f"vidtune export {shlex.quote(str(checkpoint.folder.parents[1]))} --format merged"
        console.say(f"Its base has random weights that are stored nowhere. For a pipeline that loads:\n\n    {command}")
    else:
        console.say("Load it with:\n\n" + "\n".join(f"    {line}" for line in chosen.usage(str(out), dtype)))


def _verify(chosen: formats.Format, folder: Path, device: torch.device | None) -> str:
    """In fp32, a block at a time, so that the check is as sharp and as light for 14B as for a miniature."""
    # The stock loader of single files builds the whole model, which only the host may have room for.
    cuda = torch.cuda.is_available() and not isinstance(chosen, formats.ComfyModel)
    adapter, device = chosen.adapter, device or (torch.device("cuda") if cuda else CPU)
    trained = denoiser.Draft(adapter, chosen.trained, Precision())
    stream_blocks(trained.model, trained.blocks, trained.value, device)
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
