"""A run resumes with a validation set that has moved, and with no other."""

import pytest

import vidtune
from harness import write_clip


@pytest.mark.slow
def test_a_validation_set_may_move_but_not_be_replaced_or_removed(jobs, tmp_path):
    def train(steps, path):
        settings = ("validation.enabled=true", "validation.levels=1", "validation.samples=0", "run.export=false")
        where = (f"data.holdout_path={path}", f"run.dir={tmp_path / 'run'}")
        return jobs.train("wan_t2v", *settings, *where, f"train.steps={steps}")

    write_clip(tmp_path / "first" / "clip.mp4", "a kite", seed=7)
    write_clip(tmp_path / "other" / "clip.mp4", "a kite", seed=8)
    train(1, tmp_path / "first")
    with pytest.raises(vidtune.UserError, match=r"other lists other clips than .*first/clip\.mp4"):
        train(2, tmp_path / "other")
    with pytest.raises(vidtune.UserError, match="clips would cross between training and validation"):
        train(2, "null")
    run = train(2, (tmp_path / "first").rename(tmp_path / "moved"))
    assert [line["step"] for line in run.metrics if "val_loss" in line] == [0, 1, 2]
    assert run.result["resumed_from"] == 1 and run.config.data.holdout_path == str(tmp_path / "moved")
