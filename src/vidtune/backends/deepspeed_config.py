"""DeepSpeed's JSON, generated from the strategy and the precision."""

from typing import Any

import torch

from vidtune.config.schema import Config
from vidtune.errors import UserError, require_choice
from vidtune.precision import Precision

# Settings that another key of ours decides, with that key.
_OURS = {
    "train_batch_size": "train.batch_size",
    "train_micro_batch_size_per_gpu": "train.micro_batch",
    "gradient_accumulation_steps": "train.batch_size",
    "managed_gradient_accumulation": "train.batch_size",
    "gradient_clipping": "optim.max_grad_norm",
    "optimizer": "optim",
    "scheduler": "optim.schedule",
    "activation_checkpointing": "memory.checkpointing",
    **dict.fromkeys(("fp16", "bf16", "amp", "torch_autocast.enabled", "torch_autocast.dtype"), "precision"),
    **dict.fromkeys(("zero_optimization.stage", "zero_force_ds_cpu_optimizer"), "strategy"),
    "zero_optimization.offload_optimizer.device": "strategy",
    "zero_optimization.offload_param.device": "strategy",
}
# The top-level keys that are left to the user. DeepSpeed would ignore one that it does not know.
_THEIRS = (
    *("zero_optimization", "torch_autocast", "aio", "data_types", "communication_data_type", "comms_logger"),
    *("prescale_gradients", "gradient_predivide_factor", "flops_profiler", "steps_per_print", "dump_state"),
    *("wall_clock_breakdown", "memory_breakdown"),
)


def generate(config: Config, precision: Precision, cuda: bool) -> dict[str, Any]:
    strategy = config.strategy
    zero: dict[str, Any] = {"stage": strategy.stage, "overlap_comm": cuda, "reduce_bucket_size": 50_000_000}
    if strategy.offload:
        where = {"device": "nvme", "nvme_path": strategy.nvme_path} if strategy.nvme_path else {"device": "cpu"}
        zero["offload_optimizer"] = where | {"pin_memory": cuda}
        if strategy.stage == 3:
            zero["offload_param"] = where | {"pin_memory": cuda}
    generated: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": config.train.micro_batch,
        # The number of micro-batches varies with the buckets, so the loop marks the end of each step itself.
        "gradient_accumulation_steps": 1,
        "gradient_clipping": config.optim.max_grad_norm,
        "zero_optimization": zero,
        # PyTorch's fused AdamW runs on the host too, and needs no compiler.
        "zero_force_ds_cpu_optimizer": False,
    }
    if precision.compute != torch.float32:
        # The bf16 and fp16 sections would cast every parameter, the trainable and keep-in-fp32 ones included.
        dtype = str(precision.compute).removeprefix("torch.")
        generated["torch_autocast"] = {"enabled": True, "dtype": dtype, "lower_precision_safe_modules": []}
    return _overlay(generated, strategy.deepspeed, "")


def _overlay(generated: dict[str, Any], overrides: dict[str, Any], prefix: str) -> dict[str, Any]:
    merged = dict(generated)
    for key, value in overrides.items():
        path = prefix + key
        if path in _OURS:
            raise UserError(f"strategy.deepspeed.{path} conflicts with {_OURS[path]}, which sets it. Use that instead.")
        if not prefix:
            require_choice("strategy.deepspeed", key, _THEIRS)
        if any(name.startswith(f"{path}.") for name in _OURS) and not (key in generated and isinstance(value, dict)):
            raise UserError(f"strategy.deepspeed.{path}={value} does not apply to this strategy and precision.")
        merged[key] = _overlay(generated.get(key, {}), value, f"{path}.") if isinstance(value, dict) else value
    return merged
