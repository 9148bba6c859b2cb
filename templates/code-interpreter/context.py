"""A context is one process that runs cells in turn. This is what every language's has in common."""

import asyncio
import codecs
import os
import signal
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import zmq
import zmq.asyncio

Env = dict[str, str]
# One line of the reply to /execute.
Event = dict[str, Any]

CHECK_MILLISECONDS = 200
# One signal can come too early, or be caught.
INTERRUPT_SECONDS = 1


class Ended(Exception):
    """The context's process is gone, and its state with it."""


@dataclass
class Cell:
    code: str
    # For this cell alone.
    env: Env
    reply: Callable[[Event], Awaitable[None]]
    is_abandoned: Callable[[], bool] = lambda: False
    # Neither counted nor remembered.
    is_silent: bool = False


def error(name: str, value: str, traceback: str = "") -> Event:
    return {"type": "error", "name": name, "value": value, "traceback": traceback}


class Output:
    """A pipe from the process. Unlike Jupyter's streams, it keeps `print` and child processes in order."""

    def __init__(self, name: str, resources: ExitStack) -> None:
        self.name = name
        self.reader, self.writer = os.pipe()
        os.set_blocking(self.reader, False)
        resources.callback(os.close, self.reader)
        resources.callback(os.close, self.writer)
        resources.callback(self.keep)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.discard()

    def read(self) -> str:
        """All that the pipe holds."""
        with suppress(BlockingIOError):
            return self._decoder.decode(os.read(self.reader, 1 << 20))
        return ""

    def discard(self) -> None:
        """So that background work does not block between cells."""
        asyncio.get_running_loop().add_reader(self.reader, self.read)

    def keep(self) -> None:
        asyncio.get_running_loop().remove_reader(self.reader)


class Context(ABC):
    language: ClassVar[str]

    def __init__(self, id: str, cwd: Path, sandbox_env: Callable[[], Env]) -> None:
        self.id, self.cwd = id, cwd
        self.ending: str | None = None
        self._sandbox_env, self._known_env = sandbox_env, sandbox_env()
        self._turn = asyncio.Lock()
        # Until the process has started, and then during each cell.
        self._is_busy = True
        with ExitStack() as self._resources:
            self._outputs = Output("stdout", self._resources), Output("stderr", self._resources)
            self._channel = self._launch()
            self._resources = self._resources.pop_all()

    @staticmethod
    def accepts(variable: str) -> bool:
        return bool(variable) and "=" not in variable

    @abstractmethod
    def _launch(self) -> "int | zmq.Socket[bytes]":
        """Calls `_spawn`, and returns what is readable when `_receive` has work."""

    @abstractmethod
    def _send(self, cell: Cell, changes: dict[str, str | None]) -> None:
        """`changes` are lasting ones to the environment."""

    @abstractmethod
    def _receive(self) -> Iterator[Event]:
        """Never waits. Clears `_is_busy` in the end."""

    def _spawn(self, command: Sequence[str], **options: Any) -> None:
        stdout, stderr = (output.writer for output in self._outputs)
        options = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr} | options
        env = os.environ | self._known_env
        self._process = subprocess.Popen(command, cwd=self.cwd, env=env, start_new_session=True, **options)

    async def ready(self) -> None:
        async with self._turn:
            await self._start()

    async def run(self, cell: Cell) -> None:
        async with self._turn:
            try:
                await self._start()
                if cell.is_abandoned():
                    return
                now, known = self._sandbox_env(), self._known_env
                self._send(cell, {name: now.get(name) for name, _ in now.items() ^ known.items()})
                self._is_busy = True
                await self._follow(cell)
                # An interrupt may have come before the changes were made.
                if not cell.is_abandoned():
                    self._known_env = now
            except Ended as ended:
                await cell.reply(error("ContextEnded", str(ended)))

    def end(self, reason: str) -> None:
        if not self.ending:
            self.ending = reason
            self._signal(signal.SIGKILL)
            self._closing = asyncio.create_task(self._close())

    async def _close(self) -> None:
        async with self._turn:
            await asyncio.to_thread(self._process.wait)
            self._resources.close()

    async def _start(self) -> None:
        said: list[str] = []

        async def note(event: Event) -> None:
            said.append(event.get("text", ""))

        if self.ending:
            raise Ended(self.ending)
        try:
            await self._follow(Cell("", {}, note))
        except Ended as ended:
            raise Ended(f"{self.language} did not start: {ended}\n{''.join(said)}") from None

    async def _follow(self, cell: Cell) -> None:
        """Passes on what the process says until it is idle."""
        poller = zmq.asyncio.Poller()
        for source in (self._channel, *(output.reader for output in self._outputs)):
            poller.register(source, zmq.POLLIN)
        interrupted = time.monotonic()
        with self._followed():
            while self._is_busy:
                await poller.poll(CHECK_MILLISECONDS)
                # In this order, nothing that came before an exit or a cell's end is missed.
                status, events = self._process.poll(), list(self._receive())
                for output in self._outputs:
                    if text := output.read():
                        await cell.reply({"type": output.name, "text": text, "timestamp": time.time_ns()})
                for event in events:
                    await cell.reply(event)
                if status is not None:
                    self.end(f"the context's process {describe(status)}, and its state is lost")
                if self.ending:
                    raise Ended(self.ending)
                if (
                    self._is_busy
                    and cell.is_abandoned()
                    and time.monotonic() > interrupted + INTERRUPT_SECONDS
                ):
                    self._signal(signal.SIGINT)
                    interrupted = time.monotonic()

    @contextmanager
    def _followed(self) -> Iterator[None]:
        for output in self._outputs:
            output.keep()
        try:
            yield
        finally:
            for output in self._outputs:
                output.discard()

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)


def describe(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed, as happens when the sandbox runs out of memory"
    return f"exited with status {status}" if status >= 0 else f"died of signal {-status}"
