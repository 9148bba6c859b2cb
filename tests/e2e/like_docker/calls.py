"""Calls to the Engine API. Each function must yield the same before a real engine and before aenv."""

import io
import socket
import tarfile

import docker
from images import entry, layer


def told(reply):
    return reply.status, reply.body["message"] if reply.status >= 400 and reply.body else None


def refusals(engine):
    """The statuses and the texts that clients branch on."""
    create, box = "/containers/create", {"Image": "box", "Cmd": ["sleep", "999"]}
    for method, path, *body in [
        ("GET", "/containers/missing/json"),
        ("POST", "/containers/missing/start"),
        ("POST", "/containers/missing/wait"),
        ("DELETE", "/containers/missing"),
        ("GET", "/images/missing/json"),
        ("GET", "/images/a/b:c/json"),
        ("DELETE", "/images/missing"),
        ("GET", "/exec/missing/json"),
        ("GET", "/networks/missing"),
        ("GET", "/volumes/missing"),
        ("POST", create, {"Image": "missing"}),
        ("POST", create, {**box, "WorkingDir": "relative"}),
        ("POST", create, {**box, "HostConfig": {"Memory": 1000}}),
        ("POST", create, {**box, "HostConfig": {"Binds": ["a1:/same", "a2:/same"]}}),
        ("POST", create, {**box, "HostConfig": {"AutoRemove": True, "RestartPolicy": {"Name": "always"}}}),
        ("POST", create, {**box, "Entrypoint": [""], "Cmd": []}),
        ("POST", f"{create}?name=it", box),
        ("POST", f"{create}?name=it", box),
        ("POST", "/containers/it/exec", {"Cmd": ["true"]}),
        ("POST", "/containers/it/stop"),
        ("POST", "/containers/it/kill"),
        ("POST", "/containers/it/pause"),
        ("GET", "/containers/it/top"),
        ("POST", "/containers/it/rename?name=it"),
        ("POST", "/containers/it/start"),
        ("POST", "/containers/it/start"),
        ("POST", "/containers/it/exec", {}),
        ("POST", "/containers/it/wait?condition=wrong"),
        ("GET", "/containers/it/logs"),
        ("GET", "/containers/it/archive?path=/missing"),
        ("HEAD", "/containers/it/archive?path=/missing"),
        ("PUT", "/containers/it/archive?path=/missing", layer(entry("a"))),
        ("DELETE", "/containers/it"),
        ("DELETE", "/containers/it?force=1"),
    ]:
        yield method, path, told(engine.call(method, path, *body))
    yield told(engine.call("GET", "/info", version="/v1.99"))
    yield [engine.call("GET", "/containers/json", version=version).body for version in ("", "/v1.24")]


def as_swe_bench_does(engine):
    with engine.sdk() as client:
        try:
            client.images.get("missing")
        except docker.errors.ImageNotFound:
            yield "not found"
        options = {
            "name": "it",
            "user": "root",
            "detach": True,
            "cap_add": ["SYS_ADMIN"],
            "platform": "linux/x86_64",
        }
        container = client.containers.create("box", "tail -f /dev/null", **options)
        container.start()
        yield container.put_archive("/tmp", layer(entry("patch", b"text\n", mode=0o755, owner=(3, 4))))
        yield container.exec_run("stat -c '%a %u %g %s' patch", workdir="/tmp", user="app")
        yield container.exec_run(["sh", "-c", "echo out; echo error >&2; exit 9"], demux=True)

        exec_id = client.api.exec_create(container.id, ["sh", "-c", "seq 20000; exit 2"])["Id"]
        yield len(b"".join(client.api.exec_start(exec_id, stream=True)))
        view = client.api.exec_inspect(exec_id)
        yield view["ExitCode"], view["Running"], view["ProcessConfig"]["arguments"], view["Pid"] > 0

        exec_id = client.api.exec_create(container.id, "sleep 999")["Id"]
        client.api.exec_start(exec_id, detach=True)
        yield [client.api.exec_inspect(exec_id)[field] for field in ("Running", "ExitCode")]

        exec_id = client.api.exec_create(container.id, "wc -c", stdin=True)["Id"]
        stream = client.api.exec_start(exec_id, socket=True)
        stream._sock.sendall(b"x" * 100_000)
        stream._sock.shutdown(socket.SHUT_WR)
        yield stream.read()
        stream._response.close()

        chunks, stat = container.get_archive("/tmp/patch")
        with tarfile.open(fileobj=io.BytesIO(b"".join(chunks))) as archive:
            yield stat, [(member.name, member.mode, member.uid, member.size) for member in archive]
        yield [(it.name, it.status, it.image.tags) for it in client.containers.list(all=True)]
        container.stop(timeout=0)
        yield container.wait()
        container.remove()
        yield client.containers.run("box", "echo done", remove=True)
        yield len(client.containers.run("box", "head -c 20000000 /dev/zero", remove=True))


def descriptions(engine):
    config = {
        "Image": "box",
        "Cmd": ["sh", "-c", "exit 2"],
        "Env": ["A=1"],
        "User": "app",
        "Hostname": "name",
    }
    config |= {"Labels": {"a": "b"}, "ExposedPorts": {"80/tcp": {}}, "Tty": True, "StopSignal": "SIGINT"}
    engine.call("POST", "/containers/create?name=it", config)
    for _ in "created", "exited":
        view, [summary] = engine.inspect("it"), engine.call("GET", "/containers/json?all=1").body
        yield {name: view[name] for name in ("Name", "Path", "Args", "Config", "RestartCount", "Mounts")}
        yield {
            name: value.startswith("0001") if name.endswith("At") else value
            for name, value in view["State"].items()
        }
        yield {
            name: summary[name]
            for name in ("Names", "Image", "Command", "State", "Labels", "Ports", "HostConfig")
        }
        yield (
            view["NetworkSettings"]["Ports"],
            list(view["NetworkSettings"]["Networks"]),
            summary["Status"][:10],
        )
        engine.call("POST", "/containers/it/start")
        yield engine.call("POST", "/containers/it/wait").body


def terminals(engine):
    with engine.sdk() as client:
        container = client.containers.run("box", "sh", tty=True, stdin_open=True, detach=True)
        container.resize(height=30, width=100)
        stream = container.attach_socket(params={"stdin": 1, "stdout": 1, "stream": 1})
        stream._sock.sendall(b"stty size >/size; exit 6\n")
        yield container.wait()
        stream._response.close()
        container.start()
        yield container.exec_run("cat /size", tty=True)

        exec_id = client.api.exec_create(
            container.id, ["sh", "-c", "read _; stty size"], stdin=True, tty=True
        )["Id"]
        stream = client.api.exec_start(exec_id, socket=True, tty=True)
        client.api.exec_resize(exec_id, height=11, width=22)
        stream._sock.sendall(b"go\n")
        yield stream.read()
        stream._response.close()


QUICK = [refusals, as_swe_bench_does, descriptions]
SLOW = [terminals]
