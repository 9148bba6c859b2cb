"""What makes starts quick must change nothing else. How quick they are is for `aenv bench`."""

import json
import os
import signal

import pytest
from e2b import Sandbox
from harness import SERVERS, run, wait_until
from world import ONE, PORT, TWO


def node(server):
    return server.api("GET", "/aenv/v1/node").json


@pytest.mark.vmm_neutral
@pytest.mark.one_node
def test_each_start_and_capture_tells_its_phases(server):
    def counts():
        histograms = server.api("GET", "/aenv/v1/node/timings").json
        return {own["operation"]: own["count"] for own in histograms if own["phase"] == "total"}

    before = counts()
    created = server.api(
        "POST", "/v2/sandboxes", {"templateID": "tools"}, headers={"Idempotency-Key": "timed"}
    )
    replies, path = {"create": created}, f"/sandboxes/{created.json['sandboxID']}"
    for operation in "pause", "resume", "fork", "snapshots":
        replies[operation.removesuffix("s")] = server.api("POST", f"{path}/{operation}")
    for operation, reply in replies.items():
        entries = (entry.split(";dur=") for entry in reply.headers["Server-Timing"].split(", "))
        phases = {name: float(time) for name, time in entries}
        assert {"total", "vmm", "volumes", "catalog"} < set(phases)
        assert counts()[operation] == before.get(operation, 0) + 1


@pytest.mark.one_node
@pytest.mark.heavy
def test_a_spare_takes_the_sandboxs_rules_and_a_dead_one_is_passed_over(server, sandbox, world):
    # A resume asks for spares, and for no standby.
    sandbox.pause()
    server.drop_spares()
    sandbox.connect()
    wait_until(lambda: node(server)["spares"] == node(server)["mostSpares"])
    roles = {*SERVERS, sandbox.sandbox_id}
    spares = sorted(pid for role, pid in server.processes(with_spares=True).items() if role not in roles)
    for pid in spares[:-1]:
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: len(server.processes(with_spares=True)) == len(roles) + 1)

    fenced = Sandbox.create("tools", network={"deny_out": [ONE]})
    assert server.processes()[fenced.sandbox_id] == spares[-1]
    refused, reached = run(fenced, f"probe dial {ONE}:{PORT} {TWO}:{PORT}").splitlines()
    assert "refused" in refused and "refused" not in reached


@pytest.mark.heavy
@pytest.mark.one_node
def test_sandboxes_of_a_hot_template_share_memory_and_nothing_else(server, tools):
    server.cli("pull", f"oci:{tools}", "--name", "hot")

    def start():
        sandbox = Sandbox.create("hot", envs={"OWN": str(len(started))})
        started.append(sandbox)
        return server.manifest_file(sandbox.sandbox_id)

    started = []
    manifest = wait_until(lambda: json.loads((file := start()).read_text())["memory"] and file)
    assert start() == manifest
    script = "echo $OWN $E2B_SANDBOX_ID $(ls /mark 2>/dev/null); touch /mark; probe random"
    outputs = [run(sandbox, script).splitlines() for sandbox in started[-2:]]
    assert [own for own, _ in outputs] == [f"{started.index(it)} {it.sandbox_id}" for it in started[-2:]]
    assert outputs[0][1] != outputs[1][1]


@pytest.mark.heavy
@pytest.mark.one_node
def test_a_standby_becomes_a_sandbox_like_any_other_and_a_dead_one_is_passed_over(server, world):
    def waiting():
        wait_until(
            lambda: Sandbox.create("tools").kill() and node(server)["standbysDue"] + node(server)["standbys"]
        )
        wait_until(lambda: not node(server)["standbysDue"])
        vms = server.processes(with_spares=True).items()
        return {name: pid for name, pid in vms if (server.home / "run/vms" / name / "memory").is_symlink()}

    standbys = waiting()
    assert node(server)["vms"] == 0 and server.api("GET", "/v2/sandboxes").json == []
    fenced = Sandbox.create("tools", envs={"OWN": "mine"}, network={"deny_out": [ONE]})
    assert server.processes()[fenced.sandbox_id] in standbys.values() and node(server)["vms"] == 1
    script = f"echo $OWN $E2B_SANDBOX_ID; probe dial {ONE}:{PORT} {TWO}:{PORT}"
    own, refused, reached = run(fenced, script).splitlines()
    assert own == f"mine {fenced.sandbox_id}" and "refused" in refused and "refused" not in reached
    fenced.kill()

    standbys = waiting()
    for pid in standbys.values():
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not set(standbys) & set(server.processes(with_spares=True)))
    assert run(Sandbox.create("tools"), "echo alive") == "alive"


@pytest.mark.slow
@pytest.mark.one_node
def test_bench_reports_every_figure_and_leaves_nothing(server):
    templates = server.api("GET", "/aenv/v1/templates").json
    report = json.loads(server.cli("bench", "--json", "--rounds", "1", "--burst", "4"))
    floors = {row["name"]: row["floor"] for row in report["rows"]}
    assert report["server"]["vmm"] == server.vmm and len(floors) == 16
    assert floors.pop("create, command and kill") is None and all(floors.values())
    assert {"resume", "pause", "create, no spares"} < set(floors)
    assert server.api("GET", "/v2/sandboxes").json == []
    assert server.api("GET", "/aenv/v1/templates").json == templates
