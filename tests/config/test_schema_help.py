"""Every key of the schema has help that stands alone, and an example that works."""

import re

import pytest

from vidtune.config.mistakes import check_ranges
from vidtune.config.overrides import parse_override
from vidtune.config.schema import KEYS, SECTIONS, Config
from vidtune.config.search import group_options
from vidtune.config.values import from_values


def test_no_key_lacks_help():
    for key, spec in KEYS.items():
        assert len(spec.help.split()) >= 5 and spec.help[0].isupper() and spec.help.endswith("."), key
        # A bar would end the cell in docs/reference.md.
        assert "|" not in spec.help and "\n" not in spec.help, key
    assert len({spec.help for spec in KEYS.values()}) == len(KEYS)


def test_help_names_only_keys_and_options_that_exist():
    text = " ".join(spec.help for spec in KEYS.values())
    keys = {name for name in re.findall(r"`(\w+\.\w+)[`=]", text) if name.partition(".")[0] in SECTIONS}
    assert len(keys) > 15 and keys <= set(KEYS)
    groups = group_options()
    options = re.findall(r"`(\w+)=(\w+)`", text)
    assert len(options) > 10 and [pair for pair in options if pair[1] not in groups[pair[0]]] == []


@pytest.mark.parametrize(
    ("term", "key"),
    [
        ("gradient checkpointing", "memory.checkpointing"),
        ("block swap", "memory.stream_frozen"),
        ("cpu offload", "memory.offload_activations"),
        ("cpu offload", "strategy.offload"),
        ("gradient accumulation", "train.batch_size"),
        ("mfu", "memory.plan"),
        ("learning rate", "optim.lr"),
    ],
)
def test_a_search_for_the_usual_term_finds_the_key(term, key):
    assert term in KEYS[key].help.lower()


def test_every_example_has_its_key_s_type_and_range():
    values = {}
    for key, spec in KEYS.items():
        *sections, leaf = key.split(".")
        section = values
        for name in sections:
            section = section.setdefault(name, {})
        section[leaf] = parse_override(f"{key}={spec.example}").value()
    config = from_values(values)
    check_ranges(config)
    assert (config.optim.lr, config.data.size) == (2e-4, [480, 832])


def test_configs_do_not_share_their_default_lists_and_tables():
    changed = Config()
    changed.optim.betas[0] = 0.5
    changed.model.options["expert"] = "low_noise"
    assert (Config().optim.betas, Config().model.options) == ([0.9, 0.999], {})
