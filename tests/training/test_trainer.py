import gc
import re

import diffusers
import pytest
import torch
import transformers

import vidtune
from harness import dataloader, exhaustive, largest_difference, moved, ready_job, slow, trained_weights
from miniatures import ALL, FAMILIES, NEED_CONTROL
from vidtune.config.schema import PrecisionConfig
from vidtune.denoiser.build import trainable_parameters
from vidtune.denoiser.precision import automatic_precision
from vidtune.runs.claim import start_run

RARER = [*NEED_CONTROL, "ltx_t2v_13b", "ltx_i2v", "easyanimate_inpaint_12b", "wan_flf"]
# A large eps keeps Adam from turning the rounding in a near-zero gradient into a whole step.
COMPARABLE = ("train.steps=3", "train.batch_size=5", "optim.eps=1e-4", "optim.max_grad_norm=0.1", "run.export=false")


@pytest.mark.parametrize("miniature", [*(name for name in ALL if name not in (*FAMILIES, *RARER)), *exhaustive(*RARER)])
@pytest.mark.slow
def test_every_other_variant_trains_and_exports(jobs, miniature):
    run = jobs.train(miniature, "precision=bf16", "train.micro_batch=2", "train.condition_dropout=0.5")
    assert run.result["status"] == "completed"
    assert all(line["loss"] > 0 and line["grad_norm"] > 0 for line in run.metrics)


@pytest.mark.parametrize("miniature", [FAMILIES[0], *slow(*FAMILIES[1:3]), *exhaustive(*FAMILIES[3:])])
def test_accumulation_equals_the_larger_batch(jobs, miniature):
    one, five = (jobs.train(miniature, *COMPARABLE, f"train.micro_batch={size}") for size in (1, 5))
    assert all(line["grad_norm"] > 0.1 for line in one.metrics)
    for name in ("loss", "grad_norm"):
        assert [line[name] for line in one.metrics] == pytest.approx([line[name] for line in five.metrics], rel=1e-4)
    assert largest_difference(trained_weights(one), trained_weights(five)) < 5e-6


@pytest.mark.slow
def test_the_seed_alone_decides_the_result(jobs):
    settings = (*COMPARABLE, "select=lora", "select.dropout=0.2")
    first, again, other = (trained_weights(jobs.train("wan_t2v", *settings, f"train.seed={s}")) for s in (1, 1, 2))
    assert largest_difference(first, again) == 0
    assert largest_difference(first, other) > 1e-3


@pytest.mark.parametrize("miniature", ["wan_i2v", *exhaustive("svd_i2v"), "easyanimate_inpaint"])
@pytest.mark.slow
def test_encoding_on_the_fly_equals_the_cache(jobs, miniature, tmp_path):
    cached = jobs.train(miniature, *COMPARABLE)
    live = jobs.train(miniature, *COMPARABLE, "data.cache=false", f"data.cache_dir={tmp_path / 'unused'}")
    assert largest_difference(trained_weights(cached), trained_weights(live)) == 0
    assert not (tmp_path / "unused").exists()


@pytest.mark.slow
def test_no_encoder_stays_in_memory(jobs, tmp_path):
    def encoders():
        kinds = (transformers.PreTrainedModel, diffusers.AutoencoderKLWan)
        return {id(thing) for thing in gc.get_objects() if issubclass(type(thing), kinds)}

    config = jobs.config("wan_i2v", f"data.cache_dir={tmp_path / 'cold'}")
    gc.collect()
    before = encoders()
    with start_run(config):
        job = ready_job(config)
    assert list((tmp_path / "cold").rglob("*.safetensors")) and job.dataset.store
    assert encoders() <= before


@pytest.mark.parametrize("miniature", FAMILIES)
@pytest.mark.slow
def test_checkpointing_recomputes_every_block_and_changes_nothing(jobs, miniature):
    def calls(setting):
        config = jobs.config(miniature, "train.steps=1", "train.batch_size=1", f"memory.checkpointing={setting}")
        with start_run(config) as run:
            job, counts = ready_job(config), {}
            model = job.load_denoiser()
            for name, module in model.named_modules():
                if re.search(r"\.(attn1|temporal_res_block|spatial_res_block)$", name):
                    module.register_forward_pre_hook(
                        lambda *_, name=name: counts.update({name: counts.get(name, 0) + 1})
                    )
            job.train(model)
        return set(counts.values()), trained_weights(run)

    (plain_calls, plain), (recomputed_calls, recomputed) = calls("none"), calls("all")
    # Each job runs two micro-batches: the one that sets up the optimizer, and the step's.
    assert (plain_calls, recomputed_calls) == ({2}, {4})
    assert largest_difference(plain, recomputed) < 1e-6


@pytest.mark.slow
def test_clipping_clips(jobs):
    # With an eps far above the gradients, Adam is plain gradient descent, so the update's length is known.
    _, model, before = jobs.live(
        "wan_t2v", "train.steps=1", "optim.lr=1e3", "optim.eps=1e3", "optim.weight_decay=0", "optim.max_grad_norm=0.05"
    )
    update = torch.cat([(value.detach() - before[name]).flatten() for name, value in model.named_parameters()])
    assert float(update.norm()) == pytest.approx(0.05, rel=1e-3)


@pytest.mark.parametrize("miniature", ["wan_t2v", "svd_i2v"])
@pytest.mark.slow
def test_dropout_feeds_the_unconditional_branch_at_its_rate(jobs, miniature):
    config = jobs.config(miniature, "train.condition_dropout=0.25", "train.steps=100")
    with start_run(config):
        job = ready_job(config)
    batches = [batch for step in dataloader(job.dataset) for batch in step]
    if miniature == "svd_i2v":
        blank = [
            not batch.tensors["image_embedding"].any() and not batch.tensors["image_latents"].any() for batch in batches
        ]
    else:
        # Wan's empty caption is one end-of-text vector, followed by zeros.
        blank = [not batch.tensors["text"][:, 1:].any() for batch in batches]
    assert blank == [batch.specs[0].dropped for batch in batches]
    assert sum(blank) / 200 == pytest.approx(0.25, abs=0.08)


@pytest.mark.slow
def test_the_given_frame_of_ti2v_is_left_out_of_the_loss(jobs):
    job, model, _ = jobs.live("wan_ti2v_image", "train.steps=1")
    batch = next(iter(dataloader(job.dataset)))[0]

    def loss_with_target_changed_at(frame):
        batch.tensors["target"][:, :, frame] += 10
        return float(batch.loss(model, job.adapter, job.dist.device, torch.float32).detach())

    assert loss_with_target_changed_at(0) == loss_with_target_changed_at(0) < loss_with_target_changed_at(1)


@pytest.mark.slow
def test_fp16_really_scales_the_loss(jobs, capsys):
    job, model, before = jobs.live("wan_t2v", "precision=fp16", "select=lora", "train.steps=6")
    exact = jobs.train("wan_t2v", "precision=fp32", "select=lora", "train.steps=1")
    scaled = next(line for line in job.run.metrics if line["grad_norm"] is not None)
    assert scaled["loss_scale"] >= 2048 and scaled["grad_norm"] < 10 * exact.metrics[0]["grad_norm"]
    assert moved(model, before)
    assert "trained in bf16" in capsys.readouterr().out


@pytest.mark.slow
def test_modules_that_need_fp32_keep_it_in_weights_and_compute(jobs):
    config = jobs.config("wan_t2v", "precision=bf16", "select=lora")
    with start_run(config):
        job, seen = ready_job(config), {}
        model = job.load_denoiser()
        for name in ("condition_embedder.time_embedder.linear_2", "blocks.0.ffn"):
            model.get_submodule(name).register_forward_hook(
                lambda _, __, out, name=name: seen.update({name: out.dtype})
            )
        job.train(model)
    assert list(seen.values()) == [torch.float32, torch.bfloat16]
    frozen = {name: value.dtype for name, value in model.named_parameters() if not value.requires_grad}
    kept = {name for name in frozen if re.search("time_embedder|scale_shift_table|norm2", name)}
    assert {frozen[name] for name in kept} == {torch.float32} == {model.rope.freqs_cos.dtype}
    assert {frozen[name] for name in frozen.keys() - kept} == {torch.bfloat16}
    assert {value.dtype for value in trainable_parameters(model).values()} == {torch.float32}


@pytest.mark.parametrize(
    ("settings", "native", "device", "has_bf16", "compute"),
    [
        ({}, "bf16", "cuda", True, "bf16"),
        ({}, "fp16", "cuda", True, "fp16"),
        ({}, "bf16", "cuda", False, "fp16"),
        ({}, "bf16", "cpu", True, "fp32"),
        ({"frozen": "nf4"}, "bf16", "cuda", True, "bf16"),
        ({"frozen": "bf16"}, "fp16", "cpu", True, "bf16"),
    ],
)
def test_auto_follows_the_model_and_the_device(settings, native, device, has_bf16, compute):
    assert automatic_precision(PrecisionConfig(**settings), native, device, has_bf16) == compute


@pytest.mark.slow
def test_a_diverging_run_stops_and_saves_no_bad_weights(jobs):
    with pytest.raises(vidtune.UserError, match=r"optim\.lr"):
        jobs.train("wan_t2v", "optim.lr=1e30", "train.steps=6", "checkpoint.every_steps=1")
    run = vidtune.Run(jobs.folder / "run0")
    assert all(tensor.isfinite().all() for tensor in trained_weights(run).values())
    assert not run.export_dir.exists()


def test_the_run_folder_holds_its_record(jobs):
    run = jobs.train("wan_t2v", "train.steps=5", "checkpoint.every_steps=2", "optim.warmup_steps=2")
    assert [path.name for path in run.checkpoints] == ["step-00000004", "step-00000005"]
    assert [(line["step"], line["lr"]) for line in run.metrics[:3]] == [(1, 5e-4), (2, 1e-3), (3, 1e-3)]
    expected = {"status": "completed", "step": 5, "resumed_from": None, "processes": 1, "engine": "single device"}
    assert expected.items() <= run.result.items()
    # The metadata of PyPI's CUDA wheels leaves out the build, such as "+cu130".
    assert run.result["versions"]["torch"] in (torch.__version__, torch.__version__.partition("+")[0])
    assert run.config.train.steps == 5


@pytest.mark.slow
def test_too_little_disk_for_the_checkpoints_is_refused_before_training(jobs):
    endless = ("train.steps=99999999", "checkpoint.every_steps=1", "checkpoint.keep_last=10000000000")
    with pytest.raises(vidtune.UserError, match=r"Saving needs .* GiB"):
        jobs.train("wan_t2v", *endless, "data.cache=false", "run.rehearse=true")
