import re
import shutil

import diffusers
import pytest
import torch
from safetensors.torch import load_file

import original_names
import vidtune
from miniatures import FAMILIES
from vidtune.export import formats
from vidtune.export.exporter import predict_fixed_input
from vidtune.jobs import export
from vidtune.utils.modules import CPU, relative_error

# A scale of 1/4, and enough training that applying it at 1 would show.
LORA = ("select=lora", "select.rank=8", "select.alpha=2", "optim.lr=3e-2", "train.steps=3")


def follow_the_card(folder, monkeypatch, base=None):
    """Runs the lines that the model card gives, in fp32, with the base's folder in place of its placeholder."""
    code = re.search(r"```python\n(.*)```", (folder / "README.md").read_text(), re.DOTALL)[1]
    code = code.replace(f"path/to/{base.name}", str(base)) if base else code
    code = code.partition("\n\n")[0]  # What follows calls the pipeline on the user's own files.
    monkeypatch.chdir(folder)
    exec(re.sub(r"torch\.b?float16", "torch.float32", code), names := {})
    return names["pipe"]


def output_of(pipe, adapter):
    return predict_fixed_input(getattr(pipe, adapter.denoiser), adapter, CPU)


@pytest.mark.parametrize(
    ("miniature", "extra", "kinds"),
    [
        ("wan_t2v", [], ["diffusers", "merged", "denoiser", "comfyui"]),
        ("wan_i2v", ["select.rslora=true"], ["diffusers", "merged", "comfyui"]),
        ("wan_i2v", ["select.patterns=[.]"], ["diffusers", "merged", "comfyui"]),
        ("wan_t2v_two_experts", ["model.options.expert=low_noise"], ["diffusers", "merged", "denoiser", "comfyui"]),
        ("wan_t2v", ["select.dora=true"], ["diffusers", "merged"]),
        *(
            pytest.param(*case, ["diffusers", "merged", "comfyui"], marks=pytest.mark.exhaustive)
            for case in (("wan_vace", []), ("wan_vace", ["select.patterns=[.]"]), ("wan_flf", []))
        ),
        ("cogvideox_i2v", ["select.dropout=0.1"], ["diffusers", "merged"]),
        ("easyanimate_t2v", ["select.dora=true"], ["diffusers", "merged"]),
        pytest.param("svd_i2v", [], ["diffusers", "merged", "denoiser"], marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.slow
@pytest.mark.filterwarnings("error:::peft.*")
def test_a_lora_gives_the_live_output_in_every_format(jobs, folder_of, monkeypatch, miniature, extra, kinds):
    job, model, _ = jobs.live(miniature, *LORA, *extra)
    live = predict_fixed_input(model, job.adapter, CPU)
    base = output_of(diffusers.DiffusionPipeline.from_pretrained(folder_of(miniature)), job.adapter)
    assert relative_error(base, live) > 0.01
    assert {path.name for path in job.run.export_dir.iterdir()} == {"pytorch_lora_weights.safetensors", "README.md"}
    for kind in kinds:
        pipe = follow_the_card(jobs.export(job.run, kind), monkeypatch, folder_of(miniature))
        assert relative_error(output_of(pipe, job.adapter), live) < 1e-5, kind


@pytest.mark.parametrize("miniature", [*FAMILIES, "wan_i2v_two_experts"])
@pytest.mark.slow
def test_a_pipeline_export_gives_the_live_output_and_copies_the_rest(jobs, folder_of, monkeypatch, miniature):
    job, model, _ = jobs.live(miniature, "select=temporal", "optim.lr=1e-2")
    pipe = diffusers.DiffusionPipeline.from_pretrained(job.run.export_dir)
    assert relative_error(output_of(pipe, job.adapter), predict_fixed_input(model, job.adapter, CPU)) < 1e-5
    assert type(follow_the_card(job.run.export_dir, monkeypatch)) is type(pipe)
    for path in job.run.export_dir.glob("*/*.safetensors"):
        original = folder_of(miniature) / path.relative_to(job.run.export_dir)
        assert not path.samefile(original)
        assert (path.read_bytes() == original.read_bytes()) == (path.parent.name != job.adapter.denoiser)


@pytest.mark.slow
def test_half_precision_training_exports_frozen_weights_unrounded(jobs, folder_of):
    run, file = jobs.train("wan_t2v", "select=temporal", "precision=bf16"), "diffusion_pytorch_model.safetensors"
    base, exported = (load_file(folder / "transformer" / file) for folder in (folder_of("wan_t2v"), run.export_dir))
    assert {name for name in base if not torch.equal(base[name], exported[name])} == {n for n in base if "attn1" in n}


@pytest.mark.slow
def test_comfyui_files_have_wans_original_names(jobs, folder_of, monkeypatch):
    lora = load_file(jobs.export(jobs.train("wan_t2v", *LORA), "comfyui") / "comfyui_lora.safetensors")
    assert {
        "diffusion_model.blocks.0.self_attn.o.lora_A.weight",
        "diffusion_model.blocks.1.cross_attn.k.lora_B.weight",
    } < lora.keys()

    job, model, _ = jobs.live("wan_i2v")
    folder = jobs.export(job.run, "comfyui")
    names = load_file(folder / "comfyui_model.safetensors").keys()
    assert {"blocks.0.norm3.weight", "blocks.0.cross_attn.k_img.bias", "head.modulation", "img_emb.proj.4.bias"} < names
    reloaded = output_of(follow_the_card(folder, monkeypatch, folder_of("wan_i2v")), job.adapter)
    assert relative_error(reloaded, predict_fixed_input(model, job.adapter, CPU)) < 1e-5


@pytest.mark.exhaustive
@pytest.mark.parametrize("miniature", ["wan_vace", "wan_flf"])
def test_the_comfyui_file_of_a_model_with_inputs_is_the_originals(jobs, folder_of, monkeypatch, miniature):
    job, model, _ = jobs.live(miniature)
    folder = jobs.export(job.run, "comfyui")
    written = load_file(folder / "comfyui_model.safetensors")
    torch.testing.assert_close(written, original_names.wan_denoiser(model.state_dict()), rtol=0, atol=0)
    reloaded = output_of(follow_the_card(folder, monkeypatch, folder_of(miniature)), job.adapter)
    assert relative_error(reloaded, predict_fixed_input(model, job.adapter, CPU)) < 1e-5


@pytest.mark.parametrize(
    ("miniature", "extra", "kind", "message"),
    [
        ("cogvideox_t2v", "select.rank=2", "comfyui", "does not know CogVideoX's key names"),
        ("wan_t2v", "select.dora=true", "comfyui", "DoRA"),
        pytest.param("wan_i2v", "select.dora=true", "diffusers", "add_k_proj", marks=pytest.mark.exhaustive),
        ("wan_t2v", "select.modules=[proj_out]", "diffusers", "trained in full"),
    ],
)
@pytest.mark.slow
def test_what_a_format_cannot_express_is_refused(jobs, miniature, extra, kind, message):
    run = jobs.train(miniature, "select=lora", extra, "run.export=false")
    with pytest.raises(vidtune.UserError, match=f"{message}.*--format merged"):
        jobs.export(run, kind)


@pytest.mark.slow
def test_a_wrong_export_is_caught_and_not_kept(jobs, monkeypatch):
    run = jobs.train("wan_t2v", *LORA, "run.export=false")
    write = formats.write_lora

    def forgetting_alpha(folder, lora, *rest):
        write(folder, type(lora)(lora.targets, lora.rank, alpha=lora.rank), *rest)

    monkeypatch.setattr(formats, "write_lora", forgetting_alpha)
    with pytest.raises(vidtune.UserError, match="differs from the trained model"):
        jobs.export(run, "diffusers")
    assert [path.name for path in jobs.folder.iterdir()] == ["run0"]


@pytest.mark.slow
def test_an_export_overwrites_nothing(jobs):
    run = jobs.train("wan_t2v")
    with pytest.raises(vidtune.UserError, match="already exists"):
        export.run(run.config, str(run.checkpoints[-1]), "merged", str(run.export_dir))


@pytest.mark.slow
def test_an_export_outlives_its_base_folder(jobs, folder_of, tmp_path):
    base = shutil.copytree(folder_of("wan_t2v"), tmp_path / "base")
    run = jobs.train("wan_t2v", f"model.path={base}")
    shutil.rmtree(base)
    assert diffusers.DiffusionPipeline.from_pretrained(run.export_dir).vae


@pytest.mark.parametrize("precision", ["bf16_pure", "fp8", "nf4"])
@pytest.mark.slow
def test_lossy_training_exports(jobs, precision):
    run = jobs.train("wan_t2v", *LORA, f"precision={precision}")
    assert diffusers.DiffusionPipeline.from_pretrained(jobs.export(run, "merged")).transformer.dtype == torch.float32
