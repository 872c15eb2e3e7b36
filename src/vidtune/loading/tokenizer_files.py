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


def has_users_tokenizer(parts: Parts) -> bool:
    """Return whether the tokenizer of `parts` comes from one of the user's files."""
    return isinstance(parts, ReplacedTokenizer) or (isinstance(parts, PartsView) and has_users_tokenizer(parts.base))


class ReplacedTokenizer(PartsView):
    """The components of `base`, with the tokenizer read from a folder or from a text encoder's file."""

    def __init__(self, base: Parts, source: Path | WeightFile) -> None:
        super().__init__(base)
        if isinstance(source, Path) and not holds_tokenizer(source):
            raise UserError(f"{source} is not a tokenizer. Give a folder with one of {', '.join(_VOCABULARIES)}.")
        self._source = source
        self.is_stock = False
        self.notes.append(f"The tokenizer is read from {source if isinstance(source, Path) else source.path}.")

    def identity(self, name: str, digest: Callable[[Path], str]) -> object:
        """Identify the tokenizer by the contents of its files."""
        if name != TOKENIZER:
            return super().identity(name, digest)
        if isinstance(self._source, WeightFile):
            return [digest(path) for path in self._source.files]
        return [digest(path) for path in sorted(self._source.iterdir()) if path.suffix in _TOKENIZER_SUFFIXES]

    def place(self, name: str, folder: Path) -> None:
        """Save the tokenizer as transformers does."""
        if name == TOKENIZER:
            self.load(name).save_pretrained(folder)
        else:
            super().place(name, folder)

    def _load_processor(self, name: str) -> Any:
        if name != TOKENIZER:
            return super()._load_processor(name)
        if isinstance(self._source, Path):
            return self.part_class(name).from_pretrained(self._source)
        with tempfile.TemporaryDirectory() as folder:
            (Path(folder) / "spiece.model").write_bytes(self._source[EMBEDDED_VOCABULARY].numpy().tobytes())
            # UMT5's sentinel tokens are in its SentencePiece file, so none are to be added.
            return self.part_class(name).from_pretrained(folder, extra_ids=0)
