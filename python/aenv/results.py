"""What calls return."""

from dataclasses import dataclass, field
from typing import Any, Literal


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
    #: The limit that it was killed for, if any.
    exceeded: Literal["memory", "cpu", "output"] | None = None
    seconds: float | None = field(default=None, compare=False)
    #: That of the command, and of the processes that it has waited for.
    cpu_seconds: float | None = field(default=None, compare=False)
    #: That of the largest of those processes.
    peak_memory_bytes: int | None = field(default=None, compare=False)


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
    #: Why it was left out of a new sandbox.
    reason: str | None = None

    @classmethod
    def of(cls, reply: Any) -> "Change":
        return cls(
            reply["path"], reply["change"], reply["type"], tuple(reply["aspects"]), reply.get("reason")
        )


@dataclass(frozen=True)
class Sandbox:
    sandbox_id: str
    #: If it was created with changes, those that were not made.
    left_out: tuple[Change, ...] = ()
    #: Whether there may be more of those.
    left_out_truncated: bool = False


@dataclass(frozen=True)
class Snapshot:
    snapshot_id: str


@dataclass(frozen=True)
class Grade:
    result: Result
    #: The rollout's changes that the tests did not see.
    left_out: tuple[Change, ...]
    left_out_truncated: bool
    #: The ID of the sandbox in which they ran, which has a record. None if the changes kept it from starting.
    grader_id: str | None

    @property
    def passed(self) -> bool:
        return self.result.exit_code == 0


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
