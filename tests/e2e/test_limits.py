"""Quotas, and the limits on what a client may ask."""

import json
import resource
import select
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from harness import stopped, wait_until
from projects import project

pytestmark = pytest.mark.vmm_neutral

TOOLS = {"templateID": "tools", "timeout": 3600}


@pytest.fixture
def team(server, tools):
    with project(server, tools) as own:
        yield own


def assert_queued(reply, cause):
    """As Harbor and the SDKs need it."""
    assert (reply.status, reply.headers["Should-Retry"]) == (429, "true") and int(
        reply.headers["Retry-After"]
    )
    assert "maximum number of concurrent" in reply.json["message"] and cause in reply.json["message"]


def at_once(team, *requests):
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(lambda request: team.api("POST", *request), requests))


def test_creates_forks_and_resumes_at_once_never_pass_a_quota(server, team):
    paused = team.create()
    paused.pause()
    path = f"/sandboxes/{paused.sandbox_id}"
    team.limit("--running", "2")
    *starts, forked = at_once(
        team, *[("/v2/sandboxes", TOOLS)] * 4, (f"{path}/resume", TOOLS), (f"{path}/fork", {"count": 3})
    )
    statuses = [reply.status for reply in starts] + [
        child["error"]["code"] if "error" in child else 201 for child in forked.json
    ]
    assert sorted(statuses) == [201] * 2 + [429] * 6
    assert_queued(next(reply for reply in starts if reply.status == 429), "quota of 2 for running sandboxes")
    used = json.loads(team.cli("quota", "show"))["used"]
    assert (used["running"], used["cpuCount"], used["memoryMB"]) == (2, 2, 2048)

    # Another project has room, and a pause makes some.
    server.create("tools")
    running = team.api("GET", "/sandboxes").json[0]["sandboxID"]
    assert team.api("POST", f"/sandboxes/{running}/pause").status == 204
    assert team.api("POST", "/v2/sandboxes", TOOLS).status == 201
    assert_queued(team.api("POST", f"/sandboxes/{running}/resume"), "running sandboxes")


def test_each_other_quota(server, team):
    sandbox = team.create()
    for flags, ask in (("--cpu", "2"), {"cpuCount": 3}), (("--memory", "2048"), {"memoryMB": 2049}):
        team.limit(*flags)
        reply = team.api("POST", "/v2/sandboxes", TOOLS | ask)
        assert (reply.status, reply.headers["Should-Retry"]) == (403, "false")
        assert f"quota of {flags[1]}" in reply.json["message"]

    team.limit("--sandboxes", "1", "--templates", "3")
    sandbox.pause()
    snapshot = f"/sandboxes/{sandbox.sandbox_id}/snapshots", {}
    created, *snapshots = at_once(team, ("/v2/sandboxes", TOOLS), *[snapshot] * 4)
    assert_queued(created, "paused ones included")
    assert sorted(reply.status for reply in snapshots) == [201, 201, 403, 403]
    assert "quota of 3" in team.api("POST", "/v3/templates", {"name": "app"}).json["message"]

    assert "operator" in team.refusal("quota", "set", team.name)
    team.limit()
    assert team.api("POST", *snapshot).status == 201
    table = server.cli("quota", "show", team.name, "--output", "table")
    assert table.splitlines()[-1].split() == ["templates", "4", "-"]


def test_what_is_too_large_is_refused_by_name(server):
    for path, body, cause in [
        ("/v2/sandboxes", {"metadata": {"a": "x" * (64 << 10)}}, "64 KiB"),
        ("/v2/sandboxes", {"metadata": {str(number): "" for number in range(1001)}}, "1000 entries"),
        ("/v2/sandboxes", {"envVars": {"A": "x" * (1 << 20)}}, "1 MiB"),
        ("/v2/sandboxes", {"network": {"maskRequestHost": "a" * 256}}, "255 bytes"),
        ("/v3/templates", {"name": "a" * 256}, "255 bytes"),
        ("/v3/templates", {"name": "a", "tags": ["a"] * 101}, "limit of 100"),
        ("/templates/tags", {"target": "tools", "tags": ["a"] * 101}, "limit of 100"),
    ]:
        reply = server.api("POST", path, TOOLS | body)
        assert (reply.status, cause in reply.json["message"]) == (400, True), reply.json


def test_a_key_past_its_rate_holds_up_no_other(server):
    with project(server) as busy, server.reloaded_with("request-rate = 1"):
        replies = (busy.api("GET", "/v2/sandboxes") for _ in range(1000))
        refused = next(reply for reply in replies if reply.status != 200)
        assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
        assert "--request-rate" in refused.json["message"]
        assert server.api("GET", "/v2/sandboxes").status == 200
        wait_until(lambda: busy.api("GET", "/v2/sandboxes").status == 200)


def test_requests_do_not_pile_up_on_one_sandbox_without_end(server, sandbox):
    def post(route):
        connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        head = f"POST /sandboxes/{sandbox.sandbox_id}/{route} HTTP/1.0\r\nX-API-KEY: {server.key}\r\n\r\n"
        connection.sendall(head.encode())
        answers.register(connection, select.POLLIN)
        return connection

    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    vmm, answers = server.processes()[sandbox.sandbox_id], select.poll()
    with ExitStack() as stack:
        # A pause cannot end while its VMM stands still, so all that follows it waits.
        with stopped(vmm):
            waiting = [post("pause") for _ in range(1003)]
            wait_until(lambda: len(answers.poll(0)) >= 2)
        replies = [connection.makefile().read() for connection in waiting]
    statuses = Counter(reply.split()[1] for reply in replies)
    # The server's own periodic commands, such as measuring the sandbox, may take a few of the places.
    assert any(statuses == {"204": 1, "409": 1000 - own, "429": 2 + own} for own in range(4)), statuses
    assert any("1000 requests waiting" in reply for reply in replies)
