"""Stands before a real S3 server or registry, to count what passes and to inject faults."""

import contextlib
import threading
from collections import namedtuple
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

Exchange = namedtuple("Exchange", "method host path size")


class Proxy(ThreadingHTTPServer):
    """`fault` gets each request, may change it, and names what is to go wrong with it, if anything."""

    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), Handler)
        self.upstream, self.address, self.log = upstream, f"127.0.0.1:{self.server_port}", []
        self.fault = lambda request: None
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.socket.close()

    def handle_error(self, *_):
        """Clients hang up when they have had enough."""

    @contextlib.contextmanager
    def injecting(self, fault):
        self.fault = fault
        try:
            yield
        finally:
            self.fault = lambda request: None

    def seen(self, method, part):
        return [exchange for exchange in self.log if exchange.method == method and part in exchange.path]


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def forward(self):
        request = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.fault(self)
        if isinstance(fault, tuple):
            return self.answer(*fault, b"", 0)
        if fault in ("refuse", "stall"):
            self.close_connection = True
            return fault == "stall" and self.rfile.read(1)

        with contextlib.closing(HTTPConnection(self.server.upstream)) as upstream:
            upstream.request(self.command, self.path, request, dict(self.headers))
            response = upstream.getresponse()
            body = bytearray(response.read())
        self.server.log.append(
            Exchange(self.command, self.headers["Host"], self.path, len(request) + len(body))
        )
        length = len(body)
        if fault == "corrupt":
            body[length // 2] ^= 1
        elif fault == "truncate":
            self.close_connection, body = True, body[: length // 2]
        own = ("content-length", "transfer-encoding", "connection")
        headers = {name: value for name, value in response.getheaders() if name.lower() not in own}
        self.answer(response.status, headers, body, length)

    def answer(self, status, headers, body, length):
        self.send_response_only(status)
        for name, value in {**headers, "Content-Length": length}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_PUT = do_POST = do_DELETE = forward
