"""Copying files into and out of a sandbox. A relative path in it starts from the user's home."""

import io
import os
import tempfile
from dataclasses import replace
from pathlib import Path

import httpx

from . import archive
from .connection import Connection
from .names import AnySandbox
from .sandboxes import describe
from .steps import Blocking, Request, Steps

ARCHIVE = "/aenv/v1/archive"


def read_file(server: Connection, sandbox: AnySandbox, path: str, *, user: str | None = None) -> Steps[bytes]:
    request = Request("GET", "/files", query={"path": path, "username": user})
    return (yield from to_agent(server, sandbox, request)).content


def write_file(
    server: Connection, sandbox: AnySandbox, path: str, content: bytes | str, *, user: str | None = None
) -> Steps[None]:
    """Makes the directories that lead to it. Text is written as UTF-8."""
    source = io.BytesIO(content.encode() if isinstance(content, str) else content)
    yield from to_agent(
        server, sandbox, Request("POST", "/files", query={"path": path, "username": user}, source=source)
    )


def upload(
    server: Connection,
    sandbox: AnySandbox,
    source: str | os.PathLike[str],
    destination: str,
    *,
    user: str | None = None,
    service: str | None = None,
) -> Steps[None]:
    """Copies a file or a directory in, with modes and links. A directory is merged into one that is there."""
    local = Path(source)
    query = {
        "path": destination,
        "name": None if local.is_dir() else local.name,
        "username": user,
        "service": service,
    }
    with tempfile.TemporaryFile() as tar:
        yield Blocking(lambda: archive.pack(local, tar))
        yield from to_agent(server, sandbox, Request("PUT", ARCHIVE, query=query, source=tar))


def download(
    server: Connection,
    sandbox: AnySandbox,
    source: str,
    destination: str | os.PathLike[str],
    *,
    user: str | None = None,
    service: str | None = None,
) -> Steps[None]:
    """Copies a file or a directory out. `destination` is the copy's own path."""
    query = {"path": source, "username": user, "service": service}
    with tempfile.TemporaryFile() as tar:
        yield from to_agent(server, sandbox, Request("GET", ARCHIVE, query=query, sink=tar))
        yield Blocking(lambda: archive.unpack(tar, Path(destination).resolve()))


def to_agent(server: Connection, sandbox: AnySandbox, request: Request) -> Steps[httpx.Response]:
    described = yield from describe(server, sandbox)
    headers = {"E2B-Sandbox-Id": described["sandboxID"], "X-Access-Token": described["envdAccessToken"]}
    return (yield from server.send(replace(request, headers=headers)))
