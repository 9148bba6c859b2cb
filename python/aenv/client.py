"""The two clients, which have the same methods."""

import functools
import inspect
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, get_args

from . import commands, files, grading, jobs, sandboxes, snapshots
from .connection import Connection
from .drivers import AsyncDriver, Driver
from .steps import Steps, T

P = ParamSpec("P")


def _signature(operation: Callable[..., object]) -> inspect.Signature:
    """What `help` shows for the method: `self` for the connection, and the result without its steps."""
    own = inspect.signature(operation)
    receiver = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    _, *rest = own.parameters.values()
    return inspect.Signature([receiver, *rest], return_annotation=get_args(own.return_annotation)[-1])


def _blocking(
    operation: Callable[Concatenate[Connection, P], Steps[T]],
) -> Callable[Concatenate["Client", P], T]:
    @functools.wraps(operation)
    def method(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._driver.run(operation(self._server, *args, **kwargs))

    vars(method)["__signature__"] = _signature(operation)
    return method


def _awaitable(
    operation: Callable[Concatenate[Connection, P], Steps[T]],
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    @functools.wraps(operation)
    async def method(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._driver.run(operation(self._server, *args, **kwargs))

    vars(method)["__signature__"] = _signature(operation)
    return method


class Client:
    """Finds the server in AENV_URL and AENV_API_KEY, or else in E2B's variables. Threads may share it.

    Every call is repeated for up to `patience` seconds while the server is away or busy.
    """

    def __init__(self, url: str | None = None, api_key: str | None = None, *, patience: float = 120) -> None:
        self.__setstate__(Connection(url, api_key, patience))

    def __getstate__(self) -> Connection:
        return self._server

    def __setstate__(self, server: Connection) -> None:
        self._server, self._driver = server, Driver(server)

    create = _blocking(sandboxes.create)
    fork = _blocking(sandboxes.fork)
    pause = _blocking(sandboxes.pause)
    resume = _blocking(sandboxes.resume)
    kill = _blocking(sandboxes.kill)
    set_timeout = _blocking(sandboxes.set_timeout)
    set_idle = _blocking(sandboxes.set_idle)
    mount = _blocking(sandboxes.mount)

    snapshot = _blocking(snapshots.snapshot)
    delete_snapshot = _blocking(snapshots.delete_snapshot)
    rollback = _blocking(snapshots.rollback)
    tree = _blocking(snapshots.tree)
    diff = _blocking(snapshots.diff)
    patch = _blocking(snapshots.patch)

    run = _blocking(commands.run)
    kill_command = _blocking(commands.kill_command)

    read_file = _blocking(files.read_file)
    write_file = _blocking(files.write_file)
    upload = _blocking(files.upload)
    download = _blocking(files.download)

    grade = _blocking(grading.grade)

    pause_all = _blocking(jobs.pause_all)
    resume_all = _blocking(jobs.resume_all)
    delete_all = _blocking(jobs.delete_all)
    record = _blocking(jobs.record)
    records = _blocking(jobs.records)


class AsyncClient:
    """`Client` for asyncio. Cancelling a call kills its command, or deletes what it was making."""

    def __init__(self, url: str | None = None, api_key: str | None = None, *, patience: float = 120) -> None:
        self.__setstate__(Connection(url, api_key, patience))

    def __getstate__(self) -> Connection:
        return self._server

    def __setstate__(self, server: Connection) -> None:
        self._server, self._driver = server, AsyncDriver(server)

    create = _awaitable(sandboxes.create)
    fork = _awaitable(sandboxes.fork)
    pause = _awaitable(sandboxes.pause)
    resume = _awaitable(sandboxes.resume)
    kill = _awaitable(sandboxes.kill)
    set_timeout = _awaitable(sandboxes.set_timeout)
    set_idle = _awaitable(sandboxes.set_idle)
    mount = _awaitable(sandboxes.mount)

    snapshot = _awaitable(snapshots.snapshot)
    delete_snapshot = _awaitable(snapshots.delete_snapshot)
    rollback = _awaitable(snapshots.rollback)
    tree = _awaitable(snapshots.tree)
    diff = _awaitable(snapshots.diff)
    patch = _awaitable(snapshots.patch)

    run = _awaitable(commands.run)
    kill_command = _awaitable(commands.kill_command)

    read_file = _awaitable(files.read_file)
    write_file = _awaitable(files.write_file)
    upload = _awaitable(files.upload)
    download = _awaitable(files.download)

    grade = _awaitable(grading.grade)

    pause_all = _awaitable(jobs.pause_all)
    resume_all = _awaitable(jobs.resume_all)
    delete_all = _awaitable(jobs.delete_all)
    record = _awaitable(jobs.record)
    records = _awaitable(jobs.records)
