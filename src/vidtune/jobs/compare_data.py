"""Says whether a finished run's dataset has changed. The training command runs this when it has nothing to train."""

from pathlib import Path

from vidtune.config.schema import Config
from vidtune.config.validate_data import datasets
from vidtune.data.fingerprint import fingerprint_names, summarize_contents
from vidtune.data.inputs import with_loss_mask
from vidtune.data.sources import Decoder, open_source
from vidtune.errors import UserError
from vidtune.runs.folder import Run
from vidtune.types import Input
from vidtune.utils import console
from vidtune.utils.files import read_json


def run(config: Config) -> None:
    """Warn if the data that `config` names is not what the run in `config.run.dir` last trained on."""
    try:
        change = _describe_change(Run(Path(str(config.run.dir))), config)
    except (UserError, OSError) as error:
        cause = str(error).partition("\n")[0]
        console.say(f"Whether its dataset has changed could not be checked: {cause}")
        return
    if change:
        console.warn(
            f"the dataset has changed since this run trained: {change}.\n"
            "To train on it as it is now, raise train.steps to go on from these weights, or choose a new run.dir."
        )


def _describe_change(finished: Run, config: Config) -> str | None:
    then = finished.result.get("dataset") or {}
    inputs = with_loss_mask({name: Input(kind, name) for name, kind in then.get("inputs", {}).items()})
    sources = [open_source(data, Decoder(data.encoding), inputs) for data, _ in datasets(config.data)]
    if then:
        now = summarize_contents(sources)
        if now["files"] != then["files"]:
            return f"it had {then['files']} clips or shards, and has {now['files']}"
        return "some files or captions differ" if now["contents"] != then["contents"] else None
    # The runs of earlier versions recorded only the number of clips and the first names, in their checkpoints.
    for checkpoint in finished.checkpoints[-1:]:
        if read_json(checkpoint / "state.json").get("dataset") != fingerprint_names(sources):
            return "files have been added, removed or renamed"
    return None
