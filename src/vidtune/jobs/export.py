"""`vidtune export`, which is also how training ends."""

from pathlib import Path

from vidtune.checkpoint.format import open_checkpoint
from vidtune.checkpoint.resume import open_verified_base
from vidtune.config.schema import Config
from vidtune.export.exporter import export_checkpoint


def run(config: Config, checkpoint: str, format: str | None, out: str, weights: str | None = None) -> dict[str, object]:
    """`checkpoint` may be a run folder, for its newest whole checkpoint."""
    saved = open_checkpoint(Path(checkpoint))
    export_checkpoint(config, open_verified_base(config, saved), saved, format, Path(out), weights)
    return {"out": out, "step": saved.step}
