"""Fine-tune video diffusion models. Only the names in `__all__` are public."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vidtune.api import Plan, load_runs, plan, train
    from vidtune.config.compose import compose
    from vidtune.errors import UserError
    from vidtune.export.lora import load_lora
    from vidtune.models.adapter import Adapter, Group, TokenPlan
    from vidtune.objectives import EDM, FlowMatching, Objective, VPrediction
    from vidtune.runs.folder import Run
    from vidtune.types import Bucket, Clip, Geometry

__all__ = [
    "EDM",
    "Adapter",
    "Bucket",
    "Clip",
    "FlowMatching",
    "Geometry",
    "Group",
    "Objective",
    "Plan",
    "Run",
    "TokenPlan",
    "UserError",
    "VPrediction",
    "compose",
    "load_lora",
    "load_runs",
    "plan",
    "train",
]

# Imported on use: the command line must answer without loading torch.
_MODULES = {
    "api": ("Plan", "load_runs", "plan", "train"),
    "config.compose": ("compose",),
    "errors": ("UserError",),
    "export.lora": ("load_lora",),
    "models.adapter": ("Adapter", "Group", "TokenPlan"),
    "objectives": ("EDM", "FlowMatching", "Objective", "VPrediction"),
    "runs.folder": ("Run",),
    "types": ("Bucket", "Clip", "Geometry"),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"vidtune.{module}"), name)
    raise AttributeError(f"module 'vidtune' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
