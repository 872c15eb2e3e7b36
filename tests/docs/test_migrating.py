"""The page of other trainers' flags names only what exists."""

import re
import shlex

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


def test_the_patterns_for_diffsynth_give_its_layers(jobs):
    [patterns] = [word for word in shlex.split(re.search(r"vidtune model=wan.*", PAGE)[0]) if "select.patterns" in word]
    config, adapter = jobs.config("wan_t2v", "select=lora", patterns), jobs.adapter("wan_t2v")
    layers = resolve_selection(config.select, adapter, adapter.parts.empty("transformer")).lora.targets
    names = {adapter.original_name(f"{layer}.").split(".", 2)[2] for layer in layers}
    assert names == {f"{kind}_attn.{name}." for kind in ("self", "cross") for name in "qkvo"} | {"ffn.0.", "ffn.2."}
