"""`vidtune check`."""

import copy
import dataclasses

from vidtune.config.schema import Config, ModelConfig
from vidtune.errors import UserError
from vidtune.evaluation.adapter_check import prove
from vidtune.loading.pretrained import is_downloaded
from vidtune.models.encoders import ModelEncoder
from vidtune.models.factory import open_adapter, uses_preset_weights
from vidtune.utils import console
from vidtune.utils.modules import CPU


def run(config: Config) -> dict[str, object]:
    config = copy.deepcopy(config)
    # The two sides would draw different noise, so its strength is the one thing that is not compared.
    config.train.condition_noise = 0.0
    _prefer_what_is_here(config.model)
    adapter = open_adapter(config.model)
    console.say(f"Checking {config.model.adapter} against {adapter.pipeline_class().__name__} on {adapter.parts}")
    if only := adapter.geometry().only:
        console.say(f"This model takes only {only} clips. At full size, encoding one on the CPU takes many minutes.")
    findings = prove(ModelEncoder(adapter, config, CPU))
    rows = [(f.bucket, f.subject, f"{f.error:.1e}", "ok" if f.passed else "DIFFERS") for f in findings]
    console.table(("clip (F×H×W)", "compared", "error", ""), rows)
    if failed := dict.fromkeys(finding.subject for finding in findings if not finding.passed):
        raise UserError(f"The adapter does not train what its pipeline samples. Failed: {', '.join(failed)}.")
    console.say("Passed: training feeds the denoiser what the pipeline does, and its target leads back to the clip.")
    return {"weights": str(adapter.parts), "findings": [dataclasses.asdict(finding) for finding in findings]}


def _prefer_what_is_here(model: ModelConfig) -> None:
    """A check should take seconds, not a download of a preset's encoders."""
    preset = model.weights == "pretrained" and model.miniature and uses_preset_weights(model)
    if preset and not is_downloaded(str(model.path), "vae"):
        console.say(f"{model.path} is not downloaded, so its miniature stands in. It has the same classes.")
        model.weights = "miniature"
