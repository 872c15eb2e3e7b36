"""The page of other trainers' flags names only what exists."""

import re
import shlex

import pytest

from harness import ROOT
from vidtune.config.schema import KEYS
from vidtune.denoiser.selection import resolve_selection

PAGE = (ROOT / "docs" / "migrating.md").read_text()


def test_every_key_and_option_on_the_page_exists():
    keys = set(KEYS)
    sections = "|".join({key.partition(".")[0] for key in keys})
    named = set(re.findall(rf"`\"?((?:{sections})\.(?!sh\b|py\b)\w+)", PAGE))
    assert len(named) > 40 and named <= keys
    options = set(re.findall(r"`(model|select|precision|strategy|data|logger)=(\w+)`", PAGE))
    assert len(options) > 15 and all((ROOT / "conf" / group / f"{name}.yaml").is_file() for group, name in options)


@pytest.mark.parametrize("trainer", ["musubi-tuner", "diffusion-pipe", "DiffSynth-Studio"])
def test_the_patterns_for_a_wan_trainer_give_its_layers(jobs, trainer):
    command = re.search(r"vidtune model=wan.*", PAGE.partition(f"\n## {trainer}\n")[2])[0]
    [patterns] = [word for word in shlex.split(command) if "select.patterns" in word]
    config, adapter = jobs.config("wan_t2v", "select=lora", patterns), jobs.adapter("wan_t2v")
    layers = resolve_selection(config.select, adapter, adapter.parts.empty("transformer")).lora.targets
    names = {adapter.original_name(f"{layer}.").split(".", 2)[2] for layer in layers}
    assert names == {f"{kind}_attn.{name}." for kind in ("self", "cross") for name in "qkvo"} | {"ffn.0.", "ffn.2."}
