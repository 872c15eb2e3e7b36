"""FSDP and ZeRO-3 gather weights in the compute dtype, reduce in fp32, and end at the very same weights."""

import json
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import ranks
import vidtune
from forking import Fork
from harness import dataloader, largest_difference, ready_job, trained_weights
from miniatures import V3
from vidtune.config.values import read_yaml, to_yaml
from vidtune.denoiser.build import MetaDenoiser
from vidtune.distributed.context import leave_process_group
from vidtune.planning.plan import machine_for
from vidtune.planning.planner import Planner
from vidtune.utils.torch_compat import tensor_leaves

# With its defaults, ZeRO-3 would keep the whole of a miniature gathered.
ZERO3 = (
    "strategy=zero3",
    *(
        f"strategy.deepspeed.zero_optimization.stage3_{key}=0"
        for key in ("param_persistence_threshold", "max_reuse_distance", "prefetch_bucket_size")
    ),
)
FSDP = ("strategy=fsdp",)


class Traffic(TorchDispatchMode):
    """Counts the bytes that are gathered, and notes the dtypes in which gradients are reduced."""

    def __init__(self):
        super().__init__()
        self.gathered, self.reduced = 0, Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d":
            tensors = tensor_leaves(args[0])
            if "allgather" in func._name:
                self.gathered += sum(tensor.nbytes for tensor in tensors)
            elif "reduce" in func._name and tensors[0].numel() > 8:  # Smaller ones are norms and flags.
                self.reduced[str(tensors[0].dtype)] += 1
        return func(*args, **(kwargs or {}))


def two_steps(config):
    job = ready_job(config)
    trainer = job.build_trainer(job.load_denoiser())
    steps = iter(dataloader(job.dataset))
    trainer.train_step(next(steps), lr_scale=1.0)
    with Traffic() as traffic:
        norm = float(trainer.train_step(next(steps), lr_scale=1.0).metrics["grad_norm"])
    weights = [shard.flatten() for group in job.backend.local_shards() for shard in group.values()]
    weights = torch.cat(weights)
    job.release()
    return weights, norm, traffic


def compare_with_fp32_gathering(config):
    weights, norm, traffic = two_steps(config)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MetaDenoiser, "autocast_weights", lambda _: [])
        fp32_weights, fp32_norm, fp32_traffic = two_steps(config)
    return {
        "same": torch.equal(weights, fp32_weights) and norm == fp32_norm > 0,
        "dtypes": [str(weights.dtype), *traffic.reduced],
        "gathered": traffic.gathered / fp32_traffic.gathered,
    }


@pytest.mark.parametrize(
    "cases",
    [
        pytest.param([("wan_t2v", *FSDP, "memory.chunks=2"), ("wan_t2v", *ZERO3)], id="wan", marks=pytest.mark.slow),
        pytest.param(
            [
                ("wan_t2v", "strategy=fsdp_offload", "precision=fp16", "memory.checkpointing=none"),
                ("wan_t2v", *FSDP, "select=lora", "select.alpha=20", "select.modules=[ffn]"),
                ("wan_t2v", *ZERO3, "strategy.offload=true", "precision=fp16", "memory.chunks=2"),
                ("cogvideox_t2v", *ZERO3, "train.batch_size=4"),
                ("easyanimate_t2v", *FSDP, "strategy.context_parallel=2"),
                ("ltx_t2v", *FSDP, "train.batch_size=4"),
                ("hunyuan_t2v", *FSDP),
                ("svd_i2v", *FSDP, "data.frames=3"),
                (V3, *FSDP),
            ],
            id="each family",
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_gathering_in_half_precision_sends_less_and_changes_no_bit(jobs, cases):
    files = [jobs.folder / f"config{number}.yaml" for number in range(len(cases))]
    for file, (miniature, *overrides) in zip(files, cases, strict=True):
        file.write_text(to_yaml(jobs.config(miniature, "precision=bf16", "validation.enabled=false", *overrides)))
    with Fork([Path(ranks.__file__).with_name("start_ranks.py"), 2, __file__, *files], jobs.folder) as fork:
        done = fork.finish()
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    results = [json.loads(file.with_suffix(".json").read_text()) for file in files]
    for case, result in zip(cases, results, strict=True):
        assert result["same"] and result["dtypes"] == ["torch.float32"] * 2, case
        # What lies outside the blocks is a large part of a miniature, and a LoRA of rank 32 is larger than its base.
        assert 0.5 < result["gathered"] < (0.97 if "select=lora" in case else 0.75), case


@pytest.mark.slow
def test_the_plan_counts_two_gathered_blocks_in_half_precision(jobs):
    configs = [jobs.config("wan_t2v", *FSDP, f"precision={name}") for name in ("fp32", "bf16")]
    planner = Planner.open(configs[0], machine_for(configs[0]))
    in_fp32, in_half = (planner.layout(config).pass_workspace for config in configs)
    layers = [layer for layer in planner.blocks["blocks.0"].modules() if isinstance(layer, torch.nn.Linear)]
    assert in_fp32 - in_half == 2 * sum(2 * weight.numel() for layer in layers for weight in layer.parameters())


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("strategy", [FSDP, (*FSDP, "speed.compile=true"), ZERO3], ids=["fsdp", "compiled", "zero3"])
def test_sharding_in_half_precision_equals_one_device_on_cuda(jobs, strategy):
    common = ("wan_t2v", "precision=bf16", "optim.eps=1e-4", "data.buckets=[[32,32]]", "run.export=false")
    run, plain = vidtune.train(jobs.config(*common, *strategy)), jobs.train(*common)
    assert largest_difference(trained_weights(run), trained_weights(plain)) < 2e-4


if __name__ == "__main__":
    for file in map(Path, sys.argv[1:]):
        result = compare_with_fp32_gathering(read_yaml(file))
        if torch.distributed.get_rank() == 0:
            file.with_suffix(".json").write_text(json.dumps(result))
    leave_process_group()
