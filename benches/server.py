"""A server of the benchmark's own."""

import contextlib
import json
import math
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from hashlib import sha256
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, cast

PORT = 8080
MIB = 1 << 20


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    began = time.perf_counter()
    outcome = work()
    return time.perf_counter() - began, outcome


class Server:
    def __init__(self, program: str, home: Path, *flags: str, port: int = PORT) -> None:
        # Or writing out the benchmark's own files would be measured too.
        os.sync()
        began = time.perf_counter()
        self.program, self.home, self.local = program, home, threading.local()
        self.tokens: dict[str, str] = {}
        self.port = port
        command = [program, "serve", f"--home={home}", f"--listen=127.0.0.1:{port}", *flags]
        self.process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        while self.process.poll() is None:
            with contextlib.suppress(ConnectionError):
                self.connection.request("GET", "/health")
                self.connection.getresponse().read()
                break
            self.connection.close()
            time.sleep(0.001)
        else:
            sys.exit("the server did not start")
        self.start_seconds = time.perf_counter() - began
        self.key = (home / "secrets/api-key").read_text().strip()

    @property
    def connection(self) -> HTTPConnection:
        """Each thread has its own. The server closes one that has been idle for 75 seconds."""
        if time.monotonic() - getattr(self.local, "last_call", -math.inf) > 60:
            self.local.connection = HTTPConnection("127.0.0.1", self.port)
        self.local.last_call = time.monotonic()
        return cast(HTTPConnection, self.local.connection)

    def request(self, method: str, path: str, body: str | bytes | None, headers: dict[str, str]) -> bytes:
        (connection := self.connection).request(method, path, body, headers)
        response = connection.getresponse()
        reply = response.read()
        assert response.status < 300, reply
        return reply

    def call(self, method: str, path: str, body: object = None) -> Any:
        data = body if isinstance(body, bytes | None) else json.dumps(body)
        return json.loads(self.request(method, path, data, {"X-API-KEY": self.key}) or "null")

    def upload(self, layer: bytes) -> str:
        self.call("PUT", f"/aenv/v1/layers/{(digest := f'sha256:{sha256(layer).hexdigest()}')}", layer)
        return digest

    def run_program(self, sandbox: str, program: str, *arguments: str) -> None:
        """As an SDK does, with no shell and no process on the host."""
        if sandbox not in self.tokens:
            self.tokens[sandbox] = self.call("GET", f"/sandboxes/{sandbox}")["envdAccessToken"]
        message = json.dumps({"process": {"cmd": program, "args": arguments}}).encode()
        headers = {
            "E2b-Sandbox-Id": sandbox,
            "X-Access-Token": self.tokens[sandbox],
            "Authorization": "Basic cm9vdDo=",
            "Content-Type": "application/connect+json",
        }
        reply = self.request("POST", "/process.Process/Start", len(message).to_bytes(5) + message, headers)
        assert b'"exit status 0"' in reply, reply

    def cli(self, *arguments: str) -> str:
        env = {name: value for name, value in os.environ.items() if not name.startswith(("E2B_", "AENV_"))}
        env |= {"AENV_URL": f"http://127.0.0.1:{self.port}", "AENV_API_KEY": self.key}
        return subprocess.check_output(
            [self.program, *arguments], text=True, env=env, stdin=subprocess.DEVNULL
        )

    def create(self, template: str = "base") -> str:
        reply = self.call("POST", "/v2/sandboxes", {"templateID": template, "timeout": 86400})
        self.tokens[reply["sandboxID"]] = reply["envdAccessToken"]
        return str(reply["sandboxID"])

    def act(self, sandbox: str, action: str) -> float:
        """Returns the seconds that it took."""
        return timed(lambda: self.call("POST", f"/sandboxes/{sandbox}/{action}", {"timeout": 86400}))[0]

    def run(self, sandbox: str, script: str) -> None:
        self.run_program(sandbox, "sh", "-ec", script)

    def kill_all(self) -> None:
        while page := self.call("GET", "/v2/sandboxes"):
            for sandbox in page:
                self.call("DELETE", f"/sandboxes/{sandbox['sandboxID']}")

    def settle(self) -> None:
        """Waits for uploads, for the pools to fill, and for kept VMs to end."""
        while (
            self.call("GET", "/aenv/v1/store")["uploadsWaiting"]
            or (node := self.call("GET", "/aenv/v1/node"))["standbysDue"]
            or node["keptVms"]
        ):
            time.sleep(0.05)
        time.sleep(0.4)

    def processes(self) -> Iterator[Path]:
        """In /proc: the supervisor, its worker, its VMMs, its volume server and that one's keeper."""
        family = [Path(f"/proc/{self.process.pid}")]
        for process in family:
            yield process
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                for children in list(process.glob("task/*/children")):
                    with contextlib.suppress(FileNotFoundError):
                        family.extend(Path("/proc", pid) for pid in children.read_text().split())

    def worker(self) -> Path:
        """In /proc: the supervisor's only child."""
        return Path(
            "/proc", Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text().strip()
        )

    def used_bytes(self) -> int:
        """A page counts once, however many of the processes map it. Their page tables count too."""
        used = 0
        for process in self.processes():
            # One that is ending has neither.
            with contextlib.suppress(OSError, IndexError):
                used += bytes_of(process / "smaps_rollup", "Pss") + bytes_of(process / "status", "VmPTE")
        return used

    def cpu_seconds(self) -> float:
        user, system = (self.worker() / "stat").read_text().rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    def peak_mib(self) -> float:
        return bytes_of(self.worker() / "status", "VmHWM") / MIB


def bytes_of(file: Path, field: str) -> int:
    return int(file.read_text().split(f"\n{field}:")[1].split()[0]) << 10


@contextlib.contextmanager
def running(program: str, home: Path, *flags: str, port: int = PORT) -> Iterator[Server]:
    server = Server(program, home, *flags, port=port)
    try:
        yield server
    finally:
        server.process.terminate()
        server.process.wait()


@contextlib.contextmanager
def with_base(program: str, *flags: str) -> Iterator[Server]:
    """In a new home, with the template `base`, which is hot."""
    with tempfile.TemporaryDirectory() as home, running(program, Path(home), *flags) as server:
        try:
            server.cli("pull", f"docker-archive:{os.environ['BASE_IMAGE']}", "--name", "base")
            for _ in range(3):
                server.create()
            server.settle()
            while server.call("GET", "/aenv/v1/node")["vms"] > 3:
                server.settle()
            server.kill_all()
            yield server
        finally:
            server.kill_all()


def compare(name: str, own: float, other: float, unit: str, other_name: str) -> None:
    print(f"{name}: {own:.1f} {unit}, {own / other:.2f} times {other_name} ({other:.1f})", flush=True)
