"""Text files as people save them."""

import codecs
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from vidtune.errors import UserError

_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_BLOCK = 2**22
# Western text has an accent here and there. Other scripts come in runs, and Mac Roman's accents are capitals or
# signs in the middle of a word.
_NOT_WESTERN = re.compile(rb"[\x81\x8d\x8f\x90\x9d]|[\xc0-\xff]{4}|[\x80-\xff]{5}|[a-z][\x83\x86-\x8c\x8e\xc0-\xd6]")


class Decoder:
    """Finds each file's encoding, and remembers when that was a guess."""

    def __init__(self, fallback: str | None) -> None:
        self._fallback = fallback
        self._guessed: str | None = None

    def notices(self) -> list[str]:
        guess = f"{self._guessed} is not UTF-8, and was read as Windows-1252. If accents look wrong, set data.encoding."
        return [guess] if self._guessed else []

    def read(self, path: Path) -> str:
        try:
            return self.decode(path.read_bytes(), str(path))
        except OSError as error:
            raise UserError(f"{path} cannot be read: {error.strerror}.") from error

    def decode(self, raw: bytes, name: str) -> str:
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
        """For a file too large to hold."""
        with path.open("rb") as file:
            return self._detect(iter(partial(file.read, _BLOCK), b""), str(path))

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
        # An accented letter beside a character that is whole UTF-8 means that the file is in two encodings.
        if _NOT_WESTERN.search(block) or not mostly_ascii or re.search(rb"\xc3[\xa0-\xbf]|\xe2\x80[\x90-\xa6]", block):
            raise UserError(
                f"{name} is not UTF-8, and its encoding cannot be told. "
                "Save it as UTF-8, or set data.encoding (such as cp1251, gbk or shift_jis)."
            )
        self._guessed = self._guessed or name
        return "cp1252"


def _wide_encoding(start: bytes) -> str | None:
    if marked := next((encoding for mark, encoding in _BOMS.items() if start.startswith(mark)), None):
        return marked
    even, odd = start[0:400:2], start[1:400:2]
    if odd.count(0) > len(odd) / 2 > even.count(0):
        return "utf-16-le"
    return "utf-16-be" if even.count(0) > len(even) / 2 > odd.count(0) else None
