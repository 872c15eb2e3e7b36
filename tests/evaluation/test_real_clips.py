"""The dataset's clips that a run saves beside its samples."""

from pathlib import Path

import numpy as np
import pytest

from harness import write_clip
from vidtune.data import video
from vidtune.data.items import DatasetItem
from vidtune.data.sources import DatasetEntry
from vidtune.evaluation.real_clips import save_real_clips
from vidtune.evaluation.requests import plan_requests
from vidtune.runs import records
from vidtune.types import Bucket


def distance(first, second):
    first, second = (video.read(path, np.arange(5) / 8, (32, 32)).astype(int) for path in (first, second))
    return np.abs(first - second).mean()


@pytest.mark.slow
def test_a_run_saves_the_clip_whose_caption_each_sample_uses(jobs, tmp_path, capsys):
    for number in range(3):
        write_clip(tmp_path / "mine" / f"{number}.mp4", f"clip {number}", seed=number)
    settings = ("validation.enabled=true", "validation.samples=2", "validation.inference_steps=1", "run.export=false")
    run = jobs.train("wan_t2v", f"data.path={tmp_path / 'mine'}", "train.steps=1", *settings)
    real = records.real_clips(run.dir)
    assert real.videos == records.sample_records(run.dir)[-1].videos and len(real.videos) == 2
    for clip in real.videos:
        nearest = min((tmp_path / "mine").glob("*.mp4"), key=lambda path: distance(path, real.folder / clip.file))
        assert clip.prompt == f"clip {nearest.stem}"
    assert "Training loss: " in capsys.readouterr().out


def test_neither_a_lost_clip_nor_the_users_folder_stops_a_run(jobs, tmp_path, capsys):
    lost = DatasetItem(DatasetEntry(Path(tmp_path, "lost.mp4"), ("a kite",)), "digest", Bucket(5, 32, 32), 8, 5, 1 / 8)
    requests = plan_requests(jobs.config("wan_t2v"), jobs.adapter("wan_t2v"), 1, lambda count: [lost])
    save_real_clips(tmp_path / "run", requests)
    assert "the report will lack real clips" in "".join(capsys.readouterr())

    (theirs := tmp_path / "other" / "samples" / "real" / "00.mp4").parent.mkdir(parents=True)
    theirs.write_text("mine")
    save_real_clips(tmp_path / "other", requests)
    assert list(theirs.parent.iterdir()) == [theirs] and theirs.read_text() == "mine"
    assert "did not write" in " ".join("".join(capsys.readouterr()).split())
