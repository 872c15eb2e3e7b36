"""EasyAnimate V3's transformer and VAE keep computing what they did when they were compared with upstream's code.

That comparison used a larger miniature, and found relative errors below 2e-6. The figures here were recorded from the
same code, so a change that moves them makes the released weights give wrong results.
"""

import re

import pytest
import torch

from vidtune import UserError
from vidtune.models.easyanimate_v3.transformer import EasyAnimateV3Transformer, token_plan
from vidtune.models.easyanimate_v3.vae import EasyAnimateV3VAE
from vidtune.utils import randomness

MOTION = {"num_attention_heads": 4, "temporal_position_encoding_max_len": 4}
TRANSFORMER = {
    "num_layers": 6,
    "num_attention_heads": 2,
    "attention_head_dim": 48,
    "cross_attention_dim": 96,
    "caption_channels": 16,
    "motion_module_kwargs_even": MOTION,
    "motion_module_kwargs_odd": MOTION,
}
VAE = {"ch": 2, "ch_mult": (1, 2, 2, 4), "norm_num_groups": 2, "layers_per_block": 1}


def normal(name, *shape):
    return torch.randn(shape, generator=randomness.generator(name))


def seeded(model):
    """Every parameter is random, biases and gains too, so that none can be left out unnoticed."""
    for name, parameter in model.named_parameters():
        values = normal(name, *parameter.shape)
        if parameter.ndim > 1:
            parameter.data = values / parameter[0].numel() ** 0.5
        else:
            parameter.data = 0.2 * values + name.endswith("weight")
    return model.eval().requires_grad_(False)


def fingerprint(tensor):
    """Three random projections of unit scale. Each depends on every value and on its place."""
    return (normal("projections", 3, tensor.numel()).double() @ tensor.flatten().double() / tensor.norm()).tolist()


def inputs(frames, height, width):
    return {
        "hidden_states": normal("noisy", 2, 4, frames, height, width),
        "timestep": torch.tensor([17, 803]),
        "encoder_hidden_states": normal("text", 2, 5, 16),
        "encoder_attention_mask": torch.arange(5) < torch.tensor([[2], [5]]),
        "inpaint_latents": normal("inpaint", 2, 8, frames, height, width),
        "clip_encoder_hidden_states": normal("image", 2, 768),
        "clip_attention_mask": torch.tensor([[True], [False]]).expand(2, 8),
    }


@pytest.fixture(scope="module")
def transformer():
    return seeded(EasyAnimateV3Transformer(**TRANSFORMER))


@pytest.fixture(scope="module")
def vae():
    return seeded(EasyAnimateV3VAE(**VAE))


@pytest.mark.parametrize(
    ("size", "recorded"),
    [
        ((3, 4, 6), [-0.11545, 0.86841, -0.58046, 1.16132]),
        ((1, 6, 2), [-0.98305, -1.7247, 0.09265, 1.16004]),
    ],
)
def test_the_transformer_gives_its_recorded_output(transformer, size, recorded):
    output = transformer(**inputs(*size)).sample
    assert output.shape == (2, 8, *size)
    assert [*fingerprint(output), output.std()] == pytest.approx(recorded, abs=1e-4)


@pytest.mark.parametrize(
    ("size", "latent_frames", "encoded", "decoded"),
    [
        ((24, 16, 32), 6, [-1.16748, 0.48862, -0.68358, 0.46338], [0.37974, 0.01194, 0.09035, 0.59179]),
        ((9, 16, 16), 3, [0.6887, 0.30317, -0.60638, 0.42453], [0.89246, 0.65861, 0.46036, 0.50717]),
        # These are two by two tiles.
        ((1, 400, 416), 1, [0.49886, -2.09972, -0.38212, 0.36736], [-0.53638, -0.2571, -1.65043, 0.43422]),
    ],
)
def test_the_vae_gives_its_recorded_outputs(vae, size, latent_frames, encoded, decoded):
    moments = vae.encode(normal("video", 1, 3, *size).tanh()).latent_dist.parameters
    assert moments.shape == (1, 8, latent_frames, size[1] // 8, size[2] // 8)
    assert [*fingerprint(moments), moments.std()] == pytest.approx(encoded, abs=1e-4)
    video = vae.decode(normal("latents", 1, 4, *moments.shape[2:])).sample
    assert video.shape == (1, 3, *size)
    assert [*fingerprint(video), video.std()] == pytest.approx(decoded, abs=1e-4)


def test_smoothing_averages_all_but_the_first_and_last_four_frames_with_their_reconstruction(vae):
    latents = normal("latents", 1, 4, 4, 2, 2)
    expected = vae.decode(latents).sample.clamp(-1, 1)
    again = vae.decode(vae.encode(expected[:, :, 4:12]).latent_dist.mean).sample
    expected[:, :, 4:12] = ((expected[:, :, 4:12] + again) / 2).clamp(-1, 1)
    torch.testing.assert_close(vae.decode(latents, smooth=True).sample, expected)
    one_slice = latents[:, :, :2]
    assert torch.equal(vae.decode(one_slice, smooth=True).sample, vae.decode(one_slice).sample.clamp(-1, 1))


def test_the_full_size_networks_have_the_released_tensors():
    with torch.device("meta"):
        transformer, vae = EasyAnimateV3Transformer(), EasyAnimateV3VAE()
    sizes = {name: parameter.numel() for name, parameter in transformer.named_parameters()}

    def selected(pattern):
        return sum(size for name, size in sizes.items() if re.search(pattern, name))

    assert (len(transformer.state_dict()), sum(sizes.values())) == (1417, 1_538_364_704)
    assert selected("transformer_blocks|proj_out|pos_embed|long_connect_fc") == 1_430_689_568
    assert selected("attn_temporal") == 818_173_440
    assert vae.num_parameters() == 245_979_879

    # Ranks meet in each block's spatial attention and GroupNorm, and in the odd blocks' global attention.
    plan = token_plan(transformer.config)
    matched = [name for name, _ in transformer.named_modules() if re.search(plan.attention, name)]
    assert (plan.heads, len(matched)) == (16, 28 + 28 + 14)
    assert [int(name.split(".")[1]) for name in matched if name.endswith("blocks.1")] == list(range(1, 28, 2))


def test_a_sample_size_of_128_embeds_the_size_in_pixels_and_the_aspect_ratio():
    model = seeded(EasyAnimateV3Transformer(**TRANSFORMER | {"num_layers": 1, "sample_size": 128}))
    embedded = []
    model.adaln_single.emb.additional_condition_proj.register_forward_pre_hook(lambda _, args: embedded.extend(args))
    model(**inputs(1, 2, 4))
    assert [values.tolist() for values in embedded] == [[16, 32, 16, 32], [0.5, 0.5]]


def test_diffusers_gradient_checkpointing_gives_the_same_gradients():
    model = seeded(EasyAnimateV3Transformer(**TRANSFORMER | {"num_layers": 4})).requires_grad_()

    def gradients():
        return torch.autograd.grad(model(**inputs(2, 2, 4)).sample.square().mean(), list(model.parameters()))

    expected = gradients()
    model.enable_gradient_checkpointing()
    torch.testing.assert_close(gradients(), expected)


@pytest.mark.parametrize(
    ("network", "change", "said"),
    [
        (EasyAnimateV3Transformer, {"basic_block_type": "motionmodule"}, "basic_block_type to 'motionmodule'"),
        (EasyAnimateV3Transformer, {"enable_uvit": False}, "enable_uvit to False"),
        (EasyAnimateV3Transformer, {"cross_attention_dim": 64}, "cross_attention_dim to 64"),
        (EasyAnimateV3Transformer, {"motion_module_kwargs_odd": {"block_size": 2}}, "odd.block_size to 2"),
        (EasyAnimateV3Transformer, {"motion_module_kwargs_odd": {"grid": True}}, "odd.grid to True"),
        (EasyAnimateV3Transformer, {"motion_module_kwargs_even": {"attention_block_types": ["Grid"]}}, "to 'Grid'"),
        (EasyAnimateV3VAE, {"slice_compression_vae": False}, "slice_compression_vae to False"),
        (EasyAnimateV3VAE, {"mid_block_attention_type": "spatial"}, "to 'spatial'"),
        (EasyAnimateV3VAE, {"up_block_types": ["SpatialUpBlock3D"] * 4}, "up_block_types"),
    ],
)
def test_a_config_for_another_network_is_refused(network, change, said):
    with torch.device("meta"), pytest.raises(UserError, match=said):
        network(**change)


def test_block_types_may_be_stored_as_a_string():
    names = '("SpatialUpBlock3D", "SpatialTemporalUpBlock3D", "SpatialTemporalUpBlock3D","SpatialTemporalUpBlock3D",)'
    assert len(EasyAnimateV3VAE(**VAE, up_block_types=names).decoder.up_blocks) == 4


def test_lengths_that_the_networks_cannot_take_are_refused(transformer, vae):
    with pytest.raises(UserError, match="at most 4 latent frames"):
        transformer(**inputs(5, 2, 2))
    for frames in (4, 12):
        with pytest.raises(ValueError, match=f"not {frames}"):
            vae.encode(torch.zeros(1, 3, frames, 16, 16))
