"""No caller starves another, of turns or of memory."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import SERVERS, hold, run, start, wait_until
from neighbours import frozen_snapshot, leaving_free, was_evicted

pytestmark = pytest.mark.one_node


@contextlib.contextmanager
def stuck_creates(server, snapshot, count):
    """They wait for a guest that never answers. At the end their VMMs are killed, which fails them."""

    def vmms():
        return {name: pid for name, pid in server.processes(with_spares=True).items() if name not in others}

    others = SERVERS | {own["sandboxID"] for own in server.api("GET", "/v2/sandboxes").json}
    wait_until(lambda: server.drop_spares() or not vmms())
    with ThreadPoolExecutor(count) as pool:
        creates = [
            pool.submit(server.api, "POST", "/v2/sandboxes", {"templateID": snapshot}) for _ in range(count)
        ]
        stuck = wait_until(lambda: len(found := vmms()) == count and found)
        try:
            yield
            assert not any(create.done() for create in creates), (
                "the others got through only once these had ended"
            )
        finally:
            for pid in stuck.values():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
    server.api("DELETE", f"/templates/{snapshot}")


@pytest.mark.vmm_neutral
@pytest.mark.long
def test_starts_that_wait_for_a_frozen_guest_hold_up_no_resume_and_no_reload(server, sandbox):
    hold(sandbox)
    sandbox.pause()
    snapshot = frozen_snapshot(server, server.create("tools"), 3600)
    with stuck_creates(server, snapshot, 2 * len(os.sched_getaffinity(0))):
        run(sandbox.connect(request_timeout=600), "probe ask resumed")
        server.reload()
        assert run(sandbox, "probe ask notes") == "resumed"
        assert run(server.create("tools"), "echo new") == "new"


@pytest.mark.heavy
@pytest.mark.long
def test_a_guest_that_outgrows_the_host_is_delayed_and_breaks_no_call(server, sandbox):
    idle, hog = server.create("tools"), server.create("tools")
    with leaving_free(server, 100, at_least=160):
        waiting, _ = start(sandbox, "echo started; until [ -e /done ]; do sleep 1; done; echo finished")
        grow = "probe fill /dev/shm/big 128 1 && probe sum /dev/shm/big"
        digest = run(hog, grow, timeout=0, request_timeout=0)
        assert was_evicted(server.api, idle) and was_evicted(server.api, hog)
        sandbox.files.write("/done", "")
        assert waiting.wait().stdout.split() == ["started", "finished"]
    assert run(idle, grow, timeout=0) == digest


@pytest.mark.vmm_neutral
def test_work_in_the_background_goes_on_after_an_eviction_with_no_call_to_wake_it(server, sandbox):
    def has_woken():
        return was_evicted(server.api, sandbox) and sandbox.sandbox_id in server.processes()

    with leaving_free(server, 80, at_least=192):
        run(sandbox, "(probe fill /dev/shm/big 160 1; while :; do :; done) > /dev/null 2>&1 &")
        wait_until(has_woken)
        sandbox.kill()


@pytest.mark.vmm_neutral
@pytest.mark.slow
def test_a_builds_vm_is_evicted_like_any_other_and_the_build_succeeds(server, sandbox, tmp_path):
    grow = "probe fill /dev/shm/big 300 1 && probe sum /dev/shm/big"
    (tmp_path / "Dockerfile").write_text(f"FROM tools\nRUN echo first > /first; {grow} > /sum\n")
    digest = run(sandbox, f"{grow}; rm /dev/shm/big", timeout=0)
    sandbox.kill()
    bystander = server.create("tools")
    with leaving_free(server, 160):
        waiting, _ = start(bystander, "echo started; until [ -e /done ]; do sleep 1; done; echo finished")
        server.cli("build", tmp_path, "--name", "grown")
        bystander.files.write("/done", "")
        assert waiting.wait().stdout.split() == ["started", "finished"]
    assert run(server.create("grown"), "cat /first /sum").split() == ["first", digest]
    server.kill_all()
    server.cli("template", "rm", "grown")


@pytest.mark.vmm_neutral
@pytest.mark.slow
def test_a_build_that_is_short_of_memory_stores_no_secret(server, tmp_path):
    secret = os.urandom(16).hex()
    step = "--mount=type=secret,id=token probe fill /dev/shm/big 128 1 && wc -c < /run/secrets/token > /size"
    (tmp_path / "Dockerfile").write_text(f"FROM tools\nRUN {step}\n")
    with leaving_free(server, 100, at_least=160):
        server.cli("build", tmp_path, "--name=tight", "--secret=id=token,env=TOKEN", env={"TOKEN": secret})
    assert run(server.create("tight"), "cat /size") == "32"
    server.settle()
    layers = list((server.home / "store/layers").iterdir())
    assert layers and [path.name for path in layers if secret.encode() in path.read_bytes()] == []
    server.kill_all()
    server.cli("template", "rm", "tight")
