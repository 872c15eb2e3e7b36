"""Each layout gives back the model that was written in it, for the miniatures and at the released sizes."""

import copy
import functools

import pytest
import torch
from diffusers import AutoencoderKLWan, CogVideoXTransformer3DModel
from diffusers.loaders import single_file_utils
from safetensors.torch import save_file
from transformers import CLIPVisionModel

import original_names as names
from vidtune.loading.layouts.matching import match
from vidtune.loading.parts import bundled
from vidtune.loading.random_weights import DescribedParts
from vidtune.loading.weight_files import open_weights

SAT = "model.diffusion_model."
ROTARY_TABLES = [f"{SAT}mixins.pos_embed.freqs_cos", f"{SAT}mixins.pos_embed.freqs_sin"]
SAT_EXTRAS = [*ROTARY_TABLES, f"{SAT}transformer.position_embeddings.weight"]
TEXT_TOWER = ["log_scale", "textual.blocks.0.norm1.weight", "textual.token_embedding.weight"]
sat_2b = functools.partial(names.sat_denoiser, rotary=False)


def build(kind, pipeline, part):
    with torch.device("meta"):
        return DescribedParts(pipeline, bundled(kind, pipeline)).empty(part)


@functools.cache
def miniature(pipeline, part):
    return build("miniature", pipeline, part)


def random_state(model):
    """Every tensor differs from every other, norms and biases too, so that no two can be swapped unnoticed."""
    generator, by_tensor = torch.Generator().manual_seed(0), {}
    state = model.state_dict(keep_vars=True)
    return {name: by_tensor.setdefault(id(t), torch.randn(t.shape, generator=generator)) for name, t in state.items()}


def assert_restores(found, state):
    assert (found.missing, found.mismatched, found.unexpected, found.other_prefixes) == ([], [], [], [])
    assert list(found.weights) == list(state)
    for name, tensor in found.weights.items():
        assert torch.equal(tensor, state[name]), name


@pytest.mark.parametrize(
    ("pipeline", "part", "write", "left_out"),
    [
        ("wan_t2v", "transformer", names.wan_denoiser, []),
        ("wan_i2v", "transformer", names.wan_denoiser, []),
        ("wan_t2v", "vae", names.wan_vae, []),
        ("wan_ti2v_text", "vae", names.wan_vae, []),
        ("wan_t2v", "text_encoder", names.wan_umt5, []),
        ("wan_t2v", "text_encoder", names.gguf_t5, []),
        ("wan_t2v", "text_encoder", names.comfy_umt5, ["spiece_model"]),
        ("wan_i2v", "image_encoder", names.wan_clip, TEXT_TOWER),
        ("wan_i2v", "image_encoder", names.comfy_clip, ["vision_model.embeddings.position_ids"]),
        ("cogvideox_t2v_sincos", "transformer", sat_2b, [f"{SAT}mixins.pos_embed.pos_embedding"]),
        ("cogvideox_t2v", "transformer", names.sat_denoiser, SAT_EXTRAS),
        ("cogvideox_i2v", "transformer", names.sat_denoiser, SAT_EXTRAS),
        ("cogvideox_i2v_1_5", "transformer", names.sat_denoiser, SAT_EXTRAS),
        ("cogvideox_t2v", "vae", names.sat_vae, ["loss.logvar", "loss.perceptual_loss.net.slice1.0.weight"]),
        ("cogvideox_t2v", "text_encoder", names.gguf_t5, []),
        ("easyanimate_t2v", "transformer", names.easyanimate_denoiser, []),
        ("easyanimate_t2v", "text_encoder", names.released_qwen, []),
    ],
)
def test_a_miniature_comes_back_unchanged(pipeline, part, write, left_out):
    model = miniature(pipeline, part)
    state = random_state(model)
    found = match(names.in_memory(write(state)), model)
    assert_restores(found, state)
    assert found.left_out == left_out
    # A part of a fused tensor must not keep the rest in memory.
    assert all(t.is_contiguous() and t.untyped_storage().nbytes() == t.nbytes for t in found.weights.values())


@pytest.mark.slow
def test_svds_single_file_gives_all_three_models(tmp_path):
    states = {part: random_state(miniature("svd_i2v", part)) for part in ("unet", "vae", "image_encoder")}
    save_file(names.svd_single_file(**states), tmp_path / "model.safetensors")
    file = open_weights(tmp_path / "model.safetensors")
    for part, state in states.items():
        found = match(file, miniature("svd_i2v", part))
        assert_restores(found, state)
        assert sorted({*found.used.values(), *found.left_out}) == sorted(file)


def test_svds_vae_without_the_conditioner_encodes_the_same():
    parts = DescribedParts("svd", bundled("miniature", "svd_i2v"))
    vae = parts.load("vae")
    vae.quant_conv.bias.normal_(generator=torch.Generator().manual_seed(0))
    frame = torch.rand(1, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    expected = vae.encode(frame).latent_dist.parameters

    found = match(names.in_memory(names.prefixed("first_stage_model.", names.svd_first_stage(vae.state_dict()))), vae)
    assert found.fits and not found.left_out
    vae.load_state_dict(dict(found.weights))
    torch.testing.assert_close(vae.encode(frame).latent_dist.parameters, expected)


def test_a_learned_position_table_is_not_dropped():
    config = dict(miniature("cogvideox_i2v", "transformer").config)
    file = names.in_memory(names.sat_denoiser(miniature("cogvideox_i2v", "transformer").state_dict()))
    with torch.device("meta"):
        without = CogVideoXTransformer3DModel.from_config(config | {"use_learned_positional_embeddings": False})
    assert match(file, without).unexpected == [f"{SAT}mixins.pos_embed.pos_embedding"]


@pytest.mark.parametrize(
    ("write", "projection"),
    [(names.wan_clip, "visual.head"), (names.open_clip, "visual.proj"), (names.comfy_clip, "visual_projection.weight")],
)
def test_clip_without_a_projection_leaves_the_stored_one_out(write, projection):
    whole = miniature("wan_i2v", "image_encoder")
    state = random_state(whole)
    model = CLIPVisionModel(copy.deepcopy(whole.config))
    found = match(names.in_memory(write(state)), model)
    expected = {name: state["vision_model." + name.removeprefix("vision_model.")] for name in model.state_dict()}
    assert_restores(found, expected)
    assert projection in found.left_out


def test_transformers_saves_qwen_under_the_released_names(tmp_path):
    parts = DescribedParts("easyanimate", bundled("miniature", "easyanimate_t2v"))
    model = parts.load("text_encoder")
    model.save_pretrained(tmp_path)
    file = open_weights(tmp_path / "model.safetensors")
    assert set(file) == set(names.released_qwen(model.state_dict()))
    found = match(file, parts.empty("text_encoder"))
    assert found.fits and all(torch.equal(found.weights[name], t) for name, t in model.state_dict().items())


def test_diffusers_converts_the_written_wan_denoiser_back():
    state = random_state(miniature("wan_i2v", "transformer"))
    converted = single_file_utils.convert_wan_transformer_to_diffusers(names.wan_denoiser(state))
    torch.testing.assert_close(converted, state, rtol=0, atol=0)


def test_diffusers_converts_the_written_wan_vae_back_at_the_released_depth():
    with torch.device("meta"):
        model = AutoencoderKLWan(base_dim=4, z_dim=4)
    state = random_state(model)
    torch.testing.assert_close(
        single_file_utils.convert_wan_vae_to_diffusers(names.wan_vae(state)), state, rtol=0, atol=0
    )
    assert_restores(match(names.in_memory(names.wan_vae(state)), model), state)


def test_diffusers_converts_the_written_svd_encoder_back():
    """SVD's encoder is Stable Diffusion's, for which diffusers has a converter."""
    state = random_state(miniature("svd_i2v", "vae"))
    file = names.svd_single_file(
        miniature("svd_i2v", "unet").state_dict(), state, miniature("svd_i2v", "image_encoder").state_dict()
    )
    prefix = "conditioner.embedders.3.encoder."
    autoencoder = {name.removeprefix(prefix): tensor for name, tensor in file.items() if name.startswith(prefix)}
    config = {"down_block_types": range(4), "up_block_types": range(4)}
    converted = single_file_utils.convert_ldm_vae_checkpoint(autoencoder, config)
    for name, tensor in state.items():
        spatial = name.replace(".spatial_res_block.", ".")
        if not any(word in name for word in ("temporal", "time_")):
            assert torch.equal(converted[spatial], tensor), name


def released(preset, part, write, telltales, mark=pytest.mark.exhaustive):
    return pytest.param(preset, part, write, telltales, marks=mark, id=f"{preset}-{part}-{write.__name__}")


def wan(preset, width, channels, feed_forward, part="transformer", **options):
    telltales = {
        "head.modulation": (1, 2, width),
        "patch_embedding.weight": (width, channels, 1, 2, 2),
        "blocks.0.ffn.0.weight": (feed_forward, width),
    }
    return released(preset, part, names.wan_denoiser, telltales, **options)


def sat(preset, width, patch, **options):
    telltales = {
        f"{SAT}mixins.patch_embed.proj.weight": (width, *patch),
        f"{SAT}mixins.adaln_layer.adaLN_modulations.29.1.weight": (12 * width, 512),
        f"{SAT}transformer.layers.29.attention.query_key_value.weight": (3 * width, width),
    }

    def sat_denoiser(state):
        return names.sat_denoiser(state, rotary=preset != "cogvideox2b")

    return released(preset, "transformer", sat_denoiser, telltales, **options)


def easyanimate(preset, channels, **options):
    telltales = {"transformer_blocks.0.attn2.to_q.weight": (3072, 3072), "proj.weight": (3072, channels, 2, 2)}
    return released(preset, "transformer", names.easyanimate_denoiser, telltales, **options)


def svd_vae(state):
    small = [miniature("svd_i2v", part).state_dict() for part in ("unet", "image_encoder")]
    return names.svd_single_file(small[0], state, small[1])


SLOW = pytest.mark.slow
UMT5_TABLE = (256384, 4096)
SVD_UNET = {
    "input_blocks.0.0.weight": (320, 8, 3, 3),
    "input_blocks.1.0.time_stack.in_layers.2.weight": (320, 320, 3, 1, 1),
    "input_blocks.8.1.time_stack.0.attn2.to_k.weight": (1280, 1024),
    "input_blocks.9.0.op.weight": (1280, 1280, 3, 3),
    "label_emb.0.0.weight": (1280, 768),
    "output_blocks.2.1.conv.weight": (1280, 1280, 3, 3),
    "output_blocks.8.2.conv.weight": (640, 640, 3, 3),
    "output_blocks.11.0.skip_connection.weight": (320, 640, 1, 1),
}
SVD_VAE = {
    "conditioner.embedders.3.encoder.quant_conv.weight": (8, 8, 1, 1),
    "first_stage_model.decoder.conv_out.time_mix_conv.weight": (3, 3, 3, 1, 1),
    "first_stage_model.decoder.mid.attn_1.q.weight": (512, 512, 1, 1),
    "first_stage_model.decoder.mid.block_1.mix_factor": (1,),
    "first_stage_model.decoder.up.0.block.0.nin_shortcut.weight": (128, 256, 1, 1),
}
WAN_22_VAE = {"decoder.upsamples.0.upsamples.0.residual.2.weight": (1024, 1024, 3, 3, 3)}
SAT_VAE = {"decoder.up.0.block.0.nin_shortcut.weight": (128, 256, 1, 1, 1)}
WAN_CLIP = {"visual.cls_embedding": (1, 1, 1280), "visual.pos_embedding": (1, 257, 1280), "visual.head": (1280, 1024)}
OPEN_CLIP = {"visual.proj": (1280, 1024), "visual.transformer.resblocks.31.attn.in_proj_weight": (3840, 1280)}


@pytest.mark.parametrize(
    ("preset", "part", "write", "telltales"),
    [
        wan("wan1_3b", 1536, 16, 8960),
        wan("wan14b", 5120, 16, 13824),
        wan("wan14b_i2v", 5120, 36, 13824, mark=SLOW),
        wan("wan14b_i2v_720p", 5120, 36, 13824),
        wan("wan22_5b", 3072, 48, 14336),
        wan("wan22_a14b", 5120, 16, 13824, part="transformer_2"),
        wan("wan22_a14b_i2v", 5120, 36, 13824),
        released("wan14b", "vae", names.wan_vae, {"decoder.middle.0.residual.0.gamma": (384, 1, 1, 1)}, SLOW),
        released("wan22_5b", "vae", names.wan_vae, WAN_22_VAE, SLOW),
        released("wan14b", "text_encoder", names.wan_umt5, {"token_embedding.weight": UMT5_TABLE}, SLOW),
        released("wan14b", "text_encoder", names.comfy_umt5, {"shared.weight": UMT5_TABLE}),
        released("wan14b", "text_encoder", names.gguf_t5, {"enc.blk.23.attn_rel_b.weight": (32, 64)}),
        released("wan14b_i2v", "image_encoder", names.wan_clip, WAN_CLIP, SLOW),
        released("wan14b_i2v", "image_encoder", names.comfy_clip, {"vision_model.embeddings.position_ids": (1, 257)}),
        released("svd", "unet", names.svd_unet, SVD_UNET),
        released("svd_xt", "unet", names.svd_unet, SVD_UNET, SLOW),
        released("svd", "vae", svd_vae, SVD_VAE, SLOW),
        released("svd", "image_encoder", names.open_clip, OPEN_CLIP, SLOW),
        sat("cogvideox2b", 1920, (16, 2, 2)),
        sat("cogvideox5b", 3072, (16, 2, 2)),
        sat("cogvideox5b_i2v", 3072, (32, 2, 2), mark=SLOW),
        sat("cogvideox15_5b", 3072, (128,)),
        sat("cogvideox15_5b_i2v", 3072, (256,)),
        released("cogvideox5b", "vae", names.sat_vae, SAT_VAE, SLOW),
        released("cogvideox5b", "text_encoder", names.gguf_t5, {"token_embd.weight": (32128, 4096)}),
        easyanimate("easyanimate7b", 16),
        easyanimate("easyanimate7b_inp", 33, mark=SLOW),
        easyanimate("easyanimate12b", 16),
        easyanimate("easyanimate12b_inp", 33),
        released("easyanimate7b", "text_encoder", names.released_qwen, {"model.embed_tokens.weight": (152064, 3584)}),
    ],
)
def test_a_released_architecture_has_every_key_and_shape_accounted_for(preset, part, write, telltales):
    model = build("architecture", preset, part)
    state = model.state_dict()
    file = names.in_memory(write(state))
    assert {name: file.shapes.get(name) for name in telltales} == telltales

    found = match(file, model)
    assert (found.missing, found.mismatched, found.unexpected, found.other_prefixes) == ([], [], [], [])
    assert {name: t.shape for name, t in found.weights.items()} == {name: t.shape for name, t in state.items()}
    assert sorted([*set(found.used.values()), *found.left_out]) == sorted(file)
