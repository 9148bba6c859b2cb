"""Sandboxes that sleep while they have nothing to do."""

import json
import time

import aenv
import pytest
from e2b import Sandbox, SandboxState
from harness import fork, hold, run, start, wait_until
from world import ONE, PORT


def is_asleep(server, sandbox):
    return server.describe(sandbox).get("asleep", False)


def test_an_idle_sandbox_gives_up_its_vm_and_its_client_cannot_tell(server):
    sandbox = server.create("tools", metadata=aenv.metadata(idle=1))
    hold(sandbox)
    start(sandbox, "probe serve 0.0.0.0:8000")[0].disconnect()
    deadline = sandbox.get_info().end_at
    for note in "one", "two":
        run(sandbox, f"probe ask {note}")
        wait_until(lambda: is_asleep(server, sandbox) and sandbox.sandbox_id not in server.processes())
        assert (sandbox.get_info().state, sandbox.get_info().end_at) == (SandboxState.RUNNING, deadline)
    assert run(sandbox, "probe ask notes") == "one two"


@pytest.mark.vmm_neutral
@pytest.mark.one_node
@pytest.mark.slow
def test_work_in_the_background_is_never_put_to_sleep(server, world):
    """One sandbox only stays alive. Each time that it has fallen asleep, the others have had their chance."""
    works = {
        "computes": "while :; do :; done",
        "waits for a timer that is near": "while :; do sleep 6; done",
        "waits for a reply": f"probe follow {ONE}:{PORT}",
    }
    busy = {name: server.create("tools") for name in [*works, "has a key", "has a call"]}
    for name, command in works.items():
        busy[name].commands.run(command, background=True, timeout=0).disconnect()
    busy["has a key"].commands.run(
        "cat", background=True, stdin=True, envs={"AENV_KEY": "k"}, timeout=0
    ).disconnect()
    call, idle = (
        busy["has a call"].commands.run("cat", background=True, stdin=True, timeout=0),
        server.create("tools"),
    )
    run(idle, "(sleep inf & tail -f /dev/null) >/dev/null 2>&1 &")
    for sandbox in *busy.values(), idle:
        server.client.set_idle(sandbox, 1)
    for _ in range(3):
        run(idle, "true")
        wait_until(lambda: is_asleep(server, idle))
    assert [name for name, sandbox in busy.items() if is_asleep(server, sandbox)] == []

    def reason(name):
        return json.loads(server.cli("idle", busy[name].sandbox_id))["awakeBecause"]

    # On a busy host, the server may not have seen a disconnection yet.
    words = {"computes": "CPU", "waits for a reply": "another host", "has a key": "key", "has a call": "call"}
    wait_until(
        lambda: all(word in reason(name) for name, word in words.items()), lambda: [*map(reason, words)]
    )

    call.disconnect()
    for sandbox in busy.values():
        for process in sandbox.commands.list():
            sandbox.commands.kill(process.pid)
    wait_until(lambda: all(is_asleep(server, sandbox) for sandbox in busy.values()))


@pytest.mark.heavy
@pytest.mark.long
def test_a_sandbox_sleeps_until_its_next_timer_which_counts_the_time_of_the_sleep(server):
    """The timer is on the second CPU, which nothing else wakes."""
    sandbox = Sandbox.connect(server.cli("start", "-d", "tools", "--cpu=2"), timeout=3600)
    clocks = "awk '{ print systime(), int($1) }' /proc/uptime"
    run(sandbox, f"while :; do {clocks}; taskset 2 sleep 20; done >/clocks 2>&1 &")
    server.client.set_idle(sandbox, 1)

    def wakes_at():
        return server.api("GET", f"/aenv/v1/sandboxes/{sandbox.sandbox_id}/idle").json["wakesAt"]

    first = wait_until(wakes_at)
    # Only the timer can have woken it in between.
    wait_until(lambda: wakes_at() not in (None, first))
    began, uptime_then, *_, ended, uptime = map(int, run(sandbox, "cat /clocks").split())
    assert ended - began >= 20 and abs((ended - began) - (uptime - uptime_then)) <= 3, "both clocks ran"


@pytest.mark.vmm_neutral
def test_the_policy_can_change_is_inherited_and_does_not_stop_the_clock(server):
    id = server.cli("start", "-d", "tools", "--idle", "1h")
    sandbox = Sandbox.connect(id, timeout=3600)
    assert server.describe(fork(sandbox)[0])["idleSeconds"] == 3600
    server.cli("idle", id, "1")
    wait_until(lambda: is_asleep(server, sandbox))
    server.cli("idle", id, "OFF")
    assert "idleSeconds" not in server.describe(sandbox)
    assert abs(int(run(sandbox, "date +%s")) - time.time()) < 60 and not is_asleep(server, sandbox)

    server.client.set_idle(sandbox, 1)
    wait_until(lambda: is_asleep(server, sandbox))
    sandbox.set_timeout(1)
    assert server.ending(sandbox)["reason"] == "timeout"
    for value, words in ("soon", "whole number"), ("0s", "a second or more"):
        reply = server.api("POST", "/v2/sandboxes", {"templateID": "tools", "metadata": {"aenv.idle": value}})
        assert reply.status == 400 and words in reply.json["message"]
