"""The record of a sandbox's commands, events and usage."""

import json
import os
import signal

import aenv
import pytest
import stacks
import world as hosts
from e2b import CommandExitException
from harness import fork, run, start, wait_until
from projects import project

MIB = 1 << 20


def scripts(record):
    return [(command["argv"][-1], command["exitCode"], command["output"]) for command in record["commands"]]


def kinds(record):
    return [event["kind"] for event in record["events"] if event["kind"] != "captured"]


@pytest.mark.heavy
def test_a_record_has_all_that_happened_and_outlasts_its_sandbox(server):
    client = server.client
    job = {"job": os.urandom(4).hex()}
    sandbox = server.create("tools", metadata=job, envs={"TOKEN": "sesame-one"})
    with pytest.raises(CommandExitException):
        run(sandbox, "echo $TOKEN $OWN sesame-two; exit 3", envs={"OWN": "sesame-two"})
    snapshot = sandbox.create_snapshot()
    work = "dd if=/dev/urandom of=/file bs=20M count=1 conv=fsync 2>/dev/null; seq 5000"
    for _ in range(2):
        result = client.run(sandbox, ["sh", "-c", work], key="work")
    [child] = fork(sandbox)
    client.run(child, ["sh", "-c", work], key="work")
    client.rollback(sandbox, snapshot)
    client.run(sandbox, ["sh", "-c", work], key="work")
    start(sandbox, "echo waiting; sleep 999")[0].disconnect()
    sandbox.commands.run("sleep 1; echo unwatched", background=True).disconnect()
    wait_until(lambda: len(sandbox.commands.list()) == 1)
    sandbox.pause()
    assert client.record(sandbox)["state"] == server.describe(sandbox)["state"] == "paused"
    sandbox.kill()

    record = json.loads(server.cli("record", sandbox.sandbox_id[:12]))
    assert "sesame" not in json.dumps(record)
    assert scripts(record) == [
        ("echo $TOKEN $OWN ${OWN}; exit 3", 3, "${TOKEN} ${OWN} ${OWN}\n"),
        *[(work, 0, result.stdout[-4096:])] * 2,
        ("echo waiting; sleep 999", None, "waiting\n"),
        ("sleep 1; echo unwatched", 0, "unwatched\n"),
    ]
    worked = record["commands"][1]
    assert (worked["api"], worked["key"], worked["outputBytes"]) == ("aenv", "work", len(result.stdout))
    assert (worked["seconds"], worked["cpuSeconds"]) == (result.seconds, result.cpu_seconds)
    assert worked["cpuSeconds"] > 0 and 20 * MIB < worked["peakMemoryBytes"] < 60 * MIB
    assert kinds(record) == ["created", "snapshot", "forked", "rolled_back", "resumed", "paused", "ended"]
    subjects = [event["subject"] for event in record["events"] if "subject" in event]
    assert subjects[1:] == [snapshot.snapshot_id, child.sandbox_id, snapshot.snapshot_id]
    assert record["reason"] == "killed" and "commands.exitCode" in record["reportedByGuest"]
    usage = record["usage"]
    assert 40 * MIB <= usage["diskWrittenBytes"] < 60 * MIB and usage["peakMemoryBytes"] > 20 * MIB
    assert min(usage["cpuSeconds"], usage["runningSeconds"], usage["memoryByteSeconds"]) > 0

    first, second, last = map(
        json.loads, server.cli("record", "--selector", f"job={job['job']}").splitlines()
    )
    assert (first, second["state"]) == (record, "running")
    assert [(command["repeated"], command["cpuSeconds"]) for command in second["commands"]] == [(True, None)]
    totals = last["totals"]
    assert (totals["sandboxes"], totals["commands"], totals["reasons"]) == (2, 6, {"killed": 1})
    assert totals["usage"]["cpuSeconds"] == pytest.approx(usage["cpuSeconds"] + second["usage"]["cpuSeconds"])
    with project(server) as other:
        assert other.api("GET", f"/aenv/v1/sandboxes/{sandbox.sandbox_id}/record").status == 404
        assert aenv.Client(server.url, other.key).records(job)[0] == []
    client.delete_all(job)


@pytest.mark.vmm_neutral
def test_a_record_has_refusals_traffic_and_kills_for_memory(server, world):
    client = server.client
    sandbox = client.create("tools", internet=False, network={"allowOut": ["one.test"]})
    tries = [
        f"{host}:{hosts.PORT}" for host in ("one.test", hosts.TWO, hosts.TWO, hosts.PRIVATE, "three.test")
    ]
    client.run(sandbox, ["probe", "dial", *tries])
    assert client.run(sandbox, ["sh", "-c", "probe hold 64 | cat"], max_memory_mb=16).exceeded == "memory"
    client.kill(sandbox)

    record = client.record(sandbox)
    refused = {event["subject"]: event["count"] for event in record["events"] if event["kind"] == "refused"}
    assert refused.pop("three.test") > 0
    assert refused == {f"{hosts.TWO}:{hosts.PORT}/tcp": 2, f"{hosts.PRIVATE}:{hosts.PORT}/tcp": 1}
    assert [event["reportedByGuest"] for event in record["events"] if event["kind"] == "out_of_memory"] == [
        True
    ]
    assert 0 < record["usage"]["networkSentBytes"] < 10_000 and record["usage"]["networkReceivedBytes"] > 0


@pytest.mark.vmm_neutral
def test_a_record_has_a_containers_entry_point_and_execs(server, docker):
    container = docker.start(
        "--env=TOKEN=sesame-one", image="tools", command=["sh", "-c", "echo up; sleep 999"]
    )
    [listed] = server.api("GET", "/v2/sandboxes").json
    assert docker.try_cli("exec", container, "sh", "-c", "echo $TOKEN; exit 4").returncode == 4
    assert docker.try_cli("exec", container, "nowhere").returncode in (126, 127)
    server.client.run(listed["sandboxID"], ["true", "sesame-one"])
    docker.cli("kill", container)
    docker.cli("rm", container)
    entry_point, failed, missing, own = scripts(server.client.record(listed["sandboxID"]))
    assert (entry_point, failed) == (
        ("echo up; sleep 999", 137, "up\n"),
        ("echo $TOKEN; exit 4", 4, "${TOKEN}\n"),
    )
    assert missing[:2] == ("nowhere", 126) and "not found" in missing[2]
    assert own == ("${TOKEN}", 0, "")


@pytest.mark.vmm_neutral
def test_no_copy_of_a_stack_records_a_services_variable(server, tmp_path):
    compose = "services: {main: {image: tools, command: sleep 9999, environment: {TOKEN: sesame-one}}}"
    sandbox = stacks.start(server, tmp_path, compose)
    snapshot = sandbox.create_snapshot().snapshot_id
    for copy in sandbox, *fork(sandbox), server.create(snapshot):
        server.client.run(copy, ["echo", "sesame-one"])
        assert scripts(server.client.record(copy)) == [("${TOKEN}", 0, "${TOKEN}\n")]
    server.cli("template", "delete", snapshot)


@pytest.mark.vmm_neutral
@pytest.mark.one_node
def test_a_record_outlasts_the_server_and_the_vm_and_wakes_nothing(server):
    client = server.client
    sandbox = server.create("tools", envs={"TOKEN": "sesame-one"})
    script = "echo begun; until [ -e /go ]; do sleep 0.1; done; echo ended"
    start(sandbox, script)[0].disconnect()
    run(sandbox, "echo before")
    server.stop(signal.SIGKILL)
    server.start()
    run(sandbox, "touch /go; echo sesame-one", envs={"TOKEN": "sesame-two"})
    wait_until(lambda: not sandbox.commands.list())
    client.set_idle(sandbox, 1)
    wait_until(lambda: server.describe(sandbox).get("asleep"))
    expected = [(script, 0, "begun\nended\n"), ("echo before", 0, "before\n")]
    expected.append(("touch /go; echo ${TOKEN}", 0, "${TOKEN}\n"))
    assert scripts(client.record(sandbox)) == expected and server.describe(sandbox)["asleep"]

    client.set_idle(sandbox, None)
    run(sandbox, "echo last")
    os.kill(server.processes()[sandbox.sandbox_id], signal.SIGKILL)
    with pytest.raises(aenv.SandboxLost):
        client.run(sandbox, "true")
    record = client.record(sandbox)
    assert (scripts(record)[:4], record["reason"]) == ([*expected, ("echo last", 0, "last\n")], "lost")
    assert kinds(record) == ["created", "slept", "resumed", "ended"]
    server.cli("snapshot", "rm", server.ending(sandbox)["lastSnapshotID"])


@pytest.mark.vmm_neutral
@pytest.mark.slow
def test_a_record_is_bounded_and_says_so(server, sandbox):
    client = server.client
    for number in range(2005):
        client.run(sandbox, ["true", str(number)])
    client.run(sandbox, ["true", *["x" * 1000] * 100])
    record = client.record(sandbox)
    first, *_, last = record["commands"]
    assert (record["truncated"], len(record["commands"]), first["argv"]) == (True, 2000, ["true", "6"])
    assert last["argvTruncated"] and len("".join(last["argv"])) <= 4096 and kinds(record) == ["created"]
