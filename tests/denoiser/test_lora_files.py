"""A LoRA from another trainer is continued with `select.init`, or trained over with `model.loras`."""

import shutil

import pytest
import torch
from lora_files import (
    comfyui,
    dora,
    extracted,
    factors,
    for_both_experts,
    for_text_encoder,
    keyed,
    kohya,
    lycoris,
    noise,
    plus,
    stored,
    write,
)
from torch import nn

import ranks
import vidtune
from harness import assert_identical, exhaustive, largest_difference, trained_weights
from vidtune.config.schema import SelectConfig
from vidtune.denoiser import lora
from vidtune.denoiser.build import MetaDenoiser
from vidtune.denoiser.existing_lora import as_peft
from vidtune.denoiser.precision import Precision
from vidtune.denoiser.selection import Selection, resolve_selection
from vidtune.jobs import export
from vidtune.loading.loras import LoraFile
from vidtune.loading.parts import bundled
from vidtune.loading.random_weights import DescribedParts
from vidtune.models.easyanimate import EasyAnimate
from vidtune.models.wan import Wan
from vidtune.planning.shortening import block_repeats
from vidtune.utils.modules import CPU

MIXED = factors(ranks=(2, 4, 8, 4))
MIXED_ALPHAS = (1, 8, 2, 8)
MIXED_SCALES = [0.5, 2, 0.25, 2]


def miniature(name="wan_t2v", family=Wan, **options):
    return family(DescribedParts(name, bundled("miniature", name)), **options)


def weights_of(adapter):
    return dict(adapter.parts.weights(adapter.denoiser, adapter.parts.empty(adapter.denoiser)))


def select(path, adapter, **settings):
    config = SelectConfig(mode="lora", init=str(path), **settings)
    return resolve_selection(config, adapter, adapter.parts.empty(adapter.denoiser))


def assert_starts_from(selection, adapter, expected):
    """Each adapted layer of the model that would train computes with the expected weight."""
    model = MetaDenoiser.create(adapter, selection, Precision()).materialize(CPU)
    assert selection.lora.targets
    for name in selection.lora.targets:
        layer = model.get_submodule(name)
        weight = (layer(torch.eye(layer.in_features)) - layer.base_layer.bias).T
        torch.testing.assert_close(weight, expected[f"{name}.weight"])


@pytest.fixture
def file(tmp_path):
    return tmp_path / "lora.safetensors"


@pytest.mark.parametrize("prefix", ["", "transformer.", "unet.", "dit."])
def test_the_prefix_is_removed_from_tensors_and_settings(tmp_path, prefix):
    tensors = {"to_q.lora_A.weight": torch.ones(2, 4), "to_q.lora_B.weight": torch.ones(3, 2)}
    prefixed = {prefix + name: tensor for name, tensor in tensors.items()}
    write(tmp_path / lora.FILE_NAME, prefixed, lora_adapter_metadata={f"{prefix}lora_alpha": 16})
    model = nn.ModuleDict({"to_q": nn.Linear(4, 3)})

    settings, found = as_peft(LoraFile(tmp_path, "transformer").updates("transformer", model), model.state_dict)

    assert settings == lora.Lora(["to_q"], rank=2, alpha=16)
    assert found.keys() == tensors.keys()


def test_a_target_is_not_confused_with_a_layer_whose_name_ends_alike():
    model = nn.ModuleDict({name: nn.ModuleDict({"out": nn.Linear(4, 4)}) for name in "ab"} | {"out": nn.Linear(4, 4)})
    lora.inject(model, lora.Lora(["out", "a.out"], rank=2, alpha=2, ranks={"out": 3}))
    found = {name: len(value) for name, value in lora.adapter_parameters(model).items() if "lora_A" in name}
    assert found == {"out.lora_A.default.weight": 3, "a.out.lora_A.default.weight": 2}


def test_each_layer_keeps_its_own_rank_and_alpha(file):
    adapter = miniature()
    selection = select(write(file, kohya(MIXED, MIXED_ALPHAS)), adapter)
    assert_starts_from(selection, adapter, plus(weights_of(adapter), MIXED, MIXED_SCALES))
    assert "rank 2 to 8 and alpha 1 to 8 (scale 0.25 to 2)" in selection.notes[0]


def test_select_alpha_stands_in_for_an_alpha_that_is_not_recorded(file):
    adapter = miniature()
    assert "give that as select.alpha" in select(write(file, comfyui()), adapter).notes[-1]
    assert_starts_from(select(file, adapter, alpha=2), adapter, plus(weights_of(adapter), factors(), 0.5))
    with pytest.raises(vidtune.UserError, match=r"select\.alpha is for a LoRA that records no alpha"):
        select(write(file, kohya()), adapter, alpha=2)


@pytest.mark.parametrize("spelling", ["magnitude", "dora_scale"])
def test_a_dora_is_continued_even_if_one_layer_has_no_magnitudes(file, spelling):
    adapter, plain = miniature(), "blocks.1.attn2.to_k.weight"
    tensors, expected = dora(weights_of(adapter), spelling)
    del tensors[f"diffusion_model.blocks.1.cross_attn.k.{spelling}"]
    expected[plain] = plus(weights_of(adapter), factors(), 1)[plain]
    assert_starts_from(select(write(file, tensors), adapter), adapter, expected)


def test_the_trained_experts_half_of_a_file_is_continued(file):
    adapter = miniature("wan_t2v_two_experts", expert="low_noise")
    selection = select(write(file, for_both_experts()), adapter)
    assert_starts_from(selection, adapter, plus(weights_of(adapter), factors(seed=50), 1))
    assert "layers for transformer are not used" in selection.notes[-1]
    write(file, keyed("diffusion_model.transformer_1.{wan}.lora_{side}.weight"))
    with pytest.raises(vidtune.UserError, match="is for transformer, and this run trains transformer_2"):
        select(file, adapter)


def test_layers_that_cannot_affect_the_output_are_left_out_and_named(file):
    adapter = miniature("easyanimate_inpaint_12b", EasyAnimate)
    last, tensors = adapter.config.num_layers - 1, {}
    width = len(weights_of(adapter)["transformer_blocks.0.attn1.to_q.weight"])
    for layer in ("to_q", "to_k"):
        name = f"lora_unet__transformer_blocks_{last}_attn2_{layer}"
        tensors |= {f"{name}.lora_down.weight": noise(2, width), f"{name}.lora_up.weight": noise(width, 2)}
    selection = select(write(file, tensors), adapter)
    assert selection.lora.targets == [f"transformer_blocks.{last}.attn1.add_k_proj"]
    assert "add_q_proj" in selection.notes[-1]


def test_what_cannot_be_continued_is_refused_with_the_way_out(file):
    adapter = miniature()
    convolution = {"lora_down.weight": noise(2, 4, 1, 2, 2), "lora_up.weight": noise(24, 2, 1, 1, 1)}
    for reason, tensors in {
        "also changes whole weights": extracted(weights_of(adapter))[0],
        "is a LoKr": lycoris(weights_of(adapter))[0],
        "adapts the text encoder": kohya() | for_text_encoder()[0],
        "is not linear": {f"patch_embedding.{role}": tensor for role, tensor in convolution.items()},
        "for each input": comfyui() | {"diffusion_model.blocks.0.self_attn.q.dora_scale": noise(1, 24)},
    }.items():
        with pytest.raises(vidtune.UserError, match=rf"{reason}.*\n.*model\.loras"):
            select(write(file, tensors), adapter)
    write(file, comfyui() | {"diffusion_model.blocks.0.norm3.diff": torch.zeros(24)})
    assert select(file, adapter).lora.targets == list(factors())


def test_the_plan_does_not_take_blocks_of_different_ranks_for_repeats():
    model = nn.ModuleDict({"blocks": nn.ModuleList(nn.ModuleDict({"q": nn.Linear(4, 4)}) for _ in range(6))})
    policies = {f"blocks.{number}": "none" for number in range(6)}

    def repeats(**settings):
        adapted = lora.Lora([f"{block}.q" for block in policies], rank=2, alpha=2, **settings)
        return list(block_repeats(model, policies, Selection([], adapted)).values())

    assert repeats() == [1, 1, 3, 0, 0, 1]
    assert repeats(ranks={"blocks.3.q": 4}) == [1] * 6


# Whole jobs


@pytest.mark.slow
def test_a_continued_lora_exports_in_every_format_at_its_strength(jobs, file, folder_of, capsys):
    write(file, kohya(MIXED, MIXED_ALPHAS))
    run = jobs.train("wan_t2v", "select=lora", f"select.init={file}", "optim.lr=1e-12", "run.rehearse=true")
    assert "--format comfyui" in capsys.readouterr().out
    assert "--format comfyui" in (run.export_dir / "README.md").read_text()
    expected = plus(stored(folder_of("wan_t2v")), MIXED, MIXED_SCALES)
    for format in ("merged", "denoiser"):
        assert largest_difference(stored(jobs.export(run, format)), expected) < 1e-6
    # Each export has been reloaded by diffusers and compared with the trained model.
    exported = jobs.export(run, "comfyui")
    assert "--format comfyui" not in (exported / "README.md").read_text()
    for folder in (run.export_dir, exported):
        parts = jobs.adapter("wan_t2v", f"model.loras=[{folder}]").parts
        assert largest_difference(dict(parts.weights("transformer", parts.empty("transformer"))), expected) < 1e-6


@pytest.mark.slow
def test_a_run_resumes_with_the_lora_that_it_began_with(jobs, file, folder_of, capsys):
    """Earlier versions read some files at another scale, and dropped their differences."""
    write(file, kohya(MIXED, MIXED_ALPHAS))
    settings = ("select=lora", f"select.init={file}", "ema.decay=0.5", "run.export=false")
    reference = jobs.witnessed(jobs.config("wan_t2v", *settings))
    config = jobs.config("wan_t2v", *settings)
    jobs.witnessed(config, stop=1)
    write(file, extracted(stored(folder_of("wan_t2v")))[0])
    config.memory.plan = True
    assert_identical(jobs.witnessed(config), reference)
    assert "Plan:" in capsys.readouterr().out


def premerged(jobs, folder, weights):
    """The override for a copy of the Wan miniature with these weights in its denoiser."""
    shutil.copytree(jobs.folder_of("wan_t2v"), folder)
    write(folder / "transformer" / "diffusion_pytorch_model.safetensors", weights)
    return f"model.path={folder}"


@pytest.mark.parametrize("frozen", ["fp32", *exhaustive("fp8", "nf4")])
@pytest.mark.slow
def test_training_over_merged_loras_is_training_on_the_merged_weights(jobs, file, tmp_path, folder_of, frozen):
    tensors, expected = extracted(stored(folder_of("wan_t2v")))
    init = write(tmp_path / "init.safetensors", kohya(MIXED, MIXED_ALPHAS))
    common = ("select=lora", f"select.init={init}", f"precision.frozen={frozen}")
    run = jobs.train("wan_t2v", *common, f"model.loras=[{write(file, tensors)}]", "run.rehearse=true")
    reference = jobs.train("wan_t2v", *common, premerged(jobs, tmp_path / "base", expected), "run.export=false")
    assert largest_difference(trained_weights(run), trained_weights(reference)) < 1e-5
    assert largest_difference(*(stored(jobs.export(one, "merged")) for one in (run, reference))) < 1e-5


@pytest.mark.slow
def test_a_run_needs_the_loras_that_it_was_trained_over_wherever_they_are(jobs, file, tmp_path):
    write(file, comfyui())
    common = ("select=lora", "ema.decay=0.5", "run.export=false")
    reference = jobs.witnessed(jobs.config("wan_t2v", *common, f"model.loras=[{file}]"))
    run = jobs.witnessed(jobs.config("wan_t2v", *common, f"model.loras=[{file}]"), stop=1)
    moved = file.rename(tmp_path / "moved.safetensors")
    write(file, comfyui(factors(seed=1)))

    def config(loras):
        return jobs.config("wan_t2v", *common, f"model.loras=[{loras}]", f"run.dir={run.dir}")

    for loras in ("", file, f"{{path:{moved},strength:0.5}}"):
        with pytest.raises(vidtune.UserError, match=r"model\.loras does not give the LoRAs"):
            jobs.witnessed(config(loras))
    with pytest.raises(vidtune.UserError, match=r"model\.loras does not give the LoRAs"):
        export.run(config(""), str(run.checkpoints[-1]), "merged", str(tmp_path / "out"))
    assert_identical(jobs.witnessed(config(moved)), reference)


@pytest.mark.exhaustive
def test_an_exported_pipeline_has_the_other_experts_lora_too(jobs, file, folder_of):
    name = "wan_t2v_two_experts"
    loras = f"model.loras=[{write(file, for_both_experts())}]"
    run = jobs.train(name, loras, "select=temporal", "optim.lr=1e-12", "memory.plan=true")
    for component, seed in (("transformer", 0), ("transformer_2", 50)):
        expected = plus(stored(folder_of(name), component), factors(seed=seed), 1)
        assert largest_difference(stored(run.export_dir, component), expected) < 1e-6


@pytest.mark.exhaustive
def test_a_text_to_video_lora_is_continued_on_an_image_to_video_model(jobs, file, folder_of):
    write(file, kohya(MIXED, MIXED_ALPHAS))
    run = jobs.train("wan_i2v", "select=lora", f"select.init={file}", "optim.lr=1e-12")
    expected = plus(stored(folder_of("wan_i2v")), MIXED, MIXED_SCALES)
    assert largest_difference(stored(jobs.export(run, "merged")), expected) < 1e-6
    write(file, dora(stored(folder_of("wan_i2v")), "magnitude")[0])
    with pytest.raises(vidtune.UserError, match=r"diffusers cannot load this DoRA.*add_k_proj.*--format merged"):
        jobs.train("wan_i2v", "select=lora", f"select.init={file}")


@pytest.mark.exhaustive
def test_sharded_ranks_train_as_one_process_does(jobs, file, tmp_path, folder_of):
    weights = stored(folder_of("wan_t2v"))
    write(file, extracted(weights)[0])
    inits = {"fsdp": dora(weights, "dora_scale")[0], "zero3": kohya(MIXED, MIXED_ALPHAS)}
    cases = {
        strategy: ("select=lora", f"select.init={write(tmp_path / strategy, tensors)}", f"model.loras=[{file}]")
        for strategy, tensors in inits.items()
    }
    configs = [jobs.config("wan_t2v", *case, f"strategy={strategy}") for strategy, case in cases.items()]
    for run, case in zip(ranks.train_all(configs, jobs.folder, 2), cases.values(), strict=True):
        assert largest_difference(trained_weights(run), trained_weights(jobs.train("wan_t2v", *case))) < 1e-5


def test_an_outside_familys_pipeline_translates_names_that_vidtune_does_not_know(tmp_path):
    class Pipeline:
        @staticmethod
        def lora_state_dict(tensors):
            return {key.replace("first.query", "transformer.blocks.0.attn1.to_q"): one for key, one in tensors.items()}

    class Outside(Wan):
        def pipeline_class(self):
            return Pipeline

    parts = DescribedParts("miniature", bundled("miniature", "wan_t2v"))
    model = parts.empty("transformer")
    width = model.blocks[0].attn1.to_q.in_features
    down, up = torch.randn(2, width), torch.randn(width, 2)
    torch.save({"first.query.lora_A.weight": down, "first.query.lora_B.weight": up}, tmp_path / "lora.pt")
    config = SelectConfig(mode="lora", init=str(tmp_path / "lora.pt"))

    assert torch.equal(
        resolve_selection(config, Outside(parts), model).initial["blocks.0.attn1.to_q.lora_B.weight"], up
    )
    with pytest.raises(vidtune.UserError, match="has no such layer"):
        resolve_selection(config, Wan(parts), model)
