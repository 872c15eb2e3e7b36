import re
import shlex

import pytest

import vidtune
from harness import ROOT
from vidtune.cli.usage import VERBS, usage

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TEXT = "\n".join([usage([]), *(page.read_text() for page in PAGES)])
COMMANDS = [shlex.split(line, comments=True) for line in re.findall(r"^ +(?:-m )?vidtune (.*)$", TEXT, re.MULTILINE)]


@pytest.mark.parametrize("words", [words for words in COMMANDS if words[:1] != ["export"]], ids=" ".join)
def test_a_documented_command_composes(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("clips", "raw", "encoded", "data/webvid"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "clips" / "metadata.csv").touch()
    folders = [ROOT / words[words.index("--config-dir") + 1]] if "--config-dir" in words else []
    overrides = [word.partition(",")[0] if "-m" in words else word for word in words if "=" in word]
    assert not words or "=" in words[0] or words[0].startswith("-") or words[0] in VERBS
    assert vidtune.compose(*overrides, config_dirs=folders).model.adapter


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
