"""A converted LoRA changes the model as the original did."""

import diffusers
import pytest
import torch
from lora_files import (
    LAYERS,
    comfyui,
    dora,
    extracted,
    factors,
    for_both_experts,
    for_text_encoder,
    kohya,
    lycoris,
    plus,
    stored,
    write,
)
from safetensors.torch import load_file

import vidtune
from harness import largest_difference
from vidtune.config.loras import LoraEntry
from vidtune.export.lora_conversion import convert_lora
from vidtune.loading.loras.merged import MergedLoraParts
from vidtune.loading.parts import bundled
from vidtune.loading.random_weights import DescribedParts
from vidtune.models.cogvideox import CogVideoX
from vidtune.models.wan import Wan


def miniature(name="wan_t2v", family=Wan):
    return family(DescribedParts(name, bundled("miniature", name)))


def weights_of(parts):
    return dict(parts.weights("transformer", parts.empty("transformer")))


@pytest.fixture
def convert(tmp_path):
    def run(tensors, adapter, format, alpha=None):
        folder = tmp_path / format
        folder.mkdir(exist_ok=True)
        return folder, convert_lora(write(tmp_path / "source.safetensors", tensors), adapter, format, folder, alpha)

    return run


def loaded_by_diffusers(adapter, folder):
    """The denoiser's weights after diffusers has loaded the LoRA in `folder` and fused it."""
    model = adapter.parts.load_model("transformer", torch.float32)
    pipeline = diffusers.WanPipeline(tokenizer=None, text_encoder=None, vae=None, scheduler=None, transformer=model)
    pipeline.load_lora_weights(folder, weight_name=next(folder.iterdir()).name)
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()
    return model.state_dict()


@pytest.mark.parametrize("format", ["diffusers", "comfyui"])
def test_diffusers_loads_a_converted_lora_at_its_strength(convert, format):
    adapter, pairs = miniature(), factors(ranks=(2, 4, 8, 4))
    folder, _ = convert(kohya(pairs, alphas=(1, 8, 2, 8)), adapter, format)
    expected = plus(weights_of(adapter.parts), pairs, [0.5, 2, 0.25, 2])
    assert largest_difference(loaded_by_diffusers(adapter, folder), expected) < 1e-6


def test_comfyuis_file_has_wans_names_and_the_given_alpha_folded_in(convert):
    folder, notes = convert(comfyui(), miniature(), "comfyui", alpha=2)
    expected = comfyui({layer: (down, up / 2) for layer, (down, up) in factors().items()})
    assert largest_difference(load_file(folder / "comfyui_lora.safetensors"), expected) == 0
    assert notes == ["comfyui_lora.safetensors changes 4 tensors of transformer."]


@pytest.mark.parametrize("kind", [extracted, lycoris])
def test_only_comfyuis_format_holds_differences_lokr_and_loha(convert, kind):
    adapter = miniature()
    tensors, expected = kind(weights_of(adapter.parts))
    folder, _ = convert(tensors, adapter, "comfyui")
    merged = MergedLoraParts(adapter.parts, [LoraEntry(str(folder))], ["transformer"], [])
    assert largest_difference(weights_of(merged), expected) < 1e-6
    keys = load_file(folder / "comfyui_lora.safetensors")
    assert all(key.startswith("diffusion_model.") and not key.endswith(("alpha", "diff_m")) for key in keys)
    assert kind is lycoris or "diffusion_model.head.modulation.diff" in keys
    with pytest.raises(vidtune.UserError, match=r"cannot hold it\.\nUse --format comfyui"):
        convert(tensors, adapter, "diffusers")


@pytest.mark.slow
def test_a_doras_magnitudes_are_translated_with_the_base_weights(convert, jobs, folder_of):
    adapter, weights = jobs.adapter("wan_t2v"), stored(folder_of("wan_t2v"))
    tensors, expected = dora(weights, "dora_scale")
    with pytest.raises(vidtune.UserError, match="Give that model with --base"):
        convert(tensors, miniature(), "diffusers")
    assert largest_difference(loaded_by_diffusers(adapter, convert(tensors, adapter, "diffusers")[0]), expected) < 1e-6

    tensors, expected = dora(weights, "magnitude")
    written = load_file(convert(tensors, adapter, "comfyui")[0] / "comfyui_lora.safetensors")
    for layer, (wan, *_) in LAYERS.items():
        name = f"{layer}.weight"
        factor = written[f"diffusion_model.{wan}.dora_scale"] / weights[name].norm(dim=1, keepdim=True)
        torch.testing.assert_close(plus(weights, factors(), 1)[name] * factor, expected[name])


def test_a_file_for_both_experts_gives_one_for_each(convert):
    folder, _ = convert(for_both_experts(), miniature("wan_t2v_two_experts"), "comfyui")
    for component, seed in (("transformer", 0), ("transformer_2", 50)):
        written = load_file(folder / component / "comfyui_lora.safetensors")
        assert largest_difference(written, comfyui(factors(seed=seed))) == 0


def test_what_a_converted_file_would_lose_is_refused(convert):
    with pytest.raises(vidtune.UserError, match="also adapts the text encoder"):
        convert(kohya() | for_text_encoder()[0], miniature(), "diffusers")
    with pytest.raises(vidtune.UserError, match="does not know CogVideoX's key names"):
        convert(kohya(), miniature("cogvideox_t2v", CogVideoX), "comfyui")
