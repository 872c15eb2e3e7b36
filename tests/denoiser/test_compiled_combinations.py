"""Compiled blocks equal plain ones with quantized weights, block swap, chunking and context parallelism."""

import itertools

import pytest
import torch
from diffusers.models.attention import FeedForward
from torch import nn
from torch._dynamo.utils import counters

import ranks
from gradients import Step, relative_difference
from harness import exhaustive, trained_weights
from vidtune.denoiser import compile
from vidtune.memory.chunking import chunk_block
from vidtune.types import Bucket

COMPILE, CHUNKS = "speed.compile=true", "memory.chunks=3"
SWAP, OFFLOAD = "memory.stream_frozen=true", "memory.offload_activations=true"
WITH_FEED_FORWARD = "select.patterns=[attn1,ffn]"


@pytest.fixture(autouse=True)
def _no_earlier_graphs():
    torch._dynamo.reset()
    counters.clear()


@pytest.fixture
def _without_code_generation(monkeypatch):
    """Capture and partition the graphs as usual, but run them with eager kernels, which is several times cheaper."""
    captured = torch.compile(compile._call, backend="aot_eager", fullgraph=True)
    monkeypatch.setattr(compile, "_compiled", lambda: captured)


def peak_bytes(function):
    """Return the most memory that the CPU's allocator holds for `function` at any time."""
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def mean_gradients(run):
    """Return Adam's first moments, which are a weighted sum of the run's gradients."""
    state = trained_weights(run, "optimizer")
    return {name: value for name, value in state.items() if "exp_avg" in name and "exp_avg_sq" not in name}


def saved_bytes(step):
    """Return the size of what a forward pass saves for the backward pass."""
    storages = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: storages.add(tensor.untyped_storage()), lambda _: _):
        step.loss()
    return sum(storage.nbytes() for storage in storages)


@pytest.mark.usefixtures("_without_code_generation")
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(("wan_t2v", "select=lora", WITH_FEED_FORWARD, "precision=fp8", SWAP), marks=pytest.mark.slow),
        *exhaustive(
            ("wan_t2v", "select=lora", WITH_FEED_FORWARD, "precision=bf16", "memory.checkpointing=none"),
            ("cogvideox_t2v", "select=lora", "precision=nf4", SWAP, "memory.checkpointing=matmuls"),
            ("easyanimate_t2v", "select=temporal", "precision=fp8", "memory.checkpointing=all"),
            ("ltx_t2v", "select=full"),
        ),
    ],
    ids=" ".join,
)
def test_all_blocks_share_a_graph_that_equals_the_plain_block(jobs, case):
    plain, compiled = Step(jobs.config(*case)), Step(jobs.config(*case, COMPILE, CHUNKS))
    tolerance = 0.02 if "precision=bf16" in case else 1e-5
    assert relative_difference(compiled.gradients(), plain.gradients()) < tolerance
    # The last block of EasyAnimate has no gradient for its text.
    assert counters["stats"]["unique_graphs"] == 1 + ("easyanimate_t2v" in case)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("kind", "policy"), [("fp8", "none"), ("nf4", "attention")])
def test_generated_code_equals_plain_blocks_with_quantized_weights(jobs, kind, policy):
    common = ("wan_t2v", f"model.path={jobs.folder_of('wan_t2v', True)}", "select=lora", f"precision={kind}")
    common += (f"memory.checkpointing={policy}",)
    plain = Step(jobs.config(*common))
    for overrides in [(), (SWAP,)]:
        compiled = Step(jobs.config(*common, COMPILE, *overrides, *([] if policy == "none" else [OFFLOAD])))
        for _ in range(2):
            assert relative_difference(compiled.gradients(), plain.gradients()) < 1e-4
    assert counters["stats"]["unique_graphs"] == 1

    if policy == "none":
        # With 12 tokens, the activations are smaller than the weights would be if they were kept dequantized.
        dequantized = sum(4 * weight.numel() for weight in plain.model.parameters() if hasattr(weight, "qdata"))
        assert saved_bytes(compiled) < saved_bytes(plain) + dequantized / 2
    else:
        # A graph saves its quantized weights as it does its activations, but they are not to be offloaded.
        offload, weights = compiled.backend.activation_offload, set()
        pack = offload.pack

        def recording(tensor):
            packed = pack(tensor)
            if tensor.dtype == torch.uint8:
                weights.add(isinstance(packed, torch.Tensor))
            return packed

        offload.pack = recording
        compiled.gradients()
        assert weights == {True}


@pytest.mark.exhaustive
def test_chunks_bound_the_peak_of_a_compiled_block(jobs):
    """Every weight trains, so the gate's gradient needs the feed-forward layer's whole output."""
    common = ("wan_t2v", f"model.path={jobs.folder_of('wan_t2v', True)}", "memory.checkpointing=all")
    bucket, peaks, gradients = Bucket(9, 512, 512), {}, {}
    for compiled, chunks in itertools.product((False, True), (1, 8)):
        step = Step(jobs.config(*common, f"speed.compile={compiled}", f"memory.chunks={chunks}"))
        gradients[compiled, chunks] = step.gradients(bucket)
        peaks[compiled, chunks] = peak_bytes(lambda step=step: step.gradients(bucket))
    assert relative_difference(gradients[True, 8], gradients[False, 1]) < 1e-4
    # The plan traces the blocks without compiling them. A hidden activation is 3 × 32 × 32 tokens of width 256.
    assert peaks[True, 8] <= peaks[False, 8]
    assert peaks[True, 8] < peaks[True, 1] - 3072 * 256 * 4


@pytest.mark.slow
def test_the_backward_pass_of_compiled_chunks_draws_the_same_dropout_masks():
    torch.manual_seed(0)
    block = nn.Sequential(FeedForward(8, dropout=0.5))
    chunk_block(block, 3)
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    tokens, last = torch.randn(2, 10, 8), block[0].net[2]
    output = compiled(tokens)
    output.sum().backward()
    # The output is linear in the last layer, so this holds only if both passes dropped the same activations.
    from_gradients = sum((weight * weight.grad).sum() for weight in last.parameters())
    torch.testing.assert_close(from_gradients, output.sum())
    assert not torch.equal(compiled(tokens), output)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "case",
    [
        # Nine tokens in each of three frames do not divide between the ranks.
        ("wan_t2v", "select=lora", "strategy=ddp", "data.buckets=[[48,48]]", CHUNKS),
        ("cogvideox_t2v", "select=full", "strategy=fsdp", "data.buckets=[[32,32]]", "precision=bf16", CHUNKS),
    ],
    ids=" ".join,
)
def test_compiled_blocks_give_the_same_gradients_with_context_parallelism(jobs, case):
    common = (*case, "optim.eps=1e-4", "run.export=false", jobs.held_out())
    alone = jobs.train(*(text for text in common if not text.startswith("strategy")))
    (run,) = ranks.train_all([jobs.config(*common, COMPILE, "strategy.context_parallel=2")], jobs.folder, 2)
    # In bf16, the gradients of either run are about 0.5% from those in fp32.
    tolerance = 0.01 if "precision=bf16" in case else 1e-4
    assert relative_difference(mean_gradients(run), mean_gradients(alone)) < tolerance
    for name in ("loss", "grad_norm", "val_loss"):
        found, expected = ([line[name] for line in one.metrics if name in line] for one in (run, alone))
        assert found == pytest.approx(expected, rel=tolerance) and found


@pytest.mark.exhaustive
def test_a_hook_inside_only_one_block_runs_although_the_blocks_share_a_graph(jobs):
    def gradient(*overrides):
        step = Step(jobs.config("wan_t2v", "select=lora", *overrides))
        gain = torch.ones((), requires_grad=True)
        step.model.blocks[1].ffn.register_forward_hook(lambda _, given, output: gain * output)
        step.gradients()
        return gain.grad

    torch.testing.assert_close(gradient("speed.compile=true"), gradient(), rtol=1e-3, atol=0)
