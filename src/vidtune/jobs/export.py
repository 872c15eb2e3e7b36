"""`vidtune export`: writes a checkpoint as files that diffusers or ComfyUI can load."""

from pathlib import Path

from vidtune.checkpoint.format import Checkpoint, open_checkpoint
from vidtune.checkpoint.resume import open_verified_base
from vidtune.config.schema import Config
from vidtune.errors import UserError
from vidtune.export.contents import find_damage, read_source
from vidtune.export.conversion import write_untrained
from vidtune.export.exporter import export_checkpoint, set_aside_export
from vidtune.runs.folder import Run
from vidtune.utils import console
from vidtune.utils.outputs import Output, is_vacant


def run(config: Config, checkpoint: str, format: str | None, out: str, weights: str | None = None) -> dict[str, object]:
    """Export a checkpoint to the folder `out`, and return the fields that `--json` prints.

    `checkpoint` may be a run folder, which stands for its newest complete checkpoint. `format` and `weights` are the
    values of the flags of those names, or None for their defaults. `out` must be new or empty, unless it is the run's
    own `export/` and is damaged.
    """
    if format == "base" and weights:
        raise UserError("--weights has no effect with --format base, which writes nothing trained. Remove it.")
    saved = open_checkpoint(Path(checkpoint))
    folder = Path(out)
    damage = _damage_of_own_export(config, saved, folder)
    if not damage:
        Output(folder, "--out").require_new_folder()
    adapter = open_verified_base(config, saved)
    if damage:
        set_aside_export(folder, damage=damage)
    if format == "base":
        write_untrained(adapter, "merged", folder)
        console.say(f"Wrote the base model, without anything that the run trained, to {out}")
    else:
        export_checkpoint(config, adapter, saved, format, folder, weights)
    return {"out": out, "step": saved.step}


def _damage_of_own_export(config: Config, checkpoint: Checkpoint, folder: Path) -> str | None:
    """If `folder` is the `export/` that the checkpoint's run wrote, return what is wrong with the files in it."""
    run = Run(folder.parent)
    if folder != run.export_dir or checkpoint.folder.parent != run.checkpoint_dir or is_vacant(folder):
        return None
    return find_damage(folder) if config.run.export or read_source(folder) else None
