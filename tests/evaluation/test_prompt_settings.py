"""Each prompt's own size, seed, steps, guidance, negative prompt and image reach its video."""

import diffusers
import numpy as np
import pytest
import torch
import yaml
from sampling_ranks import sample_here, sample_on_ranks

import vidtune
from vidtune.data import video
from vidtune.evaluation.pipeline import StockPipeline
from vidtune.evaluation.requests import plan_requests
from vidtune.jobs import plan, train
from vidtune.launch.stored_run import config_to_resume
from vidtune.models.factory import open_adapter
from vidtune.runs import records
from vidtune.runs.claim import start_run
from vidtune.utils.modules import relative_error

pytestmark = pytest.mark.slow

PROMPTS = """a kite --w 48 --h 32 --f 13 --d 7 --s 3 --l 2.5 --n blurry, dark
a gull --w 64 --h 64 --f 1 --l 1
a boat
"""
# Frames, height, width, seed, steps, guidance and negative prompt, under the keys in `DEFAULTS`.
WANTED = [(13, 32, 48, 7, 3, 2.5, "blurry, dark"), (1, 64, 64, 21, 2, 1.0, "grey"), (9, 32, 32, 22, 2, 4.0, "grey")]
DEFAULTS = (
    "validation.seed=20",
    "validation.inference_steps=2",
    "validation.guidance=4",
    "validation.negative_prompt=grey",
)


def prompt_file(jobs, text=PROMPTS):
    (jobs.folder / "prompts.txt").write_text(text)
    return f"validation.prompts_file={jobs.folder / 'prompts.txt'}"


def settings_in(videos):
    names = ("frames", "height", "width", "seed", "inference_steps", "guidance", "negative_prompt")
    return [tuple(getattr(one, name) for name in names) for one in videos]


def requests_of(jobs, miniature, text, *overrides):
    config = jobs.config(miniature, prompt_file(jobs, text), *overrides)
    return plan_requests(config, open_adapter(config.model), config.validation.sample_count(), examples=None)


def test_training_rehearses_and_makes_the_videos_of_the_diffusers_pipeline(jobs, folder_of, monkeypatch):
    written, write, rehearsed, run_pipeline = [], video.write, [], StockPipeline.run

    def noting_rehearsals(pipeline, request, embeddings, denoise, steps=None):
        rehearsed.extend([request.video.prompt] if steps else [])
        return run_pipeline(pipeline, request, embeddings, denoise, steps)

    monkeypatch.setattr(StockPipeline, "run", noting_rehearsals)
    monkeypatch.setattr(video, "write", lambda path, frames, fps: written.append(frames) or write(path, frames, fps))
    run = jobs.train("wan_t2v", prompt_file(jobs), *DEFAULTS, "select=lora", "run.rehearse=true", "run.export=false")
    # The first has the most pixels, and the second the largest frames.
    assert rehearsed == ["a kite", "a gull"]
    first, last = records.sample_records(run.dir)
    assert settings_in(first.videos) == settings_in(last.videos) == WANTED

    pipe = diffusers.DiffusionPipeline.from_pretrained(folder_of("wan_t2v"))
    for made, record, (frames, height, width, seed, steps, scale, negative) in zip(
        written, first.videos, WANTED, strict=False
    ):
        generator = torch.Generator().manual_seed(seed)
        wanted = 255 * pipe(record.prompt, negative, height, width, frames, steps, scale, generator=generator).frames[0]
        assert wanted.std() > 2 and np.abs(made - wanted).max() < 0.6

    # The run needs the file no more, and a flag overrides a prompt's own setting.
    (jobs.folder / "prompts.txt").unlink()
    assert sample_here([run.dir, "--no-base", "--frames=5"], jobs.folder / "again").error is None
    again = records.SampleIndex.open(jobs.folder / "again").videos
    assert settings_in(again) == [(5, *rest) for _, *rest in WANTED]
    assert sample_here([run.dir, "--no-base", "--prompt=a cat"], jobs.folder / "other").error is None
    assert settings_in(records.SampleIndex.open(jobs.folder / "other").videos) == [(9, 32, 32, 20, 2, 4.0, "grey")]


@pytest.mark.exhaustive
def test_a_resumed_run_keeps_the_settings_and_an_older_run_keeps_its_flags_as_text(jobs):
    def resumed(run, steps):
        config = config_to_resume(run.dir, [f"train.steps={steps}"], [])
        with start_run(config):
            train.run(config)
        return records.sample_records(run.dir)[-1]

    run = jobs.train("wan_t2v", prompt_file(jobs), *DEFAULTS, "select=lora", "run.export=false")
    (jobs.folder / "prompts.txt").unlink()
    samples = resumed(run, 3)
    assert (samples.step, settings_in(samples.videos)) == (3, WANTED)

    # Earlier releases stored each line of the file whole.
    stored = yaml.safe_load(run.config_file.read_text())
    del stored["validation"]["prompt_settings"]
    stored["validation"]["prompts"] = ["# a comment", "a kite --w wide"]
    run.config_file.write_text(yaml.safe_dump(stored))
    assert [(one.prompt, one.width) for one in resumed(run, 4).videos] == [("# a comment", 32), ("a kite --w wide", 32)]


def test_a_prompts_image_is_its_first_frame(jobs):
    text = f"a kite --i {jobs.clips / '1.mp4'} --d 5\na gull"
    own, shared, repeated = requests_of(
        jobs, "wan_i2v", text, f"validation.images=[{jobs.clips / '0.mp4'}]", "validation.samples=3"
    )
    for request, name in ((own, "1.mp4"), (shared, "0.mp4")):
        assert np.array_equal(request.clip.pixels[0], video.read(jobs.clips / name, [0], request.clip.bucket[1:])[0])
    assert [one.video.seed for one in (own, shared, repeated)] == [5, 1, 6]
    with pytest.raises(vidtune.UserError, match="prompt 2 has no image"):
        requests_of(jobs, "wan_i2v", text)
    with pytest.raises(vidtune.UserError, match=r"A prompt's image: .*absent\.png cannot be used"):
        requests_of(jobs, "wan_i2v", "a kite --i absent.png")


def test_what_cannot_be_applied_is_named(jobs, capsys):
    requests = requests_of(jobs, "wan_t2v", "a kite --i absent.png --f 6\na gull --f 6", "validation.frames=13")
    assert [(one.video.image, one.video.frames) for one in requests] == [(None, 5)] * 2
    said = capsys.readouterr().out
    assert "images are not used" in said and "validation.frames has no effect" in said
    assert said.count("A prompt's own size: 6×32×32 becomes 5×32×32") == 1


@pytest.mark.exhaustive
def test_the_plan_counts_the_largest_prompt(jobs):
    def planned(*overrides):
        items = plan.run(jobs.config("wan_t2v", "hardware.gpu=h100", *overrides))["items"]
        return [item for item in items if item["phase"] in ("sampling", "decoding samples")]

    mixed = planned(prompt_file(jobs, "a kite --f 1\na gull --w 128 --h 128 --f 17\na boat"))
    assert mixed == planned("validation.prompts=[a,b,c]", "validation.size=[128,128]", "validation.frames=17")
    assert mixed != planned("validation.prompts=[a,b,c]")


@pytest.mark.exhaustive
def test_several_ranks_make_the_videos_of_one(jobs):
    model = [text for text in jobs.overrides("wan_t2v") if text.startswith(("model", "data.size", "data.f"))]
    command = [*model, prompt_file(jobs), *DEFAULTS]
    (alone,) = sample_here(command, jobs.folder / "alone").latents
    commands = {"shared": command, "dealt": [*command, "strategy.context_parallel=1", "strategy=fsdp"]}
    for name, ranks in sample_on_ranks(commands, jobs.folder / "ranks", 2).items():
        made = {index: latents for rank in ranks for index, latents in rank.latents[0].items()}
        assert sorted(made) == [0, 1, 2] and all(relative_error(made[index], alone[index]) < 1e-5 for index in made)
        assert settings_in(records.SampleIndex.open(jobs.folder / "ranks" / name).videos) == WANTED
