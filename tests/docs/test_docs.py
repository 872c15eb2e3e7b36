import itertools
import re
import shlex

import pytest

import reference
import vidtune
from harness import ROOT
from vidtune.cli import config_verbs, convert_verb, doctor_verb, prepare_verb, run_verbs, split_verb
from vidtune.cli.help import VERBS, overview
from vidtune.config.compose import hydra_settings
from vidtune.config.overrides import hydra_overrides, parse_override
from vidtune.config.schema import KEYS, SECTIONS
from vidtune.config.search import group_options
from vidtune.doctor.checks import select_checks

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
HELP = [overview([]), *(f"  {example}" for verb in VERBS.values() for example in verb.examples)]
TEXT = "\n".join([*HELP, *(page.read_text() for page in PAGES)]).replace("\\\n", "")
# Indented as code, or in backticks with an override. A verb's bare name in a sentence is not a command.
LINES = re.findall(r"^ +(?:python )?(?:-m )?vidtune (.*)$", TEXT, re.MULTILINE)
LINES += re.findall(r"`(?:python -m )?vidtune ([^`]*=[^`]*)`", TEXT)


def jobs_of(overrides):
    """Enough jobs to use each value of a sweep once. An interval gives its two ends."""
    columns = []
    for override in map(parse_override, overrides):
        if override.is_interval_sweep():
            values = [override.value().start, override.value().end]
        else:
            values = override.sweep_string_iterator() if override.is_sweep_override() else None
        columns.append([f"{override.key_or_group}={value}" for value in values] if values else [override.input_line])
    rows = itertools.islice(zip(*map(itertools.cycle, columns), strict=False), max(map(len, columns), default=0))
    return list(rows) or [()]


@pytest.mark.parametrize("line", dict.fromkeys(LINES))
@pytest.mark.slow
def test_a_documented_command_composes(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("clips", "photos", "raw", "encoded", "data/webvid"):
        (tmp_path / folder).mkdir(parents=True)
    for file in ("clips/metadata.csv", "metadata.csv", "dataset.toml", "pose.mp4"):
        (tmp_path / file).touch()
    for file in re.findall(r"models/[\w./]+\.\w+", line):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).touch()
    verb, arguments = split_verb([word for word in shlex.split(line, comments=True) if word != "--json"])
    if verb == "doctor":
        assert select_checks(doctor_verb.parse(arguments).only, under_launcher=False)
        return
    if verb == "prepare":
        assert prepare_verb.parse(arguments).out
        return
    if verb == "convert":
        options = convert_verb.parse(arguments)
        assert options.model in group_options()["model"]
        return
    if verb in run_verbs.VERBS:
        run_verbs.parse(verb, arguments)
        return
    options = config_verbs.parse(verb, arguments)
    dirs = [ROOT / folder for folder in options.config_dir]
    if options.multirun:
        assert hydra_settings(hydra_overrides(options.overrides, dirs)).launcher
    for overrides in jobs_of(options.overrides) if options.multirun else [options.overrides]:
        assert vidtune.compose(*overrides, config_dirs=dirs).model.adapter


def test_the_documented_recipe_composes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("clips", "experiment"):
        (tmp_path / folder).mkdir()
    recipe = re.search(r"```yaml\n(.*?)```", (ROOT / "docs" / "config.md").read_text(), re.DOTALL)[1]
    (tmp_path / "experiment" / "kites.yaml").write_text(recipe)
    config = vidtune.compose("experiment=kites", config_dirs=[tmp_path])
    assert (config.model.architecture, config.select.mode, config.train.steps) == ("wan1_3b", "lora", 2000)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def keys_in_tables(page):
    """The config keys that start a row of one of the page's tables."""
    names = re.findall(r"^\| `([a-z_]+\.[a-z_0-9.]+)` \|", page.read_text(), re.MULTILINE)
    return {name for name in names if name.partition(".")[0] in SECTIONS and not name.endswith(".safetensors")}


def test_the_reference_lists_exactly_the_keys():
    assert keys_in_tables(reference.PAGE) | {"callbacks"} == set(KEYS)
    assert "| `callbacks` |" in reference.PAGE.read_text()  # The one key that is in no section.


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_table_of_keys_lists_only_keys_that_exist(page):
    assert keys_in_tables(page) <= set(KEYS)


def test_the_reference_is_current():
    assert reference.PAGE.read_text() == reference.reference(), "run `make reference`"
