"""Storage servers on loopback, for tests and benchmarks: S3, GCS and a proxy that misbehaves."""

import contextlib
import dataclasses
import http.client
import http.server
import os
import re
import socket
import subprocess
import sys
import threading
import time
import urllib.request
import uuid
from unittest import mock
from urllib.parse import unquote, urlsplit

from tests import offline

KEY, SECRET = "AKIATESTONLYKEY00000", "test-only-secret-0123456789abcdef"

# Each prints its port, and ends when its standard input closes, so it cannot outlive its owner.
_MOTO = """
import logging, os, sys
from moto.server import ThreadedMotoServer
logging.getLogger("werkzeug").setLevel(logging.ERROR)
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
os._exit(0)
"""
_GCS = """
import functools, http.server, logging, os, sys, threading
from gcp_storage_emulator.server import RequestHandler
from gcp_storage_emulator.storage import Storage

class Handler(RequestHandler):
    def end_headers(self):
        # Google sends this with every download and TensorStore needs it. The emulator omits it.
        self.send_header("x-goog-generation", "1")
        super().end_headers()

logging.disable()
handler = functools.partial(Handler, Storage(use_memory_fs=True))
http.server.HTTPServer.request_queue_size = 256
server = http.server.HTTPServer(("127.0.0.1", 0), handler)
threading.Thread(target=server.serve_forever, daemon=True).start()
print(server.server_address[1], flush=True)
sys.stdin.read()
os._exit(0)
"""


@contextlib.contextmanager
def _serve(code):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], text=True, **pipes) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


def _send(method, url, body=b"", headers=None):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    opener.open(urllib.request.Request(url, body, headers or {}, method=method)).close()


@contextlib.contextmanager
def _environment(variables):
    """Only these settings: the user's own profiles and proxies must not lead anywhere else."""
    with mock.patch.dict(os.environ):
        for name in list(os.environ):
            if name.startswith(("AWS_", "GOOGLE_")) or name.lower().endswith("_proxy"):
                del os.environ[name]
        os.environ.update(offline.SWITCHES | variables)
        yield


@dataclasses.dataclass
class S3:
    endpoint: str

    def bucket(self):
        """The URL of a new, empty bucket."""
        name = f"bucket-{uuid.uuid4().hex[:10]}"
        _send("PUT", f"{self.endpoint}/{name}")
        return f"s3://{name}"

    def variables(self, endpoint=None):
        """The standard AWS settings for this server, or for a proxy in front of it."""
        return {
            "AWS_ENDPOINT_URL": endpoint or self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }

    def environment(self, endpoint=None):
        """A context in which this process and its children use this server."""
        return _environment(self.variables(endpoint))


@dataclasses.dataclass
class GCS:
    endpoint: str

    def bucket(self):
        name = f"bucket-{uuid.uuid4().hex[:10]}"
        body, kind = f'{{"name": "{name}"}}'.encode(), {"Content-Type": "application/json"}
        _send("POST", f"{self.endpoint}/storage/v1/b?project=test", body, kind)
        return f"gs://{name}"

    def environment(self):
        """TensorStore reads its part of this once, so a process can use only one emulator."""
        return _environment(
            {
                "STORAGE_EMULATOR_HOST": self.endpoint,
                "TENSORSTORE_GCS_HTTP_URL": self.endpoint,
                "GOOGLE_AUTH_TOKEN_FOR_TESTING": "emulator",
            }
        )


@contextlib.contextmanager
def s3_server():
    """moto's S3 server. It accepts any credentials; `Proxy.only_key` does not."""
    with _serve(_MOTO) as endpoint:
        yield S3(endpoint)


@contextlib.contextmanager
def gcs_server():
    with _serve(_GCS) as endpoint:
        yield GCS(endpoint)


@dataclasses.dataclass
class Fault:
    """What happens to matching requests: an HTTP status, or one of these.

    "stall": no answer until the proxy heals. "reset": the connection closes. "lose answer": the
    server acts, and then the connection closes. "flip": one bit of the answer is changed.
    "trickle": the answer comes at one byte every tenth of a second. "cut": the connection closes
    halfway through the answer's body. "garble": the answer is not HTTP.
    """

    action: int | str
    method: str
    path: str
    times: float
    header: str | None
    hit: threading.Event = dataclasses.field(default_factory=threading.Event)
    over: threading.Event = dataclasses.field(default_factory=threading.Event)


class Proxy(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Forward)
        self.upstream = urlsplit(upstream).netloc
        self.endpoint = f"http://127.0.0.1:{self.server_address[1]}"
        self.requests = []
        """(method, path) of everything received."""
        self.only_key = None
        """If set, requests signed with another access key are refused."""
        self.needs_token = False
        """If set, requests without Google's kind of authorization are refused."""
        self._faults = []
        self._lock = threading.Lock()

    def inject(self, action, method=".*", path="", times=float("inf"), header=None):
        """`method` and `path` are regular expressions; the path includes the query.

        With a `header`, only requests that carry it match.
        """
        self._faults.append(fault := Fault(action, method, path, times, header))
        return fault

    def heal(self):
        """End every fault. Stalled requests are dropped."""
        faults, self._faults = self._faults, []
        for fault in faults:
            fault.over.set()

    def start(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    @contextlib.contextmanager
    def refusing(self):
        """A context in which nothing listens on the port, and open connections are dropped."""
        dropping = self.inject("reset")
        self.shutdown()
        self.socket.close()
        self.socket = socket.socket()
        self.server_bind()  # Keeps the port from being given away.
        try:
            yield
        finally:
            dropping.times = 0
            self.server_activate()
            self.start()

    def fault_for(self, method, path, headers):
        with self._lock:
            self.requests.append((method, path))
            for fault in self._faults:
                if (
                    fault.times
                    and re.fullmatch(fault.method, method)
                    and re.search(fault.path, path)
                    and (fault.header is None or fault.header in headers)
                ):
                    fault.times -= 1
                    fault.hit.set()
                    return fault
        return None

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # Clients get killed here.
            super().handle_error(request, client_address)


class _Forward(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        fault = self.server.fault_for(self.command, unquote(self.path), self.headers)
        action = fault.action if fault else None
        key = self.server.only_key
        if key and f"Credential={key}/" not in self.headers.get("Authorization", ""):
            return self.refuse(403, "InvalidAccessKeyId")
        if self.server.needs_token and "Bearer" not in self.headers.get("Authorization", ""):
            return self.refuse(401, "AnonymousCaller")
        if isinstance(action, int):
            return self.refuse(action, {403: "AccessDenied", 503: "SlowDown"}.get(action))
        if action == "stall":
            fault.over.wait()
        if action in ("stall", "reset") or len(body) < length:
            self.close_connection = True
            return None

        with contextlib.closing(http.client.HTTPConnection(self.server.upstream)) as upstream:
            headers = {k: v for k, v in self.headers.items() if k.lower() != "expect"}
            upstream.request(self.command, self.path, body, headers)
            response = upstream.getresponse()
            answer = bytearray(response.read())
        if action in ("lose answer", "garble"):
            self.wfile.write(b"nonsense\r\n\r\n" * (action == "garble"))
            self.close_connection = True
            return None
        if action == "flip" and answer:
            answer[len(answer) // 2] ^= 1
        headers = {k.lower(): v for k, v in response.getheaders()}
        if self.command != "HEAD":
            headers["content-length"] = len(answer)
        for name in ("connection", "transfer-encoding"):
            headers.pop(name, None)
        if action == "cut":
            self.close_connection = True
            del answer[len(answer) // 2 :]
        if action == "trickle":
            self.answer(response.status, headers, b"")
            for byte in answer:
                time.sleep(0.1)
                self.wfile.write(bytes([byte]))
            return None
        return self.answer(response.status, headers, answer)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def refuse(self, status, code):
        code = code or "InternalError"
        body = f"<Error><Code>{code}</Code><Message>{code}, says the proxy</Message></Error>"
        self.answer(status, {"content-length": len(body)}, body.encode())

    def answer(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def faulty_proxy(upstream):
    """A `Proxy` in front of the loopback server at the URL `upstream`."""
    with Proxy(upstream) as proxy:
        proxy.start()
        try:
            yield proxy
        finally:
            proxy.heal()
            proxy.shutdown()
