"""EasyAnimate V3's release opens with all of its oddities, and its exports are in the same layout."""

import json
import re
import shutil

import diffusers
import huggingface_hub
import pytest
import torch
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import load_file, save_file

import vidtune
from miniatures import V3
from vidtune.cli import convert_verb
from vidtune.denoiser.selection import Selection
from vidtune.export import formats
from vidtune.export.exporter import predict_fixed_input
from vidtune.jobs import convert
from vidtune.loading.parts import bundled
from vidtune.loading.random_weights import DescribedParts
from vidtune.models.easyanimate_v3.adapter import EasyAnimateV3
from vidtune.models.easyanimate_v3.transformer import EasyAnimateV3Transformer
from vidtune.models.factory import open_adapter
from vidtune.utils import tensor_files
from vidtune.utils.modules import CPU, relative_error

REPO = "alibaba-pai/EasyAnimateV3-XL-2-InP-512x512"
WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
MODELS = ("text_encoder", "vae", "transformer", "image_encoder")
LORA = ("select=lora", "select.rank=8", "select.alpha=2", "select.patterns=[to_v,long_connect_fc]", "optim.lr=3e-2")


def read(path):
    return json.loads(path.read_text())


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def take(path):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    path.unlink()
    return tensors


@pytest.fixture
def release(folder_of, tmp_path):
    """The miniature, with what the released folders have or may have."""
    folder = shutil.copytree(folder_of(V3), tmp_path / "release")
    diffusers.DPMSolverMultistepScheduler(beta_end=0.5).save_pretrained(folder / "scheduler")
    config = folder / "transformer" / "config.json"
    config.write_text(json.dumps(read(config) | {"decay": 0.9999}))

    text = take(folder / "text_encoder" / "model.safetensors")
    shard_of = {name: f"model.fp16-0000{index % 2 + 1}-of-00002.safetensors" for index, name in enumerate(text)}
    for shard in set(shard_of.values()):
        save_file({name: text[name] for name in text if shard_of[name] == shard}, folder / "text_encoder" / shard)
    index = {"metadata": {}, "weight_map": shard_of}
    (folder / "text_encoder" / "model.safetensors.index.json").write_text(json.dumps(index))

    vae = take(folder / "vae" / "diffusion_pytorch_model.safetensors")
    torch.save(vae | {"loss.logvar": torch.zeros(())}, folder / "vae" / "diffusion_pytorch_model.bin")
    vision = take(folder / "image_encoder" / "model.safetensors")
    positions = {"vision_model.embeddings.position_ids": torch.arange(5)[None]}
    torch.save(vision | positions, folder / "image_encoder" / "pytorch_model.bin")
    return folder


@pytest.fixture
def snapshot(release, tmp_path, monkeypatch):
    """The folder that a stand-in for the hub downloads the release to."""
    snapshot = tmp_path / "snapshots" / ("ab" * 20)

    def download(repo, allow_patterns, ignore_patterns, **_):
        for name in filter_repo_objects(
            files_in(release), allow_patterns=allow_patterns, ignore_patterns=ignore_patterns
        ):
            (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(release / name, snapshot / name)
        return snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return snapshot


def assert_same_pipeline(pipe, folder):
    expected = vidtune.EasyAnimateV3Pipeline.from_pretrained(folder)
    for name in MODELS:
        torch.testing.assert_close(*(getattr(one, name).state_dict() for one in (pipe, expected)), rtol=0, atol=0)
    assert pipe.image_processor.crop_size == expected.image_processor.crop_size
    assert isinstance(pipe.scheduler, diffusers.EulerDiscreteScheduler) and pipe.scheduler.config.beta_end == 0.02


def assert_released_layout(folder):
    index = read(folder / "model_index.json")
    assert index["_class_name"] == "PixArtAlphaPipeline" and "image_encoder" not in index
    assert (index["transformer"], index["vae"]) == (["diffusers", "Transformer2DModel"], ["diffusers", "AutoencoderKL"])
    assert read(folder / "transformer" / "config.json")["_class_name"] == "Transformer3DModel"
    assert read(folder / "vae" / "config.json")["_class_name"] == "AutoencoderKL"
    assert {path.name for path in folder.iterdir() if path.is_dir()} == {*MODELS, "tokenizer", "scheduler"}
    assert {WEIGHTS, "image_encoder/preprocessor_config.json"} < files_in(folder)


def follow_the_card(folder, monkeypatch, base=None):
    code = re.search(r"```python\n(.*)```", (folder / "README.md").read_text(), re.DOTALL)[1]
    code = code.replace(f"path/to/{base.name}", str(base)) if base else code
    monkeypatch.chdir(folder)
    exec(code.replace("torch.bfloat16", "torch.float32"), names := {})
    return names["pipe"]


@pytest.mark.slow
def test_the_release_opens_as_it_is(release, folder_of):
    assert_released_layout(folder_of(V3))
    assert_same_pipeline(vidtune.EasyAnimateV3Pipeline.from_pretrained(release), folder_of(V3))


@pytest.mark.slow
def test_the_hub_gives_the_shards_that_the_index_names_and_the_pickles(snapshot, folder_of):
    parts = open_adapter(vidtune.compose("model=easyanimate_v3_512").model).parts
    assert (parts.origin, parts.commit) == (REPO, snapshot.name)
    assert not [name for name in files_in(snapshot) if name.endswith((".safetensors", ".bin"))]
    assert_same_pipeline(vidtune.EasyAnimateV3Pipeline.from_pretrained(REPO), folder_of(V3))


@pytest.fixture
def unlike_bundled(release, tmp_path):
    """Give the release other values than the bundled configs assume, and return a file of a transformer with those."""
    # A size's embedding takes a third of the width.
    transformer = {"sample_size": 128, "num_attention_heads": 6, "cross_attention_dim": 96}
    for name, change in (("vae", {"scaling_factor": 0.5}), ("transformer", transformer)):
        (release / name / "config.json").write_text(json.dumps(read(release / name / "config.json") | change))
    model = EasyAnimateV3Transformer.from_config(read(release / "transformer" / "config.json"))
    save_file(model.state_dict(), tmp_path / "tuned.safetensors")
    return tmp_path / "tuned.safetensors"


def assert_values_of_the_release(adapter):
    assert adapter.vae.scaling_factor == 0.5
    assert adapter.parts.empty("transformer").adaln_single.emb.use_additional_conditions


def test_the_values_that_differ_between_releases_come_from_the_folder(jobs, release, unlike_bundled):
    assert_values_of_the_release(jobs.adapter(V3, f"model.path={release}"))


@pytest.mark.slow
def test_they_come_from_the_repository_for_the_users_own_files(unlike_bundled, snapshot, folder_of, tmp_path):
    component = f"model.components.transformer={unlike_bundled}"
    others = [
        f"model.components.{name}={folder_of(V3)}" for name in ("vae", "text_encoder", "image_encoder", "tokenizer")
    ]
    # The memory plan of every job opens the model with random weights.
    cases = [[component], [component, *others], [component, "model.weights=random"], [f"model.path={unlike_bundled}"]]
    for overrides in cases:
        assert_values_of_the_release(open_adapter(vidtune.compose("model=easyanimate_v3_512", *overrides).model))

    options = convert_verb.parse([str(unlike_bundled), "--model=easyanimate_v3_512", f"--out={tmp_path / 'out'}"])
    convert.run(**convert_verb.job_arguments(options))
    assert read(tmp_path / "out" / "transformer" / "config.json")["sample_size"] == 128
    assert not [name for name in files_in(snapshot) if name.endswith((".safetensors", ".bin"))]


def test_without_the_hub_the_users_files_are_refused_and_get_no_assumed_values(folder_of):
    config = vidtune.compose("model=easyanimate_v3_512", f"model.components.vae={folder_of(V3)}")
    with pytest.raises(vidtune.UserError, match=f"sample_size and scaling_factor in the configs of {REPO}"):
        open_adapter(config.model)


def test_a_pickle_that_lacks_a_tensor_is_refused(jobs, release):
    path = release / "vae" / "diffusion_pytorch_model.bin"
    torch.save({name: value for name, value in torch.load(path).items() if name != "quant_conv.bias"}, path)
    with pytest.raises(vidtune.UserError, match=r"1 missing \(such as quant_conv.bias"):
        jobs.adapter(V3, f"model.path={release}").parts.load("vae")


def test_another_family_is_told_apart_both_ways(jobs, folder_of):
    with pytest.raises(vidtune.UserError, match="model=easyanimate_v3_512, easyanimate_v3_768, easyanimate_v3_960"):
        jobs.adapter("easyanimate_t2v", f"model.path={folder_of(V3)}")
    with pytest.raises(vidtune.UserError, match="holds a WanPipeline"):
        vidtune.EasyAnimateV3Pipeline.from_pretrained(folder_of("wan_t2v"))


def test_an_export_of_random_weights_has_the_released_layout_and_is_never_sharded(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files.write_shards, "__defaults__", (1000,))
    formats.PipelineFormat(EasyAnimateV3(DescribedParts(V3, bundled("miniature", V3))), Selection([])).write(tmp_path)
    assert_released_layout(tmp_path)


@pytest.mark.slow
def test_a_rehearsed_run_exports_the_files_and_names_of_its_release(jobs, release, monkeypatch):
    patterns = "select.patterns=[transformer_blocks,proj_out,pos_embed,long_connect_fc]"
    job, model, _ = jobs.live(V3, f"model.path={release}", "select=regex", patterns, "run.rehearse=true")
    export = job.run.export_dir
    assert_released_layout(export)
    assert files_in(export) == files_in(release) | {"README.md"}
    assert read(export / "transformer" / "config.json").items() >= read(release / "transformer" / "config.json").items()
    base, trained = load_file(release / WEIGHTS), load_file(export / WEIGHTS)
    assert trained.keys() == base.keys() and any(name.endswith(".pe") for name in trained)

    live = predict_fixed_input(model, job.adapter, CPU)
    exported = predict_fixed_input(follow_the_card(export, monkeypatch).transformer, job.adapter, CPU)
    assert relative_error(exported, live) < 1e-5
    with pytest.raises(vidtune.UserError, match="--format merged"):
        jobs.export(job.run, "comfyui")


@pytest.mark.slow
def test_a_lora_loads_in_every_format_and_in_upstreams_own(jobs, folder_of, monkeypatch):
    job, model, _ = jobs.live(V3, *LORA, "run.rehearse=true")
    live = predict_fixed_input(model, job.adapter, CPU)
    folders = {kind: jobs.export(job.run, kind) for kind in ("denoiser", "comfyui")} | {"lora": job.run.export_dir}
    for kind, folder in folders.items():
        loaded = predict_fixed_input(follow_the_card(folder, monkeypatch, folder_of(V3)).transformer, job.adapter, CPU)
        assert relative_error(loaded, live) < 1e-5, kind
    assert read(folders["denoiser"] / "transformer" / "config.json")["_class_name"] == "Transformer3DModel"

    # Upstream adds alpha / rank · up · down to the weight of the layer whose name, with underscores, is in the key.
    base = vidtune.EasyAnimateV3Pipeline.from_pretrained(folder_of(V3)).transformer
    assert relative_error(predict_fixed_input(base, job.adapter, CPU), live) > 0.01
    file = load_file(folders["comfyui"] / "comfyui_lora.safetensors")
    for name, layer in base.named_modules():
        stem = f"lora_unet__{name.replace('.', '_')}"
        if f"{stem}.alpha" in file:
            up, down, alpha = (file.pop(f"{stem}.{end}") for end in ("lora_up.weight", "lora_down.weight", "alpha"))
            layer.weight.data += alpha / len(down) * up @ down
    assert file == {}
    assert relative_error(predict_fixed_input(base, job.adapter, CPU), live) < 1e-5
