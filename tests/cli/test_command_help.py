"""Each verb has its own help, and mistakes on the command line are explained before any job starts."""

import argparse
import os
import sys

import pytest

from vidtune.cli import config_verbs, main, run_verbs
from vidtune.cli.help import VERBS


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs the command in this process, in an empty folder, and returns its exit status and its output."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr(config_verbs, "start", lambda *_: pytest.fail("A job started."))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["vidtune", *map(str, arguments)])
        try:
            main()
            status = 0
        except SystemExit as stop:
            status = stop.code
        output = capsys.readouterr()
        return status, output.out + output.err

    return run


def test_the_overview_lists_every_verb(command):
    status, text = command("--help")
    assert status == 0 and all(f"{verb:<12}{verb_help.summary}" in text for verb, verb_help in VERBS.items())


@pytest.mark.parametrize("verb", VERBS)
def test_a_verb_s_help_has_its_description_every_flag_and_an_example(verb, command, monkeypatch):
    parsers = []
    format_help = argparse.ArgumentParser.format_help
    monkeypatch.setattr(
        argparse.ArgumentParser, "format_help", lambda parser: parsers.append(parser) or format_help(parser)
    )
    status, text = command(verb, "--help")
    assert status == 0 and text.startswith(f"usage: vidtune {verb} ")
    assert VERBS[verb].description in " ".join(text.split()) and f"Examples:\n  vidtune {verb} " in text
    [parser] = parsers
    assert [action.dest for action in parser._actions if not action.help] == []
    assert "--json" in text and ("cogvideox5b" in text) == (
        verb not in (*run_verbs.VERBS, "convert", "doctor", "prepare")
    )


def test_help_lists_the_options_in_a_config_dir(command, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "my_model.yaml").touch()
    assert "my_model" in command("plan", "--help", "--config-dir", tmp_path)[1]


@pytest.mark.parametrize(
    ("arguments", "status", "expected"),
    [
        ("--learning_rate 1e-4", 2, "Did you mean optim.lr?"),
        ("train model=svd --learning_rate=1e-4 select=lora", 2, "Did you mean optim.lr?"),
        ("plan --gradient_checkpointing", 2, "Did you mean memory.checkpointing?"),
        ("--optim.lr=1e-4", 2, "without dashes. Did you mean optim.lr?"),
        ("--multi-run", 2, "Did you mean --multirun?"),
        ("-m lora_rank=4,8", 1, "Did you mean select.rank?"),
        ("-m train.steps=10,many", 1, "train.steps=10,many must be a whole number"),
        ("-m train.steps=range(0.5,3)", 1, "must be a whole number"),
        ("-m optim.lr=interval(1e-5,1e-3)", 1, "add hydra/sweeper=optuna"),
        ("-m hydra.run.dir=a,b", 1, "cannot be swept"),
        ("-m optim.lr=1,2 hydra.sweep.dir=${nowhere}", 1, "refers to nowhere"),
        ("hydra.run.dir=${nowhere}", 1, "refers to nowhere"),
        ("--cfg job data.size=512", 1, "data.size=512 must be"),
        ("--cfg job --resolve train.steps=${nowhere}", 1, "refers to nowhere"),
        ("--cfg job optim.lr=1,2", 1, "only one job's config"),
        ("--resolve", 1, "Add --cfg job"),
        ("--info plugin", 1, "Did you mean plugins?"),
    ],
)
def test_a_mistake_is_explained_and_leaves_nothing(arguments, status, expected, command, tmp_path):
    found, text = command(*arguments.split())
    assert found == status and expected in text, text
    assert list((tmp_path / "work").iterdir()) == [] and "HYDRA_FULL_ERROR" not in os.environ


@pytest.mark.parametrize("options", ["smoke,mine", "glob(m*)"])
def test_a_mistake_in_a_swept_recipe_stops_the_sweep_before_it_starts(options, command, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_text("# @package _global_\nmax_train_steps: 10\n")
    status, text = command("-m", "--config-dir", tmp_path, f"experiment={options}")
    assert status == 1 and "mine.yaml: max_train_steps is not a config key. Did you mean train.steps?" in text
    assert list((tmp_path / "work").iterdir()) == []


def test_a_wrong_key_among_a_recipe_s_sweep_parameters_is_explained(command, tmp_path):
    (tmp_path / "experiment").mkdir()
    recipe = "# @package _global_\nhydra:\n  mode: MULTIRUN\n  sweeper:\n    params:\n      learning_rate: 1,2\n"
    (tmp_path / "experiment" / "mine.yaml").write_text(recipe)
    status, text = command("--config-dir", tmp_path, "experiment=mine")
    assert status == 1 and "Did you mean optim.lr?" in text


@pytest.mark.slow
def test_a_swept_value_that_only_hydra_refuses_is_explained(command):
    status, text = command("-m", "+optim.lr=1,2")
    assert status == 1 and text.strip().endswith("Leave out the +, and write optim.lr=1.")


def test_a_swept_recipe_may_configure_the_launcher_that_the_command_chooses(command, tmp_path, monkeypatch):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_text("# @package _global_\nhydra: {launcher: {max_jobs: 2}}\n")
    sweeps = []
    monkeypatch.setattr(config_verbs, "sweep", lambda *arguments: sweeps.append(arguments))
    status, text = command("-m", "--config-dir", tmp_path, "hydra/launcher=parallel", "experiment=smoke,mine")
    assert (status, len(sweeps)) == (0, 1), text
