"""What aenv adds to Docker's API, and where it must differ. test_like_docker.py has what must be the same."""

import contextlib
import json
import os
import random
import re
import resource
import shlex
import signal
import socket
import stat
import subprocess
import urllib.parse
import urllib.request

import engines
import pytest
import registry
from harness import free_port, wait_until
from projects import project
from world import DOMAIN

SERVE = "mkdir -p /www; echo served >/www/index.html; exec httpd -f -p 80 -h /www"


@pytest.fixture(scope="module", autouse=True)
def box(server, tools):
    server.cli("pull", f"oci:{tools}", "--name", "box")


def sandbox_id(container):
    return container[:24]


def fetch(address):
    with contextlib.suppress(OSError), urllib.request.urlopen(f"http://{address}") as reply:
        return reply.read()


@pytest.mark.heavy
def test_with_docker_runs_a_command_and_passes_on_its_status(server, docker):
    env = docker.env | {"DOCKER_CONTEXT": "elsewhere", "DOCKER_TLS_VERIFY": "1"}
    result = server.try_cli(
        "with-docker", "docker", "run", "--rm", "-i", "box", "sh", "-c", "cat; exit 7", env=env, input="text"
    )
    assert (result.returncode, result.stdout, result.stderr) == (7, "text", "")
    assert server.api("GET", "/v2/sandboxes").json == []
    assert server.try_cli("with-docker", "sh", "-c", "kill $$", env=env).returncode == 128 + signal.SIGTERM
    assert server.try_cli("with-docker", "missing", env=env).returncode == 127


@pytest.mark.vmm_neutral
def test_the_relay_outgrows_the_limit_on_open_files_and_its_command_keeps_it(server):
    """The limit is only 256 on macOS."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    raised = f"until grep -q 'open files *{hard} ' /proc/$0/limits; do sleep 0.1; done"
    script = f"timeout 60 sh -c {shlex.quote(raised)} $PPID && ulimit -n"

    def lower():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))

    assert server.cli("with-docker", "sh", "-c", script, preexec_fn=lower) == "256"


def test_a_container_is_a_sandbox_and_its_fork_is_a_container(server, docker):
    container = docker.start("--name=parent", "--env=A=1", command=["probe", "hold", "0"])
    parent = sandbox_id(container)
    assert server.api("GET", f"/sandboxes/{parent}").json["metadata"] == {"docker.container": "parent"}
    docker.cli("exec", "parent", "sh", "-c", "echo before >/file")
    server.cli("snapshot", "create", parent, "--name", "point")
    child = server.cli("fork", parent)
    docker.cli("exec", "parent", "sh", "-c", "echo after >/file")
    assert docker.cli("exec", child, "sh", "-c", "cat /file /proc/1/comm; echo $A").split() == [
        "before",
        "probe",
        "1",
    ]

    docker.cli("kill", "parent")
    assert docker.inspect(child)["State"]["Running"]
    server.cli("rollback", parent, "point")
    wait_until(lambda: docker.inspect("parent")["State"]["Running"])
    assert docker.cli("exec", "parent", "cat", "/file") == "before"

    server.cli("pause", parent)
    assert docker.inspect("parent")["State"]["Status"] == "paused"
    docker.cli("unpause", "parent")
    assert server.cli("exec", parent, "cat", "/file") == "before"
    server.cli("template", "delete", "point")


@pytest.mark.vmm_neutral
@pytest.mark.slow
def test_a_commit_keeps_nothing_but_the_containers_files(server, docker, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    (shared / "SECRET-name").write_text("SECRET-bound")
    # The command itself is part of the image, so it must not hold the word.
    script = "S=SEC; S=${S}RET; echo $S-logged; echo $S-volume >/data/file; echo $S-deleted >/gone; sync"
    script += "; rm /gone; echo $S-kept >/kept; seq 99999 >/numbers"
    flags = "--name=it", "--storage-opt=size=64m", f"--volume={shared}:/shared", "--volume=/data"
    docker.cli("run", *flags, "box", "sh", "-c", script)
    docker.cli("commit", "it", "made")
    dump = "seq 99999 | cmp /numbers && head -c 67108864 /dev/$(grep -l 0 /sys/block/vd?/ro | cut -d/ -f4)"
    disk = subprocess.check_output(
        ["docker", "run", "--rm", "--log-driver=none", "made", "sh", "-c", dump], env=docker.env
    )
    assert len(disk) == 64 << 20 and set(re.findall(rb"SECRET-\w+", disk)) == {b"SECRET-kept"}
    docker.cli("rmi", "made")


@pytest.mark.vmm_neutral
def test_metadata_does_not_make_a_sandbox_a_container(server, docker):
    sandbox = server.cli("start", "--detach", "--metadata=docker.container=name", "box")
    server.cli("pause", sandbox)
    server.cli("resume", sandbox, "--timeout=60")
    child = server.api("GET", f"/sandboxes/{server.cli('fork', sandbox)}").json
    assert child["metadata"] == {"docker.container": "name"} and docker.cli("ps", "--all", "--quiet") == ""
    assert server.api("GET", f"/sandboxes/{sandbox}").json["endAt"] < child["endAt"]


@pytest.mark.vmm_neutral
def test_an_exec_that_takes_no_connection_over_brings_its_files_back(docker, tmp_path):
    docker.start("--name=it", f"--volume={tmp_path}/shared:/shared")
    request = {"Cmd": ["sh", "-c", "echo new | tee /shared/file"], "AttachStdout": True}
    reply = docker.call(
        "POST", f"/exec/{docker.call('POST', '/containers/it/exec', request).body['Id']}/start", {}
    )
    assert reply.body.endswith(b"new\n") and (tmp_path / "shared/file").read_text() == "new\n"


@pytest.mark.heavy
def test_a_lost_sandbox_is_an_error_and_no_exit_code(server, docker):
    container = docker.start("--name=it")
    with docker.sdk() as client, docker.background("wait", "it") as waiting:
        exec_id = client.api.exec_create("it", ["sh", "-c", "echo started; sleep 9999"])["Id"]
        output = client.api.exec_start(exec_id, stream=True)
        assert next(output) == b"started\n"
        with docker.background("exec", "it", "sh", "-c", "echo started; sleep 9999") as running:
            assert running.stdout.readline() == "started\n"
            os.kill(server.processes()[sandbox_id(container)], signal.SIGKILL)
            assert running.wait() != 0 and "has no result" in running.stderr.read()
        assert (waiting.wait(), waiting.stdout.read()) == (1, "")
        list(output)
    for path in f"/exec/{exec_id}/json", "/containers/it/json":
        reply = docker.call("GET", path)
        assert reply.status == 500 and "has no result" in reply.body["message"]
    docker.cli("rm", "it")


@pytest.mark.heavy
def test_a_container_outlasts_a_reload_and_its_relay(server, target, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    with engines.relay(server, target, tmp_path) as docker:
        docker.start(
            "--name=it", "--rm", "--publish=80", f"--volume={shared}:/shared", command=["sh", "-c", SERVE]
        )
        address = docker.cli("port", "it", "80")
        assert address.startswith("127.0.0.1:") and wait_until(lambda: fetch(address)) == b"served\n"
        with docker.background("exec", "-i", "it", "sh", "-c", "echo started; cat; exit 3") as running:
            assert running.stdout.readline() == "started\n"
            server.reload()
            assert (running.communicate("later"), running.returncode) == (("later", ""), 3)
        docker.process.kill()
    assert fetch(address) is None
    server.cli("exec", json.loads(server.cli("ls"))[0]["sandboxID"], "sh", "-c", "echo unseen >/shared/file")

    with engines.relay(server, target, tmp_path) as docker:
        assert fetch(address) == b"served\n"
        docker.cli("kill", "it")
        assert (shared / "file").read_text() == "unseen\n" and fetch(address) is None
        assert docker.cli("ps", "--all", "--quiet") == ""
    assert list((tmp_path / ".local/state/aenv/containers").glob("*/*")) == []


@pytest.mark.vmm_neutral
def test_a_container_outlasts_a_restart_of_the_server(server, docker):
    docker.start(
        "--name=it", command=["sh", "-c", "until test -e /go; do sleep 0.2; done; echo done; exit 4"]
    )
    server.stop()
    server.start()
    docker.cli("exec", "--detach", "it", "touch", "/go")
    assert (docker.cli("wait", "it"), docker.cli("logs", "it")) == ("4", "done")


@pytest.mark.vmm_neutral
def test_a_stopped_container_gives_up_its_vm_and_keeps_its_files(server, docker):
    docker.cli("run", "--name=it", "box", "sh", "-c", "echo run >>/runs; cat /runs")
    sandbox = sandbox_id(docker.inspect("it")["Id"])
    wait_until(lambda: sandbox not in server.processes())
    assert docker.inspect("it")["State"]["Status"] == "exited" and sandbox not in server.processes()
    assert docker.cli("start", "--attach", "it") == "run\nrun"


@pytest.mark.vmm_neutral
def test_a_guest_writes_nothing_outside_its_bind_mounts(server, docker, tmp_path):
    shared, outside = tmp_path / "shared", tmp_path / "outside"
    for directory in shared / "inner", shared / "plain", outside:
        directory.mkdir(parents=True)
    (outside / "file").write_text("mine")
    (shared / "plain/file").write_text("shared")
    (shared / "link").symlink_to(outside)
    container = docker.start("--name=it", f"--volume={shared}:/shared")

    def run(script):
        return docker.cli("exec", "it", "sh", "-ec", f"cd /shared; {script}")

    assert run("cat link/file 2>/dev/null || echo unseen") == "unseen"
    run("rm link; mkdir link; echo changed >link/file; cp /bin/probe program; chmod 6755 program")
    run(f"rm -r plain; ln -s {outside} plain; mknod device c 1 3")
    run("rm plain; mkdir plain; echo changed >plain/file")
    assert stat.S_IMODE((shared / "program").stat().st_mode) == 0o755 and not (shared / "device").exists()

    docker.start("--name=nested", f"--volume={shared}/inner:/inner")
    run(f"rmdir inner; ln -s {outside} inner")
    assert "500" in docker.refusal("exec", "nested", "sh", "-c", "echo changed >/inner/file")
    assert [(path.name, path.read_text()) for path in outside.iterdir()] == [("file", "mine")]

    # Neither a fork nor a rollback changes the user's files.
    server.cli("snapshot", "create", sandbox_id(container), "--name", "point")
    docker.cli("exec", server.cli("fork", sandbox_id(container)), "rm", "/shared/program")
    (shared / "later").write_text("later")
    run("echo newer >plain/file")
    server.cli("rollback", sandbox_id(container), "point")
    assert run("cat plain/file later; test -e program") == "newer\nlater"
    server.cli("template", "delete", "point")


@pytest.mark.vmm_neutral
def test_ports_open_only_where_they_are_asked_for(server, docker, target, tmp_path):
    port = free_port()
    container = docker.start("--name=it", f"--publish=127.0.0.2:{port}:80", command=["sh", "-c", SERVE])
    assert (
        wait_until(lambda: fetch(f"127.0.0.2:{port}")) == b"served\n" and fetch(f"127.0.0.1:{port}") is None
    )
    assert "port is already allocated" in docker.refusal(
        "run", f"--publish=127.0.0.2:{port}:80", "box", "true"
    )
    assert server.api("GET", "/", headers={"Host": f"80-{sandbox_id(container)}.localhost"}).status == 403
    docker.cli("restart", "--timeout=0", "it")
    assert wait_until(lambda: fetch(f"127.0.0.2:{port}")) == b"served\n"

    docker.cli("kill", "it")
    (elsewhere := tmp_path / "elsewhere").mkdir()
    with engines.relay(server, target, elsewhere) as other:
        assert "on the machine that created it" in other.refusal("start", "it")


@pytest.mark.vmm_neutral
def test_only_its_user_can_use_the_socket(docker):
    assert stat.S_IMODE(os.stat(docker.path).st_mode) == 0o600
    os.chmod(docker.path, 0o666)
    ping = ["curl", "--silent", "--unix-socket", docker.path, "http://docker/_ping"]
    assert [subprocess.run(ping, user=user, capture_output=True).stdout for user in (0, 65534)] == [
        b"OK",
        b"",
    ]


@pytest.mark.vmm_neutral
def test_a_project_has_its_own_containers_and_its_quota(server, docker, target, tools, tmp_path):
    container = docker.start("--name=it")
    with (
        project(server) as team,
        engines.relay(server, target, tmp_path, {"AENV_API_KEY": team.key}) as theirs,
    ):
        assert theirs.cli("ps", "--all", "--quiet") == theirs.cli("images", "--quiet") == ""
        assert {
            theirs.call(method, f"/containers/{container}{rest}").status
            for method, rest in [("GET", "/json"), ("DELETE", "?force=1"), ("POST", "/kill")]
        } == {404}
        team.cli("pull", f"oci:{tools}", "--name", "box")
        team.limit("--running", "1")
        theirs.start("--name=it")
        assert "quota" in theirs.refusal("run", "box", "true")
        theirs.clear()
    assert server.api("GET", "/docker/containers/json", key="wrong").status == 401


@pytest.mark.vmm_neutral
def test_what_cannot_be_honoured_is_refused_by_name(server, docker, tmp_path):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{docker.path}-other")
        for flag, word in {
            "--gpus=all": "GPU",
            "--device=/dev/null": "Devices",
            "--network=host": "NetworkMode=host",
            "--pid=host": "PidMode=host",
            "--ipc=host": "IpcMode=host",
            "--volumes-from=other": "VolumesFrom",
            "--runtime=nvidia": "Runtime=nvidia",
            "--platform=linux/arm64": "linux/arm64",
            "--publish=53/udp": "53/udp",
            "--log-driver=syslog": "syslog",
            "--volume=/dev/null:/null": "ordinary files",
            f"--volume={docker.path}-other:/socket": "ordinary files",
            "--memory=99t": "out of range",
            "--hostname=a\nb": "blanks",
            "--name=a/b": "Invalid container name",
        }.items():
            assert word in docker.refusal("create", "--pull=never", flag, "box", "true"), flag
        os.unlink(f"{docker.path}-other")

    box = {"Image": "box", "Cmd": ["true"]}
    for body, status, word in [
        (b"{", 400, "JSON"),
        (b" " * (3 << 20), 413, "2 MiB"),
        ({**box, "Cmd": 1}, 400, "Cmd"),
        ({**box, "Env": ["A=" + "x" * 200_000]}, 400, "128 KiB"),
        ({**box, "HostConfig": {"Tomorrow": True}}, 400, "Tomorrow"),
        ({**box, "HostConfig": {"Binds": [f"name:/{number}" for number in range(300)]}}, 400, "limit of 256"),
    ]:
        reply = docker.call("POST", "/containers/create", body)
        assert reply.status == status and word in reply.body["message"], reply.body
    for path in "/build", "/images/load":
        assert docker.call("POST", path, b"no tar" * 1000).status == 400
    reply = server.api("POST", "/docker/containers/create", {**box, "HostConfig": {"Binds": ["/etc:/host"]}})
    assert reply.status == 400 and "with-docker" in reply.json["message"]
    assert server.api("GET", "/v2/sandboxes").json == []


@pytest.mark.vmm_neutral
def test_a_builds_error_names_the_file_as_its_user_does(docker, tmp_path):
    (tmp_path / "Dockerfile").write_text("FROM box\nONBUILD FROM box\n")
    assert re.search(r"(?<!/)Dockerfile: line 2: ONBUILD", docker.refusal("build", tmp_path))


@pytest.mark.vmm_neutral
def test_containers_of_two_sandboxes_cannot_be_brought_together(docker):
    docker.cli("network", "create", "inner")
    docker.start("--name=first", "--network=inner")
    docker.start("--name=second", "--volume=data:/data")
    assert "sandbox" in docker.refusal("run", "--rm", "--network=inner", "--volume=data:/data", "box", "true")


@pytest.mark.vmm_neutral
def test_a_pull_uses_the_clients_login(docker, target, tools, tmp_path):
    with registry.running(target, tmp_path) as address:
        name = f"{address}/private/box:1"
        registry.push(tools, name)
        assert docker.refusal("pull", name)
        login = dict(zip(["username", "password"], registry.LOGIN.split(":", 1), strict=True))
        with docker.sdk() as client:
            image = client.images.pull(name, auth_config=login)
            assert image.tags == [name]
            assert "up to date" in client.api.pull(name, auth_config=login)
        assert docker.cli("run", "--rm", name, "echo", "pulled") == "pulled"
        docker.cli("rmi", name)


@pytest.mark.vmm_neutral
def test_an_idle_container_sleeps_and_still_runs(server, docker):
    container = sandbox_id(docker.start("--name=it", "--label=aenv.idle=1s"))
    wait_until(lambda: container not in server.processes())
    assert docker.inspect("it")["State"]["Status"] == "running"
    assert docker.cli("exec", "it", "cat", "/proc/1/comm") == "sleep"


@pytest.mark.vmm_neutral
def test_no_changed_request_makes_the_server_fail(docker):
    """The name is taken, so a create that passes every check ends in a conflict, and starts no VM."""
    docker.cli(
        "create",
        "--name=it",
        "--cpus=1",
        "--ulimit=nofile=9",
        "--tmpfs=/a",
        "--add-host=a:::1",
        "box",
        "true",
    )
    view, chance = docker.inspect("it"), random.Random(1)
    texts = [
        "",
        "é",
        "-1",
        "0-65535",
        "1,",
        "/..",
        "a:b:c:d",
        "=",
        "\0",
        "RTMIN+2147483647",
        "1e99",
        ".5",
        "1.-1",
        "(",
        "9" * 30,
    ]
    values = [
        *texts,
        -1,
        0,
        1,
        2**63 - 1,
        2**64 - 1,
        True,
        [],
        {},
        *([text] for text in texts),
        *({text: text} for text in texts),
    ]
    statuses = set()
    for _ in range(600):
        config, host = dict(view["Config"]), dict(view["HostConfig"])
        part, names = chance.choice(
            [(config, [*config, "StopSignal", "StopTimeout"]), (host, [*host.keys() - {"Binds"}])]
        )
        part[chance.choice(sorted(names))] = chance.choice(values)
        statuses.add(docker.call("POST", "/containers/create?name=it", config | {"HostConfig": host}).status)
    for text in texts:
        for name in "name", "label", "until", "before", "reference":
            filters = urllib.parse.quote(json.dumps({name: [text]}))
            statuses |= {
                docker.call("GET", f"/{kind}/json?filters={filters}").status
                for kind in ("containers", "images")
            }
    assert statuses == {200, 400, 404, 409}


@pytest.mark.vmm_neutral
@pytest.mark.one_node
def test_the_relay_reaches_a_server_over_tls(server, world, target, tmp_path):
    with server.restarted_with("--domain", f"{DOMAIN}:{server.port}", "--tls-generate"):
        env = {
            "AENV_URL": f"https://api.{DOMAIN}:{server.port}",
            "SSL_CERT_FILE": server.home / f"ca-{DOMAIN}.pem",
        }
        with engines.relay(server, target, tmp_path, env) as docker:
            assert docker.cli("run", "--rm", "-i", "box", "wc", "-c", input="x" * 1_000_000) == "1000000"
        untrusting = {"AENV_URL": env["AENV_URL"], "AENV_API_KEY": server.key}
        assert "SSL_CERT_FILE" in server.refusal("docker-socket", tmp_path / "socket", env=untrusting)


@pytest.mark.slow
def test_sizes(server, docker):
    def size(*flags):
        view = server.api("GET", f"/sandboxes/{sandbox_id(docker.cli('create', *flags, 'box', 'true'))}").json
        return view["cpuCount"], view["memoryMB"]

    assert size("--memory=512m", "--cpus=1.5") == (2, 704)
    with server.restarted_with("--container-memory=2GiB", "--container-cpus=2"):
        assert size() == (2, 2048)
