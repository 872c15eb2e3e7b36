"""A wrong key suggests the right one, wherever it is written."""

import random
import re
import string
from collections import Counter
from pathlib import Path

import pytest

import vidtune
from vidtune.config.other_trainers import EQUIVALENTS
from vidtune.config.schema import KEYS, SECTIONS
from vidtune.config.search import group_options
from vidtune.config.suggestions import suggest_key

MIGRATING = Path(__file__).parents[2] / "docs" / "migrating.md"


def guess(name):
    suggestion = suggest_key(name)
    return suggestion and suggestion.key


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("learning_rate", "optim.lr"),
        ("optim.learning_rate", "optim.lr"),
        ("train.learning_rate", "optim.lr"),
        ("optimizer.lr", "optim.lr"),
        ("learning-rate", "optim.lr"),
        ("learningRate", "optim.lr"),
        ("learnig_rate", "optim.lr"),
        ("gradient_checkpointing", "memory.checkpointing"),
        ("model.gradient_checkpointing", "memory.checkpointing"),
        ("enable_activation_checkpointing", "memory.checkpointing"),
        ("blocks_to_swap", "memory.stream_frozen"),
        ("num_blocks_to_swap", "memory.stream_frozen"),
        ("lora_rank", "select.rank"),
        ("lora.dim", "select.rank"),
        ("max_train_steps", "train.steps"),
        ("trainer.max_epochs", "train.epochs"),
        ("gradient_accumulation_steps", "train.batch_size"),
        ("grad_accum_steps", "train.batch_size"),
        ("per_device_train_batch_size", "train.micro_batch"),
        ("train.mixed_precision", "precision"),
        ("train.precision", "precision"),
        ("checkpoints.interval", "checkpoint.every_steps"),
        ("data.seed", "train.seed"),
        ("val.seed", "validation.seed"),
    ],
)
def test_another_name_for_a_setting_suggests_it(name, key):
    for prefix in ("", "+", "++", "--"):
        with pytest.raises(vidtune.UserError, match=rf"Did you mean {re.escape(key)}\?"):
            vidtune.compose(f"{prefix}{name}=1")


@pytest.mark.parametrize("name", ["banana", "data.colour", "label_smoothing", "clip_skip", "dataloader_num_workers"])
def test_a_setting_that_vidtune_lacks_gets_no_guess(name):
    with pytest.raises(vidtune.UserError, match="not a config key") as refusal:
        vidtune.compose(f"{name}=1")
    assert "Did you mean" not in str(refusal.value)


def test_a_typo_in_any_key_suggests_that_key():
    generator = random.Random(0)
    for key in KEYS:
        place = generator.randrange(len(key) - 1)
        head, (first, second), tail = key[:place], key[place : place + 2], key[place + 2 :]
        letter = generator.choice(string.ascii_lowercase)
        typo = head + generator.choice([second, letter + first + second, letter + second, second + first]) + tail
        # data.machine and data.machines are a typo apart from each other.
        assert guess(typo).removesuffix("s") == key.removesuffix("s"), typo


def test_a_key_without_its_section_or_in_a_wrong_one_is_found():
    leaves = Counter(key.rpartition(".")[2] for key in KEYS)
    # Other trainers use these words for settings of their own.
    taken = {*SECTIONS, *(name for equivalent in EQUIVALENTS for name in equivalent.names.split())}
    unique = [key for key in KEYS if leaves[key.rpartition(".")[2]] == 1 and key.rpartition(".")[2] not in taken]
    assert len(unique) > 90
    for key in unique:
        leaf = key.rpartition(".")[2]
        assert (guess(leaf), guess(f"guards.{leaf}")) == (key, key)


def test_the_table_of_other_names_is_consistent():
    names = Counter(name for equivalent in EQUIVALENTS for name in equivalent.names.split())
    assert [name for name, count in names.items() if count > 1] == []
    for equivalent in EQUIVALENTS:
        assert equivalent.key in KEYS or (equivalent.note and equivalent.key in (None, *group_options())), equivalent


def test_a_flag_on_the_migration_page_suggests_the_key_that_its_row_names():
    checked = 0
    for flags, equivalent in re.findall(r"^\| (`--.*?) \| (.*) \|$", MIGRATING.read_text(), re.MULTILINE):
        if equivalent.startswith(("None", "Not needed", "`vidtune ")):
            continue
        for flag in re.findall(r"`(--\w+)", flags):
            key = guess(flag)
            if key is None or key in SECTIONS:
                continue
            # Some rows give only a group's option, such as `data=manifest`, or a related key.
            assert re.search(rf"`\"?{key.partition('.')[0]}[.=]", equivalent), (flag, key)
            checked += key in equivalent
    assert checked > 90
