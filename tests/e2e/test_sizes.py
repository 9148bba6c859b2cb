"""Sandboxes that change their size."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import SandboxException, Template
from harness import fork, hold, run


def size(server, sandbox):
    """Its CPUs and memory as its user is told. Its guest must see the same, less the kernel's own memory."""
    told = [server.describe(sandbox)[name] for name in ("cpuCount", "memoryMB")]
    cpus, total, limit = map(
        int, run(sandbox, "nproc; free -m | awk '/Mem/{print $2}'; cat /sys/fs/cgroup/memory.max").split()
    )
    assert run(sandbox, "cat /sys/fs/cgroup/cpu.max") == f"{cpus}00000 100000"
    assert [cpus, limit >> 20] == told and 0 < told[1] - total < 128
    return told


@pytest.mark.heavy
def test_a_resizable_sandbox_grows_and_keeps_its_memory(server):
    sizes = {"cpu_count": 1, "memory_mb": 512, "max_cpu_count": 2, "max_memory_mb": 1024}
    Template.build(Template().from_template("tools"), "elastic", **sizes)
    assert size(server, server.create("elastic", cpu_count=2, memory_mb=640)) == [2, 640]
    for wrong in {"cpu_count": 3}, {"memory_mb": 384}, {"memory_mb": 600}, {"memory_mb": 1152}:
        with pytest.raises(SandboxException, match="400.*ask for"):
            server.create("elastic", **wrong)

    sandbox = server.create("elastic")
    assert size(server, sandbox) == [1, 512]
    hold(sandbox)
    run(sandbox, "probe ask kept")
    sandbox.pause()
    sandbox.connect(on_resume={"cpu_count": 2, "memory_mb": 1024})
    assert [size(server, it) for it in (sandbox, *fork(sandbox))] == [[2, 1024]] * 2
    assert run(sandbox, "probe ask notes") == "kept"
    sandbox.pause()
    with pytest.raises(SandboxException, match="400"):
        sandbox.connect(on_resume={"memory_mb": 512})
    server.cli("template", "delete", "elastic")


@pytest.mark.vmm_neutral
def test_any_sandbox_resumes_from_its_disk_in_another_size_and_with_auto_pause(server, sandbox):
    route = f"/sandboxes/{sandbox.sandbox_id}/connect"
    assert "pause it first" in server.api("POST", route, {"memoryMB": 512}).json["message"]
    run(sandbox, "echo kept >/file; sync")
    sandbox.pause()
    assert "memory=false" in server.api("POST", route, {"memoryMB": 512}).json["message"]
    resumed = server.api(
        "POST", route, {"memoryMB": 512, "memory": False, "autoPause": True, "timeout": 600}
    ).json
    assert (
        resumed["lifecycle"] == server.describe(sandbox)["lifecycle"]
        and resumed["lifecycle"]["onTimeout"] == "pause"
    )
    assert size(server, sandbox) == [1, 512] and run(sandbox, "cat /file") == "kept"

    sandbox.pause()
    request = (
        "POST",
        f"/sandboxes/{sandbox.sandbox_id}/resume",
        {"memoryMB": 1024, "memory": False, "timeout": 600},
    )
    with ThreadPoolExecutor(4) as threads:
        assert [it.status for it in threads.map(lambda _: server.api(*request), range(4))].count(201) == 1
    assert size(server, sandbox) == [1, 1024], "the resumes that came second have undone nothing"
