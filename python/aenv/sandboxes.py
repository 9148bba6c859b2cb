"""Making sandboxes, and changing their state."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from .connection import Connection
from .errors import Error, SandboxEnded, SandboxLost
from .layers import ensure_image, ensure_layer, listed
from .names import AnySandbox, AnySnapshot, id_of, segment
from .results import Change, Sandbox
from .steps import Cleanup, Request, Steps

# For a sandbox that was paused at its deadline.
TIMEOUT_IF_NONE_IS_LEFT = 3600


def metadata(*, layers: Sequence[str] = (), idle: int | None = None) -> dict[str, str]:
    """For E2B's `Sandbox.create(metadata=…)`: images to add, each `IMAGE[:/path]`, and idle seconds."""
    if isinstance(layers, str) or any("," in layer for layer in layers):
        raise ValueError("give the layers as a list, with no comma in any")
    pairs = {"aenv.layers": ",".join(layers), "aenv.idle": "" if idle is None else str(idle)}
    return {key: value for key, value in pairs.items() if value}


def create(
    server: Connection,
    template: AnySnapshot = "base",
    *,
    timeout: int = 3600,
    metadata: Mapping[str, str] | None = None,
    env: Mapping[str, str] | None = None,
    layers: str | Sequence[str] = (),
    changes: AnySnapshot | None = None,
    include: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] = (),
    internet: bool | None = None,
    network: Mapping[str, object] | None = None,
    idle: int | None = None,
    cpus: int | None = None,
    memory_mb: int | None = None,
    disk_mb: int | None = None,
) -> Steps[Sandbox]:
    """Starts a sandbox from a template, a snapshot or an image. It ends after `timeout` seconds.

    A layer is `IMAGE[:/path]`, or `DIRECTORY[:/path]` for a local one that starts with `.` or `/`.
    With `changes`, the sandbox has the template's files and those of that snapshot's changes
    that the globs in `include` and `exclude` choose. `network` has the rules of E2B's API.
    """
    if changes is None and (include is not None or exclude):
        raise ValueError("include and exclude choose among changes: name their snapshot in `changes`")
    images = []
    for layer in listed(layers):
        images.append((yield from ensure_layer(server, layer)))
    body: dict[str, object] = {"templateID": id_of(template), "timeout": timeout, "layers": images or None}
    body |= {"metadata": dict(metadata or {}), "envVars": dict(env or {}), "idleSeconds": idle}
    body |= {"allow_internet_access": internet, "network": network and dict(network)}
    body |= {"cpuCount": cpus, "memoryMB": memory_mb, "diskSizeMB": disk_mb}
    if changes is not None:
        patterns = {"include": None if include is None else listed(include), "exclude": listed(exclude)}
        body["changes"] = {"snapshotID": id_of(changes), **patterns}

    reply = yield from server.make(
        Request("POST", "/v2/sandboxes", body), lambda it: kill(server, it["sandboxID"])
    )
    if changes is not None and "leftOut" not in reply:
        yield Cleanup(kill(server, reply["sandboxID"]))
        raise Error(501, "the server is too old to start a sandbox with changes: upgrade it")
    left_out = tuple(map(Change.of, reply.get("leftOut", [])))
    return Sandbox(reply["sandboxID"], left_out, reply.get("leftOutTruncated", False))


def fork(
    server: Connection, sandbox: AnySandbox, count: int = 1, *, timeout: int = 3600
) -> Steps[list[Sandbox]]:
    """Starts copies of it as it is now, memory and all. If any cannot start, none is left."""

    def kill_all(children: Any) -> Steps[None]:
        for child in children:
            if "sandbox" in child:
                yield from kill(server, child["sandbox"]["sandboxID"])

    request = Request("POST", f"/sandboxes/{segment(sandbox)}/fork", {"count": count, "timeout": timeout})
    children = yield from server.make(request, kill_all)
    for error in (child["error"] for child in children if "error" in child):
        yield Cleanup(kill_all(children))
        raise Error(error["code"], error["message"])
    return [Sandbox(child["sandbox"]["sandboxID"]) for child in children]


def describe(server: Connection, sandbox: AnySandbox) -> Steps[Any]:
    return server.call(Request("GET", f"/sandboxes/{segment(sandbox)}"))


def pause(server: Connection, sandbox: AnySandbox, *, memory: bool = True) -> Steps[None]:
    """Stores it and stops its VM, unless it is paused. Without `memory`, its processes end."""
    try:
        yield from server.call(Request("POST", f"/sandboxes/{segment(sandbox)}/pause", {"memory": memory}))
    except Error as error:
        if error.status != 409:
            raise


def resume(server: Connection, sandbox: AnySandbox, *, timeout: int | None = None) -> Steps[None]:
    """Runs it again, by default for the time that it had left."""
    if timeout is None:
        described = yield from describe(server, sandbox)
        if described["state"] != "paused":
            return
        timeout = described.get("secondsLeft", TIMEOUT_IF_NONE_IS_LEFT)
    yield from server.call(Request("POST", f"/v2/sandboxes/{segment(sandbox)}/connect", {"timeout": timeout}))


def kill(server: Connection, sandbox: AnySandbox) -> Steps[None]:
    """Ends it, unless it has ended. Its record stays."""
    with contextlib.suppress(SandboxEnded, SandboxLost):
        yield from server.call(Request("DELETE", f"/sandboxes/{segment(sandbox)}"))


def set_timeout(server: Connection, sandbox: AnySandbox, seconds: int) -> Steps[None]:
    """Moves its deadline to this many seconds from now."""
    yield from server.call(Request("POST", f"/sandboxes/{segment(sandbox)}/timeout", {"timeout": seconds}))


def set_idle(server: Connection, sandbox: AnySandbox, seconds: int | None) -> Steps[None]:
    """Lets it sleep when it has had no call and no work for this long. Any call wakes it."""
    yield from server.call(
        Request("PUT", f"/aenv/v1/sandboxes/{segment(sandbox)}/idle", {"idleSeconds": seconds})
    )


def mount(server: Connection, sandbox: AnySandbox, image: str, path: str) -> Steps[None]:
    """Shows the files of an image or a local directory at `path`. They stay with its snapshots and forks."""
    body = {"image": (yield from ensure_image(server, image)), "path": path}
    yield from server.call(Request("POST", f"/aenv/v1/sandboxes/{segment(sandbox)}/mounts", body))
