"""Sandboxes that run several services."""

from pathlib import Path

from e2b import Sandbox
from harness import run, wait_until
from images import host_layer, layout, tools_layer

# One connection lasts for as long as the services do. `count` answers each line on it with its number.
TALKING = """
x-box: &box {image: tools, init: true}
services:
  main:
    <<: *box
    command: sh -c 'mkfifo /ask /answer; exec nc counter 7 <>/ask 1<>/answer'
    depends_on: {counter: {condition: service_healthy}}
    healthcheck: &check {test: netstat -tn | grep -q ESTABLISHED, timeout: 5m,
      start_period: 9m, start_interval: 1s, interval: 1m}
  counter:
    <<: *box
    command: nc -l -p 7 -e sh -c 'n=0; while read -r _; do n=$$((n + 1)); echo $$n | tee /count; done'
    healthcheck: {<<: *check, test: "netstat -atn | grep -q ':7 '"}
"""
COUNT = "echo >/ask; head -n 1 /answer"


def start(server, directory, text, *flags, **options):
    (file := directory / "compose.yaml").write_text(text)
    sandbox = server.cli("start", "--detach", "--compose", file, *flags, **options)
    return Sandbox.connect(sandbox, timeout=3600, **server.sdk_options())


def inside(sandbox, service, command):
    return run(sandbox, command, envs={"AENV_SERVICE": service}, timeout=0, request_timeout=300)


def count(sandbox):
    return int(run(sandbox, COUNT, timeout=0, request_timeout=300))


def eventually(sandbox, service, command):
    return wait_until(lambda: inside(sandbox, service, f"{command} 2>/dev/null || true"))


def postgres_image(root, probe):
    """This host's PostgreSQL, over busybox."""
    home = max(Path("/usr/lib/postgresql").iterdir(), key=lambda path: float(path.name))
    programs = [home / "bin" / name for name in ("postgres", "initdb", "psql", "pg_isready")]
    others = [path for path in (home / "lib").glob("*.so") if not path.name.startswith("llvm")]
    others += [
        path for path in Path("/usr/share/postgresql", home.name).rglob("*") if "man" not in path.parts
    ]
    return layout(root, [tools_layer(probe), host_layer(programs, others)], compressions=["plain"])
