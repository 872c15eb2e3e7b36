"""Token routing, on every family that allows it."""

import pytest
import torch

from gradients import Step, relative_difference
from harness import exhaustive, product, slow
from vidtune.denoiser.build import trainable_parameters
from vidtune.denoiser.token_routing import draw_kept_tokens, routing, without_dropped_tokens
from vidtune.types import LOSS_MASK

FAMILIES = [
    "wan_t2v",
    *slow("cogvideox_t2v", "hunyuan_t2v", "wan_ti2v_image"),
    *exhaustive("wan_i2v", "cogvideox_i2v_1_5", "easyanimate_inpaint", "ltx_i2v", "ltx_t2v"),
]


def step_of(jobs, miniature, *overrides):
    return Step(jobs.config(miniature, "data.size=[64,128]", *overrides))


def routed_batch(step, ratio):
    batch = step.batch()
    batch.kept_tokens = draw_kept_tokens(step.adapter, batch.tensors["noisy"].shape[2:], ratio, (0, 1))
    batch.tensors = without_dropped_tokens(step.adapter, batch.tensors, batch.kept_tokens)
    return batch


def gradients(step, batch):
    step.model.zero_grad()
    with routing(step.model, step.adapter, batch.kept_tokens, step.device):
        loss = batch.loss(step.model, step.adapter, step.device, step.dtypes.compute)
    loss.backward()
    return {name: value.grad for name, value in trainable_parameters(step.model).items() if value.grad is not None}


@pytest.mark.parametrize("miniature", FAMILIES)
def test_a_ratio_of_0_equals_the_plain_model(jobs, miniature):
    step = step_of(jobs, miniature)
    assert relative_difference(gradients(step, routed_batch(step, 0.0)), gradients(step, step.batch())) < 1e-6


@pytest.mark.parametrize("miniature", FAMILIES)
def test_the_loss_reads_exactly_the_latents_of_the_kept_tokens(jobs, miniature):
    step = step_of(jobs, miniature)
    batch = routed_batch(step, 0.5)
    noisy = batch.tensors["noisy"].requires_grad_()
    gradients(step, batch)
    given = step.adapter.given_frames
    was_read = noisy.grad.abs().sum(1, keepdim=True) > 0
    assert torch.equal(was_read[:, :, given:], batch.tensors[LOSS_MASK][:, :, given:] > 0)
    assert float(batch.tensors[LOSS_MASK][:, :, given:].mean()) == pytest.approx(0.5, abs=0.04)
    assert batch.tensors[LOSS_MASK][:, :, :given].all()


@pytest.mark.parametrize("miniature", FAMILIES)
def test_each_kept_token_keeps_its_position_and_its_timestep(jobs, miniature):
    """Attention does not care for the order of its tokens, so shuffling them changes nothing if their tables follow."""
    step = step_of(jobs, miniature)
    batch = routed_batch(step, 0.5)
    expected = gradients(step, batch)
    batch.kept_tokens = batch.kept_tokens.flip(0)
    assert relative_difference(gradients(step, batch), expected) < 1e-4


def test_routing_equals_hiding_the_dropped_tokens_from_attention(jobs):
    step = step_of(jobs, "wan_t2v", "memory.checkpointing=none")
    batch = routed_batch(step, 0.75)
    routed = gradients(step, batch)
    visible = torch.zeros(1, 1, 1, step.adapter.tokens(batch.tensors["noisy"].shape[2:]), dtype=torch.bool)
    visible[..., batch.kept_tokens] = True
    for block in step.model.blocks:
        block.attn1.register_forward_pre_hook(lambda _, given: (*given[:2], visible, given[3]))
    batch.kept_tokens = None
    assert relative_difference(routed, gradients(step, batch)) < 1e-4


@pytest.mark.parametrize(
    ("miniature", "setting"),
    product(
        ["wan_t2v", "hunyuan_t2v"],
        [
            "memory.checkpointing=all",
            "memory.chunks=2",
            "memory.offload_activations=true",
            "memory.stream_frozen=true",
            "speed.compile=true",
        ],
        usual=[("wan_t2v", "memory.checkpointing=all")],
    ),
)
def test_memory_and_speed_settings_do_not_change_the_routed_gradients(jobs, miniature, setting):
    plain, other = (step_of(jobs, miniature, "select=lora", one) for one in ("memory.checkpointing=none", setting))
    expected = gradients(plain, routed_batch(plain, 0.5))
    assert relative_difference(gradients(other, routed_batch(other, 0.5)), expected) < 1e-4


def test_a_clips_own_loss_mask_still_applies(jobs):
    adapter, own = jobs.adapter("wan_t2v"), torch.rand(1, 1, 1, 2, 4)
    row = without_dropped_tokens(adapter, {"noisy": torch.zeros(1, 3, 1, 2, 4), LOSS_MASK: own}, torch.tensor([1]))
    assert torch.equal(row[LOSS_MASK], own * torch.tensor([0, 0, 1, 1]))
