"""Runs tests on a rollout's work, in a sandbox that the rollout has never touched."""

from collections.abc import Mapping, Sequence
from typing import Any

from .commands import run
from .connection import Connection
from .errors import Error, SandboxLost
from .names import AnySandbox, AnySnapshot, HasSnapshotId, id_of, segment
from .results import Grade, Result, Sandbox, Snapshot
from .sandboxes import create, describe, kill
from .snapshots import delete_snapshot, snapshot
from .steps import Cleanup, Request, Steps

# What is made here also ends by itself after this much more time, in case this process dies.
MARGIN = 1800
# As in a shell.
CANNOT_RUN = 126


def grade(
    server: Connection,
    rollout: AnySandbox | HasSnapshotId,
    template: AnySnapshot,
    command: str | Sequence[str],
    *,
    include: str | Sequence[str],
    exclude: str | Sequence[str] = (),
    tests: str | Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    cwd: str | None = None,
    user: str | None = None,
    timeout: int = 600,
    max_memory_mb: int | None = None,
    max_cpu_seconds: int | None = None,
    max_output_bytes: int | None = 64 << 20,
) -> Steps[Grade]:
    """Runs `command` on the clean `template`, with those of the rollout's changes that the globs choose.

    The rollout is a sandbox, which is left as it is, or a snapshot's object. The grader has no network.
    It has `tests` as layers, each `IMAGE:/path` or `./DIRECTORY:/path`. Text goes to a shell that reads no
    profile. If the platform has failed the rollout or the grader, this raises `SandboxLost`.
    """
    own, grader = None, None
    try:
        if isinstance(rollout, HasSnapshotId):
            described = yield from server.call(Request("GET", f"/aenv/v1/templates/{segment(rollout)}"))
        else:
            own = yield from capture(server, rollout)
            described = yield from check_not_lost(server, rollout)
        # The grader belongs to the rollout's job, but takes none of its options.
        pairs = described.get("metadata", {}).items()
        metadata = {key: value for key, value in pairs if not key.startswith(("aenv.", "docker."))}
        try:
            grader = yield from create(
                server,
                template,
                timeout=timeout + MARGIN,
                metadata=metadata | {"grades": id_of(rollout)},
                layers=tests,
                changes=own or id_of(rollout),
                include=include,
                exclude=exclude,
                internet=False,
                cpus=described["cpuCount"],
                memory_mb=described["memoryMB"],
            )
            result = yield from run(
                server,
                grader,
                ["/bin/bash", "-c", command] if isinstance(command, str) else command,
                env=env,
                cwd=cwd,
                user=user,
                timeout=timeout,
                max_memory_mb=max_memory_mb,
                max_cpu_seconds=max_cpu_seconds,
                max_output_bytes=max_output_bytes,
            )
        except Error as error:
            # A rollout that deletes the tests' directory must not escape its grade.
            if error.code != "unusable":
                raise
            result = Result("", error.message, CANNOT_RUN, "the tests could not start", False, 0)
        if not grader:
            return Grade(result, (), False, None)
        # A fault of the host's that the guest has outlived shows for certain only in how it ends.
        yield from kill(server, grader)
        yield from check_not_lost(server, grader)
        return Grade(result, grader.left_out, grader.left_out_truncated, grader.sandbox_id)
    finally:
        yield Cleanup(remove(server, grader, own))


def remove(server: Connection, grader: Sandbox | None, own: Snapshot | None) -> Steps[None]:
    if grader:
        yield from kill(server, grader)
    if own:
        yield from delete_snapshot(server, own)


def capture(server: Connection, sandbox: AnySandbox) -> Steps[Snapshot]:
    # A paused sandbox may have files in its memory alone.
    is_paused = (yield from describe(server, sandbox))["state"] == "paused"
    return (yield from snapshot(server, sandbox, memory=is_paused, ttl=MARGIN))


def check_not_lost(server: Connection, sandbox: AnySandbox) -> Steps[Any]:
    described = yield from server.call(Request("GET", f"/aenv/v1/sandboxes/{segment(sandbox)}"))
    if described.get("reason", "lost") == "lost" and (detail := described.get("detail")):
        raise SandboxLost(503, f"sandbox {id_of(sandbox)} has met a failure of the host's: {detail}", "lost")
    return described
