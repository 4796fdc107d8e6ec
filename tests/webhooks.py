"""A webhook on this machine."""

import html
import http.server
import json
import threading

import pytest


class Webhook(http.server.ThreadingHTTPServer):
    """Answers with `statuses`, one after another, and then with 200. None never answers."""

    secret = "T000/B000/s3cr3t-of-the-hook"

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/services/{self.secret}"
        self.bodies, self.statuses, self.closing = [], [], threading.Event()

    @property
    def texts(self):
        """The messages that it took, as a reader sees them."""
        return [html.unescape(body["text"]).replace("\u200b", "") for body in self.bodies]


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = self.server.statuses.pop(0) if self.server.statuses else 200
        if status is None:
            self.server.closing.wait()
            return
        if status == 200:
            self.server.bodies.append(body)
        self.send_response(status)
        self.end_headers()

    def log_message(self, *arguments): ...


@pytest.fixture
def webhook():
    with Webhook() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()
