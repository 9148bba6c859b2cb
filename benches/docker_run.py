"""`docker run --rm IMAGE true`, against a create and a command through E2B's API.

It makes the calls that Docker's CLI makes, through the relay. No client program's start is timed.
"""

import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path

from containers import Docker
from server import PORT, Server, compare, timed, with_base

ROUNDS = 15
# This is what the SDKs send for `commands.run("true")`.
IN_SHELL = "/bin/bash", "-l", "-c", "true"


def open_call(stack: contextlib.ExitStack, path: Path, route: str, headers: dict[str, str]) -> HTTPResponse:
    connection = stack.enter_context(contextlib.closing(HTTPConnection("docker")))
    connection.sock = socket.socket(socket.AF_UNIX)
    connection.sock.connect(str(path))
    connection.request("POST", route, headers=headers)
    return connection.getresponse()


def docker_run(path: Path, *command: str) -> None:
    docker = Docker(path, "runc")
    docker.call("GET", "/_ping")
    config = {"Image": "base", "Cmd": command, "HostConfig": {"AutoRemove": True}}
    route = f"/containers/{docker.call('POST', '/containers/create', config)['Id']}"
    with contextlib.ExitStack() as stack:
        upgrade = {"Connection": "Upgrade", "Upgrade": "tcp"}
        output = open_call(stack, path, f"{route}/attach?stream=1&stdout=1&stderr=1", upgrade)
        removal = open_call(stack, path, f"{route}/wait?condition=removed", {})
        docker.call("POST", f"{route}/start")
        assert output.fp.read() == b"" and json.load(removal) == {"StatusCode": 0}


def create_and_run(server: Server, *command: str) -> float:
    server.kill_all()
    server.settle()
    return timed(lambda: server.run_program(server.create(), *command))[0]


def main() -> None:
    # Both sides get a sandbox of one size.
    with with_base(sys.argv[1], "--container-memory=1GiB", "--container-cpus=1") as server:
        path = server.home / "docker.sock"
        env = os.environ | {"AENV_URL": f"http://127.0.0.1:{PORT}", "AENV_API_KEY": server.key}
        times = runs, shells, commands, programs, kills = [list[float]() for _ in range(5)]
        with subprocess.Popen([sys.argv[1], "docker-socket", path], env=env, stdout=subprocess.PIPE) as relay:
            try:
                assert relay.stdout and relay.stdout.readline()
                for _ in range(ROUNDS):
                    server.settle()
                    runs.append(timed(lambda: docker_run(path, "true"))[0])
                    server.settle()
                    shells.append(timed(lambda: docker_run(path, *IN_SHELL))[0])
                    commands.append(create_and_run(server, *IN_SHELL))
                    programs.append(create_and_run(server, "true"))
                    kills.append(programs[-1] + timed(server.kill_all)[0])
            finally:
                relay.terminate()
    run, shell, command, program, kill = (statistics.median(it) * 1000 for it in times)
    compare("docker run --rm", run, command, "ms", "a create and an SDK's command")
    compare("docker run --rm, with the SDK's shell", shell, command, "ms", "the same")
    compare("docker run --rm", run, program, "ms", "a create and a program with no shell")
    compare("docker run --rm", run, kill, "ms", "those and a kill")


if __name__ == "__main__":
    main()
