"""Carries out an operation's steps, by blocking or with asyncio."""

import asyncio
import contextlib
import os
import ssl
import time
from collections.abc import AsyncIterator, Iterator
from typing import IO, Any

import httpx

from .connection import Connection
from .steps import Blocking, Cleanup, Request, Sleep, Steps, T

CHUNK = 1 << 18
CONNECT_TIMEOUT = 30
# A caller that is cancelled waits no longer for its cleanup, which then goes on by itself.
CANCEL_TIMEOUT = 10


def options(server: Connection) -> dict[str, Any]:
    return {
        "base_url": server.url,
        "headers": {"X-API-KEY": server.key},
        # A proxy would see the key.
        "trust_env": False,
        "verify": ssl.create_default_context() if server.url.lower().startswith("https") else False,
        # No call waits for another. With no idle connection, a client needs no closing and survives a fork.
        "limits": httpx.Limits(max_connections=None, max_keepalive_connections=0),
    }


def arguments(request: Request) -> dict[str, Any]:
    headers = dict(request.headers)
    if request.source:
        headers["Content-Length"] = str(request.source.seek(0, os.SEEK_END))
        request.source.seek(0)
    if request.sink:
        request.sink.truncate(request.sink.seek(0))
    return {
        "method": request.method,
        "url": request.path,
        "json": request.json,
        "params": {name: value for name, value in request.query.items() if value is not None},
        "headers": headers,
        "timeout": httpx.Timeout(request.timeout, connect=CONNECT_TIMEOUT),
    }


def chunks(file: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: file.read(CHUNK), b"")


async def async_chunks(file: IO[bytes]) -> AsyncIterator[bytes]:
    for chunk in chunks(file):
        yield chunk


class Driver:
    def __init__(self, server: Connection) -> None:
        self._http = httpx.Client(**options(server))

    def run(self, steps: Steps[T]) -> T:
        try:
            step = next(steps)
            while True:
                try:
                    result = self._perform(step)
                except (Exception, KeyboardInterrupt) as error:
                    step = steps.throw(error)
                else:
                    step = steps.send(result)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]

    def _perform(self, step: Request | Sleep | Blocking | Cleanup) -> object:
        match step:
            case Sleep(seconds):
                time.sleep(seconds)
            case Blocking(work):
                return work()
            case Cleanup(steps):
                with contextlib.suppress(Exception):
                    self.run(steps)
            case Request(source=source, sink=sink):
                with self._http.stream(
                    **arguments(step), content=chunks(source) if source else None
                ) as reply:
                    if sink and reply.is_success:
                        sink.writelines(reply.iter_bytes())
                    else:
                        reply.read()
                return reply
        return None


class AsyncDriver:
    def __init__(self, server: Connection) -> None:
        self._http = httpx.AsyncClient(**options(server))
        # The event loop holds its tasks only weakly.
        self._cleanups: set[asyncio.Task[None]] = set()

    async def run(self, steps: Steps[T]) -> T:
        try:
            step = next(steps)
            while True:
                try:
                    result = await self._perform(step)
                except (Exception, asyncio.CancelledError) as error:
                    step = steps.throw(error)
                else:
                    step = steps.send(result)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]

    async def _perform(self, step: Request | Sleep | Blocking | Cleanup) -> object:
        match step:
            case Sleep(seconds):
                await asyncio.sleep(seconds)
            case Blocking(work):
                return await asyncio.to_thread(work)
            case Cleanup(steps):
                task = asyncio.create_task(self._clean_up(steps))
                self._cleanups.add(task)
                task.add_done_callback(self._cleanups.discard)
                await asyncio.wait([task], timeout=CANCEL_TIMEOUT)
            case Request(source=source, sink=sink):
                content = async_chunks(source) if source else None
                async with self._http.stream(**arguments(step), content=content) as reply:
                    if sink and reply.is_success:
                        async for chunk in reply.aiter_bytes():
                            sink.write(chunk)
                    else:
                        await reply.aread()
                return reply
        return None

    async def _clean_up(self, steps: Steps[object]) -> None:
        with contextlib.suppress(Exception):
            await self.run(steps)
