"""The plan counts the process groups, the host buffers and the gathered weights that the libraries really hold."""

import contextlib
import json
import os
import sys
import weakref
from pathlib import Path

import pytest
import torch

import ranks
from forking import Fork
from harness import dataloader, exhaustive, ready_job
from vidtune.config.values import read_yaml, to_yaml
from vidtune.distributed import deepspeed_memory, fsdp
from vidtune.distributed.backends import backend_class
from vidtune.distributed.context import leave_process_group
from vidtune.planning.plan import GIB, machine_for
from vidtune.planning.planner import Planner
from vidtune.runs.claim import start_run
from vidtune.utils.torch_compat import local_tensor


def on_ranks(count, measure, configs, folder):
    """Call one of this file's functions with each config on several ranks, and return the first rank's results."""
    files = [folder / f"config{number}.yaml" for number in range(len(configs))]
    for file, config in zip(files, configs, strict=True):
        file.write_text(to_yaml(config))
    start = Path(ranks.__file__).with_name("start_ranks.py")
    with Fork([start, count, __file__, measure.__name__, *files], folder) as fork:
        done = fork.finish()
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    return [json.loads(file.with_suffix(".json").read_text()) for file in files]


# NCCL


def live_groups(config):
    """Count the groups of several ranks that this one belongs to, after a job that loads its denoiser twice."""
    with start_run(config) if os.environ["RANK"] == "0" else contextlib.nullcontext():
        job = ready_job(config)
        job.build_trainer(job.load_denoiser())
    return sum(group.size() > 1 for group in torch.distributed.distributed_c10d._world.pg_map)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        (2, "strategy=zero2", "strategy.context_parallel=2"),
        *exhaustive(
            (2, "strategy=ddp"),
            (2, "strategy=zero3"),
            (2, "strategy=fsdp"),
            (2, "strategy=fsdp", "strategy.shards=1"),
            (4, "strategy=fsdp", "strategy.shards=2"),
        ),
    ],
    ids=str,
)
def test_the_plan_counts_the_live_process_groups(jobs, case):
    count, *overrides = case
    config = jobs.config(
        "wan_t2v", "run.rehearse=true", "run.export=false", f"data.cache_dir={jobs.folder}/cache", *overrides
    )
    planned = backend_class(config).process_group_count(config, count, count) + (config.strategy.context_parallel > 1)
    assert on_ranks(count, live_groups, [config], jobs.folder) == [planned]


@pytest.mark.parametrize(
    ("overrides", "gib"),
    [
        (("hardware.gpus=1", "strategy=zero2"), 0),
        (("hardware.gpus=16", "strategy=ddp"), 1),
        (("hardware.gpus=8", "strategy=fsdp"), 1),
        (("hardware.gpus=8", "strategy=zero3"), 1.7),
        (("hardware.gpus=16", "strategy=fsdp"), 2.4),
        (("hardware.gpus=8", "strategy=fsdp", "strategy.context_parallel=2"), 4),
    ],
)
def test_nccls_allowance_grows_with_the_groups(jobs, overrides, gib):
    config = jobs.config("wan_t2v", "hardware.gpu=h100", *overrides)
    items = Planner.open(config, machine_for(config)).loading(config)
    assert sum(item.size for item in items if item.name == "CUDA context") == pytest.approx((1 + gib) * GIB)


# Offloading


@contextlib.contextmanager
def pinned_by(module):
    """Yield a set of the living storages that `module` has pinned."""
    storages, pinned = weakref.WeakSet(), module.pinned

    def recording(*arguments):
        tensor = pinned(*arguments)
        storages.add(tensor.untyped_storage())
        return tensor

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "pinned", recording)
        yield storages


def zero_host_bytes(config):
    """Return what ZeRO keeps on the host after a step. All of it is pinned, except for Adam's moments."""
    with pinned_by(deepspeed_memory) as storages:
        job = ready_job(config)
        trainer = job.build_trainer(job.load_denoiser())
        trainer.train_step(next(iter(dataloader(job.dataset))), lr_scale=1.0)
    moments = sum(2 * state["exp_avg"].nbytes for state in job.backend._optimizer.state.values())
    held = moments + sum(storage.nbytes() for storage in storages)
    job.release()
    return held


@pytest.mark.slow
@pytest.mark.exhaustive
def test_zero_offload_holds_on_the_host_what_is_planned(jobs):
    def config_for(stage, batch_size):
        sections = ["offload_optimizer", "offload_param"] if stage == 3 else ["offload_optimizer"]
        pinning = [f"+strategy.deepspeed.zero_optimization.{name}.pin_memory=true" for name in sections]
        strategy = ("strategy=zero2_offload", f"strategy.stage={stage}", "strategy.processes=2", *pinning)
        return jobs.config("wan_t2v", *strategy, f"train.batch_size={batch_size}")

    configs = [config_for(1, 2), config_for(2, 2), config_for(2, 4), config_for(3, 4)]
    planner = Planner.open(configs[0], machine_for(configs[0]))
    for config, held in zip(configs, on_ranks(2, zero_host_bytes, configs, jobs.folder), strict=True):
        host = planner.layout(config).host
        # The plan counts buffers among the frozen weights. They are tiny in a real model, but not in a miniature.
        buffers = planner.sizes(config).all.frozen // 2 if host.weights else 0
        assert host.weights - buffers + host.gradients + host.optimizer == pytest.approx(held, rel=0.01)


def fsdp_gathers_from_pinned_memory(config):
    """Return whether all shards are pinned after a step, and whether zeroing them then changes the loss."""
    with pinned_by(fsdp) as storages:
        job = ready_job(config)
        model = job.load_denoiser()
    trainer = job.build_trainer(model)
    step = next(iter(dataloader(job.dataset)))
    before = trainer.train_step(step, lr_scale=0.0).metrics["loss"]
    all_pinned = {local_tensor(value).untyped_storage() for value in model.parameters()} <= set(storages)
    for storage in storages:
        storage.fill_(0)
    return all_pinned, bool(trainer.train_step(step, lr_scale=0.0).metrics["loss"] != before)


@pytest.mark.slow
def test_fsdp_offload_pins_its_weights(jobs):
    config = jobs.config("wan_t2v", "strategy=fsdp_offload")
    assert on_ranks(1, fsdp_gathers_from_pinned_memory, [config], jobs.folder) == [[True, True]]


# ZeRO-3


def weights_kept_by_autograd(config):
    """Return the shares of the weights that a forward pass releases and that outlive this, and the gradient norm."""
    from deepspeed.runtime.zero import partition_parameters

    job = ready_job(config)
    trainer = job.build_trainer(job.load_denoiser())
    released, free_param = [], partition_parameters.free_param

    def recording(parameter):
        released.append((weakref.ref(parameter.untyped_storage()), parameter.numel()))
        free_param(parameter)

    (batch,) = next(iter(dataloader(job.dataset)))
    with pytest.MonkeyPatch.context() as patch, job.backend.accumulate(sync=True) as model:
        patch.setattr(partition_parameters, "free_param", recording)
        loss = trainer.compute_loss(model, batch)["loss"]
        total = sum(parameter.ds_numel for parameter in model.parameters())
        shares = [
            sum(size for _, size in released) / total,
            sum(size for storage, size in released if storage() is not None) / total,
        ]
        job.backend.backward(loss)
    norm = float(job.backend.optimizer_step()["grad_norm"])
    job.release()
    return *shares, norm


@pytest.mark.slow
@pytest.mark.parametrize(
    "cases",
    [
        pytest.param([("wan_t2v", "select=lora", "precision=bf16")], id="a LoRA"),
        pytest.param(
            [
                ("wan_i2v", "select=full"),
                ("wan_t2v", "select=lora", "select.dora=true", "select.dropout=0.1"),
                ("cogvideox_t2v", "select=lora"),
                ("easyanimate_t2v", "select=full"),
                ("svd_i2v", "select=temporal"),
            ],
            id="each family",
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_zero3_frees_the_weights_of_blocks_that_are_not_checkpointed(jobs, cases):
    # With its defaults, ZeRO-3 would keep the whole of a miniature gathered.
    limits = {"max_reuse_distance": 0, "param_persistence_threshold": 0, "prefetch_bucket_size": 0}
    zero3 = ["strategy=zero3"]
    zero3 += [f"+strategy.deepspeed.zero_optimization.stage3_{name}={value}" for name, value in limits.items()]
    configs = [
        jobs.config(*case, *zero3, f"memory.checkpointing={policy}") for case in cases for policy in ("none", "all")
    ]
    results = on_ranks(2, weights_kept_by_autograd, configs, jobs.folder)
    for case, (released, kept, norm), (*_, checkpointed_norm) in zip(cases, results[::2], results[1::2], strict=True):
        assert released > 0.8 and kept < 0.01, case
        assert norm > 0 and norm == pytest.approx(checkpointed_norm, rel=1e-4), case


if __name__ == "__main__":
    for file in map(Path, sys.argv[2:]):
        result = globals()[sys.argv[1]](read_yaml(file))
        if torch.distributed.get_rank() == 0:
            file.with_suffix(".json").write_text(json.dumps(result))
    leave_process_group()
