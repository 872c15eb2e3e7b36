"""`vidtune sample` with several checkpoints and strengths, and the trigger in its prompts."""

from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from sampling_ranks import _run_job_here, sample_here, sample_on_ranks

import vidtune
from harness import FAULTS, Jobs, exhaustive
from vidtune.data import video
from vidtune.evaluation.denoisers import DenoiserLoader
from vidtune.evaluation.grid import BASE, Grid, Variant, arrange
from vidtune.evaluation.requests import plan_requests
from vidtune.jobs import inference
from vidtune.launch import sampling
from vidtune.runs.records import SampleIndex, sample_records
from vidtune.utils.modules import relative_error

pytestmark = pytest.mark.xdist_group("sample_grid")
BRIEF = ("--prompt=a kite", "--size", 32, 48, "--frames=5", "--inference-steps=2", "--guidance=1", "--seed=7")
LEARNS = ("optim.lr=3e-2", "checkpoint.every_steps=1", "run.export=false")


@pytest.fixture(scope="module")
def run(tmp_path_factory, folder_of, clips):
    jobs = Jobs(tmp_path_factory.mktemp("grid"), folder_of, clips)
    settings = ("select=lora", "select.rank=4", "select.alpha=2", "checkpoint.keep_lora=diffusers", "data.trigger=ohwx")
    return jobs.train("wan_t2v", *settings, *LEARNS)


@pytest.fixture
def loads(monkeypatch):
    calls, load = [], DenoiserLoader.load
    monkeypatch.setattr(DenoiserLoader, "load", lambda *arguments: calls.append(1) or load(*arguments))
    return calls


def test_a_grid_has_a_row_for_each_step_unless_only_one_thing_varies():
    assert arrange([5, 9], {1, 0, -1}) == [[Variant(step, -1), BASE, Variant(step, 1)] for step in (5, 9)]
    assert arrange([1, 2, 3, 4], {0, 1}) == [[BASE, Variant(1, 1), Variant(2, 1), Variant(3, 1)], [Variant(4, 1)]]


def test_a_grid_of_large_videos_stays_playable():
    grid = Grid(arrange(range(1, 11), range(10)), "a kite \udcff" * 500, (1, 720, 1280, 3))
    assert 2000 < max(grid.pixels.shape) <= 3840 and not any(side % 2 for side in grid.pixels.shape[1:3])


@pytest.mark.slow
def test_each_cell_is_the_video_of_stock_diffusers_at_that_strength(run, folder_of, tmp_path, monkeypatch, loads):
    written, write = [], video.write
    monkeypatch.setattr(video, "write", lambda path, frames, fps: written.append(frames) or write(path, frames, fps))
    seen = sample_here([*run.checkpoints, "--strength", 0.5, 2, *BRIEF], tmp_path / "out")
    assert seen.error is None and len(loads) == 1
    videos = dict(zip((Path(path).stem for path in seen.answer["videos"]), written, strict=True))
    assert [one.file for one in SampleIndex.open(tmp_path / "out").videos] == [f"{name}.mp4" for name in videos]

    pipe = diffusers.DiffusionPipeline.from_pretrained(folder_of("wan_t2v"))
    for step, file in enumerate(sorted(run.lora_dir.iterdir()), 1):
        pipe.load_lora_weights(file.parent, weight_name=file.name, adapter_name=f"step{step}")
    settings = {"height": 32, "width": 48, "num_frames": 5, "num_inference_steps": 2, "guidance_scale": 1}
    grid = videos.pop("00-grid")
    for row, step in enumerate((1, 2)):
        for column, strength in enumerate((0, 0.5, 2)):
            pipe.set_adapters(f"step{step}", strength)
            wanted = 255 * pipe("ohwx a kite", **settings, generator=torch.Generator().manual_seed(7)).frames[0]
            name = f"00-step-{step}-strength-{strength}" if strength else "00-base"
            assert [other for other in videos if np.abs(videos[other] - wanted).max() < 0.6] == [name]
            # The cells are enlarged four times, and each lies below a line of text.
            top, left = 40 + row * (128 + 24), 4 + column * (192 + 4)
            assert np.array_equal(grid[:, top : top + 128 : 4, left : left + 192 : 4], videos[name])


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("training", "sampling_with", "fits", "loaded"),
    [
        (["select=temporal"], [], True, 1),
        (["select=lora", "select.modules=[proj_out]"], ["precision=bf16"], True, 1),
        (["select=lora"], ["memory.stream_frozen=true"], True, 1),
        (["select=lora"], ["precision=nf4"], True, 1),
        (["select=lora", "select.dora=true"], [], True, 2),
        (["select=temporal"], [], False, 3),
        (["select=lora"], ["hardware.host_gib=0.01"], False, 3),
    ],
)
def test_overwriting_the_weights_gives_the_video_that_loading_them_does(
    jobs, monkeypatch, loads, training, sampling_with, fits, loaded
):
    run = jobs.train("wan_t2v", *training, *LEARNS)
    if not fits:
        monkeypatch.setattr(inference, "room_for_weights", lambda _: 1)
    words = [*run.checkpoints, *sampling_with, "--strength=0.5", *BRIEF]
    kept = sample_here(words, jobs.folder / "kept")
    assert kept.error is None and len(loads) == loaded
    monkeypatch.setattr(DenoiserLoader, "_overwrite", lambda *_: False)
    fresh = sample_here(words, jobs.folder / "fresh")
    torch.testing.assert_close(kept.latents, fresh.latents, rtol=0, atol=1e-6)
    first, second, base = (latents[0] for latents in kept.latents)
    assert relative_error(first, second) > 1e-3 < relative_error(second, base)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_ranks_draw_the_grid_that_one_process_does(run, tmp_path):
    words = [*run.checkpoints, "--strength", 0.5, 1, *BRIEF]
    commands = {"shared": words, "idle": [*run.checkpoints, "strategy.context_parallel=1", *words[2:]]}
    alone = sample_here(words, tmp_path / "alone")
    for name, ranks in sample_on_ranks(commands, tmp_path / "ranks", 2).items():
        assert ("DTensor" in ranks[0].types) == (name == "shared")
        torch.testing.assert_close(ranks[0].latents, alone.latents, rtol=0, atol=1e-4)
        assert Path(ranks[0].answer["videos"][-1]).name == "00-grid.mp4"


@pytest.mark.slow
@pytest.mark.exhaustive
def test_python_compares_the_kept_lora_files_as_it_does_their_checkpoints(run, tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "run_job", _run_job_here)

    def sampled(sources, out):
        brief = ("validation.inference_steps=2", "validation.trigger=false")
        return vidtune.sample(sources, *brief, prompts="a kite", strength=0.5, base=False, out=tmp_path / out)

    files, checkpoints = sampled(sorted(run.lora_dir.iterdir()), "files"), sampled(run.checkpoints, "checkpoints")
    assert [path.stem for path in files] == ["00-step-1-strength-0.5", "00-step-2-strength-0.5", "00-grid"]
    assert [path.read_bytes() for path in files] == [path.read_bytes() for path in checkpoints]
    assert SampleIndex.open(tmp_path / "files").videos[0].prompt == "a kite"


@pytest.mark.slow
@pytest.mark.exhaustive
def test_an_adapters_own_layers_are_compared_but_have_no_strength(jobs, loads):
    run = jobs.train("wan_t2v", "select=lora", "model.adapter=own_code.Bottlenecks", *LEARNS)
    words = [*run.checkpoints, f"--config-dir={FAULTS}", *BRIEF]
    assert "adds layers" in sample_here([*words, "--strength", 1, 2], jobs.folder / "refused").error and not loads
    grid, alone = sample_here(words, jobs.folder / "grid"), sample_here(words[1:], jobs.folder / "alone")
    torch.testing.assert_close(grid.latents[1:], alone.latents, rtol=0, atol=0)


@pytest.mark.slow
def test_a_grid_that_cannot_be_drawn_is_refused(run, tmp_path):
    for words, message in [
        (["model=toy", "--prompt=a", "--strength=1"], "needs a run"),
        ([run.dir, "--strength=0"], "is the base model"),
        ([run.dir, "--strength=80"], "must be from"),
        ([run.dir, "--strength", *range(-10, 10), *[0.5] * 90], "the limit is 100"),
        ([*run.checkpoints, "--best"], "--best chooses"),
        ([run.checkpoints[0], run.dir], "in one run's"),
        ([run.dir, "--no-trigger"], "give --prompt"),
    ]:
        assert message in sample_here(words, tmp_path / "out").error


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (["data.trigger=ohwx"], ["ohwx a dog", "a ohwx runs", "ohwx zxy style"]),
        (["data.trigger=ohwx", "validation.trigger=false"], ["a dog", "a ohwx runs", "zxy style"]),
        (["data.trigger=ohwx", "data.conventions=false"], ["a dog", "a [trigger] runs", "zxy style"]),
        (
            ["data.path=null", "data.mix=[{path:CLIPS,trigger:ohwx},{path:CLIPS,trigger:zxy}]"],
            ["ohwx, zxy a dog", "a ohwx, zxy runs", "zxy style"],
        ),
    ],
)
def test_the_trigger_reaches_the_prompts(jobs, settings, expected):
    settings = [text.replace("CLIPS", str(jobs.clips)) for text in settings]
    config = jobs.config("wan_t2v", "validation.prompts=['a dog','a [trigger] runs','zxy style']", *settings)
    assert [request.video.prompt for request in plan_requests(config, jobs.adapter("wan_t2v"), 3, list)] == expected


@pytest.mark.slow
@pytest.mark.parametrize("released", exhaustive(False, True))
def test_a_run_keeps_the_prompts_that_it_began_with(jobs, released):
    settings = ("data.trigger=ohwx", "validation.prompts=[kite]", "validation.inference_steps=1", "run.export=false")
    run = jobs.train("wan_t2v", *settings, "train.steps=1", f"data.conventions={not released}")
    if released:
        lines = run.config_file.read_text().splitlines(keepends=True)
        run.config_file.write_text("".join(line for line in lines if "conventions" not in line))
    jobs.train("wan_t2v", *settings, f"run.dir={run.dir}")
    prompts = [index.videos[0].prompt for index in sample_records(run.dir)]
    assert prompts == ["kite" if released else "ohwx kite"] * 3
    assert sample_here([run.dir, "--no-base"], jobs.folder / "out").error is None
    assert SampleIndex.open(jobs.folder / "out").videos[0].prompt == "ohwx kite"
