"""The planner's traces equal real runs, and its advice holds."""

import json

import pytest
import torch

import vidtune
from gradients import FAMILIES, Step
from harness import command, exhaustive, forked_command
from miniatures import V3
from vidtune import UserError
from vidtune.config.search import group_options
from vidtune.config.validate import with_overrides
from vidtune.denoiser.batch import MicroBatch
from vidtune.jobs import plan as plan_job
from vidtune.models.wan import Wan
from vidtune.planning.plan import GIB, machine_for
from vidtune.planning.planner import Planner
from vidtune.planning.search import StrategySearch
from vidtune.planning.tracing import Tracer

RECIPES = sorted(set(group_options([])["experiment"]) - {"smoke"})


def planner_for(*overrides):
    config = vidtune.compose(*overrides)
    return Planner.open(config, machine_for(config)), config


def peak(trace):
    return max(segment.activations for segment in trace.segments)


@pytest.mark.slow
@pytest.mark.parametrize("miniature", [*FAMILIES[:3], *exhaustive(*FAMILIES[3:], V3, "ltx_i2v", "hunyuan_t2v")])
def test_the_trace_holds_what_real_tensors_do(jobs, miniature):
    config = jobs.config(miniature, "select=lora", "data.size=[64,64]", "memory.checkpointing=attention")
    step = Step(config)
    batch = step.batch()
    if isinstance(step.adapter, Wan):
        batch.tensors["text"][:, 20:] = 0  # Wan pads its captions with zeros.
    for parameter in step.model.parameters():
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(lambda value: setattr(value, "grad", None))
    with Tracer(gpu=False) as real:
        # The device's copy of a batch lasts only for the call.
        copy = MicroBatch([], {name: tensor.clone() for name, tensor in batch.tensors.items()})
        loss = copy.loss(step.model, step.adapter, step.device, torch.float32)
        del copy
        loss.backward()
    assert peak(Planner.open(config, machine_for(config)).trace(config)) == pytest.approx(real.peak, rel=0.01)


@pytest.mark.slow
def test_a_plan_for_a_gpu_counts_all_of_wans_padding(jobs):
    config = jobs.config("wan_t2v", "precision=fp32", "memory.checkpointing=none")
    step = Step(config)
    with Tracer(gpu=False) as long_caption:
        step.loss().backward()
    on_cpu, on_gpu = (
        Planner.open(one, machine_for(one)).trace(one)
        for one in (config, with_overrides(config, ["hardware.gpu=h100"]))
    )
    assert on_cpu.attention_flops < on_gpu.attention_flops == long_caption.attention_flops


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizations",
    [
        ("memory.checkpointing=matmuls",),
        ("memory.offload_activations=true", "memory.checkpoint_blocks=6", "select=lora"),
        ("select=regex", "select.patterns=['blocks\\.[5-9]\\.']"),
    ],
)
def test_four_blocks_stand_for_many(folder_of, tmp_path, optimizations):
    for file in folder_of("wan_t2v").rglob("*.json"):
        (copy := tmp_path / file.relative_to(folder_of("wan_t2v"))).parent.mkdir(exist_ok=True)
        deep = {"num_layers": 11} if file.parent.name == "transformer" else {}
        copy.write_text(json.dumps(json.loads(file.read_text()) | deep))
    overrides = ("model=wan1_3b", f"model.path={tmp_path}", "data.size=[128,128]", "data.frames=9", *optimizations)
    (short, config), (whole, _) = planner_for(*overrides), planner_for(*overrides)
    whole._shortens = False
    guessed, traced = short.trace(config), whole.trace(config)
    assert len(guessed.segments) < len(traced.segments)
    assert peak(guessed) == pytest.approx(peak(traced), rel=0.01)
    for field in ("offloaded_bytes", "attention_flops", "other_flops"):
        assert getattr(guessed, field) == getattr(traced, field)
    assert short.sizes(config) == whole.sizes(config)
    assert guessed.segments[-1].gradients == short.sizes(config).all.trainable


@pytest.mark.slow
def test_each_optimization_lowers_a_full_size_plan():
    planner, config = planner_for("model=wan1_3b", "select=lora", "hardware.gpu=h100")
    ladder = [f"memory.checkpointing={degree}" for degree in ("none", "matmuls", "attention", "all")]
    ladder += [
        "memory.offload_activations=true",
        "memory.chunks=4",
        "memory.stream_frozen=true",
        "memory.optimizer=paged",
    ]
    configs = [with_overrides(config, ladder[: count + 1]) for count in range(len(ladder))]
    peaks = [sum(item.size for item in planner.training(one) if item.where == "gpu") for one in configs]
    assert peaks == sorted(set(peaks), reverse=True)
    plain = planner.trace(configs[0])
    # The figure that the usual formula gives for this model and clip.
    assert (plain.attention_flops + plain.other_flops) / 1e12 == pytest.approx(767, rel=0.01)


@pytest.mark.exhaustive
def test_auto_spends_spare_memory_and_turns_lossy_only_when_it_must():
    def choose(*settings):
        planner, config = planner_for(
            "model=wan1_3b", "strategy=auto", "train.steps=10", "validation.enabled=false", *settings
        )
        found = StrategySearch(planner, config, keep=True).fastest()
        assert planner.plan(found.config).fits and found.config == with_overrides(config, found.overrides)
        assert (found.config.data, found.config.train, found.config.select) == (
            config.data,
            config.train,
            config.select,
        )
        return found

    assert choose("data.frames=5", "hardware.gpu_gib=80").overrides == ("strategy=ddp", "memory.checkpointing=none")
    # Its weights, gradients and moments take 21 GiB. They can move to the host, unless that is small too.
    small = ("data.frames=5", "hardware.gpu_gib=18", "memory.checkpointing=all")
    exact, lossy = choose(*small), choose(*small, "hardware.host_gib=8")
    assert "memory.optimizer=paged" in exact.overrides and not exact.notes
    assert "memory.optimizer=8bit" in lossy.overrides and "Nothing fits without it" in lossy.notes[0]


@pytest.mark.parametrize("name", [name for name in RECIPES if name != "fast_lora"])  # It names no hardware.
@pytest.mark.exhaustive
def test_a_recipe_plans_as_fitting(name):
    planner, config = planner_for(f"experiment={name}")
    assert planner.plan(config).fits and config.train.micro_batch == 1
    assert planner.machine.gpu_bytes == int(name.rpartition("x")[2]) * GIB


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.slow
def test_a_recipe_is_exact_unless_it_says_otherwise(name):
    config = vidtune.compose(f"experiment={name}")
    lossy = config.precision != vidtune.compose().precision or "8bit" in config.memory.optimizer
    assert lossy == (name in ("cogvideox5b_full_1x40", "wan14b_lora_1x12") or ("_character_" in name and "14b" in name))


@pytest.mark.slow
def test_a_job_that_does_not_fit_exits_1_with_overrides_that_do(tmp_path):
    job = ("model=wan1_3b", "data.frames=17", "hardware.gpus=2", "hardware.gpu_gib=20", "validation.enabled=false")
    done = forked_command("plan", "--json", *job, cwd=tmp_path, check=False)
    answer = json.loads(done.stdout)
    assert (done.returncode, answer["fits"], list(tmp_path.iterdir())) == (1, False, [])
    assert answer["gpu_peak_gib"] > 20 and " ".join(answer["overrides"]) in done.stderr
    assert {item["source"] for item in answer["items"]} == {"traced", "counted", "modelled", "allowance"}
    assert plan_job.run(vidtune.compose(*job, *answer["overrides"]))["fits"]


@pytest.mark.slow
def test_auto_trains_on_a_cpu_and_records_the_plan(jobs, tmp_path):
    done = command(
        *jobs.overrides("wan_t2v", "strategy=auto", "memory.plan=true", f"run.dir={tmp_path}/run"), cwd=tmp_path
    )
    run = vidtune.Run(tmp_path / "run")
    assert "strategy=auto chose: strategy=ddp memory.checkpointing=none" in done.stdout
    assert (run.config.strategy.backend, run.config.memory.checkpointing) == ("accelerate", "none")
    assert run.result["planned_host_peak_gib"] == pytest.approx(run.result["host_peak_gib"], rel=0.5)


@pytest.mark.slow
def test_auto_keeps_what_was_set_and_advice_drops_what_is_in_the_way():
    def fastest(*overrides, keep):
        planner, config = planner_for(
            "model=wan1_3b", "model.weights=miniature", "data.size=[256,256]", "data.frames=9", *overrides
        )
        return StrategySearch(planner, config, keep).fastest().overrides

    long = ("strategy=auto", "hardware.gpu_gib=8", "train.steps=99999999")
    assert "speed.compile=true" in fastest(*long, keep=True)
    assert fastest(*long, "speed.compile=false", "memory.checkpointing=attention", keep=True) == ("strategy=ddp",)
    sharded = ("strategy=fsdp", "strategy.shards=2", "hardware.gpus=2", "hardware.gpu_gib=8")
    assert fastest(*sharded, keep=False)[:1] == ("strategy=ddp",)


@pytest.mark.slow
def test_a_model_that_cannot_be_traced_still_trains(jobs, monkeypatch, capsys):
    inputs = Wan.denoiser_inputs
    monkeypatch.setattr(Wan, "denoiser_inputs", lambda self, x, t, *rest: t.numpy().all() and inputs(self, x, t, *rest))
    with pytest.raises(UserError, match="cannot be traced"):
        plan_job.run(jobs.config("wan_t2v"))
    own_cache = f"data.cache_dir={jobs.folder / 'cache'}"  # Another test's job may have stored its traces.
    assert jobs.train("wan_t2v", "memory.plan=true", "run.export=false", own_cache).result["status"] == "completed"
    assert "trains without a plan" in capsys.readouterr().out


@pytest.mark.slow
def test_training_warns_of_a_job_that_will_not_fit(jobs, capsys):
    jobs.train("wan_t2v", "memory.plan=true", "hardware.host_gib=0.1", "run.export=false")
    said = capsys.readouterr().out
    assert said.index("may not fit") < said.index("Model:")


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (("hardware.gpu=h1000",), "Did you mean h100"),
        (("hardware.gpus=8", "strategy.processes=2"), "disagree"),
        (("hardware.gpu=t4", "precision=bf16"), "no bf16"),
        (("hardware.gpu=t4", "hardware.gpus=3", "strategy.context_parallel=2"), "must divide"),
        (("hardware.gpu=t4", "hardware.gpus=4", "strategy=fsdp", "strategy.shards=3"), "must divide"),
    ],
)
def test_impossible_hardware_is_refused(overrides, said):
    with pytest.raises(UserError, match=said):
        plan_job.run(vidtune.compose(*overrides))
