"""What calls return."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Result:
    """Of a command."""

    stdout: str
    stderr: str
    #: As a shell gives it: 128 plus the number of a signal.
    exit_code: int
    #: The same in words.
    status: str
    timed_out: bool
    #: Of output that the sandbox no longer keeps, and that is missing above.
    dropped_bytes: int


@dataclass(frozen=True)
class Outcome:
    """For one sandbox of a job."""

    sandbox_id: str
    result: Literal["done", "unchanged", "failed"]
    error: str | None


@dataclass(frozen=True)
class Change:
    path: str
    change: Literal["added", "changed", "deleted"]
    type: Literal["file", "directory", "symlink", "other"]
    #: Some of type, content, mode, owner and attributes.
    aspects: tuple[str, ...]


@dataclass(frozen=True)
class Node:
    id: str
    kind: Literal["template", "sandbox", "fork", "snapshot", "gone"]
    parent_id: str | None
    names: tuple[str, ...]
    state: Literal["running", "paused", "ended"] | None
    rolled_back_to: str | None


@dataclass(frozen=True)
class Tree:
    #: Oldest first.
    nodes: tuple[Node, ...]
    truncated: bool
