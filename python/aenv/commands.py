"""Commands that run exactly once."""

import uuid
from asyncio import CancelledError
from base64 import b64decode
from collections.abc import Mapping, Sequence

from .connection import Connection
from .errors import Error
from .names import AnySandbox, segment
from .results import Result
from .steps import Cleanup, Request, Steps

# Longer than the server takes to answer.
POLL_TIMEOUT = 90


def run(
    server: Connection,
    sandbox: AnySandbox,
    command: str | Sequence[str],
    *,
    key: str | None = None,
    env: Mapping[str, str] | None = None,
    cwd: str | None = None,
    user: str | None = None,
    service: str | None = None,
    timeout: int | None = None,
    max_memory_mb: int | None = None,
    max_cpu_seconds: int | None = None,
    max_output_bytes: int | None = None,
    patience: float | None = None,
) -> Steps[Result]:
    """Runs a command exactly once, and waits for it. Text goes to a login shell, as in E2B's SDK.

    A call with the same `key` gives the same result and runs nothing. With no key, each call is a new
    command, so give one to call again after an error. The command is killed after `timeout` seconds, or
    when it exceeds a limit. In a sandbox that has services, it runs in `service`, or else in the main one.
    If the sandbox ends first, the exception has the `stdout` and `stderr` so far.
    """
    key = uuid.uuid4().hex if key is None else key
    env = dict(env or {}) | ({} if service is None else {"AENV_SERVICE": service})
    argv = ["/bin/bash", "-l", "-c", command] if isinstance(command, str) else list(command)
    body: dict[str, object] = {
        "key": key,
        "argv": argv,
        "env": env,
        "cwd": cwd,
        "user": user,
        "timeout": timeout,
    }
    body |= {
        "maxMemoryMB": max_memory_mb,
        "maxCpuSeconds": max_cpu_seconds,
        "maxOutputBytes": max_output_bytes,
    }
    request = Request("POST", f"/aenv/v1/sandboxes/{segment(sandbox)}/commands", body, timeout=POLL_TIMEOUT)
    output, dropped, end = {"stdout": bytearray(), "stderr": bytearray()}, 0, None
    try:
        while not end:
            reply = yield from server.call(request, patience)
            body["offset"], end = reply["offset"], reply["exit"]
            dropped += reply["droppedBytes"]
            for piece in reply["output"]:
                for channel, text in piece.items():
                    output[channel] += b64decode(text)
    except CancelledError:
        yield Cleanup(kill_command(server, sandbox, key))
        raise
    except Error as error:
        error.stdout, error.stderr = (text.decode(errors="replace") for text in output.values())
        raise
    stdout, stderr = (text.decode(errors="replace") for text in output.values())
    usage = (end.get(name) for name in ("seconds", "cpuSeconds", "peakMemoryBytes"))
    return Result(
        stdout, stderr, end["code"], end["status"], end["timedOut"], dropped, end.get("exceeded"), *usage
    )


def kill_command(server: Connection, sandbox: AnySandbox, key: str) -> Steps[bool]:
    """Returns whether the key's command was running. A key that has started nothing is used up."""
    request = Request("POST", f"/aenv/v1/sandboxes/{segment(sandbox)}/commands/kill", {"key": key})
    return bool((yield from server.call(request))["wasRunning"])
