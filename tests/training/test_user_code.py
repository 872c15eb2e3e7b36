"""Callbacks, metrics and loggers that the config names, and their state in checkpoints."""

import json
import math

import pytest
import torch

import vidtune
from harness import FAULTS, steps_of, trained_weights
from vidtune.checkpoint.own_state import Stateful, by_class, join_tensors, split_tensors
from vidtune.config.class_paths import class_paths, construct_each
from vidtune.config.values import to_yaml
from vidtune.launch.stored_run import config_for, config_to_resume

SAMPLES = ("validation.samples=1", "validation.inference_steps=1", "validation.sample_every_steps=2")


@pytest.fixture(autouse=True)
def _own_modules(monkeypatch):
    monkeypatch.syspath_prepend(FAULTS)


def test_state_survives_json_with_its_tensors_copied():
    tensor = torch.arange(6).view(2, 3).T
    plain, tensors = split_tensors({"one": {"deep": [{"tensor": tensor}, (1, None)], "best": math.inf}})
    tensor += 1
    state = join_tensors(json.loads(json.dumps(plain)), tensors)["one"]
    assert torch.equal(state["deep"][0]["tensor"], tensor - 1)
    assert (state["deep"][1], state["best"]) == ([1, None], math.inf)


@pytest.mark.parametrize(
    ("state", "message"), [({"seen": {1, 2}}, r"one\['seen'\] is a set"), ({"by_step": {1: 0.5}}, "has the key 1")]
)
def test_state_that_would_not_come_back_is_refused(state, message):
    with pytest.raises(vidtune.UserError, match=message):
        split_tensors({"one": state})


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


@pytest.mark.exhaustive
def test_a_logger_that_fails_shows_its_traceback_and_stops_nothing(jobs, capsys):
    run = jobs.train("wan_t2v", "logger.name=own_code.Lines", "logger.options={name:lines.jsonl,fail:true}")
    output = "".join(capsys.readouterr())
    assert run.result["status"] == "completed"
    assert output.count('raise ConnectionError("no server")') == 1
