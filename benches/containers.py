"""The peers: a Docker engine, and its runtimes on their own for checkpoints."""

import contextlib
import json
import os
import socket
import subprocess
import tarfile
import time
import uuid
from collections.abc import Iterator
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

# On a recent kernel, this gVisor takes every network namespace for the host's, and refuses it.
RUNTIMES = {"runc": ["runc"], "runsc": ["runsc", "--ignore-cgroups", "--network=none"]}


class Docker:
    """It is called through its API, because under emulation its CLI takes seconds to start."""

    def __init__(self, path: Path, runtime: str) -> None:
        self.path, self.runtime = path, runtime

    def call(self, method: str, path: str, body: object = None) -> Any:
        with contextlib.closing(HTTPConnection("docker")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.connect(str(self.path))
            data = body if isinstance(body, bytes) else json.dumps(body) if body else None
            connection.request(method, path, data, {"Content-Type": "application/json"})
            response = connection.getresponse()
            reply = response.read()
        assert response.status < 300, reply
        return json.loads(reply) if reply.startswith(b"{") else None

    def start(self) -> str:
        config = {"Image": "base", "Cmd": ["sleep", "infinity"], "HostConfig": {"Runtime": self.runtime}}
        container = str(self.call("POST", "/containers/create", config)["Id"])
        self.call("POST", f"/containers/{container}/start")
        command = self.call("POST", f"/containers/{container}/exec", {"Cmd": ["true"], "AttachStdout": True})
        self.call("POST", f"/exec/{command['Id']}/start", {"Detach": False})
        assert self.call("GET", f"/exec/{command['Id']}/json")["ExitCode"] == 0
        return container

    def remove(self, container: str) -> None:
        self.call("DELETE", f"/containers/{container}?force=true")


@contextlib.contextmanager
def engine(work: Path, image: Path) -> Iterator[Path]:
    """Yields the socket of an engine that has `image`, in network and mount namespaces of its own."""
    program, *arguments = RUNTIMES["runsc"]
    config = {
        "data-root": "/run/data",
        "exec-root": f"{work}/run",
        "pidfile": f"{work}/pid",
        "hosts": [f"unix://{work}/socket"],
        "storage-driver": "overlay2",
        "iptables": False,
        "exec-opts": ["native.cgroupdriver=cgroupfs"],
        "cgroup-parent": "/aenv-peers",
        "runtimes": {"runsc": {"path": program, "runtimeArgs": arguments}},
    }
    (work / "daemon.json").write_text(json.dumps(config))
    # A private /run hides the machine's own engine and containerd. It also holds the data, because the
    # lab host's root is an overlay, on which Docker would copy the whole image for each container.
    script = 'ip link set lo up && mount -t tmpfs run /run && exec dockerd --config-file "$0"'
    command = ["unshare", "--net", "--mount", "sh", "-c", script, str(work / "daemon.json")]
    with (work / "log").open("w") as log, subprocess.Popen(command, stderr=log) as process:
        try:
            while not (work / "socket").exists():
                assert process.poll() is None, (work / "log").read_text()
                time.sleep(0.1)
            Docker(work / "socket", "runc").call("POST", "/images/load?quiet=true", image.read_bytes())
            yield work / "socket"
        finally:
            process.terminate()


class Runtime:
    """runc with CRIU, or gVisor. Its containers share a read-only root and have no network."""

    def __init__(self, name: str, work: Path, root: Path, program: list[str]) -> None:
        self.work = work
        self.command = [*RUNTIMES[name], "--root", f"{work}/state"]
        subprocess.run(["runc", "spec"], cwd=work, check=True)
        spec = json.loads((work / "config.json").read_text())
        spec["process"] |= {"args": program, "terminal": False, "rlimits": []}
        spec["root"]["path"] = str(root)
        (work / "config.json").write_text(json.dumps(spec))

    def call(self, *arguments: str) -> None:
        # A container inherits these, and a checkpoint can hold no other file.
        null = subprocess.DEVNULL
        log = self.work / f"{uuid.uuid4()}.log"
        command = [*self.command, "--log", str(log), *arguments]
        status = subprocess.call(command, cwd=self.work, stdin=null, stdout=null, stderr=null)
        assert status == 0, [
            command,
            *(path.read_text()[-2000:] for path in [log, *self.work.glob("*/*.log")]),
        ]

    def start(self) -> str:
        self.call("run", "--detach", name := uuid.uuid4().hex)
        return name

    def run(self, container: str, *command: str) -> None:
        self.call("exec", container, *command)

    def checkpoint(self, container: str) -> str:
        os.mkdir(path := f"{self.work}/{container}")
        self.call("checkpoint", "--image-path", path, container)
        return path

    def restore(self, checkpoint: str) -> str:
        self.call("restore", "--detach", "--image-path", checkpoint, name := uuid.uuid4().hex)
        self.run(name, "true")
        return name

    def remove(self, container: str) -> None:
        self.call("delete", "--force", container)

    def close(self) -> None:
        for container in subprocess.check_output([*self.command, "list", "--quiet"], text=True).split():
            self.remove(container)


def unpack(image: Path, root: Path) -> None:
    root.mkdir()
    with tarfile.open(image) as archive:
        layer = archive.extractfile("layer.tar")
        assert layer
        subprocess.run(["tar", "--extract", "--directory", root], input=layer.read(), check=True)
