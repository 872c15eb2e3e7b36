import re
import subprocess
import sys
import typing

import pytest

import vidtune
from vidtune.config.search import group_options
from vidtune.config.validate import resolve_config
from vidtune.config.values import read_yaml, to_yaml


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("lrr=1", r"Did you mean optim\.lr\?"),
        ("+lrr=1", r"Did you mean optim\.lr\?"),
        ("++optim.lrr=1", r"Did you mean optim\.lr\?"),
        ("+optim={lrr:1}", r"Did you mean optim\.lr\?"),
        ("train.lr=1", r"Did you mean optim\.lr\?"),
        ("train.batchsize=1", r"Did you mean train\.batch_size\?"),
        ("modle=svd", r"Did you mean model\?"),
        ("model=cogvideo5b", r"Did you mean cogvideox5b\?"),
        ("optim.schedule=cosin", r"Did you mean cosine\?"),
        ("train.steps=many", r"train\.steps=many must be a whole number"),
        ("train.steps=1.5", r"train\.steps=1\.5 must be a whole number"),
        ("train.steps=0", "above 0"),
        ("optim.lr=nan", "above 0"),
        ("optim.lr=null", r"optim\.lr"),
        ("train.condition_dropout=1.5", "below 1"),
        ("data.size=[64]", r"\[height,width\]"),
        ("data.size=[[1,2],[3,4]]", r"data\.size"),
        ("data.buckets=[[1]]", r"data\.buckets"),
        ("train.steps=1,2", "multirun"),
        ("train.steps=${nothing}", "nothing"),
        ("train.micro_batch=16", "global batch"),
        ("data=folder", r"needs data\.path"),
        ("data=folder data.path=/no/such/folder", "not a folder"),
        ("data.path=clips", "Add data=folder"),
        ("model=svd model.path=./missing", "neither a folder, a file nor a hub id"),
        ("model=svd model.components.vae=missing.pth", "missing.pth does not exist"),
        ("model=svd model.components.vae=[a,b]", "takes one path"),
        ("select.rank=4", "use select=lora"),
        ("select.patterns=[attn]", "no effect with select=full"),
        ("select=regex", "needs patterns"),
        ("select=regex select.patterns=[a(b)]", "inner quotes"),
        ("select=regex select.patterns=['a(b']", "not a regular expression"),
        ("select=regex select.patterns=[{pattern:a,rate:1}]", "Write a pattern"),
        ("precision=fp16 precision.trainable=fp16", "loss scaling needs fp32"),
        ("precision=bf16_pure precision.compute=fp16", "needs bf16 compute"),
        ("precision=bf16 precision.compute=fp16", "Make them equal"),
        ("precision=nf4", "Use select=lora"),
        ("precision=nf4 select=lora strategy=zero3", "needs strategy=ddp"),
        ("strategy.shards=2", "only with strategy=fsdp"),
        ("strategy=zero2 strategy.nvme_path=/fast", "only with strategy=zero3_offload"),
        ("strategy.processes=3 strategy.context_parallel=2", "must divide"),
    ],
)
def test_a_mistake_is_refused_in_a_few_lines(overrides, message):
    with pytest.raises(vidtune.UserError, match=message) as refusal:
        vidtune.compose(*overrides.split())
    assert len(str(refusal.value).splitlines()) <= 4


@pytest.mark.parametrize(("group", "option"), [(g, o) for g, options in group_options().items() for o in options])
@pytest.mark.slow
def test_every_option_composes_and_survives_its_file(group, option, tmp_path):
    needs = {"regex": ["select.patterns=[attn]"], "fp8": ["select=lora"], "nf4": ["select=lora"]}
    overrides = [f"{group}={option}", *needs.get(option, [])]
    if group == "data" and option != "demo":
        overrides.append(f"data.path={tmp_path}")
    config = vidtune.compose(*overrides)
    (tmp_path / "config.yaml").write_text(to_yaml(config))
    assert resolve_config(read_yaml(tmp_path / "config.yaml")) == config


def test_defaults_follow_the_model_and_the_selection():
    config = vidtune.compose("model=wan14b_i2v", "select=lora", "select.rank=8")
    assert (config.data.size, config.data.frames, config.data.fps, config.objective.shift) == ([480, 832], 81, 16, 3)
    assert (config.select.alpha, config.optim.lr, config.train.batch_size) == (8, 1e-4, 8)


def test_text_stays_text_in_a_saved_config(tmp_path):
    config = vidtune.compose()
    config.run.dir = "/runs/${oc.env:HOME}/\\${x}/no/café"
    (tmp_path / "config.yaml").write_text(to_yaml(config), encoding="utf-8")
    assert read_yaml(tmp_path / "config.yaml").run.dir == config.run.dir


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["--help"], 0, ("export", "cogvideox5b", "Examples")),
        (["--version"], 0, ("vidtune 0.",)),
        (["--cfg", "job", "model=svd"], 0, ("stable-video-diffusion",)),
        (["+lrr=1"], 1, ("optim.lr",)),
        (["optim.lr=1,2", "-m", "model=svd,sdv"], 1, ("Did you mean svd",)),
        (["-m", "optim.lr=1,2", "run.dir=x"], 1, ("hydra.sweep.dir",)),
        (["-m", "hydra/sweeper=optuna", "optim.lr=1,2", "train.steps=many"], 1, ("train.steps",)),
        (["hydra/launcher=parallel"], 1, ("Add --multirun",)),
        (["report", "."], 1, ("holds no run",)),
        (["chek"], 1, ("Did you mean check",)),
        (["export", "."], 1, ("not a run folder",)),
        (["--experimental-rerun=config.pickle"], 2, ("unrecognized",)),
    ],
)
@pytest.mark.slow
def test_help_and_errors_answer_without_torch(arguments, status, said, tmp_path):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "vidtune", *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    imported = re.findall(r"^import time:.*\| +(\S+)$", done.stderr, re.MULTILINE)
    assert "hydra" in imported and "torch" not in imported
    assert done.returncode == status
    assert all(text in done.stdout + done.stderr for text in said) and "Traceback" not in done.stderr
    assert list(tmp_path.iterdir()) == []


def test_every_public_name_exists():
    for name in vidtune.__all__:
        member = getattr(vidtune, name)
        is_type_alias = typing.get_origin(member) is not None
        assert is_type_alias or member.__name__ == name
