"""One suite for every lane. `scripts/test` runs it, as root, in a network namespace with no route out."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import cluster
import console
import engines
import images
import minio
import pytest
from certificates import certificate
from e2b import Sandbox
from harness import Server, wait_until
from sites import serving
from world import MOUNTS, World, unshare


def pytest_addoption(parser):
    parser.addoption("--target-dir", type=Path, default=Path("target"))
    parser.addoption("--vmm", default="qemu")
    parser.addoption("--disk-export", default="fuse")
    parser.addoption("--skip-lane", metavar="REASON")
    parser.addoption("--cluster", action="store_true", help="three nodes in place of one server")
    parser.addoption("--soak", action="store_true", help="use sizes that take minutes")
    parser.addoption("--rounds", type=int, default=20, help="of pause and resume")
    parser.addoption("--fault-seed", type=int, default=1)
    parser.addoption("--operations", type=int, help="of the fault run, which has a fault for every 25")
    parser.addoption("--shard", metavar="INDEX/COUNT", default="0/1")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--soak"):
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
    if config.getoption("--vmm") != "firecracker":
        items[:] = [item for item in items if not item.get_closest_marker("firecracker_only")]
    if config.getoption("--cluster"):
        items[:] = [item for item in items if not item.get_closest_marker("one_node")]
    index, count = map(int, config.getoption("--shard").split("/"))
    # Tests that share one of these fixtures stay together, because it takes long to make.
    groups = [[item for item in items if name in item.fixturenames] for name in ("trio", "far")]
    others = [item for item in items if not any(item in group for group in groups)]
    items[:] = others[index::count] + [item for group in groups[index::count] for item in group]
    if reason := config.getoption("--skip-lane"):
        for item in items:
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(scope="session")
def target(pytestconfig):
    return pytestconfig.getoption("--target-dir").resolve()


@pytest.fixture(scope="session")
def probe(target):
    return target / "probe/release/aenv-probe"


@pytest.fixture(scope="session")
def tools(probe, tmp_path_factory):
    return images.layout(tmp_path_factory.mktemp("tools"), [images.tools_layer(probe)])


@pytest.fixture(scope="session")
def soak(pytestconfig):
    return pytestconfig.getoption("--soak")


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    """The files of a certificate authority that the suite's servers trust."""
    files = certificate(tmp_path_factory.mktemp("authority"), "suite")
    os.environ["SSL_CERT_DIR"] = str(files[0].parent)
    return files


@pytest.fixture(scope="session")
def server(pytestconfig, target, tools, authority, tmp_path_factory):
    routes = Path("/proc/self/net/route").read_text().splitlines()[1:]
    assert not routes, "there is a route out: run this through scripts/test"
    unshare(MOUNTS)
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    for name in [name for name in os.environ if name.startswith(("AENV_", "E2B_")) and name != "AENV_ASSETS"]:
        del os.environ[name]

    work = tmp_path_factory.mktemp("server")
    os.environ["XDG_CONFIG_HOME"] = os.environ["DOCKER_CONFIG"] = str(work)
    lane = pytestconfig.getoption("--vmm"), pytestconfig.getoption("--disk-export")
    # Longer than a socket's address may be, and with characters that QEMU's options treat specially.
    program, home = target / "debug/aenv", work / ("a home, with=" + "x" * 100)
    with contextlib.ExitStack() as stack:
        if pytestconfig.getoption("--cluster"):
            s3 = stack.enter_context(minio.serving(minio_program(target), tmp_path_factory.mktemp("s3")))
            server = stack.enter_context(cluster.running(program, home, lane, s3))
        else:
            server = stack.enter_context(alone(Server(program, home, *lane)))
        os.environ.update(server.e2b_environment())
        server.cli("pull", f"oci:{tools}", "--name", "tools")
        yield server
    shutil.rmtree(work)


@contextlib.contextmanager
def alone(server):
    try:
        server.start()
        yield server
    finally:
        server.stop()
    server.wait_until_gone()


@pytest.fixture(autouse=True)
def leaves_nothing_behind(server):
    """Once a test's sandboxes are killed, no process, mount, device, namespace or file of theirs remains."""

    def footprint_without_vms():
        server.drop_spares()
        wait_until(lambda: not server.slots())
        server.settle()
        # A worker that a reload has replaced finishes the spare that it is starting, and then stops it.
        held = server.footprint()
        return not held.keys() & {"vms", "slots", "namespaces"} and held

    before = wait_until(footprint_without_vms, server.footprint)
    yield
    server.kill_all()
    wait_until(lambda: server.footprint() == before, lambda: f"{before} became {server.footprint()}")


@pytest.fixture
def sandbox(server):
    """Busybox and the probe."""
    return Sandbox.create("tools", timeout=3600)


@pytest.fixture
def tidied(server):
    with server.tidied():
        yield


@pytest.fixture
def page(server):
    """The console, signed in with the server's own key."""
    with console.signed_in(server) as page:
        yield page


@pytest.fixture
def docker(server, target, tmp_path):
    """Docker's clients, with a relay to the server."""
    if not (target / "docker-clients/bin/docker").exists():
        pytest.skip("Docker's CLI could not be installed from conda-forge")
    with engines.relay(server, target, tmp_path) as engine:
        yield engine
        engine.clear()


@pytest.fixture(scope="session")
def world(server, tmp_path_factory):
    world = World(tmp_path_factory.mktemp("world"))
    yield world
    world.close()


@pytest.fixture
def sites(world, authority, tmp_path):
    with serving(world, tmp_path, authority) as sites:
        yield sites


def minio_program(target):
    if not (program := target / "minio/bin/minio").exists():
        pytest.skip("MinIO could not be installed from conda-forge")
    return program


@pytest.fixture(scope="module")
def s3(target, tmp_path_factory):
    with minio.serving(minio_program(target), tmp_path_factory.mktemp("s3")) as proxy:
        yield proxy
