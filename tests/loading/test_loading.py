import json
import shutil

import diffusers
import huggingface_hub.constants
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations import hub_kernels

import vidtune
from miniatures import FAMILIES
from vidtune.denoiser.build import MetaDenoiser
from vidtune.denoiser.precision import Precision
from vidtune.denoiser.selection import Selection
from vidtune.loading.pretrained import HubParts
from vidtune.models.factory import open_adapter
from vidtune.utils.modules import CPU
from vidtune.utils.tensor_files import read_shards, write_shards

WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"


@pytest.fixture
def wan(folder_of, tmp_path):
    return shutil.copytree(folder_of("wan_t2v"), tmp_path / "wan")


def rewrite(path, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, {"format": "pt"})


@pytest.mark.parametrize("miniature", [*FAMILIES, "cogvideox_i2v"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_filling_gives_what_from_pretrained_gives(jobs, folder_of, miniature, dtype):
    adapter = jobs.adapter(miniature)
    ours = MetaDenoiser.create(adapter, Selection([]), Precision(dtype, dtype, dtype)).materialize(CPU)
    stock = type(ours).from_pretrained(folder_of(miniature) / adapter.denoiser, dtype=dtype)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert not any(tensor.is_meta for tensor in (*ours.parameters(), *ours.buffers()))


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        (WEIGHTS, lambda t: t.pop("blocks.1.attn1.to_q.weight"), r"1 missing \(such as blocks.1.attn1.to_q.weight"),
        (WEIGHTS, lambda t: t.update(stray=torch.ones(1)), "1 unexpected"),
        (WEIGHTS, lambda t: t.update({"proj_out.bias": torch.ones(3)}), "1 of another shape"),
        ("vae/diffusion_pytorch_model.safetensors", lambda t: t.pop("quant_conv.bias"), "1 missing"),
        ("text_encoder/model.safetensors", lambda t: t.pop("encoder.final_layer_norm.weight"), "1 missing"),
    ],
)
def test_weights_that_do_not_fit_are_refused(jobs, wan, file, change, message):
    rewrite(wan / file, change)
    with pytest.raises(vidtune.UserError, match=message):
        jobs.train("wan_t2v", f"model.path={wan}")


@pytest.mark.slow
def test_tensors_that_diffusers_ignores_are_ignored(jobs, wan):
    rewrite(wan / WEIGHTS, lambda tensors: tensors.update({"blocks.0.attn2.norm_added_q.weight": torch.ones(24)}))
    assert jobs.train("wan_t2v", f"model.path={wan}").result["status"] == "completed"


def test_a_cut_off_file_is_named(jobs, wan):
    (wan / WEIGHTS).write_bytes((wan / WEIGHTS).read_bytes()[:-100])
    with pytest.raises(vidtune.UserError, match=r"model\.safetensors is damaged or cut off"):
        jobs.train("wan_t2v", f"model.path={wan}")


@pytest.mark.slow
def test_pickled_weights_are_opened_only_as_a_component(jobs, wan):
    torch.save(load_file(wan / WEIGHTS), (wan / WEIGHTS).with_suffix(".bin"))
    (wan / WEIGHTS).unlink()
    with pytest.raises(vidtune.UserError, match="pickled weights") as refusal:
        jobs.train("wan_t2v", f"model.path={wan}")
    advice = str(refusal.value).rpartition(" ")[2]
    jobs.adapter("wan_t2v", f"model.path={wan}", advice).parts.require_weights()


def test_a_folder_cannot_name_code_to_run(jobs, wan):
    index = json.loads((wan / "model_index.json").read_text())
    (wan / "model_index.json").write_text(json.dumps(index | {"vae": ["planted", "LatentScale"]}))
    with pytest.raises(vidtune.UserError, match="not a stock class"):
        jobs.adapter("wan_t2v", f"model.path={wan}")


@pytest.mark.slow
def test_shards_and_half_precision_variants_load(jobs, folder_of, tmp_path):
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder_of("wan_t2v"))
    pipe.save_pretrained(tmp_path / "sharded", max_shard_size="10KB")
    pipe.save_pretrained(tmp_path / "variant", variant="fp16")
    losses = [
        jobs.train("wan_t2v", f"model.path={path}").metrics[-1]["loss"]
        for path in (folder_of("wan_t2v"), tmp_path / "sharded", tmp_path / "variant")
    ]
    assert losses == pytest.approx([losses[0]] * 3, rel=1e-6)
    for run in ("run1", "run2"):
        assert diffusers.DiffusionPipeline.from_pretrained(tmp_path / run / "export").text_encoder


def test_our_shards_load_in_diffusers(folder_of, tmp_path):
    stock = diffusers.WanTransformer3DModel.from_pretrained(folder_of("wan_t2v") / "transformer")
    stock.save_config(tmp_path)
    write_shards(tmp_path, "diffusion_pytorch_model", stock.state_dict().items(), limit=20_000)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    torch.testing.assert_close(type(stock).from_pretrained(tmp_path).state_dict(), stock.state_dict())
    torch.testing.assert_close(dict(read_shards(tmp_path, "diffusion_pytorch_model")), stock.state_dict())


@pytest.mark.slow
def test_a_hub_id_loads_from_the_hub_cache(jobs, folder_of, tmp_path, monkeypatch):
    repo, commit = tmp_path / "hub" / "models--THUDM--CogVideoX-5b", "ab" * 20
    shutil.copytree(folder_of("cogvideox_t2v"), repo / "snapshots" / commit)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))

    assert isinstance(jobs.adapter("cogvideox_t2v", "model.path=THUDM/CogVideoX-5b").parts, HubParts)
    run = jobs.train("cogvideox_t2v", "model.path=THUDM/CogVideoX-5b", "select=lora")
    card = (run.export_dir / "README.md").read_text()
    assert "base_model: THUDM/CogVideoX-5b" in card and commit in card
    # A later export uses the commit that trained, wherever the branch has moved since.
    (repo / "refs" / "main").write_text("cd" * 20)
    assert diffusers.DiffusionPipeline.from_pretrained(jobs.export(run, "merged")).transformer


@pytest.mark.parametrize(
    ("name", "file"),
    [("Wan-AI/Wan2.1-T2V-1.3B", "config.json"), ("alibaba-pai/EasyAnimateV5.1-7b-zh", "model_index.json")],
)
def test_an_original_release_on_the_hub_is_to_be_downloaded_first(jobs, tmp_path, monkeypatch, name, file):
    repo, commit = tmp_path / "hub" / f"models--{name.replace('/', '--')}", "ab" * 20
    (repo / "snapshots" / commit).mkdir(parents=True)
    (repo / "snapshots" / commit / file).write_text("{}")
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    with pytest.raises(vidtune.UserError, match=f"hf download {name} --local-dir"):
        jobs.adapter("wan_t2v", f"model.path={name}")


def test_an_unreachable_hub_is_explained(jobs):
    with pytest.raises(vidtune.UserError, match=r"could not be fetched(.|\n)*model\.weights=random"):
        jobs.adapter("wan_t2v", "model.path=nobody/nothing")


@pytest.mark.slow
def test_random_weights_need_only_a_folders_configs(jobs, wan):
    for path in wan.rglob("*.safetensors"):
        path.unlink()
    run = jobs.train("wan_t2v", f"model.path={wan}", "model.weights=random")
    assert isinstance(diffusers.DiffusionPipeline.from_pretrained(run.export_dir), diffusers.WanPipeline)


def test_another_family_is_refused_with_its_presets(jobs, folder_of):
    with pytest.raises(vidtune.UserError, match=r"StableVideoDiffusionPipeline(.|\n)*model=svd, svd_xt"):
        jobs.adapter("wan_t2v", f"model.path={folder_of('svd_i2v')}")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"Wan2.1_VAE.pth": ""}, "Wan2.1_VAE.pth is empty"),
        ({"config.json": '{"_class_name": "WanModel"}'}, "no model_index.json and no weights"),
        ({"transformer/1000/mp_rank_00_model_states.pt": ""}, "model_states.pt is empty"),
        ({"svd_xt.safetensors": ""}, "svd_xt.safetensors is empty"),
        ({"model_index.json": "{}", "transformer/config.json": '{"_class_name": "Transformer3DModel"}'}, "V2 or V4"),
        ({"notes.txt": ""}, "no model_index.json"),
    ],
)
def test_a_folder_without_a_usable_model_is_explained(jobs, tmp_path, files, message):
    for name, text in files.items():
        (tmp_path / "model" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "model" / name).write_text(text)
    with pytest.raises(vidtune.UserError, match=message):
        jobs.adapter("easyanimate_t2v", f"model.path={tmp_path / 'model'}")


@pytest.mark.parametrize(
    ("miniature", "override", "message"),
    [
        ("wan_t2v", "model.options.exprt=low_noise", "Did you mean expert"),
        ("wan_t2v", "model.options.expert=low_noise", "has one"),
        ("wan_t2v", "model.options.task=i2v", "does only t2v"),
        ("svd_i2v", "model.options.motion_bucket_id=fast", "wrong type"),
        ("cogvideox_t2v", "model.options.image_scale=1", "image-to-video"),
        ("easyanimate_t2v", "model.options.masks={start:1}", "is for inpainting"),
        ("easyanimate_inpaint", "model.options.masks={strat:1}", "Did you mean start"),
        ("wan_t2v", "model.revision=v2", "no effect on the folder"),
        ("wan_t2v", "model.adapter=nowhere.Adapter", "cannot be imported"),
        ("wan_t2v", "train.condition_noise=0.1", "adds none"),
        ("wan_t2v", "objective.mean=1", "logit_normal"),
        ("cogvideox_i2v", "data.frames=17", "takes only 9×32×32"),
    ],
)
def test_a_setting_that_cannot_take_effect_is_refused(jobs, miniature, override, message):
    with pytest.raises(vidtune.UserError, match=message):
        jobs.train(miniature, override)


def test_a_part_that_only_the_export_needs_is_missed_before_training(jobs, folder_of, tmp_path):
    experts = shutil.copytree(folder_of("wan_t2v_two_experts"), tmp_path / "experts")
    (experts / "transformer_2" / "diffusion_pytorch_model.safetensors").unlink()
    with pytest.raises(vidtune.UserError, match=r"transformer_2.* is missing"):
        jobs.train("wan_t2v", f"model.path={experts}")
    assert vidtune.Run(tmp_path / "run0").metrics == []


@pytest.mark.parametrize(
    ("miniature", "part"), [(None, "text_encoder"), ("wan_i2v", "image_encoder"), ("easyanimate_t2v", "text_encoder")]
)
def test_a_stored_encoder_loads_on_an_offline_gpu_machine(jobs, monkeypatch, miniature, part):
    """On CUDA, transformers would replace the encoder's activations with kernels that it downloads from the hub."""
    parts = (jobs.adapter(miniature) if miniature else open_adapter(vidtune.compose().model)).parts
    tokens, pixels = torch.tensor([[3, 4, 5]]), torch.ones(1, 3, *[getattr(parts.config(part), "image_size", 1)] * 2)
    inputs = {"input_ids": tokens} if part == "text_encoder" else {"pixel_values": pixels}
    expected = parts.load(part)(**inputs)[0]

    monkeypatch.setattr(hub_kernels, "get_device_type", lambda *_: "cuda", raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_, **__: (9, 0))
    assert huggingface_hub.constants.HF_HUB_OFFLINE
    assert torch.equal(parts.load(part)(**inputs)[0], expected)
