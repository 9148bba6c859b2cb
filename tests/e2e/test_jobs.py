"""One call for all the sandboxes that a selector matches."""

import json

import aenv
import pytest
from harness import run
from projects import project

JOB = {"job": "a=b, c&d"}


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
