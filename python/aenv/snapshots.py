"""Taking snapshots, going back to them, and comparing them."""

from .connection import Connection
from .errors import Error
from .names import AnySandbox, AnySnapshot, id_of, segment
from .results import Change, Node, Snapshot, Tree
from .steps import Request, Steps


def snapshot(
    server: Connection,
    sandbox: AnySandbox,
    *,
    name: str | None = None,
    memory: bool = True,
    ttl: int | None = None,
) -> Steps[Snapshot]:
    """Keeps its state, with its metadata. The snapshot is deleted after `ttl` seconds."""
    request = Request(
        "POST",
        f"/sandboxes/{segment(sandbox)}/snapshots",
        {"name": name, "memory": memory, "ttlSeconds": ttl},
    )
    reply = yield from server.make(request, lambda it: delete_snapshot(server, it["snapshotID"]))
    return Snapshot(reply["snapshotID"])


def delete_snapshot(server: Connection, snapshot: AnySnapshot) -> Steps[None]:
    """Does nothing if it is gone. The sandboxes that come from it are not affected."""
    try:
        yield from server.call(Request("DELETE", f"/templates/{segment(snapshot)}"))
    except Error as error:
        if error.status != 404:
            raise


def rollback(server: Connection, sandbox: AnySandbox, snapshot: AnySnapshot) -> Steps[None]:
    """Puts it back in place, memory and disk. Any object for it stays good."""
    body = {"snapshotID": id_of(snapshot)}
    yield from server.call(Request("POST", f"/aenv/v1/sandboxes/{segment(sandbox)}/rollback", body))


def tree(server: Connection, of: AnySandbox | AnySnapshot | None = None) -> Steps[Tree]:
    """The lineage of a sandbox or a snapshot, or all that comes from a template, or all that exists."""
    reply = yield from server.call(
        Request("GET", "/aenv/v1/tree", query={"of": None if of is None else id_of(of)})
    )
    nodes = (
        Node(it["id"], it["kind"], it["parentID"], tuple(it["names"]), it["state"], it["rolledBackTo"])
        for it in reply["nodes"]
    )
    return Tree(tuple(nodes), reply["truncated"])


def diff(
    server: Connection,
    snapshot: AnySnapshot,
    *,
    since: AnySnapshot | None = None,
    path: str = "/",
    run_copy: bool = False,
) -> Steps[list[Change]]:
    """How its files differ from those of `since`, by default what its sandbox was created from."""
    changes = yield from server.call(comparison("diff", snapshot, since, path, run_copy))
    return [Change.of(change) for change in changes]


def patch(
    server: Connection,
    snapshot: AnySnapshot,
    *,
    since: AnySnapshot | None = None,
    path: str = "/",
    run_copy: bool = False,
) -> Steps[bytes]:
    """The same with the files' contents, as `git apply` takes them in the directory `path`."""
    return (yield from server.send(comparison("patch", snapshot, since, path, run_copy))).content


def comparison(route: str, new: AnySnapshot, old: AnySnapshot | None, path: str, run_copy: bool) -> Request:
    query = {"path": path, "runCopy": str(run_copy).lower(), "from": None if old is None else id_of(old)}
    return Request("GET", f"/aenv/v1/templates/{segment(new)}/{route}", query=query)
