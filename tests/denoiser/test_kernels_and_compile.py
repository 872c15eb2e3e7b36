"""Each fast path equals the plain one, and the kernel that was chosen is the one that runs."""

import gzip
import json
import sys
import types

import pytest
import torch
from torch._dynamo.utils import counters
from torch.nn.functional import scaled_dot_product_attention

import ranks
from gradients import FAMILIES, Calls, Step, relative_difference
from harness import exhaustive, largest_difference, trained_weights
from miniatures import V3
from vidtune import UserError
from vidtune.denoiser import compile, precision
from vidtune.distributed import parallelize
from vidtune.types import Bucket
from vidtune.utils.files import user_cache_dir


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-5), ("bf16", 0.03)])
@pytest.mark.parametrize("miniature", FAMILIES[:2])
def test_the_fused_lora_layer_equals_pefts(jobs, monkeypatch, miniature, dtype, tolerance):
    config = jobs.config(miniature, "select=lora", "select.alpha=16", f"precision={dtype}", "memory.checkpointing=none")
    with Calls() as calls:
        fused = Step(config).gradients()
    monkeypatch.setattr(parallelize, "fuse_lora", lambda *_, **__: None)
    monkeypatch.setattr(precision, "_NORMS", ())
    assert calls.count("adapted_linear") and relative_difference(fused, Step(config).gradients()) < tolerance


@pytest.mark.parametrize("miniature", [*FAMILIES, *exhaustive(V3)])
@pytest.mark.slow
def test_the_attention_setting_takes_effect(jobs, miniature, capsys):
    def run(kernel):
        step = Step(jobs.config(miniature, f"speed.attention={kernel}", "memory.checkpointing=none"))
        with Calls() as calls:
            return float(step.loss()), calls.count("flash_attention"), "quadratic" in capsys.readouterr().out

    (loss, fused, warned), plain = run("flash"), run("math")
    assert fused and not warned and plain == (pytest.approx(loss, rel=1e-4), 0, True)


def outside_library(monkeypatch, function):
    """Their kernels need CUDA. This stands in for the library, whose tensors are [B, tokens, heads, width]."""
    for name in ("xformers", "xformers.ops", "flash_attn_interface"):
        module = types.ModuleType(name)
        module.__spec__ = torch.__spec__
        module.memory_efficient_attention = module.flash_attn_func = function
        monkeypatch.setitem(sys.modules, name, module)


@pytest.mark.parametrize(("miniature", "kernel"), list(zip(FAMILIES, ["xformers", "flash_attn"] * 2, strict=True)))
@pytest.mark.slow
def test_an_outside_kernel_gets_every_call(jobs, monkeypatch, miniature, kernel):
    calls = []

    def attend(*tensors):
        calls.append(1)
        return scaled_dot_product_attention(*(tensor.transpose(1, 2) for tensor in tensors)).transpose(1, 2)

    plain = Step(jobs.config(miniature, "memory.checkpointing=none"))
    outside_library(monkeypatch, attend)
    routed = Step(jobs.config(miniature, f"speed.attention={kernel}", "memory.checkpointing=none"))
    calls.clear()
    assert relative_difference(routed.gradients(), plain.gradients()) < 1e-5
    assert len(calls) >= sum(hasattr(module, "processor") for module in routed.model.modules())


@pytest.mark.parametrize("kernel", ["xformers", "cudnn"])
def test_a_kernel_that_cannot_run_is_refused_at_the_start(jobs, monkeypatch, kernel, capsys):
    def broken(*_):
        raise AttributeError("unavailable because mslk could not be imported\n  pip install -U mslk")

    outside_library(monkeypatch, broken)
    with pytest.raises(UserError, match=f"speed.attention={kernel} cannot run here") as refusal:
        jobs.train("wan_t2v", f"speed.attention={kernel}")
    assert ("pip install -U mslk" in str(refusal.value)) == (kernel == "xformers")
    assert "Encoding" not in capsys.readouterr().out


def test_nothing_runs_backward_before_the_first_block_that_trains(jobs):
    step = Step(jobs.config("wan_t2v", "select=lora", "select.patterns=['blocks\\.1\\.attn1']"))
    with Calls() as calls:
        step.gradients()
    assert sum("attention" in name and "backward" in name for name in calls.names) == 2


@pytest.mark.slow
def test_a_run_logs_its_speed_and_writes_a_profile(jobs):
    run = jobs.train("wan_t2v", "speed.profile_step=2", "data.buckets=[[32,32]]", "run.export=false")
    # Two clips of three latent frames, each of 2 × 2 patches.
    assert [round(line["tokens_per_second"] * line["seconds"]) for line in run.metrics] == [24, 24]
    assert all(line["data_wait"] >= 0 for line in run.metrics) and run.result["attention"] == "flash"
    events = json.loads(gzip.decompress((run.dir / "profile.json.gz").read_bytes()))["traceEvents"]
    assert sum(event["name"] == "Optimizer.step#AdamW.step" for event in events) == 1


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("miniature", "select", "degree"),
    [("wan_t2v", "lora", "attention"), ("cogvideox_t2v", "full", "matmuls"), ("easyanimate_t2v", "lora", "all")],
)
def test_compiled_blocks_equal_plain_ones(jobs, miniature, select, degree):
    torch._dynamo.reset()
    common = (f"select={select}", f"memory.checkpointing={degree}", "memory.offload_activations=true")
    plain, compiled = (Step(jobs.config(miniature, *common, f"speed.compile={on}")) for on in (False, True))
    assert relative_difference(compiled.gradients(), plain.gradients()) < 1e-4
    assert list((user_cache_dir() / "compiled").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("miniature", [FAMILIES[0], *exhaustive(FAMILIES[1], V3)])
def test_a_compiled_block_calls_the_chosen_kernel(jobs, monkeypatch, miniature):
    def attend(*tensors):
        return 2 * scaled_dot_product_attention(*(tensor.transpose(1, 2) for tensor in tensors)).transpose(1, 2)

    def loss(*overrides):
        return float(Step(jobs.config(miniature, *overrides)).loss())

    outside_library(monkeypatch, attend)
    torch._dynamo.reset()
    # What is called is settled when the graph is captured, so no code has to be generated.
    captured = torch.compile(compile._call, backend="eager", fullgraph=True)
    monkeypatch.setattr(compile, "_compiled", lambda: captured)
    chosen = ("speed.attention=xformers", "memory.checkpointing=all")
    assert loss(*chosen, "speed.compile=true") == pytest.approx(loss(*chosen), rel=1e-5)
    assert loss(*chosen) != pytest.approx(loss(), rel=1e-4)


@pytest.mark.exhaustive
def test_all_blocks_and_buckets_share_two_graphs(jobs):
    torch._dynamo.reset()
    counters.clear()
    plain, compiled = (Step(jobs.config("wan_t2v", "select=lora", f"speed.compile={on}")) for on in (False, True))
    for bucket in (Bucket(9, 32, 32), Bucket(9, 32, 48), Bucket(17, 48, 32), Bucket(5, 64, 64)):
        assert relative_difference(compiled.gradients(bucket), plain.gradients(bucket)) < 1e-4
    assert counters["stats"]["unique_graphs"] == 2


@pytest.mark.exhaustive
def test_compiled_blocks_train_the_same_weights_when_sharded(jobs):
    common = ("select=lora", "data.buckets=[[32,32]]", "optim.eps=1e-4", "run.export=false")
    configs = [
        jobs.config("wan_t2v", *common, "speed.compile=true", f"strategy={name}") for name in ("fsdp", "zero2", "ddp")
    ]
    expected = trained_weights(jobs.train("wan_t2v", *common))
    for run in ranks.train_all(configs, jobs.folder, 2):
        assert largest_difference(trained_weights(run), expected) < 1e-5
