"""Block swap moves every part of a quantized weight, and changes no result."""

import weakref

import pytest
import torch
from torch import nn

from gradients import FAMILIES, Calls, Step, relative_difference
from harness import assert_identical, exhaustive, largest_difference, product, steps_of, trained_weights
from miniatures import V3
from vidtune.denoiser.build import MetaDenoiser
from vidtune.denoiser.precision import quantizer
from vidtune.memory import block_swap
from vidtune.planning.plan import machine_for
from vidtune.planning.planner import Planner

SWAP, OFFLOAD = "memory.stream_frozen=true", "memory.offload_activations=true"
KINDS = ["fp8", "nf4"]
SAMPLES = ("validation.samples=1", "validation.inference_steps=2", "validation.sample_every_steps=1")


def parts_of(weight):
    if hasattr(weight, "qdata"):
        return [weight.qdata, weight.scale]
    if hasattr(weight, "quant_state"):
        return [weight, weight.quant_state.absmax, weight.quant_state.state2.absmax]
    return [weight]


def resident_bytes(block):
    frozen = [weight for weight in block.parameters() if not weight.requires_grad]
    return sum(part.untyped_storage().nbytes() for weight in frozen for part in parts_of(weight))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("miniature", "kind"),
    product([*FAMILIES, V3, "ltx_i2v", "hunyuan_t2v"], KINDS, usual=[("wan_i2v", "fp8"), ("cogvideox_t2v", "nf4")]),
)
def test_swapping_gives_the_same_gradients(jobs, miniature, kind):
    def step(*overrides):
        return Step(jobs.config(miniature, "select=lora", f"precision={kind}", *overrides))

    expected = step("memory.checkpointing=none").gradients()
    for overrides in [("memory.checkpointing=none",), ("memory.checkpointing=matmuls", OFFLOAD, "memory.chunks=2")]:
        swapped = step(SWAP, *overrides)
        for _ in range(2):
            assert relative_difference(swapped.gradients(), expected) < 1e-5, overrides


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", KINDS)
def test_only_two_blocks_have_any_part_of_their_weights_on_the_device(jobs, kind):
    step = Step(jobs.config("svd_i2v", "select=lora", "select.dora=true", f"precision={kind}", SWAP))
    blocks, held = step.meta.blocks.values(), []
    assert len(blocks) > 10 and not any(map(resident_bytes, blocks))
    for parameter in step.model.parameters():
        if parameter.requires_grad:
            parameter.register_hook(lambda _: held.append(sum(resident_bytes(block) > 0 for block in blocks)))
    step.gradients()
    assert max(held) == 2


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_host_holds_what_is_planned_and_never_the_unquantized_weights(jobs, monkeypatch, kind):
    wide = f"model.path={jobs.folder_of('wan_t2v', True)}"
    config = jobs.config("wan_t2v", wide, "select=lora", f"precision={kind}", SWAP)
    on_host, read, alive = [], weakref.WeakSet(), []
    pinned, value = block_swap.pinned, MetaDenoiser.value

    def recording_value(meta, name):
        tensor = value(meta, name).clone()  # A view of the file would share one storage with all the others.
        if name.startswith("blocks.") and tensor.ndim == 2 and "lora_" not in name:
            read.add(tensor.untyped_storage())
            alive.append(len(read))
        return tensor

    monkeypatch.setattr(MetaDenoiser, "value", recording_value)
    monkeypatch.setattr(block_swap, "pinned", lambda *arguments: on_host.append(pinned(*arguments)) or on_host[-1])
    step = Step(config)
    assert len(alive) == 20 and max(alive) <= 2
    assert not any(map(resident_bytes, step.meta.blocks.values()))
    planned = Planner.open(config, machine_for(config)).layout(config).host.weights
    # The plan takes a row to be thousands wide, where fp8's scales are a thousandth. Here most rows are 64 wide.
    assert sum(buffer.nbytes for buffer in on_host) == pytest.approx(planned, rel=0.05 if kind == "fp8" else 0.002)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_fp8_layer_equals_torchaos_and_saves_no_dequantized_weight(dtype):
    torch.manual_seed(0)
    layer = quantizer("fp8")(nn.Linear(64, 48, dtype=dtype).requires_grad_(False))
    x, gradient = torch.randn(2, 5, 64, dtype=dtype, requires_grad=True), torch.randn(2, 5, 48, dtype=dtype)

    def run(forward):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda one: one):
            output = forward(layer, x)
        return output, torch.autograd.grad(output, x, gradient)[0], {one.dtype for one in saved if one.numel() > 48}

    ours, torchaos = run(type(layer).forward), run(nn.Linear.forward)
    assert torch.equal(ours[0], torchaos[0]) and torch.equal(ours[1], torchaos[1])
    assert (ours[2], torchaos[2]) == ({torch.float8_e4m3fn}, {dtype})


@pytest.mark.exhaustive
@pytest.mark.parametrize(("policy", "recomputes"), [("all", True), ("matmuls", False)])
def test_the_matmuls_policy_keeps_the_outputs_of_nf4_layers(jobs, policy, recomputes):
    loss = Step(jobs.config("wan_t2v", "select=lora", "precision=nf4", f"memory.checkpointing={policy}")).loss()
    with Calls() as backward:
        loss.backward()
    assert bool(backward.count("gemm_4bit")) == recomputes


@pytest.mark.slow
def test_an_nf4_layer_still_has_a_backward_pass_after_validation():
    layer = quantizer("nf4")(nn.Linear(64, 64, dtype=torch.bfloat16).requires_grad_(False))
    x = torch.randn(4, 64, dtype=torch.bfloat16, requires_grad=True)
    (before,) = torch.autograd.grad(layer(x).sum(), x)
    layer.eval()(x.detach())
    assert torch.equal(torch.autograd.grad(layer.train()(x).sum(), x)[0], before)


@pytest.mark.parametrize("kind", exhaustive(*KINDS))
def test_a_swapped_run_samples_resumes_and_exports_as_an_unswapped_one_does(jobs, kind):
    common = ("select=lora", f"precision={kind}", "train.steps=3", "ema.decay=0.5", jobs.held_out(), *SAMPLES)
    reference = jobs.witnessed(jobs.config("wan_t2v", *common))
    config = jobs.config("wan_t2v", *common, SWAP, "run.rehearse=true")
    jobs.witnessed(config, stop=1)
    run = jobs.witnessed(config)
    assert_identical(run, reference)
    assert run.result["resumed_from"] == 1 and run.result["val_loss"] == reference.result["val_loss"]
    videos = [[file.read_bytes() for file in sorted(one.dir.glob("samples/step-*3/*.mp4"))] for one in (run, reference)]
    assert videos[0] == videos[1] != []
    assert (run.export_dir / "pytorch_lora_weights.safetensors").is_file()


@pytest.mark.parametrize("kind", exhaustive(*KINDS))
def test_both_experts_swap_their_blocks_and_take_turns(jobs, kind):
    both = ("model.options.expert=both", "select=lora", f"precision={kind}", "objective.shift=7", "train.steps=4")
    common = (*both, "run.export=false", jobs.held_out(), *SAMPLES)
    reference = jobs.witnessed(jobs.config("wan_t2v_two_experts", *common))
    config = jobs.config("wan_t2v_two_experts", *common, SWAP, "memory.offload_idle_expert=true")
    jobs.witnessed(config, stop=2)
    run = jobs.witnessed(config)
    assert len(set(steps_of(run, "expert"))) == 2 and run.result["val_loss"] == reference.result["val_loss"]
    assert largest_difference(trained_weights(run), trained_weights(reference)) == 0


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_swapping_gives_the_same_gradients_on_cuda(jobs, kind, compiled):
    common = ("wan_t2v", f"model.path={jobs.folder_of('wan_t2v', True)}", "select=lora", f"precision={kind}")
    expected = Step(jobs.config(*common), "cuda").gradients()
    swapped = Step(jobs.config(*common, SWAP, OFFLOAD, "memory.chunks=2", f"speed.compile={compiled}"), "cuda")
    assert not any(map(resident_bytes, swapped.meta.blocks.values()))
    for _ in range(2):
        assert relative_difference(swapped.gradients(), expected) < 0.05
