"""A file is recognized by its names and shapes. These tests use the released sizes, on the meta device."""

import functools

import pytest
import torch

import original_names as names
from vidtune.config.search import bundled_pipelines, group_options
from vidtune.loading.layouts.identify import Fit, describe, identify
from vidtune.loading.parts import bundled
from vidtune.loading.random_weights import DescribedParts

# The presets' models are built once in each process.
pytestmark = pytest.mark.xdist_group("identify")
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
PRESETS = sorted(group_options()["model"].keys() - bundled_pipelines())


def meta(*shape):
    return torch.empty(shape, device="meta")


@functools.cache
def state(preset, part="transformer"):
    with torch.device("meta"):
        return DescribedParts(preset, bundled("architecture", preset)).empty(part).state_dict()


def wan(preset):
    return names.wan_denoiser(state(preset))


@slow
def test_a_denoiser_is_named_with_its_preset():
    file = names.in_memory(names.prefixed("model.diffusion_model.", wan("wan22_5b")))
    assert describe(file) == "It holds the transformer of Wan2.2-TI2V-5B. Use model=wan22_5b."


@slow
def test_presets_with_the_same_tensors_are_all_named():
    file = names.in_memory(wan("wan14b"))
    assert identify(file) == [("wan14b", "transformer"), ("wan22_a14b", "transformer"), ("wan22_a14b", "transformer_2")]
    assert describe(file) == (
        "It holds the transformer of Wan2.1-T2V-14B or Wan2.2-T2V-A14B, which names and shapes cannot tell apart. "
        "Use model=wan14b or model=wan22_a14b."
    )


@exhaustive
def test_svds_single_file_is_named_for_its_unet_although_wan_has_the_same_clip():
    file = names.in_memory(names.svd_single_file(*(state("svd", part) for part in ("unet", "vae", "image_encoder"))))
    assert Fit("wan14b_i2v", "image_encoder") in identify(file)
    assert describe(file).startswith("It holds the unet, image_encoder and vae of stable-video-diffusion-img2vid or")
    assert describe(file).endswith("Use model=svd or model=svd_xt.")


@slow
def test_the_two_wan_vaes_are_told_apart():
    assert describe(names.in_memory(names.wan_vae(state("wan22_5b", "vae")))) == "It holds the vae for model=wan22_5b."
    assert describe(names.in_memory(names.wan_vae(state("wan14b", "vae")))) == (
        "It holds the vae for model=wan14b, wan14b_flf, wan14b_i2v, wan14b_i2v_720p, wan14b_vace, wan1_3b, "
        "wan1_3b_vace, wan22_a14b or wan22_a14b_i2v."
    )


ALIKE = [
    {"wan14b", "wan22_a14b"},
    {"wan14b_i2v", "wan14b_i2v_720p"},
    {"svd", "svd_xt"},
    {"easyanimate_v3_512", "easyanimate_v3_768", "easyanimate_v3_960"},
]
WRITERS = {"wan": names.wan_denoiser, "svd": names.svd_unet, "cogvideox": names.sat_denoiser}
WRITERS |= {"cogvideox2b": functools.partial(names.sat_denoiser, rotary=False), "easyanimate_v3": dict}
WRITERS |= {"easyanimate": names.easyanimate_denoiser, "ltx": dict, "hunyuan": dict}


@exhaustive
@pytest.mark.parametrize("preset", PRESETS)
def test_every_denoiser_fits_its_own_preset_and_only_those_with_the_same_tensors(preset):
    write = WRITERS[max(filter(preset.startswith, WRITERS), key=len)]
    file = names.in_memory(write(state(preset, "unet" if preset.startswith("svd") else "transformer")))
    assert {fit.preset for fit in identify(file)} == next((group for group in ALIKE if preset in group), {preset})


def encoders():
    """One preset for each distinct VAE and encoder."""
    distinct = {}
    for preset in PRESETS:
        for name, part in bundled("architecture", preset)["parts"].items():
            if name in ("vae", "text_encoder", "text_encoder_2", "image_encoder"):
                distinct.setdefault(str(part), (preset, name))
    return list(distinct.values())


@exhaustive
@pytest.mark.parametrize(
    ("preset", "part", "write"),
    [
        *((preset, part, dict) for preset, part in encoders()),
        ("wan14b", "text_encoder", names.wan_umt5),
        ("wan14b", "text_encoder", names.gguf_t5),
        ("wan14b_i2v", "image_encoder", names.wan_clip),
        ("cogvideox5b", "text_encoder", names.gguf_t5),
        ("cogvideox5b", "vae", names.sat_vae),
        ("easyanimate7b", "text_encoder", names.released_qwen),
        *((preset, "transformer", dict) for preset in ("wan1_3b", "cogvideox2b", "easyanimate7b")),
        ("svd", "unet", dict),
    ],
)
def test_every_class_is_recognized_in_each_of_its_layouts(preset, part, write):
    fits = identify(names.in_memory(write(state(preset, part))))
    assert (preset, part) in fits
    assert {fit.component for fit in fits} == {part}


@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("model.diffusion_model.control_adapter.conv.weight", "Wan Fun with camera control"),
        ("ref_conv.weight", "Wan Fun with a reference image"),
        ("casual_audio_encoder.weights", "Wan S2V"),
        ("face_adapter.fuser_blocks.0.linear2.weight", "Wan Animate"),
        ("text_proj_t5.weight", "EasyAnimate V5"),
        ("text_embedding_padding", "EasyAnimate V4 or HunyuanDiT"),
        ("byt5_in.fc1.weight", "HunyuanVideo 1.5"),
        ("clean_x_embedder.proj.weight", "FramePack"),
        ("model.diffusion_model.audio_patchify_proj.weight", "LTX-2"),
    ],
)
def test_another_architecture_is_named_with_the_key_that_shows_it(key, name):
    file = names.in_memory({"patch_embedding.weight": meta(4), key: meta(4)})
    assert describe(file) == f"It has {key}, so it is {name}, which vidtune does not train."


@pytest.mark.parametrize(
    "key",
    [
        "transformer.blocks.0.attn1.to_q.lora_A.weight",
        "lora_unet_blocks_0_self_attn_q.lora_down.weight",
        "diffusion_model.blocks.0.self_attn.q.lokr_w1",
        "model.diffusion_model.transformer.layers.0.attention.dense.matrix_A.0",
    ],
)
def test_a_lora_is_sent_to_the_keys_that_take_one(key):
    sentences = describe(names.in_memory({key: meta(4, 8)}))
    assert key in sentences and "model.loras" in sentences and "select.init" in sentences


@exhaustive
def test_a_variant_with_other_input_channels_is_told_how_it_differs():
    file = names.in_memory(wan("wan1_3b") | {"patch_embedding.weight": meta(1536, 48, 1, 2, 2)})
    assert identify(file) == []
    assert describe(file) == (
        "It resembles the transformer of Wan2.1-T2V-1.3B, "
        "but its patch_embedding.weight has another shape, [1536, 48, 1, 2, 2]."
    )


@exhaustive
def test_a_variant_with_an_unknown_branch_is_told_how_it_differs():
    file = names.in_memory(wan("wan1_3b") | {"audio_proj.weight": meta(4, 4)})
    assert describe(file) == "It resembles the transformer of Wan2.1-T2V-1.3B, but it also has audio_proj.weight."


@slow
def test_only_a_trainers_checkpoint_may_lack_tensors():
    attention = {name: tensor for name, tensor in wan("wan1_3b").items() if ".self_attn." in name}
    assert identify(names.in_memory(attention, partial=True)) == [("wan1_3b", "transformer")]
    assert describe(names.in_memory(attention)) == (
        "It resembles the transformer of Wan2.1-T2V-1.3B, "
        "but it lacks 525 of its 825 tensors, such as scale_shift_table."
    )


@exhaustive
@pytest.mark.parametrize("partial", [False, True])
def test_a_chance_name_identifies_nothing(partial):
    tensors = {"head.proj_out.bias": meta(64), "blocks.0.weight": meta(4, 4), "blocks.1.weight": meta(4, 4)}
    assert describe(names.in_memory(tensors, partial=partial)) == ""
    assert describe(names.in_memory({}, partial=partial)) == ""
