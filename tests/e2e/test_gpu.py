"""What only CUDA can show, and a few full-size steps of each family on random weights: `make test-gpu`."""

import math
from statistics import median

import pytest
import torch

import vidtune
from gradients import FAMILIES, Calls, Step, relative_difference
from harness import dataloader, largest_difference, ready_job, trained_weights
from miniatures import V3

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]


def report(run):
    lines = [line for line in run.metrics if "loss" in line]
    assert all(math.isfinite(line["loss"]) for line in lines)
    assert any(line["grad_norm"] for line in lines), "every step was skipped"
    seconds = median(line["seconds"] for line in lines[2:])
    return f"{run.result['gpu_peak_gib']:.1f} GiB peak, {seconds:.2f} s/step ({run.result['precision']})"


@pytest.mark.parametrize(
    ("model", "select"),
    [
        ("wan1_3b", "lora"),
        ("wan1_3b", "full"),
        ("cogvideox5b", "lora"),
        ("easyanimate7b", "lora"),
        ("easyanimate_v3_512", "temporal"),
        ("svd", "temporal"),
        ("ltx2b", "full"),
        ("ltx13b", "lora"),
        ("hunyuan_video", "lora"),
    ],
)
def test_full_size_steps(model, select, tmp_path):
    overrides = (f"model={model}", f"select={select}", "experiment=smoke", "train.steps=8", "strategy.processes=1")
    run = vidtune.train(vidtune.compose(*overrides, f"run.dir={tmp_path}"))
    print(f"\n{torch.cuda.get_device_name()}, {model}, {select}: {report(run)}")


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16", "bf16_pure", "fp8", "nf4"])
def test_each_precision_trains_samples_and_exports(jobs, precision):
    watched = (jobs.held_out(), "validation.samples=1", "validation.inference_steps=2", "ema.decay=0.9")
    run = jobs.train(
        "wan_t2v", "select=lora", f"precision={precision}", "train.steps=10", "run.rehearse=true", *watched
    )
    print(f"\nminiature: {report(run)}")
    assert (run.export_dir / "pytorch_lora_weights.safetensors").is_file()
    assert len(list(run.dir.glob("samples/step-*/*.mp4"))) == 2 and math.isfinite(run.result["val_loss"])


@pytest.mark.parametrize(
    "setting",
    [
        *(f"strategy={name}" for name in ("zero1", "zero2", "zero3", "zero2_offload", "zero3_offload")),
        *("strategy=fsdp", "strategy=fsdp_offload", "memory.optimizer=paged"),
    ],
)
def test_each_strategy_on_every_gpu_resumes_and_equals_one_device(jobs, setting):
    common = ("precision=fp32", "optim.eps=1e-4", "optim.warmup_steps=0", "ema.decay=0.9", jobs.held_out())
    config = jobs.config("wan_t2v", *common, setting, "run.rehearse=true", "memory.plan=true")
    vidtune.train(config)
    config.train.steps = 3
    run, plain = vidtune.train(config), jobs.train("wan_t2v", *common, "train.steps=3")
    assert run.result["resumed_from"] == 2
    assert largest_difference(trained_weights(run), trained_weights(plain)) < 1e-4


@pytest.mark.parametrize("miniature", [*FAMILIES, V3, "ltx_i2v", "hunyuan_t2v"])
def test_optimizations_that_overlap_copies_give_the_same_gradients(jobs, miniature):
    def step(*optimizations):
        large = ("data.size=[256,256]", "select=lora", "precision=fp32")
        return Step(jobs.config(miniature, *large, *optimizations), "cuda")

    expected = step("memory.checkpointing=none").gradients()
    lean = step("memory.offload_activations=true", "memory.stream_frozen=true", "memory.chunks=2")
    for _ in range(3):
        assert relative_difference(lean.gradients(), expected) < 1e-3


@pytest.mark.parametrize("miniature", FAMILIES)
@pytest.mark.parametrize("kernel", ["flash", "cudnn", "efficient"])
def test_the_chosen_kernel_is_the_one_called_and_its_output_is_kept(jobs, miniature, kernel):
    def step(*overrides):
        return Step(vidtune.compose(*jobs.overrides(miniature, "precision=bf16", *overrides, wide=True)), "cuda")

    chosen = step(f"speed.attention={kernel}", "memory.checkpointing=matmuls")
    with Calls() as forward:
        loss = chosen.loss()
    with Calls() as backward:
        loss.backward()
    assert forward.count(f"{kernel}_attention") and not backward.count("attention")
    assert relative_difference(chosen.gradients(), step("speed.attention=math", "precision=fp32").gradients()) < 0.05


def test_masked_attention_gets_a_kernel_that_takes_a_mask(jobs):
    assert jobs.train("hunyuan_t2v", "precision=bf16").result["attention"] in ("cudnn", "efficient")
    with pytest.raises(vidtune.UserError, match="takes no mask"):
        jobs.train("hunyuan_t2v", "precision=bf16", "speed.attention=flash")


@pytest.mark.parametrize("vae", ["device", "host"])
def test_ltx_samples_from_a_first_frame_with_a_decoder_that_takes_a_timestep(jobs, vae):
    sampling = (jobs.held_out(), "validation.samples=1", "validation.inference_steps=2")
    run = jobs.train("ltx_t2v", "model.options.task=i2v", f"memory.vae={vae}", *sampling)
    assert len(list(run.dir.glob("samples/step-*/*.mp4"))) == 2


@pytest.mark.parametrize("miniature", FAMILIES)
def test_the_real_xformers_gives_the_same_gradients(jobs, monkeypatch, miniature):
    ops = pytest.importorskip("xformers.ops", reason="needs xformers and mslk, as docs/speed.md installs them")
    calls, attend = [], ops.memory_efficient_attention
    monkeypatch.setattr(ops, "memory_efficient_attention", lambda *tensors: calls.append(1) or attend(*tensors))

    def step(*overrides):
        return Step(vidtune.compose(*jobs.overrides(miniature, "precision=bf16", *overrides, wide=True)), "cuda")

    expected = step("speed.attention=math", "precision=fp32").gradients()
    for policy in ("none", "attention", "all"):
        chosen = step("speed.attention=xformers", f"memory.checkpointing={policy}")
        calls.clear()
        assert relative_difference(chosen.gradients(), expected) < 0.05, policy
        assert len(calls) >= sum(hasattr(module, "processor") for module in chosen.model.modules())


@pytest.mark.parametrize(("miniature", "kernel"), list(zip(FAMILIES, ["cudnn", "flash", "efficient"], strict=False)))
def test_compiled_blocks_give_the_same_gradients_with_the_chosen_kernel(jobs, miniature, kernel):
    def step(*overrides):
        return Step(vidtune.compose(*jobs.overrides(miniature, "select=lora", *overrides, wide=True)), "cuda")

    optimizations = ("memory.offload_activations=true", "memory.stream_frozen=true")
    compiled = step("speed.compile=true", f"speed.attention={kernel}", *optimizations)
    for _ in range(2):
        assert relative_difference(compiled.gradients(), step("precision=fp32").gradients()) < 0.05
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled.gradients()
    called = {event.name for event in profile.events() if event.name.startswith("aten::_scaled_dot_product")}
    assert called == {f"aten::_scaled_dot_product_{kernel}_attention{end}" for end in ("", "_backward")}


@pytest.mark.parametrize("optimizer", ["8bit", "paged_8bit"])
def test_8_bit_state_follows_adamw(jobs, optimizer):
    def losses(*overrides):
        run = vidtune.train(vidtune.compose(*jobs.overrides("wan_t2v", "train.steps=20", *overrides, wide=True)))
        return [line["loss"] for line in run.metrics]

    assert losses(f"memory.optimizer={optimizer}") == pytest.approx(losses(), rel=0.02)


@pytest.mark.parametrize("miniature", [*FAMILIES, V3, "ltx_i2v", "hunyuan_t2v"])
def test_a_step_never_waits_for_the_device(jobs, miniature):
    job = ready_job(jobs.config(miniature, "select=lora", "precision=bf16"))
    trainer = job.build_trainer(job.load_denoiser())
    steps = list(dataloader(job.dataset))
    torch.cuda.set_sync_debug_mode("error")
    try:
        step = trainer.train_step(steps[0], lr_scale=1.0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert step.metrics["grad_norm"] > 0


@pytest.mark.parametrize("setting", ["precision=bf16", "precision=fp8", "precision=nf4", "memory.stream_frozen=true"])
def test_offloading_the_idle_expert_gives_the_same_weights(jobs, setting):
    common = ("wan_t2v_two_experts", "model.options.expert=both", "select=lora", "objective.shift=7", "train.steps=6")
    common += ("speed.attention=math", "run.rehearse=true", setting, jobs.held_out())
    resident, offloaded = (jobs.train(*common, f"memory.offload_idle_expert={on}") for on in ("false", "true"))
    torch.testing.assert_close(trained_weights(offloaded), trained_weights(resident))


def test_a_step_with_token_routing_never_waits_for_the_device(jobs):
    job = ready_job(jobs.config("wan_t2v", "select=lora", "precision=bf16", "speed.token_routing=0.5"))
    trainer = job.build_trainer(job.load_denoiser())
    batches = next(iter(dataloader(job.dataset)))
    torch.cuda.set_sync_debug_mode("error")
    try:
        step = trainer.train_step(batches, lr_scale=1.0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert batches[0].kept_tokens is not None and step.metrics["grad_norm"] > 0


@pytest.mark.parametrize("setting", ["precision=bf16", "precision=fp16", "strategy=fsdp_offload"])
def test_the_shortcuts_are_tried_with_finite_gradients(jobs, capsys, setting):
    jobs.train("wan_t2v", "experiment=fast_lora", "data.size=[64,64]", setting)
    rows = [line for line in capsys.readouterr().out.splitlines() if line.strip().startswith("routing")]
    assert len(rows) == 8 and not any("nan" in row for row in rows)
