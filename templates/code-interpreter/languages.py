"""How to talk to each language's process."""

import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import zmq
from context import Cell, Context, Event, error
from jupyter_client.connect import write_connection_file
from jupyter_client.session import Session

# The SDKs' names for media types. Any other goes into `extra`.
FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    "application/vnd.aenv.columns+json": "data",
}


class Python(Context):
    """An IPython kernel, over Jupyter's protocol."""

    language = "python"

    def _launch(self) -> "zmq.Socket[bytes]":
        directory = self._resources.enter_context(tempfile.TemporaryDirectory(prefix="kernel-"))
        self._session = Session()
        self._request: str | None = None
        file, ports = write_connection_file(
            f"{directory}/connection.json", transport="ipc", ip=f"{directory}/socket", key=self._session.key
        )
        self._shell = self._connect(zmq.DEALER, f"{ports['ip']}-{ports['shell_port']}")
        self._iopub = self._connect(zmq.SUB, f"{ports['ip']}-{ports['iopub_port']}")
        self._iopub.subscribe(b"")
        self._spawn([sys.executable, str(Path(__file__).with_name("kernel.py")), "-f", file])
        return self._iopub

    def _connect(self, kind: int, path: str) -> "zmq.Socket[bytes]":
        socket: zmq.Socket[bytes] = self._resources.enter_context(zmq.Context.instance().socket(kind))
        # Past a limit, the kernel would drop results.
        socket.rcvhwm = socket.linger = 0
        socket.connect(f"ipc://{path}")
        return socket

    def _send(self, cell: Cell, changes: dict[str, str | None]) -> None:
        content = {"code": cell.code, "silent": cell.is_silent, "allow_stdin": False, "stop_on_error": False}
        request = self._session.msg(
            "execute_request", content, metadata={"changes": changes, "env": cell.env}
        )
        self._request = request["msg_id"]
        self._session.send(self._shell, request)

    def _receive(self) -> Iterator[Event]:
        # Replies only repeat what is published.
        while self._session.recv(self._shell)[1]:
            pass
        # One at a time, so that a flood of results cannot keep an interrupt away.
        if not (message := self._session.recv(self._iopub)[1]):
            return
        if message["parent_header"].get("msg_id") != self._request:
            return
        kind, content = message["msg_type"], message["content"]
        if kind == "iopub_welcome" or (self._request and content.get("execution_state") == "idle"):
            self._is_busy = False
        elif kind == "execute_input":
            yield {"type": "number_of_executions", "execution_count": content["execution_count"]}
        elif kind in ("execute_result", "display_data", "update_display_data"):
            yield result(content["data"], is_main=kind == "execute_result")
        elif kind == "error":
            yield error(content["ename"], content["evalue"], "\n".join(content["traceback"]))


def result(bundle: dict[str, Any], is_main: bool) -> Event:
    known = {FORMATS[kind]: value for kind, value in bundle.items() if kind in FORMATS}
    extra = {kind: value for kind, value in bundle.items() if kind not in FORMATS}
    return {"type": "result", "is_main_result": is_main, "extra": extra, **known}


class Bash(Context):
    """An interactive shell, the only kind that survives an interrupt. Its prompt reports a cell's status."""

    language = "bash"

    def _launch(self) -> int:
        self._count = 0
        self._script = os.memfd_create("cell")
        self._statuses, report = os.pipe()
        os.set_blocking(self._statuses, False)
        for descriptor in (self._script, self._statuses, report):
            self._resources.callback(os.close, descriptor)
        self._spawn(
            ["bash", "--norc", "--noediting", "+o", "history", "+H", "-i"],
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            pass_fds=(self._script, report, self._outputs[1].writer),
            bufsize=0,
        )
        assert self._process.stdin
        self._input = self._resources.enter_context(self._process.stdin)
        self._type(f"_cell=0; readonly PROMPT_COMMAND='echo $_cell $? >&{report}'")
        return self._statuses

    @staticmethod
    def accepts(variable: str) -> bool:
        return variable.isascii() and variable.isidentifier()

    def _send(self, cell: Cell, changes: dict[str, str | None]) -> None:
        self._count += 1
        script = f"/dev/fd/{self._script}"
        Path(script).write_bytes(cell.code.replace("\r\n", "\n").encode())
        lasting = "".join(
            f"unset {name}; " if value is None else f"export {name}={shlex.quote(value)}; "
            for name, value in changes.items()
            if self.accepts(name)
        )
        own = "".join(f"{name}={shlex.quote(value)} " for name, value in cell.env.items())
        self._type(
            f"_cell={self._count}; {lasting}{own}source {script} </dev/null 2>&{self._outputs[1].writer}"
        )

    def _type(self, line: str) -> None:
        # The shell's exit is noticed elsewhere.
        with suppress(BrokenPipeError):
            self._input.write(os.fsencode(f"{line}\n"))

    def _receive(self) -> Iterator[Event]:
        with suppress(BlockingIOError):
            for line in os.read(self._statuses, 1 << 16).splitlines():
                count, status = map(int, line.split())
                # An interrupt at the prompt repeats an earlier report.
                if count == self._count and self._is_busy:
                    self._is_busy = False
                    yield {"type": "number_of_executions", "execution_count": count}
                    if status:
                        yield error("ExitStatus", str(status))


LANGUAGES: dict[str, type[Context]] = {"python": Python, "bash": Bash}
