"""Every sandbox method of E2B's newest Python SDK. Each scenario runs on its sync and its async classes."""

import asyncio
import inspect
import io
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import e2b
import httpx
import pytest
from e2b import FilesystemEventType as Event
from e2b import FileType, PtySize, SandboxQuery
from e2b import SandboxState as State
from e2b.sandbox.utils import class_method_variant
from harness import run, wait_until
from test_clients import need_base

pytestmark = pytest.mark.vmm_neutral


class Sdk:
    """One flavour of the SDK behind blocking calls, with a record of what was called."""

    def __init__(self, loop):
        self.loop, self.is_async = loop, loop is not None
        self.called = defaultdict(set)
        for name in ("Sandbox", "Volume", "Secret"):
            setattr(self, name, Spy(self, getattr(e2b, f"Async{name}" if loop else name)))

    def call(self, function, *arguments, **options):
        async def on_loop():
            result = function(*arguments, **options)
            return await result if inspect.isawaitable(result) else result

        if self.is_async:
            return self.watch(asyncio.run_coroutine_threadsafe(on_loop(), self.loop).result())
        return self.watch(function(*arguments, **options))

    def watch(self, value):
        if isinstance(value, list):
            return [self.watch(item) for item in value]
        kind = type(value)
        is_active = kind.__module__.startswith(("e2b.sandbox_", "e2b.secret.secret_"))
        return Spy(self, value) if is_active or kind.__name__.endswith("StreamReader") else value

    def assert_called_all_of(self, *names):
        """Calls that the SDK makes to itself do not count."""
        kinds = {kind.__name__.removeprefix("Async"): kind for kind in self.called}
        missed = {name: sorted(set(methods(kinds[name])) - self.called[kinds[name]]) for name in names}
        assert not any(missed.values()), f"never called: {missed}"


def methods(kind):
    for name in dir(kind):
        member = inspect.getattr_static(kind, name)
        if not name.startswith("_"):
            if inspect.isfunction(member) or isinstance(member, class_method_variant):
                yield name
            if not inspect.isfunction(member) and callable(getattr(kind, name)):
                yield f"static {name}"


class Spy:
    def __init__(self, sdk, subject):
        self.sdk, self.subject = sdk, subject

    def __getattr__(self, name):
        member = getattr(self.subject, name)
        if not callable(member):
            return self.sdk.watch(member)

        def call(*arguments, **options):
            if isinstance(self.subject, type):
                self.sdk.called[self.subject].add(f"static {name}")
            else:
                self.sdk.called[type(self.subject)].add(name)
            return self.sdk.call(member, *arguments, **options)

        return call

    def __enter__(self):
        return self.__getattr__("__aenter__" if self.sdk.is_async else "__enter__")()

    def __exit__(self, *error):
        return self.__getattr__("__aexit__" if self.sdk.is_async else "__exit__")(*error)

    def __iter__(self):
        step = anext if self.sdk.is_async else next
        return iter(lambda: self.sdk.call(step, self.subject, None), None)


@pytest.fixture(scope="module")
def loop():
    """On its own thread, so that callbacks arrive while a test waits for them."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield loop
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture(params=["sync", "async"])
def sdk(request, loop):
    return Sdk(loop if request.param == "async" else None)


def pages(paginator, field):
    found = []
    while paginator.has_next:
        found.append([getattr(item, field) for item in paginator.next_items()])
    return found


def keep_state(sandbox):
    sandbox.files.write_files([{"path": path, "data": "kept"} for path in ("/disk", "/dev/shm/memory")])


def kept_state(sandbox):
    return [path.rsplit("/")[-1] for path in ("/disk", "/dev/shm/memory") if sandbox.files.exists(path)]


def test_sandboxes(sdk, server):
    metadata = {"owner": "a&b=ü %"}
    with sdk.Sandbox.create("tools", timeout=600, metadata=metadata, envs={"A": "set"}) as sandbox:
        assert run(sandbox, "echo $A $E2B_SANDBOX_ID") == f"set {sandbox.sandbox_id}"
        keep_state(sandbox)
        info_and_timeouts(sdk.Sandbox, sandbox, metadata)
        forks_and_lists(sdk.Sandbox, sandbox, metadata)
        snapshots_and_create_options(sdk.Sandbox, sandbox)
        metrics(sdk.Sandbox, sandbox)
        network_rules(sdk.Sandbox, sandbox)
        addresses(server, sandbox)
        pauses(sdk.Sandbox, sandbox)
    assert not sandbox.is_running()
    with pytest.raises(e2b.SandboxNotFoundException):
        sandbox.get_info()
    sdk.assert_called_all_of("Sandbox", "SandboxPaginator", "SnapshotPaginator")


def info_and_timeouts(Sandbox, sandbox, metadata):
    info = sandbox.get_info()
    assert (info.name, info.state, info.metadata) == ("tools", State.RUNNING, metadata)
    assert (info.cpu_count, info.memory_mb) == (1, 1024)
    assert Sandbox.get_info(sandbox.sandbox_id) == info
    assert sandbox.is_running()

    def hours_left():
        return round((sandbox.get_info().end_at - datetime.now(UTC)) / timedelta(hours=1))

    sandbox.set_timeout(48 * 3600)
    assert hours_left() == 48
    Sandbox.set_timeout(sandbox.sandbox_id, 3600)
    assert hours_left() == 1
    sandbox.connect(timeout=7200)
    assert hours_left() == 2


def forks_and_lists(Sandbox, sandbox, metadata):
    [first], [second] = sandbox.fork(), Sandbox.fork(sandbox.sandbox_id, count=1, timeout=600)
    assert kept_state(first) == kept_state(second) == ["disk", "memory"]
    ids = [each.sandbox_id for each in (sandbox, first, second)]

    def listed(limit=None, order="asc", **query):
        return pages(Sandbox.list(SandboxQuery(**query), limit=limit, order=order), "sandbox_id")

    assert listed(limit=2, metadata=metadata) == [ids[:2], ids[2:]]
    assert listed(order="desc", template="tools") == [ids[::-1]]
    assert listed(metadata={"owner": "nobody"}) == [[]]
    assert first.beta_pause() and Sandbox.beta_pause(second.sandbox_id)
    assert listed(state=[State.PAUSED]) == [ids[1:]]

    first.set_paused_retention(3600)
    info = first.get_info()
    assert info.lifecycle["paused_retention"] == 3600 and info.paused_expires_at > datetime.now(UTC)
    first.set_paused_retention(None)
    assert first.get_info().paused_expires_at is None
    Sandbox.set_paused_retention(second.sandbox_id, 1)
    wait_until(lambda: listed() == [ids[:2]])

    assert first.kill() and not first.kill()
    assert listed() == [ids[:1]]


def snapshots_and_create_options(Sandbox, sandbox):
    name = f"of-{sandbox.sandbox_id}"
    whole = sandbox.create_snapshot(name)
    disk = Sandbox.create_snapshot(sandbox.sandbox_id, mode="filesystem")
    assert name in whole.names[0]
    listed = pages(sandbox.list_snapshots(limit=1), "snapshot_id")
    assert sorted(listed) == sorted([[whole.snapshot_id], [disk.snapshot_id]])
    assert pages(Sandbox.list_snapshots(name=name), "snapshot_id") == [[whole.snapshot_id]]

    copy, repeated = (Sandbox.create(disk.snapshot_id, idempotency_key=name) for _ in range(2))
    assert copy.sandbox_id == repeated.sandbox_id
    assert kept_state(repeated) == ["disk"]
    assert Sandbox.kill(copy.sandbox_id) and not copy.is_running()

    lifecycle = {"on_timeout": "pause", "auto_resume": True, "paused_retention": 3600}
    network = {"deny_out": [e2b.ALL_TRAFFIC], "allow_public_traffic": False}
    with Sandbox.create(name, lifecycle=lifecycle, network=network) as copy:
        info = copy.get_info()
        assert info.lifecycle == lifecycle and network.items() <= info.network.items()
        assert copy.traffic_access_token
        copy.set_timeout(1)
        wait_until(lambda: copy.get_info().state == State.PAUSED)
        assert kept_state(copy) == ["disk", "memory"]

    assert [Sandbox.delete_snapshot(each.snapshot_id) for each in (whole, disk, disk)] == [True, True, False]
    assert pages(sandbox.list_snapshots(), "snapshot_id") == [[]]


def metrics(Sandbox, sandbox):
    sample = sandbox.get_metrics()[-1]
    assert sample.cpu_count == 1 and 0 <= sample.cpu_used_pct <= 100
    assert 0 < sample.mem_used < sample.mem_total <= 1 << 30 and 0 < sample.disk_used < sample.disk_total
    hour = timedelta(hours=1)
    assert Sandbox.get_metrics(sandbox.sandbox_id, start=sample.timestamp - hour, end=sample.timestamp + hour)
    assert sandbox.get_metrics(start=sample.timestamp - 2 * hour, end=sample.timestamp - hour) == []


def network_rules(Sandbox, sandbox):
    rules = {"allow_out": ["192.0.2.0/24", "*.example.com"], "deny_out": [e2b.ALL_TRAFFIC]}
    sandbox.update_network(rules)
    assert rules.items() <= sandbox.get_info().network.items()
    Sandbox.update_network(sandbox.sandbox_id, {})
    assert not any((sandbox.get_info().network or {}).get(name) for name in rules)


def addresses(server, sandbox):
    url = sandbox.upload_url("/srv/a page", user="app", use_signature_expiration=600)
    httpx.post(url, files={"file": b"signed"}).raise_for_status()
    assert sandbox.files.get_info("/srv/a page").owner == "app"
    assert httpx.get(sandbox.download_url("/srv/a page")).text == "signed"
    assert httpx.get(sandbox.download_url("/srv/a page", use_signature_expiration=-60)).status_code == 401

    # It listens before it detaches.
    run(sandbox, "httpd -p 8080 -h /srv >/dev/null 2>&1")
    host = sandbox.get_host(8080)
    assert host == f"8080-{sandbox.sandbox_id}.localhost:{server.port}"
    assert httpx.get(f"{server.url}/a page", headers={"Host": host}).text == "signed"

    assert sandbox.get_mcp_url() == f"https://{sandbox.get_host(50005)}/mcp"
    with pytest.raises(e2b.FileNotFoundException, match="mcp-gateway"):
        sandbox.get_mcp_token()


def pauses(Sandbox, sandbox):
    assert sandbox.pause(strict=True) and not sandbox.pause()
    assert not sandbox.is_running()
    assert kept_state(Sandbox.connect(sandbox.sandbox_id)) == ["disk", "memory"]
    assert Sandbox.pause(sandbox.sandbox_id, mode="filesystem")
    assert kept_state(sandbox.connect()) == ["disk"]


def test_files(sdk):
    files, content = sdk.Sandbox.create("tools").files, bytes(range(256)) * 300
    assert files.write("ü.txt", "téxt", user="app", metadata={"k": "v"}).path == "/srv/ü.txt"
    assert files.read("ü.txt", user="app", gzip=True) == "téxt"
    info = files.get_info("/srv/ü.txt")
    assert (info.type, info.size, info.owner, info.metadata) == (FileType.FILE, 5, "app", {"k": "v"})

    written = files.write_files([{"path": "/a/one", "data": content}, {"path": "/a/b/two", "data": ""}])
    assert [entry.path for entry in written] == ["/a/one", "/a/b/two"]
    assert files.read("/a/one", format="bytes") == content
    files.write("/a/one", io.BytesIO(content[::-1]), gzip=True, use_octet_stream=True)
    with files.read("/a/one", format="stream") as stream:
        assert b"".join(stream) == content[::-1]

    assert files.make_dir("/a/c") and not files.make_dir("/a/c")
    assert files.rename("/a/one", "/a/c/one").path == "/a/c/one"
    assert [entry.path for entry in files.list("/a", depth=2)] == ["/a/b", "/a/b/two", "/a/c", "/a/c/one"]
    files.remove("/a/c")
    assert files.exists("/a/b") and not files.exists("/a/c")
    with pytest.raises(e2b.FileNotFoundException):
        files.read("/a/c/one")

    events, exits = [], []
    callbacks = {"on_event": events.append, "on_exit": exits.append} if sdk.is_async else {}
    watch = files.watch_dir("/a", recursive=True, include_entry=True, **callbacks)

    def event(kind, name):
        events.extend([] if sdk.is_async else watch.get_new_events())
        return next((each for each in events if (each.type, each.name) == (kind, name)), None)

    files.write("/a/b/two", "2")
    assert wait_until(lambda: event(Event.WRITE, "b/two"), lambda: events).entry.path == "/a/b/two"
    files.rename("/a/b/two", "/a/three")
    files.remove("/a/three")
    wait_until(lambda: event(Event.REMOVE, "three"), lambda: events)
    assert event(Event.RENAME, "b/two") and event(Event.CREATE, "three")
    watch.stop()
    if sdk.is_async:
        assert exits == [None]
    else:
        with pytest.raises(e2b.SandboxException, match="stopped"):
            watch.get_new_events()
    sdk.assert_called_all_of("Filesystem", "WatchHandle")


def stream_input(sdk, service, pid, chunks):
    if not sdk.is_async:
        return service.stream_input(pid, chunks)
    stream = service.stream_input(pid)
    for chunk in chunks:
        stream.send(chunk)
    stream.close()


def test_commands_and_terminals(sdk):
    sandbox = sdk.Sandbox.create("tools")
    commands, pty = sandbox.commands, sandbox.pty

    out, err = [], []
    options = {"user": "app", "cwd": "/tmp", "envs": {"A": "é"}, "shell": ["/bin/ash", "-c"]}
    with pytest.raises(e2b.CommandExitException) as failure:
        script = "echo $0 $(id -un) $PWD; echo $A >&2; exit 3"
        commands.run(script, on_stdout=out.append, on_stderr=err.append, **options)
    assert (failure.value.exit_code, "".join(out), "".join(err)) == (3, "/bin/ash app /tmp\n", "é\n")

    cat = commands.run("cat", background=True, stdin=True)
    assert [(process.pid, process.args[-1]) for process in commands.list()] == [(cat.pid, "cat")]
    cat.disconnect()
    cat = commands.connect(cat.pid)
    cat.send_stdin("1")
    commands.send_stdin(cat.pid, b"2")
    stream_input(sdk, commands, cat.pid, ["3", b"4"])
    cat.close_stdin()
    assert cat.wait().stdout == "1234"

    cat = commands.run("cat", background=True, stdin=True)
    commands.close_stdin(cat.pid)
    assert cat.wait().exit_code == 0

    def assert_killed(handle):
        with pytest.raises(e2b.CommandExitException, match="code 137"):
            handle.wait()

    for kill in (lambda handle: handle.kill(), lambda handle: commands.kill(handle.pid)):
        sleep = commands.run("sleep 1000", background=True)
        assert kill(sleep)
        assert_killed(sleep)
        assert not kill(sleep)

    screen = []
    on_data, on_pty = ({"on_data": screen.append}, {}) if sdk.is_async else ({}, {"on_pty": screen.append})
    terminal = pty.create(PtySize(rows=10, cols=40), envs={"A": "set"}, **on_data)
    terminal.disconnect()
    terminal = pty.connect(terminal.pid, **on_data)
    pty.resize(terminal.pid, PtySize(rows=20, cols=50))
    pty.send_stdin(terminal.pid, b"echo $A $(stty size)")
    stream_input(sdk, pty, terminal.pid, [b"; ex", b"it\n"])
    assert terminal.wait(**on_pty).exit_code == 0
    assert b"set 20 50" in b"".join(screen)

    terminal = pty.create(PtySize(rows=10, cols=40), **on_data)
    assert pty.kill(terminal.pid)
    assert_killed(terminal)
    assert commands.list() == []
    sdk.assert_called_all_of("Commands", "Pty", "CommandHandle", *["CommandInputHandle"] * sdk.is_async)


@pytest.mark.slow
def test_git(server, target, loop):
    """Both flavours at once, since this is the longest scenario."""
    need_base(server, target)
    with ThreadPoolExecutor() as pool:
        list(pool.map(use_git, [Sdk(None), Sdk(loop)]))


def use_git(sdk):
    """Effects are read from files where they can be, since every run of git is slow."""
    sandbox = sdk.Sandbox.create()
    git, files = sandbox.git, sandbox.files
    origin, ours, theirs = "/tmp/origin", "/tmp/ours", "/tmp/theirs"
    # Login scripts and git's housekeeping would start more processes than the work itself.
    for path in ("/etc/profile", ".profile"):
        files.remove(path)
    files.write(".gitconfig", "[maintenance]\nauto = false\n[receive]\nautogc = false\n")

    git.configure_user("Ada", "ada@example.com")
    git.set_config("init.defaultBranch", "trunk")
    assert git.get_config("user.name") == "Ada"
    git.dangerously_authenticate("ada", "word", host="example.com")
    assert files.read(".git-credentials") == "https://ada:word@example.com\n"

    git.init(origin, bare=True)
    git.clone(origin, theirs)
    git.init(ours)
    git.remote_add(ours, "origin", origin)
    assert git.remote_get(ours, "origin") == origin
    files.write(f"{ours}/file", "committed")
    git.add(ours)
    git.commit(ours, "First")
    git.push(ours, "origin", "trunk")
    git.pull(theirs, "origin", "trunk")
    assert files.read(f"{theirs}/file") == "committed"

    files.write(f"{ours}/file", "edited")
    status = git.status(ours)
    assert (status.upstream, [file.name for file in status.file_status]) == ("origin/trunk", ["file"])
    git.restore(ours, ["file"])
    assert files.read(f"{ours}/file") == "committed"
    files.remove(f"{ours}/file")
    git.reset(ours, "hard")
    assert files.exists(f"{ours}/file")

    git.create_branch(ours, "topic")
    git.checkout_branch(ours, "trunk")
    assert git.branches(ours) == e2b.GitBranches(["topic", "trunk"], "trunk")
    git.delete_branch(ours, "topic")
    assert not files.exists(f"{ours}/.git/refs/heads/topic")
    sdk.assert_called_all_of("Git")


def test_workload_identity_is_refused(sdk):
    token = sdk.Secret.iam_token(audience="example.com", token_type="JWT-SVID")
    with pytest.raises(e2b.SandboxException, match="400: aenv does not support"):
        sdk.Sandbox.create(iam={"tokens": {"t": token}})


def test_volumes_and_secrets(sdk):
    """test_volumes.py and test_interception.py have the rest, for the blocking SDK."""
    volume = sdk.Volume.create("shared")
    sdk.call(volume.make_dir, "/a")
    sdk.call(volume.write_file, "/a/file", "text")
    assert sdk.call(sdk.Volume.connect(volume.volume_id).read_file, "/a/file") == "text"
    assert [entry.path for entry in sdk.call(volume.list, "/", 2)] == ["/a", "/a/file"]
    assert sdk.Volume.destroy(volume.volume_id) and sdk.Volume.list() == []

    secret = sdk.Secret.create("name", "value")
    assert sdk.Secret.update("name", "other").version == sdk.Secret.get_info(secret.secret_id).version == 2
    assert [it.name for it in sdk.Secret.list().next_items()] == ["name"]
    assert sdk.Secret.destroy("name") and not sdk.Secret.exists("name")
