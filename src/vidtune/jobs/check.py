"""`vidtune check`: compares a model's adapter with its stock diffusers pipeline, on the CPU."""

import copy
import dataclasses

from vidtune.config.schema import Config, ModelConfig
from vidtune.errors import UserError
from vidtune.evaluation.adapter_check import compare_with_pipeline
from vidtune.loading.parts import bundled
from vidtune.loading.pretrained import is_downloaded
from vidtune.models.encoders import ModelEncoder
from vidtune.models.factory import open_adapter
from vidtune.models.sources import uses_preset_weights
from vidtune.utils import console
from vidtune.utils.modules import CPU


def run(config: Config) -> dict[str, object]:
    """Print a table of the comparisons, and return the fields that `--json` prints. Raise `UserError` if one fails."""
    config = copy.deepcopy(config)
    # Training and the pipeline would draw different conditioning noise, so it is turned off and is not compared.
    config.train.condition_noise = 0.0
    _use_miniature_unless_downloaded(config.model)
    adapter = open_adapter(config.model)
    console.say(f"Checking {config.model.adapter} against {adapter.pipeline_class().__name__} on {adapter.parts}")
    only = adapter.geometry().only
    if only:
        console.say(f"This model takes only {only} clips. At full size, encoding one on the CPU takes many minutes.")

    findings = compare_with_pipeline(ModelEncoder.create(adapter, config, CPU))
    rows = [
        (finding.bucket, finding.subject, f"{finding.error:.1e}", "ok" if finding.passed else "DIFFERS")
        for finding in findings
    ]
    console.table(("clip (F×H×W)", "compared", "error", ""), rows)
    failed = dict.fromkeys(finding.subject for finding in findings if not finding.passed)
    if failed:
        raise UserError(f"The adapter does not match its stock pipeline. Failed: {', '.join(failed)}.")
    console.say("Passed: training gives the denoiser the pipeline's inputs, and its target recovers the latents.")
    return {"weights": str(adapter.parts), "findings": [dataclasses.asdict(finding) for finding in findings]}


def _encoders_are_here(model: ModelConfig) -> bool:
    """Return whether the preset is downloaded, or else `model.components` gives every encoder that is not."""
    repository = str(model.path)
    if "vae" not in model.components:
        return is_downloaded(repository, "vae")
    encoders = [name for name in bundled("architecture", model.architecture)["parts"] if "encoder" in name]
    return all(name in model.components or is_downloaded(repository, name) for name in encoders)


def _use_miniature_unless_downloaded(model: ModelConfig) -> None:
    """Switch a preset to its miniature if its weights are not here, so that a check does not start a large download."""
    is_preset = model.weights == "pretrained" and model.miniature and uses_preset_weights(model)
    if not is_preset or _encoders_are_here(model):
        return
    console.say(f"{model.path} is not downloaded, so its miniature stands in. It has the same classes.")
    if model.components or model.loras:
        open_adapter(dataclasses.replace(model, weights="random"))  # This refuses a file that does not fit the preset.
        console.say("model.components and model.loras fit the preset, but not its miniature, so they are left out.")
    model.weights, model.components, model.loras = "miniature", {}, []
