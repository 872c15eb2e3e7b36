"""`vidtune convert`."""

import json
import shutil

import diffusers
import owned_weights as owned
import pytest
import torch
import transformers
from safetensors.torch import load_file

import original_names as names
import vidtune
from harness import forked_command
from quantized_files import write_fp8
from trainer_checkpoints import Shards, write_checkpoints
from vidtune.cli import convert_verb
from vidtune.jobs import convert as job

EXHAUSTIVE = pytest.mark.exhaustive


def convert(source, out, *arguments, model="wan1_3b"):
    options = convert_verb.parse([str(word) for word in (source, "--model", model, "--out", out, *arguments)])
    return job.run(**convert_verb.job_arguments(options))


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def transformer_in(folder, name="transformer"):
    return diffusers.WanTransformer3DModel.from_pretrained(folder, subfolder=name).state_dict()


@pytest.fixture(scope="module")
def wan(folder_of):
    return owned.states_of(folder_of("wan_t2v"))


@pytest.fixture
def tuned(wan):
    return {name: tensor + 0.01 for name, tensor in wan["transformer"].items()}


@pytest.fixture
def file(tuned, tmp_path):
    return owned.save(names.prefixed("diffusion_model.", names.wan_denoiser(tuned)), tmp_path / "tuned.safetensors")


@pytest.mark.slow
def test_the_command_writes_a_pipeline_around_a_base(file, tuned, wan, folder_of, tmp_path):
    base = folder_of("wan_t2v")
    done = forked_command("convert", file, "--model", "wan1_3b", "--base", base, "--out", "out", "--json", cwd=tmp_path)
    assert json.loads(done.stdout)["out"] == str(tmp_path / "out")
    assert_equal(owned.states_of(tmp_path / "out"), wan | {"transformer": tuned})


@pytest.mark.slow
def test_without_a_base_only_the_sources_model_is_written(file, tuned, wan, tmp_path):
    assert convert(file, tmp_path / "a")["components"] == ["transformer"]
    assert_equal(transformer_in(tmp_path / "a"), tuned)
    convert(owned.pickle(names.wan_vae(wan["vae"]), tmp_path / "vae.pth"), tmp_path / "b")
    assert_equal(diffusers.AutoencoderKLWan.from_pretrained(tmp_path / "b", subfolder="vae").state_dict(), wan["vae"])


@pytest.mark.parametrize(
    ("write", "miniature", "preset"),
    [
        pytest.param(owned.wan_release, "wan_i2v", "wan14b_i2v", marks=pytest.mark.slow),
        pytest.param(owned.wan_release, "wan_t2v_two_experts", "wan22_a14b", marks=EXHAUSTIVE),
        pytest.param(owned.svd_file, "svd_i2v", "svd", marks=EXHAUSTIVE),
        pytest.param(owned.easyanimate_release, "easyanimate_t2v", "easyanimate7b", marks=EXHAUSTIVE),
        pytest.param(owned.sat_release, "cogvideox_t2v", "cogvideox5b", marks=EXHAUSTIVE),
    ],
)
def test_a_release_becomes_a_pipeline(folder_of, tmp_path, write, miniature, preset):
    folder = folder_of(miniature)
    base = ["--base", folder] if write is owned.sat_release else []
    convert(write(folder, tmp_path / "release"), tmp_path / "out", *base, model=preset)
    assert_equal(owned.states_of(tmp_path / "out"), owned.states_of(folder))


def test_a_pipeline_becomes_one_file_for_comfyui(folder_of, wan, tmp_path):
    out = tmp_path / "out" / "wan.safetensors"
    convert(folder_of("wan_t2v"), out, "--format", "comfyui", "--dtype", "bf16")
    written, expected = load_file(out), names.wan_denoiser(wan["transformer"])
    assert_equal(written, {name: tensor.to(written[name].dtype) for name, tensor in expected.items()})
    assert written["blocks.0.ffn.0.weight"].dtype == torch.bfloat16
    assert written["blocks.0.modulation"].dtype == torch.float32
    assert list(out.parent.iterdir()) == [out]


def test_an_fp8_file_is_scaled_and_called_lossy(tuned, tmp_path, capsys):
    rounded = write_fp8(tuned, tmp_path / "fp8.safetensors", style="scale_weight")
    convert(tmp_path / "fp8.safetensors", tmp_path / "out")
    assert_equal(transformer_in(tmp_path / "out"), rounded)
    assert "scaled fp8, which is lossy" in capsys.readouterr().out


@pytest.mark.slow
def test_the_expert_and_the_prefix_choose_what_is_converted(folder_of, tmp_path):
    states = owned.states_of(folder_of("wan_t2v_two_experts"))
    content = {"critic": states["transformer"], "generator": states["transformer_2"]}
    source, arguments = owned.pickle(content, tmp_path / "dmd.pt"), ["model.options.expert=low_noise"]
    with pytest.raises(vidtune.UserError, match=r"several models(.|\n)*--prefix"):
        convert(source, tmp_path / "out", *arguments, model="wan22_a14b")
    convert(source, tmp_path / "out", *arguments, "--prefix", "generator", model="wan22_a14b")
    assert_equal(transformer_in(tmp_path / "out", "transformer_2"), states["transformer_2"])


@pytest.mark.slow
def test_a_trainers_transformer_is_the_expert_that_is_named(folder_of, tmp_path):
    base = folder_of("wan_t2v_two_experts")
    states, low = owned.states_of(base), "model.options.expert=low_noise"
    tuned = {name: tensor + 0.01 for name, tensor in states["transformer_2"].items()}
    owned.save(tuned, tmp_path / "checkpoint" / "transformer" / "diffusion_pytorch_model.safetensors")
    convert(tmp_path / "checkpoint", tmp_path / "a", low, "--base", base, model="wan22_a14b")
    assert_equal(owned.states_of(tmp_path / "a"), states | {"transformer_2": tuned})

    # Beside `transformer_2`, it is the first expert.
    both = names.prefixed("transformer.", tuned) | names.prefixed("transformer_2.", states["transformer"])
    convert(owned.save(both, tmp_path / "both"), tmp_path / "b", low, "--base", base, model="wan22_a14b")
    assert_equal(transformer_in(tmp_path / "b"), tuned)
    assert_equal(transformer_in(tmp_path / "b", "transformer_2"), states["transformer"])
    with pytest.raises(vidtune.UserError, match=r"only transformer_2\. Choose its expert"):
        convert(base / "transformer_2", tmp_path / "c", "--format", "comfyui", model="wan22_a14b")


@pytest.mark.slow
def test_models_without_a_denoiser_get_a_subfolder_each(wan, tmp_path, capsys):
    owned.pickle(names.wan_vae(wan["vae"]), tmp_path / "files" / "vae.pth")
    owned.pickle(names.wan_umt5(wan["text_encoder"]), tmp_path / "files" / "umt5.pth")
    written = convert(tmp_path / "files", tmp_path / "out")["components"]
    lines = [line.strip() for line in capsys.readouterr().out.splitlines() if ".from_pretrained(" in line]
    loaded = [eval(line, {"diffusers": diffusers, "transformers": transformers}).state_dict() for line in lines]
    assert_equal(dict(zip(written, loaded, strict=True)), {name: wan[name] for name in ("text_encoder", "vae")})


@pytest.mark.slow
def test_the_overrides_apply_to_what_is_converted(file, tuned, wan, folder_of, tmp_path):
    base, vae = folder_of("wan_t2v"), owned.pickle(names.wan_vae(wan["vae"]), tmp_path / "vae.pth")
    convert(vae, tmp_path / "a", "--base", base, "--dtype", "fp16")
    stored = {name: load_file(next((tmp_path / "a" / name).glob("*.safetensors"))) for name in ("vae", "transformer")}
    assert_equal(stored, {"vae": {k: v.half() for k, v in wan["vae"].items()}, "transformer": wan["transformer"]})

    convert(owned.wan_release(base, tmp_path / "release"), tmp_path / "b", f"model.components.transformer={file}")
    assert_equal(owned.states_of(tmp_path / "b"), wan | {"transformer": tuned})

    lora = owned.save({"proj_out.diff_b": tuned["proj_out.bias"]}, tmp_path / "lora")
    for source, arguments, message in [
        (vae, [f"model.loras=[{lora}]"], "model.loras has no effect"),
        (vae, [f"model.components.text_encoder={base}"], "model.components has no effect"),
        (file, [f"model.components.vae={vae}", "--format", "comfyui"], "model.components has no effect"),
        (file, [f"model.components.transformer={file}"], "Give the file to convert as the source"),
        (file, ["model.revision=main"], "model.revision has no effect"),
    ]:
        with pytest.raises(vidtune.UserError, match=message):
            convert(source, tmp_path / "c", *arguments)


@pytest.mark.slow
def test_a_lora_is_converted_or_merged(file, tuned, folder_of, tmp_path):
    width = len(tuned["blocks.0.attn1.to_q.weight"])
    down, up = torch.randn(2, width), torch.randn(width, 2)
    layer = "lora_unet_blocks_0_self_attn_q"
    tensors = {f"{layer}.lora_down.weight": down, f"{layer}.lora_up.weight": up, f"{layer}.alpha": torch.tensor(1.0)}
    lora = owned.save(tensors, tmp_path / "style.safetensors")

    convert(lora, tmp_path / "comfy.safetensors", "--format", "comfyui", "--base", folder_of("wan_t2v"))
    written = {key.split(".")[-2]: tensor for key, tensor in load_file(tmp_path / "comfy.safetensors").items()}
    torch.testing.assert_close(written["lora_B"] @ written["lora_A"], up @ down / 2)

    convert(file, tmp_path / "merged", f"model.loras=[{lora}]")
    name = "blocks.0.attn1.to_q.weight"
    torch.testing.assert_close(transformer_in(tmp_path / "merged"), tuned | {name: tuned[name] + up @ down / 2})


@pytest.mark.exhaustive
def test_shards_are_joined_and_filled_from_the_base(folder_of, wan, tuned, tmp_path, capsys):
    frozen = tuple(name for name in tuned if ".ffn." in name)
    lightning = names.prefixed("pipe.dit.", names.wan_denoiser(tuned))
    whole = [
        Shards("zero3", tmp_path / "last.ckpt", lightning, tag="checkpoint"),
        Shards("fsdp", tmp_path / "f", tuned),
    ]
    partial = Shards("zero2", tmp_path / "partial", tuned, frozen=frozen, exclude_frozen=True)
    write_checkpoints([*whole, partial], tmp_path)
    for checkpoint in whole:
        convert(checkpoint.folder, tmp_path / checkpoint.strategy)
        assert_equal(transformer_in(tmp_path / checkpoint.strategy), tuned)

    with pytest.raises(vidtune.UserError, match=r"lacks some(.|\n)*--base"):
        convert(partial.folder, tmp_path / "out")
    convert(partial.folder, tmp_path / "out", "--base", folder_of("wan_t2v"))
    assert_equal(transformer_in(tmp_path / "out"), tuned | {name: wan["transformer"][name] for name in frozen})
    assert f"lacks {len(frozen)} of its tensors" in capsys.readouterr().out

    next(whole[0].folder.glob("checkpoint/*rank_1_*optim_states.pt")).unlink()
    with pytest.raises(vidtune.UserError, match="rank 1"):
        convert(whole[0].folder, tmp_path / "incomplete")


@pytest.mark.parametrize(
    ("out", "arguments", "message"),
    [
        ("out", ["--alpha", "8"], "--alpha has no effect"),
        ("out", ["optim.lr=1"], "optim.lr=1 has no effect"),
        ("out", ["--model", "wan13b"], "Did you mean wan1_3b"),
        ("out", ["--base", "./nowhere"], "neither a folder"),
        ("out", ["--prefix", "student"], "begin with diffusion_model"),
        ("out.safetensors", [], "diffusers' format is a folder"),
        ("tuned.safetensors", ["--format", "comfyui"], "already exists, and is kept"),
        (".", [], "already exists, and is kept"),
    ],
)
def test_a_mistake_is_refused_and_writes_nothing(file, tmp_path, out, arguments, message):
    before = file.read_bytes()
    with pytest.raises(vidtune.UserError, match=message):
        convert(file, tmp_path / out, *arguments)
    assert list(tmp_path.iterdir()) == [file] and file.read_bytes() == before


@pytest.mark.slow
def test_another_familys_weights_are_refused(file, folder_of, tmp_path):
    with pytest.raises(vidtune.UserError, match="holds no component of"):
        convert(file, tmp_path / "out", "--base", folder_of("svd_i2v"), model="svd")
    source = shutil.copytree(folder_of("cogvideox_t2v") / "transformer", tmp_path / "cog")
    with pytest.raises(vidtune.UserError, match=r"does not know CogVideoX's key names\. Use --format diffusers"):
        convert(source, tmp_path / "out", "--format", "comfyui", model="cogvideox5b")
