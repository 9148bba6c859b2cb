"""Giving memory back, and what happens when it runs short all the same."""

from pathlib import Path

import pytest
from e2b import Sandbox, SandboxState
from harness import hold, run, start, wait_until
from neighbours import leaving_free

pytestmark = pytest.mark.one_node
MIB = 1 << 20


def private_bytes(server, sandbox):
    status = Path(f"/proc/{server.processes()[sandbox.sandbox_id]}/status").read_text()
    return int(status.split("RssAnon:")[1].split()[0]) << 10


def fill_cache(server, sandbox, mib):
    run(sandbox, f"probe fill /big {mib} 1 && sync", timeout=0)
    return private_bytes(server, sandbox)


@pytest.mark.vmm_neutral
def test_the_idlest_sleep_when_memory_is_short_and_wake_unnoticed(server):
    idle, doomed, busy = (Sandbox.create("tools", timeout=3600) for _ in range(3))
    hold(idle, 16)
    digest, deadline = run(idle, "probe ask sum"), idle.get_info().end_at
    with leaving_free(server, 80):
        process, _ = start(busy, "echo started; probe hold 160")
        wait_until(lambda: not {idle.sandbox_id, doomed.sandbox_id} & set(server.processes()))
        assert (idle.get_info().state, idle.get_info().end_at) == (SandboxState.RUNNING, deadline)
        assert "put to sleep" in str(server.api("GET", f"/v2/sandboxes/{idle.sandbox_id}/logs").json)

        doomed.set_timeout(1)
        wait_until(lambda: server.api("GET", f"/sandboxes/{doomed.sandbox_id}").status == 404)
        process.disconnect()
        busy.kill()
        assert run(idle, "probe ask sum") == digest


@pytest.mark.slow
def test_a_newcomer_displaces_an_idle_sandbox_but_not_a_busy_one(server, sandbox):
    process, _ = start(sandbox, "probe hold 64")
    with leaving_free(server, 112):
        process = sandbox.commands.connect(process.pid, timeout=0)
        reply = server.api("POST", "/v2/sandboxes", {"templateID": "tools"})
        assert (reply.status, reply.headers["Retry-After"]) == (429, "5")
        assert "maximum number of concurrent" in reply.json["message"]

        process.disconnect()
        Sandbox.create("tools")
        assert sandbox.sandbox_id not in server.processes()


@pytest.mark.slow
@pytest.mark.parametrize("has_damon", [True, False])
def test_a_cold_page_cache_goes_back_to_the_host(server, sandbox, has_damon):
    if not has_damon:
        run(sandbox, "cd /sys/module/damon_reclaim; echo N > parameters/enabled; mount -t tmpfs none .")
    full = fill_cache(server, sandbox, 128)
    digest = run(sandbox, "probe sum /big", timeout=0)
    wait_until(lambda: private_bytes(server, sandbox) < full - 96 * MIB)
    assert run(sandbox, "probe sum /big", timeout=0) == digest


@pytest.mark.slow
def test_the_balloon_takes_a_warm_page_cache_and_gives_way_to_the_guest(server, sandbox):
    def cached_mib():
        return int(run(sandbox, "grep ^Cached: /proc/meminfo").split()[1]) >> 10

    # So that only the balloon can have done it.
    run(sandbox, "cd /sys/module/damon_reclaim/parameters; echo N > enabled; echo 9000000000 > min_age")
    used = sandbox.get_metrics()[-1].mem_used
    full = fill_cache(server, sandbox, 192)
    with leaving_free(server, 120):
        wait_until(lambda: private_bytes(server, sandbox) < full - 64 * MIB)
        # What the balloon takes is not the sandbox's use.
        assert max(sample.mem_used for sample in sandbox.get_metrics()) < used + 32 * MIB
        assert cached_mib() < 128
        hold(sandbox, 128)
