"""A real `aenv serve`, and ways to see what it holds."""

import contextlib
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import time
from collections import Counter, namedtuple
from http.client import HTTPConnection
from pathlib import Path

import aenv
from e2b import Sandbox

Reply = namedtuple("Reply", "status json headers")
# Only then can a volume server take over from a dead one, and only then is there a keeper.
CAN_RESEND = tuple(map(int, os.uname().release.split(".")[:2])) >= (6, 9)
SERVERS = {
    "supervisor",
    "serve",
    "egress-server",
    "volume-server",
    *(["volume-keeper"] if CAN_RESEND else []),
}


def wait_until(condition, explain=lambda: "the condition never held", patience=180):
    """The limit only ends a hang."""
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.1)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def run(sandbox, command, **options):
    return sandbox.commands.run(command, **options).stdout.strip()


def hold(sandbox, mib=0):
    """Starts a process whose state is in memory alone. `probe ask` talks to it."""
    process, output = start(sandbox, f"probe hold {mib}")
    assert "ready" in output
    process.disconnect()


def start(sandbox, command):
    """Starts a command, and returns it with its first output."""
    process = sandbox.commands.run(command, background=True, timeout=0)
    return process, next(iter(process))[0]


def edit(path, change):
    """Changes a stored document by hand, which takes dropping its checksum."""
    document = json.loads(path.read_text())
    del document["crc32c"]
    change(document)
    path.write_text(json.dumps(document))


def slots():
    """The host's ends of sandboxes' links."""
    return sorted(name for _, name in socket.if_nameindex() if name.startswith("aenv"))


def fork(sandbox, count=1):
    children = sandbox.fork(count=count, timeout=3600, request_timeout=300)
    assert all(isinstance(child, Sandbox) for child in children), children
    return children


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@contextlib.contextmanager
def filled(directory, but=0):
    """Leaves its filesystem this many bytes."""
    filler = directory / "filler"
    try:
        with filler.open("wb") as file:
            for step in 1 << 24, 1 << 20, 1 << 12:
                with contextlib.suppress(OSError):
                    while shutil.disk_usage(directory).free >= but + step:
                        os.posix_fallocate(file.fileno(), filler.stat().st_size, step)
        yield
    finally:
        filler.unlink()


@contextlib.contextmanager
def small_disk(directory, mib):
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={mib}m", "small", directory], check=True)
    try:
        yield directory
    finally:
        subprocess.run(["umount", "--lazy", directory], check=True)


class Server:
    # What its commands run under.
    wrapper = ()

    def __init__(self, program, home, vmm, disk_export, env=(), host="127.0.0.1"):
        # Spares are dropped after every test, so each one more is made many times.
        # Tests resume at once, and with a kept VM they would never restore anything.
        self.env = {"AENV_SPARES": "2", "AENV_KEEP_PAUSED": "0"}
        # Containers of a sandbox's default size need no base snapshot of their own.
        self.env |= {"AENV_CONTAINER_MEMORY": "1GiB", "AENV_CONTAINER_CPUS": "1", **dict(env)}
        self.program, self.home, self.vmm, self.disk_export = program, home, vmm, disk_export
        self.host, self.port = host, free_port()
        self.url = f"http://{host}:{self.port}"
        self.process, self.cgroups, self.nodes = None, set(), [self]
        self.foreign_devices = set(Path("/dev").glob("ublk[bc]*"))

    def start(self, *flags, **options):
        self.launch(*flags, **options)
        self.wait_until_ready()

    def launch(self, *flags, listens=True, **options):
        lane = ["--vmm", self.vmm, "--disk-export", self.disk_export]
        listen = ["--listen", f"{self.host}:{self.port}"] * listens
        command = [self.program, "serve", "--home", self.home, *listen, *lane]
        command = [*self.wrapper, *command, "--open-range", "10.8.0.0/24", *flags]
        self.process = subprocess.Popen(command, env=os.environ | self.env, **options)

    def wait_until_ready(self):
        def is_ready():
            assert self.process.poll() is None, "the server exited"
            with contextlib.suppress(ConnectionError):
                return self.api("GET", "/health", key="").status == 204

        wait_until(is_ready)

    def stop(self, how=signal.SIGTERM):
        with self.outlasting_workers():
            self.process.send_signal(how)
            return self.process.wait()

    @contextlib.contextmanager
    def outlasting_workers(self):
        """A supervisor that is killed is gone a moment before its workers, and their sockets."""
        with contextlib.ExitStack() as stack:
            for worker in self.workers():
                with contextlib.suppress(ProcessLookupError):
                    stack.callback(os.close, handle := os.pidfd_open(worker))
                    stack.callback(select.select, [handle], [], [], 180)
            yield

    def reload(self):
        (self.home / "run/url").unlink()
        self.process.send_signal(signal.SIGHUP)
        wait_until((self.home / "run/url").exists)
        self.wait_until_ready()

    @contextlib.contextmanager
    def restarted_with(self, *flags):
        self.stop()
        try:
            self.start(*flags)
            yield
        finally:
            self.stop()
            self.start()

    @contextlib.contextmanager
    def reloaded_with(self, settings):
        """Sandboxes run on."""

        def reload(text):
            (self.home / "config.toml").write_text(text)
            self.reload()

        try:
            reload(settings)
            yield
        finally:
            reload("")

    def wait_until_gone(self):
        """The kernel takes a moment to remove a namespace's devices."""
        wait_until(lambda: not self.slots())
        assert self.footprint() == {} and not any(parent.exists() for parent in self.cgroups)
        assert subprocess.check_output([*self.wrapper, "nft", "list", "tables"]) == b""

    def slots(self):
        return slots()

    def memory_kib(self, field, role="serve"):
        """As /proc/PID/status has it."""
        status = Path(f"/proc/{self.processes(with_spares=True)[role]}/status").read_text()
        return int(status.split(f"{field}:")[1].split()[0])

    @property
    def key(self):
        return (self.home / "secrets/api-key").read_text().strip()

    def e2b_environment(self):
        return dict(line.removeprefix("export ").split("=", 1) for line in self.cli("env").splitlines())

    def api(self, method, path, body=None, key=None, headers=()):
        with contextlib.closing(HTTPConnection(self.host, self.port)) as connection:
            body = body if isinstance(body, bytes | None) else json.dumps(body)
            connection.request(
                method, path, body, {"X-API-KEY": self.key if key is None else key, **dict(headers)}
            )
            response = connection.getresponse()
            return Reply(response.status, json.loads(response.read() or "null"), response.headers)

    def try_cli(self, *arguments, env=(), **options):
        """Finds the server through its home unless `env` says otherwise."""
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("E2B_")}
        env = {**inherited, "AENV_HOME": str(self.home), **dict(env)}
        return subprocess.run([self.program, *arguments], capture_output=True, text=True, env=env, **options)

    def cli(self, *arguments, **options):
        result = self.try_cli(*arguments, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def refusal(self, *arguments, **options):
        result = self.try_cli(*arguments, **options)
        assert result.returncode != 0, result.stdout
        return result.stderr

    def create(self, template, **options):
        return Sandbox.create(template, timeout=3600, **self.sdk_options(), **options)

    def attach(self, sandbox):
        return Sandbox.connect(sandbox, timeout=3600, **self.sdk_options())

    def sdk_options(self):
        """For a server that the SDK's variables do not name."""
        return {"api_url": self.url, "sandbox_url": self.url, "api_key": self.key}

    @property
    def client(self):
        return aenv.Client(self.url, self.key)

    def describe(self, sandbox):
        return self.api("GET", f"/sandboxes/{sandbox.sandbox_id}").json

    def kill_all(self):
        for sandbox in self.api("GET", "/v2/sandboxes").json:
            self.api("DELETE", f"/sandboxes/{sandbox['sandboxID']}")

    @contextlib.contextmanager
    def tidied(self):
        """Deletes the templates, volumes, secrets and webhooks that are made meanwhile."""
        kinds = [
            ("/aenv/v1/templates", "/templates", "templateID"),
            ("/volumes", "/volumes", "volumeID"),
            ("/secrets", "/secrets", "secretID"),
            ("/events/webhooks", "/events/webhooks", "id"),
        ]

        def things():
            return {
                f"{path}/{it[key]}" for listing, path, key in kinds for it in self.api("GET", listing).json
            }

        before = things()
        yield
        self.kill_all()
        for thing in things() - before:
            self.api("DELETE", thing)

    def storage(self):
        return self.api("GET", "/aenv/v1/store").json

    def settle(self):
        """Waits until all is in the store."""
        wait_until(lambda: self.storage()["uploadsWaiting"] == 0, self.storage)

    def stored_bytes(self):
        """Without traces, because one is written up to a minute after an earlier test has read its layer."""
        self.settle()
        objects = (self.home / "store").glob("*/*")
        return sum(path.stat().st_size for path in objects if path.parent.name != "traces")

    def catalog_bytes(self):
        return b"".join(file.read_bytes() for file in (self.home / "catalog").iterdir())

    def manifest_file(self, holder):
        """That of a template, or of a sandbox's last pause."""
        self.settle()
        root = json.loads((self.home / "store/roots" / holder).read_text())
        return self.home / "store/manifests" / root["manifests"][0]

    def drop_spares(self):
        if self.process.poll() is None:
            with contextlib.suppress(ConnectionError):
                self.api("DELETE", "/aenv/v1/node/spares")

    def processes(self, with_spares=False):
        """Its processes by role: a subcommand, or the ID of the sandbox whose VMM it is.

        `serve` is the newest worker. Older ones stay for as long as a client keeps a connection open.
        """
        if not with_spares:
            self.drop_spares()
        found = dict(self.own_programs())
        for name, record in self.vm_records().items():
            with contextlib.suppress(OSError):
                # One that has exited has none.
                if Path(f"/proc/{record['birth']['pid']}/cmdline").read_bytes():
                    found[name] = record["birth"]["pid"]
        return found

    def own_programs(self):
        """The role and number of each process that names this home, oldest first."""
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                arguments = (process / "cmdline").read_text(errors="replace").split("\0")
                if str(self.home) in arguments:
                    is_supervisor = arguments[1] == "serve" and not arguments[-2].startswith("--worker")
                    started = int((process / "stat").read_text().rpartition(")")[2].split()[19])
                    found.append(
                        (started, int(process.name), "supervisor" if is_supervisor else arguments[1])
                    )
        return [(role, number) for _, number, role in sorted(found)]

    def workers(self):
        return [number for role, number in self.own_programs() if role == "serve"]

    def vm_records(self):
        """By the ID of each VM's sandbox, which has a link to the VM's directory, or else by the VM's own."""
        records, linked, paths = {}, set(), list((self.home / "run/vms").iterdir())
        for path in paths:
            # It is no link, or the server has removed it since the listing.
            with contextlib.suppress(OSError):
                linked.add(path.readlink().name)
        for path in (path for path in paths if path.name not in linked):
            with contextlib.suppress(OSError, ValueError):
                records[path.name] = record = json.loads((path / "vmm.json").read_text())
                self.cgroups |= {Path(own).parent for own in (record["group"] or {}).get("directories", [])}
        return records

    def kill_helper(self, role):
        """Returns once another has taken its place."""
        old = self.processes(with_spares=True)[role]
        os.kill(old, signal.SIGKILL)
        wait_until(lambda: self.processes(with_spares=True).get(role, old) != old)

    def ending(self, sandbox):
        """Waits for it."""
        path = f"/aenv/v1/sandboxes/{sandbox.sandbox_id}"
        return wait_until(lambda: (seen := self.api("GET", path).json)["state"] == "ended" and seen)

    def blank_layers(self):
        """The memory of blanks, which stays open on purpose."""
        blanks = []
        for path in (self.home / "store/roots").glob("?" * 48):
            # The server may have removed it since the listing.
            with contextlib.suppress(FileNotFoundError):
                if (root := json.loads(path.read_text()))["holder"] == "blank":
                    blanks.append(
                        json.loads((self.home / "store/manifests" / root["manifests"][0]).read_text())
                    )
        return {layer for blank in blanks if blank["memory"] for layer in blank["memory"]["layers"]}

    def footprint(self):
        """Counts of all that it holds on the host."""
        processes, blanks = self.processes(), self.blank_layers()
        held = Counter(f"process {role}" for role in processes)
        for pid in processes.values():
            with contextlib.suppress(OSError):
                for descriptor in Path(f"/proc/{pid}/fd").iterdir():
                    with contextlib.suppress(OSError):
                        target = os.readlink(descriptor)
                        held["namespaces"] += target.startswith("net:")
                        held["layers"] += "/layers/" in target and Path(target).name not in blanks
                        held["drafts"] += "/draft-" in target
        held["mounts"] = Path("/proc/self/mounts").read_text().count(str(self.home).replace(" ", r"\040"))
        held["devices"] = len(set(Path("/dev").glob("ublk[bc]*")) - self.foreign_devices)
        held["slots"] = len(self.slots())
        held["cgroups"] = sum(path.is_dir() for parent in self.cgroups for path in parent.glob("*"))
        for name in ("vms", "scratch", "volumes/drafts", "volumes/passing", "volumes/ledgers"):
            held[name] = len(list((self.home / "run" / name).iterdir()))
        return dict(+held)
