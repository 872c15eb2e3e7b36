"""A batch that leaves ranks idle is reported, with settings that would not."""

import pytest

import ranks
import vidtune
from vidtune.jobs import plan as plan_job
from vidtune.models.factory import open_adapter
from vidtune.planning.idle_ranks import warn_of_idle_ranks


@pytest.mark.parametrize(
    ("world_size", "overrides", "idle", "batch_size", "cp_size"),
    [
        (16, (), "50%", 16, 2),
        (6, (), "33%", 12, 3),
        (12, ("strategy.context_parallel=2",), "33%", 12, 3),
        (16, ("speed.compile=true",), "50%", 16, 2),
        (16, ("train.batch_size=1",), "94%", 16, None),  # Wan 1.3B has only 12 heads to share.
        (16, ("model=svd",), "50%", 16, None),
    ],
)
def test_the_warning_names_the_settings_that_divide(capsys, world_size, overrides, idle, batch_size, cp_size):
    settings = {text.partition("=")[0]: text for text in ("model=wan1_3b", "train.batch_size=8", *overrides)}
    config = vidtune.compose(*settings.values(), "model.weights=random")
    warn_of_idle_ranks(config, open_adapter(config.model), world_size)
    said = capsys.readouterr().out
    assert f"idle for {idle} " in said and f"Use train.batch_size={batch_size}," in said
    assert f"context_parallel={cp_size}," in said if cp_size else "context_parallel" not in said


@pytest.mark.slow
def test_plan_warns_unless_the_batch_divides(jobs, capsys):
    job = ("hardware.gpu=h100", "hardware.gpus=4", "validation.enabled=false")
    plan_job.run(jobs.config("wan_t2v", *job))
    assert "idle for 50% " in capsys.readouterr().out
    plan_job.run(jobs.config("wan_t2v", *job, "strategy.context_parallel=2"))
    assert "idle" not in capsys.readouterr().out


@pytest.mark.slow
def test_training_warns_once(jobs):
    ranks.train_all([jobs.config("wan_t2v", "train.batch_size=1", "run.export=false")], jobs.folder, 2)
    assert (jobs.folder / "ranks.log").read_text().count("idle for 50% ") == 1
