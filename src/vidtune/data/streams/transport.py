"""Opens a shard. webdataset's own opener is not used, since it runs shell commands for some addresses."""

import io
import time
from pathlib import Path
from typing import Any, BinaryIO

import requests
import urllib3

from vidtune.config.data import is_url
from vidtune.data.sources.shards import shown
from vidtune.errors import UserError

_TIMEOUT_SECONDS = 60
_FIRST_WAIT_SECONDS = 0.25
_LONGEST_WAIT_SECONDS = 30
_PASSING = (408, 429, 500, 502, 503, 504)
_BLOCK = 2**18


def open_shard(address: str, retries: int) -> BinaryIO:
    if is_url(address):
        return io.BufferedReader(_Download(address, retries), _BLOCK)
    try:
        return Path(address).open("rb")
    except OSError as error:
        raise UserError(f"{address} cannot be read: {error.strerror}. Restore it, or change data.path.") from error


class _Download(io.RawIOBase):
    """Goes on from the byte at which a connection broke, so a failing network never changes what is read."""

    def __init__(self, url: str, retries: int) -> None:
        self._url, self._retries = url, retries
        self._response: requests.Response | None = None
        self._position = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        for attempt in range(self._retries + 1):
            if attempt:
                time.sleep(min(_FIRST_WAIT_SECONDS * 2 ** (attempt - 1), _LONGEST_WAIT_SECONDS))
            try:
                data = self._connected().raw.read1(len(buffer))
            except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
                cause = str(error) if isinstance(error, requests.HTTPError) else type(error).__name__
                self._disconnect()
                continue
            buffer[: len(data)] = data
            self._position += len(data)
            return len(data)
        raise UserError(
            f"{shown(self._url)} failed {self._retries + 1} times in a row ({cause}).\n"
            "Check the server, or raise data.retries."
        )

    def close(self) -> None:
        self._disconnect()
        super().close()

    def _disconnect(self) -> None:
        if self._response is not None:
            self._response.close()
        self._response = None

    def _connected(self) -> requests.Response:
        if self._response is not None:
            return self._response
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={self._position}-"} if self._position else {})
        self._response = response = requests.get(self._url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS)
        if response.status_code in _PASSING:
            raise requests.HTTPError(f"HTTP {response.status_code}")
        if response.status_code == 416 and self._position:  # The break came just after the last byte.
            response.raw = io.BytesIO()
        elif not response.ok:
            raise UserError(f"{shown(self._url)} answered HTTP {response.status_code}. Check data.path.")
        # Not every server takes ranges.
        ahead = self._position if response.status_code == 200 else 0
        while ahead and (passed := len(response.raw.read(min(ahead, _BLOCK)))):
            ahead -= passed
        return response
