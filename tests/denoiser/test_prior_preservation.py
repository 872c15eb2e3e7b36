"""Prior preservation: the base model's targets, what a regularization set stays out of, ranks and resuming."""

import json
import shlex

import pytest
import torch
import toy_drift
from PIL import Image

import miniatures
import ranks
import vidtune
from gradients import Step
from harness import (
    FAULTS,
    assert_identical,
    exhaustive,
    largest_difference,
    ready_job,
    steps_of,
    trained_weights,
    write_clip,
)
from layouts import dataset, write_tar
from vidtune.config.changes import changes
from vidtune.config.validate_data import datasets, prior_flags
from vidtune.data.trigger import trigger_words
from vidtune.denoiser.batch import MicroBatch, collate
from vidtune.denoiser.build import trainable_parameters
from vidtune.denoiser.prior import set_prior_targets
from vidtune.evaluation.scoring.inputs import _training_clips
from vidtune.planning.plan import machine_for
from vidtune.planning.planner import Planner
from vidtune.planning.timing import step_seconds
from vidtune.training.metrics import _loss_on_data
from vidtune.types import IS_PRIOR
from vidtune.utils.modules import CPU

BRIEF = ("select=lora", "select.rank=4", "validation.enabled=false", "run.export=false", "optim.eps=1e-4")


def mix(jobs, keys="prior:true", count=3):
    """The overrides for the usual clips, and for a regularization set of square ones."""
    folder = jobs.folder / "others"
    for number in range(count):
        if not (path := folder / f"other{number}.mp4").exists():
            write_clip(path, f"another clip {number}", seed=20 + number)
    return "data.path=null", f"data.mix=[{{path:{jobs.clips}}},{{path:{folder},{keys}}}]"


def prediction(step, model, tensors):
    inputs = step.adapter.denoiser_inputs(tensors["noisy"], tensors["timestep"], tensors, torch.float32)
    return step.adapter.predict(model, inputs, tensors["noisy"].shape)[:, : tensors["target"].shape[1]]


@pytest.mark.parametrize(
    "case",
    [
        "wan_t2v",
        "wan_t2v select.dora=true select.dropout=0.5",
        *exhaustive("wan_t2v memory.stream_frozen=true", "wan_t2v select.rslora=true"),
        *exhaustive(*(name for name in miniatures.ALL if name != "wan_t2v")),
    ],
)
def test_the_target_is_the_stock_models_prediction(jobs, case):
    miniature, *overrides = case.split()
    step = Step(jobs.config(miniature, "select=lora", "select.rank=4", *overrides))
    step.backend.prepare(step.model, torch.optim.SGD(trainable_parameters(step.model).values()))
    for name, value in step.model.named_parameters():
        if "magnitude" in name:
            value.data *= 1.5
    row = step.batch().tensors
    rows = [row | {IS_PRIOR: torch.tensor([flag]), "noisy": row["noisy"] + flag} for flag in (False, True)]
    batch = MicroBatch([], collate(rows, CPU), needs_base_model=True)
    with_lora = step.backend.evaluate(lambda model: prediction(step, model, rows[1]))
    trainable = [value.requires_grad for value in step.model.parameters()]

    step.backend.evaluate(lambda model: set_prior_targets(model, [batch], step.adapter, CPU, torch.float32))

    with torch.no_grad():
        expected = prediction(step, step.adapter.parts.load(step.adapter.denoiser), rows[1])
    assert torch.equal(batch.tensors["target"][:1], row["target"])
    torch.testing.assert_close(batch.tensors["target"][1:], expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(with_lora, expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(step.backend.evaluate(lambda model: prediction(step, model, rows[1])), with_lora)
    assert [value.requires_grad for value in step.model.parameters()] == trainable


@pytest.mark.parametrize(
    "case",
    [
        pytest.param("wan_t2v", marks=pytest.mark.slow),
        *exhaustive(miniatures.V3, "wan_t2v precision=fp16", "wan_t2v precision=nf4", "wan_t2v loss.name=huber"),
        *exhaustive("wan_t2v_two_experts model.options.expert=both memory.offload_idle_expert=true"),
    ],
)
def test_a_fresh_lora_has_nothing_to_learn_from_a_regularization_set(jobs, case):
    miniature, *overrides = case.split()
    run = jobs.train(miniature, *mix(jobs, "prior:true,weight:1e9"), *BRIEF, "train.steps=4", *overrides)
    assert steps_of(run, "loss", "loss/prior", "grad_norm", "prior_clips") == [(0, 0, 0, 2)] * 4


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("setting", ["memory.stream_frozen=false", "memory.stream_frozen=true"])
def test_the_targets_reach_the_host_before_they_are_sent_back(jobs, setting):
    settings = (*mix(jobs, "prior:true,weight:1e9"), *BRIEF, "data.size=[256,256]", "precision=fp32", setting)
    assert all(loss < 1e-6 for (loss,) in steps_of(jobs.train("wan_t2v", *settings), "loss"))


@pytest.mark.exhaustive
def test_the_logged_term_is_weighted_and_a_continued_lora_is_switched_off_too(jobs):
    first = jobs.train("wan_t2v", "select=lora", "validation.enabled=false", "optim.lr=3e-2")
    settings = (*mix(jobs), "select=lora", f"select.init={first.dir / 'export'}", *BRIEF[2:], "train.steps=1")
    settings += ("train.batch_size=6", "train.micro_batch=3")
    (once,), (thrice,) = (steps_of(jobs.train("wan_t2v", *settings, f"loss.prior_weight={n}")) for n in (1, 3))
    assert 0 < once["prior_clips"] < 6 and 0 < once["loss/prior"] < once["loss"]
    assert thrice["loss/prior"] == pytest.approx(3 * once["loss/prior"])
    assert _loss_on_data(thrice, 6) == pytest.approx(_loss_on_data(once, 6), rel=1e-5)


def test_the_divergence_guard_sees_only_the_ordinary_clips():
    assert _loss_on_data({"loss": 0.75, "loss/prior": 0.25, "prior_clips": 3}, 4) == 2
    assert _loss_on_data({"loss": 1e-6, "loss/prior": 1e-6, "prior_clips": 4}, 4) is None
    assert _loss_on_data({"loss": 0.0}, 1) is None


@pytest.mark.slow
def test_a_regularization_set_is_not_held_out_triggered_sampled_or_scored(jobs):
    settings = (*mix(jobs, "prior:true,weight:3", count=6), "select=lora", "data.trigger=ohwx", "train.steps=8")
    for share in (0, 0.5):
        data = dataset(jobs, *settings, f"data.holdout={share}")
        sources = data.sources
        shown = [*sources.examples(20), *sources.held_out(20), *_training_clips(data.config, sources, data.order, 20)]
        assert shown and all(item.entry.captions[0].startswith("ohwx clip") for item in shown)
        others = sources.all[1].usable_items()
        assert all(item.entry.captions[0].startswith("another") for item in others)
        assert not any(map(sources.all[1].holds_out, others))
    config = jobs.config("wan_t2v", *mix(jobs, "prior:true,trigger:dog"), "select=lora", "data.trigger=ohwx")
    assert trigger_words(config.data) == ["ohwx"]
    config.data.inputs = {"loss_mask": "outlines", "control": "depth"}
    assert [data.inputs for data, _ in datasets(config.data)] == [config.data.inputs, {"control": "depth"}]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("select=full", "second copy"),
        ("select=lora select.modules=[proj_out]", "Remove select.modules"),
        ("select=lora model.adapter=own_code.Bottlenecks", "cannot be switched off"),
        ("select=lora data.mix=[{path:.,prior:true},{path:.}]", "begins with a regularization set"),
        ("select=lora data.mix=[{path:.},{path:.,prior:maybe}]", "true or false"),
        ("data.mix=[{path:.},{path:.,prior:false}] loss.prior_weight=2", "no effect"),
    ],
)
def test_what_cannot_work_is_refused(jobs, overrides, message, monkeypatch):
    monkeypatch.syspath_prepend(FAULTS)
    with pytest.raises(vidtune.UserError, match=message):
        ready_job(jobs.config("wan_t2v", *mix(jobs), *overrides.split()))


@pytest.mark.slow
def test_a_resumed_run_can_reweight_a_regularization_set_but_not_make_it_data(jobs):
    def objections(keys):
        old, new = (jobs.config("wan_t2v", *mix(jobs, one), "select=lora") for one in ("prior:true", keys))
        return [change.objection for change in changes(old, new)]

    assert objections("prior:true,weight:2") == [None] and all(objections("prior:false"))


@pytest.mark.parametrize("trainer", ["SimpleTuner", "ai-toolkit"])
def test_other_trainers_regularization_sets_keep_their_role(jobs, trainer):
    mix(jobs)
    others, clips = str(jobs.folder / "others"), str(jobs.clips)
    document = [{"instance_data_dir": others, "is_regularisation_data": True}, {"instance_data_dir": clips}]
    if trainer == "ai-toolkit":
        folders = [{"folder_path": others, "is_reg": True}, {"folder_path": clips}]
        document = {"config": {"process": [{"trigger_word": "ohwx", "datasets": folders}]}}
    (path := jobs.folder / "theirs.json").write_text(json.dumps(document))
    with pytest.raises(vidtune.UserError, match=f"{trainer}'s config") as refusal:
        dataset(jobs, "data=manifest", f"data.path={path}")
    data = vidtune.compose(*shlex.split(str(refusal.value).splitlines()[1])).data
    assert [entry["path"] for entry in data.mix] == [clips, others] and prior_flags(data) == [False, True]


@pytest.mark.slow
def test_a_run_resumes_exactly(jobs):
    settings = (*mix(jobs), *BRIEF, "train.steps=4", "select.dropout=0.1", "ema.decay=0.9")
    whole = jobs.witnessed(jobs.config("wan_t2v", *settings))
    config = jobs.config("wan_t2v", *settings)
    jobs.witnessed(config, stop=2)
    assert_identical(jobs.witnessed(config), whole)
    assert any(term > 0 for (term,) in steps_of(whole, "loss/prior")[2:])


@pytest.mark.exhaustive
def test_the_plan_counts_the_base_models_pass(jobs):
    lean = ("select=lora", "memory.checkpointing=all", "memory.offload_activations=true")
    plain, config = (jobs.config("wan_t2v", *mix(jobs, f"prior:{flag}"), *lean) for flag in ("false", "true"))
    planner = Planner.open(config, machine_for(config))
    before, after = (step_seconds(planner, one) for one in (plain, config))
    assert 1.05 * before < after < 1.17 * before  # Half of the clips take a forward pass more.
    # The pass needs no memory of its own in the plan, since even the leanest training pass takes more.
    assert planner.inference_peak(config) <= max(segment.activations for segment in planner.trace(config).segments)


@pytest.mark.exhaustive
@pytest.mark.parametrize("loss", ["default", "own_code.HeavierPrior"])
def test_the_plan_traces_the_loss_with_is_prior(jobs, monkeypatch, loss):
    monkeypatch.syspath_prepend(FAULTS)
    config = jobs.config("wan_t2v", *mix(jobs), "select=lora", f"loss.name={loss}")
    assert Planner.open(config, machine_for(config)).trace(config).segments


@pytest.mark.exhaustive
def test_the_toy_drifts_less_on_other_prompts(tmp_path):
    outcomes = toy_drift.compare(seed=4, folder=tmp_path, learned=0.5)
    assert all(0.45 < outcome.loss_ratio <= 0.5 for outcome in outcomes.values())
    alone, mixed, preserved = (outcome.drift for outcome in outcomes.values())
    assert preserved < 0.5 * alone and preserved < mixed, outcomes


def streamed(jobs):
    mix(jobs)
    for name, folder in (("first", jobs.clips), ("second", jobs.folder / "others")):
        write_tar(jobs.folder / name / "0.tar", {path.name: path.read_bytes() for path in sorted(folder.glob("*.*"))})
    entries = f"{{path:{jobs.folder / 'first'}}},{{path:{jobs.folder / 'second'},prior:true}}"
    return "data=webdataset", f"data.mix=[{entries}]"


@pytest.mark.exhaustive
def test_two_ranks_end_at_the_weights_of_one(jobs, monkeypatch):
    """Some clips have masks, and in some micro-batches only one of the ranks has a regularization clip."""
    monkeypatch.syspath_prepend(FAULTS)
    common = (*mix(jobs), *BRIEF, "train.steps=3", "train.batch_size=5", "train.micro_batch=2", "optim.lr=1e-2")
    (masks := jobs.folder / "others" / "loss_mask").mkdir()
    for number in range(3):
        Image.linear_gradient("L").rotate(90 * number).save(masks / f"other{number}.png")
    releasing = "strategy.deepspeed.zero_optimization.stage3_param_persistence_threshold=0"
    both = ("wan_t2v_two_experts", "model.options.expert=both")
    cases = {
        ("wan_t2v",): [
            ("strategy=ddp",),
            ("strategy=zero2",),
            ("strategy=zero3", releasing),
            ("strategy=fsdp", "strategy.context_parallel=2"),
        ],
        ("wan_t2v", "select.dora=true", "loss.name=own_code.SameLoss"): [
            ("strategy=fsdp",),
            ("strategy=zero3", releasing),
        ],
        ("wan_t2v", *streamed(jobs)): [("strategy=fsdp",)],
        both: [("strategy=fsdp",)],
    }
    pairs = [(case, strategy) for case, strategies in cases.items() for strategy in strategies]
    configs = [jobs.config(case[0], *common, *case[1:], *strategy) for case, strategy in pairs]
    runs = ranks.train_all(configs, jobs.folder, 2)
    alone = {case: jobs.train(case[0], *common, *case[1:]) for case in cases}
    for (case, strategy), run in zip(pairs, runs, strict=True):
        assert largest_difference(trained_weights(run), trained_weights(alone[case])) < 2e-5, (case, strategy)
        for line, expected in zip(steps_of(run), steps_of(alone[case]), strict=True):
            assert line["prior_clips"] == expected["prior_clips"]
            assert line["loss/prior"] == pytest.approx(expected["loss/prior"], rel=1e-2, abs=1e-10)
        assert max(steps_of(run, "loss/prior")) > (1e-8,)
