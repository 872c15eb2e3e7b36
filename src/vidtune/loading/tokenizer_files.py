"""Replaces a pipeline's tokenizer with the user's own: a folder, or the vocabulary inside a ComfyUI text encoder."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vidtune.errors import UserError
from vidtune.loading.parts import Parts
from vidtune.loading.view import PartsView
from vidtune.loading.weight_files import WeightFile

TOKENIZER = "tokenizer"
# ComfyUI keeps the SentencePiece file in the text encoder's, as a tensor of bytes with this name.
EMBEDDED_VOCABULARY = "spiece_model"
# Without one of these, transformers would build an empty tokenizer and raise no error.
_VOCABULARIES = ("tokenizer.json", "spiece.model", "vocab.json")
_TOKENIZER_SUFFIXES = (".json", ".model", ".txt", ".jinja")


def holds_tokenizer(folder: Path) -> bool:
    """Return whether `folder` has a tokenizer's vocabulary."""
    return any((folder / name).is_file() for name in _VOCABULARIES)


def is_tokenizer(name: str) -> bool:
    """Return whether a component is a tokenizer. A pipeline with several calls them `tokenizer_2` and so on."""
    return name.startswith(TOKENIZER)


def has_users_tokenizer(parts: Parts, name: str = TOKENIZER) -> bool:
    """Return whether the tokenizer `name` of `parts` comes from one of the user's files."""
    if isinstance(parts, ReplacedTokenizer) and parts.replaced == name:
        return True
    return isinstance(parts, PartsView) and has_users_tokenizer(parts.base, name)


class ReplacedTokenizer(PartsView):
    """The components of `base`, with the tokenizer `replaced` read from a folder or a text encoder's file."""

    def __init__(self, base: Parts, source: Path | WeightFile, replaced: str = TOKENIZER) -> None:
        super().__init__(base)
        if isinstance(source, Path) and not holds_tokenizer(source):
            raise UserError(f"{source} is not a tokenizer. Give a folder with one of {', '.join(_VOCABULARIES)}.")
        self._source = source
        self.replaced = replaced
        self.is_stock = False
        self.notes.append(f"The {replaced} is read from {source if isinstance(source, Path) else source.path}.")

    def identity(self, name: str, digest: Callable[[Path], str]) -> object:
        """Identify the tokenizer by the contents of its files."""
        if name != self.replaced:
            return super().identity(name, digest)
        if isinstance(self._source, WeightFile):
            return [digest(path) for path in self._source.files]
        return [digest(path) for path in sorted(self._source.iterdir()) if path.suffix in _TOKENIZER_SUFFIXES]

    def place(self, name: str, folder: Path) -> None:
        """Save the tokenizer as transformers does."""
        if name == self.replaced:
            self.load(name).save_pretrained(folder)
        else:
            super().place(name, folder)

    def _load_processor(self, name: str) -> Any:
        if name != self.replaced:
            return super()._load_processor(name)
        if isinstance(self._source, Path):
            return self.part_class(name).from_pretrained(self._source)
        with tempfile.TemporaryDirectory() as folder:
            (Path(folder) / "spiece.model").write_bytes(self._source[EMBEDDED_VOCABULARY].numpy().tobytes())
            # UMT5's sentinel tokens are in its SentencePiece file, so none are to be added.
            return self.part_class(name).from_pretrained(folder, extra_ids=0)
