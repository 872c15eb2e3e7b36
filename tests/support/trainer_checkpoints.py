"""Has DeepSpeed and torch.distributed.checkpoint write a state dict as other trainers do, on real ranks.

Starting the ranks costs far more than a checkpoint does, so ask for all that a test file needs in one call.
"""

import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn

from forking import Fork


@dataclass
class Shards:
    """One checkpoint to write. Its weights are `state`, except that ZeRO in bf16 rounds some of them.

    Attributes:
        strategy: "zero1", "zero2", "zero3" or "fsdp".
        folder: The checkpoint's folder, which is the parent of the shards' folder.
        state: The trainer's state dict, with any prefix such as `pipe.dit.`. Names that share a tensor are tied.
        tag: The name of ZeRO's folder of shards. Lightning's is "checkpoint", and Accelerate's "pytorch_model".
            FSDP's are named as Accelerate names them, and the model's tensors have its prefix `model.`.
        frozen: The names of the parameters that do not train.
        buffers: The names that are buffers.
        exclude_frozen: Whether DeepSpeed leaves the frozen parameters out.
        config: Entries to add to DeepSpeed's config, and `zero` those for its `zero_optimization`.
    """

    strategy: str
    folder: Path
    state: dict
    tag: str = "global_step1"
    frozen: tuple = ()
    buffers: tuple = ()
    exclude_frozen: bool = False
    config: dict = field(default_factory=dict)
    zero: dict = field(default_factory=dict)


def write_checkpoints(checkpoints, scratch, ranks=2):
    """Write all the `Shards` in one launch. `scratch` is any existing folder."""
    request = scratch / "checkpoints_to_write.pt"
    torch.save([vars(checkpoint) for checkpoint in checkpoints], request)
    with Fork([Path(__file__).with_name("start_ranks.py"), ranks, __file__, request], scratch) as fork:
        done = fork.finish()
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    request.unlink()


def _build_module(shards):
    """Return a tree of empty modules whose state dict is the given one."""
    root = nn.Module()
    parameters = {}
    for name, tensor in shards.state.items():
        *path, leaf = name.split(".")
        module = root
        for child in path:
            if not hasattr(module, child):
                module.add_module(child, nn.Module())
            module = getattr(module, child)
        if name in shards.buffers or not tensor.is_floating_point():
            module.register_buffer(leaf, tensor.clone())
        else:
            parameter = nn.Parameter(tensor.clone(), requires_grad=name not in shards.frozen)
            module.register_parameter(leaf, parameters.setdefault(id(tensor), parameter))
    return root


def _optimizer(module):
    """Return AdamW with the usual two groups: matrices, and the rest without weight decay."""
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trainable if parameter.ndim > 1]},
        {"params": [parameter for parameter in trainable if parameter.ndim <= 1], "weight_decay": 0},
    ]
    return torch.optim.AdamW([group for group in groups if group["params"]], lr=0)


def write_zero(shards):
    """Run on each rank, in a process group."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes a minute to compile.
    module = _build_module(shards)
    zero = {"stage": int(shards.strategy[-1]), "reduce_bucket_size": 10_000, **shards.zero}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero, **shards.config}
    engine = deepspeed.initialize(model=module, optimizer=_optimizer(module), config=config)[0]
    if "bf16" in shards.config and zero["stage"] < 3:
        # As after training, the optimizer's fp32 weights are then more exact than the module's.
        for name, parameter in module.named_parameters():
            if parameter.requires_grad:
                deepspeed.utils.safe_set_full_fp32_param(parameter, shards.state[name])
    engine.save_checkpoint(shards.folder, tag=shards.tag, exclude_frozen_parameters=shards.exclude_frozen)
    engine.destroy()


def _write_fsdp(shards):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    module = _build_module(shards)
    fully_shard(module, mesh=init_device_mesh("cpu", (torch.distributed.get_world_size(),)))
    weights, moments = get_state_dict(module, _optimizer(module))
    dcp.save({"model": weights}, checkpoint_id=shards.folder / "pytorch_model_fsdp_0")
    dcp.save({"optimizer": moments}, checkpoint_id=shards.folder / "optimizer_0")


if __name__ == "__main__":
    rank, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.distributed.init_process_group("gloo", os.environ["VIDTUNE_RENDEZVOUS"], rank=rank, world_size=count)
    for fields in torch.load(sys.argv[1], weights_only=False):
        (_write_fsdp if fields["strategy"] == "fsdp" else write_zero)(Shards(**fields))
    torch.distributed.destroy_process_group()
