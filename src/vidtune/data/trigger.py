"""Puts the trigger word, `data.trigger`, into captions and sample prompts."""

import re

from vidtune.config.schema import DataConfig
from vidtune.config.validate_data import datasets, prior_flags

# ai-toolkit's captions mark the place of the trigger word with one of these.
PLACEHOLDER = re.compile(r"\[(?:trigger|name)\]", re.IGNORECASE)


def trigger_words(data: DataConfig) -> list[str]:
    """Return the trigger words of a run's datasets, without repeats. Each entry of `data.mix` may have its own.

    That of a regularization set names a class, such as "dog", and does not count.
    """
    entries = zip(datasets(data), prior_flags(data), strict=True)
    words = ((dataset.trigger or "").strip() for (dataset, _), is_prior in entries if not is_prior)
    return list(dict.fromkeys(filter(None, words)))


def with_trigger(text: str, trigger: str | None) -> str:
    """Return a prompt with the trigger word in place of `[trigger]`, or in front of it if it has neither."""
    word = (trigger or "").strip()
    if not word:
        return text
    filled = PLACEHOLDER.sub(lambda _: word, text)
    if filled != text or re.search(rf"(?<![^\W_]){re.escape(word)}(?![^\W_])", text):
        return filled
    return starting_with(text, word)


def starting_with(caption: str, word: str) -> str:
    """Return the caption with `word` in front, unless it starts with that word already."""
    next_character = caption[len(word) : len(word) + 1]
    if caption.startswith(word) and not next_character.isalnum():
        return caption
    return f"{word} {caption}".strip()
