"""Reads captions and manifests in whichever text encoding they were saved."""

import codecs
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from vidtune.errors import UserError

# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_BLOCK_BYTES = 2**22
# Bytes that are unlikely in Windows-1252. Western text has an accent here and there, whereas other scripts come in
# runs, and Mac Roman's accents would be capitals or signs in the middle of a word.
_NOT_WESTERN = re.compile(rb"[\x81\x8d\x8f\x90\x9d]|[\xc0-\xff]{4}|[\x80-\xff]{5}|[a-z][\x83\x86-\x8c\x8e\xc0-\xd6]")
# Accented letters and punctuation in UTF-8. In a file that is not valid UTF-8, they show that it mixes two encodings.
_UTF8_CHARACTER = re.compile(rb"\xc3[\xa0-\xbf]|\xe2\x80[\x90-\xa6]")


class Decoder:
    """Detects each text file's encoding and decodes it, and remembers whether it had to guess.

    UTF-8, UTF-16 and UTF-32 are detected. Any other file is read as `fallback`, which is `data.encoding`. If that is
    None, the file is read as Windows-1252 if it looks like Western text, and is otherwise refused with `UserError`.
    """

    def __init__(self, fallback: str | None) -> None:
        self._fallback = fallback
        self._first_guessed: str | None = None

    def read(self, path: Path) -> str:
        """Return the text of a file, as `decode` does."""
        try:
            return self.decode(path.read_bytes(), str(path))
        except OSError as error:
            raise UserError(f"{path} cannot be read: {error.strerror}.") from error

    def decode(self, raw: bytes, name: str) -> str:
        """Return the text in `raw`, with Unix line endings. `name` is what messages call the file."""
        encoding = self._detect([raw], name)
        try:
            text = raw.decode(encoding)
        except UnicodeError as error:
            raise UserError(f"{name} is not {encoding} text. Save it as UTF-8, or set data.encoding.") from error
        if "\0" in text:
            raise UserError(f"{name} is not a text file. Save it as UTF-8 text.")
        # Joining files leaves their byte-order marks in the middle, and DOS ends a file with Ctrl-Z.
        return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")

    def encoding_of(self, path: Path) -> str:
        """Return the name of a file's encoding, without holding the whole file in memory."""
        with path.open("rb") as file:
            return self._detect(iter(partial(file.read, _BLOCK_BYTES), b""), str(path))

    def notices(self) -> list[str]:
        """Return a warning about the first file whose encoding was guessed, or nothing if there has been none."""
        if not self._first_guessed:
            return []
        return [
            f"{self._first_guessed} is not UTF-8, and was read as Windows-1252. "
            "If accents look wrong, set data.encoding."
        ]

    def _detect(self, blocks: Iterable[bytes], name: str) -> str:
        utf8 = codecs.getincrementaldecoder("utf-8")()
        block = b""
        try:
            for number, block in enumerate(blocks):
                if number == 0 and (wide := _wide_encoding(block)):
                    return wide
                utf8.decode(block)
            utf8.decode(b"", final=True)
        except UnicodeDecodeError:
            return self._fallback or self._guess(block, name)
        return "utf-8"

    def _guess(self, block: bytes, name: str) -> str:
        mostly_ascii = len(block.decode("ascii", "ignore")) >= 0.7 * len(block)
        if not mostly_ascii or _NOT_WESTERN.search(block) or _UTF8_CHARACTER.search(block):
            raise UserError(
                f"{name} is not UTF-8, and its encoding cannot be told. "
                "Save it as UTF-8, or set data.encoding (such as cp1251, gbk or shift_jis)."
            )
        self._first_guessed = self._first_guessed or name
        return "cp1252"


def _wide_encoding(start: bytes) -> str | None:
    """Return the encoding of a UTF-16 or UTF-32 file from its first bytes, or None if it is neither."""
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if start.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in its ASCII characters, of which every other byte is zero.
    even, odd = start[0:400:2], start[1:400:2]
    if odd.count(0) > len(odd) / 2 > even.count(0):
        return "utf-16-le"
    if even.count(0) > len(even) / 2 > odd.count(0):
        return "utf-16-be"
    return None
