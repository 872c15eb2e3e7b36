"""A training job keeps its traces in the cache, and reads them only for the same experiment."""

import dataclasses
import json
import shutil

import pytest

from vidtune.planning import measurements
from vidtune.planning.plan import this_machine
from vidtune.planning.planner import Planner


@pytest.fixture
def traces(monkeypatch):
    """The steps that have really been traced."""
    traced, trace_step = [], measurements.trace_step

    def counted(*arguments, **options):
        traced.append(trace_step(*arguments, **options))
        return traced[-1]

    monkeypatch.setattr(measurements, "trace_step", counted)
    return traced


def trace(config):
    planner = Planner.open(config, this_machine(config))
    planner.keep_traces(config)
    return planner.trace(config)


@pytest.mark.slow
def test_a_second_start_reads_the_trace_unless_the_experiment_has_changed(jobs, traces, tmp_path):
    def config(*overrides):
        return jobs.config("wan_t2v", f"data.cache_dir={tmp_path / 'own cache'}", "data.cache=true", *overrides)

    first = trace(config())
    second = trace(config(f"run.dir={tmp_path / 'another run'}"))
    assert len(traces) == 1
    assert second == first
    assert repr(second) == repr(first)
    assert trace(config("data.frames=5")) != first


@pytest.mark.exhaustive
def test_a_changed_model_config_is_traced_again(jobs, traces, tmp_path):
    config = jobs.config("wan_t2v", f"data.cache_dir={tmp_path / 'own cache'}", "data.cache=true")
    folder = shutil.copytree(config.model.path, tmp_path / "model")
    config = dataclasses.replace(config, model=dataclasses.replace(config.model, path=str(folder)))
    first = trace(config)
    path = folder / "transformer" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"ffn_dim": 200}))
    assert trace(config).other_flops != first.other_flops


@pytest.mark.exhaustive
def test_a_cache_that_cannot_be_written_does_not_stop_the_plan(jobs, traces, tmp_path):
    (tmp_path / "file").touch()
    config = jobs.config("wan_t2v", "data.cache=true")
    config.data.cache_dir = str(tmp_path / "file" / "cache")
    assert [trace(config)] == traces
