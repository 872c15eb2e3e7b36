"""Guesses which config key a user meant, from a typo, a key in the wrong section or another trainer's name for it."""

import difflib
import functools
import math
import re
from collections import Counter
from typing import NamedTuple

from vidtune.config.other_trainers import EQUIVALENTS
from vidtune.config.schema import KEYS, SECTIONS
from vidtune.config.search import group_options
from vidtune.errors import UserError

# Words that mean the same in the name of a setting, under the one that stands for them all.
_SYNONYMS = {
    "validation": "val valid validate eval evaluation",
    "optim": "optimizer optimiser optimization opt adam adamw",
    "train": "training trainer",
    "data": "dataset datasets",
    "checkpoint": "ckpt checkpoints save",
    "logger": "wandb logging log tracker",
    "lora": "adapter network peft",
    "gradient": "grad grads gradients",
    "accumulation": "accum accumulate acc",
    "dir": "directory folder",
    "every": "interval freq frequency",
    "steps": "step iters iterations",
    "attention": "attn",
}
_STANDARD_WORD = {synonym: word for word, synonyms in _SYNONYMS.items() for synonym in synonyms.split()}
_FILLER_WORDS = {"use", "enable", "num", "number", "n", "of", "to", "do"}
# Below this similarity, a guess misleads more often than it helps.
_MIN_SIMILARITY = 0.62
# Two spellings that are this similar count as the same word or name with a typo.
_TYPO_SIMILARITY = 0.8


class Suggestion(NamedTuple):
    """The key, section or group that a user probably meant, or None if vidtune has no such setting."""

    key: str | None
    note: str = ""


def unknown_key(key: str) -> UserError:
    """Return the error for a key that is not in the schema."""
    return UserError(f"{key} is not a config key. {_advice(key)}")


def flag_advice(flag: str) -> str:
    """Say how to write as an override what was given as a flag, such as `--learning_rate=1e-4`."""
    return f"Settings are written as key=value, without dashes. {_advice(flag.partition('=')[0])}"


def example_of(key: str) -> str:
    """Return an override that sets a key to its example, in quotes if the shell needs them."""
    override = f"{key}={KEYS[key].example}"
    return override if re.fullmatch(r"[\w./=-]+", override) else f'"{override}"'


def suggest_key(text: str) -> Suggestion | None:
    """Return what the user most likely meant by the name of a setting, or None if nothing is close."""
    name = _normalize(text)
    section, _, leaf = name.rpartition(".")
    names = _known_names()
    if name in names:
        return names[name]
    if name.replace(".", "_") in names:
        return names[name.replace(".", "_")]

    # A right name in the wrong section comes before a typo, or `data.seed` would be taken for `data.sheet`.
    namesakes = [key for key in KEYS if key.rpartition(".")[2] == leaf]
    for key in namesakes:
        if _word_similarity(_standard(section), key.rpartition(".")[0]):
            return Suggestion(key)
    if not section and len(namesakes) == 1:
        return Suggestion(namesakes[0])
    for known in (*KEYS, *SECTIONS):
        if _one_edit_apart(name, known):
            return names[known]
    for known in names:
        if _words(known) == _words(name):
            return names[known]
    if leaf in names and (leaf not in SECTIONS or leaf in group_options()):
        return names[leaf]
    if len(namesakes) == 1:
        return Suggestion(namesakes[0])
    for key in KEYS:
        # A name of two letters is one edit from too much, unless the edit repeats a letter, as in `lrr`.
        if re.sub(r"(.)\1", r"\1", leaf) == key.rpartition(".")[2]:
            return Suggestion(key)

    best = max(names, key=lambda known: _similarity(name, known))
    return names[best] if _similarity(name, best) >= _MIN_SIMILARITY else None


def _advice(text: str) -> str:
    """Return the sentences that follow the report of an unknown name."""
    suggestion = suggest_key(text)
    if suggestion is None:
        section = text.rpartition(".")[0]
        if section in SECTIONS:
            return _list_keys(section)
        return "`vidtune --cfg job` prints every key."
    if suggestion.key is None:
        return suggestion.note
    lines = [f"Did you mean {suggestion.key}?"]
    if suggestion.note:
        lines.append(suggestion.note)
    elif suggestion.key in KEYS:
        first_sentence = KEYS[suggestion.key].help.partition(". ")[0].removesuffix(".")
        lines.append(f"{first_sentence}. For example: {example_of(suggestion.key)}")
    elif suggestion.key in group_options():
        lines.append(f"Choose one of its options with {suggestion.key}=OPTION. `vidtune --help` lists them.")
    else:
        lines.append(_list_keys(suggestion.key))
    return "\n".join(lines)


def _list_keys(section: str) -> str:
    leaves = [key.removeprefix(f"{section}.") for key in KEYS if key.startswith(f"{section}.")]
    return f"The keys of {section} are: {', '.join(leaves)}."


@functools.cache
def _known_names() -> dict[str, Suggestion]:
    """Return every name that a guess can match: vidtune's own, and then those of other trainers."""
    names = {name: Suggestion(name) for name in (*KEYS, *SECTIONS, *group_options())}
    for key in KEYS:
        names[key.replace(".", "_")] = Suggestion(key)
    for equivalent in EQUIVALENTS:
        for name in equivalent.names.split():
            names[name] = Suggestion(equivalent.key, equivalent.note)
    return names


def _normalize(text: str) -> str:
    """Turn spellings such as `--learning-rate`, `+learningRate` and `optim/lr` into vidtune's style."""
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", text.lstrip("+~-"))
    return snake_case.lower().replace("-", "_").replace("/", ".")


def _standard(word: str) -> str:
    return _STANDARD_WORD.get(word, word)


@functools.cache
def _words(name: str) -> frozenset[str]:
    """Return the words that carry a name's meaning, with each synonym replaced by its standard word."""
    return frozenset(_standard(word) for word in re.split(r"[._]", name) if word and word not in _FILLER_WORDS)


def _similarity(name: str, known: str) -> float:
    """Return a score of about 0 to 1 for how well a known name matches, by its spelling or by its words."""
    if known in SECTIONS or known in _SYNONYMS or known in _STANDARD_WORD:
        # One word as general as `data` is part of too many names to match by anything but its spelling.
        return _spelling_similarity(name, known)
    section, _, leaf = name.rpartition(".")
    known_leaf = known.rpartition(".")[2]
    by_leaf = max(_spelling_similarity(leaf, known_leaf), _word_overlap(leaf, known_leaf))
    by_whole = _spelling_similarity(name, known)
    # A shared section alone says nothing about which of its keys was meant.
    if _coverage(_words(leaf), _words(known)):
        by_whole = max(by_whole, _word_overlap(name, known))
    # People often leave out the section or get it wrong, so the last part may match alone, at a small cost.
    score = max(by_whole, 0.9 * by_leaf)
    suggested_section = (_known_names()[known].key or "").rpartition(".")[0]
    if section and _word_similarity(_standard(section), suggested_section):
        score += 0.05
    return score


def _spelling_similarity(first: str, second: str) -> float:
    """Return the share of characters that two names have in common, or 0 if they differ by more than typos."""
    matcher = difflib.SequenceMatcher(None, first, second)
    if matcher.quick_ratio() < _TYPO_SIMILARITY or matcher.ratio() < _TYPO_SIMILARITY:
        return 0.0
    return matcher.ratio()


def _word_overlap(first: str, second: str) -> float:
    return (_coverage(_words(first), _words(second)) + _coverage(_words(second), _words(first))) / 2


def _coverage(words: frozenset[str], others: frozenset[str]) -> float:
    """Return the share of `words` that are among `others`. A word counts for more the rarer it is."""
    if not words or not others:
        return 0.0
    found = sum(_rarity(word) * max(_word_similarity(word, other) for other in others) for word in sorted(words))
    return found / sum(_rarity(word) for word in sorted(words))


@functools.cache
def _word_similarity(first: str, second: str) -> float:
    """Return 1 for the same word, a little less for a typo or an abbreviation, and otherwise 0."""
    if first == second:
        return 1.0
    shorter, longer = sorted((first, second), key=len)
    if len(longer) >= 4 and _one_edit_apart(first, second):
        return 0.9
    if len(shorter) >= 3 and longer.startswith(shorter):
        return 0.8
    if len(shorter) >= 5 and _spelling_similarity(first, second):
        return 0.8
    return 0.0


def _rarity(word: str) -> float:
    return 1 / math.sqrt(1 + _word_counts()[word])


@functools.cache
def _word_counts() -> Counter[str]:
    """Count the settings in whose names each word occurs."""
    uses = {(word, suggestion.key) for name, suggestion in _known_names().items() for word in _words(name)}
    return Counter(word for word, _ in uses)


def _one_edit_apart(first: str, second: str) -> bool:
    """Whether adding, dropping or changing one character, or swapping two neighbours, turns one text into the other."""
    while first and second and first[0] == second[0]:
        first, second = first[1:], second[1:]
    while first and second and first[-1] == second[-1]:
        first, second = first[:-1], second[:-1]
    return max(len(first), len(second)) == 1 or (len(first) == 2 and first == second[::-1])
