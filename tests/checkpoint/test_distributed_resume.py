"""Stopping and resuming on real ranks, under each strategy and from one to another."""

import pytest

import ranks
from harness import Jobs, assert_identical, clips_seen, largest_difference, steps_of, trained_weights
from layouts import shards_of, write_tar

# The tests share their launches, so they have to run in the same process.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("distributed_resume")]

# Step 2 ends in the middle of an epoch, and the first rank accumulates. A large eps keeps rounding small.
COMMON = (
    *("train.steps=4", "train.batch_size=3", "optim.eps=1e-4", "optim.schedule=cosine", "ema.decay=0.5"),
    *("validation.enabled=true", "validation.every_steps=2", "validation.levels=1", "run.export=false"),
)
POISON = "model.adapter=planted.PoisonedClip_wan"
# Each is a strategy and more settings. Those with POISON get a NaN on one rank in some steps.
USUAL = [
    ("ddp", "select=lora", "shards"),
    ("zero2", POISON),
    ("zero3", "select=lora", POISON),
    ("fsdp", POISON),
]
MORE = [
    ("ddp", POISON),
    ("zero1", "select=lora", POISON),
    ("zero2_offload", "select=lora", POISON),
    ("zero3_offload", POISON),
    ("zero3", "select=temporal", "shards", "checkpoint.background_gib=0"),
    ("fsdp", "select=lora", "shards", "strategy.context_parallel=2"),
    ("zero2", "select=lora", "precision=fp16", POISON),
    ("fsdp", "select=lora", "precision=fp16", POISON),
    ("fsdp_offload", "select=lora", POISON),
]
# Three ranks do not divide the parameters, and the order of their sums matters.
THREE = [("ddp", "select=full"), ("zero2", "select=lora"), ("zero3", "select=lora", "select.rank=5"), ("fsdp", POISON)]
MOVING = [("select=full",), ("select=lora", "shards")]


def config(jobs, strategy, *settings):
    held_out = jobs.held_out()
    if "shards" in settings:
        settings = (*(text for text in settings if text != "shards"), *shards_of(jobs.clips, jobs.folder / "shards"))
        members = {path.name: path.read_bytes() for path in sorted(jobs.folder.glob("held-out/*"))}
        held_out = f"data.holdout_path={write_tar(jobs.folder / 'held-out.tar', members)}"
    return jobs.config("wan_t2v", *COMMON, held_out, f"strategy={strategy}", *settings)


def alone(jobs, *settings):
    return jobs.witnessed(config(jobs, "ddp", *(text for text in settings if not text.startswith("strategy"))))


def stop_and_resume(jobs, cases, count, moving=()):
    """In two launches. Gives each case's (resumed, unbroken) runs, each moving run, and what the first launch said."""
    # The unbroken runs neither rehearse nor validate, so this also proves that those change nothing.
    whole = [config(jobs, *case) for case in cases]
    for one in whole:
        one.validation.enabled = False
    broken = [config(jobs, *case, "run.rehearse=true") for case in cases]
    moved = [config(jobs, "zero3", *case) for case in moving]
    stops = [None] * len(whole) + [2] * len(broken) + [1] * len(moved)
    unbroken = ranks.train_all([*whole, *broken, *moved], jobs.folder, count, stops)[: len(whole)]
    said = (jobs.folder / "ranks.log").read_text()

    def again(strategy):
        return [
            config(jobs, strategy, *case, f"run.dir={one.run.dir}") for case, one in zip(moving, moved, strict=True)
        ]

    for one in again("ddp"):
        jobs.witnessed(one, stop=3)
    # Fresh interpreters have other hash seeds than the first launch, as a real resume has.
    done = ranks.train_all([*broken, *again("fsdp")], jobs.folder, count, fresh=True)
    runs = dict(zip(cases, zip(done, unbroken, strict=False), strict=True))
    return runs | dict(zip(moving, done[len(cases) :], strict=True)) | {"said": said}


@pytest.fixture(scope="module")
def shared(tmp_path_factory, folder_of, clips):
    return Jobs(tmp_path_factory.mktemp("resumes"), folder_of, clips)


@pytest.fixture(scope="module")
def usual(shared):
    return stop_and_resume(shared, USUAL, 2, MOVING)


@pytest.fixture(scope="module")
def more(shared):
    return stop_and_resume(shared, MORE, 2)


@pytest.fixture(scope="module")
def three(shared):
    return stop_and_resume(shared, THREE, 3)


def assert_close(run, reference, tolerance=2e-6):
    assert clips_seen(run) == clips_seen(reference)
    assert steps_of(run, "step", "skipped") == steps_of(reference, "step", "skipped")
    for stem in ("weights", "optimizer", "ema"):
        assert largest_difference(trained_weights(run, stem), trained_weights(reference, stem)) < tolerance, stem
    got, expected = ([line["val_loss"] for line in one.metrics if "val_loss" in line] for one in (run, reference))
    assert got == pytest.approx(expected, rel=tolerance * 5) and len(got) == 3


def _cases(name, cases, *marks):
    return [pytest.param(name, case, marks=marks, id=" ".join((name, *case))) for case in cases]


@pytest.mark.parametrize(
    ("launch", "case"),
    _cases("usual", USUAL)
    + _cases("more", MORE, pytest.mark.exhaustive)
    + _cases("three", THREE, pytest.mark.exhaustive),
)
def test_the_same_layout_resumes_bit_for_bit(request, shared, launch, case):
    run, unbroken = request.getfixturevalue(launch)[case]
    assert (run.result["resumed_from"], run.result["status"]) == (2, "completed")
    assert_identical(run, unbroken)
    if "precision=fp16" not in case:
        assert_close(run, alone(shared, *case[1:]))
    skipped = {step for step, skip in steps_of(run, "step", "skipped") if skip}
    poisoned = {step for step, _, name, _ in clips_seen(run) if name == "3.mp4" and POISON in case}
    assert skipped == poisoned or ("precision=fp16" in case and skipped > poisoned)
    assert POISON not in case or 0 < len(poisoned) < 4


def test_a_nan_on_one_rank_is_traced_to_its_clip(usual):
    warnings = [line for line in usual["said"].splitlines() if "was skipped" in line]
    assert warnings and all(line.count(".mp4") == 1 and "3.mp4 (noise level 0." in line for line in warnings)


@pytest.mark.parametrize("case", MOVING, ids=" ".join)
def test_zero3_on_two_then_ddp_on_one_then_fsdp_on_two(usual, shared, case):
    run = usual[case]
    assert [resume["step"] for resume in run.result["resumes"]] == [1, 3]
    assert (run.result["engine"], run.result["processes"]) == ("FSDP2, 2 shards", 2)
    assert_close(run, alone(shared, *case))
