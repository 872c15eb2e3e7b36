"""An error names the key, the value, what is expected and an example, and never quotes OmegaConf or Hydra."""

import random
import re

import pytest

import vidtune
from vidtune.config.mistakes import split_optional
from vidtune.config.overrides import parse_override
from vidtune.config.schema import KEYS
from vidtune.config.values import from_values, read_yaml

FOREIGN_WORDING = re.compile(
    r"ListConfig|DictConfig|AnyNode|NoneType|Integer|Optional|full_key|object_type|subclass|struct\b|[Mm]erg(e|ing) "
    r"(error|override)|[Cc]ould not|Invalid|Interpolation|raised while|viable alternative|Ambiguous|while (pars|scann)"
)
# Values that do not fit each type.
WRONG = {
    bool: ["maybe", "2", "0.5", "[true]", "{a:1}"],
    int: ["many", "1.5", "1e3", "true", "[1]", "{a:1}", "''"],
    float: ["fast", "true", "[1]", "{a:1}", "1e-4x"],
    str: ["[a]", "{a:1}"],
    list: ["512", "480x832", "true", "{a:1}"],
    dict: ["3", "text", "[1]"],
}
GLOBAL = "# @package _global_\n"


def refusal(call, *arguments, **options):
    with pytest.raises(vidtune.UserError) as raised:
        call(*arguments, **options)
    message = str(raised.value)
    assert not FOREIGN_WORDING.search(message) and len(message.splitlines()) <= 4, message
    return message


def nested(key, value):
    for name in reversed(key.split(".")):
        value = {name: value}
    return value


def wrong_values(spec):
    kind, optional = split_optional(spec.type)
    values = list(WRONG[getattr(kind, "__origin__", kind)])
    if kind in (list[int], list[float]):
        values += ["[a,b]", "[null,1]"]
    return values if optional else [*values, "null"]


@pytest.mark.slow
def test_a_wrong_type_for_any_key_is_explained():
    generator = random.Random(0)
    # data.buckets takes any type, and its range refuses the wrong ones.
    for key in (key for key in KEYS if key != "data.buckets"):
        for value in generator.sample(wrong_values(KEYS[key]), 2):
            message = refusal(vidtune.compose, f"{generator.choice(['', '+', '++'])}{key}={value}")
            assert message.startswith(f"{key}={value} must be ") and f"{key}={KEYS[key].example}" in message


@pytest.mark.slow
def test_a_wrong_type_in_plain_values_is_explained():
    generator = random.Random(1)
    for key in generator.sample([key for key in KEYS if key != "data.buckets"], 25):
        value = parse_override(f"{key}={generator.choice(wrong_values(KEYS[key]))}").value()
        message = refusal(from_values, nested(key, value))
        assert message.startswith(f"{key}=") and f"{key}={KEYS[key].example}" in message


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("data.size=512", '[height,width], both above 0). For example: "data.size=[480,832]"'),
        ("data.size=480,832", "data.size=480,832 must be a list"),
        ("data.buckets=512", "data.buckets=512 must be a list or table"),
        ("train.steps=-1", "train.steps=-1 must be above 0. For example: train.steps=2000"),
        ("validation.images=[[a]]", "validation.images=[[a]] must be a list of texts"),
        ("optim.schedule=step", "Choose from: constant, cosine, linear"),
        ("optim=adamw", "whole section. Set a key in it, as in optim.name="),
        ("optim.lr.peak=1", "optim.lr.peak=1 does not fit"),
        ("data.size.x=1", "data.size.x=1 does not fit"),
        ("+optim.lr=1", "write optim.lr=1"),
        ("~optim.lr", "cannot be removed"),
        ("model=null", "model=null is not known. Choose from"),
        ("model@other=svd", "Write model=VALUE"),
        ("train.steps=???", "has no value. Give it one, as in train.steps=2000"),
        ("train.steps=${train.batchsize}", "Did you mean ${train.batch_size}?"),
        ("train.steps=${train.steps}", "refers to itself"),
        ("train.steps=${data.source}", "must be a whole number"),
        ("train.steps=${oc.env:VIDTUNE_UNSET}", "VIDTUNE_UNSET, which is not set"),
        ("train.steps=${eval:1}", "cannot be resolved"),
        ("logger.tags=[a,${b}]", "logger.tags=${b} refers to b"),
        ("data.path='${a'", "malformed ${...}"),
        ("data.path=${a", "never closed"),
        ("data.trigger=${a", "needs inner quotes: \"data.trigger='${a'\""),
        ("data.trigger=a,b", "\"data.trigger='a,b'\""),
        ("validation.prompts=['a", "a bracket or a quote is not closed"),
        ("train.steps=range(1", "not a valid sweep"),
        ("train.steps", "Write key=value"),
        ("=3", "Write key=value"),
        ("hydra.run.dri=here", "Did you mean dir?"),
        ("hydra/launcher=paralel", "Did you mean parallel?"),
    ],
)
def test_a_mistake_in_an_override_is_explained(override, expected):
    assert expected in refusal(vidtune.compose, override)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (GLOBAL + "optim:\n  learning_rate: 1e-4", "Did you mean optim.lr?"),
        (GLOBAL + "optimizer:\n  lr: 1e-4", "optimizer.lr is not a config key. Did you mean optim.lr?"),
        (GLOBAL + "blocks_to_swap: 20", "Did you mean memory.stream_frozen?"),
        (GLOBAL + "data:\n  size: 512", "data.size=512 must be a list"),
        (GLOBAL + "optim.lr: 0.001", "`optim: {lr: 0.001}`"),
        (GLOBAL + "model: svd", "`- override /model: svd`"),
        (GLOBAL + "train:\n  steps: ${oops", "malformed"),
        (GLOBAL + "defaults:\n  - override /model: wan13b", "Did you mean wan1_3b?"),
        (GLOBAL + "defaults:\n  - override /modle: svd", "Did you mean model?"),
        (GLOBAL + "defaults:\n  - /model: svd", "`- override /model: svd`"),
        (GLOBAL + "defaults:\n  - override /model: svd\n  - smoke", "`defaults` list"),
        (GLOBAL + "defaults:\n  - absent", "experiment/absent.yaml, which does not exist"),
        (GLOBAL + "defaults: svd", "must be a list"),
        (GLOBAL + "data:\n  size: [480, 832\ntrain: {}", "line 3 is not valid YAML"),
        (GLOBAL + "train:\n\tsteps: 2", "not with tabs"),
        (GLOBAL + "train: {}\ntrain: {}", "appears twice"),
        ("train:\n  steps: 2", "# @package _global_"),
        ("# @package\ntrain: {}", "# @package _global_"),
        ("- a list", "must hold keys and values"),
        ("# caf\xe9", "not UTF-8"),
    ],
)
def test_a_mistake_in_a_recipe_is_explained_with_its_file(text, expected, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_bytes(text.encode("latin-1"))
    message = refusal(vidtune.compose, "experiment=mine", config_dirs=[tmp_path])
    assert expected in message and "experiment/mine.yaml" in message


def test_the_included_file_that_has_the_mistake_is_named(tmp_path):
    for name, text in {"experiment": GLOBAL + "defaults:\n  - override /model: mine", "model": "pth: here"}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "mine.yaml").write_text(text)
    message = refusal(vidtune.compose, "experiment=mine", config_dirs=[tmp_path])
    assert message.startswith(f"In {tmp_path}/model/mine.yaml: model.pth is not a config key. Did you mean model.path?")


@pytest.mark.parametrize(
    ("text", "expected"), [("train: {steps: many}", "train.steps=many must be"), ("train: [", "line 1 is not valid")]
)
def test_a_mistake_in_a_stored_config_is_explained_with_its_file(text, expected, tmp_path):
    (tmp_path / "config.yaml").write_text(text)
    message = refusal(read_yaml, tmp_path / "config.yaml")
    assert expected in message and "config.yaml" in message


def test_only_bundled_weights_need_no_path():
    assert vidtune.compose().model.path is None
    assert vidtune.compose("model=svd", "model.path=null", "model.weights=random").model.path is None
    assert "model.path is not set" in refusal(vidtune.compose, "model=svd", "model.path=null")
