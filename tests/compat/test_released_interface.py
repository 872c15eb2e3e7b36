"""The released names, signatures, config keys, presets, verbs and flags are all still there, and mean the same.

Additions pass if code written for the release is not affected by them. Never edit this file or released/ to make a
removal or a change pass.
"""

import argparse
import dataclasses
import importlib.metadata
import inspect
import json
import pkgutil
import sys
from pathlib import Path
from unittest import mock

import pytest

import vidtune
from released_support import RELEASED

POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
REQUIRED = "(required)"


def pinned(name):
    return json.loads((RELEASED / f"{name}.json").read_text(encoding="utf-8"))


def plain(value):
    """The value as JSON would give it back."""
    return json.loads(json.dumps(value, default=repr))


def parameters_of(function):
    """The name, kind and default of each parameter. Annotations are left out, since they name inner modules."""
    return [
        [one.name, one.kind.name, REQUIRED if one.default is one.empty else repr(one.default)]
        for one in inspect.signature(function).parameters.values()
    ]


def describe_member(owner, name):
    member = inspect.getattr_static(owner, name)
    if isinstance(member, classmethod | staticmethod) or inspect.isfunction(member):
        return {"kind": type(member).__name__, "parameters": parameters_of(getattr(owner, name))}
    if hasattr(member, "__get__"):
        return {"kind": "property"}
    return {"kind": "value", "value": plain(member)}


def describe(thing):
    if not inspect.isclass(thing):
        return {"parameters": parameters_of(thing)}
    own = [base for base in thing.__mro__ if base.__module__.partition(".")[0] == "vidtune"]
    names = sorted({name for base in own for name in vars(base) if not name.startswith("_")})
    record = dataclasses.is_dataclass(thing)
    return {
        "parameters": [] if issubclass(thing, Exception) else parameters_of(thing),
        "bases": [base.__name__ for base in thing.__mro__[1:] if base not in own or base.__name__ in vidtune.__all__],
        "abstract": sorted(getattr(thing, "__abstractmethods__", ())),
        "frozen": thing.__dataclass_params__.frozen if record else None,
        "fields": [field.name for field in dataclasses.fields(thing)] if record else [],
        "tuple_fields": list(getattr(thing, "_fields", ())),
        "annotated": sorted({name for base in own for name in inspect.get_annotations(base) if name[0] != "_"}),
        "members": {name: describe_member(thing, name) for name in names},
    }


def assert_same_calls(found, released, where):
    """Every call that the released parameters accept must still be accepted, and mean the same."""
    positional = [one for one in released if one[1] in POSITIONAL]
    assert found[: len(positional)] == positional, where
    assert [one for one in released if one not in found] == [], where
    added = [one for one in found if one not in released]
    assert [name for name, kind, default in added if default == REQUIRED and not kind.startswith("VAR_")] == [], where
    if any(kind == "VAR_POSITIONAL" for _, kind, _ in released):
        assert [name for name, kind, _ in added if kind in POSITIONAL] == [], where


@pytest.mark.parametrize("name", pinned("api"))
def test_a_public_name_keeps_its_signature_and_members(name):
    assert name in vidtune.__all__
    released, found = pinned("api")[name], describe(getattr(vidtune, name))
    assert_same_calls(found["parameters"], released["parameters"], name)
    if "members" not in released:
        return
    # A new abstract method would break every subclass, and a new field of a tuple every unpacking.
    for aspect in ("abstract", "frozen", "tuple_fields"):
        assert found[aspect] == released[aspect], aspect
    for aspect in ("bases", "fields", "members"):
        assert set(released[aspect]) <= set(found[aspect]), aspect
    assert set(released["annotated"]) <= {*found["annotated"], *found["members"]}
    for member, was in released["members"].items():
        now = found["members"][member]
        assert (now["kind"], now.get("value")) == (was["kind"], was.get("value")), member
        assert_same_calls(now.get("parameters", []), was.get("parameters", []), member)


@pytest.mark.parametrize("path", pinned("adapters"))
def test_an_adapter_keeps_its_stored_path_and_its_options(path):
    adapter = pkgutil.resolve_name(path)
    assert issubclass(adapter, vidtune.Adapter)
    assert f"{adapter.__module__}.{adapter.__qualname__}" == path
    assert_same_calls(parameters_of(adapter), pinned("adapters")[path], path)


def test_the_launcher_keeps_its_stored_path():
    from hydra.plugins.launcher import Launcher

    launcher = pkgutil.resolve_name("hydra_plugins.vidtune_parallel.ParallelLauncher")
    assert issubclass(launcher, Launcher)
    assert launcher(gpus=None, max_jobs=2)


def test_a_plugin_is_found_through_the_released_entry_point(tmp_path, monkeypatch):
    files = {
        "released_plugin/__init__.py": "",
        "released_plugin/experiment/from_plugin.yaml": "# @package _global_\ntrain: {steps: 77}\n",
        "released_plugin-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: released-plugin\nVersion: 1\n",
        "released_plugin-1.dist-info/entry_points.txt": "[vidtune.plugins]\nreleased = released_plugin\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text, encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    assert vidtune.compose("experiment=from_plugin").train.steps == 77


def values_of(node, prefix=""):
    """The value of each dotted key, with the working directory written as a dot."""
    if not dataclasses.is_dataclass(node):
        return {prefix[:-1]: node.replace(str(Path.cwd()), ".") if isinstance(node, str) else plain(node)}
    children = (values_of(getattr(node, field.name), f"{prefix}{field.name}.") for field in dataclasses.fields(node))
    return {key: value for child in children for key, value in child.items()}


def assert_values(config, released):
    found = values_of(config)
    for key, value in released.items():
        now = found[key]
        # Tables such as model.options may gain entries. The cache keys are pinned separately.
        assert ({name: now[name] for name in value} if isinstance(value, dict) else now) == value, key


@pytest.fixture
def _known_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VIDTUNE_CACHE", str(tmp_path / "cache"))
    (tmp_path / "clips").mkdir()


@pytest.mark.usefixtures("_known_folders")
def test_every_config_key_keeps_its_default():
    config = vidtune.compose()
    assert_values(config, pinned("config")["composed"])
    # These are the values of the keys that a stored config.yaml or an outside preset leaves out.
    assert_values(type(config)(), pinned("config")["schema"])


@pytest.mark.slow
@pytest.mark.usefixtures("_known_folders")
@pytest.mark.parametrize("group", pinned("config")["presets"])
def test_every_preset_keeps_its_values(group):
    released = pinned("config")
    for preset in released["presets"][group].values():
        assert_values(vidtune.compose(*preset["overrides"]), released["composed"] | preset["changes"])


def flags_of(verb):
    """The flags of a verb by spelling, and its positional arguments by place, as the installed command parses them."""

    class Reached(BaseException):
        pass

    def stop(parser, *_):
        raise Reached(parser)

    (command,) = importlib.metadata.entry_points(group="console_scripts", name="vidtune")
    with (
        mock.patch.object(sys, "argv", ["vidtune", verb]),
        mock.patch.multiple(argparse.ArgumentParser, parse_args=stop, parse_intermixed_args=stop),
        pytest.raises(Reached) as reached,
    ):
        command.load()()
    actions = reached.value.args[0]._actions
    positional = [action for action in actions if not action.option_strings]
    return {
        spelling: {
            "action": type(action).__name__,
            "number": action.type.__name__ if action.type in (int, float) else None,
            "required": action.required and action.nargs != "*",
            "choices": list(action.choices or ()),
            **{name: plain(getattr(action, name)) for name in ("nargs", "const", "default")},
        }
        for action in actions
        for spelling in action.option_strings or [f"argument {positional.index(action)}"]
    }


@pytest.mark.parametrize("verb", pinned("verbs"))
def test_a_verb_keeps_its_flags(verb):
    released, found = pinned("verbs")[verb], flags_of(verb)
    for spelling, was in released.items():
        now = found.pop(spelling)
        choices, accepted = was.pop("choices"), now.pop("choices")
        assert not accepted or (choices and set(choices) <= set(accepted)), spelling
        assert now == was, spelling
    assert [spelling for spelling, added in found.items() if added["required"]] == []
