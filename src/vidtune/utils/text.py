"""Decodes the text files that users give: captions, manifests and prompts. No encoding is ever guessed."""

import codecs
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from vidtune.errors import UserError

# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_BLOCK_BYTES = 2**22


class EncodingNotSet(UserError):
    """Raised for a file that is not Unicode while `data.encoding` is null.

    It must stop the job, and not just skip a clip. Otherwise setting the key later would change the order of the data.
    """


@dataclass(frozen=True)
class Decoder:
    """Decodes UTF-8 and text with a byte-order mark as such, and any other text in `code_page` (`data.encoding`)."""

    code_page: str | None

    def read(self, path: Path) -> str:
        """Return the text of a file, as `decode` does."""
        try:
            return self.decode(path.read_bytes(), str(path))
        except OSError as error:
            raise UserError(f"{path} cannot be read: {error.strerror}.") from error

    def decode(self, raw: bytes, name: str) -> str:
        """Return the text in `raw`, with Unix line endings. `name` is what messages call the file.

        Raises `EncodingNotSet` if a code page is needed and none is set, and `UserError` if the text is not in it.
        """
        encoding = self._encoding(raw, [raw], name)
        try:
            text = raw.decode(encoding)
        except UnicodeError as error:
            raise UserError(
                f"{name} is not {encoding} text. Save it as UTF-8, or set data.encoding to its code page."
            ) from error
        if "\0" in text:
            raise UserError(f"{name} has zero bytes when read as {encoding}. Save it as UTF-8, or set data.encoding.")
        # Joining files leaves their byte-order marks in the middle, and DOS ends a file with Ctrl-Z.
        return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")

    def encoding_of(self, path: Path) -> str:
        """Return the encoding in which `read` would decode a file, without holding the whole file in memory."""
        with path.open("rb") as file:
            return self._encoding(file.peek(), iter(partial(file.read, _BLOCK_BYTES), b""), str(path))

    def _encoding(self, start: bytes, blocks: Iterable[bytes], name: str) -> str:
        for mark, encoding in _BYTE_ORDER_MARKS.items():
            if start.startswith(mark):
                return encoding
        # UTF-16 without a mark can be valid UTF-8 too, but no UTF-8 text starts with a zero byte beside a letter.
        if b"\0" not in start[:2] and _is_utf8(blocks):
            return "utf-8"
        if self.code_page is None:
            raise EncodingNotSet(
                f"{name} is not UTF-8 text. Save it as UTF-8, or set data.encoding to its code page, such as cp1252 "
                "(Western European), cp1251, gbk, shift_jis or utf-16-le.\n"
                "A run that has begun can take that key and go on."
            )
        return self.code_page


def _is_utf8(blocks: Iterable[bytes]) -> bool:
    try:
        for _ in codecs.iterdecode(blocks, "utf-8"):
            pass
    except UnicodeDecodeError:
        return False
    return True
