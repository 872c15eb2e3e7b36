"""Each format trains, resumes and exports exactly as the same weights do from a diffusers folder."""

import functools

import owned_weights as owned
import pytest
import torch

import original_names as names
from harness import exhaustive, slow, trained_weights
from quantized_files import write_fp8, write_gguf
from ranks import train_all
from trainer_checkpoints import Shards, write_checkpoints

EXHAUSTIVE = pytest.mark.exhaustive


def assert_same_run(jobs, miniature, reference_folder, overrides, common=()):
    reference = jobs.train(miniature, *common, f"model.path={reference_folder}")
    config = jobs.config(miniature, *common, *overrides)
    assert len(jobs.witnessed(config, stop=1).metrics) == 1
    run = jobs.witnessed(config)
    assert [row["loss"] for row in run.metrics] == [row["loss"] for row in reference.metrics]
    torch.testing.assert_close(trained_weights(run), trained_weights(reference), rtol=0, atol=0)
    torch.testing.assert_close(owned.states_of(run.export_dir), owned.states_of(reference.export_dir), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("write", "miniature", "common"),
    [
        pytest.param(owned.wan_release, "wan_i2v", ["model=wan14b_i2v"], marks=pytest.mark.slow),
        pytest.param(owned.wan_release, "wan_t2v", ["model=wan1_3b"], marks=EXHAUSTIVE),
        pytest.param(
            owned.wan_release,
            "wan_t2v_two_experts",
            ["model=wan22_a14b", "model.options.expert=low_noise"],
            marks=EXHAUSTIVE,
        ),
        pytest.param(owned.wan_release, "wan_ti2v_text", ["model=wan22_5b"], marks=EXHAUSTIVE),
        pytest.param(owned.svd_file, "svd_i2v", ["model=svd"], marks=EXHAUSTIVE),
        pytest.param(owned.easyanimate_release, "easyanimate_t2v", ["model=easyanimate7b"], marks=EXHAUSTIVE),
    ],
)
def test_an_original_release(jobs, folder_of, tmp_path, write, miniature, common):
    release = write(folder_of(miniature), tmp_path / "release")
    assert_same_run(jobs, miniature, folder_of(miniature), [f"model.path={release}"], common)


@pytest.mark.exhaustive
def test_a_sat_release(jobs, folder_of, tmp_path):
    folder = folder_of("cogvideox_t2v")
    release = owned.sat_release(folder, tmp_path / "release")
    lacking = owned.components({"text_encoder": folder, "tokenizer": folder / "tokenizer"})
    assert_same_run(jobs, "cogvideox_t2v", folder, [f"model.path={release}", *lacking])


@pytest.mark.parametrize("miniature", exhaustive("wan_i2v", "wan_ti2v_text"))
def test_comfyuis_files(jobs, folder_of, tmp_path, miniature):
    files = owned.comfyui_files(folder_of(miniature), tmp_path / "models")
    configs = owned.without_weights(folder_of(miniature), tmp_path / "configs", *files)
    assert_same_run(jobs, miniature, folder_of(miniature), [f"model.path={configs}", *owned.components(files)])


def quantized_denoiser(write, folder, tmp_path):
    """Returns the override for a quantized file, and a pipeline folder with the values that it stands for."""
    state = owned.states_of(folder)["transformer"]
    # Each tensor is filled with its own number, to learn its original name from the fixture's writer.
    numbered = names.wan_denoiser({name: torch.full_like(state[name], number) for number, name in enumerate(state)})
    ours = {original: list(state)[int(tensor.flatten()[0])] for original, tensor in numbered.items()}
    rounded = write(names.wan_denoiser(state), tmp_path / "denoiser", prefix="model.diffusion_model.")
    reference = owned.with_denoiser(folder, tmp_path / "rounded", {ours[name]: rounded[name].float() for name in ours})
    assert not torch.equal(rounded["blocks.0.ffn.0.weight"].float(), state["blocks.0.ffn.net.0.proj.weight"])
    return f"model.components.transformer={tmp_path / 'denoiser'}", reference


@pytest.mark.parametrize(
    "write",
    [
        *slow(functools.partial(write_fp8, style="scale_weight")),
        *exhaustive(*(functools.partial(write_fp8, style=style) for style in ("plain", "comfy_quant", "metadata"))),
        *exhaustive(write_gguf),
    ],
)
def test_a_quantized_denoiser(jobs, folder_of, tmp_path, capsys, write):
    override, reference = quantized_denoiser(write, folder_of("wan_t2v", wide=True), tmp_path)
    assert_same_run(jobs, "wan_t2v", reference, [f"model.path={folder_of('wan_t2v', wide=True)}", override])
    assert "which is lossy" in capsys.readouterr().out


@pytest.mark.exhaustive
def test_other_trainers_shards(jobs, folder_of, tmp_path):
    folder = folder_of("wan_t2v")
    tuned = {name: tensor + 0.01 for name, tensor in owned.states_of(folder)["transformer"].items()}
    original = names.prefixed("pipe.dit.", names.wan_denoiser(tuned))
    checkpoints = [
        Shards("zero1", tmp_path / "deepspeed", tuned),
        Shards("zero2", tmp_path / "epoch-0.ckpt", original, tag="checkpoint"),
        Shards("zero3", tmp_path / "checkpoint-1", tuned, tag="pytorch_model"),
        Shards("fsdp", tmp_path / "checkpoint-2", tuned),
    ]
    write_checkpoints(checkpoints, tmp_path)
    reference = owned.with_denoiser(folder, tmp_path / "tuned", tuned)
    for checkpoint in checkpoints:
        assert_same_run(jobs, "wan_t2v", reference, [f"model.components.transformer={checkpoint.folder}"])


@pytest.mark.exhaustive
def test_a_quantized_file_is_sharded_and_quantized_as_a_folder_is(jobs, folder_of, tmp_path):
    folder = folder_of("wan_t2v", wide=True)
    override, reference = quantized_denoiser(functools.partial(write_fp8, style="comfy_quant"), folder, tmp_path)
    sources = ([f"model.path={folder}", override], [f"model.path={reference}"])
    settings = (["strategy=fsdp"], ["strategy=zero3"], ["strategy=ddp", "select=lora", "precision=fp8"])
    configs = [jobs.config("wan_t2v", *source, *setting) for setting in settings for source in sources]
    runs = train_all(configs, tmp_path, ranks=2)
    for run, expected in zip(runs[::2], runs[1::2], strict=True):
        torch.testing.assert_close(trained_weights(run), trained_weights(expected), rtol=0, atol=0)
