"""One call for all the sandboxes that a selector matches."""

import json
from datetime import UTC, datetime

import aenv
import pytest
from harness import run, wait_until
from projects import project

JOB = {"job": "a=b, c&d"}


@pytest.mark.heavy
def test_a_selector_pauses_resumes_and_deletes_its_own_and_tells_of_each(server):
    def results(outcomes):
        return [(outcome.sandbox_id, outcome.result) for outcome in outcomes]

    one, two = (server.create("tools", metadata=JOB | {"part": part}) for part in "12")
    other, ids = server.create("tools", metadata={"job": "else"}), [one.sandbox_id, two.sandbox_id]
    run(two, "echo kept > /dev/shm/note")
    told = json.loads(server.cli("pause", "--selector", f"job={JOB['job']}", "--selector", "part=1"))
    assert told == [{"sandboxID": ids[0], "result": "done"}]
    assert results(server.client.pause_all(JOB)) == [(ids[0], "unchanged"), (ids[1], "done")]
    assert [server.describe(own)["state"] for own in (one, two, other)] == ["paused", "paused", "running"]

    one.connect()
    assert results(server.client.resume_all(JOB)) == [(ids[0], "unchanged"), (ids[1], "done")]
    assert run(two, "cat /dev/shm/note") == "kept"
    assert results(server.client.delete_all(JOB)) == [(id, "done") for id in ids]
    assert json.loads(server.cli("rm", "-l", f"job={JOB['job']}")) == []
    assert [own["sandboxID"] for own in server.api("GET", "/v2/sandboxes").json] == [other.sandbox_id]


@pytest.mark.vmm_neutral
def test_one_failure_does_not_stop_the_rest_and_other_projects_are_out_of_reach(server, tools):
    with project(server, tools) as red:
        for _ in range(2):
            red.api("POST", "/v2/sandboxes", {"templateID": "tools", "metadata": JOB, "timeout": 3600})
        assert server.client.delete_all(JOB) == []
        client = aenv.Client(server.url, red.key)
        client.pause_all(JOB)
        red.limit("--running", "1")
        done, failed = sorted(client.resume_all(JOB), key=lambda outcome: outcome.result)
        assert (done.result, failed.result) == ("done", "failed") and "maximum number" in failed.error

    with pytest.raises(aenv.Error, match="400.*selector is empty"):
        server.client.delete_all({})
    assert "two values" in server.refusal("rm", "-l", "job=a", "-l", "job=b")
    assert "cannot be used" in server.refusal("pause", "abc", "-l", "job=a")


@pytest.mark.vmm_neutral
def test_a_resume_keeps_the_time_that_was_left_unless_it_is_given_one(server):
    client = server.client
    sandbox = client.create("tools", metadata=JOB, timeout=1700)
    for resume, expected in [
        (lambda: client.resume_all(JOB), 1700),
        (lambda: client.resume(sandbox), 1700),
        (lambda: server.cli("resume", sandbox.sandbox_id), 1700),
        (lambda: server.api("POST", f"/v2/sandboxes/{sandbox.sandbox_id}/connect"), 1700),
        (lambda: client.resume_all(JOB, timeout=700), 700),
    ]:
        client.pause(sandbox)
        resume()
        left = datetime.fromisoformat(server.describe(sandbox)["endAt"]) - datetime.now(UTC)
        assert expected - 300 < left.total_seconds() <= expected


@pytest.mark.vmm_neutral
def test_snapshots_expire_or_go_with_their_job_and_their_descendants_keep_their_place(server):
    def listed():
        return {
            own["snapshotID"]: own
            for own in server.api("GET", "/snapshots").json
            if own.get("metadata") == job
        }

    client, job = server.client, {"job": "snapshots"}
    sandbox = client.create("tools", metadata=job)
    client.pause(sandbox)
    first, middle, last = (client.snapshot(sandbox).snapshot_id for _ in range(3))
    named = client.snapshot(sandbox, name="of-the-job").snapshot_id
    brief = server.cli("snapshot", "create", sandbox.sandbox_id, "--ttl", "1")
    client.delete_snapshot(middle)
    parents = {node.id: (node.kind, node.parent_id) for node in client.tree(sandbox).nodes}
    assert (parents[last], parents[middle]) == (("snapshot", middle), ("gone", first))
    wait_until(lambda: brief not in listed())
    assert set(listed()) == {first, last, named}

    client.delete_all(job)
    assert set(listed()) == {named}
    parents = {node.id: node.parent_id for node in client.tree(named).nodes}
    assert [parents[id] for id in (named, last, middle, first)] == [last, middle, first, sandbox.sandbox_id]
    client.delete_snapshot(named)


@pytest.mark.vmm_neutral
def test_a_mistyped_option_is_refused_with_the_right_name(server):
    commands, command = f"/aenv/v1/sandboxes/{'0' * 24}/commands", {"key": "k", "argv": ["true"]}
    for method, path, body, words in [
        (
            "POST",
            "/v2/sandboxes",
            {"templateID": "tools", "metadata": {"aenv.layer": "a"}},
            'mean "aenv.layers"',
        ),
        (
            "POST",
            "/v2/sandboxes",
            {"templateID": "tools", "metadata": {"AENV.Idle": "5"}},
            'mean "aenv.idle"',
        ),
        ("POST", "/v2/sandboxes", {"templateID": "tools", "change": {}}, 'mean "changes"'),
        ("POST", commands, command | {"memoryMB": 64}, 'mean "maxMemoryMB"'),
        ("POST", commands, command | {"shell": True}, "one of argv, cwd"),
        ("POST", "/aenv/v1/images", {"name": "a", "layers": [], "cpucount": 1}, 'mean "cpuCount"'),
        ("POST", "/aenv/v1/stacks", {"sandbox": {"templateId": "a"}}, 'mean "templateID"'),
        ("GET", "/aenv/v1/templates/tools/diff?run_copy=true", None, 'mean "runCopy"'),
    ]:
        reply = server.api(method, path, body)
        assert (reply.status, words in reply.json["message"]) == (400, True), reply.json
