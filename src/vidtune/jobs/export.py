"""`vidtune export`: writes a checkpoint as files that diffusers or ComfyUI can load."""

from pathlib import Path

from vidtune.checkpoint.format import open_checkpoint
from vidtune.checkpoint.resume import open_verified_base
from vidtune.config.schema import Config
from vidtune.export.exporter import export_checkpoint


def run(config: Config, checkpoint: str, format: str | None, out: str, weights: str | None = None) -> dict[str, object]:
    """Export a checkpoint to the folder `out`, and return the fields that `--json` prints.

    `checkpoint` may be a run folder, which stands for its newest complete checkpoint. `format` and `weights` are the
    values of the flags of those names, or None for their defaults.
    """
    saved = open_checkpoint(Path(checkpoint))
    adapter = open_verified_base(config, saved)
    export_checkpoint(config, adapter, saved, format, Path(out), weights)
    return {"out": out, "step": saved.step}
