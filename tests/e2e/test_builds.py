"""Builds outlive their server, and keep to their project's share of the host."""

import contextlib
import gzip
import json
import os
import secrets
import shutil
import signal
import sqlite3
import subprocess
from http.client import HTTPConnection

import cluster
import images
import minio
import pytest
import registry
from e2b import Template
from harness import Server, filled, hold, run, small_disk, wait_until
from projects import Project, project
from world import ONE, PORT

pytestmark = pytest.mark.vmm_neutral
MIB = 1 << 20
# A command that the test ends, by closing the connection that it gets.
GATE = f"probe follow {ONE}:{PORT}"


@pytest.fixture
def gate(world):
    """Waits until a step has reached the gate, and returns its connection."""
    world.greeter.forget()
    return lambda: world.greeter.clients.get(timeout=180)


@pytest.fixture
def team(server, tools):
    with project(server, tools) as own:
        yield own


def command(text):
    """A step that the cache does not have."""
    return {"run": {"argv": ["sh", "-c", f"{text} # {secrets.token_hex(4)}"], "env": {}}}


def begin(caller, *actions, **sizes):
    steps = [{"place": f"step {n}", "title": f"step {n}", "action": it} for n, it in enumerate(actions, 1)]
    plan = {"stages": [{"base": {"template": "tools"}, "steps": steps}], "defaults": {"env": {}}}
    reply = caller.api("POST", "/aenv/v1/builds", {"name": f"b{secrets.token_hex(4)}", "plan": plan, **sizes})
    assert reply.status == 202, reply.json
    return reply.json["id"]


def report(caller, build):
    return caller.api("GET", f"/aenv/v1/builds/{build}").json


def outcome(caller, build):
    return wait_until(lambda: (seen := report(caller, build)).get("status") in ("ready", "error") and seen)


def succeeds(caller, build):
    seen = outcome(caller, build)
    assert seen["status"] == "ready", seen
    return seen["lines"]


def used(team):
    return json.loads(team.cli("quota", "show"))["used"]


def crash(server):
    server.stop(signal.SIGKILL)
    server.start()


@pytest.mark.one_node
@pytest.mark.long
def test_aenv_build_rides_out_reloads_a_crash_and_a_stop(server, gate, tmp_path):
    (tmp_path / "file").write_text("copied")
    (tmp_path / "Dockerfile").write_text(f"FROM tools\nRUN probe random | tee /n\nRUN {GATE}\nCOPY file /\n")
    requested = server.api("POST", "/v3/templates", {"name": "patient"}).json["buildID"]

    def restart():
        server.stop()
        server.start()

    arguments = [server.program, "--home", server.home, "build", tmp_path, "--name=hardy", "--no-cache"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as client:
        # More than a build may have crashes.
        for interrupt in server.reload, lambda: crash(server), server.reload, restart:
            with gate():
                interrupt()
            assert report(server, "hardy")["status"] == "building"
        gate().close()
        log = client.stderr.read()
    assert client.returncode == 0, log
    # The step before the gate was forced, and still ran only once.
    [number] = [line for line in log.splitlines() if len(line) == 32 and line.isalnum()]
    assert run(server.create("hardy"), "cat /n /file").split() == [number, "copied"]

    start = server.api("POST", f"/v2/templates/patient/builds/{requested}", {"fromTemplate": "tools"})
    assert start.status == 202
    succeeds(server, requested)


@pytest.mark.one_node
def test_an_sdk_build_logs_in_again_after_a_crash_and_its_password_is_not_stored(
    server, target, tools, gate, tmp_path
):
    with registry.running(target, tmp_path) as host:
        registry.push(tools, f"{host}/private/tools")
        recipe = Template().from_image(f"{host}/private/tools", username="someone", password="pass:word")
        info = Template.build_in_background(recipe.run_cmd(GATE), "private", cpu_count=1)
        with gate():
            assert b"pass:word" not in server.catalog_bytes()
            crash(server)
        assert Template.get_build_status(info).status == "building"
        gate().close()
        succeeds(server, info.build_id)
    assert Template.get_build_status(info).status == "ready" and Template.exists("private")


@pytest.mark.one_node
def test_a_build_is_given_up_after_three_crashes(server, gate):
    build = begin(server, command(GATE))
    for _ in range(3):
        assert report(server, build)["status"] != "error"
        with gate():
            crash(server)
    seen = outcome(server, build)
    assert seen["place"] == "step 1" and "crashed 3 times" in seen["message"]


def test_sleeping_builds_keep_no_other_from_running(server, gate):
    sleepers = [begin(server, command(GATE)) for _ in range(4)]
    with contextlib.ExitStack() as asleep:
        for _ in sleepers:
            asleep.enter_context(gate())
        succeeds(server, begin(server, command("true")))
        assert {report(server, build)["status"] for build in sleepers} == {"building"}
    for build in sleepers:
        succeeds(server, build)


def test_a_builds_vm_counts_in_the_quota(team, gate):
    def waits_for(build, cause):
        wait_until(lambda: any("waiting" in line and cause in line for line in report(team, build)["lines"]))

    team.limit("--memory", "1024")
    refusal = outcome(team, begin(team, command("true"), memoryMB=2048))["message"]
    assert "quota of 1024" in refusal and "aenv quota set" in refusal

    first = begin(team, command(GATE))
    with gate():
        seen = used(team)
        assert [seen[what] for what in ("builds", "running", "cpuCount", "memoryMB")] == [1, 0, 1, 1024]
        assert team.api("POST", "/v2/sandboxes", {"templateID": "tools"}).status == 429
        second = begin(team, command("true"))
        waits_for(second, "memory")
        team.limit("--builds", "1")
        cancelled = begin(team, command("true"))
        waits_for(cancelled, "running builds")
        team.api("DELETE", f"/aenv/v1/builds/{cancelled}")
        assert "cancelled" in outcome(team, cancelled)["message"]
    for build in first, second:
        succeeds(team, build)
    assert used(team)["builds"] == 0


@pytest.mark.parametrize("zeros", ["running cpu memory sandboxes templates", "storage"])
def test_a_project_whose_quota_is_zero_stores_nothing(server, team, tmp_path, zeros):
    layer = images.layer(images.entry("noise", os.urandom(1024)))
    image = images.layout(tmp_path, [layer])
    signed = team.api("GET", "/templates/any/files/hash").json["url"].split(str(server.port), 1)[1]
    team.limit(*(f"--{flag}=0" for flag in zeros.split()))
    plan = {"stages": [{"base": "scratch", "steps": []}], "defaults": {"env": {}}}
    before = server.stored_bytes()
    for method, path, body in [
        ("PUT", "/aenv/v1/uploads/key", layer),
        ("PUT", signed, layer),
        ("PUT", f"/aenv/v1/layers/{images.digest(layer)}", layer),
        ("POST", "/aenv/v1/pulls", {"reference": "127.0.0.1:1/image"}),
        ("POST", "/aenv/v1/builds", {"name": "app", "plan": plan}),
    ]:
        reply = team.api(method, path, body)
        assert reply.status == 403 and "quota of 0" in reply.json["message"], (path, reply)
    assert "quota of 0" in team.refusal("pull", f"oci:{image}", "--name", "more")
    assert server.stored_bytes() == before
    assert not [file for node in server.nodes for file in node.home.glob(f"uploads/*.{team.name}")]


def test_stored_bytes_count_once_and_caches_make_room(team):
    def write(name, mib):
        return f"dd if=/dev/urandom of=/{name} bs=1M count={mib} && sync"

    def snapshot():
        return team.api("POST", f"/sandboxes/{sandbox.sandbox_id}/snapshots", {"memory": False})

    image = used(team)["storageMB"]
    assert image > 0
    team.limit("--storage", str(image + 24))
    receiver, path = team.server.nodes[0], "/aenv/v1/uploads/old"
    assert receiver.api("PUT", path, bytes(12 * MIB), key=team.key).status == 204
    assert used(team)["storageMB"] == image + 12

    # The step's result does not fit beside the upload, which no build is using.
    built = begin(team, command(write("built", 14)))
    succeeds(team, built)
    assert image + 14 <= used(team)["storageMB"] < image + 24
    for node in team.server.nodes:
        # A build on another node leaves the receiver its file, which is refused because it no longer fits.
        may_have_file = node is receiver and len(team.server.nodes) > 1
        assert node.api("GET", path, key=team.key).status in ({403, 404} if may_have_file else {404})
    assert "MiB of storage" in outcome(team, begin(team, command(write("more", 14))))["message"]

    # The layer of an earlier pause counts too.
    sandbox = team.create()
    run(sandbox, write("paused", 14), user="root")
    team.cli("pause", "--no-memory", sandbox.sandbox_id)
    team.server.settle()
    sandbox.connect()
    refusal = snapshot()
    assert refusal.status == 403 and "delete some" in refusal.json["message"]
    assert team.api("DELETE", f"/templates/{built}").status == 204
    assert [snapshot().status for _ in range(2)] == [201, 201]
    assert image + 14 <= used(team)["storageMB"] <= image + 24


def test_layers_count_from_their_upload(team):
    def put(layer):
        return team.api("PUT", f"/aenv/v1/layers/{images.digest(layer)}", layer)

    def zeros(name, mib):
        return gzip.compress(images.layer(images.entry(name, bytes(mib * MIB))))

    image = used(team)["storageMB"]
    team.limit("--storage", str(image + 4))
    assert put(zeros("fits", 2)).status == 204
    assert image + 2 <= used(team)["storageMB"] <= image + 3
    # Its size shows only once it has been converted.
    refusal = put(zeros("expands", 8))
    assert refusal.status == 400 and "MiB of storage" in refusal.json["message"]
    assert put(zeros("later", 0)).status == 403


@pytest.mark.one_node
def test_setting_a_storage_quota_counts_older_templates(server, team):
    image = used(team)["storageMB"]
    # As after an upgrade or a reindex.
    with contextlib.closing(sqlite3.connect(server.home / "catalog/catalog.db")) as catalog, catalog:
        for table in "storage_holds", "stored_objects":
            catalog.execute(f"DELETE FROM {table} WHERE project = ?", [team.name])
    assert used(team)["storageMB"] == 0
    team.limit("--storage", "1000")
    assert used(team)["storageMB"] == image > 0
    assert team.api("DELETE", "/templates/tools").status == 204
    assert used(team)["storageMB"] == 0


@pytest.mark.one_node
def test_uploads_never_fill_the_disk_or_push_out_another_project(server):
    def put(own, key, mib):
        return own.api("PUT", f"/aenv/v1/uploads/{key}", bytes(mib * MIB))

    def unfinished(own, key, mib):
        connection = HTTPConnection(server.host, server.port)
        headers = {"X-API-KEY": own.key, "Content-Length": str(30 * MIB)}
        connection.request("PUT", f"/aenv/v1/uploads/{key}", bytes(mib * MIB), headers)
        return contextlib.closing(connection)

    def sizes():
        found = []
        for file in directory.iterdir():
            # The server deletes an upload that has broken off.
            with contextlib.suppress(FileNotFoundError):
                found.append(file.stat().st_size)
        return found

    # Uploads may take a quarter of it, and one project's unfinished ones half of that.
    with (
        small_disk(server.home / "uploads", 256) as directory,
        project(server) as greedy,
        project(server) as modest,
    ):
        assert put(modest, "few", 8).status == 204
        assert {put(greedy, f"flood{number}", 16).status for number in range(20)} == {204}
        assert sum(sizes()) <= 64 * MIB
        assert modest.api("GET", "/aenv/v1/uploads/few").status == 204
        refusal = put(greedy, "large", 40)
        assert refusal.status == 507 and "31 MiB" in refusal.json["message"]

        with unfinished(greedy, "slow", 25):
            wait_until(lambda: 25 * MIB in sizes())
            assert (put(greedy, "second", 10).status, put(modest, "second", 10).status) == (429, 204)
        wait_until(lambda: 25 * MIB not in sizes())
        assert put(greedy, "second", 10).status == 204


@pytest.mark.heavy
@pytest.mark.one_node
@pytest.mark.slow
def test_a_project_without_a_quota_leaves_room_on_the_disk_for_others(server, tools, tmp_path):
    def put_layer(own, mib):
        layer = images.layer(images.entry("noise", os.urandom(int(mib * MIB))))
        reply = own.api("PUT", f"/aenv/v1/layers/{images.digest(layer)}", layer)
        small.settle()
        return reply

    with small_disk(tmp_path, 768) as home:
        small = Server(server.program, home, server.vmm, server.disk_export)
        small.start()
        try:
            greedy, modest = Project(small), Project(small)
            for own in greedy, modest:
                own.cli("pull", f"oci:{tools}", "--name", "tools")
            sandbox = modest.create()
            hold(sandbox, 8)
            small.settle()

            # The reserve of this disk is 128 MiB.
            # The server reads a small request to its end even if it refuses it.
            with filled(home, but=288 * MIB):
                assert [put_layer(greedy, 16).status for _ in range(4)] == [204] * 4
                refusal = next(reply for _ in range(99) if (reply := put_layer(greedy, 0.5)).status != 204)
                assert refusal.status == 507 and f"project {greedy.name} stores" in refusal.json["message"]
                assert shutil.disk_usage(home).free > 192 * MIB
                assert greedy.api("PUT", "/aenv/v1/uploads/more", bytes(MIB)).status == 507
                assert put_layer(modest, 4).status == 204
                assert (
                    "projects that store less" in outcome(greedy, begin(greedy, command("true")))["message"]
                )
                sandbox.pause()
                sandbox.connect()

            # A step that is running stops at the reserve too, and a snapshot may use that.
            build = begin(modest, command("echo begun; sleep 600"))
            wait_until(lambda: "begun" in report(modest, build)["lines"])
            with filled(home, but=120 * MIB):
                assert "kept for running sandboxes" in outcome(modest, build)["message"]
                assert put_layer(modest, 0).status == 507
                sandbox.create_snapshot()
            assert put_layer(greedy, 1).status == 204
        finally:
            small.stop()


@pytest.mark.one_node
@pytest.mark.long
def test_a_build_waits_for_a_store_that_is_away(server, s3, tools, tmp_path):
    far = Server(server.program, tmp_path, server.vmm, server.disk_export, minio.environment(s3, "builds"))
    try:
        far.start()
        far.cli("pull", f"oci:{tools}", "--name", "tools")
        far.settle()
        with s3.injecting(lambda request: "refuse"):
            build = begin(far, command("true"))
            wait_until(lambda: (seen := report(far, build))["lines"] or seen["message"])
            assert "trying again" in report(far, build)["lines"][0]
        succeeds(far, build)
    finally:
        far.stop()


@pytest.mark.slow
@pytest.mark.one_node
def test_a_build_and_its_files_go_to_another_node(server, s3, tools, tmp_path):
    def copies():
        return [node for node in trio.nodes if any(node.home.glob("uploads/*.default"))]

    def builder():
        [owner] = trio.postgres.ask(f"SELECT node FROM builds WHERE id = '{build}'")
        return next(node for node in trio.nodes if (node.home / "catalog/id").read_text() == owner)

    def runs():
        return report(witness, build).get("lines", []).count("started")

    with cluster.running(server.program, tmp_path, (server.vmm, server.disk_export), s3) as trio:
        trio.cli("pull", f"oci:{tools}", "--name", "tools")
        tar = images.layer(images.entry("file", b"copied"))
        assert trio.api("PUT", "/aenv/v1/uploads/files", tar).status == 204
        copy = {"copy": {"source": {"upload": {"key": "files"}}, "target": {"path": "/file"}}}
        build, witness = begin(trio, command("echo started; sleep 10"), copy), trio
        wait_until(lambda: runs() == 1 and len(copies()) >= 2 and builder() in copies())

        dead = builder()
        witness = trio.others(dead)[0]
        dead.die()
        wait_until(lambda: runs() == 2)
        leaver = builder()
        [witness] = [node for node in trio.others(dead) if node is not leaver]
        wait_until(lambda: witness in copies())
        leaver.stop()
        succeeds(witness, build)
        assert run(witness.create(build), "cat /file") == "copied"
        trio.start()
        trio.kill_all()
