"""How calls name sandboxes and snapshots."""

from typing import Protocol, runtime_checkable
from urllib.parse import quote


class HasSandboxId(Protocol):
    @property
    def sandbox_id(self) -> str: ...


@runtime_checkable
class HasSnapshotId(Protocol):
    @property
    def snapshot_id(self) -> str: ...


AnySandbox = HasSandboxId | str
AnySnapshot = HasSnapshotId | str


def id_of(thing: AnySandbox | AnySnapshot) -> str:
    if isinstance(thing, str):
        return thing
    return thing.snapshot_id if isinstance(thing, HasSnapshotId) else thing.sandbox_id


def segment(thing: AnySandbox | AnySnapshot) -> str:
    """Its ID or name, as one part of a path. A name of dots alone would lead to another route."""
    return quote(id_of(thing), safe="").replace(".", "%2E")
