"""A plan says how long a job takes, what would fit and how sure it is."""

import math

import pytest

import vidtune
from vidtune.config.validate import with_overrides
from vidtune.jobs import plan as plan_job
from vidtune.models.factory import open_adapter
from vidtune.planning import smaller, timing
from vidtune.planning.margin import describe_tight_fit
from vidtune.planning.measurements import largest_configured_bucket
from vidtune.planning.plan import GIB, TRACED, Machine, MemoryPlan, PlanItem, machine_for
from vidtune.planning.planner import Planner
from vidtune.planning.search import StrategySearch
from vidtune.planning.timing import Duration, TimeEstimate, estimate_job
from vidtune.training.pace import Pace
from vidtune.types import Bucket

MINIATURE = ("model=wan1_3b", "model.weights=miniature", "select=lora")


@pytest.mark.parametrize(("gib", "tight"), [(18.9, False), (19.1, True), (20, True), (20.1, False)])
def test_a_margin_under_five_percent_is_tight(gib, tight):
    items = [PlanItem("loading", "host", "weights", GIB, TRACED), PlanItem("training", "gpu", "x", gib * GIB, TRACED)]
    said = describe_tight_fit(MemoryPlan(Machine(1, 1, 20 * GIB, math.inf), items))
    assert (said or "").startswith(f"training needs {gib:.1f} of the 20.0 GiB on each GPU") == tight


def test_the_first_steps_correct_the_estimate_once():
    pace = Pace(1006, TimeEstimate(2.0, {"training": Duration(1000, 4000), "sampling": Duration(100, 400)}))
    lines = [{"step": step, "seconds": 99 if step == 1 else 9.0, "tokens_per_second": 50} for step in range(1, 12)]
    assert list(filter(None, map(pace.add, lines))) == [
        "Time left: about 2.5 h of training at 9 s/step (the estimate was 2), and up to 15 min of validation."
    ]
    assert str(pace).startswith("9 s/step, 50 tokens/s, ")


@pytest.mark.slow
@pytest.mark.parametrize(
    "data",
    [
        (),
        ("data.buckets=[[480,832],[256,256]]",),
        ("data.buckets=[[81,480,832],[1,720,720],[33,832,480]]",),
        ("data.mix=[{path:.,frames:49},{path:.,size:[720,1280]},{path:.,size:[128,128],frames:9}]",),
        ("data.mix=[{path:.,size:[720,1280],frames:17}]", "validation.size=[720,1280]", "validation.frames=81"),
    ],
)
def test_the_smaller_overrides_bound_every_bucket_when_added_to_the_command(data):
    command = (*MINIATURE, "data=folder", *data, *(() if "mix" in "".join(data) else ("data.path=.",)))
    config = vidtune.compose(*command)
    adapter, limit = open_adapter(config.model), Bucket(33, 320, 576)
    geometry = adapter.geometry()
    resized, overrides = smaller._within(config, geometry, limit)
    assert vidtune.compose(*command, *overrides) == resized
    share = smaller._tokens(geometry, largest_configured_bucket(resized, adapter)) / smaller._tokens(geometry, limit)
    assert 0.85 < share <= 1


@pytest.mark.slow
def test_a_plan_gives_hours_its_choice_and_the_rounded_size(capsys):
    answer = plan_job.run(vidtune.compose(*MINIATURE, "data.size=[70,70]", "data.frames=8", "validation.samples=0"))
    said = capsys.readouterr().out
    assert "8×70×70 becomes 5×64×64" in said and "The times are estimates" in said
    assert answer["chosen"] == ["memory.checkpointing=none"] and "would choose: memory.checkpointing=none" in said
    low, high = answer["hours_range"]
    assert 0 < low < high and answer["hours"] == pytest.approx((low + high) / 2, rel=0.01)
    assert set(answer["hours_by_phase"]) == {"caching", "training", "held-out loss"}
    assert (answer["overrides"], answer["smaller"], answer["tight"]) == ([], [], False)


@pytest.mark.exhaustive
def test_the_hours_follow_the_steps_the_samples_and_the_gpu():
    def phases(gpu, *overrides, start_step=0):
        planner.machine = machine_for(with_overrides(config, [f"hardware.gpu={gpu}"]))
        return estimate_job(planner, with_overrides(config, overrides), start_step).phases

    config = vidtune.compose("model=wan1_3b", "select=lora", "train.batch_size=1", "hardware.gpu=h100")
    planner = Planner.open(config, machine_for(config))
    usual = phases("h100")
    # The step has 767 TFLOP, and no trainer reaches the GPU's peak or falls below a tenth of it.
    assert 1000 * 767 / 989 < usual["training"].low < usual["training"].high < 1000 * 767 / 98.9
    assert phases("h100", start_step=750)["training"].high == pytest.approx(usual["training"].high / 4)
    assert phases("h100", "validation.samples=4")["sampling"].high == pytest.approx(2 * usual["sampling"].high)
    assert phases("rtx4090")["training"].low > 2 * usual["training"].high

    # Self-attention has 77% of the FLOPs. Half of the tokens quarter it and halve the rest, in 90% of the steps.
    routed = 0.1 + 0.9 * (0.77 / 4 + 0.23 / 2)
    for overrides, shares in [
        (["speed.token_routing=0.5"], (routed, routed)),
        (["speed.token_routing=0.5", "speed.token_routing_levels=[0.5,1.0]"], (routed, 1)),
        (["speed.shortcuts=auto"], (routed, 1)),
    ]:
        low, high, _ = phases("h100", *overrides)["training"]
        assert (low / usual["training"].low, high / usual["training"].high) == pytest.approx(shares, rel=0.02)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "command",
    [
        "model=wan14b select=lora strategy=auto hardware.gpu=rtx4080",
        "model=wan1_3b select=lora data.frames=161 hardware.gpu_gib=4 hardware.host_gib=16 validation.samples=0",
    ],
)
def test_the_smaller_job_fits_and_is_nearly_the_largest_that_does(command):
    answer = plan_job.run(vidtune.compose(*command.split()))
    assert not answer["fits"] and answer["smaller"] and not answer["overrides"]
    config = vidtune.compose(*command.split(), *answer["smaller"])
    again = plan_job.run(config)
    assert again["fits"] and again["gpu_peak_gib"] > 0.85 * machine_for(config).gpu_bytes / GIB


@pytest.mark.exhaustive
def test_a_tight_host_hides_no_lossy_setting_that_fits():
    # The leanest setting offloads 3 GiB of activations, for which this host has no room.
    config = vidtune.compose(
        *("model=wan14b", "select=lora", "strategy=auto", "data.size=[480,832]", "data.frames=17"),
        *("hardware.gpu_gib=24", "hardware.host_gib=6", "validation.enabled=false", "speed.compile=false"),
    )
    planner = Planner.open(config, machine_for(config))
    found = StrategySearch(planner, config, keep=True).fastest()
    assert found.config.precision.frozen in ("fp8", "nf4") and planner.plan(found.config).fits
    leanest = ["memory.checkpointing=all", "memory.checkpoint_blocks=null", "memory.offload_activations=true"]
    assert not planner.plan(with_overrides(found.config, leanest)).fits


@pytest.mark.exhaustive
def test_smaller_clips_that_need_a_lossy_setting_say_so(capsys):
    job = ("model=wan1_3b", "select=lora", "strategy=auto", "validation.enabled=false", "data.frames=161")
    answer = plan_job.run(vidtune.compose(*job, "hardware.gpu_gib=4", "hardware.host_gib=16"))
    said = capsys.readouterr().out
    assert answer["smaller"] and "With memory.vae=tiled, the largest clips that fit" in said
    assert "Note: memory.vae=tiled changes the latents" in said


@pytest.mark.slow
@pytest.mark.parametrize(("gib", "assumed"), [(8, "rtx4070"), (16, "rtx4080"), (24, "rtx4090"), (140, "a100")])
def test_a_gpu_of_unknown_type_is_as_fast_as_the_one_that_the_plan_names(jobs, monkeypatch, gib, assumed):
    monkeypatch.setattr(timing, "_PYTHON_SECONDS_PER_BLOCK", 0)  # Otherwise no GPU's speed matters to a miniature.
    config = jobs.config("wan_t2v", "validation.enabled=false", f"hardware.gpu_gib={gib}")
    planner = Planner.open(config, machine_for(config))
    unknown = estimate_job(planner, config)
    planner.machine = machine_for(with_overrides(config, [f"hardware.gpu={assumed}"]))
    known = estimate_job(planner, config)
    assert unknown.phases == known.phases and f"hardware.gpu={assumed}," in unknown.assumption and not known.assumption


@pytest.mark.slow
def test_the_plan_refuses_a_parameter_group_as_training_does(jobs):
    group = "+optim.groups.lora_B.lr_scale=4"
    with pytest.raises(vidtune.UserError, match="matches no parameter that trains"):
        plan_job.run(jobs.config("wan_t2v", "select=full", group))
    assert plan_job.run(jobs.config("wan_t2v", "select=lora", "validation.enabled=false", group))["fits"]
