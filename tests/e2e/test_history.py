"""The last day's figures."""

from collections import Counter

import pytest
from harness import wait_until
from projects import project

pytestmark = pytest.mark.vmm_neutral


def totals(reply):
    """The sums of the counts, and the highest of the levels."""
    found = Counter()
    for minute in reply.json["minutes"]:
        found.update({name: it["count"] for name, it in minute["operations"].items()} | minute["endings"])
        found |= {name: minute.get(name, 0) for name in ("sandboxes", "promisedBytes")}
    return dict(found)


@pytest.mark.one_node
def test_each_project_has_its_own_history_which_outlasts_reloads_and_restarts(server, tools):
    with project(server, tools) as red, project(server) as blue:
        before = totals(server.api("GET", "/aenv/v1/history"))
        first, second = red.create(), red.create()
        wait_until(lambda: totals(red.api("GET", "/aenv/v1/history")).get("sandboxes") == 2)
        first.pause()
        server.reload()
        first.kill()
        second.set_timeout(1)
        wait_until(lambda: not red.sandboxes())
        server.stop()
        server.start()

        expected = {
            "create": 2,
            "pause": 1,
            "killed": 1,
            "timeout": 1,
            "sandboxes": 2,
            "promisedBytes": 2 << 30,
        }
        assert totals(own := red.api("GET", "/aenv/v1/history")) == expected
        create = next(
            it["operations"]["create"] for it in own.json["minutes"] if "create" in it["operations"]
        )
        assert 0 < create["meanMs"] <= create["maxMs"]
        assert totals(server.api("GET", f"/aenv/v1/history?project={red.name}")) == expected
        assert totals(server.api("GET", "/aenv/v1/history"))["create"] >= before.get("create", 0) + 2
        assert blue.api("GET", "/aenv/v1/history").json["minutes"] == []
        assert blue.api("GET", f"/aenv/v1/history?project={red.name}").status == 403
        assert blue.api("GET", "/aenv/v1/jobs").json["jobs"] == []
