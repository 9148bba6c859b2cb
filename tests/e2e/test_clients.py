"""The clients that scripts/clients.sh installs: E2B's TypeScript SDK, an older Python SDK, and its CLI."""

import contextlib
import json
import os
import shutil
import subprocess
import termios
from pathlib import Path

import pytest
from e2b import Sandbox

pytestmark = pytest.mark.vmm_neutral

SCRIPTS = Path(__file__).parents[1] / "clients"


@pytest.fixture
def clients(target):
    return target / "clients"


@pytest.fixture
def node(clients, tmp_path, monkeypatch):
    if (reason := clients / "no-node").exists():
        pytest.skip(reason.read_text().strip())
    # The CLI reads a login from its home, and would look for updates.
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("NO_UPDATE_NOTIFIER", "1")
    monkeypatch.setenv("FORCE_COLOR", "0")
    return clients / "node"


def need_base(server, target):
    if "base" not in server.cli("template", "list").split():
        server.cli("pull", f"docker-archive:{target}/base.tar", "--name", "base")


def execute(*command, status=0, input=""):
    result = subprocess.run(command, input=input, capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    return result


@pytest.mark.parametrize(
    "scenario",
    ["sandboxes", "files", "commands", pytest.param("git", marks=pytest.mark.slow), "volumes", "secrets"],
)
def test_the_typescript_sdk(server, target, clients, node, tmp_path, scenario):
    if scenario == "git":
        need_base(server, target)
    # Node looks for packages beside the script.
    (tmp_path / "node_modules").symlink_to(clients / "node_modules")
    execute(node, shutil.copy(SCRIPTS / "sdk.mts", tmp_path), scenario)


def test_an_older_python_sdk(clients):
    execute(clients / "python/bin/python", SCRIPTS / "older_sdk.py")


def in_a_terminal(command, keys):
    """Types once the guest's prompt shows, and returns the screen."""
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (20, 50))
    screen = b""
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        # A read fails once the other side has closed.
        with open(ours, "r+b", buffering=0) as terminal, contextlib.suppress(OSError):
            while b"# " not in screen:
                screen += terminal.read(4096)
            terminal.write(keys)
            while True:
                screen += terminal.read(4096)
    assert process.returncode == 0, screen
    return screen


def test_the_cli(clients, node):
    program = [node, clients / "node_modules/.bin/e2b", "sandbox"]

    def e2b(*arguments):
        return execute(*program, *arguments).stdout.strip()

    def records(command):
        return [json.loads(line) for line in e2b(command, sandbox, "--format", "json").splitlines()]

    sandbox = e2b("create", "tools", "--detach", "--timeout", "600")
    info = json.loads(e2b("info", sandbox, "--format", "json"))
    assert (info["sandboxId"], info["name"], info["state"]) == (sandbox, "tools", "running")

    script = "cat; echo $USER $PWD $A >&2; exit 3"
    options = ["--user", "app", "--cwd", "/tmp", "--env", "A=set"]
    result = execute(*program, "exec", *options, sandbox, script, input="piped", status=3)
    assert (result.stdout, result.stderr.splitlines()[0]) == ("piped", "app /tmp set")
    assert b"20 50" in in_a_terminal([*program, "connect", sandbox], b"stty size; exit\r")

    e2b("pause", sandbox)
    assert sandbox in e2b("list", "--state", "paused")
    e2b("resume", sandbox)
    assert Sandbox.get_info(sandbox).state == "running"

    e2b("snapshot", "create", sandbox, "--name", "from-cli")
    [snapshot] = json.loads(e2b("snapshot", "list", sandbox, "--format", "json"))
    assert "from-cli" in snapshot["names"][0]
    e2b("snapshot", "delete", snapshot["snapshotId"])
    assert Sandbox.list_snapshots(sandbox).next_items() == []

    assert records("metrics")[-1]["memUsed"] > 0
    logs = json.dumps(records("logs"))
    assert all(part in logs for part in ("created", "paused", script)), logs

    e2b("kill", sandbox)
    assert "wasn't found" in execute(*program, "info", sandbox, status=1).stderr


def test_clients_are_told_not_to_retry_a_refusal(server):
    for method, path, body, status in [
        (
            "POST",
            "/v2/sandboxes",
            {"templateID": "tools", "iam": {"tokens": {"own": {"audience": "a"}}}},
            400,
        ),
        ("GET", "/teams", None, 501),
    ]:
        reply = server.api(method, path, body)
        assert (reply.status, reply.headers["Should-Retry"]) == (status, "false"), path
        assert ("has no route" if status == 501 else "does not support") in reply.json["message"]
