"""A server on the loopback interface that answers as OpenAI's chat API does."""

import base64
import io
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from PIL import Image


def pictures_in(body):
    urls = [part["image_url"]["url"] for part in body["messages"][0]["content"] if part["type"] == "image_url"]
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))) for url in urls]


def completion(text, finish_reason="stop"):
    return 200, {"choices": [{"message": {"content": text}, "finish_reason": finish_reason}]}


def describe(body):
    """A caption that differs from clip to clip."""
    return completion(f"{body['model']} saw {np.mean(pictures_in(body)):.3f}.")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send("/v1/models", lambda: (200, {"data": [{"id": name} for name in self.server.models]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        self._send("/v1/chat/completions", lambda: self.server.answer(body))

    def _send(self, route, answer):
        self.server.keys.append(self.headers["Authorization"])
        status, body = answer() if self.path == route else (404, {"error": f"no route {self.path}"})
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    """Yields the server. A test may set its `models` and `answer`, and read its `url`, `bodies` and `keys`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.models, server.answer, server.bodies, server.keys = ["seer"], describe, [], []
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.handle_error = lambda *_: None  # A client that is killed leaves a broken pipe.
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
