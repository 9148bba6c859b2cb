"""Docker inside a sandbox, and the kernel's modules that it needs."""

import subprocess

import pytest
from e2b import CommandExitException, Sandbox
from harness import run, wait_until
from images import tools_layer
from test_ingress import fetch
from world import HOST, PORT

DATA = "/var/lib/docker", "/var/lib/containerd"


def filesystems(sandbox):
    mounts = (line.split() for line in run(sandbox, "cat /proc/mounts").splitlines())
    return {place: kind for _, place, kind, *_ in mounts if place in DATA}


@pytest.mark.heavy
def test_modules_load_on_demand_also_after_a_pause(sandbox):
    assert "bridge" not in run(sandbox, "cat /proc/modules")
    sandbox.pause()
    assert "bridge" in run(sandbox.connect(), "ip link add joined type bridge && cat /proc/modules")


@pytest.mark.vmm_neutral
def test_an_engine_that_is_installed_later_gets_its_data_on_ext4_and_exports_omit_that(
    server, sandbox, tmp_path
):
    assert filesystems(sandbox) == {}
    run(sandbox, "touch /bin/dockerd")
    wait_until(lambda: sandbox.files.exists("/var/run/docker.sock"))
    assert filesystems(sandbox) == dict.fromkeys(DATA, "ext4")

    run(sandbox, "echo kept > /var/lib/docker/file")
    snapshot = sandbox.create_snapshot(mode="filesystem").snapshot_id
    assert run(Sandbox.create(snapshot), "cat /var/lib/docker/file") == "kept"

    server.cli("snapshot", "export", snapshot, f"oci:{tmp_path}/out:one")
    subprocess.run(["umoci", "unpack", "--image", f"{tmp_path}/out:one", tmp_path / "bundle"], check=True)
    assert list((tmp_path / "bundle/rootfs/var/lib/docker").iterdir()) == []


@pytest.mark.slow
def test_while_the_engine_starts_info_and_version_fail_and_other_commands_wait(server, target):
    sandbox = Sandbox.create(server.cli("pull", f"docker-archive:{target}/docker.tar"), timeout=3600)
    run(sandbox, r"printf '#!/bin/sh\nsleep 9999\n' > $(command -v dockerd)", user="root")
    waiting = sandbox.commands.run("docker ps", background=True, timeout=0)
    waiting.disconnect()
    for command in "info", "version":
        with pytest.raises(CommandExitException, match="dockerd is still starting"):
            run(sandbox, f"docker {command} >&2", timeout=0)
    assert waiting.pid in [process.pid for process in sandbox.commands.list()]


@pytest.mark.slow
@pytest.mark.vmm_neutral
def test_an_engine_is_started_again_if_its_containerd_was_late_but_not_if_it_is_broken(server, target):
    sandbox = Sandbox.create(server.cli("pull", f"docker-archive:{target}/docker.tar"), timeout=3600)
    dockerd, containerd = run(sandbox, "command -v dockerd; command -v containerd", user="root").split()

    def replace(program, script):
        sandbox.files.write("/script", f"#!/bin/sh\n{script}\n", user="root")
        run(sandbox, f"mv {program} /real && install /script {program}", user="root")

    def ping():
        """Docker's client would try several times."""
        return run(sandbox, "curl --silent --unix-socket /var/run/docker.sock http://docker/_ping", timeout=0)

    replace(dockerd, "echo broken")
    assert ping().startswith("dockerd did not start")
    assert run(sandbox, "cat /var/log/docker.log") == "broken"

    run(sandbox, f"mv /real {dockerd}", user="root")
    replace(containerd, f"mv /real {containerd}; exec sleep 9999")
    assert ping() == "OK"
    assert "timeout waiting for containerd" in run(sandbox, "cat /var/log/docker.log")


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_container_runs_on_a_bridge_and_survives_a_pause(server, world, target, probe):
    def docker(arguments):
        return run(sandbox, f"docker {arguments}", timeout=0)

    def is_reachable_both_ways():
        outward = docker(f"exec kept probe dial one.test:{PORT}")
        return outward == HOST and fetch(server, sandbox, 8080)[0] == 200

    sandbox = Sandbox.create(server.cli("pull", f"docker-archive:{target}/docker.tar"), timeout=3600)
    sandbox.files.write("tools.tar", tools_layer(probe))
    docker("import tools.tar tools")
    assert docker("info --format '{{.DockerRootDir}} {{.DriverStatus}}'").startswith(
        "/var/lib/docker [[Backing Filesystem extfs]"
    )
    assert filesystems(sandbox) == dict.fromkeys(DATA, "ext4")

    docker("run --detach --name kept --publish 8080:80 tools sh -c 'probe hold 0 & probe serve 0.0.0.0:80'")
    wait_until(lambda: docker("logs kept").split() == ["ready", "ready"])
    assert "master docker0" in run(sandbox, "ip link show type veth")
    assert is_reachable_both_ways()
    docker("exec kept probe ask before")

    sandbox.pause()
    sandbox.connect()
    assert docker("exec kept probe ask notes") == "before"
    assert is_reachable_both_ways()
    address = docker("inspect --format '{{.NetworkSettings.Networks.bridge.IPAddress}}' kept")
    assert "GET /neighbour" in docker(f"run --rm tools wget -q -O - http://{address}/neighbour")

    docker("update --restart always kept")
    sandbox.pause(mode="filesystem")
    sandbox.connect()
    wait_until(lambda: fetch(server, sandbox, 8080)[0] == 200, patience=600)
