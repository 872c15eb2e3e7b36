"""Fine-tune video diffusion models.

Only the names in `__all__` are public. They serve four purposes:

- To run jobs and use their results: `compose`, `Config`, `plan`, `Plan`, `train`, `Run`, `sample`, `evaluate`,
  `load_runs`, `Report`, `load_lora` and `UserError`. See docs/python.md.
- To load EasyAnimate V3, which diffusers lacks: `EasyAnimateV3Pipeline` and `EasyAnimateV3Transformer`. To sample
  EasyAnimate Control, whose pipeline in diffusers does not run: `EasyAnimateControlPipeline`.
- To plug in a method of your own: `Loss`, `NoiseSampler`, `Callback`, `Metric`, `Logger` and the types in their
  signatures. See docs/extending.md.
- To add a model family: `Adapter`, `Objective` and the types in their signatures. See docs/adding-a-model.md.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vidtune.api import Plan, evaluate, load_runs, plan, sample, train
    from vidtune.config.compose import compose
    from vidtune.config.schema import Config
    from vidtune.denoiser.loss import Loss, LossBatch
    from vidtune.errors import UserError
    from vidtune.evaluation.sample_metrics import Metric
    from vidtune.evaluation.validator import ValidationResult
    from vidtune.export.lora import load_lora
    from vidtune.loading.parts import Parts
    from vidtune.models.adapter import Adapter, Encoders, Group, TokenPlan
    from vidtune.models.easyanimate_control import EasyAnimateControlPipeline
    from vidtune.models.easyanimate_v3.pipeline import EasyAnimateV3Pipeline
    from vidtune.models.easyanimate_v3.transformer import EasyAnimateV3Transformer
    from vidtune.objectives import EDM, FlowMatching, Mix, NoiseSampler, Objective, VPrediction
    from vidtune.reporting.report import Report
    from vidtune.runs.folder import Run
    from vidtune.runs.records import SampleVideo
    from vidtune.training.callbacks import Callback, StepOutput, TrainingContext
    from vidtune.training.loggers.base import Logger
    from vidtune.types import Bucket, Clip, Geometry, Input, Shapes, Tensors

__all__ = [
    "EDM",
    "Adapter",
    "Bucket",
    "Callback",
    "Clip",
    "Config",
    "EasyAnimateControlPipeline",
    "EasyAnimateV3Pipeline",
    "EasyAnimateV3Transformer",
    "Encoders",
    "FlowMatching",
    "Geometry",
    "Group",
    "Input",
    "Logger",
    "Loss",
    "LossBatch",
    "Metric",
    "Mix",
    "NoiseSampler",
    "Objective",
    "Parts",
    "Plan",
    "Report",
    "Run",
    "SampleVideo",
    "Shapes",
    "StepOutput",
    "Tensors",
    "TokenPlan",
    "TrainingContext",
    "UserError",
    "VPrediction",
    "ValidationResult",
    "compose",
    "evaluate",
    "load_lora",
    "load_runs",
    "plan",
    "sample",
    "train",
]

# The module that defines each public name. It is imported on first use, so that the command line can start
# without loading torch.
_MODULES = {
    "api": ("Plan", "evaluate", "load_runs", "plan", "sample", "train"),
    "config.compose": ("compose",),
    "config.schema": ("Config",),
    "denoiser.loss": ("Loss", "LossBatch"),
    "errors": ("UserError",),
    "evaluation.sample_metrics": ("Metric",),
    "evaluation.validator": ("ValidationResult",),
    "export.lora": ("load_lora",),
    "loading.parts": ("Parts",),
    "models.adapter": ("Adapter", "Encoders", "Group", "TokenPlan"),
    "models.easyanimate_control": ("EasyAnimateControlPipeline",),
    "models.easyanimate_v3.pipeline": ("EasyAnimateV3Pipeline",),
    "models.easyanimate_v3.transformer": ("EasyAnimateV3Transformer",),
    "objectives": ("EDM", "FlowMatching", "Mix", "NoiseSampler", "Objective", "VPrediction"),
    "reporting.report": ("Report",),
    "runs.folder": ("Run",),
    "runs.records": ("SampleVideo",),
    "training.callbacks": ("Callback", "StepOutput", "TrainingContext"),
    "training.loggers.base": ("Logger",),
    "types": ("Bucket", "Clip", "Geometry", "Input", "Shapes", "Tensors"),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"vidtune.{module}"), name)
    raise AttributeError(f"module 'vidtune' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
