"""Text on the command line arrives as it was typed, and every number has a limit."""

import json
import typing
from operator import attrgetter
from pathlib import Path

import pytest
import yaml

import vidtune
from harness import exhaustive, forked_command
from vidtune.cli import config_verbs
from vidtune.config.mistakes import check_ranges, split_optional
from vidtune.config.overrides import hydra_overrides, parse_override, values_of
from vidtune.config.schema import KEYS
from vidtune.config.values import from_values

MINIATURE = ("model=wan1_3b", "model.weights=miniature", "data.size=[32,32]", "data.frames=5")


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("data.trigger=1e3", "1e3"),
        ("data.trigger=1.10", "1.10"),
        ("data.trigger=1_000", "1_000"),
        ("data.trigger=true", "true"),
        ("data.trigger=Inf", "Inf"),
        ("data.trigger=null", None),
        ("data.trigger='null'", "null"),
        ("data.trigger=${oc.env:HOME}", "${oc.env:HOME}"),
        (r"data.trigger=${a} \${b}1.10", "${a} ${b}1.10"),
        ("model.revision=1234e56", "1234e56"),
        ("select.exclude=[0.10]", ["0.10"]),
        (r"validation.negative_prompt=costs ${5}\, or so", "costs ${5}, or so"),
        (r"validation.negative_prompt='an escaped \${x}, a \\${y} and ${'", r"an escaped ${x}, a \\${y} and ${"),
        (
            'validation.prompts=[1.50, +2 ,a: 1.0,"it\'s ${train.steps}"]',
            ["1.50", "+2", "a: 1.0", "it's ${train.steps}"],
        ),
    ],
)
def test_text_stays_text(override, expected):
    assert attrgetter(override.partition("=")[0])(vidtune.compose(override)) == expected
    prepared = hydra_overrides([override], [])
    assert hydra_overrides(prepared, []) == prepared


def test_paths_and_tables_keep_their_text_their_numbers_and_their_interpolations(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WHERE", "1.10")
    (tmp_path / "1.10").mkdir()
    config = vidtune.compose(
        "data=folder",
        "data.mix=[{path:1.10, trigger: 1e3,weight:2.50},{path:${oc.env:WHERE},trigger:'${x}'}]",
        "run.dir=${oc.env:WHERE}/${train.steps}",
        "data.cache_dir=2.0e1",
        "train.steps=7",
        "select=regex",
        "select.patterns=[0.10,{pattern:1.10,lr:1e-4,exclude:[2.20]}]",
        "data.trigger=${ohwx}",
        r"validation.prompts=['${data.trigger} flies','\${data.trigger}']",
    )
    path = str(tmp_path / "1.10")
    assert config.data.mix == [{"path": path, "trigger": "1e3", "weight": 2.5}, {"path": path, "trigger": "${x}"}]
    assert (config.run.dir, config.data.cache_dir) == (f"{path}/7", str(tmp_path / "2.0e1"))
    assert config.select.patterns == ["0.10", {"pattern": "1.10", "lr": 1e-4, "exclude": ["2.20"]}]
    assert config.validation.prompts == ["${ohwx} flies", "${data.trigger}"]


def test_a_components_path_stays_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "1e-4").touch()
    for override in ("model.components.vae=1e-4", "model.components={vae:1e-4}"):
        assert vidtune.compose(override).model.components == {"vae": str(tmp_path / "1e-4")}


@pytest.mark.parametrize("name", ["style (1).safetensors", "epoch=3,a.ckpt", "水墨.safetensors"])
def test_the_quotes_that_are_suggested_for_a_table_work(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).touch()
    with pytest.raises(vidtune.UserError, match="inner quotes") as caught:
        vidtune.compose(f"model.loras=[{{path:{name},strength:0.8}},{{path:{name}}}]")
    loras = vidtune.compose(str(caught.value).split('"')[1]).model.loras
    assert loras == [{"path": str(tmp_path / name), "strength": strength} for strength in (0.8, 1.0)]


@pytest.mark.parametrize("sweep", ["data.trigger=1.10,kite,7", "data.trigger=choice(1.10,kite,7)"])
def test_a_sweeps_values_stay_text_and_the_others_keep_their_spelling(sweep):
    (prepared,) = hydra_overrides([sweep], [])
    assert values_of(parse_override(prepared)) == ["1.10", "kite", 7] and ",kite,7" in prepared


def test_the_arguments_of_a_sweeps_function_are_left_alone():
    assert hydra_overrides(["data.trigger=sort(a,b,reverse=true)"], []) == ["data.trigger=sort(a,b,reverse=true)"]


@pytest.mark.parametrize("part", ["job", "hydra", "all"])
def test_the_resolved_config_is_printed_whatever_its_text_and_folder(part, tmp_path, monkeypatch, capsys):
    (folder := tmp_path / "${x}").mkdir()
    monkeypatch.chdir(folder)
    overrides = ["validation.prompts=['for ${5}']", "run.dir=${train.steps}", "train.steps=7"]
    config_verbs.run(None, ["--cfg", part, "--resolve", "--config-dir", ".", *overrides], {})
    printed = yaml.safe_load(capsys.readouterr().out)
    assert ("hydra" in printed, "train" in printed) == (part != "job", part != "hydra")
    if part != "hydra":
        assert (printed["validation"]["prompts"], printed["run"]["dir"]) == (["for ${5}"], "7")
    if part != "job":
        assert printed["hydra"]["runtime"]["cwd"] == str(folder)


@pytest.mark.slow
@pytest.mark.parametrize("sweep", [(), *exhaustive(("--multirun", "train.seed=1"))])
def test_a_run_is_made_in_a_working_folder_with_an_interpolation_in_its_name(tmp_path, sweep):
    (folder := tmp_path / "a ${x}").mkdir()
    brief = ("train.steps=1", "train.batch_size=1", "validation.enabled=false", "run.rehearse=false")
    done = forked_command(*MINIATURE, *brief, "memory.plan=false", "data.trigger=${5}", *sweep, "--json", cwd=folder)
    (result,) = folder.rglob("result.json")
    run = vidtune.Run(result.parent)
    assert run.result["status"] == "completed" and run.config.data.trigger == "${5}"
    assert Path(json.loads(done.stdout)["dir"]).is_relative_to(folder)


def test_a_working_folder_that_hydra_cannot_name_is_refused(tmp_path, monkeypatch):
    (folder := tmp_path / "a ${x").mkdir()
    monkeypatch.chdir(folder)
    with pytest.raises(vidtune.UserError, match="Run vidtune from another folder"):
        vidtune.compose()


@pytest.mark.parametrize("value", ["2", "-1", "'2'"])
def test_a_number_is_not_a_boolean(value):
    with pytest.raises(vidtune.UserError, match="must be true or false"):
        vidtune.compose(f"data.cache={value}")
    assert vidtune.compose("data.cache=0").data.cache is False


def is_numeric(spec):
    kind, _ = split_optional(spec.type)
    return bool({kind, *typing.get_args(kind)} & {int, float})


# strategy.stage is checked together with the strategy.
@pytest.mark.parametrize("key", [key for key, spec in KEYS.items() if is_numeric(spec) and key != "strategy.stage"])
def test_every_number_has_a_limit(key):
    config = from_values({})
    section, _, leaf = key.rpartition(".")
    kind, _ = split_optional(KEYS[key].type)
    for number in (10**40, -(10**40)):
        setattr(attrgetter(section)(config), leaf, [number, number] if typing.get_args(kind) else number)
        with pytest.raises(vidtune.UserError, match=f"^{key}="):
            check_ranges(config)


@pytest.mark.parametrize(
    ("override", "limit"),
    [
        ("train.steps=1000000000", "99,999,999"),
        ("train.batch_size=1000000000", "65,536"),
        ("validation.samples=1000000000", "10,000"),
        ("validation.frames=100000", "4,000"),
        ("data.variants=1000000000", "1,000"),
        ("data.fps=1000000000", "1,000"),
        ("data.buckets={1:[100000,100000]}", "16,384"),
        ("data.mix=[{path:a,source_fps:1e9}]", "1,000,000"),
    ],
)
def test_a_slip_of_some_zeros_names_the_limit(override, limit):
    with pytest.raises(vidtune.UserError, match=f"is past the limit of {limit}\\."):
        vidtune.compose(override)


def test_too_many_prompts_are_refused(tmp_path):
    (tmp_path / "prompts.txt").write_text("a kite\n" * 10_001)
    with pytest.raises(vidtune.UserError, match=r"has 10001 entries.*The limit is 10,000"):
        vidtune.compose(f"validation.prompts_file={tmp_path / 'prompts.txt'}")


@pytest.mark.parametrize(
    "overrides", [["train.seed=shuffle(range(0,200000))"], ["train.seed=range(0,10000)", "model=glob(*)"]]
)
def test_a_vast_sweep_is_refused(overrides, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(config_verbs, "sweep")
    with pytest.raises(vidtune.UserError, match=r"limit of 100,000 jobs\. Give train\.seed fewer values"):
        config_verbs.run(None, ["--multirun", *overrides], {})
