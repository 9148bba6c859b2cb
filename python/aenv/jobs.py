"""All the sandboxes that have some metadata, and sandboxes' records."""

import json
from collections.abc import Mapping
from typing import Any

from .connection import Connection
from .names import AnySandbox, segment
from .results import Outcome
from .steps import Request, Steps


def pause_all(
    server: Connection, selector: Mapping[str, str], *, memory: bool = True
) -> Steps[list[Outcome]]:
    return batch(server, "pause", selector, memory=memory)


def resume_all(
    server: Connection, selector: Mapping[str, str], *, timeout: int | None = None
) -> Steps[list[Outcome]]:
    """By default each runs for the time that it had left."""
    return batch(server, "resume", selector, timeout=timeout)


def delete_all(server: Connection, selector: Mapping[str, str]) -> Steps[list[Outcome]]:
    """Also deletes the job's snapshots that have no name."""
    return batch(server, "delete", selector)


def batch(
    server: Connection, action: str, selector: Mapping[str, str], **options: object
) -> Steps[list[Outcome]]:
    body = {"action": action, "selector": dict(selector), **options}
    results = yield from server.call(Request("POST", "/aenv/v1/batch", body, timeout=24 * 3600))
    return [Outcome(it["sandboxID"], it["result"], it.get("error", {}).get("message")) for it in results]


def record(server: Connection, sandbox: AnySandbox) -> Steps[dict[str, Any]]:
    """Its commands, events and usage, as `aenv record` prints them. It may have ended."""
    return server.call(Request("GET", f"/aenv/v1/sandboxes/{segment(sandbox)}/record"))


def records(
    server: Connection, selector: Mapping[str, str]
) -> Steps[tuple[list[dict[str, Any]], dict[str, Any]]]:
    """The records of a job's sandboxes, oldest first, and their totals."""
    reply = yield from server.send(Request("POST", "/aenv/v1/records", {"selector": dict(selector)}))
    *lines, last = map(json.loads, reply.content.splitlines())
    return lines, last["totals"]
