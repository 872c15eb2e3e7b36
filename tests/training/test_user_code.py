"""Callbacks, metrics and loggers that the config names, and their state in checkpoints."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch

import vidtune
from harness import FAULTS, ROOT, assert_identical, steps_of, trained_weights
from vidtune.checkpoint.own_state import Stateful, by_class, has_state, pack_state, unpack_state
from vidtune.config.class_paths import class_paths, construct, construct_each
from vidtune.config.values import to_yaml
from vidtune.launch.stored_run import config_for, config_to_resume

SAMPLES = ("validation.samples=1", "validation.inference_steps=1", "validation.sample_every_steps=2")


@pytest.fixture(autouse=True)
def _own_modules(monkeypatch):
    monkeypatch.syspath_prepend(FAULTS)


class Holder(Stateful):
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state


def test_state_survives_json_with_its_tensors_copied():
    tensor = torch.arange(6).view(2, 3).T
    numbers = {np.int64(3): np.float32(0.5), (1, 2): np.bool_(True), 0.25: (1, None), "best": math.inf}
    packed, tensors = pack_state("one", Holder({"deep": [{1: tensor, "1": -tensor}], "numbers": numbers}))
    tensor += 1
    state = unpack_state(json.loads(json.dumps(packed, allow_nan=False)), tensors)
    assert torch.equal(state["deep"][0][1], tensor - 1) and torch.equal(state["deep"][0]["1"], 1 - tensor)
    assert state["numbers"] == numbers


@pytest.mark.parametrize("value", [{1, 2}, np.zeros(2)])
def test_state_that_would_not_come_back_is_refused(value):
    with pytest.raises(vidtune.UserError, match=rf"{type(value).__name__} under 'one\.seen'"):
        pack_state("one", Holder({"seen": value}))


def test_state_that_could_not_be_loaded_is_refused():
    assert not has_state(Stateful())
    with pytest.raises(vidtune.UserError, match="needs its load_state_dict too"):
        has_state(Holder({}))


def test_an_option_that_is_annotated_as_a_path_becomes_one():
    (callback,) = construct_each("callbacks", [{"name": "own_code.Filed", "options": {"folder": "a/b"}}], Stateful)
    assert callback.folder == Path("a/b")


@pytest.mark.parametrize("options", [{}, {"weight": 2}])
def test_a_loss_that_does_not_take_the_adapter_is_refused(options):
    with pytest.raises(vidtune.UserError, match="must first take what its base class takes"):
        construct("loss.name", "own_code.WithoutAdapter", vidtune.Loss, "loss.options", options, object())


def test_two_objects_of_one_class_keep_their_own_state():
    first, second = Stateful(), Stateful()
    assert list(by_class("callbacks", [first, second]).values()) == [first, second]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("Diary", "not a class path"),
        ({"name": "own_code.Diary", "every": 2}, "the key every"),
        ({"name": "own_code.Diary", "options": [1]}, "not a table"),
        ({"name": "own_code.Diary", "options": {"every": 2}}, "callbacks.0.options=every is not known"),
        ("own_code.Brightness", "not a subclass of vidtune.Callback"),
    ],
)
def test_a_wrong_entry_is_refused(entry, message):
    with pytest.raises(vidtune.UserError, match=message):
        construct_each("callbacks", [entry], vidtune.Callback)


def test_a_failing_import_in_the_user_s_module_keeps_its_traceback(tmp_path, monkeypatch):
    (tmp_path / "slipped.py").write_text("import a_package_that_is_absent\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError):
        construct_each("callbacks", ["slipped.Any"], vidtune.Callback)


@pytest.mark.slow
def test_a_stored_run_s_classes_need_trust_to_resume_and_none_to_export(tmp_path):
    keys = ("loss.name", "objective.distribution", "logger.name", "optim.name", "optim.schedule")
    config = vidtune.compose(*(f"{key}=a.B" for key in keys), "callbacks=[a.B]", "validation.metrics=[{name:a.B}]")
    assert {key for key, path in class_paths(config) if path == "a.B"} == {*keys, "callbacks", "validation.metrics"}
    (tmp_path / "config.yaml").write_text(to_yaml(config))
    (tmp_path / "result.json").write_text('{"format_version": 1, "status": "interrupted"}')
    with pytest.raises(vidtune.UserError, match=r"names a\.B in "):
        config_to_resume(tmp_path, [], [])
    resumed = config_to_resume(tmp_path, ["+callbacks.0.options.every=3"], [str(tmp_path)])
    assert resumed.callbacks == [{"name": "a.B", "options": {"every": 3}}]
    assert [key for key, _ in class_paths(config_for("export", config, [], [], []))] == ["model.adapter"]


@pytest.mark.slow
def test_metrics_without_samples_are_refused(jobs):
    with pytest.raises(vidtune.UserError, match="this run makes none"):
        jobs.train("wan_t2v", "validation.metrics=[own_code.Brightness]", "validation.samples=0")


@pytest.mark.parametrize(
    "background_gib", [pytest.param(4, marks=pytest.mark.slow), pytest.param(0, marks=pytest.mark.exhaustive)]
)
def test_each_hook_runs_once_even_across_a_resume(jobs, background_gib):
    config = jobs.config(
        "wan_t2v",
        *SAMPLES,
        *("train.steps=3", "run.rehearse=true", "run.export=false", f"checkpoint.background_gib={background_gib}"),
        *("callbacks=[own_code.Diary]", "validation.metrics=[own_code.Brightness]"),
        *("logger.name=own_code.Lines", "logger.options.name=lines.jsonl"),
    )
    run = jobs.witnessed(config, stop=3)
    # This is what a job leaves that is killed after it has saved and validated step 2.
    run.checkpoints[-1].rename(jobs.folder / "step-3")
    run = jobs.witnessed(config)

    diary = json.loads((run.dir / "diary.json").read_text())
    calls = "validation 0, step 1, step 2, validation 2, step 3, validation 3"
    assert ", ".join(f"{kind} {step}" for kind, step in diary["calls"]) == calls
    assert (diary["started"], diary["saves"]) == (2, [[3, True]])
    assert diary["lowest"] == [min(loss for (loss,) in steps_of(run, "loss")), math.inf]

    validations = [line for line in run.metrics if "loss" not in line]
    assert [(line["step"], line["validations"]) for line in validations] == [(0, 1), (2, 2), (3, 3)]
    assert all(line["samples/frames"] == config.data.frames and line["samples/brightness"] for line in validations)
    norm = torch.stack([weight.norm() for weight in trained_weights(run).values()]).norm()
    assert steps_of(run)[-1]["weight_norm"] == pytest.approx(norm.item())
    count, step, names = json.loads((run.dir / "lines.jsonl").read_text().splitlines()[-1])
    assert (count, step) == (len(run.metrics), 3) and "samples/brightness" in names


def careless(jobs, fault, *overrides):
    callbacks = f"callbacks=[{{name:own_code.Careless,options:{{fault:{fault}}}}}]"
    return jobs.config("wan_t2v", callbacks, jobs.held_out(), "validation.samples=0", "run.export=false", *overrides)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("vector", r"logs odd as a Tensor of shape \[2\]"),
        ("text", "logs odd as a str"),
        ("loss", "adds 'loss' to a validation"),
        ("set", r"set under 'callbacks=own_code\.Careless\.odd'"),
    ],
)
def test_a_callback_s_slip_is_named_within_a_step(jobs, fault, message):
    with pytest.raises(vidtune.UserError, match=message):
        jobs.witnessed(careless(jobs, fault))


@pytest.mark.exhaustive
def test_state_that_turns_unstorable_costs_no_checkpoint(jobs, capsys):
    run = jobs.witnessed(careless(jobs, "late_set"))
    assert run.result["status"] == "completed" and run.checkpoints[-1].name.endswith("2")
    assert "lacks the state of callbacks=own_code.Careless" in "".join(capsys.readouterr())


@pytest.mark.exhaustive
def test_a_callback_logs_any_kind_of_scalar_and_keeps_state_that_began_empty(jobs):
    config = careless(jobs, "none", "train.steps=3", "validation.every_steps=2", "checkpoint.every_steps=2")
    run = jobs.witnessed(config, stop=3)
    run.checkpoints[-1].rename(jobs.folder / "step-3")  # Step 2 was saved before its validation began the state.
    run = jobs.witnessed(config)
    assert steps_of(run, "in_place") == [(1,), (2,), (3,)]
    last = run.metrics[-1]
    assert (last["tensor"], last["numpy"], last["nan"], last["steps_seen"]) == (0.5, 0.25, None, 5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("optimizer", ["muon", "adafactor", "schedule_free"])
def test_added_layers_resume_exactly_with_other_optimizers_groups_and_an_ema(jobs, monkeypatch, optimizer):
    monkeypatch.syspath_prepend(ROOT / "examples" / "method")

    def config():
        settings = jobs.overrides(
            "wan_t2v",
            *("select=lora", "model.adapter=own_code.Bottlenecks", "loss.name=my_method.AlignedLoss", "ema.decay=0.5"),
            *(f"optim.name={optimizer}", "optim.groups.added_layers.lr_scale=3", "callbacks=[my_method.SmoothedLoss]"),
            *("validation.enabled=false", "run.export=false", "train.epochs=1", "train.epoch_size=6"),
        )
        return vidtune.compose(*(text for text in settings if text != "train.steps=2"))

    reference, interrupted = jobs.witnessed(config()), config()
    jobs.witnessed(interrupted, stop=2)
    run = jobs.witnessed(interrupted)
    assert_identical(run, reference)
    assert len(steps_of(run)) == 3 and trained_weights(run)["added_layers.adapter.0.2.weight"].any()


@pytest.mark.exhaustive
def test_a_logger_that_fails_shows_its_traceback_and_stops_nothing(jobs, capsys):
    run = jobs.train("wan_t2v", "logger.name=own_code.Lines", "logger.options={name:lines.jsonl,fail:true}")
    output = "".join(capsys.readouterr())
    assert run.result["status"] == "completed"
    assert output.count('raise ConnectionError("no server")') == 1
