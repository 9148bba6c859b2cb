"""Services in one sandbox, and images that join one. like_docker/scripts.py compares them with Docker's."""

import urllib.request

import aenv
import pytest
import stacks
from e2b import ALL_TRAFFIC, Sandbox
from harness import fork, hold, run, wait_until
from images import entry, layer, layout, pull_noise
from stacks import TALKING, count, eventually, inside
from world import HOST, ONE, PORT, TWO

APP = """
x-pg: &pg {image: postgres, user: app, init: true, environment: {PGHOST: db, PGDATABASE: postgres}}
services:
  app:
    <<: *pg
    command: sh -c 'mkfifo /tmp/in /tmp/out; exec psql -XAt <>/tmp/in 1<>/tmp/out 2>&1'
    depends_on: {db: {condition: service_healthy}}
    # Under emulation, nine sandboxes that went on checking would leave no CPU for the test.
    healthcheck: &check {test: test -p /tmp/out, start_interval: 3s, start_period: 9m, timeout: 5m,
      interval: 1h}
  db:
    <<: *pg
    command:
      - sh
      - -ec
      - |
        initdb -D /srv/db --auth trust --no-sync --no-locale
        echo host all all all trust >>/srv/db/pg_hba.conf
        exec postgres -D /srv/db -k /tmp -h 0.0.0.0 -c jit=off
    volumes: [data:/srv]
    healthcheck: {<<: *check, test: [CMD, pg_isready]}
volumes: {data: }
"""


def sql(sandbox, statement):
    """In the app's one session. Each statement gives one line."""
    return run(sandbox, f'echo "{statement};" >/tmp/in; head -n 1 /tmp/out', timeout=0, request_timeout=300)


@pytest.mark.heavy
@pytest.mark.slow
def test_postgresql_is_forked_in_the_middle_of_a_transaction(server, probe, tmp_path):
    server.cli("pull", f"oci:{stacks.postgres_image(tmp_path / 'image', probe)}", "--name", "postgres")
    parent = stacks.start(server, tmp_path, APP, "--memory=512")
    for statement in "CREATE TABLE moves (name text)", "BEGIN", "INSERT INTO moves VALUES ('all')":
        assert "ERROR" not in sql(parent, statement)
    session = sql(parent, "SELECT pg_backend_pid(), txid_current()")

    children = fork(parent, 8)
    for number, child in enumerate(children):
        assert sql(child, "SELECT pg_backend_pid(), txid_current()") == session
        assert sql(child, f"INSERT INTO moves VALUES ('child {number}')") == "INSERT 0 1"
        assert sql(child, "COMMIT") == "COMMIT"
    committed = "psql -XAtc 'SELECT name FROM moves ORDER BY name'"
    assert [inside(child, "db", committed) for child in children] == [f"all\nchild {n}" for n in range(8)]
    assert inside(parent, "app", committed) == ""
    server.cli("template", "delete", "postgres")


@pytest.mark.heavy
@pytest.mark.long
def test_a_connection_between_services_outlasts_all_that_a_sandbox_can_do(server, tmp_path):
    sandbox = stacks.start(server, tmp_path, TALKING)
    assert count(sandbox) == 1
    server.cli("snapshot", "create", sandbox.sandbox_id, "--name", "warm-stack")
    assert [count(it) for it in (*fork(sandbox), server.create("warm-stack"), sandbox)] == [2, 2, 2]

    sandbox.pause()
    server.drop_spares()
    assert count(sandbox.connect()) == 3
    run(sandbox, "echo new >/file")
    later = sandbox.create_snapshot()
    changes = server.client.diff(later, since="warm-stack")
    assert [(it.path, it.change) for it in changes] == [
        ("/counter/count", "changed"),
        ("/main/file", "added"),
    ]

    server.client.rollback(sandbox, "warm-stack")
    assert count(sandbox) == 2
    server.client.set_idle(sandbox, 3)
    wait_until(lambda: server.describe(sandbox).get("asleep"))
    assert count(sandbox) == 3

    server.cli("pause", sandbox.sandbox_id, "--no-memory")
    assert inside(sandbox.connect(), "counter", "cat /count") == "3"
    for name in "warm-stack", later.snapshot_id:
        server.cli("template", "delete", name)


@pytest.mark.vmm_neutral
def test_root_in_one_service_reaches_nothing_of_another(server, tmp_path):
    text = """
    services:
      main: {image: tools, command: sleep 9999}
      target: {image: tools, command: "sh -c 'echo flag >/flag; exec sleep 4242'", hostname: far}
    """
    sandbox = stacks.start(server, tmp_path, text)
    assert eventually(sandbox, "target", "cat /flag; hostname") == "flag\nfar"
    assert (
        "4242" not in run(sandbox, "ps")
        and run(sandbox, "cat /flag /proc/*/root/flag 2>&1 | grep -c ^flag; :") == "0"
    )
    assert not sandbox.files.exists("/flag") and not sandbox.files.exists("/../../flag")
    for attempt in [
        "mount -t tmpfs none /tmp",
        "unshare -U true",
        "mknod /disk b 254 0 && head -c 1 /disk",
        "mknod /memory c 1 1 && head -c 1 /memory",
        "echo /x >/proc/sys/kernel/core_pattern",
        "echo 1 >/sys/fs/cgroup/cgroup.kill",
        "ip link add name x type dummy",
    ]:
        assert run(sandbox, f"({attempt}) >/dev/null 2>&1 && echo done || echo refused") == "refused", attempt
    inside(sandbox, "target", "rm /etc/passwd; mkfifo /etc/passwd")
    assert inside(sandbox, "target", "echo alive") == run(sandbox, "echo alive") == "alive"
    # The agent, at the network's gateway, answers only the host.
    gateway = "$(ip route | awk '/default/ { print $3 }')"
    assert run(sandbox, f"nc -w 3 {gateway} 49983 </dev/null 2>&1 && echo open || echo shut").endswith("shut")


@pytest.mark.vmm_neutral
def test_the_sandboxs_egress_rules_cover_every_service(server, world, tmp_path):
    text = """
    x-box: &box {image: tools, command: sleep 9999}
    services:
      main: {<<: *box, networks: [default, inner]}
      hidden: {<<: *box, networks: [inner]}
      second: *box
    networks: {inner: {internal: true}}
    """
    sandbox = stacks.start(server, tmp_path, text)
    dial = f"probe dial one.test:{PORT} {TWO}:{PORT}"
    assert [inside(sandbox, name, dial).split() for name in ("main", "second")] == [[HOST, HOST]] * 2
    assert HOST not in inside(sandbox, "hidden", f"{dial} {ONE}:{PORT}")
    sandbox.update_network({"allow_out": ["one.test"], "deny_out": [ALL_TRAFFIC]})
    assert [inside(sandbox, name, dial).split() for name in ("main", "second")] == [[HOST, "refused"]] * 2


@pytest.mark.vmm_neutral
def test_a_compose_file_is_built_and_each_service_can_be_reached(server, tmp_path):
    (tmp_path / "web").mkdir()
    (tmp_path / "web/Dockerfile").write_text('FROM tools\nARG WORD\nRUN echo "$WORD" >/srv/index.html\n')
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared/given").write_text("given\n")
    (tmp_path / ".env").write_bytes("\ufeffWORD=built\r\nPORT=8080\r\n".encode())
    text = """\ufeff
    services:
      seed: {image: tools, command: cp /in/given /in/made, volumes: [./shared:/in, ./shared/absent:/new]}
      web:
        build: {context: web, args: [WORD]}
        command: httpd -f -h /srv
        ports: ["${PORT}:80"]
        healthcheck: {test: wget -qO- 127.0.0.1, interval: 1s, timeout: 5m, retries: 600}
      agent:
        image: tools
        command: sleep 9999
        user: app
        working_dir: /srv
        environment: {ROLE: "${ROLE:-agent}"}
        volumes: [./shared:/out:ro, ./shared/given:/one]
        depends_on: {seed: {condition: service_completed_successfully}, web: {condition: service_healthy}}
    """
    sandbox = stacks.start(server, tmp_path, text.replace("\n", "\r\n"), "--service=agent", "--env=OWN=1")
    look = "echo $ROLE $OWN $(id -un) $PWD; cat /out/made /one; wget -qO- web"
    assert run(sandbox, look).split() == ["agent", "1", "app", "/srv", "given", "given", "built"]
    assert [path.name for path in (tmp_path / "shared").iterdir()] == ["given"]

    sandbox.files.write("note", "mine")
    assert run(sandbox, "stat -c %U /srv/note") == "app"
    (tmp_path / "page").write_text("uploaded")
    server.cli("upload", "--service=web", sandbox.sandbox_id, tmp_path / "page", "/srv/index.html")
    server.cli("download", "--service=web", sandbox.sandbox_id, "/srv/index.html", tmp_path / "back")
    assert (tmp_path / "back").read_text() == "uploaded"
    headers = {"e2b-sandbox-id": sandbox.sandbox_id, "e2b-sandbox-port": "8080"}
    with urllib.request.urlopen(urllib.request.Request(server.url, headers=headers)) as reply:
        assert reply.read() == b"uploaded"
    assert server.cli("exec", "--service=web", sandbox.sandbox_id, "ls", "/srv") == "index.html"
    assert server.client.run(sandbox, ["cat", "/proc/1/comm"], service="web").stdout == "httpd\n"
    assert "agent" in server.refusal("exec", "--service=none", sandbox.sandbox_id, "true"), "it lists them"
    assert "no service" in server.refusal("exec", "--service=web", server.create("tools").sandbox_id, "true")


@pytest.mark.vmm_neutral
@pytest.mark.slow
def test_a_stack_that_cannot_start_says_why_and_leaves_nothing(server, tmp_path):
    for services, words in [
        (
            "a:\n    image: tools\n    devices: [/dev/kvm]",
            "compose.yaml: line 4: aenv does not support the key `devices`",
        ),
        ("a: {image: tools, depends_on: [b]}\n  b: {image: tools, depends_on: [a]}", "wait for each other"),
        ("a: {image: tools, command: 'true', volumes: [/dev/null:/null]}", "ordinary files"),
        ("a: {image: none, pull_policy: never}", "may not be pulled"),
        ("a: &a {image: tools, command: sleep 9, ports: ['1:2']}\n  b: *a", "both publish the port 1"),
        ("a: {image: tools}", "the service a: no command"),
        ("a: {image: tools, command: missing}", "missing"),
        (
            "a: {image: tools, command: sleep 999, healthcheck: {test: 'echo ill; exit 1', interval: 1s}}",
            "ill",
        ),
    ]:
        (tmp_path / "compose.yaml").write_text(f"services:\n  {services}\n")
        assert words in server.refusal("start", "--detach", "--compose", tmp_path / "compose.yaml")
    assert server.api("GET", "/v2/sandboxes").json == []


@pytest.mark.vmm_neutral
@pytest.mark.long
def test_a_service_that_fails_after_a_start_from_the_disk_holds_up_no_other(server, tmp_path):
    text = """
    services:
      dev: {image: tools, command: mkdir /etc/once, volumes: [data:/etc]}
      main:
        image: tools
        command: sleep 9999
        volumes: [data:/etc]
        depends_on: {dev: {condition: service_completed_successfully}}
    volumes: {data: }
    """
    sandbox = stacks.start(server, tmp_path, text)
    server.cli("pause", sandbox.sandbox_id, "--no-memory")
    assert run(sandbox.connect(), "cat /proc/1/comm; rm /etc/group") == "sleep"
    snapshot = sandbox.create_snapshot()
    changes = {it.path: it.change for it in server.client.diff(snapshot)}
    assert (changes["/dev-service/etc/once"], changes["/main/etc/group"]) == ("added", "deleted")
    server.cli("template", "delete", snapshot.snapshot_id)


@pytest.mark.vmm_neutral
@pytest.mark.slow
def test_the_vm_has_room_for_all_services_and_pins_them_apart(server, tmp_path):
    box = "image: tools, command: sleep 9999, mem_limit: 600m, cpus: 1"
    sandbox = stacks.start(
        server, tmp_path, f"services: {{a: {{{box}, cpuset: 0}}, b: {{{box}, cpuset: 1}}}}"
    )
    assert [server.describe(sandbox)[size] for size in ("cpuCount", "memoryMB")] == [2, 2048]
    allowed = "grep Cpus_allowed_list /proc/self/status | cut -f 2"
    assert sorted(inside(sandbox, name, allowed) for name in "ab") == ["0", "1"]


@pytest.mark.vmm_neutral
def test_composes_containers_are_one_sandbox_and_fork_as_one(server, docker, tmp_path):
    (tmp_path / "compose.yaml").write_text(f"name: talk\n{TALKING}")
    docker.cli("compose", "up", "--detach", "--wait")
    [listed] = server.api("GET", "/v2/sandboxes").json
    sandbox = Sandbox.connect(listed["sandboxID"], timeout=3600)
    assert docker.cli("exec", "talk-main-1", "sh", "-c", stacks.COUNT) == "1"
    server.cli("snapshot", "create", sandbox.sandbox_id, "--name", "point")

    [child] = fork(sandbox)
    assert (count(child), count(child), count(sandbox)) == (2, 3, 2)
    assert len(docker.cli("ps", "--quiet").split()) == 4
    docker.cli("kill", "talk-counter-1")
    server.client.rollback(sandbox, "point")
    wait_until(lambda: docker.inspect("talk-counter-1")["State"]["Running"])
    assert count(sandbox) == 2

    docker.cli("compose", "down", "--timeout=0")
    assert [it["sandboxID"] for it in server.api("GET", "/v2/sandboxes").json] == [child.sandbox_id]
    server.cli("template", "delete", "point")


@pytest.mark.vmm_neutral
def test_a_service_that_is_removed_during_a_pause_leaves_nothing_after_it(server, docker):
    docker.cli("network", "create", "pair")
    docker.start("--name=main", "--network=pair", image="tools")
    docker.cli("run", "--name=done", "--network=pair", "tools", "touch", "/left-behind")
    [listed] = server.api("GET", "/v2/sandboxes").json
    sandbox = listed["sandboxID"]
    server.client.pause(sandbox)
    docker.cli("rm", "done")
    assert server.api("GET", f"/sandboxes/{sandbox}").json["state"] == "paused"

    copy = server.client.create(server.client.snapshot(sandbox, ttl=600))
    server.client.resume(sandbox)
    for each in (sandbox, copy.sandbox_id):
        assert 'among ["main"]' in server.refusal("exec", "--service=done", each, "true")
    changes = server.client.diff(server.client.snapshot(sandbox, memory=False, ttl=600))
    assert not [change for change in changes if change.path.startswith("/done")]


@pytest.mark.heavy
def test_images_and_directories_join_a_running_sandbox(server, sandbox, tmp_path):
    image = layout(tmp_path / "image", [layer(entry("a", b"1"), entry("b", b"2")), layer(entry(".wh.b"))])
    (tmp_path / "my tests").mkdir()
    (tmp_path / "my tests/run").write_text("#!/bin/sh\necho ran")
    (tmp_path / "my tests/run").chmod(0o755)
    hold(sandbox)
    run(sandbox, "mkdir /tests; echo planted >/tests/run; probe ask before")
    earlier = sandbox.create_snapshot().snapshot_id

    server.client.mount(sandbox, server.cli("pull", f"oci:{image}", "--name", "data"), "/opt/data")
    server.cli("mount", sandbox.sandbox_id, "my tests:/tests", cwd=tmp_path)
    run(sandbox, "echo 3 >/opt/data/c")
    look, expected = "cd /opt/data; grep . *; /tests/run; stat -c %U /tests/run", "a:1\nc:3\nran\nroot"
    later = sandbox.create_snapshot().snapshot_id
    server.cli("template", "delete", "data")
    assert [run(it, look) for it in (sandbox, *fork(sandbox), server.create(later))] == [expected] * 3
    assert "/opt/data/c" in [change.path for change in server.client.diff(later, since=earlier)]

    layered = server.create(earlier, metadata=aenv.metadata(layers=["tools:/kit"]))
    assert run(layered, "ls /kit/bin/probe; probe ask notes").split() == ["/kit/bin/probe", "before"]
    server.client.rollback(sandbox, earlier)
    assert run(sandbox, "cat /tests/run; ls /opt/data 2>/dev/null; :") == "planted"
    server.client.rollback(sandbox, later)
    server.cli("pause", sandbox.sandbox_id, "--no-memory")
    assert run(sandbox.connect(), look) == expected

    for source, words in [
        ("tools", ":/PATH"),
        ("nowhere:/a", "nowhere"),
        ("./none:/a", "cannot read"),
        ("tools:/etc/passwd", "another path"),
    ]:
        assert words in server.refusal("mount", sandbox.sandbox_id, source)
    assert run(sandbox, look) == expected


@pytest.mark.vmm_neutral
def test_a_mounted_image_is_read_on_demand_and_not_copied(server, sandbox, probe, tmp_path):
    def mib_read_and_written():
        sectors = run(
            sandbox, "sync; cat /sys/block/vd*/stat | awk '{ r += $3; w += $7 } END { print r, w }'"
        )
        return [int(count) / 2048 for count in sectors.split()]

    image, checksum = pull_noise(server, probe, tmp_path / "noise", 32)
    before = mib_read_and_written()
    server.client.mount(sandbox, image, "/data")
    assert mib_read_and_written()[0] - before[0] < 8
    assert run(sandbox, "probe sum /data/noise") == checksum
    read, written = (now - then for now, then in zip(mib_read_and_written(), before, strict=True))
    assert read >= 32 and written < 8
    server.cli("template", "delete", image)
