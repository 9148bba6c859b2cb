"""Docker's clients, pointed at a socket: aenv's relay, or a real engine's."""

import contextlib
import json
import os
import socket
import subprocess
from collections import namedtuple
from http.client import HTTPConnection
from urllib.parse import quote

import docker

Reply = namedtuple("Reply", "status body headers")


class Engine:
    def __init__(self, path, target, work):
        self.path, self.target, self.work = path, target, work
        plugins = work / "docker-config/cli-plugins"
        plugins.mkdir(parents=True, exist_ok=True)
        programs = target / "docker-clients/bin"
        with contextlib.suppress(FileExistsError):
            (plugins / "docker-compose").symlink_to(programs / "docker-compose")
        self.env = {
            "PATH": f"{programs}:{os.defpath}",
            "HOME": str(work),
            "DOCKER_CONFIG": str(plugins.parent),
            "DOCKER_HOST": f"unix://{path}",
            "DOCKER_BUILDKIT": "0",
            "COMPOSE_BAKE": "false",
        }

    def sdk(self):
        return contextlib.closing(docker.DockerClient(f"unix://{self.path}", version="auto", timeout=600))

    def try_cli(self, *arguments, input=""):
        command = ["docker", *map(str, arguments)]
        return subprocess.run(
            command, env=self.env, cwd=self.work, input=input, capture_output=True, text=True
        )

    def cli(self, *arguments, **options):
        result = self.try_cli(*arguments, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def refusal(self, *arguments):
        result = self.try_cli(*arguments)
        assert result.returncode != 0, result.stdout
        return result.stderr

    @contextlib.contextmanager
    def background(self, *arguments):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        with subprocess.Popen(["docker", *arguments], env=self.env, text=True, **pipes) as process:
            try:
                yield process
            finally:
                process.kill()

    def start(self, *flags, image="box", command=("sleep", "9999")):
        """Returns the container's ID."""
        return self.cli("run", "--detach", *flags, image, *command)

    def inspect(self, container):
        return self.call("GET", f"/containers/{container}/json").body

    def call(self, method, path, body=None, version="/v1.45"):
        """The reply's body is parsed if it is JSON."""
        with contextlib.closing(HTTPConnection("docker")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.connect(str(self.path))
            body = body if isinstance(body, bytes | None) else json.dumps(body)
            headers = {"Content-Type": "application/json"} if body else {}
            connection.request(method, version + path, body, headers)
            response = connection.getresponse()
            content = response.read()
            with contextlib.suppress(ValueError):
                content = json.loads(content)
            return Reply(response.status, content, response.headers)

    def clear(self):
        """Leaves only the images that have names."""
        for container in self.call("GET", "/containers/json?all=1").body:
            self.call("DELETE", f"/containers/{container['Id']}?force=1&v=1")
        self.call("POST", "/networks/prune")
        assert self.call("POST", "/volumes/prune?filters=" + quote('{"all":["true"]}')).status == 200


@contextlib.contextmanager
def relay(server, target, work, env=()):
    """`aenv docker-socket`, with its records under `work`."""
    # A socket's path must be short.
    path = f"/tmp/aenv-relay-{os.getpid()}-{os.urandom(4).hex()}"
    env = {"HOME": str(work), "AENV_URL": server.url, "AENV_API_KEY": server.key, **dict(env)}
    command = [server.program, "docker-socket", path]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == f"export DOCKER_HOST=unix://{path}\n"
            engine = Engine(path, target, work)
            engine.process = process
            yield engine
        finally:
            process.terminate()
            process.wait()
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
