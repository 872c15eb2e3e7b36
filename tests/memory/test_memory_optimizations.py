"""Each exact memory optimization changes nothing, and really does what it is for."""

import pytest
import torch

from gradients import FAMILIES, Calls, Step, relative_difference
from harness import largest_difference, product, trained_weights
from miniatures import V3
from vidtune import UserError
from vidtune.memory.block_swap import frozen_parameters
from vidtune.memory.gradient_checkpointing import checkpointed
from vidtune.models.encoders import ModelEncoder
from vidtune.types import Clip

OFFLOAD, CHUNKS, STREAM = "memory.offload_activations=true", "memory.chunks=3", "memory.stream_frozen=true"
EXACT = [
    ("memory.checkpointing=all",),
    ("memory.checkpointing=attention",),
    ("memory.checkpointing=matmuls",),
    ("memory.checkpointing=all", "memory.checkpoint_blocks=1", OFFLOAD),
    ("memory.checkpointing=attention", OFFLOAD, CHUNKS),
]


# A LoRA meets every optimization, since only a frozen base can be swapped.
USUAL = [*((miniature, "lora") for miniature in FAMILIES[:3]), ("wan_i2v", "full")]


@pytest.mark.parametrize(
    ("miniature", "select"),
    product([*FAMILIES, V3, "wan_vace", "ltx_i2v", "hunyuan_t2v"], ["lora", "full"], usual=USUAL),
)
@pytest.mark.slow
def test_exact_optimizations_give_the_same_gradients(jobs, miniature, select):
    def step(*optimizations):
        return Step(jobs.config(miniature, f"select={select}", *optimizations))

    expected = step("memory.checkpointing=none").gradients()
    streamed = [(STREAM, "memory.checkpointing=none"), (STREAM, OFFLOAD, CHUNKS)] * (
        select == "lora" or miniature == "wan_vace"
    )
    for optimizations in [*EXACT, *streamed]:
        saving = step(*optimizations)
        # The second pass prefetches in the order that the first one taught, and reuses its buffers.
        for _ in range(1 + bool({STREAM, OFFLOAD} & {*optimizations})):
            assert relative_difference(saving.gradients(), expected) < 1e-5, optimizations


@pytest.mark.parametrize(
    ("degree", "attention", "linear"), [("all", 2, True), ("attention", 1, True), ("matmuls", 0, False)]
)
def test_each_degree_recomputes_what_it_says(jobs, degree, attention, linear):
    step = Step(jobs.config("wan_t2v", f"memory.checkpointing={degree}"))
    loss = step.loss()
    with Calls() as backward:
        loss.backward()
    # Each block attends to the video and to the caption. Only a linear layer's forward pass adds a bias.
    assert backward.count("attention") == attention * len(step.meta.blocks)
    assert bool(backward.count("addmm")) == linear


def test_a_kept_result_that_is_changed_in_place_is_recomputed():
    def block(x):
        return (x @ x).add_(1).sin()

    x = torch.randn(4, 4, generator=torch.Generator().manual_seed(0), requires_grad=True)
    (kept,) = torch.autograd.grad(checkpointed(block, "matmuls", None, x).sum(), x)
    assert torch.equal(kept, torch.autograd.grad(block(x).sum(), x)[0])


@pytest.mark.slow
def test_streaming_holds_two_blocks_at_a_time(jobs):
    step = Step(jobs.config("svd_i2v", "select=lora", STREAM))
    owners, held = frozen_parameters(step.meta.blocks), []
    weights = {name: step.model.get_parameter(name) for name in owners}

    def look(*_):
        held.append(len({owners[name] for name, value in weights.items() if value.untyped_storage().nbytes()}))

    for block in step.meta.blocks.values():
        block.register_forward_hook(look)
    for parameter in step.model.parameters():
        if parameter.requires_grad:
            parameter.register_hook(look)
    step.gradients()
    assert len(step.meta.blocks) > 10 and max(held) == 2


@pytest.mark.parametrize(
    "optimizations", [("memory.optimizer=paged",), ("memory.step_in_backward=true", OFFLOAD, CHUNKS)]
)
@pytest.mark.slow
def test_exact_optimizers_give_the_same_weights(jobs, optimizations):
    common = ("train.steps=3", "train.batch_size=1", "optim.max_grad_norm=0", "optim.eps=1e-4", "run.export=false")
    plain, lean = (jobs.train("wan_t2v", *common, "optim.schedule=cosine", *extra) for extra in ((), optimizations))
    assert largest_difference(trained_weights(plain), trained_weights(lean)) < 1e-6
    assert [line["grad_norm"] for line in lean.metrics] == pytest.approx(
        [line["grad_norm"] for line in plain.metrics], 1e-4
    )


@pytest.mark.parametrize("miniature", [*FAMILIES[:3], pytest.param("hunyuan_t2v", marks=pytest.mark.exhaustive)])
@pytest.mark.slow
def test_a_streamed_text_encoder_gives_the_same_states(jobs, miniature):
    def encoder(*overrides):
        return ModelEncoder.create(jobs.adapter(miniature), jobs.config(miniature, *overrides), torch.device("cpu"))

    expected, streamed = encoder().encode_text("a red kite")["text"], encoder("memory.text_encoder=stream")
    streamed.loaded["text_encoder"]
    assert any(not value.untyped_storage().nbytes() for value in streamed.loaded["text_encoder"].parameters())
    for _ in range(2):
        assert torch.equal(streamed.encode_text("a red kite")["text"], expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("miniature", "width"),
    [
        ("wan_t2v", 512),
        ("cogvideox_t2v", 512),
        ("easyanimate_t2v", 1024),
        *(pytest.param(name, 1024, marks=pytest.mark.exhaustive) for name in ("ltx_t2v", "hunyuan_t2v")),
    ],
)
def test_tiles_land_where_they_belong_and_get_their_own_cache(jobs, miniature, width):
    coarse = torch.rand(1, 3, 2, width // 16, generator=torch.Generator().manual_seed(0))
    picture = torch.nn.functional.interpolate(coarse, (32, width)).mul(255).byte().permute(0, 2, 3, 1)
    whole, tiled = (
        ModelEncoder.create(
            jobs.adapter(miniature), jobs.config(miniature, f"memory.vae={manner}"), torch.device("cpu")
        )
        for manner in ("device", "tiled")
    )
    expected, found = (encoder.encode_clip("video", Clip(picture, 8))["mean"] for encoder in (whole, tiled))
    errors = [(found.roll(shift, -1) - expected)[..., expected.shape[-1] // 2 :].norm() for shift in (0, -8, 8)]
    assert 0 < errors[0] < 0.5 * min(errors[1:])
    assert whole.identity("video", str) != tiled.identity("video", str)


@pytest.mark.parametrize(
    ("miniature", "overrides", "said"),
    [
        ("wan_t2v", ("memory.checkpointing=none", OFFLOAD), "no effect"),
        ("wan_t2v", (STREAM,), "nothing to swap"),
        ("wan_t2v", (STREAM, "select=lora", "strategy=zero3"), "needs strategy=ddp"),
        ("wan_t2v", ("memory.optimizer=8bit", "strategy=fsdp"), "needs strategy=ddp"),
        ("wan_t2v", ("memory.step_in_backward=true",), "rules out accumulation"),
        ("wan_t2v", ("memory.step_in_backward=true", "train.batch_size=1"), "rules out clipping"),
        ("wan_t2v", ("memory.checkpoint_blocks=99",), "more than the model's"),
        ("wan_t2v", ("speed.compile=true", "strategy=zero3"), "strategy=fsdp"),
        ("wan_t2v", ("speed.compile=true", "select=lora", "select.dora=true"), "DoRA"),
        ("svd_i2v", ("memory.vae=tiled",), "cannot tile"),
        ("svd_i2v", ("memory.text_encoder=host",), "has none"),
    ],
)
def test_an_optimization_that_cannot_work_is_refused(jobs, miniature, overrides, said):
    with pytest.raises(UserError, match=said):
        jobs.train(miniature, *overrides)
