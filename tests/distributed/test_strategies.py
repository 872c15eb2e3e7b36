"""Every strategy, on real gloo ranks, ends at the weights of one process."""

import itertools
import json

import pytest

import ranks
from harness import Jobs, exhaustive, largest_difference, trained_weights
from miniatures import FAMILIES, V3

# The tests share their launches and their one-process runs, so they have to run in the same process.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("strategies")]

# Five clips in three buckets, dealt to two ranks in pairs: every step accumulates, and some calls are padding.
# 48×48 gives an odd number of tokens. A large eps keeps Adam from turning rounding into whole steps.
COMMON = (
    *("train.steps=2", "train.batch_size=5", "train.micro_batch=2", "data.size=[48,48]"),
    *("optim.eps=1e-4", "optim.max_grad_norm=0.01", "run.export=false"),
)
# DeepSpeed keeps small tensors gathered, and a miniature has no others. Real models' are released after each use.
RELEASING = tuple(
    f"strategy.deepspeed.zero_optimization.stage3_{key}=0"
    for key in ("param_persistence_threshold", "max_reuse_distance", "prefetch_bucket_size")
)
SELECTIONS = ("select=full", "select=lora")
SHARING = "strategy.context_parallel=2"
SHARDED = ("zero3", "fsdp")
LEAN = ("memory.offload_activations=true", "memory.chunks=2")
SELECTIVE = ("memory.checkpointing=matmuls", "memory.checkpoint_blocks=1")
ENGINES = {
    "ddp": "DistributedDataParallel",
    "zero1": "DeepSpeedEngine ZeRO-1",
    "zero2": "DeepSpeedEngine ZeRO-2",
    "zero3": "DeepSpeedEngine ZeRO-3",
    "zero2_offload": "DeepSpeedEngine ZeRO-2, optimizer on cpu",
    "zero3_offload": "DeepSpeedEngine ZeRO-3, optimizer on cpu, parameters on cpu",
    "fsdp": "FSDP2, 2 shards",
    "fsdp_offload": "FSDP2, 2 shards, on the host",
}
# Every strategy, and CogVideoX and EasyAnimate under one kind of sharding each.
USUAL = [
    *(("wan_t2v", name, "select=full") for name in ENGINES if name not in SHARDED),
    ("wan_t2v", "zero3", "select=full"),
    ("wan_t2v", "fsdp", "select=lora"),
    ("cogvideox_t2v", "zero3", "select=lora"),
    ("easyanimate_t2v", "fsdp", "select=lora"),
    ("wan_t2v", "zero3", "select=full", SHARING),
    ("easyanimate_t2v", "fsdp", "select=lora", SHARING),
    ("wan_i2v", "ddp", SHARING),
    ("wan_t2v", "zero3", "select=lora", *LEAN),
    ("wan_t2v", "ddp", "select=lora", "memory.stream_frozen=true", "memory.optimizer=paged", *LEAN),
    ("wan_t2v", "fsdp", "select=full", *SELECTIVE),
    ("wan_t2v", "zero3", "select=lora", "select.dora=true"),
    ("wan_t2v", "zero3", "select=lora", "train.batch_size=1", "train.micro_batch=1"),
    ("wan_t2v", "zero2", "select=regex", "select.patterns=[{pattern:attn1,lr:3e-3},ffn]", "optim.max_grad_norm=0"),
    ("wan_t2v", "ddp", "select=lora", "precision=fp8"),
]
CROSS_PRODUCT = [
    *itertools.product(FAMILIES, SHARDED, SELECTIONS),
    *itertools.product(FAMILIES[:3], SHARDED, SELECTIONS, [SHARING]),
    *(("wan_t2v", name, "select=lora", *LEAN) for name in SHARDED),
    *(("cogvideox_t2v", name, "select=full", *LEAN) for name in SHARDED),
    *(("wan_t2v", name, "select=full", *SELECTIVE) for name in SHARDED),
    ("cogvideox_t2v_sincos", "ddp", SHARING),
    # Three by three tokens in each of four frames, with two heads in space and four in the motion modules.
    (V3, "fsdp", "select=full", SHARING, "data.frames=16"),
    ("easyanimate_inpaint_12b", "ddp", "select=full"),
    ("wan_t2v", "fsdp", "select=lora", "select.dora=true"),
    ("wan_t2v", "ddp", "select=lora", "precision=nf4"),
    ("wan_ti2v_image", "zero2", SHARING, "data.size=[96,96]"),
    ("cogvideox_i2v", "fsdp", "select=temporal", "data.size=[32,32]"),
    ("easyanimate_inpaint_12b", "zero3", "select=temporal"),
    ("svd_i2v", "zero3", "select=temporal"),
    (V3, "ddp", "select=lora", SHARING, "data.frames=1"),
    (V3, "zero2", "select=temporal"),
    ("ltx_t2v", "zero3", "select=full", "data.size=[64,64]"),
    ("ltx_i2v", "fsdp", "select=lora", SHARING, "data.size=[64,64]"),
    ("hunyuan_t2v", "zero3", "select=lora"),
    ("hunyuan_t2v", "fsdp", "select=full", SHARING),
    (V3, "zero3", "select=full", SHARING, *LEAN),
    (V3, "fsdp_offload", "select=full", "memory.checkpointing=all", *LEAN),
]
# The exhaustive tier runs these in a launch of their own.
FURTHER = [case for case in CROSS_PRODUCT if case not in USUAL]
HALF = [
    *(("wan_t2v", name, "select=lora", "precision=fp16", "train.steps=4") for name in ("zero2", "zero3", "fsdp")),
    ("wan_t2v", "fsdp", "select=lora", "precision=bf16", "train.steps=4"),
    ("cogvideox_t2v", "zero3", "select=full", "precision=bf16", "train.steps=4"),
]
FURTHER_HALF = [("wan_t2v", name, "select=lora", "precision=bf16", "train.steps=4") for name in ("zero2", "zero3")]
FURTHER_HALF += [(V3, "fsdp", "select=temporal", SHARING, "precision=bf16")]
THREE = [
    ("wan_t2v", "zero3", "select=lora"),
    ("easyanimate_t2v", "fsdp", "select=full"),
    # Four heads and 27 video tokens, with 226 of text, over three ranks.
    ("cogvideox_t2v", "fsdp", "strategy.context_parallel=3"),
]


@pytest.fixture(scope="module")
def shared(tmp_path_factory, folder_of, clips):
    return Jobs(tmp_path_factory.mktemp("ranks"), folder_of, clips)


def settings(jobs, case):
    miniature, strategy, *rest = case
    wide = [f"model.path={jobs.folder_of(miniature, True)}"] if case in THREE else []
    return miniature, *COMMON, f"strategy={strategy}", *(RELEASING if "zero3" in strategy else ()), *rest, *wide


def launch(jobs, cases, count, fresh=False):
    configs = [jobs.config(*settings(jobs, case)) for case in cases]
    return dict(zip(cases, ranks.train_all(configs, jobs.folder, count, fresh=fresh), strict=True))


@pytest.fixture(scope="module")
def on_two(shared):
    return launch(shared, USUAL + HALF, 2, fresh=True)


@pytest.fixture(scope="module")
def further_on_two(shared):
    return launch(shared, FURTHER + FURTHER_HALF, 2, fresh=True)


@pytest.fixture(scope="module")
def on_three(shared):
    return launch(shared, THREE, 3)


@pytest.fixture(scope="module")
def alone(shared):
    done = {}

    def run(case):
        plain = tuple(text for text in settings(shared, case) if not text.startswith("strategy"))
        done[plain] = done.get(plain) or shared.train(*plain)
        return done[plain]

    return run


def assert_same(run, reference, weights=2e-6, metrics=1e-4):
    for name in ("loss", "grad_norm"):
        expected = [line[name] for line in reference.metrics]
        assert [line[name] for line in run.metrics] == pytest.approx(expected, rel=metrics)
    assert all(line["grad_norm"] is None or line["grad_norm"] > 0.01 for line in run.metrics), "clipping is active"
    assert largest_difference(trained_weights(run), trained_weights(reference)) < weights


@pytest.mark.parametrize("case", [*USUAL, *exhaustive(*FURTHER)], ids=" ".join)
def test_two_ranks_equal_one_process(request, alone, case):
    run, strategy = request.getfixturevalue("further_on_two" if case in FURTHER else "on_two")[case], case[1]
    assert_same(run, alone(case))
    assert (run.result["engine"], run.result["processes"]) == (ENGINES[strategy], 2)

    held, trainable = ranks.held(run), run.result["trainable_parameters"]
    whole = run.result["denoiser_parameters"] + trainable * ("select=lora" in case)
    assert held["moments"] / trainable == pytest.approx(1 if strategy == "ddp" else 0.5, abs=0.03)
    assert held["left"] < 1000, "training's tensors are freed before the export"
    if "precision=nf4" not in case:
        assert held["parameters"] / whole == pytest.approx(
            0.5 if strategy.startswith(("zero3", "fsdp")) else 1, abs=0.03
        )


@pytest.mark.parametrize("case", [*HALF, *exhaustive(*FURTHER_HALF)], ids=" ".join)
def test_a_half_base_with_fp32_trainables_equals_one_process(request, alone, case):
    run = request.getfixturevalue("further_on_two" if case in FURTHER_HALF else "on_two")[case]
    reference = alone(case)
    # A step moves a weight by up to 1e-3. DeepSpeed's linear layer rounds to half once more than PyTorch's.
    assert_same(run, reference, weights=1e-4, metrics=1e-2)
    assert [line.get("loss_scale") for line in run.metrics] == [line.get("loss_scale") for line in reference.metrics]
    held = ranks.held(run)
    assert held["trainable"] == ["torch.float32"]
    if "select=lora" in case:
        assert set(held["frozen"]) == {
            "torch.float32",
            "torch.bfloat16" if "precision=bf16" in case else "torch.float16",
        }


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", THREE, ids=" ".join)
def test_three_ranks_equal_one_process(on_three, alone, case):
    assert_same(on_three[case], alone(case))
    assert on_three[case].result["processes"] == 3


def test_the_run_folder_keeps_deepspeeds_config(on_two):
    saved = json.loads((on_two["wan_t2v", "zero3_offload", "select=full"].dir / "deepspeed.json").read_text())
    assert (saved["gradient_clipping"], saved["zero_optimization"]["offload_param"]["device"]) == (0.01, "cpu")
