"""What only a cluster does, and what it survives. `--cluster` runs the other tests on one."""

import itertools
import json
import random
import shutil
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial

import cluster
import console
import pytest
import stacks
import websockets.sync.client
from e2b import Template
from harness import Server, fork, hold, run, start, wait_until
from images import pull_noise
from playwright.sync_api import expect
from projects import project

# They have a cluster of their own.
pytestmark = [pytest.mark.vmm_neutral, pytest.mark.one_node]
SMALL = {"templateID": "tools", "timeout": 3600}


@pytest.fixture(scope="module")
def nodes(server, s3, tools, tmp_path_factory):
    lane = server.vmm, server.disk_export
    with cluster.running(server.program, tmp_path_factory.mktemp("nodes"), lane, s3) as nodes:
        nodes.cli("pull", f"oci:{tools}", "--name", "tools")
        yield nodes


@pytest.fixture
def trio(nodes):
    nodes.settle()
    yield nodes
    nodes.each(lambda node: node.api("DELETE", "/aenv/v1/nodes/self/drain"))
    nodes.start()
    nodes.kill_all()
    wait_until(lambda: not nodes.footprint().keys() & {"vms", "slots", "volumes/drafts"}, nodes.footprint)


class Witness:
    """A sandbox with a note that is in a process's memory alone."""

    def __init__(self, trio, node=None):
        self.sandbox, self.note = trio.create("tools"), f"n{random.getrandbits(64)}"
        self.id = self.sandbox.sandbox_id
        hold(self.sandbox, 2)
        run(self.sandbox, f"probe ask {self.note}")
        if node:
            trio.cli("move", self.id, node.name)
            assert trio.owner(self.sandbox) is node

    def check(self):
        assert run(self.sandbox, "probe ask notes", request_timeout=300, timeout=0) == self.note

    def health(self, node):
        """Traffic to its agent, by way of this node."""
        headers = {"E2b-Sandbox-Id": self.id, "E2b-Sandbox-Port": "49983"}
        headers["X-Access-Token"] = self.sandbox._envd_access_token
        return node.api("GET", "/health", key="", headers=headers).status

    def post(self, node, verb):
        return node.api("POST", f"/sandboxes/{self.id}/{verb}", {"timeout": 3600})


@contextmanager
def meanwhile(work):
    """Does it over and over, and gives its results."""

    def repeat():
        while not finished.wait(0.2):
            results.append(work())

    results, finished = [], threading.Event()
    with ThreadPoolExecutor(1) as thread:
        repeating = thread.submit(repeat)
        try:
            yield results
        finally:
            finished.set()
        repeating.result()


@pytest.mark.slow
def test_sandboxes_on_any_nodes_share_a_volume_that_outlasts_one_of_them(trio):
    trio.cli("volume", "create", "shared")
    writer, reader = (trio.create("tools", volume_mounts={"/data": "shared"}) for _ in range(2))
    doomed = trio.owner(writer)
    run(reader, "echo before >/data/moved")
    trio.cli(
        "move", reader.sandbox_id, next(it for it in trio.others(doomed) if it is not trio.owner(reader)).name
    )
    run(writer, "echo synced | dd of=/data/file conv=fsync")
    doomed.die()
    assert run(reader, "echo after >>/data/moved; cat /data/file /data/moved") == "synced\nbefore\nafter"
    heir = trio.owner(reader)
    heir.cli("volume", "delete", "shared", env={"AENV_URL": heir.url, "AENV_API_KEY": heir.key})


@pytest.mark.long
def test_services_and_a_mount_move_with_their_sandbox(trio, tmp_path):
    sandbox = stacks.start(trio, tmp_path, stacks.TALKING)
    trio.cli("mount", sandbox.sandbox_id, "tools:/kit")
    assert stacks.count(sandbox) == 1
    trio.cli("move", sandbox.sandbox_id, (heir := trio.others(trio.owner(sandbox))[0]).name)
    assert trio.owner(sandbox) is heir and stacks.count(sandbox) == 2
    assert run(sandbox, "/kit/bin/busybox echo read") == "read"


def test_a_process_keeps_its_memory_through_a_move_and_a_drain(trio):
    first, second, _ = trio.nodes
    witnesses = [Witness(trio, first), Witness(trio, first)]
    deadline = witnesses[0].sandbox.get_info().end_at
    with meanwhile(lambda: witnesses[0].health(trio)) as statuses:
        assert json.loads(trio.cli("node", "drain", "NODE0")) == {"moved": 2, "failed": {}}
    assert set(statuses) == {204}, "its callers only wait"
    assert [(it["name"], it["state"]) for it in json.loads(trio.cli("node", "list"))] == [
        ("node0", "draining"),
        ("node1", "ready"),
        ("node2", "ready"),
    ]
    for witness in witnesses:
        assert trio.owner(witness.sandbox) is not first
        witness.check()
    assert 0 <= (witnesses[0].sandbox.get_info().end_at - deadline).total_seconds() < 600
    assert trio.owner(first.create("tools")) is not first

    assert "draining" in trio.refusal("move", witnesses[0].id, "node0")
    assert "aenv node list" in trio.refusal("move", witnesses[0].id, "nowhere")
    witnesses[0].sandbox.pause()
    assert "resume it first" in trio.refusal("move", witnesses[0].id, second.name)
    trio.cli("node", "undrain", "node0")
    assert trio.states(first) == ["ready"] * 3


def test_a_create_and_a_resume_take_three_statements_at_most(trio):
    def statements(node, *request):
        """Leaves out upkeep, and what a node asks once for all the requests of a second."""
        trio.settle()
        trio.postgres.ask("SELECT pg_stat_statements_reset()")
        reply = node.api("POST", *request, key=team.key)
        counted = "query ~ '(INTO|UPDATE|FROM) (sandboxes|templates|intents|facts|quotas)|^BEGIN'"
        counted += " AND query !~ 'record_entries|quota_headroom|pg_stat|expires_at <|FROM nodes|LIKE'"
        counted += " AND query !~ 'sandboxes WHERE node =|template_expiries'"
        found = trio.postgres.ask(f"SELECT calls, query FROM pg_stat_statements WHERE {counted}")
        assert reply.status == 201 and 2 <= sum(int(row.split("|")[0]) for row in found) <= 3, found
        return reply.json["sandboxID"]

    asked = trio.nodes[0]
    trio.cli("node", "drain", asked.name)
    trio.api("PATCH", "/v2/templates/tools", {"public": True})
    with project(trio) as team:
        sandbox = statements(asked, "/v2/sandboxes", SMALL)
        team.api("POST", f"/sandboxes/{sandbox}/pause")
        statements(asked, f"/sandboxes/{sandbox}/connect", {"timeout": 600})
    assert [node.api("GET", "/v2/sandboxes", key=team.key).status for node in trio.nodes] == [401] * 3


def test_traffic_to_a_running_sandbox_asks_the_catalog_nothing(trio):
    def lookups():
        # The writes of records and the periodic sweeps name a sandbox too, but only in a subquery.
        counted = "query ~ 'FROM (sandboxes|keys).*(id|hash) = ' AND query !~ '^INSERT|NOT EXISTS'"
        return sum(map(int, trio.postgres.ask(f"SELECT calls FROM pg_stat_statements WHERE {counted}")))

    witness = Witness(trio)
    assert {witness.health(node) for node in trio.nodes} == {204}
    trio.settle()
    before = lookups()
    assert {witness.health(node) for node in trio.nodes for _ in range(20)} == {204}
    witness.check()
    assert lookups() == before
    trio.others(trio.owner(witness.sandbox))[0].api("GET", f"/sandboxes/{witness.id}")
    assert lookups() > before, "the count would have shown it"


def test_of_nodes_that_resume_one_sandbox_at_once_one_does(trio):
    witness = Witness(trio)
    for _ in range(3):
        witness.sandbox.pause()
        trio.settle()
        assert sorted(trio.each(lambda node: witness.post(node, "connect").status)) == [200, 200, 201]
        assert trio.owner(witness.sandbox)
    witness.check()


def test_keys_quotas_repeats_and_builds_are_the_whole_clusters(trio, tools):
    with project(trio, tools) as own:
        own.limit("--running", "2")

        def create(node, headers=()):
            return node.api("POST", "/v2/sandboxes", SMALL, own.key, headers)

        replies = trio.each(lambda node: create(node, {"Idempotency-Key": "once"}))
        assert [reply.json["sandboxID"] for reply in replies] == own.sandboxes() * 3
        assert sorted(reply.status for reply in trio.each(create)) == [201, 429, 429]

    built = Template().from_template("tools").run_cmd("echo made > /made", user="root")
    Template.build(built, "made", api_url=trio.url, api_key=trio.key)
    assert run(trio.create("made"), "cat /made") == "made"


@pytest.mark.slow
def test_a_collection_on_one_node_keeps_what_the_others_need(trio):
    collector, keeper, heir = trio.nodes
    running, paused, killed = (Witness(trio, keeper) for _ in range(3))
    paused.sandbox.pause()
    killed.sandbox.kill()
    trio.settle()
    assert collector.api("POST", "/aenv/v1/store/gc", {"grace": 0}).json["deleted"] > 0

    trio.cli("store", "check", "--deep")
    trio.cli("move", running.id, heir.name)
    paused.sandbox.connect()
    for witness in running, paused:
        witness.check()


def test_only_a_node_gets_what_is_for_nodes(trio, tmp_path):
    node = trio.nodes[0]
    for headers in {}, {"aenv-peer": "forged"}:
        assert node.api("GET", "/aenv/peer/room", headers=headers).status == 401

    def refusal(**changes):
        env = {name: value for name, value in (node.env | changes).items() if value}
        flags = "--home", tmp_path, "--listen", env.pop("LISTEN", "127.0.0.1:0")
        return node.refusal("serve", *flags, env=env)

    assert node.key in node.cli("env"), "commands on a node's host find the key that it was given"
    assert "another API key" in refusal(AENV_API_KEY=None)
    assert "not the cluster's store" in refusal(AENV_STORE="s3://bucket/another")
    assert "createdb" in refusal(AENV_CATALOG=node.env["AENV_CATALOG"].rsplit("/", 1)[0] + "/missing")
    assert "--advertise" in refusal(LISTEN="0.0.0.0:0")
    assert trio.states() == ["ready"] * 3


@pytest.mark.slow
def test_a_cold_image_on_three_nodes_costs_the_store_what_it_does_on_one(trio, s3, probe, tmp_path):
    def pull(name):
        s3.log.clear()
        image, checksum = pull_noise(trio, probe, tmp_path / name, 16)
        trio.settle()
        return image, checksum, max(s3.seen("PUT", "/layers/"), key=lambda put: put.size).path.split("?")[0]

    def cost(image, checksum, layer, nodes):
        sandboxes = [trio.create(image) for _ in nodes]
        for sandbox, node in zip(sandboxes, nodes, strict=True):
            trio.cli("move", sandbox.sandbox_id, node.name)
        with ThreadPoolExecutor(3) as threads:
            checksums = set(threads.map(lambda it: run(it, "probe sum /noise", timeout=0), sandboxes))
        assert checksums == {checksum}
        return sum(get.size for get in s3.seen("GET", layer))

    images = pull("one"), pull("three")
    trio.stop()
    for node in trio.nodes:
        shutil.rmtree(node.home / "cache")
    trio.start()
    one, three = cost(*images[0], trio.nodes[:1]), cost(*images[1], trio.nodes)
    print(f"one node: {one} bytes; three: {three}")
    assert one >= 16 << 20 and three < 1.5 * one


def test_a_dead_nodes_running_sandboxes_are_lost_and_name_their_last_snapshot(trio):
    doomed, healthy, _ = trio.nodes
    running, paused, bystander = Witness(trio, doomed), Witness(trio, doomed), Witness(trio, healthy)
    run(running.sandbox, "probe ask later")
    snapshot = running.sandbox.create_snapshot().snapshot_id
    paused.sandbox.pause()
    # Its move leaves a capture that is no snapshot yet.
    closed = trio.create("tools", allow_internet_access=False, network={"allow_public_traffic": False})
    for node in healthy, doomed:
        trio.cli("move", closed.sandbox_id, node.name)
    trio.settle()
    doomed.die()

    with meanwhile(lambda: bystander.health(trio)) as statuses:
        # It waits for the lease, and then has a definite answer.
        refused = running.post(healthy, "pause")
        ending = trio.ending(running.sandbox)
    assert (refused.status, "lost" in refused.json["message"], set(statuses)) == (404, True, {204})
    assert (ending["reason"], ending["lastSnapshotID"]) == ("lost", snapshot.split(":")[0])
    assert run(trio.create(snapshot), "probe ask notes") == f"{running.note} later"
    heir = trio.describe(trio.create(trio.ending(closed)["lastSnapshotID"]))
    assert (heir["allowInternetAccess"], heir["network"]["allowPublicTraffic"]) == (False, False)
    paused.sandbox.connect()
    paused.check()
    assert trio.states() == ["ready"] * 2


@pytest.mark.slow
def test_a_node_that_is_cut_off_from_the_catalog_commits_nothing_and_comes_back(trio):
    cut_off, healthy, _ = trio.nodes
    fenced, bystander = Witness(trio, cut_off), Witness(trio, healthy)
    with cut_off.cut_off_from(trio.postgres.port), meanwhile(lambda: bystander.health(healthy)) as statuses:
        assert fenced.health(cut_off) == 204
        assert fenced.post(cut_off, "pause").status == 503
        ending = healthy.ending(fenced.sandbox)
        assert ending["reason"] == "lost" and trio.owner(healthy.create("tools")) is not cut_off
    assert set(statuses) == {204}

    trio.wait_until_whole()
    wait_until(lambda: fenced.id not in cut_off.processes())
    assert cut_off.ending(fenced.sandbox) == ending
    trio.cli("move", bystander.id, cut_off.name)
    bystander.check()


@pytest.mark.slow
def test_a_call_that_cannot_be_passed_on_ends(trio):
    witness = Witness(trio)
    owner = trio.owner(witness.sandbox)
    entry, other = trio.others(owner)
    assert witness.health(entry) == 204
    with entry.cut_off_from(owner.port):
        assert (witness.health(entry), witness.health(other)) == (503, 204)
    assert witness.health(entry) == 204


@pytest.mark.long
def test_an_outage_of_postgresql_ends_no_sandbox(trio):
    running, paused = Witness(trio), Witness(trio)
    paused.sandbox.pause()
    trio.postgres.stop()
    try:
        refusals = trio.each(lambda node: node.api("POST", "/v2/sandboxes", SMALL))
        assert {(it.status, "catalog" in it.json["message"]) for it in refusals} == {(503, True)}
        # For longer than a lease.
        for _ in range(cluster.LEASE_SECONDS + 2):
            assert trio.each(running.health) == [204] * 3
            time.sleep(1)
    finally:
        trio.postgres.start()
    trio.wait_until_whole()
    for witness in running, paused:
        witness.sandbox.connect()
        witness.check()


@pytest.mark.slow
def test_an_outage_of_s3_delays_uploads_and_moves_and_loses_nothing(trio, s3):
    running, paused = Witness(trio), Witness(trio)
    for witness in running, paused:
        witness.check()
    keeper = trio.owner(paused.sandbox)
    with s3.stopped():
        assert paused.sandbox.pause()
        assert trio.each(running.health) == [204] * 3
        heir = trio.others(trio.owner(running.sandbox))[0]
        assert "store" in trio.refusal("move", running.id, heir.name)
        # A command might need a page that only the store has, and would wait for it.
        assert trio.each(running.health) == [204] * 3
        # It is on one node alone, so that is where it wakes.
        assert paused.post(trio.others(keeper)[0], "connect").status == 201
        assert trio.owner(paused.sandbox) is keeper and paused.sandbox.pause()

        reloaded = trio.owner(running.sandbox)
        reloaded.reload()
        time.sleep(cluster.LEASE_SECONDS + 2)
        assert trio.states(heir) == ["ready"] * 3 and trio.each(running.health) == [204] * 3
    trio.start()
    trio.settle()
    keeper.stop()
    paused.sandbox.connect()
    paused.check()
    running.check()


@pytest.mark.slow
def test_a_node_that_is_stopped_during_an_outage_of_s3_stays_until_its_sandboxes_are_stored(trio, s3):
    witness = Witness(trio)
    witness.check()
    node = trio.owner(witness.sandbox)
    with s3.stopped():
        node.process.terminate()
        with pytest.raises(subprocess.TimeoutExpired):
            node.process.wait(60)
    assert node.process.wait() == 0
    witness.check()


@pytest.mark.slow
def test_a_rolling_restart_loses_nothing(trio):
    witnesses = [Witness(trio), Witness(trio)]
    for node, is_drained in zip(trio.nodes, itertools.cycle([True, False])):
        with meanwhile(partial(witnesses[0].health, trio.others(node)[0])) as statuses:
            if is_drained:
                node.cli("node", "drain", "self", env={"AENV_URL": node.url, "AENV_API_KEY": node.key})
            assert node.stop() == 0
            trio.start()
        assert set(statuses) == {204}
    for witness in witnesses:
        witness.check()


def test_requests_that_waited_for_a_stopping_node_outlast_it(trio, s3):
    def hold_back_uploads(request):
        if request.command == "PUT":
            may_store.wait(60)

    witness, may_store = Witness(trio), threading.Event()
    leaving = trio.owner(witness.sandbox)
    sandbox, upload = trio.others(leaving)[0].attach(witness.id), random.randbytes(3 << 20)
    # The node keeps its sandbox for as long as it cannot store it.
    with ThreadPoolExecutor(2) as threads, s3.injecting(hold_back_uploads):
        leaving.process.terminate()
        wait_until(lambda: witness.id not in leaving.processes(with_spares=True))
        command = threads.submit(run, sandbox, "until [ -e /go ]; do sleep 0.1; done; echo done", timeout=0)
        writing = threads.submit(sandbox.files.write, "/upload", upload)
        assert not wait([command, writing], 1).done
        may_store.set()
        assert leaving.process.wait() == 0
        sandbox.files.write("/go", "")
        assert command.result() == "done"
        writing.result()
    assert sandbox.files.read("/upload", format="bytes") == upload


@contextmanager
def stopping(node):
    """Enters well after the ten seconds that a node gives the requests which it answers itself."""
    node.process.terminate()
    with pytest.raises(subprocess.TimeoutExpired):
        node.process.wait(15)
    with pytest.raises(ConnectionRefusedError):
        node.api("GET", "/health")
    yield
    # Far less than it would wait for a request that never ends.
    assert node.process.wait(120) == 0


def test_a_stopping_node_finishes_a_command_that_it_relays(trio):
    sandbox = trio.create("tools")
    relay = trio.others(trio.owner(sandbox))[0]
    command = "echo ready; until [ -e /go ]; do sleep 0.1; done; echo done"
    process = relay.attach(sandbox.sandbox_id).commands.run(command, background=True, timeout=0)
    with stopping(relay):
        trio.owner(sandbox).attach(sandbox.sandbox_id).files.write("/go", "")
        assert process.wait().stdout == "ready\ndone\n"


@pytest.mark.long
def test_a_stopping_node_relays_a_websocket_until_it_closes(trio):
    sandbox = trio.create("tools")
    start(sandbox, "probe serve 0.0.0.0:8001")[0].disconnect()
    relay = trio.others(trio.owner(sandbox))[0]
    url = f"ws://{relay.attach(sandbox.sandbox_id).get_host(8001)}/socket"
    stream = socket.create_connection((relay.host, relay.port))
    with websockets.sync.client.connect(url, sock=stream) as websocket, stopping(relay):
        websocket.send("still there")
        assert websocket.recv() == "still there"
        websocket.close()


def test_forks_stay_beside_their_source_until_its_node_is_full(trio):
    source = Witness(trio)
    home = trio.owner(source.sandbox)
    assert [trio.owner(child) for child in fork(source.sandbox, 2)] == [home] * 2
    # Room for one more, or for two.
    limit = (home.api("GET", "/aenv/v1/node").json["privateBytes"] >> 20) + 200
    with home.reloaded_with(f'memory-limit = "{limit}MiB"'):
        children = fork(source.sandbox, 3)
        assert {trio.owner(child) is home for child in children} == {True, False}
        assert {run(child, "probe ask notes") for child in children} == {source.note}


def test_nodes_reach_one_that_has_tls_over_that(trio):
    secure, plain, _ = trio.nodes
    witness = Witness(trio)
    secure.stop()
    secure.launch("--domain", "box.test", "--tls-generate")
    try:
        wait_until(lambda: trio.states(plain) == ["ready"] * 3)
        assert plain.api("GET", "/aenv/v1/nodes").json[0]["url"].startswith("https://")
        assert secure.api("GET", "/health").status == 400, "it takes nothing else"
        assert plain.api("POST", f"/aenv/v1/sandboxes/{witness.id}/move", {"node": secure.name}).status == 204
        assert trio.owner(witness.sandbox) is secure and witness.health(plain) == 204
    finally:
        secure.stop()
    witness.check()


def test_behind_the_balancer_the_console_shows_the_cluster_and_each_node(trio):
    def created(node=""):
        minutes = trio.api("GET", f"/aenv/v1/history{node and '?node='}{node}").json["minutes"]
        return sum(it["operations"].get("create", {"count": 0})["count"] for it in minutes)

    names, before = [node.name for node in trio.nodes], created()
    trio.create("tools")
    wait_until(lambda: before < created() == sum(map(created, names)))
    with console.signed_in(trio) as page:
        expect(console.card(page, "Nodes").locator(".state")).to_have_text(["ready"] * 3)
        console.check_layout(page, "cluster")
        for name in names:
            page.get_by_label("Node", exact=True).select_option(label=name)
            expect(page.get_by_role("heading", level=1)).to_have_text(f"Node {name}")
            expect(console.figure(page, "Created")).to_have_text(str(created(name)))
            expect(console.figure(page, "Cached")).to_be_visible()


@pytest.mark.slow
def test_a_single_nodes_data_moves_into_a_cluster(trio, server, tools, tmp_path):
    """It comes last, because it adds the history of a node that is not in the cluster."""
    single = Server(server.program, tmp_path / "single", server.vmm, server.disk_export)
    migrate = "migrate", "--catalog", trio.postgres.url, "--store", trio.env["AENV_STORE"]
    login = {name: value for name, value in trio.env.items() if name.startswith("AWS_")}
    single.start()
    try:
        single.cli("pull", f"oci:{tools}", "--name", "own-tools")
        sandbox, key = single.create("own-tools"), single.cli("key", "create", "migrant")
        hold(sandbox)
        run(sandbox, "probe ask before")
        assert "stop it" in single.refusal(*migrate, env=login)
    finally:
        single.stop()
    single.cli(*migrate, env=login)

    moved = type(sandbox).connect(sandbox.sandbox_id, **trio.sdk_options() | {"api_key": key})
    assert run(moved, "probe ask notes") == "before"
    assert run(trio.create("own-tools"), "echo hello") == "hello"

    trio.cli("key", "revoke", "migrant")
    single.cli(*migrate, env=login)
    assert trio.api("GET", "/v2/sandboxes", key=key).status == 401
