"""A warm start of three services, against a resume of one, and beside `docker compose up --wait`."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import containers
from server import Server, compare, timed, with_base

ROUNDS, COLD_ROUNDS = 9, 3
SERVICE = {
    "image": "base",
    "user": "root",
    "init": True,
    "command": "sh -c 'touch /ready && exec sleep infinity'",
    "healthcheck": {"test": "test -e /ready", "start_period": "9m", "start_interval": "1s", "interval": "1h"},
}


def compose_file(work: Path, *others: str) -> Path:
    waiting = {"depends_on": {name: {"condition": "service_healthy"} for name in others}}
    services = {"main": SERVICE | waiting} | dict.fromkeys(others, SERVICE)
    (path := work / f"{len(services)}.yaml").write_text(json.dumps({"name": "bench", "services": services}))
    return path


def median_ms(rounds: int, measure: Callable[[], float]) -> float:
    return statistics.median(measure() for _ in range(rounds)) * 1000


def measure_aenv(server: Server, one: Path, three: Path) -> None:
    def start(file: Path) -> str:
        return server.cli("start", "--detach", "--compose", str(file)).strip()

    def from_nothing(begin: Callable[[], object]) -> float:
        server.kill_all()
        server.settle()
        return timed(begin)[0]

    def resume() -> float:
        server.act(sandbox, "pause")
        server.settle()
        return server.act(sandbox, "connect") + timed(lambda: server.run_program(sandbox, "true"))[0]

    server.run_program(stack := start(three), "true")
    server.cli("snapshot", "create", stack, "--name", "stack")
    warm = median_ms(ROUNDS, lambda: from_nothing(lambda: server.run_program(server.create("stack"), "true")))
    cold = median_ms(COLD_ROUNDS, lambda: from_nothing(lambda: start(three)))
    server.kill_all()
    server.run_program(sandbox := start(one), "true")
    compare("a warm stack and a command", warm, median_ms(ROUNDS, resume), "ms", "a resume of one service")
    print(f"aenv start --compose: {cold:.0f} ms", flush=True)


def measure_docker(work: Path, three: Path) -> None:
    with containers.engine(work, Path(os.environ["BASE_IMAGE"])) as socket:

        def compose(*arguments: str) -> None:
            env = os.environ | {"DOCKER_HOST": f"unix://{socket}", "DOCKER_CONFIG": str(work)}
            subprocess.run(
                ["docker-compose", "-f", three, *arguments], env=env, check=True, capture_output=True
            )

        def up() -> float:
            seconds = timed(lambda: compose("up", "--wait", "--pull=never"))[0]
            compose("down", "--timeout=0")
            return seconds

        start = median_ms(COLD_ROUNDS, lambda: timed(lambda: compose("version"))[0])
        whole = median_ms(COLD_ROUNDS, up)
        print(f"docker compose up --wait: {whole:.0f} ms, of which {start:.0f} to start Compose")


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        work = Path(directory)
        one, three = compose_file(work), compose_file(work, "db", "cache")
        with with_base(sys.argv[1], "--container-memory=1GiB", "--container-cpus=1") as server:
            measure_aenv(server, one, three)
        measure_docker(work, three)


if __name__ == "__main__":
    main()
