"""An OpenAI-compatible server on loopback, whose answers a test writes."""

import contextlib
import json
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Raw:
    status: int
    body: object = ""
    """Text, bytes, JSON, or an iterator of bytes, which are sent as they come."""
    headers: dict = field(default_factory=dict)


def said(content, finish_reason="stop", **fields):
    message = {"role": "assistant", "content": content, **fields}
    return Raw(200, {"choices": [{"index": 0, "message": message, "finish_reason": finish_reason}]})


class MockApi(ThreadingHTTPServer):
    """`answer` takes a request's body, and gives text or a `Raw`."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.path, self.headers = "/v1/chat/completions", None
        self.answer = lambda body: "Hello."
        self.bodies, self.keys, self.times = [], [], []
        self.lock, self.open, self.most_open = threading.Lock(), 0, 0

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def in_turn(self, *answers):
        """The last is repeated."""
        self.answer = lambda _: answers[min(len(self.bodies), len(answers)) - 1]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.bodies.append(body)
            server.headers = self.headers
            server.keys.append(self.headers["Authorization"])
            server.times.append(time.monotonic())
            server.open += 1
            server.most_open = max(server.most_open, server.open)
        answer = server.answer(body) if self.path == server.path else Raw(404)
        with server.lock:
            server.open -= 1
        answer = answer if isinstance(answer, Raw) else said(answer)
        chunks, length = answer.body, {}
        if not isinstance(chunks, Iterator):
            payload = chunks if isinstance(chunks, str | bytes) else json.dumps(chunks)
            chunks = [payload.encode() if isinstance(payload, str) else payload]
            length = {"Content-Length": len(chunks[0])}
        with contextlib.suppress(ConnectionError):
            self.send_response(answer.status)
            for name, value in (length | answer.headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            for chunk in chunks:
                self.wfile.write(chunk)

    def log_message(self, *_):
        pass
