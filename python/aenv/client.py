"""The calls."""

import time
import uuid
from base64 import b64decode
from collections.abc import Mapping, Sequence
from http.client import HTTPException
from typing import Any, Protocol, runtime_checkable
from urllib.parse import quote, urlencode

from .connection import Connection, Error
from .results import Change, Node, Outcome, Result, Tree

# Longer than the server takes to answer. A connection may die without a word.
REPLY_PATIENCE = 90
PASSING = 429, 502, 503, 504


class Sandbox(Protocol):
    @property
    def sandbox_id(self) -> str: ...


@runtime_checkable
class Snapshot(Protocol):
    @property
    def snapshot_id(self) -> str: ...


def metadata(*, layers: Sequence[str] = (), idle: int | None = None) -> dict[str, str]:
    """For `Sandbox.create(metadata=…)`: images to add, each `IMAGE[:/path]`, and idle seconds."""
    if isinstance(layers, str) or any("," in layer for layer in layers):
        raise ValueError("give the layers as a list, with no comma in any")
    pairs = {"aenv.layers": ",".join(layers), "aenv.idle": "" if idle is None else str(idle)}
    return {key: value for key, value in pairs.items() if value}


class Client:
    """Finds the server in AENV_URL and AENV_API_KEY, or else in E2B's variables. Threads may share it."""

    def __init__(self, url: str | None = None, api_key: str | None = None) -> None:
        self._server = Connection(url, api_key)

    def rollback(self, sandbox: Sandbox | str, snapshot: Snapshot | str) -> None:
        """Puts it back in place, memory and disk. The SDK's object for it stays good."""
        self._server.call("POST", _route(sandbox, "rollback"), {"snapshotID": _id(snapshot)})

    def mount(self, sandbox: Sandbox | str, image: str, path: str) -> None:
        """Shows an image's files at `path`, read on demand. They stay with its snapshots and forks."""
        self._server.call("POST", _route(sandbox, "mounts"), {"image": image, "path": path})

    def run(
        self,
        sandbox: Sandbox | str,
        command: str | Sequence[str],
        *,
        key: str | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        user: str | None = None,
        service: str | None = None,
        timeout: int | None = None,
        patience: float = 120,
    ) -> Result:
        """Runs a command exactly once, and waits for it. Text goes to a login shell, as in the SDK.

        A call with the same `key` gives the same result and runs nothing. With no key, each call is a new
        command, so give one to call again after an error. The command is killed after `timeout` seconds.
        A server that cannot be reached is tried for `patience` seconds. In a sandbox that has services,
        it runs in `service`, or else in the main one.
        """
        env = dict(env or {}) | ({} if service is None else {"AENV_SERVICE": service})
        argv = ["/bin/bash", "-l", "-c", command] if isinstance(command, str) else list(command)
        request: dict[str, object] = {"key": uuid.uuid4().hex if key is None else key, "argv": argv}
        request |= {"env": env, "cwd": cwd, "user": user, "timeout": timeout}
        output, dropped = {"stdout": bytearray(), "stderr": bytearray()}, 0
        while True:
            reply = self._insist(_route(sandbox, "commands"), request, patience)
            request["offset"], dropped = reply["offset"], dropped + reply["droppedBytes"]
            for piece in reply["output"]:
                for channel, text in piece.items():
                    output[channel] += b64decode(text)
            if end := reply["exit"]:
                stdout, stderr = (text.decode(errors="replace") for text in output.values())
                return Result(stdout, stderr, end["code"], end["status"], end["timedOut"], dropped)

    def set_idle(self, sandbox: Sandbox | str, seconds: int | None) -> None:
        """Lets it sleep when it has had no call and no work for this long. Any call wakes it."""
        self._server.call("PUT", _route(sandbox, "idle"), {"idleSeconds": seconds})

    def pause_all(self, selector: Mapping[str, str], *, memory: bool = True) -> list[Outcome]:
        return self._batch("pause", selector, memory=memory)

    def resume_all(self, selector: Mapping[str, str], *, timeout: int = 300) -> list[Outcome]:
        return self._batch("resume", selector, timeout=timeout)

    def delete_all(self, selector: Mapping[str, str]) -> list[Outcome]:
        return self._batch("delete", selector)

    def tree(self, of: Sandbox | Snapshot | str | None = None) -> Tree:
        """The lineage of a sandbox or a snapshot, or all that comes from a template, or all that exists."""
        reply = self._server.call("GET", "tree?" + urlencode({} if of is None else {"of": _id(of)}))
        nodes = (
            Node(it["id"], it["kind"], it["parentID"], tuple(it["names"]), it["state"], it["rolledBackTo"])
            for it in reply["nodes"]
        )
        return Tree(tuple(nodes), reply["truncated"])

    def diff(
        self,
        snapshot: Snapshot | str,
        *,
        since: Snapshot | str | None = None,
        path: str = "/",
        run_copy: bool = False,
    ) -> list[Change]:
        """How its files differ from those of `since`, by default what its sandbox was created from."""
        query = {"path": path, "runCopy": str(run_copy).lower()} | (
            {} if since is None else {"from": _id(since)}
        )
        changes = self._server.call(
            "GET", f"templates/{quote(_id(snapshot), safe='')}/diff?{urlencode(query)}"
        )
        return [Change(it["path"], it["change"], it["type"], tuple(it["aspects"])) for it in changes]

    def _batch(self, action: str, selector: Mapping[str, str], **options: object) -> list[Outcome]:
        results = self._server.call(
            "POST", "batch", {"action": action, "selector": dict(selector), **options}
        )
        return [Outcome(it["sandboxID"], it["result"], it.get("error", {}).get("message")) for it in results]

    def _insist(self, route: str, request: object, patience: float) -> Any:
        failing_since = None
        while True:
            try:
                return self._server.call("POST", route, request, REPLY_PATIENCE)
            except (Error, OSError, HTTPException) as error:
                failing_since = failing_since or time.monotonic()
                waited = time.monotonic() - failing_since
                if waited >= patience or (isinstance(error, Error) and error.status not in PASSING):
                    raise
            time.sleep(min(max(waited / 4, 0.02), 1))


def _id(thing: Sandbox | Snapshot | str) -> str:
    if isinstance(thing, str):
        return thing
    return thing.snapshot_id if isinstance(thing, Snapshot) else thing.sandbox_id


def _route(sandbox: Sandbox | str, name: str) -> str:
    return f"sandboxes/{quote(_id(sandbox), safe='')}/{name}"
