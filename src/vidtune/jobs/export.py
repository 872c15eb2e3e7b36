"""`vidtune export`, which is also how training ends."""

import dataclasses
import shlex
from pathlib import Path

import torch

from vidtune import console, denoiser
from vidtune.config.schema import Config
from vidtune.errors import UserError
from vidtune.exports import formats
from vidtune.exports.card import model_card
from vidtune.exports.verify import TOLERANCE, relative_error, respond
from vidtune.files import atomic
from vidtune.freeing import free_memory
from vidtune.memory.streaming import stream_blocks
from vidtune.models.adapter import Adapter
from vidtune.models.opening import open_adapter
from vidtune.models.parts import CPU
from vidtune.models.synthetic import RandomParts
from vidtune.precision import DTYPES, Precision
from vidtune.training.checkpoints import Checkpoint


def run(config: Config, checkpoint: str, format: str | None, out: str) -> dict[str, object]:
    saved = Checkpoint.open(Path(checkpoint))
    adapter = open_adapter(dataclasses.replace(config.model, revision=saved.commit))
    export(config, adapter, saved, format, Path(out))
    return {"out": out, "step": saved.step}


def export(config: Config, adapter: Adapter, checkpoint: Checkpoint, name: str | None, out: Path) -> None:
    """Nothing appears at `out` until it has been reloaded and found equal to the trained model."""
    chosen = formats.choose(name, adapter, checkpoint.selection())
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists, and is kept. Give a new folder with --out.")
    dtype = torch.float32 if config.model.weights == "miniature" else DTYPES[config.model.native.dtype]
    with atomic(out) as draft:
        draft.mkdir()
        chosen.write(draft)
        checked = _verify(chosen, draft)
        card = model_card(config, chosen, checkpoint.step, chosen.usage(".", dtype), checked)
        (draft / "README.md").write_text(card, encoding="utf-8")
    console.say(f"Exported step {checkpoint.step} to {out}\n{checked}")
    if isinstance(adapter.parts, RandomParts) and not isinstance(chosen, formats.Pipeline):
        command = f"vidtune export {shlex.quote(str(checkpoint.folder.parents[1]))} --format merged"
        console.say(f"Its base has random weights that are stored nowhere. For a pipeline that loads:\n\n    {command}")
    else:
        console.say("Load it with:\n\n" + "\n".join(f"    {line}" for line in chosen.usage(str(out), dtype)))


def _verify(chosen: formats.Format, folder: Path) -> str:
    """In fp32, a block at a time, so that the check is as sharp and as light for 14B as for a miniature."""
    # The stock loader of single files builds the whole model, which only the host may have room for.
    cuda = torch.cuda.is_available() and not isinstance(chosen, formats.ComfyModel)
    adapter, device = chosen.adapter, torch.device("cuda") if cuda else CPU
    trained = denoiser.Draft(adapter, chosen.trained, Precision())
    stream_blocks(trained.model, trained.blocks, trained.value, device)
    expected = respond(trained.model, adapter, device)
    del trained
    free_memory()
    error = relative_error(respond(chosen.reload(folder, device), adapter, device), expected)
    if not error <= TOLERANCE:
        raise UserError(
            f"The export, reloaded, differs from the trained model by {error:.1e}, so it was not kept.\n"
            "The checkpoint is intact. Try `vidtune export` with --format merged."
        )
    return f"Reloaded, it matches the trained model to a relative error of {error:.0e}."
