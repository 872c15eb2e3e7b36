"""A few full-size steps of each family on random weights: `make test-gpu`."""

import math
from statistics import median

import pytest
import torch

import vidtune
from harness import largest_difference, trained_weights

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]


def report(run):
    lines = run.metrics
    assert all(math.isfinite(line["loss"]) for line in lines)
    assert any(line["grad_norm"] for line in lines), "every step was skipped"
    seconds = median(line["seconds"] for line in lines[2:])
    return f"{run.result['gpu_peak_gib']:.1f} GiB peak, {seconds:.2f} s/step ({run.result['precision']})"


@pytest.mark.parametrize(
    ("model", "select"),
    [("wan1_3b", "lora"), ("wan1_3b", "full"), ("cogvideox5b", "lora"), ("easyanimate7b", "lora"), ("svd", "temporal")],
)
def test_full_size_steps(model, select, tmp_path):
    overrides = (f"model={model}", f"select={select}", "experiment=smoke", "train.steps=8", "strategy.processes=1")
    run = vidtune.train(vidtune.compose(*overrides, f"run.dir={tmp_path}"))
    print(f"\n{torch.cuda.get_device_name()}, {model}, {select}: {report(run)}")


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16", "bf16_pure", "fp8", "nf4"])
def test_each_precision_trains_and_exports(precision, tmp_path):
    run = vidtune.train(
        vidtune.compose("select=lora", f"precision={precision}", "train.steps=10", f"run.dir={tmp_path}")
    )
    print(f"\ntoy: {report(run)}")
    assert (run.export_dir / "pytorch_lora_weights.safetensors").is_file()


@pytest.mark.parametrize("strategy", ["zero1", "zero2", "zero3", "zero2_offload", "zero3_offload", "fsdp"])
def test_each_strategy_on_every_gpu_equals_one_device(strategy, tmp_path):
    def train(name, *overrides):
        common = ("precision=fp32", "train.steps=3", "optim.eps=1e-4", f"run.dir={tmp_path / name}")
        return trained_weights(vidtune.train(vidtune.compose(*common, *overrides)))

    assert largest_difference(train("all", f"strategy={strategy}"), train("one", "strategy.processes=1")) < 1e-4
