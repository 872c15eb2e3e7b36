"""`vidtune export`: writes a checkpoint as files that diffusers or ComfyUI can load."""

from collections.abc import Sequence
from pathlib import Path

from vidtune.checkpoint.format import Checkpoint, open_checkpoint
from vidtune.checkpoint.resume import open_verified_base
from vidtune.config.schema import Config
from vidtune.denoiser.experts import base_weights
from vidtune.denoiser.precision import DTYPES
from vidtune.errors import UserError
from vidtune.export.contents import find_damage, read_source
from vidtune.export.conversion import write_untrained
from vidtune.export.exporter import export_weights, set_aside_export
from vidtune.export.formats import choose_format
from vidtune.export.trained import TrainedWeights
from vidtune.jobs.rank_cost import measure_rank_cost
from vidtune.runs.folder import Run
from vidtune.utils import console
from vidtune.utils.outputs import Output, is_vacant


def run(
    config: Config,
    checkpoint: str,
    format: str | None,
    out: str,
    weights: str | None = None,
    averaged_with: Sequence[str] = (),
    strength: float | None = None,
    rank: int | None = None,
    dtype: str | None = None,
) -> dict[str, object]:
    """Export a checkpoint to the folder `out`, and return the fields that `--json` prints.

    `checkpoint` may be a run folder, which stands for its newest complete checkpoint. `averaged_with` are other
    checkpoints of the same run. The remaining arguments are the values of the flags of those names, or None for their
    defaults. `out` must be new or empty, unless it is the run's own `export/` and is damaged.
    """
    flags = {"--weights": weights, "--strength": strength, "--rank": rank, "--dtype": dtype, "Averaging": averaged_with}
    for flag, value in flags.items():
        if format == "base" and value:
            raise UserError(f"{flag} has no effect with --format base, which writes nothing trained. Remove it.")
    opened = {one.step: one for one in (open_checkpoint(Path(path)) for path in (*averaged_with, checkpoint))}
    checkpoints = [opened[step] for step in sorted(opened)]
    saved, folder = checkpoints[-1], Path(out)
    damage = _damage_of_own_export(config, saved, folder)
    if not damage:
        Output(folder, "--out").require_new_folder()
    adapter = open_verified_base(config, saved)
    answer: dict[str, object] = {"out": out, "step": saved.step}
    if damage:
        set_aside_export(folder, damage=damage)
    if format == "base":
        write_untrained(adapter, "merged", folder)
        console.say(f"Wrote the base model, without anything that the run trained, to {out}")
        return answer

    each = [TrainedWeights.of(one, weights) for one in checkpoints]
    choose_format(format, adapter, each[-1].selection)  # This refuses a format before anything is computed.
    base = base_weights(adapter)
    trained = TrainedWeights.combined(each, base, 1.0 if strength is None else strength)
    if len(each) > 1:
        answer["averaged_steps"] = list(trained.steps)
    if rank is not None:
        smaller = trained.at_rank(rank, base)
        cost = measure_rank_cost(config, adapter, trained.selection, smaller.selection)
        trained = smaller.with_note(cost.describe() if cost else "What that costs in held-out loss was not measured.")
        answer["held_out_loss"] = cost._asdict() if cost else None
    export_weights(config, adapter, trained, format, folder, saved.folder.parents[1], DTYPES[dtype] if dtype else None)
    return answer


def _damage_of_own_export(config: Config, checkpoint: Checkpoint, folder: Path) -> str | None:
    """If `folder` is the `export/` that the checkpoint's run wrote, return what is wrong with the files in it."""
    run = Run(folder.parent)
    if folder != run.export_dir or checkpoint.folder.parent != run.checkpoint_dir or is_vacant(folder):
        return None
    return find_damage(folder) if config.run.export or read_source(folder) else None
