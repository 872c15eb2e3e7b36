"""Named inputs reach sample videos, from a prompt's files or from the dataset, and are shown beside them."""

import json
import re

import av
import diffusers
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from sampling_ranks import sample_here, sample_on_ranks

import vidtune
from harness import write_clip
from vidtune.config.prompt_files import read_prompt_file
from vidtune.data import video
from vidtune.data.sources.own_output import own_names
from vidtune.distributed.context import DistContext
from vidtune.evaluation.requests import plan_requests
from vidtune.jobs import cache, evaluate, train
from vidtune.launch.inference import without_training
from vidtune.launch.stored_run import config_to_resume
from vidtune.models.factory import open_adapter
from vidtune.reporting.page import report_html
from vidtune.runs import records
from vidtune.runs.claim import start_run
from vidtune.runs.scores import Scores
from vidtune.training.dataset import TrainingDataset
from vidtune.utils.modules import relative_error
from vidtune.utils.text import Decoder

QUICK = ("validation.inference_steps=2", "validation.levels=1", "select=lora", "train.steps=1", "run.export=false")
PROMPT = "validation.prompts=['a kite']"


def counting(path, frames=9, fps=8, size=(32, 32)):
    """Write a video whose frame n has the gray level 10·n."""
    video.write(path, np.tile(np.arange(frames, dtype=np.uint8)[:, None, None, None] * 10, (1, *size, 3)), fps)
    return path


def numbers(frames):
    return [round(float(frame.float().mean()) / 10) for frame in frames]


def image(path, size=(32, 32), color="white"):
    Image.new("RGB", size[::-1], color).save(path)
    return path


def manifest(folder, count=3, frames=9):
    """Write clips that each have a control video, and return the overrides that train on them."""
    rows = []
    for index in range(count):
        write_clip(folder / f"{index}.mp4", None, frames, seed=index)
        write_clip(folder / f"c{index}.mp4", None, frames, seed=10 + index)
        rows.append({"video": f"{index}.mp4", "caption": f"clip {index}", "control": f"c{index}.mp4"})
    (folder / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return "data=manifest", f"data.path={folder / 'metadata.jsonl'}"


def requests_of(jobs, miniature, *overrides):
    config = jobs.config(miniature, *overrides)
    adapter = open_adapter(config.model)

    def examples(count):
        return TrainingDataset.open(config, adapter, DistContext.initialize()).sources.examples(count)

    return plan_requests(config, adapter, config.validation.sample_count(), examples)


def keep_written(monkeypatch):
    """Return a list that gets the pixels of each video that is written from now on, before they are compressed."""
    written, write = [], video.write
    monkeypatch.setattr(video, "write", lambda path, frames, fps: written.append(frames) or write(path, frames, fps))
    return written


def frames_of(path):
    info = video.probe(path)
    return video.read(path, [(n + 0.5) / info.fps for n in range(info.frames)], (info.height, info.width))


def test_a_prompts_files_are_read_at_the_size_length_and_frame_rate_of_the_sample(jobs, tmp_path):
    counting(tmp_path / "pose.mp4", frames=20, fps=16, size=(48, 96))
    counting(tmp_path / "short.mp4", frames=5)
    image(tmp_path / "a.png", (20, 30)), image(tmp_path / "b.png", (40, 30))
    lines = "a kite --cn pose.mp4 --ci a.png --ci b.png\na gull --f 5 --input control=short.mp4"
    (tmp_path / "prompts.txt").write_text(lines)
    settings = (
        f"validation.prompts_file={tmp_path / 'prompts.txt'}",
        "model.options.references=2",
        "data.size=[48,48]",
    )
    others = f"validation.inputs.reference=[[{tmp_path / 'b.png'},{tmp_path / 'a.png'}]]"
    kite, gull = requests_of(jobs, "wan_vace", *settings, others)

    assert numbers(kite.clip.inputs["control"]) == list(range(0, 18, 2))
    assert kite.clip.inputs["control"].shape == (*kite.clip.bucket, 3) and kite.video.width > kite.video.height
    assert numbers(gull.clip.inputs["control"]) == list(range(5))
    assert [[len(one) for one in request.clip.inputs["reference"]] for request in (kite, gull)] == [[20, 40], [40, 20]]
    assert gull.video.inputs["control"] == str(tmp_path / "short.mp4") and gull.video.image is None


def test_a_mask_applies_to_the_whole_video_frame_for_frame_whatever_its_own_rate(jobs, tmp_path):
    source, mask = counting(tmp_path / "source.mp4", 18, fps=16), tmp_path / "mask.mp4"
    video.write(mask, np.tile((np.arange(18) >= 8).astype(np.uint8)[:, None, None, None] * 255, (1, 32, 32, 3)), 30)
    (request,) = requests_of(jobs, "wan_vace", f"validation.images=[{source}]", f"validation.inputs.mask={mask}")
    assert numbers(request.clip.pixels) == list(range(0, 18, 2))
    assert request.clip.inputs["mask"].flatten(1).amax(1).tolist() == [0] * 4 + [255] * 5


@pytest.mark.slow
def test_the_last_frame_is_the_prompts_own_or_that_of_the_samples_window(jobs, tmp_path):
    (tmp_path / "clips").mkdir()
    clip = counting(tmp_path / "clips" / "a.mp4", frames=20)
    clip.with_suffix(".txt").write_text("a kite")
    borrowed, _ = requests_of(jobs, "wan_flf", f"data.path={clip.parent}")
    (from_video,) = requests_of(jobs, "wan_flf", f"validation.images=[{clip}]")
    end = image(tmp_path / "end.png", color=(200, 200, 200))
    (own,) = requests_of(jobs, "wan_flf", PROMPT, f"validation.prompt_settings=[{{image:{clip},last_frame:{end}}}]")
    assert numbers(one.clip.inputs["last_frame"] for one in (borrowed, from_video, own)) == [8, 8, 20]


def test_a_sample_is_as_short_as_the_clip_that_lends_it_a_control(jobs, tmp_path, capsys):
    request, _ = requests_of(jobs, "wan_vace", *manifest(tmp_path / "data", frames=10), "validation.frames=17")
    name = request.source.entry.path.name
    assert request.video.inputs == {"control": str(tmp_path / "data" / f"c{name}")}
    assert np.array_equal(request.clip.inputs["control"], frames_of(tmp_path / "data" / f"c{name}")[:9])
    assert request.video.frames == 9 and "has 9 frames" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("miniature", "overrides", "message"),
    [
        ("wan_t2v", ["validation.inputs.control=nine.mp4"], "takes no named inputs"),
        (
            "wan_vace",
            ["validation.prompt_settings=[{inputs:{depth:nine.mp4}}]"],
            "depth of prompt 1.*only control, mask",
        ),
        ("wan_vace", ["validation.inputs.loss_mask=a.png"], "weights the training loss"),
        ("wan_vace", ["validation.inputs.control=gone.mp4"], "gone.mp4 does not exist"),
        ("wan_vace", ["validation.inputs.control=nine.mp4", "validation.frames=13"], "9 of the sample's 13 frames"),
        ("wan_vace", ["validation.inputs.control=a.png"], "too short"),
        ("wan_vace", ["validation.inputs.mask=a.png"], "needs a video to apply to"),
        ("wan_vace", ["validation.inputs={control:nine.mp4,mask:wide.png}"], "another aspect ratio"),
        ("wan_vace", ["validation.inputs.control=nine.mp4", "validation.images=[a.png]"], "takes no first frame"),
        (
            "wan_vace",
            ["model.options.references=2", "validation.inputs.reference=a.png"],
            "takes 2, and one video has 1",
        ),
        ("wan_vace", ["validation.inputs={control:[a.png,a.png],mask:[a.png,a.png,a.png]}"], "as many of each"),
        ("cogvideox_control", [], "needs a control.*validation.inputs.control"),
        ("wan_flf", ["validation.images=[a.png]"], "needs a last_frame"),
        ("wan_flf", ["validation.images=[a.png]", "validation.inputs.last_frame=nine.mp4"], "Give one image"),
    ],
)
def test_inputs_that_cannot_be_used_are_refused(jobs, tmp_path, monkeypatch, miniature, overrides, message):
    monkeypatch.chdir(tmp_path)
    counting(tmp_path / "nine.mp4"), image(tmp_path / "a.png"), image(tmp_path / "wide.png", (32, 64))
    with pytest.raises(vidtune.UserError, match=message):
        requests_of(jobs, miniature, PROMPT, *overrides)


def test_a_prompt_file_for_a_control_model_still_serves_a_model_without_inputs(jobs, tmp_path, capsys):
    (tmp_path / "prompts.txt").write_text("a kite --mask of gold --cn pose.mp4 --ei end.png")
    (request,) = requests_of(jobs, "wan_t2v", f"validation.prompts_file={tmp_path / 'prompts.txt'}")
    assert request.video.prompt == "a kite --mask of gold" and not request.clip.inputs
    assert "without the prompts' control, last_frame" in " ".join(capsys.readouterr().out.split())


def test_a_field_of_a_prompt_file_is_an_input_only_if_it_names_a_file(tmp_path):
    def read(value):
        (tmp_path / "prompts.jsonl").write_text(json.dumps({"prompt": "a kite", "reference": value}))
        return read_prompt_file(tmp_path / "prompts.jsonl", Decoder(None))

    for text in ("A kite rises. " * 30, "Smith et al. 2020", "https://example.org/a", "~unknown", ["a kite", "a toy"]):
        assert read(text) == (["a kite"], [{}], ["reference"])
    (tmp_path / "my stills").mkdir()
    for path in ("gone.png", "my kite.JPEG", "stills/gone", "my stills"):
        assert read(path).settings[0]["inputs"]["reference"].endswith(path)


@pytest.mark.slow
def test_samples_are_those_of_the_stock_pipeline_and_are_shown_beside_their_controls(
    jobs, folder_of, tmp_path, monkeypatch
):
    data = manifest(tmp_path / "data")
    controls = [tmp_path / "data" / f"c{index}.mp4" for index in (0, 1)]
    # The prompt and the seed are the same, so only the control tells the two apart in the cache.
    own = ",".join(f"{{seed:3,control:{path}}}" for path in controls)
    prompts = ("validation.prompts=['a kite','a kite']", f"validation.prompt_settings=[{own}]")
    cache.run(jobs.config("wan_vace", *data, *prompts, *QUICK))
    written = keep_written(monkeypatch)
    run = jobs.train("wan_vace", *data, *prompts, *QUICK)

    pipe = diffusers.DiffusionPipeline.from_pretrained(folder_of("wan_vace"))
    shown = records.input_videos(run.dir)
    for path, made, inputs in zip(controls, written[:2], shown.videos, strict=True):
        frames = [Image.fromarray(frame) for frame in frames_of(path)]
        size = {"num_frames": 9, "height": 32, "width": 32, "num_inference_steps": 2}
        wanted = pipe("a kite", "", frames, generator=torch.Generator().manual_seed(3), **size).frames[0]
        assert np.abs(made - 255 * wanted).max() < 0.6
        assert np.abs(frames_of(shown.folder / inputs.file) / 1 - frames_of(path)).mean() < 4
    assert np.abs(written[0] / 1 - written[1]).max() > 3
    assert report_html([run.dir]).count('aria-label="The inputs"') == 2

    # The flag replaces each prompt's own control.
    other, out = tmp_path / "data" / "c2.mp4", tmp_path / "out"
    assert sample_here([run.dir, f"--input=control={other}"], out).error is None
    assert [one.inputs for one in records.SampleIndex.open(out).videos] == [{"control": str(other)}] * 2
    pair = frames_of(out / "00-pair.mp4")
    assert pair.shape == (9, 32, 96, 3) and np.abs(pair[:, :, :32] / 1 - frames_of(other)).mean() < 4
    names = {path.name for path in out.iterdir()}
    assert own_names(out, names) == names
    error = sample_here([run.dir, f"--input=control={other}", "--frames=13"], tmp_path / "long").error
    assert re.search("--input control.*too short.*lower --frames", error)


@pytest.mark.exhaustive
def test_borrowed_controls_on_resume_on_two_ranks_in_a_grid_and_in_the_scores(jobs, tmp_path):
    data = manifest(tmp_path / "data")
    run = jobs.train("cogvideox_control", *data, *QUICK, "validation.samples=2", "run.rehearse=true")
    config = config_to_resume(run.dir, ["train.steps=2"], [])
    with start_run(config):
        train.run(config)
    first, *_, last = records.sample_records(run.dir)
    assert last.step == 2 and first.videos == last.videos and all(one.inputs for one in last.videos)
    assert [one.inputs for one in records.input_videos(run.dir).videos] == [one.inputs for one in last.videos]

    one = sample_here([run.dir, "--strength", "0.5", "1"], tmp_path / "grid")
    assert video.probe(tmp_path / "grid" / "00-grid.mp4").height > 2 * 160  # The inputs have a row of their own.
    commands = {"shared": [run.dir, "--no-base"], "apart": [run.dir, "--no-base", "strategy.context_parallel=1"]}
    for ranks in sample_on_ranks(commands, tmp_path / "ranks", 2).values():
        latents = ranks[0].latents[0] | ranks[1].latents[0]
        assert all(relative_error(latents[index], one.latents[1][index]) < 1e-4 for index in (0, 1))

    tiny = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    transformers.Dinov2Model(transformers.Dinov2Config(**tiny)).save_pretrained(tmp_path / "embedder")
    settings = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "size": {"shortest_edge": 28}}
    (tmp_path / "embedder" / "preprocessor_config.json").write_text(json.dumps(settings))

    def score(**options):
        where = (str(run.dir), [str(run.checkpoints[-1])], str(tmp_path / "embedder"))
        evaluate.run(without_training(run.config), *where, samples=1, clips=3, **options)
        return Scores.read(run.dir / "scores.json")

    assert "--input control=FILE" in score().unavailable["forgot"]
    scored = [score(inputs={"control": [str(write_clip(tmp_path / "u.mp4", None, seed=seed))]}) for seed in (20, 21)]
    assert scored[0].key != scored[1].key and scored[1].figures(scored[1].models[-1])["drift"] is not None
    page = report_html([run.dir])
    assert page.count('aria-label="inputs"') == 2 and "loss with another conditioning" in page


@pytest.mark.parametrize(
    ("miniature", "inputs"),
    [
        pytest.param(*case, marks=pytest.mark.exhaustive)
        for case in [
            ("wan_vace", {"control": "frames"}),
            ("wan_flf", {"last_frame": "last_frame.png"}),
            ("cogvideox_control", {"control": "frames"}),
            ("easyanimate_control", {"control": "frames", "reference": "reference.png"}),
        ]
    ],
)
def test_the_code_in_the_model_card_makes_the_video_that_vidtune_does(jobs, tmp_path, monkeypatch, miniature, inputs):
    data = manifest(tmp_path / "data") if "control" in inputs else ()
    run = jobs.train(miniature, *data, *QUICK, "run.export=true", "validation.samples=0", "optim.lr=1e-2")
    monkeypatch.chdir(run.export_dir)
    frames = frames_of(write_clip(run.export_dir / "control.mp4", None, seed=30))
    for name, frame in zip(("image.png", "last_frame.png", "reference.png"), frames[::4], strict=True):
        Image.fromarray(frame).save(name)

    # vidtune interpolates colors more finely than PyAV does by default, so it is given the frames that PyAV decodes.
    (run.export_dir / "frames").mkdir()
    with av.open("control.mp4") as container:
        for number, frame in enumerate(container.decode(video=0)):
            frame.to_image().save(f"frames/{number}.png")

    made = keep_written(monkeypatch)
    flags = [f"--input={name}={file}" for name, file in inputs.items()] + ["--image=image.png"] * ("flf" in miniature)
    assert sample_here([run.dir, "--no-base", "--prompt=YOUR PROMPT", *flags], tmp_path / "out").error is None

    code = re.search(r"```python\n(.*)```", (run.export_dir / "README.md").read_text(), re.DOTALL)[1]
    code = re.sub(r"path/to/[^']*", run.config.model.path, code)
    code = re.sub(r"torch\.b?float16", "torch.float32", code)  # This is the precision in which vidtune has sampled.
    seeded = "= pipe(num_inference_steps=2, generator=torch.Generator().manual_seed(0), output_type='np',"
    exec(code.replace("= pipe(", seeded), names := {})
    assert made[0].std() > 2 and np.abs(255 * names["frames"] - made[0]).mean() < 0.5
