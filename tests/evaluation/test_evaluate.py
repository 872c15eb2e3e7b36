"""`vidtune evaluate` on miniatures, with a small random image model. test_planted_faults.py tests the verdicts."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import vidtune
from harness import Jobs, exhaustive, forked_command, write_clip
from vidtune.data.sources.own_output import own_names
from vidtune.errors import UserError
from vidtune.evaluation import sampler
from vidtune.evaluation.scoring.embedder import Embedder
from vidtune.jobs import cache, evaluate
from vidtune.launch.inference import without_training
from vidtune.launch.stored_run import choose_checkpoint
from vidtune.reporting.collapse import collapse_of
from vidtune.reporting.page import report_html
from vidtune.runs.scores import Scores

pytestmark = pytest.mark.xdist_group("evaluate")

QUICK = ("validation.inference_steps=1", "validation.levels=1", "run.export=false")
TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 14}


def save_image_model(model, folder):
    model.save_pretrained(folder)
    settings = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "size": {"shortest_edge": 28}}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return str(folder)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    torch.manual_seed(0)
    model = transformers.Dinov2Model(transformers.Dinov2Config(**TINY))
    return save_image_model(model, tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def trained(tmp_path_factory, folder_of, clips):
    jobs = Jobs(tmp_path_factory.mktemp("trained"), folder_of, clips)
    settings = ("select=lora", "ema.decay=0.5", "checkpoint.every_steps=1", "validation.samples=2", jobs.held_out())
    return jobs.train("wan_t2v", *QUICK, *settings)


@pytest.fixture
def run(trained, tmp_path):
    return vidtune.Run(shutil.copytree(trained.dir, tmp_path / "run"))


def score(run, embedder, checkpoints=None, **options):
    folders = [str(folder) for folder in checkpoints or run.checkpoints]
    evaluate.run(without_training(run.config), str(run.dir), folders, embedder, **{"samples": 1, "clips": 3} | options)
    return Scores.read(run.dir / "scores.json")


def videos_of(run):
    return {path: path.stat().st_mtime_ns for path in run.dir.glob("scored/**/*.mp4")}


@pytest.mark.slow
def test_each_checkpoint_is_scored_once_beside_the_base_model(run, embedder):
    first = score(run, embedder, run.checkpoints[:1])
    written = videos_of(run)
    scores = score(run, embedder)
    assert [(model.step, model.weights) for model in scores.models] == [(0, "base"), (1, "ema"), (2, "ema")]
    assert scores.models[:2] == first.models and written.items() <= videos_of(run).items()

    # The loss and the first video are the ones that training made, with the EMA's weights.
    logged = {line["step"]: line["val_loss"] for line in run.metrics if "val_loss" in line}
    for model in (scores.base, scores.models[-1]):
        assert scores.figures(model)["held_out_loss"] == pytest.approx(logged[model.step], rel=1e-6)
        assert [(sample.kind, sample.seed) for sample in model.samples] == [
            ("held-out", 0),
            ("training", 1),
            ("unrelated", 2),
        ]
        trainings = run.samples_dir / f"step-{model.step:08d}" / "00.mp4"
        assert (run.dir / model.samples[0].file).read_bytes() == trainings.read_bytes()
    missing = [name for name, value in scores.figures(scores.models[-1]).items() if value is None]
    assert missing == ["image_rise"] and not scores.unavailable
    notes = " ".join(scores.notes)
    assert "Only the first 3 training clips" in notes and "rest on only 1," in notes and "only 1 of each" in notes

    page = report_html([run.dir]).partition('<section id="scores">')[2].partition("</section>")[0]
    assert page.count("<video") == 2 * (3 + 3 + 2) and "nearest training clip" in page
    assert {"scored", "scores.json"} <= own_names(run.dir, [path.name for path in run.dir.iterdir()])


@pytest.mark.slow
def test_training_logs_the_checks_for_collapse_and_best_says_what_it_rests_on(run, capsys):
    lines = [line for line in run.metrics if "samples/collapsed" in line]
    assert [(line["step"], line["samples/collapsed"], "val_loss" in line) for line in lines] == [
        (0, 0, True),
        (2, 0, True),
    ]
    choose_checkpoint("sample", run.dir, True, [], [], [])
    assert "--best rests on only 1 held-out clip," in capsys.readouterr().out


@pytest.mark.exhaustive
def test_other_settings_keep_the_earlier_scores_and_changed_weights_are_scored_again(run, embedder):
    first = score(run, embedder, run.checkpoints[:1])
    other = score(run, embedder, run.checkpoints[:1], prompts=["<b>a kite</b>"])
    assert other.key != first.key and Scores.read(run.dir / "scored" / first.key / "scores.json") == first
    assert "&lt;b&gt;a kite" in report_html([run.dir])
    written = videos_of(run)
    assert score(run, embedder, run.checkpoints[:1]) == first and videos_of(run) == written

    first.models[1].checksum = "those of weights that were lost"
    first.write(run.dir / "scores.json")
    assert score(run, embedder, run.checkpoints[:1]).models[1].checksum != first.models[1].checksum


@pytest.mark.exhaustive
def test_a_damaged_checkpoint_is_skipped_and_videos_that_are_not_finite_are_a_collapse(
    run, embedder, monkeypatch, capsys
):
    score(run, embedder, run.checkpoints[:1])
    (run.checkpoints[0] / "ema.safetensors").write_bytes(b"damaged")
    pixels = sampler._pixels
    monkeypatch.setattr(sampler, "_pixels", lambda frames: pixels(frames * torch.nan))
    scores = score(run, embedder)
    assert "It is not scored" in capsys.readouterr().out
    assert scores.faults(scores.models[-1])["collapsed"] == "Its samples are not finite."
    assert collapse_of(run) == "not finite"


@pytest.mark.parametrize(
    "miniature",
    exhaustive("svd_i2v", "wan_i2v_two_experts", "wan_ti2v_image", "easyanimate_v3_inpaint", "cogvideox_i2v"),
)
def test_a_family_that_takes_an_image_has_that_swapped_too(jobs, embedder, miniature, clips):
    run = jobs.train(miniature, *QUICK, "train.steps=3")
    unrelated = {"images": [str(clips / "0.mp4")]} if miniature == "svd_i2v" else {}
    scores = score(run, embedder, clips=5, **unrelated)
    figures = scores.figures(scores.models[-1])
    assert figures["image_rise"] not in (None, 0) and figures["training_similarity"] is not None
    assert (figures["caption_rise"] in (None, 0)) == (miniature == "svd_i2v")
    assert "no held-out clips" in scores.unavailable["learned"] and figures["held_out_loss"] is None
    assert (figures["drift"] is None) == ("--image" in scores.unavailable.get("forgot", ""))
    assert figures["drift"] is not None or not unrelated


@pytest.mark.exhaustive
def test_a_run_of_both_experts_is_scored_with_both(jobs, embedder):
    settings = ("model.options.expert=both", "select=lora", "optim.lr=3e-2", "train.steps=4", jobs.held_out())
    run = jobs.train("wan_t2v_two_experts", *QUICK, *settings)
    scores = score(run, embedder, clips=2)
    logged = [line["val_loss"] for line in run.metrics if "val_loss" in line]
    assert [scores.figures(model)["held_out_loss"] for model in scores.models] == pytest.approx(logged)
    assert logged[0] != pytest.approx(logged[1]) and scores.figures(scores.models[-1])["caption_rise"] not in (None, 0)
    page = report_html([run.dir])
    assert "val_loss_high_noise" in page and "val_loss_low_noise" in page


@pytest.mark.exhaustive
def test_pre_encoded_shards_give_the_scores_that_need_no_pixels(jobs, embedder, tmp_path):
    cache.run(jobs.config("wan_t2v", f"data.shards_out={tmp_path / 'shards'}"))
    run = jobs.train("wan_t2v", *QUICK, "data=webdataset", f"data.path={tmp_path / 'shards'}", "data.holdout=0.4")
    scores = score(run, embedder)
    figures = scores.figures(scores.models[-1])
    assert scores.unavailable.keys() == {"learned", "copied"}
    assert None not in (figures["held_out_loss"], figures["drift"], figures["caption_rise"])


@pytest.mark.exhaustive
def test_streamed_clips_with_one_caption_have_nothing_to_swap(jobs, embedder, tmp_path):
    for number in range(3):
        write_clip(tmp_path / "raw" / f"{number}.mp4", "the same", seed=number)
    shard = shutil.make_archive(tmp_path / "shard", "tar", tmp_path / "raw")
    scores = score(jobs.train("wan_t2v", *QUICK, "data=webdataset", f"data.path={shard}", "data.holdout=0"), embedder)
    assert "same caption" in scores.unavailable["listens"] and scores.expected
    assert scores.models[-1].samples[0].nearest.name.endswith(".mp4")


@pytest.mark.exhaustive
def test_the_command_prints_the_scores_and_writes_the_report(run, embedder, tmp_path):
    arguments = ("evaluate", run.dir, "--best", "--samples", 1, "--clips", 2, "--embedder", embedder, "--json")
    done = forked_command(*arguments, cwd=tmp_path)
    answer = json.loads(done.stdout)
    assert [model["step"] for model in answer["checkpoints"]] == [0, int(run.best_checkpoint.name[5:])]
    assert "drift on unrelated prompts" in done.stderr
    assert 'id="scores"' in (run.dir / "report.html").read_text()
    stored = json.loads((run.dir / "scores.json").read_text())
    assert stored["format_version"] == 1 and stored["checkpoints"] == answer["checkpoints"]


@pytest.mark.slow
def test_mistakes_are_refused_before_a_job_starts(run):
    with pytest.raises(UserError, match="--samples 0 must be from 1"):
        vidtune.evaluate(run, samples=0)
    with pytest.raises(UserError, match="strategy=fsdp has no effect on `vidtune evaluate`"):
        vidtune.evaluate(run, "strategy=fsdp")
    with pytest.raises(UserError, match="does not exist"):
        vidtune.evaluate(run.checkpoint_dir / "step-00000009")
    (run.dir / "scores.json").write_text('{"mine": 1}')
    with pytest.raises(UserError, match="Move it away"):
        vidtune.evaluate(run)
    assert "Move it away" in report_html([run.dir])


@pytest.mark.slow
def test_other_kinds_of_image_model_embed_the_same_each_time_and_others_are_refused(tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(2, 16, 24, 3), dtype=np.uint8)
    text = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    vision = TINY | {"intermediate_size": 16}
    models = {
        "classifier": transformers.ViTForImageClassification(transformers.ViTConfig(**vision)),
        "clip": transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=vision)),
    }
    for name, model in models.items():
        folder = save_image_model(model, tmp_path / name)
        first, second = (Embedder(folder, 24).embed(frames) for _ in range(2))
        assert first.shape == (2, 16) and torch.equal(first, second) and not torch.equal(*first)

    folder = save_image_model(transformers.BertModel(transformers.BertConfig(**text)), tmp_path / "text")
    for name, message in ((folder, "cannot embed images"), (str(tmp_path / "absent"), "is not a folder")):
        with pytest.raises(UserError, match=message):
            Embedder(name, 24)
