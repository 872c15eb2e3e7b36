"""A run of both Wan 2.2 experts gives the same weights on one rank and on two, and resumes exactly there."""

import pytest
import torch

import ranks
from harness import assert_identical, exhaustive, steps_of, trained_weights

# Three clips on two ranks: every step accumulates, and has padding. A large eps keeps Adam from amplifying rounding.
COMMON = (
    *("wan_t2v_two_experts", "model.options.expert=both", "objective.shift=7", "select=lora", "ema.decay=0.5"),
    *("train.steps=4", "train.batch_size=3", "optim.eps=1e-4", "optim.max_grad_norm=0.01", "optim.warmup_steps=0"),
    *("run.export=false", "validation.enabled=false"),
)
RELEASING = tuple(
    f"strategy.deepspeed.zero_optimization.stage3_{key}=0"
    for key in ("param_persistence_threshold", "max_reuse_distance", "prefetch_bucket_size")
)
USUAL = [("strategy=ddp", "memory.offload_idle_expert=true")]
FURTHER = [
    ("strategy=fsdp",),
    ("strategy=zero2",),
    ("strategy=zero3", *RELEASING),
    ("strategy=fsdp_offload",),
    ("strategy=fsdp", "strategy.context_parallel=2", "memory.offload_activations=true"),
]


@pytest.mark.slow
@pytest.mark.parametrize("cases", [USUAL, *exhaustive(FURTHER)], ids=["usual", "further"])
def test_two_ranks_train_the_weights_that_one_does(jobs, cases):
    alone = jobs.train(*COMMON)
    assert len(set(steps_of(alone, "expert"))) == 2
    runs = ranks.train_all([jobs.config(*COMMON, *case) for case in cases], jobs.folder, 2)
    for case, run in zip(cases, runs, strict=True):
        assert steps_of(run, "expert") == steps_of(alone, "expert"), case
        for stem in ("weights", "ema"):
            torch.testing.assert_close(trained_weights(run, stem), trained_weights(alone, stem), atol=2e-6, rtol=0)
        assert ranks.held(run)["left"] < 1000, case


@pytest.mark.exhaustive
def test_sharded_runs_resume_exactly_in_the_middle_of_a_turn(jobs):
    configs, stops = [], []
    for case in (("strategy=fsdp", "select=full"), ("strategy=zero3", "precision=fp16", *RELEASING)):
        settings = (*COMMON, *case, "train.batch_size=2", "train.switch_expert_every=2")
        reference, interrupted = jobs.config(*settings), jobs.config(*settings)
        configs += [reference, interrupted, interrupted]
        stops += [None, 3, None]
    runs = ranks.train_all(configs, jobs.folder, 2, stops)
    for reference, resumed in zip(runs[::3], runs[2::3], strict=True):
        assert_identical(resumed, reference)
