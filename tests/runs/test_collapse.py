import json

import numpy as np
import pytest
from PIL import Image

from vidtune.data import video
from vidtune.reporting.collapse import collapse_of
from vidtune.runs import records
from vidtune.runs.collapse import Collapse, VideoStats, check_videos
from vidtune.runs.folder import Run


def moving(seed, speed=1):
    """A bright square that crosses a gradient, in colors and at a height that follow from the seed."""
    chance = np.random.default_rng(seed)
    frames = np.linspace(0, 1, 32)[None, :, None, None] * chance.uniform(60, 200, 3) * np.ones((9, 1, 32, 1))
    top = chance.integers(20)
    for number, frame in enumerate(frames):
        frame[top : top + 12, speed * number : speed * number + 12] = 220
    return frames.astype(np.uint8)


def strobing(seed):
    return moving(seed) // np.array([1, 3] * 4 + [1], np.uint8)[:, None, None, None]


SPOILED = {
    "black": lambda seed: moving(seed) // 16,
    "blank": lambda seed: moving(seed) // 16 + 128,
    "frozen": lambda seed: moving(seed, speed=0),
    "flickering": strobing,
    "all alike": lambda seed: moving(0),
}


def measured(make, seeds=range(4)):
    return [VideoStats.of_frames(map(Image.fromarray, make(seed))) for seed in seeds]


@pytest.mark.parametrize("fault", SPOILED)
def test_each_fault_is_named_unless_the_base_model_or_the_data_has_it_too(fault):
    healthy, spoiled = measured(moving), measured(SPOILED[fault])
    collapse = check_videos(spoiled, healthy, healthy)
    assert collapse.fault == fault
    assert Collapse.from_metrics(collapse.metrics()) == collapse and collapse.metrics()["samples/collapsed"] == 1
    assert check_videos(spoiled, spoiled, healthy).fault is None
    assert check_videos(spoiled, healthy, measured(SPOILED[fault], range(4, 8))).fault is None


def test_other_healthy_videos_and_one_bad_one_in_four_are_no_collapse():
    base = measured(moving)
    assert check_videos(measured(lambda seed: moving(seed, speed=2), range(4, 8)), base).fault is None
    collapse = check_videos([*base[:3], *measured(SPOILED["black"], [3])], base)
    assert collapse.fault is None and collapse.shares["black"] == 0.25


def test_a_dataset_of_stills_does_not_excuse_frozen_videos_and_a_still_sample_is_not_frozen():
    stills = measured(lambda seed: moving(seed)[:1])
    assert check_videos(measured(SPOILED["frozen"]), measured(moving), stills).fault == "frozen"
    assert check_videos(stills, stills, measured(moving)).fault is None


def test_a_run_that_recorded_no_checks_is_judged_by_its_videos(tmp_path):
    run = Run(tmp_path)
    run.metrics_file.write_text("")
    assert collapse_of(run) is None
    for step, make in ((0, moving), (5, SPOILED["black"])):
        folder = records.sample_folder(tmp_path, step)
        folder.mkdir(parents=True)
        video.write(folder / "00.mp4", make(0), 8)
        records.SampleIndex(folder, step, [records.SampleVideo("00.mp4", "a square", None, 0, 8)]).write()
    assert collapse_of(run) == "black"
    (folder / "00.mp4").write_bytes(b"damaged")
    assert collapse_of(run) is None
    run.metrics_file.write_text(json.dumps({"step": 5, "samples/frozen": 1.0, "samples/collapsed": 1}) + "\n")
    assert collapse_of(run) == "frozen"
