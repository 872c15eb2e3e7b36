"""Captions through a server that has OpenAI's chat API, such as vLLM, Ollama or a hosted service."""

import base64
import io
import os
from typing import Any
from urllib.parse import unquote, urlsplit

import requests
from PIL import Image
from requests.adapters import HTTPAdapter
from urllib3.util import Retry

from vidtune.config.redaction import without_secrets
from vidtune.errors import UserError
from vidtune.preparation.captions import MAX_CAPTION_TOKENS, Message, NoCaption, Reply

# OPENAI_API_KEY is not read, because it would then be sent to whichever server is named.
KEY_VARIABLE = "VIDTUNE_CAPTIONER_KEY"
_TIMEOUT_SECONDS = (10, 300)  # To connect, and to answer.
_RETRY = Retry(
    total=5,
    connect=1,
    read=1,
    backoff_factor=1,
    status_forcelist=(429, 500, 502, 503, 504),
    allowed_methods=None,
    raise_on_status=False,
)
# With these, a server refuses one request's content.
_REFUSED_CONTENT = (400, 413, 422)


class EndpointCaptioner:
    """A model on the server at `url`, which usually ends in /v1. If `model` is None, the server must have only one."""

    threads = 4

    def __init__(self, url: str, model: str | None) -> None:
        try:
            self._url = urlsplit(url)
        except ValueError as error:
            raise UserError(f"--captioner {without_secrets(url)} is not a valid URL.") from error
        self._shown = without_secrets(url)
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{KEY_VARIABLE} holds characters that no key has. Set it to the key alone.")
        self._limit_field = "max_tokens"
        self.name = model or self._only_model()

    def reply(self, message: Message) -> Reply:
        """Send a message, with its pictures as JPEGs in the request, so that the server needs no access to files."""
        limit_field = self._limit_field
        messages = [{"role": "user", "content": [_content(part) for part in message]}]
        body = {"model": self.name, "messages": messages, limit_field: MAX_CAPTION_TOKENS}
        response = self._request("chat/completions", body)
        if response.status_code in _REFUSED_CONTENT:
            # OpenAI's newer models take only this name for the limit, and many other servers only the old one.
            if limit_field == "max_tokens" and "max_completion_tokens" in response.text:
                self._limit_field = "max_completion_tokens"
                return self.reply(message)
            raise NoCaption(self._describe(response))
        try:
            choice = self._answer(response)["choices"][0]
            return Reply((choice["message"]["content"] or "").strip(), choice.get("finish_reason") == "length")
        except (LookupError, TypeError, AttributeError) as error:
            raise self._unknown_api() from error

    def _only_model(self) -> str:
        try:
            names = [str(model["id"]) for model in self._answer(self._request("models"))["data"]]
        except (LookupError, TypeError) as error:
            raise self._unknown_api() from error
        if len(names) != 1:
            examples = f", such as {', '.join(names[:5])}" if names else ""
            raise UserError(f"{self._shown} has {len(names)} models{examples}. Choose one with --captioner-model.")
        return names[0]

    def _request(self, route: str, body: dict[str, Any] | None = None) -> requests.Response:
        base = self._url.path.rstrip("/").removesuffix("/chat/completions")
        try:
            with requests.Session() as session:
                session.mount(f"{self._url.scheme}://", HTTPAdapter(max_retries=_RETRY))
                return session.request(
                    "POST" if body else "GET",
                    self._url._replace(path=f"{base}/{route}").geturl(),
                    json=body,
                    headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
                    timeout=_TIMEOUT_SECONDS,
                    allow_redirects=False,  # The footage goes only to the server that the user named.
                )
        except requests.RequestException as error:
            # The exception's own text has the whole URL, which may hold a password.
            raise UserError(
                f"{self._shown} did not answer ({type(error).__name__}). Check --captioner, and that the server runs."
            ) from None

    def _answer(self, response: requests.Response) -> Any:
        if response.status_code in (401, 403):
            raise UserError(f"{self._describe(response)}.\nSet {KEY_VARIABLE} to a key that it accepts.")
        if response.status_code != 200:
            raise UserError(
                f"{self._describe(response)}.\nCheck --captioner, which usually ends in /v1, and --captioner-model. "
                "The same command then goes on from here."
            )
        try:
            return response.json()
        except ValueError as error:
            raise self._unknown_api() from error

    def _describe(self, response: requests.Response) -> str:
        # A server may quote the request, and the URL may hold a key too. Short values, such as a version, are none.
        in_url = [self._url.password or "", *(part.partition("=")[2] for part in self._url.query.split("&"))]
        text = response.text
        for secret in [self._key, *(form for value in in_url if len(value) >= 6 for form in (value, unquote(value)))]:
            text = text.replace(secret, "KEY") if secret else text
        return f"{self._shown} answered with status {response.status_code} ({' '.join(text.split())[:300]})"

    def _unknown_api(self) -> UserError:
        return UserError(f"{self._shown} does not answer as OpenAI's API does. Such an address usually ends in /v1.")


def _content(part: str | Image.Image) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    file = io.BytesIO()
    part.save(file, "JPEG", quality=90)
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
