"""A family from outside the package: examples/ltx, by --config-dir and as an installed plugin."""

import shutil

import diffusers
import pytest
import torch
import transformers

import vidtune
from harness import ROOT, command, forked_command

EXAMPLE = ROOT / "examples" / "ltx"


@pytest.fixture(scope="module")
def ltx(tmp_path_factory, folder_of):
    folder, donor = tmp_path_factory.mktemp("ltx"), folder_of("cogvideox_t2v")
    torch.manual_seed(0)
    narrow, shallow = (8,) * 4, (1,) * 5
    vae = diffusers.AutoencoderKLLTXVideo(
        latent_channels=8,
        block_out_channels=narrow,
        decoder_block_out_channels=narrow,
        layers_per_block=shallow,
        decoder_layers_per_block=shallow,
        patch_size=1,
    )
    vae.latents_mean.uniform_(-1, 1)
    vae.latents_std.uniform_(0.5, 2)
    transformer = diffusers.LTXVideoTransformer3DModel(
        8, 8, num_attention_heads=2, attention_head_dim=12, cross_attention_dim=24, num_layers=2, caption_channels=16
    )
    diffusers.LTXPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        vae,
        transformers.T5EncoderModel.from_pretrained(donor / "text_encoder"),
        transformers.T5Tokenizer.from_pretrained(donor / "tokenizer"),
        transformer,
    ).save_pretrained(folder)
    return ["model=ltx", f"model.path={folder}", "data.size=[32,48]", "data.frames=9", "train.steps=3"]


@pytest.mark.slow
def test_a_config_dir_adds_a_family(ltx, tmp_path):
    assert "Passed" in forked_command("check", "--config-dir", EXAMPLE, *ltx, cwd=tmp_path).stdout
    forked_command("--config-dir", EXAMPLE, *ltx, "select=lora", "optim.lr=1e-2", "run.dir=run", cwd=tmp_path)

    pipe = diffusers.LTXPipeline.from_pretrained(vidtune.Run(tmp_path / "run").config.model.path)
    pipe.load_lora_weights(tmp_path / "run" / "export", weight_name="pytorch_lora_weights.safetensors")
    assert pipe.transformer.transformer_blocks[0].attn1.to_q.lora_B["default_0"].weight.any()

    refused = forked_command("export", "run", "--format", "merged", cwd=tmp_path, check=False)
    assert refused.returncode == 1
    assert "vidtune_ltx.LTX" in refused.stderr and "--config-dir" in refused.stderr
    forked_command("export", "run", "--format", "merged", "--config-dir", EXAMPLE, cwd=tmp_path)
    assert (tmp_path / "run" / "export-merged" / "model_index.json").is_file()


@pytest.mark.slow
def test_an_installed_plugin_adds_a_family_and_is_trusted(ltx, tmp_path):
    site = tmp_path / "site"
    shutil.copytree(EXAMPLE / "model", site / "vidtune_ltx" / "model")
    shutil.copy(EXAMPLE / "vidtune_ltx.py", site / "vidtune_ltx" / "__init__.py")
    (record := site / "vidtune_ltx-1.dist-info").mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: vidtune-ltx\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[vidtune.plugins]\nltx = vidtune_ltx\n")
    installed = {"cwd": tmp_path, "env": {"PYTHONPATH": str(site)}}

    assert "ltx" in command("--help", **installed).stdout
    forked_command(*ltx, "run.dir=run", "run.export=false", **installed)
    assert not (tmp_path / "run" / "export").exists()
    forked_command("export", "run", **installed)
    assert isinstance(diffusers.DiffusionPipeline.from_pretrained(tmp_path / "run" / "export"), diffusers.LTXPipeline)


def test_a_yaml_that_a_built_in_one_would_hide_is_refused(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "svd.yaml").write_text("path: mine/svd")
    with pytest.raises(vidtune.UserError, match="same name"):
        vidtune.compose(config_dirs=[tmp_path])


def test_a_typo_in_an_outside_yaml_is_named(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "mine.yaml").write_text("defaults: [svd, _self_]\nrevison: main")
    with pytest.raises(vidtune.UserError, match=r"Did you mean model\.revision"):
        vidtune.compose("model=mine", config_dirs=[tmp_path])
