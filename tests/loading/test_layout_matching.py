"""`match` finds a model under any prefix, and says what became of each of the file's tensors."""

import functools

import pytest
import torch

import original_names as names
from vidtune.loading.layouts import wan
from vidtune.loading.layouts.matching import NATIVE, layouts_of, match
from vidtune.loading.parts import bundled
from vidtune.loading.random_weights import DescribedParts
from vidtune.loading.weight_files import WeightFile


@functools.cache
def empty(pipeline="wan_t2v", part="transformer"):
    return DescribedParts(pipeline, bundled("miniature", pipeline)).empty(part)


def filled(value=0.0, model=None):
    return {name: torch.full(tensor.shape, value) for name, tensor in (model or empty()).state_dict().items()}


def look(tensors, model=None, **options):
    found = match(names.in_memory(tensors), model or empty(), **options)
    assert sorted([*set(found.used.values()), *found.unexpected, *found.left_out]) == sorted(tensors)
    return found


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model.", "pipe.dit.", "module._orig_mod.", "a.0.blocks."])
@pytest.mark.parametrize(("write", "layout"), [(dict, NATIVE), (names.wan_denoiser, wan.DENOISER)])
def test_any_prefix_is_found(prefix, write, layout):
    found = look(names.prefixed(prefix, write(filled())))
    assert (found.fits, found.prefix, found.layout, found.left_out) == (True, prefix, layout, [])


def test_no_tensor_is_read_until_it_is_asked_for():
    model = empty("cogvideox_t2v")
    tensors, reads = names.sat_denoiser(filled(model=model)), []
    stored = names.in_memory(tensors)
    found = match(WeightFile(stored.path, stored.shapes, lambda key: reads.append(key) or tensors[key], []), model)
    assert found.fits and reads == []
    found.weights["transformer_blocks.1.attn1.to_k.bias"]
    assert reads == ["model.diffusion_model.transformer.layers.1.attention.query_key_value.bias"]


def test_each_kind_of_fault_is_named():
    tensors = names.wan_denoiser(filled())
    del tensors["blocks.1.norm3.bias"]
    tensors["head.head.bias"] = torch.zeros(3)
    tensors["vace_blocks.0.self_attn.q.weight"] = tensors["blocks.2.self_attn.q.weight"] = torch.zeros(24, 24)
    found = look(tensors)
    assert not found.fits
    assert (found.missing, found.mismatched) == (["blocks.1.norm2.bias"], ["proj_out.bias"])
    assert found.unexpected == ["blocks.2.self_attn.q.weight", "vace_blocks.0.self_attn.q.weight"]


@pytest.mark.parametrize("shape", [(), (95,), (99,), (96, 1)])
def test_a_fused_tensor_that_does_not_split_is_of_another_shape(shape):
    model = empty("cogvideox_t2v")
    tensors = names.sat_denoiser(filled(model=model))
    tensors["model.diffusion_model.transformer.layers.0.attention.query_key_value.bias"] = torch.zeros(shape)
    assert look(tensors, model).mismatched == [f"transformer_blocks.0.attn1.to_{letter}.bias" for letter in "qkv"]


@pytest.mark.parametrize("tensors", [{}, {"": torch.zeros(1), ".": torch.zeros(1), "fc..weight": torch.zeros(1)}])
def test_a_file_of_something_else_is_no_error(tensors):
    found = look(tensors)
    assert (found.missing, found.unexpected) == (list(empty().state_dict()), sorted(tensors))


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_the_other_models_of_an_all_in_one_file_are_left_out(prefix):
    vae, text_encoder = empty(part="vae"), empty(part="text_encoder")
    others = names.prefixed("vae.", names.wan_vae(filled(model=vae)))
    others |= names.prefixed("text_encoders.umt5xxl.transformer.", names.comfy_umt5(filled(model=text_encoder)))
    tensors = names.prefixed(prefix, names.wan_denoiser(filled())) | others
    found = look(tensors)
    assert found.fits and found.left_out == sorted(others)
    assert look(tensors, vae).fits and look(tensors, text_encoder).fits


def test_a_name_of_another_model_is_unexpected_where_it_is_the_models_own():
    vae, text_encoder = empty(part="vae"), empty(part="text_encoder")
    extra = {"decoder.extra.weight": torch.zeros(1)}
    assert look(filled(model=text_encoder) | extra, text_encoder).left_out == list(extra)
    assert look(filled(model=vae) | extra, vae).unexpected == list(extra)


def test_what_the_model_computes_or_ignores_is_left_out():
    model = empty("wan_i2v")
    extras = {"blocks.0.attn2.norm_added_q.weight": torch.zeros(24), "rope.freqs_cos": torch.zeros(64, 12)}
    found = look(filled(model=model) | extras, model)
    assert found.fits and found.left_out == list(extras)


@pytest.mark.parametrize("dropped", ["shared.weight", "encoder.embed_tokens.weight"])
def test_tied_weights_are_read_from_either_name(dropped):
    model = empty(part="text_encoder")
    tensors = filled(2.0, model)
    del tensors[dropped]
    found = look(tensors, model)
    assert found.fits and found.weights[dropped].eq(2).all()


@pytest.mark.parametrize(("trained", "average"), [("", "ema."), ("model.", "ema."), ("generator.", "a_ema.module.")])
def test_a_second_copy_is_reported_and_can_be_chosen(trained, average):
    tensors = names.prefixed(average, filled(2.0)) | names.prefixed(trained, filled(1.0))
    found = look(tensors)
    assert (found.fits, found.prefix, found.other_prefixes) == (True, trained, [average])
    assert found.weights["proj_out.bias"].eq(1).all()
    chosen = look(tensors, prefix=average)
    assert (chosen.fits, chosen.prefix, chosen.other_prefixes) == (True, average, [trained])
    assert chosen.weights["proj_out.bias"].eq(2).all()


def test_a_second_expert_is_reported_even_in_another_layout():
    found = look(filled() | names.prefixed("transformer_2.", names.wan_denoiser(filled())))
    assert (found.fits, found.prefix, found.other_prefixes) == (True, "", ["transformer_2."])


def test_a_prefix_that_the_file_lacks_finds_nothing():
    found = look(filled(), prefix="ema.")
    assert not found.weights and not found.fits


def test_shapes_choose_between_models_with_the_same_names():
    wider = {name: torch.cat([tensor, tensor]) for name, tensor in filled().items()}
    found = look(names.prefixed("big.", wider) | names.prefixed("student.", filled()))
    assert (found.fits, found.prefix, found.other_prefixes) == (True, "student.", [])


def test_a_checkpoint_of_a_few_trained_layers_has_the_rest_missing():
    trained = {name: tensor for name, tensor in names.wan_denoiser(filled()).items() if ".self_attn.q." in name}
    found = look(names.prefixed("pipe.dit.", trained))
    assert (found.layout, found.prefix, found.unexpected) == (wan.DENOISER, "pipe.dit.", [])
    assert list(found.weights) == [f"blocks.{n}.attn1.to_q.{kind}" for n in (0, 1) for kind in ("weight", "bias")]


def test_wrapped_blocks_and_layers_are_found_and_a_lora_is_not_dropped():
    from peft import LoraConfig, inject_adapter_in_model
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    wrapped = DescribedParts("wan", bundled("miniature", "wan_t2v")).load("transformer")
    inject_adapter_in_model(LoraConfig(r=2, target_modules=["proj_out"]), wrapped)
    wrapped.blocks[0] = checkpoint_wrapper(wrapped.blocks[0])
    # DeepSpeed records these names. The wrappers take themselves out of a state dict.
    tensors = dict(wrapped.named_parameters())
    assert "blocks.0._checkpoint_wrapped_module.scale_shift_table" in tensors
    found = look(tensors)
    assert (found.missing, found.used["proj_out.weight"]) == ([], "proj_out.base_layer.weight")
    assert found.unexpected == ["proj_out.lora_A.default.weight", "proj_out.lora_B.default.weight"]


def test_a_tensor_stored_both_wrapped_and_plain_is_reported():
    extras = {"proj_out.base_layer.bias": torch.zeros(16), "blocks.0._orig_mod.norm2.bias": torch.zeros(24)}
    assert look(extras | filled()).unexpected == sorted(extras)


def test_a_subclass_has_the_layouts_of_its_class():
    sharded = type("FSDPWanTransformer3DModel", (type(empty()),), {}).from_config(empty().config)
    assert layouts_of(sharded) == [NATIVE, wan.DENOISER]
