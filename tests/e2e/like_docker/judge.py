"""A real Docker engine, in namespaces of its own with no route out, as the judge of each case.

Its verdicts are kept in the target directory. So the lab host, where an engine would be too slow, can use
those that `python -m like_docker.judge TARGET` has left there.
"""

import contextlib
import hashlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import images
from engines import Engine
from harness import wait_until

from . import api, sources
from .builds import INSTRUCTIONS, REPORTED, TASK_BUILDS
from .commands import KINDS

# A sandbox of the default size. Its PID 1 reaps orphans, as the agent does.
CONTAINER = "--hostname=sandbox --cpus=1 --cpuset-cpus=0 --memory=1g --memory-swap=1g --init --interactive"


def base_archive(target, name, directory):
    if name == "tasks":
        return target / "tasks.tar"
    tools = images.tools_layer(target / "probe/release/aenv-probe")
    return images.docker_archive(directory / f"{name}.tar", name, [tools], sources.BASES[name])


def outcome(result):
    return [result.returncode, result.stdout.decode(errors="replace"), result.stderr.decode(errors="replace")]


def execute(engine, *arguments):
    quiet = {"stdin": subprocess.DEVNULL, "capture_output": True}
    return outcome(subprocess.run(["docker", "exec", *arguments], env=engine.env, **quiet))


@contextlib.contextmanager
def running(engine, image, capabilities=("NET_ADMIN",)):
    added = [f"--cap-add={name}" for name in capabilities]
    container = engine.start("--pull=never", *CONTAINER.split(), *added, image=image, command=())
    try:
        yield container
    finally:
        engine.cli("rm", "--force", "--volumes", container)


def run_commands(engine, cases):
    def run(case):
        flags = [f"--user={case.user}", *(f"--env={name}={value}" for name, value in case.env.items())]
        with running(engine, "tasks") if case.alone else contextlib.nullcontext(shared) as container:
            start = [*flags, *["--tty"] * case.terminal, container, "/bin/bash", "-c"]
            return [execute(engine, *start, script) for script in case.scripts]

    with running(engine, "tasks") as shared:
        return {case.name: run(case) for case in cases}


def check_build(engine, case):
    """The build has made the image `result`."""
    with running(engine, "result", case.capabilities) as container:
        return execute(
            engine, container, "/bin/sh" if case.base in sources.BASES else "/bin/bash", "-c", case.check
        )


class Judge(contextlib.ExitStack):
    def __init__(self, target):
        super().__init__()
        self.target, self.programs, self.work = target, target / "dockerd/usr", None

    def of_commands(self, cases):
        """Each case's outcomes, by its name."""
        return self.remembered(cases, lambda: run_commands(self.engine, cases))

    def of_build(self, case):
        """The outcome of its check, or the log of its failure to build."""
        files = sorted(Path(case.context).rglob("*")) if case.context else []
        contents = [path.read_bytes() for path in files if path.is_file()]
        return self.remembered((case, contents), lambda: self.run_build(case))

    def of_api(self, name):
        return self.remembered(api.source(name), lambda: api.observe(self.engine, name))

    def remembered(self, question, answer):
        inputs = [Path(__file__), Path(sources.__file__), Path(api.__file__)]
        stamps = [(self.target / name).stat().st_mtime_ns for name in ("tasks.tar", "dockerd/complete")]
        key = repr((question, stamps, [path.read_bytes() for path in inputs]))
        path = self.target / "dockerd/verdicts" / hashlib.sha256(key.encode()).hexdigest()
        if not path.exists():
            self.work or self.start()
            path.parent.mkdir(exist_ok=True)
            path.write_text(json.dumps(answer()))
        return json.loads(path.read_text())

    def start(self):
        self.work = work = Path(self.enter_context(tempfile.TemporaryDirectory()))
        path = f"{self.programs}/bin:{self.programs}/sbin:{os.environ['PATH']}:/usr/sbin"
        self.env = {"PATH": path, "HOME": str(work), "DOCKER_HOST": f"unix://{work}/socket"}
        (work / ".docker").mkdir()
        plugins = {"cliPluginsExtraDirs": [f"{self.programs}/libexec/docker/cli-plugins"]}
        (work / ".docker/config.json").write_text(json.dumps(plugins))
        (work / "daemon.json").write_text("{}")
        flags = f"--data-root={work}/data --exec-root={work}/run --pidfile={work}/pid -H unix://{work}/socket"
        flags += f" --config-file={work}/daemon.json --iptables=false --exec-opt=native.cgroupdriver=cgroupfs"
        flags += f" --cgroup-parent=/aenv-judge --init-path={self.programs}/bin/tini-static --dns=192.0.2.1"
        flags += " --registry-mirror=http://127.0.0.1:1"
        # A private /run hides the machine's own engine and containerd.
        script = f"ip link set lo up && mount -t tmpfs run /run && exec dockerd {flags}"
        log = work / "log"
        engine = subprocess.Popen(
            ["unshare", "--net", "--mount", "sh", "-c", script], env=self.env, stderr=log.open("w")
        )
        self.callback(self.enter_context(engine).terminate)

        def is_ready():
            assert engine.poll() is None, log.read_text()
            return self.try_docker("version").returncode == 0

        wait_until(is_ready, log.read_text)
        for name in "tasks", *sources.BASES:
            self.docker("load", "--input", base_archive(self.target, name, work))
        self.engine = Engine(work / "socket", self.target, work)
        self.context = sources.make_context(work)
        self.enter_network = ["nsenter", f"--net=/proc/{engine.pid}/ns/net"]
        self.enter_context(sources.serving(self.context, self.enter_network))

    def try_docker(self, *arguments, **options):
        quiet = {"stdin": subprocess.DEVNULL, "capture_output": True}
        return subprocess.run([self.programs / "bin/docker", *arguments], env=self.env, **quiet, **options)

    def docker(self, *arguments):
        result = self.try_docker(*arguments)
        assert result.returncode == 0, result.stderr
        return result.stdout.decode().strip()

    def run_build(self, case):
        (self.work / "Dockerfile").write_text(case.dockerfile)
        build = ["buildx", "build", "--tag=result", "--file", self.work / "Dockerfile", *case.flags, "."]
        built = self.try_docker(*build, cwd=case.context or self.context)
        if built.returncode != 0:
            return {"failure": built.stderr.decode()}
        return {"outcome": check_build(self.engine, case)}


if __name__ == "__main__":
    with Judge(Path(sys.argv[1]).resolve()) as judge:
        for cases in KINDS.values():
            judge.of_commands(cases)
        for case in REPORTED, *INSTRUCTIONS, *TASK_BUILDS:
            judge.of_build(case)
        for name in api.CASES:
            judge.of_api(name)
