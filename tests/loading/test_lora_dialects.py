"""Each trainer's LoRA, merged into a miniature, gives the weights that its own formula does."""

import json

import peft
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
    keyed,
    kohya,
    lycoris,
    noise,
    plus,
    stored,
    write,
)

import vidtune
from harness import largest_difference
from trainer_checkpoints import Shards, write_checkpoints
from vidtune.config.loras import LoraEntry, resolve_loras
from vidtune.loading.loras import is_lora
from vidtune.loading.loras.merged import MergedLoraParts
from vidtune.loading.parts import bundled
from vidtune.loading.pretrained import FolderParts
from vidtune.loading.random_weights import DescribedParts
from vidtune.loading.weight_files import open_weights

DIFFUSERS = "transformer.{layer}.lora_{side}.weight"


def miniature(name="wan_t2v"):
    return DescribedParts(name, bundled("miniature", name))


def weights_of(parts, component="transformer"):
    return dict(parts.weights(component, parts.empty(component)))


def merged(*entries, base=None, denoiser="transformer"):
    entries = [entry if isinstance(entry, LoraEntry) else LoraEntry(str(entry)) for entry in entries]
    return MergedLoraParts(base or miniature(), entries, [denoiser], ["transformer", "transformer_2"])


def assert_weights(parts, expected, component="transformer"):
    assert largest_difference(weights_of(parts, component), expected) < 1e-5


@pytest.fixture(scope="module")
def base():
    return weights_of(miniature())


@pytest.fixture
def file(tmp_path):
    return tmp_path / "lora.safetensors"


# The tensors, the metadata, and the scale, which is None where no alpha is recorded.
DIALECTS = {
    "diffusers": (keyed(DIFFUSERS), {"lora_adapter_metadata": {"transformer.r": 4, "transformer.lora_alpha": 2}}, 0.5),
    "CogVideo": (keyed(DIFFUSERS), {}, None),
    "rsLoRA": (
        keyed(DIFFUSERS),
        {"lora_adapter_metadata": {"transformer.lora_alpha": 6, "transformer.use_rslora": True}},
        3,
    ),
    "finetrainers": (keyed(DIFFUSERS), {"lora_config": {"r": 4, "lora_alpha": 2, "init_lora_weights": True}}, 0.5),
    "resized": (keyed(DIFFUSERS), {"lora_config": {"r": 64, "lora_alpha": 32}}, None),
    "DiffSynth": (keyed("{wan}.lora_{side}.default.weight"), {}, None),
    "DiffSynth's pipeline": (keyed("pipe.dit.{wan}.lora_{side}.default.weight"), {}, None),
    "musubi": (kohya(), {}, 0.25),
    "VideoX-Fun": (kohya(alphas=(2,) * 4, prefix="lora_unet__"), {}, 0.5),
    "VideoX-Fun with peft": (keyed("{wan}.lora_{side}.weight"), {}, None),
    "ai-toolkit": (comfyui(), {}, None),
    "compiled": (keyed("module._orig_mod.{layer}.lora_{side}.default.weight"), {}, None),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_dialect_has_the_strength_that_it_was_trained_with(file, base, dialect):
    tensors, metadata, scale = DIALECTS[dialect]
    parts = merged(write(file, tensors, **metadata))
    assert_weights(parts, plus(base, factors(), scale or 1))
    assert any("records no alpha" in note and "scale of 1" in note for note in parts.notes) == (scale is None)
    assert is_lora(open_weights(file)) and not parts.is_stock


def test_alpha_can_be_given_only_where_none_is_recorded(file, base):
    parts = merged(LoraEntry(str(write(file, comfyui())), alpha=2))
    assert_weights(parts, plus(base, factors(), 0.5))
    assert not any("records no alpha" in note for note in parts.notes)
    with pytest.raises(vidtune.UserError, match=r"records its own, 1\. Remove it"):
        merged(LoraEntry(str(write(file, kohya())), alpha=2))


def test_rank_and_alpha_may_differ_by_layer(file, base):
    pairs = factors(ranks=(2, 4, 8, 4))
    tensors = kohya(pairs, alphas=(1, 8, 2, 1))
    del tensors["lora_unet_blocks_1_ffn_0.alpha"]
    parts = merged(write(file, tensors))
    assert_weights(parts, plus(base, pairs, [0.5, 2, 0.25, 1]))
    assert "no alpha for 1 of its 4 layers" in parts.notes[-1]


def test_diffusion_pipes_folder_has_alpha_beside_the_file(tmp_path, base):
    file = write(tmp_path / "adapter_model.safetensors", comfyui())
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 4, "lora_alpha": 8}))
    for path in (file, tmp_path):
        assert_weights(merged(path), plus(base, factors(), 2))
    # Those settings are not this file's.
    assert_weights(merged(write(tmp_path / "other.safetensors", comfyui())), plus(base, factors(), 1))


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(r=4, lora_alpha=2, rank_pattern={"to_k": 2}, alpha_pattern={r"^blocks\.1\..*proj": 9}),
        peft.LoraConfig(r=4, lora_alpha=2, use_dora=True, use_rslora=True),
        peft.LoraConfig(r=4, lora_alpha=2, lora_bias=True),
        peft.LoKrConfig(r=2, alpha=3),
        peft.LoKrConfig(r=16, alpha=3),
        peft.LoHaConfig(r=2, alpha=3),
    ],
    ids=["patterns", "DoRA", "bias", "split LoKr", "whole LoKr", "LoHa"],
)
def test_a_folder_that_peft_saved_merges_as_peft_merges_it(tmp_path, base, config):
    is_lora_config = isinstance(config, peft.LoraConfig)
    config.target_modules = {*LAYERS, "patch_embedding"} if is_lora_config else set(LAYERS)
    model = peft.get_peft_model(miniature().load_model("transformer", torch.float32), config)
    for number, parameter in enumerate(model.parameters()):
        if parameter.requires_grad:
            parameter.data += noise(*parameter.shape, seed=number)
    model.save_pretrained(tmp_path)
    expected = model.merge_and_unload().state_dict()
    assert largest_difference(expected, base) > 1e-3
    assert_weights(merged(tmp_path), expected)


@pytest.mark.parametrize("spelling", ["lora_magnitude_vector", "magnitude", "dora_scale"])
def test_dora_has_three_spellings_and_two_norms(file, base, spelling):
    tensors, expected = dora(base, spelling)
    assert_weights(merged(write(file, tensors)), expected)
    halfway = {name: (base[name] + expected[name]) / 2 for name in base}
    assert_weights(merged(LoraEntry(str(file), strength=0.5)), halfway)


def test_a_dora_scale_for_each_input_normalizes_the_columns(file, base):
    name, scale = "blocks.0.attn1.to_q.weight", 1 + noise(1, 24)
    expected = plus(base, factors(), 1)
    expected[name] = expected[name] * scale / expected[name].norm(dim=0)
    assert_weights(
        merged(write(file, comfyui() | {"diffusion_model.blocks.0.self_attn.q.dora_scale": scale})), expected
    )


@pytest.mark.parametrize("kind", [extracted, lycoris])
def test_differences_lokr_and_loha_are_merged(file, base, kind):
    tensors, expected = kind(base)
    assert_weights(merged(write(file, tensors)), expected)


def test_several_loras_add_up_at_their_strengths(tmp_path, base):
    tensors, full = extracted(base)
    first = LoraEntry(str(write(tmp_path / "a.safetensors", tensors)), strength=-0.5)
    second = LoraEntry(str(write(tmp_path / "b.safetensors", kohya(factors(seed=7)))), strength=2)
    expected = {name: base[name] - 0.5 * (full[name] - base[name]) for name in base}
    assert_weights(merged(first, second), plus(expected, factors(seed=7), 0.5))


def test_easyanimates_second_attention_is_the_texts_projections(file):
    parts, name = miniature("easyanimate_t2v"), "transformer_blocks.0.attn1.add_k_proj.weight"
    weights = weights_of(parts)
    down, up = noise(2, weights[name].shape[1]), noise(len(weights[name]), 2)
    tensors = {"lora_down.weight": down, "lora_up.weight": up, "alpha": torch.tensor(1.0)}
    write(file, {f"lora_unet__transformer_blocks_0_attn2_to_k.{role}": tensor for role, tensor in tensors.items()})
    assert_weights(merged(file, base=parts), weights | {name: weights[name] + 0.5 * up @ down})


def test_a_lora_goes_to_the_expert_that_its_keys_or_its_entry_name(file):
    parts = miniature("wan_t2v_two_experts")
    high, low = weights_of(parts), weights_of(parts, "transformer_2")
    both = merged(write(file, for_both_experts()), base=parts, denoiser="transformer_2")
    assert_weights(both, plus(high, factors(), 1))
    assert_weights(both, plus(low, factors(seed=50), 1), "transformer_2")
    with pytest.raises(vidtune.UserError, match="component=transformer has no effect"):
        merged(LoraEntry(str(file), component="transformer"), base=parts)
    with pytest.raises(vidtune.UserError, match="which has no transformer_2"):
        merged(file)

    one = merged(LoraEntry(str(write(file, comfyui())), component="transformer_2"), base=parts)
    assert_weights(one, high)
    assert largest_difference(one.load("transformer_2").state_dict(), plus(low, factors(), 1)) < 1e-5
    with pytest.raises(vidtune.UserError, match="component=vae is not known"):
        merged(LoraEntry(str(file), component="vae"), base=parts)


@pytest.mark.slow
def test_the_text_encoders_keys_reach_its_weights_its_cache_key_and_an_export(tmp_path, file, folder_of):
    folder = folder_of("wan_t2v")
    plain = FolderParts.open(folder)
    tensors, name, change = for_text_encoder()
    parts = merged(write(file, kohya(prefix="lora_unet__") | tensors), base=plain)
    expected = stored(folder, "text_encoder")[name] + change
    torch.testing.assert_close(parts.load("text_encoder").get_parameter(name), expected)
    parts.place("text_encoder", tmp_path / "text_encoder")
    torch.testing.assert_close(stored(tmp_path, "text_encoder")[name], expected)

    weaker = merged(LoraEntry(str(file), strength=0.5), base=plain)
    moved = merged(write(tmp_path / "moved.safetensors", tensors), base=plain)
    identities = [json.dumps(one.identity("text_encoder", str)) for one in (parts, moved, weaker, plain)]
    assert identities[0] == identities[1] and len(set(identities)) == 3
    assert parts.identity("vae", str) == plain.identity("vae", str)


def test_a_snapshot_of_an_adapted_model_gives_its_lora_and_names_the_rest(file, base):
    frozen = {"pipe.dit.blocks.0.self_attn.q.base_layer.weight": noise(24, 24), "pipe.vae.conv1.bias": noise(4)}
    parts = merged(write(file, keyed("pipe.dit.{wan}.lora_{side}.default.weight") | frozen))
    assert_weights(parts, plus(base, factors(), 1))
    assert any("2 tensors that are no part of its LoRA" in note for note in parts.notes)


def test_diffsynths_pickled_checkpoint_is_read(tmp_path, base):
    torch.save(keyed("pipe.dit.{wan}.lora_{side}.default.weight"), tmp_path / "epoch=0-step=500.ckpt")
    assert_weights(merged(LoraEntry(str(tmp_path), alpha=2)), plus(base, factors(), 0.5))


@pytest.mark.exhaustive
def test_a_lora_is_read_from_a_trainers_shards(tmp_path, base):
    frozen = {"pipe.dit.head.head.weight": noise(16, 24), "pipe.vae.conv1.bias": noise(4)}
    state = keyed("pipe.dit.{wan}.lora_{side}.default.weight") | frozen
    checkpoints = [Shards(name, tmp_path / name, state, frozen=tuple(frozen)) for name in ("zero2", "zero3", "fsdp")]
    write_checkpoints(checkpoints, tmp_path)
    for shards in checkpoints:
        assert is_lora(open_weights(shards.folder))
        parts = merged(LoraEntry(str(shards.folder), alpha=2))
        assert_weights(parts, plus(base, factors(), 0.5))
        assert any("2 tensors that are no part of its LoRA" in note for note in parts.notes)


Q = "diffusion_model.blocks.0.self_attn.q"


@pytest.mark.parametrize(
    ("changes", "metadata", "message"),
    [
        ({f"{Q}.lora_B.weight": None}, {}, "not one whole LoRA"),
        ({f"{Q}.lora_A.weight": noise(4, 48)}, {}, r"does not fit.*\[4, 48\].*has the shape \[24, 24\]"),
        ({f"{Q}.lora_A.weight": noise(5, 24)}, {}, "does not fit"),
        ({f"{Q}.lora_A.weight": torch.tensor(1.0)}, {}, "does not fit"),
        ({f"{Q}.magnitude": noise(7)}, {}, "does not fit"),
        ({f"{Q}.diff_b": noise(7)}, {}, r"does not fit.*diff_b \[7\]"),
        ({f"{Q}.alpha": torch.tensor(torch.inf)}, {}, "an alpha of inf"),
        ({f"{Q}.lora_mid.weight": noise(4, 4)}, {}, "lora_mid.weight, which is not a LoRA tensor"),
        ({f"{Q}.lora_A.style.weight": noise(4, 24)}, {}, "holds two adapters"),
        ({"diffusion_model.vace_blocks.0.self_attn.q.diff_b": noise(24)}, {}, "vace_blocks.*no such layer"),
        (kohya(), {}, r"changes blocks\..* twice"),
        ({}, {"lora_config": "r=4"}, "lora_config in its metadata is not a JSON object"),
        ({}, {"lora_config": {"lora_alpha": "4"}}, "must be a number"),
        ({}, {"lora_config": {"alpha_pattern": {"(": 4}}}, "malformed alpha_pattern"),
        ({}, {"lora_config": {"init_lora_weights": "pissa"}}, "changes the base model's weights"),
    ],
)
def test_a_tensor_or_a_setting_that_cannot_be_applied_is_refused(file, changes, metadata, message):
    tensors = {key: tensor for key, tensor in (comfyui() | changes).items() if tensor is not None}
    with pytest.raises(vidtune.UserError, match=message):
        merged(write(file, tensors, **metadata))


def test_a_whole_model_or_a_folder_of_several_loras_is_refused(tmp_path, file, base):
    assert not is_lora(open_weights(write(file, base | {"gate.alpha": noise(1)})))
    with pytest.raises(vidtune.UserError, match="is not a LoRA"):
        merged(file)
    write(tmp_path / "lora-000001.safetensors", kohya())
    with pytest.raises(vidtune.UserError, match=r"several sets of weights.*Give one"):
        merged(tmp_path)


def test_entries_get_absolute_paths_and_keep_their_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = str(write(tmp_path / "1.10", comfyui()))
    config = vidtune.compose("model.loras=[1.10,{path:1.10,strength:-2,alpha:8,component:transformer}]")
    full = {"path": path, "strength": -2, "alpha": 8, "component": "transformer"}
    assert config.model.loras == [{"path": path, "strength": 1}, full]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"path": "gone"}, "gone does not exist"),
        ({"strength": 1}, "needs a path"),
        ({"path": ".", "strenght": 1}, "Did you mean strength"),
        ({"path": ".", "strength": "high"}, "must be a number"),
        ({"path": ".", "alpha": 0}, "above 0"),
    ],
)
def test_a_malformed_entry_is_refused(entry, message):
    with pytest.raises(vidtune.UserError, match=message):
        resolve_loras([entry])
